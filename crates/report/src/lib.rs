//! The collector machine, and the Global State Report inside it: statements and results go in, and holders, alerts and
//! orders come out. There is no I/O and no clock here.

mod alerts;
mod collector;
mod coverage;
mod encryption;
mod expiries;
mod history;
mod holders;
mod hosts;
mod intake;
mod ledger;
mod liveness;
mod log;
mod notices;
mod placement;
mod presence;
mod reach;
mod repairs;
mod runs;
mod shortfalls;
mod spot_checks;
mod timeline;
mod tips;
mod vetting;
mod view;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use alerts::Incident;
pub use alerts::{Alert, AlertKind, AlertState, Alerts};
pub use collector::{Collector, CollectorHost, Joiner, Readiness, SavedReport};
pub use coverage::{Failure, SourceView};
use custos_evidence::block_key::ChainCache;
use custos_evidence::finding::Finding;
use custos_evidence::note::Cursor;
use custos_evidence::repair::Repair;
use custos_evidence::retention::Expiry;
use custos_evidence::roster::Node;
use custos_evidence::{Fleet, Name, NodeId, Timestamp};
pub use custos_protocol::Now;
use custos_protocol::retention::Clocks;
use custos_protocol::wire::Dossier;
pub use expiries::{Expiries, Watches};
use history::Rounds;
pub use history::{
    Archive, CloserLook, HistoryTask, HoldersLookup, Inspected, Inspection, RepairProgress, Sample, Sampled, Write,
    Writes, intact_length, shortened,
};
pub use hosts::{Parting, Retired, RetiredHosts};
pub use ledger::Ledger;
use liveness::Liveness;
use log::Log;
pub use notices::{MAX_SILENCES, Notices, Silence};
pub use placement::Placements;
use reach::Reach;
use repairs::Repairs;
pub use shortfalls::patience_with_copies;
use spot_checks::SpotChecks;
pub use spot_checks::{SpotCheck, SpotCheckResult};
pub use timeline::{TIMELINE_CELLS, timeline_span};
pub use view::{Glance, NodeView, RangeState, RangeView};

/// How the machine names the failure when a node has sent something that does not count.
pub const REFUSED_STATEMENT: &str = "a statement";

/// Pass it what arrives with the `handle_*` methods, and call [`Report::poll`] a few times in each period.
pub struct Report {
    ledger: Ledger,
    alerts: Alerts,
    liveness: BTreeMap<NodeId, Liveness>,
    /// When each node last had no more notes to send.
    fully_heard: BTreeMap<Name, Duration>,
    spot_checks: SpotChecks,
    repairs: Repairs,
    rounds: Rounds,
    placements: Placements,
    reach: Reach,
    cache: ChainCache,
    clocks: Clocks,
    expiries: Expiries,
    watches: Watches,
    /// For a log and a holder, the expiry up to which that holder's copies have stopped counting.
    withdrawn: BTreeMap<(NodeId, NodeId), u64>,
    /// Since when each node has been sending notes about a node that the roster does not have.
    stalled: BTreeMap<NodeId, Duration>,
    /// Of the roster and of the terms, at the last poll.
    revisions: [Option<(u64, u64)>; 2],
    /// A host with a pass may replace one, and no revision shows that.
    auditor_count: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Task {
    /// Ask the node for its head, and tell [`Report::handle_probe`].
    Probe(NodeId),
    /// Dial the holder anew, and tell [`Report::handle_dial`].
    Dial(NodeId),
    /// Ask whether the holder has room for that log, and tell [`Report::handle_room`].
    AskForRoom { holder: NodeId, origin: NodeId },
    /// Ask the holder for the block, and tell [`Report::handle_spot_check`].
    SpotCheck(SpotCheck),
    /// Order the new holder to copy the blocks, and tell [`Report::handle_repair`].
    Repair(Repair),
    /// Ask the node to keep this proof. It comes back with its notes.
    HandOn(NodeId, Box<Expiry>),
}

impl Report {
    pub fn new(ledger: Ledger, alerts: Alerts, seed: u64) -> Self {
        Self {
            ledger,
            alerts,
            liveness: BTreeMap::new(),
            fully_heard: BTreeMap::new(),
            spot_checks: SpotChecks::new(seed),
            repairs: Repairs::default(),
            rounds: Rounds::default(),
            placements: Placements::default(),
            reach: Reach::default(),
            cache: ChainCache::default(),
            clocks: Clocks::default(),
            expiries: Expiries::default(),
            watches: Watches::default(),
            withdrawn: BTreeMap::new(),
            stalled: BTreeMap::new(),
            revisions: [None; 2],
            auditor_count: 0,
        }
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn expiries(&self) -> &Expiries {
        &self.expiries
    }

    pub fn watches(&self) -> &Watches {
        &self.watches
    }

    pub fn placements(&self) -> &Placements {
        &self.placements
    }

    /// Takes what was saved with the ledger.
    pub fn restore_expiries(&mut self, expiries: Expiries, watches: Watches) {
        self.expiries = expiries;
        self.watches = watches;
        self.ledger.logs.iter().for_each(|(origin, log)| self.watches.adopt(origin, log.last_audit));
    }

    pub fn alerts(&mut self) -> &mut Alerts {
        &mut self.alerts
    }

    /// After a loss of the alerts: raises each finding that the ledger has evidence of, unless it has its alert.
    pub fn raise_findings_again(&mut self, fleet: &Fleet, now: Timestamp) {
        for finding in self.ledger.logs.values().flat_map(Log::evidence) {
            let Ok(proven) = finding.verify(fleet, &mut self.cache) else { continue };
            let incident = finding.forked_boots().map_or(Incident::Blocks(proven.kind, proven.blocks), Incident::Fork);
            self.alerts.raise_incident(incident, proven, None, now);
        }
    }

    pub fn cursor(&self, node: &NodeId) -> Cursor {
        self.ledger.cursors.get(node).copied().unwrap_or_default()
    }

    /// As a reader of release 0.1 can decode it.
    pub fn dossier(&self, node: &NodeId) -> Dossier {
        let mut dossier = self.whole_dossier(node);
        dossier.findings.retain(|finding| !matches!(finding, Finding::BadBody { .. }));
        dossier
    }

    pub fn whole_dossier(&self, node: &NodeId) -> Dossier {
        let log = self.ledger.logs.get(node);
        log.map(|log| Dossier::new(log.highest().cloned(), log.evidence().cloned())).unwrap_or_default()
    }

    /// Raises and resolves what depends on time, and says what to ask of the nodes.
    pub fn poll(&mut self, fleet: &Fleet, now: Now) -> Vec<Task> {
        let revisions = [Some(fleet.revision()), fleet.terms_revision()];
        // What becomes of their alerts is decided when their closing is judged.
        self.liveness.retain(|node, _| fleet.host(&node.name).is_none() || fleet.active(node).is_some());
        let has_other_auditors =
            std::mem::replace(&mut self.auditor_count, fleet.auditor_count()) != fleet.auditor_count();
        if std::mem::replace(&mut self.revisions, revisions) != revisions || has_other_auditors {
            for former_holder in self.reach.forget_departed(fleet) {
                self.alerts.resolve(&former_holder, AlertKind::Unreachable, now.wall);
                self.alerts.resolve(&former_holder, AlertKind::ReplicaLost, now.wall);
            }
            self.ledger.logs.values_mut().for_each(Log::recount);
            self.repairs.look_at_everything();
            for departed in self.liveness.extract_if(.., |node, _| fleet.active(node).is_none()) {
                // What is known to be lost stays open. These would never end, since nobody looks at the node again.
                for kind in [AlertKind::Unresponsive, AlertKind::Unreachable, AlertKind::ReplicaLost] {
                    self.alerts.resolve(&departed.0, kind, now.wall);
                }
                self.ledger.logs.get_mut(&departed.0).into_iter().for_each(|log| log.second_look = Default::default());
            }
        }
        let mut tasks = Vec::new();
        for node in fleet.active_nodes() {
            if self.review_liveness(node, fleet, now) {
                tasks.push(Task::Probe(node.id()));
            }
            if node.role.audits() {
                self.review_reach(node, fleet, now.monotonic, &mut tasks);
            }
        }
        self.review_coverage(fleet, now);
        let presence = self.presence(fleet, now.monotonic);
        self.review_placements(&presence, fleet);
        for node in fleet.active_nodes().filter(|node| node.role.logs()) {
            self.review_replication(node, &presence, fleet, now);
        }
        self.review_closed_logs(&presence, fleet, now);
        tasks.extend(self.poll_spot_checks(fleet, now.monotonic).into_iter().map(Task::SpotCheck));
        tasks.extend(self.poll_expiries(&presence, fleet, now));
        tasks.extend(self.poll_repairs(&presence, fleet, now.monotonic).into_iter().map(Task::Repair));
        self.review_history(&presence, fleet, now);
        self.rounds.presence = Arc::new(presence);
        tasks
    }

    /// Says whether to probe the node.
    fn review_liveness(&mut self, node: &Node, fleet: &Fleet, now: Now) -> bool {
        let (id, parameters) = (node.id(), fleet.parameters(&node.name));
        let highest = self.ledger.logs.get(&id).and_then(Log::highest).map(|highest| highest.unchecked());
        let liveness = self.liveness.entry(id.clone()).or_insert_with(|| Liveness::new(now.monotonic));
        liveness.follow(highest, &parameters, now.monotonic);
        let verdict = liveness.judge(&parameters, now.monotonic);
        let is_probe_due = liveness.begin_probe(&parameters, now.monotonic);
        match verdict {
            liveness::Verdict::Silent { .. } if self.has_parted_cleanly(&id, fleet) => {}
            liveness::Verdict::Silent { detail, reporters } => {
                self.alerts.raise_condition(&id, AlertKind::Unresponsive, None, detail, reporters, now.wall);
            }
            liveness::Verdict::Alive => self.alerts.resolve(&id, AlertKind::Unresponsive, now.wall),
            liveness::Verdict::Unknown => {}
        }
        is_probe_due
    }
}
