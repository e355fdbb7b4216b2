//! One hash for each line, in a temporary file, so that memory does not grow with the log.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

const WINDOW: u64 = 4096;

/// Any hash can be read at once, and its neighbours cheaply.
pub(super) trait Sequence {
    fn len(&self) -> u64;
    fn get(&mut self, index: u64) -> io::Result<u64>;
}

pub(super) struct HashWriter(BufWriter<File>, u64);

pub(super) struct Hashes {
    file: Rc<File>,
    stored: u64,
    /// The stored hashes that make up the sequence, and the index at which each piece begins in it.
    pieces: Vec<(u64, Range<u64>)>,
    first_cached: u64,
    cached: Vec<[u8; 8]>,
}

impl HashWriter {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self(BufWriter::with_capacity(256 << 10, tempfile::tempfile()?), 0))
    }

    pub(super) fn len(&self) -> u64 {
        self.1
    }

    pub(super) fn push(&mut self, hash: u64) -> io::Result<()> {
        self.1 += 1;
        self.0.write_all(&hash.to_ne_bytes())
    }

    pub(super) fn finish(self) -> io::Result<Hashes> {
        let (file, pieces) = (Rc::new(self.0.into_inner()?), vec![(0, 0..self.1)]);
        Ok(Hashes { file, stored: self.1, pieces, first_cached: 0, cached: Vec::new() })
    }
}

impl Hashes {
    /// These of the stored hashes, as one sequence.
    pub(super) fn excerpt(&self, ranges: &[Range<u64>]) -> Self {
        let piece = |next: &mut u64, range: &Range<u64>| {
            let start = *next;
            *next += range.end - range.start;
            Some((start, range.clone()))
        };
        let pieces = ranges.iter().scan(0, piece).collect();
        Self { file: Rc::clone(&self.file), stored: self.stored, pieces, first_cached: 0, cached: Vec::new() }
    }
}

impl Sequence for Hashes {
    fn len(&self) -> u64 {
        self.pieces.last().map_or(0, |(start, range)| start + range.end - range.start)
    }

    fn get(&mut self, index: u64) -> io::Result<u64> {
        let pieces = &self.pieces[..self.pieces.partition_point(|(start, _)| *start <= index)];
        let index =
            pieces.last().map(|(start, range)| range.start + index - start).ok_or(io::ErrorKind::UnexpectedEof)?;
        if index.wrapping_sub(self.first_cached) >= self.cached.len() as u64 {
            self.first_cached = index - index % WINDOW;
            self.cached.resize(WINDOW.min(self.stored.saturating_sub(self.first_cached)) as usize, [0; 8]);
            self.file.read_exact_at(self.cached.as_flattened_mut(), self.first_cached * 8)?;
        }
        let hash = self.cached.get((index - self.first_cached) as usize).ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(u64::from_ne_bytes(*hash))
    }
}
