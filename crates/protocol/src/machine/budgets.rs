//! Counters of what exchanges hold. Together they bound a member's memory, whatever its peers do.

use std::collections::{BTreeMap, VecDeque};

use custos_evidence::audit::MAX_PAGE_BLOCKS;
use custos_evidence::block::MAX_BLOCK_BYTES;
use custos_evidence::{Name, PublicKey};

use super::ExchangeId;
use crate::wire::{NOTES_BYTES, PAGE_BYTES};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Budget {
    /// Audits that this node makes.
    Audits,
    /// Repairs in which this node is the new holder.
    Repairs,
    /// The bytes of large frames that are being received.
    IncomingBytes,
    /// One large frame at a time from each member. So none takes all of the bytes, and transfers over one slow link do
    /// not starve each other into timeouts.
    FrameFrom(PublicKey),
    /// Pages on their way to auditors.
    AuditorPages,
    /// One page at a time for each auditor, or two of its audits would be sent the same blocks.
    PageFor(Name),
    /// Apart from the other pages, so that slow auditors cannot hold up an urgent block.
    UrgentPages,
    /// Audits that go on with the backlog after an urgent block. A long run of them would use up a peer's streams.
    UrgentBacklogs,
    /// Urgent blocks that have waited for the index go one at a time.
    EarlyUrgentBlock,
    /// Pages and long answers on their way to readers, collectors and new holders.
    ReaderPages,
    /// One proof at a time is stored against each node.
    ProofAgainst(Name),
    Probes,
    Dials,
    SpotChecks,
}

/// The size of each budget and each message. The simulator lowers them, so that small fleets run into them.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub audits: usize,
    pub repairs: usize,
    pub incoming_bytes: usize,
    /// For each of the three kinds of page.
    pub pages: usize,
    pub urgent_backlogs: usize,
    pub probes: usize,
    pub spot_checks: usize,
    pub page_blocks: usize,
    pub page_bytes: usize,
    pub notes_bytes: usize,
}

impl Limits {
    pub const NODE: Self = Self {
        // A central auditor works through its targets so many at a time.
        audits: 256,
        repairs: 4,
        // A peer sends one block at a time, so one that dawdles leaves room for any other.
        incoming_bytes: 2 * MAX_BLOCK_BYTES,
        pages: 3,
        urgent_backlogs: 8,
        probes: 256,
        spot_checks: 8,
        page_blocks: MAX_PAGE_BLOCKS,
        page_bytes: PAGE_BYTES,
        notes_bytes: NOTES_BYTES,
    };
    pub const COLLECTOR: Self = Self { incoming_bytes: 64 << 20, ..Self::NODE };

    fn size_of(&self, budget: &Budget) -> usize {
        match budget {
            Budget::Audits => self.audits,
            Budget::Repairs => self.repairs,
            Budget::IncomingBytes => self.incoming_bytes,
            Budget::FrameFrom(_) | Budget::PageFor(_) | Budget::EarlyUrgentBlock | Budget::ProofAgainst(_) => 1,
            Budget::AuditorPages | Budget::UrgentPages | Budget::ReaderPages => self.pages,
            Budget::UrgentBacklogs => self.urgent_backlogs,
            Budget::Probes | Budget::Dials => self.probes,
            Budget::SpotChecks => self.spot_checks,
        }
    }
}

/// Holds a counter only while it is in use.
pub(super) struct Counters {
    pub(super) limits: Limits,
    counters: BTreeMap<Budget, Counter>,
}

#[derive(Default)]
struct Counter {
    used: usize,
    /// First come, first served, so that small claims cannot starve a large one.
    queue: VecDeque<(ExchangeId, usize)>,
}

impl Counters {
    pub(super) fn new(limits: Limits) -> Self {
        Self { limits, counters: BTreeMap::new() }
    }

    pub(super) fn used(&self, budget: &Budget) -> usize {
        self.counters.get(budget).map_or(0, |counter| counter.used)
    }

    pub(super) fn try_take(&mut self, budget: &Budget, amount: usize) -> bool {
        let counter = self.counters.entry(budget.clone()).or_default();
        let fits = counter.queue.is_empty() && counter.used + amount <= self.limits.size_of(budget);
        if fits {
            counter.used += amount;
        }
        fits
    }

    pub(super) fn join_queue(&mut self, budget: &Budget, exchange: ExchangeId, amount: usize) {
        self.counters.entry(budget.clone()).or_default().queue.push_back((exchange, amount));
    }

    pub(super) fn leave_queue(&mut self, budget: &Budget, exchange: ExchangeId) {
        if let Some(counter) = self.counters.get_mut(budget) {
            counter.queue.retain(|(waiting, _)| *waiting != exchange);
        }
    }

    /// Gives the exchanges that now have what they waited for, with the amounts.
    pub(super) fn give_back(&mut self, budget: &Budget, amount: usize) -> Vec<(ExchangeId, usize)> {
        let Some(Counter { used, queue }) = self.counters.get_mut(budget) else { return Vec::new() };
        *used -= amount;
        let size = self.limits.size_of(budget);
        let mut served = Vec::new();
        while let Some((exchange, amount)) = queue.pop_front_if(|(_, amount)| *used + *amount <= size) {
            *used += amount;
            served.push((exchange, amount));
        }
        if *used == 0 && queue.is_empty() {
            self.counters.remove(budget);
        }
        served
    }
}
