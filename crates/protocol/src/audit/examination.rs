//! An auditor's checks on one response and the page of blocks that follows it.

use custos_evidence::audit::{Challenge, Offer, Response, Sighting, SignedHead};
use custos_evidence::block::RecentBlocks;
use custos_evidence::block_key::ChainCache;
use custos_evidence::finding::{Finding, is_tampering};
use custos_evidence::stored::{IntactBlock, ReceivedBlock};
use custos_evidence::{Error, Fleet, Span, Statement, Verified};

use crate::replication::Chain;

/// [`Examination::open`] it, pass each block to [`Examination::check_block`] until one fails, and then sign for its
/// [`Examination::chain`].
#[derive(Debug)]
pub struct Examination {
    head: Verified<SignedHead>,
    offer: Offer,
    chain: Chain,
}

#[derive(Debug)]
pub enum BlockFault {
    /// Nothing can be held against the target: these are not the bytes that it vouched for, they are in a format
    /// that this release cannot judge, or they belong in the next page.
    Unproven(Error),
    Tampered(Box<Finding>),
    /// The block is valid, but does not follow the one before it.
    Fork(Box<Finding>),
}

impl Examination {
    /// Fails unless `response` is the target's own answer to this very challenge.
    pub fn open(
        challenge: &Challenge,
        response: Response,
        fleet: &Fleet,
        cache: &mut ChainCache,
    ) -> Result<Self, Error> {
        let (head, offer) = response.verified(fleet, cache)?;
        if head.challenge != challenge.digest() || head.header.node != challenge.target {
            return Err(Error::Invalid("it answers another challenge".into()));
        }
        let chain = Chain::beginning_at(offer.span().map_or(0, Span::first));
        Ok(Self { head, offer, chain })
    }

    pub fn head(&self) -> &Verified<SignedHead> {
        &self.head
    }

    pub fn offer(&self) -> &Offer {
        &self.offer
    }

    pub fn response(&self) -> Response {
        Response { head: self.head.signed().clone(), offer: self.offer.clone() }
    }

    /// The good blocks so far.
    pub fn chain(&self) -> &Chain {
        &self.chain
    }

    /// The proof of a rollback, if the head lies below the header that `challenge` quoted.
    pub fn regression(&self, challenge: &Challenge, quoted: &Verified<Sighting>) -> Option<Finding> {
        (self.head.header.number < quoted.number).then(|| Finding::Regression {
            quoted: quoted.signed().clone(),
            challenge: challenge.clone(),
            head: self.head.signed().clone(),
        })
    }

    /// How many blocks follow the response.
    pub fn block_count(&self) -> usize {
        match &self.offer {
            Offer::Blocks { digests, .. } => digests.len(),
            _ => 0,
        }
    }

    pub fn check_block<'a>(
        &mut self,
        bytes: &'a [u8],
        fleet: &Fleet,
        cache: &mut ChainCache,
        recent: Option<&RecentBlocks>,
    ) -> Result<IntactBlock<'a>, BlockFault> {
        let number = self.chain.next_number();
        let vouched = match &self.offer {
            Offer::Blocks { first, digests } => digests.get((number - first) as usize),
            _ => None,
        };
        let received = ReceivedBlock::hash(bytes);
        if vouched != Some(received.transfer_digest()) {
            return Err(BlockFault::Unproven(Error::Invalid("it is not the block that the response named".into())));
        }
        let block = match received.verify(&self.head.header.node, number, fleet, cache, recent) {
            Ok(block) => block,
            Err(error) if is_tampering(&error) => {
                let finding = Finding::BadBlock { response: self.response(), number, bytes: bytes.to_vec() };
                return Err(BlockFault::Tampered(Box::new(finding)));
            }
            Err(error) => return Err(BlockFault::Unproven(error)),
        };
        if !self.chain.is_of_a_kind_with(&block) {
            return Err(BlockFault::Unproven(Error::Invalid("it needs a receipt of its own".into())));
        }
        self.chain.extend(&block).map_err(BlockFault::Fork)?;
        Ok(block)
    }
}
