//! 30,000 hosts come and go beside a real collector and four real holders. Each thousandth is a real daemon too.

use std::time::Instant;

use super::meter::memory_mib;
use crate::chaos::site;
use crate::support::harness::{Mesh, files_under};
use crate::support::passing_hosts::PassingHosts;

const HOSTS: usize = 30_000;
const HOSTS_PER_ROW: usize = 1000;
/// Growth that would mean 200 bytes for each host of the second half.
const TOLERANCE_MIB: f64 = 3.0;

#[test]
#[ignore = "a benchmark"]
fn churn() {
    site::run("ip link set lo up");
    let mut mesh = Mesh::for_ephemeral_hosts(4);
    let roster = std::fs::read(mesh.path("admin/roster")).unwrap();
    let (began, simulated, mut memory) = (Instant::now(), PassingHosts::of(&mesh), Vec::new());
    println!("{:>6}{:>9}{:>16}{:>13}", "Hosts", "Seconds", "Collector, MiB", "Holder, MiB");
    for first in (0..HOSTS).step_by(HOSTS_PER_ROW) {
        let real = format!("n{}", 100 + first / HOSTS_PER_ROW);
        mesh.arrive(&real, &format!("{real} was here\n"));
        simulated.come_and_go(first + 1..first + HOSTS_PER_ROW);
        mesh.depart(&real);
        let now = ["admin", "n1"].map(|name| memory_mib(mesh.process(name), "RssAnon"));
        println!("{:>6}{:>9}{:>16.1}{:>13.1}", first + HOSTS_PER_ROW, began.elapsed().as_secs(), now[0], now[1]);
        assert_eq!(mesh.alerts_of_hosts(), [""; 0]);
        memory.push(now);
    }
    mesh.wait_until_most_hosts_are_retired();
    assert_eq!(mesh.alerts_of_hosts(), [""; 0]);
    assert!(std::fs::read(mesh.path("admin/roster")).unwrap() == roster, "the roster has changed");
    for dir in ["admin/report", "admin/passes", "n1/passes"] {
        let bytes: u64 = files_under(&mesh.path(dir)).iter().map(|file| file.metadata().unwrap().len()).sum();
        println!("{dir} has {} bytes for each host", bytes / HOSTS as u64);
    }

    let began = Instant::now();
    assert_eq!(mesh.fetch("n100", "app", 0).stdout, b"n100 was here\n");
    println!("The first host's log is fetched in {:.2} s", began.elapsed().as_secs_f64());
    (1..HOSTS).step_by(500).for_each(|number| PassingHosts::assert_it_can_be_fetched(&mesh, number));
    let (earlier, later) = memory.split_at(memory.len() / 2);
    for (index, who) in ["collector", "holder"].iter().enumerate() {
        let highest = |rows: &[[f64; 2]]| rows.iter().map(|row| row[index]).fold(0.0, f64::max);
        assert!(
            highest(later) < highest(earlier) + TOLERANCE_MIB,
            "the {who}'s memory grows with the hosts that are gone"
        );
    }
}
