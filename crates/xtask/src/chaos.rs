//! `cargo xtask chaos`: runs the chaos test of `crates/e2e` in namespaces of its own.

use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::tools;

pub(crate) fn run(seconds: u64, seed: u64) -> Result<()> {
    eprintln!("{seconds} s of chaos, with the seed {seed}");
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
    unshare.args(["--ignored", "--exact", "--nocapture", "chaos::chaos"]);
    unshare.env("CUSTOS_BIN_DIR", std::env::var_os("CUSTOS_BIN_DIR").unwrap_or(tools::target().join("debug").into()));
    unshare.env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default()));
    tools::run(unshare.env("CUSTOS_CHAOS_SECONDS", seconds.to_string()).env("CUSTOS_CHAOS_SEED", seed.to_string()))
}
