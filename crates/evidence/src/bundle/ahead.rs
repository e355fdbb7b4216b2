//! The costly checks of an entry, which depend on no other entry and so can be made ahead, on any thread.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;

use super::Entry;
use crate::Fleet;
use crate::block::{Block, VerifiedBlock};
use crate::block_key::ChainCache;
use crate::encoding::{decode, decode_versioned};

/// From [`super::Verifier::prechecker`].
pub struct Prechecker {
    pub(super) fleet: Arc<Fleet>,
    pub(super) cache: ChainCache,
}

/// An encoded entry, and what has been found true of it. A failure is not kept: the verifier finds it again in turn.
pub struct Prechecked {
    pub(super) encoded: Vec<u8>,
    pub(super) found: Option<(Arc<Fleet>, Found)>,
}

pub(super) enum Found {
    Block(Box<VerifiedBlock>),
    ReceiptIsSigned,
}

impl Prechecker {
    pub fn check(&mut self, encoded: Vec<u8>) -> Prechecked {
        let found = match decode(&encoded) {
            Ok(Entry::Block(bytes)) => self.verify(bytes).map(|block| Found::Block(Box::new(block))),
            Ok(Entry::Receipt(receipt)) => receipt.verify(&self.fleet).ok().map(|_| Found::ReceiptIsSigned),
            _ => None,
        };
        Prechecked { encoded, found: found.map(|found| (Arc::clone(&self.fleet), found)) }
    }

    fn verify(&mut self, bytes: &[u8]) -> Option<VerifiedBlock> {
        let claimed = decode_versioned::<Block<'_>>(bytes).ok()?.header;
        let header = claimed.unchecked();
        VerifiedBlock::verify(bytes, &header.node, header.number, &self.fleet, &mut self.cache).ok()
    }
}

impl Prechecked {
    pub fn size(&self) -> usize {
        self.encoded.len()
    }
}

impl From<Vec<u8>> for Prechecked {
    fn from(encoded: Vec<u8>) -> Self {
        Self { encoded, found: None }
    }
}
