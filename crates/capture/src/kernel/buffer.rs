//! The kernel's ring of events. It is read here, and not by aya, since aya frees an event as soon as it has been seen.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use anyhow::Result;
use aya::maps::MapData;

use crate::shared_memory;

/// An event begins with a word that has its length and these marks.
const WORD_BYTES: u64 = 8;
const IS_UNFINISHED: u64 = 1 << 31;
const LENGTH: u64 = (1 << 30) - 1;

/// Offsets count bytes from the ring's very first, and never wrap.
pub(crate) struct Buffer {
    freed: &'static AtomicU64,
    end: &'static AtomicU64,
    /// The kernel maps the ring twice in a row, so that no event is in two pieces.
    words: &'static [AtomicU64],
}

impl Buffer {
    pub(super) fn open(ring: &MapData) -> Result<Self> {
        let (page, bytes) = (region::page::size(), ring.info()?.max_entries() as usize);
        let ours = shared_memory::map(ring.fd().as_fd(), 0, page, true)?;
        let kernels = shared_memory::map(ring.fd().as_fd(), page, page + 2 * bytes, false)?;
        Ok(Self { freed: &ours[0], end: &kernels[0], words: &kernels[page / WORD_BYTES as usize..] })
    }

    pub(crate) fn capacity(&self) -> u64 {
        self.words.len() as u64 * WORD_BYTES / 2
    }

    pub(crate) fn start(&self) -> u64 {
        self.freed.load(Ordering::Relaxed)
    }

    /// An event before this may still be unfinished.
    pub(crate) fn end(&self) -> u64 {
        acquire(self.end)
    }

    /// Copies the event at `offset`, if it is there yet, and gives the offset of the next.
    pub(crate) fn read(&self, offset: u64, event: &mut Vec<u8>) -> Option<u64> {
        let length = self.length_at(offset)?;
        let words = self.words.get(self.index(offset) + 1..)?.get(..length.div_ceil(WORD_BYTES) as usize)?;
        event.resize(words.len() * WORD_BYTES as usize, 0);
        for (bytes, word) in event.as_chunks_mut().0.iter_mut().zip(words) {
            *bytes = word.load(Ordering::Relaxed).to_ne_bytes();
        }
        event.truncate(length as usize);
        Some(after(offset, length))
    }

    /// Whether an event that is not freed yet begins there, or the next one will.
    pub(crate) fn is_boundary(&self, offset: u64) -> bool {
        let next = |at: &u64| self.length_at(*at).map(|length| after(*at, length));
        std::iter::successors(Some(self.start()), next).find(|at| *at >= offset) == Some(offset)
    }

    /// `offset` is a boundary.
    pub(crate) fn free_up_to(&self, offset: u64) {
        self.freed.store(offset, Ordering::Release);
    }

    fn length_at(&self, offset: u64) -> Option<u64> {
        let head = (offset < self.end()).then(|| acquire(&self.words[self.index(offset)]))?;
        (head & IS_UNFINISHED == 0).then_some(head & LENGTH)
    }

    fn index(&self, offset: u64) -> usize {
        ((offset & (self.capacity() - 1)) / WORD_BYTES) as usize
    }
}

fn after(offset: u64, length: u64) -> u64 {
    offset + WORD_BYTES + length.next_multiple_of(WORD_BYTES)
}

/// Only a relaxed load is sure to work on memory that cannot be written.
fn acquire(word: &AtomicU64) -> u64 {
    let value = word.load(Ordering::Relaxed);
    fence(Ordering::Acquire);
    value
}
