//! What the collector machine's jobs run on.

use std::hash::{BuildHasher, RandomState};
use std::ops::DerefMut;
use std::sync::Arc;

use anyhow::Result;
use custos_evidence::block_key::ChainCache;
use custos_evidence::{Name, NodeId, PublicKey};
use custos_report::{Archive, CollectorHost, Joiner, Parting, RetiredHosts};
use parking_lot::Mutex;

use crate::collector::admission::Admission;
use crate::collector::history::HistoryFiles;
use crate::collector::retired::RetiredFiles;

/// So many that two threads seldom want the same.
const CACHES: usize = 256;

pub(crate) struct ThisHost {
    admission: Arc<Mutex<Admission>>,
    history: HistoryFiles,
    retired: RetiredFiles,
    caches: Vec<Mutex<ChainCache>>,
    hasher: RandomState,
}

impl ThisHost {
    pub(crate) fn new(admission: Arc<Mutex<Admission>>, history: HistoryFiles, retired: RetiredFiles) -> Self {
        Self {
            admission,
            history,
            retired,
            caches: (0..CACHES).map(|_| Mutex::default()).collect(),
            hasher: RandomState::new(),
        }
    }
}

impl CollectorHost for ThisHost {
    fn nonce(&self) -> Result<[u8; 16]> {
        custos_host::random()
    }

    fn cache_for(&self, origin: &Name) -> Box<dyn DerefMut<Target = ChainCache> + '_> {
        Box::new(self.caches[self.hasher.hash_one(origin.as_str()) as usize % CACHES].lock())
    }

    fn archive(&self) -> &dyn Archive {
        &self.history
    }

    fn admit(&self, token: &PublicKey, joiner: &Joiner) -> Result<Vec<u8>> {
        self.admission.lock().join(token, joiner)
    }

    fn next_generation(&self, token: &PublicKey, name: &Name) -> Result<u32> {
        self.admission.lock().next_generation(token, name)
    }

    fn close(&self, partings: &[(NodeId, Parting)]) -> Result<()> {
        self.admission.lock().close(partings, "collector", None)
    }

    fn retired_hosts(&self) -> Result<&dyn RetiredHosts> {
        Ok(&self.retired)
    }
}
