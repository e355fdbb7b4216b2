//! `config.toml`, a daemon's settings for its own host. What concerns the fleet is in the roster.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Deserializer};

use crate::{files, text};

pub const CONFIG_FILE: &str = "config.toml";

#[derive(Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    #[serde(deserialize_with = "text::version_one")]
    version: u32,
    #[serde(deserialize_with = "listen")]
    pub listen: SocketAddr,
}

impl Config {
    /// `init` is the command that makes such a folder, for the error message.
    pub fn read(dir: &Path, init: &str) -> Result<Self> {
        let path = dir.join(CONFIG_FILE);
        ensure!(
            path.try_exists().unwrap_or(true),
            "{} has no {CONFIG_FILE}; check --dir, or run `{init}` first",
            dir.display()
        );
        text::read_toml(&path)
    }

    pub fn write(dir: &Path, listen: SocketAddr) -> Result<()> {
        let text = format!(
            "version = 1\n\n# Where the daemon listens. Peers dial the address in the roster.\nlisten = \"{listen}\"\n"
        );
        files::replace(&dir.join(CONFIG_FILE), text.as_bytes(), files::PRIVATE)
    }
}

fn listen<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    text::parse_listen(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}
