//! Binding to an address from `config.toml`. `[::]` takes IPv4 too, whatever `net.ipv6.bindv6only` says.

use std::io;
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

pub fn tcp(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = socket_for(address, SocketType::STREAM)?;
    // Or the last run's closed connections would keep the port for a minute.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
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
