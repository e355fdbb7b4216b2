//! `cargo xtask gateway-test` and `measure gateway`: the gateway between real clients and real servers.

use std::path::PathBuf;

use anyhow::Result;

use crate::{isolated, package, peers, tools};

const TESTS: [&str; 6] = [
    "git::attacks",
    "webdav::attacks",
    "git::honest",
    "webdav::honest_in_shared_folders",
    "webdav::honest_in_own_folders",
    "webdav::racing",
];

pub(crate) fn run() -> Result<()> {
    let binaries =
        std::path::absolute(std::env::var_os("CUSTOS_BIN_DIR").map_or(tools::target().join("debug"), Into::into))?;
    TESTS.iter().try_for_each(|name| run_one(name, binaries.clone()))
}

pub(crate) fn measure() -> Result<()> {
    run_one("throughput::replay", package::binaries()?)
}

fn run_one(name: &str, binaries: PathBuf) -> Result<()> {
    let servers = peers::unpack("web-servers", &[&["nginx", "libnginx-mod-http-dav-ext", "fcgiwrap", "rclone"]])?;
    let mut test =
        isolated::isolated(&format!("gateway::servers::{name}"), &["--workspace", "--bins", "--tests"], binaries)?;
    tools::run(test.env("CUSTOS_PEERS", servers))
}
