//! `cargo xtask fuzz`: builds the targets of `crates/dev/fuzz` for libFuzzer, and runs each.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::tools;

/// Coverage feedback, which stable Rust has. The parsers are safe Rust, so checks of overflow take a sanitizer's place.
const FLAGS: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares -Cdebug-assertions -Coverflow-checks -Cstrip=none -Ccodegen-units=1";
const LIMITS: [&str; 4] = ["-max_len=65536", "-timeout=20", "-rss_limit_mb=1024", "-print_final_stats=1"];

pub(crate) fn run(seconds: u64, only: Option<&OsString>) -> Result<()> {
    let work = tools::target().join("fuzz");
    let version = tools::output(Command::new("rustc").arg("-vV"))?;
    // With a target named, build scripts are left uninstrumented.
    let host = version.lines().find_map(|line| line.strip_prefix("host: ")).context("rustc names no host")?;
    let mut build = tools::cargo();
    build.args(["build", "--locked", "--release", "--package", "custos-fuzz", "--features", "link", "--target", host]);
    tools::run(build.arg("--target-dir").arg(&work).env("RUSTFLAGS", FLAGS).current_dir(tools::root()))?;

    let corpus = work.join("corpus");
    let seeds = ["run", "--quiet", "--locked", "--package", "custos-fuzz", "--example", "seeds", "--"];
    let names = tools::output(tools::cargo().args(seeds).arg(&corpus).current_dir(tools::root()))?;
    let chosen: Vec<_> = names.lines().filter(|name| only.is_none_or(|only| only == name)).collect();
    ensure!(!chosen.is_empty(), "the targets are {}", names.split_whitespace().collect::<Vec<_>>().join(", "));
    let program = work.join(host).join("release/custos-fuzz");
    chosen.into_iter().try_for_each(|name| fuzz(&program, name, &corpus, seconds))
}

fn fuzz(program: &Path, name: &str, corpus: &Path, seconds: u64) -> Result<()> {
    let log = corpus.join(format!("{name}.log"));
    let mut command = Command::new(program);
    command
        .arg(name)
        .arg(format!("-max_total_time={}", seconds.max(1)))
        .arg(format!("-artifact_prefix={name}-"))
        .args(LIMITS);
    let status = command.env("CUSTOS_FUZZ_TARGET", name).current_dir(corpus).stderr(File::create(&log)?).status()?;
    ensure!(status.success(), "{name} has a finding; {} names the input", log.display());
    let text = fs::read_to_string(&log)?;
    println!("{name:<12}no finding: {}", text.lines().find(|line| line.contains("DONE")).unwrap_or_default());
    Ok(())
}
