//! The commit point: the enclave's sealed state and the sources' positions, in two slots that are written in turn.
//!
//! The usual write-and-rename would leave every old state, with its erased keys, in the disk's free blocks. Here the
//! new state goes to the idle slot and is synced, and then the old one is overwritten with zeros. A crash at any
//! point leaves one of the two whole, and a full disk does not get in the way once the files exist.
//!
//! For the same reason each buffer here has its final size from the start, and is wiped when dropped.
//!
//! Most of a state is public certificates. They have two files of their own, and are written only when they change.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use custos_enclave::Sealed;
use custos_host::os::files;
use zeroize::Zeroizing;

const MAGIC: &[u8; 13] = b"custos-state\n";
/// Version 1 had no positions, and version 2 had the certificates in the slot.
const VERSION: u8 = 3;
/// Room for the most sources, each following the most files under the longest names.
const MAX_SLOT_BYTES: usize = 1 << 30;
const SLOTS: [&str; 2] = ["sealed.0", "sealed.1"];
const CERTIFICATES: [&str; 2] = ["certificates.0", "certificates.1"];
/// The files have this size from the start, since those of a key that release 0.1 made grow later.
const MAX_CERTIFICATE_BYTES: usize = 25 << 10;

pub struct StateFile {
    dir: PathBuf,
    /// Counts the states written. Its lowest bit names the slot in use.
    sequence: u64,
    /// How far each source had been read. They are written with the next state.
    pub positions: Vec<u8>,
    /// Those of the slot in use, and which of the two files has them.
    certificates: Option<(Vec<u8>, usize)>,
    /// How much of each slot may be other than zeros.
    used_bytes: [usize; 2],
}

impl StateFile {
    pub fn create(dir: &Path, sealed: &[u8]) -> Result<Self> {
        let mut state = Self::empty(dir);
        state.replace(sealed)?;
        Ok(state)
    }

    /// Also gives the sealed state. `None` if neither slot holds a whole one.
    pub fn open(dir: &Path) -> Result<Option<(Self, Zeroizing<Vec<u8>>)>> {
        let mut newest: Option<(Self, Zeroizing<Vec<u8>>)> = None;
        for path in SLOTS.map(|name| dir.join(name)).iter().filter(|path| path.exists()) {
            let bytes = read_whole(path)?;
            if let Some(&[version, ..]) = bytes.strip_prefix(MAGIC)
                && version > VERSION
            {
                bail!("cannot read {}: {}", path.display(), custos_evidence::Error::NewerFormat(version));
            }
            let is_newer = |slot: &Slot<'_>| newest.as_ref().is_none_or(|(known, _)| slot.sequence > known.sequence);
            let Some(slot) = parse(&bytes).filter(is_newer) else { continue };
            let certificates = find_certificates(dir, slot.certificates)?;
            if certificates.is_none() && !slot.certificates.is_empty() {
                continue;
            }
            let public = certificates.as_ref().map_or(&[][..], |(public, _)| public);
            let sealed = Zeroizing::new([slot.sealed, public].concat());
            let (sequence, positions) = (slot.sequence, slot.positions.to_vec());
            newest = Some((Self { sequence, positions, certificates, ..Self::empty(dir) }, sealed));
        }
        Ok(newest)
    }

    /// When this returns, `sealed` is durable and no earlier state is left.
    pub fn replace(&mut self, sealed: &[u8]) -> Result<()> {
        let (secret, public) = Sealed::split(sealed);
        let (place, reference) = (self.store_certificates(public)?, reference_to(public));
        let sequence = self.sequence + 1;
        let length = |part: &[u8]| (part.len() as u32).to_be_bytes();
        let opening = [&MAGIC[..], &[VERSION], &sequence.to_be_bytes(), &length(secret)].concat();
        let mut closing = [&length(&self.positions)[..], &self.positions, &length(&reference), &reference].concat();
        let mut checksum = crc32fast::Hasher::new();
        [&opening, secret, &closing].iter().for_each(|part| checksum.update(part));
        closing.extend(checksum.finalize().to_be_bytes());
        let size = opening.len() + secret.len() + closing.len();
        self.overwrite_slot(sequence, &[&opening, secret, &closing], size)?;
        self.sequence = sequence;
        self.certificates = place.map(|place| (public.to_vec(), place));
        self.overwrite_slot(sequence + 1, &[], size)
    }

    fn empty(dir: &Path) -> Self {
        let (positions, used_bytes) = (Vec::new(), [MAX_SLOT_BYTES; 2]);
        Self { dir: dir.to_owned(), sequence: 0, positions, certificates: None, used_bytes }
    }

    /// Says which file has them. The other one still has those of the slot in use.
    fn store_certificates(&self, public: &[u8]) -> Result<Option<usize>> {
        let write = |place: usize| overwrite(&self.dir.join(CERTIFICATES[place]), &[public], MAX_CERTIFICATE_BYTES, 0);
        match &self.certificates {
            _ if public.is_empty() => Ok(None),
            Some((known, place)) if known == public && self.is_still_there(*place) => Ok(Some(*place)),
            Some((_, place)) => write(1 - place).map(|()| Some(1 - place)),
            None => write(1).and_then(|()| write(0)).map(|()| Some(0)),
        }
    }

    /// A state that was removed under a running node is whole again after the next commit.
    fn is_still_there(&self, place: usize) -> bool {
        self.dir.join(CERTIFICATES[place]).metadata().is_ok_and(|it| it.len() >= MAX_CERTIFICATE_BYTES as u64)
    }

    fn overwrite_slot(&mut self, sequence: u64, parts: &[&[u8]], size: usize) -> Result<()> {
        let slot = (sequence % 2) as usize;
        let used_bytes = self.used_bytes[slot];
        self.used_bytes[slot] = used_bytes.max(size);
        overwrite(&self.dir.join(SLOTS[slot]), parts, size, used_bytes)?;
        self.used_bytes[slot] = parts.iter().map(|part| part.len()).sum();
        Ok(())
    }
}

struct Slot<'a> {
    sequence: u64,
    sealed: &'a [u8],
    positions: &'a [u8],
    /// Their length and checksum. It is empty if they are in the sealed state.
    certificates: &'a [u8],
}

/// Pads the parts with zeros to at least `size`, and over all that the file held within `used_bytes`.
fn overwrite(path: &Path, parts: &[&[u8]], size: usize, used_bytes: usize) -> Result<()> {
    let dir = path.parent().context("a state needs a folder")?;
    files::create_private_dir(dir)?;
    let write = |file: File| {
        let old_size = file.metadata()?.len() as usize;
        let size = size.max(old_size.min(used_bytes)).max(parts.iter().map(|part| part.len()).sum());
        let mut bytes = Zeroizing::new(Vec::with_capacity(size));
        parts.iter().for_each(|part| bytes.extend_from_slice(part));
        bytes.resize(size, 0);
        file.write_all_at(&bytes, 0)?;
        file.sync_data()?;
        if old_size == 0 { files::sync_dir(dir) } else { io::Result::Ok(()) }
    };
    files::open_private(path).and_then(write).with_context(|| format!("cannot write {}", path.display()))
}

fn reference_to(public: &[u8]) -> Vec<u8> {
    match public.len() as u32 {
        0 => Vec::new(),
        length => [length.to_be_bytes(), crc32fast::hash(public).to_be_bytes()].concat(),
    }
}

fn find_certificates(dir: &Path, reference: &[u8]) -> Result<Option<(Vec<u8>, usize)>> {
    let Some(length) = reference.first_chunk().map(|length| u32::from_be_bytes(*length)) else { return Ok(None) };
    for (place, path) in CERTIFICATES.map(|name| dir.join(name)).iter().enumerate().filter(|(_, path)| path.exists()) {
        if let Some(public) = read_whole(path)?.get(..length as usize).filter(|it| reference_to(it) == reference) {
            return Ok(Some((public.to_vec(), place)));
        }
    }
    Ok(None)
}

fn read_whole(path: &Path) -> Result<Zeroizing<Vec<u8>>> {
    let read = || {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        ensure!(size <= MAX_SLOT_BYTES as u64, "it is over the limit of {MAX_SLOT_BYTES} bytes; is it the right file?");
        let mut bytes = Zeroizing::new(vec![0; size as usize]);
        file.read_exact_at(&mut bytes, 0)?;
        Ok(bytes)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn parse(slot: &[u8]) -> Option<Slot<'_>> {
    fn take_part(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
        let (length, rest) = bytes.split_first_chunk()?;
        rest.split_at_checked(u32::from_be_bytes(*length) as usize)
    }
    let (version, rest) = slot.strip_prefix(MAGIC)?.split_first()?;
    let (sequence, rest) = rest.split_first_chunk()?;
    let (sealed, rest) = take_part(rest)?;
    let (positions, rest) = if *version < 2 { (&[][..], rest) } else { take_part(rest)? };
    let (certificates, rest) = if *version < 3 { (&[][..], rest) } else { take_part(rest)? };
    let checksum = crc32fast::hash(&slot[..slot.len() - rest.len()]).to_be_bytes();
    let sequence = u64::from_be_bytes(*sequence);
    rest.starts_with(&checksum).then_some(Slot { sequence, sealed, positions, certificates })
}
