//! Other people's programs, which benchmarks and checks run beside Custos.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::tools;

/// Those of one line can be installed together.
const PACKAGES: [&[&str]; 3] = [
    &["rsyslog", "rsyslog-relp", "rsyslog-gnutls"],
    &["syslog-ng-core", "syslog-ng-mod-slog"],
    &["systemd", "libsystemd-shared", "systemd-journal-remote"],
];

/// Installing them would start daemons, and two of them conflict. So they are unpacked, with what they need.
pub(crate) fn unpack_peers() -> Result<PathBuf> {
    ensure!(
        Path::new("/etc/machine-id").exists(),
        "journald's tools need a file /etc/machine-id; an empty one will do"
    );
    unpack("peers", &PACKAGES)
}

/// Gives the folder of that name in `target`.
pub(crate) fn unpack(name: &str, packages: &[&[&str]]) -> Result<PathBuf> {
    let root = tools::target().join(name);
    let listed = packages.concat().join(" ");
    if fs::read_to_string(root.join("complete")).ok().as_ref() != Some(&listed) {
        eprintln!("Downloading from Debian: {listed}");
        let downloads = tempfile::tempdir()?;
        packages.iter().try_for_each(|packages| download(packages, downloads.path()))?;
        fs::create_dir_all(&root)?;
        for package in fs::read_dir(downloads.path())? {
            tools::output(Command::new("dpkg-deb").arg("--extract").arg(package?.path()).arg(&root))?;
        }
        fs::write(root.join("complete"), listed)?;
    }
    Ok(root)
}

fn download(packages: &[&str], dir: &Path) -> Result<()> {
    let mut simulate = Command::new("apt-get");
    simulate.args(["install", "--simulate", "--no-install-recommends"]).args(packages).env("LC_ALL", "C");
    let plan = tools::output(&mut simulate).context("the peers come from Debian 12; run `apt-get update`")?;
    let lacking = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
    let mut names = Vec::from_iter(lacking.filter(|name| !packages.contains(name)));
    names.extend(packages);
    tools::output(Command::new("apt-get").arg("download").args(names).current_dir(dir)).map(drop)
}

/// For programs that Debian lacks.
pub(crate) fn install_from_conda_forge(dir: &Path, packages: &[&str]) -> Result<()> {
    let mut create = Command::new("micromamba");
    create.args(["create", "--yes", "--channel", "conda-forge", "--prefix"]).arg(dir).args(packages);
    tools::output(&mut create)
        .with_context(|| format!("cannot get {} from conda-forge", packages.join(" and ")))
        .map(drop)
}
