//! The layout of a range file: pages of sorted listings, pages that sum up other pages, and a footer.
//!
//! Each page and the footer end with a CRC-32. The file ends with the footer's length.

use std::io::{self, Write};

use anyhow::{Context, Result};
use custos_evidence::Timestamp;
use custos_evidence::encoding::{Version, encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::listing::{Group, Listing, Place};
use crate::segments::{Position, SegmentId};

const LISTINGS_PER_PAGE: usize = 64;
const SUMMARIES_PER_PAGE: usize = 32;

#[derive(Serialize, Deserialize)]
pub(super) enum Page {
    Listings(Vec<(Group, Vec<Packed>)>),
    Summaries(Vec<Summary>),
}

/// A listing in some twenty bytes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Packed {
    last: u64,
    blocks_before: u64,
    /// Its place in the footer's list.
    pub(super) segment: u32,
    offset: u64,
    bytes: u64,
    earliest: u64,
    until_latest: u64,
}

/// Of all the listings under one page. With it, a search passes over the pages that cannot matter.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Summary {
    pub(super) places: [Place; 2],
    pub(super) dates: [Timestamp; 2],
    pub(super) segments: [u32; 2],
    pub(super) bytes: u64,
    pub(super) page_offset: u64,
    pub(super) page_length: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Footer {
    version: Version<1>,
    /// In order, each with the size that it had.
    pub(super) segments: Vec<(SegmentId, u64)>,
    pub(super) top: Option<Summary>,
}

impl Packed {
    pub(super) fn unpack(self, group: Group, segment: SegmentId) -> Listing {
        Listing {
            place: Place { group, last: self.last },
            position: Position { segment, offset: self.offset },
            first: self.last.saturating_sub(self.blocks_before),
            bytes: self.bytes,
            dates: [self.earliest, self.earliest.wrapping_add(self.until_latest)].map(Timestamp),
        }
    }
}

impl Summary {
    fn and(self, later: Self) -> Self {
        Self {
            places: [self.places[0], later.places[1]],
            dates: [self.dates[0].min(later.dates[0]), self.dates[1].max(later.dates[1])],
            segments: [self.segments[0].min(later.segments[0]), self.segments[1].max(later.segments[1])],
            bytes: self.bytes + later.bytes,
            ..self
        }
    }
}

/// It holds one page of each level, however many listings pass through.
pub(super) struct Writer<W> {
    out: W,
    offset: u64,
    segments: Vec<(SegmentId, u64)>,
    listings: Vec<(Group, Vec<Packed>)>,
    of_listings: Vec<Summary>,
    /// The lowest first.
    levels: Vec<Vec<Summary>>,
}

impl<W: Write> Writer<W> {
    pub(super) fn new(out: W, segments: Vec<(SegmentId, u64)>) -> Self {
        Self { out, offset: 0, segments, listings: Vec::new(), of_listings: Vec::new(), levels: Vec::new() }
    }

    /// They must come in order.
    pub(super) fn add(&mut self, Listing { place, position, first, bytes, dates }: Listing) -> Result<()> {
        let segment = self.segments.binary_search_by_key(&position.segment, |(id, _)| *id);
        let segment = segment.ok().context("a listing is of another segment")? as u32;
        let packed = Packed {
            last: place.last,
            blocks_before: place.last - first,
            segment,
            offset: position.offset,
            bytes,
            earliest: dates[0].0,
            until_latest: dates[1].0.wrapping_sub(dates[0].0),
        };
        match self.listings.last_mut().filter(|(group, _)| *group == place.group) {
            Some((_, of_its_group)) => of_its_group.push(packed),
            None => self.listings.push((place.group, vec![packed])),
        }
        let (places, segments) = ([place; 2], [segment; 2]);
        self.of_listings.push(Summary { places, dates, segments, bytes, page_offset: 0, page_length: 0 });
        if self.of_listings.len() == LISTINGS_PER_PAGE {
            self.write_listings()?;
        }
        Ok(())
    }

    pub(super) fn finish(mut self) -> io::Result<()> {
        self.write_listings()?;
        let mut level = 0;
        while level + 1 < self.levels.len() || self.levels.get(level).is_some_and(|top| top.len() > 1) {
            self.write_summaries(level)?;
            level += 1;
        }
        let top = self.levels.pop().and_then(|mut top| top.pop());
        let footer = with_checksum(&Footer { version: Version, segments: self.segments, top });
        self.out.write_all(&footer)?;
        self.out.write_all(&(footer.len() as u32).to_be_bytes())?;
        self.out.flush()
    }

    fn write_listings(&mut self) -> io::Result<()> {
        let summary = self.of_listings.drain(..).reduce(Summary::and);
        let page = Page::Listings(std::mem::take(&mut self.listings));
        self.write_page(&page, summary, 0)
    }

    fn write_summaries(&mut self, level: usize) -> io::Result<()> {
        let summaries = std::mem::take(&mut self.levels[level]);
        let summary = summaries.iter().copied().reduce(Summary::and);
        self.write_page(&Page::Summaries(summaries), summary, level + 1)
    }

    /// A page with no summary is empty.
    fn write_page(&mut self, page: &Page, summary: Option<Summary>, level: usize) -> io::Result<()> {
        let Some(summary) = summary else { return Ok(()) };
        let bytes = with_checksum(page);
        self.out.write_all(&bytes)?;
        self.levels.resize_with(self.levels.len().max(level + 1), Vec::new);
        self.levels[level].push(Summary { page_offset: self.offset, page_length: bytes.len() as u32, ..summary });
        self.offset += bytes.len() as u64;
        if self.levels[level].len() == SUMMARIES_PER_PAGE { self.write_summaries(level) } else { Ok(()) }
    }
}

fn with_checksum(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = encode(value);
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    bytes
}

pub(super) fn decode_checked<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (value, checksum) = bytes.split_last_chunk()?;
    (crc32fast::hash(value).to_be_bytes() == *checksum).then(|| postcard::from_bytes(value).ok())?
}
