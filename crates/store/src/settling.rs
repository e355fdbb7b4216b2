//! Moving closed segments from sled to the range files.

use anyhow::Result;

use crate::Shelf;
use crate::index::{self, Change, Database, Row, Table};
use crate::indexing::Entry;
use crate::segments::SegmentId;

/// A commit may have to wait for so many keys to be removed, and each takes some 10 KB of memory meanwhile.
const KEYS_AT_ONCE: usize = 16;

impl Shelf {
    /// Nothing depends on when this is called, but for the memory that sled takes.
    pub fn settle_index(&self) -> Result<()> {
        let _one_at_a_time = self.settling.lock();
        self.with_database(|database| {
            let mut marks = self.marks(database)?;
            let newest = marks.iter().map(|(segment, _)| segment.number).max().unwrap_or(0);
            marks.retain(|(segment, _)| segment.number < newest && self.has_segment(*segment));
            for (segment, size) in marks {
                match self.ranges.size_of(segment) {
                    None => self.settle_from_sled(database, segment, size)?,
                    // A crash has left these keys. Those of a segment that was edited later are still needed.
                    Some(settled) if settled == size && !self.was_searched(segment) => {}
                    Some(_) => continue,
                }
                self.remove_keys(database, &[segment])?;
                self.ranges.merge_what_is_due()?;
            }
            self.ranges.merge_what_is_due()
        })
    }

    /// For a segment that sled does not have, as in a rebuild.
    pub(crate) fn settle_by_scan(&self, segment: SegmentId, size: u64) -> Result<()> {
        let mut listings = Vec::new();
        self.scan(segment, |_, entries| listings.extend(entries.iter().filter_map(Entry::listing)))?;
        self.ranges.add(self.ranges.write(segment, size, listings)?);
        // Damage that the merge comes upon is mended at the next use.
        self.ranges.merge_what_is_due().or_else(|error| if self.ranges.is_damaged() { Ok(()) } else { Err(error) })
    }

    /// The segments that sled has, and how many bytes of each.
    pub(crate) fn marks(&self, database: &Database) -> Result<Vec<(SegmentId, u64)>> {
        let rows = database.rows_under(&self.key(Table::Segments).0);
        rows.filter_map(|row| row.map(|row| index::parse_mark(&row)).transpose()).collect()
    }

    /// The marks go last, so that a crash leaves no key behind for good.
    pub(crate) fn remove_keys(&self, database: &Database, segments: &[SegmentId]) -> Result<()> {
        let marks = self.key(Table::Segments);
        let mut removals = Change::new();
        for row in self.all_rows(database)? {
            let key = row?.key;
            if !key.starts_with(&marks.0) && index::position_in(&key).is_some_and(|at| segments.contains(&at.segment)) {
                removals.insert(key.to_vec(), None);
            }
            if removals.len() >= KEYS_AT_ONCE {
                database.change(std::mem::take(&mut removals))?;
            }
        }
        removals.extend(segments.iter().map(|segment| (marks.clone().segment(*segment).0, None)));
        database.change(removals)
    }

    /// At a pace that keeps the memory level, whether the rows are only read or removed too.
    fn all_rows(&self, database: &Database) -> Result<impl Iterator<Item = Result<Row>>> {
        // With several closed segments in sled, catching up saves more memory than waiting for the disk would.
        let is_behind = self.marks(database)?.len() > 2;
        Ok(database.rows_under(&[self.tag]).enumerate().map(move |(count, row)| {
            if count % KEYS_AT_ONCE == 0 && !is_behind {
                database.free_old_pages()?;
            }
            row
        }))
    }

    /// Unlike a scan, sled still knows of a block that has been damaged since.
    fn settle_from_sled(&self, database: &Database, segment: SegmentId, size: u64) -> Result<()> {
        let mut listings = Vec::new();
        for row in self.all_rows(database)? {
            listings.extend(index::listing_of(&row?).filter(|listing| listing.position.segment == segment));
        }
        let written = self.ranges.write(segment, size, listings)?;
        // Or a count of an origin's bytes that is under way would find the segment in both places.
        let mut usage = self.usage.lock();
        self.ranges.add(written);
        if !self.has_segment(segment) {
            self.ranges.forget(segment);
            usage.clear();
        }
        Ok(())
    }
}
