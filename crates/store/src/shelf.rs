//! One folder of segments with its part of the index.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use anyhow::{Result, ensure};
use custos_evidence::audit::Loss;
use custos_evidence::encoding::{decode, encode};
use custos_evidence::header::SignedHeader;
use custos_evidence::stored::StoredBlock;
use custos_evidence::{Name, NodeId};
use custos_protocol::host::{UnsignedBodies, WriteTicket};
use parking_lot::Mutex;

use crate::frame::{self, Frame, Kind};
use crate::index::Index;
use crate::indexing::Backlog;
use crate::ranges::Ranges;
use crate::segments::{self, Appender, PREAMBLE_BYTES, Position, SegmentId};

const SHORTEST_TAIL_BYTES: u64 = 64 << 10;

pub struct Shelf {
    pub(crate) dir: PathBuf,
    pub(crate) tag: u8,
    pub(crate) index: Arc<Index>,
    pub(crate) ranges: Ranges,
    /// Held while segments are moved from sled to the range files.
    pub(crate) settling: Mutex<()>,
    /// The number of the segment that was written to last.
    pub(crate) newest_written: AtomicU64,
    pub(crate) appender: Mutex<Appender>,
    pub(crate) backlog: Mutex<Backlog>,
    /// Held while the database is checked against the segments.
    pub(crate) checking: Mutex<()>,
    /// The opening of the database for which that has been done.
    pub(crate) checked_opening: AtomicU64,
    /// The size and time of each damaged segment when it was last searched.
    searched: Mutex<BTreeMap<SegmentId, (u64, SystemTime)>>,
    /// Where the body that awaits its header begins and ends.
    pub(crate) awaiting_header: Mutex<Option<(Position, u64)>>,
    /// The bytes of each origin that has been asked about.
    pub(crate) usage: Mutex<BTreeMap<Name, u64>>,
    /// Rises before the keys of a segment go, and so whenever blocks may have moved.
    pub(crate) discards: AtomicU64,
}

impl Shelf {
    pub(crate) fn open(dir: PathBuf, tag: u8, index: Arc<Index>, ranges_dir: PathBuf) -> Result<Self> {
        let appender = Appender::open(dir.clone())?;
        Ok(Self {
            dir,
            tag,
            index,
            ranges: Ranges::new(ranges_dir),
            settling: Mutex::default(),
            newest_written: AtomicU64::default(),
            backlog: Mutex::new(Backlog::after(appender.end())),
            appender: Mutex::new(appender),
            checking: Mutex::default(),
            checked_opening: AtomicU64::default(),
            searched: Mutex::default(),
            awaiting_header: Mutex::default(),
            usage: Mutex::default(),
            discards: AtomicU64::default(),
        })
    }

    /// The first step of a commit. The body is durable when this returns.
    pub fn begin_block(&self, number: u64, body: &[u8]) -> Result<()> {
        let mut appender = self.appender.lock();
        let place = appender.append(&[(Kind::Body, &[&number.to_be_bytes(), body])])?;
        appender.sync()?;
        *self.awaiting_header.lock() = Some(place);
        Ok(())
    }

    /// The last step of a commit. It needs no sync, because the sealed state holds this header until the next one.
    pub fn finish_block(&self, block: &StoredBlock<'_>) -> Result<()> {
        let mut appender = self.appender.lock();
        appender.drop_if_replaced();
        let (body, end) = self.append_header(&mut appender, block)?;
        self.add_entries(vec![self.block_entry(&block.header, body, end)], body.segment, end);
        Ok(())
    }

    /// If its body is no longer the last frame, the whole block is written again.
    fn append_header(&self, appender: &mut Appender, block: &StoredBlock<'_>) -> Result<(Position, u64)> {
        let is_last_frame = |(body, end): &(Position, u64)| appender.end() == Some(Position { offset: *end, ..*body });
        let Some((body, _)) = self.awaiting_header.lock().take().filter(is_last_frame) else {
            let place = append_block(appender, block)?;
            return appender.sync().map(|()| place);
        };
        Ok((body, appender.append(&[(Kind::Header, &[&encode(&block.header)])])?.1))
    }

    pub fn ticket(&self) -> WriteTicket {
        let mut appender = self.appender.lock();
        appender.drop_if_replaced();
        WriteTicket { mishaps: appender.mishaps }
    }

    /// Adds a whole block. It is durable only after [`Shelf::sync`].
    pub fn put(&self, block: &StoredBlock<'_>) -> Result<()> {
        let mut appender = self.appender.lock();
        let (body, end) = append_block(&mut appender, block)?;
        self.add_entries(vec![self.block_entry(&block.header, body, end)], body.segment, end);
        Ok(())
    }

    pub fn sync(&self, ticket: &WriteTicket) -> Result<()> {
        let mut appender = self.appender.lock();
        appender.drop_if_replaced();
        appender.sync()?;
        ensure!(appender.mishaps == ticket.mishaps, "writes to {} may have been lost", self.dir.display());
        Ok(())
    }

    /// The encoded block; after a fork, the one stored first. An error is the disk's trouble and says nothing of the
    /// block.
    pub fn read(&self, origin: &NodeId, number: u64) -> Result<Result<Vec<u8>, Loss>> {
        let mut found = None;
        let loss = self.visit_copies(origin, number, |block| found = found.take().or_else(|| Some(block.encode())))?;
        Ok(found.ok_or(loss))
    }

    /// Up to `limit` different encoded blocks under this number.
    pub fn rivals(&self, origin: &NodeId, number: u64, limit: usize) -> Result<Vec<Vec<u8>>> {
        let mut blocks = Vec::new();
        self.visit_copies(origin, number, |block| {
            let block = (blocks.len() < limit).then(|| block.encode());
            blocks.extend(block.filter(|block| !blocks.contains(block)));
        })?;
        Ok(blocks)
    }

    /// The header of each intact block under this number. There are several only after a fork.
    pub fn headers(&self, origin: &NodeId, number: u64) -> Result<Vec<SignedHeader>> {
        let mut headers = Vec::new();
        self.visit_copies(origin, number, |block| headers.push(block.header))?;
        Ok(headers)
    }

    /// The header of the highest block that the index lists, if that block is intact.
    pub fn highest_header(&self, origin: &NodeId) -> Result<Option<SignedHeader>> {
        match self.listed_below(origin, u64::MAX)? {
            Some(number) => Ok(self.headers(origin, number)?.pop()),
            None => Ok(None),
        }
    }

    /// What a crash in the middle of a commit left at the end of the log, from block `first` on.
    pub fn unsigned_bodies(&self, first: u64) -> Result<UnsignedBodies> {
        for segment in segments::list(&self.dir)?.into_iter().rev() {
            let mut offset = self.stamp(segment).map_or(0, |(bytes, _)| bytes);
            for tail in std::iter::successors(Some(SHORTEST_TAIL_BYTES), |tail| tail.checked_mul(4)) {
                offset = offset.saturating_sub(tail).max(PREAMBLE_BYTES);
                let (mut bodies, mut lowest) = (UnsignedBodies::new(), None::<u64>);
                segment.scan(&self.dir, offset, |frame| {
                    // A lot may be all that the newest segment holds, and then the search has to go on.
                    if frame.kind == Kind::Note {
                        return;
                    }
                    let number = if let Some((number, body)) = as_body(&frame) {
                        bodies.extend((number >= first).then(|| (number, body.to_vec())));
                        number
                    } else {
                        let number = as_header(&frame).map_or(u64::MAX, |header| header.unchecked().number);
                        bodies.remove(&number);
                        number
                    };
                    lowest = Some(lowest.map_or(number, |lowest| lowest.min(number)));
                })?;
                match (lowest, offset == PREAMBLE_BYTES) {
                    (Some(lowest), is_whole) if is_whole || lowest < first => return Ok(bodies),
                    (_, true) => break,
                    (_, false) => {}
                }
            }
        }
        Ok(UnsignedBodies::new())
    }

    /// The size of the segments.
    pub fn bytes(&self) -> Result<u64> {
        Ok(segments::list(&self.dir)?.into_iter().filter_map(|id| self.stamp(id)).map(|(bytes, _)| bytes).sum())
    }

    /// Gives what to call the block if there is no intact copy.
    fn visit_copies(&self, origin: &NodeId, number: u64, mut visit: impl FnMut(StoredBlock<'_>)) -> Result<Loss> {
        loop {
            let (mut loss, mut found, mut look_again) = (Loss::Gone, false, false);
            let discards = self.discards.load(Ordering::SeqCst);
            for position in self.copies(origin, number)? {
                let body = self.frame_at(position)?;
                let after = |body: &Frame| self.frame_at(Position { offset: body.end(), ..position });
                let header = body.as_ref().map(after).transpose()?.flatten().as_ref().and_then(as_header);
                match (body.as_ref().and_then(as_body), header) {
                    (Some((_, body)), Some(header))
                        if (&header.unchecked().node, header.unchecked().number) == (origin, number) =>
                    {
                        found = true;
                        visit(StoredBlock { header, body });
                    }
                    _ => {
                        if self.stamp(position.segment).is_some_and(|(bytes, _)| bytes > position.offset) {
                            loss = Loss::Damaged;
                        }
                        look_again |= self.search_if_changed(position.segment)?;
                    }
                }
            }
            if found || (!look_again && discards == self.discards.load(Ordering::SeqCst)) {
                return Ok(loss);
            }
        }
    }

    /// An edit moves all the frames behind it, and those are still good. Says whether the search found a new place.
    fn search_if_changed(&self, segment: SegmentId) -> Result<bool> {
        let Some(stamp) = self.stamp(segment) else { return Ok(false) };
        let mut searched = self.searched.lock();
        if searched.get(&segment) == Some(&stamp) {
            return Ok(false);
        }
        let found_more = self.with_database(|database| self.index_segment(database, segment, stamp.0))?;
        searched.insert(segment, stamp);
        Ok(found_more)
    }

    pub(crate) fn was_searched(&self, segment: SegmentId) -> bool {
        self.searched.lock().contains_key(&segment)
    }

    pub(crate) fn stamp(&self, segment: SegmentId) -> Option<(u64, SystemTime)> {
        let metadata = fs::metadata(segment.path(&self.dir)).ok()?;
        Some((metadata.len(), metadata.modified().ok()?))
    }

    pub(crate) fn has_segment(&self, segment: SegmentId) -> bool {
        self.stamp(segment).is_some()
    }

    pub(crate) fn frame_at(&self, position: Position) -> Result<Option<Frame>> {
        let Some(file) = position.segment.open(&self.dir)? else { return Ok(None) };
        Ok(frame::read(&file, position.offset, position.segment.salt)?)
    }
}

pub(crate) fn as_body(frame: &Frame) -> Option<(u64, &[u8])> {
    let (number, body) = frame.payload.split_first_chunk().filter(|_| frame.kind == Kind::Body)?;
    Some((u64::from_be_bytes(*number), body))
}

pub(crate) fn as_header(frame: &Frame) -> Option<SignedHeader> {
    (frame.kind == Kind::Header).then(|| decode(&frame.payload).ok())?
}

fn append_block(appender: &mut Appender, block: &StoredBlock<'_>) -> Result<(Position, u64)> {
    let (number, header) = (block.header.unchecked().number.to_be_bytes(), encode(&block.header));
    appender.append(&[(Kind::Body, &[&number, block.body]), (Kind::Header, &[&header])])
}
