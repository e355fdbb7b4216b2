//! Running a call so that no copy of a key stays behind outside the enclave's own fields.
//!
//! Signing, hashing and plain moves all leave copies on the stack and in registers, where nothing would overwrite them.

use alloc::vec::Vec;

use custos_evidence::encoding::encode_secret;
use zeroize::{Zeroizing, zeroize_stack};

use crate::{Enclave, Gate, Platform, Request};

/// Enough for the deepest call, as the tests' search of a daemon's memory shows. An SGX enclave's stack is four times this.
const WIPED_STACK_BYTES: usize = 128 << 10;

impl Request<'_> {
    /// Only a call that is named here skips the wiping, so a new one is safe by default.
    pub fn is_free_of_secrets(&self) -> bool {
        matches!(
            self,
            Self::Append { .. } | Self::Progress {} | Self::Due { .. } | Self::TakeReceipt { .. } | Self::Lacked { .. }
        )
    }
}

impl<P: Platform> Enclave<P> {
    /// Gives the call's result encoded, because the unused bytes of a value could carry out a piece of the stack.
    pub fn call_without_trace(&mut self, request: Request<'_>) -> Zeroizing<Vec<u8>> {
        let is_free_of_secrets = request.is_free_of_secrets();
        let result = self.call_in_own_frame(request);
        if !is_free_of_secrets {
            // The registers go first, since a signal would save them on the stack.
            self.platform.clear_registers();
            zeroize_stack::<WIPED_STACK_BYTES>();
        }
        result
    }

    /// Inlined, its locals would lie in the caller's frame, which is not wiped.
    #[inline(never)]
    fn call_in_own_frame(&mut self, request: Request<'_>) -> Zeroizing<Vec<u8>> {
        encode_secret(&self.call(request))
    }
}
