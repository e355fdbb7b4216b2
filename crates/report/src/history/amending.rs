//! Changes to who holds a log's blocks, whether those are in memory or on disk.

use custos_evidence::lot::Draw;
use custos_evidence::{Fleet, NodeId, Span, Timestamp};

use super::History;
use super::journal::Change;
use super::parts::Part;
use super::past::{Past, seconds};
use crate::holders::Fate;
use crate::{RangeState, Report};

/// With the open entries' own size.
const BYTES_PER_AMENDMENT: usize = 16;

impl History {
    /// Those of `blocks` that are on disk.
    pub(crate) fn archived(&self, origin: &NodeId, blocks: Span) -> Option<Span> {
        self.logs.get(origin)?.parts.span()?.overlap(blocks)
    }

    /// Whether a lot for these blocks on disk could be news.
    pub(crate) fn wants_lot(&self, origin: &NodeId, blocks: Span) -> bool {
        let is_unknown = |part: &Part| part.condition.is_hole || part.condition.state == RangeState::Unverified;
        self.logs.get(origin).is_some_and(|past| past.parts.within(blocks).any(is_unknown))
    }
}

impl Report {
    /// `date` is that of the last block.
    pub(crate) fn add_holder(
        &mut self,
        origin: &NodeId,
        blocks: Span,
        date: Timestamp,
        holder: &NodeId,
        fleet: &Fleet,
    ) {
        let holders = &mut self.ledger.logs.entry(origin.clone()).or_default().holders;
        holders.add(blocks, holder);
        let history = &mut self.ledger.history;
        if blocks.last() >= holders.first_in_memory() {
            history.logs.entry(origin.clone()).or_default().note_date(blocks.last(), date);
        }
        let Some(blocks) = history.archived(origin, blocks) else { return };
        let (number, stretches) = (history.roll.number_of(holder, fleet), history.stretches);
        // When all notes are read again, nearly all are known.
        let is_rereading = history.rebuild.is_some();
        let is_known = |part: &Part| {
            part.condition.state == RangeState::Expired
                || (is_rereading && part.condition.is_sound() && !part.is_stale && part.holders.contains(number))
        };
        let Some(past) = history.logs.get_mut(origin).filter(|past| !past.parts.within(blocks).all(is_known)) else {
            return;
        };
        past.write(stretches, blocks, seconds(date), &Change::Add(number));
        history.unwritten_bytes += BYTES_PER_AMENDMENT;
        for part in past.parts.0.iter_mut().filter(|part| part.blocks.overlap(blocks).is_some()) {
            part.holders.insert(number);
        }
        // What repair is seeing to is inspected again when its orders are done.
        let is_affected = |part: &Part| !part.condition.is_sound() && !part.condition.is_needy;
        past.make_stale(blocks, is_affected);
        self.rounds.note_change(origin, blocks, false);
    }

    pub(crate) fn drop_holder(&mut self, origin: &NodeId, blocks: Span, holder: &NodeId) {
        self.ledger.logs.get_mut(origin).into_iter().for_each(|log| log.drop_holder(blocks, holder));
        self.repairs.look_again(origin, blocks.first());
        let Some(number) = self.ledger.history.roll.find(holder) else { return };
        let stretches = self.ledger.history.stretches;
        self.amend(origin, blocks, |past, blocks| {
            past.amend(stretches, blocks, 0, &Change::Remove(number));
            past.parts.change(
                blocks,
                |part| part.holders.contains(number),
                |part| {
                    part.condition.copies = part.condition.copies.saturating_sub(1);
                    part.is_stale = true;
                },
            );
        });
    }

    /// The log in memory has been told.
    pub(crate) fn write_off_in_history(&mut self, origin: &NodeId, blocks: Span, fate: Fate) {
        self.amend(origin, blocks, |past, blocks| {
            past.fates.write_off(blocks, fate);
            past.make_stale(blocks, |_| true);
        });
    }

    pub(crate) fn draw_in_history(&mut self, origin: &NodeId, blocks: Span, draw: Draw, fleet: &Fleet) {
        let history = &mut self.ledger.history;
        let stretches = history.stretches;
        let ranks = history.archived(origin, blocks).and_then(|_| history.roll.first_ranks(origin, draw, fleet));
        let Some(ranks) = ranks else { return };
        history.unwritten_bytes += BYTES_PER_AMENDMENT;
        self.amend(origin, blocks, |past, blocks| {
            // A lot comes just before its receipts. No honest one is as long as a stretch.
            let change = Change::Draw(ranks);
            match stretches.around(blocks).count() {
                ..=2 => past.write(stretches, blocks, 0, &change),
                _ => past.amend(stretches, blocks, 0, &change),
            }
            past.make_stale(blocks, |_| true);
        });
    }

    fn amend(&mut self, origin: &NodeId, blocks: Span, change: impl FnOnce(&mut Past, Span)) {
        let archived = self.ledger.history.archived(origin, blocks);
        if let Some((past, blocks)) = self.ledger.history.logs.get_mut(origin).zip(archived) {
            change(past, blocks);
            self.rounds.note_change(origin, blocks, true);
        }
    }
}
