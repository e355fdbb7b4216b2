//! What is where in a node's folder.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use custos_host::fleet::config;
use custos_host::fleet::enrol_file::ENROL_FILE;

pub(crate) const DEFAULT_DIR: &str = "/var/lib/custos";
pub(crate) const STATE_DIR: &str = "state";
pub(crate) const SPOOL_DIR: &str = "spool";

#[derive(Clone)]
pub(crate) struct Folder(pub(crate) PathBuf);

impl Folder {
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
}
