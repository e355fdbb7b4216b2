//! With `--features check`, this compiles only if nothing under the enclave links std: std brings a panic handler of
//! its own, and two are an error.

#![cfg(feature = "check")]
#![no_std]

extern crate custos_enclave;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {
        core::hint::spin_loop();
    }
}
