//! The process that auditd starts.
//!
//! A plugin that stops reading stalls all others, and makes auditd drop records without counting them. So one thread
//! does nothing but read, into a bounded backlog and on to the daemon, and another takes the waits of the disk.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use custos_evidence::Timestamp;
use custos_host::cli::terminal::count;
use parking_lot::{Condvar, Mutex};

use super::direct::Sender;
use super::numbering::Numbering;
use super::overflow::report::ReportWatch;
use super::spool::{Frame, SAME_TIME_MICROS};
use super::writer::Writer;
use crate::{BATCH_BYTES, Lines, waiting};

const MAX_BACKLOG_BYTES: usize = 32 << 20;
/// What a chunk takes beside its bytes.
const CHUNK_OVERHEAD: usize = 128;

const SYNC_INTERVAL: Duration = Duration::from_secs(1);
const RETIRE_INTERVAL: Duration = Duration::from_secs(2);
const CONNECT_INTERVAL: Duration = Duration::from_millis(20);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// auditd sends SIGTERM before its last records, and then closes the input. This is for a SIGTERM from anyone else.
const QUIET_AFTER_SIGNAL: Duration = Duration::from_secs(2);
/// How long the backlog may wait for the spool once the input has ended.
const LAST_CHANCE: Duration = Duration::from_secs(2);

/// What the plugin needs from the node's folder.
pub trait PluginHost: Sync {
    /// The spool's folder, made ready. It is asked again until it works.
    fn spool(&self) -> Result<PathBuf>;
    /// The most that the spool may hold. It is asked for each segment, so a change needs no restart.
    fn limit(&self) -> u64;
    fn warn(&self, text: &str);
    /// Whether auditd has been reloaded since the last call, which may have changed this host's `node=`.
    fn take_reload(&self) -> bool;
    /// The file that auditd writes its state to when it is asked to.
    fn state_report(&self) -> Option<&File>;
}

/// Copies `input` to the spool until it ends, or falls quiet after `stop` has become readable.
pub fn run_plugin(input: impl Read + AsFd, stop: BorrowedFd<'_>, host: &dyn PluginHost) -> Result<()> {
    let shared = Shared::default();
    thread::scope(|scope| {
        let shared = &shared;
        let spooler = scope.spawn(move || {
            Spooler { shared, host, writer: None, numbering: None, accounted: 0, connect_at: Instant::now() }.run()
        });
        let (running, has_ended) = mpsc::channel();
        let watch = ReportWatch::new();
        scope.spawn(move || watch_state_report(watch, host, &has_ended));
        let result = drain(input, stop, shared, host);
        shared.backlog.lock().has_ended = true;
        shared.changed.notify_one();
        let is_all_counted = spooler.join().unwrap_or(false);
        // Only now is the spool sure to be there for the last look's note.
        drop(running);
        anyhow::ensure!(is_all_counted, "records were lost uncounted");
        result
    })
}

/// Looks a last time when `has_ended` closes.
fn watch_state_report(mut watch: ReportWatch, host: &dyn PluginHost, has_ended: &Receiver<()>) {
    let mut has_warned = false;
    loop {
        let is_last = has_ended.recv_timeout(REPORT_INTERVAL) != Err(RecvTimeoutError::Timeout);
        if let Err(error) = watch.look(host)
            && !std::mem::replace(&mut has_warned, true)
        {
            host.warn(&format!("cannot pass on what auditd's state report says: {error:#}"));
        }
        if is_last {
            return;
        }
    }
}

#[derive(Default)]
struct Shared {
    backlog: Mutex<Backlog>,
    changed: Condvar,
    direct: Mutex<Option<Sender>>,
}

impl Shared {
    fn pass_on(&self, frame: Frame<&[u8]>) {
        // The backlog comes second, so a connection that has broken is known when the spooler wakes.
        self.direct.lock().take_if(|direct| !direct.send(Frame { ..frame }));
        self.backlog.lock().push(frame.bytes, frame.count, frame.time);
        self.changed.notify_one();
    }
}

/// The records that are not in the spool yet. When it is full, the newest are dropped: a flood must not be able to
/// push out what came before it.
#[derive(Default)]
struct Backlog {
    chunks: VecDeque<Frame<Vec<u8>>>,
    bytes: usize,
    /// Dropped records count too.
    received: u64,
    has_ended: bool,
}

impl Backlog {
    fn push(&mut self, bytes: &[u8], count: u64, time: Timestamp) {
        let first = self.received;
        self.received += count;
        if self.bytes + bytes.len() + CHUNK_OVERHEAD > MAX_BACKLOG_BYTES {
            return;
        }
        let joins = |last: &&mut Frame<Vec<u8>>| {
            last.end() == first
                && count > 0
                && !last.is_reload()
                && last.bytes.len() + bytes.len() <= BATCH_BYTES
                && time.0.abs_diff(last.time.0) < SAME_TIME_MICROS
        };
        match self.chunks.back_mut().filter(joins) {
            Some(last) => {
                last.bytes.extend_from_slice(bytes);
                last.count += count;
                self.bytes += bytes.len();
            }
            None => {
                self.chunks.back_mut().into_iter().for_each(|last| last.bytes.shrink_to_fit());
                self.chunks.push_back(Frame { first, count, time, bytes: bytes.to_vec() });
                self.bytes += bytes.len() + CHUNK_OVERHEAD;
            }
        }
    }

    fn pop(&mut self) -> Option<Frame<Vec<u8>>> {
        self.chunks.pop_front().inspect(|chunk| self.bytes -= chunk.bytes.len() + CHUNK_OVERHEAD)
    }
}

fn drain(mut input: impl Read + AsFd, stop: BorrowedFd<'_>, shared: &Shared, host: &dyn PluginHost) -> Result<()> {
    let (mut lines, mut piece, mut give_up_at) = (Lines::default(), vec![0; 64 << 10], None::<Instant>);
    let mut received = 0;
    loop {
        let watched = [input.as_fd()].into_iter().chain(give_up_at.is_none().then_some(stop));
        let patience = give_up_at.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        let ready = waiting::readable(watched, patience);
        if ready.get(1) == Some(&true) {
            give_up_at = Some(Instant::now() + QUIET_AFTER_SIGNAL);
        }
        let read = match ready.first() {
            Some(true) => input.read(&mut piece),
            _ if give_up_at.is_some_and(|at| at <= Instant::now()) => Ok(0),
            _ => continue,
        };
        match read {
            Err(ref error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock) => continue,
            Ok(size @ 1..) => lines.push(&piece[..size]),
            _ => lines.finish(),
        }
        if let Some((_, bytes)) = lines.records() {
            let frame = Frame { first: received, count: lines.count(), time: custos_host::now(), bytes };
            received = frame.end();
            if host.take_reload() {
                shared.pass_on(Frame { count: 0, bytes: &[], ..frame });
            }
            shared.pass_on(frame);
            lines.drop_records();
        }
        if !matches!(read, Ok(1..)) {
            return read.map(drop).context("cannot read from auditd");
        }
    }
}

struct Spooler<'a> {
    shared: &'a Shared,
    host: &'a dyn PluginHost,
    writer: Option<Writer>,
    numbering: Option<Numbering>,
    connect_at: Instant,
    /// Records counted below this are written or dropped.
    accounted: u64,
}

impl Spooler<'_> {
    /// Says whether every record is in the spool, or counted there.
    fn run(mut self) -> bool {
        let (mut held, mut sync_at, mut ended_at) = (None, None::<Instant>, None::<Instant>);
        let (mut failing_since, mut warned_at, mut tallied) = (None::<Instant>, None::<Instant>, (0, 0));
        let mut retire_at = None::<Instant>;
        loop {
            let (received, has_ended) = self.take_work(&mut held, sync_at.into_iter().chain(retire_at).min());
            let written = self.write(held.as_ref());
            match (&written, held.take_if(|_| written.is_ok())) {
                (Ok(()), chunk) => {
                    let accounted = chunk.as_ref().map_or(received, Frame::end);
                    self.accounted = accounted;
                    retire_at = retire_at.or(chunk.map(|_| Instant::now() + RETIRE_INTERVAL));
                    failing_since = None;
                }
                // The plugin that this one replaces holds the spool for a moment longer, which is no news.
                (Err(error), _) => {
                    let lasts = failing_since.get_or_insert_with(Instant::now).elapsed() > LAST_CHANCE;
                    if lasts && warned_at.is_none_or(|at| at.elapsed() > Duration::from_secs(600)) {
                        self.host
                            .warn(&format!("records wait in memory, and will be dropped when that is full: {error:#}"));
                        warned_at = Some(Instant::now());
                    }
                }
            }
            if tallied != (self.accounted, received) {
                sync_at.get_or_insert_with(|| Instant::now() + SYNC_INTERVAL);
            }
            let is_done = written.is_ok() && self.accounted == received;
            if has_ended
                && (is_done || (written.is_err() && ended_at.get_or_insert_with(Instant::now).elapsed() > LAST_CHANCE))
            {
                return self.close(received);
            }
            if let Some(writer) = self.writer.as_mut().filter(|_| sync_at.take_if(|at| *at <= Instant::now()).is_some())
            {
                tallied = (self.accounted, received);
                let _ = writer.account_for(self.accounted, received);
            }
            if retire_at.take_if(|at| *at <= Instant::now()).is_some() && !self.retire_segment() {
                retire_at = Some(Instant::now() + RETIRE_INTERVAL);
            }
            if written.is_err() {
                thread::sleep(RETRY_INTERVAL);
            }
        }
    }

    /// Waits until there is something to write or to count, or until `wake_at`.
    fn take_work(&self, held: &mut Option<Frame<Vec<u8>>>, wake_at: Option<Instant>) -> (u64, bool) {
        let mut backlog = self.shared.backlog.lock();
        if self.writer.is_some() && backlog.received == self.accounted && !backlog.has_ended {
            match wake_at {
                Some(at) => drop(self.shared.changed.wait_until(&mut backlog, at)),
                None => self.shared.changed.wait(&mut backlog),
            }
        }
        *held = held.take().or_else(|| backlog.pop());
        (backlog.received, backlog.has_ended)
    }

    fn write(&mut self, chunk: Option<&Frame<Vec<u8>>>) -> Result<()> {
        let writer = match self.writer.take().filter(Writer::is_in_place) {
            Some(writer) => writer,
            None => {
                *self.shared.direct.lock() = None;
                Writer::open(&self.host.spool()?, self.accounted, self.numbering)?
            }
        };
        let writer = self.writer.insert(writer);
        self.numbering = Some(writer.numbering());
        if self.connect_at <= Instant::now() && self.shared.direct.lock().is_none() {
            let connected = writer.connect();
            (*self.shared.direct.lock(), self.connect_at) = (connected, Instant::now() + CONNECT_INTERVAL);
        }
        chunk.map_or(Ok(()), |chunk| writer.write(chunk, || self.host.limit()))
    }

    fn retire_segment(&mut self) -> bool {
        self.writer.as_mut().is_none_or(|writer| writer.retire_segment(self.accounted, || self.host.limit()))
    }

    fn close(mut self, received: u64) -> bool {
        self.retire_segment();
        let is_counted = self.writer.as_mut().is_some_and(|writer| writer.account_for(received, received).is_ok());
        if received > self.accounted {
            let outcome = if is_counted { "the node will seal the count" } else { "even the count cannot be saved" };
            self.host.warn(&format!("dropped {} at exit; {outcome}", count(received - self.accounted, "record")));
        }
        is_counted || received == self.accounted
    }
}
