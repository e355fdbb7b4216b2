//! Receipts, lots and findings, kept among the blocks that they are about.

use anyhow::Result;
use custos_evidence::audit::Receipt;
use custos_evidence::encoding::{decode, encode};
use custos_evidence::finding::Finding;
use custos_evidence::lot::Lot;
use custos_evidence::note::{Cursor, Note};
use custos_evidence::retention::Expiry;
use custos_evidence::{NodeId, Signed};

use crate::Shelf;
use crate::frame::Kind;
use crate::index::{Key, Table};
use crate::indexing::Entry;
use crate::segments::{Position, SegmentId};

const MAX_NOTES_PER_READ: usize = 1024;

impl Shelf {
    /// The note is durable when this returns.
    pub fn put_note(&self, note: &Note) -> Result<()> {
        let mut appender = self.appender.lock();
        let (position, end) = appender.append(&[(Kind::Note, &[&encode(note)])])?;
        appender.sync()?;
        self.add_entries(self.note_entries(note, position, end), position.segment, end);
        Ok(())
    }

    /// For a note that is durable elsewhere, and so may be read before it is synced here.
    pub(crate) fn copy_note(&self, note: &Note) -> Result<()> {
        let mut appender = self.appender.lock();
        let (position, end) = appender.append(&[(Kind::Note, &[&encode(note)])])?;
        self.add_entries(self.note_entries(note, position, end), position.segment, end);
        Ok(())
    }

    /// The highest expiry of `origin` that is kept here.
    pub fn expiry(&self, origin: &NodeId) -> Result<Option<Expiry>> {
        Ok(self.expiries(origin)?.next())
    }

    /// The highest first.
    pub fn expiries<'a>(&'a self, origin: &'a NodeId) -> Result<impl Iterator<Item = Expiry> + 'a> {
        let prefix = self.key(Table::Expiries).node(origin);
        Ok(self.find(&prefix, &prefix, usize::MAX)?.into_iter().rev().filter_map(move |(_, position)| {
            match self.note_at(position) {
                Ok(Some((Note::Expiry(expiry), _))) if expiry.last.unchecked().node == *origin => Some(expiry),
                _ => None,
            }
        }))
    }

    /// The notes after `cursor`, up to the one that brings them to `bytes`, and the cursor after those. A cursor
    /// into segments that are gone starts over.
    pub fn notes_after(&self, cursor: Cursor, bytes: usize) -> Result<(Vec<Note>, Cursor)> {
        let Cursor([number, salt, offset]) = cursor;
        let (segment, prefix) = (SegmentId { number, salt }, self.key(Table::Notes));
        let start = match self.has_segment(segment) {
            true => prefix.clone().at(Position { segment, offset: offset.saturating_add(1) }),
            false => prefix.clone(),
        };
        let (mut notes, mut size, mut reached) = (Vec::new(), 0, cursor);
        let mut start = Some(start);
        while let Some(from) = start.take() {
            for (_, position) in self.find(&prefix, &from, MAX_NOTES_PER_READ)? {
                start = Some(prefix.clone().at(Position { offset: position.offset + 1, ..position }));
                let Some((note, note_size)) = self.note_at(position)? else { continue };
                notes.push(note);
                size += note_size;
                reached = Cursor([position.segment.number, position.segment.salt, position.offset]);
                if size >= bytes {
                    return Ok((notes, reached));
                }
            }
        }
        Ok((notes, reached))
    }

    /// About `limit` receipts for `origin` that end at block `from` or later, and where to go on if there are more.
    pub fn receipts(&self, origin: &NodeId, from: u64, limit: usize) -> Result<(Vec<Signed<Receipt>>, Option<u64>)> {
        let prefix = self.key(Table::Receipts).node(origin);
        let mut found = self.find(&prefix, &prefix.clone().number(from), limit + 1)?;
        let more_from = found.get(limit).map(|(last, _)| (*last).max(from.saturating_add(1)));
        found.truncate(limit);
        let mut receipts = Vec::new();
        for (last, position) in found.into_iter().filter(|(last, _)| more_from.is_none_or(|more| *last < more)) {
            if let Some((Note::Receipt { receipt, .. }, _)) = self.note_at(position)?
                && (&receipt.unchecked().origin, receipt.unchecked().blocks.last()) == (origin, last)
            {
                receipts.push(receipt);
            }
        }
        Ok((receipts, more_from))
    }

    /// Up to `limit` lots of `origin` that end at block `from` or later, in that order.
    pub fn lots(&self, origin: &NodeId, from: u64, limit: usize) -> Result<Vec<Lot>> {
        let prefix = self.key(Table::Lots).node(origin);
        let mut lots = Vec::new();
        for (last, position) in self.find(&prefix, &prefix.clone().number(from), limit)? {
            if let Some((Note::Lot(lot), _)) = self.note_at(position)?
                && (lot.origin(), lot.last_block()) == (origin, last)
            {
                lots.push(lot);
            }
        }
        Ok(lots)
    }

    /// Reads them one at a time, because each may hold a block.
    pub fn findings<'a>(&'a self, origin: &'a NodeId) -> Result<impl Iterator<Item = Finding> + 'a> {
        let prefix = self.key(Table::Findings).node(origin);
        Ok(self.find(&prefix, &prefix, usize::MAX)?.into_iter().filter_map(move |(_, position)| {
            match self.note_at(position) {
                Ok(Some((Note::Finding(finding), _))) if finding.accused() == origin => Some(finding),
                _ => None,
            }
        }))
    }

    pub(crate) fn note_entries(&self, note: &Note, position: Position, end: u64) -> Vec<Entry> {
        let (table, origin, last) = match note {
            Note::Receipt { receipt, .. } => {
                (Table::Receipts, &receipt.unchecked().origin, Some(receipt.unchecked().blocks.last()))
            }
            Note::Finding(finding) => (Table::Findings, finding.accused(), None),
            Note::Expiry(expiry) => (Table::Expiries, &expiry.last.unchecked().node, Some(expiry.last_block())),
            Note::Lot(lot) => (Table::Lots, lot.origin(), Some(lot.last_block())),
        };
        let dates = if let Note::Receipt { receipt, .. } = note { Some([receipt.unchecked().time; 2]) } else { None };
        let by_origin = last.into_iter().fold(self.key(table).node(origin), Key::number);
        vec![
            Entry { key: by_origin.at(position), charge: Some((origin.name.clone(), end - position.offset)), dates },
            Entry { key: self.key(Table::Notes).at(position), charge: None, dates: None },
        ]
    }

    fn note_at(&self, position: Position) -> Result<Option<(Note, usize)>> {
        let frame = self.frame_at(position)?.filter(|frame| frame.kind == Kind::Note);
        Ok(frame.and_then(|frame| Some((decode(&frame.payload).ok()?, frame.payload.len()))))
    }
}
