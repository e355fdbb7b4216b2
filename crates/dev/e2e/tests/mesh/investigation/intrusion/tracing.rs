//! `trace` and `tree` on the capture.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Capture, fresh_capture, logins, steps};
use crate::investigation::case::FLEET;

impl Capture {
    fn intruder_s_logins(&self) -> Vec<String> {
        let from = ["203.0.113.7", "10.0.0.11", "10.0.0.12"];
        self.nodes.iter().zip(from).map(|(node, address)| format!("{node} deploy {address}")).collect()
    }

    /// Each routine session says its name on two hosts. Gives how many were followed from the second back to the
    /// first, of how many.
    fn follow_routines(&self) -> (usize, usize) {
        let said = self.rows(
            "SELECT p.node, p.number, substr(p.command, 11) AS name FROM processes p JOIN logins l USING (node, source, session)
            WHERE p.source = 'audit' AND p.command GLOB '/bin/echo routine-*' AND l.success AND l.address <> '10.0.0.5'",
        );
        let mut followed = 0;
        for row in &said {
            let trace = self.trace(&format!(
                "--node {} --record {} --direction backward",
                row["node"].as_str().unwrap(),
                row["number"]
            ));
            let text = trace["steps"].to_string();
            let names =
                text.match_indices("routine-").map(|(at, _)| text[at..].split([' ', ';', '"', '\'']).next().unwrap());
            assert_eq!(BTreeSet::from_iter(names), BTreeSet::from([row["name"].as_str().unwrap()]), "{trace}");
            match &logins(&trace)[..] {
                [first, _] => {
                    assert!(first.ends_with(" 10.0.0.5"), "{trace}");
                    followed += 1;
                }
                [_] => assert!(!trace["open_ends"].as_array().unwrap().is_empty()),
                _ => panic!("{trace}"),
            }
        }
        println!("{followed} of {} routine sessions were followed back", said.len());
        (followed, said.len())
    }
}

fn has_step(trace: &Value, kind: &str, words: &str) -> bool {
    steps(trace, kind).any(|step| step["text"].as_str().unwrap().contains(words))
}

#[test]
fn from_the_wiped_host_s_last_record_the_trace_reaches_the_first_login_and_no_other() {
    let capture = Capture::open();
    let [web, app, db] = capture.nodes;
    let trace = capture.trace(&format!("--node {db}"));
    if fresh_capture().is_none() {
        let last = &capture
            .rows(&format!("SELECT max(number) AS it FROM records WHERE node = '{db}' AND source = 'audit'"))[0]["it"];
        assert_eq!(capture.trace(&format!("--node {db} --record {last}"))["steps"], trace["steps"]);
    }
    assert_eq!(logins(&trace), capture.intruder_s_logins());
    assert!(has_step(&trace, "file", "moved a file to /srv/app/backup.sh"), "{trace}");

    let whole = capture.trace(&format!("--node {db} --direction whole"));
    assert_eq!(logins(&whole), capture.intruder_s_logins());
    assert!(!whole["steps"].to_string().contains("routine"), "{whole}");
    for deed in ["moved a file to /var/log/auth.log", "created /tmp/.loot.gz", "deleted /var/log/audit/audit.log"] {
        assert!(has_step(&whole, "file", deed), "{deed}: {whole}");
    }
    for step in whole["steps"].as_array().unwrap() {
        assert_eq!(step["records"][0]["node"], step["node"]);
        for cause in step["causes"].as_array().unwrap() {
            let from = &whole["steps"][cause["step"].as_u64().unwrap() as usize - 1];
            let is_matched = from["node"] != step["node"] || from["kind"] == "file";
            assert_eq!(cause["basis"], if is_matched { "inferred" } else { "recorded" });
            assert!(from["step"].as_u64() < step["step"].as_u64());
        }
    }

    // The other way, from the line that the intruder erased.
    let line =
        &capture.rows("SELECT number FROM logins WHERE address = '203.0.113.7' AND success AND source = 'auth'")[0];
    let forward = capture.trace(&format!("--node {web} --source auth --record {} --direction forward", line["number"]));
    assert_eq!(logins(&forward), capture.intruder_s_logins());
    assert!(has_step(&forward, "file", "deleted /var/log/audit/audit.log"));

    let text =
        capture.mesh.ok(&format!("custos-reconstruct trace {FLEET} case {} --node {db}", capture.addresses)).text();
    assert!(
        text.contains("deploy logged in by sshd from 203.0.113.7 port") && text.contains("inferred: came through step")
    );
    let cut = capture.trace(&format!("--node {db} --max-steps 5"));
    assert!(cut["steps"].as_array().unwrap().len() < 8 && cut["open_ends"].to_string().contains("--max-steps"));
    capture.mesh.expect(&format!("custos-reconstruct trace {FLEET} case"), 2, "name a host with --node");
    capture.mesh.expect(
        &format!("custos-reconstruct trace {FLEET} case --node {app} --record 9999999"),
        2,
        "has no record 9999999",
    );
}

#[test]
fn no_routine_session_is_taken_for_another() {
    let (followed, all) = Capture::open().follow_routines();
    assert!(all == 32 && followed >= 24);
}

#[test]
fn without_forks_exits_and_known_addresses_there_is_no_false_hop_either() {
    let is_fork_or_exit =
        |line: &str| [56, 57, 58, 231, 435].iter().any(|call| line.contains(&format!(" syscall={call} ")));
    let capture = Capture { addresses: "", ..Capture::sealed_again(|line| !is_fork_or_exit(line)) };
    let (found, expected) = (logins(&capture.trace("--node n3 --direction whole")), capture.intruder_s_logins());
    assert!(!found.is_empty() && expected.ends_with(&found), "{found:?}");
    capture.follow_routines();
}

#[test]
fn a_tree_has_the_right_family_where_an_id_was_used_twice() {
    let capture = Capture::open();
    let app = capture.nodes[1];
    let reused = capture.rows(&format!(
        "SELECT pid, min(time) AS first, max(time) AS last FROM processes WHERE node = '{app}' AND source = 'audit'
        AND basis = 'exec' AND exe <> '/usr/sbin/sshd' AND session <> 'unset' GROUP BY pid HAVING count(DISTINCT session) > 1"
    ));
    assert!(reused.len() >= 10, "{reused:?}");
    for row in &reused[..10] {
        let pid = format!("--node {app} --pid {}", row["pid"]);
        capture.mesh.expect(&format!("custos-reconstruct tree {FLEET} case {pid}"), 2, "choose with --at");
        let sessions = ["first", "last"].map(|when| {
            let tree = capture.walk("tree", &format!("{pid} --at {}", row[when].as_str().unwrap()));
            BTreeSet::from_iter(steps(&tree, "process").filter_map(|step| step["session"].as_u64()))
        });
        assert!(sessions.iter().all(|it| it.len() == 1) && sessions[0] != sessions[1], "{row} {sessions:?}");
    }
    let sed =
        &capture.rows("SELECT node, number FROM processes WHERE exe = '/usr/bin/sed' AND command LIKE '%auth.log'")[0];
    let tree = capture.walk("tree", &format!("--node {} --record {}", sed["node"].as_str().unwrap(), sed["number"]));
    let mut programs =
        Vec::from_iter(steps(&tree, "process").filter_map(|step| step["exe"].as_str()?.rsplit('/').next()));
    programs.dedup();
    assert!(programs.ends_with(&["sshd", "bash", "sudo", "sed"]), "{programs:?}");
}
