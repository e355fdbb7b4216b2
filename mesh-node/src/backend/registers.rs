//! Clears the vector registers, through which hashing, encrypting and copying pass whole keys.
//!
//! A thread that then sleeps keeps them for as long as it sleeps, where root can read them, and any signal saves them
//! on its stack. A general register holds at most a quarter of a key, and is soon used again.

#![allow(unsafe_code, reason = "SIMD")]

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;

#[cfg(target_arch = "x86_64")]
pub(crate) fn clear() {
    if is_x86_feature_detected!("avx512f") {
        // SAFETY: the CPU has these registers, and the C ABI's clobbers cover them all.
        unsafe {
            asm!(
                ".irp n, 16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
                "vpxord zmm\\n, zmm\\n, zmm\\n",
                ".endr",
                clobber_abi("C"),
            );
        }
    }
    if is_x86_feature_detected!("avx") {
        // SAFETY: as above.
        unsafe { asm!("vzeroall", clobber_abi("C")) };
    } else {
        // SAFETY: as above, for every x86-64 CPU has SSE.
        unsafe {
            asm!(".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15", "xorps xmm\\n, xmm\\n", ".endr", clobber_abi("C"));
        }
    }
}

#[cfg(target_arch = "aarch64")]
pub(crate) fn clear() {
    // SAFETY: every such CPU has these registers, and the C ABI's clobbers cover them all.
    unsafe {
        asm!(
            ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
            "movi v\\n\\().16b, #0",
            ".endr",
            clobber_abi("C"),
        );
    }
}

/// `docs/threat-model.md` says that other CPUs keep their registers.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(crate) fn clear() {}
