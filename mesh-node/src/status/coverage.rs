//! Looking at the sources every few seconds, for the machine to tell the collectors.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use custos_enclave::Gate;
use custos_evidence::Name;
use custos_protocol::coverage::{MAX_REPORTED_SOURCES, SourceFault, SourceState, SourcesReport};
use custos_protocol::node::Local;
use custos_sources::auditd::{KernelWatch, is_plugin_running, read_kernel_watch};
use custos_sources::{Input, gateway};

use crate::driver::running::RunningNode;
use crate::ingest::sources::Sources;

const BETWEEN_LOOKS: Duration = Duration::from_secs(2);

struct Watcher {
    node: Arc<RunningNode>,
    sources: Arc<Sources>,
    /// Each source's committed records, and when their number last rose.
    counts: BTreeMap<Name, (u64, Option<Instant>)>,
}

pub(crate) fn start(node: Arc<RunningNode>, sources: Arc<Sources>) -> Result<()> {
    let so_far = node.logger.enclave().progress()?.sources;
    let counts = so_far.into_iter().map(|(name, records)| (name, (records, None))).collect();
    let mut watcher = Watcher { node, sources, counts };
    let watch = move || {
        loop {
            watcher.look().into_iter().for_each(|report| watcher.node.machine.tell(Local::Sources(report)));
            std::thread::sleep(BETWEEN_LOOKS);
        }
    };
    Ok(std::thread::Builder::new().name("coverage".into()).spawn(watch).map(drop)?)
}

/// What keeps auditd's records from coming, and whether the kernel has rules.
pub(crate) fn look_at_auditing(spool: &Path) -> (Option<SourceFault>, Option<bool>) {
    match read_kernel_watch(spool) {
        _ if !is_plugin_running(spool) => (Some(SourceFault::NoPlugin), None),
        KernelWatch::Unknown => (None, None),
        KernelWatch::Ended => (Some(SourceFault::KernelUnwatched), None),
        KernelWatch::Starved => (Some(SourceFault::PluginStarved), None),
        KernelWatch::Says(kernel) => {
            let faults = [(!kernel.is_enabled, SourceFault::AuditingOff), (!kernel.has_auditd, SourceFault::NoAuditd)];
            (faults.into_iter().find(|(holds, _)| *holds).map(|(_, fault)| fault), Some(kernel.rules > 0))
        }
    }
}

impl Watcher {
    /// `None` during a stop or a reload, when the sources are not as configured.
    fn look(&mut self) -> Option<SourcesReport> {
        for (name, records) in self.node.logger.enclave().progress().ok()?.sources {
            let known = self.counts.entry(name).or_default();
            if known.0 != records {
                *known = (records, Some(Instant::now()));
            }
        }
        let state_of = |name: &Name| {
            let (records, rose) = self.counts.get(name).copied().unwrap_or_default();
            let idle_seconds = rose.map(|at| at.elapsed().as_secs());
            SourceState {
                name: name.clone(),
                is_configured: false,
                records,
                idle_seconds,
                fault: None,
                has_rules: None,
                violation_in: None,
            }
        };
        let mut states = BTreeMap::from_iter(
            self.counts.keys().filter(|it| !it.is_own_source()).map(|it| (it.clone(), state_of(it))),
        );
        for (input, status) in self.sources.inputs()? {
            let state = states.entry(status.source.clone()).or_insert_with(|| state_of(&status.source));
            state.is_configured = true;
            if input == Input::Auditd {
                (state.fault, state.has_rules) = look_at_auditing(self.sources.spool());
            }
            if matches!(input, Input::Gateway { .. }) {
                state.violation_in = gateway::last_violation(&self.node.logger.positions(&status.source, &input));
            }
            state.fault = state.fault.or(status.error.map(|_| SourceFault::Unreadable));
        }
        let mut sources = Vec::from_iter(states.into_values());
        sources.sort_by_key(|source| !source.is_configured);
        sources.truncate(MAX_REPORTED_SOURCES);
        Some(SourcesReport { boot: self.node.boot, sources })
    }
}
