//! The signatures on a batch's receipts and heads. They are most of a collector's work, and need no report, so any
//! number of threads can check them.

use std::collections::BTreeMap;

use custos_evidence::audit::{Accusation, Receipt, SignedHead};
use custos_evidence::block_key::ChainCache;
use custos_evidence::encoding::encoded_size;
use custos_evidence::finding::Finding;
use custos_evidence::header::SignedHeader;
use custos_evidence::note::{Cursor, Note};
use custos_evidence::retention::Expiry;
use custos_evidence::{Error, Fleet, Name, Signed};
use custos_protocol::wire::{MAX_OBSERVATIONS, NOTES_BYTES, NoteBatch, Observation};

/// Lends the cache for one origin's signatures.
pub trait Caches {
    fn lend<T>(&mut self, origin: &Name, work: impl FnOnce(&mut ChainCache) -> T) -> T;
}

/// It counts only under the roster that it was vetted with.
pub struct VettedBatch {
    pub(crate) from: Cursor,
    pub(crate) to: Cursor,
    pub(crate) is_last: bool,
    pub(crate) notes: Vec<Result<VettedNote, Error>>,
    pub(crate) observations: Vec<Result<VettedObservation, Error>>,
}

/// Only a receipt has been verified. The report checks the rare kinds itself.
pub(crate) enum VettedNote {
    Receipt(VettedReceipt),
    Finding(Box<Finding>),
    Expiry(Expiry),
}

/// Only a head has been verified.
pub(crate) enum VettedObservation {
    Head(SignedHead),
    Milestone(SignedHeader),
    Silence(Accusation),
}

pub(crate) struct VettedReceipt {
    pub(crate) receipt: Receipt,
    /// The header that it ends with, unless a verified head in the same batch states that very header.
    pub(crate) last: Option<SignedHeader>,
}

impl Caches for ChainCache {
    fn lend<T>(&mut self, _: &Name, work: impl FnOnce(&mut ChainCache) -> T) -> T {
        work(self)
    }
}

impl VettedBatch {
    pub fn of(batch: NoteBatch, fleet: &Fleet, caches: &mut impl Caches) -> Self {
        let NoteBatch { from, to, notes, observations } = batch;
        let (is_last, mut stated) = (encoded_size(&notes) < NOTES_BYTES, BTreeMap::new());
        let vet = |observation| match observation {
            Observation::Head(head) => {
                let header = &head.unchecked().header;
                caches.lend(&header.node.name, |cache| head.verify(fleet, cache).map(drop))?;
                stated.insert((header.node.name.clone(), header.number), header.clone());
                Ok(VettedObservation::Head(head))
            }
            Observation::Milestone(header) => Ok(VettedObservation::Milestone(header)),
            Observation::Silence(accusation) => Ok(VettedObservation::Silence(accusation)),
        };
        let observations = observations.into_iter().take(MAX_OBSERVATIONS).map(vet).collect();
        let vet = |note| match note {
            Note::Receipt { receipt, last } => {
                let header = last.unchecked();
                // A finding has to stand alone, so a header that admits to one needs its own signature.
                let is_stated = stated.get(&(header.node.name.clone(), header.number)) == Some(header)
                    && Finding::admitted_by(&last).next().is_none();
                VettedReceipt::of(&receipt, last, is_stated, fleet, caches).map(VettedNote::Receipt)
            }
            Note::Finding(finding) => Ok(VettedNote::Finding(Box::new(finding))),
            Note::Expiry(expiry) => Ok(VettedNote::Expiry(expiry)),
        };
        Self { from, to, is_last, notes: notes.into_iter().map(vet).collect(), observations }
    }
}

impl VettedReceipt {
    pub(crate) fn of(
        receipt: &Signed<Receipt>,
        last: SignedHeader,
        is_stated: bool,
        fleet: &Fleet,
        caches: &mut impl Caches,
    ) -> Result<Self, Error> {
        let receipt = receipt.verify(fleet)?.clone();
        if !receipt.ends_with(last.unchecked()) {
            return Err(implausible());
        }
        if !is_stated {
            caches.lend(&receipt.origin.name, |cache| last.verify(fleet, cache).map(drop))?;
        }
        Ok(Self { receipt, last: (!is_stated).then_some(last) })
    }
}

pub(crate) fn implausible() -> Error {
    Error::Invalid("no audit by its sender could have given this receipt".into())
}
