//! A fleet whose members, keys and parameters change while it runs.

use std::fs;

use serde_json::Value;

use crate::support::harness::{Mesh, NODES, QUICK, wait_until};

impl Mesh {
    /// Every generation of the node, as the collector in `dir` sees it.
    fn generations(&self, dir: &str, node: &str) -> Vec<Value> {
        let ran = self.run(&format!("custos-admin report --dir {dir} --node {node} --json"));
        serde_json::from_slice::<Value>(&ran.stdout)
            .map_or(Vec::new(), |report| report["nodes"].as_array().unwrap().clone())
    }

    /// Waits until each of the node's blocks has so many holders, not counting `but`.
    fn wait_for_copies(&self, node: &str, copies: usize, but: &[&str]) {
        let is_held = |range: &Value| {
            range["holders"].as_array().unwrap().iter().filter(|it| !but.contains(&it.as_str().unwrap())).count()
                >= copies
        };
        wait_until(&format!("{node} has {copies} copies of everything"), || {
            let logs = self.generations("admin", node);
            let ranges: Vec<_> = logs.iter().flat_map(|log| log["ranges"].as_array().unwrap()).collect();
            !ranges.is_empty() && ranges.into_iter().all(is_held)
        });
    }

    /// Gives the node several blocks, which spread over different holders.
    fn feed_history(&self, node: &str) -> Vec<u8> {
        let lines: Vec<_> = (0..5).map(|number| format!("{node} line {number}\n")).collect();
        lines.iter().for_each(|line| self.feed(node, "audit", line.as_bytes(), "--wait replicated"));
        self.wait_until_settled(node);
        lines.concat().into()
    }

    fn wipe(&mut self, node: &str) {
        self.kill(node);
        fs::remove_dir_all(self.path(node)).unwrap();
    }
}

#[test]
fn replacing_every_node_one_at_a_time_loses_nothing() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    let logs = ["n1", "n2", "n3"].map(|node| (node, mesh.feed_history(node)));
    for (old, new) in [("n1", "n4"), ("n2", "n5"), ("n3", "n6")] {
        mesh.add_node(new);
        mesh.start_all(&[new]);
        if old == "n2" {
            // This one dies without a word.
            mesh.wipe(old);
            mesh.expect("custos-admin revoke --dir admin n2", 0, "Revoked n2. Its log ends with block 6");
            logs.iter().for_each(|(node, _)| mesh.wait_for_copies(node, 2, &[]));
        } else {
            mesh.expect(&format!("custos-node leave --dir {old}"), 0, "has left");
            mesh.stop(old);
            mesh.expect(&format!("custos-node run --dir {old}"), 2, "its log is closed");
            fs::remove_dir_all(mesh.path(old)).unwrap();
            mesh.ok(&format!("custos-admin revoke --dir admin {old}"));
        }
    }
    assert_eq!(mesh.lasting_alerts(), [""; 0]);
    // With r = 2, one more loss must still cost nothing.
    mesh.wipe("n4");
    for (node, log) in logs {
        let fetched = mesh.fetch(node, "audit", 0);
        let end = if node == "n2" { "the administrator closed the log" } else { "it left the fleet" };
        assert!(fetched.stdout == log && fetched.stderr.contains(end), "{}", fetched.stderr);
    }
}

#[test]
fn new_parameters_reach_every_node_and_a_higher_r_reaches_old_blocks() {
    let mesh = Mesh::running("--period 2s --fanout 2 --timeout 1900ms --replicas 1", &NODES[..4]);
    mesh.feed_history("n1");
    mesh.expect("custos-admin set --dir admin --timeout 2s", 2, "must be shorter than the period");
    mesh.expect("custos-admin set --dir admin --node n9 --fanout 1", 2, "no node n9");
    mesh.expect("custos-admin set --dir admin --node n2 --replicas 2", 0, "n2 has T = 2s, w = 2, µ = 1s 900ms, r = 2");
    mesh.expect("custos-admin set --dir admin --replicas 3", 0, "With parameters of their own: n2");
    mesh.expect("custos-admin set --dir admin --replicas 3", 0, "nothing changed");
    mesh.wait_for_roster(&NODES[..4], 7);
    assert_eq!([mesh.status("n1")["replicas"].take(), mesh.status("n2")["replicas"].take()], [3, 2]);
    mesh.wait_for_copies("n1", 3, &[]);
    mesh.ok("custos-admin set --dir admin --node n2 --reset");
    wait_until("n2 follows the fleet", || mesh.status("n2")["replicas"] == 3);
}

#[test]
fn a_node_recovers_from_lost_state_and_from_a_wipe_and_its_whole_log_stays_fetchable() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    let mut log = mesh.feed_history("n1");
    // Only the node's own disk will have this one.
    ["n2", "n3"].iter().for_each(|node| mesh.stop(node));
    mesh.feed("n1", "audit", b"never replicated\n", "");
    mesh.kill("n1");
    mesh.start_all(&["n2", "n3"]);
    fs::remove_dir_all(mesh.path("n1/state")).unwrap();
    mesh.expect("custos-node recover --dir n1", 0, "Created n1 (generation 2)");
    mesh.expect("custos-node recover --dir n1", 0, "nothing changed");
    mesh.expect("custos-admin enrol --dir admin n1", 2, "add --recover");
    mesh.ok("custos-admin enrol --dir admin --recover n1");
    mesh.start_all(&["n1"]);
    mesh.feed("n1", "audit", b"second generation\n", "--wait replicated");
    mesh.wait_for_copies("n1", 2, &[]);

    mesh.wipe("n1");
    mesh.init_node("n1");
    mesh.expect("custos-admin enrol --dir admin --recover n1", 2, "with --generation 3");
    fs::remove_dir_all(mesh.path("n1")).unwrap();
    mesh.init_node("n1 --generation 3");
    mesh.ok("custos-admin enrol --dir admin --recover n1");
    mesh.start_all(&["n1"]);
    mesh.feed("n1", "audit", b"third generation\n", "--wait replicated");
    log.extend(b"never replicated\nsecond generation\nthird generation\n");
    assert_eq!(mesh.fetch("n1", "audit", 0).stdout, log);
    mesh.ok("custos-reconstruct fetch --dir admin --node n1 --bundle case");
    mesh.expect("custos-reconstruct verify --fleet admin/fleet.toml case", 0, "Log of n1 (generation 3)");
    assert!(!mesh.lasting_alerts().iter().any(|alert| alert.starts_with("tampered") || alert.starts_with("fork")));
}

#[test]
fn a_log_is_not_closed_blindly_and_a_revoked_host_does_not_slip_back_in() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.feed("n1", "audit", b"seen\n", "--wait replicated");
    ["n2", "n3"].iter().for_each(|node| mesh.stop(node));
    mesh.expect("custos-admin revoke --dir admin n1", 2, "n2, n3 did not answer");
    mesh.expect("custos-admin revoke --dir admin n1 --keep-open", 0, "Its log stays open");
    mesh.feed("n1", "audit", b"after it was shut out\n", "");
    mesh.stop("n1");
    mesh.start_all(&["n2", "n3"]);
    mesh.wait_for_roster(&["n2", "n3"], 5);
    mesh.ok("custos-admin revoke --dir admin n1");

    mesh.expect("custos-admin enrol --dir admin n1", 2, "were revoked or replaced");
    mesh.ok("custos-node recover --dir n1 --generation 7");
    mesh.expect("custos-admin enrol --dir admin n1", 2, "--generation 2");
    mesh.ok("custos-node recover --dir n1 --generation 2");
    mesh.expect("custos-admin enrol --dir admin n1", 2, "add --recover");
    mesh.ok("custos-node init --dir other --name n1 --generation 2 --role auditor --fleet admin/fleet.toml");
    mesh.expect("custos-admin enrol --dir admin --recover other", 2, "has the role peer");
    mesh.ok("custos-admin enrol --dir admin --recover n1");
}

#[test]
fn readers_and_collectors_join_and_are_shut_out() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    let log = mesh.feed_history("n1");
    let fetch = "custos-reconstruct fetch --dir laptop --node n1 --source audit";
    for _ in 0..2 {
        mesh.ok("custos-reconstruct init --dir laptop --name counsel --fleet admin/fleet.toml");
        mesh.ok(&format!(
            "custos-admin init --dir admin2 --name second --fleet admin/fleet.toml --listen {}",
            mesh.address("n8")
        ));
    }
    mesh.expect(fetch, 2, "is this reader enrolled?");
    mesh.expect("custos-admin run --dir admin2", 2, "is it enrolled");
    mesh.expect("custos-admin enrol --dir admin laptop admin2", 0, "the reader counsel, the collector second");
    mesh.wait_for_roster(&NODES[..3], 5);
    assert_eq!(mesh.ok(fetch).stdout, log);

    let has_record = |node: &&str| {
        mesh.feed(node, "other", b"x", "");
        let events = mesh.fetch(node, "custos", 0).stdout;
        String::from_utf8(events).unwrap().contains(r#"{"event":"read","generation":1,"node":"n1","reader":"counsel"}"#)
    };
    assert!(NODES[..3].iter().any(has_record));

    mesh.start("admin2");
    mesh.kill("admin");
    wait_until("the second collector has the history", || {
        mesh.generations("admin2", "n1").first().is_some_and(|node| node["ranges"][0]["state"] == "replicated")
    });
    assert_eq!(mesh.ok(fetch).stdout, log);

    mesh.start("admin");
    mesh.expect("custos-admin revoke --dir admin --collector second --collector collector", 2, "with no collector");
    mesh.ok("custos-admin revoke --dir admin --reader counsel --collector second");
    mesh.wait_for_roster(&NODES[..3], 6);
    assert_eq!(mesh.expect(fetch, 2, "").stdout, b"");
    mesh.expect("custos-admin enrol --dir admin laptop", 2, "this key was revoked");
}

#[test]
fn after_a_change_of_the_fleet_key_only_the_new_one_signs_and_the_public_file_still_serves() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.feed_history("n1");
    fs::create_dir(mesh.path("thief")).unwrap();
    for file in ["config.toml", "fleet.toml", "roster", "terms", "fleet.key"] {
        fs::copy(mesh.path("admin").join(file), mesh.path("thief").join(file)).unwrap();
    }
    // With a key that is no member's, the thief's commands do not hear of the change.
    fs::copy(mesh.path("admin/fleet.key"), mesh.path("thief/collector.key")).unwrap();
    mesh.ok("custos-admin rotate-key --dir admin --new-key second.key");
    mesh.expect("custos-admin rotate-key --dir admin --new-key second.key", 0, "nothing changed");
    mesh.expect("custos-admin rotate-key --dir admin --key second.key --new-key admin/fleet.key", 2, "has replaced");
    mesh.expect("custos-admin set --dir admin --fanout 1", 2, "is not this fleet's signing key");
    mesh.wait_for_roster(&NODES[..3], 5);

    // With the old key, a thief signs a longer line of keys and a higher version, and offers that as the collector.
    mesh.stop("admin");
    mesh.ok("custos-admin rotate-key --dir thief --new-key a.key");
    mesh.ok("custos-admin rotate-key --dir thief --key a.key --new-key b.key");
    mesh.ok("custos-admin set --dir thief --key b.key --replicas 1");
    fs::copy(mesh.path("admin/collector.key"), mesh.path("thief/collector.key")).unwrap();
    mesh.start("thief");
    wait_until("the nodes have talked to it", || {
        mesh.generations("thief", "n1").first().is_some_and(|it| it["last_audit"].is_string())
    });
    mesh.wait_for_audits("n1", 6);
    mesh.kill("thief");
    assert!(NODES[..3].iter().all(|node| mesh.status(node)["roster_version"] == 5));

    mesh.start("admin");
    mesh.ok("custos-admin set --dir admin --key second.key --fanout 1");
    mesh.wait_for_roster(&NODES[..3], 6);
    mesh.ok("custos-reconstruct fetch --dir admin --node n1 --bundle case");
    mesh.expect("custos-reconstruct verify --fleet n2/fleet.toml case", 0, "VERIFIED");
}
