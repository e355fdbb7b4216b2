//! What readers that keep reading are told of each log, and how far they say they have decrypted it.

use custos_evidence::finding::Finding;
use custos_evidence::{Fleet, NodeId};
use custos_protocol::wire::Tip;

use crate::Report;

impl Report {
    /// `checked` is the reader's word. It is not saved, since the reader says it again every few seconds.
    pub(crate) fn handle_tip_request(&mut self, origin: &NodeId, checked: u64, fleet: &Fleet) -> Option<Tip> {
        let log = self.ledger.logs.get_mut(origin)?;
        log.checked = log.checked.max(checked.min(log.head()));
        let is_misconduct = |finding: &&Finding| !matches!(finding, Finding::UncleanStart(_) | Finding::Dropped(_));
        Some(Tip {
            highest: log.highest()?.unchecked().id(),
            settled: self.ledger.history.settled(origin, log, fleet),
            findings: log.evidence().filter(is_misconduct).count() as u32,
        })
    }

    /// The highest block that a follower says it has decrypted and verified.
    pub fn checked_up_to(&self, origin: &NodeId) -> Option<u64> {
        self.ledger.logs.get(origin).map(|log| log.checked).filter(|checked| *checked > 0)
    }
}
