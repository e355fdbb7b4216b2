//! The host's side of the SGX back end: loading the enclave, calling it, and getting a quote.

#![allow(unsafe_code, reason = "Intel's runtime is C")]
#![warn(clippy::undocumented_unsafe_blocks)]

mod quoting;

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::ptr;

use anyhow::{Result, ensure};
use custos_enclave::{Gate, Refusal, Remote};
pub use quoting::QuotingEnclave;
use sgx_types::{sgx_enclave_id_t, sgx_misc_attribute_t, sgx_status_t};

// Intel's runtime, and the untrusted half of the bridge that its tools generate from `custos.edl`. Teaclave's
// `sgx_urts` declares the first two unsoundly: the runtime writes to the image, and has codes that its enum lacks.
unsafe extern "C" {
    fn sgx_create_enclave_from_buffer_ex(
        image: *mut u8,
        image_size: usize,
        debug: c_int,
        enclave: *mut sgx_enclave_id_t,
        attributes: *mut sgx_misc_attribute_t,
        features: u32,
        feature_settings: *const *const c_void,
    ) -> u32;

    fn sgx_destroy_enclave(enclave: sgx_enclave_id_t) -> u32;

    fn custos_exchange(
        enclave: sgx_enclave_id_t,
        reply_size: *mut usize,
        request: *const u8,
        request_size: usize,
        reply: *mut u8,
        reply_capacity: usize,
    ) -> u32;
}

/// The mode, measurement and security version of the embedded image.
#[cfg(feature = "image")]
pub const EMBEDDED: &str = env!("CUSTOS_ENCLAVE_DESCRIPTION");

/// Loads the image that was embedded when this was built.
#[cfg(feature = "image")]
pub fn load_embedded() -> Result<Box<dyn Gate + Send>> {
    load(include_bytes!(env!("CUSTOS_ENCLAVE_IMAGE")), env!("CUSTOS_ENCLAVE_DEBUG") == "1")
}

pub fn load(signed_image: &[u8], debug: bool) -> Result<Box<dyn Gate + Send>> {
    let (mut image, mut id) = (signed_image.to_vec(), 0);
    // SAFETY: `image` and `id` are live and ours alone, and the runtime takes null for the two optional arguments.
    let status = unsafe {
        sgx_create_enclave_from_buffer_ex(
            image.as_mut_ptr(),
            image.len(),
            debug.into(),
            &raw mut id,
            ptr::null_mut(),
            0,
            ptr::null(),
        )
    };
    ensure!(status == 0, "cannot start the SGX enclave ({status:#x}): {}", explain(status));
    let enclave = Loaded(id);
    Ok(Box::new(Remote(move |request: &[u8], reply: &mut [u8]| enclave.exchange(request, reply))))
}

struct Loaded(sgx_enclave_id_t);

impl Loaded {
    fn exchange(&self, request: &[u8], reply: &mut [u8]) -> Result<usize, Refusal> {
        let mut size = 0;
        // SAFETY: each pointer is that of a live slice or variable, with its true size, and the bridge keeps none.
        let status = unsafe {
            custos_exchange(self.0, &raw mut size, request.as_ptr(), request.len(), reply.as_mut_ptr(), reply.len())
        };
        match status {
            0 => Ok(size),
            lost if lost == sgx_status_t::SGX_ERROR_ENCLAVE_LOST as u32 => Err(Refusal::Lost),
            crashed if crashed == sgx_status_t::SGX_ERROR_ENCLAVE_CRASHED as u32 => Err(Refusal::Crashed),
            other => Err(Refusal::Platform(format!("the call into the enclave gave SGX error {other:#x}"))),
        }
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: the id is that of an enclave which we created, and no call into it is under way.
        unsafe { sgx_destroy_enclave(self.0) };
    }
}

fn explain(status: u32) -> &'static str {
    const DEVICE: &str = "/dev/sgx_enclave";
    if status == sgx_status_t::SGX_ERROR_OUT_OF_EPC as u32 || status == sgx_status_t::SGX_ERROR_OUT_OF_MEMORY as u32 {
        "there is not enough protected memory for its heap of 64 MiB; give SGX more in the firmware's settings"
    } else if !Path::new(DEVICE).exists() {
        "this host has no /dev/sgx_enclave. It needs a CPU with SGX, SGX turned on in the firmware, and Linux 5.11 or later"
    } else if std::fs::File::options().read(true).write(true).open(DEVICE).is_err() {
        "this user may not open /dev/sgx_enclave; add it to the group sgx"
    } else {
        "Intel's runtime refused the image; is libsgx-urts as new as the SDK that built it?"
    }
}
