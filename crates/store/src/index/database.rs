//! One opening of the sled database. No other file calls sled.
//!
//! Every write also stores the tally, a sum over all entries. So an opening can tell whether any is gone or changed.
//! A write that a crash may cut short stores the sum after each of its steps.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::RangeBounds;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use sled::IVec;

use super::watchdog::{Call, Watchdog};

const TALLY_KEY: &[u8] = b"tally";
/// The least that sled allows, which keeps one page in each of its 256 shards. A page takes many times the memory that
/// sled counts for it, and the kernel caches the file anyway.
const CACHE_BYTES: u64 = 256;
/// sled keeps a buffer of this size for each part of its file that it is writing. A smaller one would fall below the
/// size from which a daemon's allocator gives memory back to the kernel.
const WRITE_BUFFER_BYTES: usize = 128 << 10;
const FLUSH_EVERY_MS: u64 = 5_000;
const LONGEST_WAIT_FOR_FREEING: Duration = Duration::from_secs(1);
const MAX_STEPS: usize = 8;

/// The new value of each key, or `None` to remove it.
pub(crate) type Change = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

pub(crate) struct Database {
    /// Tells it from the earlier ones of this process.
    pub(crate) opening: u64,
    sled: sled::Db,
    tally: Mutex<u64>,
    /// After its first error it is not used again.
    failure: OnceLock<Failure>,
    watchdog: Arc<Watchdog>,
    /// sled writes when it is dropped. This field is dropped later, so that is watched too.
    closing: Option<Call>,
}

enum Failure {
    /// sled refuses everything until it is opened again, but its files are sound.
    DiskFull,
    Damage(String),
}

pub(crate) struct Row {
    pub(crate) key: IVec,
    pub(crate) value: IVec,
}

impl Database {
    pub(super) fn open(dir: &Path, opening: u64, watchdog: Arc<Watchdog>) -> Result<Self> {
        let config = sled::Config::new().path(dir).cache_capacity(CACHE_BYTES).segment_size(WRITE_BUFFER_BYTES);
        let config = config.flush_every_ms(Some(FLUSH_EVERY_MS));
        let call = watchdog.begin_long_call(dir.join("db").metadata().map_or(0, |file| file.len()));
        let sled = config.open().map_err(with_cause)?;
        drop(call);
        let database =
            Self { opening, sled, tally: Mutex::default(), failure: OnceLock::new(), watchdog, closing: None };
        database.check_tally()?;
        Ok(database)
    }

    pub(super) fn damage(&self) -> Option<anyhow::Error> {
        match self.failure.get()? {
            Failure::DiskFull => None,
            Failure::Damage(error) => Some(anyhow!("{error}")),
        }
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    pub(crate) fn get(&self, key: &[u8]) -> Result<Option<IVec>> {
        self.call(|| self.sled.get(key))
    }

    pub(crate) fn rows(
        &self,
        keys: impl RangeBounds<Vec<u8>>,
        is_descending: bool,
    ) -> impl Iterator<Item = Result<Row>> {
        self.each_row(self.sled.range(keys), is_descending)
    }

    pub(crate) fn rows_under(&self, prefix: &[u8]) -> impl Iterator<Item = Result<Row>> + use<'_> {
        self.each_row(self.sled.scan_prefix(prefix), false)
    }

    /// All of it happens, or none.
    pub(crate) fn change(&self, change: Change) -> Result<()> {
        let mut tally = self.tally.lock();
        let mut sum = *tally;
        let mut batch = sled::Batch::default();
        for (key, value) in change {
            sum = sum.wrapping_sub(self.get(&key)?.map_or(0, |old| weight(&key, &old)));
            match value {
                Some(value) => {
                    sum = sum.wrapping_add(weight(&key, &value));
                    batch.insert(key, value);
                }
                None => batch.remove(key),
            }
        }
        batch.insert(TALLY_KEY, &sum.to_be_bytes());
        self.call(|| self.sled.apply_batch(batch))?;
        *tally = sum;
        Ok(())
    }

    /// A crash may leave only the first of these rows, whose keys differ. sled writes each batch out at once, on another
    /// thread, which costs more than a few rows do.
    pub(crate) fn insert_in_order(&self, rows: Vec<(Vec<u8>, Vec<u8>)>) -> Result<()> {
        if rows.len() > MAX_STEPS {
            return self.change(rows.into_iter().map(|(key, value)| (key, Some(value))).collect());
        }
        let mut tally = self.tally.lock();
        let mut sum = *tally;
        let mut sums = sum.to_be_bytes().to_vec();
        for (key, value) in &rows {
            sum = sum.wrapping_sub(self.get(key)?.map_or(0, |old| weight(key, &old))).wrapping_add(weight(key, value));
            sums.extend(sum.to_be_bytes());
        }
        for (key, value) in [(TALLY_KEY.to_vec(), sums)].into_iter().chain(rows) {
            self.call(|| self.sled.insert(key, value))?;
        }
        *tally = sum;
        Ok(())
    }

    /// For between the calls of a long series. sled frees a page that it has replaced or evicted only when every thread
    /// has left the call that it was in. On a busy host the series would run far ahead of that, and the heap would keep
    /// the peak for good. So this waits.
    pub(crate) fn free_old_pages(&self) -> Result<()> {
        self.flush()?;
        // What is put off is done in order, so this goes after the pages.
        let marker = Arc::new(());
        let is_pending = Arc::downgrade(&marker);
        crossbeam_epoch::pin().defer(move || drop(marker));
        let give_up_at = Instant::now() + LONGEST_WAIT_FOR_FREEING;
        loop {
            // It takes two steps of the epoch, and each of these makes at most one.
            (0..3).for_each(|_| crossbeam_epoch::pin().flush());
            if is_pending.strong_count() == 0 || Instant::now() > give_up_at {
                return Ok(());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub(super) fn flush(&self) -> Result<()> {
        self.call(|| self.sled.flush()).map(drop)
    }

    fn check_tally(&self) -> Result<()> {
        let sum = self.sum()?;
        let sums = self.get(TALLY_KEY)?.unwrap_or_default();
        let is_new = sums.is_empty() && sum == 0;
        ensure!(is_new || sums.as_chunks().0.contains(&sum.to_be_bytes()), "it has lost entries");
        *self.tally.lock() = sum;
        Ok(())
    }

    fn sum(&self) -> Result<u64> {
        let mut sum = 0u64;
        for row in self.rows(.., false) {
            let Row { key, value } = row?;
            if key != TALLY_KEY {
                sum = sum.wrapping_add(weight(&key, &value));
            }
        }
        Ok(sum)
    }

    fn each_row(&self, mut rows: sled::Iter, is_descending: bool) -> impl Iterator<Item = Result<Row>> {
        std::iter::from_fn(move || {
            let row =
                self.call(|| if is_descending { rows.next_back() } else { rows.next() }.transpose()).transpose()?;
            Some(row.map(|(key, value)| Row { key, value }))
        })
    }

    fn call<T>(&self, call: impl FnOnce() -> sled::Result<T>) -> Result<T> {
        let _watched = self.watchdog.begin_call();
        let result = call().map_err(with_cause).inspect_err(|error| {
            let is_full = |cause: &io::Error| matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
            self.failure.get_or_init(|| match error.downcast_ref().is_some_and(is_full) {
                true => Failure::DiskFull,
                false => Failure::Damage(format!("{error:#}")),
            });
        });
        // Or each thread would keep the last 64 pages that its calls have replaced or evicted.
        crossbeam_epoch::pin().flush();
        result.context("cannot use the index")
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.closing = Some(self.watchdog.begin_call());
    }
}

/// What an entry adds to the tally.
fn weight(key: &[u8], value: &[u8]) -> u64 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key);
    hasher.update(value);
    hasher.finalize().into()
}

/// sled's error hides the kernel's, and callers need that one to tell a full disk.
fn with_cause(error: sled::Error) -> anyhow::Error {
    match error {
        sled::Error::Io(cause) => cause.into(),
        other => other.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_series_waits_while_another_thread_keeps_old_pages_alive() {
        let dir = tempfile::tempdir().unwrap();
        let database = Database::open(dir.path(), 1, Arc::default()).unwrap();
        let _in_a_call = crossbeam_epoch::pin();
        let began = Instant::now();
        std::thread::scope(|scope| scope.spawn(|| database.free_old_pages().unwrap()).join().unwrap());
        assert!(began.elapsed() >= LONGEST_WAIT_FOR_FREEING);
    }

    #[test]
    fn the_tally_passes_a_write_that_was_cut_short_and_no_other_loss() {
        let passes_without = |lost: &[u8]| {
            let dir = tempfile::tempdir().unwrap();
            let database = Database::open(dir.path(), 1, Arc::default()).unwrap();
            for keys in [b"ab", b"cd"] {
                database.insert_in_order(Vec::from_iter(keys.map(|key| (vec![key], vec![1])))).unwrap();
            }
            lost.iter().for_each(|key| drop(database.sled.remove([*key]).unwrap()));
            database.check_tally().is_ok()
        };
        assert_eq!(
            [&b""[..], b"d", b"cd", b"c", b"b", b"bcd"].map(passes_without),
            [true, true, true, false, false, false]
        );
    }
}
