//! What is where in a node's folder, and what commands ask of the daemon that holds it.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use custos_evidence::Name;
use custos_host::config;
use custos_host::control::Connection;
use custos_host::enrol_file::ENROL_FILE;
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::feed::Wait;

pub(crate) const DEFAULT_DIR: &str = "/var/lib/custos";
pub(crate) const STATE_DIR: &str = "state";
pub(crate) const SPOOL_DIR: &str = "spool";
pub(crate) const RUN_COMMAND: &str = "custos-node run";

#[derive(Clone)]
pub(crate) struct Folder(pub(crate) PathBuf);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum ControlRequest {
    Status,
    Reload,
    Leave,
    KeyInUse,
    Feed { source: Name, wait: Wait },
}

impl Folder {
    pub(crate) fn config(&self) -> Result<Config> {
        let config: Config = config::read(&self.0, "custos-node init")?;
        self.ensure_initialized().and_then(|()| config.checked())
    }

    /// For commands that must work while someone is editing `config.toml`.
    pub(crate) fn ensure_initialized(&self) -> Result<()> {
        if !self.state().exists() {
            config::read::<serde::de::IgnoredAny>(&self.0, "custos-node init")?;
        }
        ensure!(
            self.state().exists() || self.0.join(ENROL_FILE).exists(),
            "{} is not a node's folder; check --dir",
            self.0.display()
        );
        Ok(())
    }

    pub(crate) fn spool(&self) -> PathBuf {
        self.0.join(SPOOL_DIR)
    }

    pub(crate) fn state(&self) -> PathBuf {
        self.0.join(STATE_DIR)
    }

    pub(crate) fn backend(&self) -> PathBuf {
        self.state().join("backend")
    }

    pub(crate) fn transport_key(&self) -> PathBuf {
        self.state().join("transport.key")
    }

    pub(crate) fn sealing_key(&self) -> PathBuf {
        self.state().join("sealing.key")
    }

    pub(crate) fn connect(&self, request: &ControlRequest) -> Result<Connection> {
        Connection::open(&self.0, RUN_COMMAND, request)
    }
}
