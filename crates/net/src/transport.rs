//! TCP, Noise and yamux, with every byte counted.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use custos_evidence::{PublicKey, SecretKey};
use custos_host::os::descriptors::{self, Place};
use futures::{AsyncRead, AsyncWrite, future};
use libp2p::core::muxing::StreamMuxerBox;
use libp2p::core::transport::{Boxed, DialOpts, PortUse};
use libp2p::core::upgrade::Version;
use libp2p::core::{ConnectedPoint, Endpoint};
use libp2p::multiaddr::Protocol;
use libp2p::{Multiaddr, PeerId, Transport, identity, noise, tcp, yamux};

use crate::Error;
use crate::handshakes::LimitedHandshakes;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_STREAMS_PER_CONNECTION: usize = 256;
/// A response waits behind all that the kernel has taken of a transfer. On a thin link that would be longer than µ.
const MAX_UNSENT_BYTES: u32 = 32 << 10;

#[derive(Default)]
pub(crate) struct Traffic {
    pub(crate) sent: AtomicU64,
    pub(crate) received: AtomicU64,
}

pub(crate) fn build(key: &SecretKey, traffic: Arc<Traffic>) -> Result<(PeerId, Boxed<(PeerId, StreamMuxerBox)>)> {
    let keypair = identity::Keypair::ed25519_from_bytes(*key.seed())?;
    let mut muxer = yamux::Config::default();
    muxer.set_max_num_streams(MAX_STREAMS_PER_CONNECTION);
    let transport = tcp::tokio::Transport::new(tcp::Config::new().nodelay(true))
        .and_then(move |stream, end| future::ready(Counted::admit(stream, &end, traffic)))
        .upgrade(Version::V1Lazy)
        .authenticate(noise::Config::new(&keypair)?)
        .multiplex(muxer)
        .timeout(HANDSHAKE_TIMEOUT);
    Ok((keypair.public().to_peer_id(), LimitedHandshakes::new(transport.boxed()).boxed()))
}

/// Shakes hands under a key that is made for this, so the peer hangs up and its other connections are left alone.
/// Gives the key that has answered, which must be `key` if there is one.
pub(crate) async fn try_dial(
    key: Option<&PublicKey>,
    addresses: Vec<SocketAddr>,
    traffic: &Arc<Traffic>,
) -> Result<PublicKey, Error> {
    let dial = |address| {
        let traffic = Arc::clone(traffic);
        Box::pin(async move {
            let (_, mut transport) = build(&SecretKey::from_seed(&custos_host::random()?), traffic)?;
            let options = DialOpts { role: Endpoint::Dialer, port_use: PortUse::New };
            let (answered, _) = transport.dial(multiaddr(address), options)?.await?;
            let answered = key_of(&answered).filter(|answered| key.is_none_or(|key| key == answered));
            answered.ok_or_else(|| anyhow!("something with another key answers at its address"))
        })
    };
    if addresses.is_empty() {
        return Err(Error::Unreachable("its address does not resolve".into()));
    }
    let first = future::select_ok(addresses.into_iter().map(dial)).await;
    first
        .map(|(answered, _)| answered)
        .map_err(|error: anyhow::Error| Error::Unreachable(error.root_cause().to_string()))
}

/// libp2p keeps IPv4 away from its IPv6 sockets, so `[::]` takes a second one.
pub(crate) fn listeners_for(address: SocketAddr) -> impl Iterator<Item = SocketAddr> {
    let for_ipv4 = SocketAddr::from((Ipv4Addr::UNSPECIFIED, address.port()));
    [address].into_iter().chain((address.ip() == Ipv6Addr::UNSPECIFIED).then_some(for_ipv4))
}

/// libp2p listens with `SO_REUSEPORT`, so a second daemon would share a port without a word. A plain bind does not.
pub(crate) fn ensure_free(address: SocketAddr) -> Result<()> {
    let cure = match custos_host::os::listen::reserve(address).map_err(|error| (error.kind(), error)) {
        Ok(_) => return Ok(()),
        Err((io::ErrorKind::AddrInUse, _)) => "the port is already in use; stop what is using it, or".to_owned(),
        Err((io::ErrorKind::AddrNotAvailable, _)) => "this host does not have that address;".to_owned(),
        Err((_, error)) => format!("{error};"),
    };
    bail!("cannot listen on {address}: {cure} change `listen` in config.toml")
}

pub(crate) fn multiaddr(address: SocketAddr) -> Multiaddr {
    Multiaddr::from(address.ip()).with(Protocol::Tcp(address.port()))
}

pub(crate) fn peer_id(key: &PublicKey) -> Option<PeerId> {
    Some(identity::PublicKey::from(identity::ed25519::PublicKey::try_from_bytes(&key.0).ok()?).to_peer_id())
}

/// An Ed25519 peer id holds the key itself.
pub(crate) fn key_of(peer: &PeerId) -> Option<PublicKey> {
    let key = identity::PublicKey::try_decode_protobuf(peer.as_ref().digest()).ok()?;
    Some(PublicKey(key.try_into_ed25519().ok()?.to_bytes()))
}

struct Counted {
    stream: tcp::tokio::TcpStream,
    traffic: Arc<Traffic>,
    /// A connection that this member made needs none.
    _place: Option<Place>,
}

impl Counted {
    fn admit(stream: tcp::tokio::TcpStream, end: &ConnectedPoint, traffic: Arc<Traffic>) -> io::Result<Self> {
        let take_place = || descriptors::PEERS.admit(&stream.0).ok_or_else(|| io::Error::other("too many connections"));
        let place = end.is_listener().then(take_place).transpose()?;
        socket2::SockRef::from(&stream.0).set_tcp_notsent_lowat(MAX_UNSENT_BYTES)?;
        Ok(Self { stream, traffic, _place: place })
    }
}

fn count(counter: &AtomicU64, poll: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
    if let Poll::Ready(Ok(bytes)) = poll {
        counter.fetch_add(bytes as u64, Ordering::Relaxed);
    }
    poll
}

impl AsyncRead for Counted {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let Self { stream, traffic, .. } = self.get_mut();
        count(&traffic.received, Pin::new(stream).poll_read(context, buffer))
    }
}

impl AsyncWrite for Counted {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &[u8]) -> Poll<io::Result<usize>> {
        let Self { stream, traffic, .. } = self.get_mut();
        count(&traffic.sent, Pin::new(stream).poll_write(context, buffer))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_close(context)
    }
}
