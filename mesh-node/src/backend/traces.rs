//! Using a block's key outside the enclave, so that no copy of it stays on a stack or in a register.

use zeroize::zeroize_stack;

use crate::backend::registers;

/// Enough for encrypting, as the tests' search of a daemon's memory shows. The enclave wipes after its own calls.
const WIPED_STACK_BYTES: usize = 64 << 10;

/// The result of `work` must not hold the key.
pub(crate) fn without_trace<T>(work: impl FnOnce() -> T) -> T {
    let result = in_own_frame(work);
    // The registers go first, since a signal would save them on the stack.
    registers::clear();
    zeroize_stack::<WIPED_STACK_BYTES>();
    result
}

/// Inlined, its locals would lie in the caller's frame, which is not wiped.
#[inline(never)]
fn in_own_frame<T>(work: impl FnOnce() -> T) -> T {
    work()
}
