//! `cargo xtask chaos` and `measure`: tests of `crates/e2e` that run in namespaces of their own.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::tools;

const BENCHMARKS: [&str; 3] = ["holders", "size", "sizing"];

pub(crate) fn chaos(seconds: u64, seed: u64) -> Result<()> {
    eprintln!("{seconds} s of chaos, with the seed {seed}");
    let binaries = std::env::var_os("CUSTOS_BIN_DIR").map_or(tools::target().join("debug"), Into::into);
    let mut test = isolated("chaos::chaos", binaries)?;
    tools::run(test.env("CUSTOS_CHAOS_SECONDS", seconds.to_string()).env("CUSTOS_CHAOS_SEED", seed.to_string()))
}

pub(crate) fn measure(name: &str) -> Result<()> {
    ensure!(BENCHMARKS.contains(&name), "there is no benchmark {name}; there are {}", BENCHMARKS.join(", "));
    tools::run(&mut isolated(&format!("benchmarks::{name}"), crate::package::binaries()?)?)
}

fn isolated(name: &str, binaries: PathBuf) -> Result<Command> {
    let mut build = tools::cargo();
    build.args(["build", "--locked", "--workspace", "--bins", "--tests", "--message-format=json-render-diagnostics"]);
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
