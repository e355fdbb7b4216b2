//! `custos-admin retention`.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use custos_evidence::retention::{Hold, Retention, Term};
use custos_evidence::roster::Roster;
use custos_evidence::{Fleet, Name};
use custos_host::cli::terminal::{self, time};
use custos_host::cli::text;
use custos_host::os::control;

use crate::commands::signing::{KeyOption, change_roster_and_terms};
use crate::commands::terms::placement;
use crate::commands::terms::set::millis;
use crate::folder::{ControlRequest, Folder};

/// Below this, `30m` meant as months would erase a fleet's history.
const WITHOUT_ASKING: Duration = Duration::from_secs(86_400);
const SHORTEST: Duration = Duration::from_secs(1);
const YEAR_MS: u64 = 365 * 86_400_000;
/// What a duration's year has beyond that.
const LEAP_MS: u64 = 86_400_000 / 4;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("deleting").args(["keep", "without_archive"]).multiple(true))]
pub(crate) struct Options {
    /// How long blocks are kept, such as 90d or 7y, or `forever`. With no flag, the retention is shown
    #[arg(long, value_parser = parse_keep)]
    keep: Option<Keep>,
    /// Let --keep expire blocks that exist, or be less than a day or than it was. Older blocks are deleted for good
    #[arg(long, requires = "deleting")]
    delete_sooner: bool,
    /// Let only those blocks expire that this reader has archived. The name may be left out if there is one reader
    #[arg(long, value_name = "READER")]
    after_archive: Option<Option<Name>>,
    /// End --after-archive. Blocks that are past their time are then deleted, archived or not
    #[arg(long, conflicts_with = "after_archive")]
    without_archive: bool,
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

pub(crate) fn run(folder: &Folder, options: Options) -> Result<()> {
    let Options { keep, delete_sooner, after_archive, without_archive, holds, releases, key } = options;
    folder.config()?;
    if keep.is_some() || after_archive.is_some() || without_archive || !holds.is_empty() || !releases.is_empty() {
        let readiness = after_archive.as_ref().map(|_| placement::ask_readiness(folder)).transpose()?.flatten();
        change_roster_and_terms(folder, key.to("retention"), |roster, terms| {
            let fleet = folder.roster()?.fleet;
            if let Some(name) = after_archive {
                ensure!(
                    terms.is_some() || keep.is_none(),
                    "a holder could hear of --keep first; give --after-archive alone, and --keep a few minutes later"
                );
                let terms = placement::terms_of(roster, terms);
                placement::ensure_all_can_follow("--after-archive", roster, terms, readiness.as_ref())?;
                terms.archiver = Some(choose_archiver(name, roster)?);
            }
            if let Some(terms) = terms.as_mut().filter(|terms| without_archive && terms.archiver.is_some()) {
                let keep_ms = keep.map_or(roster.retention.keep_ms(), |Keep(keep_ms)| keep_ms);
                ensure!(
                    keep_ms.is_none() || delete_sooner,
                    "that would delete old blocks that are not archived; if you mean that, add --delete-sooner"
                );
                terms.archiver = None;
            }
            for name in holds.iter().chain(&releases) {
                ensure!(
                    folder.has_known(name, &fleet)?,
                    "the roster has no node {name}; `custos-admin report` lists them"
                );
            }
            let is_archived = terms.as_ref().is_some_and(|terms| terms.archiver.is_some());
            let (retention, since) = (&mut roster.retention, custos_host::now());
            if let Some(Keep(keep_ms)) = keep.filter(|keep| !keep.is(retention.keep_ms())) {
                keep_ms
                    .into_iter()
                    .try_for_each(|keep_ms| confirm_deletion(folder, &fleet, keep_ms, delete_sooner, is_archived))?;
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
    if let Some(archiver) = roster.fleet.archiver() {
        terminal::print(format_args!("No block expires before the reader {archiver} has archived it."))?;
    }
    let show = |hold: &Hold| terminal::print(format_args!("{} is under a hold since {}.", hold.node, time(hold.since)));
    retention.holds.iter().try_for_each(show)
}

fn choose_archiver(named: Option<Name>, roster: &Roster) -> Result<Name> {
    let readers = Vec::from_iter(roster.readers.iter().filter(|reader| !reader.revoked).map(|reader| &reader.name));
    match (named, readers.as_slice()) {
        (Some(name), _) if readers.contains(&&name) => Ok(name),
        (None, [only]) => Ok((*only).clone()),
        _ => bail!(
            "give --after-archive the reader that runs `custos-reconstruct archive`: one of {}",
            terminal::list(readers, 20)
        ),
    }
}

/// A longer term than the last deletes nothing that would have stayed.
fn confirm_deletion(folder: &Folder, fleet: &Fleet, keep_ms: u64, is_confirmed: bool, is_archived: bool) -> Result<()> {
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
        None => (is_fleet_older, "a number that only a running collector with its whole report can give".into()),
    };
    let fate = if is_archived { "from the holders, once it is archived" } else { "for good" };
    let effect = format!("every block older than {}, {fate}. Today that is {amount}", describe_keep(keep_ms));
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
