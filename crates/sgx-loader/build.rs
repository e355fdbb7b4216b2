//! With the `image` feature: finds what `cargo xtask enclave` made, and links the runtime for the same mode.

use std::path::PathBuf;
use std::{env, fs};

fn main() {
    println!("cargo::rerun-if-env-changed=CUSTOS_ENCLAVE_DIR");
    if env::var_os("CARGO_FEATURE_IMAGE").is_none() {
        return;
    }
    let default = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../target/enclave");
    let dir = env::var_os("CUSTOS_ENCLAVE_DIR").map_or(default, PathBuf::from);
    println!("cargo::rerun-if-changed={}", dir.display());
    let settings = fs::read_to_string(dir.join("settings")).unwrap_or_default();
    let [mode, debug, libraries, description] = settings.lines().collect::<Vec<_>>()[..] else {
        return println!("cargo::error=there is no enclave in {}; run `cargo xtask enclave` first", dir.display());
    };
    println!("cargo::rustc-env=CUSTOS_ENCLAVE_IMAGE={}", dir.join("custos.signed.so").display());
    println!("cargo::rustc-env=CUSTOS_ENCLAVE_DESCRIPTION={description}");
    println!("cargo::rustc-env=CUSTOS_ENCLAVE_DEBUG={debug}");
    println!("cargo::rustc-link-search=native={}", dir.display());
    println!("cargo::rustc-link-search=native={libraries}");
    println!("cargo::rustc-link-lib=static:-bundle=custos_bridge");
    println!("cargo::rustc-link-lib={}", if mode == "SIM" { "sgx_urts_sim" } else { "sgx_urts" });
}
