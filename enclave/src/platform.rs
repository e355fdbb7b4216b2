use alloc::vec::Vec;

use custos_evidence::roster::Backend;
use zeroize::Zeroizing;

use crate::Refusal;

/// What differs between back ends.
pub trait Platform {
    fn backend(&self) -> Backend;

    fn fill_random(&mut self, bytes: &mut [u8]) -> Result<(), Refusal>;

    /// Encrypts and authenticates, so that only [`Platform::unseal`] on this node opens the result. It leaves no other
    /// copy of the result where the host can read it.
    fn seal(&mut self, secret: &[u8]) -> Result<Vec<u8>, Refusal>;

    fn unseal(&mut self, sealed: &[u8]) -> Result<Zeroizing<Vec<u8>>, Refusal>;

    /// Overwrites what a call has left in the CPU's registers. Leaving an SGX enclave does that by itself.
    fn clear_registers(&self) {}

    /// A report that carries `data`, for the quoting enclave that `target` describes.
    fn report(&mut self, _target: &[u8], _data: &[u8; 64]) -> Result<Vec<u8>, Refusal> {
        Err(Refusal::Platform("this back end cannot attest".into()))
    }
}

pub(crate) fn random<const N: usize>(platform: &mut impl Platform) -> Result<[u8; N], Refusal> {
    let mut bytes = [0; N];
    platform.fill_random(&mut bytes)?;
    Ok(bytes)
}
