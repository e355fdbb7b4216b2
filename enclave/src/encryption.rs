//! Whether the next block is encrypted, and which earlier ones were not.

use alloc::vec::Vec;

use custos_evidence::keyring::Epoch;
use custos_evidence::{Fleet, NodeId, Span};
use serde::{Deserialize, Serialize};

/// Beyond this, the first two count as one.
const MAX_PLAIN_RANGES: usize = 16;

/// It is sealed, since the start block is committed before the host has passed any terms in.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Encryption {
    pub(crate) epoch: Option<Epoch>,
    /// Of the terms that it follows from. So older ones bring back neither plain blocks nor an earlier epoch.
    revision: (u64, u64),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct PlainBlocks(pub(crate) Vec<Span>);

impl Encryption {
    pub(crate) fn until_enrolled(epoch: Option<Epoch>) -> Self {
        Self { epoch, revision: (0, 0) }
    }

    pub(crate) fn follow(&mut self, fleet: &Fleet, me: &NodeId) {
        // Until a node is enrolled anybody can bring it a roster, and so terms from before its epoch.
        if fleet.generation(me).is_none() {
            return;
        }
        if let Some(revision) = fleet.terms_revision().filter(|revision| *revision >= self.revision) {
            // A delegate can list a host as one that cannot encrypt, which must not stop one that does.
            let epoch = if self.epoch.is_some() { fleet.current_epoch() } else { fleet.epoch_for(&me.name) };
            *self = Self { epoch, revision };
        }
    }
}

impl PlainBlocks {
    /// `blocks` lie after all that were added before.
    pub(crate) fn add(&mut self, blocks: Span) {
        match self.0.last_mut().filter(|last| last.last() + 1 == blocks.first()) {
            Some(last) => *last = last.hull(blocks),
            None => self.0.push(blocks),
        }
        if self.0.len() > MAX_PLAIN_RANGES {
            let first = self.0.remove(0);
            self.0[0] = self.0[0].hull(first);
        }
    }
}
