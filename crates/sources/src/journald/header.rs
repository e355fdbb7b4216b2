//! The few fields of a journal file's header that say which file it is and how much it holds.
//!
//! They have had their places since systemd's first journals: <https://systemd.io/JOURNAL_FILE_FORMAT>.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::cursor::Id;

const SIGNATURE: &[u8] = b"LPKSHHRH";
const FILE_ID_AT: usize = 24;
const SEQUENCE_AT: usize = 72;
const ENTRIES_AT: usize = 152;
const LAST_NUMBER_AT: usize = 160;
const FIRST_NUMBER_AT: usize = 168;
const FIRST_REALTIME_AT: usize = 184;
const LAST_REALTIME_AT: usize = 192;
const HEADER_BYTES: usize = 208;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Header {
    /// It stays through renaming and copying.
    pub(super) file_id: Id,
    pub(super) inode: u64,
    pub(super) sequence: Id,
    /// For an empty file, the lowest that its first entry can get. `None` if the header does not tell.
    pub(super) first_number: Option<u64>,
    /// An empty file has that of the file which it follows.
    pub(super) last_number: u64,
    pub(super) first_realtime: u64,
    pub(super) stamp: Stamp,
}

/// It changes with each entry that is added.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Stamp {
    pub(super) entries: u64,
    pub(super) last_realtime: u64,
    /// For a file that is still being copied in, or whose header is brought up to date only now and then.
    pub(super) bytes: u64,
}

impl Header {
    /// `None` if the file is only just being made.
    pub(super) fn read(file: &File) -> io::Result<Option<Self>> {
        let metadata = file.metadata()?;
        let no_journal = || io::Error::new(ErrorKind::InvalidData, "it is no journal file");
        if !metadata.is_file() {
            return Err(no_journal());
        }
        if metadata.len() == 0 {
            return Ok(None);
        }
        let mut bytes = [0; HEADER_BYTES];
        match file.read_exact_at(&mut bytes, 0) {
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => return Err(error),
            Ok(()) if bytes.starts_with(SIGNATURE) => {}
            _ => return Err(no_journal()),
        }
        let id = |at: usize| -> Id { bytes[at..].first_chunk().copied().unwrap_or_default() };
        let word = |at: usize| u64::from_le_bytes(bytes[at..].first_chunk().copied().unwrap_or_default());
        let entries = word(ENTRIES_AT);
        let last_number = word(LAST_NUMBER_AT);
        Ok(Some(Self {
            file_id: id(FILE_ID_AT),
            inode: metadata.ino(),
            sequence: id(SEQUENCE_AT),
            first_number: match word(FIRST_NUMBER_AT) {
                0 => (entries == 0).then_some(last_number.saturating_add(1)),
                first => Some(first),
            },
            last_number,
            first_realtime: word(FIRST_REALTIME_AT),
            stamp: Stamp { entries, last_realtime: word(LAST_REALTIME_AT), bytes: metadata.len() },
        }))
    }

    /// The header that the file at `path` has now, if that is still the same file.
    pub(super) fn read_again(&self, path: &Path) -> Option<Self> {
        let now = Self::read(&open(path).ok()?).ok()??;
        (now.file_id == self.file_id && now.inode == self.inode).then_some(now)
    }
}

/// A pipe under a journal's name must not hold the reader up.
pub(super) fn open(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    Ok(rustix::fs::open(path, flags, Mode::empty())?.into())
}
