//! The part of the index that sled keeps: opening it, and throwing it away whenever it cannot be trusted.
//!
//! On damaged files sled may give an error, lose entries without one, panic or hang. So there are three defences:
//! files that changed while the node was stopped never reach sled (`checksum`), every opening checks that no entry has
//! gone (`database`), and a call that does not return is noticed (`watchdog`).

mod checksum;
mod database;
mod keys;
mod watchdog;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use custos_host::os::files;
pub(crate) use database::{Change, Database, Row};
pub(crate) use keys::{Key, Table, listing_of, parse_mark, position_in};
use parking_lot::{Condvar, Mutex};
use watchdog::Watchdog;

/// Beside sled's files. What is in it is checked as it is read, and outlasts any trouble of sled's.
pub(crate) const RANGES_DIR: &str = "ranges";
/// An index with another layout, older or newer, is rebuilt. Release 0.1 wrote no such file.
const LAYOUT_FILE: &str = "layout";
const LAYOUT: &[u8] = b"custos-index-5\n";

pub(crate) struct Index {
    dir: PathBuf,
    watchdog: Arc<Watchdog>,
    /// Held for as long as an opening takes.
    openings: Mutex<Openings>,
    latest: Mutex<Option<Arc<Database>>>,
    has_new_segment: Mutex<bool>,
    new_segment: Condvar,
}

#[derive(Default)]
struct Openings {
    count: u64,
    is_closed: bool,
}

impl Index {
    pub(crate) fn new(dir: PathBuf) -> Self {
        Self {
            dir,
            watchdog: Arc::default(),
            openings: Mutex::default(),
            latest: Mutex::default(),
            has_new_segment: Mutex::default(),
            new_segment: Condvar::new(),
        }
    }

    pub(crate) fn announce_new_segment(&self) {
        *self.has_new_segment.lock() = true;
        self.new_segment.notify_all();
    }

    pub(crate) fn wait_for_new_segment(&self, patience: Duration) {
        let mut has_new_segment = self.has_new_segment.lock();
        self.new_segment.wait_while_for(&mut has_new_segment, |has_one| !*has_one, patience);
        *has_new_segment = false;
    }

    /// The database, if it is open and has not failed. It never waits.
    pub(crate) fn current(&self) -> Option<Arc<Database>> {
        self.latest.lock().clone().filter(|database| !database.has_failed() && !self.is_stuck())
    }

    pub(crate) fn is_stuck(&self) -> bool {
        self.watchdog.has_given_up()
    }

    /// A database that is opened anew may lack recent entries, or all.
    pub(crate) fn open(&self) -> Result<Arc<Database>> {
        let mut openings = self.openings.lock();
        if let Some(database) = self.current() {
            return Ok(database);
        }
        ensure!(!openings.is_closed, "{} is closed, because the node is stopping", self.dir.display());
        openings.count += 1;
        let failed = self.latest.lock().take();
        let damage = failed.and_then(|database| database.damage());
        let opened = damage.map_or_else(|| self.open_files(openings.count), Err).or_else(|error| {
            tracing::warn!("rebuilding {} from the segments: {error:#}", self.dir.display());
            remove(&self.dir)?;
            self.open_files(openings.count)
        });
        let database = Arc::new(opened.with_context(|| format!("cannot open {}", self.dir.display()))?);
        *self.latest.lock() = Some(Arc::clone(&database));
        Ok(database)
    }

    /// A database that is busy or has failed gets no checksum, so the next start treats it as after a crash.
    pub(crate) fn close(&self) -> Result<()> {
        if self.is_stuck() {
            return Ok(());
        }
        // An opening that is cut short by a stop says nothing against the files.
        let Some(mut openings) = self.openings.try_lock() else { return checksum::remove(&self.dir) };
        openings.is_closed = true;
        let latest = self.latest.lock().take();
        let Some(database) = latest.and_then(Arc::into_inner).filter(|it| !it.has_failed()) else {
            return Ok(());
        };
        database.flush()?;
        drop(database);
        checksum::write(&self.dir)
    }

    pub(crate) fn watch(&self, patience: Duration, on_stuck: impl FnOnce() + Send + 'static) -> Result<()> {
        let dir = self.dir.clone();
        self.watchdog.start(patience, move |why| {
            tracing::warn!("{} is damaged, and will be rebuilt from the segments: {why}", dir.display());
            if let Err(error) = remove(&dir) {
                tracing::warn!("{error:#}");
            }
            on_stuck();
        })
    }

    fn open_files(&self, opening: u64) -> Result<Database> {
        files::create_private_dir(&self.dir)?;
        checksum::verify(&self.dir)?;
        // Before sled sees them, which needs memory for all that an earlier release has put there.
        if fs::read(self.dir.join(LAYOUT_FILE)).ok().as_deref() != Some(LAYOUT) {
            ensure!(!self.dir.join("db").exists(), "another release wrote it");
            files::replace(&self.dir.join(LAYOUT_FILE), LAYOUT, files::PRIVATE)?;
        }
        // If these files end the process, the next one must not try them again.
        checksum::spoil(&self.dir);
        let database = Database::open(&self.dir, opening, Arc::clone(&self.watchdog))?;
        checksum::remove(&self.dir)?;
        Ok(database)
    }
}

/// The folder itself stays, since it may be a disk of its own.
fn remove(dir: &Path) -> Result<()> {
    let remove_one = |path: &Path| if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    let is_ranges = |entry: &std::io::Result<fs::DirEntry>| {
        entry.as_ref().is_ok_and(|it| it.file_name() == RANGES_DIR && it.path().is_dir())
    };
    let removed = match fs::read_dir(dir) {
        Ok(entries) => entries.filter(|entry| !is_ranges(entry)).try_for_each(|entry| remove_one(&entry?.path())),
        Err(_) => remove_one(dir),
    };
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot empty {}", dir.display())),
    }
}
