//! The plugin's end of the spool.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use custos_evidence::Digest;
use custos_host::os::files;

use super::direct::Sender;
use super::numbering::Numbering;
use super::spool::{self, BootId, FRAME_HEAD_BYTES, Frame, Frames, PREAMBLE_BYTES, SegmentId, TALLY_FILE, Tally};

const MAX_SEGMENT_BYTES: u64 = 4 << 20;

pub(super) struct Writer {
    dir: PathBuf,
    tally_file: File,
    tally: Tally,
    shift: u64,
    boot: BootId,
    active: Option<Active>,
}

struct Active {
    file: File,
    length: u64,
    capacity: u64,
    has_records: bool,
}

impl Writer {
    /// `next` is the plugin's own count of the first record that no earlier writer accounted for.
    ///
    /// An `earlier` numbering goes on, because the daemon may have had records directly that are not written yet.
    pub(super) fn open(dir: &Path, next: u64, earlier: Option<Numbering>) -> Result<Self> {
        files::create_private_dir(dir)?;
        let path = dir.join(TALLY_FILE);
        let tally_file = files::open_private(&path).with_context(|| format!("cannot open {}", path.display()))?;
        ensure!(tally_file.try_lock().is_ok(), "another plugin is writing {}", dir.display());
        let mut tally = match Tally::read(&tally_file)? {
            Some(tally) => tally,
            None => Tally { spool: u64::from_le_bytes(custos_host::random()?), run: 0, accounted: 0, received: 0 },
        };
        if let Some(last) = spool::list(dir)?.pop() {
            (tally.run, tally.accounted) = (tally.run.max(last.run), tally.accounted.max(end_of(dir, last)?));
        }
        tally.accounted = tally.accounted.max(tally.received);
        // The clock keeps the runs of a new spool above those of one that was removed.
        (tally.run, tally.accounted) = match earlier.filter(|earlier| earlier.run >= tally.run) {
            Some(Numbering { run, shift }) => (run, next.wrapping_add(shift)),
            None => (tally.run.saturating_add(1).max(custos_host::now().0), tally.accounted),
        };
        let saved = tally.write(&tally_file).and_then(|()| tally_file.sync_data()).and_then(|()| files::sync_dir(dir));
        saved.with_context(|| format!("cannot write {}", path.display()))?;
        let shift = tally.accounted.wrapping_sub(next);
        Ok(Self { dir: dir.to_owned(), tally_file, tally, shift, boot: boot_id(), active: None })
    }

    pub(super) fn numbering(&self) -> Numbering {
        Numbering { run: self.tally.run, shift: self.shift }
    }

    pub(super) fn connect(&self) -> Option<Sender> {
        Sender::connect(&self.dir, self.numbering())
    }

    /// False once someone has removed the spool.
    pub(super) fn is_in_place(&self) -> bool {
        is_linked(&self.tally_file)
    }

    /// Writes all of `chunk` or nothing. `limit` gives the most that the spool may hold.
    pub(super) fn write(&mut self, chunk: &Frame<Vec<u8>>, limit: impl FnOnce() -> u64) -> Result<()> {
        let Frame { first, count, time, ref bytes } = *chunk;
        let frame = Frame { first: first.wrapping_add(self.shift), count, time, bytes };
        let size = (FRAME_HEAD_BYTES + bytes.len()) as u64;
        if frame.is_reload() {
            // It must not begin a segment, since the next one could then get the same name.
            if self.active.is_none() {
                return Ok(());
            }
        } else if self
            .active
            .as_ref()
            .is_none_or(|it| (it.has_records && it.length + size > it.capacity) || !is_linked(&it.file))
        {
            self.begin_segment(frame.first, size, limit())?;
        }
        let active = self.active.as_mut().context("there is no segment")?;
        // A torn frame needs no undoing. The reader waits at it, and the next try overwrites it.
        let written = active.file.write_all_at(&frame.encode(), active.length);
        written.with_context(|| format!("cannot write in {}", self.dir.display()))?;
        active.length += size;
        active.has_records |= !frame.is_reload();
        Ok(())
    }

    /// Says for good that every record that the plugin counted below `next` is written or dropped.
    pub(super) fn account_for(&mut self, next: u64, received: u64) -> Result<()> {
        (self.tally.accounted, self.tally.received) =
            (next.wrapping_add(self.shift), received.wrapping_add(self.shift));
        let synced = self.active.as_ref().map_or(Ok(()), |active| active.file.sync_data());
        let saved = self.tally.write(&self.tally_file).and_then(|()| self.tally_file.sync_data());
        synced.and(saved).with_context(|| format!("cannot write in {}", self.dir.display()))
    }

    /// The daemon never removes the last segment, where committed records would stay readable. So this puts an empty one
    /// after it, but only once the daemon has removed all others. Says whether the last one is without records.
    pub(super) fn retire_segment(&mut self, next: u64, limit: impl FnOnce() -> u64) -> bool {
        let has_records = self.active.as_ref().is_some_and(|active| active.has_records);
        let is_alone = || spool::list(&self.dir).is_ok_and(|segments| segments.len() == 1);
        !has_records || (is_alone() && self.begin_segment(next.wrapping_add(self.shift), 0, limit()).is_ok())
    }

    fn begin_segment(&mut self, first: u64, size: u64, limit: u64) -> Result<()> {
        let segments = spool::list(&self.dir)?;
        let used: u64 = segments.iter().filter_map(|id| fs::metadata(id.path(&self.dir)).ok()).map(|it| it.len()).sum();
        let capacity = (limit / 8).min(MAX_SEGMENT_BYTES).max(PREAMBLE_BYTES + size);
        // The daemon never removes the last segment, so that one alone must not block the next.
        if used + capacity > limit && segments.len() > 1 {
            bail!("the spool has reached its limit of {}; is custos-node running?", bytesize::ByteSize(limit));
        }
        let path = SegmentId { run: self.tally.run, first }.path(&self.dir);
        let create = || {
            self.active.as_ref().map_or(Ok(()), |active| active.file.sync_data())?;
            let file = files::open_private(&path)?;
            file.write_all_at(&spool::preamble(&self.boot), 0)?;
            files::sync_dir(&self.dir).map(|()| file)
        };
        let created = create();
        self.active = None;
        let file = created.with_context(|| format!("cannot write {}", path.display()))?;
        self.active = Some(Active { file, length: PREAMBLE_BYTES, capacity, has_records: false });
        Ok(())
    }
}

/// The number after a segment's last record.
fn end_of(dir: &Path, segment: SegmentId) -> Result<u64> {
    let (Some(mut frames), mut end) = (Frames::open(dir, segment)?, segment.first) else { return Ok(segment.first) };
    while let Some((frame, _)) = frames.peek()? {
        end = frame.end();
        frames.advance();
    }
    Ok(end)
}

fn is_linked(file: &File) -> bool {
    file.metadata().is_ok_and(|metadata| metadata.nlink() > 0)
}

/// Audit serials begin anew with each boot. Where the kernel gives no id, each run counts as a boot.
fn boot_id() -> BootId {
    let id = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| custos_host::now().0.to_be_bytes().into());
    Digest::tagged("custos/boot", &id).0.first_chunk().copied().unwrap_or_default()
}
