//! Works out which file holds the next text of a log.
//!
//! A *generation* is what a log held between two rotations. Its file may since have been renamed, copied or packed,
//! and its inode given to another, so it is known by its text. Generations follow each other in the order of their
//! files' times.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Context;
use super::content::Content;
use super::folders::{Identity, Seen};
use super::mark::{FINGERPRINT_BYTES, Mark, Relation};
use super::naming::Packing;

/// How far a log has been read.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Place {
    /// In the oldest generation that is not finished.
    pub(super) current: Mark,
    /// At the end of the one before. A writer that has not reopened the log yet still adds to that.
    pub(super) previous: Option<Mark>,
    /// Rotated copies up to this time are finished, or are older than the source.
    pub(super) horizon: Duration,
}

pub(super) enum Found {
    /// It continues the current mark.
    File(Content),
    /// A copy that was made before the last lines were read. It has nothing new.
    ShorterCopy(Seen),
    /// The next generation is there, but cannot be read.
    Unreadable(Seen, io::Error),
    /// The current generation is nowhere.
    Lost,
    /// Nothing has been read of the current generation, and it has no file yet.
    NotYet,
}

pub(super) struct Search<'a> {
    path: &'a Path,
    place: &'a Place,
    context: &'a mut Context,
    live: Option<Seen>,
    /// Rotated copies that are finished, newest first, and those that are not, oldest first.
    finished: Vec<Seen>,
    unfinished: Vec<Seen>,
    /// The previous generation, if it is among the copies.
    pub(super) previous: Option<Seen>,
}

impl<'a> Search<'a> {
    pub(super) fn begin(path: &'a Path, place: &'a Place, context: &'a mut Context) -> io::Result<Self> {
        // A rotation between these two looks makes the live file turn up among the copies, and never skips it.
        let (live, mut copies) = (Seen::at(path)?, context.folders.copies_of(path)?);
        let mut previous_at = None;
        // Some packers keep a file's time only to the second.
        for (index, copy) in
            copies.iter().enumerate().filter(|(_, it)| it.modified.as_secs() >= place.horizon.as_secs())
        {
            if place.previous.as_ref().map(|mark| holds_previous(copy, mark, context)).transpose()? == Some(true) {
                previous_at = Some(index);
                break;
            }
        }
        let previous = previous_at.map(|index| copies.remove(index));
        let first_new = copies.partition_point(|copy| copy.modified <= place.horizon);
        let unfinished = copies.split_off(first_new.min(previous_at.unwrap_or(usize::MAX)));
        copies.reverse();
        Ok(Self { path, place, context, live, finished: copies, unfinished, previous })
    }

    pub(super) fn open(&self, seen: &Seen) -> io::Result<Content> {
        Content::open(seen, &self.context.private)
    }

    pub(super) fn current(&mut self) -> io::Result<Found> {
        if self.place.current.offset == 0 { self.next_generation() } else { self.marked_generation() }
    }

    /// Whether any copy but `identity` is still to be read.
    pub(super) fn has_more_than(&self, identity: Identity) -> bool {
        self.unfinished.iter().any(|copy| copy.identity != identity)
    }

    fn next_generation(&mut self) -> io::Result<Found> {
        for copy in self.unfinished.clone().into_iter().filter(|copy| copy.length > 0) {
            match self.open(&copy).and_then(|mut content| Ok((content.read_at(0, 1)?.is_empty(), content))) {
                Err(error) if is_passing(&error) => return Err(error),
                Err(error) => return Ok(Found::Unreadable(copy, error)),
                Ok((is_empty, _)) if is_empty || self.is_copy_of_live(&copy)? => {}
                Ok((_, content)) => return Ok(Found::File(content)),
            }
        }
        self.live.as_ref().map_or(Ok(Found::NotYet), |live| self.open(live).map(Found::File))
    }

    fn marked_generation(&mut self) -> io::Result<Found> {
        let (mark, mut shorter) = (&self.place.current, None);
        let same_file = |seen: &&Seen| seen.identity == mark.identity;
        let renamed = self.unfinished.iter().chain(&self.finished).find(same_file).cloned();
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
        let is_telling = mark.offset >= FINGERPRINT_BYTES as u64;
        if let Some(live) = self.live.as_ref().filter(|live| is_telling || live.identity == mark.identity) {
            let mut content = self.open(live)?;
            if mark.relation(&mut content)? == Relation::Continues {
                return Ok(Found::File(content));
            }
        }
        // A copy seems finished if the clock was set back.
        let elsewhere = self.context.folders.find(self.path, mark.identity);
        for other in elsewhere.iter().chain(self.finished.iter().filter(|_| is_telling || shorter.is_none())) {
            if let Some((Relation::Continues, content)) = self.compare(other)? {
                return Ok(Found::File(content));
            }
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

fn holds_previous(copy: &Seen, mark: &Mark, context: &Context) -> io::Result<bool> {
    let (is_same_file, is_packed) = (copy.identity == mark.identity, copy.packing() != Packing::Plain);
    // A packed file does not change, and a plain one that is another file is another generation.
    if is_same_file == is_packed || mark.offset == 0 {
        return Ok(is_same_file);
    }
    let relation = Content::open(copy, &context.private).and_then(|mut content| mark.relation(&mut content));
    Ok(unless_unreadable(relation)? == Some(Relation::Continues))
}

/// Whether to try again, and not to give the file up.
pub(super) fn is_passing(error: &io::Error) -> bool {
    use rustix::io::Errno;
    error.kind() == ErrorKind::Interrupted
        || matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM))
}

pub(super) fn unless_unreadable<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if is_passing(&error) => Err(error),
        result => Ok(result.ok()),
    }
}
