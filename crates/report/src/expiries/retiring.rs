//! What is known of a log's expiry, on its way to a retired host's file and back.

use std::collections::BTreeMap;

use custos_evidence::NodeId;
use custos_evidence::retention::Expiry;
use serde_bytes::ByteBuf;

use super::Expiries;
use super::watch::Watch;
use crate::Report;
use crate::hosts::{pack, unpack};

impl Expiries {
    /// The nodes that keep a proof of it.
    pub(crate) fn keepers(&self, origin: &NodeId) -> impl Iterator<Item = &NodeId> + use<'_> {
        self.proofs.get(origin).into_iter().flat_map(BTreeMap::keys)
    }
}

impl Report {
    pub(crate) fn pack_expiries(&self, origin: &NodeId) -> ByteBuf {
        pack(Some(&(self.expiries.proofs.get(origin), self.watches.logs.get(origin))))
    }

    pub(crate) fn unpack_expiries(&mut self, origin: &NodeId, packed: &[u8]) {
        let (proofs, watch): (Option<BTreeMap<NodeId, Expiry>>, Option<Watch>) = unpack(packed).unwrap_or_default();
        self.expiries.changed.extend(proofs.as_ref().map(|_| origin.clone()));
        self.expiries.proofs.extend(proofs.map(|proofs| (origin.clone(), proofs)));
        self.watches.logs.extend(watch.map(|watch| (origin.clone(), watch)));
    }

    pub(crate) fn forget_expiries(&mut self, origin: &NodeId) {
        self.expiries.proofs.remove(origin);
        self.expiries.changed.remove(origin);
        self.watches.logs.remove(origin);
        self.withdrawn.retain(|(log, _), _| log != origin);
    }
}
