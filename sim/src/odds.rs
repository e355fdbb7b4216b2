//! `custos-sim odds`: the paper's section IX. All of it is in logarithms, and only positive terms are added.

use anyhow::Result;

use crate::output::Format;
use crate::plot::Measure;
use crate::row::{Cell, Row};
use crate::setting::{Flags, Setting};
use crate::sweep;

const NEVER: f64 = f64::NEG_INFINITY;

#[derive(clap::Args)]
#[command(after_help = sweep::HELP)]
pub(crate) struct Options {
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    format: Format,
}

/// Natural logarithms.
pub(crate) struct Odds {
    pub(crate) case_a: f64,
    /// By β, the colluders that came before the first honest peer.
    pub(crate) case_b: Vec<f64>,
}

pub(crate) fn run(Options { flags, format }: &Options) -> Result<()> {
    let settings = sweep::possible(flags.settings()?, Setting::check)?;
    let measure = Measure { column: "total", label: "Odds that colluders take every copy" };
    format.write(&settings, Setting::row, measure, |setting, row| Ok(Odds::of(setting).add_to(row)))
}

impl Odds {
    pub(crate) fn of(setting: &Setting) -> Self {
        let Setting { peers, colluders, replicas, .. } = *setting;
        let mean = setting.rate() * setting.timeout.as_secs_f64();
        // The terms past this one fall like a Poisson tail that is 40 deviations out.
        let at_least = poisson_tails(mean, replicas + (mean + 40.0 * mean.sqrt()) as u64 + 100);
        let term = |before: u64| {
            if colluders < replicas || colluders == peers {
                return NEVER;
            }
            let honest_next = ((peers - colluders) as f64 / (peers - before) as f64).ln();
            let in_time = enough_in_time(peers - 1 - before, colluders - before, replicas - before, &at_least);
            all_collude(peers, colluders, before) + honest_next + in_time
        };
        Self { case_a: all_collude(peers, colluders, replicas), case_b: (0..replicas).map(term).collect() }
    }

    pub(crate) fn total(&self) -> f64 {
        self.case_b.iter().copied().fold(self.case_a, add).min(0.0)
    }

    fn add_to(&self, row: Row) -> Row {
        let (terms, total) = (self.case_b.iter().map(|term| Cell::Odds(*term)), self.total());
        row.result("case_a", Cell::Odds(self.case_a))
            .result("case_b", Cell::List(terms.collect()))
            .result("total", Cell::Odds(total))
            .result("log10_total", Some(total / std::f64::consts::LN_10).filter(|_| total > NEVER))
    }
}

/// That the first `count` distinct challengers all collude.
pub(crate) fn all_collude(peers: u64, colluders: u64, count: u64) -> f64 {
    (0..count).map(|taken| (colluders.saturating_sub(taken) as f64 / (peers - taken) as f64).ln()).sum()
}

/// The paper sums over how many challenges come. This is the same sum by the challenge that brings the last colluder
/// needed, which has no subtraction.
fn enough_in_time(peers: u64, colluders: u64, needed: u64, at_least: &[f64]) -> f64 {
    let (mut is_last, mut sum) = (all_collude(peers, colluders, needed), NEVER);
    for (honest, so_many_come) in (0..=peers - colluders).zip(at_least.iter().skip(needed as usize)) {
        sum = add(sum, is_last + so_many_come);
        let (drawn, left) = ((needed + honest) as f64, (peers - colluders - honest) as f64);
        is_last += (drawn / (honest + 1) as f64 * left / (peers as f64 - drawn).max(1.0)).ln();
    }
    sum
}

/// P(X ≥ m) for each m up to `last`.
fn poisson_tails(mean: f64, last: u64) -> Vec<f64> {
    let mut tails = vec![-mean];
    for count in 1..=last as usize {
        tails.push(tails[count - 1] + (mean / count as f64).ln());
    }
    for count in (0..last as usize).rev() {
        tails[count] = add(tails[count], tails[count + 1]);
    }
    tails
}

fn add(a: f64, b: f64) -> f64 {
    if a.min(b) == NEVER { a.max(b) } else { a.max(b) + (-(a - b).abs()).exp().ln_1p() }
}
