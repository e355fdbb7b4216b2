//! SGX sealing, randomness and reports.

use alloc::format;
use alloc::vec;
use alloc::vec::Vec;
use core::ptr;

use custos_enclave::{Platform, Refusal};
use custos_evidence::roster::Backend;
use sgx_types::{
    SGX_FLAGS_DEBUG, sgx_calc_sealed_data_size, sgx_read_rand, sgx_report_data_t, sgx_report_t, sgx_seal_data,
    sgx_sealed_data_t, sgx_status_t, sgx_target_info_t, sgx_unseal_data,
};
use zeroize::Zeroizing;

/// Far above any real state, and far below where the SDK's 32-bit sizes could wrap.
const MAX_SEALED_BYTES: usize = 4 << 20;

pub(crate) struct Sgx;

impl Platform for Sgx {
    fn backend(&self) -> Backend {
        if cfg!(feature = "simulation") {
            Backend::SgxSimulation
        } else if sgx_tse::rsgx_self_report().body.attributes.flags & SGX_FLAGS_DEBUG != 0 {
            Backend::SgxDebug
        } else {
            Backend::Sgx
        }
    }

    fn fill_random(&mut self, bytes: &mut [u8]) -> Result<(), Refusal> {
        // SAFETY: the pointer and the length are those of one live slice.
        check("drawing random bytes", unsafe { sgx_read_rand(bytes.as_mut_ptr(), bytes.len()) })
    }

    /// The key is bound to the enclave's signer and product, so that an upgraded enclave opens old state.
    fn seal(&mut self, secret: &[u8]) -> Result<Vec<u8>, Refusal> {
        if secret.len() > MAX_SEALED_BYTES {
            return Err(Refusal::Platform("the state is too large to seal".into()));
        }
        // SAFETY: it only computes a size.
        let size = unsafe { sgx_calc_sealed_data_size(0, secret.len() as u32) };
        let mut sealed = Aligned::zeroed(size as usize);
        // SAFETY: `secret` has the length given, and `sealed` has the size that the SDK asked for.
        let status =
            unsafe { sgx_seal_data(0, ptr::null(), secret.len() as u32, secret.as_ptr(), size, sealed.header()) };
        check("sealing", status).map(|()| sealed.into_bytes(size as usize))
    }

    fn unseal(&mut self, sealed: &[u8]) -> Result<Zeroizing<Vec<u8>>, Refusal> {
        let payload = sealed.len().checked_sub(size_of::<sgx_sealed_data_t>()).filter(|size| *size <= MAX_SEALED_BYTES);
        let mut size = payload.ok_or(Refusal::CannotUnseal)? as u32;
        let mut copy = Aligned::from_bytes(sealed);
        // SAFETY: `copy` is aligned and at least as large as the header, whose fields are all plain integers.
        let header = unsafe { copy.header().read() };
        // The SDK believes these two lengths, which the host wrote, and would read past the buffer.
        if (header.aes_data.payload_size, header.plain_text_offset) != (size, size) {
            return Err(Refusal::CannotUnseal);
        }
        let mut secret = Zeroizing::new(vec![0; size as usize]);
        // SAFETY: `copy` holds the whole payload, as just checked, and `secret` has room for `size` bytes.
        let status = unsafe {
            sgx_unseal_data(copy.header(), ptr::null_mut(), ptr::null_mut(), secret.as_mut_ptr(), &raw mut size)
        };
        check("unsealing", status).map(|()| secret).map_err(|_| Refusal::CannotUnseal)
    }

    fn report(&mut self, target: &[u8], data: &[u8; 64]) -> Result<Vec<u8>, Refusal> {
        if target.len() != size_of::<sgx_target_info_t>() {
            return Err(Refusal::Invalid("the quoting enclave's description has the wrong size".into()));
        }
        // SAFETY: the size is right, and the structure is plain integers, so any bytes are a valid value.
        let target = unsafe { target.as_ptr().cast::<sgx_target_info_t>().read_unaligned() };
        let report = sgx_tse::rsgx_create_report(&target, &sgx_report_data_t { d: *data });
        let report = report.map_err(|status| failure("making a report", status))?;
        // SAFETY: the structure has no padding, so each of its bytes is initialized.
        Ok(unsafe { core::slice::from_raw_parts((&raw const report).cast::<u8>(), size_of::<sgx_report_t>()) }.to_vec())
    }
}

/// Bytes that are aligned as the SDK's structures need.
struct Aligned(Vec<u64>);

impl Aligned {
    fn zeroed(size: usize) -> Self {
        Self(vec![0; size.div_ceil(8)])
    }

    fn from_bytes(bytes: &[u8]) -> Self {
        let word =
            |chunk: &[u8]| u64::from_ne_bytes(core::array::from_fn(|index| chunk.get(index).copied().unwrap_or(0)));
        Self(bytes.chunks(8).map(word).collect())
    }

    fn header(&mut self) -> *mut sgx_sealed_data_t {
        self.0.as_mut_ptr().cast()
    }

    fn into_bytes(self, size: usize) -> Vec<u8> {
        self.0.into_iter().flat_map(u64::to_ne_bytes).take(size).collect()
    }
}

fn check(doing: &str, status: sgx_status_t) -> Result<(), Refusal> {
    if status == sgx_status_t::SGX_SUCCESS { Ok(()) } else { Err(failure(doing, status)) }
}

fn failure(doing: &str, status: sgx_status_t) -> Refusal {
    Refusal::Platform(format!("{doing} gave SGX error {:#x}", status as u32))
}
