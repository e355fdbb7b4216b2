//! A file as it was found in a folder, and what tells it from any other.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use custos_packed::Packing;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::naming::{self, Age};

/// A regular file as it was at one moment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Seen {
    pub(super) path: PathBuf,
    pub(super) identity: Identity,
    pub(super) device: u64,
    pub(super) length: u64,
    pub(super) modified: Duration,
    /// When its text, its name or its mode last changed.
    pub(super) changed: Duration,
    /// How many names it has.
    pub(super) links: u64,
    /// What its name says, if it was found as a copy.
    pub(super) age: Option<Age>,
}

impl Seen {
    /// `None` if there is no regular file.
    pub(super) fn at(path: &Path) -> io::Result<Option<Self>> {
        match fs::metadata(path) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
            metadata => Ok(Self::of(path, &metadata?)),
        }
    }

    pub(super) fn of(path: &Path, metadata: &Metadata) -> Option<Self> {
        let identity = Identity { inode: metadata.ino(), born: since_epoch(metadata.created()) };
        let modified = since_epoch(metadata.modified());
        metadata.is_file().then(|| Self {
            path: path.to_owned(),
            identity,
            device: metadata.dev(),
            length: metadata.len(),
            modified,
            changed: change_time(metadata),
            links: metadata.nlink(),
            age: None,
        })
    }

    pub(super) fn has_packed_ending(&self) -> bool {
        naming::has_packed_ending(self.path.as_os_str().as_bytes())
    }

    /// Whether a packer made it, so that it is not the file that was written.
    pub(super) fn is_packed(&self) -> bool {
        self.has_packed_ending() || starts_as_packed(&self.path)
    }
}

/// Whether the file's first bytes are those of a packer.
fn starts_as_packed(path: &Path) -> bool {
    let mut start = [0; custos_packed::MAGIC_BYTES];
    let size = open_file(path).and_then(|file| file.read_at(&mut start, 0));
    size.is_ok_and(|size| Packing::of(&start[..size]).is_some())
}

pub(super) fn open_file(path: &Path) -> io::Result<File> {
    // The name may have become that of a pipe.
    let flags = (OFlags::NONBLOCK | OFlags::NOCTTY).bits().cast_signed();
    OpenOptions::new().read(true).custom_flags(flags).open(path)
}

/// The names that one file has in a folder.
pub(super) fn names_for(folder: &Path, identity: Identity) -> impl Iterator<Item = Seen> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().map_while(Result::ok);
    let likely = entries.filter(move |entry| std::os::unix::fs::DirEntryExt::ino(entry) == identity.inode);
    likely.filter_map(move |entry| Seen::at(&entry.path()).ok()?.filter(|seen| seen.identity == identity))
}

/// Which file it is, whatever it is called. Inodes are used again at once, and device numbers change between boots.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Identity {
    pub(super) inode: u64,
    /// Zero where the file system keeps none.
    pub(super) born: Duration,
}

pub(super) fn since_epoch(time: io::Result<SystemTime>) -> Duration {
    time.ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default()
}

pub(super) fn change_time(metadata: &Metadata) -> Duration {
    Duration::new(metadata.ctime().cast_unsigned(), metadata.ctime_nsec() as u32)
}
