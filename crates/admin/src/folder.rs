//! What is where in the administrator's folder, and what commands ask of the collector that holds it.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use custos_evidence::{Fleet, Name, NodeId, SignedRoster, Timestamp};
use custos_host::fleet::config;
use custos_host::fleet::fleet_file::{FLEET_FILE, FleetFile, read_roster};
use custos_host::fleet::passes::Passes;
use custos_host::os::control;
use custos_report::Silence;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::grant::Grant;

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
    Acknowledge { ids: Vec<u64>, by: String, reason: Option<String> },
    Silence(Silence),
    LiftSilence { id: u64, by: String },
    Silences,
    IssueToken(Grant),
    WithdrawToken { id: u64, by: String },
    Tokens,
    Readiness,
    IssueTokenFor { grant: Grant, reason: Option<String> },
    CloseHosts { hosts: Vec<NodeId>, by: String, reason: Option<String> },
    BlocksOlderThan(Timestamp),
    Reload,
    TestNotice { destination: Name },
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

    /// The one that is there before `init`.
    pub(crate) fn early_config(&self) -> Result<Option<Config>> {
        self.0.join(config::CONFIG_FILE).exists().then(|| config::read(&self.0, "custos-admin init")).transpose()
    }

    /// Whether a node or an ephemeral host has this name, or has had it.
    pub(crate) fn has_known(&self, name: &Name, fleet: &Fleet) -> Result<bool> {
        Ok(fleet.node(name).is_some() || Passes::of(&self.0).find(name, fleet)?.is_some())
    }

    pub(crate) fn fleet_file(&self) -> Result<FleetFile> {
        FleetFile::read(&self.0.join(FLEET_FILE))
    }

    pub(crate) fn roster(&self) -> Result<SignedRoster> {
        read_roster(&self.0, &self.fleet_file()?.id())
    }

    pub(crate) fn ask<R: DeserializeOwned>(&self, request: &ControlRequest) -> Result<R> {
        // A slip in a file that is being edited must not keep anyone from the alerts.
        if !control::is_daemon_running(&self.0) || !self.0.join(COLLECTOR_KEY_FILE).exists() {
            self.config()?;
        }
        control::ask(&self.0, "custos-admin run", request)
    }
}
