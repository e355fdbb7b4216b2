//! What a collector has seen for itself of a log's age, and what each holder has said of its own copies.

use std::collections::BTreeMap;

use custos_evidence::audit::{Head, Receipt};
use custos_evidence::encoding::Version;
use custos_evidence::header::Header;
use custos_evidence::retention::{Expiry, Retention};
use custos_evidence::{NodeId, Span, Timestamp};
use serde::{Deserialize, Serialize};

/// Twice as many as a term needs. Under a hold none is forgotten, and no more are made.
const MAX_MARKS: usize = 16;

/// Save it before the ledger.
#[derive(Default, Serialize, Deserialize)]
pub struct Watches {
    version: Version<1>,
    pub(super) logs: BTreeMap<NodeId, Watch>,
}

#[derive(Default, Clone, Serialize, Deserialize)]
pub(super) struct Watch {
    /// When the last head came.
    last_heard: Option<Timestamp>,
    /// The head when the watch began. Receipts up to it may have expired before this collector could hear of them.
    began_at: Option<u64>,
    /// The lowest of those blocks that is known to be within its term.
    first_young: Option<Dated>,
    /// Every block up to this one has had its copies at some time.
    replicated_up_to: u64,
    /// At each of these times, a few in a term, the block with this number was not written yet.
    unwritten: BTreeMap<Timestamp, u64>,
    /// By each of these times on the collector's own clock, the block with this number was written.
    written: BTreeMap<Timestamp, u64>,
    /// How far each node has let its own copies expire.
    words: BTreeMap<NodeId, Dated>,
    /// How far each holder's receipts from before the watch were past the retention when they came.
    #[serde(skip)]
    outdated: BTreeMap<NodeId, Dated>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Dated {
    pub(super) block: u64,
    pub(super) date: Timestamp,
}

impl Watches {
    /// For a log that the ledger has followed without a watch, as earlier releases did.
    pub(crate) fn adopt(&mut self, origin: &NodeId, last_heard: Option<Timestamp>) {
        let followed = || Watch { last_heard, began_at: last_heard.map(|_| 0), ..Watch::default() };
        self.logs.entry(origin.clone()).or_insert_with(followed);
    }

    pub(super) fn of(&mut self, origin: &NodeId) -> &mut Watch {
        self.logs.entry(origin.clone()).or_default()
    }
}

impl Watch {
    /// `highest` is the log's highest known block, which a host that has gone back to an old state may deny.
    pub(super) fn take_head(&mut self, head: &Head, highest: u64, retention: &Retention, now: Timestamp) {
        let cutoff = retention.latest_cutoff(&head.header.node.name, now);
        // In a whole term without news, blocks may have come and gone.
        if self.last_heard.replace(now) <= cutoff {
            self.began_at = Some(highest);
        }
        // A time after now is from a clock that has since been set back.
        self.unwritten.retain(|time, _| Some(*time) > cutoff && *time <= now);
        let old = self.outlived_by(cutoff);
        self.written.retain(|_, block| *block >= old);
        let Some(slack) = retention.slack() else { return };
        let step = Timestamp::from(slack).0.max(1);
        if self.unwritten.len() < MAX_MARKS {
            // The earlier of two clocks, so that one fast clock makes no block look young.
            let time = head.time.min(now).min(next_block_not_before(head));
            self.unwritten.entry(Timestamp(time.0 / step * step)).or_insert(highest + 1);
        }
        if self.written.len() < MAX_MARKS && self.written.last_key_value().is_none_or(|(_, block)| *block < highest) {
            self.written.insert(Timestamp(now.0.div_ceil(step).saturating_mul(step)), highest);
        }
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
        let block = receipt.blocks.last();
        if block <= self.unwatched_up_to() && self.outdated.get(&receipt.auditor).is_none_or(|it| it.block < block) {
            self.outdated.insert(receipt.auditor.clone(), Dated { block, date: receipt.time });
        }
    }

    /// A proof that was handed on to `node` says nothing of that node's own copies.
    pub(super) fn take_word(&mut self, node: &NodeId, expiry: &Expiry) {
        let is_its_own = expiry.receipt.unchecked().auditor.name == node.name;
        if is_its_own && self.words.get(node).is_none_or(|known| known.block < expiry.last_block()) {
            self.words.insert(node.clone(), Dated { block: expiry.last_block(), date: expiry.date() });
        }
    }

    pub(super) fn note_replicated(&mut self, up_to: u64) {
        self.replicated_up_to = self.replicated_up_to.max(up_to);
    }

    pub(super) fn forget_words_below(&mut self, block: u64) {
        self.words.retain(|_, word| word.block >= block);
        self.outdated.retain(|_, last| last.block >= block);
    }

    /// The blocks of `expiry` that were not written yet at the date that it gives them.
    pub(super) fn backdated_by(&self, expiry: &Expiry, retention: &Retention) -> Option<Span> {
        let after_its_date = expiry.date().plus(retention.slack()?);
        Span::new(*self.unwritten.range(after_its_date..).map(|(_, block)| block).min()?, expiry.last_block())
    }

    pub(super) fn words(&self) -> impl Iterator<Item = (&NodeId, &Dated)> {
        self.words.iter()
    }

    /// The last block whose copy `holder` has given up.
    pub(super) fn given_up_by(&self, holder: &NodeId, cutoff: Option<Timestamp>) -> u64 {
        // The first receipts may have come before any peer's clock was known.
        let outdated = self.outdated.get(holder).filter(|receipt| Some(receipt.date) <= cutoff);
        self.words.get(holder).into_iter().chain(outdated).map(|it| it.block).max().unwrap_or(0)
    }

    pub(super) fn unwatched_up_to(&self) -> u64 {
        self.began_at.unwrap_or(Span::MAX)
    }

    pub(super) fn replicated_up_to(&self) -> u64 {
        self.replicated_up_to
    }

    /// The last block that the collector has itself known of for a whole term.
    pub(super) fn outlived_by(&self, cutoff: Option<Timestamp>) -> u64 {
        let old = self.written.iter().take_while(|(time, _)| Some(**time) <= cutoff);
        old.map(|(_, block)| *block).max().unwrap_or(0)
    }

    pub(super) fn first_young(&self, cutoff: Option<Timestamp>) -> Option<u64> {
        self.first_young.filter(|young| Some(young.date) > cutoff).map(|young| young.block)
    }
}

/// Records that wait for a commit, as on a full disk, may be as old as the last block. A taken host gains nothing by
/// claiming some, because the marks from before it was taken last for a whole term.
fn next_block_not_before(head: &Head) -> Timestamp {
    if head.pending > 0 { head.header.body.latest } else { head.time }
}
