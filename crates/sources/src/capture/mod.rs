//! Records from `custos-capture`, over its socket.
//!
//! The kernel's buffer keeps each event until the node has committed it. So either end may crash, and nothing is lost
//! or sealed twice.

mod pulse;
pub mod wire;

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use custos_evidence::Timestamp;
pub(crate) use pulse::Pulse;
use rustix::net::SendFlags;
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};
use wire::{FromHelper, MAX_MESSAGE_BYTES, Place, ToHelper};

use crate::{Batch, Closed, Lines, Loss, Pace, Positions, Reader, Remark, Sink, saved_position, waiting};

const KEY: &[u8] = b"capture";
/// For commits, for vital signs in other sources, and for a helper that is away.
const LOOK_INTERVAL: Duration = Duration::from_millis(200);
const START_IT: &str = "run `systemctl enable --now custos-capture`";

#[derive(Serialize, Deserialize)]
struct Position {
    boot: String,
    place: Place,
    /// The helper has stopped in good order, so the buffer had nothing more.
    is_final: bool,
}

pub(crate) struct Capture {
    path: PathBuf,
    socket: Option<Socket>,
    packet: Vec<u8>,
    progress: Progress,
}

/// What the helper's messages have come to.
#[derive(Default)]
struct Progress {
    sealed: Option<Place>,
    /// The last boot has taken its buffer along, and that is not sealed yet.
    has_lost_buffer: bool,
    /// The place that each ticket frees.
    uncommitted: VecDeque<(u64, Place)>,
    lines: Lines,
    pulse: Pulse,
    trouble: Option<String>,
}

impl Capture {
    pub(crate) fn open(path: &Path, positions: &Positions) -> Result<Self> {
        let saved = saved_position::<Position>(positions, KEY)?;
        let has_lost_buffer = saved.as_ref().is_some_and(|saved| saved.boot != crate::boot_id() && !saved.is_final);
        let sealed = saved.filter(|saved| saved.boot == crate::boot_id()).map(|saved| saved.place);
        let progress = Progress { sealed, has_lost_buffer, ..Progress::default() };
        Ok(Self { path: path.into(), socket: None, packet: vec![0; MAX_MESSAGE_BYTES], progress })
    }

    fn connect(&self) -> io::Result<Socket> {
        let socket = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
        socket.connect(&SockAddr::unix(&self.path)?)?;
        tell(&socket, &ToHelper::Hello(self.progress.sealed)).map(|()| socket)
    }

    fn hang_up(&mut self, trouble: String, sink: &mut dyn Sink) -> Result<Pace> {
        self.socket = None;
        self.progress.trouble = Some(trouble);
        self.progress.pulse.report_absence("capture-ended", sink)?;
        Ok(Pace::Idle)
    }
}

impl Reader for Capture {
    fn step(&mut self, sink: &mut dyn Sink) -> Result<Pace> {
        let socket = match self.socket.take().map_or_else(|| self.connect(), Ok) {
            Ok(socket) => self.socket.insert(socket),
            Err(error) => {
                let trouble = format!("no helper answers on {}: {error}; {START_IT}", self.path.display());
                return self.hang_up(trouble, sink);
            }
        };
        self.progress.tell_news(socket, sink);
        match socket.read(&mut self.packet) {
            Ok(0) => self.hang_up("the helper has hung up; see `journalctl -u custos-capture`".into(), sink),
            Ok(size) => match wire::unpack(&self.packet[..size]) {
                Ok(message) => Ok(self.progress.take(message, sink).map(|()| Pace::Busy)?),
                Err(error) => self.hang_up(format!("the helper is of another release: {error}; upgrade both"), sink),
            },
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.progress.pulse.check(sink)?;
                if !self.progress.pulse.is_alive() && self.progress.sealed.is_some() {
                    self.progress
                        .trouble
                        .get_or_insert_with(|| "the helper says nothing; restart custos-capture".into());
                }
                Ok(Pace::Idle)
            }
            // The kernel tells of a reset first. What the helper had sent before it went is still there.
            Err(error) if matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::Interrupted) => Ok(Pace::Busy),
            Err(error) => self.hang_up(format!("cannot hear the helper: {error}"), sink),
        }
    }

    fn wait(&mut self, alarm: BorrowedFd<'_>) {
        waiting::readable(self.socket.iter().map(AsFd::as_fd).chain([alarm]), LOOK_INTERVAL);
    }

    fn trouble(&self) -> Option<String> {
        self.progress.trouble.clone()
    }
}

impl Progress {
    /// A helper that does not listen has gone or hangs, and reading finds that out.
    fn tell_news(&mut self, socket: &Socket, sink: &mut dyn Sink) {
        while let Some((_, place)) = self.uncommitted.front().filter(|(ticket, _)| sink.is_committed(*ticket)) {
            if tell(socket, &ToHelper::Committed(*place)).is_err() {
                break;
            }
            self.uncommitted.pop_front();
        }
        if sink.take_sign() {
            let _ = tell(socket, &ToHelper::Sign);
        }
    }

    fn take(&mut self, message: FromHelper<'_>, sink: &mut dyn Sink) -> Result<(), Closed> {
        self.pulse.beat();
        match message {
            FromHelper::Welcome(place) => {
                self.trouble = None;
                let has_missed = |old: Place| old.buffer != place.buffer || old.offset < place.offset;
                let loss = (std::mem::take(&mut self.has_lost_buffer) || self.sealed.is_some_and(has_missed)).then(gap);
                self.advance(place, loss, None, sink)
            }
            FromHelper::Records { place, time, lines } => {
                self.lines.push(lines);
                self.lines.finish();
                let place = Place { offset: place.offset, ..self.sealed.unwrap_or(place) };
                self.advance(place, None, Some(time), sink)
            }
            FromHelper::Pulse { place, trouble } => {
                self.trouble = trouble.map(Into::into);
                self.take_counts(place, sink)
            }
            FromHelper::Goodbye => {
                self.pulse.excuse();
                let last = |place| {
                    Batch::default().at(KEY, &Position { boot: crate::boot_id().into(), place, is_final: true })
                };
                self.sealed.map(|place| sink.seal(last(place))).transpose().map(drop)
            }
        }
    }

    fn take_counts(&mut self, place: Place, sink: &mut dyn Sink) -> Result<(), Closed> {
        let Some(old) = self.sealed else { return Ok(()) };
        if place.dropped > old.dropped {
            let detail = "they found the kernel's buffer full; each is an event, of one or more records".into();
            let loss = Loss { records: Some(place.dropped - old.dropped), cause: "capture-full", detail };
            self.advance(Place { gaps: old.gaps, ..place }, Some(loss), None, sink)?;
        }
        if place.gaps > old.gaps {
            self.advance(place, Some(gap()), None, sink)?;
        }
        Ok(())
    }

    fn advance(
        &mut self,
        place: Place,
        loss: Option<Loss>,
        time: Option<Timestamp>,
        sink: &mut dyn Sink,
    ) -> Result<(), Closed> {
        let position = Position { boot: crate::boot_id().into(), place, is_final: false };
        let sealed =
            sink.seal(Batch { records: self.lines.records(), time, loss, ..Batch::default() }.at(KEY, &position));
        self.lines.drop_records();
        let ticket = sealed?;
        self.sealed = Some(place);
        self.uncommitted.pop_back_if(|(last, _)| *last == ticket);
        self.uncommitted.push_back((ticket, place));
        Ok(())
    }
}

fn gap() -> Loss {
    Loss {
        records: None,
        cause: "capture-detached",
        detail: "the kernel's hooks were away, or their buffer went unread".into(),
    }
}

fn tell(socket: &Socket, message: &ToHelper) -> io::Result<()> {
    Ok(rustix::net::send(socket, &wire::pack(message), SendFlags::NOSIGNAL).map(drop)?)
}

/// It does not connect, since the helper serves one node at a time.
pub(crate) fn check(path: &Path) -> Result<Vec<Remark>> {
    let file = path.metadata().with_context(|| format!("{START_IT}, since there is no {}", path.display()))?;
    ensure!(file.file_type().is_socket(), "{} is no socket; give `socket` as in capture.toml", path.display());
    Ok(vec![Remark::Fact("the helper's socket is there".into())])
}
