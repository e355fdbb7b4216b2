//! Records from `custos-gateway`, which waits for each commit.
//!
//! The gateway sends an [`Offer`] as a line of JSON, and then the lines that it announces. The node answers with an
//! [`Answer`] as a line of JSON, once they are durable. They are all in one block.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::syslog::sockets::{self, Bound};
use crate::{Batch, Closed, Endpoint, Inherited, Lines, Loss, Pace, Reader, Remark, Sink, waiting};

pub const DEFAULT_SOCKET: &str = "/run/custos/gateway.sock";
pub const DEFAULT_USER: &str = "custos-gateway";
pub const VERSION: u32 = 1;
pub const MAX_OFFER_BYTES: usize = 2 << 20;
/// Among a source's positions: the last block in which the gateway told of a violation.
pub const VIOLATION_KEY: &[u8] = b"violation";
const MAX_LINE_BYTES: usize = 1024;
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default, Serialize, Deserialize)]
pub struct Offer {
    pub version: u32,
    pub bytes: usize,
    /// The records tell of a broken invariant.
    pub violation: bool,
    /// They tell of so many requests that passed unsealed.
    pub unsealed: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Answer {
    /// The node's name and the source's, with a slash between them.
    pub log: String,
    /// The source's committed records.
    pub records: u64,
}

pub(crate) struct Gateway {
    listener: Bound,
    user: String,
    /// One at a time, since it has to know its records' numbers.
    stream: Option<UnixStream>,
    received: Vec<u8>,
    trouble: Option<String>,
}

impl Gateway {
    pub(crate) fn open(socket: &Path, user: &str, inherited: &Inherited) -> Result<Self> {
        let listener = sockets::bind(&Endpoint::UnixStream(socket.into()), inherited)?;
        let trouble = Some("no gateway is connected; start custos-gateway".into());
        Ok(Self { listener, user: user.into(), stream: None, received: Vec::new(), trouble })
    }

    fn accept(&mut self) -> Result<()> {
        let Ok(stream) = rustix::net::accept(&self.listener.socket).map(UnixStream::from) else { return Ok(()) };
        let peer = rustix::net::sockopt::socket_peercred(&stream)?.uid.as_raw();
        ensure!(peer == user_id(&self.user)?, "user {peer} is not the gateway's; if it should be, set `user`");
        stream.set_nonblocking(true)?;
        (self.stream, self.trouble) = (Some(stream), None);
        self.received.clear();
        Ok(())
    }

    fn serve(&mut self, sink: &mut dyn Sink) -> Result<Pace> {
        let Some(stream) = &mut self.stream else { return self.accept().map(|()| Pace::Idle) };
        let room = MAX_LINE_BYTES + MAX_OFFER_BYTES - self.received.len();
        let has_ended = match Read::by_ref(stream).take(room as u64).read_to_end(&mut self.received) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => false,
            read => !read.is_ok_and(|size| size == room),
        };
        // The gateway would never learn whether they were sealed.
        ensure!(!has_ended, "the gateway has hung up; see `journalctl -u custos-gateway`");
        let Some((offer, records)) = whole_offer(&self.received)? else { return Ok(Pace::Idle) };
        let answer = seal(&offer, records, sink)?;
        self.received.clear();
        stream.write_all((serde_json::to_string(&answer)? + "\n").as_bytes()).context("the gateway does not listen")?;
        Ok(Pace::Idle)
    }
}

impl Reader for Gateway {
    fn step(&mut self, sink: &mut dyn Sink) -> Result<Pace> {
        self.serve(sink).or_else(|error| {
            (self.stream, self.trouble) = (None, Some(format!("{error:#}")));
            if error.is::<Closed>() { Err(error) } else { Ok(Pace::Idle) }
        })
    }

    fn wait(&mut self, alarm: BorrowedFd<'_>) {
        waiting::readable(
            [self.stream.as_ref().map_or(self.listener.socket.as_fd(), AsFd::as_fd), alarm],
            LOOK_INTERVAL,
        );
    }

    fn trouble(&self) -> Option<String> {
        self.trouble.clone()
    }
}

fn whole_offer(received: &[u8]) -> Result<Option<(Offer, &[u8])>> {
    let Some(end) = memchr::memchr(b'\n', &received[..received.len().min(MAX_LINE_BYTES)]) else {
        ensure!(received.len() < MAX_LINE_BYTES, "what has connected is no gateway");
        return Ok(None);
    };
    let offer = serde_json::from_slice::<Offer>(&received[..end]).ok();
    let offer = offer.filter(|it| it.version == VERSION && it.bytes <= MAX_OFFER_BYTES);
    let offer = offer.context("what has connected is no gateway of this release; upgrade both")?;
    let records = received[end + 1..].get(..offer.bytes);
    Ok(records.map(|records| (offer, records)))
}

fn seal(offer: &Offer, records: &[u8], sink: &mut dyn Sink) -> Result<Answer> {
    let mut lines = Lines::default();
    lines.push(records);
    lines.finish();
    let detail = "the gateway could not reach the node, and let so many requests pass".into();
    let loss = (offer.unsealed > 0).then_some(Loss { records: Some(offer.unsealed), cause: "passed-unsealed", detail });
    let block = sink.seal(Batch { records: lines.records(), loss, ..Batch::default() })?;
    if offer.violation {
        sink.seal(Batch::default().at(VIOLATION_KEY, &block))?;
    }
    Ok(sink.commit()?)
}

fn user_id(user: &str) -> Result<u32> {
    custos_host::os::users::user_id(user).context("install custos-gateway, or set `user`")
}

/// The block that [`VIOLATION_KEY`] names.
pub fn last_violation(positions: &crate::Positions) -> Option<u64> {
    crate::saved_position(positions, VIOLATION_KEY).ok().flatten()
}

pub(crate) fn check(user: &str) -> Result<Vec<Remark>> {
    user_id(user).map(|id| vec![Remark::Fact(format!("user {id} may connect"))])
}
