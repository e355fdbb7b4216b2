//! Whether each log's blocks are where its lots put them.
//!
//! An origin is free to skip any rank, or to show no lot at all, so every block is judged here once. Until it has
//! passed it is not replicated, however many copies it has.

mod draws;
mod survey;

use std::collections::BTreeMap;

use custos_evidence::encoding::Version;
use custos_evidence::lot::{Draw, Lot};
use custos_evidence::{Error, Fleet, NodeId, PublicKey, Span};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use self::draws::Draws;
pub(crate) use self::survey::{Piece, Survey};
use crate::Report;
use crate::encryption::BlockKinds;
use crate::hosts::{pack, unpack};
use crate::presence::Presence;

const HOLDERS_NAMED: usize = 4;
const MAX_LEFT_BEHIND: usize = 1024;

/// Save it before the ledger.
#[derive(Default, Serialize, Deserialize)]
pub struct Placements {
    version: Version<1>,
    logs: BTreeMap<NodeId, Placement>,
    pub(crate) kinds: BlockKinds,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Placement {
    draws: Draws,
    /// Every block up to this one has been seen with the holders of its lot, needs none, or is left behind.
    judged: u64,
    /// They have had their alert, and are still not placed. One lost block must not hold up all later ones.
    left_behind: Vec<Span>,
    /// Every block up to this one has had its copies at some time, so it is not its origin's fault if it lacks some.
    once_settled: u64,
}

/// Blocks that have their copies, but not where they belong.
pub(crate) struct Misplaced {
    pub(crate) blocks: Span,
    pub(crate) detail: String,
}

impl Placements {
    pub(crate) fn of(&self, origin: &NodeId) -> Option<&Placement> {
        self.logs.get(origin)
    }

    /// `None` if the log is first-come.
    pub(crate) fn judged(&self, origin: &NodeId, fleet: &Fleet) -> Option<u64> {
        let beginning = fleet.lots_begin(origin)?;
        Some(self.of(origin).map_or(0, |placement| placement.judged).max(beginning.block - 1))
    }

    /// The block up to which all are placed.
    pub(crate) fn placed(&self, origin: &NodeId, fleet: &Fleet) -> Option<u64> {
        self.unplaced(origin, Span::MAX, fleet).next().map(|blocks| blocks.first() - 1)
    }

    /// Of the blocks up to `last`, in order.
    pub(crate) fn unplaced(&self, origin: &NodeId, last: u64, fleet: &Fleet) -> impl Iterator<Item = Span> + use<'_> {
        let demanded = fleet.lots_begin(origin).and_then(|beginning| Span::new(beginning.block, last));
        let left_behind = self.of(origin).into_iter().flat_map(|placement| placement.left_behind.iter().copied());
        let new = self.judged(origin, fleet).and_then(|judged| Span::new(judged + 1, last));
        left_behind.chain(new).filter_map(move |blocks| blocks.overlap(demanded?))
    }

    /// As when a roster was signed without them, and the collector was made after that.
    pub(crate) fn lacks_terms_for(&self, origin: &NodeId, fleet: &Fleet) -> bool {
        fleet.terms().is_none() && self.of(origin).is_some_and(|placement| !placement.draws.is_empty())
    }

    /// For a host that is retired: the log's placement, and which of its blocks are encrypted.
    pub(crate) fn pack(&self, origin: &NodeId) -> [ByteBuf; 2] {
        [pack(self.of(origin)), self.kinds.pack(origin)]
    }

    pub(crate) fn unpack(&mut self, origin: &NodeId, placement: &[u8], kinds: &[u8]) {
        self.logs.extend(unpack(placement).map(|placement| (origin.clone(), placement)));
        self.kinds.unpack(origin, kinds);
    }

    pub(crate) fn forget(&mut self, origin: &NodeId) {
        self.logs.remove(origin);
        self.kinds.forget(origin);
    }

    pub(crate) fn forget_draws_up_to(&mut self, origin: &NodeId, block: u64) {
        self.logs.get_mut(origin).into_iter().for_each(|placement| placement.draws.forget_up_to(block));
    }

    pub(crate) fn once_settled(&self, origin: &NodeId) -> u64 {
        self.of(origin).map_or(0, |placement| placement.once_settled)
    }

    pub(crate) fn note_settled(&mut self, origin: &NodeId, up_to: u64) {
        if up_to > self.once_settled(origin) {
            self.logs.entry(origin.clone()).or_default().once_settled = up_to;
        }
    }
}

impl Report {
    /// Any holder's word will do, since the origin has signed all of it.
    pub(crate) fn take_lot(&mut self, sender: &NodeId, lot: Lot, fleet: &Fleet) -> Result<(), Error> {
        if !fleet.can_hold(&sender.name, &lot.origin().name) {
            return Err(Error::Invalid("its sender cannot be a holder of that lot".into()));
        }
        self.ledger.hosts.admit_news_of(lot.origin(), fleet)?;
        let first_in_memory = self.ledger.logs.get(lot.origin()).map_or(1, |log| log.holders.first_in_memory());
        let in_memory = Span::new(lot.blocks().map_or(1, Span::first).max(first_in_memory), lot.last_block());
        let is_news_on_disk = lot.blocks().is_none_or(|blocks| self.ledger.history.wants_lot(lot.origin(), blocks));
        let is_known =
            |blocks| self.placements.of(lot.origin()).is_some_and(|placement| placement.draws.covers(blocks));
        // Each of its holders brings it.
        if !is_news_on_disk && in_memory.is_none_or(is_known) {
            return Ok(());
        }
        let lot = lot.verified(fleet, &mut self.cache)?;
        if is_news_on_disk {
            self.draw_in_history(lot.origin(), lot.blocks().ok_or(Error::Malformed)?, lot.draw(), fleet);
        }
        let Some(blocks) = in_memory else { return Ok(()) };
        self.placements.logs.entry(lot.origin().clone()).or_default().draws.fill(blocks, lot.draw());
        self.repairs.look_again(lot.origin(), blocks.first());
        Ok(())
    }

    pub(crate) fn review_placements(&mut self, presence: &Presence, fleet: &Fleet) {
        let mut orphans = Vec::new();
        for (origin, log) in &self.ledger.logs {
            let Some(judged) = self.placements.judged(origin, fleet) else { continue };
            let survey = Survey::of(origin, log, &self.placements, presence, fleet);
            let are_ranks_owed = fleet.are_ranks_enough(origin);
            let from_first_unplaced = |blocks: Span| {
                let first = survey.pieces(blocks).find(|piece| are_ranks_owed && !survey.is_placed(piece))?;
                Span::new(first.blocks.first(), blocks.last())
            };
            let end = log.end(origin, fleet).max(judged);
            let new = Span::new(judged + 1, end).and_then(from_first_unplaced);
            let mut left_behind = self.placements.unplaced(origin, judged, fleet);
            let oldest = left_behind.by_ref().find_map(from_first_unplaced);
            let left_behind = oldest.into_iter().chain(left_behind).collect();

            let judged = new.map_or(end, |new| new.first() - 1);
            let placement = self.placements.logs.entry(origin.clone()).or_default();
            (placement.judged, placement.left_behind) = (judged, left_behind);
            placement.draws.forget_up_to(log.holders.expired());
            // Its last lot was never closed, and nobody can close it now.
            if fleet.active(origin).is_none() {
                orphans.push(origin.clone());
            }
        }
        for origin in orphans {
            self.draw_for_holes(&origin, self.repairs.limit(&origin), presence, fleet);
        }
    }

    /// Once the blocks up to `last` have had their alert, later ones are judged without waiting for them.
    pub(crate) fn leave_behind(&mut self, origin: &NodeId, last: u64, presence: &Presence, fleet: &Fleet) {
        let Some((log, judged)) = self.ledger.logs.get(origin).zip(self.placements.judged(origin, fleet)) else {
            return;
        };
        let (survey, judged) = (Survey::of(origin, log, &self.placements, presence, fleet), judged.max(last));
        let mut left_behind: Vec<Span> = Vec::new();
        for Piece { blocks, .. } in survey.unplaced_pieces(judged) {
            let is_full = left_behind.len() == MAX_LEFT_BEHIND;
            match left_behind.last_mut().filter(|before| is_full || before.last() + 1 == blocks.first()) {
                Some(before) => *before = before.hull(blocks),
                None => left_behind.push(blocks),
            }
        }
        let placement = self.placements.logs.entry(origin.clone()).or_default();
        (placement.judged, placement.left_behind) = (judged, left_behind);
    }

    /// Leaves behind those from `first` on that have passed, and would not pass now.
    pub(crate) fn judge_again(&mut self, origin: &NodeId, first: u64, presence: &Presence, fleet: &Fleet) {
        let Some(judged) = self.placements.judged(origin, fleet) else { return };
        let placement = self.placements.logs.entry(origin.clone()).or_default();
        placement.judged = judged.min(first - 1);
        let before_first = |blocks: &Span| Span::new(blocks.first(), blocks.last().min(first - 1));
        placement.left_behind = placement.left_behind.iter().filter_map(before_first).collect();
        self.leave_behind(origin, judged, presence, fleet);
    }

    /// Of the blocks up to `last` that have so many copies or more.
    pub(crate) fn misplaced(
        &self,
        origin: &NodeId,
        last: u64,
        copies: usize,
        presence: &Presence,
        fleet: &Fleet,
    ) -> Option<Misplaced> {
        let log = self.ledger.logs.get(origin)?;
        let survey = Survey::of(origin, log, &self.placements, presence, fleet);
        let has_copies =
            |piece: &Piece<'_>| log.counted_holders(piece.holding, fleet, self.reach.undialable()).count() >= copies;
        let mut pieces = survey.unplaced_pieces(last).filter(has_copies);
        let first = pieces.next()?;
        let blocks = pieces.last().map_or(first.blocks, |last| first.blocks.hull(last.blocks));
        let Some(ranks) = survey.ranks(&first) else {
            return Some(Misplaced { blocks, detail: crate::shortfalls::NO_LOT.into() });
        };
        let describe = |holder: &NodeId| match self.reach.is_over_quota(holder, origin) {
            true => format!("{holder} (where its quota is used up)"),
            false => holder.to_string(),
        };
        let names = Vec::from_iter(ranks.lacking.iter().take(HOLDERS_NAMED).map(describe)).join(", ");
        Some(Misplaced { blocks, detail: format!("it has skipped drawn holders, and nobody supplies them: {names}") })
    }

    /// Has the collector draw for the blocks up to `last` that have no lot, if anyone could supply them.
    pub(crate) fn draw_for_holes(&mut self, origin: &NodeId, last: u64, presence: &Presence, fleet: &Fleet) {
        let Some(log) = self.ledger.logs.get(origin) else { return };
        let survey = Survey::of(origin, log, &self.placements, presence, fleet);
        let can_be_had = |piece: &Piece<'_>| {
            presence.reachable.contains(origin) || log.holders.names(piece.holding).next().is_some()
        };
        let holes = survey.unplaced_pieces(last).filter(|piece| survey.ranks(piece).is_none() && can_be_had(piece));
        let holes: Vec<Span> = holes.map(|piece| piece.blocks).collect();
        if holes.is_empty() {
            return;
        }
        let draw = Draw { key: PublicKey(std::array::from_fn(|_| self.spot_checks.random.u8(..))), pool: fleet.pool() };
        for hole in holes {
            self.placements.logs.entry(origin.clone()).or_default().draws.replace(hole, draw);
            self.repairs.look_again(origin, hole.first());
        }
    }
}
