//! Ordinary mistakes, each of which `doctor` has to name with its cure.

use std::fs;
use std::process::Command;

use crate::fleet::retention::clock_off_by;
use crate::ingest::sources::APP;
use crate::support::harness::{Mesh, NODES, QUICK, json_lines, wait_until};

impl Mesh {
    /// Each as "check: text".
    fn faults(&self, node: &str) -> Vec<String> {
        let ran = self.run(&format!("custos-node doctor --dir {node} --json"));
        let faults = json_lines(&ran.stdout).into_iter().filter(|remark| remark["result"] == "fault");
        let faults = Vec::from_iter(faults.map(|it| format!("{}: {}", it["check"], it["text"]).replace('"', "")));
        assert_eq!(ran.status, Some(i32::from(!faults.is_empty())), "{}", ran.text());
        faults
    }

    /// Waits until one fault has all of `words`.
    #[track_caller]
    fn diagnose(&self, node: &str, words: &[&str]) {
        wait_until(&format!("doctor says {words:?}"), || {
            let faults = self.faults(node);
            eprintln!("{faults:#?}");
            faults.iter().any(|fault| words.iter().all(|word| fault.contains(word)))
        });
    }

    fn wait_until_well(&self, node: &str) {
        wait_until(&format!("{node} has no fault"), || self.faults(node).is_empty());
    }

    fn reconfigure(&self, rest: &str) {
        self.configure(rest);
        self.ok("custos-node reload --dir n1");
    }
}

#[test]
fn mistakes_in_the_fleet_are_named() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.wait_until_well("n1");
    wait_until("it has met the collector", || mesh.status("n1")["last_collector_contact"].is_string());
    mesh.expect("custos-node status --dir n1", 0, "Collector   last contact");

    // A closed port, a name that does not resolve, and another member's port.
    let (closed, of_the_collector) = (mesh.address("n9"), mesh.address("admin"));
    for (address, words) in
        [(&*closed, "Open that port"), ("no..such:7401", "Put that name into DNS"), (&of_the_collector, "another key")]
    {
        mesh.ok(&format!("custos-admin set --dir admin --node n1 --address {address}"));
        mesh.diagnose("n1", &["Address: ", "cannot dial this node at", address, words, "set --node n1 --address"]);
    }
    mesh.expect(
        &format!("custos-admin set --dir admin --node n1 --address {}", mesh.address("n2")),
        2,
        "n2 already has",
    );
    mesh.ok(&format!("custos-admin set --dir admin --node n1 --address {}", mesh.address("n1")));
    mesh.wait_until_well("n1");

    mesh.stop("n3");
    mesh.diagnose("n1", &["Peers: n3 at", "does not answer", "run `custos-node doctor` there"]);
    mesh.diagnose("n3", &["Daemon: it is not running", "systemctl start"]);
    mesh.spawn("n3", Some(&clock_off_by(3600)));
    mesh.diagnose("n3", &["Clock: the clock is", "ahead", "timedatectl"]);
    mesh.wait_until_well("n1");

    mesh.ok("custos-admin revoke --dir admin n2");
    mesh.diagnose("n2", &["revoked", "custos-node recover"]);
    mesh.stop("admin");
    mesh.diagnose("n1", &["Collectors: ", "does not answer", "start custos-collector"]);
}

#[test]
fn mistakes_in_joining_are_named() {
    let mut mesh = Mesh::running(QUICK, &NODES[..1]);
    mesh.init_node("n2");
    mesh.start("n2");
    mesh.diagnose("n2", &["Enrolment: n2 is not enrolled", "custos-admin enrol"]);

    // Its fleet.toml is from an earlier try, at the same address.
    mesh.ok(&format!("custos-admin init --dir earlier --listen {}", mesh.address("admin")));
    mesh.ok(&format!("custos-node init --dir n3 --name n3 --listen {} --fleet earlier/fleet.toml", mesh.address("n3")));
    mesh.start("n3");
    mesh.diagnose("n3", &["Collectors: ", "another key", "the wrong fleet"]);

    let init = |dir: &str, name: &str, at: &str| {
        mesh.ok(&format!(
            "custos-node init --dir {dir} --name {name} --listen {} --fleet admin/fleet.toml",
            mesh.address(at)
        ))
    };
    init("n4", "n1", "n4");
    fs::copy(mesh.path("admin/roster"), mesh.path("n4/roster")).unwrap();
    mesh.diagnose("n4", &["Enrolment: the roster has n1 with other keys", "another --name"]);
    init("n5", "n5", "n1");
    mesh.expect("custos-admin enrol --dir admin n5", 2, "n1 already has the address");
}

#[test]
fn mistakes_on_the_host_are_named() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.configure("[sources.app]\nknid = 'file'\n");
    mesh.diagnose("n1", &["Daemon: ", "config.toml is not valid", "custos-node reload"]);
    mesh.configure(APP);
    mesh.diagnose("n1", &["Sources: the daemon reads other sources", "custos-node reload"]);
    mesh.reconfigure(APP);
    mesh.diagnose("n1", &["Sources: app: ", "app.log"]);
    mesh.reconfigure("[sources.audit]\nkind = 'auditd'\n");
    mesh.diagnose("n1", &["Auditing: auditd or its plugin is not running", "start auditd"]);
    mesh.reconfigure("[storage]\nreserve = '100%'\n");
    mesh.diagnose("n1", &["Disk: the disk is below its reserve", "make room"]);
    mesh.reconfigure("");
    mesh.wait_until_well("n1");

    mesh.ok("custos-admin set --dir admin --require-source journal");
    mesh.diagnose("n1", &["Sources: the fleet requires the source journal", "config.toml"]);
    mesh.stop("n1");
    let daemon = mesh.command("custos-node run --dir n1");
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -n 256 && exec \"$@\"", "sh"]).arg(daemon.get_program()).args(daemon.get_args());
    mesh.spawn_as("n1", &mut limited);
    mesh.diagnose("n1", &["Descriptors: ", "may have 256", "LimitNOFILE"]);
}
