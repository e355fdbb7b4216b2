//! The orders of repair that inspections have given, from their queue to their end.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use custos_evidence::note::Note;
use custos_evidence::repair::Repair;
use custos_evidence::{Fleet, NodeId, Span};
use custos_protocol::machine::Limits;
use serde::{Deserialize, Serialize};

use crate::{Now, Report};

/// Inspections wait while there are more.
const MAX_QUEUED: usize = 8192;
const MAX_RUNNING: usize = 1024;
/// One of a holder's places is left for blocks that have a deadline.
const RUNNING_AT_A_HOLDER: usize = Limits::NODE.repairs - 1;

#[derive(Default)]
pub(crate) struct Orders {
    /// By their new holder.
    queues: BTreeMap<NodeId, VecDeque<Repair>>,
    queued: usize,
    /// The new holder of each.
    running: Vec<NodeId>,
    /// The holders that may be able to begin one.
    to_look_at: BTreeSet<NodeId>,
    tally: Option<Tally>,
}

/// Since repair last had nothing to do.
struct Tally {
    began: Duration,
    inspected: u64,
    ordered: u64,
    ended: u64,
    copied: u64,
}

/// How far the repair of history has come, in blocks.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct RepairProgress {
    pub copied_blocks: u64,
    /// Those that are ordered, and as many in the rest of history as it has had so far.
    pub remaining_blocks: u64,
    /// `None` until some have been copied.
    pub remaining_seconds: Option<u64>,
}

impl Orders {
    pub(super) fn has_room(&self) -> bool {
        self.queued < MAX_QUEUED
    }

    pub(super) fn add(&mut self, orders: Vec<Repair>, inspected: Span, now: Duration) {
        let tally = self.tally.get_or_insert(Tally { began: now, inspected: 0, ordered: 0, ended: 0, copied: 0 });
        tally.inspected = tally.inspected.saturating_add(inspected.count());
        for order in orders {
            tally.ordered += order.block_count();
            self.queued += 1;
            self.to_look_at.insert(order.to.clone());
            self.queues.entry(order.to.clone()).or_default().push_back(order);
        }
    }
}

impl super::Rounds {
    /// The new holder of each order that is under way.
    pub(crate) fn recipients(&self) -> &[NodeId] {
        &self.orders.running
    }

    fn end_order(&mut self, order: &Repair, copied: u64) {
        if let Some(tally) = &mut self.orders.tally {
            tally.ended += order.block_count();
            tally.copied += copied;
        }
        self.logs.entry(order.origin.clone()).and_modify(|round| round.orders -= 1);
    }
}

impl Report {
    pub(super) fn review_orders(&mut self) {
        let orders = &mut self.rounds.orders;
        orders.queues.retain(|_, queue| !queue.is_empty());
        orders.to_look_at.extend(orders.queues.keys().cloned());
        if !self.rounds.logs.values().any(|round| round.is_under_way()) && self.ledger.history.stale_blocks(true) == 0 {
            orders.tally = None;
        }
    }

    pub(super) fn next_orders(&mut self) -> Vec<Repair> {
        let mut begun = Vec::new();
        while self.rounds.orders.running.len() < MAX_RUNNING
            && let Some(to) = self.rounds.orders.to_look_at.pop_first()
        {
            let mut running =
                self.rounds.orders.running.iter().chain(self.repairs.recipients()).filter(|it| **it == to).count();
            while running < RUNNING_AT_A_HOLDER
                && let Some(order) = self.rounds.orders.queues.get_mut(&to).and_then(VecDeque::pop_front)
            {
                self.rounds.orders.queued -= 1;
                let presence = &self.rounds.presence;
                if presence.takes_copies(&to) && presence.reachable.contains(&order.from) {
                    running += 1;
                    self.rounds.orders.running.push(to.clone());
                    begun.push(order);
                } else {
                    self.rounds.end_order(&order, 0);
                }
            }
        }
        begun
    }

    /// The receipts only say how far it has come. They count when they come with the holder's notes.
    pub fn handle_old_repair(&mut self, order: &Repair, receipts: &[Note], fleet: &Fleet, now: Now) {
        let signed_for = receipts.iter().filter_map(|note| match note {
            Note::Receipt { receipt, .. } => Some(receipt.unchecked().blocks.count()),
            _ => None,
        });
        let copied = signed_for.fold(0, u64::saturating_add).min(order.block_count());
        let rounds = &mut self.rounds;
        rounds.end_order(order, copied);
        rounds.logs.entry(order.origin.clone()).or_default().recipients.insert(order.to.clone(), now.monotonic);
        let place = rounds.orders.running.iter().position(|to| *to == order.to);
        place.into_iter().for_each(|place| _ = rounds.orders.running.swap_remove(place));
        rounds.orders.to_look_at.insert(order.to.clone());
        if copied > 0 {
            return;
        }
        // The others between these two would fail as well. The next round picks anew.
        let queue = rounds.orders.queues.remove(&order.to).unwrap_or_default();
        let (given_up, others): (VecDeque<_>, _) =
            queue.into_iter().partition(|other| other.from == order.from && other.origin == order.origin);
        rounds.orders.queued -= given_up.len();
        rounds.orders.queues.insert(order.to.clone(), others);
        given_up.iter().for_each(|other| rounds.end_order(other, 0));
        self.look_into_failure(order, fleet, now);
    }

    /// `None` while no old blocks are known to need copying.
    pub fn repair_progress(&self, now: Duration) -> Option<RepairProgress> {
        let tally = self.rounds.orders.tally.as_ref().filter(|tally| tally.ordered > 0)?;
        let unseen = self.ledger.history.stale_blocks(false) as f64 * tally.ordered as f64 / tally.inspected as f64;
        let remaining_blocks = tally.ordered.saturating_sub(tally.ended) + unseen as u64;
        let seconds_per_block = (now - tally.began).as_secs_f64() / tally.copied as f64;
        let remaining_seconds = (tally.copied > 0).then(|| (remaining_blocks as f64 * seconds_per_block).ceil() as u64);
        Some(RepairProgress { copied_blocks: tally.copied, remaining_blocks, remaining_seconds })
    }
}
