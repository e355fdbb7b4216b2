//! One hash for each line, in a temporary file, so that memory does not grow with the log.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;

const WINDOW: u64 = 4096;

/// Any hash can be read at once, and its neighbours cheaply.
pub(super) trait Sequence {
    fn len(&self) -> u64;
    fn get(&mut self, index: u64) -> io::Result<u64>;
}

pub(super) struct HashWriter(BufWriter<File>, u64);

pub(super) struct Hashes {
    file: File,
    length: u64,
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
        Ok(Hashes { file: self.0.into_inner()?, length: self.1, first_cached: 0, cached: Vec::new() })
    }
}

impl Sequence for Hashes {
    fn len(&self) -> u64 {
        self.length
    }

    fn get(&mut self, index: u64) -> io::Result<u64> {
        if index.wrapping_sub(self.first_cached) >= self.cached.len() as u64 {
            self.first_cached = index - index % WINDOW;
            self.cached.resize(WINDOW.min(self.length.saturating_sub(self.first_cached)) as usize, [0; 8]);
            self.file.read_exact_at(self.cached.as_flattened_mut(), self.first_cached * 8)?;
        }
        let hash = self.cached.get((index - self.first_cached) as usize).ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok(u64::from_ne_bytes(*hash))
    }
}
