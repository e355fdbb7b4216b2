//! `cargo xtask package` and `dist`: packages of the commands and of the library for VMs, and an image.

mod audit_rules;
mod contents;
mod debian;
mod image;
mod programs;
mod rpm;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use self::contents::PACKAGES;
pub(crate) use self::debian::{SMALL, UNCOMPRESSED};
use self::programs::Programs;
pub(crate) use self::programs::{Architecture, binaries};
use crate::tools;

/// The version of a package, as in 0.2.0-1.
struct Version<'a> {
    release: &'static str,
    revision: &'a str,
}

/// Builds the commands for this machine, and puts a Debian package of each in `out`.
pub(crate) fn build(revision: &str, compression: &[&str], out: &Path) -> Result<Vec<PathBuf>> {
    let version = Version::with(revision)?;
    let programs = Programs::for_this_machine()?;
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    PACKAGES.iter().map(|it| debian::build(it, &programs, &version, compression, out).context(it.name)).collect()
}

/// Builds the commands for any Linux with that CPU, and packs them in each format. Gives the folder.
pub(crate) fn build_for_all(architecture: Architecture, revision: &str) -> Result<PathBuf> {
    let version = Version::with(revision)?;
    let programs = Programs::portable(architecture)?;
    let out = tools::target().join("dist").join(architecture.name());
    let _ = fs::remove_dir_all(&out);
    fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
    for package in &PACKAGES {
        debian::build(package, &programs, &version, SMALL, &out).context(package.name)?;
        rpm::build(package, &programs, &version, &out).context(package.name)?;
    }
    image::build(&programs, &version, &out).map(|()| out)
}

impl<'a> Version<'a> {
    fn with(revision: &'a str) -> Result<Self> {
        let is_valid = revision.starts_with(|it: char| it.is_ascii_digit())
            && revision.chars().all(|it| it.is_ascii_alphanumeric() || "+.~".contains(it));
        ensure!(is_valid, "{revision:?} is no revision; begin with a digit, and use letters, digits, + . or ~");
        Ok(Self { release: env!("CARGO_PKG_VERSION"), revision })
    }
}

impl std::fmt::Display for Version<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}-{}", self.release, self.revision)
    }
}
