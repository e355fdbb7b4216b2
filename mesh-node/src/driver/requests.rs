//! What commands ask of the daemon that holds a node's folder.

use anyhow::Result;
use custos_evidence::Name;
use custos_host::os::control::Connection;
use serde::{Deserialize, Serialize};

use crate::config::folder::Folder;

pub(crate) const RUN_COMMAND: &str = "custos-node run";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum ControlRequest {
    Status,
    Reload,
    Leave,
    KeyInUse,
    Diagnose,
    Feed { source: Name, wait: Wait },
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Wait {
    /// Signed, and durable on this host
    Committed,
    /// Also stored by r peers
    Replicated,
}

impl ControlRequest {
    pub(crate) fn send_to(&self, folder: &Folder) -> Result<Connection> {
        Connection::open(&folder.0, RUN_COMMAND, self)
    }
}
