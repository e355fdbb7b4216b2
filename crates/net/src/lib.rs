//! Streams and gossip between roster members. This is the only crate that names libp2p.
//!
//! A [`Driver`] runs a node's or a collector's machine on it. A reader uses [`Net`] directly.
//!
//! It also keeps the roster current, because the roster decides who may connect and every exchange shows whether a
//! newer one exists.

mod busy;
mod carrier;
mod driver;
mod handshakes;
mod idle;
mod link;
mod membership;
mod packing;
mod requests;
mod runtime;
mod streams;
mod swarm;
mod transport;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use custos_evidence::encoding::{decode, decode_prefix};
use custos_evidence::{Address, PublicKey, SecretKey, SignedRoster};
use custos_host::fleet::fleet_file::FleetFile;
pub use custos_protocol::machine::StreamError as Error;
use custos_protocol::wire::{Denial, Envelope, Gossip, Request};
pub use driver::{Driver, MachineTask};
pub use link::Link;
use membership::Membership;
pub use membership::Rosters;
pub use membership::stranger::roster_of_stranger;
use parking_lot::Mutex;
pub use runtime::{StopSignal, run, run_on_one_thread};
use serde::Serialize;
use serde::de::DeserializeOwned;
use swarm::Command;
pub use swarm::GossipTicket;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout, timeout_at};

pub struct Config {
    pub key: SecretKey,
    /// A member that listens also takes part in gossip. A reader does neither.
    pub listen: Option<SocketAddr>,
    pub fleet_file: FleetFile,
    pub roster: Option<SignedRoster>,
    /// Where to keep newer rosters.
    pub roster_dir: Option<PathBuf>,
}

/// Only what members of the roster send, but for a guest's request to join.
#[expect(clippy::large_enum_variant, reason = "they are few, and each is moved once")]
pub enum Incoming {
    Request { request: Request, link: Link },
    Gossip { gossip: Gossip, ticket: GossipTicket },
}

/// Someone to dial.
#[derive(Debug, Clone, Copy)]
pub struct Peer<'a> {
    pub key: &'a PublicKey,
    pub addresses: &'a [Address],
}

impl<'a> From<&'a custos_evidence::roster::Node> for Peer<'a> {
    fn from(node: &'a custos_evidence::roster::Node) -> Self {
        Self { key: &node.transport_key, addresses: &node.addresses }
    }
}

impl<'a> From<&'a custos_evidence::roster::Party> for Peer<'a> {
    fn from(party: &'a custos_evidence::roster::Party) -> Self {
        Self { key: &party.key, addresses: &party.addresses }
    }
}

impl<'a> From<&'a custos_host::fleet::fleet_file::Contact> for Peer<'a> {
    fn from(contact: &'a custos_host::fleet::fleet_file::Contact) -> Self {
        Self { key: &contact.transport_key, addresses: std::slice::from_ref(&contact.address) }
    }
}

impl<'a> From<&'a custos_protocol::machine::Peer> for Peer<'a> {
    fn from(peer: &'a custos_protocol::machine::Peer) -> Self {
        Self { key: &peer.key, addresses: &peer.addresses }
    }
}

#[derive(Clone)]
pub struct Net {
    commands: mpsc::UnboundedSender<Command>,
    membership: Arc<Membership>,
    traffic: Arc<transport::Traffic>,
    /// The peers with which a stream is open.
    links: Arc<busy::BusyPeers>,
    /// Those with which one is carrying much data.
    transfers: Arc<busy::BusyPeers>,
    last_answer: Arc<Mutex<Instant>>,
}

impl Net {
    /// Needs a running tokio runtime.
    pub fn start(config: Config) -> anyhow::Result<(Self, mpsc::Receiver<Incoming>)> {
        let Config { key, listen, fleet_file, roster, roster_dir } = config;
        let (commands, command_queue) = mpsc::unbounded_channel();
        let membership = Arc::new(Membership::new(key.public(), fleet_file, roster, roster_dir));
        let net = Self {
            commands,
            membership,
            traffic: Arc::default(),
            links: Arc::default(),
            transfers: Arc::default(),
            last_answer: Arc::new(Mutex::new(Instant::now())),
        };
        let events = swarm::spawn(&key, listen, net.clone(), command_queue)?;
        if listen.is_some() {
            tokio::spawn(net.clone().seek_roster());
            tokio::spawn(net.clone().seek_terms());
            tokio::spawn(net.clone().keep_register_current());
            tokio::spawn(net.clone().keep_changes_current());
        }
        Ok((net, events))
    }

    /// Opens a stream, sends `request` and gives the reply, which must begin within `wait`.
    pub async fn ask<T: Serialize + DeserializeOwned>(
        &self,
        peer: Peer<'_>,
        request: &Request,
        limit: usize,
        wait: Duration,
    ) -> Result<(T, Link), Error> {
        let (reply, link) = self.ask_for_bytes(peer, request, limit, wait).await?;
        Ok((decode(&reply).map_err(|_| Error::Malformed)?, link))
    }

    async fn ask_for_bytes(
        &self,
        peer: Peer<'_>,
        request: &Request,
        limit: usize,
        wait: Duration,
    ) -> Result<(Vec<u8>, Link), Error> {
        let deadline = Instant::now() + wait;
        let mut link = self.open(peer, wait).await?;
        link.send(&Envelope { roster_revision: self.roster_revision(), message: request }).await?;
        let frame = link.receive_bytes(limit, deadline - Instant::now()).await?;
        // The message is encoded last, so what follows an empty one is the message.
        let (reply, message) = decode_prefix::<Envelope<Result<(), Denial>>>(&frame).map_err(|_| Error::Malformed)?;
        *self.last_answer.lock() = Instant::now();
        if !matches!(request, Request::Roster | Request::Terms) {
            self.pull_in_background(*peer.key, reply.roster_revision);
        }
        reply.message.map_err(Error::Denied)?;
        Ok((message.to_vec(), link))
    }

    /// A bare stream. [`Net::ask`] is the way to use one.
    pub async fn open(&self, peer: Peer<'_>, wait: Duration) -> Result<Link, Error> {
        let deadline = Instant::now() + wait;
        let stream = match timeout_at(deadline, self.request_stream(peer.key, None)).await {
            Ok(Ok(stream)) => stream,
            Ok(Err(Error::Incompatible)) => return Err(Error::Incompatible),
            // There is no connection, or it closed just now.
            Ok(Err(_)) => {
                let dial = async { self.request_stream(peer.key, Some(resolve(peer.addresses).await)).await };
                timeout_at(deadline, dial).await.map_err(|_| Error::Timeout)??
            }
            // On a thin link the transfer is the cause, and it has its own deadlines.
            Err(_) if self.transfers.contains(peer.key) => return Err(Error::Timeout),
            Err(_) => {
                // A peer that lost power never closed its end, so the next try must dial.
                let _ = self.commands.send(Command::HangUp(*peer.key));
                return Err(Error::Timeout);
            }
        };
        Ok(Link::new(stream, *peer.key, self))
    }

    /// Whether a new connection to the peer can be made.
    pub async fn dial(&self, peer: Peer<'_>, wait: Duration) -> Result<(), Error> {
        dial_counting(peer, wait, &self.traffic).await
    }

    /// Since any member last answered, or since the start.
    pub fn unanswered_for(&self) -> Duration {
        self.last_answer.lock().elapsed()
    }

    pub fn publish(&self, gossip: &Gossip) {
        let _ = self.commands.send(Command::Publish(custos_evidence::encoding::encode(gossip)));
    }

    /// Everything written to and read from TCP: handshakes, framing and gossip too.
    pub fn bytes_sent_and_received(&self) -> (u64, u64) {
        (self.traffic.sent.load(Ordering::Relaxed), self.traffic.received.load(Ordering::Relaxed))
    }

    async fn request_stream(&self, key: &PublicKey, dial: Option<Vec<SocketAddr>>) -> Result<libp2p::Stream, Error> {
        let (reply, stream) = oneshot::channel();
        self.commands.send(Command::Open { key: *key, dial, reply }).map_err(|_| Error::Closed)?;
        stream.await.map_err(|_| Error::Closed)?
    }
}

/// As [`Net::dial`], for a command. It needs no key, and disturbs no connection of the daemon's.
pub async fn dial(peer: Peer<'_>, wait: Duration) -> Result<(), Error> {
    dial_counting(peer, wait, &Arc::default()).await
}

async fn dial_counting(peer: Peer<'_>, wait: Duration, traffic: &Arc<transport::Traffic>) -> Result<(), Error> {
    let dial = async { transport::try_dial(Some(peer.key), resolve(peer.addresses).await, traffic).await };
    timeout(wait, dial).await.map_err(|_| Error::Timeout)?.map(drop)
}

async fn resolve(addresses: &[Address]) -> Vec<SocketAddr> {
    let lookups =
        addresses.iter().map(|address| timeout(Duration::from_secs(5), tokio::net::lookup_host(address.as_str())));
    futures::future::join_all(lookups).await.into_iter().flatten().flatten().flatten().collect()
}
