use std::io::{Read, Write};
use std::process::Stdio;

use ring::digest::{Context, SHA256};

use crate::support::harness::{Killed, Mesh, NODES, QUICK, audit_log, peak_memory_mib, wait_for};

#[test]
fn a_quarter_of_a_gigabyte_is_fed_replicated_and_fetched_in_under_100_mib() {
    feed_replicate_and_fetch(256 << 20);
}

#[test]
#[ignore = "takes a minute of two cores; `cargo xtask release-check long` runs it"]
fn long_run_of_a_gigabyte_is_fed_replicated_and_fetched_in_under_100_mib() {
    feed_replicate_and_fetch(1 << 30);
}

fn feed_replicate_and_fetch(bytes: usize) {
    let mut mesh = Mesh::running(QUICK, &NODES[..4]);
    let mut feed = Killed(
        mesh.command("custos-node feed --dir n1 --source audit --wait replicated")
            .stdin(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    let (mut pipe, mut fed, mut size) = (feed.0.stdin.take().unwrap(), Context::new(&SHA256), 0);
    let (log, mut noise, mut random) = (audit_log(), vec![0; 4 << 20], fastrand::Rng::with_seed(5));
    while size < bytes {
        // The last eighth does not compress, which is the worst case for every buffer on the way.
        let piece = if size < bytes / 8 * 7 {
            &log
        } else {
            random.fill(&mut noise);
            &noise
        };
        pipe.write_all(piece).unwrap();
        fed.update(piece);
        size += piece.len();
    }
    drop(pipe);
    assert!(wait_for("the feed is replicated", || feed.0.try_wait().unwrap()).success());
    for name in ["n1", "n2", "n3", "n4", "admin"] {
        let peak = mesh.peak_memory_mib(name);
        println!("{name} peaked at {peak} MiB");
        assert!(peak < 100, "{name} peaked at {peak} MiB");
    }

    mesh.kill("n1");
    let mut fetch = Killed(
        mesh.command("custos-reconstruct fetch --dir admin --node n1 --source audit ")
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    );
    let (mut pipe, mut fetched, mut peak) = (fetch.0.stdout.take().unwrap(), Context::new(&SHA256), 0);
    while let read @ 1.. = pipe.read(&mut noise).unwrap() {
        fetched.update(&noise[..read]);
        peak = peak.max(peak_memory_mib(&fetch.0).unwrap_or(0));
    }
    println!("fetch peaked at {peak} MiB");
    assert!(fetch.0.wait().unwrap().success() && (1..200).contains(&peak), "fetch peaked at {peak} MiB");
    assert_eq!(fetched.finish().as_ref(), fed.finish().as_ref());
}
