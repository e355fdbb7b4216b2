//! N, f, r, w, T and µ, which every model takes.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::row::{Cell, Row};
use crate::sweep::{Amount, Share, Sweep, combine};

const MAX_PEERS: u64 = 1_000_000_000;
const MAX_REPLICAS: u64 = 1000;
const MAX_FANOUT: u64 = 1000;

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// N: the nodes other than the target
    #[arg(long, value_name = "N", default_value = "100")]
    peers: Sweep<u64>,
    /// f: how many of them help the intruder, as a count or as a share such as 10%, which is rounded down
    #[arg(long, value_name = "F", default_value = "10%")]
    colluders: Sweep<Amount>,
    /// r: the peers that keep each block
    #[arg(long, value_name = "R", default_value = "3")]
    replicas: Sweep<u64>,
    /// w: the peers that a node challenges in a round
    #[arg(long, value_name = "W", default_value = "4")]
    fanout: Sweep<u64>,
    /// T: the time between a node's rounds
    #[arg(long, value_name = "TIME", default_value = "10s")]
    period: Sweep<Duration>,
    /// µ: the wait for a response
    #[arg(long, value_name = "TIME", default_value = "3s")]
    timeout: Sweep<Duration>,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Setting {
    pub(crate) peers: u64,
    pub(crate) colluders: u64,
    /// If that is how they were given.
    pub(crate) colluding_share: Option<Share>,
    pub(crate) replicas: u64,
    pub(crate) fanout: u64,
    pub(crate) period: Duration,
    pub(crate) timeout: Duration,
}

impl Flags {
    pub(crate) fn settings(&self) -> Result<Vec<Setting>> {
        let all = combine(vec![Setting::default()], &self.peers.0, |it, peers| it.peers = peers)?;
        let all = combine(all, &self.colluders.0, Setting::set_colluders)?;
        let all = combine(all, &self.replicas.0, |it, replicas| it.replicas = replicas)?;
        let all = combine(all, &self.fanout.0, |it, fanout| it.fanout = fanout)?;
        let all = combine(all, &self.period.0, |it, period| it.period = period)?;
        combine(all, &self.timeout.0, |it, timeout| it.timeout = timeout)
    }
}

impl Setting {
    pub(crate) fn set_colluders(&mut self, amount: Amount) {
        self.colluders = amount.of(self.peers);
        self.colluding_share = if let Amount::Share(share) = amount { Some(share) } else { None };
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { peers, colluders, replicas, fanout, period, timeout, .. } = *self;
        ensure!((1..=MAX_PEERS).contains(&peers), "--peers (N = {peers}) must be from 1 to {MAX_PEERS}");
        ensure!(colluders <= peers, "--colluders (f = {colluders}) cannot exceed --peers (N = {peers})");
        for (flag, letter, value, limit) in
            [("replicas", 'r', replicas, MAX_REPLICAS), ("fanout", 'w', fanout, MAX_FANOUT)]
        {
            ensure!(value <= peers, "--{flag} ({letter} = {value}) cannot exceed --peers (N = {peers})");
            ensure!((1..=limit).contains(&value), "--{flag} ({letter} = {value}) must be from 1 to {limit}");
        }
        ensure!(timeout < period, "--timeout (µ = {timeout:?}) must be shorter than --period (T = {period:?})");
        Ok(())
    }

    /// The challenges that reach a node in a second.
    pub(crate) fn rate(&self) -> f64 {
        self.fanout as f64 / self.period.as_secs_f64()
    }

    pub(crate) fn honest_rate(&self) -> f64 {
        self.rate() * (self.peers - self.colluders) as f64 / self.peers as f64
    }

    /// How long a lot stays open on a busy host, in seconds.
    pub(crate) fn lot_time(&self) -> f64 {
        self.replicas as f64 / self.rate()
    }

    pub(crate) fn row(&self) -> Row {
        let row = Row::default().input("peers", self.peers);
        let row = match self.colluding_share {
            Some(share) => {
                row.result("colluders", self.colluders).input("colluding_share", Cell::Share(share.fraction()))
            }
            None => row
                .input("colluders", self.colluders)
                .result("colluding_share", Cell::Share(self.colluders as f64 / self.peers as f64)),
        };
        row.input("replicas", self.replicas)
            .input("fanout", self.fanout)
            .input("period_s", self.period)
            .input("timeout_s", self.timeout)
    }
}
