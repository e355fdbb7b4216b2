//! `custos-node audit-plugin`: what the plugin needs of the node's folder and of the system.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use custos_sources::auditd::{self, DEFAULT_SPOOL_BYTES, PluginHost};
use parking_lot::Mutex;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::folder::Folder;

/// The facility `daemon`, and the severity `warning`.
const SYSLOG_PRIORITY: u8 = 3 * 8 + 4;

struct Host<'a> {
    folder: &'a Folder,
    /// The last that was valid.
    limit: Mutex<u64>,
}

pub(crate) fn run(folder: &Folder) -> Result<()> {
    // auditd sends this at each reload. The limit is read anew without it.
    signal_hook::flag::register(SIGHUP, Default::default())?;
    let (stop, signalled) = UnixStream::pair()?;
    for signal in [SIGTERM, SIGINT] {
        signal_hook::low_level::pipe::register(signal, signalled.try_clone()?)?;
    }
    ensure!(!io::stdin().is_terminal(), "auditd starts this command; to seal a file, use `custos-node feed`");
    // No buffer may stand between the descriptor that is polled and the reader.
    let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    auditd::run_plugin(input, stop.as_fd(), &Host { folder, limit: Mutex::new(DEFAULT_SPOOL_BYTES) })
}

impl PluginHost for Host<'_> {
    fn spool(&self) -> Result<PathBuf> {
        // If root made the folder, the daemon could not read it.
        ensure!(self.folder.0.is_dir(), "there is no folder {}", self.folder.0.display());
        custos_host::process::become_owner_of(&self.folder.0).map(|()| self.folder.spool())
    }

    fn limit(&self) -> u64 {
        let mut limit = self.limit.lock();
        *limit = self.folder.config().map_or(*limit, |config| config.sources.spool_bytes());
        *limit
    }

    fn warn(&self, text: &str) {
        // auditd gives its plugins no stderr.
        if std::fs::read_link("/proc/self/fd/2").is_ok_and(|stderr| stderr.as_os_str() != "/dev/null") {
            return log::warn!("{text}");
        }
        let message = format!("<{SYSLOG_PRIORITY}>custos-audit-plugin[{}]: {text}", std::process::id());
        let socket = UnixDatagram::unbound().and_then(|socket| socket.set_nonblocking(true).map(|()| socket));
        let _ = socket.and_then(|socket| socket.send_to(message.as_bytes(), "/dev/log"));
    }
}
