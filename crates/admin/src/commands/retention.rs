//! `custos-admin retention`.

use std::time::Duration;

use anyhow::{Result, ensure};
use custos_evidence::Name;
use custos_evidence::retention::{Hold, Retention, Term};
use custos_host::cli::terminal::{self, time};
use custos_host::cli::text;

use crate::commands::set::millis;
use crate::commands::signing::{KeyOption, change_roster};
use crate::folder::Folder;

/// Below this, `30m` meant as months would erase a fleet's history.
const WITHOUT_ASKING: Duration = Duration::from_secs(86_400);
const SHORTEST: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How long blocks are kept, such as 90d or 7y, or `forever`. With no flag, the retention is shown
    #[arg(long, value_parser = parse_keep)]
    keep: Option<Keep>,
    /// Let --keep be less than a day, or less than it was. Older blocks are deleted for good
    #[arg(long, requires = "keep")]
    delete_sooner: bool,
    /// Keep this node's log whatever its age. May be repeated
    #[arg(long = "hold", value_name = "NODE")]
    holds: Vec<Name>,
    /// End the hold on this node. May be repeated
    #[arg(long = "release", value_name = "NODE")]
    releases: Vec<Name>,
    #[command(flatten)]
    key: KeyOption,
}

#[derive(Clone, Copy)]
struct Keep(Option<u64>);

pub(crate) fn run(folder: &Folder, Options { keep, delete_sooner, holds, releases, key }: Options) -> Result<()> {
    folder.config()?;
    if keep.is_some() || !holds.is_empty() || !releases.is_empty() {
        change_roster(folder, key, |roster| {
            holds.iter().chain(&releases).try_for_each(|name| roster.node_mut(name).map(drop))?;
            let (retention, since) = (&mut roster.retention, custos_host::now());
            if let Some(Keep(keep_ms)) = keep.filter(|keep| keep.0 != retention.keep_ms()) {
                let floor = retention.keep_ms().unwrap_or(millis(WITHOUT_ASKING));
                ensure!(
                    delete_sooner || keep_ms.is_none_or(|keep_ms| keep_ms >= floor),
                    "that would delete every block older than {}, for good; if you mean that, add --delete-sooner",
                    describe_keep(keep_ms.unwrap_or_default())
                );
                retention.terms.push(Term { keep_ms, since });
            }
            for node in holds {
                ensure!(!releases.contains(&node), "{node} is both held and released; choose one");
                retention.holds.extend(retention.hold_on(&node).is_none().then_some(Hold { node, since }));
            }
            releases
                .iter()
                .filter(|node| retention.hold_on(node).is_none())
                .for_each(|node| terminal::note(format_args!("{node} was under no hold.")));
            retention.holds.retain(|hold| !releases.contains(&hold.node));
            Ok(())
        })?;
    }
    let roster = folder.roster()?;
    let retention = &roster.fleet.roster().retention;
    terminal::print(format_args!("Blocks are kept {}.", describe(retention)))?;
    let show = |hold: &Hold| terminal::print(format_args!("{} is under a hold since {}.", hold.node, time(hold.since)));
    retention.holds.iter().try_for_each(show)
}

pub(crate) fn describe(retention: &Retention) -> String {
    retention.keep_ms().map_or("for good".into(), |keep_ms| format!("for {}", describe_keep(keep_ms)))
}

fn describe_keep(keep_ms: u64) -> String {
    match keep_ms / millis(WITHOUT_ASKING) {
        days @ 2.. => terminal::count(days, "day"),
        // "6m" could be read as months.
        _ if keep_ms.is_multiple_of(60_000) && keep_ms < 7_200_000 => terminal::count(keep_ms / 60_000, "minute"),
        _ => terminal::duration(Duration::from_millis(keep_ms)),
    }
}

fn parse_keep(text: &str) -> Result<Keep> {
    if text.trim().eq_ignore_ascii_case("forever") {
        return Ok(Keep(None));
    }
    let keep = text::parse_duration(text)?;
    ensure!(keep >= SHORTEST, "blocks are kept for at least 1s; `forever` keeps them for good");
    Ok(Keep(Some(millis(keep))))
}
