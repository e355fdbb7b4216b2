//! The Teaclave shell around the enclave core: one ecall, an allocator and a platform. It holds no protocol logic.

#![no_std]

extern crate alloc;

mod platform;
mod runtime;

use custos_enclave::{Boundary, Enclave};
use spin::mutex::SpinMutex;

use platform::Sgx;

/// The enclave has one thread slot, so this lock is never contended and nothing spins.
static CORE: SpinMutex<Option<Boundary<Sgx>>> = SpinMutex::new(None);

/// # Safety
///
/// Each pointer is null or points to as many bytes as its size says, inside the enclave, and the two do not overlap.
/// The bridge that Intel's tools generate from `custos.edl` makes such copies, whatever the host passes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn custos_exchange(
    request: *const u8,
    request_size: usize,
    reply: *mut u8,
    reply_capacity: usize,
) -> usize {
    // SAFETY: by this function's contract. The bridge passes null for a null or empty buffer, whatever its size.
    let request = if request.is_null() { &[] } else { unsafe { core::slice::from_raw_parts(request, request_size) } };
    // SAFETY: likewise, and the bridge has zeroed the buffer, so it is initialized.
    let reply = if reply.is_null() { &mut [] } else { unsafe { core::slice::from_raw_parts_mut(reply, reply_capacity) } };
    let Some(mut core) = CORE.try_lock() else { return 0 };
    core.get_or_insert_with(|| Boundary::new(Enclave::new(Sgx))).exchange(request, reply)
}
