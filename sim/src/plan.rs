//! `custos-sim plan`.

use std::time::Duration;

use anyhow::{Result, ensure};
use custos_evidence::roster::Parameters;
use custos_host::cli::terminal::{self, Outcome};
use custos_report::patience_with_copies;

use crate::cost::Cost;
use crate::odds::{Odds, all_collude};
use crate::output::Format;
use crate::placement::Placement;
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
    /// How blocks get their holders
    #[arg(long, value_enum, ignore_case = true, default_value = "lot")]
    placement: Placement,
    /// Whom to plan against [default: the strongest, which is withholding under lots, and else polling]
    #[arg(long, value_enum, ignore_case = true)]
    adversary: Option<Adversary>,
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
    /// Colluders challenge the host at a moment that they choose
    Polling,
}

/// Whom a plan is against, and what protects from them.
#[derive(Clone, Copy)]
struct Threat {
    placement: Placement,
    adversary: Adversary,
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

    // Under lots all have the same odds, and this one is found last.
    let strongest = if options.placement == Placement::Lot { Adversary::Withholding } else { Adversary::Polling };
    let threat = Threat { placement: options.placement, adversary: options.adversary.unwrap_or(strongest) };
    let mut is_any_unmet = false;
    let measure = Measure { column: "sent_per_second", label: "Bytes that a node sends in a second" };
    options.format.write(
        &all,
        |need| need.row(threat),
        measure,
        |need, row| {
            let plan = need.cheapest(threat);
            is_any_unmet |= plan.is_err();
            Ok(need.add_plan(row, threat, plan))
        },
    )?;
    terminal::note(match threat.placement {
        Placement::Lot => "Under lots, withholding and polling have the same odds as r peers drawn at random.",
        Placement::FirstCome => {
            "The withholding odds are those of a host that keeps its blocks from honest peers, and the polling odds \
             those of colluders that poll an honest host for an hour."
        }
    });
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
    fn cheapest(&self, threat: Threat) -> Result<Setting, &'static str> {
        let Setting { peers, colluders, replicas: least, .. } = self.setting;
        let replicas = least..=peers.min(Parameters::MAX_REPLICAS.into());
        let mut in_time = replicas.filter_map(|replicas| self.slowest(replicas, threat)).peekable();
        in_time.peek().ok_or(match colluders == peers {
            true => "nothing meets the target: no honest peer is left to find a loss",
            false => "nothing meets the target by this model: raise --detect-within or lower --timeout",
        })?;
        let is_polled = (threat.placement, threat.adversary) == (Placement::FirstCome, Adversary::Polling);
        in_time.find(|it| threat.odds(it) <= self.odds.ln() + 1e-9).ok_or(match is_polled {
            true => {
                "nothing meets the target: under first-come, only more replicas than colluders stop those who poll; \
                     plan for --placement lot, or name a weaker --adversary"
            }
            false => {
                "nothing meets the target: the odds stay higher with the most replicas that are in time, up to 32 or \
                      all peers; see them with `odds`, and raise --odds or --detect-within"
            }
        })
    }

    fn slowest(&self, replicas: u64, threat: Threat) -> Option<Setting> {
        let with = |fanout, tenths: u64| Setting {
            replicas,
            fanout,
            period: Duration::from_millis(100 * tenths),
            ..self.setting
        };
        let longest = |fanout: u64| {
            let is_in_time = |tenths| threat.detection_s(&with(fanout, tenths)) <= self.detect_within.as_secs_f64();
            let add_bit = |tenths: u64, bit: u32| {
                Some(tenths | 1 << bit).filter(|it| *it <= LONGEST_PERIOD_TENTHS && is_in_time(*it)).unwrap_or(tenths)
            };
            with(fanout, (0..=LONGEST_PERIOD_TENTHS.ilog2()).rev().fold(0, add_bit))
        };
        let most = self.setting.peers.min(Parameters::MAX_FANOUT.into());
        (most.min(Parameters::default().fanout.into())..=most).map(longest).find(|it| it.period > it.timeout)
    }

    fn row(&self, threat: Threat) -> Row {
        let (base, row) = (self.setting.row(), Row::default().input("nodes", self.nodes));
        let of_colluders = base.0.into_iter().filter(|(name, ..)| name.starts_with("collud"));

        Row(row.0.into_iter().chain(of_colluders).collect())
            .input("placement", Cell::choice(&threat.placement))
            .input("adversary", Cell::choice(&threat.adversary))
            .input("log_rate", Cell::Bytes(self.log_rate as f64))
            .input("tolerated_odds", Cell::odds(self.odds))
            .input("detect_within_s", self.detect_within)
            .input("min_replicas", self.setting.replicas)
            .input("timeout_s", self.setting.timeout)
    }

    fn add_plan(&self, row: Row, threat: Threat, plan: Result<Setting, &str>) -> Row {
        let of = |cell: &dyn Fn(&Setting) -> Cell| plan.as_ref().map_or(Cell::Nothing, cell);
        let cost = |setting: &Setting| Cost::of(setting, threat.placement, self.log_rate as f64);
        let command = |Setting { period, fanout, timeout, replicas, .. }: &Setting| {
            let flag = if threat.placement == Placement::Lot { " --placement lot" } else { "" };
            let (period, timeout) = (period.as_secs_f64(), timeout.as_millis());
            Cell::Text(format!(
                "custos-admin set --period {period}s --fanout {fanout} --timeout {timeout}ms --replicas {replicas}{flag}"
            ))
        };
        row.result("period_s", of(&|it| it.period.into()))
            .result("fanout", of(&|it| it.fanout.into()))
            .result("replicas", of(&|it| it.replicas.into()))
            .result("odds", of(&|it| Cell::Odds(threat.odds(it))))
            .result(
                "withholding_odds",
                of(&|it| Cell::Odds(Threat { adversary: Adversary::Withholding, ..threat }.odds(it))),
            )
            .result("polling_odds", of(&|it| Cell::Odds(threat.polling_odds(it, Duration::from_secs(3600)))))
            .result("detection_p99_s", of(&|it| Cell::Seconds(threat.detection_s(it))))
            .result("disk_per_day", of(&|it| Cell::Bytes((cost(it).disk * 86_400.0).round())))
            .result("sent_per_second", of(&|it| Cell::Bytes(cost(it).sent.round())))
            .result("index_per_day", of(&|it| Cell::Bytes((cost(it).index * 86_400.0).round())))
            .result("node_memory", of(&|it| Cell::Bytes(cost(it).memory)))
            .result("collector_disk_per_day", of(&|it| Cell::Bytes((cost(it).collector_disk * 86_400.0).round())))
            .result("collector_memory", of(&|it| Cell::Bytes(cost(it).collector_memory)))
            .result("command", of(&command))
            .result("problem", plan.err().map_or(Cell::Nothing, |why| Cell::Text(why.into())))
    }
}

impl Threat {
    /// As a logarithm.
    fn odds(self, setting: &Setting) -> f64 {
        match (self.placement, self.adversary) {
            (Placement::Lot, _) | (_, Adversary::InOrder) => {
                all_collude(setting.peers, setting.colluders, setting.replicas)
            }
            (_, Adversary::Polling) => self.polling_odds(setting, Duration::ZERO),
            _ => Odds::of(&Setting { timeout: self.stall(setting), ..*setting }).total(),
        }
    }

    fn polling_odds(self, setting: &Setting, stretch: Duration) -> f64 {
        match self.placement {
            Placement::Lot => self.odds(setting),
            Placement::FirstCome => crate::attack::polling_odds(setting, stretch).ln(),
        }
    }

    /// How long the host can put an honest peer off.
    fn stall(self, setting: &Setting) -> Duration {
        match self.adversary {
            Adversary::Withholding => patience_with_copies(setting.period, setting.replicas, setting.fanout),
            _ => setting.timeout,
        }
    }

    fn detection_s(self, setting: &Setting) -> f64 {
        let until_honest_challenge = -(1.0 - CONFIDENCE).ln() / setting.honest_rate();
        let until_asked = match (self.placement, self.adversary) {
            // The collector's wait begins when any auditor has brought it a head.
            (Placement::FirstCome, _) | (_, Adversary::Withholding) => until_honest_challenge,
            _ if setting.colluders == setting.peers => f64::INFINITY,
            _ => setting.lot_time(),
        };
        until_asked + self.stall(setting).as_secs_f64() + DELIVERY_S
    }
}
