//! The paper's experiments, on real processes.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::{Duration, Instant, SystemTime};

use custos_host::monitoring::chart::{Chart, Point};
use serde_json::Value;

use super::meter::{Spread, memory_mib, row};
use crate::chaos::site;
use crate::support::SetWhenDropped;
use crate::support::harness::{Mesh, NODES, audit_log, wait_until};

const RECORDS_PER_SECOND: u32 = 32;
const BYTES_PER_RECORD: usize = 369;
const METRICS: &str = "127.0.0.1:17000";

/// 100 nodes at the paper's workload, for ten minutes or `CUSTOS_BENCH_SECONDS`. Then one log is erased.
#[test]
#[ignore = "a benchmark"]
fn hundred() {
    site::build(&[]);
    let seconds = std::env::var("CUSTOS_BENCH_SECONDS").map_or(600, |seconds| seconds.parse().unwrap());
    let names = Vec::from_iter((1..=100).map(|number| format!("n{number}")));
    let nodes = Vec::from_iter(names.iter().map(String::as_str));
    let mut mesh = enrolled_with_sockets("--period 10s --fanout 4 --timeout 3s --replicas 1", &nodes);
    mesh.start_verbose(&nodes);
    let (is_over, records) = (AtomicBool::new(false), heavy_records());
    thread::scope(|scope| {
        scope.spawn(|| write_to_all(&mesh, &nodes, &records, &is_over));
        let _end = SetWhenDropped(&is_over);
        // By then the nodes that started while others were still down have all been heard of.
        sleep(Duration::from_secs(15));
        let (before, since) = (Traffic::of(&mesh, &nodes), SystemTime::now());
        sleep(Duration::from_secs(seconds));
        let after = Traffic::of(&mesh, &nodes);
        let raw = (after.records - before.records) as f64 * records.concat().len() as f64 / records.len() as f64;
        println!("{} records, {:.0} MB of log, in {seconds} s", after.records - before.records, raw / 1e6);
        let share = |bytes: u64| 100.0 * bytes as f64 / raw;
        row(
            "Bytes given to TCP, over raw log bytes",
            &Spread(vec![share(after.payload - before.payload)]),
            "%",
            1,
            [35.0, 20.0],
        );
        println!(
            "With the headers of TCP and IP, and the acknowledgements: {:.1}%",
            share(after.packets - before.packets)
        );
        let mut rest = after.payload - before.payload;
        for (purpose, Streams { count, bytes }) in streams_by_purpose(&mesh, &nodes, since) {
            println!("{:5.1}% for {purpose}: {count} times, {} bytes each", share(bytes), bytes / count);
            rest = rest.saturating_sub(bytes);
        }
        println!("{:5.1}% for handshakes, Noise, yamux, gossip and the collector's own requests", share(rest));
        println!("The blocks, as they are stored: {:.1}%", share(after.stored - before.stored));
        let peaks = Spread(nodes.iter().map(|node| memory_mib(mesh.process(node), "VmHWM")).collect());
        println!(
            "Peak memory: {peaks:.1} MiB for a node, {:.1} for the collector",
            memory_mib(mesh.process("admin"), "VmHWM")
        );
        let gaps = Spread(nodes.iter().flat_map(|node| gaps_between_challenges(&mesh.said(node), since)).collect());
        let under = gaps.0.iter().filter(|gap| **gap < 10.0).count() as f64 / gaps.0.len() as f64;
        let mean = gaps.0.iter().sum::<f64>() / gaps.0.len() as f64;
        println!(
            "{} gaps between audits: {:.2}% under T, {mean:.2} s on average, {:.1} s at most",
            gaps.0.len(),
            100.0 * under,
            gaps.quantile(1.0)
        );
        assert!(after.records - before.records >= u64::from(RECORDS_PER_SECOND) * 99 * seconds);
        assert!(nodes.iter().all(|node| gaps_between_challenges(&mesh.said(node), since).len() as u64 >= seconds / 10));
        assert!(nodes.iter().all(|node| mesh.status(node)["unreplicated_blocks"].as_u64() < Some(60)));
        let fetched = mesh.fetch("n1", "audit", 0).stdout;
        assert!(
            fetched.len() as f64 >= raw / 101.0
                && fetched.iter().zip(records.concat().iter().cycle()).all(|(a, b)| a == b)
        );
        assert_eq!(mesh.alerts(), Vec::<Value>::new());
        println!("No alert.");

        wait_until("n1 has two blocks that no peer has", || {
            mesh.status("n1")["unreplicated_blocks"].as_u64() >= Some(2)
        });
        let erased = Instant::now();
        fs::remove_dir_all(mesh.path("n1/log")).unwrap();
        mesh.wait_for_alert("missing", "n1");
        println!("The erased log raised `missing` after {:.1} s.", erased.elapsed().as_secs_f64());
        assert_eq!(mesh.lasting_alerts(), ["missing n1"]);
    });
}

/// 100 nodes with a short period, for half an hour or `CUSTOS_BENCH_SECONDS`. It fails if any daemon's memory grows.
#[test]
#[ignore = "a benchmark"]
fn steady() {
    const SAMPLES: usize = 30;
    site::build(&[]);
    let seconds = std::env::var("CUSTOS_BENCH_SECONDS").map_or(1800, |seconds| seconds.parse().unwrap());
    let names = Vec::from_iter((1..=100).map(|number| format!("n{number}")));
    let nodes = Vec::from_iter(names.iter().map(String::as_str));
    let mut mesh = enrolled_with_sockets("--period 5s --fanout 2 --timeout 4s --replicas 2", &nodes);
    mesh.start_all(&nodes);
    let (is_over, records) = (AtomicBool::new(false), heavy_records());
    let samples: Vec<Vec<f64>> = thread::scope(|scope| {
        scope.spawn(|| write_to_all(&mesh, &nodes, &records, &is_over));
        let _end = SetWhenDropped(&is_over);
        let sample = |number: usize| {
            sleep(Duration::from_secs(seconds) / SAMPLES as u32);
            let sizes =
                Vec::from_iter(["admin"].iter().chain(&nodes).map(|name| memory_mib(mesh.process(name), "RssAnon")));
            println!("{:>3}: collector {:.2} MiB, nodes {:.2}", number + 1, sizes[0], Spread(sizes[1..].into()));
            sizes
        };
        (0..SAMPLES).map(sample).collect()
    });
    // In the first third, connections are opened and caches fill.
    let third = |third: usize, daemon: usize| {
        Spread(samples[third * SAMPLES / 3..][..SAMPLES / 3].iter().map(|it| it[daemon]).collect()).median()
    };
    let growth = Spread((0..=nodes.len()).map(|daemon| third(2, daemon) - third(1, daemon)).collect());
    println!(
        "From the second third to the last, in MiB: the collector {:+.2}, the nodes {:.2}.",
        growth.0[0],
        Spread(growth.0[1..].into())
    );
    let blocks = Spread(nodes.iter().map(|node| mesh.status(node)["blocks"].as_f64().unwrap()).collect());
    println!("{blocks} blocks in each log. {} alerts: {:?}", mesh.alerts().len(), mesh.lasting_alerts());
    assert!(
        growth.quantile(1.0) < 1.0 && blocks.quantile(0.0) > seconds as f64 / 2.0 && mesh.lasting_alerts().is_empty()
    );
}

/// Each node has a socket for [`write_to_all`].
fn enrolled_with_sockets(parameters: &str, nodes: &[&str]) -> Mesh {
    let mesh = Mesh::enrolled(parameters, nodes);
    // Its usual port is that of a node here.
    mesh.append("admin/config.toml", &format!("http = '{METRICS}'\n"));
    for node in nodes {
        let source =
            format!("[sources.audit]\nkind = 'syslog'\nunix = '{}'\n", mesh.path(format!("{node}.sock")).display());
        mesh.append(&format!("{node}/config.toml"), &source);
    }
    mesh
}

struct Traffic {
    records: u64,
    /// What all members gave to TCP.
    payload: u64,
    /// What crossed the loopback interface.
    packets: u64,
    /// The nodes' own logs on disk.
    stored: u64,
}

impl Traffic {
    fn of(mesh: &Mesh, nodes: &[&str]) -> Self {
        let table = fs::read_to_string("/proc/net/dev").unwrap();
        let counters = table.lines().find_map(|line| line.trim().strip_prefix("lo:")).unwrap();
        let counters = Vec::from_iter(counters.split_whitespace().map(|it| it.parse::<u64>().unwrap()));
        let statuses = Vec::from_iter(nodes.iter().map(|node| mesh.status(node)));
        let sum = |field: &str| statuses.iter().map(|status| status[field].as_u64().unwrap()).sum::<u64>();
        let metrics = crate::operation::monitoring::ask(METRICS, "GET /metrics");
        let by_collector = metrics.lines().find_map(|line| line.strip_prefix("custos_collector_sent_bytes_total "));
        let payload = sum("bytes_sent") + by_collector.unwrap().parse::<u64>().unwrap();
        Self { records: sum("records"), payload, packets: counters[0], stored: sum("log_bytes") }
    }
}

#[derive(Default)]
struct Streams {
    count: u64,
    bytes: u64,
}

/// Those that the nodes have opened.
fn streams_by_purpose(mesh: &Mesh, nodes: &[&str], since: SystemTime) -> BTreeMap<String, Streams> {
    let mut by_purpose = BTreeMap::<String, Streams>::new();
    for log in nodes.iter().map(|node| mesh.said(node)) {
        for (_, said) in debug_lines(&log, since) {
            let Some((bytes, purpose)) = said.split_once(" bytes went both ways for ") else { continue };
            let streams = by_purpose.entry(purpose.into()).or_default();
            streams.count += 1;
            streams.bytes += bytes.parse::<u64>().unwrap();
        }
    }
    by_purpose
}

/// Each with the time that had passed since then.
fn debug_lines(log: &str, since: SystemTime) -> impl Iterator<Item = (Duration, &str)> {
    log.lines().filter_map(move |line| {
        let (time, said) = line.split_once(" debug: ")?;
        Some((humantime::parse_rfc3339(time).unwrap().duration_since(since).ok()?, said))
    })
}

/// The capture in its order, less as many of its short records as it takes to reach the paper's average size.
fn heavy_records() -> Vec<Vec<u8>> {
    let (capture, mut excess) = (audit_log(), 0);
    let keeps = |line: &&[u8]| {
        let with_it = excess + line.len() as i64 - BYTES_PER_RECORD as i64;
        excess = if with_it >= 0 { with_it } else { excess };
        with_it >= 0
    };
    capture.split_inclusive(|byte| *byte == b'\n').filter(keeps).map(Vec::from).collect()
}

/// Each node begins at another place in the records, and at another moment.
fn write_to_all(mesh: &Mesh, nodes: &[&str], records: &[Vec<u8>], is_over: &AtomicBool) {
    let connect =
        |node| UnixDatagram::unbound().and_then(|it| it.connect(mesh.path(format!("{node}.sock"))).map(|()| it));
    let (sockets, began) = (Vec::from_iter(nodes.iter().map(|node| connect(node).unwrap())), Instant::now());
    for turn in (0..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
        sleep(
            (Duration::from_secs(1) * turn as u32 / RECORDS_PER_SECOND / nodes.len() as u32)
                .saturating_sub(began.elapsed()),
        );
        let (round, node) = (turn / nodes.len(), turn % nodes.len());
        sockets[node].send(&records[(round + node * records.len() / nodes.len()) % records.len()]).unwrap();
    }
}

fn gaps_between_challenges(log: &str, since: SystemTime) -> Vec<f64> {
    let challenges = debug_lines(log, since).filter(|(_, said)| said.starts_with("challenged by "));
    let times = Vec::from_iter(challenges.map(|(time, _)| time));
    times.array_windows().map(|[one, next]| next.saturating_sub(*one).as_secs_f64()).collect()
}

/// The paper's Figure 4: from signing the challenge to the receipt's arrival, with the auditor's sync.
#[test]
#[ignore = "a benchmark"]
fn audit_time() {
    const SIZES: [usize; 8] = [1, 100, 1000, 2000, 4000, 6000, 8000, 9900];
    site::build(&[]);
    let mut mesh = Mesh::enrolled("--period 100ms --fanout 1 --timeout 99ms --replicas 1", &NODES[..2]);
    mesh.configure("[vital-signs]\nsigns = []");
    mesh.start_verbose(&NODES[..2]);
    let capture = audit_log();
    for size in SIZES.repeat(25) {
        let records = capture.split_inclusive(|byte| *byte == b'\n').skip(2000).take(size);
        mesh.feed("n1", "audit", &Vec::from_iter(records).concat(), "--wait replicated");
    }
    let mut times = BTreeMap::<usize, Spread>::new();
    for (_, audit) in mesh.said("n2").lines().filter_map(|line| line.split_once("debug: audited n1: ")) {
        let words = Vec::from_iter(audit.split(' '));
        times.entry(words[0].parse().unwrap()).or_default().0.push(words[3].parse::<f64>().unwrap() / 1000.0);
    }
    let point = |size: usize| {
        let spread = &times[&size];
        println!("{size:>6} records: {spread:.1} ms in {} audits", spread.0.len());
        Point {
            x: size as f64,
            y: spread.median(),
            interval: Some((spread.quantile(0.1), spread.quantile(0.9))),
            is_bound: false,
        }
    };
    let chart = Chart {
        x_label: "Records in the response".into(),
        y_label: "Time for the audit (ms)".into(),
        caption: "Software back end, loopback, median with 10th and 90th percentile".into(),
        lines: vec![(String::new(), SIZES.map(point).into())],
        is_linear: true,
        ..Chart::default()
    };
    super::save(&chart, "audit-time");
}
