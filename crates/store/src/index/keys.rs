//! The index's keys.
//!
//! A key ends with the position of a frame. Whoever follows one checks what it finds, so a stale entry costs one
//! read and misleads nobody.

use custos_evidence::{Name, NodeId, Timestamp};

use super::Row;
use crate::ranges::{Group, Listing, Place};
use crate::segments::{Position, SegmentId};

const POSITION_BYTES: usize = 24;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Table {
    /// Origin, block number.
    Blocks = 1,
    /// Origin, the last block of the receipt.
    Receipts = 2,
    /// Origin.
    Findings = 3,
    /// Every note, in the order of writing.
    Notes = 4,
    /// A segment. The value is how many of its bytes are indexed.
    Segments = 5,
    /// Origin, the last expired block.
    Expiries = 6,
    /// Origin, the last block of the lot.
    Lots = 7,
}

impl Table {
    pub(crate) const OF_LOGS: [Self; 5] = [Self::Blocks, Self::Receipts, Self::Findings, Self::Expiries, Self::Lots];
}

#[derive(Clone)]
pub(crate) struct Key(pub(crate) Vec<u8>);

impl Key {
    pub(crate) fn new(shelf: u8, table: Table) -> Self {
        Self(vec![shelf, table as u8])
    }

    pub(crate) fn name(mut self, name: &Name) -> Self {
        self.0.extend(name.as_str().bytes().chain([0]));
        self
    }

    pub(crate) fn node(self, node: &NodeId) -> Self {
        let mut key = self.name(&node.name);
        key.0.extend(node.generation.to_be_bytes());
        key
    }

    pub(crate) fn number(mut self, number: u64) -> Self {
        self.0.extend(number.to_be_bytes());
        self
    }

    pub(crate) fn segment(self, segment: SegmentId) -> Self {
        self.number(segment.number).number(segment.salt)
    }

    pub(crate) fn at(self, position: Position) -> Self {
        self.segment(position.segment).number(position.offset)
    }
}

pub(crate) fn position_in(key: &[u8]) -> Option<Position> {
    let position = key.last_chunk::<POSITION_BYTES>()?;
    let [number, salt, offset] = <[[u8; 8]; 3]>::try_from(position.as_chunks().0).ok()?.map(u64::from_be_bytes);
    Some(Position { segment: SegmentId { number, salt }, offset })
}

/// `None` unless the row is of one of [`Table::OF_LOGS`].
pub(crate) fn listing_of(Row { key, value }: &Row) -> Option<Listing> {
    let (&[_, table], rest) = key.split_first_chunk()?;
    Table::OF_LOGS.iter().find(|known| **known as u8 == table)?;
    let (name, rest) = rest.split_at(memchr::memchr(0, rest)?);
    let (generation, rest) = rest[1..].split_first_chunk()?;
    let last = rest.first_chunk().filter(|_| rest.len() > POSITION_BYTES).map_or(0, |last| u64::from_be_bytes(*last));
    let word = |index: usize| value.as_chunks().0.get(index).map_or(0, |word| u64::from_be_bytes(*word));
    Some(Listing {
        place: Place { group: Group::of_parts(table, name, u32::from_be_bytes(*generation)), last },
        position: position_in(key)?,
        first: last,
        bytes: word(0),
        dates: [word(1), word(2)].map(Timestamp),
    })
}

/// The segment that a row of [`Table::Segments`] is about, and how many of its bytes are indexed.
pub(crate) fn parse_mark(Row { key, value }: &Row) -> Option<(SegmentId, u64)> {
    let (rest, salt) = key.split_last_chunk()?;
    let segment = SegmentId { number: u64::from_be_bytes(*rest.last_chunk()?), salt: u64::from_be_bytes(*salt) };
    Some((segment, u64::from_be_bytes(*value.first_chunk()?)))
}
