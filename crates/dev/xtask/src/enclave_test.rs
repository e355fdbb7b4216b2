//! Runs the conformance suite and a mesh against a real enclave, signed with a key that is thrown away.

use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::enclave::{self, Mode, Sdk};
use crate::tools;

pub(crate) fn run(sdk: &Sdk) -> Result<()> {
    let dir = tools::root().join("target/enclave-test");
    let (key, image, installed) = (dir.join("throwaway.pem"), dir.join("image"), dir.join("installed"));
    fs::create_dir_all(&installed)?;
    tools::output(Command::new("openssl").args(["genrsa", "-3", "-out"]).arg(&key).arg("3072"))?;
    // A production enclave enrols only with Intel's collateral for this very machine, which a test cannot get.
    let sdk = Sdk { debug: sdk.debug || sdk.mode == Mode::Hardware, ..sdk.clone() };
    enclave::build(&sdk, &key, &image)?;

    let label = if sdk.mode == Mode::Simulation { "sgx-simulation" } else { "sgx-debug" };
    let cargo = |arguments: &[&str], filter: &[&str]| {
        let mut cargo = tools::cargo();
        cargo
            .args(arguments)
            .args(["--locked", "--workspace", "--features=custos-node/sgx"])
            .args(filter)
            .current_dir(tools::root());
        cargo.env("CUSTOS_ENCLAVE_DIR", &image).env("CUSTOS_BIN_DIR", &installed).env("CUSTOS_SGX_LABEL", label);
        // On hardware the runtime is the system's. The SDK's copy is a stub for linking.
        if sdk.mode == Mode::Simulation {
            cargo.env("LD_LIBRARY_PATH", sdk.libraries());
        }
        tools::run(cargo.env("CARGO_TARGET_DIR", tools::root().join("target")))
    };
    cargo(&["build", "--bins", "--tests"], &[])?;
    for command in ["custos-admin", "custos-node", "custos-reconstruct"] {
        fs::copy(tools::root().join("target/debug").join(command), installed.join(command))?;
    }
    // Each enclave takes 64 MiB of protected memory, and a test has up to six.
    cargo(&["test", "--test", "conformance"], &["--", "--test-threads=1"])?;
    cargo(&["test", "--test", "mesh"], &["--", "--ignored", "with_an_enclave::"])?;
    println!("The enclave passed as {label}, with Intel's SDK {}.", sdk.version()?);
    Ok(())
}
