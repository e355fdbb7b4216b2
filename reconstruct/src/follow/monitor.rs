//! The follower's metrics and health.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use custos_client::follow::{LogStatus, Status};
use custos_host::cli::terminal::list;
use custos_host::monitoring::http::Monitored;
use custos_host::monitoring::metrics::Exposition;
use parking_lot::Mutex;

const STUCK_AFTER: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct Monitor {
    pub(super) logs: Arc<Mutex<Status>>,
    pub(super) counts: Mutex<Counts>,
    pub(super) output_trouble: Mutex<Option<String>>,
    pub(super) set_aside_file: OnceLock<PathBuf>,
    pub(super) is_stopping: AtomicBool,
}

#[derive(Default)]
pub(super) struct Counts {
    pub(super) records: u64,
    pub(super) blocks: u64,
    pub(super) gaps: u64,
    pub(super) drops: u64,
    pub(super) findings: u64,
    pub(super) set_aside: u64,
    pub(super) retries: u64,
    /// Misconduct, a gap that is not for expiry, a drop, or a refusal.
    pub(super) has_bad_news: bool,
}

impl Counts {
    pub(super) fn add(&mut self, more: Self) {
        self.records += more.records;
        self.blocks += more.blocks;
        self.gaps += more.gaps;
        self.drops += more.drops;
        self.findings += more.findings;
        self.set_aside += more.set_aside;
        self.has_bad_news |= more.has_bad_news;
    }
}

impl Monitored for Monitor {
    fn metrics(&self) -> Result<String> {
        let mut out = Exposition::new("custos_follow");
        out.gauge("healthy", "1 while /health says ok.", [("", self.troubles()?.is_empty().into())]);
        out.gauge(
            "output_failing",
            "1 while the follower waits for its destination or its disk.",
            [("", self.output_trouble.lock().is_some().into())],
        );
        let Counts { records, blocks, gaps, drops, findings, set_aside, retries, .. } = *self.counts.lock();
        out.counter("records", "Records that have been passed on.", [("", records)]);
        out.counter("blocks", "Blocks that have been passed on.", [("", blocks)]);
        out.counter("gaps", "Gaps that have been passed on.", [("", gaps)]);
        out.counter("drops", "Drops that have been passed on.", [("", drops)]);
        out.counter("findings", "Findings that have been passed on.", [("", findings)]);
        out.counter("set_aside", "Documents that the destination can never take.", [("", set_aside)]);
        out.counter("retries", "Tries at the destination that have failed.", [("", retries)]);
        let status = self.logs.lock();
        out.gauge("logs", "Logs that are being followed.", [("", status.logs.len() as u64)]);
        out.gauge("collector_reachable", "1 while a collector answers.", [("", status.has_collector.into())]);
        let by_node = |value: fn(&LogStatus) -> u64| {
            let mut sums = std::collections::BTreeMap::<&str, u64>::new();
            status.logs.iter().for_each(|(log, it)| *sums.entry(log.name.as_str()).or_default() += value(it));
            sums
        };
        out.labelled_by("node");
        out.gauge(
            "lag_blocks",
            "Blocks that the collectors know and that have not come yet.",
            by_node(|it| it.highest.saturating_sub(it.next.saturating_sub(1))),
        );
        out.gauge("open_gaps", "Gaps that may still fill.", by_node(|it| it.open_gaps as u64));
        out.finish()
    }

    fn troubles(&self) -> Result<Vec<String>> {
        let mut troubles = Vec::from_iter(self.output_trouble.lock().clone());
        let set_aside = self.set_aside_file.get().filter(|path| path.exists());
        troubles.extend(set_aside.map(|path| {
            format!("the destination has refused what is in {}; see to it, and move that file away", path.display())
        }));
        let status = self.logs.lock();
        troubles.extend(
            (!status.has_collector).then(|| "no collector answers, so a node could keep blocks back unnoticed".into()),
        );
        troubles.extend(
            status.logs.iter().filter_map(|(log, it)| Some(format!("{log}: {}", it.trouble.as_ref()?))).take(10),
        );
        let is_stuck = |status: &LogStatus| status.stuck_since.is_some_and(|since| since.elapsed() > STUCK_AFTER);
        let stuck = list(status.logs.iter().filter(|(_, it)| is_stuck(it)).map(|(log, _)| log), 20);
        troubles.extend(
            (!stuck.is_empty())
                .then(|| format!("no new block has come for five minutes, though there are some, of {stuck}")),
        );
        Ok(troubles)
    }
}
