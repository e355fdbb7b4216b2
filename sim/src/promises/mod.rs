//! `custos-sim promises`.

mod broken;
mod cast;
mod checks;
mod explanations;
mod scenario;
mod secrecy;
mod strikes;
mod workload;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;
use std::thread;

use anyhow::Result;
use custos_host::cli::terminal::{self, Outcome, count, table};
use scenario::{Run, Variant};
use serde::Serialize;
use serde_json::json;

use crate::world::Told;
use crate::world::keys::Keys;

const MAX_SEEDS: u64 = 100_000_000;
const FAILURES_SHOWN: usize = 50;

/// What the seeds are meant to reach. Each is listed even if none did, so that a lack shows.
const MEANT_TO_BE_EXERCISED: &[&str] = &[
    "blocks kept back",
    "budget wait",
    "declining auditor",
    "denial: busy",
    "denial: not allowed",
    "denial: unable",
    "dial",
    "encryption",
    "excused silence",
    "expiry",
    "expiry handed on",
    "fair share",
    "false receipt",
    "fetch: bad block",
    "fetch: holder chosen",
    "fetch: holder passed over",
    "further batch of notes",
    "further page",
    "further site",
    "hold on replicas",
    "hold on the own copy",
    "leaving",
    "lot closed in a stuck commit",
    "lot kept in the log",
    "lot tried again",
    "overdue lot",
    "probe",
    "quota",
    "rank skipped",
    "recovered tail",
    "repair",
    "request: blocks",
    "request: challenge",
    "request: copy",
    "request: dates",
    "request: deliver",
    "request: dossier",
    "request: expiry",
    "request: greeting",
    "request: head",
    "request: holdings",
    "request: invite",
    "request: keep expiry",
    "request: leaving",
    "request: lots",
    "request: neighbours",
    "request: notes",
    "request: repair",
    "request: rivals",
    "request: room",
    "reserve",
    "retry",
    "slow rank",
    "spot check",
    "trim",
    "urgent block",
    "urgent lot",
    "urgent retry",
];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How many fleets to run, from seed 1 on
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u64).range(1..=MAX_SEEDS))]
    seeds: u64,
    /// Run this seed alone, and show all that happens in it
    #[arg(long, value_name = "SEED", conflicts_with = "seeds")]
    replay: Option<u64>,
    #[command(flatten)]
    variant: Variant,
    /// Print lines of JSON: one for each failed seed or replayed event, and then the totals
    #[arg(long)]
    json: bool,
}

/// The last line of `--json`. `docs/simulator.md` describes each field.
#[derive(Serialize)]
struct Totals {
    seeds: u64,
    failed: u64,
    events: BTreeMap<&'static str, u64>,
    exercised: BTreeMap<&'static str, u64>,
}

pub(crate) fn run(options: &Options) -> Result<Outcome> {
    let keys = Keys::new(scenario::MAX_HOSTS)?;
    let exercised = MEANT_TO_BE_EXERCISED.iter().map(|name| (*name, 0)).collect();
    let mut totals = Totals { seeds: 0, failed: 0, events: BTreeMap::new(), exercised };
    match options.replay {
        Some(seed) => replay(seed, options, &keys, &mut totals)?,
        None => {
            let failures = run_seeds(options.seeds, options.variant, &keys, &mut totals)?;
            if options.json {
                failures
                    .iter()
                    .try_for_each(|(seed, why)| terminal::print_json(&json!({"seed": seed, "broken": why})))?;
            } else {
                show(&totals, &failures, options.variant)?;
            }
        }
    }
    if options.json {
        terminal::print_json(&totals)?;
    }
    Ok(Outcome::finding_if(totals.failed > 0))
}

impl Totals {
    fn add(&mut self, run: &Run) {
        self.seeds += 1;
        self.failed += u64::from(run.broken.is_some());
        run.story.iter().for_each(|told| *self.events.entry(told.kind).or_default() += 1);
        run.exercised.iter().for_each(|(name, times)| *self.exercised.entry(name).or_default() += times);
    }
}

fn replay(seed: u64, options: &Options, keys: &Keys, totals: &mut Totals) -> Result<()> {
    let as_json = options.json;
    let run = scenario::run(seed, options.variant, keys)?;
    totals.add(&run);
    for Told { at, kind, details } in &run.story {
        match as_json {
            true => terminal::print_json(&json!({"at_s": at.as_secs_f64(), "event": kind, "details": details}))?,
            false => terminal::print(format_args!("{:8.3} s  {kind}: {details}", at.as_secs_f64()))?,
        }
    }
    match (run.broken, as_json) {
        (Some(why), true) => terminal::print_json(&json!({"seed": seed, "broken": why})),
        (None, true) => Ok(()),
        (broken, false) => terminal::print(broken.as_deref().unwrap_or("Every promise holds.")),
    }
}

/// Gives the seeds that failed, and why.
fn run_seeds(last: u64, variant: Variant, keys: &Keys, totals: &mut Totals) -> Result<BTreeMap<u64, String>> {
    let next = AtomicU64::new(1);
    let (sender, runs) = mpsc::sync_channel(64);
    let mut failures = BTreeMap::new();
    thread::scope(|scope| {
        for sender in vec![sender; crate::cores()] {
            let mut seeds =
                std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|it| *it <= last);
            scope
                .spawn(move || seeds.try_for_each(|seed| sender.send((seed, scenario::run(seed, variant, keys))).ok()));
        }
        for (seed, run) in runs {
            let run = run?;
            totals.add(&run);
            if let Some(why) = run.broken {
                // A long run need not end before its failures can be replayed.
                if failures.len() < FAILURES_SHOWN {
                    terminal::note(format_args!("Seed {seed} failed"));
                }
                failures.insert(seed, why);
            }
            if totals.seeds.is_multiple_of(1000) {
                terminal::note(format_args!("{} so far, {} failed", count(totals.seeds, "seed"), totals.failed));
            }
        }
        Ok(failures)
    })
}

fn show(totals: &Totals, failures: &BTreeMap<u64, String>, variant: Variant) -> Result<()> {
    let flag = variant.as_flags();
    let rows = |counts: &BTreeMap<&str, u64>| {
        Vec::from_iter(counts.iter().map(|(name, times)| [name.to_string(), times.to_string()]))
    };
    terminal::print(table(["EVENT", "TIMES"], rows(&totals.events)))?;
    terminal::print(format_args!("\n{}\n", table(["EXERCISED", "TIMES"], rows(&totals.exercised))))?;
    for (seed, why) in failures.iter().take(FAILURES_SHOWN) {
        terminal::print(format_args!("Seed {seed}: {why}"))?;
    }
    terminal::print(match failures.keys().next() {
        None => format!("Every promise holds in {}.", count(totals.seeds, "seed")),
        Some(seed) => {
            format!(
                "{} failed. See one with `custos-sim promises --replay {seed}{flag}`.",
                count(totals.failed, "seed")
            )
        }
    })
}
