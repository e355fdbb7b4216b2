//! The archiver's metrics and health.

use std::time::{Duration, Instant};

use anyhow::Result;
use custos_evidence::Timestamp;
use custos_host::cli::terminal::rounded;
use custos_host::monitoring::http::Monitored;
use custos_host::monitoring::metrics::Exposition;
use parking_lot::Mutex;

/// Beyond two intervals.
const OVERDUE_AFTER: Duration = Duration::from_secs(600);

pub(super) struct Monitor {
    every: Duration,
    figures: Mutex<Figures>,
}

#[derive(Default, Clone)]
struct Figures {
    last_run: u64,
    blocks: u64,
    bytes: u64,
    losses: u64,
    logs_with_gaps: usize,
    is_locked: Option<bool>,
    /// Of the last round.
    troubles: Vec<String>,
    last_end: Option<Instant>,
    last_success: Option<Timestamp>,
}

impl Monitor {
    pub(super) fn new(every: Duration) -> Self {
        Self { every, figures: Mutex::new(Figures { last_end: Some(Instant::now()), ..Figures::default() }) }
    }

    pub(super) fn add_run(&self, run: u64, blocks: u64, bytes: u64, logs_with_gaps: usize) {
        let mut figures = self.figures.lock();
        figures.last_run = run;
        figures.blocks += blocks;
        figures.bytes += bytes;
        figures.logs_with_gaps = logs_with_gaps;
    }

    pub(super) fn add_losses(&self, count: u64) {
        self.figures.lock().losses += count;
    }

    /// Says whether it is news that objects are not locked.
    pub(super) fn set_locked(&self, is_locked: Option<bool>) -> bool {
        std::mem::replace(&mut self.figures.lock().is_locked, is_locked) != is_locked && is_locked == Some(false)
    }

    /// Says whether there are new troubles.
    pub(super) fn end_round(&self, troubles: Vec<String>) -> bool {
        let mut figures = self.figures.lock();
        figures.last_end = Some(Instant::now());
        figures.last_success = troubles.is_empty().then(custos_host::now).or(figures.last_success);
        let is_news = !troubles.is_empty() && troubles != figures.troubles;
        figures.troubles = troubles;
        is_news
    }

    pub(super) fn last_run(&self) -> u64 {
        self.figures.lock().last_run
    }
}

impl Monitored for Monitor {
    fn metrics(&self) -> Result<String> {
        let Figures { last_run, blocks, bytes, losses, logs_with_gaps, is_locked, last_success, .. } =
            self.figures.lock().clone();
        let mut out = Exposition::new("custos_archive");
        out.gauge("healthy", "1 while /health says ok.", [("", self.troubles()?.is_empty().into())]);
        out.gauge("last_run", "The number of the archive's last run.", [("", last_run)]);
        out.gauge(
            "last_success_timestamp_seconds",
            "When a round last ended with no trouble. Absent until one has.",
            last_success.map(|time| ("", time.0 / 1_000_000)),
        );
        out.counter("blocks", "Blocks that have been archived.", [("", blocks)]);
        out.counter("written_bytes", "Bytes that have been written.", [("", bytes)]);
        out.counter("losses", "Gaps that have been given up, and logs that have forked.", [("", losses)]);
        out.gauge("logs_with_gaps", "Logs with gaps that may still fill.", [("", logs_with_gaps as u64)]);
        out.gauge(
            "locked",
            "1 if the bucket has locked the last run. Absent if that is not known.",
            is_locked.map(|it| ("", it.into())),
        );
        out.finish()
    }

    fn troubles(&self) -> Result<Vec<String>> {
        let Figures { mut troubles, last_end, .. } = self.figures.lock().clone();
        troubles.truncate(10);
        let overdue = last_end.map(|end| end.elapsed()).filter(|since| *since > self.every * 2 + OVERDUE_AFTER);
        troubles.extend(overdue.map(|since| format!("no round has ended for {}", rounded(since))));
        Ok(troubles)
    }
}
