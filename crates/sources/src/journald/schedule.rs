//! Decides which files get a `journalctl`, and what its end means.
//!
//! A run that ends at the end of its file is the only way to learn that nothing more can be read there. A few files
//! that keep growing are then followed, which spares a new process for each entry.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::cursor::{self, Cursor, Id};
use super::journalctl::{self, Failure};
use super::listing::{Kind, Listed};
use super::mark::{Place, ReadThrough};
use super::run::{Purpose, Run};
use super::{Change, Journal, gaps};
use crate::Sink;

/// Runs that end by themselves, and runs that follow.
const MAX_READERS: usize = 8;
const MAX_FOLLOWERS: usize = 4;
/// Between the starts of two updates, so that hundreds of busy files do not take a core.
const UPDATE_INTERVAL: Duration = Duration::from_millis(25);
/// A follower that is this quiet gives way to a file that is not.
const IDLE_FOLLOWER: Duration = Duration::from_secs(10);
/// A follower that is this quiet though its file has more is replaced.
const STUCK_FOLLOWER: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const ATTEMPTS: u32 = 3;

impl Journal {
    /// Starts the runs that are due, and sets the time to look again.
    pub(super) fn schedule(&mut self) -> Result<()> {
        let now = Instant::now();
        let mut again_at = self.retire_followers().then(|| now + STUCK_FOLLOWER / 2);
        let mut readers = self.runs.values().filter(|run| run.purpose != Purpose::Follow).count();
        for id in self.waiting_files() {
            let Some(present) = self.present.get(&id) else { continue };
            let purpose = if present.last_run_at.is_none() { Purpose::Backlog } else { Purpose::Update };
            let not_before = present.retry_at.max((purpose == Purpose::Update).then_some(self.next_update_at));
            if let Some(at) = not_before.filter(|at| *at > now) {
                again_at = Some(again_at.map_or(at, |earliest| at.min(earliest)));
            } else if readers < MAX_READERS || self.unfinished == Some(id) {
                self.start(id, purpose)?;
                readers += 1;
                if purpose == Purpose::Update {
                    self.next_update_at = now + UPDATE_INTERVAL;
                }
            }
        }
        self.schedule_at = again_at;
        Ok(())
    }

    /// Says whether any run had ended.
    pub(super) fn conclude_runs(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let ended: Vec<_> = self.runs.extract_if(.., |_, run| run.has_ended()).collect();
        let has_any_ended = !ended.is_empty();
        for (id, mut run) in ended {
            self.schedule_at = Some(Instant::now());
            // What journalctl says of a file that was moved or removed under it counts for nothing.
            if run.is_abandoned() || run.file.header.read_again(&run.file.path).is_none() {
                self.change = Some(Change::Names);
                self.present.entry(id).and_modify(|present| present.retry_at = Some(self.next_look_at));
                continue;
            }
            match run.outcome() {
                // The next run is one that ends by itself, and finds out what is the matter.
                _ if run.purpose == Purpose::Follow => {}
                Err(failure) => self.note_failure(id, &run, failure, sink)?,
                Ok(()) if run.comparison.is_some() => self.note_unfinished_comparison(id, &run),
                Ok(()) => self.note_end_of_file(id, &run, sink)?,
            }
        }
        Ok(has_any_ended)
    }

    /// The files that are behind and may be read now, those that have waited longest first.
    fn waiting_files(&self) -> Vec<Id> {
        let mut busy_series = BTreeSet::new();
        let mut busy_sequences = BTreeSet::new();
        let mut waiting = Vec::new();
        for present in self.order.iter().filter_map(|id| self.present.get(id)) {
            let Listed { header, series, .. } = &present.file;
            if self.is_behind(&present.file) {
                let is_first_of_series = busy_series.insert(*series);
                let is_first_of_sequence = series.kind != Kind::Other || busy_sequences.insert(header.sequence);
                let is_its_turn =
                    (is_first_of_series && is_first_of_sequence) || self.unfinished == Some(header.file_id);
                waiting.extend((is_its_turn && !self.runs.contains_key(&header.file_id)).then_some(present));
            }
        }
        waiting.sort_by_key(|present| present.last_run_at);
        waiting.iter().map(|present| present.file.header.file_id).collect()
    }

    fn start(&mut self, id: Id, purpose: Purpose) -> Result<()> {
        let Some((present, mark)) = self.present.get_mut(&id).zip(self.progress.marks().get(&id)) else {
            return Ok(());
        };
        let cursor = match mark.place {
            Place::Beginning => None,
            Place::OldCursor => self.progress.old.cursor.clone(),
            Place::Time(time) => Some(cursor::at_time(time)),
            // Asking for the last entry itself, and not for those after it, shows whether the file still has it.
            Place::Entry { number, .. } => Some(cursor::at_number(&mark.sequence, number)),
        };
        self.runs.insert(id, Run::start(&present.file, cursor, purpose)?);
        present.last_run_at = Some(Instant::now());
        Ok(())
    }

    /// Says whether any that is left is behind its file.
    fn retire_followers(&mut self) -> bool {
        let mut is_any_behind = false;
        let followers = self.runs.iter().filter(|(_, run)| run.purpose == Purpose::Follow);
        for id in followers.map(|(id, _)| *id).collect::<Vec<_>>() {
            let file = self.present.get(&id).map(|present| &present.file);
            let is_behind = file.is_some_and(|file| self.is_behind(file));
            let Some(run) = self.runs.get_mut(&id) else { continue };
            run.behind_since = is_behind.then(|| run.behind_since.unwrap_or_else(Instant::now));
            let is_stuck = run.behind_since.is_some_and(|since| since.elapsed() >= STUCK_FOLLOWER);
            // journalctl lets go of a file that is renamed or removed, and does not say so.
            let has_moved = file.is_none_or(|it| it.path != run.file.path || it.header.inode != run.file.header.inode);
            if (is_stuck || has_moved) && run.piece().is_none() {
                self.runs.remove(&id);
            } else {
                is_any_behind |= is_behind || has_moved;
            }
        }
        is_any_behind
    }

    fn follow_if_there_is_room(&mut self, id: Id, kind: Kind) -> Result<()> {
        let followers = || self.runs.iter().filter(|(_, run)| run.purpose == Purpose::Follow);
        if followers().count() >= MAX_FOLLOWERS {
            // Where starting a program is logged, each update of the system's journal would cause the next.
            let gives_way = |run: &Run| {
                let is_outranked = kind == Kind::System && run.file.series.kind != Kind::System;
                run.has_been_quiet_for(if is_outranked { Duration::ZERO } else { IDLE_FOLLOWER })
            };
            let Some(other) = followers().find(|(_, run)| gives_way(run)).map(|(other, _)| *other) else {
                return Ok(());
            };
            self.runs.remove(&other);
        }
        self.start(id, Purpose::Follow)
    }

    fn note_failure(&mut self, id: Id, run: &Run, failure: Failure, sink: &mut dyn Sink) -> Result<()> {
        let Some(present) = self.present.get_mut(&id) else { return Ok(()) };
        let complaint = format!("journalctl cannot read {}: {}", run.file.path.display(), failure.reason);
        // A file that is still being copied in is refused too.
        let is_still = run.file.header.read_again(&run.file.path) == Some(run.file.header);
        present.failures = if failure.is_refusal && is_still { present.failures + 1 } else { 0 };
        present.retry_at = Some(Instant::now() + RETRY_INTERVAL);
        present.failure = Some(complaint.clone());
        if present.failures < ATTEMPTS {
            return Ok(());
        }
        present.failures = 0;
        // The place stays, so if the file is ever mended, nothing of it is passed over.
        let mark = self.progress.change(id);
        let loss = mark.unread(&run.file.header).map(|unread| gaps::lost(unread.count, complaint));
        mark.passed = mark.passed.max(Some(run.file.header.stamp.entries));
        mark.read_through = Some(ReadThrough::of(&run.file));
        mark.part = None;
        self.unfinished.take_if(|file| *file == id);
        self.progress.seal(loss, sink)
    }

    /// The rest of the copy may be on its way. If the file stays as it is, it is no whole copy.
    fn note_unfinished_comparison(&mut self, id: Id, run: &Run) {
        let Some(present) = self.present.get_mut(&id) else { return };
        present.failures += u32::from(present.file.header.stamp == run.file.header.stamp);
        present.retry_at = Some(Instant::now() + RETRY_INTERVAL);
        if present.failures >= ATTEMPTS {
            present.failures = 0;
            present.false_lead = run.comparison.as_ref().map(|comparison| comparison.expected.first);
        }
    }

    fn note_end_of_file(&mut self, id: Id, run: &Run, sink: &mut dyn Sink) -> Result<()> {
        let Listed { path, header, .. } = &run.file;
        if let Some(present) = self.present.get_mut(&id) {
            present.failures = 0;
            present.failure = None;
        }
        let is_before_the_end =
            |old: &Cursor| old.sequence != header.sequence && old.realtime < header.stamp.last_realtime;
        let old = self.progress.old.last_entry().filter(is_before_the_end);
        let mark = self.progress.change(id);
        // In a file that knows the cursor's boot, journalctl looks no further than that boot.
        if let Some(old) = old.filter(|_| mark.place == Place::OldCursor) {
            mark.place = Place::Time(old.realtime);
            return Ok(());
        }
        // journalctl ends in silence at any error, so only a run that gets no further shows damage.
        if run.has_sealed && !mark.is_at_end_of(header) {
            return Ok(());
        }
        let mut loss = None;
        match mark.place {
            Place::OldCursor | Place::Time(_) => mark.skip_to_end(header),
            Place::Entry { fingerprint: Some(_), .. } if !run.has_met_an_entry => {
                mark.skip_to_end(header);
                loss = Some(gaps::last_entry_lost(path));
            }
            Place::Beginning | Place::Entry { .. } => {
                if let Some(unread) = mark.unread(header) {
                    let are_repeats =
                        mark.is_at_end_of(header) && *self.hides_repeats.get_or_insert_with(journalctl::hides_repeats);
                    let detail = format!("{} is damaged: journalctl shows fewer entries than it holds", path.display());
                    loss = (!are_repeats).then(|| gaps::lost(unread.count, detail));
                    mark.passed = Some(header.stamp.entries);
                }
            }
        }
        // Only while the file stands still does its header say how many entries are behind the place.
        let is_still = || header.read_again(path) == Some(*header) && mark.reached() <= header.last_number;
        if mark.passed.is_none() && is_still() {
            mark.passed = Some(header.stamp.entries);
        }
        mark.read_through = Some(ReadThrough::of(&run.file));
        mark.part = None;
        self.unfinished.take_if(|file| *file == id);
        self.progress.seal(loss, sink)?;
        if run.has_sealed && !run.file.is_closed {
            self.follow_if_there_is_room(id, run.file.series.kind)?;
        }
        Ok(())
    }
}
