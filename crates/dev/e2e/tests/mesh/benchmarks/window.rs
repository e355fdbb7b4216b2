//! How long a record is within an intruder's reach.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixDatagram;
use std::process::ChildStdin;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use custos_host::monitoring::chart::{Chart, Point};
use custos_host::monitoring::histogram::Distribution;

use crate::chaos::site;
use crate::ingest::protection::{AUDITD, exec_event};
use crate::support::harness::{Mesh, NODES, audit_log, wait_until};

const STAGES: [(&str, &str); 4] =
    [("enclave", "enclave"), ("commit", "commit"), ("first_receipt", "first receipt"), ("replicated", "r receipts")];

/// The paper's parameters and its 32 records a second. Each run has a fleet of its own.
#[test]
#[ignore = "a benchmark"]
fn case_study() {
    const RUNS: u64 = 100;
    const AT_ONCE: u64 = 10;
    site::build(&[]);
    for (label, settings) in [("on", ""), ("off", "[vital-signs]\nsigns = []")] {
        let replay_some = |first| (first..RUNS).step_by(AT_ONCE as usize).filter(|run| replay(*run, settings)).count();
        let recovered: usize = thread::scope(|scope| {
            let threads = Vec::from_iter((0..AT_ONCE).map(|first| scope.spawn(move || replay_some(first))));
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        println!("Vital signs {label}: the escalation was recovered in {recovered} of {RUNS} runs.");
        assert!(label == "off" || recovered >= 99);
    }
}

/// Says whether the peers had the whole event.
fn replay(run: u64, settings: &str) -> bool {
    let mut mesh = Mesh::enrolled("--period 10s --fanout 4 --timeout 3s --replicas 1", &NODES);
    mesh.configure(&format!("{AUDITD}{settings}"));
    mesh.start_all(&NODES);
    let mut plugin = mesh.start_plugin();
    let (mut auditd, events) = (plugin.0.stdin.take().unwrap(), fastrand::Rng::with_seed(run).usize(20..50));
    for serial in 1..=events {
        auditd.write_all(exec_event(serial, 1234, 1000, "/usr/lib/firefox/firefox").as_bytes()).unwrap();
        sleep(Duration::from_secs(3) / 32);
    }
    let escalation = exec_event(events + 1, 1234, 0, "/tmp/drakon");
    escalation.split_inclusive('\n').for_each(|record| auditd.write_all(record.as_bytes()).unwrap());
    sleep(Duration::from_millis(250));
    mesh.kill("n1");
    drop(plugin);
    fs::remove_dir_all(mesh.path("n1")).unwrap();
    mesh.run("custos-reconstruct fetch --dir admin --node n1 --source audit").stdout.ends_with(escalation.as_bytes())
}

/// Four nodes at the default parameters, so each peer takes every block.
#[test]
#[ignore = "a benchmark"]
fn deadline() {
    site::build(&[]);
    let mut mesh = Mesh::enrolled("", &NODES[..4]);
    mesh.configure(AUDITD);
    mesh.start_all(&NODES[..4]);
    let mut plugin = mesh.start_plugin();
    let (records, urgent) = write_at_rate(plugin.0.stdin.as_mut().unwrap(), 100_000, 60);
    mesh.wait_for_records("audit", records);
    wait_until("all is replicated", || mesh.status("n1")["unreplicated_blocks"] == 0);
    let status = mesh.status("n1");
    assert!(status["sources"]["audit"] == records && status["urgent_delays"]["first_receipt"]["count"] == urgent);
    println!(
        "{records} records, of which {} were late; {} audits answered",
        status["late_records"], status["audits_answered"]
    );
    let mut chart = Chart {
        x_label: "Time since arrival (ms)".into(),
        y_label: "Records that have got this far (%)".into(),
        caption: "100 000 audit records a second for 60 s, four nodes on loopback, r = 3; the goals are 1 and 100 ms"
            .into(),
        rules: vec![(1.0, ""), (100.0, "")],
        is_x_logarithmic: true,
        ..Chart::default()
    };
    for (field, kind) in [("delays", "all"), ("urgent_delays", "urgent")] {
        for (stage, words) in STAGES {
            let it: Distribution = serde_json::from_value(status[field][stage].clone()).unwrap();
            let [p50, p99, max] = [it.p50_us, it.p99_us, it.max_us].map(|micros| micros.unwrap() as f64 / 1000.0);
            println!("{kind:<7}{words:<14} p50 ≤ {p50:>8.2}  p99 ≤ {p99:>8.2}  max {max:>8.2} ms");
            let point = |&(bound, within): &(u64, u64)| Point {
                x: bound as f64 / 1000.0,
                y: 100.0 * within as f64 / it.count as f64,
                ..Point::default()
            };
            let points = it.buckets.iter().filter(|(bound, _)| *bound <= 10_000_000).map(point);
            chart.lines.extend(
                ((kind, stage) != ("urgent", "enclave")).then(|| (format!("{kind}: {words}"), points.collect())),
            );
        }
    }
    let receipts: Distribution = serde_json::from_value(status["urgent_delays"]["first_receipt"].clone()).unwrap();
    for (bound, within) in receipts.buckets.iter().filter(|(bound, _)| (10_000..=50_000).contains(bound)) {
        println!("{within} of {} urgent records had a receipt within {} ms", receipts.count, bound / 1000);
    }
    super::save(&chart, "deadline");
    assert!(status["delays"]["enclave"]["p99_us"].as_u64() <= Some(1000));
    assert!(status["urgent_delays"]["first_receipt"]["p99_us"].as_u64() <= Some(100_000));
}

/// Eight nodes at the default parameters, for five minutes. One gets 32 records a second, and the others one in ten.
#[test]
#[ignore = "a benchmark"]
fn lots() {
    const SECONDS: u32 = 300;
    site::build(&[]);
    let nodes = ["n1", "n2", "n3", "n4", "n5", "n6", "n7", "n8"];
    let mut mesh = Mesh::enrolled("", &nodes);
    let socket = |mesh: &Mesh, node: &str| mesh.path(format!("{node}.sock"));
    for node in nodes {
        let source = format!("[sources.app]\nkind = 'syslog'\nunix = '{}'\n", socket(&mesh, node).display());
        mesh.append(&format!("{node}/config.toml"), &source);
    }
    mesh.start_all(&nodes);
    nodes.iter().for_each(|node| drop(mesh.wait_until_settled(node)));
    let (sender, began) = (UnixDatagram::unbound().unwrap(), Instant::now());
    for tick in 0..32 * SECONDS {
        sleep((Duration::from_secs(1) * tick / 32).saturating_sub(began.elapsed()));
        let quiet = nodes[1..].get(tick as usize % 320 / 40).filter(|_| tick % 40 == 0);
        for node in ["n1"].iter().chain(quiet) {
            sender.send_to(b"<13>a record", socket(&mesh, node)).unwrap();
        }
    }
    for (node, goal_s) in nodes.into_iter().zip([10.0].into_iter().chain(std::iter::repeat(2.0))) {
        wait_until("all is replicated", || {
            let status = mesh.status(node);
            status["pending_records"] == 0 && status["unreplicated_blocks"] == 0
        });
        let it: Distribution = serde_json::from_value(mesh.status(node)["delays"]["replicated"].take()).unwrap();
        let [p50, p99, max] = [it.p50_us, it.p99_us, it.max_us].map(|micros| micros.unwrap() as f64 / 1e6);
        println!("{node}: {} records, from arrival to r receipts: p50 ≤ {p50}, p99 ≤ {p99}, max {max} s", it.count);
        // The percentile is a bound that the value does not pass.
        assert!(p99 <= goal_s);
    }
}

/// A quiet source beside a `feed` at full speed. The histogram of urgent records is that of the quiet one alone.
#[test]
#[ignore = "a benchmark"]
fn flooded() {
    site::build(&[]);
    let mut mesh = Mesh::enrolled("--replicas 1", &NODES[..2]);
    mesh.configure(&format!("{AUDITD}[vital-signs]\nsigns = []\npatterns = ['^type=PROBE']\nper-second = 1"));
    mesh.start_all(&NODES[..2]);
    let (mut plugin, mut feed, log) = (mesh.start_plugin(), mesh.feed_from_pipe("n1"), audit_log());
    let (began, is_on) = (Instant::now(), |began: Instant| began.elapsed().as_secs() < 20);
    thread::scope(|scope| {
        scope.spawn(|| {
            while is_on(began) {
                feed.0.stdin.as_mut().unwrap().write_all(&log).unwrap()
            }
        });
        while is_on(began) {
            plugin.0.stdin.as_mut().unwrap().write_all(b"type=PROBE\n").unwrap();
            sleep(Duration::from_millis(2));
        }
    });
    let status = mesh.status("n1");
    let (flood, quiet) = (status["records"].as_u64().unwrap() / 20, &status["urgent_delays"]["enclave"]);
    println!(
        "Beside {flood} records a second: p50 ≤ {} µs, p99 ≤ {} µs, max {} µs",
        quiet["p50_us"], quiet["p99_us"], quiet["max_us"]
    );
}

/// Real records with fresh serials, and three escalations a second. Gives how many records, and how many are urgent.
fn write_at_rate(auditd: &mut ChildStdin, per_second: usize, seconds: usize) -> (usize, usize) {
    const WRITES_PER_SECOND: usize = 5000;
    let capture = audit_log();
    let is_plain =
        |line: &&[u8]| ["PATH", "CWD", "PROCTITLE", "MMAP"].iter().any(|it| line[5..].starts_with(it.as_bytes()));
    let is_by_alice =
        |line: &&[u8]| line.starts_with(b"type=SYSCALL") && String::from_utf8_lossy(line).contains(" euid=2000 ");
    // One serial for all, which is an event that never ends. So this process need not rewrite each line as it goes.
    let restamp = |line: &[u8]| {
        let text = String::from_utf8_lossy(line);
        let (kind, rest) = (text.split_once('(').unwrap().0, text.split_once(')').unwrap().1);
        format!("{kind}(1798194300.000:1){rest}")
    };
    let lines = capture.split_inclusive(|byte| *byte == b'\n').filter(|line| is_plain(line) || is_by_alice(line));
    let lines = Vec::from_iter(lines.map(restamp));
    let writes = Vec::from_iter(lines.chunks_exact(per_second / WRITES_PER_SECOND).map(<[_]>::concat));
    let (began, mut urgent) = (Instant::now(), 0);
    for (index, write) in writes.iter().cycle().take(seconds * WRITES_PER_SECOND).enumerate() {
        sleep((Duration::from_secs(1) * index as u32 / WRITES_PER_SECOND as u32).saturating_sub(began.elapsed()));
        auditd.write_all(write.as_bytes()).unwrap();
        if index % (WRITES_PER_SECOND / 3) == 1000 {
            urgent += 1;
            auditd.write_all(exec_event(1, 10_000 + urgent, 0, "/tmp/drakon").as_bytes()).unwrap();
        }
    }
    assert!(began.elapsed().as_secs() <= seconds as u64, "the plugin held its input up");
    (per_second * seconds + 3 * urgent, urgent)
}
