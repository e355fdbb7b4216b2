//! `custos-sim promises`.

mod checks;
mod scenario;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc;
use std::thread;

use anyhow::Result;
use custos_host::terminal::{self, Outcome, count, table};

use crate::world::keys::Keys;
use scenario::Run;

const MAX_SEEDS: u64 = 100_000_000;
const FAILURES_SHOWN: usize = 20;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How many fleets to run, from seed 1 on
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u64).range(1..=MAX_SEEDS))]
    seeds: u64,
    /// Run this seed alone, and show all that happens in it
    #[arg(long, value_name = "SEED", conflicts_with = "seeds")]
    replay: Option<u64>,
}

pub(crate) fn run(options: &Options) -> Result<Outcome> {
    let keys = Keys::new(scenario::MAX_HOSTS)?;
    if let Some(seed) = options.replay {
        let Run { story, broken, .. } = scenario::run(seed, &keys)?;
        story.iter().try_for_each(|(at, kind, text)| {
            terminal::print(format_args!("{:8.3} s  {kind}: {text}", at.as_secs_f64()))
        })?;
        terminal::print(broken.as_deref().unwrap_or("Every promise holds."))?;
        return Ok(Outcome::finding_if(broken.is_some()));
    }
    let (next, (sender, runs)) = (AtomicU64::new(1), mpsc::sync_channel(64));
    let (mut tally, mut failures) = (BTreeMap::<&str, u64>::new(), BTreeMap::new());
    thread::scope(|scope| {
        for sender in vec![sender; crate::cores()] {
            let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            let (mut seeds, keys) = (seeds.take_while(|seed| *seed <= options.seeds), &keys);
            scope.spawn(move || seeds.try_for_each(|seed| sender.send((seed, scenario::run(seed, keys)))));
        }
        for (done, (seed, run)) in (1u64..).zip(runs) {
            let Run { story, broken } = run?;
            story.iter().for_each(|(_, kind, _)| *tally.entry(kind).or_default() += 1);
            failures.extend(broken.map(|why| (seed, why)));
            if done % 1000 == 0 {
                terminal::note(format_args!("{} so far, {} failed", count(done, "seed"), failures.len()));
            }
        }
        anyhow::Ok(())
    })?;
    terminal::print(table(
        ["EVENT", "TIMES"],
        tally.into_iter().map(|(kind, times)| [kind.into(), times.to_string()]),
    ))?;
    failures
        .iter()
        .take(FAILURES_SHOWN)
        .try_for_each(|(seed, why)| terminal::print(format_args!("Seed {seed}: {why}")))?;
    terminal::print(match failures.keys().next() {
        None => format!("Every promise holds in {}.", count(options.seeds, "seed")),
        Some(seed) => format!(
            "{} failed. See one with `custos-sim promises --replay {seed}`.",
            count(failures.len() as u64, "seed")
        ),
    })?;
    Ok(Outcome::finding_if(!failures.is_empty()))
}
