use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use custos_evidence::{NodeId, Span};
use serde::{Deserialize, Serialize};

const MAX_AHEAD: usize = 256;

/// Which blocks still need receipts.
///
/// Blocks are given out oldest first, so what an auditor holds just above the level is one run, and its top block says
/// it all. As soon as `r` auditors stand above the level, the level rises. So fewer than `r` tops are ever kept.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watermark {
    level: u64,
    tops: BTreeMap<NodeId, u64>,
    /// Receipts for later lots, which count when the level has come to them. If one is forgotten, its blocks are sent
    /// again.
    #[serde(skip)]
    ahead: Vec<(NodeId, Span)>,
}

impl Watermark {
    /// Every block up to this one has receipts from `r` different auditors.
    pub fn level(&self) -> u64 {
        self.level
    }

    /// The oldest block that needs receipts and that `auditor` lacks.
    pub fn next_for(&self, auditor: &NodeId) -> u64 {
        self.tops.get(auditor).unwrap_or(&self.level) + 1
    }

    pub fn auditors_above_level(&self) -> usize {
        self.tops.len()
    }

    /// The part of `blocks` that needs receipts, from the first block that `auditor` has not signed for.
    pub fn lacked_by(&self, auditor: &NodeId, blocks: Span) -> Option<Span> {
        let mut first = blocks.first().max(self.next_for(auditor));
        while let Some((_, held)) = self.ahead.iter().find(|(holder, held)| holder == auditor && held.contains(first)) {
            first = held.last() + 1;
        }
        Span::new(first, blocks.last())
    }

    /// A receipt that would leave a hole in its auditor's run counts for nothing.
    pub fn record(&mut self, auditor: &NodeId, blocks: Span, replicas: usize) {
        if blocks.contains(self.next_for(auditor)) {
            self.tops.insert(auditor.clone(), blocks.last());
            self.rise(replicas);
        }
    }

    /// Each lot has other holders, so a receipt that would leave a hole is kept until there is none.
    pub fn record_in_any_order(&mut self, auditor: &NodeId, blocks: Span, replicas: usize) {
        self.ahead.push((auditor.clone(), blocks));
        self.catch_up(replicas);
        self.ahead.truncate(MAX_AHEAD);
    }

    pub fn apply_roster(&mut self, replicas: usize, may_audit: impl Fn(&NodeId) -> bool) {
        self.tops.retain(|auditor, _| may_audit(auditor));
        self.ahead.retain(|(auditor, _)| may_audit(auditor));
        self.rise(replicas);
        self.catch_up(replicas);
    }

    fn catch_up(&mut self, replicas: usize) {
        while let Some(place) = self.ahead.iter().position(|(holder, held)| held.first() <= self.next_for(holder)) {
            let (holder, held) = self.ahead.remove(place);
            self.record(&holder, held, replicas);
        }
    }

    fn rise(&mut self, replicas: usize) {
        let mut tops: Vec<u64> = self.tops.values().copied().collect();
        tops.sort_unstable();
        if let Some(&level) = tops.len().checked_sub(replicas).and_then(|index| tops.get(index)) {
            self.level = level;
            self.tops.retain(|_, top| *top > level);
        }
    }
}
