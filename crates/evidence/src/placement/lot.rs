//! A lot: a few consecutive blocks whose holders were fixed before the first was written.

use serde::{Deserialize, Serialize};

use crate::block_key::ChainCache;
use crate::encoding::Version;
use crate::header::BlockId;
use crate::{
    BlockSigned, Digest, Error, Fleet, Name, NodeId, PeriodStatement, PublicKey, Signed, Span, Statement, Verified,
};

/// The first so many seats of the terms. The default is the empty pool, which a node names until it knows any terms.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pool {
    pub seats: u32,
    /// Of those seats' names, so that later terms cannot put others there.
    pub digest: Digest,
}

impl Pool {
    pub(crate) fn with(&self, name: &Name) -> Self {
        let digest = Digest::tagged("custos/pool", &[&self.digest.0, name.as_str().as_bytes()].concat());
        Self { seats: self.seats.saturating_add(1), digest }
    }
}

/// All that a lot's holders follow from. Neither the lot's end nor anything signed later has a part in it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Draw {
    /// The lot's one-time key.
    pub key: PublicKey,
    pub pool: Pool,
}

/// The first block's period signs it, and the commit erases that period. So a block can be opened only once.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Opening {
    pub fleet: Digest,
    pub node: NodeId,
    pub first: u64,
    pub draw: Draw,
}

/// The one-time key signs it, and is erased. So a lot whose holders are known cannot take in later blocks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Closing {
    /// The opening's digest.
    pub opening: Digest,
    pub last: BlockId,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lot {
    pub opening: BlockSigned<Opening>,
    pub closing: Signed<Closing>,
}

impl Lot {
    pub fn verified(self, fleet: &Fleet, cache: &mut ChainCache) -> Result<Verified<Self>, Error> {
        let claimed = self.opening.unchecked();
        let generation = fleet.generation_in(&claimed.fleet, &claimed.node)?;
        let opening = self.opening.verify_with(&generation.block_key, cache)?;
        let closing = self.closing.verify_with(&opening.draw.key)?;
        if closing.opening != opening.digest() || self.blocks().is_none() {
            return Err(Error::invalid("its closing does not fit its opening"));
        }
        Ok(Verified(self))
    }

    pub fn origin(&self) -> &NodeId {
        &self.opening.unchecked().node
    }

    pub fn draw(&self) -> Draw {
        self.opening.unchecked().draw
    }

    pub fn last_block(&self) -> u64 {
        self.closing.unchecked().last.number
    }

    pub fn blocks(&self) -> Option<Span> {
        Span::new(self.opening.unchecked().first, self.last_block())
    }
}

impl Statement for Opening {
    const TAG: &'static str = "custos/opening";
    type Version = Version<1>;
}

impl PeriodStatement for Opening {
    fn period(&self) -> u64 {
        self.first
    }
}

impl Statement for Closing {
    const TAG: &'static str = "custos/closing";
    type Version = Version<1>;
}
