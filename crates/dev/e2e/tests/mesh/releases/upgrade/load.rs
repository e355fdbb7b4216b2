//! A writer that gives every host the same lines, in a followed file and through the audit plugin.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::Build;
use crate::ingest::sources::numbered;
use crate::support::harness::{Killed, Mesh, wait_until};

const LINES_PER_STEP: usize = 20;
const STEP: Duration = Duration::from_millis(20);

pub(super) struct Load {
    shared: Arc<Mutex<Shared>>,
    writer: JoinHandle<()>,
}

struct Shared {
    hosts: BTreeMap<String, Host>,
    lines: usize,
    is_finished: bool,
}

struct Host {
    log: PathBuf,
    plugin: Killed,
}

pub(super) fn audit_records(lines: Range<usize>) -> String {
    lines.map(|line| format!("type=USER msg=audit(1700000000.000:{}): pid=7 msg='line {line}'\n", line + 1)).collect()
}

impl Load {
    pub(super) fn start(mesh: &Mesh, hosts: &[&str]) -> Self {
        let host = |name: &&str| {
            let plugin = start_plugin(mesh, name, Build::Released);
            (name.to_string(), Host { log: mesh.path(format!("{name}.log")), plugin })
        };
        let shared = Shared { hosts: hosts.iter().map(host).collect(), lines: 0, is_finished: false };
        let shared = Arc::new(Mutex::new(shared));
        // If the test fails, the writer ends with it.
        let for_writer = Arc::downgrade(&shared);
        let writer = thread::spawn(move || {
            while for_writer.upgrade().is_some_and(|shared| shared.lock().unwrap().write_more()) {
                thread::sleep(STEP);
            }
        });
        Self { shared, writer }
    }

    pub(super) fn wait_for_more(&self) {
        let lines = || self.shared.lock().unwrap().lines;
        let goal = lines() + 10 * LINES_PER_STEP;
        wait_until("more is written", || lines() >= goal);
    }

    pub(super) fn rotate(&mut self, host: &str) {
        let shared = self.shared.lock().unwrap();
        let log = &shared.hosts[host].log;
        fs::rename(log, log.with_added_extension("1")).unwrap();
    }

    /// As auditd does it: the old one is given all its input first.
    pub(super) fn upgrade_plugin(&mut self, mesh: &Mesh, name: &str) {
        let mut shared = self.shared.lock().unwrap();
        let host = shared.hosts.get_mut(name).unwrap();
        host.end_plugin();
        host.plugin = start_plugin(mesh, name, Build::Current);
    }

    /// Gives the number of lines.
    pub(super) fn finish(self) -> usize {
        self.shared.lock().unwrap().is_finished = true;
        self.writer.join().unwrap();
        let mut shared = self.shared.lock().unwrap();
        shared.hosts.values_mut().for_each(Host::end_plugin);
        shared.lines
    }
}

impl Shared {
    /// Says whether to go on.
    fn write_more(&mut self) -> bool {
        let lines = self.lines..self.lines + LINES_PER_STEP;
        for Host { log, plugin } in self.hosts.values_mut() {
            let mut file = File::options().create(true).append(true).open(log).unwrap();
            file.write_all(numbered(lines.clone()).as_bytes()).unwrap();
            plugin.0.stdin.as_mut().unwrap().write_all(audit_records(lines.clone()).as_bytes()).unwrap();
        }
        self.lines = lines.end;
        !self.is_finished
    }
}

impl Host {
    fn end_plugin(&mut self) {
        drop(self.plugin.0.stdin.take());
        assert!(self.plugin.0.wait().unwrap().success());
    }
}

fn start_plugin(mesh: &Mesh, host: &str, build: Build) -> Killed {
    let mut plugin = mesh.command(&build.line(mesh, &format!("custos-node audit-plugin --dir {host}")));
    Killed(plugin.stdin(Stdio::piped()).spawn().unwrap())
}
