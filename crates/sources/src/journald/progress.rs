//! The marks of all files, and the records that are to be committed with them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use custos_evidence::Timestamp;
use serde::{Deserialize, Serialize};

use super::cursor::{Cursor, Id};
use super::listing::{Listed, Listing};
use super::mark::{Mark, Place, ReadThrough, Stretch};
use crate::settings::Start;
use crate::{BATCH_BYTES, Batch, Lines, Loss, Positions, Sink, decode_position, saved_position};

/// It says that the starting point is fixed, and holds what is left of an [`OldPosition`].
const START_KEY: &[u8] = b"journal-start";
/// The file's id follows.
const MARK_KEY: &[u8] = b"journal:";
const OLD_KEY: &[u8] = b"journald";
/// A file's time may lag a little behind its last entry.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(1);

/// What version 0.1.0 saved. It read all files through one `journalctl`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct OldPosition {
    /// With no entry read yet, those before this time are left out. In seconds.
    since: Option<u64>,
    /// The last entry that is sealed, at least in part.
    pub(super) cursor: Option<String>,
    pub(super) part: Option<u64>,
}

#[derive(Default)]
pub(super) struct Progress {
    pub(super) old: OldPosition,
    marks: BTreeMap<Id, Mark>,
    changed: BTreeSet<Id>,
    records: Lines,
}

impl Progress {
    pub(super) fn saved(positions: &Positions) -> Result<Option<Self>> {
        let Some(old) = saved_position(positions, START_KEY)? else { return Ok(None) };
        let mut progress = Self { old, ..Self::default() };
        for (key, bytes) in positions {
            if let Some(id) = key.strip_prefix(MARK_KEY).and_then(|id| Id::try_from(id).ok()) {
                progress.marks.insert(id, decode_position(bytes)?);
            }
        }
        Ok(Some(progress))
    }

    /// Fixes the starting point in each file that is there now. Any that comes later is read whole.
    pub(super) fn begin(from: Start, listing: &Listing, positions: &Positions, sink: &mut dyn Sink) -> Result<Self> {
        let old: Option<OldPosition> = saved_position(positions, OLD_KEY)?;
        let mut progress = Self { old: old.clone().unwrap_or_default(), ..Self::default() };
        let cursor = progress.old.last_entry();
        let since = progress.old.since.map(|seconds| Place::Time(seconds.saturating_mul(1_000_000)));
        let old_place = cursor.map(|_| Place::OldCursor).or(since);
        for file in &listing.files {
            let mut mark = Mark::at_beginning(file);
            if old.is_none() && from == Start::Now {
                mark.skip_to_end(&file.header);
                mark.read_through = Some(ReadThrough::of(file));
            } else if let Some(place) = old_place {
                mark.place = place;
                mark.passed = None;
            }
            progress.insert(file.header.file_id, mark);
        }
        if let Some(cursor) = cursor {
            progress.place_old_cursor(&cursor, &listing.files);
        }
        let mut batch = Batch { positions: progress.changes(), ..Batch::default() }.at(START_KEY, &progress.old);
        batch.positions.push((OLD_KEY.into(), None));
        sink.seal(batch)?;
        Ok(progress)
    }

    pub(super) fn marks(&self) -> &BTreeMap<Id, Mark> {
        &self.marks
    }

    /// The change is saved with the next batch.
    pub(super) fn change(&mut self, id: Id) -> &mut Mark {
        self.changed.insert(id);
        self.marks.entry(id).or_default()
    }

    /// Takes note of a file's header, which by itself is no reason to save anything.
    pub(super) fn describe(&mut self, file: &Listed) {
        let id = file.header.file_id;
        match self.marks.get_mut(&id) {
            None => self.insert(id, Mark { is_new: true, ..Mark::at_beginning(file) }),
            Some(mark) => {
                mark.describe(file);
                self.changed.extend(std::mem::take(&mut mark.is_written_off).then_some(id));
            }
        }
    }

    pub(super) fn forget(&mut self, id: Id) {
        self.marks.remove(&id);
        self.changed.insert(id);
    }

    /// Its file's mark must be moved before the next batch.
    pub(super) fn add_record(&mut self, bytes: &[u8]) {
        self.records.push_whole(bytes);
    }

    pub(super) fn has_a_full_batch(&self) -> bool {
        self.records.records().is_some_and(|(_, bytes)| bytes.len() >= BATCH_BYTES)
    }

    pub(super) fn seal(&mut self, loss: Option<Loss>, sink: &mut dyn Sink) -> Result<()> {
        if loss.is_some() || !self.changed.is_empty() {
            let positions = self.changes();
            sink.seal(Batch { records: self.records.records(), loss, positions, ..Batch::default() })?;
            self.records.drop_records();
        }
        Ok(())
    }

    fn insert(&mut self, id: Id, mark: Mark) {
        *self.change(id) = mark;
    }

    fn changes(&mut self) -> Vec<(Vec<u8>, Option<Vec<u8>>)> {
        let mut batch = Batch::default();
        for id in std::mem::take(&mut self.changed) {
            let key = [MARK_KEY, &id].concat();
            match self.marks.get(&id) {
                Some(mark) => batch = batch.at(&key, mark),
                None => batch.positions.push((key, None)),
            }
        }
        batch.positions
    }

    /// Settles what the files' numbers and names can, since the cursor leads into other files only by the clock.
    fn place_old_cursor(&mut self, cursor: &Cursor, files: &[Listed]) {
        let of_its_sequence = || files.iter().filter(|file| file.header.sequence == cursor.sequence);
        let holders: Vec<_> = of_its_sequence()
            .filter(|file| (file.header.first_number.unwrap_or(0)..=file.header.last_number).contains(&cursor.number))
            .collect();
        let part = self.old.part;
        match holders[..] {
            [holder] => {
                self.make_up_for_a_fast_clock(cursor, holder, files);
                let mark = self.change(holder.header.file_id);
                mark.place = Place::of(cursor);
                mark.part = part;
                let is_successor = |file: &&Listed| holder.is_closed && !file.is_closed && file.series == holder.series;
                for successor in files.iter().filter(is_successor) {
                    self.insert(successor.header.file_id, Mark::at_beginning(successor));
                }
            }
            // A mark stands in for the file that is gone, so that it is judged like any other.
            [] => {
                let mark = Mark {
                    series: of_its_sequence().map(|file| file.series).min().unwrap_or_default(),
                    sequence: cursor.sequence,
                    first_number: Some(cursor.number),
                    last_number: cursor.number,
                    entries: 1,
                    place: Place::of(cursor),
                    part,
                    stretch: part.is_none().then(|| Stretch::of(cursor)),
                    ..Mark::default()
                };
                self.insert(Id::default(), mark);
            }
            _ => {}
        }
    }

    /// If the cursor's entry came from a clock that was ahead, all that this host wrote from then on sorts before it,
    /// and was passed over.
    fn make_up_for_a_fast_clock(&mut self, cursor: &Cursor, holder: &Listed, files: &[Listed]) {
        let written_at = |file: &Listed| {
            Some(Timestamp::from(file.path.metadata().ok()?.modified().ok()?.duration_since(UNIX_EPOCH).ok()?))
        };
        let is_ahead = |realtime: u64, written_at: Timestamp| realtime > written_at.plus(CLOCK_TOLERANCE).0;
        let Some(since) = written_at(holder).filter(|at| is_ahead(cursor.realtime, *at)) else { return };
        for file in files.iter().filter(|file| file.header.sequence != cursor.sequence) {
            if written_at(file).is_some_and(|at| !is_ahead(file.header.stamp.last_realtime, at)) {
                self.change(file.header.file_id).place = Place::Time(since.0);
            }
        }
    }
}

impl OldPosition {
    pub(super) fn last_entry(&self) -> Option<Cursor> {
        Cursor::parse(self.cursor.as_ref()?)
    }
}
