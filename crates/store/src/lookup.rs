//! Questions to a shelf's index. Each goes to sled, for the newest segment, and then to the range files.
//!
//! A segment is in a range file before it leaves sled, so in that order nothing is missed.

use std::ops::RangeInclusive;

use anyhow::Result;
use custos_evidence::roster::MAX_NODES;
use custos_evidence::{Name, NodeId, Span, Timestamp, Window};

use crate::Shelf;
use crate::frame;
use crate::index::{self, Table};
use crate::ranges::{Group, Listing, MAX_RANGE_BLOCKS, Place, Query};
use crate::segments::Position;
use crate::shelf::as_header;

pub(crate) const ALL: RangeInclusive<u64> = 0..=u64::MAX;

/// Some listings of one table of one log.
#[derive(Clone)]
pub(crate) struct Search<'a> {
    table: Table,
    origin: &'a NodeId,
    /// Where they may end.
    lasts: RangeInclusive<u64>,
    window: Option<Window>,
    is_descending: bool,
}

impl<'a> Search<'a> {
    pub(crate) fn of(table: Table, origin: &'a NodeId, lasts: RangeInclusive<u64>) -> Self {
        Self { table, origin, lasts, window: None, is_descending: false }
    }

    /// The ranges that may have this block.
    fn around(origin: &'a NodeId, number: u64) -> Self {
        Self::of(Table::Blocks, origin, number..=number.saturating_add(MAX_RANGE_BLOCKS - 1))
    }

    pub(crate) fn descending(self) -> Self {
        Self { is_descending: true, ..self }
    }

    fn query(&self) -> Query {
        let place = |last: &u64| Place { group: Group::of(self.table, self.origin), last: *last };
        let places = place(self.lasts.start())..=place(self.lasts.end());
        Query { places, window: self.window, is_descending: self.is_descending }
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
            let mut bytes = self.ranges.bytes(&Query::of_host(origin))?;
            for row in Table::OF_LOGS.into_iter().flat_map(|table| database.rows_under(&self.key(table).name(origin).0))
            {
                let listing = index::listing_of(&row?).filter(|it| self.ranges.size_of(it.position.segment).is_none());
                bytes += listing.map_or(0, |listing| listing.bytes);
            }
            // Hosts that come and go would fill the memory. Those that are still there are counted again.
            if usage.len() >= 2 * MAX_NODES {
                usage.clear();
            }
            usage.insert(origin.clone(), bytes);
            Ok(bytes)
        })
    }

    /// The lowest block from `number` on that the index lists.
    pub fn next_listed(&self, origin: &NodeId, number: u64) -> Result<Option<u64>> {
        self.lowest(Search::of(Table::Blocks, origin, number..=u64::MAX), |range| Ok(Some(range.first.max(number))))
    }

    /// The highest block below `number` that the index lists.
    pub fn listed_below(&self, origin: &NodeId, number: u64) -> Result<Option<u64>> {
        let Some(below) = number.checked_sub(1) else { return Ok(None) };
        let search = Search { lasts: 0..=below.saturating_add(MAX_RANGE_BLOCKS - 1), ..Search::around(origin, below) };
        self.highest(search, |range| Ok((range.first <= below).then_some(range.place.last.min(below))))
    }

    /// From the lowest block with a record that is dated in the window to the highest.
    pub fn blocks_dated(&self, origin: &NodeId, window: Window) -> Result<Option<Span>> {
        let search = Search { window: Some(window), ..Search::of(Table::Blocks, origin, ALL) };
        let within = |range| self.blocks_where(range, |[earliest, latest]| window.overlaps(earliest, latest));
        let first = self.lowest(search.clone(), |range| Ok(within(range)?.map(Span::first)))?;
        let last = self.highest(search, |range| Ok(within(range)?.map(Span::last)))?;
        Ok(first.zip(last).and_then(|(first, last)| Span::new(first, last)))
    }

    /// The lowest block whose latest record is dated in the window.
    pub fn first_block_dated(&self, origin: &NodeId, window: Window) -> Result<Option<u64>> {
        let search = Search { window: Some(window), ..Search::of(Table::Blocks, origin, ALL) };
        self.lowest(search, |range| {
            Ok(self.blocks_where(range, |[_, latest]| window.contains(latest))?.map(Span::first))
        })
    }

    /// The highest block with a receipt from `time` or before.
    pub fn signed_for_by(&self, origin: &NodeId, time: Timestamp) -> Result<Option<u64>> {
        let window = Some(Window { since: Timestamp(0), until: time });
        let search = Search { window, ..Search::of(Table::Receipts, origin, ALL) }.descending();
        Ok(self.find(&search, 1)?.first().map(|receipt| receipt.place.last))
    }

    /// The first `limit`, in the search's order.
    pub(crate) fn find(&self, search: &Search<'_>, limit: usize) -> Result<Vec<Listing>> {
        let mut found = self.pick(search, limit, |listing| Ok(Some(listing)))?;
        found.sort_unstable();
        found.dedup();
        if search.is_descending {
            found.reverse();
        }
        found.truncate(limit);
        Ok(found)
    }

    /// Where each copy of the block should begin, the one stored first at the front.
    pub(crate) fn copies(&self, origin: &NodeId, number: u64) -> Result<Vec<Position>> {
        let mut positions = Vec::new();
        for range in self.find(&Search::around(origin, number), usize::MAX)?.into_iter().filter(|it| it.first <= number)
        {
            // Where damage is in the way, the reader finds no block, and has the segment searched.
            positions.push(self.skip_frames(range.position, 2 * (number - range.first))?);
        }
        positions.sort_unstable();
        positions.dedup();
        Ok(positions)
    }

    /// The first `limit` things that `pick` makes of the listings in sled, and of those in each range file.
    fn pick<T>(
        &self,
        search: &Search<'_>,
        limit: usize,
        pick: impl Fn(Listing) -> Result<Option<T>>,
    ) -> Result<Vec<T>> {
        let (query, prefix) = (search.query(), self.key(search.table).node(search.origin));
        // A finding's key has no number.
        let lowest =
            if *search.lasts.start() == 0 { prefix.clone() } else { prefix.clone().number(*search.lasts.start()) };
        let highest = if search.table == Table::Findings { u64::MAX } else { *search.lasts.end() };
        let keys = lowest.0..prefix.number(highest).number(u64::MAX).0;
        self.with_database(|database| {
            let listings = database.rows(keys.clone(), search.is_descending).filter_map(|row| match row {
                Ok(row) => {
                    index::listing_of(&row).filter(|listing| query.matches(listing)).and_then(|it| pick(it).transpose())
                }
                Err(error) => Some(Err(error)),
            });
            let mut found = listings.take(limit).collect::<Result<Vec<T>>>()?;
            found.extend(self.ranges.search(&query, limit, &pick)?);
            Ok(found)
        })
    }

    /// The lowest block that `pick` gives for any range. One that ends a little later may begin earlier.
    fn lowest(&self, search: Search<'_>, pick: impl Fn(Listing) -> Result<Option<u64>>) -> Result<Option<u64>> {
        let Some(found) = self.pick(&search, 1, &pick)?.into_iter().min() else { return Ok(None) };
        let nearby = Search { window: search.window, ..Search::around(search.origin, found) };
        Ok(self.pick(&nearby, usize::MAX, &pick)?.into_iter().chain([found]).min())
    }

    /// The highest block that `pick` gives for any range. The range that ends last may give a lower one than another.
    fn highest(&self, search: Search<'_>, pick: impl Fn(Listing) -> Result<Option<u64>>) -> Result<Option<u64>> {
        let Some(found) = self.pick(&search.clone().descending(), 1, &pick)?.into_iter().max() else { return Ok(None) };
        let nearby = Search { window: search.window, ..Search::around(search.origin, found) };
        Ok(self.pick(&nearby, usize::MAX, &pick)?.into_iter().chain([found]).max())
    }

    /// From the first block of the range with such dates to the last. A damaged block is judged by the range's dates.
    fn blocks_where(&self, range: Listing, is_wanted: impl Fn([Timestamp; 2]) -> bool) -> Result<Option<Span>> {
        let (mut wanted, mut header_at) = (None::<Span>, range.position);
        for number in range.first..=range.place.last {
            let mut dates = range.dates;
            if range.first < range.place.last {
                header_at = self.skip_frames(header_at, if number == range.first { 1 } else { 2 })?;
                let header = self.frame_at(header_at)?.as_ref().and_then(as_header);
                dates = header.map_or(dates, |it| [it.unchecked().body.earliest, it.unchecked().body.latest]);
            }
            let block = Span::single(number).filter(|_| is_wanted(dates));
            wanted = wanted.into_iter().chain(block).reduce(Span::hull);
        }
        Ok(wanted)
    }

    /// It stops at a frame whose head is damaged.
    fn skip_frames(&self, mut position: Position, frames: u64) -> Result<Position> {
        let file = if frames == 0 { None } else { position.segment.open(&self.dir)? };
        for _ in 0..frames {
            let Some(file) = &file else { break };
            let Some(end) = frame::end_of(file, position.offset, position.segment.salt)? else { break };
            position.offset = end;
        }
        Ok(position)
    }
}
