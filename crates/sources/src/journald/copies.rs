//! Knows an entry again in a second file, as when journald moves its entries from memory to disk.
//!
//! An entry is passed over only on the evidence of fingerprints. In doubt it is sealed twice.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use super::cursor::{Cursor, Id};
use super::mark::{Mark, Stretch};

/// For two files that get the same entries at about the same time.
const RECENT_ENTRIES: usize = 8192;

#[derive(Default)]
pub(super) struct Copies {
    /// The fingerprint of the first entry that was read of each file, and that file.
    beginnings: BTreeSet<(u64, Id)>,
    recent: HashMap<u64, Id>,
    recent_in_order: VecDeque<u64>,
}

/// A file has come to another's first entry. Nothing is sealed or passed until it is clear whether the rest follows.
pub(super) struct Comparison {
    pub(super) original: Id,
    pub(super) expected: Stretch,
    found: Option<Stretch>,
}

impl Copies {
    pub(super) fn among(marks: &BTreeMap<Id, Mark>) -> Self {
        let beginnings = marks.iter().filter_map(|(id, mark)| Some((mark.stretch?.first, *id))).collect();
        Self { beginnings, ..Self::default() }
    }

    pub(super) fn note_beginning(&mut self, file: Id, mark: &Mark) {
        self.beginnings.extend(mark.stretch.map(|stretch| (stretch.first, file)));
    }

    pub(super) fn forget(&mut self, file: Id, mark: &Mark) {
        if let Some(stretch) = mark.stretch {
            self.beginnings.remove(&(stretch.first, file));
        }
    }

    pub(super) fn note_sealed(&mut self, file: Id, entry: &Cursor) {
        if self.recent.insert(entry.fingerprint, file).is_none() {
            self.recent_in_order.push_back(entry.fingerprint);
        }
        let is_over_the_limit = self.recent_in_order.len() > RECENT_ENTRIES;
        if let Some(oldest) = self.recent_in_order.pop_front_if(|_| is_over_the_limit) {
            self.recent.remove(&oldest);
        }
    }

    pub(super) fn was_just_sealed_from_another(&self, file: Id, entry: &Cursor) -> bool {
        self.recent.get(&entry.fingerprint).is_some_and(|sealed_from| *sealed_from != file)
    }

    /// Begins a comparison, if another file began with this entry.
    pub(super) fn suspect(&self, file: Id, entry: &Cursor, marks: &BTreeMap<Id, Mark>) -> Option<Comparison> {
        self.beginnings
            .range((entry.fingerprint, [0; 16])..=(entry.fingerprint, [u8::MAX; 16]))
            .filter(|(_, original)| *original != file)
            .filter_map(|&(_, original)| {
                Some(Comparison { original, expected: marks.get(&original)?.stretch?, found: None })
            })
            .max_by_key(|comparison| comparison.expected.entries)
    }
}

impl Comparison {
    /// Says whether the entries are the same, once there are enough of them.
    pub(super) fn add(&mut self, entry: &Cursor) -> Option<bool> {
        let next = Stretch::of(entry);
        let found = *self.found.insert(self.found.map_or(next, |found| found.followed_by(next)));
        (found.entries >= self.expected.entries).then_some(found == self.expected)
    }
}
