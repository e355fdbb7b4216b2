//! Getting blocks back to r copies when a holder is dead, revoked or leaving, or has lost them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use custos_evidence::encoding::encode;
use custos_evidence::note::Note;
use custos_evidence::repair::{MAX_BLOCKS, MAX_RUNS, Repair};
use custos_evidence::{Digest, Fleet, NodeId, Span};

use crate::holders::Holding;
use crate::log::Log;
use crate::{Now, Report, SpotCheck};

const REPAIRS_AT_ONCE: usize = 16;
/// One poll looks at no more ranges than this, so that a long history does not hold up the alerts.
const RANGES_PER_POLL: usize = 50_000;
/// A node that says it is leaving has to say so again within this time.
const LEAVING_LASTS: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Repairs {
    sweeps: BTreeMap<NodeId, Sweep>,
    leaving_until: BTreeMap<NodeId, Duration>,
    /// The nodes whose copies counted at the last poll.
    counted: BTreeSet<NodeId>,
    /// How far each log was beyond the reach of audits at one time, and that time.
    proposed: Option<(Duration, BTreeMap<NodeId, u64>)>,
    /// The same, once every auditor has sent its receipts from before that time.
    limits: BTreeMap<NodeId, u64>,
}

/// A pass over one log's ranges.
#[derive(Default)]
struct Sweep {
    /// Every block up to this one has its copies, or can never get any.
    sound: u64,
    /// Where this pass has come to.
    passed: u64,
    /// Each pass tries other nodes.
    passes: u64,
    is_running: bool,
    /// The last repair brought nothing. Its source may have signed for blocks that it does not have.
    has_failed: bool,
    rests_until: Duration,
}

/// Who is there, at one moment.
pub(crate) struct Presence {
    /// Auditors whose copies count. One that was down only for a while is among them.
    pub(crate) counted: BTreeSet<NodeId>,
    pub(crate) reachable: BTreeSet<NodeId>,
    pub(crate) leaving: BTreeSet<NodeId>,
}

impl Presence {
    pub(crate) fn wanted(&self, origin: &NodeId, fleet: &Fleet) -> usize {
        let is_auditor = fleet.node(&origin.name).is_some_and(|node| self.counted.contains(&node.id()));
        let wanted =
            (fleet.parameters(&origin.name).replicas as usize).min(self.counted.len() - usize::from(is_auditor));
        // With nobody to hold a block it is still short, so that its last holder cannot leave.
        wanted.max(1)
    }

    fn is_short(&self, origin: &NodeId, log: &Log, holding: &Holding, fleet: &Fleet) -> bool {
        let wanted = self.wanted(origin, fleet);
        let is_beyond_help = holding.written_off.is_some() && log.holders.names(holding).next().is_none();
        !is_beyond_help && log.holders.names(holding).filter(|holder| self.counted.contains(holder)).count() < wanted
    }

    /// Picks a source and a new holder. Two collectors with the same report pick the same, and so copy only once.
    fn pick(
        &self,
        origin: &NodeId,
        holders: &[&NodeId],
        sweep: &Sweep,
        block: u64,
        fleet: &Fleet,
    ) -> Option<[NodeId; 2]> {
        let digest = Digest::tagged("custos/repair", &encode(&(origin, block, sweep.passes)));
        let mut random = fastrand::Rng::with_seed(u64::from_be_bytes(*digest.0.first_chunk()?));
        let itself = fleet.node(&origin.name).map(|node| node.id()).filter(|it| self.reachable.contains(it));
        let mut sources: Vec<_> = holders.iter().copied().filter(|holder| self.reachable.contains(holder)).collect();
        sources.extend(itself.as_ref().filter(|_| sources.is_empty() || sweep.has_failed));
        let from = random.choice(sources)?;
        let is_free =
            |node: &&NodeId| self.reachable.contains(node) && node.name != origin.name && !holders.contains(node);
        Some([from.clone(), random.choice(self.counted.iter().filter(is_free).collect::<Vec<_>>())?.clone()])
    }
}

impl Sweep {
    /// Blocks above `limit` are still being given out by their origin, but a leaving holder does not wait for that.
    fn next(
        &mut self,
        origin: &NodeId,
        log: &Log,
        limit: u64,
        presence: &Presence,
        fleet: &Fleet,
        budget: &mut usize,
    ) -> Option<Repair> {
        let mut repair = None::<Repair>;
        for (blocks, holding) in Span::new(self.passed.max(self.sound) + 1, log.end(origin, fleet))
            .into_iter()
            .flat_map(|rest| log.holders.within(rest))
        {
            let Some(left) = budget.checked_sub(1) else { break };
            *budget = left;
            let holders: Vec<_> = log.holders.names(holding).collect();
            let last = if holders.iter().any(|it| presence.leaving.contains(it)) {
                blocks.last()
            } else {
                blocks.last().min(limit)
            };
            let is_short = presence.is_short(origin, log, holding, fleet);
            if !is_short && self.sound + 1 == blocks.first() {
                self.sound = blocks.last();
            }
            let Some(due) = Span::new(blocks.first(), last).filter(|_| is_short) else {
                self.passed = blocks.last();
                continue;
            };
            if repair.is_none() {
                let pair = presence.pick(origin, &holders, self, blocks.first(), fleet);
                repair = pair.map(|[from, to]| Repair { origin: origin.clone(), runs: Vec::new(), from, to });
            }
            let Some(repair) = &mut repair else {
                self.passed = blocks.last();
                continue;
            };
            let has_them = holders.contains(&&repair.from) || repair.from.name == origin.name;
            let room = MAX_BLOCKS - repair.runs.iter().map(|run| run.count()).sum::<u64>();
            let run = Span::new(due.first(), due.last().min(due.first() - 1 + room));
            let Some(run) = run.filter(|_| has_them && !holders.contains(&&repair.to) && repair.runs.len() < MAX_RUNS)
            else {
                break;
            };
            repair.runs.push(run);
            self.passed = run.last();
            if run != due {
                break;
            }
        }
        repair.filter(|repair| !repair.runs.is_empty())
    }
}

impl Repairs {
    /// After a holder has lost blocks from `first` on.
    pub(crate) fn look_again(&mut self, origin: &NodeId, first: u64) {
        self.sweeps.entry(origin.clone()).and_modify(|sweep| sweep.sound = sweep.sound.min(first - 1));
    }

    /// Whether every auditor has reported at some time since the start, or has been waited for long enough.
    pub(crate) fn has_stopped_waiting(&self) -> bool {
        !self.limits.is_empty()
    }

    /// After a change of the roster, which may have raised r.
    pub(crate) fn look_at_everything(&mut self) {
        self.sweeps.values_mut().for_each(|sweep| (sweep.sound, sweep.passed, sweep.rests_until) = Default::default());
    }
}

impl Report {
    /// `notes` are the new holder's receipts, and may be none. They also come the usual way, only later.
    pub fn handle_repair(&mut self, repair: &Repair, notes: Vec<Note>, fleet: &Fleet, now: Now) {
        let (has_failed, Repair { origin, from, runs, .. }) = (notes.is_empty(), repair);
        if let Some(run) = runs.first().filter(|_| has_failed && from.name != origin.name) {
            self.spot_checks.prefer(SpotCheck { holder: from.clone(), origin: origin.clone(), block: run.first() });
        }
        for note in notes {
            if let Note::Receipt { receipt, last } = note {
                let _ = self.take_receipt(&repair.to, receipt, last, fleet, now);
            }
        }
        self.repairs.sweeps.entry(origin.clone()).and_modify(|it| (it.is_running, it.has_failed) = (false, has_failed));
    }

    /// Has the node's replicas copied to others. Gives the number of logs that still need some of them.
    pub fn handle_leaving(&mut self, node: &NodeId, fleet: &Fleet, now: Now) -> u64 {
        self.repairs.leaving_until.insert(node.clone(), now.monotonic + LEAVING_LASTS);
        let presence = self.presence(fleet, now.monotonic);
        let needs_it = |(origin, log): &(&NodeId, &Log)| {
            let sound = self.repairs.sweeps.get(origin).map_or(0, |sweep| sweep.sound);
            // The node sees to its newest blocks itself.
            let end = if *origin == node { log.watermark() } else { log.end(origin, fleet) };
            let has = |it: &Holding| origin.name == node.name || log.holders.names(it).any(|holder| holder == node);
            let mut ranges = Span::new(sound + 1, end).into_iter().flat_map(|rest| log.holders.within(rest));
            ranges.any(|(_, it)| has(it) && presence.is_short(origin, log, it, fleet))
                || self.needs_expiry_of(node, origin, &presence, fleet)
        };
        self.ledger.logs.iter().filter(needs_it).count() as u64
    }

    pub(crate) fn poll_repairs(&mut self, presence: &Presence, fleet: &Fleet, now: Duration) -> Vec<Repair> {
        self.advance_limits(presence, fleet, now);
        let Repairs { sweeps, limits, .. } = &mut self.repairs;
        let (running, mut budget, mut repairs) =
            (sweeps.values().filter(|it| it.is_running).count(), RANGES_PER_POLL, Vec::new());
        for (origin, log) in
            self.ledger.logs.iter().filter(|(origin, _)| fleet.node(&origin.name).is_some_and(|it| it.role.logs()))
        {
            let sweep = sweeps.entry(origin.clone()).or_default();
            if sweep.is_running || now < sweep.rests_until || running + repairs.len() >= REPAIRS_AT_ONCE {
                continue;
            }
            let repair =
                sweep.next(origin, log, limits.get(origin).copied().unwrap_or(0), presence, fleet, &mut budget);
            sweep.is_running = repair.is_some();
            if repair.is_none() && budget > 0 {
                (sweep.passed, sweep.passes) = (0, sweep.passes + 1);
                sweep.rests_until = now + fleet.roster().parameters.period();
            }
            repairs.extend(repair);
        }
        repairs
    }

    pub(crate) fn presence(&mut self, fleet: &Fleet, now: Duration) -> Presence {
        self.repairs.leaving_until.retain(|_, until| now < *until);
        let leaving = self.repairs.leaving_until.keys().cloned().collect();
        let mut presence = Presence { counted: BTreeSet::new(), reachable: BTreeSet::new(), leaving };
        for node in fleet.active_nodes() {
            let (id, parameters) = (node.id(), fleet.parameters(&node.name));
            let liveness = self.liveness.get(&id);
            if liveness.is_some_and(|liveness| liveness.is_reachable()) {
                presence.reachable.insert(id.clone());
            }
            let is_gone = liveness.is_some_and(|liveness| liveness.is_gone(&parameters, now));
            if node.role.audits() && !is_gone && !presence.leaving.contains(&id) {
                presence.counted.insert(id);
            }
        }
        if presence.counted != self.repairs.counted {
            self.repairs.counted.clone_from(&presence.counted);
            self.repairs.look_at_everything();
        }
        presence
    }

    /// A receipt reaches the origin before it reaches a collector, and one that lost its report has none at first. So a
    /// block counts as short only when all auditors have reported since its origin stopped giving it out.
    fn advance_limits(&mut self, presence: &Presence, fleet: &Fleet, now: Duration) {
        let parameters = fleet.roster().parameters;
        let is_heard = |(at, _): &mut (Duration, _)| {
            let has_reported = |node: &NodeId| {
                self.fully_heard.get(&node.name).is_some_and(|heard| *heard > *at + parameters.period())
            };
            // One auditor that never reports must not keep every log from being repaired.
            presence.counted.iter().all(has_reported)
                || now > *at + crate::liveness::patience_with_the_silent(&parameters) * 3 + parameters.period() * 30
        };
        if let Some((_, limits)) = self.repairs.proposed.take_if(is_heard) {
            self.repairs.limits = limits;
        }
        self.repairs.proposed.get_or_insert_with(|| {
            let limit = |origin: &NodeId, log: &Log| {
                let is_gone =
                    |liveness: &crate::liveness::Liveness| liveness.is_gone(&fleet.parameters(&origin.name), now);
                let is_giving_out = fleet.active(origin).is_some() && !self.liveness.get(origin).is_some_and(is_gone);
                if is_giving_out { log.watermark() } else { log.end(origin, fleet) }
            };
            (now, self.ledger.logs.iter().map(|(origin, log)| (origin.clone(), limit(origin, log))).collect())
        });
    }
}
