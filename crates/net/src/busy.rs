//! The peers with which something is under way.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use custos_evidence::PublicKey;
use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct BusyPeers(Mutex<BTreeMap<PublicKey, Weak<()>>>);

/// The peer counts as busy for as long as this lives.
pub(crate) type Busy = Arc<()>;

impl BusyPeers {
    pub(crate) fn begin(&self, peer: PublicKey) -> Busy {
        let mut peers = self.0.lock();
        // Now and then is enough to keep the map as small as its living entries.
        if peers.len().is_power_of_two() {
            peers.retain(|_, busy| busy.strong_count() > 0);
        }
        let busy = peers.get(&peer).and_then(Weak::upgrade).unwrap_or_default();
        peers.insert(peer, Arc::downgrade(&busy));
        busy
    }

    pub(crate) fn contains(&self, peer: &PublicKey) -> bool {
        self.0.lock().get(peer).is_some_and(|busy| busy.strong_count() > 0)
    }
}
