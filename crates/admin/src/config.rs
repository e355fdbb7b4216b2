//! The collector's `config.toml`.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;

use anyhow::Result;
use custos_evidence::Name;
use custos_host::{config, text};
use serde::Deserialize;

use crate::destination::Destination;

const EXAMPLES: &str = r#"
# Where alerts are sent. After a change, restart the collector.

# [notify.chat]
# webhook = "https://chat.example.org/hooks/custos"

# [notify.log]
# syslog = "/dev/log"
"#;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Config {
    #[serde(rename = "version", deserialize_with = "text::version_one")]
    _version: u32,
    #[serde(deserialize_with = "config::listen")]
    pub(crate) listen: SocketAddr,
    #[serde(default, deserialize_with = "config::optional_listen")]
    pub(crate) http: Option<SocketAddr>,
    #[serde(default)]
    pub(crate) notify: BTreeMap<Name, Destination>,
}

impl Config {
    pub(crate) fn write(dir: &Path, listen: SocketAddr) -> Result<()> {
        config::write(dir, listen, EXAMPLES)
    }
}
