//! What is where in the administrator's folder, and what commands ask of the collector that holds it.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use custos_evidence::Name;
use custos_host::config::{self, Config};
use custos_host::control;
use custos_host::fleet_file::{FLEET_FILE, FleetFile, SignedRoster};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(crate) const FLEET_KEY_FILE: &str = "fleet.key";
pub(crate) const COLLECTOR_KEY_FILE: &str = "collector.key";
/// Held while the roster is read, changed and written.
pub(crate) const ROSTER_LOCK_FILE: &str = "roster.lock";

pub(crate) struct Folder(pub(crate) PathBuf);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum ControlRequest {
    ReloadRoster,
    Report { node: Option<Name> },
    Alerts { all: bool },
    Acknowledge { ids: Vec<u64> },
}

impl Folder {
    pub(crate) fn config(&self) -> Result<Config> {
        let config = config::read(&self.0, "custos-admin init")?;
        ensure!(
            self.0.join(COLLECTOR_KEY_FILE).exists(),
            "{} has no {COLLECTOR_KEY_FILE}, so it is not an administrator's folder; check --dir",
            self.0.display()
        );
        Ok(config)
    }

    pub(crate) fn fleet_file(&self) -> Result<FleetFile> {
        FleetFile::read(&self.0.join(FLEET_FILE))
    }

    pub(crate) fn roster(&self) -> Result<SignedRoster> {
        SignedRoster::read(&self.0, &self.fleet_file()?.id())
    }

    pub(crate) fn ask<R: DeserializeOwned>(&self, request: &ControlRequest) -> Result<R> {
        self.config()?;
        control::ask(&self.0, "custos-admin run", request)
    }
}
