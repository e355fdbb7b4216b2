//! The signed record of each change to the fleet.

use std::fs;

use serde_json::Value;

use crate::support::harness::{Mesh, NODES, QUICK, json_lines, wait_until};

impl Mesh {
    fn history(&self, status: i32) -> Vec<Value> {
        json_lines(&self.expect("custos-admin history --dir admin --json", status, "").stdout)
    }
}

#[test]
fn every_signing_has_its_reason_on_record_and_the_fleet_keeps_what_an_intruder_erases() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.init_node("n4");
    let signings = [
        ("enrol n4", "enrolled as peer n4"),
        ("set --fanout 3", "w = 3"),
        ("retention --keep 90d --hold n1", "put a hold on n1"),
        ("delegate --names n* --until 1d", "enrol n*"),
        ("new-epoch", "began epoch 2"),
        ("revoke n4", "revoked n4"),
        ("rotate-key --new-key new.key", "replaced the fleet key"),
    ];
    for (index, (command, _)) in signings.iter().enumerate() {
        mesh.ok(&format!("custos-admin {command} --dir admin --reason ticket-{index}"));
    }
    let history = mesh.history(0);
    assert_eq!(history.len(), 3 + signings.len());
    for (index, ((command, effect), record)) in signings.iter().zip(&history[3..]).enumerate() {
        assert_eq!(record["reason"], format!("ticket-{index}"));
        assert!(command.starts_with(record["action"].as_str().unwrap()), "{record}");
        assert!(record["effects"].to_string().contains(effect), "{record}");
    }

    let copies = |dir: &str| fs::read_dir(mesh.path(dir).join("changes")).map_or(0, Iterator::count);
    wait_until("the nodes have all of it", || NODES[..3].iter().all(|node| copies(node) == history.len()));
    mesh.stop("admin");
    let forged = fs::read(mesh.path("admin/changes/5")).unwrap();
    let at = forged.windows(6).position(|it| it == b"ticket").unwrap();
    fs::write(mesh.path("admin/changes/5"), [&forged[..at], b"TICKET", &forged[at + 6..]].concat()).unwrap();
    fs::remove_file(mesh.path("admin/changes/7")).unwrap();
    assert_eq!(mesh.history(0), history);

    NODES[..3].iter().for_each(|node| mesh.stop(node));
    fs::remove_file(mesh.path("admin/changes/7")).unwrap();
    mesh.expect("custos-admin history --dir admin", 1, "NO RECORD of version 7");
    fs::remove_dir_all(mesh.path("admin/changes")).unwrap();
    mesh.expect("custos-admin history --dir admin", 1, "NO RECORD of version 2, 3");
}

#[test]
fn a_retention_says_how_many_blocks_it_would_delete_and_a_year_has_365_days() {
    let mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.ok("custos-admin retention --dir admin --keep 1y");
    let version = mesh.history(0).len();
    for same in ["365d", "1year", "8760h"] {
        mesh.expect(&format!("custos-admin retention --dir admin --keep {same}"), 0, "365");
    }
    assert_eq!(mesh.history(0).len(), version);

    let blocks: u64 =
        NODES[..3].iter().map(|node| mesh.wait_until_settled(node).last().unwrap()["last"].as_u64().unwrap()).sum();
    let refusal = || mesh.expect("custos-admin retention --dir admin --keep 1s", 2, "add --delete-sooner").text();
    wait_until("every block is counted", || refusal().contains(&format!("Today that is {blocks} blocks")));
    assert_eq!(mesh.history(0).len(), version);
}
