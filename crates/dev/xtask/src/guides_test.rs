//! `cargo xtask release-check guides`: each command of `docs/guides` runs as it is written, in five guests.

use std::process::Command;

use anyhow::Result;

use crate::{guest_network, system_test, tools};

pub(crate) fn run() -> Result<()> {
    let job = system_test::prepare_job("guides")?;
    system_test::add_later_packages(&job)?;
    tools::run(Command::new("cp").arg("-r").arg(tools::root().join("docs/guides")).arg(&job))?;
    guest_network::run(&job, "admin", &["web-1", "web-2", "db-1", "db-2"]).map(drop)
}
