//! Changing the roster: the only thing that needs the fleet key.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use custos_evidence::encoding::encode;
use custos_evidence::roster::Roster;
use custos_evidence::{Error, Signed};
use custos_host::fleet_file::SignedRoster;
use custos_host::{control, files};

use crate::folder::{ControlRequest, FLEET_KEY_FILE, Folder, ROSTER_LOCK_FILE, read_key};

#[derive(clap::Args)]
pub(crate) struct KeyOption {
    /// The fleet's signing key [default: fleet.key in the administrator's folder]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

/// Signs and saves the next version if `change` changes anything, and gives it. A running collector gets it at once.
pub(crate) fn change_roster(
    folder: &Folder,
    KeyOption { key }: KeyOption,
    change: impl FnOnce(&mut Roster) -> Result<()>,
) -> Result<Option<SignedRoster>> {
    folder.config()?;
    let lock = files::Lock::wait_for(&folder.0.join(ROSTER_LOCK_FILE))?;
    let current = folder.roster()?;
    let (mut roster, mut next) = (current.fleet.roster().clone(), None);
    change(&mut roster)?;
    if roster != *current.fleet.roster() {
        let key_path = key.unwrap_or_else(|| folder.0.join(FLEET_KEY_FILE));
        ensure!(key_path.exists(), "there is no {}; name the fleet's signing key with --key", key_path.display());
        (roster.version, roster.issued) = (roster.version + 1, custos_host::now());
        let signed = SignedRoster::open(encode(&Signed::new(roster, &read_key(&key_path)?)), current.fleet.id());
        ensure!(!matches!(signed, Err(Error::BadSignature)), "{} is not this fleet's signing key", key_path.display());
        next.insert(signed.context("the roster would not be valid")?).write(&folder.0)?;
    }
    drop(lock);
    if control::is_daemon_running(&folder.0) {
        let reloaded = folder.ask::<()>(&ControlRequest::ReloadRoster);
        reloaded.context("the roster is saved, but the collector did not take it; restart the collector")?;
    }
    Ok(next)
}
