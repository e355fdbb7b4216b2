//! The index's keys.
//!
//! A key ends with the position of a frame. Whoever follows one checks what it finds, so a stale entry costs one
//! read and misleads nobody.

use custos_evidence::{Name, NodeId};

use crate::segments::{Position, SegmentId};

const POSITION_BYTES: usize = 24;

#[derive(Debug, Clone, Copy)]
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

/// A key that was found: its position, and the number before that if its table has one.
pub(crate) fn parse(key: &[u8]) -> Option<(u64, Position)> {
    let (rest, position) = key.split_last_chunk::<POSITION_BYTES>()?;
    let [number, salt, offset] = <[[u8; 8]; 3]>::try_from(position.as_chunks().0).ok()?.map(u64::from_be_bytes);
    let block = rest.last_chunk().map_or(0, |block| u64::from_be_bytes(*block));
    Some((block, Position { segment: SegmentId { number, salt }, offset }))
}

/// The segment that a key of [`Table::Segments`] is about.
pub(crate) fn parse_mark(key: &[u8]) -> Option<SegmentId> {
    let (rest, salt) = key.split_last_chunk()?;
    Some(SegmentId { number: u64::from_be_bytes(*rest.last_chunk()?), salt: u64::from_be_bytes(*salt) })
}
