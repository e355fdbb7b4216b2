//! `custos-admin history`: every signing of the roster, verified.

use anyhow::Result;
use custos_evidence::SignedRoster;
use custos_evidence::change::Change;
use custos_host::READER_KEY_FILE;
use custos_host::cli::terminal::{self, Outcome, list, note, one_line, time};
use custos_host::fleet::changes::Changes;
use custos_host::fleet::key_file::read_key;
use custos_net::Net;
use serde_json::json;

use crate::folder::Folder;

pub(crate) fn show(folder: &Folder, json: bool) -> Result<Outcome> {
    custos_host::os::process::become_owner_of(&folder.0)?;
    let (roster, changes) = (folder.roster()?, Changes::of(&folder.0));
    let fleet = &roster.fleet;
    let lacking = Vec::from_iter(Changes::versions(fleet).filter(|version| changes.read(*version, fleet).is_none()));
    let lacking = ask_the_fleet(folder, &roster, &changes, lacking)?;
    let mut first = None;
    for (change, _) in Changes::versions(fleet).filter_map(|version| changes.read(version, fleet)) {
        first.get_or_insert(change.roster_version);
        if json { print_json(&change) } else { terminal::print(describe(&change)) }?;
    }
    let first = first.into_iter().chain(fleet.terms().and_then(|terms| terms.recorded_since)).min();
    let (earlier, holes): (Vec<u64>, Vec<u64>) = lacking.iter().partition(|it| first.is_none_or(|first| **it < first));
    if !earlier.is_empty() {
        note(format_args!("No record of version {}. Release 0.1 signed without one.", list(&earlier, 20)));
    } else if first.is_none() {
        note("Nothing has been signed since `init`.");
    }
    if !holes.is_empty() {
        note(format_args!(
            "NO RECORD of version {}, here or on any member that answered. It was removed, or signed in another way.",
            list(&holes, 20)
        ));
    }
    Ok(Outcome::finding_if(!holes.is_empty()))
}

/// Gives the versions that are still lacking.
fn ask_the_fleet(folder: &Folder, roster: &SignedRoster, changes: &Changes, lacking: Vec<u64>) -> Result<Vec<u64>> {
    let key = folder.0.join(READER_KEY_FILE);
    if lacking.is_empty() || !key.exists() {
        return Ok(lacking);
    }
    let (key, fleet_file, roster) = (read_key(&key)?, folder.fleet_file()?, Some(roster.clone()));
    let config = custos_net::Config { key, listen: None, fleet_file, roster, roster_dir: None };
    custos_net::run(async { Ok(Net::start(config)?.0.pull_changes(changes, lacking).await) })
}

fn print_json(Change { roster_version, signed, time: at, by, action, reason, effects, .. }: &Change) -> Result<()> {
    terminal::print_json(&json!({
        "version": 1, "roster_version": roster_version, "time": time(*at), "by": by, "action": action,
        "reason": reason, "effects": effects, "roster_sha256": signed[0], "terms_sha256": signed[1],
    }))
}

fn describe(Change { roster_version, time: at, by, action, reason, effects, .. }: &Change) -> String {
    let title = one_line(&format!("Version {roster_version}, {}: {action} by {by}", time(*at)));
    let lines = effects.iter().cloned().chain(reason.iter().map(|reason| format!("Reason: {reason}")));
    lines.fold(title.to_string(), |text, line| format!("{text}\n   {}", one_line(&line)))
}
