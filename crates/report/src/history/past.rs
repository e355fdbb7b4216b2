//! What the ledger keeps of one log's history: its summary, and the entries that are still to be written.

use std::collections::BTreeMap;

use custos_evidence::{NodeId, Span, Timestamp, Window};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::journal::{Change, Entries};
use super::parts::{Part, Parts};
use crate::holders::Holders;
use crate::runs::Runs;

const MAX_CLOCK_STEPS: usize = 16;
/// As far as a fetch lets dates be off without looking further.
const STEP_BACK_SECONDS: u64 = 2;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Past {
    /// They cover the blocks that are on disk and have not all expired.
    pub(super) parts: Parts,
    /// The stretches that have a file.
    pub(super) files: Runs,
    /// Which of those blocks are written off, and the stretches whose files are gone because all has expired.
    pub(super) fates: Holders,
    /// The highest block on disk that has expired.
    pub(super) last_expired: u64,
    /// The blocks that each excused holder is owed when it is back.
    pub(super) owed: BTreeMap<NodeId, Span>,
    /// The copies and sites that the parts were last held to.
    pub(super) demands: [usize; 4],
    /// For the blocks in memory: where each receipt ends, and that block's date in seconds.
    pub(super) dates: BTreeMap<u64, u64>,
    /// The times through which the host's clock has run twice.
    pub(super) clock_steps: Vec<Window>,
    pub(super) unwritten: BTreeMap<u64, Unwritten>,
}

/// Of one stretch.
#[derive(Default, Clone, Serialize, Deserialize)]
pub(super) struct Unwritten {
    /// What has been saved with the ledger, and is being written.
    pub(super) sealed: Option<Write>,
    /// The whole file, as it is to be before the open entries.
    replacement: Option<ByteBuf>,
    open: Entries,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Write {
    /// If so, and there are no frames, the file is to go.
    pub replaces: bool,
    #[serde(with = "serde_bytes")]
    pub frames: Vec<u8>,
}

/// How the blocks of a log are divided among files.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Stretches(pub(super) u64);

impl Stretches {
    /// They count from 1.
    pub(super) fn of(self, block: u64) -> u64 {
        (block - 1) / self.0 + 1
    }

    pub(super) fn around(self, blocks: Span) -> Span {
        Span::new(self.of(blocks.first()), self.of(blocks.last())).unwrap_or(blocks)
    }

    pub(super) fn blocks(self, stretch: u64) -> Option<Span> {
        Span::new((stretch - 1) * self.0 + 1, stretch.saturating_mul(self.0).min(Span::MAX))
    }
}

impl Past {
    /// For blocks that are few, or have a holder. Every stretch that they touch gets a file.
    pub(super) fn write(&mut self, stretches: Stretches, blocks: Span, date: u64, change: &Change) {
        self.files.add(stretches.around(blocks));
        self.amend(stretches, blocks, date, change);
    }

    /// Leaves out the stretches that have no file.
    pub(super) fn amend(&mut self, stretches: Stretches, blocks: Span, date: u64, change: &Change) {
        for stretch in self.files.within(stretches.around(blocks)).flat_map(Span::numbers) {
            if let Some(within) = stretches.blocks(stretch).and_then(|all| all.overlap(blocks)) {
                self.unwritten.entry(stretch).or_default().open.push(within, date, change.clone());
            }
        }
    }

    pub(super) fn replace_file(&mut self, stretch: u64, frames: Vec<u8>) {
        if frames.is_empty() {
            self.files.remove(stretch);
        }
        let unwritten = self.unwritten.entry(stretch).or_default();
        unwritten.replacement = Some(frames.into());
        unwritten.open = Entries::default();
    }

    pub(super) fn make_stale(&mut self, blocks: Span, is_affected: impl Fn(&Part) -> bool) {
        self.parts.change(blocks, |part| !part.is_stale && is_affected(part), |part| part.is_stale = true);
    }

    pub(super) fn note_date(&mut self, block: u64, date: Timestamp) {
        let date = seconds(date);
        let before = self.dates.range(..block).next_back().map(|(_, before)| (*before, date));
        let after = self.dates.range(block + 1..).next().map(|(_, after)| (date, *after));
        before.into_iter().chain(after).for_each(|(earlier, later)| self.compare_dates(earlier, later));
        self.dates.insert(block, date);
    }

    /// The date of the first receipt that ends with `block` or later.
    pub(super) fn date_of(&self, block: u64) -> u64 {
        self.dates.range(block..).next().map_or(0, |(_, date)| *date)
    }

    /// Notes a step back of the host's clock, if the dates of two blocks show one.
    pub(super) fn compare_dates(&mut self, of_earlier_block: u64, of_later_block: u64) {
        let [since, until] =
            [of_later_block, of_earlier_block + 1].map(|time| Timestamp(time.saturating_mul(1_000_000)));
        let is_known = self.clock_steps.iter().any(|step| step.since <= since && until <= step.until);
        if is_known || of_later_block.saturating_add(STEP_BACK_SECONDS) >= of_earlier_block {
            return;
        }
        let is_full = self.clock_steps.len() == MAX_CLOCK_STEPS;
        match self.clock_steps.last_mut().filter(|last| is_full || last.overlaps(since, until)) {
            Some(last) => *last = Window { since: last.since.min(since), until: last.until.max(until) },
            None => self.clock_steps.push(Window { since, until }),
        }
    }
}

impl Unwritten {
    /// All that the file still lacks, as one write.
    pub(super) fn as_write(&self) -> Write {
        let mut write = match &self.replacement {
            Some(frames) => Write { replaces: true, frames: frames.to_vec() },
            None => self.sealed.clone().unwrap_or_default(),
        };
        if self.open.len() > 0 {
            write.frames.extend(self.open.as_frame());
        }
        write
    }

    pub(super) fn seal(&mut self) {
        *self = Self { sealed: Some(self.as_write()), ..Self::default() };
    }

    pub(super) fn is_empty(&self) -> bool {
        self.sealed.is_none() && self.replacement.is_none() && self.open.len() == 0
    }

    pub(super) fn bytes(&self) -> usize {
        let sealed = self.sealed.as_ref().map_or(0, |write| write.frames.len());
        size_of::<Self>() + sealed + self.replacement.as_ref().map_or(0, |frames| frames.len()) + self.open.len()
    }
}

pub(super) fn seconds(time: Timestamp) -> u64 {
    time.0 / 1_000_000
}
