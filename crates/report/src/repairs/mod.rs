//! Getting blocks to the holders that are owed them, and back to r copies when a holder is dead, revoked or leaving, or
//! has lost them.

mod choice;
mod sweep;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use custos_evidence::note::Note;
use custos_evidence::repair::Repair;
use custos_evidence::{Fleet, NodeId, Span};
use custos_protocol::machine::Limits;

pub(crate) use self::choice::{Attempt, Need};
use self::sweep::Sweep;
use crate::holders::Holding;
use crate::log::Log;
use crate::placement::Survey;
use crate::presence::Presence;
use crate::{Now, Report, SpotCheck};

const REPAIRS_AT_ONCE: usize = 16;
/// One poll looks at no more ranges than this, so that a long backlog does not hold up the alerts.
const RANGES_PER_POLL: usize = 50_000;
/// A node that says it is leaving has to say so again within this time.
const LEAVING_LASTS: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Repairs {
    logs: BTreeMap<NodeId, Mending>,
    /// The new holder of each repair that is under way.
    recipients: Vec<NodeId>,
    leaving_until: BTreeMap<NodeId, Duration>,
    /// The nodes whose copies counted at the last poll, and those that were excused.
    counted: BTreeSet<NodeId>,
    excused: BTreeSet<NodeId>,
    /// How far each log was beyond the reach of audits at one time, and that time.
    proposed: Option<(Duration, BTreeMap<NodeId, u64>)>,
    /// The same, once every auditor has sent its receipts from before that time.
    limits: BTreeMap<NodeId, u64>,
}

/// The repairs of one log, one at a time.
#[derive(Default)]
struct Mending {
    /// Over all blocks in memory.
    copies: Sweep,
    /// Over the blocks that are not placed yet. They have a deadline, so they go first.
    skips: Sweep,
    /// The origin has had its time to deliver the blocks up to this one.
    delivered: u64,
    /// The head at one moment, and that moment.
    delivering: Option<(Duration, u64)>,
    running: Option<Running>,
    /// The first block that once had its copies and lacks some, and since when no repair has brought it any.
    fruitless: Option<(u64, Duration)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Running {
    Copies,
    Skips,
}

impl Mending {
    fn sweep(&mut self, kind: Running) -> &mut Sweep {
        if kind == Running::Skips { &mut self.skips } else { &mut self.copies }
    }

    fn may_begin(&mut self, kind: Running, recipients: &[NodeId], now: Duration) -> bool {
        self.running.is_none() && now >= self.sweep(kind).rests_until && recipients.len() < REPAIRS_AT_ONCE
    }

    /// Puts the repair off if its new holder would refuse it as one too many, which would pass for a failure.
    fn begin(
        &mut self,
        kind: Running,
        repair: Repair,
        recipients: &mut Vec<NodeId>,
        of_history: &[NodeId],
    ) -> Option<Repair> {
        if recipients.iter().chain(of_history).filter(|it| **it == repair.to).count() >= Limits::NODE.repairs {
            self.sweep(kind).passed = repair.runs.first()?.first() - 1;
            return None;
        }
        recipients.push(repair.to.clone());
        self.running = Some(kind);
        Some(repair)
    }
}

impl Repairs {
    /// After a holder has lost blocks from `first` on, or they have got a lot.
    pub(crate) fn look_again(&mut self, origin: &NodeId, first: u64) {
        if let Some(Mending { copies, .. }) = self.logs.get_mut(origin) {
            copies.sound = copies.sound.min(first - 1);
        }
    }

    /// Whether every auditor has reported at some time since the start, or has been waited for long enough.
    pub(crate) fn has_stopped_waiting(&self) -> bool {
        !self.limits.is_empty()
    }

    /// The last block of the log whose receipts have all come.
    pub(crate) fn limit(&self, origin: &NodeId) -> u64 {
        self.limits.get(origin).copied().unwrap_or(0)
    }

    /// The block, if one has gone without repair for so long.
    pub(crate) fn stuck_at(&self, origin: &NodeId, patience: Duration, now: Duration) -> Option<u64> {
        let (block, since) = self.logs.get(origin)?.fruitless?;
        (now >= since + patience).then_some(block)
    }

    pub(crate) fn is_running(&self, origin: &NodeId) -> bool {
        self.logs.get(origin).is_some_and(|mending| mending.running.is_some())
    }

    pub(crate) fn forget(&mut self, origin: &NodeId) {
        self.logs.remove(origin);
    }

    /// The new holder of each repair that is under way.
    pub(crate) fn recipients(&self) -> &[NodeId] {
        &self.recipients
    }

    /// After a change of the roster, which may have raised r.
    pub(crate) fn look_at_everything(&mut self) {
        for Mending { copies, .. } in self.logs.values_mut() {
            copies.sound = 0;
            copies.begin_anew(Duration::ZERO);
        }
    }

    pub(crate) fn leaving(&mut self, now: Duration) -> BTreeSet<NodeId> {
        self.leaving_until.retain(|_, until| now < *until);
        self.leaving_until.keys().cloned().collect()
    }

    pub(crate) fn follow(&mut self, presence: &Presence) {
        if presence.counted != self.counted {
            self.counted.clone_from(&presence.counted);
            self.look_at_everything();
        }
        if presence.excused == self.excused {
            return;
        }
        self.excused.clone_from(&presence.excused);
        for Mending { copies, skips, .. } in self.logs.values_mut() {
            skips.passed_over.clear();
            for (_, lowest) in copies.passed_over.extract_if(.., |holder, _| !presence.excused.contains(holder)) {
                copies.sound = copies.sound.min(lowest - 1);
            }
        }
    }
}

impl Report {
    /// `notes` are the new holder's receipts, and may be none. They also come the usual way, only later.
    pub fn handle_repair(&mut self, repair: &Repair, notes: Vec<Note>, fleet: &Fleet, now: Now) {
        let Repair { origin, to, runs, .. } = repair;
        let mut has_failed = true;
        for note in notes {
            if let Note::Receipt { receipt, last } = note {
                let (of_log, blocks) = (receipt.unchecked().origin == *origin, receipt.unchecked().blocks);
                let was_ordered = of_log && runs.iter().any(|run| run.overlap(blocks).is_some());
                has_failed &= !(self.take_receipt(to, receipt, last, fleet, now).is_ok() && was_ordered);
            }
        }
        if has_failed {
            self.look_into_failure(repair, fleet, now);
        }
        let place = self.repairs.recipients.iter().position(|recipient| recipient == to);
        place.into_iter().for_each(|place| _ = self.repairs.recipients.swap_remove(place));
        let Some(mending) = self.repairs.logs.get_mut(origin) else { return };
        match mending.running.take() {
            Some(Running::Skips) => mending.skips.has_failed = has_failed,
            _ => {
                mending.copies.has_failed = has_failed;
                mending.fruitless.take_if(|(block, _)| !has_failed && runs.iter().any(|run| run.contains(*block)));
            }
        }
    }

    /// After a repair that has brought something, the log's next one need not wait for a poll.
    pub fn next_repair(&mut self, origin: &NodeId, fleet: &Fleet, now: Now) -> Option<Repair> {
        self.repairs.logs.get(origin).filter(|mending| !mending.copies.has_failed && mending.copies.passed > 0)?;
        // Blocks that are not placed yet have a deadline, and get their turn at the poll.
        let delivered = self.repairs.logs.get(origin)?.delivered;
        self.placements.judged(origin, fleet).is_none_or(|judged| judged >= delivered).then_some(())?;
        let presence = Arc::clone(&self.rounds.presence);
        self.mend_log(origin, &mut { RANGES_PER_POLL }, &presence, fleet, now.monotonic)
    }

    /// Either end may be the reason why a repair has brought nothing.
    pub(crate) fn look_into_failure(&mut self, Repair { origin, from, to, runs }: &Repair, fleet: &Fleet, now: Now) {
        if let Some(run) = runs.first().filter(|_| from.name != origin.name) {
            self.spot_checks.prefer(SpotCheck { holder: from.clone(), origin: origin.clone(), block: run.first() });
        }
        if fleet.lots_begin(origin).is_some() && fleet.has_seat(&to.name) {
            self.reach.suspect(to, origin, now.monotonic);
        }
    }

    /// Has the node's replicas copied to others. Gives the number of logs that still need some of them.
    pub fn handle_leaving(&mut self, node: &NodeId, fleet: &Fleet, now: Now) -> u64 {
        // It holds nobody's blocks, and waits for the copies of its own by itself.
        if fleet.is_ephemeral(&node.name) {
            return 0;
        }
        self.repairs.leaving_until.insert(node.clone(), now.monotonic + LEAVING_LASTS);
        let presence = self.presence(fleet, now.monotonic);
        self.follow_holders(&presence, fleet);
        let of_retired_hosts = u64::from(self.is_touring(&presence, fleet));
        let needs_it = |(origin, log): &(&NodeId, &Log)| {
            let survey = Survey::of(origin, log, &self.placements, &presence, fleet);
            let sound = self.repairs.logs.get(origin).map_or(0, |mending| mending.copies.sound);
            // The node sees to its newest blocks itself.
            let end = if *origin == node { log.watermark() } else { log.end(origin, fleet) };
            let has = |it: &Holding| origin.name == node.name || log.holders.names(it).any(|holder| holder == node);
            let mut ranges = Span::new(sound + 1, end).into_iter().flat_map(|rest| log.holders.within(rest));
            ranges.any(|(_, it)| has(it) && (survey.lacks_copies(it) || survey.lacks_sites(it)))
                || self.ledger.history.needs(origin, node)
                || self.needs_expiry_of(node, origin, &presence, fleet)
        };
        self.ledger.logs.iter().filter(needs_it).count() as u64 + of_retired_hosts
    }

    pub(crate) fn poll_repairs(&mut self, presence: &Presence, fleet: &Fleet, now: Duration) -> Vec<Repair> {
        self.advance_limits(presence, fleet, now);
        let mut repairs = self.mend_skips(presence, fleet, now);
        let mut budget = RANGES_PER_POLL;
        for origin in Vec::from_iter(self.ledger.logs.keys().cloned()) {
            repairs.extend(self.mend_log(&origin, &mut budget, presence, fleet, now));
        }
        repairs
    }

    /// It waits only for the holders concerned, so that one dead node does not keep the rest from their deadlines.
    fn mend_skips(&mut self, presence: &Presence, fleet: &Fleet, now: Duration) -> Vec<Repair> {
        let (mut budget, mut repairs) = (RANGES_PER_POLL, Vec::new());
        for (origin, log) in &self.ledger.logs {
            let Some(judged) = self.placements.judged(origin, fleet) else { continue };
            let parameters = fleet.parameters(&origin.name);
            let mending = self.repairs.logs.entry(origin.clone()).or_default();
            let has_had_time =
                |(since, _): &mut (Duration, u64)| now >= *since + parameters.period() + parameters.timeout();
            if let Some((_, head)) = mending.delivering.take_if(has_had_time) {
                mending.delivered = head;
            }
            mending.delivering.get_or_insert((now, log.end(origin, fleet)));
            if !mending.may_begin(Running::Skips, &self.repairs.recipients, now) {
                continue;
            }
            // Blocks with no lot are left to their origin, until it has had its alert.
            let survey = Survey::of(origin, log, &self.placements, presence, fleet);
            let pieces = Span::new(judged + 1, mending.delivered).into_iter().flat_map(|blocks| survey.pieces(blocks));
            let drawn = pieces.take(RANGES_PER_POLL).take_while(|piece| piece.has_a_lot());
            let Some(end) = drawn.last().map(|piece| piece.blocks.last()) else { continue };
            mending.skips.sound = judged;
            let repair = mending.skips.next(&survey, end, end, &mut budget);
            match repair.filter(|repair| self.fully_heard.contains_key(&repair.to.name)) {
                Some(repair) => repairs.extend(mending.begin(
                    Running::Skips,
                    repair,
                    &mut self.repairs.recipients,
                    self.rounds.recipients(),
                )),
                None => mending.skips.begin_anew(now + parameters.period() / 2),
            }
        }
        repairs
    }

    fn mend_log(
        &mut self,
        origin: &NodeId,
        budget: &mut usize,
        presence: &Presence,
        fleet: &Fleet,
        now: Duration,
    ) -> Option<Repair> {
        let log = self.ledger.logs.get(origin).filter(|_| fleet.node(&origin.name).is_some_and(|it| it.role.logs()))?;
        let once_settled = self.placements.once_settled(origin);
        let limit = self.repairs.limit(origin).max(once_settled);
        let mending = self.repairs.logs.entry(origin.clone()).or_default();
        if !mending.may_begin(Running::Copies, &self.repairs.recipients, now) {
            return None;
        }
        let survey = Survey::of(origin, log, &self.placements, presence, fleet);
        let end = log.end(origin, fleet);
        let repair = mending.copies.next(&survey, end, limit, budget);
        if repair.is_none() && *budget > 0 {
            let first_short = mending.copies.sound + 1;
            let since = mending.fruitless.filter(|(block, _)| first_short <= *block).map_or(now, |(_, since)| since);
            mending.fruitless = (first_short <= once_settled.min(end)).then_some((first_short, since));
            mending.copies.begin_anew(now + fleet.roster().parameters.period());
        }
        mending.begin(Running::Copies, repair?, &mut self.repairs.recipients, self.rounds.recipients())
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
