//! What `follow` passes on, whatever happens to the nodes and to itself.

use std::collections::BTreeSet;
use std::fs;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{FOLLOW, text_of};
use crate::fleet::encryption::with_spoiled_blocks;
use crate::ingest::sources::numbered;
use crate::operation::monitoring::ask;
use crate::support::harness::{Mesh, NODES, QUICK, audit_log, files_under, json_lines, wait_until};
use crate::support::passing_hosts::PassingHosts;

impl Mesh {
    #[track_caller]
    fn follow_once(&self, flags: &str, status: i32) -> Vec<Value> {
        json_lines(&self.expect(&format!("{FOLLOW} --once {flags}"), status, "Passed on").stdout)
    }

    fn snapshot(&self, node: &str) -> impl Fn() + use<> {
        let files = ["state", "log"].into_iter().flat_map(|dir| files_under(&self.path(node).join(dir)));
        let files = Vec::from_iter(files.map(|path| (fs::read(&path).unwrap(), path)));
        move || files.iter().for_each(|(bytes, path)| fs::write(path, bytes).unwrap())
    }
}

fn notices(documents: &[Value]) -> Vec<String> {
    let notices = documents.iter().filter(|it| it["type"] != "record");
    let word = |it: &Value| format!("{} {} {}", it["type"], it.get("kind").unwrap_or(&it["cause"]), it["last_block"]);
    notices.map(|it| word(it).replace('"', "")).collect()
}

#[test]
fn every_record_comes_in_order_through_kills_of_the_follower_and_a_new_node_is_found() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    mesh.configure("[sources.app]\nkind = 'file'\npaths = ['DIR/app.log']\n");
    mesh.start_all(&NODES[..3]);
    let http = mesh.address("n81");
    for round in 0..4 {
        mesh.append("app.log", &numbered(round * 5000..round * 5000 + 5000));
        mesh.start_follower(&format!("--output out --http {http}"));
        mesh.wait_for_text(&format!("line {}\n", round * 5000));
        if round == 1 {
            mesh.expect(&format!("{FOLLOW} --once"), 2, "another follower is using state");
            mesh.stop("follower");
        } else if round < 3 {
            mesh.kill("follower");
            mesh.append("out", "{\"id\":\"half a li");
        }
    }
    mesh.add_node("n4");
    mesh.start_all(&["n4"]);
    mesh.feed("n4", "app", b"\x1b[2J\xc2\x9b\n\xff\n", "");
    mesh.wait_for_document("bytes that are no text", |it| it["base64"] == "/wo=");
    let last = mesh.wait_for_text("line 19999\n");
    assert_eq!(last["from"], mesh.path("app.log").to_str().unwrap());
    assert_eq!(text_of(&mesh.documents("out"), "n1", "app"), numbered(0..20_000));
    assert!(fs::read(mesh.path("out")).unwrap().iter().all(|byte| (b' '..=b'~').contains(byte) || *byte == b'\n'));

    let fetched =
        json_lines(&mesh.ok("custos-reconstruct fetch --dir admin --node n1 --source app --format json").stdout);
    let mut fields = fetched[19_999].as_object().unwrap().iter().filter(|(name, _)| *name != "witnessed");
    assert!(fields.all(|(name, value)| last[name] == *value), "{last}");
    wait_until("the collector knows how far n1 is checked", || {
        mesh.report("n1")["checked_up_to"].as_u64() >= last["block"].as_u64()
    });
    assert!(mesh.metric("node_checked_blocks{node=\"n1\"}") >= last["block"].as_u64());
    wait_until("it is healthy", || ask(&http, "GET /health").ends_with("ok\n"));
    assert!(ask(&http, "GET /metrics").contains("custos_follow_lag_blocks{node=\"n4\"}"));

    fs::rename(mesh.path("out"), mesh.path("out.1")).unwrap();
    mesh.feed("n2", "app", b"after the rotation\n", "");
    mesh.wait_for_text("after the rotation\n");
    mesh.kill("admin");
    wait_until("it is no longer green", || ask(&http, "GET /health").contains("no collector answers"));
    mesh.feed("n2", "app", b"with no collector\n", "");
    mesh.wait_for_text("with no collector\n");
}

#[test]
fn reading_does_not_feed_itself() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.start_follower("--output out");
    mesh.spawn_as("archiver", &mut mesh.command("custos-reconstruct archive --dir admin --to vault --every 1s"));
    let reads = |mesh: &Mesh| {
        let events = mesh.documents("out").into_iter().filter(|it| it["source"] == "custos");
        Vec::from_iter(events.filter(|it| it["text"].as_str().unwrap().contains("\"read\"")))
    };
    wait_until("each node has recorded the reader", || reads(&mesh).len() >= 3);
    mesh.feed("n1", "app", b"one more\n", "--wait replicated");
    mesh.wait_for_text("one more\n");
    let blocks = |mesh: &Mesh| NODES[..3].iter().map(|node| mesh.status(node)["blocks"].clone()).collect::<Vec<_>>();
    let before = blocks(&mesh);
    mesh.wait_for_audits("n1", 6);
    assert_eq!((blocks(&mesh), reads(&mesh).len()), (before, 3));
    assert!(reads(&mesh).iter().all(|it| it["text"].as_str().unwrap().contains("\"ongoing\":true")));
}

#[test]
fn a_hung_node_holds_up_no_other_and_a_gap_that_fills_is_delivered_then() {
    let mut mesh = Mesh::running(
        "--period 2s --fanout 2 --timeout 1900ms --replicas 1",
        &["n1 --role logger", "n2", "n3 --role logger"],
    );
    mesh.feed("n1", "app", b"held by n2\n", "--wait replicated");
    mesh.wait_until_settled("n1");
    mesh.kill("n1");
    mesh.signal("n2", Signal::STOP);
    let http = mesh.address("n81");
    mesh.start_follower(&format!("--output out --timeout 1s --http {http}"));
    mesh.feed("n3", "app", b"flows\n", "");
    mesh.wait_for_text("flows\n");
    let gap = mesh.wait_for_document("a gap", |it| it["type"] == "gap" && it["node"] == "n1");
    assert_eq!(
        [&gap["cause"], &gap["first_block"], &gap["may_fill"]],
        [&json!("holder-offline"), &json!(1), &json!(true)]
    );
    wait_until("it is not green", || ask(&http, "GET /health").contains("n1: no node answers"));
    mesh.stop("follower");
    mesh.signal("n2", Signal::CONT);
    mesh.start_follower("--output out");
    let late = mesh.wait_for_text("held by n2\n");
    assert!(late["late"] == true && late["witnessed"].is_string(), "{late}");

    mesh.start("n1");
    mesh.feed("n1", "app", b"back\n", "");
    assert!(mesh.wait_for_text("back\n").get("late").is_none());
    mesh.wait_for_document("the crash", |it| it["kind"] == "unclean-restart" && it["node"] == "n1");
}

#[test]
fn what_does_not_decrypt_is_in_the_stream_and_reaches_the_collector() {
    let mesh = with_spoiled_blocks();
    let documents = mesh.follow_once("--node n1", 1);
    assert_eq!(text_of(&documents, "n1", "audit"), "before\nafter\n");
    let expected = [
        "finding tampered 4",
        "gap tampered 4",
        "gap unreadable 6",
        "gap unreadable 7",
        "gap unreadable 8",
        "gap unreadable 9",
    ];
    assert_eq!(notices(&documents), expected);
    assert_eq!(mesh.lasting_alerts(), ["tampered n1", "unreadable n1"]);
    assert_eq!(notices(&mesh.follow_once("--node n1", 0)), [""; 0]);
}

#[test]
fn after_a_rollback_both_branches_come_and_the_fork_is_reported() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.feed("n1", "app", b"trunk\n", "--wait replicated");
    mesh.stop("n1");
    let roll_back = mesh.snapshot("n1");
    mesh.start("n1");
    (0..4).for_each(|_| mesh.feed("n1", "app", b"old\n", "--wait replicated"));
    assert_eq!(text_of(&mesh.follow_once("--node n1", 0), "n1", "app"), format!("trunk\n{}", "old\n".repeat(4)));
    mesh.kill("n1");
    roll_back();
    for line in [b"new 1\n", b"new 2\n"] {
        mesh.start("n1");
        mesh.feed("n1", "app", line, "");
        mesh.kill("n1");
    }
    mesh.start("n1");
    let documents = mesh.follow_once("--node n1", 1);
    assert!(text_of(&documents, "n1", "app").starts_with("new 1\nnew 2\n"), "{documents:?}");
    assert!(notices(&documents).iter().any(|it| it.starts_with("finding fork")));
}

#[test]
fn a_running_follower_settles_on_the_new_branch_of_a_restored_snapshot() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.stop("n1");
    let roll_back = mesh.snapshot("n1");
    mesh.start("n1");
    (0..8).for_each(|_| mesh.feed("n1", "app", b"old\n", "--wait replicated"));
    mesh.wait_until_settled("n1");
    mesh.start_follower("--output out --node n1");
    wait_until("the old branch has come", || text_of(&mesh.documents("out"), "n1", "app") == "old\n".repeat(8));
    mesh.kill("n1");
    roll_back();
    mesh.start("n1");
    mesh.feed("n1", "app", b"new\n", "");
    mesh.wait_for_text("new\n");
    mesh.wait_for_audits("n1", 8);
    let repeats = fs::read_to_string(mesh.path("out")).unwrap().matches("\"text\":\"new").count();
    assert!(repeats <= 2, "{repeats}");

    mesh.wait_for_alert("fork", "n1");
    mesh.expect("custos-reconstruct archive --dir admin --to vault --once", 1, "The log of n1 has forked");
}

#[test]
fn a_node_that_shows_the_follower_another_log_than_its_holders_cannot_hide_theirs() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.stop("n1");
    let roll_back = mesh.snapshot("n1");
    mesh.start("n1");
    mesh.feed("n1", "app", b"the truth\n", "--wait replicated");
    mesh.wait_until_settled("n1");
    mesh.kill("n1");
    ["n2", "n3", "admin"].iter().for_each(|name| mesh.stop(name));
    roll_back();
    mesh.start("n1");
    (0..3).for_each(|_| mesh.feed("n1", "app", b"a lie\n", ""));
    mesh.start_follower("--output out --node n1");
    wait_until("the lies have come", || text_of(&mesh.documents("out"), "n1", "app") == "a lie\n".repeat(3));
    mesh.kill("n1");
    mesh.start_all(&["n2", "n3"]);
    assert_eq!(mesh.wait_for_text("the truth\n")["late"], true);
    mesh.wait_for_alert("fork", "n1");
}

#[test]
fn hosts_that_came_and_went_unseen_are_found_once_and_so_are_new_generations() {
    let mut mesh = Mesh::for_ephemeral_hosts(3);
    mesh.arrive("n11", "first life\n");
    mesh.depart("n11");
    PassingHosts::of(&mesh).come_and_go(0..150);
    mesh.wait_until_most_hosts_are_retired();
    let documents = mesh.follow_once("", 0);
    assert_eq!(text_of(&documents, "n11", "app"), "first life\n");
    for number in 0..150 {
        assert_eq!(text_of(&documents, &PassingHosts::name(number), "audit"), format!("host {number} was here\n"));
    }
    fs::remove_dir_all(mesh.path("n11")).unwrap();
    mesh.arrive("n11", "second life\n");
    let again = Vec::from_iter(mesh.follow_once("", 0).into_iter().filter(|it| it["source"] != "custos"));
    assert_eq!((again.len(), &again[0]["text"], &again[0]["generation"]), (1, &json!("second life\n"), &json!(2)));
}

#[test]
fn shards_share_the_fleet_and_a_reader_gets_earlier_epochs_when_it_is_given_them() {
    let mesh = Mesh::running(QUICK, &NODES);
    let of_shard = |shard| {
        let ran = mesh.ok(&format!("custos-reconstruct follow --dir admin --state s{shard} --shard {shard}/3 --once"));
        BTreeSet::from_iter(json_lines(&ran.stdout).iter().map(|it| it["node"].as_str().unwrap().to_owned()))
    };
    let shards = [1, 2, 3].map(of_shard);
    let mut all = Vec::from_iter(shards.iter().flatten());
    all.sort();
    assert!(all == NODES && shards.iter().all(|shard| shard.len() < 5), "{shards:?}");
    mesh.expect(&format!("{FOLLOW} --shard 0/3"), 2, "I from 1 to N");

    mesh.log_in_epoch(1);
    mesh.enrol_reader("siem", "--from now");
    mesh.log_in_epoch(2);
    let follow = "custos-reconstruct follow --dir siem --state late --node n1 --once";
    let documents = json_lines(&mesh.expect(follow, 1, "which this reader was not given").stdout);
    assert_eq!(text_of(&documents, "n1", "audit"), "2\n");
    mesh.ok("custos-admin enrol --dir admin --from 2000-01-01 siem");
    assert_eq!(text_of(&json_lines(&mesh.ok(follow).stdout), "n1", "audit"), "1\n");
    assert_eq!(mesh.lasting_alerts(), [""; 0]);

    mesh.wait_until_settled("n1");
    assert_eq!(text_of(&mesh.follow_once("--skip-history", 0), "n1", "audit"), "");
    mesh.feed("n1", "audit", b"since\n", "");
    assert_eq!(text_of(&mesh.follow_once("--skip-history", 0), "n1", "audit"), "since\n");
    fs::write(mesh.path("state/cursor"), "x").unwrap();
    mesh.expect(&format!("{FOLLOW} --once"), 2, "is damaged; remove it");
}

#[test]
fn ecs_has_one_document_for_each_audit_event_and_a_drop_is_an_alert() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..1]);
    mesh.configure("[sources.spooled]\nkind = 'auditd'\nspool-limit = '1MiB'\n");
    let capture = String::from_utf8(audit_log()).unwrap();
    fs::write(mesh.path("input"), &capture).unwrap();
    let mut plugin = mesh.command("custos-node audit-plugin --dir n1");
    assert!(plugin.stdin(fs::File::open(mesh.path("input")).unwrap()).output().unwrap().status.success());
    mesh.start_all(&NODES[..1]);
    mesh.feed("n1", "audit", capture.as_bytes(), "");
    mesh.wait_for_alert("records-dropped", "n1");
    let documents = mesh.follow_once("--format ECS", 1);
    assert!(documents.iter().any(|it| it["event"]["kind"] == "alert" && it["custos"]["type"] == "drop"));

    let events = Vec::from_iter(documents.iter().filter(|it| it["event"]["dataset"] == "custos.audit"));
    let lines = || capture.lines().filter(|line| !line.contains("type=EOE "));
    let stamps = BTreeSet::from_iter(lines().map(|line| line.split(['(', ')']).nth(1).unwrap()));
    assert_eq!(events.len(), stamps.len());
    assert_eq!(events.iter().map(|it| it["message"].as_str().unwrap().lines().count()).sum::<usize>(), lines().count());
    let execs = Vec::from_iter(events.iter().filter(|it| it["process"]["args"].is_array()));
    assert_eq!(
        execs.len(),
        capture.lines().filter(|line| line.contains("type=EXECVE") && line.contains(" argc=")).count()
    );
    let is_whole = |it: &&&Value| {
        it["event"]["action"] == "execve" && it["process"]["pid"].is_u64() && it["user"]["id"].is_string()
    };
    assert!(!execs.is_empty() && execs.iter().all(is_whole), "{}", execs[0]);
}
