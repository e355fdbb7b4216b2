//! Hosts that come and go while the fleet key is offline.

use std::fs;

use crate::support::harness::{Mesh, NODES, wait_for, wait_until};
use crate::support::passing_hosts::PassingHosts;

impl Mesh {
    /// So many peers, and a token for ephemeral hosts.
    pub(crate) fn for_ephemeral_hosts(peers: usize) -> Self {
        let mesh = Self::delegated(&NODES[..peers]);
        mesh.issue("--names n* --ephemeral --hosts 100000 --until 1d");
        mesh
    }

    pub(crate) fn arrive(&mut self, host: &str, line: &str) {
        self.expect(&self.join_command(host, &format!("--name {host}")), 0, "as an ephemeral host");
        self.start(host);
        self.feed(host, "app", line.as_bytes(), "--wait replicated");
    }

    pub(crate) fn depart(&mut self, host: &str) {
        self.expect(&format!("custos-node leave --dir {host}"), 0, "The delegate closes it");
        assert!(wait_for("the daemon ends", || self.has_ended(host)).success());
        self.kill(host);
    }

    pub(crate) fn wait_until_hosts_are_retired(&self) {
        let are_gone = |metric: &&str| self.metric(metric) == Some(0);
        wait_until("no host is in memory", || ["ephemeral_hosts", "closed_hosts_in_memory"].iter().all(are_gone));
    }

    /// Of many retired hosts, some are always awake for a spot check.
    pub(crate) fn wait_until_most_hosts_are_retired(&self) {
        wait_until("few hosts are in memory", || {
            self.metric("ephemeral_hosts") == Some(0) && self.metric("closed_hosts_in_memory") < Some(16)
        });
    }

    /// With the kinds that may pass for the nodes of the roster, as "kind node".
    pub(crate) fn alerts_of_hosts(&self) -> Vec<String> {
        let alerts = self
            .alerts()
            .into_iter()
            .filter(|it| it["kind"] != "unresponsive" || !NODES.contains(&it["node"].as_str().unwrap()));
        alerts.map(|it| format!("{} {}", it["kind"], it["node"]).replace('"', "")).collect()
    }
}

#[test]
fn a_host_that_leaves_raises_nothing_and_its_log_stays_for_anyone_to_verify() {
    let mut mesh = Mesh::for_ephemeral_hosts(3);
    let roster = fs::read(mesh.path("admin/roster")).unwrap();
    mesh.expect(&mesh.join_command("n10", "--name n1"), 2, "n1 is a node of the roster");
    mesh.arrive("n11", "first life\n");
    mesh.expect(&mesh.join_command("n12", "--name n11"), 2, "another host is still enrolled as n11");
    assert_eq!([&mesh.report("n11")["ephemeral"], &mesh.report("n1")["ephemeral"]], [true, false]);
    mesh.depart("n11");
    mesh.wait_until_hosts_are_retired();
    assert!(!mesh.run("custos-admin report --dir admin").text().contains("n11"));
    assert!(!crate::operation::monitoring::ask(&mesh.address("n80"), "GET /").contains("n11"));
    assert!(mesh.wait_for_ranges("n11").iter().all(|range| range["state"] == "replicated"));

    // A cloud gives the name to the next host.
    fs::remove_dir_all(mesh.path("n11")).unwrap();
    mesh.arrive("n11", "second life\n");
    assert_eq!(mesh.status("n11")["generation"], 2);
    mesh.depart("n11");
    mesh.wait_until_hosts_are_retired();
    assert_eq!(mesh.alerts_of_hosts(), [""; 0]);
    assert_eq!(fs::read(mesh.path("admin/roster")).unwrap(), roster);

    for node in &NODES[..3] {
        mesh.stop(node);
        mesh.start(node);
    }
    mesh.stop("admin");
    assert_eq!(mesh.fetch("n11", "app", 0).stdout, b"first life\nsecond life\n");
    mesh.ok("custos-reconstruct fetch --dir admin --node n11 --bundle case");
    mesh.ok("custos-reconstruct prove case --source app --generation 2 --record 1 --output proof");
    for file in ["case", "proof"] {
        mesh.expect(&format!("custos-reconstruct verify --fleet admin/fleet.toml {file}"), 0, "join token");
    }
}

#[test]
fn a_collector_that_has_lost_its_passes_gives_a_used_name_its_next_generation() {
    let mut mesh = Mesh::for_ephemeral_hosts(3);
    mesh.arrive("n11", "first life\n");
    mesh.depart("n11");
    mesh.wait_until_hosts_are_retired();
    mesh.stop("admin");
    ["n11", "admin/passes"].into_iter().for_each(|lost| fs::remove_dir_all(mesh.path(lost)).unwrap());
    mesh.start("admin");
    mesh.arrive("n11", "second life\n");
    assert_eq!(mesh.fetch("n11", "app", 0).stdout, b"first life\nsecond life\n");
}

#[test]
fn dropping_joined_hosts_works_after_the_delegation_has_ended() {
    let mut mesh = Mesh::for_ephemeral_hosts(3);
    mesh.arrive("n11", "a thief's\n");
    mesh.ok("custos-admin delegate --dir admin --revoke --key offline.key");
    assert_eq!(mesh.metric("ephemeral_hosts"), Some(1));
    mesh.ok("custos-admin delegate --dir admin --revoke --drop-joined --key offline.key");
    wait_until("it is out", || mesh.metric("ephemeral_hosts") == Some(0));
}

#[test]
fn a_host_that_vanishes_raises_one_alert_and_is_closed() {
    let mut mesh = Mesh::for_ephemeral_hosts(3);
    mesh.ok("custos-admin set --dir admin --shutdown-grace 4s --key offline.key");
    mesh.arrive("n11", "last words\n");
    mesh.arrive("n12", "scaled in\n");
    mesh.kill("n11");
    mesh.stop("n12");
    mesh.wait_for_alert("unresponsive", "n11");
    mesh.wait_until_hosts_are_retired();
    assert_eq!(mesh.alerts_of_hosts(), ["unresponsive n11"]);
    assert_eq!(mesh.open_alerts("unresponsive").iter().filter(|it| it["node"] == "n11").count(), 1);
    assert_eq!(mesh.fetch("n11", "app", 0).stdout, b"last words\n");

    // It was only away.
    mesh.ok("custos-node recover --dir n12 --generation 2");
    mesh.arrive("n12", "scaled out\n");
    assert_eq!(mesh.fetch("n12", "app", 0).stdout, b"scaled in\nscaled out\n");
}

#[test]
fn closing_a_running_host_hides_nothing_and_makes_no_block_invalid() {
    let mut mesh = Mesh::for_ephemeral_hosts(3);
    mesh.arrive("n11", "evidence\n");
    mesh.expect("custos-admin revoke --dir admin n11 --reason taken", 0, "Closed n11");
    mesh.wait_for_alert("unresponsive", "n11");
    assert_eq!(mesh.fetch("n11", "app", 0).stdout, b"evidence\n");
    assert!(fs::read_to_string(mesh.path("admin/history.jsonl")).unwrap().contains("taken"));

    // Nor does the end of the delegation.
    mesh.ok("custos-admin delegate --dir admin --revoke --key offline.key");
    assert_eq!(mesh.fetch("n11", "app", 0).stdout, b"evidence\n");
}

#[test]
fn the_logs_of_hosts_that_are_long_gone_are_repaired_even_by_a_collector_that_has_lost_its_report() {
    let mut mesh = Mesh::for_ephemeral_hosts(5);
    let hosts = PassingHosts::of(&mesh);
    hosts.come_and_go(0..12);
    mesh.wait_until_hosts_are_retired();
    let is_held_without = |mesh: &Mesh, gone: &str| {
        (0..12).all(|number| {
            let is_sound = |range: &serde_json::Value| {
                range["state"] == "replicated" && !range["holders"].to_string().contains(gone)
            };
            mesh.wait_for_ranges(&PassingHosts::name(number)).iter().all(is_sound)
        })
    };
    mesh.kill("n1");
    mesh.ok("custos-admin revoke --dir admin n1 --key offline.key");
    wait_until("n1's copies are made anew", || is_held_without(&mesh, "n1"));

    mesh.stop("admin");
    for lost in ["report", "passes"] {
        fs::remove_dir_all(mesh.path("admin").join(lost)).unwrap();
    }
    mesh.start("admin");
    mesh.kill("n2");
    mesh.ok("custos-admin revoke --dir admin n2 --key offline.key");
    wait_until("n2's copies are made anew", || is_held_without(&mesh, "n2"));
    mesh.wait_until_hosts_are_retired();
    assert_eq!(mesh.alerts_of_hosts(), [""; 0]);
    mesh.kill("n3");
    (0..12).for_each(|number| PassingHosts::assert_it_can_be_fetched(&mesh, number));
}

impl Mesh {
    /// A collector that is rebuilding may not know the name yet.
    fn wait_for_ranges(&self, host: &str) -> Vec<serde_json::Value> {
        wait_for(&format!("the report has {host}"), || {
            let ran = self.run(&format!("custos-admin report --dir admin --node {host} --json"));
            let report: serde_json::Value = serde_json::from_slice(&ran.stdout).ok()?;
            report["nodes"][0]["ranges"].as_array().filter(|ranges| !ranges.is_empty()).cloned()
        })
    }
}
