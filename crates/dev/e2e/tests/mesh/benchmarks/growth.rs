//! Time and memory at one size, and at ten times that.

use std::fs;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use custos_evidence::{Fleet, SecretKey};
use custos_host::os::control::Connection;
use serde_json::{Value, json};

use super::Rounds;
use super::meter::{cpu_seconds, memory_mib};
use crate::chaos::site;
use crate::investigation::case::FLEET;
use crate::support::harness::{Mesh, NODES, QUICK, audit_log, wait_until};

type Figures = Vec<(&'static str, f64)>;

#[test]
#[ignore = "a benchmark"]
fn growth() {
    site::build(&[]);
    compare("records", 836_520, records);
    compare("nodes in the roster", 1000, roster);
    // Else the three syncs of each block would take most of the time.
    site::run(&format!("mount -t tmpfs none {}", std::env::temp_dir().display()));
    compare("blocks, on tmpfs (a day has 86,400)", 8640, blocks);
}

fn compare(what: &str, size: usize, measure: fn(usize) -> Figures) {
    let (small, large) = (measure(size), measure(size * 10));
    println!("{what:<44}{size:>10}{:>10}     times", size * 10);
    for ((name, small), (_, large)) in small.into_iter().zip(large) {
        println!("  {name:<42}{small:>10.3}{large:>10.3}{:>10.1}", large / small);
    }
}

pub(super) fn timed(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

impl Mesh {
    fn peak(&self, name: &str) -> f64 {
        memory_mib(self.process(name), "VmHWM")
    }

    fn fetch_and_verify(&self) -> Figures {
        let (fetch, fetch_peak) =
            self.measure("", "custos-reconstruct fetch --dir admin --node n1 --bundle case", 0, drop);
        let (verify, verify_peak) = self.measure("", &format!("custos-reconstruct verify {FLEET} case"), 0, drop);
        vec![
            ("fetch, s", fetch),
            ("fetch, MiB", fetch_peak as f64),
            ("verify, s", verify),
            ("verify, MiB", verify_peak as f64),
        ]
    }

    /// Until the node seals records, and until it has opened its index and takes part in audits.
    fn restart(&mut self, node: &str) -> [f64; 2] {
        self.stop(node);
        let start = timed(|| {
            self.spawn(node, None);
            self.wait_for_answer(node);
        });
        [start, start + timed(|| self.wait_for_daemon(node))]
    }
}

fn records(count: usize) -> Figures {
    let mesh = Mesh::running(QUICK, &NODES[..2]);
    let seconds = timed(|| mesh.feed_rounds("n1", count / 13_942));
    assert_eq!(mesh.status("n1")["records"], count);
    let own = [
        ("feed until replicated, s", seconds),
        ("the node, MiB", mesh.peak("n1")),
        ("its holder, MiB", mesh.peak("n2")),
    ];
    let mut figures = [own.into(), mesh.fetch_and_verify()].concat();

    // An edit in each round.
    mesh.ok("custos-reconstruct fetch --dir admin --node n1 --source audit --output out.log");
    let (file, Rounds { text, stamps }) =
        (fs::File::options().write(true).open(mesh.path("out.log")).unwrap(), Rounds::new());
    (0..count / 13_942)
        .for_each(|round| file.write_all_at(b"#", (round * text.len() + stamps[5000] + 60) as u64).unwrap());
    let (seconds, peak) =
        mesh.measure("", &format!("custos-reconstruct diff {FLEET} case --source audit out.log"), 1, drop);
    assert!(mesh.said("said").contains(&format!(" {} edited, 0 inserted, 0 deleted", count / 13_942)));
    figures.extend([("diff, s", seconds), ("diff, MiB", peak as f64)]);
    figures
}

/// A block for each second of the paper's 32 records, made while the node's one peer is away.
fn blocks(count: usize) -> Figures {
    let (mut mesh, capture) = (Mesh::enrolled(QUICK, &NODES[..2]), audit_log());
    mesh.configure("[vital-signs]\nsigns = []");
    mesh.start_all(&NODES[..1]);
    let lines = Vec::from_iter(capture.split_inclusive(|byte| *byte == b'\n'));
    let seconds = Vec::from_iter(lines.chunks_exact(32).map(<[_]>::concat));
    let commit = timed(|| seconds.iter().cycle().take(count).for_each(|records| commit_one_block(&mesh, records)));
    let (offline, start) = (mesh.peak("n1"), mesh.restart("n1"));
    let catch_up = timed(|| {
        mesh.start("n2");
        wait_until("the backlog is gone", || mesh.status("n1")["unreplicated_blocks"] == 0);
    });
    let (node, holder, holder_start) = (mesh.peak("n1"), mesh.peak("n2"), mesh.restart("n2"));
    let own = [
        ("committing them, s", commit),
        ("the node meanwhile, MiB", offline),
        ("its start, until it seals, s", start[0]),
        ("the same, until it audits, s", start[1]),
        ("replicating the backlog, s", catch_up),
        ("the node meanwhile, MiB", node),
        ("its holder, MiB", holder),
        ("the holder's start, until it seals, s", holder_start[0]),
        ("the same, until it audits, s", holder_start[1]),
    ];
    [own.into(), mesh.fetch_and_verify()].concat()
}

/// As `feed` does, without a process for each.
pub(super) fn commit_one_block(mesh: &Mesh, records: &[u8]) {
    let request = json!({"feed": {"source": "audit", "wait": "committed"}});
    let mut connection = Connection::open(&mesh.path("n1"), "", &request).unwrap();
    let pieces = [&(records.len() as u32).to_be_bytes(), records, &[0; 4]].concat();
    connection.stream().get_mut().write_all(&pieces).unwrap();
    while connection.read_reply::<Value>().unwrap()["done"] != true {}
}

/// One node and the collector run. The others are entries with no address, so every audit goes unanswered.
fn roster(size: usize) -> Figures {
    const SECONDS: u64 = 20;
    let mut mesh = Mesh::enrolled("", &NODES[..1]);
    let (encoded, key): (_, SecretKey) = (
        fs::read(mesh.path("admin/roster")).unwrap(),
        custos_host::fleet::key_file::read_key(&mesh.path("admin/fleet.key")).unwrap(),
    );
    let mut roster = Fleet::open(&encoded, &key.public().fleet_id()).unwrap().roster().clone();
    custos_testkit::add_strangers(&mut roster, size - 1);
    roster.nodes[1..].iter_mut().for_each(|node| node.addresses.clear());
    roster.version += 1;
    ["admin", "n1"].iter().for_each(|dir| fs::write(mesh.path(dir).join("roster"), roster.clone().sign(&key)).unwrap());
    let (collector_start, node_start) = (timed(|| mesh.start("admin")), timed(|| mesh.start("n1")));
    let cpu = || ["admin", "n1"].map(|name| cpu_seconds(mesh.process(name)) * 100.0 / SECONDS as f64);
    let before = cpu();
    std::thread::sleep(Duration::from_secs(SECONDS));
    let after = cpu();
    vec![
        ("the node's start, s", node_start),
        ("the node, % of a core", after[1] - before[1]),
        ("the node, MiB", mesh.peak("n1")),
        ("the collector's start, s", collector_start),
        ("the collector, % of a core", after[0] - before[0]),
        ("the collector, MiB", mesh.peak("admin")),
        ("report, s", timed(|| drop(mesh.run("custos-admin report --dir admin --json")))),
    ]
}
