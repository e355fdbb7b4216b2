//! The thread that takes one input's records to the Logger.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use custos_enclave::Gate;
use custos_evidence::Name;
use custos_host::cli::terminal::count;
use custos_host::os::priority;
use custos_sources::gateway::Answer;
use custos_sources::{Batch, Closed, Input, Pace, Reader, Sink, Surroundings};
use parking_lot::{Condvar, Mutex};
use rustix::event::{EventfdFlags, eventfd};
use serde::{Deserialize, Serialize};

use crate::driver::running::RunningNode;
use crate::ingest::recorder::Recorder;

const ROOM_PATIENCE: Duration = Duration::from_millis(500);
const NO_WAIT: Duration = Duration::from_micros(50);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The log may itself be a source, so a lasting fault or a long run of drops must not fill it.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

/// `docs/commands.md` describes each field.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct InputStatus {
    pub(crate) source: Name,
    pub(crate) reads: String,
    pub(crate) error: Option<String>,
    pub(crate) drops: u64,
    pub(crate) dropped_records: u64,
}

pub(crate) struct Worker {
    shared: Arc<Shared>,
    /// It closes when the thread ends.
    is_running: mpsc::Receiver<()>,
}

/// A worker that has fixed its starting point or bound its socket, and reads nothing yet.
pub(crate) struct Opened {
    outlet: Outlet,
    around: Arc<Surroundings>,
    reader: Option<Box<dyn Reader>>,
}

struct Shared {
    input: Input,
    status: Mutex<InputStatus>,
    /// Set when the worker is to end: at its next pause, or by this time.
    stop_by: Mutex<Option<Instant>>,
    stop_asked: Condvar,
    alarm: OwnedFd,
    /// Set once another worker may have taken over its positions. Held while it seals.
    is_cut_off: Mutex<bool>,
}

struct Outlet {
    shared: Arc<Shared>,
    recorder: Recorder,
    drop_warned_at: Option<Instant>,
    rewriting_warned_at: Option<Instant>,
    error_warned_at: Option<Instant>,
    warned_of: Option<String>,
    /// The count of signs for adaptive auditing, when its reader last asked.
    signs_taken: u64,
}

impl Worker {
    /// An input that cannot be opened is no error here. Its worker says why, and keeps trying.
    pub(crate) fn open(
        source: &Name,
        input: &Input,
        node: &Arc<RunningNode>,
        around: &Arc<Surroundings>,
    ) -> Result<Opened> {
        let status =
            InputStatus { source: source.clone(), reads: input.to_string(), error: None, drops: 0, dropped_records: 0 };
        let is_of_this_host = input.is_of_this_host();
        let (stop_by, stop_asked, is_cut_off) = Default::default();
        let (input, alarm) = (input.clone(), eventfd(0, EventfdFlags::CLOEXEC)?);
        let shared = Arc::new(Shared { input, status: Mutex::new(status), stop_by, stop_asked, alarm, is_cut_off });
        let outlet = Outlet {
            shared,
            recorder: Recorder::new(Arc::clone(node), is_of_this_host),
            drop_warned_at: None,
            rewriting_warned_at: None,
            error_warned_at: None,
            warned_of: None,
            signs_taken: node.urgency.adaptive.signs_seen(),
        };
        let mut opened = Opened { outlet, around: Arc::clone(around), reader: None };
        if let Err(error) = opened.reader().map(drop) {
            opened.outlet.report(Some(format!("{error:#}")));
        }
        Ok(opened)
    }

    pub(crate) fn status(&self) -> InputStatus {
        self.shared.status.lock().clone()
    }

    pub(crate) fn source(&self) -> Name {
        self.shared.source()
    }

    pub(crate) fn rename(&self, source: &Name) {
        self.shared.status.lock().source.clone_from(source);
    }

    pub(crate) fn ask_to_stop(&self, within: Duration) {
        *self.shared.stop_by.lock() = Some(Instant::now() + within);
        self.shared.stop_asked.notify_all();
        let _ = rustix::io::write(&self.shared.alarm, &1u64.to_ne_bytes());
    }

    /// A socket's worker that is late goes on, because nothing else has its messages.
    pub(crate) fn wait_until(self, deadline: Instant) {
        let _ = self.is_running.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        if self.shared.input.is_replayable() {
            *self.shared.is_cut_off.lock() = true;
        }
    }
}

impl Opened {
    /// `block` declares the source. Only when that is durable does a restart know to read the source's unsigned
    /// records again, and not to recover them as well.
    pub(crate) fn run_after(mut self, block: u64) -> Result<(Input, Worker)> {
        let (shared, (running, is_running)) = (Arc::clone(&self.outlet.shared), mpsc::channel());
        thread::Builder::new().name("source".into()).spawn(move || {
            let (shared, logger) = (&self.outlet.shared, &self.outlet.recorder.node.logger);
            while shared.input.is_replayable() && logger.wait_for(|it| it.head() >= block, ROOM_PATIENCE).head() < block
            {
                if shared.stop_by.lock().is_some() {
                    return;
                }
            }
            self.run();
            drop((self, running));
        })?;
        Ok((shared.input.clone(), Worker { shared, is_running }))
    }

    fn run(&mut self) {
        let shared = Arc::clone(&self.outlet.shared);
        // The journal's reader starts a program, which would inherit the priority.
        let (mut woken, mut raised) = (Instant::now(), None::<priority::Raised>);
        loop {
            if self.reader.is_some() && !matches!(shared.input, Input::Journald(_)) {
                raised.get_or_insert_with(priority::raise).renew();
            }
            let (stop_by, stepped_at) = (*shared.stop_by.lock(), Instant::now());
            if stop_by.is_some_and(|at| at <= Instant::now()) {
                break;
            }
            let stepped = self.reader().and_then(|(reader, outlet)| Ok((reader.step(outlet)?, reader.trouble())));
            match stepped {
                Ok((pace, trouble)) => {
                    self.outlet.report(trouble);
                    match (pace, stop_by, &mut self.reader) {
                        (Pace::Idle, None, Some(reader)) => {
                            thread::sleep(
                                self.outlet.recorder.node.logger.deadline().rest().saturating_sub(woken.elapsed()),
                            );
                            let rested = Instant::now();
                            reader.wait(shared.alarm.as_fd());
                            woken = Instant::now();
                            // If it did not have to wait, the records may have been there since its last look.
                            self.outlet.recorder.arrived = if woken - rested < NO_WAIT { stepped_at } else { woken };
                        }
                        (Pace::Idle, ..) => break,
                        (Pace::Busy, ..) => self.outlet.recorder.arrived = stepped_at,
                    }
                }
                Err(error) if error.is::<Closed>() => return,
                Err(_) if stop_by.is_some() => break,
                Err(error) => {
                    self.outlet.report(Some(format!("{error:#}")));
                    shared.pause();
                    self.outlet.recorder.arrived = Instant::now();
                }
            }
        }
        if let Some(Err(error)) = self.reader.as_mut().map(|reader| reader.finish(&mut self.outlet)) {
            tracing::warn!("{}: its last records may be lost: {error:#}", shared.source());
        }
    }

    fn reader(&mut self) -> Result<(&mut dyn Reader, &mut Outlet)> {
        let (shared, reader) = (Arc::clone(&self.outlet.shared), self.reader.take());
        let open = || {
            shared.input.open(
                &self.outlet.recorder.node.logger.positions(&shared.source(), &shared.input),
                &self.around,
                &mut self.outlet,
            )
        };
        let reader = reader.map_or_else(open, Ok)?;
        Ok((self.reader.insert(reader).as_mut(), &mut self.outlet))
    }
}

impl Shared {
    fn source(&self) -> Name {
        self.status.lock().source.clone()
    }

    fn pause(&self) {
        self.stop_asked.wait_while_for(&mut self.stop_by.lock(), |stop_by| stop_by.is_none(), RETRY_INTERVAL);
    }
}

impl Outlet {
    fn report(&mut self, error: Option<String>) {
        self.shared.status.lock().error.clone_from(&error);
        if error != self.warned_of && is_time_to_warn(&mut self.error_warned_at) {
            match &error {
                Some(error) => tracing::warn!("{}: {error}", self.shared.source()),
                None => tracing::info!("{}: reading {} again", self.shared.source(), self.shared.input),
            }
            self.warned_of = error;
        }
    }

    fn note_loss(&mut self, batch: &Batch<'_>) {
        let Some(loss) = &batch.loss else { return };
        let mut status = self.shared.status.lock();
        status.drops += 1;
        status.dropped_records = status.dropped_records.saturating_add(loss.records.unwrap_or(0));
        if is_time_to_warn(&mut self.drop_warned_at) {
            let amount =
                loss.records.map_or("records may be lost".into(), |it| format!("lost {}", count(it, "record")));
            tracing::warn!("{}: {amount}: {}", status.source, loss.detail);
        }
    }

    fn note_rewriting(&mut self, batch: &Batch<'_>) {
        let Some(replacement) = batch.replacement.as_ref().filter(|it| it.rewritten) else { return };
        if is_time_to_warn(&mut self.rewriting_warned_at) {
            tracing::warn!("{}: lines that were sealed have changed in {}", self.shared.source(), replacement.file);
        }
    }
}

impl Sink for Outlet {
    fn seal(&mut self, batch: Batch<'_>) -> Result<u64, Closed> {
        let shared = Arc::clone(&self.shared);
        loop {
            let is_cut_off = shared.is_cut_off.lock();
            let appended = (!*is_cut_off).then(|| self.recorder.append(&shared.source(), &batch, ROOM_PATIENCE));
            parking_lot::MutexGuard::unlock_fair(is_cut_off);
            match appended.ok_or(Closed)? {
                Ok(Some(block)) => {
                    self.note_loss(&batch);
                    self.note_rewriting(&batch);
                    return Ok(block);
                }
                Ok(None) => {}
                Err(_) if self.recorder.node.logger.is_stopping() => return Err(Closed),
                Err(error) => {
                    self.report(Some(format!("{error:#}")));
                    thread::sleep(RETRY_INTERVAL);
                }
            }
            if shared.input.is_replayable() && shared.stop_by.lock().is_some_and(|at| at <= Instant::now()) {
                return Err(Closed);
            }
        }
    }

    fn is_committed(&self, block: u64) -> bool {
        self.recorder.node.logger.head() >= block
    }

    fn commit(&mut self) -> Result<Answer, Closed> {
        let (node, source) = (&self.recorder.node, self.shared.source());
        let block = node.logger.hurry();
        while node.logger.wait_for(|state| state.head() >= block, ROOM_PATIENCE).head() < block {
            if self.shared.stop_by.lock().is_some_and(|at| at <= Instant::now()) {
                return Err(Closed);
            }
        }
        let progress = node.logger.enclave().progress().map_err(|_| Closed)?;
        let records = progress.sources.into_iter().find(|(name, _)| *name == source).map_or(0, |(_, records)| records);
        Ok(Answer { log: format!("{}/{source}", node.id.name), records })
    }

    fn take_sign(&mut self) -> bool {
        let seen = self.recorder.node.urgency.adaptive.signs_seen();
        std::mem::replace(&mut self.signs_taken, seen) != seen
    }
}

fn is_time_to_warn(last: &mut Option<Instant>) -> bool {
    let is_time = last.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL);
    *last = if is_time { Some(Instant::now()) } else { *last };
    is_time
}
