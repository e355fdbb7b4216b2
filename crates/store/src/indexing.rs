//! Keeping a shelf's part of the index in step with its segments.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};
use custos_evidence::encoding::decode;
use custos_evidence::header::SignedHeader;
use custos_evidence::stored::StoredBlock;
use custos_evidence::{Name, Timestamp};

use crate::frame::{Frame, Kind};
use crate::index::{self, Database, Key, Row, Table};
use crate::ranges::Listing;
use crate::segments::{self, Position, SegmentId};
use crate::shelf::{as_body, as_header};
use crate::{Item, Shelf};

/// More than an hour of blocks. Later writes wait for the database.
const MAX_WAITING_WRITES: usize = 16_384;
/// Each mends all the damage that has been found by then.
const MAX_MENDS: usize = 32;

/// A key, and what the item that it leads to counts against its origin's quota.
pub(crate) struct Entry {
    pub(crate) key: Key,
    pub(crate) charge: Option<(Name, u64)>,
    /// A block's earliest and latest time, or a receipt's time twice.
    pub(crate) dates: Option<[Timestamp; 2]>,
}

/// What has been written to the segments while the database was not ready.
#[derive(Default)]
pub(crate) struct Backlog {
    /// Until the first opening: where the newest segment ended at the start.
    began: Option<Position>,
    writes: Vec<Write>,
}

struct Write {
    entries: Vec<Entry>,
    segment: SegmentId,
    end: u64,
}

impl Entry {
    pub(crate) fn listing(&self) -> Option<Listing> {
        index::listing_of(&Row { key: self.key.0.as_slice().into(), value: self.value().into() })
    }

    fn value(&self) -> Vec<u8> {
        let dates = self.dates.iter().flatten().map(|time| time.0);
        self.charge.iter().map(|(_, size)| *size).chain(dates).flat_map(u64::to_be_bytes).collect()
    }
}

impl Backlog {
    pub(crate) fn after(began: Option<Position>) -> Self {
        Self { began, writes: Vec::new() }
    }
}

impl Shelf {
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

    /// Adds `entries`, and with them the mark that `segment` is indexed up to `end`.
    ///
    /// No trouble of the index fails a write to the segments. Whatever it misses, its next opening finds there.
    pub(crate) fn add_entries(&self, entries: Vec<Entry>, segment: SegmentId, end: u64) {
        if self.index.is_stuck() {
            return;
        }
        self.add_or_queue(Write { entries, segment, end });
        if self.newest_written.swap(segment.number, Ordering::SeqCst) != segment.number {
            self.index.announce_new_segment();
        }
    }

    fn add_or_queue(&self, write: Write) {
        let mut backlog = self.backlog.lock();
        let ready = self.checked_database().filter(|_| backlog.writes.is_empty());
        if ready.is_some_and(|database| self.apply(&database, &write).is_ok()) {
            return;
        }
        backlog.writes.push(write);
        let is_full = backlog.writes.len() >= MAX_WAITING_WRITES;
        drop(backlog);
        if is_full {
            let _ = self.database();
        }
    }

    /// After its file has gone.
    pub(crate) fn forget_segment(&self, segment: SegmentId) -> Result<()> {
        self.ranges.forget(segment);
        self.usage.lock().clear();
        let database = self.database()?;
        if database.get(&self.key(Table::Segments).segment(segment).0)?.is_some() {
            self.remove_keys(&database, &[segment])?;
            self.usage.lock().clear();
        }
        Ok(())
    }

    /// If the database fails meanwhile, or a range file is found damaged, `work` is done again once that is mended.
    pub(crate) fn with_database<T>(&self, mut work: impl FnMut(&Database) -> Result<T>) -> Result<T> {
        let mut database = self.database()?;
        for _ in 0..MAX_MENDS {
            match work(&database) {
                Err(_) if database.has_failed() || self.ranges.is_damaged() => drop(database),
                result => return result,
            }
            database = self.database()?;
        }
        work(&database)
    }

    /// The database, with an entry for all that has been written to the segments.
    pub(crate) fn database(&self) -> Result<Arc<Database>> {
        // A thread that is stuck in the database may hold any of the locks below.
        ensure!(!self.index.is_stuck(), "the index is damaged, and is rebuilt at the next start");
        let _one_at_a_time = self.checking.lock();
        let caught_up = self.index.open().and_then(|database| match self.catch_up(&database) {
            Err(_) if database.has_failed() => {
                drop(database);
                self.index.open().and_then(|database| self.catch_up(&database).map(|()| database))
            }
            result => result.map(|()| database),
        });
        // The next try finds those writes in the segments.
        caught_up.inspect_err(|_| *self.backlog.lock() = Backlog::default())
    }

    pub(crate) fn checked_database(&self) -> Option<Arc<Database>> {
        self.index.current().filter(|database| database.opening == self.checked_opening.load(Ordering::SeqCst))
    }

    fn catch_up(&self, database: &Database) -> Result<()> {
        if self.checked_opening.load(Ordering::SeqCst) != database.opening || self.ranges.is_damaged() {
            // Until this has succeeded, writes wait in the backlog.
            self.checked_opening.store(0, Ordering::SeqCst);
            self.check_segments(database)?;
            self.usage.lock().clear();
        }
        let mut backlog = self.backlog.lock();
        for write in std::mem::take(&mut *backlog).writes {
            if self.ranges.size_of(write.segment).is_none() {
                self.apply(database, &write)?;
            }
        }
        self.checked_opening.store(database.opening, Ordering::SeqCst);
        Ok(())
    }

    /// Indexes every segment again whose size differs from what the index has of it.
    fn check_segments(&self, database: &Database) -> Result<()> {
        let present = segments::list(&self.dir)?;
        self.ranges.check(&present)?;
        let marks = BTreeMap::from_iter(self.marks(database)?);
        let began = self.backlog.lock().began;
        for &segment in &present {
            let size = self.stamp(segment).map_or(0, |(bytes, _)| bytes);
            let settled = self.ranges.size_of(segment);
            // What has been written since the start is in the backlog.
            let size_at_start = began.filter(|began| began.segment == segment).map_or(size, |began| began.offset);
            if settled == Some(size) || marks.get(&segment) == Some(&size_at_start) {
                continue;
            }
            if settled.is_none() && Some(&segment) != present.last() {
                self.settle_by_scan(segment, size)?;
            } else {
                self.index_segment(database, segment, size_at_start)?;
            }
        }
        // The keys of a segment that is gone would count against quotas for good.
        let gone = Vec::from_iter(marks.into_keys().filter(|segment| present.binary_search(segment).is_err()));
        if gone.is_empty() { Ok(()) } else { self.remove_keys(database, &gone) }
    }

    /// Says whether any key was new.
    pub(crate) fn index_segment(&self, database: &Database, segment: SegmentId, bytes: u64) -> Result<bool> {
        let mut entries = Vec::new();
        self.scan(segment, |_, found| entries.extend(found))?;
        self.apply(database, &Write { entries, segment, end: bytes })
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
                    if let Some((header, (_, stored))) = as_header(&frame).zip(as_body(body)) {
                        let entry = self.block_entry(&header, at(body), frame.end());
                        visit(Item::Block(StoredBlock { header, body: stored }), vec![entry]);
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

    /// Says whether any key was new. A scan may have found them first.
    fn apply(&self, database: &Database, Write { entries, segment, end }: &Write) -> Result<bool> {
        let mut rows = BTreeMap::new();
        let mut usage = self.usage.lock();
        let is_counted_already = self.ranges.size_of(*segment).is_some();
        for entry in entries {
            if database.get(&entry.key.0)?.is_some() {
                continue;
            }
            rows.insert(entry.key.0.clone(), entry.value());
            if let Some((origin, size)) = entry.charge.as_ref().filter(|_| !is_counted_already) {
                usage.entry(origin.clone()).and_modify(|sum| *sum += size);
            }
        }
        let has_new_keys = !rows.is_empty();
        // The mark goes last, so that a crash before it has the segment scanned again.
        let mark = (self.key(Table::Segments).segment(*segment).0, end.to_be_bytes().into());
        database.insert_in_order(rows.into_iter().chain([mark]).collect()).map(|()| has_new_keys)
    }
}
