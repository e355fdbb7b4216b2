//! A sealed state, as the host holds it.

use alloc::vec::Vec;
use core::fmt;
use core::ops::Deref;

use serde::{Deserialize, Serialize};
use zeroize::Zeroize;

/// Wiped when dropped. Root can start an enclave from any old state that it finds, and sign that state's blocks anew.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sealed(#[serde(with = "serde_bytes")] pub(crate) Vec<u8>);

/// It ends a state whose certificates are outside the seal.
const TRAILER: &[u8] = b"custos-certificates\n\x01";

impl Sealed {
    pub(crate) fn public_part(certificates: &[u8]) -> Vec<u8> {
        [certificates, &(certificates.len() as u32).to_be_bytes(), TRAILER].concat()
    }

    /// What the platform has sealed, and the public rest, which seldom changes. Release 0.1 sealed all of it.
    pub fn split(state: &[u8]) -> (&[u8], &[u8]) {
        let secret_bytes = state.strip_suffix(TRAILER).and_then(|rest| {
            let (rest, length) = rest.split_last_chunk()?;
            rest.len().checked_sub(u32::from_be_bytes(*length) as usize)
        });
        state.split_at(secret_bytes.unwrap_or(state.len()))
    }
}

impl Deref for Sealed {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Sealed {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}

impl fmt::Debug for Sealed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sealed({} bytes)", self.0.len())
    }
}
