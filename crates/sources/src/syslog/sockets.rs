//! Binding the sockets, or taking them over from systemd.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use custos_host::os::listen;
use listenfd::ListenFd;

use crate::Endpoint;

/// Sockets that systemd holds for the node. They can have a low port, and they go on receiving during a restart.
#[derive(Default)]
pub struct Inherited(Vec<(Endpoint, OwnedFd)>);

pub(crate) struct Bound {
    pub(crate) socket: OwnedFd,
    /// Whether what waits in it will still be there for the next run.
    pub(super) outlives_the_node: bool,
    file: Option<PathBuf>,
}

impl Inherited {
    /// Call it once, before the process has a second thread.
    pub fn from_systemd() -> Self {
        let mut passed = ListenFd::from_env();
        let count = passed.len();
        let path = |address: std::os::unix::net::SocketAddr| Some(address.as_pathname()?.to_owned());
        let take = |index| {
            if let Ok(Some(socket)) = passed.take_udp_socket(index) {
                Some((Endpoint::Udp(socket.local_addr().ok()?), socket.into()))
            } else if let Ok(Some(socket)) = passed.take_tcp_listener(index) {
                Some((Endpoint::Tcp(socket.local_addr().ok()?), socket.into()))
            } else if let Ok(Some(socket)) = passed.take_unix_datagram(index) {
                Some((Endpoint::Unix(path(socket.local_addr().ok()?)?), socket.into()))
            } else {
                let socket = passed.take_unix_listener(index).ok()??;
                Some((Endpoint::UnixStream(path(socket.local_addr().ok()?)?), socket.into()))
            }
        };
        Self((0..count).filter_map(take).collect())
    }

    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.0.iter().map(|(endpoint, _)| endpoint)
    }
}

pub(crate) fn bind(endpoint: &Endpoint, inherited: &Inherited) -> Result<Bound> {
    let open = || {
        let passed = inherited.0.iter().find(|(passed, _)| passed == endpoint);
        let (socket, file) = match (passed, endpoint) {
            (Some((_, socket)), _) => (socket.try_clone()?, None),
            (_, Endpoint::Udp(address)) => (listen::udp(*address)?.into(), None),
            (_, Endpoint::Tcp(address)) => (listen::tcp(*address)?.into(), None),
            (_, Endpoint::Unix(path)) => (at_path(path, || UnixDatagram::bind(path))?.into(), Some(path.clone())),
            (_, Endpoint::UnixStream(path)) => (at_path(path, || UnixListener::bind(path))?.into(), Some(path.clone())),
        };
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Bound { socket, outlives_the_node: passed.is_some(), file })
    };
    open().map_err(|error| explain(endpoint, &error))
}

pub(super) fn explain(endpoint: &Endpoint, error: &io::Error) -> anyhow::Error {
    let cure = match (error.kind(), endpoint) {
        (ErrorKind::AddrInUse, _) => "; stop what is using it, or choose another",
        (ErrorKind::PermissionDenied, Endpoint::Udp(_) | Endpoint::Tcp(_)) => {
            "; use a port above 1023, or let custos-node.socket open it"
        }
        (_, Endpoint::Unix(_) | Endpoint::UnixStream(_)) => "; under systemd, the node can make sockets in /run/custos",
        _ => "",
    };
    anyhow!("cannot listen on {endpoint}: {error}{cure}")
}

/// Replaces a socket that nobody listens on, and nothing else. Like `/dev/log`, the new one is open to every user.
fn at_path<T>(path: &Path, bind: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    if is_stale(path) {
        fs::remove_file(path)?;
    }
    let socket = bind()?;
    fs::set_permissions(path, Permissions::from_mode(0o666)).map(|()| socket)
}

pub(super) fn is_stale(path: &Path) -> bool {
    let is_refused = |result: io::Result<()>| result.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
    fs::symlink_metadata(path).is_ok_and(|metadata| metadata.file_type().is_socket())
        && is_refused(UnixDatagram::unbound().and_then(|probe| probe.connect(path)))
        && is_refused(UnixStream::connect(path).map(drop))
}

impl Drop for Bound {
    fn drop(&mut self) {
        let _ = self.file.as_ref().map(fs::remove_file);
    }
}
