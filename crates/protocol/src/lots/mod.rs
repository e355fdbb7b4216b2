//! Lots: closing this node's own, getting each to its drawn holders, and keeping those of its peers.

mod closing;
mod delivery;
mod greeting;
mod holding;
mod pace;
mod queue;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use custos_evidence::block_key::ChainCache;
use custos_evidence::lot::Lot;
use custos_evidence::terms::Beginning;
use custos_evidence::{Name, NodeId, Span};

pub(crate) use self::delivery::Consignment;
use self::delivery::Delivery;
pub use self::greeting::greet;
pub(crate) use self::holding::{MAX_LOTS_PER_REPLY, accept_delivery, lots_of_runs, new_lots};
use crate::node::Context;

/// More urgent blocks than this wait their turn.
const MAX_URGENT: usize = 64;

#[derive(Default)]
pub(crate) struct Lots {
    /// `None` while this node's log is first-come.
    beginning: Option<Beginning>,
    /// What the queue was last set up for.
    queued_under: Option<Beginning>,
    /// Those that the enclave still has, oldest first. Older ones that are not delivered yet are in the log.
    closed: Vec<Lot>,
    /// No block up to this one is in the open lot.
    closed_up_to: u64,
    /// Somebody waits for the copies of the blocks up to this one.
    awaited: u64,
    /// As a holder: the certificates of each origin's last lot, most of which its next one has too.
    recent_chains: BTreeMap<NodeId, ChainCache>,
    /// These go ahead of the queue.
    urgent: BTreeSet<u64>,
    /// Up to this one their lots are large, or grew while the index opened. So each goes without the rest of its lot.
    alone_up_to: u64,
    pub(crate) pace: pace::Pace,
    /// The first block that has not been tried yet.
    next: u64,
    /// Blocks that were given out first-come, after lots had begun and before this node knew of that.
    overdue: Option<Span>,
    deliveries: BTreeMap<u64, Delivery>,
    deliveries_begun: u64,
    /// Holders that have just failed, and until when their ranks are skipped without a try.
    avoided: BTreeMap<Name, Duration>,
    /// The last delivery found no holder at all.
    is_cut_off: bool,
    /// Rises whenever something has happened that makes another try worthwhile.
    news: u64,
}

impl Lots {
    pub(crate) fn are_drawn(&self) -> bool {
        self.beginning.is_some()
    }

    pub(crate) fn handle_roster(&mut self, beginning: Option<Beginning>) {
        self.beginning = beginning;
        self.avoided.clear();
        self.news += 1;
    }

    /// Has the lot closed as soon as `block` is durable.
    pub(crate) fn hurry(&mut self, block: u64) {
        self.awaited = self.awaited.max(block);
        self.news += 1;
    }

    pub(crate) fn send_ahead(&mut self, block: u64) {
        self.hurry(block);
        if self.urgent.len() < MAX_URGENT {
            self.urgent.insert(block);
        }
    }

    pub(crate) fn send_alone(&mut self, block: u64) {
        self.alone_up_to = self.alone_up_to.max(block);
    }

    pub(crate) fn handle_sign_of_life(&mut self, peer: &Name) {
        if self.avoided.remove(peer).is_some() {
            self.news += 1;
        }
    }
}

/// Starts the exchanges that run as long as the node does. They need the index.
pub(crate) fn start(cx: &mut Context<'_>) {
    cx.start("closing lots", closing::begin);
    cx.start("greeting collectors", greeting::keep_greeting);
}
