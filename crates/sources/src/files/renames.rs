//! Which names had another file renamed over them, as `sed -i` does. A rotation first moves or removes the old file.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::inotify::ReadFlags;

use crate::waiting::{FolderWatch, NameEvent};

/// Past so many names, all are forgotten. Rewritten files are then known by their text alone.
const MAX_NAMES: usize = 16_384;

#[derive(Default)]
pub(super) struct Renames(BTreeMap<Name, Fate>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Name {
    folder: i32,
    name: Vec<u8>,
}

#[derive(PartialEq, Eq)]
enum Fate {
    Vacated,
    RenamedOver,
}

impl Renames {
    pub(super) fn note(&mut self, event: NameEvent<'_>) {
        if self.0.len() >= MAX_NAMES || event.flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            self.0.clear();
        }
        let name = Name { folder: event.folder, name: event.name.to_vec() };
        let was_vacant = self.0.remove(&name) == Some(Fate::Vacated);
        if event.flags.intersects(ReadFlags::MOVED_FROM | ReadFlags::DELETE) {
            self.0.insert(name, Fate::Vacated);
        } else if event.flags.contains(ReadFlags::MOVED_TO) && !was_vacant {
            self.0.insert(name, Fate::RenamedOver);
        }
    }

    /// Whether that is the last thing that happened to the name.
    pub(super) fn was_renamed_over(&self, path: &Path, watch: &FolderWatch) -> bool {
        let name = path.file_name().unwrap_or_default().as_bytes().to_vec();
        let folder = path.parent().and_then(|folder| watch.number_of(folder));
        folder.is_some_and(|folder| self.0.get(&Name { folder, name }) == Some(&Fate::RenamedOver))
    }
}
