//! `cargo xtask system-test` and `measure rules`: the packages in a Debian guest, beside real systemd and auditd.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::vm_host::VmHost;
use crate::{package, tools};

/// No other step builds on these, and they take most of the time.
const LONG_STEPS: [&str; 9] = [
    "05-restarts.sh",
    "06-full-disk.sh",
    "08-adaptive.sh",
    "09-reboot.sh",
    "10-after-reboot.sh",
    "11-burst.sh",
    "12-wipe.sh",
    "13-audit-queue.sh",
    "14-coverage.sh",
];

pub(crate) fn run() -> Result<()> {
    run_job(&prepare_job("job")?)
}

/// Without the long steps.
pub(crate) fn run_quickly() -> Result<()> {
    let job = prepare_job("job")?;
    LONG_STEPS.iter().try_for_each(|step| fs::remove_file(job.join("steps").join(step)))?;
    run_job(&job)
}

fn run_job(job: &Path) -> Result<()> {
    add_later_packages(job)?;
    add_program(job, &tools::root().join("syslog-shim/chatter.c"), &[])?;
    let host = VmHost::start(package::binaries()?, "")?;
    let out = boot(&mut guest_command(job, Some(&host.memory()))?)?;
    host.check(&out)
}

pub(crate) fn measure_rules() -> Result<()> {
    let job = prepare_job("overhead")?;
    add_program(&job, &job.join("worker.c"), &[])?;
    boot(guest_command(&job, None)?.env("THREAD", "multi")).map(drop)
}

/// A copy of the scripts in `name`, with the packages.
pub(crate) fn prepare_job(name: &str) -> Result<PathBuf> {
    let job = copy_job(name)?;
    package::build("1", package::UNCOMPRESSED, &job.join("old")).map(|_| job)
}

/// A copy of the scripts in `name`, with the helpers that all jobs share.
pub(crate) fn copy_job(name: &str) -> Result<PathBuf> {
    let job = work_dir().join(name);
    let _ = fs::remove_dir_all(&job);
    fs::create_dir_all(work_dir())?;
    tools::run(Command::new("cp").arg("-r").arg(scripts().join(name)).arg(&job))?;
    fs::copy(scripts().join("job/helpers.sh"), job.join("helpers.sh"))?;
    Ok(job)
}

/// The same build under a later version, to upgrade to.
pub(crate) fn add_later_packages(job: &Path) -> Result<()> {
    package::build("2", package::UNCOMPRESSED, &job.join("new")).map(drop)
}

pub(crate) fn add_program(job: &Path, source: &Path, flags: &[&str]) -> Result<()> {
    let mut compile = Command::new("cc");
    compile.args(["-O2", "-D_FORTIFY_SOURCE=2", "-pthread"]).args(flags).arg(source);
    tools::run(compile.arg("-o").arg(job.join(source.file_stem().unwrap_or_default())))
}

/// Gives the folder with what the job left in `/out`.
fn boot(guest: &mut Command) -> Result<PathBuf> {
    let out = work_dir().join("out");
    tools::run(guest)
        .with_context(|| format!("the guest's job failed; its console and journal are in {}", out.display()))?;
    Ok(out)
}

/// Further arguments go to QEMU.
pub(crate) fn guest_command(job: &Path, memory: Option<&Path>) -> Result<Command> {
    let mut run = Command::new(scripts().join("run-guest.sh"));
    run.arg(build_guest()?).arg(job).arg(work_dir().join("out")).envs(memory.map(|memory| ("MEMORY", memory)));
    Ok(run)
}

pub(crate) fn scripts() -> PathBuf {
    tools::root().join("crates/dev/system-test")
}

pub(crate) fn build_guest() -> Result<PathBuf> {
    eprintln!("Building the guest, unless it is there");
    let guest = work_dir().join("guest");
    tools::output(Command::new(scripts().join("build-guest.sh")).arg(&guest)).map(|_| guest)
}

pub(crate) fn work_dir() -> PathBuf {
    tools::target().join("system-test")
}
