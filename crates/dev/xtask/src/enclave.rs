//! Builds, links and signs the SGX enclave against an installed Intel SGX SDK.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use crate::{instructions, tools};

/// Left alone, each of these crates asks the CPU what it can do, and SGX forbids `cpuid`.
const NO_CPU_PROBES: [&str; 4] = [
    r#"sha2_backend="soft""#,
    r#"curve25519_dalek_backend="serial""#,
    r#"chacha20_backend="soft""#,
    r#"poly1305_backend="soft""#,
];
/// Where these lie in the signature structure (Intel's Software Developer's Manual, SIGSTRUCT).
const SIGNER_MODULUS: std::ops::Range<usize> = 128..512;
const MEASUREMENT: std::ops::Range<usize> = 960..992;
const SECURITY_VERSION_AT: usize = 1026;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Hardware,
    Simulation,
}

#[derive(Clone)]
pub(crate) struct Sdk {
    pub(crate) root: PathBuf,
    pub(crate) mode: Mode,
    pub(crate) debug: bool,
}

impl Sdk {
    pub(crate) fn find() -> Result<Self> {
        let setting = |name: &str| std::env::var(name).unwrap_or_default().trim().to_uppercase();
        let mode = match setting("SGX_MODE").as_str() {
            "" | "HW" => Mode::Hardware,
            "SIM" => Mode::Simulation,
            other => bail!("SGX_MODE is {other:?}; it must be HW or SIM"),
        };
        let debug = match setting("SGX_DEBUG").as_str() {
            "" | "0" => false,
            "1" => true,
            other => bail!("SGX_DEBUG is {other:?}; it must be 0 or 1"),
        };
        let root = std::path::absolute(
            std::env::var_os("SGX_SDK").filter(|root| !root.is_empty()).unwrap_or("/opt/intel/sgxsdk".into()),
        )?;
        let sdk = Self { root, mode, debug };
        ensure!(
            sdk.tool("sgx_sign").exists(),
            "there is no Intel SGX SDK in {}; install it and set SGX_SDK. docs/sgx.md has the steps",
            sdk.root.display()
        );
        Ok(sdk)
    }

    pub(crate) fn libraries(&self) -> PathBuf {
        self.root.join("lib64")
    }

    pub(crate) fn version(&self) -> Result<String> {
        let said = String::from_utf8(Command::new(self.tool("sgx_sign")).arg("-version").output()?.stderr)?;
        Ok(said.split_whitespace().find(|word| word.contains('.')).unwrap_or("of unknown version").into())
    }

    fn tool(&self, name: &str) -> PathBuf {
        self.root.join("bin/x64").join(name)
    }
}

/// Compiles our part of the enclave, checks its instructions, and gives the library.
pub(crate) fn compile(mode: Mode) -> Result<PathBuf> {
    let (root, target) = (tools::root(), tools::root().join("target/enclave-build"));
    let cargo_home =
        std::env::var_os("CARGO_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cargo")));
    // So that the measurement does not depend on where the sources lie.
    let remaps = cargo_home.iter().chain([&root]).map(|path| format!("--remap-path-prefix={}=", path.display()));
    let flags: Vec<String> = NO_CPU_PROBES.iter().map(|setting| format!("--cfg={setting}")).chain(remaps).collect();
    let mut build = tools::cargo();
    build.args(["build", "--release", "--locked", "--target-dir"]).arg(&target).current_dir(root.join("enclave/sgx"));
    build.args((mode == Mode::Simulation).then_some("--features=simulation"));
    tools::run(build.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))?;
    let library = target.join("release/libcustos_sgx.a");
    let count = instructions::check(&library, "custos_exchange")?;
    eprintln!("None of the enclave's {count} instructions is one that SGX forbids.");
    Ok(library)
}

/// Leaves in `dir` what `custos-sgx-loader` embeds and links.
pub(crate) fn build(sdk: &Sdk, key: &Path, dir: &Path) -> Result<()> {
    ensure!(key.is_file(), "there is no key {0}; make one with `openssl genrsa -3 -out {0} 3072`", key.display());
    let (key, library, sources) = (std::path::absolute(key)?, compile(sdk.mode)?, tools::root().join("enclave/sgx"));
    fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
    // Written last, so that a build that fails half way leaves nothing to embed.
    let _ = fs::remove_file(dir.join("settings"));
    let run = |command: &mut Command| tools::output(command.current_dir(dir)).map(drop);

    let include = sdk.root.join("include");
    run(Command::new(sdk.tool("sgx_edger8r")).arg("--search-path").arg(&include).arg(sources.join("custos.edl")))?;
    let compile_c = |file: &str| {
        let mut cc = Command::new("cc");
        cc.args(["-c", "-O2", "-fPIE", file, "-I"]).arg(&include);
        cc
    };
    run(compile_c("custos_t.c")
        .args(["-nostdinc", "-fvisibility=hidden", "-fstack-protector-strong", "-I"])
        .arg(include.join("tlibc")))?;
    run(&mut compile_c("custos_u.c"))?;
    run(Command::new("ar").args(["rcs", "libcustos_bridge.a", "custos_u.o"]))?;

    let (mode, suffix) = if sdk.mode == Mode::Simulation { ("SIM", "_sim") } else { ("HW", "") };
    let mut link = Command::new("cc");
    link.args(["-o", "custos.so", "-nostdlib", "custos_t.o", "-L"]).arg(sdk.libraries());
    // Intel's runtime must be there whole. The libraries after it need each other.
    link.args(["-Wl,--whole-archive", &format!("-lsgx_trts{suffix}"), "-Wl,--no-whole-archive", "-Wl,--start-group"]);
    link.args(["-lsgx_tstdc", "-lsgx_tcrypto", &format!("-lsgx_tservice{suffix}")])
        .arg(&library)
        .arg("-Wl,--end-group");
    link.arg("-Wl,-pie,-eenclave_entry,--defsym=__ImageBase=0,--export-dynamic,-Bstatic,-Bsymbolic,--no-undefined");
    link.arg("-Wl,--gc-sections,--build-id=none,-z,relro,-z,now,-z,noexecstack").args([
        "-Xlinker",
        "--version-script",
        "-Xlinker",
    ]);
    run(link.arg(sources.join("exports.lds")))?;

    let config = fs::read_to_string(sources.join("config.xml"))?;
    fs::write(
        dir.join("config.xml"),
        config.replace("<DisableDebug>1", if sdk.debug { "<DisableDebug>0" } else { "<DisableDebug>1" }),
    )?;
    let mut sign = Command::new(sdk.tool("sgx_sign"));
    sign.args([
        "sign",
        "-enclave",
        "custos.so",
        "-config",
        "config.xml",
        "-out",
        "custos.signed.so",
        "-cssfile",
        "signature",
        "-key",
    ]);
    run(sign.arg(&key)).context("the key must be RSA with 3072 bits and the exponent 3")?;
    let signature = fs::read(dir.join("signature"))?;
    let (measurement, modulus) =
        signature.get(MEASUREMENT).zip(signature.get(SIGNER_MODULUS)).context("the signature is too short")?;
    let version = signature
        .get(SECURITY_VERSION_AT..)
        .and_then(<[u8]>::first_chunk)
        .map_or(0, |bytes| u16::from_le_bytes(*bytes));
    let description = format!("{mode} enclave {}, security version {version}", hex::encode(measurement));
    fs::write(
        dir.join("settings"),
        format!("{mode}\n{}\n{}\n{description}\n", u8::from(sdk.debug), sdk.libraries().display()),
    )?;

    println!("mode         {mode}{}, SDK {}", if sdk.debug { ", debug" } else { "" }, sdk.version()?);
    println!("measurement  {}\nsigner       {}", hex::encode(measurement), hex::encode(Sha256::digest(modulus)));
    Ok(())
}
