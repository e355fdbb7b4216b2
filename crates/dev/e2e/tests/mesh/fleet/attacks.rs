//! The attacks of the Custos paper's section IX on a node's own log. Their variants are in `sim/src/scenarios`.

use std::fs;

use custos_evidence::audit::{Head, Offer, SignedHead};
use custos_evidence::block_key::ChainCache;
use custos_evidence::header::SignedHeader;
use custos_evidence::{Digest, Statement};
use custos_host::fleet::fleet_file::read_roster;
use custos_testkit::TIME;
use rustix::process::Signal;
use serde_json::json;

use crate::support::harness::{Mesh, NODES, QUICK, files_under, wait_until};
use crate::support::intruder::{Opened, StolenState, rewrite};

const BEFORE: &[u8] = b"login alice\n";
const EVIDENCE: &[u8] = b"login mallory\nsudo by mallory\ncat /etc/shadow\n";
const AFTER: &[u8] = b"logout alice\n";

/// `n1` is stopped, and no peer has seen its log: a start block, the three texts above, and a stop block.
pub(crate) fn unreplicated_log(nodes: &[&str]) -> Mesh {
    let mut mesh = Mesh::enrolled(QUICK, nodes);
    mesh.start("n1");
    [BEFORE, EVIDENCE, AFTER].iter().for_each(|text| mesh.feed("n1", "audit", text, ""));
    mesh.stop("n1");
    mesh
}

/// Starts the fleet, and checks that it raises `kind` for blocks 3 to `last` and nothing else, that the rest of the
/// log is still replicated, and that a stranger can verify both.
#[track_caller]
fn assert_found(mut mesh: Mesh, kind: &str, last: u64, survivors: &[&[u8]]) {
    mesh.start_all(&NODES[..3]);
    mesh.wait_until_settled("n1");
    assert_eq!(mesh.lasting_alerts(), [format!("{kind} n1")]);
    assert_eq!(mesh.wait_for_alert(kind, "n1")["blocks"], json!([{"first": 3, "last": last}]));
    mesh.kill("n1");
    mesh.expect(
        "custos-reconstruct fetch --dir admin --node n1 --source audit --output out.log --bundle case.custos",
        1,
        "Gap ",
    );
    assert_eq!(fs::read(mesh.path("out.log")).unwrap(), survivors.concat());
    mesh.expect(
        "custos-reconstruct verify --fleet admin/fleet.toml case.custos",
        1,
        &format!("Finding    {kind}, block 3"),
    );
}

fn with_log_changed(change: impl FnOnce(&mut Vec<Opened>)) -> Mesh {
    let mesh = unreplicated_log(&NODES[..3]);
    rewrite(&mesh.path("n1"), "log", "n1", change);
    mesh
}

#[test]
fn deleting_a_block_leaves_it_missing() {
    assert_found(with_log_changed(|log| drop(log.remove(2))), "missing", 3, &[BEFORE, AFTER]);
}

#[test]
fn editing_a_record_is_tampering() {
    let mesh = with_log_changed(|log| log[2].change_records(|records| records[2] = b"cat /etc/shells\n"));
    assert_found(mesh, "tampered", 3, &[BEFORE, AFTER]);
}

#[test]
fn truncating_the_log_leaves_its_end_missing() {
    let mesh = unreplicated_log(&NODES[..3]);
    let [segment] = files_under(&mesh.path("n1/log")).try_into().unwrap();
    let bytes = fs::read(&segment).unwrap();
    let fifth_frame = bytes.windows(4).enumerate().filter(|(_, window)| window == b"\xC5FRM").nth(4).unwrap().0;
    fs::write(segment, &bytes[..fifth_frame]).unwrap();
    assert_found(mesh, "missing", 5, &[BEFORE]);
}

#[test]
fn editing_the_disk_under_a_running_daemon_is_declared() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    mesh.start("n1");
    [BEFORE, EVIDENCE].iter().for_each(|text| mesh.feed("n1", "audit", text, ""));
    let [segment] = files_under(&mesh.path("n1/log")).try_into().unwrap();
    let mut bytes = fs::read(&segment).unwrap();
    let inside_last_header = bytes.len() - 100;
    bytes.remove(inside_last_header);
    fs::write(segment, bytes).unwrap();
    mesh.feed("n1", "audit", AFTER, "");
    assert_found(mesh, "missing", 3, &[BEFORE, AFTER]);
}

#[test]
fn killing_the_logger_is_reported_and_so_is_its_return() {
    let mut mesh = Mesh::running(QUICK, &NODES);
    mesh.wait_until_settled("n1");
    mesh.kill("n1");
    let is_open =
        |mesh: &Mesh| mesh.alerts().iter().any(|alert| alert["kind"] == "unresponsive" && alert["state"] == "open");
    mesh.wait_for_alert("unresponsive", "n1");
    // The collector's own probe would raise it too. Reporters show that gossip reached the witnesses.
    wait_until("witnesses bear it out", || {
        mesh.alerts().iter().any(|alert| alert["reporters"].as_array().unwrap().len() >= 3)
    });
    assert!(is_open(&mesh));

    mesh.start("n1");
    let unclean = mesh.wait_for_alert("unclean-restart", "n1");
    wait_until("unresponsive is resolved", || !is_open(&mesh));
    mesh.expect(&format!("custos-admin ack --dir admin {} 999", unclean["id"]), 2, "there is no alert 999");
    mesh.expect("custos-admin alerts --dir admin", 1, "unclean-restart on n1");
    mesh.ok(&format!("custos-admin ack --dir admin {}", unclean["id"]));
    assert_eq!(mesh.wait_for_alert("unclean-restart", "n1")["state"], "acknowledged");
}

#[test]
fn freezing_the_logger_is_reported() {
    let mesh = Mesh::running(QUICK, &NODES[..2]);
    mesh.wait_until_settled("n1");
    mesh.signal("n1", Signal::STOP);
    mesh.wait_for_alert("unresponsive", "n1");
    mesh.signal("n1", Signal::CONT);
    wait_until("it is resolved", || mesh.alerts().iter().all(|alert| alert["state"] == "resolved"));
    assert_eq!(mesh.lasting_alerts(), [""; 0]);
}

#[test]
fn rolling_back_to_a_clean_snapshot_is_a_fork_even_if_the_new_log_outgrows_the_old() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.feed("n1", "audit", BEFORE, "--wait replicated");
    mesh.stop("n1");
    let snapshot: Vec<_> = ["n1/state", "n1/log"].iter().flat_map(|dir| files_under(&mesh.path(dir))).collect();
    let snapshot: Vec<_> = snapshot.into_iter().map(|path| (fs::read(&path).unwrap(), path)).collect();
    mesh.start("n1");
    mesh.feed("n1", "audit", EVIDENCE, "--wait replicated");
    mesh.wait_until_settled("n1");
    ["n1", "n2", "n3", "admin"].iter().for_each(|name| mesh.kill(name));

    snapshot.iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap());
    mesh.start("n1");
    (0..4).for_each(|_| mesh.feed("n1", "audit", AFTER, ""));
    mesh.start_all(&NODES[..3]);
    mesh.wait_for_alert("fork", "n1");
    mesh.wait_until_settled("n1");
    assert_eq!(mesh.lasting_alerts(), ["fork n1", "unclean-restart n2", "unclean-restart n3"]);

    let branches = [[BEFORE, EVIDENCE].concat(), [BEFORE, &AFTER.repeat(4)].concat()];
    let assert_both = |mesh: &Mesh| {
        for (number, records) in (1..).zip(&branches) {
            let fetch = format!("custos-reconstruct fetch --dir admin --node n1 --source audit --branch {number}");
            let fetched = mesh.expect(&format!("{fetch} --output - --bundle case"), 1, "forks");
            assert!(fetched.stdout == *records && !fetched.stderr.contains("Gap"), "{}", fetched.text());
            mesh.expect("custos-reconstruct verify --fleet admin/fleet.toml case", 1, "fork, block");
        }
    };
    assert_both(&mesh);
    mesh.expect("custos-reconstruct fetch --dir admin --node n1 --source audit --branch 3", 2, "the log has 2");
    mesh.stop("n1");
    mesh.ok("custos-node recover --dir n1");
    mesh.ok("custos-admin enrol --dir admin --recover n1");
    assert_both(&mesh);
}

#[test]
fn fetch_shows_a_rollback_that_no_auditor_has_met_yet() {
    // Rounds are an hour apart, and the auditor is away when the node starts again and invites it.
    let mut mesh = Mesh::running("--period 1h --timeout 2s --replicas 1", &NODES[..2]);
    mesh.feed("n1", "audit", BEFORE, "");
    let snapshot = StolenState::take(&mesh.path("n1"));
    mesh.feed("n1", "audit", EVIDENCE, "");
    ["n1", "n2", "admin"].iter().for_each(|name| mesh.stop(name));
    snapshot.put_back(&mesh.path("n1"));
    mesh.start("n1");
    mesh.feed("n1", "audit", AFTER, "");
    mesh.start("n2");
    assert!(mesh.fetch("n1", "audit", 1).stderr.contains("fork"));
}

#[test]
fn all_of_a_nodes_state_cannot_rewrite_a_committed_block() {
    let mesh = unreplicated_log(&NODES[..3]);
    let stolen = StolenState::take(&mesh.path("n1"));
    rewrite(&mesh.path("n1"), "log", "n1", |log| {
        log[2].change_records(|records| records.truncate(1));
        log[2].sign_again(&stolen.key);
    });
    assert_found(mesh, "tampered", 3, &[BEFORE, AFTER]);
}

#[test]
fn all_of_a_nodes_state_cannot_cut_off_the_block_just_committed() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    mesh.start("n1");
    [BEFORE, EVIDENCE].iter().for_each(|text| mesh.feed("n1", "audit", text, ""));
    mesh.kill("n1");
    let mut stolen = StolenState::take(&mesh.path("n1"));
    let (fleet, cache) = (read_roster(&mesh.path("admin"), &stolen.fleet).unwrap().fleet, &mut ChainCache::default());

    rewrite(&mesh.path("n1"), "log", "n1", |log| {
        let head_at = |header: &SignedHeader| {
            let (header, challenge, offer) = (header.unchecked().clone(), Digest::default(), Offer::Nothing.digest());
            SignedHead::new(
                Head { header, serial: (1, 1), time: TIME, watermark: 0, pending: 0, challenge, offer },
                &stolen.key,
            )
        };
        assert!(head_at(&log[2].header).verify(&fleet, cache).is_ok(), "the stolen key is the real one");
        assert!(head_at(&log[1].header).verify(&fleet, cache).is_err());
        log[2].sign_again(&stolen.key);
        assert!(log[2].header.verify(&fleet, cache).is_err());
        log.truncate(2);
        stolen.last_header = Some(log[1].header.clone());
    });
    stolen.put_back(&mesh.path("n1"));
    mesh.start_all(&NODES[..3]);
    assert_eq!(mesh.wait_for_alert("missing", "n1")["blocks"], json!([{"first": 3, "last": 3}]));
}
