//! Keeping a shelf's part of the index in step with its segments.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};
use custos_evidence::encoding::decode;
use custos_evidence::header::SignedHeader;
use custos_evidence::stored::StoredBlock;
use custos_evidence::{Name, NodeId, Timestamp, Window};

use crate::frame::{Frame, Kind};
use crate::index::{self, Change, Database, Key, Row, Table};
use crate::segments::{self, Position, SegmentId};
use crate::shelf::{as_body, as_header};
use crate::{Item, Shelf};

/// More than an hour of blocks. Later writes wait for the database.
const MAX_WAITING_WRITES: usize = 16_384;
/// How many keys are read, or removed, at a time.
const KEYS_AT_ONCE: usize = 1024;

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

impl Backlog {
    pub(crate) fn after(began: Option<Position>) -> Self {
        Self { began, writes: Vec::new() }
    }
}

impl Shelf {
    /// The bytes that all generations of `origin` take here, with the notes about them.
    pub fn usage(&self, origin: &Name) -> Result<u64> {
        self.with_database(|database| {
            let mut usage = self.usage.lock();
            if let Some(bytes) = usage.get(origin) {
                return Ok(*bytes);
            }
            let tables = [Table::Blocks, Table::Receipts, Table::Findings, Table::Expiries, Table::Lots].into_iter();
            let rows = tables.flat_map(|table| database.rows_under(&self.key(table).name(origin).0));
            let sizes = rows.map(|row| Ok(row?.value.first_chunk().map_or(0, |size| u64::from_be_bytes(*size))));
            let bytes = sizes.sum::<Result<u64>>()?;
            usage.insert(origin.clone(), bytes);
            Ok(bytes)
        })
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
        let mut dates = self.dates(self.key(Table::Blocks).node(origin));
        Ok(dates
            .find(|it| it.as_ref().map_or(true, |(_, [_, latest])| window.contains(*latest)))
            .transpose()?
            .map(|(number, _)| number))
    }

    /// The highest block below `number` that the index lists.
    pub fn listed_below(&self, origin: &NodeId, number: u64) -> Result<Option<u64>> {
        let prefix = self.key(Table::Blocks).node(origin);
        let last = self.with_database(|it| it.last_key(prefix.0.clone()..prefix.clone().number(number).0))?;
        Ok(last.and_then(|key| index::parse(&key)).map(|(number, _)| number))
    }

    fn visit_dates(&self, prefix: &Key, mut visit: impl FnMut(u64, [Timestamp; 2])) -> Result<()> {
        self.dates(prefix.clone()).try_for_each(|entry| entry.map(|(number, dates)| visit(number, dates)))
    }

    fn dates(&self, prefix: Key) -> impl Iterator<Item = Result<(u64, [Timestamp; 2])>> {
        let parse = |Row { key, value }| {
            let [_, earliest, latest] = value.as_chunks().0 else { return None };
            Some((index::parse(&key)?.0, [earliest, latest].map(|time| Timestamp(u64::from_be_bytes(*time)))))
        };
        self.rows_under(prefix).filter_map(move |row| row.map(parse).transpose())
    }

    /// It reads a page at a time, so that it can go on after a rebuild.
    fn rows_under(&self, prefix: Key) -> impl Iterator<Item = Result<Row>> {
        let mut next_start = Some(prefix.clone());
        let pages = std::iter::from_fn(move || match self.page(&prefix, &next_start.take()?, KEYS_AT_ONCE) {
            Ok(rows) => {
                // No key lies between a key and the same with a zero byte after it.
                next_start = rows.get(KEYS_AT_ONCE - 1).map(|last| Key([&last.key[..], &[0]].concat()));
                Some(Vec::from_iter(rows.into_iter().map(Ok)))
            }
            Err(error) => Some(vec![Err(error)]),
        });
        pages.flatten()
    }

    fn page(&self, prefix: &Key, start: &Key, limit: usize) -> Result<Vec<Row>> {
        let is_within = |row: &Result<Row>| row.as_ref().map_or(true, |row| row.key.starts_with(&prefix.0));
        self.with_database(|database| database.rows(start.0.clone()..).take_while(is_within).take(limit).collect())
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
        Ok(self.page(prefix, start, limit)?.iter().filter_map(|row| index::parse(&row.key)).collect())
    }

    pub(crate) fn find_last(&self, prefix: &Key) -> Result<Option<(u64, Position)>> {
        let last = self.with_database(|database| database.last_key_under(&prefix.0))?;
        Ok(last.and_then(|key| index::parse(&key)))
    }

    /// Adds `entries`, and with them the mark that `segment` is indexed up to `end`.
    ///
    /// No trouble of the index fails a write to the segments. Whatever it misses, its next opening finds there.
    pub(crate) fn add_entries(&self, entries: Vec<Entry>, segment: SegmentId, end: u64) {
        if self.index.is_stuck() {
            return;
        }
        let mut backlog = self.backlog.lock();
        let write = Write { entries, segment, end };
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

    pub(crate) fn remove_entries(&self, entries: Vec<Entry>, segment: SegmentId) -> Result<()> {
        let database = self.database()?;
        let mut change = Change::from([(self.key(Table::Segments).segment(segment).0, None)]);
        let mut usage = self.usage.lock();
        for Entry { key, charge, .. } in entries {
            // An opening since the segment's removal has dropped its keys already.
            if let Some((origin, size)) = charge
                && database.get(&key.0)?.is_some()
            {
                usage.entry(origin).and_modify(|sum| *sum = sum.saturating_sub(size));
            }
            change.insert(key.0, None);
        }
        database.change(change)
    }

    /// If the database fails meanwhile, `work` is done again on a new one.
    pub(crate) fn with_database<T>(&self, mut work: impl FnMut(&Database) -> Result<T>) -> Result<T> {
        let database = self.database()?;
        let result = work(&database);
        if result.is_ok() || !database.has_failed() {
            return result;
        }
        drop(database);
        work(&*self.database()?)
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

    fn checked_database(&self) -> Option<Arc<Database>> {
        self.index.current().filter(|database| database.opening == self.checked_opening.load(Ordering::SeqCst))
    }

    fn catch_up(&self, database: &Database) -> Result<()> {
        if self.checked_opening.load(Ordering::SeqCst) != database.opening {
            self.check_segments(database)?;
            self.usage.lock().clear();
        }
        let mut backlog = self.backlog.lock();
        for write in std::mem::take(&mut *backlog).writes {
            self.apply(database, &write)?;
        }
        self.checked_opening.store(database.opening, Ordering::SeqCst);
        Ok(())
    }

    /// Indexes every segment again whose size differs from its mark.
    fn check_segments(&self, database: &Database) -> Result<()> {
        let present = segments::list(&self.dir)?;
        let began = self.backlog.lock().began;
        for &segment in &present {
            let bytes = began.filter(|began| began.segment == segment).map(|began| began.offset);
            let bytes = bytes.unwrap_or_else(|| self.stamp(segment).map_or(0, |(bytes, _)| bytes));
            let mark = database.get(&self.key(Table::Segments).segment(segment).0)?;
            if mark.as_deref() != Some(&bytes.to_be_bytes()) {
                self.index_segment(database, segment, bytes)?;
            }
        }
        self.forget_all_but(database, &present)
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
        for Entry { key, charge, dates } in entries {
            if database.get(&key.0)?.is_some() {
                continue;
            }
            let words = charge.iter().map(|(_, size)| *size).chain(dates.iter().flatten().map(|time| time.0));
            rows.insert(key.0.clone(), words.flat_map(u64::to_be_bytes).collect());
            if let Some((origin, size)) = charge {
                usage.entry(origin.clone()).and_modify(|sum| *sum += size);
            }
        }
        let has_new_keys = !rows.is_empty();
        // The mark goes last, so that a crash before it has the segment scanned again.
        let mark = (self.key(Table::Segments).segment(*segment).0, end.to_be_bytes().into());
        database.insert_in_order(rows.into_iter().chain([mark]).collect()).map(|()| has_new_keys)
    }

    /// The keys of a segment that is gone would count against quotas for good.
    fn forget_all_but(&self, database: &Database, present: &[SegmentId]) -> Result<()> {
        let marks = self.key(Table::Segments);
        let mut gone = BTreeSet::new();
        for mark in database.rows_under(&marks.0) {
            gone.extend(index::parse_mark(&mark?.key).filter(|segment| present.binary_search(segment).is_err()));
        }
        if gone.is_empty() {
            return Ok(());
        }
        let mut removals = Change::new();
        for row in database.rows_under(&[self.tag]) {
            let key = row?.key;
            if !key.starts_with(&marks.0) && index::parse(&key).is_some_and(|(_, at)| gone.contains(&at.segment)) {
                removals.insert(key.to_vec(), None);
            }
            if removals.len() >= KEYS_AT_ONCE {
                database.change(std::mem::take(&mut removals))?;
            }
        }
        removals.extend(gone.into_iter().map(|segment| (marks.clone().segment(segment).0, None)));
        database.change(removals)
    }
}
