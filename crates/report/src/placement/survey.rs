//! What one log's blocks lack, given who is there now.

use custos_evidence::lot::Draw;
use custos_evidence::roster::Node;
use custos_evidence::{Fleet, NodeId, Span};

use super::Placements;
use crate::holders::Holding;
use crate::log::Log;
use crate::presence::Presence;

pub(crate) struct Survey<'a> {
    pub(crate) origin: &'a NodeId,
    pub(crate) log: &'a Log,
    pub(crate) presence: &'a Presence,
    pub(crate) fleet: &'a Fleet,
    placements: &'a Placements,
}

/// Blocks with the same holders and the same draw.
pub(crate) struct Piece<'a> {
    pub(crate) blocks: Span,
    pub(crate) holding: &'a Holding,
    draw: Option<Draw>,
}

impl<'a> Piece<'a> {
    pub(crate) fn without_lot(blocks: Span, holding: &'a Holding) -> Self {
        Self { blocks, holding, draw: None }
    }

    pub(crate) fn draw(&self) -> Option<Draw> {
        self.draw
    }

    pub(crate) fn has_a_lot(&self) -> bool {
        self.draw.is_some()
    }
}

#[derive(Default)]
pub(crate) struct Ranks {
    /// They are owed the piece now, and lack it.
    pub(crate) lacking: Vec<NodeId>,
    /// They are excused, and the next ranks stand in for them. They are owed it when they are back.
    pub(crate) passed_over: Vec<NodeId>,
}

impl<'a> Survey<'a> {
    pub(crate) fn of(
        origin: &'a NodeId,
        log: &'a Log,
        placements: &'a Placements,
        presence: &'a Presence,
        fleet: &'a Fleet,
    ) -> Self {
        Self { origin, log, presence, fleet, placements }
    }

    /// Covers all of `blocks`, in order.
    pub(crate) fn pieces(&self, blocks: Span) -> impl Iterator<Item = Piece<'a>> + use<'a> {
        let (log, placement) = (self.log, self.placements.of(self.origin));
        let lots_begin = self.fleet.lots_begin(self.origin).map_or(u64::MAX, |beginning| beginning.block);
        let mut next = blocks.first();
        std::iter::from_fn(move || {
            let (draw, last) = match placement {
                _ if next < lots_begin => (None, lots_begin - 1),
                Some(placement) => placement.draws.at(next),
                None => (None, Span::MAX),
            };
            let (blocks, holding) = log.holders.within(Span::new(next, last.min(blocks.last()))?).next()?;
            next = blocks.last() + 1;
            Some(Piece { blocks, holding, draw })
        })
    }

    /// Those of the blocks up to `last` that have not passed, and would not pass now. In order.
    pub(crate) fn unplaced_pieces(&self, last: u64) -> impl Iterator<Item = Piece<'a>> {
        let unplaced = self.placements.unplaced(self.origin, last, self.fleet);
        unplaced.flat_map(|blocks| self.pieces(blocks)).filter(|piece| !self.is_placed(piece))
    }

    pub(crate) fn holders(&self, piece: &Piece<'a>) -> impl Iterator<Item = &'a NodeId> + use<'a> {
        self.log.holders.names(piece.holding)
    }

    /// `None` if the piece has no valid lot.
    pub(crate) fn ranks(&self, piece: &Piece<'a>) -> Option<Ranks> {
        Some(self.ranks_among(piece, self.fleet.ranks(self.origin, piece.draw?)?))
    }

    /// `ranks` are in the order of the piece's draw.
    pub(crate) fn ranks_among(&self, piece: &Piece<'a>, ranks: impl Iterator<Item = &'a Node>) -> Ranks {
        if self.is_beyond_help(piece.holding) {
            return Ranks::default();
        }
        let holds = |id: &NodeId| self.holders(piece).any(|holder| holder == id);
        let mut passed_over = Vec::new();
        let is_owed = |rank: &&Node| {
            let id = rank.id();
            let is_there = !self.presence.excused.contains(&id) || (holds(&id) && self.presence.counted.contains(&id));
            if !is_there && !holds(&id) {
                passed_over.push(id);
            }
            is_there
        };
        let owed = self.fleet.first_holders(&self.origin.name, ranks.filter(is_owed));
        Ranks { lacking: owed.into_iter().map(Node::id).filter(|id| !holds(id)).collect(), passed_over }
    }

    /// Blocks that are written off have their alert already, or have expired.
    pub(crate) fn is_placed(&self, piece: &Piece<'a>) -> bool {
        piece.holding.written_off.is_some() || self.ranks(piece).is_some_and(|ranks| ranks.lacking.is_empty())
    }

    pub(crate) fn lacks_copies(&self, holding: &'a Holding) -> bool {
        !self.is_beyond_help(holding) && self.counted(holding).count() < self.presence.wanted(self.origin, self.fleet)
    }

    pub(crate) fn lacks_sites(&self, holding: &'a Holding) -> bool {
        let wanted = self.presence.wanted_sites(self.origin, self.fleet);
        let spanned = || self.fleet.sites_spanned(self.counted(holding).map(|holder| &holder.name));
        wanted > 1 && !self.is_beyond_help(holding) && spanned() < wanted
    }

    pub(crate) fn adds_a_site(&self, holding: &'a Holding, node: &NodeId) -> bool {
        self.counted(holding).all(|holder| self.fleet.site_of(&holder.name) != self.fleet.site_of(&node.name))
    }

    fn counted(&self, holding: &'a Holding) -> impl Iterator<Item = &'a NodeId> + use<'a> {
        let presence = self.presence;
        self.log.holders.names(holding).filter(move |holder| presence.counted.contains(holder))
    }

    fn is_beyond_help(&self, holding: &Holding) -> bool {
        holding.written_off.is_some() && self.log.holders.names(holding).next().is_none()
    }
}
