//! Opening an archive, and reading its indexes and the parts that they point to.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, ensure};
use custos_evidence::encoding::{decode, decode_versioned};
use custos_evidence::{Digest, Fleet, PublicKey, Signed};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::format::{INDEX_PREFIX, Index, Membership, Pack, Place, index_key, pack_key, run_of};
use crate::store::Store;

/// So many of the highest indexes may be damaged or planted.
const NEWEST_TRIED: usize = 64;

pub struct Archive {
    pub(crate) store: Arc<Store>,
    /// `None` while no run has been written.
    pub latest: Option<Run>,
    /// Higher numbers under which there is no valid index.
    pub unusable: Vec<u64>,
    /// `None` until the caller or an index has named it.
    fleet: Option<Digest>,
    /// The keys that a roster of this fleet has listed as a reader's.
    signers: Mutex<BTreeSet<PublicKey>>,
}

/// An index that one of the fleet's readers has signed.
pub struct Run {
    signed: Signed<Index>,
    /// The SHA-256 of the object.
    pub digest: Digest,
}

impl Run {
    pub(crate) fn new(signed: Signed<Index>, encoded: &[u8]) -> Self {
        Self { signed, digest: Digest::of(&[encoded]) }
    }

    pub fn index(&self) -> &Index {
        self.signed.unchecked()
    }
}

impl Archive {
    /// With no `fleet_id`, it may be any fleet's. With a `roster`, it opens even if its own copy of that is lost.
    pub fn open(store: Arc<Store>, fleet_id: Option<Digest>, roster: Option<&Fleet>) -> Result<Self> {
        let archive = Self::open_however_damaged(store, fleet_id, roster)?;
        ensure!(
            archive.latest.is_some() || archive.unusable.is_empty(),
            "no index in {} is signed by a reader of this fleet; is it another fleet's archive, or a later release's?",
            archive.store.address
        );
        Ok(archive)
    }

    /// The same, even if none of its indexes is valid.
    pub fn open_however_damaged(store: Arc<Store>, fleet_id: Option<Digest>, roster: Option<&Fleet>) -> Result<Self> {
        let signers = Mutex::new(roster.into_iter().flat_map(readers).collect());
        let mut archive = Self { store, latest: None, unusable: Vec::new(), fleet: fleet_id, signers };
        let mut highest = BTreeSet::new();
        archive.store.objects.list(INDEX_PREFIX, &mut |listed| {
            highest.extend(run_of(&listed.key));
            if highest.len() > NEWEST_TRIED {
                highest.pop_first();
            }
        })?;
        for number in highest.into_iter().rev() {
            if let Some(run) = archive.run(number)? {
                archive.fleet = Some(run.index().fleet);
                archive.latest = Some(run);
                return Ok(archive);
            }
            archive.unusable.push(number);
        }
        Ok(archive)
    }

    /// The oldest valid version of that index. `None` if there is none.
    pub fn run(&self, number: u64) -> Result<Option<Run>> {
        self.store.oldest(&index_key(number), |encoded, _| self.check(number, &encoded))
    }

    /// As the latest run has it. `None` if there is no run, or that part is lost.
    pub fn membership(&self) -> Result<Option<Membership>> {
        self.latest.as_ref().map_or(Ok(None), |run| self.membership_of(run.index()))
    }

    /// `None` if it is absent or changed.
    pub(crate) fn part<T: Serialize + DeserializeOwned>(&self, pack: &Pack, place: &Place) -> Result<Option<T>> {
        let range = u64::from(place.offset)..u64::from(place.offset) + u64::from(place.length);
        let bytes = self.store.get_pinned(&pack_key(&pack.digest), pack.version.as_deref(), Some(range))?;
        Ok(bytes.filter(|bytes| Digest::of(&[bytes]) == place.digest).and_then(|bytes| decode(&bytes).ok()))
    }

    fn membership_of(&self, index: &Index) -> Result<Option<Membership>> {
        self.part(&index.membership.pack, &index.membership.place)
    }

    fn check(&self, number: u64, encoded: &[u8]) -> Result<Option<Run>> {
        // A newer format is no error here, or one planted object could block the archive for good.
        let Ok(signed) = decode_versioned::<Signed<Index>>(encoded) else { return Ok(None) };
        let Ok(index) = signed.verify_with(&signed.unchecked().signer) else { return Ok(None) };
        if index.run != number || self.fleet.is_some_and(|fleet| fleet != index.fleet) {
            return Ok(None);
        }
        if !self.signers.lock().contains(&index.signer) {
            let roster = self.membership_of(index)?.and_then(|membership| membership.open(&index.fleet).ok());
            if !roster.is_some_and(|roster| readers(&roster.fleet).any(|key| key == index.signer)) {
                return Ok(None);
            }
            self.signers.lock().insert(index.signer);
        }
        Ok(Some(Run::new(signed, encoded)))
    }
}

/// Revoked ones too, or their runs would be lost with them. Each block is checked against its own node's key anyway.
fn readers(fleet: &Fleet) -> impl Iterator<Item = PublicKey> {
    fleet.roster().readers.iter().map(|reader| reader.key)
}
