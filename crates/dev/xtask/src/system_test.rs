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
    run_job(&prepare_job("job", "syslog-shim/chatter.c")?)
}

/// Without the long steps.
pub(crate) fn run_quickly() -> Result<()> {
    let job = prepare_job("job", "syslog-shim/chatter.c")?;
    LONG_STEPS.iter().try_for_each(|step| fs::remove_file(job.join("steps").join(step)))?;
    run_job(&job)
}

fn run_job(job: &Path) -> Result<()> {
    // The same build under a later version, to upgrade to.
    package::build("2", package::UNCOMPRESSED, &job.join("new"))?;
    let host = VmHost::start(package::binaries()?)?;
    let out = boot(job, Some(&host.memory()))?;
    host.check(&out)
}

pub(crate) fn measure_rules() -> Result<()> {
    let job = prepare_job("overhead", "crates/dev/system-test/overhead/worker.c")?;
    fs::copy(tools::root().join("crates/dev/system-test/job/helpers.sh"), job.join("helpers.sh"))?;
    boot(&job, None).map(drop)
}

/// A copy of the scripts in `name`, with the packages and one program.
fn prepare_job(name: &str, source: &str) -> Result<PathBuf> {
    let job = work_dir().join(name);
    let _ = fs::remove_dir_all(&job);
    fs::create_dir_all(work_dir())?;
    tools::run(Command::new("cp").arg("-r").arg(tools::root().join("crates/dev/system-test").join(name)).arg(&job))?;
    package::build("1", package::UNCOMPRESSED, &job.join("old"))?;
    let program = job.join(Path::new(source).file_stem().unwrap_or_default());
    let mut compile = Command::new("cc");
    compile.args(["-O2", "-D_FORTIFY_SOURCE=2", "-pthread", "-o"]).arg(program).arg(tools::root().join(source));
    tools::run(&mut compile).map(|()| job)
}

/// Gives the folder with what the job left in `/out`.
fn boot(job: &Path, memory: Option<&Path>) -> Result<PathBuf> {
    let (guest, out) = (build_guest()?, work_dir().join("out"));
    let mut run = Command::new(tools::root().join("crates/dev/system-test/run-guest.sh"));
    tools::run(run.arg(guest).arg(job).arg(&out).envs(memory.map(|memory| ("MEMORY", memory))))
        .with_context(|| format!("the guest's job failed; its console and journal are in {}", out.display()))?;
    Ok(out)
}

pub(crate) fn build_guest() -> Result<PathBuf> {
    eprintln!("Building the guest, unless it is there");
    let guest = work_dir().join("guest");
    tools::output(Command::new(tools::root().join("crates/dev/system-test/build-guest.sh")).arg(&guest)).map(|_| guest)
}

pub(crate) fn work_dir() -> PathBuf {
    tools::target().join("system-test")
}
