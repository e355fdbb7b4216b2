//! What the archive's objects hold, and what they are called.

use std::collections::BTreeMap;

use custos_evidence::audit::Receipt;
use custos_evidence::encoding::Version;
use custos_evidence::finding::Finding;
use custos_evidence::pass::Pass;
use custos_evidence::{Digest, Error, NodeId, PublicKey, Signed, SignedRoster, Span, Statement, Timestamp, Window};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub(crate) const INDEX_PREFIX: &str = "index/";
pub(crate) const PACK_MAGIC: &[u8] = b"custos-pack\n\x01";
/// A pack ends with the part that brings it to this size.
pub(crate) const PACK_BYTES: usize = 64 << 20;
pub(crate) const MAX_OBJECT_BYTES: u64 = 128 << 20;
/// No index sums up more runs, so none grows with history.
const LONGEST_REACH: u64 = 1024;

/// One run.
#[derive(Debug, Serialize, Deserialize)]
pub struct Index {
    pub fleet: Digest,
    pub signer: PublicKey,
    /// From 1.
    pub run: u64,
    pub time: Timestamp,
    /// The SHA-256 of the index before, or zeros.
    pub previous: Digest,
    /// The same of its time stamp, if it has one.
    pub previous_stamp: Option<Digest>,
    pub packs: Vec<Pack>,
    pub membership: MembershipPlace,
    pub logs: BTreeMap<NodeId, Entry>,
    /// What the runs within its [`reach`] have, but for itself. So a search can pass over them.
    pub earlier: BTreeMap<NodeId, Extent>,
    /// What the archiver needs to go on. Nobody else reads it.
    pub progress: ByteBuf,
}

impl Statement for Index {
    const TAG: &'static str = "custos/archive-index";
    type Version = Version<1>;
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pack {
    /// Its SHA-256, which is also its name.
    pub digest: Digest,
    /// S3's. It still leads to the object when that is overwritten or behind a delete marker.
    pub version: Option<String>,
}

/// A part of a pack.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    /// Among the index's packs.
    pub pack: u32,
    pub offset: u32,
    pub length: u32,
    pub digest: Digest,
}

/// It may lie in an earlier run's pack.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MembershipPlace {
    pub pack: Pack,
    pub place: Place,
    pub written: Timestamp,
}

/// What one run has of one log.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Entry {
    pub chunks: Vec<(Stretch, Place)>,
    pub notes: Option<Place>,
}

/// Some blocks, and the earliest and the latest time that their node or their holders give them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stretch {
    pub blocks: Span,
    pub times: Window,
}

/// All that some runs have of one log. It may have holes.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Extent {
    pub stretch: Option<Stretch>,
    pub has_notes: bool,
}

/// Consecutive blocks of one log, with every receipt that covers any of them.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Chunk {
    pub blocks: Vec<ByteBuf>,
    pub receipts: Vec<Signed<Receipt>>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Notes {
    /// Of a host whose keys are not in the roster.
    pub pass: Option<Signed<Pass>>,
    pub findings: Vec<Finding>,
}

/// The files of a reader's folder that are no secret. The terms hold the keyring.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Membership {
    pub fleet_file: ByteBuf,
    pub roster: ByteBuf,
    pub terms: ByteBuf,
    pub replaced_terms: Vec<ByteBuf>,
}

impl Membership {
    pub fn open(&self, fleet: &Digest) -> Result<SignedRoster, Error> {
        let mut roster = SignedRoster::open(self.roster.to_vec(), fleet)?;
        if !self.terms.is_empty() {
            roster.set_terms(self.terms.to_vec())?;
        }
        Ok(roster)
    }
}

impl Stretch {
    #[must_use]
    pub fn hull(self, other: Self) -> Self {
        let times =
            Window { since: self.times.since.min(other.times.since), until: self.times.until.max(other.times.until) };
        Self { blocks: self.blocks.hull(other.blocks), times }
    }
}

impl Extent {
    pub(crate) fn add(&mut self, other: Self) {
        self.stretch = self.stretch.into_iter().chain(other.stretch).reduce(Stretch::hull);
        self.has_notes |= other.has_notes;
    }
}

impl Entry {
    pub(crate) fn extent(&self) -> Extent {
        let stretch = self.chunks.iter().map(|(stretch, _)| *stretch).reduce(Stretch::hull);
        Extent { stretch, has_notes: self.notes.is_some() }
    }
}

/// How many runs an index sums up, itself among them: the largest power of two that divides its number.
pub(crate) fn reach(run: u64) -> u64 {
    (1 << run.trailing_zeros().min(LONGEST_REACH.ilog2())).min(run)
}

/// The runs whose reaches cover those after `floor` and up to `top`, the newest first.
pub(crate) fn covering(floor: u64, top: u64) -> impl Iterator<Item = u64> {
    std::iter::successors(Some(top), |run| Some(run - reach(*run))).take_while(move |run| *run > floor)
}

pub(crate) fn index_key(run: u64) -> String {
    format!("{INDEX_PREFIX}{run:010}")
}

pub(crate) fn run_of(key: &str) -> Option<u64> {
    key.strip_prefix(INDEX_PREFIX)?.parse().ok().filter(|run| *run > 0 && index_key(*run) == key)
}

pub(crate) fn stamp_key(run: u64) -> String {
    format!("stamps/{run:010}.tsr")
}

pub(crate) fn pack_key(digest: &Digest) -> String {
    let name = digest.to_string();
    format!("packs/{}/{name}", &name[..2])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_indexes_cover_every_run_once() {
        for top in [1, 2, 7, 1024, 1025, 61_320] {
            let covered = covering(0, top).flat_map(|run| (run - reach(run) + 1..=run).rev());
            assert!(covered.eq((1..=top).rev()), "{top}");
            assert!(covering(0, top).count() as u64 <= top / LONGEST_REACH + 10);
        }
    }
}
