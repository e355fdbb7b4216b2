//! A node's `config.toml`.

pub(crate) mod folder;
pub(crate) mod storage;

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use custos_evidence::roster::Role;
use custos_host::cli::text;
use custos_host::fleet::config;
use custos_sources::{Input, Settings, vitals};
use serde::Deserialize;

use crate::adaptive;
use crate::config::folder::Folder;
use crate::config::storage::StorageTable;
use crate::ingest::deadline::Deadline;

const AUDIT_SOURCE: &str = "[sources.audit]\nkind = \"auditd\"\n";
const OTHER_SOURCES: &str = r#"[sources.journal]
kind = "journald"

[sources.web]
kind = "file"
paths = ["/var/log/nginx/*.log"]

[sources.syslog]
kind = "syslog"
tcp = "127.0.0.1:5514"

[vital-signs]
keys = ["identity", "persistence"]
patterns = ['segfault at']

[adaptive]
enabled = true
"#;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Config {
    #[serde(rename = "version", deserialize_with = "text::version_one")]
    _version: u32,
    #[serde(default = "usual_listen", deserialize_with = "config::listen")]
    pub(crate) listen: SocketAddr,
    #[serde(default, deserialize_with = "config::optional_listen")]
    pub(crate) http: Option<SocketAddr>,
    #[serde(default)]
    pub(crate) sources: Settings,
    #[serde(default)]
    pub(crate) storage: StorageTable,
    #[serde(default)]
    pub(crate) deadline: Deadline,
    /// On unless it says otherwise.
    pub(crate) realtime: Option<bool>,
    #[serde(default)]
    pub(crate) vital_signs: vitals::Rules,
    #[serde(default)]
    pub(crate) adaptive: adaptive::Settings,
}

pub(crate) fn usual_listen() -> SocketAddr {
    (Ipv4Addr::UNSPECIFIED, 7401).into()
}

/// What `init` has to know of the files that are there before it.
#[derive(Default, Deserialize)]
pub(crate) struct Added {
    #[serde(default, deserialize_with = "config::optional_listen")]
    pub(crate) listen: Option<SocketAddr>,
    #[serde(default)]
    sources: Settings,
}

impl Config {
    pub(crate) fn of_drop_ins(folder: &Folder) -> Result<Added> {
        folder
            .drop_ins()?
            .split_first()
            .map_or(Ok(Added::default()), |(first, rest)| config::read_together(first, rest))
    }

    pub(crate) fn read(folder: &Folder) -> Result<Self> {
        let config = Self::read_before_init(folder)?;
        folder.ensure_initialized().map(|()| config)
    }

    pub(crate) fn read_before_init(folder: &Folder) -> Result<Self> {
        config::read_with::<Self>(&folder.0, "custos-node init", &folder.drop_ins()?)?.checked()
    }

    pub(crate) fn checked(self) -> Result<Self> {
        anyhow::ensure!(self.adaptive.run_dir.is_absolute(), "`run-dir` must be a full path, which begins with /");
        match self.sources.rival_of(self.listen) {
            Some(source) => {
                anyhow::bail!("the source {source} has the node's own port, {}; give it another", self.listen.port())
            }
            None => Ok(self),
        }
    }

    /// The package makes the spool's folder, so an installed node protects auditd's records from the start.
    pub(crate) fn write(folder: &Folder, listen: SocketAddr, role: Role) -> Result<()> {
        let commented = |text: &str| {
            text.lines().map(|line| format!("{}{line}\n", if line.is_empty() { "" } else { "# " })).collect::<String>()
        };
        let is_added =
            Self::of_drop_ins(folder)?.sources.sources.values().flatten().any(|input| *input == Input::Auditd);
        let audit = if folder.spool().is_dir() && role.logs() && !is_added {
            AUDIT_SOURCE.into()
        } else {
            commented(AUDIT_SOURCE)
        };
        let advice = "# What to seal. After a change, run `custos-node check` and `custos-node reload`.";
        config::write(
            &folder.0,
            listen,
            "Where to serve /metrics and /health.",
            &format!("\n{advice}\n\n{audit}\n{}", commented(OTHER_SOURCES)),
        )
    }
}
