//! Changing the roster and its terms: the only thing that needs the fleet key.

pub(crate) mod closing;
mod record;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use custos_evidence::keyring::Epoch;
use custos_evidence::register::register_digest;
use custos_evidence::roster::{NextKey, Roster};
use custos_evidence::terms::Terms;
use custos_evidence::{Fleet, SecretKey, Signed, SignedRoster};
use custos_host::READER_KEY_FILE;
use custos_host::cli::terminal::{count, list, note};
use custos_host::fleet::fleet_file::{FLEET_FILE, FleetFile, ROSTER_FILE, TERMS_FILE};
use custos_host::fleet::key_file::read_key;
use custos_host::fleet::passes::{Passes, file_of};
use custos_host::os::{control, files};
use custos_net::Net;

use crate::commands::keys::keyring;
use crate::folder::{COLLECTOR_KEY_FILE, ControlRequest, FLEET_KEY_FILE, Folder, ROSTER_LOCK_FILE};
use crate::history;

#[derive(Clone, clap::Args)]
pub(crate) struct KeyOption {
    /// The fleet's signing key [default: fleet.key in the administrator's folder]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// For the record, which `custos-admin history` shows and every auditing node keeps
    #[arg(long, value_parser = history::parse_reason)]
    pub(crate) reason: Option<String>,
    /// The command's name, for the record.
    #[arg(skip)]
    action: &'static str,
}

impl KeyOption {
    pub(crate) fn to(self, action: &'static str) -> Self {
        Self { action, ..self }
    }

    pub(crate) fn path(&self, folder: &Folder) -> PathBuf {
        self.key.clone().unwrap_or_else(|| folder.0.join(FLEET_KEY_FILE))
    }
}

/// Gives the fleet key. A command that changes nothing needs none.
pub(crate) type FleetKey<'a> = &'a dyn Fn() -> Result<SecretKey>;

/// What becomes of the hosts that only the delegate has signed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Joined {
    TakeOver,
    Drop,
}

/// Signs and saves the next version if `change` changes anything, and gives it. A running collector gets it at once.
pub(crate) fn change_roster(
    folder: &Folder,
    key: KeyOption,
    change: impl FnOnce(&mut Roster) -> Result<()>,
) -> Result<Option<SignedRoster>> {
    change_roster_and_terms(folder, key, |roster, _| change(roster))
}

/// As [`change_roster_and_terms`], for a change that may have to open the keyring.
pub(crate) fn change_with_key(
    folder: &Folder,
    key: KeyOption,
    change: impl FnOnce(&mut Roster, &mut Option<Terms>, FleetKey<'_>) -> Result<()>,
) -> Result<Option<SignedRoster>> {
    sign_next(folder, key, None, Joined::TakeOver, change)
}

/// A fleet that was made by release 0.1 has no terms, until `change` gives it some.
pub(crate) fn change_roster_and_terms(
    folder: &Folder,
    key: KeyOption,
    change: impl FnOnce(&mut Roster, &mut Option<Terms>) -> Result<()>,
) -> Result<Option<SignedRoster>> {
    change_with_key(folder, key, |roster, terms, _| change(roster, terms))
}

/// With a `successor`, the current key signs that one in, and the successor signs the roster.
pub(crate) fn sign_next(
    folder: &Folder,
    key: KeyOption,
    successor: Option<SecretKey>,
    joined: Joined,
    change: impl FnOnce(&mut Roster, &mut Option<Terms>, FleetKey<'_>) -> Result<()>,
) -> Result<Option<SignedRoster>> {
    folder.config()?;
    // An offline key may be for root's eyes only.
    let offline_key = key.key.as_deref().map(read_key);
    let (key_path, KeyOption { reason, action, .. }) = (key.path(folder), key);
    custos_host::os::process::become_owner_of(&folder.0)?;
    let lock = files::Lock::wait_for(&folder.0.join(ROSTER_LOCK_FILE))?;
    let Newest { roster: current, is_contradicted, is_confirmed } = newest_roster(folder)?;
    ensure!(
        !is_contradicted || joined == Joined::Drop,
        "the delegate has given the fleet another list of joined hosts than this folder has, so its key may be stolen; \
         run `custos-admin delegate --revoke --drop-joined`, and enrol the true hosts again"
    );
    let names: BTreeSet<_> = current.fleet.joined().map(|node| &node.name).collect();
    let (mut roster, mut next) = (current.fleet.roster().clone(), None);
    roster.nodes.retain(|node| joined == Joined::TakeOver || !names.contains(&node.name));
    let mut terms = current.fleet.terms().cloned();
    terms.iter_mut().for_each(|terms| terms.delegated.taken_over.extend(names.iter().copied().cloned()));
    let unchanged_terms = terms.clone();
    if joined == Joined::Drop {
        terms.iter_mut().for_each(|terms| terms.delegated.register = None);
    } else {
        ensure_no_name_is_reused(folder, &current.fleet)?;
    }
    let fleet_file = folder.fleet_file()?;
    ensure_keyring_is_whole(&fleet_file, &current.fleet)?;
    let fleet_key = || read_fleet_key(&key_path, offline_key.as_ref(), current.fleet.roster());
    change(&mut roster, &mut terms, &fleet_key)?;
    let successor = successor.filter(|successor| successor.public() != roster.signing_key());
    // Release 0.1 signs a roster alone, and so does a folder that has lost its terms.
    let are_terms_due = terms != unchanged_terms || (terms.is_some() && !current.fleet.has_its_own_terms());
    if roster != *current.fleet.roster() || are_terms_due || successor.is_some() {
        let key = fleet_key()?;
        (roster.version, roster.issued) = (roster.version + 1, custos_host::now());
        // A delegate dates its own enrolments, so only this ends an expired one for certain.
        let now = roster.issued;
        roster.delegates.iter_mut().for_each(|delegate| delegate.revoked |= delegate.scope.expires < now);
        let next_key =
            successor.as_ref().map(|successor| NextKey { fleet: *current.fleet.id(), key: successor.public() });
        roster.successions.extend(next_key.map(|next_key| Signed::new(next_key, &key)));
        if successor.is_some() {
            keyring::hand_over(&mut terms, &roster, &key)?;
        }
        let register = Some(&current.encoded_register).filter(|it| !it.is_empty() && joined == Joined::TakeOver);
        terms.iter_mut().for_each(|terms| terms.delegated.register = register.map(|it| register_digest(it)));
        terms.iter_mut().for_each(|terms| _ = terms.recorded_since.get_or_insert(roster.version));
        let key = successor.unwrap_or(key);
        let signed = next.insert(sign(roster, terms, &key)?);
        register.map(|register| signed.set_register(register.clone())).transpose()?;
        record::keep(folder, action, reason, &current.fleet, signed, &key)?;
        custos_host::fleet::fleet_file::write_roster(&folder.0, signed)?;
        fleet_file.set_epoch(&folder.0.join(FLEET_FILE), signed.fleet.current_epoch())?;
        let has_a_new_epoch = !current.fleet.has_epochs_of(&signed.fleet);
        if has_a_new_epoch && !is_confirmed && current.fleet.active_nodes().next().is_some() {
            note(
                "No member answered, so the new epoch follows the last that this folder knows. If the folder is from a \
                 backup, start nothing from it: restore it again, and repeat this when the fleet can be reached.",
            );
        }
        let fate =
            if joined == Joined::Drop { "The roster no longer has" } else { "The fleet key now also vouches for" };
        if !names.is_empty() {
            note(format_args!("{fate} these hosts, which joined with tokens: {}.", list(&names, 50)));
        }
    }
    drop(lock);
    if control::is_daemon_running(&folder.0) {
        let reloaded = folder.ask::<()>(&ControlRequest::ReloadRoster);
        reloaded.context("the roster is saved, but the collector did not take it; restart the collector")?;
    }
    Ok(next)
}

/// An honest delegate never does that. The ephemeral host's log would no longer verify.
fn ensure_no_name_is_reused(folder: &Folder, fleet: &Fleet) -> Result<()> {
    for node in fleet.joined() {
        let passes = Passes::of(&folder.0).in_file(file_of(&node.name))?;
        ensure!(
            !passes.iter().map(Signed::unchecked).any(|pass| pass.name == node.name && pass.is_ephemeral()),
            "the delegate has enrolled {}, which was an ephemeral host's name, so its key may be stolen; run \
             `custos-admin delegate --revoke --drop-joined`, and enrol the true hosts again",
            node.name
        );
    }
    Ok(())
}

fn read_fleet_key(path: &Path, read_earlier: Option<&Result<SecretKey>>, roster: &Roster) -> Result<SecretKey> {
    let is_absent = path.try_exists().is_ok_and(|exists| !exists);
    ensure!(!is_absent, "there is no {}; name the fleet's signing key with --key", path.display());
    let key = match read_earlier {
        Some(Ok(key)) => key.clone(),
        Some(Err(error)) => bail!("{error:#}"),
        None => read_key(path)?,
    };
    let was_replaced = if roster.successions.is_empty() { "" } else { ", which `rotate-key` has changed" };
    ensure!(key.public() == roster.signing_key(), "{} is not this fleet's signing key{was_replaced}", path.display());
    Ok(key)
}

/// Terms that were signed without an epoch would take it from the fleet.
fn ensure_keyring_is_whole(fleet_file: &FleetFile, fleet: &Fleet) -> Result<()> {
    let is_lacking = |epoch: &Epoch| fleet.keyring().is_none_or(|keyring| !keyring.has(*epoch));
    if let Some(Epoch { number, .. }) = fleet_file.epoch().unwrap_or_default().filter(is_lacking) {
        bail!(
            "this folder's keyring lacks epoch {number}, which its {FLEET_FILE} names; copy the files `{ROSTER_FILE}` and \
             `{TERMS_FILE}` here from any node's folder"
        );
    }
    Ok(())
}

fn sign(roster: Roster, terms: Option<Terms>, key: &SecretKey) -> Result<SignedRoster> {
    let id = roster.first_key.fleet_id();
    let mut signed = SignedRoster::open(roster.sign(key), &id).context("the roster would not be valid")?;
    if let Some(mut terms) = terms {
        // Also after release 0.1 has revoked a reader, which leaves the terms as they are.
        if terms.encryption.is_on
            && terms.encryption.keyring.is_known_to_former_members(key.public(), signed.fleet.roster())
        {
            keyring::begin_epoch(&mut terms, signed.fleet.roster())?;
        }
        terms.encryption.keyring.forget_former_members(key.public(), signed.fleet.roster());
        signed.set_terms(terms.sign(&signed.fleet, key)).context("the terms would not be valid")?;
    }
    Ok(signed)
}

pub(crate) fn warn_of_shortfalls(fleet: &Fleet) {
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
    let sites = fleet.active_nodes().filter(|node| node.role.logs()).map(|node| fleet.sites_for(&node.name)).min();
    let has_sites = fleet.terms().is_some_and(|terms| !terms.sites.is_empty());
    if let Some(sites) = sites.filter(|sites| has_sites && *sites < fleet.min_sites() as usize) {
        note(format_args!(
            "--min-sites is {}, but until nodes join at other sites, some logs have their holders in only {}.",
            fleet.min_sites(),
            count(sites as u64, "site")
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
}

/// The newest roster that the folder and the fleet know of.
struct Newest {
    roster: Arc<SignedRoster>,
    /// A member has another list of joined hosts.
    is_contradicted: bool,
    is_confirmed: bool,
}

/// The folder may have been restored from a backup. Signing on top of its roster would drop the nodes that joined
/// since, and put two rosters with one version into the fleet.
fn newest_roster(folder: &Folder) -> Result<Newest> {
    // A running collector keeps the folder current, and its key is in use.
    let is_running = control::is_daemon_running(&folder.0);
    let mut newest = Newest { roster: Arc::new(folder.roster()?), is_contradicted: false, is_confirmed: is_running };
    // The reader's key may have been moved away, or revoked since the backup.
    let key_files = [READER_KEY_FILE].into_iter().chain((!is_running).then_some(COLLECTOR_KEY_FILE));
    for path in key_files.map(|file| folder.0.join(file)).filter(|path| path.exists()) {
        let (key, fleet_file, roster_dir) = (read_key(&path)?, folder.fleet_file()?, Some(folder.0.clone()));
        let roster = Some(Arc::unwrap_or_clone(newest.roster));
        newest = custos_net::run(async {
            let (net, _) = Net::start(custos_net::Config { key, listen: None, fleet_file, roster, roster_dir })?;
            let roster = net.catch_up().await.context("there is no roster")?;
            let is_confirmed = is_running || net.has_been_answered();
            Ok(Newest { roster, is_contradicted: net.is_roster_contradicted(), is_confirmed })
        })?;
        if newest.is_confirmed {
            break;
        }
    }
    Ok(newest)
}
