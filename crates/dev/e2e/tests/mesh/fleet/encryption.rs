//! Encrypted logs: what their holders and their own hosts keep, switching on, and a host that encrypts nonsense.

use std::fs;
use std::io::Write;
use std::time::Duration;

use custos_evidence::Span;
use custos_evidence::block::MAX_BLOCK_BYTES;
use custos_evidence::keyring::Epoch;
use custos_evidence::wrap::UnwrapKey;
use custos_host::fleet::fleet_file::{FleetFile, read_roster};
use custos_net::Net;
use custos_protocol::wire::{MAX_MESSAGE_BYTES, Page, Request};
use custos_testkit::memory::{self, Mapping};
use serde_json::json;

use crate::ingest::protection::AUDITD;
use crate::investigation::case::FLEET;
use crate::support::harness::{Mesh, NODES, QUICK, files_under, wait_until};
use crate::support::intruder::{AsReader, StolenState, id, rewrite};

const WAIT: Duration = Duration::from_secs(60);

/// A line that compression leaves as it is.
fn marker(seed: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    std::iter::repeat_with(|| random.u8(..)).filter(|byte| *byte != b'\n').take(4000).chain(*b"\n").collect()
}

/// The blocks of n1 as each node sends them, inside the connection's own encryption.
fn frames(mesh: &Mesh) -> Vec<Vec<u8>> {
    let fleet_file = FleetFile::read(&mesh.path("admin/fleet.toml")).unwrap();
    let roster = read_roster(&mesh.path("admin"), &fleet_file.id()).unwrap();
    let (fleet, key) = (roster.fleet.clone(), AsReader::of(&mesh.path("admin")).key);
    let config = custos_net::Config { key, listen: None, fleet_file, roster: Some(roster), roster_dir: None };
    let request = Request::Blocks { origin: id("n1"), blocks: Span::new(1, 100).unwrap() };
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let (net, mut frames) = (Net::start(config).unwrap().0, Vec::new());
        for node in fleet.active_nodes() {
            let (page, mut link) = net.ask::<Page>(node.into(), &request, MAX_MESSAGE_BYTES, WAIT).await.unwrap();
            for _ in 0..page.count {
                frames.push(link.receive_bytes(MAX_BLOCK_BYTES, WAIT).await.unwrap());
            }
        }
        frames
    })
}

/// Plants a marker by each way that passes a node's disk, and gives the kinds of place that keep a piece of one.
fn places_with_a_marker(encryption: &str) -> Vec<&'static str> {
    let mut mesh = Mesh::enrolled(&format!("{QUICK} --encryption {encryption}"), &NODES[..3]);
    let markers = [1, 2, 3].map(marker);
    fs::write(mesh.path("app.log"), &markers[0]).unwrap();
    mesh.configure(&format!("{AUDITD}[sources.app]\nkind = 'file'\npaths = [{:?}]\n", mesh.path("app.log")));
    // It logs before any member has given it the terms.
    mesh.start("n1");
    mesh.wait_for_records("app", 1);
    mesh.start_all(&NODES[..3]);
    let mut plugin = mesh.start_plugin();
    plugin.0.stdin.as_mut().unwrap().write_all(&markers[1]).unwrap();
    mesh.wait_for_records("audit", 1);
    mesh.feed("n1", "fed", &markers[2], "--wait replicated");
    mesh.wait_until_settled("n1");

    let secrets = markers.clone().map(|marker| (String::new(), marker));
    let has_one = |contents: Vec<Vec<u8>>| {
        !memory::search(&Vec::from_iter(contents.into_iter().map(Mapping::of)), &secrets).is_empty()
    };
    let under = |dirs: &[&str]| {
        let files = dirs.iter().flat_map(|dir| files_under(&mesh.path(dir)));
        has_one(files.filter_map(|path| fs::read(path).ok()).collect())
    };
    wait_until("the spool has let go of what is committed", || !under(&["n1/spool"]));
    let places = [
        ("origin", under(&["n1"])),
        ("origin's state", under(&["n1/state"])),
        ("holders", under(&["n2", "n3"])),
        ("collector", under(&["admin"])),
        ("frames", has_one(frames(&mesh))),
    ];
    // The reads have added a block, without which a fetch would be incomplete.
    mesh.feed("n1", "last", b"last\n", "--wait replicated");
    mesh.kill("n1");
    for (source, marker) in ["app", "audit", "fed"].into_iter().zip(markers) {
        assert!(mesh.fetch("n1", source, 0).stdout == marker, "{source}");
    }
    places.into_iter().filter(|(_, has_one)| *has_one).map(|(place, _)| place).collect()
}

#[test]
fn after_the_commit_no_file_and_no_frame_has_a_planted_marker() {
    assert_eq!(places_with_a_marker("on"), [""; 0]);
}

#[test]
fn without_encryption_the_same_search_finds_them() {
    assert_eq!(places_with_a_marker("off"), ["origin", "holders", "frames"]);
}

#[test]
fn a_running_fleet_begins_to_encrypt_and_says_which_blocks_stay_plain() {
    let mut mesh = Mesh::running(&format!("{QUICK} --encryption off"), &NODES[..3]);
    mesh.init_node("n4");
    mesh.feed("n1", "audit", b"plain\n", "--wait replicated");
    mesh.expect("custos-node status --dir n1", 0, "off: its holders can read block 1-2");
    mesh.expect("custos-admin new-epoch --dir admin", 2, "set --encryption on");
    mesh.expect("custos-admin set --dir admin --encryption ON", 0, "Epoch 1 has begun");
    mesh.expect("custos-admin set --dir admin --encryption on", 0, "nothing changed");
    wait_until("it has the terms", || mesh.status("n1")["epoch"] == 1);
    mesh.feed("n1", "audit", b"secret\n", "--wait replicated");
    mesh.wait_until_settled("n1");
    let plain = json!([{"first": 1, "last": 2}]);
    assert_eq!([&mesh.status("n1")["plain_blocks"], &mesh.report("n1")["plain_blocks"]], [&plain; 2]);
    mesh.expect("custos-node status --dir n1", 0, "on, to epoch 1; still plain: block 1-2");
    assert!(mesh.run("custos-admin report --dir admin").text().contains("PLAIN BLOCKS"));

    mesh.expect("custos-admin enrol --dir admin n4", 0, "stay plain until they have this roster: n4");
    mesh.ok("custos-admin set --dir admin --encryption off");
    wait_until("it has the terms", || mesh.status("n1")["epoch"].is_null());
    mesh.feed("n1", "audit", b"plain again\n", "--wait replicated");
    mesh.kill("n1");
    let fetch = "custos-reconstruct fetch --dir admin --node n1 --source audit --output - --bundle case";
    assert_eq!(mesh.ok(fetch).stdout, b"plain\nsecret\nplain again\n");
    mesh.expect(&format!("custos-reconstruct verify {FLEET} case"), 0, "VERIFIED");
}

/// Root on n1 has spoiled the body of block 4, the wraps of 6 and 7, and the epoch of 8 and 9.
pub(crate) fn with_spoiled_blocks() -> Mesh {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    let dir = mesh.path("n1");
    let mut run = |record: Option<&[u8]>| {
        mesh.start("n1");
        record.into_iter().for_each(|record| mesh.feed("n1", "audit", record, ""));
        mesh.stop("n1");
    };
    run(Some(b"before\n"));
    let stolen = StolenState::take(&dir);
    run(None);
    rewrite(&dir, "log", "n1", |log| {
        log[3].body = b"nonsense".into();
        log[3].envelop_again(&stolen);
    });
    let set_epoch = |epoch| {
        let mut state = StolenState::take(&dir);
        state.epoch = Some(epoch);
        state.put_back(&dir);
    };
    let epoch = stolen.epoch.unwrap();
    let other_key = UnwrapKey::derive(&[1; 32].into()).1;
    for false_epoch in [Epoch { key: other_key, ..epoch }, Epoch { number: 99, ..epoch }] {
        set_epoch(false_epoch);
        run(None);
    }
    set_epoch(epoch);
    mesh.start_all(&NODES[..3]);
    mesh.feed("n1", "audit", b"after\n", "--wait replicated");
    mesh.wait_until_settled("n1");
    mesh
}

#[test]
fn a_host_that_encrypts_nonsense_is_caught_at_the_first_fetch_and_proven_to_a_stranger() {
    let mut mesh = with_spoiled_blocks();
    assert_eq!(mesh.lasting_alerts(), [""; 0]);
    mesh.kill("n1");
    mesh.expect("custos-reconstruct fetch --dir admin --node n1 --blocks 5-10 --bundle gap", 1, "INCOMPLETE");
    let fetch = "custos-reconstruct fetch --dir admin --node n1 --source audit --output - --bundle case --summary sum";
    assert_eq!(mesh.expect(fetch, 1, "what it encrypted as block 4 is not what it signed").stdout, b"before\nafter\n");
    let summary: serde_json::Value = serde_json::from_slice(&fs::read(mesh.path("sum")).unwrap()).unwrap();
    let gaps = summary["logs"][0]["gaps"]
        .as_array()
        .unwrap()
        .iter()
        .map(|gap| format!("{} {}", gap["cause"], gap["blocks"]["last"]));
    assert_eq!(Vec::from_iter(gaps), [r#""tampered" 4"#, r#""unreadable" 9"#]);

    assert_eq!(mesh.lasting_alerts(), ["tampered n1", "unreadable n1"]);
    let alert = mesh.wait_for_alert("unreadable", "n1");
    assert_eq!([&alert["blocks"], &alert["reporters"]], [&json!([{"first": 6, "last": 9}]), &json!(["admin"])]);
    mesh.ok(&format!("custos-admin ack --dir admin {}", alert["id"]));
    mesh.expect(fetch, 1, "FINDINGS");
    assert_eq!(mesh.lasting_alerts().len(), 2, "a second fetch has raised more");

    mesh.expect("custos-reconstruct evidence --dir admin --node n1 --output finding", 1, "");
    for file in ["case", "finding"] {
        mesh.expect(&format!("custos-reconstruct verify {FLEET} {file}"), 1, "Finding    tampered, block 4");
    }
}
