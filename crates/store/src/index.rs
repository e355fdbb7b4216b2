//! The sled database, and its keys.
//!
//! A key ends with the position of a frame. Whoever follows one checks what it finds, so a stale entry costs one
//! read and misleads nobody.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use custos_evidence::{Name, NodeId};
use custos_host::files;
use parking_lot::Mutex;

use crate::segments::{Position, SegmentId};

/// An index with another layout, older or newer, is emptied and filled again from the segments.
const LAYOUT: u8 = 2;
const LAYOUT_KEY: &[u8] = b"layout";
const CACHE_BYTES: u64 = 2 << 20;
const FLUSH_EVERY_MS: u64 = 5_000;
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

pub(crate) struct Index {
    dir: PathBuf,
    /// The database, unless it has failed, and how many times it has been opened.
    open: Mutex<(Option<sled::Db>, u64)>,
}

impl Index {
    pub(crate) fn new(dir: PathBuf) -> Self {
        Self { dir, open: Mutex::new((None, 0)) }
    }

    /// The second value changes when the database is opened anew, and may then lack recent entries.
    pub(crate) fn database(&self) -> Result<(sled::Db, u64)> {
        let mut open = self.open.lock();
        if let (Some(database), openings) = &*open {
            return Ok((database.clone(), *openings));
        }
        let database = self.start().or_else(|error| {
            log::warn!("rebuilding {} from the segments: {error:#}", self.dir.display());
            fs::remove_dir_all(&self.dir)?;
            self.start()
        });
        let database = database.with_context(|| format!("cannot open {}", self.dir.display()))?;
        *open = (Some(database.clone()), open.1 + 1);
        Ok((database, open.1))
    }

    /// Once a write has failed, as on a full disk, sled refuses everything until it is opened again.
    pub(crate) fn check<T>(&self, result: sled::Result<T>) -> Result<T> {
        if result.is_err() {
            self.open.lock().0 = None;
        }
        result.map_err(with_cause).with_context(|| format!("cannot use {}", self.dir.display()))
    }

    fn start(&self) -> Result<sled::Db> {
        files::create_private_dir(&self.dir)?;
        let config = sled::Config::new().path(&self.dir).cache_capacity(CACHE_BYTES);
        let database = config.flush_every_ms(Some(FLUSH_EVERY_MS)).open().map_err(with_cause)?;
        if database.get(LAYOUT_KEY).map_err(with_cause)?.as_deref() != Some(&[LAYOUT]) {
            database.clear().and_then(|()| database.insert(LAYOUT_KEY, &[LAYOUT])).map_err(with_cause)?;
        }
        Ok(database)
    }
}

/// sled's error hides the kernel's, and callers need that one to tell a full disk.
fn with_cause(error: sled::Error) -> anyhow::Error {
    match error {
        sled::Error::Io(cause) => cause.into(),
        other => other.into(),
    }
}
