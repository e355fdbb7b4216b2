//! `custos-sim attack`.

mod trial;

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use custos_evidence::Digest;
pub(crate) use trial::polling_odds;
use trial::{Adversary, Attack, Fate};

use crate::output::{Format, Progress};
use crate::placement::Placement;
use crate::plot::Measure;
use crate::row::{Cell, Row};
use crate::setting::Flags;
use crate::statistics::{Proportion, Times};
use crate::sweep::{self, Sweep, Value, combine};

/// Each has its own seed, so the number of threads changes nothing.
const TRIALS_IN_A_CHUNK: u64 = 1 << 16;
const MAX_TRIALS: u64 = 1_000_000_000_000;

#[derive(clap::Args)]
#[command(after_help = sweep::HELP)]
pub(crate) struct Options {
    #[command(flatten)]
    flags: Flags,
    /// How blocks get their holders. A list compares them
    #[arg(long, value_enum, ignore_case = true, value_delimiter = ',', default_value = "first-come")]
    placement: Vec<Placement>,
    /// Who attacks. A list compares them
    #[arg(long, value_enum, ignore_case = true, value_delimiter = ',', default_value = "reordering")]
    adversary: Vec<Adversary>,
    /// How long after the block's commit the host is taken
    #[arg(long, value_name = "TIME", default_value = "0s")]
    taken_after: Sweep<Duration>,
    /// How long a stretch of the log the polling adversaries are after
    #[arg(long, value_name = "TIME", default_value = "1h")]
    stretch: Sweep<Duration>,
    /// Let no peer challenge twice, as the paper's formula assumes
    #[arg(long)]
    distinct: bool,
    /// For each combination
    #[arg(long, value_name = "N", default_value = "1000000", value_parser = u64::parse)]
    trials: u64,
    /// The same seed gives the same result
    #[arg(long, value_name = "N", default_value = "1")]
    seed: Sweep<u64>,
    /// How many to use [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    #[command(flatten)]
    format: Format,
}

#[derive(Default)]
struct Tally {
    lost: u64,
    unnoticed: u64,
    detection: Times,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let Options { trials, distinct, .. } = *options;
    ensure!((1..=MAX_TRIALS).contains(&trials), "--trials must be from 1 to {MAX_TRIALS}");
    let base = |setting| (Attack { setting, is_distinct: distinct, ..Attack::default() }, 0);
    let all = options.flags.settings()?.into_iter().map(base).collect();
    let all = combine(all, &options.placement, |it, placement| it.0.placement = placement)?;
    let all = combine(all, &options.adversary, |it, adversary| it.0.adversary = adversary)?;
    let all = combine(all, &options.taken_after.0, |it, after| it.0.taken_after = after)?;
    let all = combine(all, &options.stretch.0, |it, stretch| it.0.stretch = stretch)?;
    let all = sweep::possible(combine(all, &options.seed.0, |it, seed| it.1 = seed)?, |it| it.0.setting.check())?;

    let threads = options.threads.map_or_else(crate::cores, Into::into);
    let (progress, began) = (Progress::new(trials * all.len() as u64), Instant::now());
    let inputs = |(attack, seed): &(Attack, u64)| {
        let row = attack.setting.row().input("placement", Cell::choice(&attack.placement));
        let row = row.input("adversary", Cell::choice(&attack.adversary));
        let row = row.input("taken_after_s", attack.taken_after).input("stretch_s", attack.stretch);
        row.input("distinct", Cell::Flag(distinct)).input("trials", trials).input("seed", *seed)
    };
    let measure = Measure { column: "unnoticed", label: "Odds that a block is lost unnoticed" };
    options.format.write(&all, inputs, measure, |(attack, seed), row| {
        Ok(play(attack, trials, *seed, threads, &progress).add_to(row, attack, trials))
    })?;
    progress.finish(format_args!(
        "{:.1} million trials a second on {threads} of the cores.",
        (trials * all.len() as u64) as f64 / began.elapsed().as_secs_f64() / 1e6
    ));
    Ok(())
}

fn play(attack: &Attack, trials: u64, seed: u64, threads: usize, progress: &Progress) -> Tally {
    let (next, model, chunks) = (AtomicU64::new(0), attack.model(), trials.div_ceil(TRIALS_IN_A_CHUNK));
    let work = || {
        let mut tally = Tally::default();
        for chunk in std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|it| *it < chunks) {
            let digest = Digest::of(&[&seed.to_be_bytes(), &chunk.to_be_bytes()]).0;
            let mut random = fastrand::Rng::with_seed(u64::from_be_bytes(std::array::from_fn(|at| digest[at])));
            let size = TRIALS_IN_A_CHUNK.min(trials - chunk * TRIALS_IN_A_CHUNK);
            (0..size).for_each(|_| tally.add(model.trial(&mut random)));
            progress.advance(size);
        }
        tally
    };
    std::thread::scope(|scope| {
        let others = Vec::from_iter((1..threads.min(chunks as usize)).map(|_| scope.spawn(work)));
        let own = work();
        let join = |other: std::thread::ScopedJoinHandle<'_, _>| {
            other.join().unwrap_or_else(|it| std::panic::resume_unwind(it))
        };
        others.into_iter().map(join).fold(own, Tally::merge)
    })
}

impl Tally {
    fn add(&mut self, fate: Fate) {
        self.lost += u64::from(!matches!(fate, Fate::Saved));
        match fate {
            Fate::Saved => {}
            Fate::Unnoticed => self.unnoticed += 1,
            Fate::NoticedAfter(seconds) => self.detection.add(seconds),
        }
    }

    fn merge(mut self, other: Self) -> Self {
        self.detection.merge(&other.detection);
        Self { lost: self.lost + other.lost, unnoticed: self.unnoticed + other.unnoticed, ..self }
    }

    fn add_to(&self, row: Row, attack: &Attack, trials: u64) -> Row {
        let row = Proportion { hits: self.lost, trials }.add_to(row, "lost", attack.can_be_lost());
        let row = Proportion { hits: self.unnoticed, trials }.add_to(row, "unnoticed", attack.can_go_unnoticed());
        self.detection.add_to(row, "detection")
    }
}
