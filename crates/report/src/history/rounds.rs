//! When each log's history is inspected, and what follows from that.
//!
//! A **round** inspects a log's stale parts and carries out the orders that this gives. If anything was needy, another
//! round then sees whether it still is.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use custos_evidence::{Fleet, NodeId, Span};

use super::inspection::{Inspected, Inspection};
use super::journal::Change;
use super::lookups::Wish;
use super::orders::Orders;
use super::parts::Part;
use super::past::Past;
use super::rebuilding::Readers;
use crate::presence::Presence;
use crate::repairs::Attempt;
use crate::{Now, RangeState, Report};

/// The rest after a round doubles with each that brings nothing, up to so many periods.
const LONGEST_REST_IN_PERIODS: u32 = 360;
/// A new holder's receipts come with its notes. A round waits so many periods for those.
const PATIENCE_WITH_NOTES: u32 = 30;
/// History is inspected for what has expired so many times in an eighth of the retention.
const EXPIRY_ROUNDS_PER_SLACK: u32 = 16;

/// None of this is saved. After a start, the parts say what is left to do.
#[derive(Default)]
pub(crate) struct Rounds {
    /// As of the last poll.
    pub(crate) presence: Arc<Presence>,
    pub(super) logs: BTreeMap<NodeId, Round>,
    /// The logs that have stale parts take turns.
    turns: VecDeque<NodeId>,
    running: Option<Running>,
    pub(super) orders: Orders,
    pub(super) wishes: VecDeque<Wish>,
    pub(super) is_sampling: bool,
    pub(super) readers: Readers,
    /// The last block of each log that the writes under way take to history.
    pub(super) being_written: Vec<(NodeId, u64)>,
}

#[derive(Default)]
pub(super) struct Round {
    number: u64,
    /// `None` between rounds.
    needy_blocks: Option<u64>,
    needy_blocks_before: u64,
    /// How many rounds in a row have found no less to do.
    pub(super) fruitless: u32,
    /// Orders that are queued or under way.
    pub(super) orders: usize,
    /// When each new holder last ended one.
    pub(super) recipients: BTreeMap<NodeId, Duration>,
    rests_until: Duration,
    is_expiry_due: bool,
    next_expiry: Duration,
    /// Since when blocks have had no copy, and since when any have been short.
    pub(super) unheld_since: Option<Duration>,
    pub(super) short_since: Option<Duration>,
    /// They get the collector's own draw once they have had their alert.
    pub(super) holes: Vec<Span>,
}

struct Running {
    origin: NodeId,
    blocks: Span,
    /// Its file has got entries meanwhile.
    is_amended: bool,
    /// What it finds of these is out of date.
    overtaken: Option<Span>,
}

impl Rounds {
    pub(super) fn note_change(&mut self, origin: &NodeId, blocks: Span, overtakes: bool) {
        if let Some(running) = self.running.as_mut().filter(|running| running.origin == *origin) {
            running.is_amended = true;
            running.overtaken =
                crate::log::covering(running.overtaken, running.blocks.overlap(blocks).filter(|_| overtakes));
        }
    }

    pub(crate) fn forget(&mut self, origin: &NodeId) {
        self.logs.remove(origin);
    }

    /// There is new word of what has expired in this log.
    pub(crate) fn note_expiry(&mut self, origin: &NodeId) {
        self.logs.entry(origin.clone()).or_default().is_expiry_due = true;
    }
}

impl Report {
    pub(crate) fn review_history(&mut self, presence: &Presence, fleet: &Fleet, now: Now) {
        self.ledger.history.count_unwritten();
        self.review_rebuild(presence, fleet, now.monotonic);
        self.follow_holders(presence, fleet);
        self.archive_what_is_settled(presence, fleet);
        let logs = self.ledger.history.logs.iter().filter(|(_, past)| !past.parts.0.is_empty());
        self.rounds.turns.clear();
        for origin in Vec::from_iter(logs.map(|(origin, _)| origin.clone())) {
            self.review_round(&origin, presence, fleet, now.monotonic);
            self.review_complaints(&origin, presence, fleet, now);
        }
        // Or the first logs would have all the turns.
        let turns = self.rounds.turns.len();
        self.rounds.turns.rotate_left(if turns > 0 { self.spot_checks.random.usize(..turns) } else { 0 });
        self.review_orders();
    }

    /// Makes stale what rested on a holder that no longer counts, or on lower demands.
    pub(crate) fn follow_holders(&mut self, presence: &Presence, fleet: &Fleet) {
        let history = &mut self.ledger.history;
        let shifts = history.roll.follow(presence, fleet);
        for (origin, past) in &mut history.logs {
            let Some(all) = past.parts.span() else { continue };
            let demands = presence.demands(origin, fleet);
            let before = std::mem::replace(&mut past.demands, demands);
            let are_higher = before != [0; 4] && before.iter().zip(demands).any(|(before, now)| now > *before);
            let is_easier = shifts.has_any_returned || before != demands;
            let is_affected = |part: &Part| {
                part.holders.meets(&shifts.weakened)
                    || (are_higher && part.condition.state != RangeState::Expired)
                    || (is_easier && !part.condition.is_sound())
            };
            if past.parts.0.iter().any(is_affected) {
                past.make_stale(all, is_affected);
                self.rounds.note_change(origin, all, true);
            }
        }
    }

    fn review_round(&mut self, origin: &NodeId, presence: &Presence, fleet: &Fleet, now: Duration) {
        let Some(past) = self.ledger.history.logs.get_mut(origin) else { return };
        let is_inspected = self.rounds.running.as_ref().is_some_and(|running| running.origin == *origin);
        let round = self.rounds.logs.entry(origin.clone()).or_default();
        let period = fleet.parameters(&origin.name).period();
        let is_idle =
            |past: &Past, round: &Round| !is_inspected && round.orders == 0 && past.parts.first_due().is_none();

        let has_reported = |(holder, ended): (&NodeId, &Duration)| {
            self.fully_heard.get(&holder.name).is_some_and(|heard| *heard > *ended + period / 10)
                || now > *ended + period * PATIENCE_WITH_NOTES
        };
        if is_idle(past, round) && round.recipients.iter().all(has_reported) {
            round.end(period, now);
            if let Some(needy) =
                past.parts.span_where(|part| part.condition.is_needy).filter(|_| now >= round.rests_until)
            {
                past.make_stale(needy, |part| part.condition.is_needy);
            }
        }
        // Each of these could order again what has been ordered, so they wait for the end of a round.
        if round.needy_blocks.is_none() {
            let back = Vec::from_iter(past.owed.extract_if(.., |holder, _| !presence.excused.contains(holder)));
            back.into_iter().for_each(|(_, blocks)| past.make_stale(blocks, |_| true));
            let proven = Span::new(1, self.expiries.proven(origin));
            if let Some(proven) = proven.filter(|_| round.is_expiry_due && now >= round.next_expiry) {
                past.make_stale(proven, |part| part.condition.state != RangeState::Expired);
                let slack = fleet.roster().retention.slack().unwrap_or_default();
                round.next_expiry = now + period.max(slack / EXPIRY_ROUNDS_PER_SLACK);
                round.is_expiry_due = false;
            }
        }
        if past.parts.first_due().is_some() {
            self.rounds.turns.push_back(origin.clone());
        }
    }

    pub(super) fn next_inspection(&mut self, fleet: &Fleet, now: Now) -> Option<Box<Inspection>> {
        let history = &self.ledger.history;
        if self.rounds.running.is_some() || !self.rounds.orders.has_room() || !history.has_room() {
            return None;
        }
        let (origin, past, stale) = std::iter::from_fn(|| self.rounds.turns.pop_front()).find_map(|origin| {
            let past = history.logs.get(&origin)?;
            Some((origin, past, past.parts.first_due()?))
        })?;
        let (stretch, stretches) = (history.stretches.of(stale.first()), history.stretches);
        let last = match past.files.within(stretches.around(stale)).next() {
            Some(files) => stretches.blocks(if files.first() == stretch { stretch } else { files.first() - 1 })?.last(),
            None => stale.last(),
        };
        let blocks = Span::new(stale.first(), stale.last().min(last))?;
        let snapshot = history.snapshot(&origin, blocks)?;
        let round = self.rounds.logs.entry(origin.clone()).or_default();
        round.needy_blocks.get_or_insert(0);
        let attempt = Attempt { number: round.number, has_failed: round.fruitless > 0 };
        let presence = Arc::clone(&self.rounds.presence);
        let expiry = self.expiry_terms(&origin, &presence, fleet, now).filter(|terms| terms.proven >= blocks.first());
        self.rounds.running = Some(Running { origin, blocks, is_amended: false, overtaken: None });
        Some(Box::new(Inspection { snapshot, presence, expiry, attempt }))
    }

    pub fn handle_inspection(&mut self, found: Result<Inspected>, now: Now) {
        let Some(running) = self.rounds.running.take() else { return };
        // It stays stale, and has its next turn after the next poll.
        let Ok(found) = found.inspect_err(|error| tracing::warn!("cannot read the report's history: {error:#}")) else {
            return;
        };
        let Running { origin, blocks, .. } = &running;
        let stretches = self.ledger.history.stretches;
        let Some(past) = self.ledger.history.logs.get_mut(origin) else { return };
        let had_copies = |gap: &Span| past.parts.within(*gap).any(|part| part.condition.copies > 0);
        if found.unmentioned.iter().any(had_copies) {
            tracing::warn!("the history of {origin} is damaged at block {blocks}; reading the nodes' notes again");
            return self.rebuild_log(origin, *blocks);
        }
        let stretch = stretches.of(blocks.first());
        // The newest file may have got entries from memory meanwhile.
        let is_closed = past.parts.span().is_some_and(|all| stretches.of(all.last()) > stretch + 1);
        if let Some(frames) = found.shorter.filter(|_| is_closed && !running.is_amended) {
            self.ledger.history.unwritten_bytes += frames.len();
            past.replace_file(stretch, frames);
        }
        found.falling_dates.into_iter().for_each(|(earlier, later)| past.compare_dates(earlier, later));
        past.parts.replace(found.parts);
        running.overtaken.into_iter().for_each(|blocks| past.make_stale(blocks, |_| true));
        for (holder, blocks) in found.owed {
            past.owed.entry(holder).and_modify(|owed| *owed = owed.hull(blocks)).or_insert(blocks);
        }
        if past.parts.first_due().is_some() {
            self.rounds.turns.push_back(origin.clone());
        }
        let round = self.rounds.logs.entry(origin.clone()).or_default();
        round.needy_blocks = Some(round.needy_blocks.unwrap_or(0).saturating_add(found.needy_blocks));
        round.is_expiry_due |= found.is_waiting;
        round.holes = crate::alerts::merge([std::mem::take(&mut round.holes), found.holes].concat());
        round.orders += found.orders.len();
        self.rounds.orders.add(found.orders, *blocks, now.monotonic);
        self.expire_in_history(origin, *blocks, &found.expired);
    }

    fn expire_in_history(&mut self, origin: &NodeId, inspected: Span, expired: &[Span]) {
        let history = &mut self.ledger.history;
        let (Some(past), stretches) = (history.logs.get_mut(origin), history.stretches) else { return };
        let has_file = past.files.within(stretches.around(inspected)).next().is_some();
        for blocks in expired {
            match has_file {
                true => past.amend(stretches, *blocks, 0, &Change::Expire),
                false => past.fates.expire(*blocks),
            }
            past.last_expired = past.last_expired.max(blocks.last());
            self.expiries.note_change(origin);
        }
        let stretch = stretches.of(inspected.first());
        let is_over = |all: &Span| {
            past.parts.span().is_some_and(|archived| archived.last() >= all.last())
                && past.parts.within(*all).all(|part| part.condition.state == RangeState::Expired)
        };
        if let Some(all) = stretches.blocks(stretch).filter(|all| has_file && is_over(all)) {
            past.fates.expire(all);
            past.replace_file(stretch, Vec::new());
        }
        if past.parts.0.first().is_some_and(|first| first.condition.state == RangeState::Expired) {
            let last = past.parts.0.remove(0).blocks.last();
            Span::new(1, last).into_iter().for_each(|all| past.fates.expire(all));
            self.ledger.logs.get_mut(origin).into_iter().for_each(|log| log.holders.expire_archived_up_to(last));
        }
    }
}

impl Round {
    fn end(&mut self, period: Duration, now: Duration) {
        let Some(needy_blocks) = self.needy_blocks.take() else { return };
        let is_fruitless = needy_blocks > 0 && (1..=needy_blocks).contains(&self.needy_blocks_before);
        self.fruitless = if is_fruitless { self.fruitless + 1 } else { 0 };
        self.needy_blocks_before = needy_blocks;
        // With nothing to tell one round from the next, two collectors pick the same holders.
        self.number = if needy_blocks > 0 { self.number + 1 } else { 0 };
        let rest = if self.recipients.is_empty() || is_fruitless { 2u32.saturating_pow(self.fruitless) } else { 0 };
        self.rests_until = now + period * rest.min(LONGEST_REST_IN_PERIODS) / 2;
        self.recipients.clear();
    }

    pub(super) fn is_under_way(&self) -> bool {
        self.needy_blocks.is_some()
    }
}
