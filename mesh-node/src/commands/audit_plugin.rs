//! `custos-node audit-plugin`: what the plugin needs of the node's folder and of the system.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use custos_sources::auditd::{self, DEFAULT_SPOOL_BYTES, PluginHost};
use parking_lot::Mutex;
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::config::folder::Folder;

/// The facility `daemon`, and the severity `warning`.
const SYSLOG_PRIORITY: u8 = 3 * 8 + 4;
/// Where auditd writes its state when it gets SIGCONT. Newer versions have a folder of their own.
const STATE_REPORTS: [&str; 2] = ["/run/audit/auditd.state", "/run/auditd.state"];

struct Host<'a> {
    folder: &'a Folder,
    /// The last that was valid.
    limit: Mutex<u64>,
    was_reloaded: Arc<AtomicBool>,
    /// Set once the report exists, whether or not it could be opened.
    state_report: OnceLock<Option<File>>,
}

pub(crate) fn run(folder: &Folder) -> Result<()> {
    // auditd sends this at each reload. The limit is read anew without it.
    let was_reloaded = Arc::default();
    signal_hook::flag::register(SIGHUP, Arc::clone(&was_reloaded))?;
    let (stop, signalled) = UnixStream::pair()?;
    for signal in [SIGTERM, SIGINT] {
        signal_hook::low_level::pipe::register(signal, signalled.try_clone()?)?;
    }
    ensure!(!io::stdin().is_terminal(), "auditd starts this command; to seal a file, use `custos-node feed`");
    // No buffer may stand between the descriptor that is polled and the reader.
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let host = Host { folder, limit: Mutex::new(DEFAULT_SPOOL_BYTES), was_reloaded, state_report: OnceLock::new() };
    // Only root may open the report, and the plugin is about to become another user.
    make_empty_state_report();
    host.state_report();
    // It ends when this is dropped, with its standard input.
    let _helper = is_child_of_auditd().then(|| {
        start_helper(folder)
            .inspect_err(|error| host.warn(&format!("cannot start the helper that watches the kernel: {error}")))
    });
    auditd::run_plugin(input, stop.as_fd(), &host)
}

/// `custos-node audit-watch`, which the plugin starts while it is still root.
pub(crate) fn watch(folder: &Folder) -> Result<()> {
    ensure!(folder.0.is_dir(), "there is no folder {}", folder.0.display());
    rustix::thread::set_keep_capabilities(true)?;
    custos_host::os::process::become_owner_of(&folder.0)?;
    let with_both = keep_only(CapabilitySet::AUDIT_CONTROL | CapabilitySet::AUDIT_WRITE);
    let probe = with_both.ok().and_then(|()| auditd::Probe::send(&folder.spool()));
    let watch = || auditd::watch_kernel(&folder.spool(), io::stdin().as_fd(), probe);
    let watched = keep_only(CapabilitySet::AUDIT_CONTROL).and_then(|()| watch());
    watched.inspect_err(|_| auditd::leave_kernel_unwatched(&folder.spool()))
}

fn keep_only(kept: CapabilitySet) -> Result<()> {
    Ok(set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )?)
}

fn start_helper(folder: &Folder) -> io::Result<Child> {
    Command::new(std::env::current_exe()?).args(["audit-watch", "--dir"]).arg(&folder.0).stdin(Stdio::piped()).spawn()
}

fn is_child_of_auditd() -> bool {
    std::fs::read(format!("/proc/{}/comm", std::os::unix::process::parent_id())).is_ok_and(|name| name == b"auditd\n")
}

/// auditd writes into the file that is there, and removes it when it stops. So one that is opened now shows every report.
fn make_empty_state_report() {
    let mut paths = STATE_REPORTS.iter().map(Path::new).filter(|path| path.parent().is_some_and(Path::is_dir));
    if let Some(path) = paths.next().filter(|_| is_child_of_auditd()) {
        let _ = File::options().write(true).create_new(true).mode(0o640).open(path);
    }
}

fn is_roots_alone(file: &File) -> bool {
    file.metadata().is_ok_and(|metadata| metadata.uid() == 0 && metadata.mode() & 0o022 == 0)
}

impl PluginHost for Host<'_> {
    fn spool(&self) -> Result<PathBuf> {
        // If root made the folder, the daemon could not read it.
        ensure!(self.folder.0.is_dir(), "there is no folder {}", self.folder.0.display());
        custos_host::os::process::become_owner_of(&self.folder.0).map(|()| self.folder.spool())
    }

    fn limit(&self) -> u64 {
        let mut limit = self.limit.lock();
        *limit = crate::config::Config::read(self.folder).map_or(*limit, |config| config.sources.spool_bytes());
        *limit
    }

    fn take_reload(&self) -> bool {
        self.was_reloaded.swap(false, Ordering::Relaxed)
    }

    fn state_report(&self) -> Option<&File> {
        if self.state_report.get().is_none() {
            let path = STATE_REPORTS.iter().map(Path::new).find(|path| path.exists())?;
            self.state_report.get_or_init(|| File::open(path).ok().filter(is_roots_alone));
        }
        self.state_report.get()?.as_ref()
    }

    fn warn(&self, text: &str) {
        // auditd gives its plugins no stderr.
        if std::fs::read_link("/proc/self/fd/2").is_ok_and(|stderr| stderr.as_os_str() != "/dev/null") {
            return tracing::warn!("{text}");
        }
        let message = format!("<{SYSLOG_PRIORITY}>custos-audit-plugin[{}]: {text}", std::process::id());
        let socket = UnixDatagram::unbound().and_then(|socket| socket.set_nonblocking(true).map(|()| socket));
        let _ = socket.and_then(|socket| socket.send_to(message.as_bytes(), "/dev/log"));
    }
}
