//! Whichever of the collector's files is damaged or lost, every open finding comes back.

use std::fs;
use std::path::Path;

use crate::fleet::attacks::unreplicated_log;
use crate::support::harness::{Mesh, NODES, files_under, wait_until};
use crate::support::intruder::rewrite;

const REPORT_FILES: [&str; 4] = ["alerts", "ledger", "expiries", "notices"];

/// n1 has lost a block, and the alert is saved.
fn with_a_missing_block() -> Mesh {
    let mut mesh = unreplicated_log(&NODES[..3]);
    rewrite(&mesh.path("n1"), "log", "n1", |log| drop(log.remove(2)));
    mesh.start_all(&NODES[..3]);
    mesh.wait_for_alert("missing", "n1");
    mesh.wait_until_settled("n1");
    mesh
}

fn flip_a_bit(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(path, bytes).unwrap();
}

fn remove(path: &Path) {
    fs::remove_file(path).unwrap();
}

fn replace_with_a_folder(path: &Path) {
    remove(path);
    fs::create_dir(path).unwrap();
}

impl Mesh {
    fn restart_collector_after(&mut self, damage: fn(&Path), files: &[&str]) {
        self.stop("admin");
        files.iter().for_each(|file| damage(&self.path("admin").join(file)));
        self.start("admin");
    }

    /// Without `reporters`, which may still grow.
    fn lasting_alerts_in_full(&self) -> Vec<serde_json::Value> {
        let mut alerts = self.alerts();
        alerts.retain(|alert| alert["kind"] != "unresponsive" && alert["kind"] != "under-replicated");
        alerts.iter_mut().for_each(|alert| drop(alert["reporters"].take()));
        alerts
    }

    fn wait_for_the_open_finding(&self) {
        let alert = self.wait_for_alert("missing", "n1");
        assert!(alert["state"] == "open" && alert["blocks"][0]["first"] == 3, "{alert}");
    }
}

#[test]
fn damage_to_one_file_of_the_report_changes_no_alert_even_with_every_node_down() {
    let mut mesh = with_a_missing_block();
    // Only the collector knows of this one.
    fs::remove_dir_all(mesh.path("n2/replicas")).unwrap();
    mesh.wait_for_alert("replica-lost", "n2");
    mesh.ok("custos-admin silence --dir admin --until 1h --kind fork --reason drill");
    NODES[..3].iter().for_each(|node| mesh.kill(node));
    mesh.restart_collector_after(remove, &[]);
    let alerts = mesh.lasting_alerts_in_full();
    for file in REPORT_FILES {
        for damage in [flip_a_bit, remove, replace_with_a_folder] {
            mesh.restart_collector_after(damage, &[&format!("report/{file}")]);
            assert_eq!(mesh.lasting_alerts_in_full(), alerts, "{file}");
            mesh.expect("custos-admin silence --dir admin", 0, "drill");
        }
    }
}

#[test]
fn a_finding_returns_when_both_copies_are_lost_and_when_the_roster_or_the_tokens_are() {
    let mut mesh = with_a_missing_block();
    mesh.restart_collector_after(flip_a_bit, &["report/alerts", "report/alerts.copy"]);
    mesh.wait_for_the_open_finding();
    // The notes have come again.
    wait_until("it has its reporters", || mesh.wait_for_alert("missing", "n1")["reporters"][0].is_string());

    mesh.stop("admin");
    files_under(&mesh.path("admin/report")).iter().for_each(|file| flip_a_bit(file));
    flip_a_bit(&mesh.path("admin/roster"));
    fs::write(mesh.path("admin/tokens.json"), [0; 100]).unwrap();
    mesh.start("admin");
    mesh.wait_for_the_open_finding();
    mesh.wait_until_settled("n1");

    // With no node to ask, the ledger's own evidence does.
    NODES[..3].iter().for_each(|node| mesh.kill(node));
    mesh.restart_collector_after(remove, &["report/alerts", "report/alerts.copy"]);
    mesh.wait_for_the_open_finding();
}
