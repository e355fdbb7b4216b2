//! The one place where a `software` node's secrets live.

use anyhow::Result;
use custos_enclave::{Enclave, Gate, Refusal, Reply, Request};
use custos_evidence::SignedRoster;

use crate::backend::software::Software;

/// The enclave core holds every seed in its own fields. Here it never moves, is locked into memory, and is reached only
/// through calls that wipe their traces.
pub(crate) struct Vault {
    enclave: Box<Enclave<Software>>,
    /// After the enclave, so that the pages stay locked until it has erased its keys.
    _lock: Option<region::LockGuard>,
}

impl Vault {
    pub(crate) fn new(sealing_key: &[u8; 32]) -> Result<Self> {
        let enclave = Box::new(Enclave::new(Software::new(sealing_key)?));
        let lock = region::lock(&raw const *enclave, size_of_val(&*enclave)).inspect_err(|error| {
            tracing::warn!("erased keys may survive in swap; allow 64 KiB of locked memory (`ulimit -l`): {error}");
        });
        Ok(Self { enclave, _lock: lock.ok() })
    }
}

impl Gate for Vault {
    /// It touches no secret.
    fn take_roster(&mut self, roster: &SignedRoster) -> Result<(), Refusal> {
        self.enclave.take_roster(roster)
    }

    fn call(&mut self, request: Request<'_>) -> Result<Reply, Refusal> {
        if request.is_free_of_secrets() {
            return self.enclave.call(request);
        }
        Reply::decode(&self.enclave.call_without_trace(request))
    }
}
