//! The forward-secure block key: Bellare and Miner's certification tree over Ed25519.
//!
//! Each inner key certifies its 64 children and is erased at once. Six levels give 2^36 periods, one for each block.
//! A wide tree keeps a signature at 640 bytes, for at most 25 KB of state. Siblings come from a one-way chain of
//! seeds, so what is kept yields this period's key and later ones, and no earlier one.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::{Digest, Error, PublicKey, SecretKey, Signature};

const LEVELS: usize = 6;
const BITS_PER_LEVEL: usize = 6;
const CHILDREN: u64 = 1 << BITS_PER_LEVEL;
pub const PERIODS: u64 = 1 << (LEVELS * BITS_PER_LEVEL);

type Seed = Zeroizing<[u8; 32]>;

/// The secret for one period and all that follow.
#[derive(Clone, Serialize, Deserialize)]
pub struct BlockKey {
    period: u64,
    levels: [Level; LEVELS],
    leaf: Seed,
}

impl BlockKey {
    /// Gives the key at period 0, and the public key under which every period verifies.
    pub fn generate(seed: &[u8; 32]) -> (Self, PublicKey) {
        let root = Zeroizing::new(*seed);
        let mut key = Self { period: 0, levels: core::array::from_fn(|_| Level::empty()), leaf: root.clone() };
        key.descend_from(0, root.clone(), &mut Groundwork::default());
        (key, signing_key(&root).public())
    }

    pub fn period(&self) -> u64 {
        self.period
    }

    /// The key for the next period, or `None` after the last one. Dropping `self` erases this period.
    pub fn next(&self) -> Option<Self> {
        self.next_with(&mut Groundwork::default())
    }

    /// The same key as [`BlockKey::next`] gives, with what `groundwork` has done for it.
    pub fn next_with(&self, groundwork: &mut Groundwork) -> Option<Self> {
        let depth = (0..LEVELS).rfind(|depth| later_siblings(self.period, *depth) > 0)?;
        let mut next = self.clone();
        next.period += 1;
        let child = next.levels[depth].step(later_siblings(next.period, depth));
        next.descend_from(depth + 1, child, groundwork);
        Some(next)
    }

    /// Does a small part of the work for the next 64 periods. Called once in each period, it spares the 64th a pause.
    pub fn prepare(&self, groundwork: &mut Groundwork) {
        let above = &self.levels[LEVELS - 2];
        if later_siblings(self.period, LEVELS - 2) > 0 {
            let parent = take_child(&mut above.later_seeds.clone());
            let first_position = (self.period / CHILDREN + 1) * CHILDREN;
            groundwork.children_of(&parent, LEVELS - 1, first_position).certify(1);
        }
    }

    /// Takes out the siblings' certificates, which are public, most of the key's size, and change once in 64 periods.
    pub fn detach_certificates(&mut self) -> Vec<u8> {
        let mut detached = Vec::with_capacity(LEVELS * (1 + CHILDREN as usize * size_of::<Signature>()));
        for level in &mut self.levels {
            detached.push(level.certificates.len() as u8);
            core::mem::take(&mut level.certificates).iter().for_each(|it| detached.extend_from_slice(&it.0));
        }
        detached
    }

    /// Undoes [`BlockKey::detach_certificates`].
    pub fn attach_certificates(&mut self, mut detached: &[u8]) -> Result<(), Error> {
        for level in &mut self.levels {
            let count = usize::from(*detached.split_off_first().ok_or(Error::Malformed)?);
            let certificates = detached.split_off(..count * size_of::<Signature>()).ok_or(Error::Malformed)?;
            level.certificates = certificates.as_chunks().0.iter().copied().map(Signature).collect();
        }
        Ok(())
    }

    /// For a statement that goes with a header of this period, whose signature has the certificates already.
    pub fn period_key(&self) -> SecretKey {
        signing_key(&self.leaf)
    }

    pub(crate) fn sign(&self, message: &[u8]) -> BlockSignature {
        BlockSignature {
            chain: core::array::from_fn(|depth| self.levels[depth].current),
            signature: self.period_key().sign(message),
        }
    }

    fn descend_from(&mut self, depth: usize, mut parent: Seed, groundwork: &mut Groundwork) {
        for depth in depth..LEVELS {
            self.levels[depth] = groundwork.finish(&parent, depth, position(self.period, depth));
            parent = self.levels[depth].step(later_siblings(self.period, depth));
        }
        self.leaf = parent;
    }
}

/// A signature by one period's key, with the certificates that lead down to that key.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockSignature {
    chain: [Link; LEVELS],
    signature: Signature,
}

impl BlockSignature {
    pub(crate) fn period_key(&self) -> &PublicKey {
        &self.chain[LEVELS - 1].key
    }

    pub(crate) fn verify(
        &self,
        root: &PublicKey,
        period: u64,
        message: &[u8],
        cache: &mut ChainCache,
    ) -> Result<(), Error> {
        if period >= PERIODS {
            return Err(Error::BadSignature);
        }
        let mut parent = root;
        for (depth, link) in self.chain.iter().enumerate() {
            cache.verify(
                root,
                parent,
                &certificate_text(depth, position(period, depth), &link.key),
                &link.certificate,
            )?;
            parent = &link.key;
        }
        parent.verify(message, &self.signature)
    }
}

/// The certificates verified last under each key, the least recently used first. Neighbouring blocks share all but the
/// last link, so they cost two verifications instead of seven, in whatever order they come. It never changes an answer.
#[derive(Default, Clone)]
pub struct ChainCache(BTreeMap<PublicKey, Vec<Digest>>);

impl ChainCache {
    const MAX_KEYS: usize = 20_000;
    const MAX_CERTIFICATES: usize = 16;

    /// For the block key of a log that has ended.
    pub fn forget(&mut self, root: &PublicKey) {
        self.0.remove(root);
    }

    fn verify(
        &mut self,
        root: &PublicKey,
        signer: &PublicKey,
        text: &[u8],
        certificate: &Signature,
    ) -> Result<(), Error> {
        let digest = Digest::of(&[&signer.0, &certificate.0, text]);
        let place = self.0.get(root).and_then(|known| known.iter().position(|it| *it == digest));
        if place.is_none() {
            signer.verify(text, certificate)?;
        }
        if self.0.len() >= Self::MAX_KEYS && !self.0.contains_key(root) {
            self.0.pop_first();
        }
        let known = self.0.entry(*root).or_default();
        if let Some(place) = place.or((known.len() == Self::MAX_CERTIFICATES).then_some(0)) {
            known.remove(place);
        }
        known.push(digest);
        Ok(())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Link {
    key: PublicKey,
    certificate: Signature,
}

#[derive(Clone, Serialize, Deserialize)]
struct Level {
    current: Link,
    /// Of the last sibling first. Release 0.1 kept only those after the current one.
    certificates: Vec<Signature>,
    later_seeds: Seed,
}

impl Level {
    fn empty() -> Self {
        let current = Link { key: PublicKey([0; 32]), certificate: Signature([0; 64]) };
        Self { current, certificates: Vec::new(), later_seeds: Seed::default() }
    }

    /// Moves to the next sibling, which has so many after it, and gives its seed.
    fn step(&mut self, later_siblings: usize) -> Seed {
        let child = take_child(&mut self.later_seeds);
        if let Some(&certificate) = self.certificates.get(later_siblings) {
            self.current = Link { key: signing_key(&child).public(), certificate };
        }
        child
    }
}

/// Certificates for later periods, made ahead. It holds nothing that the key it was prepared with cannot give.
///
/// It is never an empty `Option`, because emptying one leaves its secrets where they were.
pub struct Groundwork(Brood);

impl Default for Groundwork {
    fn default() -> Self {
        Self(Brood::begin(&Seed::default(), 0, 0))
    }
}

impl Groundwork {
    fn children_of(&mut self, parent: &Seed, depth: usize, first_position: u64) -> &mut Brood {
        if self.0.first_seeds != first_seeds(parent) {
            self.0 = Brood::begin(parent, depth, first_position);
        }
        &mut self.0
    }

    /// Overwrites the parent's key, which could certify any of these periods anew.
    fn finish(&mut self, parent: &Seed, depth: usize, first_position: u64) -> Level {
        self.children_of(parent, depth, first_position);
        core::mem::take(self).0.finish()
    }
}

/// The children of one key, while they are being certified.
struct Brood {
    certifier: SecretKey,
    depth: usize,
    first_position: u64,
    first_seeds: Seed,
    seeds: Seed,
    certificates: Vec<Signature>,
}

impl Brood {
    fn begin(parent: &Seed, depth: usize, first_position: u64) -> Self {
        Self {
            certifier: signing_key(parent),
            depth,
            first_position,
            first_seeds: first_seeds(parent),
            seeds: first_seeds(parent),
            certificates: Vec::new(),
        }
    }

    fn certify(&mut self, count: u64) {
        let done = self.certificates.len() as u64;
        for index in done..CHILDREN.min(done + count) {
            let child = signing_key(&take_child(&mut self.seeds)).public();
            let text = certificate_text(self.depth, self.first_position + index, &child);
            self.certificates.push(self.certifier.sign(&text));
        }
    }

    fn finish(mut self) -> Level {
        self.certify(CHILDREN);
        self.certificates.reverse();
        Level { certificates: self.certificates, later_seeds: self.first_seeds, ..Level::empty() }
    }
}

/// Which of all the keys at `depth` lies above `period`.
fn position(period: u64, depth: usize) -> u64 {
    period >> (BITS_PER_LEVEL * (LEVELS - 1 - depth))
}

fn later_siblings(period: u64, depth: usize) -> usize {
    (CHILDREN - 1 - position(period, depth) % CHILDREN) as usize
}

fn certificate_text(depth: usize, position: u64, key: &PublicKey) -> Vec<u8> {
    [b"custos/block-key\0".as_slice(), &[depth as u8], &position.to_be_bytes(), &key.0].concat()
}

fn first_seeds(parent: &Seed) -> Seed {
    derive("custos/block-key/children", parent)
}

fn take_child(seeds: &mut Seed) -> Seed {
    let child = derive("custos/block-key/child", seeds);
    *seeds = derive("custos/block-key/next", seeds);
    child
}

fn signing_key(seed: &Seed) -> SecretKey {
    SecretKey::from_seed(&derive("custos/block-key/sign", seed))
}

fn derive(purpose: &str, seed: &Seed) -> Seed {
    Zeroizing::new(Digest::tagged(purpose, seed.as_slice()).0)
}
