//! `custos-admin retention`.

use std::time::Duration;

use anyhow::{Result, ensure};
use custos_evidence::retention::{Hold, Retention, Term};
use custos_evidence::{Fleet, Name};
use custos_host::cli::terminal::{self, time};
use custos_host::cli::text;
use custos_host::os::control;

use crate::commands::set::millis;
use crate::commands::signing::{KeyOption, change_roster};
use crate::folder::{ControlRequest, Folder};

/// Below this, `30m` meant as months would erase a fleet's history.
const WITHOUT_ASKING: Duration = Duration::from_secs(86_400);
const SHORTEST: Duration = Duration::from_secs(1);
const YEAR_MS: u64 = 365 * 86_400_000;
/// What a duration's year has beyond that.
const LEAP_MS: u64 = 86_400_000 / 4;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How long blocks are kept, such as 90d or 7y, or `forever`. With no flag, the retention is shown
    #[arg(long, value_parser = parse_keep)]
    keep: Option<Keep>,
    /// Let --keep expire blocks that exist, or be less than a day or than it was. Older blocks are deleted for good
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

impl Keep {
    fn is(self, keep_ms: Option<u64>) -> bool {
        // Release 0.1 gave a year 365.25 days.
        let as_released =
            self.0.filter(|it| it.is_multiple_of(YEAR_MS)).map(|it| it.saturating_add(it / YEAR_MS * LEAP_MS));
        self.0 == keep_ms || (keep_ms.is_some() && as_released == keep_ms)
    }
}

pub(crate) fn run(folder: &Folder, Options { keep, delete_sooner, holds, releases, key }: Options) -> Result<()> {
    folder.config()?;
    if keep.is_some() || !holds.is_empty() || !releases.is_empty() {
        change_roster(folder, key.to("retention"), |roster| {
            let fleet = folder.roster()?.fleet;
            for name in holds.iter().chain(&releases) {
                ensure!(
                    folder.has_known(name, &fleet)?,
                    "the roster has no node {name}; `custos-admin report` lists them"
                );
            }
            let (retention, since) = (&mut roster.retention, custos_host::now());
            if let Some(Keep(keep_ms)) = keep.filter(|keep| !keep.is(retention.keep_ms())) {
                keep_ms.into_iter().try_for_each(|keep_ms| confirm_deletion(folder, &fleet, keep_ms, delete_sooner))?;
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

/// A longer term than the last deletes nothing that would have stayed.
fn confirm_deletion(folder: &Folder, fleet: &Fleet, keep_ms: u64, is_confirmed: bool) -> Result<()> {
    let before = fleet.roster().retention.keep_ms();
    if before.is_some_and(|before| keep_ms >= before) {
        return Ok(());
    }
    let cutoff = custos_host::now().minus(Duration::from_millis(keep_ms));
    let ask = || folder.ask::<u64>(&ControlRequest::BlocksOlderThan(cutoff)).ok();
    let counted = control::is_daemon_running(&folder.0).then(ask).flatten();
    let is_fleet_older = fleet.nodes().flat_map(|node| &node.generations).any(|keys| keys.enrolled <= cutoff);
    let (deletes_now, amount) = match counted {
        Some(blocks) => (blocks > 0, terminal::count(blocks, "block")),
        None => (is_fleet_older, "a number that only the running collector can give".into()),
    };
    let effect = format!("every block older than {}, for good. Today that is {amount}", describe_keep(keep_ms));
    let is_harmless = !deletes_now && before.is_none() && keep_ms >= millis(WITHOUT_ASKING);
    ensure!(is_harmless || is_confirmed, "that would delete {effect}; if you mean that, add --delete-sooner");
    if !is_harmless {
        terminal::note(format_args!("This deletes {effect}."));
    }
    Ok(())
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
    let years = if text.contains('y') && !text.contains("day") { millis(keep) / (YEAR_MS + LEAP_MS) } else { 0 };
    Ok(Keep(Some(millis(keep) - years * LEAP_MS)))
}
