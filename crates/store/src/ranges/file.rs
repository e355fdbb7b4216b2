//! Reading one range file. It never changes, but its segments may go.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use parking_lot::RwLock;

use super::listing::{Listing, Query};
use super::pages::{Footer, Page, Summary, decode_checked};
use crate::segments::SegmentId;

/// Enough for the footer of a hundred terabytes of segments.
const MAX_PAGE_BYTES: u32 = 64 << 20;

pub(super) struct RangeFile {
    pub(super) path: PathBuf,
    file: File,
    footer: Footer,
    /// The places in the footer's list of the segments that are gone, or that another file has. Sorted.
    dropped: RwLock<Vec<u32>>,
    is_damaged: AtomicBool,
}

enum Pending {
    Page(Summary),
    Listing(Listing),
}

impl RangeFile {
    /// `None` if it is damaged, or in another format.
    pub(super) fn open(path: PathBuf) -> Option<Self> {
        let file = File::open(&path).ok()?;
        let end = file.metadata().ok()?.len().checked_sub(4)?;
        let length = u32::from_be_bytes(*read_at(&file, end, 4)?.first_chunk()?);
        let footer = decode_checked(&read_at(&file, end.checked_sub(length.into())?, length)?)?;
        Some(Self { path, file, footer, dropped: RwLock::default(), is_damaged: AtomicBool::default() })
    }

    pub(super) fn is_damaged(&self) -> bool {
        self.is_damaged.load(Ordering::SeqCst)
    }

    /// In order, each with the size that it had.
    pub(super) fn segments(&self) -> Vec<(SegmentId, u64)> {
        (0..).zip(&self.footer.segments).filter(|(place, _)| self.is_kept(*place)).map(|(_, it)| *it).collect()
    }

    pub(super) fn segment_count(&self) -> usize {
        self.footer.segments.len() - self.dropped.read().len()
    }

    pub(super) fn is_mostly_dropped(&self) -> bool {
        self.segment_count() * 2 < self.footer.segments.len()
    }

    /// The first of its segments from `segment` on.
    pub(super) fn segment_from(&self, segment: SegmentId) -> Option<(SegmentId, u64)> {
        let first = self.footer.segments.partition_point(|(id, _)| *id < segment);
        (first..self.footer.segments.len()).find(|it| self.is_kept(*it as u32)).map(|it| self.footer.segments[it])
    }

    pub(super) fn drop_segment(&self, segment: SegmentId) {
        let Ok(place) = self.footer.segments.binary_search_by_key(&segment, |(id, _)| *id) else { return };
        let mut dropped = self.dropped.write();
        if let Err(index) = dropped.binary_search(&(place as u32)) {
            dropped.insert(index, place as u32);
        }
    }

    /// It reads only the pages on the way to each answer.
    pub(super) fn search(&self, query: Query) -> impl Iterator<Item = Result<Listing>> {
        let mut stack = Vec::from_iter(self.footer.top.map(Pending::Page));
        std::iter::from_fn(move || {
            loop {
                match stack.pop()? {
                    Pending::Listing(listing) => return Some(Ok(listing)),
                    Pending::Page(summary) => match self.contents(summary, &query) {
                        Ok(contents) if query.is_descending => stack.extend(contents),
                        Ok(contents) => stack.extend(contents.into_iter().rev()),
                        Err(error) => return Some(Err(error)),
                    },
                }
            }
        })
    }

    /// The size of all that is listed in the query's places.
    pub(super) fn bytes(&self, query: &Query) -> Result<u64> {
        let (mut stack, mut sum) = (Vec::from_iter(self.footer.top.map(Pending::Page)), 0);
        let is_all_wanted =
            |it: &Summary| it.places.iter().all(|end| query.places.contains(end)) && self.dropped_of(it) == 0;
        while let Some(pending) = stack.pop() {
            match pending {
                Pending::Listing(listing) => sum += listing.bytes,
                Pending::Page(summary) if is_all_wanted(&summary) => sum += summary.bytes,
                Pending::Page(summary) => stack.extend(self.contents(summary, query)?),
            }
        }
        Ok(sum)
    }

    /// What a page has that may matter to the query.
    fn contents(&self, summary: Summary, query: &Query) -> Result<Vec<Pending>> {
        let may_matter = |it: &Summary| {
            query.touches(it.places, it.dates) && self.dropped_of(it) <= it.segments[1].abs_diff(it.segments[0])
        };
        if !may_matter(&summary) {
            return Ok(Vec::new());
        }
        let page = read_at(&self.file, summary.page_offset, summary.page_length).and_then(|it| decode_checked(&it));
        self.is_damaged.fetch_or(page.is_none(), Ordering::SeqCst);
        Ok(match page.with_context(|| format!("{} is damaged", self.path.display()))? {
            Page::Summaries(summaries) => summaries.into_iter().filter(may_matter).map(Pending::Page).collect(),
            Page::Listings(groups) => {
                let packed = groups.iter().flat_map(|(group, listings)| listings.iter().map(move |it| (*group, *it)));
                let listings = packed.filter_map(|(group, packed)| {
                    let listing = packed.unpack(group, self.footer.segments.get(packed.segment as usize)?.0);
                    (query.matches(&listing) && self.is_kept(packed.segment)).then_some(listing)
                });
                listings.map(Pending::Listing).collect()
            }
        })
    }

    fn is_kept(&self, place: u32) -> bool {
        self.dropped.read().binary_search(&place).is_err()
    }

    /// How many of the segments from its first to its last are dropped.
    fn dropped_of(&self, Summary { segments: [first, last], .. }: &Summary) -> u32 {
        let dropped = self.dropped.read();
        dropped.partition_point(|it| it <= last).saturating_sub(dropped.partition_point(|it| it < first)) as u32
    }
}

fn read_at(file: &File, offset: u64, length: u32) -> Option<Vec<u8>> {
    let mut bytes = vec![0; Some(length).filter(|length| *length <= MAX_PAGE_BYTES)? as usize];
    file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
}
