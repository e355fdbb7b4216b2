//! What the index says of a range of blocks or of one note, and how to ask for some.

use std::ops::RangeInclusive;

use custos_evidence::{Digest, Name, NodeId, Timestamp, Window};
use serde::{Deserialize, Serialize};

use crate::index::Table;
use crate::segments::Position;

/// Finding a block in a range takes a step over each block before it.
pub(crate) const MAX_RANGE_BLOCKS: u64 = 16;

/// One table of one log.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Group {
    /// A hash. Whoever follows a listing checks whose item it finds.
    name: [u8; 8],
    generation: u32,
    table: u8,
}

/// The order of listings.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) group: Group,
    /// The last block that it has, or is about. 0 for a finding.
    pub(crate) last: u64,
}

/// Consecutive blocks that lie side by side in a segment, or one note.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Listing {
    pub(crate) place: Place,
    pub(crate) position: Position,
    /// The first of the blocks. For a note it is the same as the last.
    pub(crate) first: u64,
    pub(crate) bytes: u64,
    /// The blocks' earliest and latest time, or a receipt's time twice.
    pub(crate) dates: [Timestamp; 2],
}

#[derive(Clone)]
pub(crate) struct Query {
    pub(crate) places: RangeInclusive<Place>,
    pub(crate) window: Option<Window>,
    pub(crate) is_descending: bool,
}

impl Group {
    pub(crate) fn of(table: Table, origin: &NodeId) -> Self {
        Self::of_parts(table as u8, origin.name.as_str().as_bytes(), origin.generation)
    }

    pub(crate) fn of_parts(table: u8, name: &[u8], generation: u32) -> Self {
        let Digest([a, b, c, d, e, f, g, h, ..]) = Digest::of(&[name]);
        Self { name: [a, b, c, d, e, f, g, h], generation, table }
    }
}

impl Query {
    pub(crate) fn everything() -> Self {
        let end =
            |byte: u8, generation, last| Place { group: Group { name: [byte; 8], generation, table: byte }, last };
        Self { places: end(0, 0, 0)..=end(u8::MAX, u32::MAX, u64::MAX), window: None, is_descending: false }
    }

    /// All tables of all generations.
    pub(crate) fn of_host(name: &Name) -> Self {
        let end = |table, generation, last| Place {
            group: Group::of_parts(table, name.as_str().as_bytes(), generation),
            last,
        };
        Self { places: end(0, 0, 0)..=end(u8::MAX, u32::MAX, u64::MAX), ..Self::everything() }
    }

    /// Whether anything from `first` to `last` with such dates can be among the answers.
    pub(crate) fn touches(&self, [first, last]: [Place; 2], [earliest, latest]: [Timestamp; 2]) -> bool {
        first <= *self.places.end()
            && *self.places.start() <= last
            && self.window.is_none_or(|window| window.overlaps(earliest, latest))
    }

    pub(crate) fn matches(&self, listing: &Listing) -> bool {
        self.touches([listing.place; 2], listing.dates)
    }
}

/// Sorts one segment's listings, and makes one of each row of blocks.
pub(crate) fn join_into_ranges(mut listings: Vec<Listing>) -> Vec<Listing> {
    listings.sort_unstable_by_key(|listing| listing.position);
    listings.dedup_by(|next, range| {
        let follows = range.place.group.table == Table::Blocks as u8
            && next.place == Place { last: range.place.last.wrapping_add(1), ..range.place }
            && next.position.offset == range.position.offset + range.bytes
            && next.place.last - range.first < MAX_RANGE_BLOCKS;
        if follows {
            range.place = next.place;
            range.bytes += next.bytes;
            range.dates = [range.dates[0].min(next.dates[0]), range.dates[1].max(next.dates[1])];
        }
        follows
    });
    listings.sort_unstable();
    listings
}
