//! How far a follower has come.

use std::collections::{BTreeMap, VecDeque};

use custos_evidence::header::Header;
use custos_evidence::{NodeId, Span, Timestamp};
use serde::{Deserialize, Serialize};

use super::Parcel;
use crate::ongoing::{HostSweep, OpenGaps};

/// More than a collector keeps of one log.
const FINDINGS_REMEMBERED: usize = 512;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Position {
    pub cursors: BTreeMap<NodeId, Cursor>,
    pub sweep: HostSweep,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Cursor {
    /// The next block in the log's order. It is 0 while the end of a log whose history is skipped is not known.
    pub(super) next: u64,
    /// The next block has to fit it.
    pub(super) last: Option<Header>,
    /// Up to this block, the node has shown the follower the same log as its auditors.
    pub(super) compared: u64,
    /// The node has left a branch that reaches this far. A tip up to here says nothing of its new one.
    pub(super) abandoned: u64,
    /// The highest block that was decrypted, or was found to be bad.
    pub(super) checked: u64,
    pub(super) gaps: OpenGaps,
    /// Blocks of epochs that this reader was not given, and the first epoch that it had then.
    pub(super) withheld: Option<(Span, u32)>,
    /// Short hashes of the findings that have been passed on.
    findings: VecDeque<u64>,
    /// Of an ephemeral host.
    pub(super) enrolled: Option<Timestamp>,
    /// The log has ended, and all of it has come.
    pub(super) is_finished: bool,
}

impl Position {
    pub fn apply(&mut self, parcel: Parcel) {
        match parcel {
            Parcel::Log { log, cursor, .. } => drop(self.cursors.insert(log, *cursor)),
            Parcel::Forget(log) => drop(self.cursors.remove(&log)),
            Parcel::Sweep(sweep) => self.sweep = sweep,
        }
    }
}

impl Cursor {
    pub(super) fn new(enrolled: Option<Timestamp>, skips_history: bool) -> Self {
        Self { next: (!skips_history).into(), enrolled, ..Self::default() }
    }

    pub(super) fn can_read_withheld(&self, first_epoch: u32) -> bool {
        self.withheld.is_some_and(|(_, epoch)| first_epoch < epoch)
    }

    pub(super) fn reopened(self) -> Self {
        Self { is_finished: false, ..self }
    }

    /// Says whether it is news.
    pub(super) fn note_finding(&mut self, hash: u64) -> bool {
        let is_news = !self.findings.contains(&hash);
        if is_news {
            self.findings.truncate(FINDINGS_REMEMBERED - 1);
            self.findings.push_front(hash);
        }
        is_news
    }
}
