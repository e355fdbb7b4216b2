//! `follow` and `archive`: their speed, the delay on a quiet host, and their memory with a thousand real nodes.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant, SystemTime};

use serde_json::Value;

use super::meter::{Spread, cpu_seconds, memory_mib, row, run_well};
use crate::chaos::site;
use crate::flow::FOLLOW;
use crate::operation::monitoring::ask;
use crate::support::harness::{Killed, Mesh, NODES, audit_log, wait_until};

const COPIES_OF_THE_CAPTURE: usize = 200;
const DELAYS: usize = 200;
const LOGS: usize = 1000;
/// Two cores cannot carry a thousand daemons, so the other nodes stop, and their logs come from their holders.
const RUNNING_LOGGERS: usize = 350;

#[test]
#[ignore = "a benchmark"]
fn follow() {
    site::build(&[]);
    speed_and_delay();
    a_thousand_logs();
}

fn speed_and_delay() {
    let (mut mesh, capture) = (Mesh::running("", &NODES[..4]), audit_log());
    mesh.feed("n1", "audit", &capture.repeat(COPIES_OF_THE_CAPTURE), "--wait replicated");
    let records = capture.iter().filter(|byte| **byte == b'\n').count() * COPIES_OF_THE_CAPTURE;
    let rates = |mesh: &Mesh, flags: &str, runs: usize| {
        let rate = |_| {
            let _ = (fs::remove_dir_all(mesh.path("state")), fs::remove_file(mesh.path("out")));
            let (seconds, said) =
                run_well(&mut mesh.command(&format!("{FOLLOW} --once --node n1 --output out {flags}")));
            let passed: usize = said.split(' ').nth(2).unwrap().replace(',', "").parse().unwrap();
            assert!(
                passed >= records
                    && mesh.path("out").metadata().unwrap().len() > (capture.len() * COPIES_OF_THE_CAPTURE) as u64
            );
            passed as f64 / seconds
        };
        Spread((0..runs).map(rate).collect())
    };
    row("Records to JSON lines, for each CPU-second", &rates(&mesh, "", 5), "", 0, [500_000.0, 1_000_000.0]);
    println!("The same as ECS: {}", rates(&mesh, "--format ecs", 3));

    let mut follow = mesh.command("custos-reconstruct follow --dir admin --state quiet --node n2");
    let mut follower = Killed(follow.stdout(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(follower.0.stdout.take().unwrap()).lines();
    let delay = |number| {
        std::thread::sleep(Duration::from_millis(fastrand::u64(..300)));
        mesh.feed("n2", "quiet", format!("probe {number}\n").as_bytes(), "");
        let line = lines.find(|line| line.as_ref().unwrap().contains(&format!("probe {number}\\n"))).unwrap().unwrap();
        let record: Value = serde_json::from_str(&line).unwrap();
        let reached_the_node = humantime::parse_rfc3339(record["time"].as_str().unwrap()).unwrap();
        SystemTime::now().duration_since(reached_the_node).unwrap().as_secs_f64() * 1000.0
    };
    let delays = Spread((0..DELAYS).map(delay).collect());
    println!("From reaching a quiet node, through its commit, to the output: {delays:.1} ms");
    row("That delay, p99", &Spread(vec![delays.quantile(0.99)]), "ms", 1, [3000.0, 100.0]);
    mesh.kill("n1");
    println!("Records for each CPU-second from the holders, with their node dead: {}", rates(&mesh, "", 3));
}

/// Each has a backlog when the follower starts, and those that run then get a line more.
fn a_thousand_logs() {
    let mut mesh = Mesh::enrolled("--period 60s --fanout 2 --timeout 30s --replicas 2", &[]);
    let names = Vec::from_iter((101..101 + LOGS).map(|number| format!("n{number}")));
    for (place, name) in names.iter().enumerate() {
        mesh.init_node(&format!("{name} --role {}", if place % 20 == 0 { "peer" } else { "logger" }));
    }
    mesh.ok(&format!("custos-admin enrol --dir admin {}", names.join(" ")));
    mesh.start("admin");
    let capture = audit_log();
    let records = capture.iter().filter(|byte| **byte == b'\n').count();
    let (peers, loggers): (Vec<_>, Vec<_>) = names.iter().enumerate().partition(|(place, _)| place % 20 == 0);
    for (started, (_, name)) in peers.iter().chain(&loggers).enumerate() {
        mesh.start(name);
        mesh.feed(name, "audit", &capture, "");
        if let Some((_, oldest)) = started.checked_sub(peers.len() + RUNNING_LOGGERS).map(|place| loggers[place]) {
            wait_until("it is replicated", || mesh.status(oldest)["unreplicated_blocks"] == 0);
            mesh.stop(oldest);
        }
    }
    let running = Vec::from_iter(peers.iter().chain(&loggers[loggers.len() - RUNNING_LOGGERS..]).map(|(_, name)| name));

    let (began, http) = (Instant::now(), mesh.address("n81"));
    mesh.spawn_as(
        "follower",
        mesh.command(&format!("{FOLLOW} --http {http}")).stdout(File::create("/dev/null").unwrap()),
    );
    wait_until("it serves", || std::net::TcpStream::connect(&http).is_ok());
    let metric = |name: &str| {
        let metrics = ask(&http, "GET /metrics");
        metrics
            .lines()
            .find_map(|line| line.strip_prefix(&format!("custos_follow_{name} "))?.parse::<usize>().ok())
            .unwrap()
    };
    for tenths in 1..=10 {
        wait_until("the backlogs come", || metric("records_total") >= records * LOGS * tenths / 10);
    }
    println!(
        "{} records of {} logs in {:.0} s",
        metric("records_total"),
        metric("logs"),
        began.elapsed().as_secs_f64()
    );
    let before = metric("records_total");
    running.iter().for_each(|name| mesh.feed(name, "audit", b"one more\n", ""));
    wait_until("those have come", || metric("records_total") >= before + running.len());
    let (follower, idle) = (mesh.process("follower"), Duration::from_secs(40));
    let used = cpu_seconds(follower);
    std::thread::sleep(idle);
    println!("Idle, it takes {:.1}% of a core", 100.0 * (cpu_seconds(follower) - used) / idle.as_secs_f64());
    assert_eq!((metric("logs"), metric("gaps_total")), (LOGS, 0));
    row("Peak memory with 1,000 logs", &Spread(vec![memory_mib(follower, "VmHWM")]), "MiB", 0, [256.0, 128.0]);

    let (began, mut peak) = (Instant::now(), 0);
    let mut archiver =
        Killed(mesh.command("custos-reconstruct archive --dir admin --to vault --once").spawn().unwrap());
    wait_until("it is archived", || {
        peak = crate::support::harness::peak_memory_mib(&archiver.0).unwrap_or(peak);
        archiver.0.try_wait().unwrap().is_some()
    });
    assert!(archiver.0.wait().unwrap().success());
    let sizes = BTreeSet::from_iter(
        crate::support::harness::files_under(&mesh.path("vault"))
            .into_iter()
            .map(|it| (it.metadata().unwrap().len(), it)),
    );
    let bytes: u64 = sizes.iter().map(|(size, _)| size).sum();
    println!(
        "Archived in {:.0} s and {peak} MiB: {} files, {} MB",
        began.elapsed().as_secs_f64(),
        sizes.len(),
        bytes / 1_000_000
    );
}
