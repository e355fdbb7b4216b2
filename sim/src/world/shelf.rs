//! A shelf in memory. It can be full, fail at random, and lose what was not synced.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Result, ensure};
use custos_evidence::Span;
use custos_evidence::audit::{Loss, Receipt};
use custos_evidence::body::Summary;
use custos_evidence::encoding::encoded_size;
use custos_evidence::finding::Finding;
use custos_evidence::header::SignedHeader;
use custos_evidence::lot::Lot;
use custos_evidence::note::{Cursor, Note};
use custos_evidence::retention::Expiry;
use custos_evidence::stored::StoredBlock;
use custos_evidence::{Name, NodeId, Signed, Timestamp, Window};
use custos_protocol::host::EarlierNotes;
use custos_protocol::host::{self, Item, Segment, Shelf, UnsignedBodies, WriteTicket};

/// A few blocks, so that a short run closes many.
const FULL_SEGMENT_BYTES: u64 = 16 << 10;
const DISK_BYTES: u64 = 1 << 40;
/// On a bad disk, one access in so many fails.
const ONE_FAILURE_IN: u8 = 8;

/// What a host's two shelves share.
pub(crate) struct Disk {
    /// By the host's clock.
    pub(super) time: Cell<Timestamp>,
    pub(crate) is_full: Cell<bool>,
    pub(crate) is_bad: Cell<bool>,
    /// A colluder stores no finding, and so reports none.
    pub(crate) drops_findings: Cell<bool>,
    /// It saves a large fleet's memory.
    pub(super) forgets_sent_notes: Cell<bool>,
    /// What the world has not looked at yet.
    pub(super) new_notes: RefCell<Vec<Rc<Note>>>,
    random: RefCell<fastrand::Rng>,
}

pub(crate) struct MemoryShelf {
    disk: Rc<Disk>,
    pub(crate) contents: RefCell<Contents>,
}

type ShelvedBlock = Stored<Rc<[u8]>>;

#[derive(Clone, Default)]
pub(crate) struct Contents {
    /// Several under one number after a fork.
    blocks: BTreeMap<(NodeId, u64), Vec<ShelvedBlock>>,
    /// By their places.
    notes: BTreeMap<u64, Stored<Rc<Note>>>,
    /// Those of commits that have begun, until their headers are synced.
    bodies: UnsignedBodies,
    segments: BTreeMap<u64, SegmentFile>,
    open_segment: Option<u64>,
    last_place: u64,
    synced_place: u64,
    usage: BTreeMap<Name, u64>,
    /// How many segments have been deleted.
    pub(crate) discards: u64,
}

#[derive(Clone)]
struct Stored<T> {
    item: T,
    /// Rises with each write.
    place: u64,
    segment: u64,
    bytes: u64,
}

#[derive(Clone, Copy)]
struct SegmentFile {
    began: Timestamp,
    last_written: Timestamp,
    bytes: u64,
}

impl Disk {
    pub(super) fn new(random: fastrand::Rng) -> Self {
        Self {
            time: Cell::default(),
            is_full: Cell::default(),
            is_bad: Cell::default(),
            drops_findings: Cell::default(),
            forgets_sent_notes: Cell::default(),
            new_notes: RefCell::default(),
            random: RefCell::new(random),
        }
    }

    pub(super) fn write(&self) -> Result<()> {
        ensure!(!self.is_full.get(), "the disk is full");
        self.read()
    }

    fn read(&self) -> Result<()> {
        ensure!(!self.is_bad.get() || self.random.borrow_mut().u8(..ONE_FAILURE_IN) > 0, "the disk has failed");
        Ok(())
    }
}

impl Contents {
    /// Each copy under this number, as it would be served.
    pub(crate) fn copies(&self, origin: &NodeId, number: u64) -> impl Iterator<Item = &Rc<[u8]>> + use<'_> {
        self.blocks.get(&(origin.clone(), number)).into_iter().flatten().map(|stored| &stored.item)
    }

    /// The origin and number of each block.
    pub(crate) fn places(&self) -> impl DoubleEndedIterator<Item = &(NodeId, u64)> + ExactSizeIterator {
        self.blocks.keys()
    }

    pub(crate) fn notes(&self) -> impl Iterator<Item = &Note> {
        self.notes.values().map(|stored| &*stored.item)
    }

    /// As root would: other bytes in the block's place, or none.
    pub(crate) fn overwrite(&mut self, origin: &NodeId, number: u64, bytes: Option<Vec<u8>>) {
        let key = (origin.clone(), number);
        match bytes {
            Some(bytes) => {
                self.blocks.get_mut(&key).into_iter().flatten().for_each(|it| it.item = bytes.clone().into())
            }
            None => _ = self.blocks.remove(&key),
        }
    }

    #[cfg(test)]
    pub(crate) fn forget_notes(&mut self, is_going: impl Fn(&Note) -> bool) {
        self.notes.retain(|_, stored| !is_going(&stored.item));
    }

    /// As if `origin` had sent so many bytes of blocks that nobody cares about.
    pub(crate) fn charge(&mut self, origin: &Name, bytes: u64) {
        *self.usage.entry(origin.clone()).or_default() += bytes;
    }

    /// As a power cut would. Notes are synced as they are written.
    pub(super) fn lose_unsynced(&mut self) {
        let synced = self.synced_place;
        self.remove_blocks(|stored| stored.place > synced);
    }

    fn store<T>(&mut self, item: T, origin: &Name, bytes: usize, time: Timestamp) -> Stored<T> {
        let is_full = |number: &u64| self.segments.get(number).is_none_or(|file| file.bytes >= FULL_SEGMENT_BYTES);
        self.last_place += 1;
        let segment = self.open_segment.filter(|number| !is_full(number)).unwrap_or(self.last_place);
        self.open_segment = Some(segment);
        let file = self.segments.entry(segment).or_insert(SegmentFile { began: time, last_written: time, bytes: 0 });
        file.last_written = time;
        file.bytes += bytes as u64;
        *self.usage.entry(origin.clone()).or_default() += bytes as u64;
        Stored { item, place: self.last_place, segment, bytes: bytes as u64 }
    }

    fn add_block(&mut self, block: &StoredBlock<'_>, time: Timestamp) {
        let (header, encoded) = (block.header.unchecked(), block.encode());
        let bytes = encoded.len();
        let stored = self.store(encoded.into(), &header.node.name, bytes, time);
        self.blocks.entry((header.node.clone(), header.number)).or_insert_with(|| Vec::with_capacity(1)).push(stored);
    }

    fn add_note(&mut self, note: Rc<Note>, time: Timestamp) {
        let stored = self.store(Rc::clone(&note), &origin_of(&note).name, encoded_size(&*note), time);
        self.notes.insert(stored.place, stored);
    }

    fn sync(&mut self) {
        self.synced_place = self.last_place;
    }

    fn remove_blocks(&mut self, is_going: impl Fn(&Stored<Rc<[u8]>>) -> bool) {
        for ((origin, _), copies) in &mut self.blocks {
            let gone: u64 = copies.extract_if(.., |stored| is_going(stored)).map(|stored| stored.bytes).sum();
            self.usage.entry(origin.name.clone()).and_modify(|bytes| *bytes -= gone);
        }
        self.blocks.retain(|_, copies| !copies.is_empty());
    }

    fn numbers_of(&self, origin: &NodeId, from: u64, to: u64) -> impl DoubleEndedIterator<Item = u64> + use<'_> {
        self.blocks.range((origin.clone(), from)..(origin.clone(), to.max(from))).map(|((_, number), _)| *number)
    }

    fn headers(&self, origin: &NodeId, number: u64) -> Vec<SignedHeader> {
        self.copies(origin, number).filter_map(|bytes| StoredBlock::decode(bytes).ok()).map(|it| it.header).collect()
    }

    fn summaries<'a>(&'a self, origin: &'a NodeId) -> impl Iterator<Item = (u64, Summary)> + 'a {
        let headers = self.numbers_of(origin, 0, u64::MAX).flat_map(|number| self.headers(origin, number));
        headers.map(|header| (header.unchecked().number, header.unchecked().body))
    }

    /// In the order of their last blocks.
    fn receipts(&self, origin: &NodeId) -> Vec<&Signed<Receipt>> {
        let of_origin = self.notes().filter(|note| origin_of(note) == origin);
        let mut receipts: Vec<_> = of_origin
            .filter_map(|note| if let Note::Receipt { receipt, .. } = note { Some(receipt) } else { None })
            .collect();
        receipts.sort_by_key(|receipt| receipt.unchecked().blocks.last());
        receipts
    }

    fn items_of(&self, segment: &Segment) -> (Vec<Rc<[u8]>>, Vec<Rc<Note>>) {
        let blocks = self.blocks.values().flatten().filter(|it| it.segment == segment.number);
        let notes = self.notes.values().filter(|it| it.segment == segment.number);
        (blocks.map(|it| Rc::clone(&it.item)).collect(), notes.map(|it| Rc::clone(&it.item)).collect())
    }
}

impl MemoryShelf {
    pub(super) fn new(disk: &Rc<Disk>) -> Self {
        Self { disk: Rc::clone(disk), contents: RefCell::default() }
    }

    fn look<T>(&self, look: impl FnOnce(&Contents) -> T) -> Result<T> {
        self.disk.read().map(|()| look(&self.contents.borrow()))
    }

    fn change(&self, change: impl FnOnce(&mut Contents, Timestamp)) -> Result<()> {
        self.disk.write().map(|()| change(&mut self.contents.borrow_mut(), self.disk.time.get()))
    }
}

impl Shelf for MemoryShelf {
    fn begin_block(&self, number: u64, body: &[u8]) -> Result<()> {
        self.change(|contents, _| {
            contents.sync();
            contents.bodies = UnsignedBodies::from([(number, body.to_vec())]);
        })
    }

    fn finish_block(&self, block: &StoredBlock<'_>) -> Result<()> {
        self.put(block)
    }

    fn unsigned_bodies(&self, first: u64) -> Result<UnsignedBodies> {
        self.look(|contents| {
            let is_unsigned = |number: u64| number >= first && contents.places().all(|(_, signed)| *signed != number);
            contents.bodies.clone().into_iter().filter(|(number, _)| is_unsigned(*number)).collect()
        })
    }

    fn ticket(&self) -> WriteTicket {
        WriteTicket { mishaps: 0 }
    }

    fn put(&self, block: &StoredBlock<'_>) -> Result<()> {
        self.change(|contents, time| contents.add_block(block, time))
    }

    fn sync(&self, _: &WriteTicket) -> Result<()> {
        self.disk.read().map(|()| self.contents.borrow_mut().sync())
    }

    fn put_notes(&self, notes: &[Note]) -> Result<()> {
        let is_dropped = |note: &Note| self.disk.drops_findings.get() && matches!(note, Note::Finding(_));
        for note in notes.iter().filter(|note| !is_dropped(note)).cloned().map(Rc::new) {
            // It syncs only itself. A real disk may do no more, when the blocks before it are in an earlier segment.
            self.change(|contents, time| contents.add_note(Rc::clone(&note), time))?;
            self.disk.new_notes.borrow_mut().push(note);
        }
        Ok(())
    }

    fn read(&self, origin: &NodeId, number: u64) -> Result<Result<Vec<u8>, Loss>> {
        self.look(|contents| contents.copies(origin, number).next().map(|bytes| bytes.to_vec()).ok_or(Loss::Gone))
    }

    fn rivals(&self, origin: &NodeId, number: u64, limit: usize) -> Result<Vec<Vec<u8>>> {
        self.look(|contents| contents.copies(origin, number).take(limit).map(|bytes| bytes.to_vec()).collect())
    }

    fn headers(&self, origin: &NodeId, number: u64) -> Result<Vec<SignedHeader>> {
        self.look(|contents| contents.headers(origin, number))
    }

    fn highest_header(&self, origin: &NodeId) -> Result<Option<SignedHeader>> {
        self.look(|contents| contents.headers(origin, contents.numbers_of(origin, 0, u64::MAX).next_back()?).pop())
    }

    fn next_listed(&self, origin: &NodeId, number: u64) -> Result<Option<u64>> {
        self.look(|contents| contents.numbers_of(origin, number, u64::MAX).next())
    }

    fn listed_below(&self, origin: &NodeId, number: u64) -> Result<Option<u64>> {
        self.look(|contents| contents.numbers_of(origin, 0, number).next_back())
    }

    fn blocks_dated(&self, origin: &NodeId, window: Window) -> Result<Option<Span>> {
        self.look(|contents| {
            let within = contents.summaries(origin).filter(|(_, body)| window.overlaps(body.earliest, body.latest));
            within.filter_map(|(number, _)| Span::single(number)).reduce(Span::hull)
        })
    }

    fn first_block_dated(&self, origin: &NodeId, window: Window) -> Result<Option<u64>> {
        self.look(|contents| contents.summaries(origin).find(|(_, body)| window.contains(body.latest)).map(|it| it.0))
    }

    fn notes_before(&self, cursor: Option<Cursor>, bytes: usize) -> Result<EarlierNotes> {
        self.look(|contents| {
            let (mut earlier, mut size) = (EarlierNotes::default(), 0);
            for (_, stored) in contents.notes.range(..cursor.map_or(u64::MAX, |Cursor([_, place, _])| place)).rev() {
                let cursor = Cursor([stored.segment, stored.place, 0]);
                earlier.notes.insert(0, Note::clone(&stored.item));
                earlier.ends = Some([cursor, earlier.ends.map_or(cursor, |[_, last]| last)]);
                size += stored.bytes as usize;
                if size >= bytes {
                    break;
                }
            }
            earlier
        })
    }

    fn notes_after(&self, cursor: Cursor, bytes: usize) -> Result<(Vec<Note>, Cursor)> {
        let Cursor([segment, place, _]) = cursor;
        if self.disk.forgets_sent_notes.get() {
            // A repair asks for lots.
            let notes = &mut self.contents.borrow_mut().notes;
            notes.retain(|kept, stored| *kept > place || matches!(*stored.item, Note::Lot(_)));
        }
        self.look(|contents| {
            let after = if contents.segments.contains_key(&segment) { place } else { 0 };
            let mut batch = (Vec::new(), cursor);
            let mut size = 0;
            for (_, stored) in contents.notes.range(after + 1..) {
                batch.0.push(Note::clone(&stored.item));
                batch.1 = Cursor([stored.segment, stored.place, 0]);
                size += stored.bytes as usize;
                if size >= bytes {
                    break;
                }
            }
            batch
        })
    }

    fn receipts(&self, origin: &NodeId, from: u64, limit: usize) -> Result<(Vec<Signed<Receipt>>, Option<u64>)> {
        let end_of = |receipt: &Signed<Receipt>| receipt.unchecked().blocks.last();
        self.look(|contents| {
            let mut receipts: Vec<_> = contents.receipts(origin).into_iter().filter(|it| end_of(it) >= from).collect();
            let more_from = receipts.get(limit).map(|next| end_of(next).max(from.saturating_add(1)));
            receipts.retain(|receipt| more_from.is_none_or(|more| end_of(receipt) < more));
            (receipts.into_iter().cloned().collect(), more_from)
        })
    }

    fn lots(&self, origin: &NodeId, from: u64, limit: usize) -> Result<Vec<Lot>> {
        self.look(|contents| {
            let lots = contents.notes().filter_map(|note| if let Note::Lot(lot) = note { Some(lot) } else { None });
            let mut lots = Vec::from_iter(lots.filter(|lot| lot.last_block() >= from && lot.origin() == origin));
            lots.sort_by_key(|lot| lot.last_block());
            lots.into_iter().take(limit).cloned().collect()
        })
    }

    fn signed_for_by(&self, origin: &NodeId, time: Timestamp) -> Result<Option<u64>> {
        self.look(|contents| {
            let receipts = contents.receipts(origin).into_iter().map(Signed::unchecked);
            receipts.filter(|receipt| receipt.time <= time).map(|receipt| receipt.blocks.last()).max()
        })
    }

    fn findings<'a>(&'a self, origin: &'a NodeId) -> Result<Box<dyn Iterator<Item = Finding> + 'a>> {
        let as_finding = |note: &Note| if let Note::Finding(finding) = note { Some(finding.clone()) } else { None };
        let findings: Vec<_> = self.look(|contents| {
            contents.notes().filter(|note| origin_of(note) == origin).filter_map(as_finding).collect()
        })?;
        Ok(Box::new(findings.into_iter()))
    }

    fn expiries<'a>(&'a self, origin: &'a NodeId) -> Result<Box<dyn Iterator<Item = Expiry> + 'a>> {
        let as_expiry = |note: &Note| if let Note::Expiry(expiry) = note { Some(expiry.clone()) } else { None };
        let mut expiries: Vec<_> = self.look(|contents| {
            contents.notes().filter(|note| origin_of(note) == origin).filter_map(as_expiry).collect()
        })?;
        expiries.sort_by_key(Expiry::last_block);
        Ok(Box::new(expiries.into_iter().rev()))
    }

    fn disk(&self) -> Result<host::Disk> {
        Ok(host::Disk { size: DISK_BYTES, free: if self.disk.is_full.get() { 0 } else { DISK_BYTES / 2 } })
    }

    fn bytes(&self) -> Result<u64> {
        self.look(|contents| contents.segments.values().map(|file| file.bytes).sum())
    }

    fn usage(&self, origin: &Name) -> Result<u64> {
        self.look(|contents| contents.usage.get(origin).copied().unwrap_or(0))
    }

    fn close_segment_if_older(&self, age: Duration) -> Result<()> {
        let now = self.disk.time.get();
        let contents = &mut *self.contents.borrow_mut();
        let is_old = |file: &SegmentFile| file.began > now || file.began.plus(age) <= now;
        if contents.open_segment.take_if(|open| contents.segments.get(open).is_some_and(is_old)).is_some() {
            contents.sync();
        }
        Ok(())
    }

    fn closed_segments(&self) -> Result<Vec<Segment>> {
        self.look(|contents| {
            let closed = contents.segments.iter().filter(|(number, _)| Some(**number) != contents.open_segment);
            closed
                .map(|(&number, file)| Segment { number, salt: 0, bytes: file.bytes, last_written: file.last_written })
                .collect()
        })
    }

    fn visit(&self, segment: &Segment, visit: &mut dyn FnMut(Item<'_>)) -> Result<()> {
        let (blocks, notes) = self.look(|contents| contents.items_of(segment))?;
        blocks.iter().filter_map(|bytes| StoredBlock::decode(bytes).ok()).map(Item::Block).for_each(&mut *visit);
        notes.iter().map(|note| Item::Note(Note::clone(note))).for_each(visit);
        Ok(())
    }

    fn notes_just_after(&self, segment: &Segment, _: usize) -> Result<Vec<Note>> {
        self.look(|contents| {
            let later = contents.notes.values().filter(|stored| stored.segment > segment.number);
            later.take(32).map(|stored| Note::clone(&stored.item)).collect()
        })
    }

    fn discard(&self, segment: &Segment, is_wanted: &mut dyn FnMut(&Item<'_>) -> bool) -> Result<()> {
        let (blocks, notes) = self.look(|contents| contents.items_of(segment))?;
        for block in blocks.iter().filter_map(|bytes| StoredBlock::decode(bytes).ok()) {
            if is_wanted(&Item::Block(block.clone())) {
                self.put(&block)?;
            }
        }
        for note in notes.into_iter().filter(|note| is_wanted(&Item::Note(Note::clone(note)))) {
            self.change(|contents, time| contents.add_note(note, time))?;
        }
        let contents = &mut *self.contents.borrow_mut();
        contents.sync();
        contents.remove_blocks(|stored| stored.segment == segment.number);
        for (_, note) in contents.notes.extract_if(.., |_, stored| stored.segment == segment.number) {
            contents.usage.entry(origin_of(&note.item).name.clone()).and_modify(|bytes| *bytes -= note.bytes);
        }
        contents.segments.remove(&segment.number);
        contents.discards += 1;
        Ok(())
    }
}

fn origin_of(note: &Note) -> &NodeId {
    match note {
        Note::Receipt { receipt, .. } => &receipt.unchecked().origin,
        Note::Finding(finding) => finding.accused(),
        Note::Expiry(expiry) => &expiry.last.unchecked().node,
        Note::Lot(lot) => lot.origin(),
    }
}
