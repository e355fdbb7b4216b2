//! Takes the entries that the runs have brought, in a sensible order, and each of them once.

use std::time::Duration;

use anyhow::Result;

use super::cursor::{Cursor, Id};
use super::mark::{Place, Stretch};
use super::run::{Fate, Piece, Purpose, Run};
use super::{Journal, gaps};
use crate::Sink;

/// How long a backlog waits for a `journalctl` that says nothing.
const MERGE_PATIENCE: Duration = Duration::from_secs(10);

impl Journal {
    /// Says whether there were any.
    pub(super) fn take_entries(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let mut has_taken = false;
        while let Some((id, piece)) = self.next_piece() {
            has_taken = true;
            if piece.offset == 0 {
                self.decide_fate(id, &piece.cursor, sink)?;
            }
            self.take_piece(id, piece);
            if self.progress.has_a_full_batch() {
                self.progress.seal(None, sink)?;
            }
        }
        Ok(has_taken)
    }

    /// Backlogs are merged by time, which decides only the order. What is new goes first, and waits for no other file.
    fn next_piece(&self) -> Option<(Id, Piece)> {
        // The records of one entry must stay together, or they would be no export file.
        if let Some(id) = self.unfinished {
            return Some((id, self.runs.get(&id)?.piece()?));
        }
        let is_backlog = |run: &Run| run.purpose == Purpose::Backlog;
        let is_awaited =
            |run: &Run| is_backlog(run) && run.piece().is_none() && !run.has_been_quiet_for(MERGE_PATIENCE);
        let must_backlogs_wait = self.runs.values().any(is_awaited);
        let ready = self.runs.iter().filter(|(_, run)| !(must_backlogs_wait && is_backlog(run)));
        ready
            .filter_map(|(id, run)| Some((*id, run.piece()?, is_backlog(run))))
            .min_by_key(|(_, piece, is_backlog)| (*is_backlog, piece.cursor.realtime, piece.cursor.number))
            .map(|(id, piece, _)| (id, piece))
    }

    fn decide_fate(&mut self, id: Id, entry: &Cursor, sink: &mut dyn Sink) -> Result<()> {
        let is_first_of_run =
            self.runs.get_mut(&id).is_some_and(|run| !std::mem::replace(&mut run.has_met_an_entry, true));
        let known_fate = if is_first_of_run { self.meet_first_entry(id, entry, sink)? } else { None };
        let fate = known_fate.or_else(|| self.compare(id, entry)).unwrap_or_else(|| self.fate_of_unread(id, entry));
        if let Some(run) = self.runs.get_mut(&id) {
            run.fate = fate;
        }
        Ok(())
    }

    /// A run begins with the entry at the file's mark. `None` if this is another.
    fn meet_first_entry(&mut self, id: Id, entry: &Cursor, sink: &mut dyn Sink) -> Result<Option<Fate>> {
        let Some((mark, run)) = self.progress.marks().get(&id).zip(self.runs.get(&id)) else { return Ok(None) };
        let Place::Entry { number, fingerprint, .. } = mark.place else { return Ok(None) };
        match fingerprint {
            None => Ok((entry.number <= number).then_some(Fate::Ignore)),
            Some(_) if mark.place == Place::of(entry) => Ok(Some(mark.part.map_or(Fate::Ignore, Fate::Seal))),
            Some(_) => {
                let loss = gaps::last_entry_lost(&run.file.path);
                let mark = self.progress.change(id);
                let number = entry.number.saturating_sub(1);
                mark.place = Place::Entry { number, realtime: 0, fingerprint: None };
                mark.part = None;
                mark.passed = None;
                self.unfinished.take_if(|file| *file == id);
                self.progress.seal(Some(loss), sink).map(|()| None)
            }
        }
    }

    /// `None` unless the entry may be part of a copy of another file.
    fn compare(&mut self, id: Id, entry: &Cursor) -> Option<Fate> {
        let run = self.runs.get_mut(&id)?;
        let present = self.present.get_mut(&id);
        let is_false_lead = present.as_ref().is_none_or(|present| present.false_lead == Some(entry.fingerprint));
        if run.comparison.is_none() && !is_false_lead {
            run.comparison = self.copies.suspect(id, entry, self.progress.marks());
        }
        let Some(is_copy) = run.comparison.as_mut()?.add(entry) else { return Some(Fate::Ignore) };
        let comparison = run.comparison.take()?;
        if is_copy {
            self.progress.change(comparison.original).is_copied = true;
            self.pass(id, comparison.expected, entry);
        } else {
            // The mark has not moved, so the next run reads those entries again.
            run.abandon();
            if let Some(present) = present {
                present.false_lead = Some(comparison.expected.first);
            }
        }
        Some(Fate::Ignore)
    }

    fn fate_of_unread(&self, id: Id, entry: &Cursor) -> Fate {
        let old = &self.progress.old;
        let is_at_old_cursor = self.progress.marks().get(&id).is_some_and(|mark| mark.place == Place::OldCursor)
            && old.last_entry().is_some_and(|last| last.fingerprint == entry.fingerprint);
        if is_at_old_cursor {
            old.part.map_or(Fate::Pass, Fate::Seal)
        } else if self.copies.was_just_sealed_from_another(id, entry) {
            Fate::Pass
        } else {
            Fate::Seal(0)
        }
    }

    fn take_piece(&mut self, id: Id, piece: Piece) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        let fate = run.fate;
        let end = piece.offset + run.piece_bytes().len() as u64;
        if matches!(fate, Fate::Seal(from) if from < end) {
            self.progress.add_record(run.piece_bytes());
            run.has_sealed = true;
            let mark = self.progress.change(id);
            mark.place = Place::of(&piece.cursor);
            mark.part = Some(end);
            self.unfinished = Some(id);
        }
        run.advance();
        if piece.is_last && !matches!(fate, Fate::Ignore) {
            if matches!(fate, Fate::Seal(_)) {
                self.copies.note_sealed(id, &piece.cursor);
            }
            self.pass(id, Stretch::of(&piece.cursor), &piece.cursor);
            self.unfinished = None;
        }
    }

    fn pass(&mut self, id: Id, stretch: Stretch, last: &Cursor) {
        let mark = self.progress.change(id);
        let is_its_beginning = mark.stretch.is_none();
        mark.pass(stretch, last);
        if is_its_beginning {
            self.copies.note_beginning(id, mark);
        }
    }
}
