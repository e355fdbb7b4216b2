//! `cargo xtask release-check install`: what `dist` builds, the SELinux module, the Helm chart and the Ansible role.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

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
    let runner = system_test::scripts().join("job/job.sh");
    run_in_guest("rpms", "rpm,selinux-policy-default,policycoreutils,selinux-utils", &[&native, &runner])?;
    run_in_guest("role", "ansible-core,python3-apt", &[&native, &tools::root().join("deploy/ansible")])
}

/// Gives their folder. Installed as usual, two of them would change how this machine's kernel works.
fn install_helpers() -> Result<PathBuf> {
    let dir = peers::unpack("install-helpers", &[&["qemu-user-static", "auditd", "jq"]])?;
    if !dir.join("python/bin/yq").exists() {
        tools::output(Command::new("python3").args(["-m", "venv"]).arg(dir.join("python")))?;
        tools::output(Command::new(dir.join("python/bin/pip")).args(["install", "kubernetes-validate", "yq"]))?;
    }
    if !dir.join("helm/bin/helm").exists() {
        peers::install_from_conda_forge(&dir.join("helm"), &["kubernetes-helm"])?;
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

/// Runs the job of that name in a guest of its own, which has those further packages.
fn run_in_guest(name: &str, packages: &str, parts: &[&Path]) -> Result<()> {
    eprintln!("-- {name}, in a guest");
    let (scripts, work) = (system_test::scripts(), system_test::work_dir());
    let (guest, job) = (work.join(format!("{name}-guest")), system_test::copy_job(name)?);
    tools::output(Command::new(scripts.join("build-guest.sh")).arg(&guest).arg(packages))?;
    tools::run(Command::new("cp").arg("-r").args(parts).arg(&job))?;
    tools::run(Command::new(scripts.join("run-guest.sh")).arg(guest).arg(job).arg(work.join(format!("{name}-out"))))
}
