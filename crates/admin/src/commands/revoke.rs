//! `custos-admin revoke`.

use anyhow::{Context, Result, anyhow, ensure};
use custos_evidence::Name;
use custos_evidence::roster::{Party, Roster};
use custos_host::cli::terminal::{list, note};

use crate::commands::closing::{self, Closing};
use crate::commands::keyring;
use crate::commands::signing::{KeyOption, change_roster, warn_of_shortfalls};
use crate::folder::Folder;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("members").required(true).multiple(true))]
pub(crate) struct Options {
    /// A node to shut out. Its log is closed, and stays fetchable
    #[arg(value_name = "NODE", group = "members")]
    nodes: Vec<Name>,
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
    let mut done = Vec::new();
    let mut has_revoked_a_reader = false;
    let changed = change_roster(folder, key, |roster| {
        revoke_parties(&mut roster.readers, &readers, "reader", &mut done)?;
        has_revoked_a_reader = !done.is_empty();
        revoke_parties(&mut roster.collectors, &collectors, "collector", &mut done)?;
        nodes.iter().try_for_each(|name| {
            revoke_node(folder, roster, name, (!keep_open).then_some(&closing)).map(|text| done.extend(text))
        })
    })?;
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
