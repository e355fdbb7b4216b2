//! The demo's folder and processes. Nothing outlives the demo, however it ends.
//!
//! Every process is this same binary, acting as one of the three commands, so the demo needs nothing else installed.

use std::ffi::OsString;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use custos_host::cli::terminal::print;
use custos_host::os::listen::{self, Reserved};
use rustix::process::{self, Pid, Signal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use tempfile::TempDir;

const CHILD_FLAG: &str = "--demo-child-of";
/// For the collector and five nodes.
const PORTS: usize = 6;
const PATIENCE: Duration = Duration::from_secs(300);

/// If the demo started this process, runs the command that it asked for.
pub(crate) fn run_as_child() -> Option<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    arguments.next().filter(|flag| flag == CHILD_FLAG)?;
    let demo = arguments.next()?.to_str()?.parse().ok().and_then(Pid::from_raw);
    // This holds even if the demo is killed outright. The check after it covers a demo that is gone already.
    if process::set_parent_process_death_signal(Some(Signal::KILL)).is_err() || process::getppid() != demo {
        return Some(ExitCode::from(2));
    }
    let arguments: Vec<OsString> = arguments.collect();
    Some(match arguments.first()?.to_str()? {
        "custos-node" => custos_node::main(arguments),
        "custos-reconstruct" => custos_reconstruct::main(arguments),
        _ => crate::admin_main(arguments),
    })
}

pub(super) struct Stage {
    dir: TempDir,
    pub(super) ports: Vec<Reserved>,
    is_interrupted: Arc<AtomicBool>,
}

/// Killed when dropped.
pub(super) struct Daemon(Child);

impl Stage {
    pub(super) fn new() -> Result<Self> {
        let is_interrupted = Arc::default();
        for signal in [SIGINT, SIGTERM, SIGHUP, SIGQUIT] {
            signal_hook::flag::register(signal, Arc::clone(&is_interrupted))?;
        }
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let dir = tempfile::Builder::new().prefix("custos-demo-").permissions(private).tempdir();
        let ports = listen::reserve_free_ports(Ipv4Addr::LOCALHOST, PORTS).context("cannot listen on loopback")?;
        Ok(Self { dir: dir.context("cannot make a temporary folder; set TMPDIR")?, ports, is_interrupted })
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub(super) fn start(&self, command: &str) -> Result<Daemon> {
        self.spawn(command, File::options().create(true).append(true).open(self.path("daemons.txt"))?)
    }

    /// Gives the exit status, and stdout and stderr together.
    pub(super) fn output(&self, command: &str) -> Result<(Option<i32>, String)> {
        let mut process = self.spawn(command, File::create(self.path("output.txt"))?)?;
        self.wait_until(&format!("`{command}` ends"), || Ok(process.0.try_wait()?.is_some()))?;
        Ok((process.0.wait()?.code(), fs::read_to_string(self.path("output.txt"))?))
    }

    pub(super) fn run(&self, command: &str, expected_status: i32) -> Result<String> {
        let (status, output) = self.output(command)?;
        ensure!(
            status == Some(expected_status),
            "`{command}` did not end with status {expected_status}:\n{output}{}",
            self.daemons_said()
        );
        Ok(output)
    }

    /// Prints the command and runs it.
    pub(super) fn announce(&self, command: &str, expected_status: i32) -> Result<()> {
        print(format_args!("   $ {command}"))?;
        self.run(command, expected_status).map(drop)
    }

    /// Prints the command and its output.
    pub(super) fn show(&self, command: &str, expected_status: i32) -> Result<()> {
        print(format_args!("   $ {command}"))?;
        self.run(command, expected_status)?.lines().try_for_each(|line| print(format!("     {line}").trim_end()))
    }

    pub(super) fn json(&self, command: &str) -> Result<serde_json::Value> {
        let (_, output) = self.output(command)?;
        serde_json::from_str(&output).with_context(|| format!("`{command}` said: {output}{}", self.daemons_said()))
    }

    pub(super) fn wait_until(&self, what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
        let began = Instant::now();
        loop {
            ensure!(
                !self.is_interrupted.load(Ordering::Relaxed),
                "interrupted; the demo's processes and files are gone"
            );
            if holds()? {
                return Ok(());
            }
            ensure!(began.elapsed() < PATIENCE, "gave up waiting until {what}{}", self.daemons_said());
            std::thread::sleep((began.elapsed() / 4).clamp(Duration::from_millis(2), Duration::from_millis(100)));
        }
    }

    fn spawn(&self, command: &str, output: File) -> Result<Daemon> {
        let mut child = Command::new(std::env::current_exe()?);
        child.args([CHILD_FLAG, &std::process::id().to_string()]).args(command.split(' ')).current_dir(self.dir.path());
        // In a group of its own, Ctrl-C does not reach it before the demo can tidy up.
        child.process_group(0).env_remove("CUSTOS_LOG").stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        Ok(Daemon(child.spawn().with_context(|| format!("cannot start `{command}`"))?))
    }

    fn daemons_said(&self) -> String {
        fs::read_to_string(self.path("daemons.txt"))
            .map(|said| format!("\nThe daemons said:\n{said}"))
            .unwrap_or_default()
    }
}

impl Daemon {
    pub(super) fn signal(&self, signal: Signal) -> Result<()> {
        Ok(process::kill_process(Pid::from_child(&self.0), signal)?)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
