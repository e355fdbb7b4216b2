//! Block headers, and when two of them cannot belong to one log.

use serde::{Deserialize, Serialize};

use crate::body::{MAX_BODY_BYTES, Summary};
use crate::encoding::Version;
use crate::{BlockSigned, BlockStatement, Digest, Error, NodeId, PeriodStatement, Statement};

pub type SignedHeader = BlockSigned<Header>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    pub fleet: Digest,
    pub node: NodeId,
    pub boot: Boot,
    /// From 1. It is also the period of the key that signs the header.
    pub number: u64,
    pub flags: Flags,
    /// The digest of the header before, or zeros in block 1.
    pub previous: Digest,
    pub body: Summary,
}

impl Header {
    pub fn id(&self) -> BlockId {
        BlockId { number: self.number, hash: self.digest() }
    }

    /// Whether it is a start block or a stop block.
    pub fn is_milestone(&self) -> bool {
        self.number == self.boot.first_block || self.flags.has(Flags::STOP)
    }

    pub fn is_encrypted(&self) -> bool {
        self.flags.has(Flags::ENCRYPTED)
    }

    /// True only if no honest Logger could have signed both, however often it crashed.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        if (&self.fleet, &self.node) != (&other.fleet, &other.node) {
            return false;
        }
        let (low, high) = if self.number <= other.number { (self, other) } else { (other, self) };
        let breaks_chain = match high.number - low.number {
            0 => low != high,
            1 => high.previous != low.digest(),
            _ => false,
        };
        let is_later_boot = high.boot.number > low.boot.number && high.boot.first_block > low.number;
        breaks_chain || !(high.boot == low.boot || is_later_boot)
    }

    pub(crate) fn check_limits(&self) -> Result<(), Error> {
        if self.body.length > MAX_BODY_BYTES as u64 {
            return Err(Error::TooLarge(MAX_BODY_BYTES));
        }
        if !(1..=self.number).contains(&self.boot.first_block) || !(1..=self.body.length).contains(&self.body.records) {
            return Err(Error::Malformed);
        }
        Ok(())
    }
}

impl Statement for Header {
    const TAG: &'static str = "custos/header";
    type Version = Version<1>;
}

impl BlockStatement for Header {
    fn header(&self) -> &Header {
        self
    }
}

impl PeriodStatement for Header {
    fn period(&self) -> u64 {
        self.number
    }
}

/// One run of a Logger. Every header repeats it, so a rollback shows even between headers that are far apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Boot {
    pub number: u64,
    /// The number of this boot's start block.
    pub first_block: u64,
    pub nonce: [u8; 16],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockId {
    pub number: u64,
    pub hash: Digest,
}

/// Bits that a reader does not know are signed like the others, and ignored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flags(u32);

impl Flags {
    pub const NONE: Self = Self(0);
    /// A start block whose state no shutdown had sealed.
    pub const UNCLEAN: Self = Self(1);
    /// Holds records that were found unsigned after a crash. They rest on the host's word only.
    pub const RECOVERED: Self = Self(1 << 1);
    /// The last block before a clean shutdown.
    pub const STOP: Self = Self(1 << 2);
    /// Holds the node's own word that a source lost records before they could be sealed.
    pub const DROPPED: Self = Self(1 << 3);
    /// A stop block after which the generation never starts again.
    pub const CLOSED: Self = Self(1 << 4);
    /// Holds the node's own word that lines which it had sealed were changed in a file that it follows.
    pub const REWRITTEN: Self = Self(1 << 5);
    /// It is stored and sent encrypted. A reader's plain form of it keeps the flag.
    pub const ENCRYPTED: Self = Self(1 << 6);

    pub fn has(self, flag: Self) -> bool {
        self.0 & flag.0 != 0
    }

    #[must_use]
    pub fn with(self, flag: Self, wanted: bool) -> Self {
        if wanted { Self(self.0 | flag.0) } else { self }
    }
}
