//! `cargo xtask chaos` and `measure`: tests of `crates/dev/e2e` that run in namespaces of their own.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::tools;

/// Each name, and its test in `benchmarks`.
const BENCHMARKS: [(&str, &str); 21] = [
    ("audit-time", "fleet::audit_time"),
    ("case", "case::case"),
    ("churn", "churn::churn"),
    ("enclave", "speed::enclave"),
    ("encryption", "speed::encryption"),
    ("follow", "follow::follow"),
    ("footprint", "speed::footprint"),
    ("growth", "growth::growth"),
    ("hundred", "fleet::hundred"),
    ("peers", "speed::peers"),
    ("receipts", "collector::receipts"),
    ("released", "speed::released"),
    ("case-study", "window::case_study"),
    ("deadline", "window::deadline"),
    ("flooded", "window::flooded"),
    ("lots", "window::lots"),
    ("holders", "holders"),
    ("sizing", "sizing"),
    ("steady", "fleet::steady"),
    ("thin-link", "thin_link::thin_link"),
    ("year", "year::year"),
];

pub(crate) fn chaos(seconds: u64, seed: u64, placement: &str) -> Result<()> {
    ensure!(["lot", "first-come", "changing"].contains(&placement), "the placement is lot, first-come or changing");
    eprintln!("{seconds} s of chaos, with the seed {seed} and the placement {placement}");
    let binaries = std::env::var_os("CUSTOS_BIN_DIR").map_or(tools::target().join("debug"), Into::into);
    let mut test = isolated("chaos::chaos", &["--workspace", "--bins", "--tests"], binaries)?;
    test.env("CUSTOS_CHAOS_PLACEMENT", placement);
    tools::run(test.env("CUSTOS_CHAOS_SECONDS", seconds.to_string()).env("CUSTOS_CHAOS_SEED", seed.to_string()))
}

pub(crate) fn measure(name: &str) -> Result<()> {
    let names = BENCHMARKS.map(|(name, _)| name).join(", ");
    let (_, test) = BENCHMARKS
        .iter()
        .find(|it| it.0 == name)
        .with_context(|| format!("there is no benchmark {name}; there are {names}, capture, gateway and rules"))?;
    let peers = (name == "peers").then(crate::peers::unpack_peers).transpose()?;
    let released = (name == "released").then(crate::released::optimized).transpose()?;
    // The benchmark shares the cores with what it measures, so it is optimized too.
    let targets = ["--release", "--package", "custos-e2e", "--tests"];
    let mut benchmark = isolated(&format!("benchmarks::{test}"), &targets, crate::package::binaries()?)?;
    benchmark.envs(released.map(|dir| ("CUSTOS_RELEASED_BIN_DIR", dir)));
    tools::run(benchmark.envs(peers.map(|root| ("CUSTOS_PEERS", root))))
}

pub(crate) fn isolated(name: &str, targets: &[&str], binaries: PathBuf) -> Result<Command> {
    let mut build = tools::cargo();
    build.args(["build", "--locked", "--message-format=json-render-diagnostics"]).args(targets);
    let messages = tools::output(build.current_dir(tools::root()).stderr(Stdio::inherit()))?;
    let mut artifacts = messages.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let test =
        artifacts.find(|it| it["target"]["name"] == "mesh").and_then(|it| it["executable"].as_str().map(String::from));

    // The test is the first process of its namespace, so every daemon, link and mount ends with it.
    let mut unshare = Command::new("unshare");
    unshare.args((!tools::is_root()?).then_some("--map-root-user"));
    unshare
        .args(["--net", "--mount", "--pid", "--mount-proc", "--kill-child"])
        .arg(test.context("the test was not built")?);
    unshare.args(["--ignored", "--exact", "--nocapture", name]).env("CUSTOS_BIN_DIR", binaries);
    unshare.env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default()));
    Ok(unshare)
}
