//! `custos-admin enrol`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use custos_evidence::encoding::encode;
use custos_evidence::enrolment::{Admission, Enrolment};
use custos_evidence::{Error, Fleet, Signed};
use custos_host::fleet_file::SignedRoster;
use custos_host::terminal::{count, list, note};
use custos_host::{control, files, text};

use crate::folder::{ControlRequest, FLEET_KEY_FILE, Folder, ROSTER_LOCK_FILE, read_key};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The fleet's signing key [default: fleet.key in the administrator's folder]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// The enrol.json of each node. If one is refused, none is enrolled
    #[arg(required = true, value_name = "FILE")]
    requests: Vec<PathBuf>,
}

pub(crate) fn run(folder: &Folder, Options { key, requests }: Options) -> Result<()> {
    folder.config()?;
    let lock = files::Lock::wait_for(&folder.0.join(ROSTER_LOCK_FILE))?;
    let mut signed = folder.roster()?;
    let (mut roster, now, mut added) = (signed.fleet.roster().clone(), custos_host::now(), Vec::new());
    for path in requests {
        let path = if path.is_dir() { path.join("enrol.json") } else { path };
        let request: Signed<Enrolment> =
            text::read_json(&path).context("give the enrol.json that `custos-node init` wrote")?;
        if roster.admit(&request, now).with_context(|| format!("cannot enrol {}", path.display()))? == Admission::Added
        {
            added.push(request.unchecked().node.name.clone());
        }
    }
    if added.is_empty() {
        note("Already enrolled; nothing changed.");
    } else {
        let key_path = key.unwrap_or_else(|| folder.0.join(FLEET_KEY_FILE));
        ensure!(key_path.exists(), "there is no {}; name the fleet's signing key with --key", key_path.display());
        (roster.version, roster.issued) = (roster.version + 1, now);
        let next = SignedRoster::open(encode(&Signed::new(roster, &read_key(&key_path)?)), signed.fleet.id());
        ensure!(!matches!(next, Err(Error::BadSignature)), "{} is not this fleet's signing key", key_path.display());
        signed = next.context("the roster would not be valid")?;
        signed.write(&folder.0)?;
        note(format_args!("Enrolled {}. The roster is at version {}.", list(added, 20), signed.fleet.roster().version));
        warn_of_shortfalls(&signed.fleet);
    }
    drop(lock);
    if control::is_daemon_running(&folder.0) {
        folder
            .ask::<()>(&ControlRequest::ReloadRoster)
            .context("the roster is saved, but the collector did not take it; restart the collector")?;
    }
    Ok(())
}

fn warn_of_shortfalls(fleet: &Fleet) {
    let wanted = fleet.roster().parameters;
    let loggers = fleet.active_nodes().filter(|node| node.role.logs());
    if let Some(copies) =
        loggers.map(|node| fleet.replicas_for(&node.name)).min().filter(|copies| *copies < wanted.replicas as usize)
    {
        note(format_args!(
            "r is {}, but until more nodes join, a block gets only {}.",
            wanted.replicas,
            count(copies as u64, "replica")
        ));
    }
    let peers = fleet.active_nodes().filter(|node| node.role.logs() && node.role.audits());
    if let Some(targets) =
        peers.map(|node| fleet.target_count(&node.name)).min().filter(|targets| *targets < wanted.fanout as usize)
    {
        note(format_args!(
            "w is {}, but until more nodes join, a round has only {}.",
            wanted.fanout,
            count(targets as u64, "challenge")
        ));
    }
    let mut by_address = BTreeMap::new();
    for (node, address) in
        fleet.active_nodes().flat_map(|node| node.addresses.iter().map(move |address| (node, address)))
    {
        if let Some(other) = by_address.insert(address, &node.name) {
            note(format_args!(
                "{other} and {} both have the address {address}, so only one of them can be dialled.",
                node.name
            ));
        }
    }
}
