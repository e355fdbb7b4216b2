//! The record of a signing. What it says has changed is worked out from the two versions, not from the command.

use std::collections::BTreeMap;

use anyhow::Result;
use custos_evidence::change::Change;
use custos_evidence::encoding::encode;
use custos_evidence::roster::{Node, Party, Roster};
use custos_evidence::terms::Terms;
use custos_evidence::{Digest, Fleet, SecretKey, Signed, SignedRoster};
use custos_host::cli::terminal::{duration, list};
use custos_host::fleet::changes::Changes;
use serde_json::json;

use crate::commands::members::delegate;
use crate::commands::terms::{required_sources, retention, set};
use crate::folder::Folder;
use crate::history;

/// A record has a limited size.
const NAMES_PER_PHRASE: usize = 64;
const MAX_PHRASES: usize = 128;
const MAX_EFFECTS_BYTES: usize = 48 << 10;

/// Call it before the roster is saved, so that nothing is done unrecorded.
pub(super) fn keep(
    folder: &Folder,
    action: &str,
    reason: Option<String>,
    old: &Fleet,
    new: &SignedRoster,
    key: &SecretKey,
) -> Result<()> {
    let roster = new.fleet.roster();
    let change = Change {
        fleet: *new.fleet.id(),
        successions: roster.successions.len() as u32,
        roster_version: roster.version,
        signed: [&new.encoded, &new.encoded_terms].map(|file| Digest::of(&[file])),
        time: roster.issued,
        by: history::user(),
        action: action.into(),
        reason,
        effects: limited(effects(old, &new.fleet)),
    };
    let what = json!({"roster_version": roster.version, "effects": change.effects, "reason": change.reason});
    history::record(&folder.0, action, &change.by, what)?;
    Changes::of(&folder.0).write(roster.version, &encode(&Signed::new(change, key)))
}

fn limited(mut effects: Vec<String>) -> Vec<String> {
    let mut bytes = 0;
    let fits = |phrase: &&String| {
        bytes += phrase.len();
        bytes < MAX_EFFECTS_BYTES
    };
    let (kept, all) = (effects.iter().take(MAX_PHRASES).take_while(fits).count(), effects.len());
    effects.truncate(kept);
    effects.extend((kept < all).then(|| format!("and {} more", all - kept)));
    effects
}

fn effects(old: &Fleet, new: &Fleet) -> Vec<String> {
    let mut by_phrase = BTreeMap::<String, Vec<_>>::new();
    for node in &new.roster().nodes {
        let mut phrases = of_node(old.listed(&node.name), node);
        let site = new.terms().and_then(|terms| terms.sites.get(&node.name));
        if site != old.terms().and_then(|terms| terms.sites.get(&node.name)) {
            phrases.push(site.map_or("took the site from".into(), |site| format!("gave the site {site} to")));
        }
        phrases.into_iter().for_each(|phrase| by_phrase.entry(phrase).or_default().push(&node.name));
    }
    for node in old.joined() {
        let phrase = if new.listed(&node.name).is_some() { "took over from the delegate" } else { "dropped" };
        by_phrase.entry(phrase.into()).or_default().push(&node.name);
    }
    let mut effects = of_fleet(old.roster(), new.roster());
    effects.extend(of_parties("reader", &old.roster().readers, &new.roster().readers));
    effects.extend(of_parties("collector", &old.roster().collectors, &new.roster().collectors));
    effects.extend(new.terms().into_iter().flat_map(|terms| of_terms(old.terms(), terms)));
    effects.extend(by_phrase.into_iter().map(|(phrase, names)| format!("{phrase} {}", list(names, NAMES_PER_PHRASE))));
    effects
}

fn of_node(old: Option<&Node>, new: &Node) -> Vec<String> {
    let Some(old) = old else { return vec![format!("enrolled as {}", new.role.name())] };
    let parameters = new.parameters.as_ref().map_or("the fleet's parameters".into(), set::describe);
    let is_closed = |node: &Node| node.generations.last().is_some_and(|latest| latest.closed.is_some());
    holding([
        (new.id() != old.id(), format!("enrolled generation {} of", new.id().generation)),
        (new.revoked && !old.revoked, "revoked".into()),
        (is_closed(new) && !is_closed(old), "closed the log of".into()),
        (new.role != old.role, format!("gave the role {} to", new.role.name())),
        (new.parameters != old.parameters, format!("gave {parameters} to")),
        (new.addresses != old.addresses, format!("gave the address {} to", list(&new.addresses, 8))),
    ])
}

fn of_parties(kind: &str, old: &[Party], new: &[Party]) -> Vec<String> {
    let phrase = |party: &Party| match old.iter().find(|known| known.key == party.key) {
        None => Some("enrolled"),
        Some(known) if known.revoked != party.revoked => Some("revoked"),
        Some(known) => (known != party).then_some("moved"),
    };
    new.iter().filter_map(|party| Some(format!("{} the {kind} {}", phrase(party)?, party.name))).collect()
}

fn of_fleet(old: &Roster, new: &Roster) -> Vec<String> {
    let held_only_in = |one: &Roster, other: &Roster| {
        let holds = one.retention.holds.iter().filter(|hold| other.retention.hold_on(&hold.node).is_none());
        list(holds.map(|hold| &hold.node), NAMES_PER_PHRASE)
    };
    let (held, released) = (held_only_in(new, old), held_only_in(old, new));
    let delegation = new.delegate().map(|it| format!("let {} enrol {}", it.name, delegate::describe(&it.scope)));
    let grace = duration(new.parameters.shutdown_grace());
    holding([
        (new.successions != old.successions, format!("replaced the fleet key with {}", new.signing_key())),
        (
            new.parameters != old.parameters,
            format!("set {}, and a shutdown grace of {grace}", set::describe(&new.parameters)),
        ),
        (
            new.retention.terms != old.retention.terms,
            format!("had blocks kept {}", retention::describe(&new.retention)),
        ),
        (!held.is_empty(), format!("put a hold on {held}")),
        (!released.is_empty(), format!("ended the hold on {released}")),
        (new.enclave_policy != old.enclave_policy, "replaced the policy for SGX enclaves".into()),
        (new.delegate() != old.delegate(), delegation.unwrap_or("ended the delegation".into())),
    ])
}

fn of_terms(old: Option<&Terms>, new: &Terms) -> Vec<String> {
    let none = Terms::new(new.fleet, custos_evidence::terms::Placement::FirstCome);
    let old = old.unwrap_or(&none);
    let (keyring, epoch) =
        (&new.encryption.keyring, |terms: &Terms| terms.encryption.keyring.current().map(|it| it.number));
    let mut effects = holding([
        (new.placement != old.placement, format!("set the placement to {}", new.placement.name())),
        (new.min_sites != old.min_sites, format!("set the least number of sites to {}", new.min_sites)),
        (
            new.encryption.is_on != old.encryption.is_on,
            format!("switched encryption {}", if new.encryption.is_on { "on" } else { "off" }),
        ),
        (
            new.archiver != old.archiver,
            new.archiver.as_ref().map_or("let blocks expire with no archive".into(), |reader| {
                format!("let only those blocks expire that {reader} has archived")
            }),
        ),
        (epoch(new) != epoch(old), format!("began epoch {}", epoch(new).unwrap_or(0))),
        (epoch(new) == epoch(old) && *keyring != old.encryption.keyring, "changed who has the epochs".into()),
    ]);
    for (phrase, one, other) in [("no longer required", old, new), ("required", new, old)] {
        let only_there = one.required_sources.iter().filter(|it| !other.required_sources.contains(it));
        effects.extend(only_there.map(|it| format!("{phrase} {}", required_sources::describe(it))));
    }
    effects
}

fn holding(phrases: impl IntoIterator<Item = (bool, String)>) -> Vec<String> {
    phrases.into_iter().filter(|(holds, _)| *holds).map(|(_, phrase)| phrase).collect()
}
