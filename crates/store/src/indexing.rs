//! Keeping a shelf's part of the index in step with its segments.

use std::collections::BTreeSet;

use anyhow::Result;
use custos_evidence::block::Block;
use custos_evidence::encoding::decode;
use custos_evidence::header::SignedHeader;
use custos_evidence::{Name, NodeId, Timestamp, Window};

use crate::frame::{Frame, Kind};
use crate::index::{self, Key, Table};
use crate::segments::{self, Position, SegmentId};
use crate::shelf::{as_body, as_header};
use crate::{Item, Shelf};

/// More than an hour of blocks. Later writes wait for the database.
const MAX_EARLY_WRITES: usize = 16_384;

/// A key, and what the item that it leads to counts against its origin's quota.
pub(crate) struct Entry {
    pub(crate) key: Key,
    pub(crate) charge: Option<(Name, u64)>,
    /// A block's earliest and latest time, or a receipt's time twice.
    pub(crate) dates: Option<[Timestamp; 2]>,
}

/// What has been written before the database was open.
pub(crate) struct Early {
    /// Where the newest segment ended before that.
    began: Option<Position>,
    writes: Vec<(Vec<Entry>, SegmentId, u64)>,
}

impl From<Option<Position>> for Early {
    fn from(began: Option<Position>) -> Self {
        Self { began, writes: Vec::new() }
    }
}

impl Shelf {
    /// The bytes that all generations of `origin` take here, with the notes about them.
    pub fn usage(&self, origin: &Name) -> Result<u64> {
        let database = self.database()?;
        let mut usage = self.usage.lock();
        if let Some(bytes) = usage.get(origin) {
            return Ok(*bytes);
        }
        let tables = [Table::Blocks, Table::Receipts, Table::Findings, Table::Expiries].into_iter();
        let values = tables.flat_map(|table| database.scan_prefix(self.key(table).name(origin).0).values());

        let sizes = values.map(|value| Ok(value?.first_chunk().map_or(0, |size| u64::from_be_bytes(*size))));
        let bytes = self.index.check(sizes.sum())?;
        usage.insert(origin.clone(), bytes);
        Ok(bytes)
    }

    /// Gives each block's number with its earliest and latest time, in order. It reads the index only.
    pub fn visit_block_dates(&self, origin: &NodeId, visit: impl FnMut(u64, [Timestamp; 2])) -> Result<()> {
        self.visit_dates(&self.key(Table::Blocks).node(origin), visit)
    }

    /// Gives each receipt's last block with its time.
    pub fn visit_receipt_times(&self, origin: &NodeId, mut visit: impl FnMut(u64, Timestamp)) -> Result<()> {
        self.visit_dates(&self.key(Table::Receipts).node(origin), |number, [time, _]| visit(number, time))
    }

    /// The lowest block whose latest record is dated in the window.
    pub fn first_block_dated(&self, origin: &NodeId, window: Window) -> Result<Option<u64>> {
        let mut dates = self.dates(&self.key(Table::Blocks).node(origin))?;
        Ok(dates
            .find(|it| it.as_ref().map_or(true, |(_, [_, latest])| window.contains(*latest)))
            .transpose()?
            .map(|(number, _)| number))
    }

    /// The highest block below `number` that the index lists.
    pub fn listed_below(&self, origin: &NodeId, number: u64) -> Result<Option<u64>> {
        let prefix = self.key(Table::Blocks).node(origin);
        let last = self.database()?.range(prefix.0.clone()..prefix.number(number).0).keys().next_back();
        Ok(self.index.check(last.transpose())?.and_then(|key| index::parse(&key)).map(|(number, _)| number))
    }

    fn visit_dates(&self, prefix: &Key, mut visit: impl FnMut(u64, [Timestamp; 2])) -> Result<()> {
        self.dates(prefix)?.try_for_each(|entry| entry.map(|(number, dates)| visit(number, dates)))
    }

    fn dates(&self, prefix: &Key) -> Result<impl Iterator<Item = Result<(u64, [Timestamp; 2])>> + use<'_>> {
        let parse = |(key, value): (sled::IVec, sled::IVec)| {
            let [_, earliest, latest] = value.as_chunks().0 else { return None };
            Some((index::parse(&key)?.0, [earliest, latest].map(|time| Timestamp(u64::from_be_bytes(*time)))))
        };
        Ok(self
            .database()?
            .scan_prefix(&prefix.0)
            .filter_map(move |entry| self.index.check(entry).map(parse).transpose()))
    }

    pub(crate) fn key(&self, table: Table) -> Key {
        Key::new(self.tag, table)
    }

    pub(crate) fn block_entry(&self, header: &SignedHeader, body: Position, end: u64) -> Entry {
        let header = header.unchecked();
        let key = self.key(Table::Blocks).node(&header.node).number(header.number).at(body);
        Entry {
            key,
            charge: Some((header.node.name.clone(), end - body.offset)),
            dates: Some([header.body.earliest, header.body.latest]),
        }
    }

    /// Up to `limit` keys under `prefix`, beginning at `start`.
    pub(crate) fn find(&self, prefix: &Key, start: &Key, limit: usize) -> Result<Vec<(u64, Position)>> {
        let keys = self.database()?.range(start.0.as_slice()..).keys();
        let within = keys.take_while(|key| key.as_ref().map_or(true, |key| key.starts_with(&prefix.0))).take(limit);
        let keys = self.index.check(within.collect::<sled::Result<Vec<_>>>())?;
        Ok(keys.iter().filter_map(|key| index::parse(key)).collect())
    }

    pub(crate) fn find_last(&self, prefix: &Key) -> Result<Option<(u64, Position)>> {
        let last = self.database()?.scan_prefix(&prefix.0).keys().next_back();
        Ok(self.index.check(last.transpose())?.and_then(|key| index::parse(&key)))
    }

    /// Adds `entries`, and with them the mark that `segment` is indexed up to `end`.
    pub(crate) fn add_entries(&self, entries: Vec<Entry>, segment: SegmentId, end: u64) -> Result<()> {
        if let Some(early) = self.early.lock().as_mut().filter(|early| early.writes.len() < MAX_EARLY_WRITES) {
            early.writes.push((entries, segment, end));
            return Ok(());
        }
        self.apply(&self.database()?, entries, segment, end)
    }

    pub(crate) fn remove_entries(&self, entries: Vec<Entry>, segment: SegmentId) -> Result<()> {
        let (database, mut batch) = (self.database()?, sled::Batch::default());
        let mut usage = self.usage.lock();
        for Entry { key, charge, .. } in entries {
            batch.remove(key.0);
            charge.map(|(origin, size)| usage.entry(origin).and_modify(|sum| *sum = sum.saturating_sub(size)));
        }
        batch.remove(self.key(Table::Segments).segment(segment).0);
        self.index.check(database.apply_batch(batch))
    }

    /// The database, once every segment whose size differs from its mark has been indexed again.
    pub(crate) fn database(&self) -> Result<sled::Db> {
        let mut checked = self.checked_opening.lock();
        let opened = self.index.database().and_then(|(database, opening)| {
            if *checked != opening {
                self.check_segments(&database)?;
                *checked = opening;
            }
            Ok(database)
        });
        // The next try finds those writes in the segments.
        opened.inspect_err(|_| *self.early.lock() = None)
    }

    fn check_segments(&self, database: &sled::Db) -> Result<()> {
        let (present, began) = (segments::list(&self.dir)?, self.early.lock().as_ref().and_then(|early| early.began));
        for &segment in &present {
            let bytes = began.filter(|began| began.segment == segment).map(|began| began.offset);
            let bytes = bytes.unwrap_or_else(|| self.stamp(segment).map_or(0, |(bytes, _)| bytes));
            let mark = self.index.check(database.get(self.key(Table::Segments).segment(segment).0))?;
            if mark.as_deref() != Some(&bytes.to_be_bytes()) {
                self.index_segment(database, segment, bytes)?;
            }
        }
        self.index.check(self.forget_all_but(database, &present))?;
        let early = self.early.lock().take();
        for (entries, segment, end) in early.into_iter().flat_map(|early| early.writes) {
            self.apply(database, entries, segment, end)?;
        }
        self.usage.lock().clear();
        Ok(())
    }

    /// Says whether any key was new.
    pub(crate) fn index_segment(&self, database: &sled::Db, segment: SegmentId, bytes: u64) -> Result<bool> {
        let mut entries = Vec::new();
        self.scan(segment, |_, found| entries.extend(found))?;
        entries.retain(|entry| !database.contains_key(&entry.key.0).unwrap_or(false));
        let found_more = !entries.is_empty();
        self.apply(database, entries, segment, bytes)?;
        Ok(found_more)
    }

    /// Visits every intact item with its entries. Says whether every intact note could be decoded.
    pub(crate) fn scan(&self, segment: SegmentId, mut visit: impl FnMut(Item<'_>, Vec<Entry>)) -> Result<bool> {
        let (mut last_body, mut is_understood) = (None::<Frame>, true);
        segment.scan(&self.dir, 0, |frame| {
            let body = last_body.take().filter(|body| body.end() == frame.offset);
            let at = |frame: &Frame| Position { segment, offset: frame.offset };
            match (frame.kind, &body) {
                (Kind::Body, _) => last_body = Some(frame),
                (Kind::Header, Some(body)) => {
                    if let Some((header, (_, compressed_body))) = as_header(&frame).zip(as_body(body)) {
                        let entry = self.block_entry(&header, at(body), frame.end());
                        visit(Item::Block(Block { header, compressed_body }), vec![entry]);
                    }
                }
                (Kind::Header, None) => {}
                (Kind::Note, _) => match decode(&frame.payload) {
                    Ok(note) => {
                        let entries = self.note_entries(&note, at(&frame), frame.end());
                        visit(Item::Note(note), entries);
                    }
                    Err(_) => is_understood = false,
                },
            }
        })?;
        Ok(is_understood)
    }

    fn apply(&self, database: &sled::Db, entries: Vec<Entry>, segment: SegmentId, end: u64) -> Result<()> {
        let (mut batch, mut usage) = (sled::Batch::default(), self.usage.lock());
        for Entry { key, charge, dates } in entries {
            let words = charge.iter().map(|(_, size)| *size).chain(dates.into_iter().flatten().map(|time| time.0));
            batch.insert(key.0, words.flat_map(u64::to_be_bytes).collect::<Vec<_>>());
            charge.map(|(origin, size)| usage.entry(origin).and_modify(|sum| *sum += size));
        }
        batch.insert(self.key(Table::Segments).segment(segment).0, &end.to_be_bytes());
        self.index.check(database.apply_batch(batch))
    }

    /// The keys of a segment that is gone would count against quotas for good.
    fn forget_all_but(&self, database: &sled::Db, present: &[SegmentId]) -> sled::Result<()> {
        let (marks, mut gone) = (self.key(Table::Segments), BTreeSet::new());
        for mark in database.scan_prefix(&marks.0).keys() {
            gone.extend(index::parse_mark(&mark?).filter(|segment| present.binary_search(segment).is_err()));
        }
        if gone.is_empty() {
            return Ok(());
        }
        for key in database.scan_prefix([self.tag]).keys() {
            let key = key?;
            if !key.starts_with(&marks.0) && index::parse(&key).is_some_and(|(_, at)| gone.contains(&at.segment)) {
                database.remove(key)?;
            }
        }
        gone.into_iter().try_for_each(|segment| database.remove(marks.clone().segment(segment).0).map(drop))
    }
}
