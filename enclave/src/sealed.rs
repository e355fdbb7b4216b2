//! A sealed state, as the host holds it.

use alloc::vec::Vec;
use core::fmt;
use core::ops::Deref;

use serde::{Deserialize, Serialize};
use zeroize::Zeroize;

/// Wiped when dropped. Root can start an enclave from any old state that it finds, and sign that state's blocks anew.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sealed(#[serde(with = "serde_bytes")] pub(crate) Vec<u8>);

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
