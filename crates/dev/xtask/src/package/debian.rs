//! A Debian package, by `dpkg-deb`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::Staged;
use super::Version;
use super::contents::{ABOUT, Kind, gzip, set_modes};
use super::programs::OLDEST_GLIBC;
use crate::tools;

/// The arguments of `dpkg-deb` for packages to ship, and for those that an emulated guest unpacks.
pub(crate) const SMALL: &[&str] = &["-Zxz", "-z2"];
pub(crate) const UNCOMPRESSED: &[&str] = &["-Znone"];

pub(super) fn build(staged: &Staged<'_>, compression: &[&str], out: &Path) -> Result<PathBuf> {
    let Staged { package, programs, version, .. } = staged;
    let work = tempfile::tempdir()?;
    let tree = staged.copy_to(work.path())?;
    add_notices(&package.docs_in(&tree), version)?;
    let architecture = programs.architecture.debian_name();
    let size = tools::output(Command::new("du").args(["--summarize", "--apparent-size", "-k"]).arg(&tree))?;
    let sums = "find usr lib -type f 2>/dev/null | sort | xargs md5sum";
    let sums = tools::output(Command::new("sh").args(["-c", sums]).current_dir(&tree))?;
    let libraries = || match programs.are_portable {
        true => Ok(format!("libc6 (>= {OLDEST_GLIBC})")),
        false => libraries_of(&package.program_in(&tree), work.path()),
    };
    let depends = match package.kind {
        Kind::Daemon => libraries()? + ", systemd, init-system-helpers (>= 1.56)",
        Kind::Command => libraries()?,
        Kind::Shim => libraries()? + ", systemd, udev",
        Kind::Policy => "selinux-policy-default, policycoreutils, selinux-utils".into(),
    };
    fs::create_dir_all(tree.join("DEBIAN"))?;
    if package.kind != Kind::Command {
        for script in ["postinst", "prerm", "postrm"].map(|name| tree.join("DEBIAN").join(name)) {
            fs::write(&script, format!("#!/bin/sh\n{}", package.script("debian")?))?;
            fs::set_permissions(script, Permissions::from_mode(0o755))?;
        }
    }
    let control = format!(
        "Package: {}\nVersion: {version}\nArchitecture: {architecture}\nMaintainer: {}\nInstalled-Size: {}\n\
         Depends: {depends}\n{}Section: admin\nPriority: optional\nDescription: {}\n {}\n",
        package.name,
        maintainer(),
        size.split_whitespace().next().unwrap_or("0"),
        package.recommends.map(|other| format!("Recommends: {other}\n")).unwrap_or_default(),
        package.summary,
        ABOUT.replace('\n', "\n ")
    );
    fs::write(tree.join("DEBIAN/control"), control)?;
    fs::write(tree.join("DEBIAN/md5sums"), sums)?;
    let settings = package.files.iter().filter(|(_, to)| to.starts_with("etc/"));
    let settings = String::from_iter(settings.map(|(_, to)| format!("/{to}\n")));
    if !settings.is_empty() {
        fs::write(tree.join("DEBIAN/conffiles"), settings)?;
    }
    set_modes(&tree)?;
    let path = out.join(format!("{}_{version}_{architecture}.deb", package.name));
    tools::output(
        Command::new("dpkg-deb").args(compression).args(["--root-owner-group", "--build"]).arg(&tree).arg(&path),
    )?;
    Ok(path)
}

fn add_notices(docs: &Path, version: &Version<'_>) -> Result<()> {
    let licence = "Copyright: the Custos authors\nLicense: Apache-2.0, as in /usr/share/common-licenses/Apache-2.0\n";
    fs::write(docs.join("copyright"), licence)?;
    let date = tools::output(Command::new("date").arg("--rfc-email"))?;
    let entry = format!(
        "custos ({version}) unstable; urgency=medium\n\n  * Built from the source tree.\n\n -- {}  {date}",
        maintainer()
    );
    fs::write(docs.join("changelog.Debian"), entry)?;
    gzip(&docs.join("changelog.Debian"))
}

/// The packages that hold the program's shared libraries, at the versions that it needs.
fn libraries_of(program: &Path, work: &Path) -> Result<String> {
    // The tool insists on a source package.
    fs::create_dir_all(work.join("debian"))?;
    fs::write(work.join("debian/control"), "")?;
    let mut find = Command::new("dpkg-shlibdeps");
    let found = tools::output(find.args(["-O", "--ignore-missing-info"]).arg(program).current_dir(work))?;
    Ok(found.trim().strip_prefix("shlibs:Depends=").context("dpkg-shlibdeps found no library")?.into())
}

/// Whoever builds the packages, if they say who they are.
fn maintainer() -> String {
    let variable = |name, default: &str| std::env::var(name).unwrap_or_else(|_| default.into());
    format!("{} <{}>", variable("DEBFULLNAME", "Local Custos build"), variable("DEBEMAIL", "root@localhost"))
}
