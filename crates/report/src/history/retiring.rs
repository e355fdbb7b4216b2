//! The summary of a log's history, on its way to a retired host's file and back. The stretches' own files stay.

use custos_evidence::NodeId;
use serde_bytes::ByteBuf;

use super::History;
use super::past::Past;
use crate::RangeState;
use crate::hosts::{Lack, pack, unpack};

impl History {
    pub(crate) fn lack_of(&self, origin: &NodeId) -> Lack {
        let Some(past) = self.logs.get(origin) else { return Lack::default() };
        let parts = || past.parts.0.iter();
        Lack {
            has_unheld_blocks: parts().any(|part| part.condition.state == RangeState::Unverified),
            is_needy: parts()
                .any(|it| it.is_stale || it.condition.is_needy || it.condition.is_hole || it.condition.is_unread),
            is_owed: !past.owed.is_empty(),
        }
    }

    pub(crate) fn is_writing(&self, origin: &NodeId) -> bool {
        self.logs.get(origin).is_some_and(|past| !past.unwritten.is_empty())
    }

    pub(crate) fn pack(&self, origin: &NodeId) -> ByteBuf {
        pack(self.logs.get(origin))
    }

    pub(crate) fn unpack(&mut self, origin: &NodeId, packed: &[u8]) {
        let Some(mut past) = unpack::<Past>(packed) else { return };
        // Its holders may have come and gone meanwhile.
        past.parts.0.iter_mut().for_each(|part| part.is_stale = true);
        self.logs.insert(origin.clone(), past);
    }

    pub(crate) fn forget(&mut self, origin: &NodeId) {
        self.logs.remove(origin);
    }
}
