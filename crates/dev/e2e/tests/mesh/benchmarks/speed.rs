//! Custos beside its peers, on the same records. Everything is in records a CPU-second, user and system time together.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde_json::Value;

use super::Rounds;
use super::meter::{Spread, cpu_seconds, memory_mib, row, run_well};
use super::peers::Peers;
use crate::chaos::site;
use crate::investigation::case::FLEET;
use crate::support::harness::{Mesh, NODES, audit_log, wait_until};

const RUNS: usize = 3;
/// For two things that are compared in turns.
const PAIRS: usize = 9;
/// For a difference of a few percent, where single runs differ by ten.
const CLOSE_PAIRS: usize = 24;
/// Of the capture, which makes 836,520 records.
const ROUNDS: usize = 60;

#[test]
#[ignore = "a benchmark"]
fn peers() {
    site::build(&[]);
    let dir = tempfile::tempdir().unwrap();
    let (input, text) = write_input(dir.path());
    let (peers, records) = (Peers::new(&input, &text), text.iter().filter(|byte| **byte == b'\n').count());
    let mut rates = [(); 8].map(|()| Spread::default());
    for _ in 0..RUNS {
        let ((feed, verify), (sealing, verifying)) = (alone(Mesh::empty(), &input, &text), peers.journald());
        let seconds = [
            feed,
            verify,
            replicated(Mesh::empty(), "", &input, &text),
            peers.slogencrypt(),
            sealing,
            verifying,
            peers.rsyslog_to_a_file(),
            peers.relp(),
        ];
        rates.iter_mut().zip(seconds).for_each(|(rate, seconds)| rate.0.push(records as f64 / seconds / 1000.0));
    }
    println!("{records} records, {} bytes. Thousands of records a CPU-second, in {RUNS} runs:", text.len());
    let names = [
        "feed",
        "verify",
        "three replicas",
        "slogencrypt",
        "journald sealing",
        "journalctl --verify",
        "rsyslog to a file",
        "RELP",
    ];
    names.iter().zip(&rates).for_each(|(name, rate)| println!("  {name:<22}{rate}"));
    let [feed, verify, replicas, slogencrypt, journald, journalctl, rsyslog, relp] = &rates;
    let faster = if slogencrypt.median() > journald.median() { slogencrypt } else { journald };
    row("feed, against the faster of slogencrypt and journald", &feed.over(faster), "times", 1, [15.0, 30.0]);
    row("feed, against rsyslog writing a plain file", &feed.over(rsyslog), "times", 1, [3.0, 6.0]);
    row("verify, against journalctl --verify", &verify.over(journalctl), "times", 1, [8.0, 15.0]);
    row("Three verified replicas, against one RELP copy", &replicas.over(relp), "times", 1, [5.0, 10.0]);
}

/// The same work in a plain fleet and in an encrypted one, in turns.
#[test]
#[ignore = "a benchmark"]
fn encryption() {
    site::build(&[]);
    let dir = tempfile::tempdir().unwrap();
    let (input, text) = write_input(dir.path());
    let [mut plain, mut encrypted] = [(); 2].map(|()| [Spread::default(), Spread::default()]);
    for pair in 0..CLOSE_PAIRS {
        // A run finds the memory as the one before has left it, so each goes first as often as the other.
        let mut sides = [("--encryption off", &mut plain), ("--encryption on", &mut encrypted)];
        sides.rotate_left(pair % 2);
        for (terms, [fed, _]) in &mut sides {
            fed.0.push(feed(&Mesh::running(terms, &NODES[..1]), &input, "committed", &["n1"]));
        }
        for (terms, [_, copied]) in &mut sides {
            copied.0.push(replicated(Mesh::empty(), terms, &input, &text));
        }
    }
    for (label, [fed, copied]) in [("Plain", &plain), ("Encrypted", &encrypted)] {
        println!("{label}, in CPU-seconds: feed {fed:.3}; three replicas {copied:.3}");
    }
    row("CPU for feed, encrypted against plain", &encrypted[0].over(&plain[0]), "times", 3, [1.05, 1.0]);
    row("CPU for three replicas, encrypted against plain", &encrypted[1].over(&plain[1]), "times", 3, [0.5, 0.4]);
}

/// The same work with the released commit and with this one, in turns, each with the defaults of its new fleets.
#[test]
#[ignore = "a benchmark"]
fn released() {
    site::build(&[]);
    let dir = tempfile::tempdir().unwrap();
    let (input, text) = write_input(dir.path());
    let released = PathBuf::from(std::env::var_os("CUSTOS_RELEASED_BIN_DIR").expect("xtask sets this"));
    let builds: [&dyn Fn() -> Mesh; 2] = [&|| Mesh::empty().of_build(&released), &Mesh::empty];
    let mut seconds: [[Spread; 3]; 2] = Default::default();
    for _ in 0..PAIRS {
        for (build, [fed, verified, copied]) in builds.iter().zip(&mut seconds) {
            let (feed, verify) = alone(build(), &input, &text);
            fed.0.push(feed);
            verified.0.push(verify);
            copied.0.push(replicated(build(), "", &input, &text));
        }
    }
    let works = [("feed to durable", [1.25, 2.0]), ("verify", [1.25, 2.0]), ("Three verified replicas", [2.5, 4.0])];
    for (index, (work, goals)) in works.into_iter().enumerate() {
        let [then, now] = seconds.each_ref().map(|of_build| &of_build[index]);
        println!("{work}, in CPU-seconds: released {then:.3}; now {now:.3}");
        row(&format!("{work}, against the released commit"), &then.over(now), "times", 2, goals);
    }
}

fn write_input(dir: &Path) -> (PathBuf, Vec<u8>) {
    let mut rounds = Rounds::new();
    let (input, text) = (dir.join("audit.log"), Vec::from_iter((0..ROUNDS).map(|it| rounds.get(it).to_vec())).concat());
    fs::write(&input, &text).unwrap();
    (input, text)
}

/// `feed` with its node, and `verify`.
fn alone(empty: Mesh, input: &Path, text: &[u8]) -> (f64, f64) {
    let mesh = empty.with_running_fleet("", &NODES[..1]);
    let fed = feed(&mesh, input, "committed", &["n1"]);
    mesh.ok("custos-reconstruct fetch --dir admin --node n1 --source audit --output out.log --bundle case");
    assert!(fs::read(mesh.path("out.log")).unwrap() == text);
    let began = Instant::now();
    let (verified, said) = run_well(&mut mesh.command(&format!("custos-reconstruct verify {FLEET} case")));
    println!("  verify kept {:.1} cores busy", verified / began.elapsed().as_secs_f64());
    assert!(said.starts_with("VERIFIED"), "{said}");
    (fed, verified)
}

/// `feed`, four nodes and the collector.
fn replicated(empty: Mesh, terms: &str, input: &Path, text: &[u8]) -> f64 {
    let mut mesh = empty.with_running_fleet(terms, &NODES[..4]);
    let seconds = feed(&mesh, input, "replicated", &["admin", "n1", "n2", "n3", "n4"]);
    NODES[..4].iter().for_each(|node| mesh.kill(node));
    for holder in &NODES[1..4] {
        mesh.start(holder);
        mesh.ok("custos-reconstruct fetch --dir admin --node n1 --source audit --output out.log");
        assert!(fs::read(mesh.path("out.log")).unwrap() == text);
        mesh.kill(holder);
    }
    seconds
}

fn feed(mesh: &Mesh, input: &Path, until: &str, daemons: &[&str]) -> f64 {
    let of_daemons = || daemons.iter().map(|name| cpu_seconds(mesh.process(name))).sum::<f64>();
    let before = of_daemons();
    let (own, _) =
        run_well(mesh.command(&format!("custos-node feed --dir n1 --source audit --wait {until}")).arg(input));
    if daemons.contains(&"admin") {
        mesh.wait_until_settled("n1");
    }
    own + of_daemons() - before
}

/// The tree, and the paper's Table V.
#[test]
#[ignore = "a benchmark"]
fn enclave() {
    let mesh = Mesh::empty();
    fs::write(mesh.path("audit.log"), audit_log()).unwrap();
    let backend = std::env::var("CUSTOS_BACKEND").unwrap_or("software".into());
    let measured = mesh.ok(&format!("custos-node measure --backend {backend} audit.log")).stdout;
    let measured: Value = serde_json::from_slice(&measured).unwrap();
    let ways: Vec<(String, Vec<f64>)> = serde_json::from_value(measured["tree"].clone()).unwrap();
    ways.iter().for_each(|(way, rates)| println!("Leaves a second, {way}: {}", Spread(rates.clone())));
    let [chosen, portable] = [ways.first(), ways.last()].map(|way| Spread(way.unwrap().1.clone()));
    row("Building the tree, against one leaf at a time", &chosen.over(&portable), "times", 2, [1.8, 3.0]);
    println!("The Logger's phases on the {} back end, in microseconds:", measured["phases"]["backend"]);
    let phases = measured["phases"].as_object().unwrap().iter().filter_map(|(phase, it)| Some((phase, it.as_f64()?)));
    phases.for_each(|(phase, micros)| println!("  {phase:<38}{micros:>10.2}"));
}

/// Five nodes at the default parameters. Then two of them are fed at full speed, and audit each other.
#[test]
#[ignore = "a benchmark"]
fn footprint() {
    const IDLE_SECONDS: u64 = 60;
    site::build(&[]);
    let mut mesh = Mesh::enrolled("", &NODES);
    NODES.iter().for_each(|node| mesh.append(&format!("{node}/config.toml"), crate::ingest::protection::AUDITD));

    mesh.start_all(&NODES);
    wait_until("all are replicated", || NODES.iter().all(|node| mesh.status(node)["unreplicated_blocks"] == 0));
    let each = |measure: &dyn Fn(u32) -> f64| Spread(NODES.iter().map(|node| measure(mesh.process(node))).collect());
    let before = each(&cpu_seconds);
    std::thread::sleep(std::time::Duration::from_secs(IDLE_SECONDS));
    let shares = each(&cpu_seconds)
        .0
        .into_iter()
        .zip(before.0)
        .map(|(after, before)| (after - before) * 100.0 / IDLE_SECONDS as f64);
    row("Idle node's share of a core", &Spread(shares.collect()), "%", 3, [0.5, 0.1]);
    row("Node memory, idle", &each(&|process| memory_mib(process, "VmRSS")), "MiB", 1, [20.0, 12.0]);
    std::thread::scope(|scope| NODES[..2].iter().for_each(|node| _ = scope.spawn(|| mesh.feed_rounds(node, 600))));
    let peaks = Spread(each(&|process| memory_mib(process, "VmHWM")).0[..2].to_vec());
    row("Node memory, flooded with 2 GB while auditing the same", &peaks, "MiB", 1, [64.0, 40.0]);
}
