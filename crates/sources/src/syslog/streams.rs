//! TCP and Unix streams. While the sink is full nothing is read, which holds the senders back.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::Result;
use custos_host::os::descriptors::{self, Place};
use rustix::io::Errno;
use rustix::net::{SocketFlags, sockopt};

use super::framing::Framer;
use super::sockets::Bound;
use super::{seal_from, sender_ip};
use crate::{BATCH_BYTES, Batch, Endpoint, Lines, Pace, Reader, Sink, waiting};

const MAX_CONNECTIONS: usize = 1024;
/// For unfinished messages, in all. Past it, a message is handed over in parts of the smaller size.
const MAX_HELD_BYTES: usize = 16 << 20;
const SMALL_PART_BYTES: usize = 8 << 10;
const REFUSALS_INTERVAL: Duration = Duration::from_secs(10);
/// The wait before accepting again, when the process is out of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Streams {
    endpoint: Endpoint,
    bound: Bound,
    connections: Vec<Connection>,
    buffer: Vec<u8>,
    accept_at: Instant,
    refused: u64,
    report_refusals_at: Instant,
}

struct Connection {
    socket: OwnedFd,
    _place: Place,
    sender: Option<IpAddr>,
    framer: Framer,
    has_ended: bool,
    /// When the sender's pause began. Lines that only pile up behind a doubtful count do not end it.
    paused_at: Instant,
}

impl Connection {
    /// When what is held has waited long enough.
    fn due_at(&self) -> Option<Instant> {
        self.framer.patience().map(|patience| self.paused_at + patience)
    }
}

impl Streams {
    pub(super) fn new(endpoint: &Endpoint, bound: Bound) -> Self {
        let (endpoint, connections, now) = (endpoint.clone(), Vec::new(), Instant::now());
        Self {
            endpoint,
            bound,
            connections,
            buffer: vec![0; BATCH_BYTES],
            accept_at: now,
            refused: 0,
            report_refusals_at: now,
        }
    }

    /// Says whether any came.
    fn accept(&mut self) -> bool {
        for accepted in 0..MAX_CONNECTIONS / 8 {
            match rustix::net::acceptfrom_with(&self.bound.socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                Ok(_) if self.connections.len() >= MAX_CONNECTIONS => self.refused += 1,
                Ok((socket, sender)) => {
                    let Some(place) = descriptors::SYSLOG.admit(&socket) else {
                        self.refused += 1;
                        continue;
                    };
                    // A sender that vanishes must not keep its place for ever.
                    let _ = sockopt::set_socket_keepalive(&socket, true);
                    let _ = sockopt::set_tcp_keepidle(&socket, Duration::from_secs(300));
                    let sender = sender_ip(sender);
                    self.connections.push(Connection {
                        socket,
                        _place: place,
                        sender,
                        framer: Framer::default(),
                        has_ended: false,
                        paused_at: Instant::now(),
                    });
                }
                Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => return accepted > 0,
                Err(_) => {
                    self.accept_at = Instant::now() + ACCEPT_PAUSE;
                    return accepted > 0;
                }
            }
        }
        true
    }

    /// Takes one piece from each connection that has any.
    fn read(&mut self, sink: &mut dyn Sink) -> Result<Pace> {
        // Taken first, so that a wait for the sink does not count as a pause of the senders.
        let now = Instant::now();
        let ready = waiting::readable(self.connections.iter().map(|it| it.socket.as_fd()), Duration::ZERO);
        let (mut held, mut lines) =
            (self.connections.iter().map(|it| it.framer.held_bytes()).sum::<usize>(), Lines::default());
        for (connection, _) in self.connections.iter_mut().zip(&ready).filter(|(_, is_ready)| **is_ready) {
            let (limit, before) =
                (if held < MAX_HELD_BYTES { usize::MAX } else { SMALL_PART_BYTES }, connection.framer.held_bytes());
            let held_lines = connection.framer.holds_lines();
            match rustix::io::read(&connection.socket, &mut self.buffer[..]) {
                Ok(size @ 1..) => connection.framer.push(&self.buffer[..size], limit, &mut lines),
                Err(Errno::AGAIN | Errno::INTR) => {}
                _ => {
                    connection.framer.finish(&mut lines);
                    connection.has_ended = true;
                }
            }
            if !held_lines || !connection.framer.holds_lines() || lines.records().is_some() {
                connection.paused_at = Instant::now();
            }
            held = held - before + connection.framer.held_bytes();
            seal_from(connection.sender, &mut lines, sink)?;
        }
        let is_stalled =
            |(it, is_ready): &(&mut Connection, &bool)| !**is_ready && it.due_at().is_some_and(|at| at <= now);
        for (connection, _) in self.connections.iter_mut().zip(&ready).filter(is_stalled) {
            connection.framer.pause(&mut lines);
            seal_from(connection.sender, &mut lines, sink)?;
        }
        self.connections.retain(|connection| !connection.has_ended);
        Ok(if ready.contains(&true) { Pace::Busy } else { Pace::Idle })
    }

    fn report_refusals(&mut self, sink: &mut dyn Sink) -> Result<()> {
        if self.refused > 0 {
            let refused = custos_host::cli::terminal::count(std::mem::take(&mut self.refused), "connection");
            let detail = format!(
                "{} closed {refused} unread, because it had {MAX_CONNECTIONS} already, or as many as the limit on open \
                 files allows",
                self.endpoint
            );
            sink.seal(Batch::of_loss(None, "too-many-connections", detail))?;
            self.report_refusals_at = Instant::now() + REFUSALS_INTERVAL;
        }
        Ok(())
    }
}

impl Reader for Streams {
    fn step(&mut self, sink: &mut dyn Sink) -> Result<Pace> {
        let pace = self.read(sink)?;
        let has_accepted = self.accept_at <= Instant::now() && self.accept();
        if self.report_refusals_at <= Instant::now() {
            self.report_refusals(sink)?;
        }
        Ok(if has_accepted { Pace::Busy } else { pace })
    }

    fn wait(&mut self, alarm: BorrowedFd<'_>) {
        let is_accepting = self.accept_at <= Instant::now();
        let sockets = self.connections.iter().map(|it| it.socket.as_fd());
        let longest = if is_accepting && self.refused == 0 { Duration::MAX } else { ACCEPT_PAUSE };
        let due_at = self.connections.iter().filter_map(Connection::due_at).min();
        let patience = due_at.map_or(longest, |at| at.saturating_duration_since(Instant::now()).min(longest));
        waiting::readable(sockets.chain(is_accepting.then(|| self.bound.socket.as_fd())).chain([alarm]), patience);
    }

    fn finish(&mut self, sink: &mut dyn Sink) -> Result<()> {
        super::drain(&self.endpoint.clone(), sink, |sink| {
            let has_accepted = !self.bound.outlives_the_node && self.accept();
            self.read(sink).map(|pace| if has_accepted { Pace::Busy } else { pace })
        })?;
        for mut connection in std::mem::take(&mut self.connections) {
            let mut lines = Lines::default();
            connection.framer.finish(&mut lines);
            seal_from(connection.sender, &mut lines, sink)?;
        }
        self.report_refusals(sink)
    }
}
