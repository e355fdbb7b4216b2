//! `verifier/verify.py`, which was written from `docs/formats.md` alone, must agree with `verify`.

use std::fs;
use std::process::Command;

use custos_evidence::bundle::{Entry, MAGIC, Seal};
use custos_evidence::encoding::{decode, encode};
use custos_evidence::{Digest, Signed};

use crate::investigation::case::{Case, FLEET};
use crate::support::harness::{Mesh, NODES};
use crate::support::intruder::rewrite;

const VERIFIER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../verifier/verify.py");

/// The first word of each file's verdict, by the Python that `CUSTOS_PYTHON` names.
pub(super) fn verdicts(mesh: &Mesh, files: &[String]) -> Vec<String> {
    let fingerprint = mesh.ok("custos-reconstruct fingerprint admin/fleet.toml").text();
    let mut python = Command::new(std::env::var_os("CUSTOS_PYTHON").unwrap_or("python3".into()));
    let output =
        python.args(["-B", VERIFIER, fingerprint.trim()]).args(files).current_dir(mesh.path("")).output().unwrap();
    let verdicts = Vec::from_iter(String::from_utf8_lossy(&output.stdout).lines().map(first_word));
    assert_eq!(verdicts.len(), files.len(), "{output:?}");
    verdicts
}

pub(super) fn first_word(verdict: &str) -> String {
    verdict.split(':').next().unwrap().into()
}

/// With their lengths, and without the seal.
fn entries(bundle: &[u8]) -> Vec<Vec<u8>> {
    let (mut rest, mut entries) = (&bundle[MAGIC.len() + 1..], Vec::new());
    while let Some(length) = rest.first_chunk() {
        entries.push(rest.split_off(..4 + u32::from_be_bytes(*length) as usize).unwrap().to_vec());
    }
    entries
}

/// What a dishonest reader can make: a changed bundle under a good seal.
fn sealed_again(mesh: &Mesh, bundle: &[u8], change: impl FnOnce(&mut Vec<Vec<u8>>)) -> Vec<u8> {
    let mut entries = entries(bundle);
    let last = entries.pop().unwrap();
    let Entry::Seal(seal) = decode(&last[4..]).unwrap() else { panic!("no seal") };
    change(&mut entries);
    let contents = [&bundle[..=MAGIC.len()], &entries.concat()].concat();
    let key = custos_host::fleet::key_file::read_key(&mesh.path("laptop/reader.key")).unwrap();
    let seal = encode(&Entry::Seal(Signed::new(
        Seal { contents: Digest::of(&[&contents]), ..seal.unchecked().clone() },
        &key,
    )));
    [&contents[..], &(seal.len() as u32).to_be_bytes(), &seal].concat()
}

#[test]
#[ignore = "needs Python with verifier/requirements.txt; .ci/run runs it"]
fn system_tools_verify_in_python_what_we_verify_and_nothing_altered() {
    let Case { mesh, .. } = Case::play();
    mesh.expect("custos-reconstruct evidence --dir laptop --node n1 --output finding.custos", 1, "");
    mesh.ok("custos-reconstruct fetch --dir laptop --node n2 --bundle whole.custos");
    mesh.ok("custos-reconstruct fetch --dir laptop --node n2 --blocks 2-3 --bundle part.custos");
    mesh.ok("custos-reconstruct prove case.custos --source audit --record 777 --output one.proof");
    let genuine = ["case.custos", "finding.custos", "whole.custos", "part.custos", "one.proof"].map(String::from);
    assert_eq!(verdicts(&mesh, &genuine), ["FINDINGS", "FINDINGS", "VERIFIED", "EXCERPT", "VERIFIED"]);

    let (mut random, mut altered, mut resealed) = (fastrand::Rng::with_seed(6), Vec::new(), Vec::new());
    for bytes in genuine.iter().map(|name| fs::read(mesh.path(name)).unwrap()) {
        for _ in 0..25 {
            let (at, mut flipped) = (random.usize(16..bytes.len()), bytes.clone());
            flipped[at] ^= 1 << random.u8(..8);
            altered.extend([flipped, [&bytes[..at], &bytes[at + 1..]].concat()]);
        }
        altered.extend([[&bytes[..], &[0]].concat(), bytes[..bytes.len() - 1].to_vec()]);
        for at in 0..if bytes.starts_with(MAGIC) { entries(&bytes).len() - 1 } else { 0 } {
            resealed.push(sealed_again(&mesh, &bytes, |entries| drop(entries.remove(at))));
            resealed.push(sealed_again(&mesh, &bytes, |entries| entries.swap(at, at.saturating_sub(1))));
            resealed.push(sealed_again(&mesh, &bytes, |entries| {
                let place = random.usize(4..entries[at].len());
                entries[at][place] ^= 1;
            }));
        }
    }
    let save = |(index, bytes): (usize, &Vec<u8>)| {
        fs::write(mesh.path(index.to_string()), bytes).map(|()| index.to_string()).unwrap()
    };
    let names = Vec::from_iter(altered.iter().chain(&resealed).enumerate().map(save));
    let theirs = verdicts(&mesh, &names);
    assert!(theirs[..altered.len()].iter().all(|verdict| verdict == "FAILED"), "{theirs:?}");
    assert!(theirs[altered.len()..].iter().filter(|verdict| *verdict == "FAILED").count() > resealed.len() / 3);
    for (name, theirs) in names.iter().zip(theirs) {
        let ours = mesh.run(&format!("custos-reconstruct verify {FLEET} {name}"));
        // A changed version byte reads as a newer format, which is refused by name.
        let word = if ours.status == Some(2) { "FAILED".into() } else { first_word(&ours.text()) };
        assert_eq!(word, theirs, "{name}: {}", ours.text());
    }
}

#[test]
#[ignore = "needs Python with verifier/requirements.txt; .ci/run runs it"]
fn system_tools_verify_in_python_what_earlier_builds_wrote() {
    for mesh in crate::releases::fixtures::unpacked() {
        let files = crate::releases::fixtures::evidence(&mesh);
        let ours =
            files.iter().map(|name| first_word(&mesh.run(&format!("custos-reconstruct verify {FLEET} {name}")).text()));
        assert_eq!(verdicts(&mesh, &files), Vec::from_iter(ours));
    }
}

#[test]
#[ignore = "needs Python with verifier/requirements.txt; .ci/run runs it"]
fn system_tools_find_in_python_a_record_number_that_is_used_twice() {
    let mesh = crate::investigation::verdicts::with_a_second_record_42();
    mesh.expect("custos-reconstruct fetch --dir admin --node n1 --blocks 3-6 --bundle later", 1, "");
    mesh.ok("custos-reconstruct fetch --dir admin --node n1 --blocks 1-5 --bundle earlier");
    assert_eq!(verdicts(&mesh, &["case", "later", "earlier"].map(String::from)), ["FINDINGS", "FINDINGS", "EXCERPT"]);
}

#[test]
#[ignore = "needs Python with verifier/requirements.txt; .ci/run runs it"]
fn system_tools_verify_in_python_the_evidence_of_version_2() {
    let mesh = crate::fleet::encryption::with_spoiled_blocks();
    mesh.enrol_reader("laptop", "");
    mesh.expect("custos-reconstruct fetch --dir laptop --node n1 --blocks 5-10 --bundle gap", 1, "");
    mesh.expect("custos-reconstruct fetch --dir laptop --node n1 --bundle body", 1, "");
    let mut edited = crate::fleet::attacks::unreplicated_log(&NODES[..2]);
    rewrite(&edited.path("n1"), "log", "n1", |log| log[2].change_records(|records| records.truncate(1)));
    edited.start_all(&NODES[..2]);
    edited.wait_for_alert("tampered", "n1");
    edited.expect("custos-reconstruct evidence --dir admin --node n1 --output block", 1, "");
    assert_eq!(verdicts(&edited, &["block".into()]), ["FINDINGS"]);

    let bundle = fs::read(mesh.path("body")).unwrap();
    let place_of = |is_it: fn(&Entry<'_>) -> bool| {
        entries(&bundle).iter().position(|it| is_it(&decode(&it[4..]).unwrap())).unwrap()
    };
    let (version, finding) = (place_of(|it| *it == Entry::VERSION_2), place_of(|it| matches!(it, Entry::Finding(_))));
    let altered = [
        ("unannounced", sealed_again(&mesh, &bundle, |entries| drop(entries.remove(version)))),
        ("twice", sealed_again(&mesh, &bundle, |entries| entries.insert(version, entries[version].clone()))),
        ("other-key", sealed_again(&mesh, &bundle, |entries| *entries[finding].last_mut().unwrap() ^= 1)),
    ];
    altered.iter().for_each(|(name, bytes)| fs::write(mesh.path(name), bytes).unwrap());
    let names = ["gap", "body", "unannounced", "twice", "other-key"].map(String::from);
    let ours =
        names.clone().map(|name| first_word(&mesh.run(&format!("custos-reconstruct verify {FLEET} {name}")).text()));
    assert_eq!(ours, ["INCOMPLETE", "FINDINGS", "FAILED", "FAILED", "FAILED"]);
    assert_eq!(verdicts(&mesh, &names), ours);
}

#[test]
#[ignore = "needs Python with verifier/requirements.txt; .ci/run runs it"]
fn system_tools_verify_in_python_the_log_of_a_host_with_a_pass() {
    let mut mesh = Mesh::for_ephemeral_hosts(3);
    mesh.arrive("n11", "passing through\n");
    mesh.depart("n11");
    mesh.ok("custos-reconstruct fetch --dir admin --node n11 --bundle case");
    mesh.ok("custos-reconstruct prove case --source app --record 1 --output proof");
    // No seal guards a proof, so only the delegate's signature can refuse another address in the pass.
    let (mut proof, address) = (fs::read(mesh.path("proof")).unwrap(), mesh.address("n11"));
    let at = proof.windows(address.len()).position(|it| it == address.as_bytes()).unwrap();
    proof[at + address.len() - 1] ^= 1;
    fs::write(mesh.path("altered"), proof).unwrap();
    let names = ["case", "proof", "altered"].map(String::from);
    let ours =
        names.clone().map(|name| first_word(&mesh.run(&format!("custos-reconstruct verify {FLEET} {name}")).text()));
    assert_eq!(ours, ["VERIFIED", "VERIFIED", "FAILED"]);
    assert_eq!(verdicts(&mesh, &names), ours);
}
