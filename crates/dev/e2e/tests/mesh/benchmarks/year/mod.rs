//! The real daemons on a long history, at two sizes a hundredfold apart. It fails if memory or time grows with that.

mod collector;
mod crowd;
mod holder;
mod repair;

use super::meter::{Spread, row};
use crate::chaos::site;

const SECONDS_PER_DAY: f64 = 86_400.0;
const APART: u64 = 100;

#[test]
#[ignore = "a benchmark"]
fn year() {
    site::build(&[]);
    custos_host::os::process::allow_many_files();
    let parts: [(&str, fn()); 5] = [
        ("collector", collector::measure),
        ("holder", holder::measure),
        ("commit", holder::commit),
        ("repair", repair::measure),
        ("fetch", repair::fetch),
    ];
    let wanted = std::env::var("CUSTOS_BENCH_PARTS").ok();
    parts
        .iter()
        .filter(|(name, _)| wanted.as_ref().is_none_or(|it| it.contains(name)))
        .for_each(|(_, measure)| measure());
}

/// For the larger size: `CUSTOS_BENCH_GIB`, or three quarters of what is free.
fn disk_bytes() -> u64 {
    let disk = rustix::fs::statvfs(std::env::temp_dir()).unwrap();
    let given = std::env::var("CUSTOS_BENCH_GIB").ok().map(|gib| gib.parse::<u64>().unwrap() << 30);
    given.unwrap_or(disk.f_bavail * disk.f_frsize / 4 * 3)
}

/// Prints the row for the larger size. `noise` is what two runs of one size may differ by, beside a quarter.
fn assert_flat(work: &str, [small, large]: [f64; 2], unit: &str, noise: f64, goals: Option<[f64; 2]>) {
    println!("  {work:<58} {small:>10.3} {large:>10.3} {unit}");
    goals.into_iter().for_each(|goals| single(work, large, unit, goals));
    assert!(large <= small * 1.25 + noise, "it grows with history");
}

fn single(work: &str, value: f64, unit: &str, goals: [f64; 2]) {
    row(work, &Spread(vec![value]), unit, if value < 100.0 { 2 } else { 0 }, goals);
}

/// What the files take on the disk, whole blocks included.
fn allocated_bytes(dir: &std::path::Path) -> f64 {
    use std::os::unix::fs::MetadataExt;
    crate::support::harness::files_under(dir)
        .iter()
        .filter_map(|file| file.metadata().ok())
        .map(|it| it.blocks() as f64 * 512.0)
        .sum()
}
