//! The administrator's host is lost, and comes back from a backup.

use std::fs;
use std::process::Command;

use crate::support::harness::{Mesh, NODES, QUICK, wait_until};

const OPERATIONS: &str = include_str!("../../../../../../docs/operations.md");
const KEYS: [&str; 3] = ["collector.key", "fleet.key", "reader.key"];

impl Mesh {
    /// It has changed in every way since `files` were backed up.
    fn with_a_lost_host(files: &[&str]) -> Self {
        let mut mesh = Mesh::running(QUICK, &NODES[..3]);
        fs::create_dir(mesh.path("backup")).unwrap();
        for file in files {
            fs::copy(mesh.path("admin").join(file), mesh.path("backup").join(file)).unwrap();
        }
        mesh.feed("n1", "app", b"before\n", "--wait replicated");
        mesh.add_node("n4");
        mesh.start("n4");
        mesh.ok("custos-admin new-epoch --dir admin");
        wait_until("all encrypt to it", || NODES[..4].iter().all(|node| mesh.status(node)["epoch"] == 2));
        mesh.feed("n1", "app", b"after\n", "--wait replicated");
        mesh.kill("admin");
        fs::rename(mesh.path("admin"), mesh.path("lost")).unwrap();
        fs::create_dir(mesh.path("admin")).unwrap();
        mesh
    }

    fn shell(&self, line: &str) {
        assert!(Command::new("sh").args(["-c", line]).current_dir(self.path("")).status().unwrap().success(), "{line}");
    }

    fn assert_it_alerts_enrols_and_fetches(&mut self) {
        self.wait_until_settled("n1");
        assert_eq!(self.fetch_text("app"), "before\nafter\n");
        self.add_node("n5");
        self.start("n5");
        self.feed("n5", "app", b"new\n", "--wait replicated");
        assert_eq!(self.fetch("n5", "app", 0).stdout, b"new\n");
        assert_eq!(self.lasting_alerts(), [""; 0]);
        self.kill("n2");
        self.start("n2");
        self.wait_for_alert("unclean-restart", "n2");
    }
}

#[test]
fn the_runbook_works_as_it_is_written() {
    let mut mesh = Mesh::with_a_lost_host(&[&KEYS[..], &["config.toml"]].concat());
    let (_, runbook) = OPERATIONS.split_once("### Restoring the administrator's host").unwrap();
    let lines =
        Vec::from_iter(runbook.lines().skip_while(|line| *line != "```sh").skip(1).take_while(|it| *it != "```"));
    assert!(lines.iter().any(|line| line.contains("restore")));
    for line in lines {
        let line = line.replace("/media/", "").replace("/var/lib/custos-admin", "admin");
        match line.replace("web-1:7401", &mesh.address("n1")) {
            line if line == "systemctl start custos-collector" => mesh.start("admin"),
            line if line.starts_with("custos-admin restore") => {
                _ = mesh.expect(&format!("{line} --dir admin"), 0, "4 nodes and 2 epochs")
            }
            line if line.starts_with("custos-admin") => {
                assert!(mesh.run(&format!("{line} --dir admin")).text().contains("n4"))
            }
            line => mesh.shell(&line.replace("custos-admin:", "$(id -u):$(id -g)")),
        }
    }
    assert_eq!(fs::read(mesh.path("admin/fleet.toml")).unwrap(), fs::read(mesh.path("lost/fleet.toml")).unwrap());
    mesh.assert_it_alerts_enrols_and_fetches();
}

#[test]
fn the_collector_may_come_back_at_another_address_with_a_fleet_key_that_is_offline_and_not_the_first() {
    let mut mesh = Mesh::with_a_lost_host(&["collector.key", "reader.key"]);
    mesh.start("lost");
    mesh.ok("custos-admin rotate-key --dir lost --new-key offline.key");
    let version = mesh.status("n1")["roster_version"].as_u64().max(Some(7));
    wait_until("n3 has that roster", || mesh.status("n3")["roster_version"].as_u64() >= version);
    mesh.kill("lost");
    mesh.shell("cp backup/* admin");
    let (restore, moved) =
        (format!("custos-admin restore --dir admin --from {}", mesh.address("n3")), mesh.address("n9"));
    mesh.expect(&restore, 2, "nothing shows which fleet this is");
    for _ in 0..2 {
        mesh.ok(&format!("{restore} --key offline.key --listen {moved} --advertise {moved}"));
    }
    fs::rename(mesh.path("offline.key"), mesh.path("admin/fleet.key")).unwrap();
    mesh.start("admin");
    mesh.assert_it_alerts_enrols_and_fetches();
}

#[test]
fn init_refuses_a_backup_and_each_slip_is_named_and_changes_nothing() {
    let mut mesh = Mesh::with_a_lost_host(&KEYS);
    let restore = |from: &str| format!("custos-admin restore --dir admin --from {from}");
    mesh.expect(&restore(&mesh.address("n1")), 2, "put the keys from your backup there first");
    mesh.shell("cp backup/* admin");
    mesh.ok(&format!("custos-admin init --dir other --listen {}", mesh.address("n8")));
    mesh.start("other");
    mesh.expect(&restore(&mesh.address("n9")), 2, "Connection refused");
    mesh.expect(&restore(&mesh.address("n8")), 2, "it is of another fleet");
    for wrong in ["--key other/fleet.key", "--fleet other/fleet.toml"] {
        mesh.expect(&format!("{} {wrong}", restore(&mesh.address("n1"))), 2, "it belongs to another fleet");
    }
    for _ in 0..2 {
        mesh.expect("custos-admin init --dir admin", 2, "custos-admin restore");
    }
    assert!(!mesh.path("admin/roster").exists());
    mesh.ok(&format!("{} --listen {}", restore(&mesh.address("n1")), mesh.address("admin")));
    mesh.start("admin");
    mesh.expect(&restore(&mesh.address("n1")), 2, "another daemon is already using");
}
