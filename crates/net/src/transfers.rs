//! The peers with which some stream is carrying much data.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use custos_evidence::PublicKey;
use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Transfers(Mutex<BTreeMap<PublicKey, Weak<()>>>);

/// The transfer counts for as long as this lives.
pub(crate) type Transfer = Arc<()>;

impl Transfers {
    pub(crate) fn begin(&self, peer: PublicKey) -> Transfer {
        let mut peers = self.0.lock();
        peers.retain(|_, transfer| transfer.strong_count() > 0);
        let transfer = peers.get(&peer).and_then(Weak::upgrade).unwrap_or_default();
        peers.insert(peer, Arc::downgrade(&transfer));
        transfer
    }

    pub(crate) fn is_under_way(&self, peer: &PublicKey) -> bool {
        self.0.lock().get(peer).is_some_and(|transfer| transfer.strong_count() > 0)
    }
}
