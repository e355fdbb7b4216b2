//! How far one journal file has been read. Each has a position of its own, under the id in its header.

use serde::{Deserialize, Serialize};

use super::cursor::{Cursor, Id};
use super::header::{Header, Stamp};
use super::listing::{Listed, Series};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Mark {
    pub(super) series: Series,
    /// As the header last had them.
    pub(super) sequence: Id,
    pub(super) first_number: Option<u64>,
    pub(super) last_number: u64,
    pub(super) entries: u64,

    pub(super) place: Place,
    /// How much of the entry at `place` is sealed, if it is over the limit for a record and not finished.
    pub(super) part: Option<u64>,
    /// How many of the file's entries are behind `place`. `None` until that has been found, after a start in the middle.
    pub(super) passed: Option<u64>,
    /// All that has been read of it.
    pub(super) stretch: Option<Stretch>,
    /// The file as it was when it was last read to its end.
    pub(super) read_through: Option<ReadThrough>,

    /// It has turned up since the source began, and nobody has looked for a gap before it yet.
    pub(super) is_new: bool,
    /// Another file has turned out to hold all that was read of this one.
    pub(super) is_copied: bool,
    /// It is gone, and what went with it has been reported.
    pub(super) is_written_off: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Place {
    #[default]
    Beginning,
    /// Where the one cursor that version 0.1.0 kept for all files leads in this one.
    OldCursor,
    /// At the first entry from this time or later. Only a position of version 0.1.0 leads here.
    Time(u64),
    /// An entry that is sealed. It has no fingerprint if only the header told of it.
    Entry { number: u64, realtime: u64, fingerprint: Option<u64> },
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ReadThrough {
    pub(super) stamp: Stamp,
    pub(super) is_closed: bool,
}

/// Entries that follow each other, in a few bytes, by their fingerprints.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Stretch {
    pub(super) first: u64,
    pub(super) entries: u64,
    pub(super) sum: u64,
}

/// Entries that a header counts, and that were not read.
pub(super) struct Unread {
    pub(super) count: Option<u64>,
}

impl Mark {
    pub(super) fn at_beginning(file: &Listed) -> Self {
        let mut mark = Self { passed: Some(0), ..Self::default() };
        mark.describe(file);
        mark
    }

    pub(super) fn describe(&mut self, file: &Listed) {
        self.series = file.series;
        self.sequence = file.header.sequence;
        self.first_number = file.header.first_number;
        self.last_number = file.header.last_number;
        self.entries = file.header.stamp.entries;
    }

    /// Moves past `stretch`, whose last entry is `last`.
    pub(super) fn pass(&mut self, stretch: Stretch, last: &Cursor) {
        self.place = Place::of(last);
        self.part = None;
        self.passed = self.passed.map(|passed| passed.saturating_add(stretch.entries));
        self.stretch = Some(self.stretch.map_or(stretch, |earlier| earlier.followed_by(stretch)));
        self.is_copied = false;
    }

    pub(super) fn skip_to_end(&mut self, header: &Header) {
        let is_empty = header.stamp.entries == 0;
        let last = Place::Entry { number: header.last_number, realtime: header.stamp.last_realtime, fingerprint: None };
        self.place = if is_empty { Place::Beginning } else { last };
        self.passed = is_empty.then_some(0);
        self.part = None;
    }

    /// The number up to which every entry of the file is accounted for.
    pub(super) fn reached(&self) -> u64 {
        match self.place {
            _ if self.is_written_off || self.is_finished() => self.last_number,
            Place::Entry { number, .. } => number,
            Place::Beginning | Place::OldCursor | Place::Time(_) => self.first_number.unwrap_or(0).saturating_sub(1),
        }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.read_through.is_some_and(|it| it.is_closed && it.stamp.entries == self.entries)
    }

    /// A number is used up even if its entry then finds no room, so the time of the last entry counts too.
    pub(super) fn is_at_end_of(&self, header: &Header) -> bool {
        match self.place {
            Place::Entry { number, realtime, .. } => {
                number >= header.last_number || realtime == header.stamp.last_realtime
            }
            Place::Beginning | Place::OldCursor | Place::Time(_) => header.stamp.entries == 0,
        }
    }

    pub(super) fn unread(&self, header: &Header) -> Option<Unread> {
        match self.passed {
            Some(passed) => {
                (passed < header.stamp.entries).then(|| Unread { count: Some(header.stamp.entries - passed) })
            }
            None => (self.part.is_some() || !self.is_at_end_of(header)).then_some(Unread { count: None }),
        }
    }
}

impl Place {
    pub(super) fn of(cursor: &Cursor) -> Self {
        Self::Entry { number: cursor.number, realtime: cursor.realtime, fingerprint: Some(cursor.fingerprint) }
    }
}

impl ReadThrough {
    pub(super) fn of(file: &Listed) -> Self {
        Self { stamp: file.header.stamp, is_closed: file.is_closed }
    }
}

impl Stretch {
    pub(super) fn of(cursor: &Cursor) -> Self {
        Self { first: cursor.fingerprint, entries: 1, sum: cursor.fingerprint }
    }

    pub(super) fn followed_by(self, later: Self) -> Self {
        let entries = self.entries.saturating_add(later.entries);
        Self { first: self.first, entries, sum: self.sum.wrapping_add(later.sum) }
    }
}
