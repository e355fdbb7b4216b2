//! A receipt is for one unbroken chain of blocks, whether they came in an audit or in a repair.

use custos_evidence::audit::{Custody, Sighting};
use custos_evidence::finding::Finding;
use custos_evidence::header::SignedHeader;
use custos_evidence::stored::IntactBlock;
use custos_evidence::{Digest, Span, Statement, Verified};

#[derive(Debug, Clone)]
pub struct Chain {
    first: u64,
    ends: Option<Ends>,
}

#[derive(Debug, Clone)]
struct Ends {
    /// What the first block follows.
    before: Digest,
    last: Verified<SignedHeader>,
}

/// What a receipt for a chain says.
pub struct Held<'a> {
    pub blocks: Span,
    pub custody: Custody,
    pub last: &'a Verified<SignedHeader>,
}

impl Chain {
    pub fn beginning_at(first: u64) -> Self {
        Self { first, ends: None }
    }

    pub fn next_number(&self) -> u64 {
        self.ends.as_ref().map_or(self.first, |ends| ends.last.number + 1)
    }

    /// A receipt is for plain blocks or for encrypted ones, so its last header tells the collectors which.
    pub fn is_of_a_kind_with(&self, block: &IntactBlock<'_>) -> bool {
        self.ends.as_ref().is_none_or(|ends| ends.last.is_encrypted() == block.header().is_encrypted())
    }

    /// `block` has the next number. If it does not follow the last one, this gives the proof of the fork.
    pub fn extend(&mut self, block: &IntactBlock<'_>) -> Result<(), Box<Finding>> {
        let header = block.verified_header().clone();
        match &mut self.ends {
            None => self.ends = Some(Ends { before: header.previous, last: header }),
            Some(Ends { last, .. }) if last.conflicts_with(&header) => {
                let [last, header] = [last.signed().clone(), header.into_signed()].map(Sighting::Header);
                return Err(Box::new(Finding::Conflict(last, header)));
            }
            Some(Ends { last, .. }) => *last = header,
        }
        Ok(())
    }

    /// `None` while it has no block.
    pub fn held(&self) -> Option<Held<'_>> {
        let Ends { before, last } = self.ends.as_ref()?;
        let custody = Custody::Held { before: *before, last: last.digest() };
        Some(Held { blocks: Span::new(self.first, last.number)?, custody, last })
    }
}
