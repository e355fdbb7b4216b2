//! `cargo xtask release-check servers`: `follow` and `archive` against real rsyslog, OpenSearch and MinIO.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::{isolated, peers, tools};

const TESTS: [&str; 4] = [
    "rsyslog::tcp",
    "rsyslog::tls",
    "s3::a_locked_archive_outlives_its_fleet_and_attempts_to_delete_it",
    "opensearch::has_each_record_once",
];
/// They open nothing but the test's own server.
const S3_KEYS: [(&str, &str); 2] =
    [("AWS_ACCESS_KEY_ID", "custos-test"), ("AWS_SECRET_ACCESS_KEY", "only-for-this-test")];

pub(crate) fn run() -> Result<()> {
    ensure!(tools::is_root()?, "this needs root, to run OpenSearch as another user in a namespace");
    let (rsyslog, servers) = (peers::unpack_peers()?, install()?);
    let binaries =
        std::path::absolute(std::env::var_os("CUSTOS_BIN_DIR").map_or(tools::target().join("debug"), Into::into))?;
    for name in TESTS {
        let targets = ["--workspace", "--bins", "--tests"];
        let mut test = isolated::isolated(&format!("flow::servers::{name}"), &targets, binaries.clone())?;
        test.env("CUSTOS_PEERS", &rsyslog).env("CUSTOS_SERVERS", &servers).envs(S3_KEYS);
        tools::run(test.env_remove("AWS_SESSION_TOKEN").env_remove("AWS_REGION"))?;
    }
    Ok(())
}

/// Debian has neither. The folder has to be one that any user can read.
fn install() -> Result<PathBuf> {
    let dir = std::env::var_os("CUSTOS_SERVERS").map_or(tools::target().join("servers"), Into::into);
    if !["bin/minio", "bin/opensearch"].iter().all(|program| dir.join(program).exists()) {
        peers::install_from_conda_forge(&dir, &["minio-server", "opensearch"])?;
    }
    Ok(dir)
}
