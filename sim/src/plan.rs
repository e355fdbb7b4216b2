//! `custos-sim plan`.

use std::time::Duration;

use anyhow::{Result, ensure};
use custos_evidence::roster::Parameters;
use custos_host::cli::terminal::{self, Outcome};

use crate::cost::Cost;
use crate::odds::{Odds, all_collude};
use crate::output::Format;
use crate::plot::Measure;
use crate::row::{Cell, Row};
use crate::setting::Setting;
use crate::sweep::{self, Amount, Bytes, Sweep, combine};

const MAX_NODES: u64 = 20_000;
/// A loss is to be found in time in this share of attacks.
const CONFIDENCE: f64 = 0.99;
/// An auditor gathers its findings for this long at most before it tells the collector.
const DELIVERY_S: f64 = 1.0;
const LONGEST_PERIOD_TENTHS: u64 = 864_000;

#[derive(clap::Args)]
#[command(after_help = sweep::HELP)]
pub(crate) struct Options {
    /// The size of the fleet
    #[arg(long, value_name = "N")]
    nodes: Sweep<u64>,
    /// How many other nodes you assume to help the intruder, as a count or as a share such as 10%, which is rounded up
    #[arg(long, value_name = "F")]
    colluders: Sweep<Amount>,
    /// What each node logs in a second, before compression
    #[arg(long, value_name = "SIZE", default_value = "12KB")]
    log_rate: Sweep<Bytes>,
    /// The tolerated odds that a block is lost unnoticed, such as 0.1% or 1e-6. It takes a list, but no range
    #[arg(long, value_delimiter = ',', default_value = "0.1%", value_parser = sweep::parse_fraction)]
    odds: Vec<f64>,
    /// How soon 99% of the other losses have to be found
    #[arg(long, value_name = "TIME", default_value = "1m")]
    detect_within: Sweep<Duration>,
    /// The shortest µ in which your busiest host always answers. A longer one only helps the intruder
    #[arg(long, value_name = "TIME", default_value = "3s")]
    timeout: Sweep<Duration>,
    /// The fewest copies that you want against dead disks, if the fleet is large enough
    #[arg(long, value_name = "R", default_value = "2")]
    min_replicas: Sweep<u64>,
    /// Whom to plan against
    #[arg(long, value_enum, ignore_case = true, default_value = "reordering")]
    adversary: Adversary,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Adversary {
    /// The host answers challenges as they come (the paper's Case A)
    InOrder,
    /// The host holds an honest challenge back for up to µ (Cases A and B)
    Reordering,
    /// The host gives honest peers heads without blocks, until the collector would raise under-replicated
    Withholding,
}

#[derive(Clone, Default)]
struct Need {
    /// N, f, µ and the least r.
    setting: Setting,
    nodes: u64,
    log_rate: u64,
    odds: f64,
    detect_within: Duration,
}

pub(crate) fn run(options: &Options) -> Result<Outcome> {
    let all = combine(vec![Need::default()], &options.nodes.0, |it, nodes| {
        (it.nodes, it.setting.peers) = (nodes, nodes.saturating_sub(1));
    })?;
    let all = combine(all, &options.colluders.0, |it, colluders| {
        it.setting.set_colluders(colluders);
        it.setting.colluders = colluders.rounded_up(it.setting.peers);
    })?;
    let all = combine(all, &options.log_rate.0, |it, rate| it.log_rate = rate.0)?;
    let all = combine(all, &options.odds, |it, odds| it.odds = odds)?;
    let all = combine(all, &options.detect_within.0, |it, time| it.detect_within = time)?;
    let all = combine(all, &options.timeout.0, |it, timeout| it.setting.timeout = timeout)?;
    let all = sweep::possible(
        combine(all, &options.min_replicas.0, |it, least| it.setting.replicas = least.min(it.setting.peers))?,
        Need::check,
    )?;

    let (adversary, mut is_any_unmet) = (options.adversary, false);
    let measure = Measure { column: "sent_per_second", label: "Bytes that a node sends in a second" };
    options.format.write(
        &all,
        |need| need.row(adversary),
        measure,
        |need, row| {
            let plan = need.cheapest(adversary);
            is_any_unmet |= plan.is_err();
            Ok(need.add_plan(row, adversary, plan))
        },
    )?;
    terminal::note(
        "The withholding odds are those of a host that keeps its blocks from honest peers, and the polling odds those \
         of colluders that poll an honest host for an hour.",
    );
    Ok(Outcome::finding_if(is_any_unmet))
}

impl Need {
    fn check(&self) -> Result<()> {
        let (Setting { peers, colluders, replicas, timeout, .. }, nodes) = (self.setting, self.nodes);
        let most = peers.min(Parameters::MAX_REPLICAS.into());
        ensure!((2..=MAX_NODES).contains(&nodes), "--nodes ({nodes}) must be from 2 to {MAX_NODES}");
        ensure!(colluders <= peers, "--colluders (f = {colluders}) cannot exceed the {peers} other nodes");
        ensure!((1..=most).contains(&replicas), "--min-replicas ({replicas}) must be from 1 to {most} in this fleet");
        ensure!((10..=3_600_000).contains(&timeout.as_millis()), "--timeout (µ = {timeout:?}) must be from 10ms to 1h");
        Ok(())
    }

    /// Fewer audits cost less and give a reordering host fewer chances, so the slowest that are in time are best. Only
    /// w/T matters for that, so w stays at its default unless T would then be too short.
    fn cheapest(&self, adversary: Adversary) -> Result<Setting, &'static str> {
        let Setting { peers, colluders, replicas: least, .. } = self.setting;
        let replicas = least..=peers.min(Parameters::MAX_REPLICAS.into());
        let mut in_time = replicas.filter_map(|replicas| self.slowest(replicas, adversary)).peekable();
        in_time.peek().ok_or(match colluders == peers {
            true => "nothing meets the target: no honest peer is left to find a loss",
            false => "nothing meets the target by this model: raise --detect-within or lower --timeout",
        })?;
        in_time.find(|it| odds(it, adversary) <= self.odds.ln() + 1e-9).ok_or(
            "nothing meets the target: the odds stay higher with the most replicas, which is 32 or all peers; see them \
             with `odds`, and raise --odds",
        )
    }

    fn slowest(&self, replicas: u64, adversary: Adversary) -> Option<Setting> {
        let with = |fanout, tenths: u64| Setting {
            replicas,
            fanout,
            period: Duration::from_millis(100 * tenths),
            ..self.setting
        };
        let longest = |fanout: u64| {
            let is_in_time = |tenths| detection_s(&with(fanout, tenths), adversary) <= self.detect_within.as_secs_f64();
            let add_bit = |tenths: u64, bit: u32| {
                Some(tenths | 1 << bit).filter(|it| *it <= LONGEST_PERIOD_TENTHS && is_in_time(*it)).unwrap_or(tenths)
            };
            with(fanout, (0..=LONGEST_PERIOD_TENTHS.ilog2()).rev().fold(0, add_bit))
        };
        let most = self.setting.peers.min(Parameters::MAX_FANOUT.into());
        (most.min(Parameters::default().fanout.into())..=most).map(longest).find(|it| it.period > it.timeout)
    }

    fn row(&self, adversary: Adversary) -> Row {
        let (base, row) = (self.setting.row(), Row::default().input("nodes", self.nodes));
        let of_colluders = base.0.into_iter().filter(|(name, ..)| name.starts_with("collud"));

        Row(row.0.into_iter().chain(of_colluders).collect())
            .input("adversary", Cell::choice(&adversary))
            .input("log_rate", Cell::Bytes(self.log_rate as f64))
            .input("tolerated_odds", Cell::odds(self.odds))
            .input("detect_within_s", self.detect_within)
            .input("min_replicas", self.setting.replicas)
            .input("timeout_s", self.setting.timeout)
    }

    fn add_plan(&self, row: Row, adversary: Adversary, plan: Result<Setting, &str>) -> Row {
        let of = |cell: &dyn Fn(&Setting) -> Cell| plan.as_ref().map_or(Cell::Nothing, cell);
        let cost = |setting: &Setting| Cost::of(setting, self.log_rate as f64);
        let command = |Setting { period, fanout, timeout, replicas, .. }: &Setting| {
            let (period, timeout) = (period.as_secs_f64(), timeout.as_millis());
            Cell::Text(format!(
                "custos-admin set --period {period}s --fanout {fanout} --timeout {timeout}ms --replicas {replicas}"
            ))
        };
        row.result("period_s", of(&|it| it.period.into()))
            .result("fanout", of(&|it| it.fanout.into()))
            .result("replicas", of(&|it| it.replicas.into()))
            .result("odds", of(&|it| Cell::Odds(odds(it, adversary))))
            .result("withholding_odds", of(&|it| Cell::Odds(odds(it, Adversary::Withholding))))
            .result("polling_odds", of(&|it| Cell::odds(crate::attack::polling_odds(it, Duration::from_secs(3600)))))
            .result("detection_p99_s", of(&|it| Cell::Seconds(detection_s(it, adversary))))
            .result("disk_per_day", of(&|it| Cell::Bytes((cost(it).disk * 86_400.0).round())))
            .result("sent_per_second", of(&|it| Cell::Bytes(cost(it).sent.round())))
            .result("command", of(&command))
            .result("problem", plan.err().map_or(Cell::Nothing, |why| Cell::Text(why.into())))
    }
}

fn odds(setting: &Setting, adversary: Adversary) -> f64 {
    match adversary {
        Adversary::InOrder => all_collude(setting.peers, setting.colluders, setting.replicas),
        Adversary::Reordering | Adversary::Withholding => {
            Odds::of(&Setting { timeout: stall(setting, adversary), ..*setting }).total()
        }
    }
}

/// How long the host can put an honest challenge off.
fn stall(setting: &Setting, adversary: Adversary) -> Duration {
    match adversary {
        Adversary::Withholding => custos_report::patience_with_copies(setting.period, setting.replicas, setting.fanout),
        _ => setting.timeout,
    }
}

fn detection_s(setting: &Setting, adversary: Adversary) -> f64 {
    -(1.0 - CONFIDENCE).ln() / setting.honest_rate() + stall(setting, adversary).as_secs_f64() + DELIVERY_S
}
