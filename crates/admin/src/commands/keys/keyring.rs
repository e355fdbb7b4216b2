//! What `init`, `set`, `enrol`, `revoke` and `rotate-key` do to the keyring.

use anyhow::{Result, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use custos_evidence::keyring::{Epoch, MAX_WRAPS};
use custos_evidence::roster::Roster;
use custos_evidence::terms::Terms;
use custos_evidence::wrap::Secret;
use custos_evidence::{Fleet, Name, PublicKey, SecretKey, Timestamp};
use custos_host::cli::terminal::{list, note, time};
use custos_host::cli::when::{Calendar, Edge};
use custos_host::fleet::fleet_file::FLEET_FILE;
use custos_report::Readiness;

use crate::commands::terms::placement;

/// From when on a new reader is to read.
#[derive(Clone, Copy)]
pub(crate) enum Since {
    Time(Timestamp),
    /// That takes an epoch of its own.
    Now,
}

pub(crate) fn parser() -> impl TypedValueParser<Value = bool> {
    PossibleValuesParser::new(["on", "off"]).map(|text| text.eq_ignore_ascii_case("on"))
}

pub(crate) fn parse_since(typed: &str) -> Result<Since> {
    let calendar = Calendar::new(None)?;
    let (since, _) = calendar.read(typed, Edge::Beginning)?;
    ensure!(since <= calendar.now(), "it is in the future; enrol the reader then, with --from now");
    Ok(if since == calendar.now() { Since::Now } else { Since::Time(since) })
}

pub(crate) fn begin_epoch(terms: &mut Terms, roster: &Roster) -> Result<()> {
    terms.encryption.keyring.begin_epoch(roster.signing_key(), roster, custos_host::now(), &mut random)
}

/// The last tenth of the keyring is kept for the epochs that `revoke` and `rotate-key` have to begin.
pub(crate) fn ensure_room(terms: &Terms) -> Result<()> {
    let limit = MAX_WRAPS / 10 * 9;
    ensure!(
        terms.encryption.keyring.wrap_count() <= limit,
        "the keyring would hold over {limit} keys, one for each reader of each epoch; revoke a reader that is no longer \
         needed"
    );
    Ok(())
}

pub(crate) fn switch_on(roster: &Roster, terms: &mut Terms, readiness: Option<&Readiness>) -> Result<()> {
    if !terms.encryption.is_on || !terms.encryption.plain_nodes.is_empty() {
        placement::ensure_all_can_follow("encryption", roster, terms, readiness)?;
    }
    if !terms.encryption.is_on {
        begin_epoch(terms, roster)?;
    }
    terms.encryption.is_on = true;
    terms.encryption.is_chosen = true;
    terms.encryption.plain_nodes.clear();
    Ok(())
}

pub(crate) fn switch_off(terms: &mut Terms) {
    terms.encryption.is_on = false;
    terms.encryption.plain_nodes.clear();
}

/// Gives a reader of the roster its epochs. One that has some gets more only through an earlier `since`.
pub(crate) fn admit_reader(
    reader: PublicKey,
    since: Option<Since>,
    roster: &Roster,
    terms: &mut Option<Terms>,
    fleet_key: &dyn Fn() -> Result<SecretKey>,
) -> Result<()> {
    let Some(terms) = terms.as_mut().filter(|terms| terms.encryption.keyring.current().is_some()) else {
        ensure!(since.is_none(), "--from would keep nothing from it, because the fleet does not encrypt");
        return Ok(());
    };
    let keyring = &mut terms.encryption.keyring;
    let held_from = keyring.first_of(&reader);
    let asked_from = since.map(|since| match since {
        Since::Time(since) => keyring.number_at(since),
        Since::Now => keyring.number_at(Timestamp(u64::MAX)),
    });
    if let Some((held_from, _)) = held_from.zip(asked_from).filter(|(held, asked)| held < asked) {
        note(format_args!(
            "This reader keeps the epochs from {held_from} on. To give it fewer, revoke it and enrol a new one."
        ));
    }
    let first = match (since, held_from) {
        (Some(Since::Now), None) => return begin_epoch(terms, roster).and_then(|()| ensure_room(terms)),
        (Some(Since::Now) | None, Some(_)) => return Ok(()),
        _ => asked_from.unwrap_or(1),
    };
    if held_from.is_some_and(|held_from| held_from <= first) {
        return Ok(());
    }
    warn_of_lacking(&keyring.share(&fleet_key()?, reader, first, &mut random)?);
    ensure_room(terms)
}

/// `roster` names the successor already.
pub(crate) fn hand_over(terms: &mut Option<Terms>, roster: &Roster, old_key: &SecretKey) -> Result<()> {
    if let Some(terms) = terms {
        warn_of_lacking(&terms.encryption.keyring.share(old_key, roster.signing_key(), 1, &mut random)?);
    }
    Ok(())
}

/// A node that has encrypted to any other key has blocks that no reader can open, and somebody else perhaps can.
pub(crate) fn check_first_epoch(epoch: Option<Epoch>, terms: Option<&Terms>) -> Result<()> {
    if epoch.is_some_and(|epoch| terms.is_none_or(|terms| !terms.encryption.keyring.has(epoch))) {
        bail!(
            "it encrypts to a key that is not in this fleet's keyring; make it anew, from a true copy of {FLEET_FILE}"
        );
    }
    Ok(())
}

pub(crate) fn tell_of_epoch(fleet: &Fleet) {
    if let Some(Epoch { number, .. }) = fleet.current_epoch() {
        note(format_args!(
            "Epoch {number} has begun. Each node encrypts to it once it has roster version {}. Make new nodes from the \
             new {FLEET_FILE}.",
            fleet.roster().version
        ));
    }
}

pub(crate) fn tell_of_reader(fleet: &Fleet, name: &Name, key: &PublicKey, knows_encryption: bool) {
    let Some((keyring, first)) = fleet.keyring().and_then(|keyring| Some((keyring, keyring.first_of(key)?))) else {
        return;
    };
    match keyring.began(first).filter(|_| first > 1) {
        Some(began) => note(format_args!("{name} can decrypt from epoch {first} on, which began at {}.", time(began))),
        None => note(format_args!("{name} can decrypt every epoch.")),
    }
    if !knows_encryption {
        note(format_args!(
            "{name} was made by release 0.1, which cannot open encrypted blocks. Upgrade its custos-reconstruct; its key \
             stays the same."
        ));
    }
}

/// `nodes` are new, each with the epoch that it was made with.
pub(crate) fn warn_of_old_fleet_files(fleet: &Fleet, nodes: &[(Name, Option<Epoch>)]) {
    let behind = nodes.iter().filter(|(name, epoch)| fleet.epoch_for(name).is_some_and(|now| Some(now) != *epoch));
    let (plain, earlier): (Vec<_>, Vec<_>) = behind.partition(|(_, epoch)| epoch.is_none());
    let cases = [
        (plain, "no key for encryption, so their blocks stay plain"),
        (earlier, "an earlier epoch, so that epoch's readers, revoked or not, can decrypt their blocks"),
    ];
    for (nodes, fault) in cases.into_iter().filter(|(nodes, _)| !nodes.is_empty()) {
        note(format_args!(
            "These were made from a {FLEET_FILE} with {fault} until they have this roster: {}. Use this folder's for new \
             nodes.",
            list(nodes.iter().map(|(name, _)| name), 20)
        ));
    }
}

pub(crate) fn warn_of_plain_nodes(fleet: &Fleet) {
    let plain =
        fleet.active_nodes().filter(|node| fleet.current_epoch().is_some() && fleet.epoch_for(&node.name).is_none());
    let names = Vec::from_iter(plain.map(|node| &node.name));
    if !names.is_empty() {
        note(format_args!(
            "These nodes were made by a release that cannot encrypt, so their logs are plain and they hold no encrypted \
             block: {}. Upgrade them, and then run `custos-admin set --encryption on`.",
            list(names, 20)
        ));
    }
}

fn warn_of_lacking(epochs: &[u32]) {
    if !epochs.is_empty() {
        note(format_args!(
            "The fleet key cannot open epoch {}, as when release 0.1 has replaced it. Only the readers of that time can.",
            list(epochs, 20)
        ));
    }
}

fn random() -> Result<Secret> {
    custos_host::random().map(Secret::new)
}
