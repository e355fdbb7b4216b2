//! The Teaclave shell around the enclave core: one ecall, an allocator and a platform. It holds no protocol logic.

#![no_std]

extern crate alloc;

mod platform;
mod runtime;

use core::ptr::NonNull;
use core::slice;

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
    // The bridge passes null for a null or empty buffer, whatever its size.
    let request = NonNull::new(request.cast_mut()).map_or(&[][..], |request| {
        // SAFETY: by this function's contract.
        unsafe { slice::from_raw_parts(request.as_ptr(), request_size) }
    });
    let reply = NonNull::new(reply).map_or(&mut [][..], |reply| {
        // SAFETY: by this function's contract. The bridge has zeroed the buffer, so it is initialized.
        unsafe { slice::from_raw_parts_mut(reply.as_ptr(), reply_capacity) }
    });
    let Some(mut core) = CORE.try_lock() else { return 0 };
    core.get_or_insert_with(|| Boundary::new(Enclave::new(Sgx))).exchange(request, reply)
}
