//! The spool's files: segments of numbered records, and a tally of how many records there have been.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use custos_evidence::{Error, Timestamp};

pub(crate) const TALLY_FILE: &str = "tally";
const MAGIC: &[u8; 13] = b"custos-spool\n";
const VERSION: u8 = 1;
const TALLY_BYTES: usize = MAGIC.len() + 1 + 4 * 8 + 4;
pub(crate) const PREAMBLE_BYTES: u64 = (MAGIC.len() + 1 + 16) as u64;
pub(crate) const FRAME_HEAD_BYTES: usize = 4 * 8;
/// A full chunk, and then a record of the largest size.
pub(crate) const MAX_FRAME_BYTES: usize = 2 << 20;

/// Records that are handed on together share the first one's time, if they came this close to it.
pub(crate) const SAME_TIME_MICROS: u64 = 100_000;

pub(crate) type BootId = [u8; 16];
type StoredFrame<'a> = Frame<&'a [u8]>;

/// It is rewritten in place, which works on a full disk too. The plugin also holds it as its lock.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Tally {
    /// Random. Another one means that the spool was removed and made anew.
    pub(crate) spool: u64,
    /// Rises with each start of the plugin. A power loss can set the numbers back, but not this.
    pub(crate) run: u64,
    /// Every record numbered below this is in a segment, or has been read from one, or is gone.
    pub(crate) accounted: u64,
    /// Those from there to here were in the plugin's memory, or dropped. If it dies, they are all gone.
    pub(crate) received: u64,
}

impl Tally {
    /// `None` if it is empty, damaged or just being written.
    pub(crate) fn read(file: &File) -> Result<Option<Self>> {
        let mut bytes = [0; TALLY_BYTES];
        let (true, Some((body, checksum))) = (read_whole(file, &mut bytes, 0)?, bytes.split_last_chunk()) else {
            return Ok(None);
        };
        let fields = after_magic(body)?.filter(|_| crc32fast::hash(body) == u32::from_be_bytes(*checksum));
        Ok(fields.and_then(words).map(|[spool, run, accounted, received]| Self { spool, run, accounted, received }))
    }

    pub(crate) fn write(&self, file: &File) -> io::Result<()> {
        let fields = [self.spool, self.run, self.accounted, self.received].map(u64::to_be_bytes);
        let mut bytes = [&MAGIC[..], &[VERSION], fields.as_flattened()].concat();
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        file.write_all_at(&bytes, 0)
    }
}

pub fn is_plugin_running(dir: &Path) -> bool {
    File::open(dir.join(TALLY_FILE)).is_ok_and(|tally| matches!(tally.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SegmentId {
    pub(crate) run: u64,
    /// No record in it has a lower number.
    pub(crate) first: u64,
}

impl SegmentId {
    pub(crate) fn path(self, dir: &Path) -> PathBuf {
        dir.join(format!("{:020}-{:020}.spool", self.run, self.first))
    }
}

/// Oldest first. A folder that is not there has none.
pub(crate) fn list(dir: &Path) -> Result<Vec<SegmentId>> {
    let parse = |name: &str| {
        let (run, first) = name.strip_suffix(".spool")?.split_once('-')?;
        let id = SegmentId { run: run.parse().ok()?, first: first.parse().ok()? };
        id.path(Path::new("")).ends_with(name).then_some(id)
    };
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot read {}", dir.display()))?,
    };
    let mut segments: Vec<_> = entries.filter_map(|entry| parse(entry.ok()?.file_name().to_str()?)).collect();
    segments.sort_unstable();
    Ok(segments)
}

pub(crate) fn preamble(boot: &BootId) -> Vec<u8> {
    [&MAGIC[..], &[VERSION], boot].concat()
}

/// Whole records that arrived together. A frame with none says that auditd was reloaded.
#[derive(Debug)]
pub(crate) struct Frame<B> {
    pub(crate) first: u64,
    pub(crate) count: u64,
    pub(crate) time: Timestamp,
    pub(crate) bytes: B,
}

impl<B: AsRef<[u8]>> Frame<B> {
    pub(crate) fn end(&self) -> u64 {
        self.first.saturating_add(self.count)
    }

    pub(crate) fn is_reload(&self) -> bool {
        self.count == 0
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let bytes = self.bytes.as_ref();
        let head = [bytes.len() as u64, self.first, self.count, self.time.0].map(u64::to_be_bytes);
        let mut frame = [head.as_flattened(), bytes].concat();
        let checksum = crc32fast::hash(&frame[4..]);
        frame[..4].copy_from_slice(&checksum.to_be_bytes());
        frame
    }
}

/// Reads a segment that may still be growing.
pub(crate) struct Frames {
    file: File,
    boot: Option<BootId>,
    /// Where in the file the next frame begins.
    offset: u64,
    buffer: Vec<u8>,
    used: usize,
}

impl Frames {
    /// `None` if the segment is gone.
    pub(crate) fn open(dir: &Path, id: SegmentId) -> Result<Option<Self>> {
        let file = match File::open(id.path(dir)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file.with_context(|| format!("cannot read {}", id.path(dir).display()))?,
        };
        Ok(Some(Self { file, boot: None, offset: PREAMBLE_BYTES, buffer: Vec::new(), used: 0 }))
    }

    /// The next frame and the boot that it is from. `None` at the end, and at a frame that is torn or damaged.
    pub(crate) fn peek(&mut self) -> Result<Option<(StoredFrame<'_>, BootId)>> {
        let mut preamble = [0; PREAMBLE_BYTES as usize];
        if self.boot.is_none() && read_whole(&self.file, &mut preamble, 0)? {
            self.boot = after_magic(&preamble)?.and_then(|boot| boot.try_into().ok());
        }
        let Some(boot) = self.boot else { return Ok(None) };
        if !self.holds_a_frame() {
            self.fill(crate::BATCH_BYTES)?;
            if let Some(size) = frame_size(&self.buffer).filter(|size| *size > self.buffer.len()) {
                self.fill(size)?;
            }
            if !self.holds_a_frame() {
                self.buffer.clear();
                return Ok(None);
            }
        }
        Ok(parse(&self.buffer[self.used..]).map(|frame| (frame, boot)))
    }

    /// Steps over the frame that `peek` gave.
    pub(crate) fn advance(&mut self) {
        let size = frame_size(&self.buffer[self.used..]).unwrap_or(0);
        (self.used, self.offset) = (self.used + size, self.offset + size as u64);
    }

    fn holds_a_frame(&self) -> bool {
        let rest = &self.buffer[self.used..];
        let frame = frame_size(rest).and_then(|size| rest.get(..size)?.split_first_chunk());
        frame.is_some_and(|(checksum, covered)| crc32fast::hash(covered) == u32::from_be_bytes(*checksum))
    }

    fn fill(&mut self, size: usize) -> io::Result<()> {
        self.used = 0;
        self.buffer.clear();
        self.buffer.reserve(size);
        rustix::io::pread(&self.file, rustix::buffer::spare_capacity(&mut self.buffer), self.offset)?;
        Ok(())
    }
}

fn frame_size(bytes: &[u8]) -> Option<usize> {
    let length = u32::from_be_bytes(*bytes.get(4..)?.first_chunk()?) as usize;
    (length <= MAX_FRAME_BYTES).then_some(FRAME_HEAD_BYTES + length)
}

pub(super) fn parse(bytes: &[u8]) -> Option<Frame<&[u8]>> {
    let [_, first, count, time] = words(bytes.get(..FRAME_HEAD_BYTES)?)?;
    Some(Frame { first, count, time: Timestamp(time), bytes: bytes.get(FRAME_HEAD_BYTES..frame_size(bytes)?)? })
}

fn words<const N: usize>(bytes: &[u8]) -> Option<[u64; N]> {
    <[[u8; 8]; N]>::try_from(bytes.as_chunks().0).ok().map(|words| words.map(u64::from_be_bytes))
}

fn after_magic(bytes: &[u8]) -> Result<Option<&[u8]>> {
    let Some((version, rest)) = bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first) else { return Ok(None) };
    ensure!(*version <= VERSION, "cannot read the spool: {}", Error::NewerFormat(*version));
    Ok(Some(rest))
}

fn read_whole(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<bool> {
    match file.read_exact_at(bytes, offset) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(false),
        result => result.map(|()| true),
    }
}
