//! Changing the roster: the only thing that needs the fleet key.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use custos_evidence::encoding::encode;
use custos_evidence::roster::Roster;
use custos_evidence::{Error, Signed};
use custos_host::files::read_key;
use custos_host::fleet_file::SignedRoster;
use custos_host::{READER_KEY_FILE, control, files};
use custos_net::Net;

use crate::folder::{ControlRequest, FLEET_KEY_FILE, Folder, ROSTER_LOCK_FILE};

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
    // An offline key may be for root's eyes only.
    let offline_key = key.as_deref().map(read_key);
    let is_absent = |path: &PathBuf| path.try_exists().is_ok_and(|exists| !exists);
    custos_host::process::become_owner_of(&folder.0)?;
    let lock = files::Lock::wait_for(&folder.0.join(ROSTER_LOCK_FILE))?;
    let current = newest_roster(folder)?;
    let (mut roster, mut next) = (current.fleet.roster().clone(), None);
    change(&mut roster)?;
    if roster != *current.fleet.roster() {
        let key_path = key.unwrap_or_else(|| folder.0.join(FLEET_KEY_FILE));
        ensure!(!is_absent(&key_path), "there is no {}; name the fleet's signing key with --key", key_path.display());
        (roster.version, roster.issued) = (roster.version + 1, custos_host::now());
        let key = offline_key.unwrap_or_else(|| read_key(&key_path))?;
        let signed = SignedRoster::open(encode(&Signed::new(roster, &key)), current.fleet.id());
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

/// The folder may have been restored from a backup. Signing on top of its roster would drop the nodes that joined
/// since, and put two rosters with one version into the fleet.
fn newest_roster(folder: &Folder) -> Result<Arc<SignedRoster>> {
    let (saved, reader_key) = (folder.roster()?, folder.0.join(READER_KEY_FILE));
    if !reader_key.exists() {
        return Ok(Arc::new(saved));
    }
    let (key, fleet_file, roster_dir) = (read_key(&reader_key)?, folder.fleet_file()?, Some(folder.0.clone()));
    let config = custos_net::Config { key, listen: None, fleet_file, roster: Some(saved), roster_dir };
    custos_net::run(async { Net::start(config)?.0.catch_up().await.context("there is no roster") })
}
