//! What a `no_std` library needs, from the C library of Intel's SDK.

use core::alloc::{GlobalAlloc, Layout};
use core::ffi::c_void;

unsafe extern "C" {
    fn memalign(alignment: usize, size: usize) -> *mut c_void;
    fn free(pointer: *mut c_void);
    safe fn abort() -> !;
}

struct EnclaveHeap;

// SAFETY: `memalign` gives null or a fresh block of that size and alignment, which stays valid until `free`.
unsafe impl GlobalAlloc for EnclaveHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: a layout's alignment is a power of two, which is all that `memalign` asks.
        unsafe { memalign(layout.align(), layout.size()).cast() }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, _: Layout) {
        // SAFETY: the caller got `pointer` from `alloc`, and does not use it again.
        unsafe { free(pointer.cast()) }
    }
}

#[global_allocator]
static HEAP: EnclaveHeap = EnclaveHeap;

/// The message could hold a secret, so nothing leaves. The host sees a crashed enclave.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    abort()
}

// Stable Rust ships `alloc` built for unwinding, so it names these two. Nothing unwinds here, and they never run.
#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() -> ! {
    abort()
}

#[unsafe(export_name = "_Unwind_Resume")]
extern "C" fn unwind_resume() -> ! {
    abort()
}
