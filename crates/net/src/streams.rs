//! A libp2p behaviour that turns strangers away and hands out plain streams.
//!
//! `libp2p-stream` would do the second, but it drops streams and dials whenever its one-slot queues are full, and a
//! dropped challenge reads as an unresponsive node.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::task::{Context, Poll};

use custos_protocol::wire::PROTOCOL;
use libp2p::core::Endpoint;
use libp2p::core::transport::PortUse;
use libp2p::core::upgrade::ReadyUpgrade;
use libp2p::swarm::dial_opts::{DialOpts, PeerCondition};
use libp2p::swarm::handler::ConnectionEvent;
use libp2p::swarm::{
    ConnectionDenied, ConnectionHandler, ConnectionHandlerEvent, ConnectionId, DialError, FromSwarm, NetworkBehaviour,
    NotifyHandler, StreamUpgradeError, SubstreamProtocol, ToSwarm,
};
use libp2p::{Multiaddr, PeerId, Stream, StreamProtocol};
use tokio::sync::oneshot;

use crate::Error;
use crate::membership::Membership;
use crate::transport::key_of;

/// libp2p's `connection_limits` could enforce this, but it keeps an entry for every peer that it has ever seen.
const MAX_CONNECTIONS_PER_PEER: usize = 16;

pub(crate) type StreamReply = oneshot::Sender<Result<Stream, Error>>;

pub(crate) struct Streams {
    membership: Arc<Membership>,
    /// The newest last.
    connections: HashMap<PeerId, Vec<ConnectionId>>,
    awaiting_dial: HashMap<PeerId, Vec<StreamReply>>,
    /// The driver polls the swarm again after every call of ours, so this needs no waker.
    outbox: VecDeque<ToSwarm<(PeerId, Stream), StreamReply>>,
}

impl Streams {
    pub(crate) fn new(membership: Arc<Membership>) -> Self {
        Self { membership, connections: HashMap::new(), awaiting_dial: HashMap::new(), outbox: VecDeque::new() }
    }

    /// Uses the newest connection. With none, it dials if it is given addresses.
    pub(crate) fn open(&mut self, peer_id: PeerId, dial: Option<Vec<Multiaddr>>, reply: StreamReply) {
        match (self.connections.get(&peer_id).and_then(|connections| connections.last()), dial) {
            (Some(&connection), _) => {
                self.outbox.push_back(ToSwarm::NotifyHandler {
                    peer_id,
                    handler: NotifyHandler::One(connection),
                    event: reply,
                });
            }
            (None, None) => drop(reply.send(Err(Error::Closed))),
            (None, Some(addresses)) => {
                let waiting = self.awaiting_dial.entry(peer_id).or_default();
                if waiting.is_empty() {
                    let opts = DialOpts::peer_id(peer_id).condition(PeerCondition::Always).addresses(addresses);
                    // From the listening port, two peers that dial each other at once would collide.
                    self.outbox.push_back(ToSwarm::Dial { opts: opts.allocate_new_port().build() });
                }
                waiting.push(reply);
            }
        }
    }

    fn handler_for(&self, peer: &PeerId) -> Result<Handler, ConnectionDenied> {
        if self.connections.get(peer).is_some_and(|connections| connections.len() >= MAX_CONNECTIONS_PER_PEER) {
            return Err(ConnectionDenied::new("too many connections with that peer"));
        }
        Ok(Handler::default())
    }
}

impl NetworkBehaviour for Streams {
    type ConnectionHandler = Handler;
    type ToSwarm = (PeerId, Stream);

    fn handle_established_inbound_connection(
        &mut self,
        _: ConnectionId,
        peer: PeerId,
        _: &Multiaddr,
        _: &Multiaddr,
    ) -> Result<Handler, ConnectionDenied> {
        match key_of(&peer) {
            Some(key) if self.membership.admits(&key) => self.handler_for(&peer),
            _ => Err(ConnectionDenied::new("not in the roster")),
        }
    }

    fn handle_established_outbound_connection(
        &mut self,
        _: ConnectionId,
        peer: PeerId,
        _: &Multiaddr,
        _: Endpoint,
        _: PortUse,
    ) -> Result<Handler, ConnectionDenied> {
        self.handler_for(&peer)
    }

    fn on_swarm_event(&mut self, event: FromSwarm<'_>) {
        match event {
            FromSwarm::ConnectionEstablished(established) => {
                self.connections.entry(established.peer_id).or_default().push(established.connection_id);
                for reply in self.awaiting_dial.remove(&established.peer_id).unwrap_or_default() {
                    self.open(established.peer_id, None, reply);
                }
            }
            FromSwarm::ConnectionClosed(closed) => {
                let connections = self.connections.entry(closed.peer_id).or_default();
                connections.retain(|connection| *connection != closed.connection_id);
                if connections.is_empty() {
                    self.connections.remove(&closed.peer_id);
                }
            }
            FromSwarm::DialFailure(failure) => {
                let error = Error::Unreachable(describe(failure.error));
                for reply in failure.peer_id.and_then(|peer| self.awaiting_dial.remove(&peer)).unwrap_or_default() {
                    let _ = reply.send(Err(error.clone()));
                }
            }
            _ => {}
        }
    }

    fn on_connection_handler_event(&mut self, peer: PeerId, _: ConnectionId, stream: Stream) {
        self.outbox.push_back(ToSwarm::GenerateEvent((peer, stream)));
    }

    fn poll(&mut self, _: &mut Context<'_>) -> Poll<ToSwarm<Self::ToSwarm, StreamReply>> {
        self.outbox.pop_front().map_or(Poll::Pending, Poll::Ready)
    }
}

fn describe(error: &DialError) -> String {
    match error {
        DialError::NoAddresses => "its address does not resolve".into(),
        DialError::WrongPeerId { .. } => "something with another key answers at its address".into(),
        DialError::Transport(failures) => {
            let first = failures.first().map(|(_, error)| error as &dyn std::error::Error);
            std::iter::successors(first, |error| error.source()).last().map(ToString::to_string).unwrap_or_default()
        }
        other => other.to_string(),
    }
}

type Upgrade = ReadyUpgrade<StreamProtocol>;

#[derive(Default)]
pub(crate) struct Handler {
    outbox: VecDeque<ConnectionHandlerEvent<Upgrade, StreamReply, Stream>>,
}

fn upgrade() -> Upgrade {
    ReadyUpgrade::new(StreamProtocol::new(PROTOCOL))
}

impl ConnectionHandler for Handler {
    type FromBehaviour = StreamReply;
    type ToBehaviour = Stream;
    type InboundProtocol = Upgrade;
    type OutboundProtocol = Upgrade;
    type InboundOpenInfo = ();
    type OutboundOpenInfo = StreamReply;

    fn listen_protocol(&self) -> SubstreamProtocol<Upgrade> {
        SubstreamProtocol::new(upgrade(), ())
    }

    fn poll(&mut self, _: &mut Context<'_>) -> Poll<ConnectionHandlerEvent<Upgrade, StreamReply, Stream>> {
        self.outbox.pop_front().map_or(Poll::Pending, Poll::Ready)
    }

    fn on_behaviour_event(&mut self, reply: StreamReply) {
        let protocol = SubstreamProtocol::new(upgrade(), reply);
        self.outbox.push_back(ConnectionHandlerEvent::OutboundSubstreamRequest { protocol });
    }

    fn on_connection_event(&mut self, event: ConnectionEvent<'_, Upgrade, Upgrade, (), StreamReply>) {
        match event {
            ConnectionEvent::FullyNegotiatedInbound(inbound) => {
                self.outbox.push_back(ConnectionHandlerEvent::NotifyBehaviour(inbound.protocol));
            }
            ConnectionEvent::FullyNegotiatedOutbound(outbound) => drop(outbound.info.send(Ok(outbound.protocol))),
            ConnectionEvent::DialUpgradeError(failure) => {
                let _ = failure.info.send(Err(match failure.error {
                    StreamUpgradeError::NegotiationFailed => Error::Incompatible,
                    StreamUpgradeError::Timeout => Error::Timeout,
                    _ => Error::Closed,
                }));
            }
            _ => {}
        }
    }
}
