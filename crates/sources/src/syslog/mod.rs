//! Syslog over UDP, TCP and Unix sockets. A message is a record, exactly as it was sent, and ends with a newline.

mod count;
mod datagrams;
pub(crate) mod framing;
pub(crate) mod sockets;
mod streams;

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::FileTypeExt;
use std::time::{Duration, Instant};

use anyhow::Result;
use custos_host::os::listen;
use rustix::fs::Access;
use rustix::net::SocketAddrAny;
pub use sockets::Inherited;

use crate::{Batch, Endpoint, Lines, Pace, Positions, Reader, Remark, Sink};

/// How long a socket that is being closed is still read, if senders do not let up.
const LAST_MESSAGES: Duration = Duration::from_secs(2);

pub(crate) fn open(endpoint: &Endpoint, positions: &Positions, inherited: &Inherited) -> Result<Box<dyn Reader>> {
    let bound = sockets::bind(endpoint, inherited)?;
    Ok(match endpoint {
        Endpoint::Udp(_) | Endpoint::Unix(_) => Box::new(datagrams::Datagrams::new(endpoint, bound, positions)?),
        Endpoint::Tcp(_) | Endpoint::UnixStream(_) => Box::new(streams::Streams::new(endpoint, bound)),
    })
}

pub(crate) fn check(endpoint: &Endpoint) -> Result<Vec<Remark>> {
    let (tried, is_exposed) = match endpoint {
        Endpoint::Udp(address) => (listen::udp(*address).map(drop), !address.ip().is_loopback()),
        Endpoint::Tcp(address) => (listen::reserve(*address).map(drop), !address.ip().is_loopback()),
        Endpoint::Unix(path) | Endpoint::UnixStream(path)
            if path.metadata().is_ok_and(|it| !it.file_type().is_socket()) =>
        {
            anyhow::bail!("{} exists and is no socket; choose another path", path.display())
        }
        Endpoint::Unix(path) | Endpoint::UnixStream(path) if path.exists() && !sockets::is_stale(path) => {
            (Err(ErrorKind::AddrInUse.into()), false)
        }
        Endpoint::Unix(path) | Endpoint::UnixStream(path) => {
            (rustix::fs::access(path.parent().unwrap_or(path), Access::WRITE_OK).map_err(io::Error::from), false)
        }
    };
    let outcome = match tried {
        Ok(()) => Remark::Fact("it is free".into()),
        Err(error) if error.kind() == ErrorKind::AddrNotAvailable => return Err(sockets::explain(endpoint, &error)),
        // Only the daemon can tell, since systemd may open the socket or make its folder.
        Err(error) => {
            Remark::Warning(format!("unless systemd provides it, the node {}", sockets::explain(endpoint, &error)))
        }
    };
    let warning = "anyone who can reach this port can add records and fill disks; limit that with a firewall";
    Ok([outcome].into_iter().chain(is_exposed.then(|| Remark::Warning(warning.into()))).collect())
}

/// `None` on a Unix socket.
fn sender_ip(address: Option<SocketAddrAny>) -> Option<IpAddr> {
    Some(SocketAddr::try_from(address?).ok()?.ip().to_canonical())
}

fn seal_from(sender: Option<IpAddr>, lines: &mut Lines, sink: &mut dyn Sink) -> Result<()> {
    if lines.records().is_some() {
        let origin = sender.map_or("local".into(), |sender| sender.to_string());
        sink.seal(Batch { records: lines.records(), origin: Some(&origin), ..Batch::default() })?;
        lines.drop_records();
    }
    Ok(())
}

fn drain(endpoint: &Endpoint, sink: &mut dyn Sink, mut read: impl FnMut(&mut dyn Sink) -> Result<Pace>) -> Result<()> {
    let deadline = Instant::now() + LAST_MESSAGES;
    while read(sink)? == Pace::Busy {
        if Instant::now() >= deadline {
            let detail = format!("{endpoint} was closed while messages were still coming");
            sink.seal(Batch::of_loss(None, "socket-closed", detail))?;
            break;
        }
    }
    Ok(())
}
