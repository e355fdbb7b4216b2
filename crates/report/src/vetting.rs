//! The signatures on a batch's receipts and heads. They are most of a collector's work, and need no report, so any
//! number of threads can check them.

use custos_evidence::audit::{Accusation, Receipt, SignedHead};
use custos_evidence::block_key::ChainCache;
use custos_evidence::encoding::encoded_size;
use custos_evidence::finding::Finding;
use custos_evidence::header::SignedHeader;
use custos_evidence::lot::Lot;
use custos_evidence::note::{Cursor, Note};
use custos_evidence::retention::Expiry;
use custos_evidence::{Error, Fleet, Name, Signed, Verified};
use custos_protocol::wire::{MAX_OBSERVATIONS, NoteBatch, Observation};

/// Lends the cache for one origin's signatures.
pub(crate) trait Caches {
    fn lend<T>(&mut self, origin: &Name, work: impl FnOnce(&mut ChainCache) -> T) -> T;
}

/// It counts only under the roster that it was vetted with.
pub(crate) struct VettedBatch {
    pub(crate) from: Cursor,
    pub(crate) to: Cursor,
    pub(crate) is_last: bool,
    pub(crate) notes: Vec<Result<VettedNote, Error>>,
    pub(crate) observations: Vec<Result<VettedObservation, Error>>,
}

/// The report checks the rare kinds itself, and a lot only the first time that it comes.
pub(crate) enum VettedNote {
    Receipt(VettedReceipt),
    Finding(Box<Finding>),
    Expiry(Expiry),
    Lot(Box<Lot>),
}

pub(crate) enum VettedObservation {
    Head(Verified<SignedHead>),
    Milestone(SignedHeader),
    Silence(Accusation),
}

pub(crate) struct VettedReceipt {
    pub(crate) receipt: Verified<Signed<Receipt>>,
    /// The header that it ends with. A head states that too, but only the block itself has the header's own signature.
    pub(crate) last: Verified<SignedHeader>,
}

impl Caches for ChainCache {
    fn lend<T>(&mut self, _: &Name, work: impl FnOnce(&mut ChainCache) -> T) -> T {
        work(self)
    }
}

impl VettedBatch {
    /// Notes of `full_bytes` or more are not the last that their sender has.
    pub(crate) fn of(batch: NoteBatch, full_bytes: usize, fleet: &Fleet, caches: &mut impl Caches) -> Self {
        let NoteBatch { from, to, notes, observations } = batch;
        let is_last = encoded_size(&notes) < full_bytes;
        let vet = |observation| match observation {
            Observation::Head(head) => {
                let origin = head.unchecked().header.node.name.clone();
                caches.lend(&origin, |cache| head.verified(fleet, cache)).map(VettedObservation::Head)
            }
            Observation::Milestone(header) => Ok(VettedObservation::Milestone(header)),
            Observation::Silence(accusation) => Ok(VettedObservation::Silence(accusation)),
        };
        let observations = observations.into_iter().take(MAX_OBSERVATIONS).map(vet).collect();
        let vet = |note| match note {
            Note::Receipt { receipt, last } => VettedReceipt::of(receipt, last, fleet, caches).map(VettedNote::Receipt),
            Note::Lot(lot) => Ok(VettedNote::Lot(Box::new(lot))),
            Note::Finding(finding) => Ok(VettedNote::Finding(Box::new(finding))),
            Note::Expiry(expiry) => Ok(VettedNote::Expiry(expiry)),
        };
        Self { from, to, is_last, notes: notes.into_iter().map(vet).collect(), observations }
    }
}

impl VettedReceipt {
    pub(crate) fn of(
        receipt: Signed<Receipt>,
        last: SignedHeader,
        fleet: &Fleet,
        caches: &mut impl Caches,
    ) -> Result<Self, Error> {
        let receipt = receipt.verified(fleet)?;
        if !receipt.ends_with(last.unchecked()) {
            return Err(implausible());
        }
        let last = caches.lend(&receipt.origin.name, |cache| last.verified(fleet, cache))?;
        Ok(Self { receipt, last })
    }
}

pub(crate) fn implausible() -> Error {
    Error::Invalid("no audit by its sender could have given this receipt".into())
}
