//! The collector of a thousand busy nodes.

use std::fs;
use std::sync::atomic::Ordering;

use custos_evidence::encoding::encode;
use custos_evidence::{Digest, Span};
use custos_report::Report;
use serde_json::Value;

use super::crowd::{Crowd, NODES, SKIPPED_BLOCKS};
use super::{APART, SECONDS_PER_DAY, allocated_bytes, assert_flat, disk_bytes, single};
use crate::benchmarks::growth::timed;
use crate::benchmarks::meter::{Spread, cpu_seconds, memory_mib};
use crate::support::harness::{Mesh, wait_until};

const BYTES_PER_BLOCK: u64 = 2;
/// The first lots fill the collector's caches, and open the connections.
const LOTS: [u32; 2] = [2, 4];

struct Figures {
    start: f64,
    memory: f64,
    report: f64,
    report_of_one: f64,
    cores: f64,
    bytes_per_lot: f64,
}

pub(super) fn measure() {
    let mut mesh = Mesh::enrolled("", &[]);
    let mut crowd = Crowd::new(&mesh);
    crowd.enrol_collector(&mesh);
    let most = (disk_bytes() / NODES as u64 / BYTES_PER_BLOCK).min(SKIPPED_BLOCKS);
    let sizes = [most / APART, most];
    let days = sizes.map(|blocks| blocks as f64 / SECONDS_PER_DAY);
    let runs = sizes.map(|blocks| run(&mut mesh, &mut crowd, blocks));
    let each = |figure: fn(&Figures) -> f64| runs.each_ref().map(figure);
    println!("A collector of {NODES} nodes, with {:.1} and {:.0} days of history:", days[0], days[1]);
    assert_flat("Collector's peak memory", each(|it| it.memory), "MiB", 5.0, Some([200.0, 64.0]));
    assert_flat("Collector's start", each(|it| it.start), "s", 0.5, Some([5.0, 5.0]));
    assert_flat("report", each(|it| it.report), "s", 0.2, Some([1.0, 1.0]));
    assert_flat("report --node", each(|it| it.report_of_one), "s", 0.1, None);
    assert_flat("Collector's share of a core", each(|it| it.cores), "", 0.05, None);
    single("Collector's disk for each settled lot", runs[1].bytes_per_lot, "bytes", [16.0, 8.0]);
    single(
        "Nodes for one collector on two cores, EXTRAPOLATED by CPU",
        NODES as f64 * 2.0 / runs[1].cores,
        "",
        [10_000.0, 20_000.0],
    );
}

fn run(mesh: &mut Mesh, crowd: &mut Crowd, blocks: u64) -> Figures {
    let lots = write_report(mesh, crowd, Span::new(crowd.head - blocks + 1, crowd.head).unwrap());
    let bytes_per_lot = allocated_bytes(&mesh.path("admin/report/history")) / lots as f64;
    let couriers = crowd.couriers(mesh);
    let start = timed(|| mesh.start("admin"));
    crowd.play(LOTS[0], &couriers);
    let before = cpu_seconds(mesh.process("admin"));
    let seconds = timed(|| crowd.play(LOTS[1], &couriers));
    let cores = (cpu_seconds(mesh.process("admin")) - before) / seconds;
    wait_until("the collector has all notes", || couriers.undelivered.load(Ordering::Relaxed) == 0);
    let report = || serde_json::from_slice::<Value>(&mesh.ok("custos-admin report --dir admin --json").stdout).unwrap();
    let is_whole = |node: &Value| {
        node["blocks"] == crowd.head
            && node["ranges"]
                .as_array()
                .unwrap()
                .iter()
                .all(|it| it["state"] == "replicated" || it["state"] == "expired")
    };
    wait_until("all is replicated", || report()["nodes"].as_array().unwrap().iter().all(is_whole));
    let median = |line: &str| Spread((0..5).map(|_| timed(|| drop(mesh.ok(line)))).collect()).median();
    let figures = Figures {
        start,
        report: median("custos-admin report --dir admin"),
        report_of_one: median("custos-admin report --dir admin --node n7"),
        memory: memory_mib(mesh.process("admin"), "VmHWM"),
        cores,
        bytes_per_lot,
    };
    assert!(
        !mesh.said("admin").contains("refused") && !mesh.said("admin").contains("damaged"),
        "{}",
        mesh.said("admin")
    );
    mesh.kill("admin");
    figures
}

/// Gives the number of lots.
fn write_report(mesh: &Mesh, crowd: &Crowd, blocks: Span) -> u64 {
    let dir = mesh.path("admin/report");
    let _ = fs::remove_dir_all(&dir);
    let (mut report, lots) =
        Report::with_synthetic_history(&crowd.fleet.fleet, blocks, custos_host::now(), |log, stretch, file| {
            let folder = dir.join(format!("history/{}@{}", log.name, log.generation));
            fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(stretch.to_string()), file)).unwrap();
        });
    let files = [
        ("alerts", encode(report.alerts())),
        ("expiries", encode(report.expiries())),
        ("watches", encode(report.watches())),
        ("placements", encode(report.placements())),
        ("ledger", encode(report.ledger())),
    ];
    files
        .iter()
        .for_each(|(name, bytes)| fs::write(dir.join(name), [bytes, &Digest::of(&[bytes]).0[..]].concat()).unwrap());
    rustix::fs::syncfs(fs::File::open(&dir).unwrap()).unwrap();
    lots
}
