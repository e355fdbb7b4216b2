//! Opening and closing lots. Every block is in one, whatever the placement, so lots can begin at any block.

use alloc::boxed::Box;
use alloc::vec::Vec;

use custos_evidence::block_key::BlockKey;
use custos_evidence::header::Header;
use custos_evidence::lot::{Closing, Draw, Lot, Opening, Pool};
use custos_evidence::{BlockSigned, SecretKey, Signed, Statement};
use serde::{Deserialize, Serialize};
use zeroize::{Zeroize, Zeroizing};

use crate::{Platform, Refusal};

/// The state keeps so many closed lots, and then drops the oldest. A host has stored those that it needs long before.
pub const MAX_CLOSED_LOTS: usize = 8;

/// The lot that the last block is in, until it is closed. Nothing of it leaves the enclave unsealed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct OpenLot {
    /// In a box, because the unused bytes of a large `None` are whatever was on the stack, such as an old key.
    opening: Option<Box<BlockSigned<Opening>>>,
    /// Of the one-time key. It is not in the `Option`, because emptying one leaves its secrets where they were.
    seed: Zeroizing<[u8; 32]>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Lots {
    /// From the newest terms seen, since the start block is committed before the host has passed any in.
    pub(crate) pool: Pool,
    /// By the same terms. So losing them does not make the log first-come.
    pub(crate) are_drawn: bool,
    /// Oldest first.
    pub(crate) closed: Vec<Lot>,
}

impl OpenLot {
    /// Opens a lot with this block, unless one is open. `key` is at the block's period.
    pub(crate) fn take_in(
        &mut self,
        header: &Header,
        key: &BlockKey,
        pool: Pool,
        platform: &mut impl Platform,
    ) -> Result<(), Refusal> {
        if self.opening.is_none() {
            platform.fill_random(&mut *self.seed)?;
            let draw = Draw { key: SecretKey::from_seed(&self.seed).public(), pool };
            let opening = Opening { fleet: header.fleet, node: header.node.clone(), first: header.number, draw };
            self.opening = Some(Box::new(BlockSigned::new(opening, key)));
        }
        Ok(())
    }

    pub(crate) fn first_block(&self) -> Option<u64> {
        self.opening.as_ref().map(|opening| opening.unchecked().first)
    }

    /// Signing is deterministic. So if a crash brings back the state in which the lot is open, the start closes it
    /// in the very same way, and a closing needs no write of its own.
    pub(crate) fn ending_with(&self, last: &Header) -> Option<Lot> {
        let opening = *self.opening.clone()?;
        let closing = Closing { opening: opening.unchecked().digest(), last: last.id() };
        Some(Lot { opening, closing: Signed::new(closing, &SecretKey::from_seed(&self.seed)) })
    }

    pub(crate) fn erase(&mut self) {
        self.seed.zeroize();
        self.opening = None;
    }
}

impl Lots {
    pub(crate) fn add(&mut self, lot: Option<Lot>) {
        self.closed.extend(lot.filter(|lot| self.closed.last() != Some(lot)));
        self.closed.drain(..self.closed.len().saturating_sub(MAX_CLOSED_LOTS));
    }
}
