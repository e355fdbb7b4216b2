//! Proofs of an event, a range, a window and an SQL condition.

use std::fs;

use custos_evidence::excerpt::{Excerpt, Link};
use serde_json::{Value, json};

use super::case::FLEET;
use super::second_verifier::{first_word, verdicts};
use crate::support::harness::{Mesh, NODES, QUICK, json_lines};

/// n1 has three blocks of `app`, each followed by one of `secret`. n2 has two audit events, whose records are mixed.
fn fleet() -> Mesh {
    let mesh = Mesh::running(QUICK, &NODES[..3]);
    for part in 0..3 {
        mesh.feed(
            "n1",
            "app",
            String::from_iter((1..=10).map(|line| format!("line {}.\n", part * 10 + line))).as_bytes(),
            "",
        );
        mesh.feed("n1", "secret", b"hush\n", if part == 2 { "--wait replicated" } else { "" });
    }
    let audit = "type=SYSCALL msg=audit(1798500000.100:1): syscall=2 pid=7\ntype=SYSCALL msg=audit(1798500000.100:2): hush=1\n\
        type=PATH msg=audit(1798500000.100:1): name=\"line 12.\"\n";
    mesh.feed("n2", "audit", audit.as_bytes(), "--wait replicated");
    mesh.ok("custos-reconstruct fetch --dir admin --all --case case");
    mesh
}

/// Gives each range as `NODE SOURCE FIRST-LAST`.
#[track_caller]
fn prove(mesh: &Mesh, output: &str, flags: &[&str]) -> Value {
    let ran =
        mesh.command(&format!("custos-reconstruct prove {FLEET} case --output {output}")).args(flags).output().unwrap();
    assert!(ran.status.success(), "{ran:?}");
    let bytes = fs::read(mesh.path(output)).unwrap();
    assert!(!bytes.windows(4).any(|it| it == b"hush") && !bytes.windows(6).any(|it| it == b"secret"));
    let verified = &json_lines(&mesh.ok(&format!("custos-reconstruct verify {FLEET} --json {output}")).stdout)[0];
    assert_eq!(verified["verdict"], "verified");
    let range = |it: &Value| format!("{} {} {}-{}", it["node"], it["source"], it["first"], it["last"]).replace('"', "");
    verified["ranges"].as_array().unwrap().iter().map(range).collect()
}

#[test]
fn a_proof_shows_what_was_chosen_and_that_a_range_is_whole() {
    let mesh = fleet();
    let app = |output, flags: &[&str]| prove(&mesh, output, &[&["--node", "n1", "--source", "app"], flags].concat());
    assert_eq!(app("range", &["--records", "8-23"]), json!(["n1 app 8-23"]));
    assert_eq!(
        prove(&mesh, "event", &["--node", "n2", "--source", "audit", "--event", "3"]),
        json!(["n2 audit 1-1", "n2 audit 3-3"])
    );
    assert_eq!(prove(&mesh, "chosen", &["--where", "text LIKE '%line 12.%'"]), json!(["n1 app 12-12", "n2 audit 3-3"]));

    let mut query = mesh.command(&format!("custos-reconstruct query {FLEET} --json case"));
    let times =
        json_lines(&query.arg("SELECT time FROM records WHERE source = 'app' ORDER BY id").output().unwrap().stdout);
    let window = ["--since", times[10]["time"].as_str().unwrap(), "--until", times[19]["time"].as_str().unwrap()];
    assert_eq!(app("window", &window), json!(["n1 app 11-20"]));
    assert!(
        !mesh.expect(&format!("custos-reconstruct verify {FLEET} window"), 0, "line 20.").text().contains("line 21.")
    );
    assert_eq!(app("wider", &[&window[..], &["--with-neighbours"]].concat()), json!(["n1 app 10-21"]));

    let bundle = "custos-reconstruct prove case/n1.custos --source app --output other";
    mesh.expect(&format!("{bundle} --records 2-3"), 0, "gives away the headers");
    mesh.expect(&format!("{bundle} --since 2020-01-01 --zone Asia/Tokyo"), 0, "window is from 2019-12-31T15:00");
    assert!(mesh.path("other.earlier-1").exists());
    mesh.expect(&format!("{bundle} --records 29-31"), 2, "has only record 1-30");
    mesh.expect(&format!("{bundle} --node n2 --record 2"), 2, "not the bundle of n2");
    mesh.expect(&format!("{bundle} --event 2"), 2, "no part of an audit event");
    mesh.expect(&format!("{bundle} --until 2020-01-01"), 2, "no record of app reached the node");
    mesh.expect(&format!("{bundle} --record 2 --records 2-3"), 2, "cannot be used with");
    mesh.expect(&format!("custos-reconstruct prove {FLEET} case --source app --record 2 --output other"), 2, "--node");
    // One record stays in the version that every release verifies.
    mesh.ok(&format!("custos-reconstruct prove {FLEET} case --node n1 --source app --record 2 --output one"));
    assert!(fs::read(mesh.path("one")).unwrap().starts_with(b"custos-proof\n\x01"));
}

#[test]
#[ignore = "needs Python with verifier/requirements.txt; .ci/run runs it"]
fn system_tools_verify_excerpts_in_python_and_nothing_altered() {
    let mesh = fleet();
    prove(&mesh, "range", &["--node", "n1", "--source", "app", "--records", "8-23"]);
    prove(&mesh, "chosen", &["--where", "text LIKE '%line _2.%'"]);
    assert_eq!(verdicts(&mesh, &["range".into(), "chosen".into()]), ["VERIFIED"; 2]);

    let (range, mut random) = (fs::read(mesh.path("range")).unwrap(), fastrand::Rng::with_seed(22));
    let fleet_id = mesh.ok("custos-reconstruct fingerprint admin/fleet.toml").text().trim().parse().unwrap();
    let changed = |change: fn(&mut Excerpt)| {
        let (mut excerpt, _) = Excerpt::open(&range, &fleet_id).unwrap();
        change(&mut excerpt);
        excerpt.encode()
    };
    let mut altered = vec![
        changed(|it| drop(it.parts[0].stretches[0].links.remove(1))),
        changed(|it| it.parts[0].stretches[0].links.swap(0, 2)),
        changed(|it| it.parts.push(it.parts[0].clone())),
        changed(|it| it.parts.clear()),
        changed(|it| it.parts[0].stretches[0].links.clear()),
        changed(|it| {
            let Link::Opened(first) = &mut it.parts[0].stretches[0].links[0] else { panic!("not opened") };
            first.records.remove(1);
        }),
        [&range[..], &[0]].concat(),
    ];
    for bytes in [&range, &fs::read(mesh.path("chosen")).unwrap()] {
        altered.extend((0..60).map(|_| {
            let mut flipped = bytes.clone();
            flipped[random.usize(16..bytes.len())] ^= 1 << random.u8(..8);
            flipped
        }));
    }
    let names = Vec::from_iter((0..altered.len()).map(|place| place.to_string()));
    names.iter().zip(&altered).for_each(|(name, bytes)| fs::write(mesh.path(name), bytes).unwrap());
    assert_eq!(verdicts(&mesh, &names), vec!["FAILED"; names.len()]);
    names.iter().for_each(|name| drop(mesh.expect(&format!("custos-reconstruct verify {FLEET} {name}"), 1, "FAILED")));

    // Whoever hides a block's records gets a proof that holds, and no longer claims to be whole.
    let hiding = changed(|it| {
        let stretch = &mut it.parts[0].stretches[0];
        let middle = stretch.links.iter_mut().find(|link| link.records().len() == 10).unwrap();
        *middle = Link::Passed(middle.header().clone());
        stretch.receipts.clear();
        while stretch.links.pop_if(|link| link.records().is_empty()).is_some() {}
    });
    fs::write(mesh.path("hiding"), hiding).unwrap();
    let said = mesh.expect(&format!("custos-reconstruct verify {FLEET} hiding"), 0, "record 8-10: all").text();
    assert!(said.contains("record 21-23: all") && first_word(&said) == "VERIFIED WITH CAVEATS");
    assert_eq!(verdicts(&mesh, &["hiding".into()]), ["VERIFIED WITH CAVEATS"]);
}

#[test]
#[ignore = "needs Python with verifier/requirements.txt; .ci/run runs it"]
fn system_tools_see_a_crash_inside_a_range() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.feed("n1", "app", b"one\n", "");
    mesh.kill("n1");
    mesh.start("n1");
    mesh.feed("n1", "app", b"two\n", "--wait replicated");
    mesh.ok("custos-reconstruct fetch --dir admin --node n1 --bundle n1.custos");
    mesh.expect(
        "custos-reconstruct prove n1.custos --source app --records 1-2 --output both",
        0,
        "crashed or was killed",
    );
    mesh.expect("custos-reconstruct prove n1.custos --source app --records 2-2 --output last", 0, "VERIFIED:");
    assert_eq!(verdicts(&mesh, &["both".into(), "last".into()]), ["VERIFIED WITH CAVEATS", "VERIFIED"]);
}
