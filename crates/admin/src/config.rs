//! The collector's `config.toml`.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;

use anyhow::Result;
use custos_evidence::Name;
use custos_host::cli::text;
use custos_host::fleet::config;
use custos_host::monitoring::http;
use serde::Deserialize;

use crate::notify::destination::Destination;

const EXAMPLES: &str = r#"
# Where alerts are sent. After a change, run `custos-admin reload` and `custos-admin notify --test`.

# [notify.chat]
# webhook = "https://chat.example.org/hooks/custos"

# [notify.paging]
# alertmanager = "http://alertmanager.example.org:9093"

# [notify.log]
# syslog = "/dev/log"
"#;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Config {
    #[serde(rename = "version", deserialize_with = "text::version_one")]
    _version: u32,
    #[serde(default = "usual_listen", deserialize_with = "config::listen")]
    pub(crate) listen: SocketAddr,
    #[serde(default)]
    http: Option<Http>,
    #[serde(default)]
    pub(crate) notify: BTreeMap<Name, Destination>,
}

/// `listen` and `http`, which only a restart changes.
#[derive(PartialEq, Eq)]
pub(crate) struct Addresses(SocketAddr, Option<Http>);

pub(crate) fn usual_listen() -> SocketAddr {
    (Ipv4Addr::UNSPECIFIED, 7400).into()
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
struct Http(#[serde(deserialize_with = "config::optional_listen")] Option<SocketAddr>);

impl Config {
    pub(crate) fn addresses(&self) -> Addresses {
        Addresses(self.listen, self.http)
    }

    /// A port that nobody asked for is no reason not to collect.
    pub(crate) fn bind_http(&self) -> Result<Option<TcpListener>> {
        let Some(Http(chosen)) = self.http else {
            let bound = http::bind(Some(config::usual_http(self.listen)));
            return Ok(bound.inspect_err(|error| tracing::warn!("there is no page: {error:#}")).unwrap_or_default());
        };
        http::bind(chosen)
    }

    pub(crate) fn write(dir: &Path, listen: SocketAddr) -> Result<()> {
        config::write(
            dir,
            listen,
            "Where to serve the page, /metrics and /health, or \"off\". This is the default.",
            EXAMPLES,
        )
    }
}
