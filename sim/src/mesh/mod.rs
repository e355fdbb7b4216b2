//! `custos-sim mesh`.

mod samples;
mod takeover;
pub(crate) mod trial;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use custos_evidence::roster::Parameters;
use custos_report::AlertKind;
use samples::Samples;
use takeover::{Fate, Kind, Outcome};
use trial::{Measured, Trial};

use crate::odds::all_collude;
use crate::output::{Format, Progress};
use crate::placement::Placement;
use crate::plot::Measure;
use crate::row::{Cell, Row};
use crate::setting::{Flags, Setting};
use crate::statistics::{Proportion, Times};
use crate::sweep::{self, Share, Sweep, combine};
use crate::world::keys::Keys;

const MAX_PEERS: u64 = 10_000;
/// Each audit, and each node that hears of a reboot, leaves some kilobytes in memory until the run ends.
const MAX_AUDITS: f64 = 1_000_000.0;
const MAX_TAKEOVERS: u64 = 10_000_000;
const MAX_NODE_SECONDS: f64 = 50_000_000.0;

#[derive(clap::Args)]
#[command(after_help = sweep::HELP)]
pub(crate) struct Options {
    #[command(flatten)]
    flags: Flags,
    /// How blocks get their holders. A list compares them
    #[arg(long, value_enum, ignore_case = true, value_delimiter = ',', default_value = "first-come")]
    placement: Vec<Placement>,
    /// Take hosts over, in the place of measuring a calm fleet. A list compares adversaries, and so does giving none
    #[arg(long, value_enum, ignore_case = true, value_delimiter = ',', num_args = 0..=1)]
    #[arg(conflicts_with_all = ["duration", "churn", "downtime", "erasures"])]
    adversary: Option<Vec<Kind>>,
    /// How many hosts each adversary takes, in as many fleets as that needs
    #[arg(long, value_name = "N", default_value = "200", requires = "adversary")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=MAX_TAKEOVERS))]
    trials: u64,
    /// Of virtual time
    #[arg(long, value_name = "TIME", default_value = "10m")]
    duration: Sweep<Duration>,
    /// Of a message. Each takes from half to one and a half times this
    #[arg(long, value_name = "TIME", default_value = "5ms")]
    latency: Sweep<Duration>,
    /// The share of messages that never arrive, such as 1%
    #[arg(long, value_name = "SHARE", default_value = "0")]
    loss: Sweep<Share>,
    /// The share of nodes that reboot once during the run
    #[arg(long, value_name = "SHARE", default_value = "0")]
    churn: Sweep<Share>,
    /// How long a reboot takes, from 3s
    #[arg(long, value_name = "TIME", default_value = "1m")]
    downtime: Sweep<Duration>,
    /// How many nodes erase a block, each at a random time in the run's first half
    #[arg(long, value_name = "N", default_value = "20")]
    erasures: Sweep<u64>,
    /// The same seed gives the same result
    #[arg(long, value_name = "N", default_value = "1")]
    seed: Sweep<u64>,
    /// Also write every sample to this file, as CSV
    #[arg(long, value_name = "FILE")]
    samples: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let all = options.flags.settings()?.into_iter().map(Trial::new).collect();
    let all = combine(all, &options.placement, |it: &mut Trial, placement| it.placement = placement.into())?;
    let all = combine(all, &options.duration.0, |it, duration| it.duration = duration)?;
    let all = combine(all, &options.latency.0, |it, latency| it.latency = latency)?;
    let all = combine(all, &options.loss.0, |it, loss| it.loss = loss)?;
    let all = combine(all, &options.churn.0, |it, churn| it.churn = churn)?;
    let all = combine(all, &options.downtime.0, |it, downtime| it.downtime = downtime)?;
    let all = combine(all, &options.erasures.0, |it, erasures| it.erasures = erasures)?;
    let all = sweep::possible(combine(all, &options.seed.0, |it, seed| it.seed = seed)?, check)?;

    let is_shared = options.samples.is_some() && options.samples == options.format.plot;
    ensure!(!is_shared, "--samples and --plot name the same file; give each its own");
    let samples = options.samples.as_deref().map(Samples::create).transpose()?;
    match options.adversary.as_deref() {
        None => measure(&all, &options.format, samples),
        Some([]) => attack(all, clap::ValueEnum::value_variants(), options, samples),
        Some(kinds) => attack(all, kinds, options, samples),
    }
}

fn measure(all: &[Trial], format: &Format, mut samples: Option<Samples>) -> Result<()> {
    let (mut keys, progress) = (None, Progress::new(all.iter().map(Trial::steps).sum()));
    let most = all.iter().map(|it| it.setting.peers + 1).max().unwrap_or(0) as usize;
    let measure = Measure { column: "replication_median_s", label: "Median time to r replicas (s)" };
    format.write(all, inputs, measure, |trial, row| {
        let keys = match &mut keys {
            Some(keys) => keys,
            empty => empty.insert(Keys::new(most)?),
        };
        let measured = trial.run(keys, &progress)?;
        samples.iter_mut().try_for_each(|samples| samples.add_row(measured.samples()))?;
        Ok(results(row, trial, &measured))
    })
}

fn attack(all: Vec<Trial>, kinds: &[Kind], options: &Options, mut samples: Option<Samples>) -> Result<()> {
    // Some adversaries enrol r more hosts.
    let most = all.iter().map(|it| it.setting.peers + 1 + it.setting.replicas).max().unwrap_or(0) as usize;
    let all = combine(all.into_iter().map(|trial| (trial, Kind::InOrder)).collect(), kinds, |it, kind| it.1 = kind)?;
    let keys = Arc::new(Keys::new(most)?);
    let progress = Progress::new(options.trials * all.len() as u64);
    let inputs = |(trial, kind): &(Trial, Kind)| {
        let row = trial.setting.row().input("placement", Cell::Text(trial.placement.name().into()));
        let row = row.input("adversary", Cell::choice(kind)).input("latency_s", trial.latency);
        row.input("loss", Cell::Share(trial.loss.fraction())).input("trials", options.trials).input("seed", trial.seed)
    };
    let measure = Measure { column: "unnoticed", label: "Odds that a block is lost unnoticed" };
    options.format.write(&all, inputs, measure, |(trial, kind), row| {
        let outcome = takeover::play(trial, *kind, options.trials, &keys, &progress)?;
        let sample = |fate: &Fate| match *fate {
            Fate::Saved => ("saved", None),
            Fate::Noticed(after) => ("alert", Some(after)),
            Fate::Unnoticed => ("unnoticed", None),
        };
        samples.iter_mut().try_for_each(|samples| samples.add_row(outcome.fates.iter().map(sample)))?;
        Ok(fates(row, &trial.setting, &outcome))
    })
}

fn fates(row: Row, setting: &Setting, Outcome { fates, other_alerts }: &Outcome) -> Row {
    let share = |counts: fn(&Fate) -> bool| Proportion {
        hits: fates.iter().filter(|fate| counts(fate)).count() as u64,
        trials: fates.len() as u64,
    };
    let row = share(|fate| *fate != Fate::Saved).add_to(row, "lost", true);
    let row = share(|fate| *fate == Fate::Unnoticed).add_to(row, "unnoticed", true);
    let row = row.result("case_a", Cell::Odds(all_collude(setting.peers, setting.colluders, setting.replicas)));
    let alerts: Times =
        fates.iter().filter_map(|fate| if let Fate::Noticed(it) = fate { Some(*it) } else { None }).collect();
    let row = alerts.add_to(row, "alert").result("alert_longest_s", longest(&alerts));
    add_kinds(row.result("other_alerts", other_alerts.values().sum::<u64>()), other_alerts)
}

fn longest(times: &Times) -> Cell {
    Cell::seconds((times.count() > 0).then_some(times.longest))
}

fn add_kinds(row: Row, counts: &BTreeMap<AlertKind, u64>) -> Row {
    let add = |row: Row, kind: AlertKind| {
        row.detail(&format!("other_alerts_{}", kind.name().replace('-', "_")), counts.get(&kind).copied().unwrap_or(0))
    };
    AlertKind::ALL.into_iter().fold(row, add)
}

fn check(trial: &Trial) -> Result<()> {
    let (setting @ Setting { peers, replicas, fanout, .. }, seconds) = (trial.setting, trial.duration.as_secs_f64());
    setting.check()?;
    ensure!(peers <= MAX_PEERS, "--peers (N = {peers}) can be {MAX_PEERS} at most here; `attack` takes more");
    ensure!(
        replicas <= Parameters::MAX_REPLICAS.into(),
        "--replicas (r = {replicas}) can be {} at most in a real fleet",
        Parameters::MAX_REPLICAS
    );
    ensure!(
        fanout <= Parameters::MAX_FANOUT.into(),
        "--fanout (w = {fanout}) can be {} at most in a real fleet",
        Parameters::MAX_FANOUT
    );
    trial.parameters().check()?;
    ensure!(trial.duration >= setting.period, "--duration ({:?}) must be at least --period (T)", trial.duration);
    let (nodes, reboots) = ((peers + 1) as f64, trial.reboots() as f64);
    let audits = nodes * (setting.rate() * seconds + reboots / 4.0);
    ensure!(
        audits <= MAX_AUDITS && nodes * seconds <= MAX_NODE_SECONDS,
        "that takes the memory of {audits:.0} audits in {:.0} node-seconds, and the limits are {MAX_AUDITS} and \
         {MAX_NODE_SECONDS}; shorten --duration or lower --churn",
        nodes * seconds
    );
    Ok(())
}

fn inputs(trial: &Trial) -> Row {
    let row = trial.setting.row().input("duration_s", trial.duration).input("latency_s", trial.latency);
    row.input("loss", Cell::Share(trial.loss.fraction()))
        .input("churn", Cell::Share(trial.churn.fraction()))
        .input("downtime_s", trial.downtime)
        .input("erasures", trial.erasures)
        .input("seed", trial.seed)
        .input("placement", Cell::Text(trial.placement.name().into()))
}

fn results(row: Row, trial: &Trial, measured: &Measured) -> Row {
    let meter = &measured.meter;
    let (gaps, seconds) = (meter.gaps(), trial.duration.as_secs_f64());
    let row = gaps.add_to(row.result("audits", meter.audits()), "gap").result("gap_longest_s", longest(&gaps));
    let row = row.result(
        "gaps_under_period",
        meter.share_of_gaps_under(trial.setting.period).map_or(Cell::Nothing, Cell::Share),
    );
    let row = Times::from_iter(meter.replication.iter().copied())
        .add_to(row, "replication")
        .result("never_replicated", meter.overdue(trial.duration / 2));
    let row = meter.captured.add_to(row, "captured", trial.setting.colluders >= trial.setting.replicas);
    let row = row.result("erased", meter.erasures.len() as u64).result("alerted", measured.alert_times().count());
    let row = measured.alert_times().add_to(measured.detection_times().add_to(row, "detection"), "alert");
    let row = row
        .result("other_alerts", measured.other_alerts.values().sum::<u64>())
        .result(
            "node_bytes_per_second",
            Cell::Bytes((meter.bytes as f64 / seconds / (trial.setting.peers + 1) as f64).round()),
        )
        .result("collector_bytes_per_second", Cell::Bytes((meter.collector_bytes as f64 / seconds).round()))
        .result("collector_statements_per_second", Cell::Number(meter.collector_statements as f64 / seconds));
    add_kinds(row, &measured.other_alerts)
}
