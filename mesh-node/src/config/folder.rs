//! What is where in a node's folder.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use custos_host::fleet::config;
use custos_host::fleet::enrol_file::ENROL_FILE;
use custos_host::os::files;

pub(crate) const DEFAULT_DIR: &str = "/var/lib/custos";
const SYSTEM_DROP_IN_DIR: &str = "/etc/custos/conf.d";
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
            "{} is not a node's folder; check --dir, or run `custos-node init` first",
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

    /// custos-node.service does not start while it is there. `recover` moves it aside with the state.
    pub(crate) fn left_mark(&self) -> PathBuf {
        self.state().join("left")
    }

    pub(crate) fn mark_as_left(&self) {
        if let Err(error) = files::replace(&self.left_mark(), b"", files::PRIVATE) {
            tracing::warn!("systemd may keep starting this node: {error:#}");
        }
    }

    /// The files that add to `config.toml`.
    pub(crate) fn drop_ins(&self) -> Result<Vec<PathBuf>> {
        // A second node on this host must not read the same sources.
        let is_installed =
            self.0.canonicalize().is_ok_and(|dir| Path::new(DEFAULT_DIR).canonicalize().is_ok_and(|it| it == dir));
        let of_the_host = is_installed.then(|| PathBuf::from(SYSTEM_DROP_IN_DIR));
        config::drop_ins(&Vec::from_iter(of_the_host.into_iter().chain([self.0.join(config::DROP_IN_DIR)])))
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
