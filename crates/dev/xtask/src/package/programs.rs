//! The builds of the commands that go into packages.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};

use super::contents::{Kind, PACKAGES, copy};
use crate::tools;

/// RHEL 8's.
pub(super) const OLDEST_GLIBC: &str = "2.28";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Architecture {
    X86_64,
    Aarch64,
}

pub(super) struct Programs {
    dir: PathBuf,
    pub(super) architecture: Architecture,
    /// They are linked against [`OLDEST_GLIBC`], and not against this machine's libraries.
    pub(super) are_portable: bool,
}

/// The folder that `CUSTOS_BIN_DIR` names, or else a fresh release build.
pub(crate) fn binaries() -> Result<PathBuf> {
    if let Some(dir) = std::env::var_os("CUSTOS_BIN_DIR") {
        return Ok(std::path::absolute(dir)?);
    }
    tools::run(release_build(tools::cargo().arg("build")))?;
    Ok(tools::target().join("release"))
}

impl Programs {
    pub(super) fn for_this_machine() -> Result<Self> {
        let architecture = Architecture::named(std::env::consts::ARCH)?;
        Ok(Self { dir: binaries()?, architecture, are_portable: false })
    }

    /// Zig is the C compiler and the linker, since it carries the symbols of each glibc for each CPU.
    pub(super) fn portable(architecture: Architecture) -> Result<Self> {
        let target = format!("{}-unknown-linux-gnu", architecture.name());
        let mut cargo = tools::cargo();
        tools::run(release_build(cargo.arg("zigbuild")).arg(format!("--target={target}.{OLDEST_GLIBC}")))
            .with_context(|| format!("this needs `pip install cargo-zigbuild` and `rustup target add {target}`"))?;
        Ok(Self { dir: tools::target().join(target).join("release"), architecture, are_portable: true })
    }

    pub(super) fn install(&self, name: &str, to: &Path) -> Result<()> {
        copy(&self.dir.join(name), to, 0o755)?;
        // Tests pack the dev profile's programs, which have their symbols.
        if self.are_portable { Ok(()) } else { tools::output(Command::new("strip").arg(to)).map(drop) }
    }

    /// A program for another CPU runs under emulation, with Debian's C library for cross-compilers.
    pub(super) fn command(&self, name: &str) -> Command {
        let (program, cpu) = (self.dir.join(name), self.architecture.name());
        if cpu == std::env::consts::ARCH {
            return Command::new(program);
        }
        let mut emulator = Command::new(format!("qemu-{cpu}"));
        emulator.arg("-L").arg(format!("/usr/{cpu}-linux-gnu")).arg(program);
        emulator
    }

    /// `None` for the usual one.
    pub(super) fn c_compiler(&self) -> Option<String> {
        let target = format!("{}-linux-gnu.{OLDEST_GLIBC}", self.architecture.name());
        self.are_portable.then(|| format!("cargo-zigbuild zig cc -- -target {target}"))
    }
}

impl Architecture {
    pub(crate) fn named(name: &str) -> Result<Self> {
        match name {
            "x86_64" | "x86-64" | "amd64" => Ok(Self::X86_64),
            "aarch64" | "arm64" => Ok(Self::Aarch64),
            _ => bail!("there are no packages for {name:?}; name x86_64 or aarch64"),
        }
    }

    /// As Rust and RPM say it.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }

    /// As Debian and OCI say it.
    pub(super) fn debian_name(self) -> &'static str {
        match self {
            Self::X86_64 => "amd64",
            Self::Aarch64 => "arm64",
        }
    }
}

fn release_build(cargo: &mut Command) -> &mut Command {
    let commands = PACKAGES.iter().filter(|package| matches!(package.kind, Kind::Daemon | Kind::Command));
    cargo.current_dir(tools::root()).args(["--locked", "--release", "--bins", "--features", "custos-capture/ebpf"]);
    cargo.args(commands.flat_map(|package| ["--package", package.name]))
}
