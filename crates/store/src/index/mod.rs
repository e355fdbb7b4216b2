//! The index: opening it, and throwing it away whenever it cannot be trusted.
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
pub(crate) use keys::{Key, Table, parse, parse_mark};
use parking_lot::Mutex;
use watchdog::Watchdog;

pub(crate) struct Index {
    dir: PathBuf,
    watchdog: Arc<Watchdog>,
    /// Held for as long as an opening takes.
    openings: Mutex<Openings>,
    latest: Mutex<Option<Arc<Database>>>,
}

#[derive(Default)]
struct Openings {
    count: u64,
    is_closed: bool,
}

impl Index {
    pub(crate) fn new(dir: PathBuf) -> Self {
        Self { dir, watchdog: Arc::default(), openings: Mutex::default(), latest: Mutex::default() }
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
    let removed = match fs::read_dir(dir) {
        Ok(mut entries) => entries.try_for_each(|entry| remove_one(&entry?.path())),
        Err(_) => remove_one(dir),
    };
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot empty {}", dir.display())),
    }
}
