//! The statements that an audit is made of.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::block_key::ChainCache;
use crate::encoding::Version;
use crate::header::{BlockId, Header, SignedHeader};
use crate::lot::{Draw, Pool};
use crate::{
    BlockSigned, BlockStatement, Digest, Error, Fleet, Name, NodeId, NodeStatement, PeriodStatement, Signed, Span,
    Statement, Timestamp, Verified,
};

/// The most blocks that one response may offer.
pub const MAX_PAGE_BLOCKS: usize = 256;
const WITNESSES: usize = 3;

/// Asks the target for its head, and for whichever blocks its enclave finds due.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Challenge {
    pub fleet: Digest,
    pub auditor: NodeId,
    pub target: NodeId,
    pub nonce: [u8; 16],
    /// The target's highest header that the auditor knows. Nobody can guess a header's hash, so this proves that the
    /// header is older than any response to this challenge.
    pub known: Option<BlockId>,
}

impl Challenge {
    /// Who tries again if this challenge goes unanswered: up to three other auditors.
    ///
    /// Under lots they are drawn once for each log, so that an accuser cannot try nonces until its friends come up.
    pub fn witnesses<'a>(&'a self, fleet: &'a Fleet) -> Vec<&'a Name> {
        let draw = fleet.generation(&self.target).map(|keys| Draw { key: keys.block_key, pool: Pool::default() });
        match draw.and_then(|draw| fleet.ranks(&self.target, draw)) {
            Some(ranks) => {
                ranks.map(|node| &node.name).filter(|name| **name != self.auditor.name).take(WITNESSES).collect()
            }
            None => self.witnesses_by_hash(fleet),
        }
    }

    /// As members of release 0.1 choose them, for every log.
    pub fn witnesses_by_hash<'a>(&self, fleet: &'a Fleet) -> Vec<&'a Name> {
        let mut candidates: Vec<&Name> =
            fleet.auditors_of(&self.target.name).filter(|name| **name != self.auditor.name).collect();
        let digest = self.digest();
        let (draws, _) = digest.0.as_chunks();
        let pick = |draw: &[u8; 8]| {
            let index = u64::from_be_bytes(*draw).checked_rem(candidates.len() as u64)?;
            Some(candidates.remove(index as usize))
        };
        draws.iter().take(WITNESSES).map_while(pick).collect()
    }
}

pub type SignedHead = BlockSigned<Head>;

/// "This header is my latest." It is signed with the next block's key, which is erased when that block is
/// committed, so nobody can later sign a head that cuts that block off.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub header: Header,
    /// The running boot and a count within it, so that an old head cannot pass for a sign of life.
    pub serial: (u64, u64),
    pub time: Timestamp,
    /// Every block up to this one has `r` receipts.
    pub watermark: u64,
    /// Records that the enclave has taken and that no durable block holds yet.
    pub pending: u64,
    /// The digest of the challenge, or of a reader's nonce.
    pub challenge: Digest,
    /// The digest of the [`Offer`] that comes with it.
    pub offer: Digest,
}

impl Head {
    /// Whether it is `node`'s answer to the reader or collector who sent `nonce`.
    pub fn answers(&self, node: &NodeId, nonce: &[u8; 16]) -> bool {
        self.challenge == Self::nonce_digest(nonce) && self.header.node == *node
    }

    /// What stands for the challenge in a head that a reader or collector asks for.
    pub fn nonce_digest(nonce: &[u8; 16]) -> Digest {
        Digest::tagged("custos/nonce", nonce)
    }
}

impl BlockStatement for Head {
    fn header(&self) -> &Header {
        &self.header
    }
}

impl PeriodStatement for Head {
    fn period(&self) -> u64 {
        self.header.number.saturating_add(1)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Offer {
    Nothing,
    /// The transfer digest of each block that follows the response.
    Blocks {
        first: u64,
        digests: Vec<Digest>,
    },
    /// These blocks are due, and the host cannot produce them.
    Lost {
        blocks: Span,
        loss: Loss,
    },
}

impl Offer {
    pub fn span(&self) -> Option<Span> {
        match self {
            Self::Nothing => None,
            Self::Blocks { first, digests } => {
                Span::new(*first, first.saturating_add(digests.len() as u64).saturating_sub(1))
            }
            Self::Lost { blocks, .. } => Some(*blocks),
        }
    }

    /// Whether it keeps to the page limit and ends at or below block `head`.
    pub fn fits_below(&self, head: u64) -> bool {
        match self {
            Self::Nothing => true,
            Self::Blocks { digests, .. } if digests.len() > MAX_PAGE_BLOCKS => false,
            _ => self.span().is_some_and(|span| span.last() <= head),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loss {
    Gone,
    Damaged,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Response {
    pub head: SignedHead,
    pub offer: Offer,
}

impl Response {
    pub fn verify(&self, fleet: &Fleet, cache: &mut ChainCache) -> Result<&Head, Error> {
        let head = self.head.verify(fleet, cache)?;
        if head.offer != self.offer.digest() || !self.offer.fits_below(head.header.number) {
            return Err(Error::invalid("its offer is not the one that its head signs"));
        }
        Ok(head)
    }

    /// The head, and the offer that it signs.
    pub fn verified(self, fleet: &Fleet, cache: &mut ChainCache) -> Result<(Verified<SignedHead>, Offer), Error> {
        self.verify(fleet, cache)?;
        Ok((Verified(self.head), self.offer))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    pub fleet: Digest,
    pub auditor: NodeId,
    pub origin: NodeId,
    /// The boot nonce in the head that came with the blocks, so that it cannot count for others after a rollback.
    pub origin_boot: [u8; 16],
    pub blocks: Span,
    pub custody: Custody,
    /// By the auditor's clock.
    pub time: Timestamp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Custody {
    /// The blocks were verified and are stored. They follow the header `before` and end with the header `last`.
    Held { before: Digest, last: Digest },
    /// The origin declared the blocks lost or vouched for bad ones, and the auditor has stored that finding.
    LossNoted,
}

impl Receipt {
    /// Whether it is for held blocks that end with `header`.
    pub fn ends_with(&self, header: &Header) -> bool {
        (&self.origin, self.blocks.last()) == (&header.node, header.number)
            && matches!(self.custody, Custody::Held { last, .. } if last == header.digest())
    }
}

/// A Logger's request to be audited now.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Invitation {
    pub fleet: Digest,
    pub node: NodeId,
    /// The block that should not wait.
    pub block: u64,
    pub auditors: Vec<Name>,
}

/// A header that its node has signed, either for itself or as its head.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sighting {
    Header(SignedHeader),
    Head(SignedHead),
}

impl Sighting {
    pub fn verify(&self, fleet: &Fleet, cache: &mut ChainCache) -> Result<&Header, Error> {
        match self {
            Self::Header(header) => header.verify(fleet, cache),
            Self::Head(head) => head.verify(fleet, cache).map(|head| &head.header),
        }
    }

    pub fn verified(self, fleet: &Fleet, cache: &mut ChainCache) -> Result<Verified<Self>, Error> {
        self.verify(fleet, cache)?;
        Ok(Verified(self))
    }

    /// Whether this is a later word than `known` that the same header is the last.
    pub fn renews(&self, known: &Self) -> bool {
        let serial = |sighting: &Self| match sighting {
            Self::Header(_) => None,
            Self::Head(head) => Some(head.unchecked().serial),
        };
        self.unchecked() == known.unchecked() && serial(self) > serial(known)
    }

    pub fn unchecked(&self) -> &Header {
        match self {
            Self::Header(header) => header.unchecked(),
            Self::Head(head) => &head.unchecked().header,
        }
    }
}

/// A signed challenge that its auditor says went unanswered.
pub type Accusation = Signed<Challenge>;

impl Statement for Head {
    const TAG: &'static str = "custos/head";
    type Version = Version<1>;
}

impl Statement for Offer {
    const TAG: &'static str = "custos/offer";
    type Version = Version<1>;
}

macro_rules! node_statement {
    ($type:ty, $tag:literal, $signer:ident) => {
        impl Statement for $type {
            const TAG: &'static str = $tag;
            type Version = Version<1>;
        }

        impl NodeStatement for $type {
            fn fleet(&self) -> &Digest {
                &self.fleet
            }

            fn signer(&self) -> &NodeId {
                &self.$signer
            }
        }
    };
}
node_statement!(Challenge, "custos/challenge", auditor);
node_statement!(Receipt, "custos/receipt", auditor);
node_statement!(Invitation, "custos/invitation", node);
