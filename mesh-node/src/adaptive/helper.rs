//! `custos-node adapt`: the privileged helper. It has no network and no key.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use custos_host::cli::text;
use custos_host::os::files::Lock;
use custos_host::os::service;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::auditctl::Auditctl;
use super::reports::Reports;
use super::switchboard::{Switch, Switchboard};
use super::{DEFAULT_RUN_DIR, MAX_LINE_BYTES, Report, SOCKET_FILE, Told, rule_file};
use crate::config::folder::Folder;

const QUIET_LIMITS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(86_400)];
/// For a write to the daemon, and at a stop for its word that the last switch is sealed.
const PATIENCE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How long after the last vital sign the full rules go: 1s to 24h
    #[arg(long, default_value = "5m", value_parser = parse_quiet, value_name = "TIME")]
    quiet: Duration,
    /// The rules to load at the start, and to leave loaded. /dev/null for none
    #[arg(long, default_value = "/usr/share/custos/audit/baseline.rules", value_name = "FILE")]
    baseline: PathBuf,
    /// The rules that a vital sign adds
    #[arg(long, default_value = "/usr/share/custos/audit/full.rules", value_name = "FILE")]
    full: PathBuf,
    /// Where its socket is. It must be the `run-dir` of [adaptive] in config.toml
    #[arg(long, default_value = DEFAULT_RUN_DIR, value_name = "DIR")]
    run_dir: PathBuf,
    /// Only remove the full rules, if a helper that crashed has left them, and exit
    #[arg(long)]
    restore: bool,
}

enum Event {
    Connected(UnixStream),
    Told(Told),
    Stop,
}

struct Helper {
    board: Switchboard<Auditctl>,
    reports: Reports,
    daemon: Option<UnixStream>,
    began: Instant,
}

pub(crate) fn run(folder: &Folder, options: &Options) -> Result<()> {
    let read = |path| if options.restore { Ok(Vec::new()) } else { rule_file::read(path) };
    let kernel = Auditctl { baseline: read(&options.baseline)?, full: rule_file::marked(read(&options.full)?) };
    ensure!(options.restore || !kernel.full.is_empty(), "{} has no rule; name another --full", options.full.display());
    ensure!(rustix::process::geteuid().is_root(), "changing audit rules takes root; use custos-adaptive.service");
    let dir = &options.run_dir;
    fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
    let _lock = Lock::try_take(&dir.join("lock"))?.context("another helper is running; stop it first")?;
    let board = Switchboard::new(kernel, options.quiet);
    let mut helper = Helper { board, reports: Reports::open(dir), daemon: None, began: Instant::now() };
    let restored = helper.board.lower("crash");
    helper.report(restored.clone());
    if options.restore {
        return restored.and_then(|switch| switch.error).map_or(Ok(()), |error| Err(anyhow::Error::msg(error)));
    }
    let events = listen(&dir.join(SOCKET_FILE), folder.0.clone())?;
    let started = helper.board.start();
    helper.report(Some(started));
    service::ready(|| ());
    helper.serve(&events);
    Ok(())
}

impl Helper {
    fn serve(&mut self, events: &Receiver<Event>) {
        loop {
            match events.recv_timeout(self.board.wake_at().saturating_sub(self.began.elapsed())) {
                Ok(Event::Stop) => break,
                Ok(Event::Told(Told::Sign(sign))) => self.board.handle_sign(sign, self.began.elapsed()),
                Ok(Event::Told(Told::Sealed(id))) => self.reports.forget_up_to(id),
                Ok(Event::Connected(stream)) => self.greet(stream),
                Err(_) => {}
            }
            let switch = self.board.poll(self.began.elapsed());
            self.report(switch);
        }
        let (lowered, deadline) = (self.board.lower("stop"), Instant::now() + PATIENCE);
        self.report(lowered);
        while self.daemon.is_some() && !self.reports.unsealed.is_empty() && Instant::now() < deadline {
            if let Ok(Event::Told(Told::Sealed(id))) = events.recv_timeout(deadline - Instant::now()) {
                self.reports.forget_up_to(id);
            }
        }
    }

    fn greet(&mut self, stream: UnixStream) {
        if let Some(earlier) = self.daemon.replace(stream) {
            let _ = earlier.shutdown(std::net::Shutdown::Both);
        }
        let standing = self.reports.latest.clone().map(|latest| Report { id: None, ..latest });
        self.reports.unsealed.clone().iter().chain(&standing).for_each(|report| self.send(report));
    }

    fn report(&mut self, switch: Option<Switch>) {
        if let Some(report) = switch.map(|switch| self.reports.add(switch)) {
            self.send(&report);
        }
    }

    /// A daemon that does not read is cut off, and gets the rest when it connects again.
    fn send(&mut self, report: &Report) {
        let line = format!("{}\n", serde_json::to_string(report).unwrap_or_default());
        if let Some(stalled) = self.daemon.take_if(|daemon| daemon.write_all(line.as_bytes()).is_err()) {
            let _ = stalled.shutdown(std::net::Shutdown::Both);
        }
    }
}

/// Only the owner of the node's folder is heard.
fn listen(socket: &Path, node_dir: PathBuf) -> Result<Receiver<Event>> {
    let _ = fs::remove_file(socket);
    let listener = UnixListener::bind(socket)
        .and_then(|listener| fs::set_permissions(socket, Permissions::from_mode(0o666)).map(|()| listener))
        .with_context(|| format!("cannot listen on {}", socket.display()))?;
    let (sender, events) = mpsc::sync_channel(64);
    let (mut signals, for_signals) = (signal_hook::iterator::Signals::new([SIGTERM, SIGINT])?, sender.clone());
    thread::spawn(move || signals.forever().next().map(|_| for_signals.send(Event::Stop)));
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let user = rustix::net::sockopt::socket_peercred(&stream).map(|peer| peer.uid.as_raw());
            if user.ok().is_some_and(|user| node_dir.metadata().is_ok_and(|dir| dir.uid() == user)) {
                // One at a time: the next daemon is heard when this one has gone.
                let _ = hear(&stream, &sender);
            }
        }
    });
    Ok(events)
}

fn hear(stream: &UnixStream, events: &SyncSender<Event>) -> Result<()> {
    stream.set_write_timeout(Some(PATIENCE))?;
    events.send(Event::Connected(stream.try_clone()?))?;
    let mut reader = BufReader::new(stream);
    loop {
        let mut line = Vec::new();
        ensure!(reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? > 0, "it has gone");
        // A newer daemon may know more signs.
        serde_json::from_slice(&line).map_or(Ok(()), |told| events.send(Event::Told(told)))?;
    }
}

fn parse_quiet(typed: &str) -> Result<Duration> {
    let quiet = text::parse_duration(typed)?;
    ensure!((QUIET_LIMITS[0]..=QUIET_LIMITS[1]).contains(&quiet), "it is from 1s to 24h");
    Ok(quiet)
}
