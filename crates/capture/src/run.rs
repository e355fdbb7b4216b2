//! `custos-capture run`: from the kernel's buffer to the outlet.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use custos_host::os::{priority, service};
use custos_sources::auditd::ADAPTIVE_KEY;
use custos_sources::capture::wire::{FromHelper, Place};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::config::Config;
use crate::kernel::{Kernel, Word, monotonic};
use crate::outlets::{self, Outlet, Request};
use crate::records::{self, Event};

pub(crate) const FULL_BATCH_BYTES: usize = 32 << 10;
/// All records of a batch are sealed with the time of its first, so those of a backlog go in several.
const BATCH_SPAN: Duration = Duration::from_millis(10);
const PULSE_INTERVAL: Duration = Duration::from_secs(1);
/// At a stop, for what the buffer holds.
const PATIENCE: Duration = Duration::from_secs(5);
const MAX_WAITING_NOTICES: usize = 64;
const MAX_REQUESTS_AT_ONCE: usize = 64;
const HOOKS_ARE_OFF: &str = "the kernel does not run the hooks; set the sysctl kernel.ftrace_enabled to 1, and keep the helper out of containers";
const NOBODY: &str = "auid=4294967295 ses=4294967295";

struct Helper {
    kernel: Kernel,
    config: Config,
    outlet: Box<dyn Outlet>,
    /// As far as the outlet has been given. `None` until the other end is there.
    sent: Option<Place>,
    /// The helper's own records that are still to be sent.
    notices: VecDeque<Vec<u8>>,
    /// While the calls for after a sign are recorded.
    quiet_at: Option<Instant>,
    pulse_at: Instant,
    trouble: Option<&'static str>,
    event: Vec<u8>,
    lines: Vec<u8>,
}

#[derive(PartialEq, Eq)]
enum Flow {
    MoreIsWaiting,
    CaughtUp,
    NothingNew,
    Blocked,
}

pub(crate) fn run(kernel: Kernel, config: Config) -> Result<()> {
    let must_stop = Arc::new(AtomicBool::new(false));
    [SIGTERM, SIGINT]
        .into_iter()
        .try_for_each(|it| signal_hook::flag::register(it, Arc::clone(&must_stop)).map(drop))?;
    let mut helper = Helper {
        outlet: outlets::open(&config.destination)?,
        kernel,
        config,
        sent: None,
        notices: VecDeque::new(),
        quiet_at: None,
        pulse_at: Instant::now(),
        trouble: None,
        event: Vec::new(),
        lines: Vec::new(),
    };
    helper.announce()?;
    service::ready(|| ());
    priority::switch(true);
    let mut raised = priority::raise();
    while !must_stop.load(Ordering::Relaxed) {
        raised.renew();
        helper.step()?;
    }
    service::stopping();
    helper.stop()
}

impl Helper {
    fn announce(&mut self) -> Result<()> {
        let (calls, logs, hooks) = (self.config.calls.len(), self.config.logs.len(), self.kernel.hook_count);
        let (buffer, gaps) = (self.kernel.word(Word::BufferId)?, self.kernel.word(Word::Gaps)?);
        let settings = custos_evidence::Digest::of(&[format!("{:?}", self.config).as_bytes()]).to_string();
        let details = format!(
            "op=start ver={} format=raw calls={calls} logs={logs} hooks={hooks} settings={settings:.16} buffer={buffer:x} gaps={gaps}",
            env!("CARGO_PKG_VERSION")
        );
        self.note_of_daemon("DAEMON_START", &details, "success");
        tracing::info!("recording {calls} system calls through {hooks} hooks");
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        self.take_requests()?;
        if self.pulse_at <= Instant::now() {
            self.look_after_hooks()?;
            self.send_pulse()?;
        }
        let patience = self.pulse_at.saturating_duration_since(Instant::now());
        match self.forward() {
            Flow::MoreIsWaiting => {}
            Flow::CaughtUp => std::thread::sleep(self.config.gather),
            Flow::NothingNew => self.wait_for_event(patience)?,
            Flow::Blocked => self.outlet.wait_for_room(patience),
        }
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        let (end, deadline) = (self.kernel.buffer.end(), Instant::now() + PATIENCE);
        self.kernel.record(&self.config, &self.config.calls)?;
        self.note_of_daemon("DAEMON_END", "op=terminate", "success");
        while self.sent.is_some_and(|sent| sent.offset < end || !self.notices.is_empty()) && Instant::now() < deadline {
            if self.forward() == Flow::Blocked {
                self.outlet.wait_for_room(Duration::from_millis(100));
            }
            self.take_requests()?;
        }
        self.send_pulse()?;
        if self.notices.is_empty() {
            self.outlet.send(&FromHelper::Goodbye);
        }
        self.take_requests()
    }

    fn take_requests(&mut self) -> Result<()> {
        for _ in 0..MAX_REQUESTS_AT_ONCE {
            match self.outlet.next_request() {
                Some(Request::Begin { place, process }) => self.begin(place, process)?,
                Some(Request::Free(place)) => self.free(place)?,
                Some(Request::Sign) => self.handle_sign()?,
                None => break,
            }
        }
        Ok(())
    }

    fn begin(&mut self, reached: Option<Place>, process: Option<u32>) -> Result<()> {
        process.map(|process| self.kernel.leave_out_node(process)).transpose()?;
        let first_kept = Place {
            buffer: self.kernel.word(Word::BufferId)?,
            offset: self.kernel.buffer.start(),
            dropped: self.kernel.word(Word::DroppedAndTold)?,
            gaps: self.kernel.word(Word::GapsTold)?,
        };
        let is_here = |place: &Place| place.buffer == first_kept.buffer && self.kernel.buffer.is_boundary(place.offset);
        let place = reached.filter(is_here).unwrap_or(first_kept);
        self.sent = self.outlet.send(&FromHelper::Welcome(place)).then_some(place);
        self.pulse_at = Instant::now();
        tracing::info!("handing the records over");
        Ok(())
    }

    fn free(&mut self, place: Place) -> Result<()> {
        let was_sent = self.sent.is_some_and(|sent| sent.buffer == place.buffer && sent.offset >= place.offset);
        if was_sent && self.kernel.buffer.is_boundary(place.offset) {
            self.kernel.buffer.free_up_to(place.offset);
            self.kernel.set_word(Word::DroppedAndTold, place.dropped)?;
            self.kernel.set_word(Word::GapsTold, place.gaps)?;
        }
        Ok(())
    }

    fn handle_sign(&mut self) -> Result<()> {
        let Some(calls) = &self.config.calls_after_a_sign else { return Ok(()) };
        if self.quiet_at.replace(Instant::now() + self.config.quiet).is_none() {
            self.kernel.record(&self.config, calls)?;
            self.note_switch("full");
        }
        Ok(())
    }

    fn look_after_hooks(&mut self) -> Result<()> {
        self.pulse_at = Instant::now() + PULSE_INTERVAL;
        if self.quiet_at.take_if(|at| *at <= Instant::now()).is_some() {
            self.kernel.record(&self.config, &self.config.calls)?;
            self.note_switch("baseline");
        }
        if self.kernel.restore_settings()? {
            self.note_gap("settings-changed", "something else had changed the settings in the kernel")?;
        }
        let trouble = (!self.kernel.do_hooks_run()?).then_some(HOOKS_ARE_OFF);
        if std::mem::replace(&mut self.trouble, trouble).is_none() && trouble.is_some() {
            self.note_gap("hooks-off", HOOKS_ARE_OFF)?;
        }
        Ok(())
    }

    /// If it is not taken, the next has the same counts and more.
    fn send_pulse(&mut self) -> Result<()> {
        let Some(sent) = self.sent else { return Ok(()) };
        let place = Place { dropped: self.kernel.word(Word::Dropped)?, gaps: self.kernel.word(Word::Gaps)?, ..sent };
        if self.outlet.send(&FromHelper::Pulse { place, trouble: self.trouble }) {
            self.sent = Some(place);
        } else {
            // A flood keeps the outlet full, and its count must not wait for its end.
            self.pulse_at = self.pulse_at.min(Instant::now() + BATCH_SPAN * 10);
        }
        Ok(())
    }

    /// Sends one batch.
    fn forward(&mut self) -> Flow {
        let Some(mut place) = self.sent else { return Flow::Blocked };
        let now = monotonic();
        let booted = Duration::from_micros(custos_host::now().0).saturating_sub(now);
        let mut first_ended = None;
        self.lines.clear();
        self.lines.extend(self.notices.iter().flatten());
        let flow = loop {
            let Some(next) = self.kernel.buffer.read(place.offset, &mut self.event) else { break Flow::CaughtUp };
            if let Some(event) = Event::parse(&self.event) {
                let is_late = event.ended() > *first_ended.get_or_insert(event.ended()) + BATCH_SPAN;
                if is_late || self.lines.len() >= FULL_BATCH_BYTES {
                    break Flow::MoreIsWaiting;
                }
                records::write(&event, place.offset, booted, &mut self.lines);
            }
            place.offset = next;
        };
        if self.lines.is_empty() {
            self.sent = Some(place);
            return Flow::NothingNew;
        }
        let time = (booted + first_ended.unwrap_or(now)).into();
        if !self.outlet.send(&FromHelper::Records { place, time, lines: &self.lines }) {
            return Flow::Blocked;
        }
        self.notices.clear();
        self.sent = Some(place);
        flow
    }

    fn wait_for_event(&mut self, patience: Duration) -> Result<()> {
        self.kernel.arm_bell()?;
        // One that was begun before the bell was armed may not ring it.
        let is_coming = self.sent.is_some_and(|sent| sent.offset < self.kernel.buffer.end());
        let watched = self.outlet.descriptor().into_iter().chain([self.kernel.bell()]);
        let mut watched = Vec::from_iter(watched.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)));
        let patience = if is_coming { self.config.gather } else { patience };
        let _ = poll(&mut watched, Timespec::try_from(patience).ok().as_ref());
        Ok(())
    }

    /// A node takes the record for a vital sign.
    fn note_gap(&mut self, operation: &str, warning: &str) -> Result<()> {
        tracing::warn!("{warning}");
        self.note_of_daemon("DAEMON_ABORT", &format!("op={operation}"), "failed");
        self.kernel.note_gap()
    }

    /// Under this key it is urgent, but no further sign.
    fn note_switch(&mut self, calls: &str) {
        self.note("CONFIG_CHANGE", &format!("{NOBODY} op=capture-{calls} key=\"{ADAPTIVE_KEY}\" res=1"));
    }

    fn note_of_daemon(&mut self, kind: &str, details: &str, result: &str) {
        let (process, user) = (std::process::id(), rustix::process::getuid().as_raw());
        self.note(kind, &format!("{details} auid=4294967295 pid={process} uid={user} ses=4294967295 res={result}"));
    }

    fn note(&mut self, kind: &str, fields: &str) {
        let (offset, mut notice) = (self.sent.map_or(self.kernel.buffer.start(), |sent| sent.offset), Vec::new());
        records::write_notice(kind, fields, offset, Duration::from_micros(custos_host::now().0), &mut notice);
        self.notices.truncate(MAX_WAITING_NOTICES - 1);
        self.notices.push_back(notice);
    }
}
