//! Finds a log's rotated copies, without listing a folder again while it has not changed.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::matching;
use super::naming::{self, Age, Packing};
use crate::settings::FileSettings;

/// A folder's time has the grain of the kernel's tick, or a second on some file systems. Until that has passed, a
/// further change might not move it.
const FINE_GRAIN: Duration = Duration::from_millis(25);
const COARSE_GRAIN: Duration = Duration::from_secs(2);

/// Which file it is, whatever it is called. Inodes are used again at once, and device numbers change between boots.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Identity {
    inode: u64,
    /// Zero where the file system keeps none.
    pub(super) born: Duration,
}

/// A regular file as it was at one moment.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Seen {
    pub(super) path: PathBuf,
    pub(super) identity: Identity,
    pub(super) device: u64,
    pub(super) length: u64,
    pub(super) modified: Duration,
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
            age: None,
        })
    }

    pub(super) fn packing(&self) -> naming::Packing {
        naming::unpack(self.path.as_os_str().as_bytes()).1
    }
}

pub(super) fn since_epoch(time: io::Result<SystemTime>) -> Duration {
    time.ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default()
}

pub(super) struct Folders {
    settings: FileSettings,
    listings: BTreeMap<PathBuf, Listing>,
    /// Rises whenever a folder turns out to have changed.
    pub(super) changes: u64,
}

#[derive(Default)]
struct Listing {
    /// The folder's inode and time, if any later change will move them.
    stamp: Option<(u64, Duration)>,
    /// By the name of their log.
    copies: BTreeMap<Vec<u8>, BTreeMap<OsString, Age>>,
}

impl Folders {
    pub(super) fn new(settings: &FileSettings) -> Self {
        Self { settings: settings.clone(), listings: BTreeMap::new(), changes: 0 }
    }

    pub(super) fn of(&self, log: &Path) -> impl Iterator<Item = PathBuf> + use<> {
        let own = log.parent().unwrap_or(log).to_owned();
        self.settings.rotated_dir.as_ref().map(|dir| own.join(dir)).filter(|dir| *dir != own).into_iter().chain([own])
    }

    pub(super) fn forget_all_but(&mut self, is_needed: impl Fn(&Path) -> bool) {
        self.listings.retain(|folder, _| is_needed(folder));
    }

    /// The rotated copies of `log`, oldest first. It fails with `Interrupted` if they were being renamed meanwhile.
    pub(super) fn copies_of(&mut self, log: &Path) -> io::Result<Vec<Seen>> {
        let look = |folders: &mut Self| {
            let mut copies = Vec::new();
            for (path, age) in folders.names_of(log)? {
                copies.extend(Seen::at(&path)?.map(|seen| Seen { age: Some(age), ..seen }));
            }
            io::Result::Ok(copies)
        };
        let mut copies = look(self)?;
        let identities = |copies: &[Seen]| copies.iter().map(|it| it.identity).collect::<Vec<_>>();
        if identities(&copies) != identities(&look(self)?) {
            return Err(ErrorKind::Interrupted.into());
        }
        // Names cannot be upset by a clock, but only names of one form can be compared.
        let form = |copy: &Seen| copy.age.as_ref().map(std::mem::discriminant);
        let is_one_form = copies.windows(2).all(|pair| form(&pair[0]) == form(&pair[1]));
        copies.sort_by_cached_key(|copy| (copy.age.clone().filter(|_| is_one_form), copy.modified));
        Ok(copies)
    }

    /// A file of any name in the log's folders.
    pub(super) fn find(&self, log: &Path, identity: Identity) -> Option<Seen> {
        let entries = self.of(log).filter_map(|folder| fs::read_dir(folder).ok()).flatten().map_while(Result::ok);
        let mut likely = entries.filter(|entry| std::os::unix::fs::DirEntryExt::ino(entry) == identity.inode);
        likely.find_map(|entry| Seen::at(&entry.path()).ok()?.filter(|seen| seen.identity == identity))
    }

    /// Says so in `changes` if names came or went.
    pub(super) fn refresh(&mut self) {
        for folder in self.listings.keys().cloned().collect::<Vec<_>>() {
            let _ = self.listing(folder);
        }
    }

    fn names_of(&mut self, log: &Path) -> io::Result<Vec<(PathBuf, Age)>> {
        let mut names = Vec::new();
        for folder in self.of(log) {
            let Some(copies) = self.listing(folder.clone())?.copies.get(log.file_name().unwrap_or_default().as_bytes())
            else {
                continue;
            };
            // While a copy is being packed, the plain one is the whole one.
            let is_unfinished = |name: &OsString| {
                let plain = naming::unpack(name.as_bytes()).0;
                plain != name.as_bytes() && folder.join(OsStr::from_bytes(plain)).exists()
            };
            let finished = copies.iter().filter(|(name, _)| !is_unfinished(name));
            names.extend(finished.map(|(name, age)| (folder.join(name), age.clone())));
        }
        Ok(names)
    }

    fn listing(&mut self, folder: PathBuf) -> io::Result<&Listing> {
        let stamp = match fs::metadata(&folder) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => (0, Duration::ZERO),
            metadata => {
                metadata.map(|it| (it.ino(), Duration::new(it.ctime().cast_unsigned(), it.ctime_nsec() as u32)))?
            }
        };
        let listing = self.listings.entry(folder.clone()).or_default();
        if listing.stamp != Some(stamp) {
            let grain = if stamp.1.subsec_nanos() == 0 { COARSE_GRAIN } else { FINE_GRAIN };
            let is_settled = since_epoch(Ok(SystemTime::now())).abs_diff(stamp.1) > grain;
            let mut copies = BTreeMap::<_, BTreeMap<_, _>>::new();
            for entry in (stamp.0 != 0).then(|| fs::read_dir(&folder)).transpose()?.into_iter().flatten() {
                let name = entry?.file_name();
                let (plain, packing) = naming::unpack(name.as_bytes());
                let is_a_log = || matching::names(&self.settings, &folder.join(OsStr::from_bytes(plain)));
                if let Some(rotation) =
                    naming::rotation_of(name.as_bytes()).filter(|it| !(it.is_doubtful && is_a_log()))
                {
                    copies.entry(rotation.log).or_default().insert(name.clone(), rotation.age);
                }
                if packing != Packing::Plain {
                    copies.entry(plain.to_vec()).or_default().insert(name.clone(), Age::Packed);
                }
            }
            *listing = Listing { stamp: is_settled.then_some(stamp), copies };
            self.changes += 1;
        }
        Ok(listing)
    }
}
