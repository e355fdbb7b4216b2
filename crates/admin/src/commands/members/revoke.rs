//! `custos-admin revoke`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use custos_evidence::delegation::NamePattern;
use custos_evidence::roster::{Party, Roster};
use custos_evidence::{Name, NodeId};
use custos_host::cli::terminal::{list, note};

use crate::commands::keys::keyring;
use crate::commands::signing::closing::{self, Closing};
use crate::commands::signing::{KeyOption, change_roster_and_terms, warn_of_shortfalls};
use crate::folder::{ControlRequest, Folder};
use crate::history;

/// They fit in one request.
const HOSTS_AT_ONCE: usize = 32;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("members").required(true).multiple(true))]
pub(crate) struct Options {
    /// A node to shut out, or a pattern such as 'web-*'. Its log is closed, and stays fetchable
    #[arg(value_name = "NODE", group = "members")]
    nodes: Vec<NamePattern>,
    /// A reader to shut out. New blocks are encrypted to a new epoch. May be repeated
    #[arg(long = "reader", value_name = "NAME", group = "members")]
    readers: Vec<Name>,
    /// A collector to shut out. May be repeated
    #[arg(long = "collector", value_name = "NAME", group = "members")]
    collectors: Vec<Name>,
    /// Do not ask the fleet where the nodes' logs end. Until a later `revoke` does, a stolen key can extend them
    #[arg(long, requires = "nodes")]
    keep_open: bool,
    #[command(flatten)]
    closing: Closing,
    #[command(flatten)]
    key: KeyOption,
}

pub(crate) fn run(
    folder: &Folder,
    Options { nodes, readers, collectors, keep_open, closing, key }: Options,
) -> Result<()> {
    folder.config()?;
    let (nodes, ephemeral) = choose(folder, &nodes)?;
    if nodes.is_empty() && readers.is_empty() && collectors.is_empty() && !ephemeral.is_empty() {
        return close_ephemeral(folder, ephemeral, key.reason);
    }
    let (mut done, mut has_revoked_a_reader, reason) = (Vec::new(), false, key.reason.clone());
    let changed = change_roster_and_terms(folder, key.to("revoke"), |roster, terms| {
        revoke_parties(&mut roster.readers, &readers, "reader", &mut done)?;
        has_revoked_a_reader = !done.is_empty();
        revoke_parties(&mut roster.collectors, &collectors, "collector", &mut done)?;
        let fleet = folder.roster()?.fleet;
        for name in &nodes {
            // With its pass left as it is, a node that the roster has revoked is shut out too.
            let pass = fleet.host(name).map(|host| host.pass.unchecked()).filter(|_| !keep_open);
            closing::take_over(folder, pass, roster, terms, &closing)?;
            done.extend(revoke_node(folder, roster, name, (!keep_open).then_some(&closing))?);
        }
        Ok(())
    })?;
    if !ephemeral.is_empty() {
        close_ephemeral(folder, ephemeral, reason)?;
    }
    let Some(signed) = changed else {
        note("Already revoked; nothing changed.");
        return Ok(());
    };
    done.iter().for_each(note);
    note(format_args!("The roster is at version {}.", signed.fleet.roster().version));
    if has_revoked_a_reader {
        keyring::tell_of_epoch(&signed.fleet);
    }
    if !nodes.is_empty() {
        warn_of_shortfalls(&signed.fleet);
    }
    Ok(())
}

/// Gives the nodes of the roster, and the ephemeral hosts that are open.
fn choose(folder: &Folder, patterns: &[NamePattern]) -> Result<(BTreeSet<Name>, Vec<NodeId>)> {
    let (fleet, mut names) = (folder.roster()?.fleet, BTreeSet::new());
    for pattern in patterns {
        let matching = Vec::from_iter(fleet.nodes().map(|node| node.name.clone()).filter(|name| pattern.matches(name)));
        match pattern.as_name() {
            // A closed host. Any other name may be in a newer roster.
            Some(name) if matching.is_empty() && folder.has_known(&name, &fleet)? => {}
            Some(name) => drop(names.insert(name)),
            None if matching.is_empty() => bail!("no node matches {pattern}; `custos-admin report` lists them"),
            None => names.extend(matching),
        }
    }
    let (ephemeral, listed): (BTreeSet<_>, _) = names.into_iter().partition(|name| fleet.is_ephemeral(name));
    Ok((listed, ephemeral.iter().filter_map(|name| Some(fleet.node(name)?.id())).collect()))
}

fn close_ephemeral(folder: &Folder, hosts: Vec<NodeId>, reason: Option<String>) -> Result<()> {
    for hosts in hosts.chunks(HOSTS_AT_ONCE) {
        folder.ask::<()>(&ControlRequest::CloseHosts {
            hosts: hosts.into(),
            by: history::user(),
            reason: reason.clone(),
        })?;
    }
    note(format_args!(
        "Closed {}. A log that does not end with a clean stop raises `unresponsive`. Whoever has a valid token can join again, \
         so withdraw one that may be stolen.",
        list(&hosts, 50)
    ));
    Ok(())
}

fn revoke_node(folder: &Folder, roster: &mut Roster, name: &Name, closing: Option<&Closing>) -> Result<Option<String>> {
    let node = roster.node_mut(name)?;
    let (id, was_revoked) = (node.id(), std::mem::replace(&mut node.revoked, true));
    let Some((open, closing)) = node.generations.last_mut().filter(|latest| latest.closed.is_none()).zip(closing)
    else {
        return Ok((!was_revoked).then(|| format!("Revoked {id}. Its log stays open.")));
    };
    let last = open.closed.insert(closing::last_block(folder, &id, None, closing).map_err(|error| {
        anyhow!("{error:#}. Nothing was revoked; --keep-open shuts a node out at once, and closes its log later")
    })?);
    Ok(Some(format!(
        "Revoked {id}. Its log ends with block {}, and collectors will replace the replicas that it held.",
        last.number
    )))
}

fn revoke_parties(parties: &mut [Party], names: &[Name], kind: &str, done: &mut Vec<String>) -> Result<()> {
    for name in names {
        let known = list(parties.iter().filter(|party| !party.revoked).map(|party| &party.name), 20);
        let party = parties.iter_mut().rfind(|party| party.name == *name);
        let party = party.with_context(|| format!("the roster has no {kind} {name}; it has {known}"))?;
        done.extend((!std::mem::replace(&mut party.revoked, true)).then(|| format!("Revoked the {kind} {name}.")));
    }
    ensure!(
        parties.iter().any(|party| !party.revoked),
        "that would leave the fleet with no {kind}; enrol another first"
    );
    Ok(())
}
