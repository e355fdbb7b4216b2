//! Moving a log's older ranges from memory to its history.

use custos_evidence::lot::Draw;
use custos_evidence::{Fleet, NodeId, Span};

use super::History;
use super::journal::{Change, Record, Seat};
use super::judging::Judge;
use super::parts::{Condition, Part, Parts};
use super::roll::Roll;
use crate::Report;
use crate::holders::Fate;
use crate::placement::{Piece, Survey};
use crate::presence::Presence;

/// A ledger of release 0.1 has all its history in memory, and moving that must not hold up the alerts.
const RANGES_PER_POLL: usize = 100_000;
/// So many ranks after the first r are kept, since the lot's key is not. They stand in for holders that die.
const HEIRS: usize = 1;

impl Report {
    pub(super) fn archive_what_is_settled(&mut self, presence: &Presence, fleet: &Fleet) {
        let mut budget = RANGES_PER_POLL;
        let due =
            self.ledger.logs.keys().filter_map(|origin| Some((origin.clone(), self.last_to_archive(origin, fleet)?)));
        for (origin, last) in Vec::from_iter(due) {
            if self.ledger.history.has_room() {
                self.archive(&origin, last, true, &mut budget, presence, fleet);
            }
        }
    }

    /// Blocks stay in memory until all their receipts have come, and they have been judged by their lots.
    fn last_to_archive(&self, origin: &NodeId, fleet: &Fleet) -> Option<u64> {
        let (log, history) = (self.ledger.logs.get(origin)?, &self.ledger.history);
        let (holders, kept) = (&log.holders, history.kept_ranges);
        let dates = history.logs.get(origin).map(|past| &past.dates).filter(|dates| dates.len() > 2 * kept);
        let by_dates = dates.and_then(|dates| dates.keys().nth_back(kept).copied());
        let by_ranges = (holders.len() > 2 * kept + 2).then(|| holders.end_before_newest(kept)).flatten();
        let old = by_dates.max(by_ranges)?;
        // History would begin the wait for a block's copies anew, and so put off its alert. A closed log has no such wait.
        let reviewed = if fleet.active(origin).is_some() { log.reviewed() } else { Span::MAX };
        let complete = self.repairs.limit(origin).min(reviewed).max(self.placements.once_settled(origin));
        let judged = self.placements.judged(origin, fleet).unwrap_or(Span::MAX);
        (!self.placements.lacks_terms_for(origin, fleet)).then(|| old.min(complete).min(judged))
    }

    /// Without `is_complete`, more receipts and lots are still to come for these blocks.
    pub(super) fn archive(
        &mut self,
        origin: &NodeId,
        last: u64,
        is_complete: bool,
        budget: &mut usize,
        presence: &Presence,
        fleet: &Fleet,
    ) {
        let Some(log) = self.ledger.logs.get_mut(origin) else { return };
        let history = &mut self.ledger.history;
        let survey = Survey::of(origin, log, &self.placements, presence, fleet);
        let pieces =
            Span::new(log.holders.first_in_memory(), last).into_iter().flat_map(|blocks| survey.pieces(blocks));
        let (mut parts, unplaced) = (Parts::default(), Vec::from_iter(self.placements.unplaced(origin, last, fleet)));
        for piece in pieces.take(*budget) {
            *budget -= 1;
            // Blocks with no lot may have been left behind, and have got no draw from the collector yet.
            let is_hole = !piece.has_a_lot() && unplaced.iter().any(|blocks| blocks.overlap(piece.blocks).is_some());
            history.take_piece(&survey, &piece, is_complete && !is_hole, &mut parts);
        }
        let past = history.logs.entry(origin.clone()).or_default();
        let last = parts.span().map_or(log.holders.first_in_memory() - 1, Span::last);
        if let Some(blocks) = parts.span().filter(|_| !is_complete) {
            parts = Parts(vec![Part::new(blocks, Condition::UNREAD)]);
        }
        parts
            .0
            .iter_mut()
            .for_each(|part| part.is_stale = part.condition.is_needy || part.condition.is_hole || !is_complete);
        past.parts.replace(parts);
        past.dates = past.dates.split_off(&(last + 1));
        log.holders.archive_up_to(last);
    }
}

impl History {
    fn take_piece(&mut self, survey: &Survey<'_>, piece: &Piece<'_>, is_judged: bool, parts: &mut Parts) {
        let Survey { origin, fleet, presence, .. } = *survey;
        let ranks = piece.draw().and_then(|draw| self.roll.first_ranks(origin, draw, fleet)).unwrap_or_default();
        let holders = Vec::from_iter(survey.holders(piece).map(|holder| self.roll.number_of(holder, fleet)));
        let others = holders.iter().filter(|holder| !ranks.contains(holder)).map(|it| Seat::new(*it, false, true));
        let seats = ranks.iter().map(|rank| Seat::new(*rank, true, holders.contains(rank))).chain(others).collect();
        let past = self.logs.entry(origin.clone()).or_default();
        let (blocks, fate) = (piece.blocks, piece.holding.written_off);
        let record =
            Record { seats, date: past.date_of(blocks.last()), is_judged, is_expired: piece.holding.is_expired() };
        match fate {
            Some(Fate::Expired) if self.stretches.around(blocks).count() <= 2 => {
                past.write(self.stretches, blocks, 0, &Change::Expire)
            }
            Some(fate) => past.fates.write_off(blocks, fate),
            None => {}
        }
        // A node may sign any number for its head, so blocks that nobody holds get no file.
        let changes = record.as_changes();
        match holders.is_empty() {
            true if !record.seats.is_empty() => {
                changes.iter().for_each(|it| past.amend(self.stretches, blocks, record.date, it))
            }
            true => {}
            false => changes.iter().for_each(|change| past.write(self.stretches, blocks, record.date, change)),
        }
        let roll = self.roll.shared();
        Judge::new(origin, fleet, presence, &roll).sum_up(parts, blocks, &record, fate, |case| {
            for holder in case.passed_over {
                past.owed.entry(holder).and_modify(|owed| *owed = owed.hull(blocks)).or_insert(blocks);
            }
        });
    }
}

impl Roll {
    /// In order: the holders that the draw gives today, and their heirs. `None` if it names an unknown pool.
    pub(super) fn first_ranks(&mut self, origin: &NodeId, draw: Draw, fleet: &Fleet) -> Option<Vec<u32>> {
        let first = Vec::from_iter(fleet.ranks(origin, draw)?.take(fleet.replicas_for(&origin.name) + HEIRS));
        let of_further_sites = match fleet.sites_for(&origin.name) {
            0 | 1 => Vec::new(),
            _ => fleet.first_holders(&origin.name, fleet.ranks(origin, draw)?),
        };
        let further = of_further_sites.into_iter().filter(|node| first.iter().all(|it| it.name != node.name));
        Some(first.iter().copied().chain(further).map(|node| self.number_of(&node.id(), fleet)).collect())
    }
}
