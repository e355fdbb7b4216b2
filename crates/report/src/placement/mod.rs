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

use self::draws::Draws;
pub(crate) use self::survey::{Piece, Survey};
use crate::Report;
use crate::presence::Presence;

const HOLDERS_NAMED: usize = 4;

/// Save it before the ledger.
#[derive(Default, Serialize, Deserialize)]
pub struct Placements {
    version: Version<1>,
    logs: BTreeMap<NodeId, Placement>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Placement {
    draws: Draws,
    /// Every block up to this one has been seen with the holders of its lot, or needs none.
    placed: u64,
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
    pub(crate) fn placed(&self, origin: &NodeId, fleet: &Fleet) -> Option<u64> {
        let beginning = fleet.lots_begin(origin)?;
        Some(self.of(origin).map_or(0, |placement| placement.placed).max(beginning.block - 1))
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
    pub(crate) fn take_lot(&mut self, lot: Lot, fleet: &Fleet) -> Result<(), Error> {
        let known = self.placements.of(lot.origin()).zip(lot.blocks());
        // Each of its holders brings it.
        if known.is_some_and(|(placement, blocks)| placement.draws.covers(blocks)) {
            return Ok(());
        }
        let lot = lot.verified(fleet, &mut self.cache)?;
        let blocks = lot.blocks().ok_or(Error::Malformed)?;
        self.placements.logs.entry(lot.origin().clone()).or_default().draws.fill(blocks, lot.draw());
        self.repairs.look_again(lot.origin(), blocks.first());
        Ok(())
    }

    pub(crate) fn review_placements(&mut self, presence: &Presence, fleet: &Fleet) {
        let mut orphans = Vec::new();
        for (origin, log) in &self.ledger.logs {
            let Some(mut placed) = self.placements.placed(origin, fleet) else { continue };
            let survey = Survey::of(origin, log, &self.placements, presence, fleet);
            let unplaced = Span::new(placed + 1, log.end(origin, fleet));
            let are_ranks_owed = fleet.are_ranks_enough(origin);
            for piece in unplaced.into_iter().flat_map(|blocks| survey.pieces(blocks)) {
                if are_ranks_owed && !survey.is_placed(&piece) {
                    break;
                }
                placed = piece.blocks.last();
            }
            let placement = self.placements.logs.entry(origin.clone()).or_default();
            placement.placed = placed;
            placement.draws.forget_up_to(log.holders.expired());
            // Its last lot was never closed, and nobody can close it now.
            if fleet.active(origin).is_none() {
                orphans
                    .extend(Span::new(placed + 1, self.repairs.limit(origin)).map(|blocks| (origin.clone(), blocks)));
            }
        }
        for (origin, blocks) in orphans {
            self.draw_for_holes(&origin, blocks, presence, fleet);
        }
    }

    /// Of the blocks up to `last` that have their r copies.
    pub(crate) fn misplaced(
        &self,
        origin: &NodeId,
        last: u64,
        presence: &Presence,
        fleet: &Fleet,
    ) -> Option<Misplaced> {
        let log = self.ledger.logs.get(origin)?;
        let survey = Survey::of(origin, log, &self.placements, presence, fleet);
        let has_copies = |piece: &Piece<'_>| {
            log.counted_holders(piece.holding, fleet, self.reach.undialable()).count()
                >= fleet.replicas_for(&origin.name)
        };
        let unplaced = Span::new(self.placements.placed(origin, fleet)? + 1, last)?;
        let mut pieces = survey.pieces(unplaced).filter(|piece| has_copies(piece) && !survey.is_placed(piece));
        let first = pieces.next()?;
        let blocks = pieces.last().map_or(first.blocks, |last| first.blocks.hull(last.blocks));
        let Some(ranks) = survey.ranks(&first) else {
            let detail = "it has shown no valid lot for blocks that it gave out, so it may have chosen their holders";
            return Some(Misplaced { blocks, detail: detail.into() });
        };
        let describe = |holder: &NodeId| match self.reach.is_over_quota(holder, origin) {
            true => format!("{holder} (where its quota is used up)"),
            false => holder.to_string(),
        };
        let names = Vec::from_iter(ranks.lacking.iter().take(HOLDERS_NAMED).map(describe)).join(", ");
        Some(Misplaced { blocks, detail: format!("it has skipped drawn holders, and nobody supplies them: {names}") })
    }

    /// Has the collector draw for those of the blocks that have no lot, if anyone could supply them.
    pub(crate) fn draw_for_holes(&mut self, origin: &NodeId, blocks: Span, presence: &Presence, fleet: &Fleet) {
        let Some(log) = self.ledger.logs.get(origin) else { return };
        let survey = Survey::of(origin, log, &self.placements, presence, fleet);
        let can_be_had = |piece: &Piece<'_>| {
            presence.reachable.contains(origin) || log.holders.names(piece.holding).next().is_some()
        };
        let is_hole = |piece: &Piece<'_>| piece.holding.written_off.is_none() && survey.ranks(piece).is_none();
        let holes = survey.pieces(blocks).filter(|piece| is_hole(piece) && can_be_had(piece));
        let holes: Vec<Span> = holes.map(|piece| piece.blocks).collect();
        let draw = Draw { key: PublicKey(std::array::from_fn(|_| self.spot_checks.random.u8(..))), pool: fleet.pool() };
        for hole in holes {
            self.placements.logs.entry(origin.clone()).or_default().draws.replace(hole, draw);
            self.repairs.look_again(origin, hole.first());
        }
    }
}
