//! `cargo xtask release-check install`: what `dist` builds, the Helm chart and the Ansible role.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::package::{self, Architecture};
use crate::{peers, system_test, tools};

pub(crate) fn run() -> Result<()> {
    ensure!(std::env::consts::ARCH == "x86_64" && tools::is_root()?, "this needs root on an x86-64 machine");
    let helpers = install_helpers()?;
    let native = package::build_for_all(Architecture::X86_64, "1")?;
    let foreign = package::build_for_all(Architecture::Aarch64, "1")?;
    for dist in [&native, &foreign] {
        run_script("packages.sh", dist, &helpers)?;
        run_script("demo.sh", dist, &helpers)?;
    }
    run_script("chart.sh", &native, &helpers)?;
    run_in_guest(&native)
}

/// Gives their folder. Installed as usual, two of them would change how this machine's kernel works.
fn install_helpers() -> Result<PathBuf> {
    let dir = peers::unpack("install-helpers", &[&["qemu-user-static", "auditd", "jq"]])?;
    if !dir.join("python/bin/yq").exists() {
        tools::output(Command::new("python3").args(["-m", "venv"]).arg(dir.join("python")))?;
        tools::output(Command::new(dir.join("python/bin/pip")).args(["install", "kubernetes-validate", "yq"]))?;
    }
    if !dir.join("helm/bin/helm").exists() {
        let mut create = Command::new("micromamba");
        create.args(["create", "--yes", "--channel", "conda-forge", "--prefix"]).arg(dir.join("helm"));
        tools::output(create.arg("kubernetes-helm")).context("helm comes from conda-forge")?;
    }
    Ok(dir)
}

/// Its mounts, processes and addresses end with it. In a user namespace, so does its emulator for other CPUs.
fn run_script(name: &str, dist: &Path, helpers: &Path) -> Result<()> {
    eprintln!("-- {name}, on {}", dist.display());
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]);
    tools::run(unshare.arg(tools::root().join("crates/dev/install-test").join(name)).args([dist, helpers]))
}

fn run_in_guest(dist: &Path) -> Result<()> {
    let (scripts, work) = (system_test::scripts(), system_test::work_dir());
    let (guest, job) = (work.join("install-guest"), work.join("install"));
    tools::output(Command::new(scripts.join("build-guest.sh")).arg(&guest).arg("ansible-core,python3-apt,rpm"))?;
    let _ = fs::remove_dir_all(&job);
    tools::run(Command::new("cp").arg("-r").arg(scripts.join("install")).arg(&job))?;
    let parts = [scripts.join("job/helpers.sh"), tools::root().join("deploy/ansible"), dist.to_owned()];
    tools::run(Command::new("cp").arg("-r").args(parts).arg(&job))?;
    tools::run(Command::new(scripts.join("run-guest.sh")).arg(guest).arg(job).arg(work.join("install-out")))
}
