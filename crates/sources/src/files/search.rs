//! Works out which file holds the next text of a log.
//!
//! A *generation* is what a log held between two rotations. Its file may since have been renamed, copied or packed,
//! and its inode given to another, so it is known by its text.

use std::io::{self};
use std::path::{Path, PathBuf};

use super::content::{Content, FINGERPRINT_BYTES, is_passing, unless_unreadable};
use super::finished::Finished;
use super::mark::{Mark, Relation};
use super::naming::{Age, MAX_COUNTER};
use super::place::Place;
use super::seen::{Identity, Seen};
use super::{Context, order};

pub(super) enum Found {
    /// It continues the current mark.
    File(Content),
    /// A copy that was made before the last lines were read. It has nothing new.
    ShorterCopy(Seen),
    /// The next generation is there, but cannot be read.
    Unreadable(Seen, io::Error),
    /// The current generation is nowhere.
    Lost,
    /// This one is next, but others may have come between it and the last that was read.
    AfterAGap(Content),
    /// Nothing has been read of the current generation, and it has no file yet.
    NotYet,
}

pub(super) struct Search<'a> {
    path: &'a Path,
    place: &'a Place,
    context: &'a mut Context,
    live: Option<Seen>,
    /// Rotated copies, oldest first.
    finished: Vec<Seen>,
    unfinished: Vec<Seen>,
    /// The previous generation, if it is among the copies.
    pub(super) previous: Option<Seen>,
    /// What to remember of the finished copies from now on.
    pub(super) remembered: Finished,
}

impl<'a> Search<'a> {
    pub(super) fn begin(path: &'a Path, place: &'a Place, context: &'a mut Context) -> io::Result<Self> {
        // A rotation between these two looks makes the live file turn up among the copies, and never skips it.
        let (live, mut unfinished) = (Seen::at(path)?, context.folders.copies_of(path, &place.trail)?);
        let mut remembered = place.finished.clone();
        let is_marked = |copy: &mut Seen| {
            [Some(&place.current), place.previous.as_ref()].iter().flatten().any(|it| it.identity == copy.identity)
        };
        let marked: Vec<_> = unfinished.extract_if(.., is_marked).collect();
        let finished = remembered.sort_out(&mut unfinished, context)?;
        unfinished.extend(marked);
        order::by_name(&mut unfinished);
        let previous_at = place.previous.as_ref().map(|mark| find_previous(&unfinished, mark, context)).transpose()?;
        let previous = previous_at.flatten().map(|index| unfinished[index].clone());
        let mut search = Self { path, place, context, live, finished, unfinished, previous, remembered };
        if search.unfinished.len() > 1 {
            let known = previous_at.flatten().map_or_else(|| search.holder_of_current(), |index| Ok(Some(index)))?;
            order::correct(&mut search.unfinished, known);
        }
        search.unfinished.retain(|copy| Some(copy) != search.previous.as_ref());
        Ok(search)
    }

    /// Which of the unfinished copies has all that was read of the current generation.
    pub(super) fn holder_of_current(&self) -> io::Result<Option<usize>> {
        let mark = &self.place.current;
        let renamed = self.unfinished.iter().position(|copy| copy.identity == mark.identity);
        if renamed.is_some() || mark.offset == 0 {
            return Ok(renamed);
        }
        for (index, copy) in self.unfinished.iter().enumerate() {
            if matches!(self.compare(copy)?, Some((Relation::Continues, _))) {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    /// The copy that has the place of the previous generation, if that is nowhere.
    pub(super) fn stand_in_for_previous(&self) -> io::Result<Option<Seen>> {
        let is_missing = self.place.previous.is_some() && self.previous.is_none();
        let oldest = self.unfinished.first().filter(|_| is_missing);
        Ok(if oldest.is_some() && self.holder_of_current()? != Some(0) { oldest.cloned() } else { None })
    }

    /// What to remember once `last` has been read to its end and has become the previous generation.
    pub(super) fn finish(mut self, last: &Seen) -> io::Result<Finished> {
        let at = self.unfinished.iter().position(|copy| copy.identity == last.identity);
        let at = at.map_or_else(|| self.holder_of_current(), |at| Ok(Some(at)))?.unwrap_or(0);
        // They are empty, or were copied from it while it grew.
        let passed = self.unfinished[..at].iter().filter(|copy| copy.modified <= last.modified);
        self.previous.iter().chain(passed).try_for_each(|copy| self.remembered.add(copy, self.context))?;
        Ok(self.remembered)
    }

    pub(super) fn open(&self, seen: &Seen) -> io::Result<Content> {
        Content::open(seen, &self.context.private)
    }

    pub(super) fn current(&mut self) -> io::Result<Found> {
        if self.place.current.offset == 0 { self.next_generation() } else { self.marked_generation() }
    }

    /// The newest copy, if it is empty. A writer that has not reopened the log yet may still fill it.
    pub(super) fn empty_copy(&self) -> Option<PathBuf> {
        self.unfinished.last().filter(|copy| copy.length == 0).map(|copy| copy.path.clone())
    }

    /// Whether any copy but `identity` is still to be read.
    pub(super) fn has_more_than(&self, identity: Identity) -> bool {
        self.unfinished.iter().any(|copy| copy.identity != identity)
    }

    /// The mark may name the file that was live and empty when it was last seen.
    fn next_generation(&mut self) -> io::Result<Found> {
        let awaited = Some(self.place.current.identity).filter(|identity| *identity != Identity::default());
        let is_awaited = |seen: &Seen| Some(seen.identity) == awaited;
        let has_vanished = awaited.is_some() && !self.live.iter().chain(&self.unfinished).any(is_awaited);
        let elsewhere = awaited
            .filter(|_| has_vanished)
            .and_then(|identity| self.context.folders.find(self.path, &self.place.trail, identity));
        for copy in elsewhere.iter().chain(&self.unfinished.clone()).filter(|copy| copy.length > 0) {
            match self.open(copy).and_then(|mut content| Ok((content.read_at(0, 1)?.is_empty(), content))) {
                Err(error) if is_passing(&error) => return Err(error),
                Err(error) => return Ok(Found::Unreadable(copy.clone(), error)),
                Ok((is_empty, _)) if is_empty || self.is_copy_of_live(copy)? => {}
                Ok((_, content)) if is_awaited(copy) || self.follows_on(copy, has_vanished) => {
                    return Ok(Found::File(content));
                }
                Ok((_, content)) => return Ok(Found::AfterAGap(content)),
            }
        }
        if has_vanished && elsewhere.is_none() && self.unfinished.is_empty() {
            return Ok(Found::Lost);
        }
        self.live.as_ref().map_or(Ok(Found::NotYet), |live| self.open(live).map(Found::File))
    }

    /// Rotators remove the oldest copy first. So while the previous generation is there, all later ones are, unless
    /// their numbers show otherwise.
    fn follows_on(&self, copy: &Seen, has_awaited_vanished: bool) -> bool {
        let counter = |seen: &Seen| match &seen.age {
            Some(Age::Counter(counter)) if counter.0 < MAX_COUNTER => Some(counter.0),
            _ => None,
        };
        let Some(previous) = &self.previous else {
            // A file that was renamed keeps its inode until it is packed.
            let is_another = has_awaited_vanished && self.unfinished.first().is_some_and(|it| !it.is_packed());
            return self.place.previous.is_none() && !is_another;
        };
        let Some((older, newer)) = counter(previous).zip(counter(copy)) else { return true };
        let between = self
            .unfinished
            .iter()
            .chain(&self.finished)
            .filter_map(counter)
            .filter(|it| (newer.min(older) + 1..newer.max(older)).contains(it));
        between.count() as u32 + 1 >= older.abs_diff(newer)
    }

    fn marked_generation(&mut self) -> io::Result<Found> {
        let (mark, mut shorter) = (&self.place.current, None);
        let same_file = |seen: &&Seen| seen.identity == mark.identity;
        let renamed = self.unfinished.iter().find(same_file).cloned();
        // The copies come before the live file, which may have grown the same beginning again.
        for copy in renamed.into_iter().chain(self.unfinished.clone()) {
            match self.compare(&copy)? {
                None | Some((Relation::Differs, _)) => {}
                Some(_) if copy.identity != mark.identity && self.is_copy_of_live(&copy)? => {}
                Some((Relation::Continues, content)) => return Ok(Found::File(content)),
                Some((Relation::EndsEarlier, _)) => shorter = shorter.or(Some(copy)),
            }
        }
        // A short beginning may be a banner that every generation has. A long one shows a file that was moved here.
        let is_telling = mark.offset >= FINGERPRINT_BYTES as u64 || mark.has_a_time();
        if let Some(live) = self.live.as_ref().filter(|live| is_telling || live.identity == mark.identity) {
            let mut content = self.open(live)?;
            if mark.relation(&mut content)? == Relation::Continues {
                return Ok(Found::File(content));
            }
        }
        let elsewhere = self.context.folders.find(self.path, &self.place.trail, mark.identity);
        if let Some((Relation::Continues, content)) = elsewhere.map(|seen| self.compare(&seen)).transpose()?.flatten() {
            return Ok(Found::File(content));
        }
        Ok(shorter.map_or(Found::Lost, Found::ShorterCopy))
    }

    /// `None` if the file cannot be read.
    fn compare(&self, seen: &Seen) -> io::Result<Option<(Relation, Content)>> {
        unless_unreadable(self.open(seen).and_then(|mut it| Ok((self.place.current.relation(&mut it)?, it))))
    }

    /// True between the two steps of `copytruncate`, and for good with `copy`. The live file then has all of it.
    fn is_copy_of_live(&mut self, copy: &Seen) -> io::Result<bool> {
        let Some(live) = self.live.as_ref().filter(|live| live.identity.born < copy.modified) else { return Ok(false) };
        let Some(mut live) = unless_unreadable(self.open(live))? else { return Ok(false) };
        let Some(mut content) = unless_unreadable(self.open(copy))? else { return Ok(false) };
        let opening = unless_unreadable(content.read_at(0, FINGERPRINT_BYTES))?.unwrap_or_default();
        if live.read_at(0, opening.len())? != opening {
            return Ok(false);
        }
        let end = self.context.end_of(&mut content)?;
        Ok(end.map(|end| end.relation(&mut live)).transpose()? == Some(Relation::Continues))
    }
}

/// Which of `copies` holds the previous generation.
fn find_previous(copies: &[Seen], mark: &Mark, context: &Context) -> io::Result<Option<usize>> {
    let relation = |copy| {
        unless_unreadable(Content::open(copy, &context.private).and_then(|mut content| mark.relation(&mut content)))
    };
    if let Some(index) = copies.iter().position(|copy| copy.identity == mark.identity) {
        // A packed file does not change. A plain one may have been written anew.
        let copy = &copies[index];
        if mark.offset == 0 || copy.is_packed() || relation(copy)? == Some(Relation::Continues) {
            return Ok(Some(index));
        }
    }
    if mark.offset == 0 || mark.notes.is_superseded {
        return Ok(None);
    }
    // A plain file that is another file is another generation.
    let mut unreadable = None;
    for (index, copy) in copies.iter().enumerate().filter(|(_, copy)| copy.is_packed()) {
        match relation(copy)? {
            Some(Relation::Continues) => return Ok(Some(index)),
            // It was read before it was packed, so it is no loss that it cannot be unpacked.
            None if mark.notes.modified.is_some_and(|it| it.as_secs() == copy.modified.as_secs()) => {
                unreadable = unreadable.or(Some(index));
            }
            _ => {}
        }
    }
    Ok(unreadable)
}
