//! The commit point: the enclave's sealed state and the sources' positions, in two slots that are written in turn.
//!
//! The usual write-and-rename would leave every old state, with its erased keys, in the disk's free blocks. Here the
//! new state goes to the idle slot and is synced, and then the old one is overwritten with zeros. A crash at any
//! point leaves one of the two whole, and a full disk does not get in the way once the slots exist.
//!
//! For the same reason each buffer here has its final size from the start, and is wiped when dropped.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use custos_host::os::files;
use zeroize::Zeroizing;

const MAGIC: &[u8; 13] = b"custos-state\n";
/// Version 1 had no positions.
const VERSION: u8 = 2;
/// Room for the most sources, each following the most files under the longest names.
const MAX_SLOT_BYTES: usize = 1 << 30;

pub struct StateFile {
    dir: PathBuf,
    /// Counts the states written. Its lowest bit names the slot in use.
    sequence: u64,
    /// How far each source had been read. They are written with the next state.
    pub positions: Vec<u8>,
}

impl StateFile {
    pub fn create(dir: &Path, sealed: &[u8]) -> Result<Self> {
        let mut state = Self { dir: dir.to_owned(), sequence: 0, positions: Vec::new() };
        state.replace(sealed)?;
        Ok(state)
    }

    /// Also gives the sealed state. `None` if neither slot holds a whole one.
    pub fn open(dir: &Path) -> Result<Option<(Self, Zeroizing<Vec<u8>>)>> {
        let mut newest: Option<(Self, Zeroizing<Vec<u8>>)> = None;
        for path in [0, 1].map(|slot| slot_path(dir, slot)).iter().filter(|path| path.exists()) {
            let bytes = read_slot(path).with_context(|| format!("cannot read {}", path.display()))?;
            if let Some(&[version, ..]) = bytes.strip_prefix(MAGIC)
                && version > VERSION
            {
                bail!("cannot read {}: {}", path.display(), custos_evidence::Error::NewerFormat(version));
            }
            let is_newer = |slot: &Slot<'_>| newest.as_ref().is_none_or(|(known, _)| slot.sequence > known.sequence);
            if let Some(Slot { sequence, sealed, positions }) = parse(&bytes).filter(is_newer) {
                let state = Self { dir: dir.to_owned(), sequence, positions: positions.to_vec() };
                newest = Some((state, Zeroizing::new(sealed.to_vec())));
            }
        }
        Ok(newest)
    }

    /// When this returns, `sealed` is durable and no earlier state is left.
    pub fn replace(&mut self, sealed: &[u8]) -> Result<()> {
        let sequence = self.sequence + 1;
        let length = |part: &[u8]| (part.len() as u32).to_be_bytes();
        let opening = [&MAGIC[..], &[VERSION], &sequence.to_be_bytes(), &length(sealed)].concat();
        let mut closing = [&length(&self.positions)[..], &self.positions].concat();
        let mut checksum = crc32fast::Hasher::new();
        [&opening, sealed, &closing].iter().for_each(|part| checksum.update(part));
        closing.extend(checksum.finalize().to_be_bytes());
        let size = opening.len() + sealed.len() + closing.len();
        self.overwrite(sequence, &[&opening, sealed, &closing], size)?;
        self.sequence = sequence;
        self.overwrite(sequence + 1, &[], size)
    }

    /// Pads the parts with zeros to cover all that the slot held, and to at least `size`.
    fn overwrite(&self, sequence: u64, parts: &[&[u8]], size: usize) -> Result<()> {
        files::create_private_dir(&self.dir)?;
        let path = slot_path(&self.dir, sequence % 2);
        let write = |file: File| {
            let old_size = file.metadata()?.len() as usize;
            let size = size.max(old_size.min(MAX_SLOT_BYTES));
            let mut bytes = Zeroizing::new(Vec::with_capacity(size));
            parts.iter().for_each(|part| bytes.extend_from_slice(part));
            bytes.resize(size, 0);
            file.write_all_at(&bytes, 0)?;
            file.sync_data()?;
            if old_size == 0 { files::sync_dir(&self.dir) } else { io::Result::Ok(()) }
        };
        files::open_private(&path).and_then(write).with_context(|| format!("cannot write {}", path.display()))
    }
}

struct Slot<'a> {
    sequence: u64,
    sealed: &'a [u8],
    positions: &'a [u8],
}

fn read_slot(path: &Path) -> Result<Zeroizing<Vec<u8>>> {
    let file = File::open(path)?;
    let size = file.metadata()?.len();
    ensure!(size <= MAX_SLOT_BYTES as u64, "it is over the limit of {MAX_SLOT_BYTES} bytes; is it the right file?");
    let mut bytes = Zeroizing::new(vec![0; size as usize]);
    file.read_exact_at(&mut bytes, 0)?;
    Ok(bytes)
}

fn slot_path(dir: &Path, slot: u64) -> PathBuf {
    dir.join(format!("sealed.{slot}"))
}

fn parse(slot: &[u8]) -> Option<Slot<'_>> {
    fn take_part(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
        let (length, rest) = bytes.split_first_chunk()?;
        rest.split_at_checked(u32::from_be_bytes(*length) as usize)
    }
    let (version, rest) = slot.strip_prefix(MAGIC)?.split_first()?;
    let (sequence, rest) = rest.split_first_chunk()?;
    let (sealed, rest) = take_part(rest)?;
    let (positions, rest) = if *version == 1 { (&[][..], rest) } else { take_part(rest)? };
    let checksum = crc32fast::hash(&slot[..slot.len() - rest.len()]).to_be_bytes();
    rest.starts_with(&checksum).then(|| Slot { sequence: u64::from_be_bytes(*sequence), sealed, positions })
}
