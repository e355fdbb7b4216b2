//! The ring in which a VM's programs leave their messages.
//!
//! The guest can change any byte at any moment. So bytes are copied out once, and only the copy is looked at; every
//! number in it is checked against what the host remembers; and one call does a bounded amount of work.

use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::layout::{
    ALIGNMENT, DROPPED_AT, HEAD_AT, HEADER_BYTES, ID_AT, MAGIC, MAX_MESSAGE_BYTES, PULSE_AT, TAIL_AT, fnv1a, stamp,
};
use crate::{BATCH_BYTES, Lines};

/// A program may be descheduled or stopped between taking its place and filling it.
const WRITER_PATIENCE: Duration = Duration::from_secs(5);
const MAX_HOLES: usize = 64;

pub(crate) trait Memory {
    fn read(&self, bytes: &mut [u8], offset: u64) -> io::Result<()>;
}

pub(crate) struct Header {
    pub(crate) has_magic: bool,
    pub(crate) is_blank: bool,
    pub(crate) id: u64,
    pub(crate) tail: u64,
    pub(crate) head: u64,
    pub(crate) dropped: u64,
    pub(crate) pulse: u64,
}

/// How far the ring has been read. Positions count bytes from its very first, and never wrap.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cursor {
    pub(crate) next: u64,
    /// Places below `next` that were taken and not filled yet. Messages behind them do not wait.
    holes: Vec<Hole>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Hole {
    start: u64,
    end: u64,
    #[serde(skip)]
    since: Duration,
}

pub(crate) struct Ring {
    capacity: u64,
    copy: Vec<u8>,
}

impl Header {
    pub(crate) fn read(memory: &impl Memory) -> io::Result<Self> {
        let mut bytes = [0; PULSE_AT + 8];
        memory.read(&mut bytes, 0)?;
        let word = |at: usize| word(&bytes[at..]);
        Ok(Self {
            has_magic: bytes.starts_with(MAGIC),
            is_blank: bytes.iter().all(|byte| *byte == 0),
            id: word(ID_AT as usize),
            tail: word(TAIL_AT as usize),
            head: word(HEAD_AT),
            dropped: word(DROPPED_AT),
            pulse: word(PULSE_AT),
        })
    }
}

impl Cursor {
    pub(crate) fn at(next: u64) -> Self {
        Self { next, holes: Vec::new() }
    }

    /// Nothing below this will be read again.
    pub(crate) fn done(&self) -> u64 {
        self.holes.first().map_or(self.next, |hole| hole.start)
    }
}

impl Hole {
    /// Neighbours are joined, since one entry may lie in both.
    fn add_to(self, holes: &mut Vec<Self>) {
        match holes.last_mut().filter(|last| last.end == self.start) {
            Some(last) => (last.end, last.since) = (self.end, self.since),
            None => holes.extend((self.start < self.end).then_some(self)),
        }
    }
}

impl Ring {
    pub(crate) fn new(memory_bytes: u64) -> Self {
        Self { capacity: memory_bytes - HEADER_BYTES, copy: Vec::new() }
    }

    /// Whether the library could have brought the ring from `cursor` to `head`.
    pub(crate) fn is_plausible(&self, cursor: &Cursor, head: u64) -> bool {
        head < 1 << 58
            && cursor.next <= head
            && head - cursor.done() <= self.capacity
            && (head | cursor.next).is_multiple_of(ALIGNMENT)
    }

    /// Takes messages up to a plausible `head`. Gives how many holes it gave up on.
    pub(crate) fn take(
        &mut self,
        memory: &impl Memory,
        cursor: &mut Cursor,
        head: u64,
        now: Duration,
        lines: &mut Lines,
    ) -> io::Result<u64> {
        let (mut holes, mut budget, mut given_up) = (Vec::new(), BATCH_BYTES as u64, 0);
        for hole in &cursor.holes {
            // The turn of a hole that is passed over comes when those before it are filled or given up.
            let (mut left, is_overdue) = (Vec::new(), now >= hole.since + WRITER_PATIENCE);
            let reached = self.scan(memory, *hole, &mut budget, &mut left, lines)?;
            Hole { start: reached, ..*hole }.add_to(&mut left);
            if is_overdue && reached > hole.start {
                given_up += left.len() as u64;
            } else {
                holes.append(&mut left);
            }
        }
        let fresh = Hole { start: cursor.next, end: head, since: now };
        cursor.next = self.scan(memory, fresh, &mut (BATCH_BYTES as u64), &mut holes, lines)?;
        let excess = holes.drain(..holes.len().saturating_sub(MAX_HOLES)).count() as u64;
        cursor.holes = holes;
        Ok(given_up + excess)
    }

    /// Takes the entries in `stretch` as far as the budget goes, and notes what lies between them. Gives how far it got.
    fn scan(
        &mut self,
        memory: &impl Memory,
        stretch: Hole,
        budget: &mut u64,
        holes: &mut Vec<Hole>,
        lines: &mut Lines,
    ) -> io::Result<u64> {
        let Hole { start, end, since } = stretch;
        let last_start = end.min(start + *budget);
        if last_start == start {
            return Ok(start);
        }
        self.copy_out(memory, start, (end.min(last_start + MAX_MESSAGE_BYTES) - start) as usize)?;
        let (mut at, mut checked) = (start, 0);
        // Checksums count too, or heads that all claim a long message would make this slow.
        while at < last_start && checked < *budget {
            let claimed = claim(&self.copy[(at - start) as usize..], at);
            checked += claimed.map_or(0, |(message, _)| message.len() as u64);
            if let Some((message, _)) = claimed.filter(|(message, checksum)| fnv1a(message) == *checksum) {
                push_escaped(message, lines);
                at += ALIGNMENT + (message.len() as u64).next_multiple_of(ALIGNMENT);
                continue;
            }
            Hole { start: at, end: at + ALIGNMENT, since }.add_to(holes);
            at += ALIGNMENT;
        }
        *budget = budget.saturating_sub(checked.max(at - start));
        Ok(at)
    }

    fn copy_out(&mut self, memory: &impl Memory, position: u64, size: usize) -> io::Result<()> {
        let offset = position % self.capacity;
        self.copy.resize(size, 0);
        let (before_the_end, wrapped) = self.copy.split_at_mut(size.min((self.capacity - offset) as usize));
        memory.read(before_the_end, HEADER_BYTES + offset)?;
        memory.read(wrapped, HEADER_BYTES)
    }
}

/// The message and the checksum, if `bytes` begin with the head of an entry for this very position.
fn claim(bytes: &[u8], position: u64) -> Option<(&[u8], u32)> {
    let (head, rest) = bytes.split_first_chunk::<16>()?;
    let (length, checksum) = (word(&head[8..]) as u32, (word(&head[8..]) >> 32) as u32);
    let is_head = word(head) == stamp(position) && u64::from(length) <= MAX_MESSAGE_BYTES;
    Some((rest.get(..length as usize).filter(|_| is_head)?, checksum))
}

fn word(bytes: &[u8]) -> u64 {
    bytes.first_chunk().map_or(0, |word| u64::from_le_bytes(*word))
}

/// One line for each message, with control characters as rsyslog writes them.
fn push_escaped(message: &[u8], lines: &mut Lines) {
    for piece in message.strip_suffix(b"\n").unwrap_or(message).split_inclusive(|byte| *byte < b' ') {
        match piece.split_last() {
            Some((control @ ..b' ', text)) => {
                lines.push(text);
                lines.push(&[b'#', b'0', b'0' + control / 8, b'0' + control % 8]);
            }
            _ => lines.push(piece),
        }
    }
    lines.push(b"\n");
}
