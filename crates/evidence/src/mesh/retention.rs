//! How long blocks are kept, and the proof that some have had their time.

use alloc::vec::Vec;
use core::time::Duration;

use serde::{Deserialize, Serialize};

use crate::audit::Receipt;
use crate::block_key::ChainCache;
use crate::header::SignedHeader;
use crate::{Error, Fleet, Name, Signed, Timestamp};

/// For this long after a term has ended or a hold has begun, a holder may not have heard of it.
const NOTICE_MICROS: u64 = 600_000_000;

/// With no term, the default, blocks are kept for good.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// The last one is in force. The earlier ones explain what expired under them.
    pub terms: Vec<Term>,
    pub holds: Vec<Hold>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Term {
    /// `None` is for good.
    pub keep_ms: Option<u64>,
    pub since: Timestamp,
}

/// Keeps every generation of a node's log, whatever its age.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub node: Name,
    pub since: Timestamp,
}

impl Retention {
    pub fn keep_ms(&self) -> Option<u64> {
        self.terms.last()?.keep_ms
    }

    pub fn hold_on(&self, node: &Name) -> Option<&Hold> {
        self.holds.iter().find(|hold| hold.node == *node)
    }

    /// What is older than this may be deleted now, unless it is under a hold.
    pub fn cutoff(&self, now: Timestamp) -> Option<Timestamp> {
        self.terms.last()?.cutoff(now)
    }

    /// How far dates may disagree before one counts against another: an eighth of the latest term that ends.
    pub fn slack(&self) -> Option<Duration> {
        self.terms.iter().rev().find_map(|term| term.keep_ms).map(|keep_ms| Duration::from_millis(keep_ms) / 8)
    }

    /// Whether no term has let `node`'s blocks of this date expire. A date far ahead is a wrong clock's, and says nothing.
    pub fn is_young(&self, node: &Name, date: Timestamp, now: Timestamp) -> bool {
        Some(date) > self.latest_cutoff(node, now) && date <= now.plus(self.slack().unwrap_or_default())
    }

    /// What `node` logged before this could be deleted under some term, at some time up to `now`.
    pub fn latest_cutoff(&self, node: &Name, now: Timestamp) -> Option<Timestamp> {
        let until = |change: Option<Timestamp>, limit: Timestamp| {
            change.map_or(limit, |at| limit.min(Timestamp(at.0.saturating_add(NOTICE_MICROS))))
        };
        let limit = until(self.hold_on(node).map(|hold| hold.since), now);
        let ends = self.terms.iter().skip(1).map(|next| Some(next.since)).chain([None]);
        let in_time = self
            .terms
            .iter()
            .zip(ends)
            .filter(|(term, _)| self.hold_on(node).is_none_or(|hold| term.since < hold.since));
        in_time.filter_map(|(term, end)| term.cutoff(until(end, limit))).max()
    }
}

impl Term {
    fn cutoff(&self, now: Timestamp) -> Option<Timestamp> {
        now.0.checked_sub(self.keep_ms?.saturating_mul(1000)).map(Timestamp)
    }
}

/// A holder's receipt and the header that it ends with. Both are dated, so two clocks say how old that block is, and
/// every block before it is older.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Expiry {
    pub receipt: Signed<Receipt>,
    pub last: SignedHeader,
}

impl Expiry {
    /// The later of the two dates, so that one slow clock ages nothing.
    pub fn date(&self) -> Timestamp {
        self.receipt.unchecked().time.max(self.last.unchecked().body.latest)
    }

    pub fn last_block(&self) -> u64 {
        self.last.unchecked().number
    }

    /// Whether the roster has let these blocks expire by `now`. It checks no signature.
    pub fn is_due(&self, fleet: &Fleet, now: Timestamp) -> bool {
        let cutoff = fleet.roster().retention.latest_cutoff(&self.last.unchecked().node.name, now);
        cutoff.is_some_and(|cutoff| self.date() <= cutoff)
    }

    pub fn verify(&self, fleet: &Fleet, now: Timestamp, cache: &mut ChainCache) -> Result<&Receipt, Error> {
        let (receipt, last) = (self.receipt.verify(fleet)?, self.last.verify(fleet, cache)?);
        let is_auditor = fleet.listed(&receipt.auditor.name).is_some_and(|node| node.role.audits());
        let is_shown =
            receipt.ends_with(last) && is_auditor && receipt.auditor.name != last.node.name && self.is_due(fleet, now);
        is_shown.then_some(receipt).ok_or_else(|| Error::invalid("the roster has not let these blocks expire"))
    }
}
