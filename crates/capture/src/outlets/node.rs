//! The socket to which the node on this host connects.

use std::fs::{self, Permissions};
use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use custos_host::os::users::user_id;
use custos_sources::capture::wire::{self, FromHelper, MAX_MESSAGE_BYTES, ToHelper};
use nix::unistd::{Uid, User};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::SendFlags;
use socket2::{Domain, SockAddr, Socket, Type};

use super::{Outlet, Request};

pub(super) struct NodeOutlet {
    path: PathBuf,
    listener: Socket,
    user: u32,
    /// One at a time: the next is heard when this one has gone.
    node: Option<Node>,
    /// Each stranger is named once in a row, since the log may be captured.
    last_refused: Option<u32>,
}

struct Node {
    socket: Socket,
    process: u32,
    has_said_hello: bool,
}

impl NodeOutlet {
    pub(super) fn listen(path: &Path, user: &str) -> Result<Self> {
        let user = user_id(user).context("install custos-node, or set `node-user` or `vm-memory`")?;
        let listen = || {
            path.parent().map(fs::create_dir_all).transpose()?;
            if path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket()) {
                fs::remove_file(path)?;
            }
            let listener = Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)?;
            listener.bind(&SockAddr::unix(path)?)?;
            // If anyone could connect, they could keep the node from it. The unit has that group already.
            let group = User::from_uid(Uid::from_raw(user)).ok().flatten().map(|user| user.gid.as_raw());
            let _ = std::os::unix::fs::chown(path, None, group);
            fs::set_permissions(path, Permissions::from_mode(0o660))?;
            listener.listen(8).map(|()| listener)
        };
        let listener = listen().with_context(|| format!("cannot listen on {}", path.display()))?;
        Ok(Self { path: path.into(), listener, user, node: None, last_refused: None })
    }

    fn accept(&mut self) -> Option<Node> {
        let (socket, _) = self.listener.accept().ok()?;
        let peer = rustix::net::sockopt::socket_peercred(&socket).ok()?;
        let user = peer.uid.as_raw();
        if user != self.user {
            if self.last_refused.replace(user) != Some(user) {
                tracing::warn!("user {user} may not fetch the records; if the node runs as that user, set `node-user`");
            }
            return None;
        }
        socket.set_nonblocking(true).and_then(|()| socket.set_send_buffer_size(2 * MAX_MESSAGE_BYTES)).ok()?;
        Some(Node { socket, process: peer.pid.as_raw_pid().cast_unsigned(), has_said_hello: false })
    }
}

impl Outlet for NodeOutlet {
    fn next_request(&mut self) -> Option<Request> {
        if self.node.is_none() {
            self.node = self.accept();
        }
        let (node, mut packet) = (self.node.as_mut()?, [0; 256]);
        let message = match node.socket.read(&mut packet) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => return None,
            read => read.ok().and_then(|size| wire::unpack(&packet[..size]).ok()),
        };
        match message {
            Some(ToHelper::Hello(place)) => {
                node.has_said_hello = true;
                Some(Request::Begin { place, process: Some(node.process) })
            }
            Some(ToHelper::Committed(place)) => Some(Request::Free(place)),
            Some(ToHelper::Sign) => Some(Request::Sign),
            None => {
                tracing::info!("the node has gone; the kernel's buffer keeps the records");
                self.node = None;
                None
            }
        }
    }

    fn send(&mut self, message: &FromHelper<'_>) -> bool {
        let Some(node) = self.node.as_ref().filter(|node| node.has_said_hello) else { return false };
        rustix::net::send(&node.socket, &wire::pack(message), SendFlags::NOSIGNAL).is_ok()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.node.as_ref().map_or(&self.listener, |node| &node.socket).as_fd())
    }

    fn wait_for_room(&self, patience: Duration) {
        let is_heard = self.node.as_ref().is_some_and(|node| node.has_said_hello);
        let events = if is_heard { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        let mut watched = Vec::from_iter(self.descriptor().map(|it| PollFd::from_borrowed_fd(it, events)));
        let _ = poll(&mut watched, Timespec::try_from(patience).ok().as_ref());
    }
}

impl Drop for NodeOutlet {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
