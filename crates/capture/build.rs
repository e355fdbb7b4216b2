//! With the feature `ebpf`, compiles the programs for the kernel.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    if env::var_os("CARGO_FEATURE_EBPF").is_none() {
        return Ok(());
    }
    let clang = env::var("CLANG").unwrap_or("clang".into());
    let status = Command::new(&clang)
        // The loader needs the debug information, which says what the programs read of the kernel's structs.
        .args(["-target", "bpfel", "-mcpu=v3", "-O2", "-g", "-fdebug-compilation-dir=.", "-c", "bpf/capture.c"])
        .arg(format!("-DFOR_{}", env::var("CARGO_CFG_TARGET_ARCH")?.to_uppercase()))
        .arg("-o")
        .arg(PathBuf::from(env::var("OUT_DIR")?).join("capture.o"))
        .status()
        .map_err(|error| format!("cannot run {clang}: {error}; install clang 14 or later, or name it in CLANG"))?;
    if status.success() { Ok(()) } else { Err("clang could not compile bpf/capture.c".into()) }
}
