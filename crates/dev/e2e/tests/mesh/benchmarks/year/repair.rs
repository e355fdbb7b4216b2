//! Rebuilding a report, replacing a holder, and fetching an hour. The blocks, lots and receipts are all genuine.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use custos_host::cli::terminal::time;
use serde_json::Value;

use super::single;
use crate::benchmarks::growth::timed;
use crate::benchmarks::meter::{Spread, cpu_seconds, memory_mib};
use crate::fleet::retention::noise;
use crate::support::harness::{Mesh, audit_log, wait_until};
use crate::support::past::Past;

const HOLDERS: [&str; 5] = ["n2", "n3", "n4", "n5", "n6"];
const SMALL_LOTS: usize = 12_000;
const LARGE_LOTS: usize = 500;
const LOT_TIME: Duration = Duration::from_millis(7500);

pub(super) fn measure() {
    let capture = audit_log();
    let lines = Vec::from_iter(capture.split_inclusive(|byte| *byte == b'\n').skip(9000));
    let seconds = Vec::from_iter(lines.chunks(32).take(8).map(<[_]>::concat));
    let small = Vec::from_iter(seconds.iter().map(Vec::as_slice));
    println!("Lots of 8 blocks of 32 records:");
    let rate = replace_a_holder(&small, SMALL_LOTS, revoke);
    single("Repair, for each of 4 receiving holders", rate, "ranges a second", [200.0, 1000.0]);
    let rate = replace_a_holder(&small, SMALL_LOTS, |mesh| drop(mesh.ok("custos-node leave --dir n6")));
    single("leave, likewise", rate, "ranges a second", [200.0, 1000.0]);
    println!("Lots of one block of 2 MB:");
    let rate = replace_a_holder(&[&noise(2_000_000)], LARGE_LOTS, revoke);
    single("Repair of large ranges, likewise", rate * 2.0, "MB a second", [20.0, 100.0]);
}

fn revoke(mesh: &mut Mesh) {
    mesh.kill("n6");
    mesh.ok("custos-admin revoke --dir admin n6");
    wait_until("the lack shows", || !is_replicated(mesh));
    let (began, mut delays, mut has_told) = (Instant::now(), Spread::default(), false);
    while !is_replicated(mesh) {
        assert!(began.elapsed() < Duration::from_secs(600), "repair does not end");
        delays.0.push(timed(|| mesh.feed("n2", "audit", b"a line\n", "--wait replicated")));
        let report = mesh.run("custos-admin report --dir admin").text();
        if let Some(line) =
            report.lines().find(|line| line.contains("in about") && !has_told && began.elapsed().as_secs() >= 3)
        {
            println!("  After {:.0} s: {line}", began.elapsed().as_secs_f64());
            has_told = true;
        }
        std::thread::sleep(Duration::from_millis(250));
    }
    println!("  A new line meanwhile had its three copies after {delays:.3} s.");
}

fn is_replicated(mesh: &Mesh) -> bool {
    let report: Value = serde_json::from_slice(&mesh.run("custos-admin report --dir admin --json").stdout).unwrap();
    let ranges = report["nodes"][0]["ranges"].as_array().unwrap();
    !ranges.is_empty()
        && ranges.iter().all(|range| range["state"] == "replicated")
        && report["rebuilding_from_nodes"] == 0
}

/// n1 is gone, so all its blocks come from their other holders. Gives the ranges a second that each receiver took.
fn replace_a_holder(blocks: &[&[u8]], lots: usize, replace: fn(&mut Mesh)) -> f64 {
    let mut mesh = Mesh::enrolled("", &[&["n1 --role logger"], &HOLDERS[..]].concat());
    let (mut past, now) = (Past::of(&mesh, "n1"), custos_host::now());
    let holders =
        Vec::from_iter((0..lots).flat_map(|lot| past.add_lot(blocks, now.minus(LOT_TIME * (lots - lot) as u32))));
    past.finish();
    let to_copy = holders.iter().filter(|holder| holder.as_str() == "n6").count();
    let rebuild = timed(|| {
        mesh.start_all(&HOLDERS);
        wait_until("the report is rebuilt", || {
            is_replicated(&mesh) && mesh.report("n1")["blocks"] == lots * blocks.len()
        });
    });
    let memory = memory_mib(mesh.process("admin"), "VmHWM");
    println!("  A new collector read {} receipts in {rebuild:.1} s, within {memory:.0} MiB.", holders.len());
    // Until then the newest ranges may have receipts still to come, and are not repaired.
    wait_until("its history is on disk", || mesh.path("admin/report/history/n1@1/1").exists());
    let cpu = |mesh: &Mesh| HOLDERS[..4].iter().map(|node| cpu_seconds(mesh.process(node))).sum::<f64>();
    let before = cpu(&mesh);
    let seconds = timed(|| replace(&mut mesh));
    let per_cpu_second = to_copy as f64 / (cpu(&mesh) - before);
    println!(
        "  {to_copy} ranges in {seconds:.1} s, with all daemons on this machine; {per_cpu_second:.0} for each CPU-second of the 4 holders."
    );
    let copies = |range: &Value| range["holders"].as_array().unwrap().iter().filter(|holder| *holder != "n6").count();
    assert!(mesh.report("n1")["ranges"].as_array().unwrap().iter().all(|range| copies(range) >= 3));
    to_copy as f64 / seconds / 4.0
}

/// It notes each port that a program connects to.
const WATCHER: &str = r#"
    #include <netinet/in.h>
    #include <stdio.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    int connect(int socket, const struct sockaddr *to, socklen_t size) {
        if (to->sa_family == AF_INET) dprintf(2, "\nconnects to %d\n", ntohs(((struct sockaddr_in *)to)->sin_port));
        return syscall(SYS_connect, socket, to, size);
    }"#;

pub(super) fn fetch() {
    const PEERS: usize = 60;
    const LOTS: usize = 1000;
    const APART: Duration = Duration::from_secs(600);
    let names = Vec::from_iter((2..PEERS + 2).map(|number| format!("n{number}")));
    let peers = Vec::from_iter(names.iter().map(String::as_str));
    let mut mesh = Mesh::enrolled("", &[&["n1 --role logger"], &peers[..]].concat());
    let (mut past, now) = (Past::of(&mesh, "n1"), custos_host::now());
    let time_of = |lot: usize| now.minus(APART * (LOTS - lot) as u32);
    let holders = Vec::from_iter((0..LOTS).map(|lot| past.add_lot(&[b"a line\n"], time_of(lot))));
    past.finish();
    mesh.start_all(&peers);
    wait_until("the report has all", || is_replicated(&mesh) && mesh.path("admin/report/history/n1@1/1").exists());

    let [since, until] = [time_of(300).minus(APART / 2), time_of(305).plus(APART / 2)].map(time);
    let mut fetch = mesh.command(&format!(
        "custos-reconstruct fetch --dir admin --node n1 --source audit --since {since} --until {until}"
    ));
    let output = fetch.env("LD_PRELOAD", mesh.compile_preload(WATCHER)).output().unwrap();
    assert!(output.status.success() && output.stdout == b"a line\n".repeat(6), "{output:?}");
    let ports = String::from_utf8(output.stderr).unwrap();
    let contacted = BTreeSet::from_iter(ports.lines().filter_map(|line| line.strip_prefix("connects to ")));
    let contacted =
        peers.iter().filter(|peer| contacted.contains(mesh.address(peer).rsplit(':').next().unwrap())).count();
    let [of_the_hour, with_neighbours] =
        [300..306, 297..310].map(|lots| BTreeSet::from_iter(holders[lots].concat()).len());
    println!(
        "= A fetch of one hour, of 6 lots, contacted {contacted} of {PEERS} peers. {of_the_hour} hold those lots, and {with_neighbours} with the lots on either side."
    );
    assert!(contacted < PEERS * 2 / 3);
}
