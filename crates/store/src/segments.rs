//! A folder of segment files, and appending to the newest one.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use custos_host::os::files;
use serde::{Deserialize, Serialize};

use crate::frame::{self, Frame, Kind};

const MAGIC: &[u8; 15] = b"custos-segment\n";
const VERSION: u8 = 1;
pub(crate) const PREAMBLE_BYTES: u64 = MAGIC.len() as u64 + 1;
const FULL_SEGMENT_BYTES: u64 = 32 << 20;
/// sled keeps up to 350 bytes in memory for each key of the newest segment, so one with small items is closed sooner.
const FULL_SEGMENT_KEYS: u64 = 2048;
/// To guess the keys of a segment that an earlier run has begun.
const USUAL_BYTES_PER_KEY: u64 = 2048;

/// Both parts are in the file's name, where no damage to its contents can reach them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct SegmentId {
    pub(crate) number: u64,
    pub(crate) salt: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    pub(crate) segment: SegmentId,
    pub(crate) offset: u64,
}

impl SegmentId {
    pub(crate) fn path(self, dir: &Path) -> PathBuf {
        dir.join(format!("{:010}-{:016x}.seg", self.number, self.salt))
    }

    /// `None` if the file is gone.
    pub(crate) fn open(self, dir: &Path) -> Result<Option<File>> {
        match File::open(self.path(dir)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            file => Ok(Some(file.with_context(|| format!("cannot open {}", self.path(dir).display()))?)),
        }
    }

    /// Visits every intact frame from `offset` on.
    pub(crate) fn scan(self, dir: &Path, offset: u64, mut visit: impl FnMut(Frame)) -> Result<()> {
        self.scan_while(dir, offset, |frame| {
            visit(frame);
            true
        })
    }

    /// As [`SegmentId::scan`], until `visit` says no.
    pub(crate) fn scan_while(self, dir: &Path, mut offset: u64, mut visit: impl FnMut(Frame) -> bool) -> Result<()> {
        let Some(file) = self.open(dir)? else { return Ok(()) };
        let mut preamble = [0; PREAMBLE_BYTES as usize];
        if let (Ok(()), Some(&[version])) = (file.read_exact_at(&mut preamble, 0), preamble.strip_prefix(MAGIC))
            && version > VERSION
        {
            bail!("cannot read {}: {}", self.path(dir).display(), custos_evidence::Error::NewerFormat(version));
        }
        let cannot_read = || format!("cannot read {}", self.path(dir).display());
        while let Some(frame) = frame::find(&file, offset, self.salt).with_context(cannot_read)? {
            offset = frame.end();
            if !visit(frame) {
                break;
            }
        }
        Ok(())
    }
}

/// Oldest first.
pub(crate) fn list(dir: &Path) -> Result<Vec<SegmentId>> {
    let parse = |name: &str| {
        let (number, salt) = name.strip_suffix(".seg")?.split_once('-')?;
        Some(SegmentId { number: number.parse::<u32>().ok()?.into(), salt: u64::from_str_radix(salt, 16).ok()? })
    };
    files::create_private_dir(dir)?;
    let mut segments = Vec::new();
    for entry in fs::read_dir(dir).with_context(|| format!("cannot read {}", dir.display()))? {
        segments.extend(entry?.file_name().to_str().and_then(parse));
    }
    segments.sort_unstable();
    Ok(segments)
}

pub(crate) struct Appender {
    dir: PathBuf,
    newest: u64,
    active: Option<Active>,
    /// Rises whenever bytes that were appended and not yet synced may have been lost.
    pub(crate) mishaps: u64,
}

struct Active {
    id: SegmentId,
    file: File,
    length: u64,
    keys: u64,
}

impl Appender {
    /// Goes on in the newest segment. A torn frame at its end does no harm, because scans step over it.
    pub(crate) fn open(dir: PathBuf) -> Result<Self> {
        let newest = list(&dir)?.pop();
        let resume = |id: SegmentId| {
            let file = files::open_private(&id.path(&dir)).ok()?;
            let length = file.metadata().ok()?.len();
            (length >= PREAMBLE_BYTES).then_some(Active { id, file, length, keys: length / USUAL_BYTES_PER_KEY })
        };
        Ok(Self { active: newest.and_then(resume), newest: newest.map_or(0, |id| id.number), dir, mishaps: 0 })
    }

    /// Where the next frame would go, if no new segment is begun.
    pub(crate) fn end(&self) -> Option<Position> {
        self.active.as_ref().map(|active| Position { segment: active.id, offset: active.length })
    }

    /// Appends the frames side by side in one segment, or appends nothing. Gives where they begin and end.
    pub(crate) fn append(&mut self, frames: &[(Kind, &[&[u8]])]) -> Result<(Position, u64)> {
        self.drop_if_replaced();
        let follows_its_body = matches!(frames, [(Kind::Header, _)]);
        let is_full = |active: &Active| active.length >= FULL_SEGMENT_BYTES || active.keys >= FULL_SEGMENT_KEYS;
        if self.active.as_ref().is_some_and(is_full) && !follows_its_body {
            self.sync()?;
            self.active = None;
        }
        let mut active = match self.active.take() {
            Some(active) => active,
            None => self.begin_segment()?,
        };
        let (start, path) = (Position { segment: active.id, offset: active.length }, active.id.path(&self.dir));
        let written = active.write(frames);
        if written.is_err() {
            active.length = start.offset;
            let _ = active.file.set_len(start.offset);
        }
        let end = active.length;
        self.active = Some(active);
        written.map(|()| (start, end)).with_context(|| format!("cannot write {}", path.display()))
    }

    pub(crate) fn sync(&mut self) -> Result<()> {
        let Some(active) = &self.active else { return Ok(()) };
        let synced =
            active.file.sync_data().with_context(|| format!("cannot sync {}", active.id.path(&self.dir).display()));
        // After a failed fsync the kernel may drop the pages and call the next one a success.
        if synced.is_err() {
            self.abandon();
        }
        synced
    }

    pub(crate) fn close_if_older(&mut self, age: Duration) -> Result<()> {
        let is_old = |active: &Active| {
            let began = active.file.metadata().and_then(|it| it.created().or_else(|_| it.modified()));
            // A segment from the future is closed too, since the clock has been set back.
            active.length > PREAMBLE_BYTES && began.is_ok_and(|began| began.elapsed().map_or(true, |it| it >= age))
        };
        if self.active.as_ref().is_some_and(is_old) {
            self.sync()?;
            self.active = None;
        }
        Ok(())
    }

    /// If someone removed, replaced or cut the file, writing on would put blocks where nobody finds them.
    pub(crate) fn drop_if_replaced(&mut self) {
        let is_in_place = |active: &Active| match (fs::metadata(active.id.path(&self.dir)), active.file.metadata()) {
            (Ok(named), Ok(open)) => named.ino() == open.ino() && open.len() == active.length,
            _ => false,
        };
        if self.active.as_ref().is_some_and(|active| !is_in_place(active)) {
            tracing::warn!("something else changed {}; going on in a new segment", self.dir.display());
            self.abandon();
        }
    }

    fn abandon(&mut self) {
        self.active = None;
        self.mishaps += 1;
    }

    fn begin_segment(&mut self) -> Result<Active> {
        files::create_private_dir(&self.dir)?;
        let id = SegmentId { number: self.newest + 1, salt: u64::from_le_bytes(custos_host::random()?) };
        let path = id.path(&self.dir);
        let create = || {
            let file = files::open_private(&path)?;
            file.write_all_at(&[&MAGIC[..], &[VERSION]].concat(), 0)?;
            files::sync_dir(&self.dir).map(|()| file)
        };
        let file = create().inspect_err(|_| drop(fs::remove_file(&path)));
        let file = file.with_context(|| format!("cannot create a segment in {}", self.dir.display()))?;
        self.newest = id.number;
        Ok(Active { id, file, length: PREAMBLE_BYTES, keys: 0 })
    }
}

impl Active {
    fn write(&mut self, frames: &[(Kind, &[&[u8]])]) -> io::Result<()> {
        for (kind, payload) in frames {
            self.keys += match kind {
                Kind::Body => 0,
                Kind::Header => 1,
                Kind::Note => 2,
            };
            let head = frame::head(*kind, payload, self.id.salt);
            for part in [head.as_slice()].iter().chain(*payload) {
                self.file.write_all_at(part, self.length)?;
                self.length += part.len() as u64;
            }
        }
        Ok(())
    }
}
