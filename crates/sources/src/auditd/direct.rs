//! The way from the plugin to the daemon that passes no disk. The spool gets every record too.
//!
//! A connection carries frames without a gap: the plugin closes it sooner than wait, or leave one out. So once the
//! daemon has met up with it, it need not look at the spool until the connection ends.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use custos_host::os::control::through_short_path;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt};

use super::numbering::Numbering;
use super::spool::{self, Frame};

const SOCKET_FILE: &str = "direct";
const VERSION: u8 = 1;
/// A frame with a longer record goes by the spool.
const MAX_MESSAGE_BYTES: usize = 128 << 10;
/// The kernel grants no more than `net.core.wmem_max`.
const KERNEL_BUFFER_BYTES: usize = 4 << 20;

pub(super) struct Sender {
    socket: OwnedFd,
    numbering: Numbering,
}

pub(super) struct Receiver {
    dir: PathBuf,
    listener: Option<OwnedFd>,
    connection: Option<OwnedFd>,
    /// Empty, or the message that `peek` gives.
    message: Vec<u8>,
}

impl Sender {
    pub(super) fn connect(dir: &Path, numbering: Numbering) -> Option<Self> {
        let socket = socket().ok()?;
        let _ = sockopt::set_socket_send_buffer_size(&socket, KERNEL_BUFFER_BYTES);
        through_short_path(dir, SOCKET_FILE, |path| Ok(net::connect(&socket, &SocketAddrUnix::new(path)?)?)).ok()?;
        Some(Self { socket, numbering })
    }

    /// After a `false` it must be dropped.
    pub(super) fn send(&self, frame: Frame<&[u8]>) -> bool {
        let frame = Frame { first: frame.first.wrapping_add(self.numbering.shift), ..frame };
        let message = [&[VERSION][..], &self.numbering.run.to_be_bytes(), &frame.encode()].concat();
        message.len() <= MAX_MESSAGE_BYTES && net::send(&self.socket, &message, SendFlags::NOSIGNAL).is_ok()
    }
}

impl Receiver {
    pub(super) fn new(dir: PathBuf) -> Self {
        Self { dir, listener: None, connection: None, message: Vec::new() }
    }

    /// Makes the socket unless it is there. If that fails, records go by the spool.
    pub(super) fn listen(&mut self) {
        let path = self.dir.join(SOCKET_FILE);
        if self.listener.is_none() || !path.exists() {
            let _ = fs::remove_file(path);
            let bind = |path| {
                let socket = socket()?;
                net::bind(&socket, &SocketAddrUnix::new(path)?)?;
                Ok(net::listen(&socket, 4).map(|()| socket)?)
            };
            self.listener = through_short_path(&self.dir, SOCKET_FILE, bind).ok();
        }
    }

    pub(super) fn is_connected(&self) -> bool {
        self.connection.is_some()
    }

    /// The next frame and its run. The connection may end in this call, and the next begins in another.
    pub(super) fn peek(&mut self) -> Option<(u64, Frame<&[u8]>)> {
        let accept = |listener| net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK).ok();
        if self.connection.is_none() {
            self.connection = self.listener.as_ref().and_then(accept);
        }
        if let Some(connection) = self.connection.as_ref().filter(|_| self.message.is_empty()) {
            self.message.reserve(MAX_MESSAGE_BYTES);
            let received = net::recv(connection, rustix::buffer::spare_capacity(&mut self.message), RecvFlags::empty());
            if !matches!(received, Err(Errno::AGAIN | Errno::INTR)) && parse(&self.message).is_none() {
                self.connection = None;
                self.message.clear();
            }
        }
        parse(&self.message)
    }

    pub(super) fn advance(&mut self) {
        self.message.clear();
    }

    /// What becomes readable when `peek` has something new.
    pub(super) fn awaited(&self) -> Option<BorrowedFd<'_>> {
        self.connection.as_ref().or(self.listener.as_ref()).filter(|_| self.message.is_empty()).map(AsFd::as_fd)
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        let _ = self.listener.as_ref().map(|_| fs::remove_file(self.dir.join(SOCKET_FILE)));
    }
}

fn socket() -> rustix::io::Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)
}

fn parse(message: &[u8]) -> Option<(u64, Frame<&[u8]>)> {
    let (run, frame) = message.strip_prefix(&[VERSION])?.split_first_chunk()?;
    Some((u64::from_be_bytes(*run), spool::parse(frame)?))
}
