//! The part of the report that is settled, and on disk.
//!
//! Only the newest ranges of each log stay in memory. Older ones are appended to one file for each **stretch** of blocks,
//! and memory keeps a summary of them in a few **parts**. What happens to them later is appended too, unread, and makes
//! their part **stale**. A job then **inspects** the stale parts, a stretch at a time, for a new summary, for what has
//! expired, and for orders of repair.
//!
//! New entries are first saved with the ledger, and only then written to their files. So the two agree after any crash.

mod amending;
mod archiving;
mod complaints;
mod inspection;
mod journal;
mod judging;
mod lookups;
mod orders;
mod parts;
mod past;
mod reading;
mod rebuilding;
mod retiring;
mod roll;
mod rounds;
mod summary;
#[cfg(feature = "synthetic")]
mod synthetic;

use std::collections::BTreeMap;

use custos_evidence::note::Cursor;
use custos_evidence::repair::Repair;
use custos_evidence::{Fleet, NodeId};
use serde::{Deserialize, Serialize};

pub use self::inspection::{Inspected, Inspection};
pub use self::journal::{intact_length, shortened};
pub use self::lookups::{CloserLook, HoldersLookup, Sample, Sampled};
pub use self::orders::RepairProgress;
pub use self::past::Write;
use self::past::{Past, Stretches};
pub use self::reading::Archive;
use self::rebuilding::Rebuild;
use self::roll::Roll;
pub(crate) use self::rounds::Rounds;
use crate::{Now, Report};

/// Whatever can wait does so while more than this is unwritten, as on a full disk.
const MAX_UNWRITTEN_BYTES: usize = 8 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct History {
    stretches: Stretches,
    /// A log keeps so many ranges in memory, and up to twice as many.
    kept_ranges: usize,
    roll: Roll,
    logs: BTreeMap<NodeId, Past>,
    /// The number of the last batch of writes that is known to be in the files, and of the last that was begun.
    written: u64,
    sealed: u64,
    rebuild: Option<Rebuild>,
    /// At the last count, and what has been added since by anything that can wait.
    #[serde(skip)]
    unwritten_bytes: usize,
}

/// What the files lack. Once the ledger is saved: write it, store its number, and tell [`Report::handle_written`].
pub struct Writes {
    pub number: u64,
    /// For a log and a stretch.
    pub files: Vec<(NodeId, u64, Write)>,
}

/// What [`Report::poll_history`] asks for.
pub enum HistoryTask {
    /// Run it, and tell [`Report::handle_inspection`].
    Inspect(Box<Inspection>),
    /// Order the new holder to copy the blocks, and tell [`Report::handle_old_repair`].
    Repair(Repair),
    /// Run it, and tell [`Report::handle_sample`].
    Sample(Box<Sample>),
    /// Ask the node for its notes before these, or for its newest.
    ReadEarlier(NodeId, Option<Cursor>),
}

impl History {
    /// For a ledger that has all its ranges in memory so far.
    pub(crate) fn empty() -> Self {
        Self {
            stretches: Stretches(1 << 16),
            kept_ranges: 32,
            roll: Roll::default(),
            logs: BTreeMap::new(),
            written: 0,
            sealed: 0,
            rebuild: None,
            unwritten_bytes: 0,
        }
    }

    /// Whether files whose last batch of writes has this number belong to this ledger.
    pub(crate) fn goes_with(&self, written: u64) -> bool {
        (self.written..=self.sealed).contains(&written)
    }

    fn has_room(&self) -> bool {
        self.unwritten_bytes < MAX_UNWRITTEN_BYTES
    }

    fn count_unwritten(&mut self) {
        self.unwritten_bytes = self.logs.values().flat_map(|past| past.unwritten.values()).map(|it| it.bytes()).sum();
    }
}

impl Default for History {
    fn default() -> Self {
        Self { rebuild: Some(Rebuild::of_all()), ..Self::empty() }
    }
}

impl Report {
    /// So that short logs have a history too, in tests and in the simulator. Call it before any has one.
    pub fn shrink_history(&mut self, stretch_blocks: u64, kept_ranges: usize) {
        self.ledger.history.stretches = Stretches(stretch_blocks);
        self.ledger.history.kept_ranges = kept_ranges;
    }

    /// Call it just before the ledger is encoded.
    pub fn seal_writes(&mut self) -> Option<Writes> {
        let history = &mut self.ledger.history;
        let mut files = Vec::new();
        for (origin, past) in &mut history.logs {
            for (stretch, unwritten) in &mut past.unwritten {
                unwritten.seal();
                files.extend(unwritten.sealed.clone().map(|write| (origin.clone(), *stretch, write)));
            }
        }
        let last_archived = |origin: &NodeId| Some((origin.clone(), history.logs.get(origin)?.parts.span()?.last()));
        self.rounds.being_written = files.iter().filter_map(|(origin, ..)| last_archived(origin)).collect();
        history.sealed += u64::from(!files.is_empty());
        (!files.is_empty()).then_some(Writes { number: history.sealed, files })
    }

    /// The last [`Writes`] are durable.
    pub fn handle_written(&mut self) {
        // Only now, or a crash could leave an older ledger, with these blocks in memory, beside placements without them.
        for (origin, last) in std::mem::take(&mut self.rounds.being_written) {
            self.placements.forget_draws_up_to(&origin, last);
        }
        let history = &mut self.ledger.history;
        history.written = history.sealed;
        for past in history.logs.values_mut() {
            past.unwritten.values_mut().for_each(|unwritten| unwritten.sealed = None);
            past.unwritten.retain(|_, unwritten| !unwritten.is_empty());
        }
        history.count_unwritten();
    }

    /// Whether some work waits for a save.
    pub fn has_much_unwritten(&self) -> bool {
        !self.ledger.history.has_room()
    }

    /// Call it after each [`Report::poll`], and after each of its own tasks has ended.
    pub fn poll_history(&mut self, fleet: &Fleet, now: Now) -> Vec<HistoryTask> {
        let mut tasks = Vec::from_iter(self.next_inspection(fleet, now).map(HistoryTask::Inspect));
        tasks.extend(self.next_orders().into_iter().map(HistoryTask::Repair));
        tasks.extend(self.next_sample().map(HistoryTask::Sample));
        tasks.extend(
            self.next_earlier_notes(now.monotonic)
                .into_iter()
                .map(|(node, before)| HistoryTask::ReadEarlier(node, before)),
        );
        tasks
    }
}
