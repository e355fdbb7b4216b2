//! Seals that a log's file was replaced or rewritten, and whether sealed lines changed with that.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;

use super::super::seen;
use super::Log;
use crate::files::content::{Content, unless_unreadable};
use crate::files::likeness::{self, Comparison, Likeness};
use crate::files::mark::Mark;
use crate::files::place::Predecessor;
use crate::files::recheck::Outcome;
use crate::files::seen::Seen;
use crate::files::{Context, naming};
use crate::{Batch, Pace, Replacement, Sink};

/// Half of a file that is being saved looks like a file that was cut. So it has to stay unchanged this long.
const QUIET_BEFORE_JUDGING: Duration = Duration::from_secs(1);
/// A logger that keeps writing to it holds that up no longer than this.
const LONGEST_WAIT_FOR_QUIET: Duration = Duration::from_secs(10);

impl Log {
    /// Whether the file that it was reading is gone, and no rotation explains that so far.
    pub(in crate::files) fn may_be_replaced(&self) -> bool {
        self.place.predecessor.is_some() && self.previous.as_ref().is_some_and(|file| !file.is_linked)
    }

    /// Compares the current file with the generation before it, if no rotation explains that one's end. Gives `None` if
    /// the file can be read now.
    pub(super) fn judge_successor(&mut self, context: &mut Context, sink: &mut dyn Sink) -> Result<Option<Pace>> {
        let (Some(predecessor), Some(open)) = (&mut self.place.predecessor, &mut self.current) else { return Ok(None) };
        let (old, new) = (predecessor.mark(), open.content.seen.clone());
        let old_file = self.previous.as_ref();
        let is_kept = old_file.is_some_and(|file| file.is_linked || file.content.is_packed());
        let mut replacement = Replacement::of(&new.path, &old);
        let has_sealed_lines = old.notes.sealed.as_ref().is_none_or(|sealed| sealed.length > 0);
        // Text that was ready before it took the name from the old file is no logger's.
        let name = self.place.trail.link.as_ref().map_or(self.path.as_path(), |link| link.target());
        let is_put_in_place = old_file.is_some_and(|file| !file.is_linked && new.modified <= file.content.seen.changed)
            && context.renames.was_renamed_over(name, &context.watch);
        if open.content.read_at(0, 1).is_ok_and(|start| start.is_empty()) {
            if is_kept || std::mem::replace(&mut predecessor.is_announced, true) {
                return Ok(None);
            }
            replacement.rewritten = is_put_in_place && has_sealed_lines;
            return self.seal_replacement(replacement, sink).map(Some);
        }

        let is_quiet = seen::since_epoch(Ok(SystemTime::now())).saturating_sub(new.modified) >= QUIET_BEFORE_JUDGING;
        let is_out_of_time = self.unquiet_since.is_some_and(|since| since.elapsed() >= LONGEST_WAIT_FOR_QUIET);
        let is_complete = is_put_in_place || is_quiet || is_out_of_time;
        if self.unquiet_since.is_some() && !is_complete {
            return Ok(Some(Pace::Idle));
        }
        let compared = unless_unreadable(likeness::compare(&old, &mut open.content))?;
        let Comparison { likeness, lines, lacks_only_the_end, .. } = match compared {
            Some(comparison) => comparison,
            // Reading it will fail at the same place, and name the gap.
            None => {
                unless_unreadable(open.content.rewind())?;
                Comparison { likeness: Likeness::None, lines: 0, has_most: false, lacks_only_the_end: false }
            }
        };
        if matches!(likeness, Likeness::Edited | Likeness::Slight) && !is_complete {
            self.unquiet_since = Some(Instant::now());
            return Ok(Some(Pace::Idle));
        }

        let is_announced = predecessor.is_announced;
        let is_unread = self.place.current.offset == 0;
        // Loggers do not sync, so a power cut takes lines from the file that the node had read. That is a `file-lost`.
        let may_be_power_cut = lacks_only_the_end && self.place.earlier_boot.is_some() && old.identity == new.identity;
        match likeness {
            // Without either sign, it may be a new generation that happens to say the same.
            Likeness::Intact { start }
                if is_unread && !open.content.is_packed() && (is_put_in_place || old.has_a_time()) =>
            {
                self.place.current = old.moved_to(&mut open.content, start)?;
            }
            Likeness::Intact { .. } => replacement.new_lines = lines,
            Likeness::Edited if may_be_power_cut => replacement.new_lines = lines,
            _ if likeness == Likeness::Edited || (is_put_in_place && has_sealed_lines) => {
                replacement.rewritten = !may_be_processed(&new);
                replacement.new_lines = lines;
            }
            _ if is_kept || is_announced => {
                self.end_judging();
                return Ok(None);
            }
            _ => {}
        }
        if !is_unread {
            replacement.new_lines = 0;
        }
        // A packed copy of the new file must not be taken for the old one.
        if let Some(previous) = self.place.previous.as_mut().filter(|_| likeness != Likeness::None) {
            previous.notes.is_superseded = true;
        }
        self.end_judging();
        self.seal_replacement(replacement, sink).map(Some)
    }

    /// The previous generation is nowhere, and `copy` is not known. Says whether it turns out to be a form of that one,
    /// which is then not read again.
    pub(super) fn judge_copy(&mut self, copy: &Seen, context: &Context, sink: &mut dyn Sink) -> Result<bool> {
        let Some(old) = self.place.previous.as_ref().filter(|old| !old.notes.is_superseded) else { return Ok(false) };
        let is_telling = old.has_a_time() || context.renames.was_renamed_over(&copy.path, &context.watch);
        if !is_telling
            || self.place.predecessor.is_some()
            || self.judged_copy.replace(copy.clone()).as_ref() == Some(copy)
        {
            return Ok(false);
        }
        let judge = |mut content: Content| {
            let comparison = likeness::compare(old, &mut content)?;
            Ok(match comparison.likeness {
                Likeness::Intact { start } => Some((old.moved_to(&mut content, start)?, false)),
                Likeness::Edited if comparison.has_most => Some((Mark::at_end(&mut content)?, !may_be_processed(copy))),
                _ => None,
            })
        };
        let judged = unless_unreadable(Content::open(copy, &context.private).and_then(judge))?;
        let Some((mark, rewritten)) = judged.flatten() else { return Ok(false) };
        let replacement = Replacement { rewritten, ..Replacement::of(&copy.path, old) };
        (self.place.previous, self.previous) = (Some(mark), None);
        self.seal_replacement(replacement, sink)?;
        Ok(true)
    }

    /// Goes on reading the sealed text of both generations again.
    pub(super) fn recheck(&mut self, context: &Context, sink: &mut dyn Sink) -> Result<Pace> {
        let current = self.current.as_mut().map(|open| (open, &mut self.place.current));
        let previous = self.previous.as_mut().zip(self.place.previous.as_mut());
        for (open, mark) in current.into_iter().chain(previous).filter(|(open, _)| open.is_linked) {
            let outcome = open.recheck.step(&mut open.content, mark, context.logs)?;
            match outcome {
                Outcome::NothingToDo => continue,
                Outcome::UnderWay => return Ok(Pace::Busy),
                Outcome::Intact | Outcome::Edited => {}
            }
            let rewritten = outcome == Outcome::Edited;
            let is_news = std::mem::take(&mut open.is_replacement) || rewritten;
            let replacement =
                is_news.then(|| Replacement { rewritten, ..Replacement::of(&open.content.seen.path, mark) });
            return self.seal(Batch { replacement, ..Batch::default() }, sink);
        }
        Ok(Pace::Idle)
    }

    /// Has the next text compared with that of `mark`. An empty generation leaves an earlier question open.
    pub(super) fn await_successor_of(&mut self, mark: &Mark) {
        if let Some(predecessor) = Predecessor::of(mark) {
            self.place.predecessor = Some(predecessor);
            self.unquiet_since = None;
        }
    }

    pub(super) fn end_judging(&mut self) {
        self.place.predecessor = None;
        self.unquiet_since = None;
    }

    fn seal_replacement(&self, replacement: Replacement, sink: &mut dyn Sink) -> Result<Pace> {
        self.seal(Batch { replacement: Some(replacement), ..Batch::default() }, sink)
    }
}

/// A rotation that filters its copies is still a rotation.
fn may_be_processed(file: &Seen) -> bool {
    file.path.file_name().is_some_and(|name| naming::may_be_processed(name.as_encoded_bytes()))
}

impl Replacement {
    fn of(file: &Path, old: &Mark) -> Self {
        Self {
            file: file.to_string_lossy().into(),
            rewritten: false,
            sealed_lines: old.notes.sealed.as_ref().map_or(0, |sealed| sealed.lines),
            new_lines: 0,
        }
    }
}
