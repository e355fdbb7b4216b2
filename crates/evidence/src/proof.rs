//! One record with all that it takes to verify it, and nothing of any other record.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::audit::Receipt;
use crate::block::VerifiedBlock;
use crate::block_key::ChainCache;
use crate::body::{self, MAX_RECORD_BYTES, Salt, Salts};
use crate::encoding::{Version, decode_versioned, encode};
use crate::header::{Header, SignedHeader};
use crate::key_list::Keys;
use crate::merkle::{inclusion_path, root_from_path};
use crate::roster::{Backend, MAX_ROSTER_BYTES};
use crate::{Digest, Error, Name, Signed, Statement, Timestamp};

pub const MAGIC: &[u8; 13] = b"custos-proof\n";
pub const MAX_PROOF_BYTES: usize = MAX_ROSTER_BYTES + MAX_RECORD_BYTES + (64 << 10);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proof {
    version: Version<1>,
    keys: Keys,
    pub inclusion: Inclusion,
    /// The headers that follow, as far as the last receipt.
    later: Vec<Header>,
    /// Each ends with the record's block or one of the later ones.
    pub receipts: Vec<Signed<Receipt>>,
}

/// A record and its place in a block.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inclusion {
    pub header: SignedHeader,
    pub source: Name,
    pub number: u64,
    pub time: Timestamp,
    #[serde(with = "serde_bytes")]
    pub record: Vec<u8>,
    salt: Salt,
    index: u64,
    path: Vec<Digest>,
}

/// What the roster says of the node.
#[derive(Debug, Clone, Copy)]
pub struct Provenance {
    pub backend: Backend,
    pub is_by_delegate: bool,
}

impl Inclusion {
    /// `None` if the block has no such record.
    pub fn find(block: &VerifiedBlock, source: &Name, number: u64) -> Result<Option<Self>, Error> {
        let body = block.body()?;
        let (salt_key, runs) = body::parse(&body)?;
        let (mut salts, mut leaves, mut found) = (Salts::new(salt_key), Vec::new(), None);
        for run in runs {
            let run = run?;
            for (its_number, record) in (run.first_number..).zip(run.records()) {
                let salt = salts.draw();
                if (&run.source, its_number) == (source, number) {
                    found = Some((salt, leaves.len(), run.time, record.to_vec()));
                }
                leaves.push(body::record_hash(&salt, &run.source, its_number, run.time, record));
            }
        }
        Ok(found.and_then(|(salt, index, time, record)| {
            let (header, path) = (block.signed_header().clone(), inclusion_path(&leaves, index)?);
            Some(Self { header, source: source.clone(), number, time, record, salt, index: index as u64, path })
        }))
    }
}

impl Proof {
    pub fn new(keys: Keys, inclusion: Inclusion, later: Vec<Header>, receipts: Vec<Signed<Receipt>>) -> Self {
        Self { version: Version, keys, inclusion, later, receipts }
    }

    /// Nobody witnessed the record, or it was found unsigned after a crash.
    pub fn has_caveats(&self) -> bool {
        self.receipts.is_empty() || self.inclusion.header.unchecked().flags.has(crate::header::Flags::RECOVERED)
    }

    pub fn encode(&self) -> Vec<u8> {
        [MAGIC.as_slice(), &encode(self)].concat()
    }

    pub fn open(file: &[u8], fleet_id: &Digest) -> Result<(Self, Provenance), Error> {
        if file.len() > MAX_PROOF_BYTES {
            return Err(Error::TooLarge(MAX_PROOF_BYTES));
        }
        let proof: Self =
            decode_versioned(file.strip_prefix(MAGIC).ok_or_else(|| Error::invalid("it is not a Custos proof"))?)?;
        let (fleet, Inclusion { header, source, number, time, record, salt, index, path }) =
            (proof.keys.open(fleet_id)?, &proof.inclusion);
        let header = header.verify(&fleet, &mut ChainCache::default())?;
        let leaf = body::record_hash(salt, source, *number, *time, record);
        if root_from_path(leaf, *index, header.body.records, path) != Some(header.body.root) {
            return Err(Error::invalid("its record is not in the block that the node signed"));
        }
        let chain: Vec<&Header> = [header].into_iter().chain(&proof.later).collect();
        let follows = |pair: &[&Header]| pair[1].previous == pair[0].digest();
        let mut reach = 0;
        for receipt in &proof.receipts {
            let receipt = receipt.verify(&fleet)?;
            let place = receipt.blocks.last().checked_sub(header.number).and_then(|place| usize::try_from(place).ok());
            let end = place.filter(|place| chain.get(*place).is_some_and(|end| receipt.ends_with(end)));
            let end = end.filter(|_| receipt.origin == header.node && receipt.auditor.name != header.node.name);
            reach = reach.max(end.ok_or_else(|| Error::invalid("a receipt in it is not for this block"))?);
        }
        // A header past the last receipt would be covered by no signature.
        if !chain.windows(2).all(follows) || reach != proof.later.len() {
            return Err(Error::invalid("its headers do not lead from the block to its receipts"));
        }
        let backend = fleet.generation_in(fleet_id, &header.node)?.backend;
        let is_by_delegate = fleet.is_by_delegate(&header.node.name);
        Ok((proof, Provenance { backend, is_by_delegate }))
    }
}
