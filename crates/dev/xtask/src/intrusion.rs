//! `cargo xtask release-check intrusion`: an intruder moves through three guests, and the tests follow the trail.

use std::path::PathBuf;

use anyhow::Result;

use crate::{guest_network, system_test, tools};

const SERVERS: [&str; 3] = ["web-1", "app-1", "db-1"];

pub(crate) fn run() -> Result<()> {
    let capture = std::path::absolute(play()?)?;
    let mut tests = tools::cargo();
    tests.args(["test", "--locked", "--workspace", "--test", "mesh", "--", "--include-ignored", "intrusion::"]);
    tools::run(tests.current_dir(tools::root()).env("CUSTOS_CAPTURE", capture))
}

/// Gives the folder with the case, the fleet's file and the logs.
fn play() -> Result<PathBuf> {
    let dir = guest_network::run(&system_test::prepare_job("intrusion")?, "ops", &SERVERS)?;
    Ok(dir.join("ops.out"))
}
