//! A block's body before compression: the salt key, then runs of records.

use alloc::vec::Vec;

use chacha20::ChaCha20;
use chacha20::cipher::{KeyIvInit, StreamCipher};
use custos_leaf_hash::{Hasher, MAX_PREFIX_BYTES};
use serde::{Deserialize, Serialize};

use crate::encoding::{decode_prefix, encode, encoded_size};
use crate::merkle::Tree;
use crate::{Digest, Error, Name, Span, Timestamp};

pub const MAX_RECORD_BYTES: usize = 1 << 20;
/// A block is committed once its body has this size.
pub const FULL_BODY_BYTES: usize = 4 << 20;
/// No body is larger, so nothing may decompress to more.
pub const MAX_BODY_BYTES: usize = 8 << 20;
pub const SALT_KEY_BYTES: usize = 32;

pub type SaltKey = [u8; SALT_KEY_BYTES];
pub(crate) type Salt = [u8; 16];

/// Consecutive records that came from one source at one time.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run<'a> {
    pub source: Name,
    /// The first record's number in its source, from 1.
    pub first_number: u64,
    pub time: Timestamp,
    /// Each record's length, as a varint. They stand apart so that the text compresses as one piece.
    #[serde(with = "serde_bytes")]
    pub lengths: &'a [u8],
    #[serde(with = "serde_bytes")]
    pub data: &'a [u8],
}

impl<'a> Run<'a> {
    /// The records' numbers, if the lengths are within the limit and cut the data exactly.
    pub fn numbers(&self) -> Result<Span, Error> {
        let (mut lengths, mut total, mut count) = (self.lengths, 0, 0);
        while !lengths.is_empty() {
            total += take_length(&mut lengths).ok_or(Error::Malformed)?;
            count += 1;
        }
        let last = self.first_number.saturating_add(count).saturating_sub(1);
        Span::new(self.first_number, last).filter(|_| total == self.data.len()).ok_or(Error::Malformed)
    }

    pub fn records(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        records(self.lengths, self.data)
    }

    pub fn encoded_size(&self) -> usize {
        encoded_size(self)
    }

    pub fn append_to(&self, body: &mut Vec<u8>) {
        body.extend(encode(&(&self.source, self.first_number, self.time, self.lengths.len())));
        body.extend_from_slice(self.lengths);
        body.extend(encode(&self.data.len()));
        body.extend_from_slice(self.data);
    }
}

/// The records that `lengths` cut `data` into, as far as they fit.
pub fn records<'a>(mut lengths: &'a [u8], mut data: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    core::iter::from_fn(move || data.split_off(..take_length(&mut lengths)?))
}

/// Adds one record's length to a run's `lengths`.
pub fn push_length(lengths: &mut Vec<u8>, mut length: usize) {
    while length >= 0x80 {
        lengths.push(length as u8 | 0x80);
        length >>= 7;
    }
    lengths.push(length as u8);
}

fn take_length(lengths: &mut &[u8]) -> Option<usize> {
    let mut length = 0;
    for shift in [0, 7, 14] {
        let byte = *lengths.split_off_first()?;
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            let is_shortest = byte != 0 || shift == 0;
            return (is_shortest && length <= MAX_RECORD_BYTES).then_some(length);
        }
    }
    None
}

/// Splits a body into its salt key and its runs.
pub fn parse(body: &[u8]) -> Result<(&SaltKey, impl Iterator<Item = Result<Run<'_>, Error>>), Error> {
    let (salt_key, mut rest) = body.split_first_chunk().ok_or(Error::Malformed)?;
    let runs = core::iter::from_fn(move || {
        let input = core::mem::take(&mut rest);
        (!input.is_empty()).then(|| {
            let run;
            (run, rest) = decode_prefix(input)?;
            Ok(run)
        })
    });
    Ok((salt_key, runs))
}

/// What a header says about its body.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub records: u64,
    /// The body's length before compression.
    pub length: u64,
    pub earliest: Timestamp,
    pub latest: Timestamp,
    pub root: Digest,
}

/// One salt for each record of a block, in order.
pub(crate) struct Salts {
    stream: ChaCha20,
    ready: [Salt; 64],
    drawn: usize,
}

impl Salts {
    pub(crate) fn new(salt_key: &SaltKey) -> Self {
        // Every block has a key of its own, so the nonce can be fixed.
        Self { stream: ChaCha20::new(salt_key.into(), &[0; 12].into()), ready: [Salt::default(); 64], drawn: 0 }
    }

    pub(crate) fn draw(&mut self) -> Salt {
        let place = self.drawn % self.ready.len();
        if place == 0 {
            self.stream.write_keystream(self.ready.as_flattened_mut());
        }
        self.drawn += 1;
        self.ready[place]
    }
}

/// The hash of a record's leaf.
#[cfg(feature = "verifier")]
pub(crate) fn record_hash(salt: &Salt, source: &Name, number: u64, time: Timestamp, record: &[u8]) -> Digest {
    let mut prefix = [0; MAX_PREFIX_BYTES];
    let size = begin_prefix(&mut prefix, source, time);
    finish_prefix(&mut prefix, salt, number);
    Digest::of(&[&prefix[..size], record])
}

/// A leaf's prefix is a zero byte, the salt, the number, the time and the source. This writes what a run's records
/// share, and gives the length of the whole.
fn begin_prefix(prefix: &mut [u8; MAX_PREFIX_BYTES], source: &Name, time: Timestamp) -> usize {
    let source = source.as_str().as_bytes();
    prefix[25..33].copy_from_slice(&time.0.to_be_bytes());
    prefix[33] = source.len() as u8;
    prefix[34..][..source.len()].copy_from_slice(source);
    34 + source.len()
}

fn finish_prefix(prefix: &mut [u8; MAX_PREFIX_BYTES], salt: &Salt, number: u64) {
    prefix[1..17].copy_from_slice(salt);
    prefix[17..25].copy_from_slice(&number.to_be_bytes());
}

/// Hashes runs into a [`Summary`], in constant memory. The Logger and every verifier use this one.
pub struct Summarizer {
    salts: Salts,
    tree: Tree,
    length: usize,
    earliest: Timestamp,
    latest: Timestamp,
}

impl Summarizer {
    pub fn new(salt_key: &SaltKey) -> Self {
        Self::with(salt_key, Hasher::default())
    }

    /// One for each way of hashing that this CPU has, with its name. The first is that of [`Summarizer::new`]. The last
    /// hashes one leaf at a time, and the others are tested and measured against it.
    pub fn each_way(salt_key: &SaltKey) -> Vec<(&'static str, Self)> {
        Hasher::all().map(|hasher| (hasher.name(), Self::with(salt_key, hasher))).collect()
    }

    fn with(salt_key: &SaltKey, hasher: Hasher) -> Self {
        Self {
            salts: Salts::new(salt_key),
            tree: Tree::with(hasher),
            length: SALT_KEY_BYTES,
            earliest: Timestamp(u64::MAX),
            latest: Timestamp(0),
        }
    }

    /// Adds the whole run and gives its record numbers, or adds nothing.
    pub fn add(&mut self, run: &Run<'_>) -> Result<Span, Error> {
        let numbers = run.numbers()?;
        let length = self.length.saturating_add(run.encoded_size());
        if length > MAX_BODY_BYTES {
            return Err(Error::TooLarge(MAX_BODY_BYTES));
        }
        self.length = length;
        self.earliest = self.earliest.min(run.time);
        self.latest = self.latest.max(run.time);
        let (mut shared, mut records) = ([0; MAX_PREFIX_BYTES], numbers.numbers().zip(run.records()));
        let size = begin_prefix(&mut shared, &run.source, run.time);
        self.tree.extend(numbers.count() as usize, &mut |prefix: &mut [u8; MAX_PREFIX_BYTES]| {
            let (number, record) = records.next()?;
            *prefix = shared;
            finish_prefix(prefix, &self.salts.draw(), number);
            Some((size, record))
        });
        Ok(numbers)
    }

    pub fn records(&self) -> u64 {
        self.tree.size()
    }

    pub fn summary(&self) -> Summary {
        let Self { earliest, latest, .. } = *self;
        Summary { records: self.records(), length: self.length as u64, earliest, latest, root: self.tree.root() }
    }
}
