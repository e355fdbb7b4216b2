use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use custos_evidence::{NodeId, Span};
use serde::{Deserialize, Serialize};

/// Which blocks still need receipts.
///
/// Every auditor gets blocks oldest first, so what it holds above the level is one run, and its top block says it
/// all. As soon as `r` auditors stand above the level, the level rises. So fewer than `r` tops are ever kept.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watermark {
    level: u64,
    tops: BTreeMap<NodeId, u64>,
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

    /// A receipt that would leave a hole in its auditor's run counts for nothing.
    pub fn record(&mut self, auditor: &NodeId, blocks: Span, replicas: usize) {
        if blocks.contains(self.next_for(auditor)) {
            self.tops.insert(auditor.clone(), blocks.last());
            self.rise(replicas);
        }
    }

    pub fn apply_roster(&mut self, replicas: usize, may_audit: impl Fn(&NodeId) -> bool) {
        self.tops.retain(|auditor, _| may_audit(auditor));
        self.rise(replicas);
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
