//! The measurements that the docs quote. `cargo xtask measure NAME` runs one on release binaries.

mod case;
mod churn;
mod collector;
mod fleet;
mod follow;
mod growth;
pub(crate) mod meter;
mod peers;
mod speed;
mod thin_link;
mod window;
mod year;

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::chaos::site;
use crate::fleet::retention::noise;
use crate::support::harness::{Killed, Mesh, NODES, audit_log, peak_memory_mib, wait_until};

const FETCH: &str = "custos-reconstruct fetch --dir admin --node n1 --source audit --output out.log";

/// The capture again and again, with other times, so that no two rounds have the same lines.
struct Rounds {
    text: Vec<u8>,
    stamps: Vec<usize>,
}

impl Rounds {
    fn new() -> Self {
        let text = audit_log();
        let stamps = (0..text.len()).filter(|at| text[*at..].starts_with(b"msg=audit(")).map(|at| at + 11).collect();
        Self { text, stamps }
    }

    fn get(&mut self, round: usize) -> &[u8] {
        let digits = format!("{round:05}");
        self.stamps.iter().for_each(|at| self.text[*at..at + 5].copy_from_slice(digits.as_bytes()));
        &self.text
    }
}

impl Mesh {
    /// Prints and gives the seconds, and the peak memory in MiB.
    fn measure(&self, label: &str, line: &str, status: i32, mut meanwhile: impl FnMut(Duration)) -> (f64, u64) {
        let (began, mut peak, said) = (Instant::now(), 0, File::create(self.path("said.txt")).unwrap());
        let mut process = Killed(self.command(line).stdout(Stdio::null()).stderr(said).spawn().unwrap());
        while process.0.try_wait().unwrap().is_none() {
            peak = peak.max(peak_memory_mib(&process.0).unwrap_or(0));
            meanwhile(began.elapsed());
            std::thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(process.0.wait().unwrap().code(), Some(status), "{}", self.said("said"));
        if !label.is_empty() {
            println!("{label:<40}{:>8.1} s{peak:>6} MiB", began.elapsed().as_secs_f64());
        }
        (began.elapsed().as_secs_f64(), peak)
    }

    fn feed_rounds(&self, node: &str, count: usize) {
        let (mut feed, mut rounds) = (self.feed_from_pipe(node), Rounds::new());
        (0..count).for_each(|round| feed.0.stdin.as_mut().unwrap().write_all(rounds.get(round)).unwrap());
        finish(feed);
    }

    fn feed_from_pipe(&self, node: &str) -> Killed {
        let line = format!("custos-node feed --dir {node} --source audit --wait replicated");
        Killed(self.command(&line).stdin(Stdio::piped()).spawn().unwrap())
    }
}

fn save(chart: &custos_host::monitoring::chart::Chart, name: &str) {
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name(format!("{name}.svg"));
    chart.save(&path).unwrap();
    println!("The plot is in {}.", path.display());
}

fn finish(mut feed: Killed) {
    drop(feed.0.stdin.take());
    assert!(feed.0.wait().unwrap().success());
}

#[test]
#[ignore = "a benchmark"]
fn holders() {
    site::build(&NODES.map(String::from));
    let mut mesh = Mesh::empty().in_namespaces(site::NETWORK);
    let parameters = "--period 1s --fanout 4 --timeout 900ms --replicas 4 --shutdown-grace 1h";
    mesh.ok(&format!("custos-admin init --dir admin --listen {} {parameters}", mesh.address("admin")));
    NODES.iter().for_each(|node| mesh.add_node(node));
    mesh.start_all(&NODES);
    let log = noise(200 << 20);
    mesh.feed("n1", "audit", &log, "--wait replicated");
    ["n1", "admin"].iter().for_each(|name| mesh.kill(name));
    for node in &NODES[1..] {
        site::run(&format!("tc -netns {node} qdisc add dev eth0 root tbf rate 40mbit burst 128kb latency 100ms"));
    }
    let fetch = |mesh: &Mesh, label: &str, meanwhile: &dyn Fn(Duration)| {
        let (seconds, _) = mesh.measure(label, FETCH, 0, meanwhile);
        assert!(fs::read(mesh.path("out.log")).unwrap() == log);
        seconds
    };
    let four = fetch(&mesh, "four holders", &|_| ());
    let freeze = |after: Duration| {
        if after.as_secs() == 2 {
            mesh.signal("n5", Signal::STOP);
        }
    };
    fetch(&mesh, "four, of which one hangs after 2 s", &freeze);
    fetch(&mesh, "four, of which one hangs throughout", &|_| ());
    mesh.kill("n5");
    fetch(&mesh, "three holders", &|_| ());
    ["n4", "n3"].iter().for_each(|name| mesh.kill(name));
    let ratio = fetch(&mesh, "one holder", &|_| ()) / four;
    println!("Four are {ratio:.2} times as fast as one.");
    assert!(ratio >= 3.0);
}

/// The paper's 32 records a second on each of five nodes, at the default parameters.
#[test]
#[ignore = "a benchmark"]
fn sizing() {
    const SECONDS: u64 = 120;
    site::build(&[]);
    let (mesh, log) = (Mesh::running("", &NODES), audit_log());
    let fields = ["log_bytes", "replica_bytes", "bytes_sent", "blocks"];
    let sums = || fields.map(|field| NODES.iter().map(|node| mesh.status(node)[field].as_u64().unwrap()).sum::<u64>());
    let (before, began, mut feeds) = (sums(), Instant::now(), NODES.map(|node| mesh.feed_from_pipe(node)));
    let mut fed = 0;
    for (index, line) in (0..32 * SECONDS as u32).zip(log.split_inclusive(|byte| *byte == b'\n').skip(9000)) {
        std::thread::sleep((Duration::from_secs(1) * index / 32).saturating_sub(began.elapsed()));
        feeds.iter_mut().for_each(|feed| feed.0.stdin.as_mut().unwrap().write_all(line).unwrap());
        fed += line.len() as u64;
    }
    feeds.into_iter().for_each(finish);
    wait_until("all is replicated", || NODES.iter().all(|node| mesh.status(node)["unreplicated_blocks"] == 0));
    println!("For each node and second: {} bytes of log", fed / SECONDS);
    for ((field, after), before) in fields.iter().zip(sums()).zip(before) {
        println!("{field:<16}{:>10.1}", (after - before) as f64 / (SECONDS * NODES.len() as u64) as f64);
    }
}
