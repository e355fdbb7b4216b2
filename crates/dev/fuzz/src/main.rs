//! The program that libFuzzer drives. `CUSTOS_FUZZ_TARGET` names the target.

#![no_main]
#![allow(clippy::expect_used, reason = "a panic is how a fuzzer reports")]

use std::sync::LazyLock;

static RUN: LazyLock<fn(&[u8]) -> bool> = LazyLock::new(|| {
    let name = std::env::var("CUSTOS_FUZZ_TARGET").unwrap_or_default();
    custos_fuzz::TARGETS.iter().find(|target| target.name == name).expect("run this with `cargo xtask fuzz`").run
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    RUN(input);
});
