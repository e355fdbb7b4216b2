//! The origins' verified certificates, shared by the threads that vet batches.

use std::hash::{BuildHasher, RandomState};

use custos_evidence::Name;
use custos_evidence::block_key::ChainCache;
use parking_lot::Mutex;

/// So many that two threads seldom want the same.
const SHARDS: usize = 256;

pub(crate) struct SharedCaches(Vec<Mutex<ChainCache>>, RandomState);

impl Default for SharedCaches {
    fn default() -> Self {
        Self((0..SHARDS).map(|_| Mutex::default()).collect(), RandomState::new())
    }
}

impl custos_report::Caches for &SharedCaches {
    fn lend<T>(&mut self, origin: &Name, work: impl FnOnce(&mut ChainCache) -> T) -> T {
        work(&mut self.0[self.1.hash_one(origin.as_str()) as usize % SHARDS].lock())
    }
}
