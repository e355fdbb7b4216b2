//! Follows one log from generation to generation.

mod rewriting;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::content::{Content, is_passing, unless_unreadable};
use super::mark::{Following, Mark, Relation};
use super::open::Open;
use super::place::Place;
use super::search::{Found, Search};
use super::seen::Seen;
use super::{Context, links, strays};
use crate::{Batch, Lines, Pace, Sink};

/// In the middle of a rotation, a generation can be out of sight for a moment.
const PATIENCE_WITH_LOSS: Duration = Duration::from_secs(1);
/// A removed file is held open this long for late lines. Its disk space comes back only then.
const PATIENCE_WITH_REMOVED: Duration = Duration::from_secs(10);

pub(super) struct Log {
    pub(super) path: PathBuf,
    pub(super) place: Place,
    current: Option<Open>,
    previous: Option<Open>,
    /// The folders' count of changes at the last search.
    searched_at: Option<u64>,
    in_doubt_since: Option<Instant>,
    /// Since when a file that may be an edited form of the last one is left to be written to its end.
    unquiet_since: Option<Instant>,
    /// The last copy that was compared with the previous generation.
    judged_copy: Option<Seen>,
    /// Text in it comes before the live file's, and changes no folder.
    empty_copy: Option<PathBuf>,
    has_searched: bool,
    /// It has closed a packed file, because too many were open.
    pub(super) awaits_a_decoder: bool,
}

impl Log {
    pub(super) fn new(path: PathBuf, place: Place) -> Self {
        Self {
            path,
            place,
            current: None,
            previous: None,
            searched_at: None,
            in_doubt_since: None,
            unquiet_since: None,
            judged_copy: None,
            empty_copy: None,
            has_searched: false,
            awaits_a_decoder: false,
        }
    }

    /// Whether it has no file and waits for none.
    pub(super) fn is_at_rest(&self) -> bool {
        self.place.current.offset == 0
            && self.current.is_none()
            && self.previous.is_none()
            && self.searched_at.is_some()
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.in_doubt_since.is_some() || self.unquiet_since.is_some()
    }

    pub(super) fn is_unpacking(&self) -> bool {
        self.current.iter().chain(&self.previous).any(|open| open.content.is_packed())
    }

    /// Frees its decoders. The next step finds its place again.
    pub(super) fn close_packed_files(&mut self) {
        self.current.take_if(|open| open.content.is_packed());
        self.previous.take_if(|open| open.content.is_packed());
        self.searched_at = None;
        self.awaits_a_decoder = true;
    }

    /// Gives up the current generation, because its file has become another log.
    pub(super) fn release(&mut self) -> (Mark, Option<Open>) {
        self.searched_at = None;
        (std::mem::take(&mut self.place.current), self.current.take())
    }

    pub(super) fn adopt(&mut self, (mark, mut open): (Mark, Option<Open>)) {
        open.iter_mut().for_each(|open| self.path.clone_into(&mut open.content.seen.path));
        if self.place.current.offset > 0 {
            (self.place.previous, self.previous) = (Some(self.place.current.clone()), self.current.take());
            self.await_successor_of(&self.place.current.clone());
        }
        (self.place.current, self.current, self.searched_at) = (mark, open, None);
    }

    pub(super) fn step(&mut self, context: &mut Context, sink: &mut dyn Sink) -> Result<Pace> {
        self.awaits_a_decoder = false;
        match self.read(context, sink)? {
            Pace::Idle => self.recheck(context, sink),
            Pace::Busy => Ok(Pace::Busy),
        }
    }

    fn read(&mut self, context: &mut Context, sink: &mut dyn Sink) -> Result<Pace> {
        let is_filled = self.empty_copy.as_ref().is_some_and(|copy| copy.metadata().is_ok_and(|it| it.len() > 0));
        let must_search =
            self.searched_at != Some(context.folders.changes) || is_filled || self.in_doubt_since.is_some();
        if must_search && self.search(context, sink)? == Pace::Busy {
            return Ok(Pace::Busy);
        }
        // A writer finishes with the old file before it begins the new one. So the new one is measured first, and what
        // is then left in the old one is all that came before.
        let has_news = self.current.as_mut().map(Open::look).transpose()? == Some(true);
        let is_overtaken = has_news && self.current.as_ref().is_some_and(|open| open.content.seen.length > 0);
        if self.read_previous(is_overtaken, context.line_patience, sink)? == Pace::Busy {
            return Ok(Pace::Busy);
        }
        if let Some(pace) = self.judge_successor(context, sink)? {
            return Ok(pace);
        }
        let Some(open) = &mut self.current else { return Ok(Pace::Idle) };
        let is_rotated = open.content.seen.path != self.path || !open.is_linked;
        let is_ended = open.content.is_packed() || open.last_change.elapsed() >= context.line_patience;
        if !(has_news || is_rotated || (open.has_part_of_a_line && is_ended)) {
            return Ok(Pace::Idle);
        }
        if self.place.current.offset == 0 {
            open.content.skip_hole()?;
        }
        let seen = open.content.seen.clone();
        match self.place.current.following(&mut open.content, is_ended) {
            Ok(Following::Text(text, next)) => self.take_text(&text, *next, context, sink),
            Ok(Following::Rewritten) => {
                (self.current, self.searched_at) = (None, None);
                Ok(Pace::Busy)
            }
            Ok(_) if is_rotated => self.finish_generation(&seen, context, sink),
            Ok(following) => {
                open.exhaust(&following);
                Ok(Pace::Idle)
            }
            Err(error) if is_rotated && !is_passing(&error) => self.pass_over(&seen, &error, context, sink),
            Err(error) => Err(error.into()),
        }
    }

    fn take_text(&mut self, text: &[u8], next: Mark, context: &mut Context, sink: &mut dyn Sink) -> Result<Pace> {
        // With no text to know it by, only the copies can show that a whole generation came and went before this one.
        if self.place.current.offset == 0 && self.current.as_ref().is_some_and(|open| open.is_linked) {
            let is_next = match Search::begin(&self.path, &self.place, context)?.current()? {
                // A gap before this very file has been sealed already.
                Found::File(content) | Found::AfterAGap(content) => content.seen.identity == next.identity,
                Found::NotYet => true,
                _ => false,
            };
            if !is_next {
                (self.current, self.searched_at) = (None, None);
                return Ok(Pace::Busy);
            }
        }
        self.place.current = next;
        self.place.earlier_boot = None;
        let origin = self.current.as_ref().map(|open| open.content.seen.path.clone());
        self.seal_text(text, origin.as_deref(), sink)
    }

    fn read_previous(&mut self, is_overtaken: bool, patience: Duration, sink: &mut dyn Sink) -> Result<Pace> {
        let (Some(open), Some(mark)) = (&mut self.previous, &mut self.place.previous) else { return Ok(Pace::Idle) };
        let has_news = open.look()?;
        let is_ended = is_overtaken || open.last_change.elapsed() >= patience;
        let (open_changed, is_superseded) = (open.content.seen.changed, mark.notes.is_superseded);
        if has_news || (open.has_part_of_a_line && is_ended) {
            match unless_unreadable(mark.following(&mut open.content, is_ended))? {
                Some(Following::Text(text, next)) => {
                    *mark = *next;
                    let origin = open.content.seen.path.clone();
                    return self.seal_text(&text, Some(&origin), sink);
                }
                Some(Following::Rewritten) => {
                    (self.previous, self.searched_at) = (None, None);
                    return Ok(Pace::Busy);
                }
                None => self.previous = None,
                Some(following) => open.exhaust(&following),
            }
        }
        // After `sed -i` the logger goes on writing to the removed file, however long it pauses, until it reopens the log.
        let is_unwritten = |new: &Open| new.content.seen.modified <= open_changed;
        let is_still_the_log = is_superseded && self.current.as_ref().is_some_and(is_unwritten);
        self.previous.take_if(|open| {
            let is_abandoned =
                !open.is_linked && !is_still_the_log && open.last_change.elapsed() >= PATIENCE_WITH_REMOVED;
            !open.has_part_of_a_line && (is_abandoned || open.content.is_packed())
        });
        Ok(Pace::Idle)
    }

    /// Finds the files of both generations again. It is busy if it had to give one up.
    fn search(&mut self, context: &mut Context, sink: &mut dyn Sink) -> Result<Pace> {
        let (changes, is_first, before) = (context.folders.changes, self.searched_at.is_none(), self.place.clone());
        let live = Seen::at(&self.path)?;
        if let Some(live) = &live {
            self.follow_link(live, context, sink)?;
        }
        let live = live.map(|live| live.identity);
        let mut search = Search::begin(&self.path, &self.place, context)?;
        if let Some(copy) = search.stand_in_for_previous()? {
            if self.judge_copy(&copy, context, sink)? {
                self.searched_at = None;
                return Ok(Pace::Busy);
            }
            search = Search::begin(&self.path, &self.place, context)?;
        }
        let is_new =
            |seen: &Seen| is_first || self.place.previous.as_ref().is_some_and(|it| it.identity != seen.identity);
        let (remembered, has_previous) = (search.remembered.clone(), search.previous.is_some());
        self.empty_copy = search.empty_copy();
        let is_rotated = search.previous.as_ref().is_some_and(|copy| strays::is_surely_rotated(copy, &self.path));
        let previous = search.previous.clone().filter(|seen| self.previous.is_none() && is_new(seen));
        let previous = unless_unreadable(previous.map(|seen| search.open(&seen)).transpose())?.flatten();

        // An open file that has left the log's name is the generation, wherever it went, even if it was removed.
        let mut departed = self.current.as_mut().filter(|open| Some(open.content.seen.identity) != live);
        departed.iter_mut().try_for_each(|open| open.look().map(drop))?;
        let is_next =
            |seen: &Seen| self.place.current.offset > 0 || (seen.length > 0 && !search.has_more_than(seen.identity));
        let found = match departed.map(|open| &mut open.content.seen) {
            None => Some(search.current()?),
            Some(seen) => {
                // One that is still empty matters only if it is nowhere else to be found.
                let found = (!is_next(seen)).then(|| search.current()).transpose()?;
                let found = found.filter(|found| !matches!(found, Found::Lost));
                if found.is_none() && seen.path == self.path {
                    let moved = context.folders.find(&self.path, &self.place.trail, seen.identity);
                    seen.path = moved.map_or_else(|| removed(&self.path), |it| it.path);
                }
                found
            }
        };
        if let Some((content, mark)) = previous.zip(self.place.previous.as_mut()) {
            mark.identity = content.seen.identity;
            self.previous = Some(Open::new(content));
        }
        (self.searched_at, self.place.finished) = (Some(changes), remembered);
        if is_rotated {
            self.end_judging();
        }
        if matches!(found, Some(Found::Lost)) && self.look_for_stray(context, sink)? {
            self.searched_at = None;
            return Ok(Pace::Busy);
        }
        let is_caught_up = matches!(&found, Some(Found::File(content)) if Some(content.seen.identity) == live);
        self.place.previous.take_if(|_| is_caught_up && !has_previous && self.previous.is_none());
        let pace = self.act_on(found, context, sink)?;
        if pace == Pace::Idle && self.place != before {
            self.seal(Batch::default(), sink)?;
        }
        Ok(pace)
    }

    /// Takes note of where the log's name leads now.
    fn follow_link(&mut self, live: &Seen, context: &mut Context, sink: &mut dyn Sink) -> Result<()> {
        let was_down = !std::mem::replace(&mut self.has_searched, true);
        let before = self.place.trail.link.clone();
        let doubt = links::follow(&mut self.place.trail.link, live, &self.place.current, was_down);
        context.has_new_folders |= self.place.trail.link != before;
        if let Some(detail) = doubt {
            self.seal(Batch::of_loss(None, "file-lost", detail), sink)?;
        }
        // The file that was taken for finished has got the log's name, or has got it back.
        let is_back = |mark: &mut Mark| has_moved_to(mark, live, context);
        if self.place.current.offset == 0
            && let Some(mark) = self.place.previous.take_if(is_back)
        {
            (self.place.current, self.current, self.previous) = (mark, None, None);
            self.end_judging();
        }
        Ok(())
    }

    /// Says whether the current generation has turned up under a name of a new form.
    fn look_for_stray(&mut self, context: &mut Context, sink: &mut dyn Sink) -> Result<bool> {
        if self.place.current.offset == 0
            || Search::begin(&self.path, &self.place, context)?.holder_of_current()?.is_some()
        {
            return Ok(false);
        }
        let stray = strays::find(&self.path, &self.place.trail, &self.place.current, context)?;
        let Some(stray) = stray.filter(|stray| Some(&stray.name) != self.place.trail.example.as_ref()) else {
            return Ok(false);
        };
        self.place.trail.example = Some(stray.name);
        if let Some(file) = stray.doubtful {
            let [file, log] = [&file.path, &self.path].map(|path| path.display());
            let detail = format!("{file} may be a rotated copy of {log}, but its name does not say so; it is not read");
            self.seal(Batch::of_loss(None, "file-lost", detail), sink)?;
        }
        Ok(true)
    }

    fn act_on(&mut self, found: Option<Found>, context: &mut Context, sink: &mut dyn Sink) -> Result<Pace> {
        if matches!(found, Some(Found::Lost | Found::Unreadable(..) | Found::AfterAGap(_))) {
            self.current = None;
            if self.in_doubt_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE_WITH_LOSS {
                return Ok(Pace::Idle);
            }
        }
        self.in_doubt_since = None;
        match found {
            None => {}
            Some(Found::NotYet) => (self.current, self.place.current) = (None, Mark::default()),
            Some(Found::AfterAGap(content)) => {
                let detail =
                    format!("rotated copies from before {} may have been removed unread", content.seen.path.display());
                self.place.current.identity = content.seen.identity;
                self.current = Some(Open::new(content));
                return self.seal(Batch::of_loss(None, "file-lost", detail), sink);
            }
            Some(Found::File(content)) => {
                let mark = &mut self.place.current;
                let is_replacement =
                    mark.offset > 0 && mark.identity != content.seen.identity && content.seen.path == self.path;
                mark.identity = content.seen.identity;
                self.place.earlier_boot.take_if(|_| mark.offset > 0);
                match &mut self.current {
                    Some(open) if open.content.seen.identity == content.seen.identity => open.content = content,
                    current => current.insert(Open::new(content)).is_replacement = is_replacement,
                }
            }
            Some(Found::ShorterCopy(copy)) => {
                let mut content = Content::open(&copy, &context.private)?;
                self.place.current = context.end_of(&mut content)?.unwrap_or_default();
                self.current = None;
                return self.finish_generation(&copy, context, sink);
            }
            Some(Found::Unreadable(copy, error)) => return self.pass_over(&copy, &error, context, sink),
            Some(Found::Lost) => {
                let detail = format!(
                    "{} was cut, replaced or removed, and no rotated copy of it can be read; if anything followed its \
                     first {}, that is lost",
                    self.path.display(),
                    custos_host::cli::terminal::count(self.place.current.offset, "byte")
                );
                // The copies that are left need no second alarm for not following on.
                let search = Search::begin(&self.path, &self.place, context)?;
                let (previous, mut finished) = (search.previous, search.remembered);
                previous.iter().try_for_each(|copy| finished.add(copy, context))?;
                let lost = std::mem::take(&mut self.place.current);
                self.await_successor_of(&lost);
                (self.place.previous, self.place.finished) = (None, finished);
                (self.previous, self.searched_at) = (None, None);
                return self.seal(Batch::of_loss(None, "file-lost", detail), sink);
            }
        }
        Ok(Pace::Idle)
    }

    fn finish_generation(&mut self, seen: &Seen, context: &mut Context, sink: &mut dyn Sink) -> Result<Pace> {
        if self.read_previous(true, Duration::ZERO, sink)? == Pace::Busy {
            return Ok(Pace::Busy);
        }
        self.look_for_stray(context, sink)?;
        // The next search calls that off if it finds the generation among the rotated copies.
        let ended = self.place.current.clone();
        self.retire(seen, context)?;
        self.await_successor_of(&ended);
        (self.previous, self.searched_at) = (self.current.take(), None);
        self.seal(Batch::default(), sink)
    }

    /// Makes the current generation, which is in `file`, the previous one.
    fn retire(&mut self, file: &Seen, context: &mut Context) -> Result<()> {
        let finished = Search::begin(&self.path, &self.place, context)?.finish(file)?;
        let mut previous = std::mem::take(&mut self.place.current);
        previous.identity = file.identity;
        (self.place.previous, self.place.finished) = (Some(previous), finished);
        Ok(())
    }

    fn pass_over(
        &mut self,
        copy: &Seen,
        error: &std::io::Error,
        context: &mut Context,
        sink: &mut dyn Sink,
    ) -> Result<Pace> {
        let detail = format!(
            "cannot read {} past its first {}: {error}",
            copy.path.display(),
            custos_host::cli::terminal::count(self.place.current.offset, "byte")
        );
        self.retire(copy, context)?;
        self.end_judging();
        (self.current, self.previous, self.searched_at) = (None, None, None);
        self.seal(Batch::of_loss(None, "file-unreadable", detail), sink)
    }

    fn seal_text(&self, text: &[u8], origin: Option<&Path>, sink: &mut dyn Sink) -> Result<Pace> {
        let (mut lines, origin) = (Lines::default(), origin.map(Path::to_string_lossy));
        lines.push(text);
        lines.finish();
        self.seal(Batch { records: lines.records(), origin: origin.as_deref(), ..Batch::default() }, sink)
    }

    fn seal(&self, batch: Batch<'_>, sink: &mut dyn Sink) -> Result<Pace> {
        sink.seal(self.place.save(&self.path, batch))?;
        Ok(Pace::Busy)
    }
}

/// Whether the file that a log was reading is now `seen`.
pub(super) fn has_moved_to(mark: &Mark, seen: &Seen, context: &Context) -> bool {
    let relation = || Content::open(seen, &context.private).and_then(|mut content| mark.relation(&mut content));
    mark.offset > 0 && mark.identity == seen.identity && relation().is_ok_and(|it| it == Relation::Continues)
}

fn removed(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(" (moved or removed)");
    name.into()
}
