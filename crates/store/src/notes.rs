//! Receipts, lots and findings, kept among the blocks that they are about.

use anyhow::Result;
use custos_evidence::audit::Receipt;
use custos_evidence::encoding::{decode, encode};
use custos_evidence::finding::Finding;
use custos_evidence::lot::Lot;
use custos_evidence::note::Note;
use custos_evidence::retention::Expiry;
use custos_evidence::{NodeId, Signed};

use crate::Shelf;
use crate::frame::{HEAD_BYTES, Kind};
use crate::index::{Key, Table};
use crate::indexing::Entry;
use crate::lookup::{ALL, Search};
use crate::segments::Position;

impl Shelf {
    pub fn put_note(&self, note: &Note) -> Result<()> {
        self.put_notes(std::slice::from_ref(note))
    }

    /// The notes are durable when this returns, and none can be read before.
    pub fn put_notes(&self, notes: &[Note]) -> Result<()> {
        let encoded = Vec::from_iter(notes.iter().map(encode));
        let payloads = Vec::from_iter(encoded.iter().map(|note| [note.as_slice()]));
        let mut appender = self.appender.lock();
        let (mut position, end) = appender.append(&Vec::from_iter(payloads.iter().map(|it| (Kind::Note, &it[..]))))?;
        appender.sync()?;
        let mut entries = Vec::new();
        for (note, encoded) in notes.iter().zip(&encoded) {
            let end = position.offset + (HEAD_BYTES + encoded.len()) as u64;
            entries.extend(self.note_entries(note, position, end));
            position.offset = end;
        }
        self.add_entries(entries, position.segment, end);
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
        let listings = self.places(Search::of(Table::Expiries, origin, ALL).descending(), usize::MAX)?;
        Ok(listings.into_iter().filter_map(move |(_, position)| match self.note_at(position) {
            Ok(Some((Note::Expiry(expiry), _))) if expiry.last.unchecked().node == *origin => Some(expiry),
            _ => None,
        }))
    }

    /// About `limit` receipts for `origin` that end at block `from` or later, and where to go on if there are more.
    pub fn receipts(&self, origin: &NodeId, from: u64, limit: usize) -> Result<(Vec<Signed<Receipt>>, Option<u64>)> {
        let mut found = self.places(Search::of(Table::Receipts, origin, from..=u64::MAX), limit + 1)?;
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
        let mut lots = Vec::new();
        for (last, position) in self.places(Search::of(Table::Lots, origin, from..=u64::MAX), limit)? {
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
        Ok(self.places(Search::of(Table::Findings, origin, ALL), usize::MAX)?.into_iter().filter_map(
            move |(_, position)| match self.note_at(position) {
                Ok(Some((Note::Finding(finding), _))) if finding.accused() == origin => Some(finding),
                _ => None,
            },
        ))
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

    /// The last block that each note is about, and where it is.
    fn places(&self, search: Search<'_>, limit: usize) -> Result<Vec<(u64, Position)>> {
        Ok(self.find(&search, limit)?.into_iter().map(|listing| (listing.place.last, listing.position)).collect())
    }

    pub(crate) fn note_at(&self, position: Position) -> Result<Option<(Note, usize)>> {
        let frame = self.frame_at(position)?.filter(|frame| frame.kind == Kind::Note);
        Ok(frame.and_then(|frame| Some((decode(&frame.payload).ok()?, frame.payload.len()))))
    }
}
