//! Logs whose every signature is good, and which must still not be cleared.

use std::fs;

use custos_evidence::note::Note;
use custos_evidence::retention::Expiry;
use custos_store::Store;
use serde_json::Value;

use crate::fleet::retention::clock_off_by;
use crate::ingest::sources::numbered;
use crate::investigation::case::now;
use crate::support::harness::{Mesh, NODES, QUICK, wait_until};
use crate::support::intruder::{StolenState, rewrite};

const FETCH: &str = "custos-reconstruct fetch --dir admin --node n1";
const VERIFY: &str = "custos-reconstruct verify --fleet admin/fleet.toml";
const UNKNOWN_END: &str = "The end is unknown";

/// Block 2 has the audit records 1 to 50, block 3 has 51 to 60, and block 6 a second record 42. `case` is its bundle.
pub(crate) fn with_a_second_record_42() -> Mesh {
    let mut mesh = Mesh::running(QUICK, &NODES[..2]);
    [1..51, 51..61].into_iter().for_each(|lines| mesh.feed("n1", "audit", numbered(lines).as_bytes(), ""));
    mesh.stop("n1");
    let mut stolen = StolenState::take(&mesh.path("n1"));
    stolen.sources.insert("audit".parse().unwrap(), 41);
    stolen.put_back(&mesh.path("n1"));
    mesh.spawn("n1", Some(&clock_off_by(-3600)));
    mesh.wait_for_daemon("n1");
    wait_until("the start block is committed", || mesh.status("n1")["blocks"] == 5);
    mesh.feed("n1", "audit", b"forged\n", "--wait replicated");
    mesh.expect(&format!("{FETCH} --bundle case"), 1, "FINDINGS");
    mesh
}

#[track_caller]
fn first_line(mesh: &Mesh, command: &str, status: i32) -> String {
    mesh.expect(command, status, "").text().lines().next().unwrap().into()
}

fn json(mesh: &Mesh, file: &str) -> Value {
    serde_json::from_slice(&mesh.run(&format!("{VERIFY} --json {file}")).stdout).unwrap()
}

#[test]
fn a_second_record_with_one_number_is_a_finding_and_the_first_is_still_proven() {
    let mesh = with_a_second_record_42();
    mesh.expect(&format!("{VERIFY} case"), 1, "fork, block 6: it numbered audit record 42 a second time");
    let prove = |bundle: &str| format!("custos-reconstruct prove {bundle} --source audit --record 42 --output proof");
    mesh.expect(&prove("case"), 0, "used this number again in block 6");
    assert_eq!(json(&mesh, "proof")["record"]["text"], "line 42\n");

    mesh.expect(&format!("{FETCH} --blocks 3-6 --bundle later"), 1, "FINDINGS");
    mesh.expect(&prove("later"), 2, "it is forged");
    mesh.ok(&format!("{FETCH} --blocks 6 --bundle alone"));
    mesh.expect(&prove("alone"), 0, "cannot show that this number was not used before");
    mesh.expect(&format!("{VERIFY} proof"), 0, "an earlier date is the node's word only");
}

#[test]
fn the_first_line_says_when_the_end_is_unknown_and_a_proof_when_it_follows_the_compromise() {
    let mut mesh = Mesh::running(QUICK, &NODES[..2]);
    mesh.feed("n1", "audit", b"before\n", "--wait replicated");
    let taken = now();
    mesh.feed("n1", "audit", b"after\n", "--wait replicated");
    let (fetch, verify) = (format!("{FETCH} --bundle case"), format!("{VERIFY} case"));
    assert!(!first_line(&mesh, &fetch, 0).contains(UNKNOWN_END) && json(&mesh, "case")["logs"][0]["end"] == "signed");

    mesh.ok(&format!("{FETCH} --compromised-at {taken} --bundle dated"));
    for arguments in ["dated".to_owned(), format!("case --compromised-at {taken}")] {
        let prove =
            |record| format!("custos-reconstruct prove {arguments} --source audit --record {record} --output p");
        assert!(first_line(&mesh, &prove(1), 0).contains("before the compromise"));
        assert!(first_line(&mesh, &prove(2), 0).contains("after the compromise"));
    }

    mesh.kill("n1");
    for is_revoked in [false, true] {
        if is_revoked {
            mesh.ok("custos-admin revoke --dir admin n1");
        }
        for command in [&fetch, &verify] {
            let line = first_line(&mesh, command, 0);
            assert!(line.starts_with("VERIFIED") && line.contains(UNKNOWN_END), "{command}: {line}");
        }
        assert_eq!(json(&mesh, "case")["logs"][0]["end"], "unknown");
        mesh.expect("custos-reconstruct report --fleet admin/fleet.toml case --output case.html", 0, UNKNOWN_END);
        assert!(fs::read_to_string(mesh.path("case.html")).unwrap().contains(UNKNOWN_END));
    }
}

#[test]
fn a_gap_after_a_young_block_is_not_expired_whatever_a_later_block_is_dated() {
    let mut mesh = Mesh::running(QUICK, &NODES[..2]);
    mesh.ok("custos-admin retention --dir admin --keep 1d");
    mesh.feed("n1", "audit", b"evidence\n", "--wait replicated");
    for node in ["n1", "n2"] {
        mesh.stop(node);
    }
    for node in ["n2", "n1"] {
        mesh.spawn(node, Some(&clock_off_by(-30 * 86_400)));
        mesh.wait_for_daemon(node);
    }
    mesh.feed("n1", "audit", b"backdated\n", "--wait replicated");
    ["n1", "n2"].iter().for_each(|node| mesh.kill(node));
    rewrite(&mesh.path("n2"), "replicas", "n1", |log| drop(log.remove(1)));
    let replicas = Store::open(&mesh.path("n2")).unwrap().replicas;
    let expiry = replicas.notes_after(Default::default(), usize::MAX).unwrap().0.into_iter().rev().find_map(|note| {
        let Note::Receipt { receipt, last } = note else { return None };
        Some(Expiry { receipt, last })
    });
    replicas.put_note(&Note::Expiry(expiry.unwrap())).unwrap();
    drop(replicas);
    mesh.start("n2");
    let fetched = mesh.expect(&format!("{FETCH} --bundle case"), 1, "INCOMPLETE");
    assert!(fetched.stderr.contains("Expiry") && !fetched.stderr.contains("expired"), "{}", fetched.stderr);
}
