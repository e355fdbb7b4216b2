//! `cargo xtask package` and `dist`: packages of the commands and of the library for VMs, and an image.

mod audit_rules;
mod contents;
mod debian;
mod image;
mod programs;
mod rpm;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use self::contents::{PACKAGES, Package};
pub(crate) use self::debian::{SMALL, UNCOMPRESSED};
use self::programs::Programs;
pub(crate) use self::programs::{Architecture, binaries};
use crate::tools;

/// The version of a package, as in 0.2.0-1.
struct Version<'a> {
    release: &'static str,
    revision: &'a str,
}

/// A package's files, from which each format is made.
struct Staged<'a> {
    package: &'a Package,
    programs: &'a Programs,
    version: &'a Version<'a>,
    files: TempDir,
}

/// Builds the commands for this machine, and puts a Debian package of each in `out`.
pub(crate) fn build(revision: &str, compression: &[&str], out: &Path) -> Result<Vec<PathBuf>> {
    let version = Version::with(revision)?;
    let programs = Programs::for_this_machine()?;
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    let pack = |package| debian::build(&Staged::new(package, &programs, &version)?, compression, out);
    PACKAGES.iter().map(|package| pack(package).context(package.name)).collect()
}

/// Builds the commands for any Linux with that CPU, and packs them in each format. Gives the folder.
pub(crate) fn build_for_all(architecture: Architecture, revision: &str) -> Result<PathBuf> {
    let version = Version::with(revision)?;
    let programs = Programs::portable(architecture)?;
    let out = tools::target().join("dist").join(architecture.name());
    let _ = fs::remove_dir_all(&out);
    fs::create_dir_all(&out).with_context(|| format!("cannot create {}", out.display()))?;
    for package in &PACKAGES {
        let staged = Staged::new(package, &programs, &version).context(package.name)?;
        debian::build(&staged, SMALL, &out).and_then(|_| rpm::build(&staged, &out)).context(package.name)?;
    }
    image::build(&programs, &version, &out).map(|()| out)
}

impl<'a> Staged<'a> {
    fn new(package: &'a Package, programs: &'a Programs, version: &'a Version<'a>) -> Result<Self> {
        let files = tempfile::tempdir()?;
        package.stage(programs, files.path())?;
        Ok(Self { package, programs, version, files })
    }

    /// Gives a new folder in `work` with the files, for a format to change.
    fn copy_to(&self, work: &Path) -> Result<PathBuf> {
        let tree = work.join("tree");
        tools::output(Command::new("cp").arg("--archive").arg(self.files.path()).arg(&tree)).map(|_| tree)
    }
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
