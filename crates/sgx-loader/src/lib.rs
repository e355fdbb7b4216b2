//! The host's side of the SGX back end: loading the enclave, calling it, and getting a quote.

#![allow(unsafe_code, reason = "Intel's runtime is C")]
#![warn(clippy::undocumented_unsafe_blocks)]

mod quoting;

use std::path::Path;
use std::ptr;

use anyhow::{Result, anyhow};
use custos_enclave::{Gate, Refusal, Remote};
use sgx_types::{sgx_enclave_id_t, sgx_misc_attribute_t, sgx_status_t};
use sgx_urts::SgxEnclave;

pub use quoting::QuotingEnclave;

// The untrusted half of the bridge that Intel's tools generate from `custos.edl`. The status is taken as a number,
// because a newer runtime has codes that `sgx_status_t` lacks.
unsafe extern "C" {
    fn custos_exchange(
        enclave: sgx_enclave_id_t,
        reply_size: *mut usize,
        request: *const u8,
        request_size: usize,
        reply: *mut u8,
        reply_capacity: usize,
    ) -> u32;
}

/// Loads the image that was embedded when this was built.
#[cfg(feature = "image")]
pub fn load_embedded() -> Result<Box<dyn Gate + Send>> {
    load(include_bytes!(env!("CUSTOS_ENCLAVE_IMAGE")), env!("CUSTOS_ENCLAVE_DEBUG") == "1")
}

pub fn load(signed_image: &[u8], debug: bool) -> Result<Box<dyn Gate + Send>> {
    // Intel's runtime patches the image in place, whatever the signature of Teaclave's wrapper says.
    let writable = signed_image.to_vec();
    let created = SgxEnclave::create_from_buffer(
        &writable,
        debug.into(),
        &mut sgx_misc_attribute_t::default(),
        0,
        &[ptr::null(); 32],
    );
    let enclave = created
        .map_err(|status| anyhow!("cannot start the SGX enclave ({:#x}): {}", status as u32, explain(status as u32)))?;
    Ok(Box::new(Remote(move |request: &[u8], reply: &mut [u8]| {
        let mut size = 0;
        // SAFETY: each pointer is that of a live slice or variable, with its true size, and the bridge keeps none.
        let status = unsafe {
            custos_exchange(
                enclave.geteid(),
                &raw mut size,
                request.as_ptr(),
                request.len(),
                reply.as_mut_ptr(),
                reply.len(),
            )
        };
        match status {
            0 => Ok(size),
            lost if lost == sgx_status_t::SGX_ERROR_ENCLAVE_LOST as u32 => Err(Refusal::Lost),
            crashed if crashed == sgx_status_t::SGX_ERROR_ENCLAVE_CRASHED as u32 => Err(Refusal::Lost),
            other => Err(Refusal::Platform(format!("the call into the enclave gave SGX error {other:#x}"))),
        }
    })))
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
