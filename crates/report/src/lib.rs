//! The collector machine, and the Global State Report inside it: statements and results go in, and holders, alerts and
//! orders come out. There is no I/O and no clock here.

mod alerts;
mod collector;
mod expiries;
mod holders;
mod intake;
mod liveness;
mod log;
mod notices;
mod repairs;
mod spot_checks;
mod timeline;
mod vetting;
mod view;

use std::collections::BTreeMap;
use std::time::Duration;

use alerts::Incident;
pub use alerts::{Alert, AlertKind, AlertState, Alerts};
pub use collector::{Collector, CollectorHost, SavedReport};
use custos_evidence::block_key::ChainCache;
use custos_evidence::encoding::Version;
use custos_evidence::note::Cursor;
use custos_evidence::repair::Repair;
use custos_evidence::retention::Expiry;
use custos_evidence::roster::Node;
use custos_evidence::{Fleet, Name, NodeId, Timestamp};
pub use custos_protocol::Now;
use custos_protocol::retention::Clocks;
use custos_protocol::wire::Dossier;
pub use expiries::{Expiries, Watches};
use liveness::Liveness;
use log::{Log, Shortfall};
pub use notices::{MAX_SILENCES, Notices, Silence};
use repairs::Repairs;
use serde::{Deserialize, Serialize};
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
    cache: ChainCache,
    clocks: Clocks,
    expiries: Expiries,
    watches: Watches,
    /// For a log and a holder, the expiry up to which that holder's copies have stopped counting.
    withdrawn: BTreeMap<(NodeId, NodeId), u64>,
    /// Since when each node has been sending notes about a node that the roster does not have.
    stalled: BTreeMap<NodeId, Duration>,
    roster_revision: (u64, u64),
}

/// What the nodes' notes add up to. Each cursor is saved with the facts that it stands for, so after a crash the
/// nodes send exactly what an older copy lacks.
#[derive(Default, Serialize, Deserialize)]
pub struct Ledger {
    version: Version<1>,
    cursors: BTreeMap<NodeId, Cursor>,
    logs: BTreeMap<NodeId, Log>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Task {
    /// Ask the node for its head, and tell [`Report::handle_probe`].
    Probe(NodeId),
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
            cache: ChainCache::default(),
            clocks: Clocks::default(),
            expiries: Expiries::default(),
            watches: Watches::default(),
            withdrawn: BTreeMap::new(),
            stalled: BTreeMap::new(),
            roster_revision: (0, 0),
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

    /// Nothing counts twice when it comes again.
    pub fn ask_for_all_notes_again(&mut self) {
        self.ledger.cursors.clear();
    }

    pub fn cursor(&self, node: &NodeId) -> Cursor {
        self.ledger.cursors.get(node).copied().unwrap_or_default()
    }

    pub fn dossier(&self, node: &NodeId) -> Dossier {
        let log = self.ledger.logs.get(node);
        log.map(|log| Dossier::new(log.highest().cloned(), log.evidence().cloned())).unwrap_or_default()
    }

    /// Raises and resolves what depends on time, and says what to ask of the nodes.
    pub fn poll(&mut self, fleet: &Fleet, now: Now) -> Vec<Task> {
        if std::mem::replace(&mut self.roster_revision, fleet.revision()) != fleet.revision() {
            self.ledger.logs.values_mut().for_each(Log::recount);
            self.repairs.look_at_everything();
            for departed in self.liveness.extract_if(.., |node, _| fleet.active(node).is_none()) {
                // What is known to be lost stays open. These would never end, since nobody looks at the node again.
                for kind in [AlertKind::Unresponsive, AlertKind::UnderReplicated] {
                    self.alerts.resolve(&departed.0, kind, now.wall);
                }
            }
        }
        let mut tasks = Vec::new();
        for node in fleet.active_nodes() {
            if self.review_liveness(node, fleet, now) {
                tasks.push(Task::Probe(node.id()));
            }
            if node.role.logs() {
                self.review_replication(node, fleet, now);
            }
        }
        tasks.extend(self.spot_checks.poll(&self.ledger.logs, fleet, now.monotonic).into_iter().map(Task::SpotCheck));
        let presence = self.presence(fleet, now.monotonic);
        tasks.extend(self.poll_expiries(&presence, fleet, now));
        tasks.extend(self.poll_repairs(&presence, fleet, now.monotonic).into_iter().map(Task::Repair));
        tasks
    }

    /// Says whether to probe the node.
    fn review_liveness(&mut self, node: &Node, fleet: &Fleet, now: Now) -> bool {
        let (id, parameters) = (node.id(), fleet.parameters(&node.name));
        let highest = self.ledger.logs.get(&id).and_then(Log::highest).map(|highest| highest.unchecked());
        let liveness = self.liveness.entry(id.clone()).or_insert_with(|| Liveness::new(now.monotonic));
        liveness.follow(highest, &parameters, now.monotonic);
        match liveness.judge(&parameters, now.monotonic) {
            liveness::Verdict::Silent { detail, reporters } => {
                self.alerts.raise_condition(&id, AlertKind::Unresponsive, None, detail, reporters, now.wall);
            }
            liveness::Verdict::Alive => self.alerts.resolve(&id, AlertKind::Unresponsive, now.wall),
            liveness::Verdict::Unknown => {}
        }
        liveness.begin_probe(&parameters, now.monotonic)
    }

    fn review_replication(&mut self, node: &Node, fleet: &Fleet, now: Now) {
        let (id, parameters, replicas) = (node.id(), fleet.parameters(&node.name), fleet.replicas_for(&node.name));
        let Some(log) = self.ledger.logs.get_mut(&id) else { return };
        // Ten times as long as r audits take on average, so that chance alone raises nothing.
        let patience = patience_with_copies(parameters.period(), parameters.replicas.into(), parameters.fanout.into());
        // Added to the wait and not begun anew with each stop, or stopping again and again would hide a loss for good.
        let is_stopped = self.liveness.get(&id).is_some_and(|liveness| liveness.is_stopped(&parameters, now.monotonic));
        let grace = if is_stopped { parameters.shutdown_grace() } else { Duration::ZERO };
        let Some(mut shortfall) = log.review(replicas, fleet, patience + grace, now.monotonic) else {
            if log.has_caught_up() {
                self.alerts.resolve(&id, AlertKind::Missing, now.wall);
                self.alerts.resolve(&id, AlertKind::UnderReplicated, now.wall);
            }
            return;
        };
        // An auditor that is cut off may hold the blocks, and their receipts with them.
        let has_reported = |auditor| self.fully_heard.get(auditor).is_some_and(|at| *at > shortfall.since);
        if !fleet.auditors_of(&node.name).all(has_reported) {
            shortfall.too_few_copies = log::covering(shortfall.too_few_copies, shortfall.unaccounted.take());
        }
        let Shortfall { unaccounted, too_few_copies, uncommitted_records: records, .. } = shortfall;
        let missing = unaccounted.map(|_| "it counts blocks as replicated that no auditor reports holding".into());
        let short = too_few_copies
            .map(|_| format!("blocks have had fewer than {replicas} known copies for over {}s", patience.as_secs()));
        let stuck = (records > 0)
            .then(|| format!("it has taken {records} records and does not commit them; is its disk full?"));
        for (kind, blocks, detail) in
            [(AlertKind::Missing, unaccounted, missing), (AlertKind::UnderReplicated, too_few_copies, stuck.or(short))]
        {
            match detail {
                Some(detail) => self.alerts.raise_condition(&id, kind, blocks, detail, Vec::new(), now.wall),
                None => self.alerts.resolve(&id, kind, now.wall),
            }
        }
    }
}

/// How long blocks may stay short of copies before that is reported.
pub fn patience_with_copies(period: Duration, replicas: u64, fanout: u64) -> Duration {
    (period * (10 * replicas / fanout).max(10) as u32).max(Duration::from_secs(10))
}
