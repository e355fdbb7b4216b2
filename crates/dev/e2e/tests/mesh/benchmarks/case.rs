//! A case of 100 hosts and 10 million records: the captured intrusion, again and again, on groups of three hosts.

use std::fs;

use serde_json::Value;

use super::meter::{Spread, row};
use crate::investigation::case::FLEET;
use crate::investigation::intrusion::{HOSTS, log};
use crate::support::harness::{Mesh, json_lines, wait_until};

const NODES: usize = 100;
const RECORDS_EACH: usize = 100_000;
const SECONDS_BETWEEN_ROUNDS: u64 = 3600;
const RUNS: usize = 5;

/// All groups work at the same moments, each with addresses of its own. Each round is a boot.
fn log_of(node: usize) -> String {
    let (group, captured) = (node / 3 + 1, String::from_utf8(log(&format!("{}.audit", HOSTS[node % 3]))).unwrap());
    let own = captured
        .replace("=10.0.0.", &format!("=10.{group}.0."))
        .replace("020000160A00", &format!("020000160A{group:02X}"));
    let mut text = String::new();
    for (round, line) in
        (0..).flat_map(|round| own.split_inclusive('\n').map(move |line| (round, line))).take(RECORDS_EACH)
    {
        let (before, after) = line.split_once("msg=audit(").unwrap();
        let (seconds, rest) = after.split_once('.').unwrap();
        text +=
            &format!("{before}msg=audit({}.{rest}", seconds.parse::<u64>().unwrap() + round * SECONDS_BETWEEN_ROUNDS);
    }
    text
}

/// n80's port would be that of the collector's page.
fn name_of(node: usize) -> String {
    format!("n{}", 101 + node)
}

#[test]
#[ignore = "a benchmark"]
fn case() {
    crate::chaos::site::build(&[]);
    let names = Vec::from_iter((0..NODES).map(name_of));
    let mut mesh = Mesh::enrolled("--placement first-come", &Vec::from_iter(names.iter().map(String::as_str)));
    mesh.start("admin");
    for (node, name) in names.iter().enumerate() {
        mesh.start(name);
        wait_until("it is enrolled", || mesh.status(name)["enrolled"] == true);
        mesh.feed(name, "audit", log_of(node).as_bytes(), "");
        mesh.ok(&format!("custos-reconstruct fetch --dir admin --case case --node {name}"));
        mesh.kill(name);
    }
    mesh.kill("admin");

    let time = |line: &str| mesh.measure("", &format!("custos-reconstruct {line} {FLEET}"), 0, |_| ());
    let (mut rates, mut peaks) = (Spread::default(), Spread::default());
    for _ in 0..3 {
        let _ = fs::remove_file(mesh.path("case/index.sqlite"));
        let (seconds, peak) = time("query case VALUES(1)");
        rates.0.push((NODES * RECORDS_EACH) as f64 / seconds);
        peaks.0.push(peak as f64);
    }
    let rows = |sql: &str| {
        json_lines(
            &mesh.command(&format!("custos-reconstruct query {FLEET} --json case")).arg(sql).output().unwrap().stdout,
        )
    };
    let counts =
        &rows("SELECT (SELECT count(*) FROM records) AS records, (SELECT count(*) FROM processes) AS processes")[0];
    assert_eq!(counts["records"], NODES * RECORDS_EACH);
    println!("{counts}; the index has {} MiB", fs::metadata(mesh.path("case/index.sqlite")).unwrap().len() >> 20);

    let wipe =
        &rows("SELECT number FROM processes WHERE node = 'n151' AND command LIKE 'rm -rf /var/log/%' LIMIT 1 OFFSET 5")
            [0];
    let start = format!("case --node n151 --record {}", wipe["number"]);
    let addresses = String::from_iter(
        (0..NODES).map(|it| format!(" --address {}=10.{}.0.{}", name_of(it), it / 3 + 1, 11 + it % 3)),
    );
    let trace = format!("trace {start} --direction whole {addresses}");
    let traced: Value =
        serde_json::from_slice(&mesh.ok(&format!("custos-reconstruct {trace} {FLEET} --format json")).stdout).unwrap();
    let logins = traced["steps"].as_array().unwrap().iter().filter(|step| step["kind"] == "login");
    assert_eq!(Vec::from_iter(logins.map(|step| &step["node"])), ["n149", "n150", "n151"]);

    row("Loading", &rates, "records/s", 0, [200_000.0, 400_000.0]);
    row("Its memory", &peaks, "MiB", 0, [512.0, 256.0]);
    let mut is_reached = rates.median() >= 200_000.0 && peaks.median() <= 512.0;
    for (work, line, limit) in [
        ("search for an address", "search case 203.0.113.7", 5.0),
        ("search for a name", "search case .loot.gz", 5.0),
        ("search for a pattern", "search case --regex rm.-rf./var/log/[a-z]+", 5.0),
        ("tree", &format!("tree {start}"), 1.0),
        ("trace, whole", &trace, 1.0),
        ("trace, with no address known", &format!("trace {start} --direction whole"), 1.0),
    ] {
        let seconds = Spread((0..RUNS).map(|_| time(line).0).collect());
        row(work, &seconds, "s", 2, [limit, limit / 2.0]);
        is_reached &= seconds.median() < limit;
    }
    mesh.measure("check", &format!("custos-reconstruct check {FLEET} case"), 1, |_| ());
    assert!(is_reached);
}
