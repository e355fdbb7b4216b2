//! The collector's host: its starts and crashes, the files of its report, and the alerts that people were told of.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::DerefMut;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use custos_evidence::block_key::ChainCache;
use custos_evidence::encoding::{decode, encode};
use custos_evidence::finding::Finding;
use custos_evidence::{Name, NodeId, PublicKey, SecretKey, Span};
use custos_protocol::machine::{Event, Job, JobResult};
use custos_protocol::{Limits, Machine};
use custos_report::{
    Alert, AlertState, Archive, Collector, CollectorHost, Joiner, Parting, Readiness, Report, RetiredHosts, SavedReport,
};

use super::driver::{Driven, Process};
use super::faults::Fault;
use super::{COLLECTOR, World};

pub(crate) struct CollectorSite {
    pub(super) process: Option<Process<Collector>>,
    key: SecretKey,
    equipment: Equipment,
    pub(crate) files: Files,
    /// The alerts of earlier runs, which people were told of even if the report was lost since.
    earlier_alerts: Vec<Alert>,
    /// Each alert as it was when it opened, with the true time.
    pub(crate) raised: Vec<Raised>,
    /// Logs have a history after a few ranges, as real ones do after minutes.
    pub(crate) has_small_memory: bool,
    runs: u64,
    reviews_seen: u64,
}

/// The alerts are saved at once, and the rest now and then.
#[derive(Default)]
pub(crate) struct Files {
    pub(crate) alerts: Option<Vec<u8>>,
    pub(crate) expiries: Option<Vec<u8>>,
    pub(crate) watches: Option<Vec<u8>>,
    pub(crate) placements: Option<Vec<u8>>,
    ledger: Option<Vec<u8>>,
    /// The number of the last writes to history.
    written: u64,
}

pub(crate) struct Raised {
    pub(crate) alert: Alert,
    pub(crate) at: Duration,
    /// What the report had against the node then.
    pub(crate) findings: Vec<Finding>,
}

struct Equipment {
    random: RefCell<fastrand::Rng>,
    cache: RefCell<ChainCache>,
    history: BTreeMap<(NodeId, u64), Vec<u8>>,
}

impl Archive for Equipment {
    fn read(&self, log: &NodeId, stretch: u64) -> Result<Vec<u8>> {
        Ok(self.history.get(&(log.clone(), stretch)).cloned().unwrap_or_default())
    }
}

impl CollectorHost for Equipment {
    fn nonce(&self) -> Result<[u8; 16]> {
        Ok(self.random.borrow_mut().u128(..).to_be_bytes())
    }

    fn cache_for(&self, _: &Name) -> Box<dyn DerefMut<Target = ChainCache> + '_> {
        Box::new(self.cache.borrow_mut())
    }

    fn archive(&self) -> &dyn Archive {
        self
    }

    fn admit(&self, _: &PublicKey, _: &Joiner) -> Result<Vec<u8>> {
        bail!("the simulated administrator gives out no tokens")
    }

    fn next_generation(&self, _: &PublicKey, _: &Name) -> Result<u32> {
        bail!("the simulated administrator gives out no tokens")
    }

    fn close(&self, _: &[(NodeId, Parting)]) -> Result<()> {
        bail!("the simulated fleet has no delegate")
    }

    fn retired_hosts(&self) -> Result<&dyn RetiredHosts> {
        bail!("the simulated fleet has no delegate")
    }
}

impl CollectorSite {
    pub(super) fn new(key: SecretKey) -> Self {
        let equipment = Equipment {
            random: RefCell::new(fastrand::Rng::with_seed(0)),
            cache: RefCell::default(),
            history: BTreeMap::new(),
        };
        Self {
            process: None,
            key,
            equipment,
            files: Files::default(),
            earlier_alerts: Vec::new(),
            raised: Vec::new(),
            has_small_memory: false,
            runs: 0,
            reviews_seen: 0,
        }
    }

    /// `None` while it is down.
    pub(crate) fn report(&self) -> Option<&Report> {
        Some(&self.process.as_ref()?.machine.member().report)
    }

    pub(crate) fn report_mut(&mut self) -> Option<&mut Report> {
        Some(&mut self.process.as_mut()?.machine.member_mut().report)
    }

    pub(super) fn readiness(&self) -> Option<Readiness> {
        Some(self.process.as_ref()?.machine.member().readiness())
    }

    pub(crate) fn findings_against(&self, node: &NodeId) -> Vec<Finding> {
        self.report().map(|report| report.whole_dossier(node).findings).unwrap_or_default()
    }

    pub(crate) fn save(&mut self) {
        let Some(report) = self.process.as_mut().map(|process| &mut process.machine.member_mut().report) else {
            return;
        };
        let writes = report.seal_writes();
        self.files.ledger = Some(encode(report.ledger()));
        self.files.expiries = Some(encode(report.expiries()));
        self.files.placements = Some(encode(report.placements()));
        self.files.watches = Some(encode(report.watches()));
        let Some(writes) = writes else { return };
        for (log, stretch, write) in writes.files {
            let file = self.equipment.history.entry((log, stretch)).or_default();
            if write.replaces {
                file.clear();
            }
            file.extend(write.frames);
        }
        self.files.written = writes.number;
        report.handle_written();
    }

    /// What the files of history hold.
    #[cfg(test)]
    pub(crate) fn history(&mut self) -> &mut BTreeMap<(NodeId, u64), Vec<u8>> {
        &mut self.equipment.history
    }

    #[cfg(test)]
    pub(crate) fn archive(&self) -> &dyn Archive {
        &self.equipment
    }

    pub(crate) fn lose_report(&mut self) {
        self.files = Files::default();
        self.equipment.history.clear();
    }

    pub(crate) fn alerts_ever(&mut self) -> Vec<Alert> {
        let mut alerts = self.earlier_alerts.clone();
        alerts.extend(self.report_mut().into_iter().flat_map(|report| report.alerts().all().cloned()));
        alerts
    }
}

impl World {
    pub(crate) fn start_collector(&mut self) -> Result<()> {
        let now = self.wall_clock(COLLECTOR);
        let site = &mut self.collector;
        let saved = SavedReport {
            alerts: site.files.alerts.as_deref().map(decode).transpose()?,
            expiries: site.files.expiries.as_deref().map(decode).transpose()?,
            watches: site.files.watches.as_deref().map(decode).transpose()?,
            placements: site.files.placements.as_deref().map(decode).transpose()?,
            ledger: site.files.ledger.as_deref().map(decode).transpose()?,
            is_of_release_0_1: false,
        };
        let must_save_ledger = saved.lacks_what_notes_gave(&self.roster.fleet);
        ensure!(saved.ledger.as_ref().is_none_or(|it| it.goes_with(site.files.written)), "the history is another's");
        let mut report = saved.restore(self.random.u64(..), &self.roster.fleet, now);
        if site.has_small_memory {
            report.shrink_history(16, 2);
        }
        if must_save_ledger {
            site.files.ledger = Some(encode(report.ledger()));
        }
        let collector = Collector::new(report, Arc::clone(&self.roster), site.key.clone());
        let limits = Limits { incoming_bytes: Limits::COLLECTOR.incoming_bytes, ..self.limits };
        site.runs += 1;
        site.process = Some(Process::new(Machine::new(collector, limits), site.runs));
        self.faults.end(Fault::Down, Some(COLLECTOR), self.now);
        self.pass_to_collector(Event::Tick);
        Ok(())
    }

    pub(crate) fn crash_collector(&mut self) {
        self.announce_alerts();
        let Some(mut process) = self.collector.process.take() else { return };
        let alerts = process.machine.member_mut().report.alerts();
        self.collector.earlier_alerts.extend(alerts.all().cloned());
        self.collector.files.alerts = Some(encode(alerts));
        self.faults.add(Fault::Down, Some(COLLECTOR), self.now, Duration::MAX);
        self.close_streams_of(COLLECTOR);
    }

    fn announce_alerts(&mut self) {
        for alert in self.collector.report_mut().map(|report| report.alerts().take_news()).unwrap_or_default() {
            let blocks: Vec<_> = alert.blocks.iter().map(Span::to_string).collect();
            let kind = if alert.state == AlertState::Open { alert.kind.name() } else { "resolved" };
            self.tell(kind, format!("alert {} on {}, block {blocks:?}: {}", alert.id, alert.node, alert.detail));
            if alert.state == AlertState::Open {
                let findings = self.collector.findings_against(&alert.node);
                self.collector.raised.push(Raised { alert, at: self.now, findings });
            }
        }
    }
}

impl Driven for Collector {
    fn process(world: &mut World, _: usize) -> Option<&mut Process<Self>> {
        world.collector.process.as_mut()
    }

    fn run_job(world: &mut World, _: usize, job: Job<Self>) -> Option<JobResult<Self>> {
        Some(job.run(&world.collector.equipment))
    }

    fn job_delay(world: &mut World, _: usize) -> Duration {
        Duration::from_micros(world.random.u64(..2000))
    }

    fn look_after(world: &mut World, _: usize) {
        let Some(reviews) = world.collector.process.as_ref().map(|it| it.machine.member().reviews()) else { return };
        if std::mem::replace(&mut world.collector.reviews_seen, reviews) != reviews {
            world.announce_alerts();
        }
    }
}
