//! The system test's other half: a node on this machine that seals what the guest puts in their shared memory.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::tools;

/// As in `crates/dev/system-test/job/steps/15-vm-syslog.sh`: with the syslog daemon running, and again with it stopped.
const MESSAGES: usize = 10_000;
const PATIENCE: Duration = Duration::from_secs(180);

pub(crate) struct VmHost {
    binaries: PathBuf,
    dir: TempDir,
    daemons: Vec<Child>,
}

/// On a loopback address of this process's own, and below the ports that the kernel hands out.
fn own_address() -> String {
    static PORTS: AtomicU16 = AtomicU16::new(17400);
    let [.., high, low] = std::process::id().to_be_bytes();
    format!("127.253.{high}.{low}:{}", PORTS.fetch_add(1, Ordering::Relaxed))
}

impl VmHost {
    /// `more_settings` are for the guest's source.
    pub(crate) fn start(binaries: PathBuf, more_settings: &str) -> Result<Self> {
        let mut host = Self { binaries, dir: tempfile::tempdir()?, daemons: Vec::new() };
        let [admin, node] = [(); 2].map(|()| own_address());
        tools::output(&mut host.command(&format!("custos-admin init --dir admin --listen {admin}")))?;
        let init = format!("custos-node init --dir node --name host --fleet admin/fleet.toml --listen {node}");
        tools::output(&mut host.command(&init))?;
        tools::output(&mut host.command("custos-admin enrol --dir admin node"))?;
        File::create(host.memory())?.set_len(16 << 20)?;
        let source = format!("[sources.guest]\nkind = 'vm'\nmemory = '{}'\n{more_settings}", host.memory().display());
        fs::write(host.dir.path().join("node/config.toml"), format!("version = 1\nlisten = '{node}'\n{source}"))?;
        fs::write(
            host.dir.path().join("admin/config.toml"),
            format!("version = 1\nlisten = '{admin}'\nhttp = 'off'\n"),
        )?;
        for line in ["custos-admin run --dir admin", "custos-node run --dir node"] {
            let daemon = host.command(line).stderr(Stdio::null()).spawn()?;
            host.daemons.push(daemon);
        }
        host.wait_for_status(|status| status["enrolled"] == true).map(|()| host)
    }

    pub(crate) fn memory(&self) -> PathBuf {
        self.dir.path().join("memory")
    }

    /// `out` has the syslog daemon's file, as the intruder left it.
    pub(crate) fn check(&self, out: &Path) -> Result<()> {
        self.wait_for_status(|status| status["sources"]["guest"].as_u64() >= Some(2 * MESSAGES as u64 + 1))?;
        let sealed = self.sealed()?;
        let texts =
            sealed.lines().filter(|line| line.contains(" web-1 chatter[")).filter_map(|line| line.split_once("]: "));
        let expected =
            (0..2 * MESSAGES).map(|it| format!("message {} of thread 0: No such file or directory", it % MESSAGES));
        ensure!(
            texts.map(|(_, text)| text.to_owned()).eq(expected),
            "the host's node lacks some of the guest's messages"
        );

        let mut diff =
            self.command("custos-reconstruct diff --fleet admin/fleet.toml case --source guest --syslog=local3 --json");
        let output = diff.arg(out.join("chatter.log")).output()?;
        let differences =
            serde_json::Deserializer::from_slice(&output.stdout).into_iter().collect::<Result<Vec<Value>, _>>()?;
        let found = Vec::from_iter(differences.iter().map(|it| json!([it["kind"], it["line"]])));
        let mut expected = vec![json!(["edited", 101]), json!(["deleted", null]), json!(["edited", 7000])];
        expected.extend(vec![json!(["deleted", null]); MESSAGES]);
        let sum = String::from_utf8_lossy(&output.stderr);
        ensure!(
            found == expected && output.status.code() == Some(1),
            "diff does not name the intruder's changes: {sum}"
        );
        println!("The host's node has all {} messages of the guest. {}", 2 * MESSAGES, sum.trim());
        Ok(())
    }

    /// The guest's records so far. They are in the bundle `case` too.
    pub(crate) fn sealed(&self) -> Result<String> {
        let fetch = "custos-reconstruct fetch --dir admin --node host --source guest --output guest.log --bundle case";
        tools::output(&mut self.command(fetch))?;
        Ok(fs::read_to_string(self.dir.path().join("guest.log"))?)
    }

    pub(crate) fn wait_for_status(&self, holds: impl Fn(&Value) -> bool) -> Result<()> {
        let began = Instant::now();
        loop {
            let status = tools::output(&mut self.command("custos-node status --dir node --json"))?;
            if holds(&serde_json::from_str(&status).context("the status is no JSON")?) {
                return Ok(());
            }
            ensure!(began.elapsed() < PATIENCE, "gave up waiting for the host's node: {status}");
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    fn command(&self, line: &str) -> Command {
        let mut words = line.split(' ');
        let mut command = Command::new(self.binaries.join(words.next().unwrap_or_default()));
        command.args(words).current_dir(self.dir.path());
        command
    }
}

impl Drop for VmHost {
    fn drop(&mut self) {
        for daemon in &mut self.daemons {
            let _ = daemon.kill().and_then(|()| daemon.wait());
        }
    }
}
