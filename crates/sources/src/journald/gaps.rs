//! Says what went unread with files that are gone or cut.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use super::cursor::Id;
use super::header::Header;
use super::listing::Kind;
use super::mark::Mark;
use crate::Loss;

/// What was last seen of a file that is gone.
pub(super) struct LastSight {
    pub(super) name: String,
    pub(super) header: Header,
    /// No entry can have been added since.
    pub(super) is_final: bool,
}

pub(super) struct Verdict {
    pub(super) loss: Option<Loss>,
    /// The numbers up to this one are accounted for with it.
    pub(super) last_number: u64,
}

pub(super) fn lost(records: Option<u64>, detail: String) -> Loss {
    Loss { records, cause: "journal-lost", detail }
}

pub(super) fn last_entry_lost(path: &Path) -> Loss {
    lost(None, format!("{} no longer has the last entry that was sealed; it was cut or rewritten", path.display()))
}

pub(super) fn judge_gone(mark: &Mark, sight: Option<&LastSight>, marks: &BTreeMap<Id, Mark>) -> Verdict {
    let last_number = sight.map_or(mark.last_number, |sight| sight.header.last_number);
    let is_in_mid_entry = mark.part.is_some();
    if mark.is_copied && !is_in_mid_entry {
        return Verdict { loss: None, last_number };
    }
    if let Some(sight) = sight.filter(|sight| sight.is_final) {
        let detail = || format!("{} was vacuumed or removed before all of it was read", sight.name);
        return Verdict { loss: mark.unread(&sight.header).map(|unread| lost(unread.count, detail())), last_number };
    }
    if mark.is_finished() || (mark.entries == 0 && mark.stretch.is_none()) {
        return Verdict { loss: None, last_number };
    }
    let detail = "the journal no longer has a file that was being read; it was vacuumed, removed, or kept only in \
                  memory over a reboot";
    let unread_from = mark.reached().saturating_add(u64::from(!is_in_mid_entry));
    let successors = marks.values().filter(|other| is_same_chain(mark, other));
    match successors.filter_map(|other| other.first_number).filter(|first| *first > mark.reached()).min() {
        Some(next) => Verdict { loss: missing(mark, unread_from..next, marks, detail), last_number: next - 1 },
        None => Verdict { loss: Some(lost(None, detail.into())), last_number },
    }
}

/// Looks for files that came and went unseen before this one.
pub(super) fn judge_new(mark: &Mark, marks: &BTreeMap<Id, Mark>) -> Option<Loss> {
    // The system's entries lie between two files of a user, and may be older than anything that is known here.
    let first = mark.first_number.filter(|_| mark.series.kind != Kind::User)?;
    let earlier = marks.values().filter(|other| is_same_chain(mark, other) && other.last_number < first);
    let previous = earlier.max_by_key(|other| other.last_number).filter(|previous| !previous.is_copied)?;
    let detail = "a journal file does not go on where the one before it ended; those between were vacuumed or removed";
    missing(mark, previous.last_number + 1..first, marks, detail)
}

/// Whether rotation can lead from one to the other.
fn is_same_chain(one: &Mark, other: &Mark) -> bool {
    let has_a_user = one.series.kind == Kind::User || other.series.kind == Kind::User;
    one.sequence == other.sequence
        && one.series.folder == other.series.folder
        && (!has_a_user || one.series == other.series)
}

/// The loss that these numbers stand for, unless files that share the counter can have had all of them.
fn missing(mark: &Mark, numbers: Range<u64>, marks: &BTreeMap<Id, Mark>, detail: &str) -> Option<Loss> {
    let shares_the_counter = |other: &&Mark| {
        let is_beside = other.series.folder == mark.series.folder && other.series != mark.series;
        let are_journalds = other.series.kind != Kind::Other && mark.series.kind != Kind::Other;
        (is_beside && are_journalds) || (other.is_copied && other.sequence == mark.sequence)
    };
    let most_in = |other: &Mark| {
        let start = numbers.start.max(other.first_number.unwrap_or(0));
        numbers.end.min(other.last_number.saturating_add(1)).saturating_sub(start).min(other.entries)
    };
    let elsewhere = marks.values().filter(shares_the_counter).map(most_in).fold(0, u64::saturating_add);
    let count = numbers.end.saturating_sub(numbers.start);
    let is_exact = elsewhere == 0 && mark.series.kind != Kind::User;
    (count > elsewhere).then(|| lost(is_exact.then_some(count), detail.into()))
}
