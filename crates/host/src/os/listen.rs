//! Binding to an address from `config.toml`. `[::]` takes IPv4 too, whatever `net.ipv6.bindv6only` says.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

pub fn tcp(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = reserve(address)?.socket;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket)
}

/// A TCP port that the kernel hands to nobody else, and on which a daemon may still listen.
///
/// A listener would not do: a child that any thread starts holds it open until its `exec`, even once it is dropped.
pub struct Reserved {
    socket: TcpListener,
    pub address: SocketAddr,
}

/// Fails if something listens there. Port 0 gives a free one.
pub fn reserve(address: SocketAddr) -> io::Result<Reserved> {
    let socket = TcpListener::from(socket_for(address, SocketType::STREAM)?);
    // Or the last run's closed connections would keep the port for a minute.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    rustix::net::bind(&socket, &address)?;
    Ok(Reserved { address: socket.local_addr()?, socket })
}

pub fn reserve_free_ports(ip: impl Into<IpAddr> + Copy, count: usize) -> io::Result<Vec<Reserved>> {
    (0..count).map(|_| reserve(SocketAddr::new(ip.into(), 0))).collect()
}

pub fn udp(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = socket_for(address, SocketType::DGRAM)?;
    rustix::net::bind(&socket, &address)?;
    Ok(socket.into())
}

fn socket_for(address: SocketAddr, kind: SocketType) -> io::Result<OwnedFd> {
    let family = if address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn a_reserved_port_takes_a_listener_and_then_cannot_be_reserved() {
        let reserved = reserve_free_ports(Ipv4Addr::LOCALHOST, 1).unwrap().remove(0);
        let _listener = tcp(reserved.address).unwrap();
        assert_eq!(reserve(reserved.address).err().unwrap().kind(), io::ErrorKind::AddrInUse);
    }
}
