//! The blocks that a fetch has got so far, kept beside its output until it is finished.
//!
//! The file is a magic line, and then for each block its generation, number and length and the block. Nothing in it is
//! trusted: a block from here is verified like any other, and fetched again if it fails.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use custos_evidence::block::{MAX_BLOCK_BYTES, VerifiedBlock};
use custos_host::cli::terminal;
use custos_host::os::files;
use parking_lot::Mutex;

const MAGIC: &[u8; 15] = b"custos-resume\n\x01";
const HEAD_BYTES: u64 = 24;
/// The index has a place for one block in so many, and the others are found by stepping.
const STRIDE: u64 = 64;

pub struct Resume {
    path: PathBuf,
    file: File,
    /// For the blocks of earlier runs, by generation and number.
    index: BTreeMap<(u64, u64), u64>,
    earlier_end: u64,
    end: Mutex<u64>,
}

impl Resume {
    /// It also keeps a second fetch from writing the same output.
    pub fn open(output: &Path) -> Result<Self> {
        let path = output.with_added_extension("resume");
        let file = files::open_private(&path).with_context(|| format!("cannot write {}", path.display()))?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!("another fetch is writing {}", output.display());
        }
        let (size, mut magic) = (file.metadata()?.len(), [0; MAGIC.len()]);
        let is_ours = size == 0 || (file.read_exact_at(&mut magic, 0).is_ok() && magic == *MAGIC);
        ensure!(is_ours, "{} is in the way, and is not from a fetch of this release; remove it", path.display());
        file.write_all_at(MAGIC, 0).with_context(|| format!("cannot write {}", path.display()))?;
        let (mut index, mut end, mut next, mut blocks) = (BTreeMap::new(), MAGIC.len() as u64, None, 0);
        while let Some([generation, number, length]) =
            head_at(&file, end).filter(|[.., length]| end + HEAD_BYTES + length <= size)
        {
            if next.replace((generation, number.wrapping_add(1))) != Some((generation, number)) || number % STRIDE == 0
            {
                index.insert((generation, number), end);
            }
            (end, blocks) = (end + HEAD_BYTES + length, blocks + 1);
        }
        file.set_len(end)?;
        if blocks > 0 {
            terminal::note(format_args!("Resuming with {} from {}.", terminal::count(blocks, "block"), path.display()));
        }
        Ok(Self { path, file, index, earlier_end: end, end: Mutex::new(end) })
    }

    /// The blocks of earlier runs from `first` on, for as long as they follow one another.
    pub fn blocks_from(&self, generation: u32, first: u64) -> impl Iterator<Item = Vec<u8>> {
        (first..).map_while(move |number| {
            let (offset, length) = self.find(generation.into(), number)?;
            let mut block = vec![0; length as usize];
            self.file.read_exact_at(&mut block, offset).ok().map(|()| block)
        })
    }

    pub fn keep(&self, block: &VerifiedBlock) -> Result<()> {
        let (header, encoded, mut end) = (block.header(), block.encoded(), self.end.lock());
        let head = [header.node.generation.into(), header.number, encoded.len() as u64].map(u64::to_be_bytes);
        let written = self.file.write_all_at(&[head.as_flattened(), encoded].concat(), *end);
        *end += HEAD_BYTES + encoded.len() as u64;
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// For when there is nothing left to resume.
    pub fn remove(&self) {
        let _ = fs::remove_file(&self.path);
    }

    fn find(&self, generation: u64, number: u64) -> Option<(u64, u64)> {
        let (&(_, first), &(mut offset)) = self.index.range((generation, 0)..=(generation, number)).next_back()?;
        for expected in first..=number {
            let [.., length] = head_at(&self.file, offset)
                .filter(|it| offset < self.earlier_end && it[..2] == [generation, expected])?;
            if expected == number {
                return Some((offset + HEAD_BYTES, length));
            }
            offset += HEAD_BYTES + length;
        }
        None
    }
}

impl Drop for Resume {
    fn drop(&mut self) {
        if *self.end.get_mut() == MAGIC.len() as u64 {
            self.remove();
        }
    }
}

fn head_at(file: &File, offset: u64) -> Option<[u64; 3]> {
    let mut head = [[0; 8]; 3];
    file.read_exact_at(head.as_flattened_mut(), offset).ok()?;
    Some(head.map(u64::from_be_bytes)).filter(|[.., length]| (1..=MAX_BLOCK_BYTES as u64).contains(length))
}
