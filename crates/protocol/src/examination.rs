use std::sync::Arc;

use custos_evidence::audit::{Challenge, Custody, Head, Offer, Response, Sighting};
use custos_evidence::block::{RecentBlocks, VerifiedBlock, transfer_digest};
use custos_evidence::block_key::ChainCache;
use custos_evidence::finding::{Finding, is_tampering};
use custos_evidence::header::SignedHeader;
use custos_evidence::{Digest, Error, Fleet, Span, Statement};

/// An auditor's checks on one response and the page of blocks that follows it.
///
/// [`Examination::open`] it, pass each block to [`Examination::check_block`] until one fails, and then sign for what
/// [`Examination::held`] gives.
#[derive(Debug)]
pub struct Examination {
    response: Response,
    /// What the first good block follows, and the last good block's header.
    good: Option<(Digest, SignedHeader)>,
    recent: Option<Arc<RecentBlocks>>,
}

#[derive(Debug)]
pub enum BlockFault {
    /// Nothing can be held against the target: these are not the bytes that it vouched for, or they are in a format
    /// that this release cannot judge.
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
        let head = response.verify(fleet, cache)?;
        if head.challenge != challenge.digest() || head.header.node != challenge.target {
            return Err(Error::Invalid("it answers another challenge".into()));
        }
        Ok(Self { response, good: None, recent: None })
    }

    pub fn response(&self) -> &Response {
        &self.response
    }

    pub fn head(&self) -> &Head {
        self.response.head.unchecked()
    }

    /// The proof of a rollback, if the head lies below the header that `challenge` quoted.
    pub fn regression(&self, challenge: &Challenge, quoted: &Sighting) -> Option<Finding> {
        (self.head().header.number < quoted.unchecked().number).then(|| Finding::Regression {
            quoted: quoted.clone(),
            challenge: challenge.clone(),
            head: self.response.head.clone(),
        })
    }

    /// How many blocks follow the response.
    pub fn block_count(&self) -> usize {
        match &self.response.offer {
            Offer::Blocks { digests, .. } => digests.len(),
            _ => 0,
        }
    }

    /// Shares what has been checked with the auditor's other examinations.
    pub fn share(&mut self, recent: &Arc<RecentBlocks>) {
        self.recent = Some(Arc::clone(recent));
    }

    /// The number of the block that [`Examination::check_block`] expects.
    pub fn next_number(&self) -> u64 {
        let first = self.response.offer.span().map_or(0, Span::first);
        self.good.as_ref().map_or(first, |(_, last)| last.unchecked().number + 1)
    }

    pub fn check_block(
        &mut self,
        bytes: &[u8],
        fleet: &Fleet,
        cache: &mut ChainCache,
    ) -> Result<VerifiedBlock, BlockFault> {
        let number = self.next_number();
        let vouched = match &self.response.offer {
            Offer::Blocks { first, digests } => digests.get((number - first) as usize),
            _ => None,
        };
        if vouched != Some(&transfer_digest(bytes)) {
            return Err(BlockFault::Unproven(Error::Invalid("it is not the block that the response named".into())));
        }
        let (origin, recent) = (&self.head().header.node, self.recent.as_deref());
        let block = match VerifiedBlock::verify_with(bytes, origin, number, fleet, cache, recent) {
            Ok(block) => block,
            Err(error) if is_tampering(&error) => {
                let finding = Finding::BadBlock { response: self.response.clone(), number, bytes: bytes.to_vec() };
                return Err(BlockFault::Tampered(Box::new(finding)));
            }
            Err(error) => return Err(BlockFault::Unproven(error)),
        };
        let header = block.signed_header().clone();
        match &mut self.good {
            None => self.good = Some((block.header().previous, header)),
            Some((_, last)) if last.unchecked().conflicts_with(block.header()) => {
                let finding = Finding::Conflict(Sighting::Header(last.clone()), Sighting::Header(header));
                return Err(BlockFault::Fork(Box::new(finding)));
            }
            Some((_, last)) => *last = header,
        }
        Ok(block)
    }

    /// The good blocks so far, and the last one's header.
    pub fn held(&self) -> Option<(Span, Custody, &SignedHeader)> {
        let (before, last) = self.good.as_ref()?;
        let blocks = Span::new(self.response.offer.span()?.first(), last.unchecked().number)?;
        Some((blocks, Custody::Held { before: *before, last: last.unchecked().digest() }, last))
    }
}
