//! Fetching a part of a log: by time, by block, and after an interruption.

use std::fs;

use custos_protocol::wire::PAGE_BYTES;
use rustix::process::Signal;

use crate::fleet::retention::{clock_off_by, noise};
use crate::investigation::case::now;
use crate::support::harness::{Killed, Mesh, NODES, QUICK, json_lines, wait_for, wait_until};

const FETCH: &str = "custos-reconstruct fetch --dir admin --node n1 --source audit";

#[test]
fn a_window_is_found_although_the_hosts_clock_was_set_back() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.feed("n1", "audit", b"before the window\n", "--wait replicated");
    mesh.stop("n1");
    mesh.spawn("n1", Some(&clock_off_by(-30 * 86_400)));
    mesh.wait_for_daemon("n1");
    let since = now();
    mesh.feed("n1", "audit", b"dated a month ago\n", "--wait replicated");
    let until = now();
    mesh.kill("n1");
    let fetched = mesh.run(&format!("{FETCH} --since {since} --until {until} --format json"));
    let [record] = json_lines(&fetched.stdout).try_into().expect(&fetched.stderr);
    assert_eq!(record["text"], "dated a month ago\n");
    assert!(record["time"].as_str() < Some(&since) && record["witnessed"].as_str() > Some(&since), "{record}");
    assert!(fetched.stderr.contains("auditors' clocks") && !fetched.stderr.contains("quiet"), "{}", fetched.stderr);
}

#[test]
fn a_window_is_found_in_a_misdated_backlog_of_several_pages() {
    let mut mesh = Mesh::running("--period 2s --fanout 1 --timeout 1900ms --replicas 1", &NODES[..2]);
    mesh.feed("n1", "audit", b"before the window\n", "--wait replicated");
    mesh.stop("n1");
    mesh.stop("n2");
    // The first pages have good dates.
    mesh.start("n1");
    (0..2).for_each(|_| mesh.feed("n1", "other", &noise(PAGE_BYTES as u64), ""));
    mesh.kill("n1");
    mesh.spawn("n1", Some(&clock_off_by(-30 * 86_400)));
    mesh.wait_for_daemon("n1");
    let (since, backlog) = (now(), noise(8 << 20));
    for part in backlog.chunks(PAGE_BYTES / 2) {
        mesh.feed("n1", "audit", part, "");
        // An urgent block gets its receipt out of turn.
        mesh.feed("n1", "other", b"type=KERN_MODULE msg=audit(1.2:3): name=\"x\"\n", "");
    }
    let until = now();
    // To n2, the backlog comes well after the window.
    mesh.spawn("n2", Some(&clock_off_by(60)));
    mesh.feed("n1", "other", b"after the window\n", "--wait replicated");
    mesh.kill("n1");
    let fetched = mesh.run(&format!("{FETCH} --since {since} --until {until}"));
    assert!(fetched.stdout == backlog, "{} bytes: {}", fetched.stdout.len(), fetched.stderr);
}

#[test]
fn a_quiet_window_is_told_from_an_unknown_one() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.feed("n1", "audit", b"earlier\n", "--wait replicated");
    let window = format!("--since {} --until {}", now(), now());
    assert!(mesh.expect(&format!("{FETCH} {window}"), 0, "It was quiet").stdout.is_empty());
    mesh.wait_for_audits("n1", 4);
    mesh.kill("n1");
    mesh.expect(&format!("{FETCH} {window}"), 0, "It was quiet");
    let unknown = mesh.expect(&format!("{FETCH} --since {}", now()), 1, "Gap        unknown after");
    assert!(unknown.stdout.is_empty() && !unknown.stderr.contains("quiet"));
    mesh.expect(&format!("{FETCH} --blocks 2-50"), 1, "Gap        unknown after");

    let while_down = format!("--since {} --until {}", now(), now());
    mesh.start("n1");
    mesh.feed("n1", "audit", b"back\n", "");
    assert!(!mesh.expect(&format!("{FETCH} {while_down}"), 0, "was not always running").stderr.contains("quiet"));
}

#[test]
fn an_audit_event_at_the_windows_edge_comes_whole_or_not_at_all() {
    let (mesh, mut serial) = (Mesh::running(QUICK, &NODES[..3]), 0);
    let line = |kind: &str, serial: u32| format!("type={kind} msg=audit(9000000000.000:{serial}): a=1\n");
    let between = wait_for("two feeds come within a second", || {
        serial += 2;
        let began = std::time::Instant::now();
        mesh.feed("n1", "audit", line("SYSCALL", serial).as_bytes(), "");
        let between = now();
        mesh.feed("n1", "audit", (line("PATH", serial) + &line("SYSCALL", serial + 1)).as_bytes(), "");
        (began.elapsed().as_secs() == 0).then_some(between)
    });
    assert_eq!(mesh.ok(&format!("{FETCH} --since {between}")).stdout, line("SYSCALL", serial + 1).as_bytes());
    let whole = line("SYSCALL", serial) + &line("PATH", serial);
    assert!(mesh.ok(&format!("{FETCH} --until {between}")).stdout.ends_with(whole.as_bytes()));
}

#[test]
fn typed_times_are_shown_as_understood_or_refused_with_the_reason() {
    let mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.feed("n1", "audit", b"one\n", "");
    mesh.feed("n1", "audit", b"two\n", "");
    let understood = "--since is 2020-03-04T00:00:00Z (Wed 2020-03-04 00:00:00 in UTC)";
    assert_eq!(mesh.expect(&format!("{FETCH} --since 2020-03-04 --zone UTC"), 0, understood).stdout, b"one\ntwo\n");
    mesh.expect(&format!("{FETCH} --since 03/04/2020"), 2, "the day or the month");
    mesh.expect(&format!("{FETCH} --since tuesday"), 2, "which week");
    mesh.expect(&format!("{FETCH} --since today --until 2020-01-01"), 2, "--since is after --until");
    assert_eq!(mesh.expect(&format!("{FETCH} --blocks 3"), 0, "EXCERPT").stdout, b"two\n");
}

#[test]
fn an_interrupted_fetch_leaves_no_file_and_goes_on_where_it_was() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    let log = noise(96 << 20);
    mesh.feed("n1", "audit", &log, "--wait replicated");
    mesh.kill("n1");
    let line = format!("{FETCH} --output out.log --timeout 10m");
    // The holders are frozen once a part has come. A fetch that was quicker than that is tried again.
    let mut fetch = wait_for("a fetch is caught in the middle", || {
        let _ = fs::remove_file(mesh.path("out.log"));
        let mut fetch = Killed(mesh.command(&line).spawn().unwrap());
        let kept = || fs::metadata(mesh.path("out.log.resume")).map_or(0, |it| it.len());
        wait_until("a part has come", || kept() > 4 << 20 || fetch.0.try_wait().unwrap().is_some());
        NODES[1..3].iter().for_each(|node| mesh.signal(node, Signal::STOP));
        let is_caught = (1..32 << 20).contains(&kept());
        if !is_caught {
            NODES[1..3].iter().for_each(|node| mesh.signal(node, Signal::CONT));
            assert!(fetch.0.wait().unwrap().success());
        }
        is_caught.then_some(fetch)
    });
    fetch.0.kill().and_then(|()| fetch.0.wait()).unwrap();
    assert!(!mesh.path("out.log").exists());
    NODES[1..3].iter().for_each(|node| mesh.signal(node, Signal::CONT));
    mesh.expect(&line, 0, "Resuming with");
    assert!(fs::read(mesh.path("out.log")).unwrap() == log);
    let left = fs::read_dir(mesh.path("")).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    assert_eq!(Vec::from_iter(left.filter(|name| name.contains("out.log"))), ["out.log"]);
}
