//! Finds a log's rotated copies, without listing a folder again while it has not changed.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::matching;
use super::naming::{self, Age};
use super::place::Trail;
use super::seen::{Identity, Seen, change_time, names_for, since_epoch};
use crate::settings::FileSettings;

/// A file's time has the grain of the kernel's tick, or a second on some file systems. Until that has passed, a
/// further change might not move it.
const FINE_GRAIN: Duration = Duration::from_millis(25);
const COARSE_GRAIN: Duration = Duration::from_secs(2);

/// Whether any further change will move this time of change.
pub(super) fn is_settled(changed: Duration) -> bool {
    let grain = if changed.subsec_nanos() == 0 { COARSE_GRAIN } else { FINE_GRAIN };
    since_epoch(Ok(SystemTime::now())).abs_diff(changed) > grain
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
    names: BTreeSet<Vec<u8>>,
}

impl Folders {
    pub(super) fn new(settings: &FileSettings) -> Self {
        Self { settings: settings.clone(), listings: BTreeMap::new(), changes: 0 }
    }

    /// Where the log's copies may be.
    pub(super) fn of(&self, log: &Path, trail: &Trail) -> Vec<PathBuf> {
        names_of_log(log, trail).flat_map(|name| self.beside(name)).collect()
    }

    fn beside(&self, log: &Path) -> impl Iterator<Item = PathBuf> + use<> {
        let own = log.parent().unwrap_or(log).to_owned();
        self.settings.rotated_dir.as_ref().map(|dir| own.join(dir)).filter(|dir| *dir != own).into_iter().chain([own])
    }

    pub(super) fn forget_all_but(&mut self, is_needed: impl Fn(&Path) -> bool) {
        self.listings.retain(|folder, _| is_needed(folder));
    }

    /// The rotated copies of `log`. It fails with `Interrupted` if they were being renamed meanwhile.
    pub(super) fn copies_of(&mut self, log: &Path, trail: &Trail) -> io::Result<Vec<Seen>> {
        let mut copies = self.look_for_copies(log, trail)?;
        let identities = |copies: &[Seen]| copies.iter().map(|it| it.identity).collect::<Vec<_>>();
        if identities(&copies) != identities(&self.look_for_copies(log, trail)?) {
            return Err(ErrorKind::Interrupted.into());
        }
        // A link's target may have a copy's name, and one copy may be found in several ways.
        let live = Seen::at(log)?;
        let mut files = BTreeSet::from_iter(live.iter().map(|live| (live.identity, live.device)));
        copies.retain(|copy| files.insert((copy.identity, copy.device)));
        if let Some((link, live)) = trail.link.as_ref().zip(live) {
            copies.retain(|copy| !link.is_still_to_reach(copy, &live));
        }
        Ok(copies)
    }

    /// The wanted files in the log's folders whose names begin as its own does, and which no pattern names.
    pub(super) fn namesakes(
        &mut self,
        log: &Path,
        trail: &Trail,
        is_wanted: impl Fn(&[u8]) -> bool,
    ) -> io::Result<Vec<Seen>> {
        let log = trail.link.as_ref().map_or(log, |link| link.target());
        let (stem, mut paths) = (naming::stem_of(log), Vec::new());
        for folder in self.beside(log) {
            let names = self.listing(folder.clone())?.names.range(stem.to_vec()..);
            let names = names.take_while(|name| name.starts_with(stem)).filter(|name| is_wanted(name));
            paths.extend(names.map(|name| folder.join(OsStr::from_bytes(name))));
        }
        paths.retain(|path| !matching::names(&self.settings, path) && !is_being_packed(path));
        let files = paths.iter().filter_map(|path| Seen::at(path).ok()?);
        Ok(files.map(|seen| Seen { age: Some(Age::Unknown), ..seen }).collect())
    }

    /// A file of any name in the log's folders.
    pub(super) fn find(&self, log: &Path, trail: &Trail, identity: Identity) -> Option<Seen> {
        self.of(log, trail).iter().find_map(|folder| names_for(folder, identity).next())
    }

    /// Says so in `changes` if names came or went.
    pub(super) fn refresh(&mut self) {
        for folder in self.listings.keys().cloned().collect::<Vec<_>>() {
            let _ = self.listing(folder);
        }
    }

    fn look_for_copies(&mut self, log: &Path, trail: &Trail) -> io::Result<Vec<Seen>> {
        let mut copies = trail.link.as_ref().map(|link| link.passed()).unwrap_or_default();
        copies.retain(|copy| !matching::names(&self.settings, &copy.path) && !is_being_packed(&copy.path));
        for log in names_of_log(log, trail) {
            for folder in self.beside(log) {
                let names = self.listing(folder.clone())?.copies.get(log.file_name().unwrap_or_default().as_bytes());
                for (name, age) in names.into_iter().flatten() {
                    let path = folder.join(name);
                    if !is_being_packed(&path) {
                        copies.extend(Seen::at(&path)?.map(|seen| Seen { age: Some(age.clone()), ..seen }));
                    }
                }
            }
        }
        if let Some(example) = &trail.example {
            let stem = naming::stem_of(trail.link.as_ref().map_or(log, |link| link.target()));
            copies.extend(self.namesakes(log, trail, |name| naming::is_like(name, example, stem))?);
        }
        Ok(copies)
    }

    fn listing(&mut self, folder: PathBuf) -> io::Result<&Listing> {
        let stamp = match fs::metadata(&folder) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => (0, Duration::ZERO),
            metadata => metadata.map(|it| (it.ino(), change_time(&it)))?,
        };
        let listing = self.listings.entry(folder.clone()).or_default();
        if listing.stamp != Some(stamp) {
            let is_settled = is_settled(stamp.1);
            let mut names = BTreeSet::new();
            let mut copies = BTreeMap::<_, BTreeMap<_, _>>::new();
            for entry in (stamp.0 != 0).then(|| fs::read_dir(&folder)).transpose()?.into_iter().flatten() {
                let name = entry?.file_name();
                let plain = naming::without_packing(name.as_bytes());
                names.insert(name.as_bytes().to_vec());
                let is_a_log = || matching::names(&self.settings, &folder.join(OsStr::from_bytes(plain)));
                if let Some(rotation) =
                    naming::rotation_of(name.as_bytes()).filter(|it| !(it.is_doubtful && is_a_log()))
                {
                    copies.entry(rotation.log).or_default().insert(name.clone(), rotation.age);
                }
                if plain != name.as_bytes() {
                    copies.entry(plain.to_vec()).or_default().insert(name.clone(), Age::Packed);
                }
            }
            *listing = Listing { stamp: is_settled.then_some(stamp), copies, names };
            self.changes += 1;
        }
        Ok(listing)
    }
}

/// Its own, and those that it is a link to.
fn names_of_log<'a>(log: &'a Path, trail: &'a Trail) -> impl Iterator<Item = &'a Path> {
    [log].into_iter().chain(trail.link.iter().flat_map(|link| link.paths()))
}

fn is_being_packed(path: &Path) -> bool {
    let raw = naming::raw_form(path.file_name().unwrap_or_default().as_bytes());
    raw.is_some_and(|raw| path.with_file_name(OsStr::from_bytes(&raw)).exists())
}
