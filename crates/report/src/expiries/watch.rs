//! What a collector has seen for itself of a log's age, and what each holder has said of its own copies.

use std::collections::BTreeMap;

use custos_evidence::audit::{Head, Receipt};
use custos_evidence::encoding::Version;
use custos_evidence::header::Header;
use custos_evidence::retention::{Expiry, Retention};
use custos_evidence::{NodeId, Span, Timestamp};
use serde::{Deserialize, Serialize};

/// Under a hold none is forgotten. The earliest then speak for all later blocks.
const MAX_MARKS: usize = 16;

#[derive(Default, Serialize, Deserialize)]
pub struct Watches {
    version: Version,
    logs: BTreeMap<NodeId, Watch>,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Watch {
    /// When the last head came.
    last_heard: Option<Timestamp>,
    /// The head when the watch began. Receipts up to it may have expired before this collector could hear of them.
    began_at: Option<u64>,
    /// The lowest of those blocks that is known to be within its term.
    first_young: Option<Dated>,
    /// Every block up to this one has had its copies, or has been named in an alert.
    accounted_up_to: u64,
    /// At each of these times, a few in a term, the block with this number was not written yet.
    marks: BTreeMap<Timestamp, u64>,
    /// How far each node has let its own copies expire.
    words: BTreeMap<NodeId, Dated>,
    /// How far each holder's receipts from before the watch were past the retention when they came.
    #[serde(skip)]
    outdated: BTreeMap<NodeId, u64>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Dated {
    pub(super) block: u64,
    pub(super) date: Timestamp,
}

impl Watches {
    pub(super) fn of(&mut self, origin: &NodeId) -> &mut Watch {
        self.logs.entry(origin.clone()).or_default()
    }
}

impl Watch {
    pub(super) fn take_head(&mut self, head: &Head, retention: &Retention, now: Timestamp) {
        let cutoff = retention.latest_cutoff(&head.header.node.name, now);
        // In a whole term without news, blocks may have come and gone.
        if self.last_heard.replace(now) <= cutoff {
            self.began_at = Some(head.header.number);
        }
        self.marks.retain(|time, _| Some(*time) > cutoff);
        let Some(slack) = retention.slack().filter(|_| self.marks.len() < MAX_MARKS) else { return };
        let step = u64::try_from(slack.as_micros()).unwrap_or(u64::MAX).max(1);
        // The earlier of two clocks, so that one fast clock makes no block look young.
        let time = head.time.min(now).0 / step * step;
        self.marks.entry(Timestamp(time)).or_insert(head.header.number + 1);
    }

    pub(super) fn take_header(&mut self, header: &Header, retention: &Retention, now: Timestamp) {
        let (block, date) = (header.number, header.body.latest);
        let cutoff = retention.latest_cutoff(&header.node.name, now);
        let is_young = retention.is_young(&header.node.name, date, now);
        if is_young && block <= self.unwatched_up_to() && self.first_young(cutoff).is_none_or(|first| block < first) {
            self.first_young = Some(Dated { block, date });
        }
    }

    /// Holders delete at different times. To a collector that has lost its report, the last of them would otherwise
    /// seem to have the only copy, and the blocks would be copied anew.
    pub(super) fn take_outdated_receipt(&mut self, receipt: &Receipt) {
        if receipt.blocks.last() <= self.unwatched_up_to() {
            let known = self.outdated.entry(receipt.auditor.clone()).or_default();
            *known = receipt.blocks.last().max(*known);
        }
    }

    /// A proof that was handed on to `node` says nothing of that node's own copies.
    pub(super) fn take_word(&mut self, node: &NodeId, expiry: &Expiry) {
        let is_its_own = expiry.receipt.unchecked().auditor.name == node.name;
        if is_its_own && self.words.get(node).is_none_or(|known| known.block < expiry.last_block()) {
            self.words.insert(node.clone(), Dated { block: expiry.last_block(), date: expiry.date() });
        }
    }

    pub(super) fn account_for(&mut self, up_to: u64) {
        self.accounted_up_to = self.accounted_up_to.max(up_to);
    }

    pub(super) fn forget_words_below(&mut self, block: u64) {
        self.words.retain(|_, word| word.block >= block);
        self.outdated.retain(|_, last| *last >= block);
    }

    /// The blocks of `expiry` that were not written yet at the date that it gives them.
    pub(super) fn backdated_by(&self, expiry: &Expiry, retention: &Retention) -> Option<Span> {
        let after_its_date = expiry.date().plus(retention.slack()?);
        Span::new(*self.marks.range(after_its_date..).map(|(_, block)| block).min()?, expiry.last_block())
    }

    pub(super) fn words(&self) -> impl Iterator<Item = (&NodeId, &Dated)> {
        self.words.iter()
    }

    /// The last block whose copy `holder` has given up.
    pub(super) fn given_up_by(&self, holder: &NodeId) -> u64 {
        let expired = self.words.get(holder).map(|word| word.block);
        expired.max(self.outdated.get(holder).copied()).unwrap_or(0)
    }

    pub(super) fn unwatched_up_to(&self) -> u64 {
        self.began_at.unwrap_or(Span::MAX)
    }

    pub(super) fn accounted_up_to(&self) -> u64 {
        self.accounted_up_to
    }

    pub(super) fn first_young(&self, cutoff: Option<Timestamp>) -> Option<u64> {
        self.first_young.filter(|young| Some(young.date) > cutoff).map(|young| young.block)
    }
}
