//! `cargo xtask capture-test` and `measure capture`: `custos-capture` in the guest's kernel.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Child;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};

use crate::system_test::{add_program, guest_command, prepare_job, scripts, work_dir};
use crate::vm_host::VmHost;
use crate::{package, tools};

/// As in `crates/dev/system-test/capture/workload.c`.
const SIGNAL_AT: u64 = 2048;
const RUNS: u32 = 100;
const DEFAULT_DELAY: Duration = Duration::from_millis(10);
/// For the node to commit what is in the memory of a VM that stands still.
const PATIENCE: Duration = Duration::from_secs(4);

pub(crate) fn run() -> Result<()> {
    let job = prepare_job("capture")?;
    fs::copy(scripts().join("job/job.sh"), job.join("job.sh"))?;
    add_program(&job, &scripts().join("capture/workload.c"), &["-static"])?;
    let host = VmHost::start(package::binaries()?, "capture = true")?;
    let pid_file = work_dir().join("qemu.pid");
    let mut command = guest_command(&job, Some(&host.memory()))?;
    // This times a race between two CPUs, so they have to run at once.
    let mut guest = command.env("THREAD", "multi").arg("-pidfile").arg(&pid_file).spawn()?;
    let halted = halt_after_each_gain(&host, &mut guest, &pid_file);
    if guest.try_wait()?.is_none() {
        let _ = signal(&pid_file, Signal::KILL);
    }
    guest.wait()?;
    halted?;
    host.wait_for_status(|status| status["vital_signs"]["root-gain"]["records"].as_u64() >= Some(RUNS.into()))?;
    host.wait_for_status(|status| {
        status["inputs"][0]["error"].as_str().is_some_and(|it| it.contains("no sign of life"))
    })?;
    ensure!(host.sealed()?.contains("op=capture-silent"), "the host's node has not sealed the helper's silence");
    Ok(())
}

/// With one CPU, whose clock ticks once for each instruction.
pub(crate) fn measure() -> Result<()> {
    let job = prepare_job("capture-cost")?;
    add_program(&job, &scripts().join("overhead/worker.c"), &[])?;
    tools::run(guest_command(&job, None)?.args(["-icount", "shift=0,sleep=off", "-smp", "1", "-cpu", "max"]))
}

/// To the host, a VM that is stopped is as one that is killed, and it needs no boot for the next run. The last run kills it.
fn halt_after_each_gain(host: &VmHost, guest: &mut Child, pid_file: &Path) -> Result<()> {
    let chosen = std::env::var("CUSTOS_CAPTURE_DELAY_MS").ok().map(|millis| millis.parse()).transpose()?;
    let delay = chosen.map_or(DEFAULT_DELAY, Duration::from_millis);
    let (memory, mut caught) = (File::options().read(true).write(true).open(host.memory())?, 0);
    let mut longest = Duration::ZERO;
    for run in 1..=RUNS {
        let gained = wait_for_gain(&memory, run, guest)?;
        std::thread::sleep(delay.saturating_sub(gained.elapsed()));
        signal(pid_file, if run < RUNS { Signal::STOP } else { Signal::KILL })?;
        longest = longest.max(gained.elapsed());
        caught += u32::from(is_sealed_soon(host, run)?);
        if run < RUNS {
            memory.write_all_at(&[0; 4], SIGNAL_AT)?;
            signal(pid_file, Signal::CONT)?;
        }
    }
    println!(
        "The VM was halted {delay:?} after a gain of root ({longest:.1?} at the latest). \
         The host's node had the exec and the new user in {caught} of {RUNS} runs."
    );
    ensure!(caught + 1 >= RUNS, "that is too few; a machine that is busy with more needs CUSTOS_CAPTURE_DELAY_MS");
    Ok(())
}

/// Gives the last time at which it had not happened yet.
fn wait_for_gain(memory: &File, run: u32, guest: &mut Child) -> Result<Instant> {
    let (mut signalled, mut not_yet) = ([0; 4], Instant::now());
    loop {
        let now = Instant::now();
        memory.read_exact_at(&mut signalled, SIGNAL_AT)?;
        if u32::from_ne_bytes(signalled) == run {
            return Ok(not_yet);
        }
        not_yet = now;
        ensure!(guest.try_wait()?.is_none(), "the guest's job failed; see {}", work_dir().join("out").display());
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn is_sealed_soon(host: &VmHost, run: u32) -> Result<bool> {
    let (exec, new_user) =
        (format!(" a3=\"{run}\""), format!(" syscall=117 success=yes exit=0 a0=0 a1=0 a2=0 a3={run:x} "));
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        let sealed = host.sealed()?;
        let has_exec = sealed.lines().any(|line| line.contains(" a0=\"gain\" ") && line.ends_with(&exec));
        if has_exec && sealed.lines().any(|line| line.contains(&new_user) && line.contains(" old-uid=2000 ")) {
            return Ok(true);
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(false)
}

fn signal(pid_file: &Path, signal: Signal) -> Result<()> {
    let process = Pid::from_raw(fs::read_to_string(pid_file)?.trim().parse()?).context("QEMU has written no id")?;
    Ok(kill_process(process, signal)?)
}
