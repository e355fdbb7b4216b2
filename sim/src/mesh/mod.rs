//! `custos-sim mesh`.

pub(crate) mod trial;

use std::time::Duration;

use anyhow::{Result, ensure};
use custos_evidence::roster::Parameters;
use trial::{Measured, Trial};

use crate::output::{Format, Progress};
use crate::plot::Measure;
use crate::row::{Cell, Row};
use crate::setting::{Flags, Setting};
use crate::statistics::Times;
use crate::sweep::{self, Share, Sweep, combine};
use crate::world::keys::Keys;

const MAX_PEERS: u64 = 10_000;
/// Each audit, and each node that hears of a reboot, leaves some kilobytes in memory until the run ends.
const MAX_AUDITS: f64 = 1_000_000.0;
const MAX_NODE_SECONDS: f64 = 50_000_000.0;

#[derive(clap::Args)]
#[command(after_help = sweep::HELP)]
pub(crate) struct Options {
    #[command(flatten)]
    flags: Flags,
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
    #[command(flatten)]
    format: Format,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let all = options.flags.settings()?.into_iter().map(Trial::new).collect();
    let all = combine(all, &options.duration.0, |it, duration| it.duration = duration)?;
    let all = combine(all, &options.latency.0, |it, latency| it.latency = latency)?;
    let all = combine(all, &options.loss.0, |it, loss| it.loss = loss)?;
    let all = combine(all, &options.churn.0, |it, churn| it.churn = churn)?;
    let all = combine(all, &options.downtime.0, |it, downtime| it.downtime = downtime)?;
    let all = combine(all, &options.erasures.0, |it, erasures| it.erasures = erasures)?;
    let all = sweep::possible(combine(all, &options.seed.0, |it, seed| it.seed = seed)?, check)?;

    let (mut keys, progress) = (None, Progress::new(all.iter().map(Trial::steps).sum()));
    let most = all.iter().map(|it| it.setting.peers + 1).max().unwrap_or(0) as usize;
    let measure = Measure { column: "replication_median_s", label: "Median time to r replicas (s)" };
    options.format.write(&all, inputs, measure, |trial, row| {
        let keys = match &mut keys {
            Some(keys) => keys,
            empty => empty.insert(Keys::new(most)?),
        };
        Ok(results(row, trial, &trial.run(keys, &progress)?))
    })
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
}

fn results(row: Row, trial: &Trial, measured: &Measured) -> Row {
    let meter = &measured.meter;
    let (gaps, seconds) = (meter.gaps(), trial.duration.as_secs_f64());
    let longest = |times: &Times| Cell::seconds((times.count() > 0).then_some(times.longest));
    let row = gaps.add_to(row.result("audits", meter.audits()), "gap").result("gap_longest_s", longest(&gaps));
    let row = row.result(
        "gaps_under_period",
        meter.share_of_gaps_under(trial.setting.period).map_or(Cell::Nothing, Cell::Share),
    );
    let row =
        meter.replication.add_to(row, "replication").result("never_replicated", meter.overdue(trial.duration / 2));
    let row = meter.captured.add_to(row, "captured", trial.setting.colluders >= trial.setting.replicas);
    let row = row.result("erased", meter.erasures.len() as u64).result("alerted", measured.alert_times().count());
    let row = measured.alert_times().add_to(measured.detection_times().add_to(row, "detection"), "alert");
    row.result("other_alerts", measured.other_alerts)
        .result(
            "node_bytes_per_second",
            Cell::Bytes((meter.bytes as f64 / seconds / (trial.setting.peers + 1) as f64).round()),
        )
        .result("collector_bytes_per_second", Cell::Bytes((meter.collector_bytes as f64 / seconds).round()))
        .result("collector_statements_per_second", Cell::Number(meter.collector_statements as f64 / seconds))
}
