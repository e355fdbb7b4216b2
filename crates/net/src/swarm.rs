//! The task that owns the swarm.

use std::collections::{HashMap, HashSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use custos_evidence::encoding::decode;
use custos_evidence::{Digest, PublicKey, SecretKey};
use custos_protocol::wire::{GOSSIP_TOPIC, Gossip, MAX_GOSSIP_BYTES};
use futures::StreamExt;
use libp2p::gossipsub::{self, IdentTopic, MessageAcceptance, MessageId};
use libp2p::swarm::behaviour::toggle::Toggle;
use libp2p::swarm::{NetworkBehaviour, SwarmEvent};
use libp2p::{PeerId, Swarm};
use tokio::sync::{Semaphore, mpsc};

use crate::idle::{IDLE_AFTER, LastUses};
use crate::streams::{StreamReply, Streams};
use crate::{Error, Incoming, Link, Net, requests, transport};

const LOOK_FOR_IDLE_EVERY: Duration = Duration::from_secs(5);
const MAX_STREAMS_PER_PEER: usize = 64;
const EVENT_QUEUE: usize = 256;
/// Gossip that finds no peer is kept this long, because a node that has just started has none.
const UNSENT_GOSSIP_AGE: Duration = Duration::from_secs(10);
const MAX_UNSENT_GOSSIP: usize = 16;

pub(crate) enum Command {
    Open { key: PublicKey, dial: Option<Vec<SocketAddr>>, reply: StreamReply },
    HangUp(PublicKey),
    Publish(Vec<u8>),
    Judge { id: MessageId, source: PeerId, pass_on: bool },
}

/// Gossip travels no further until its receiver has checked it and calls [`GossipTicket::pass_on`].
pub struct GossipTicket {
    id: MessageId,
    source: PeerId,
    pass_on: bool,
    commands: mpsc::UnboundedSender<Command>,
}

impl GossipTicket {
    pub fn pass_on(mut self) {
        self.pass_on = true;
    }
}

impl Drop for GossipTicket {
    fn drop(&mut self) {
        let _ = self.commands.send(Command::Judge { id: self.id.clone(), source: self.source, pass_on: self.pass_on });
    }
}

/// The one that denies connections comes first, so that the other never sees a denied one.
#[derive(NetworkBehaviour)]
struct Behaviour {
    streams: Streams,
    gossip: Toggle<gossipsub::Behaviour>,
}

struct SwarmTask {
    swarm: Swarm<Behaviour>,
    net: Net,
    events: mpsc::Sender<Incoming>,
    stream_permits: HashMap<PeerId, Arc<Semaphore>>,
    last_uses: LastUses,
    unsent_gossip: VecDeque<(Instant, Vec<u8>)>,
}

pub(crate) fn spawn(
    key: &SecretKey,
    listen: Option<SocketAddr>,
    net: Net,
    commands: mpsc::UnboundedReceiver<Command>,
) -> Result<mpsc::Receiver<Incoming>> {
    let behaviour = Behaviour {
        streams: Streams::new(Arc::clone(&net.membership)),
        gossip: listen.map(|_| gossip_behaviour()).transpose()?.into(),
    };
    let (me, transport) = transport::build(key, Arc::clone(&net.traffic))?;
    let config = libp2p::swarm::Config::with_tokio_executor().with_idle_connection_timeout(IDLE_AFTER);
    let mut swarm = Swarm::new(transport, behaviour, me, config);
    if let Some(address) = listen {
        transport::ensure_free(address)?;
        for address in transport::listeners_for(address) {
            swarm.listen_on(transport::multiaddr(address)).with_context(|| format!("cannot listen on {address}"))?;
        }
    }
    let (events, event_queue) = mpsc::channel(EVENT_QUEUE);
    let task = SwarmTask {
        swarm,
        net,
        events,
        stream_permits: HashMap::new(),
        last_uses: LastUses::default(),
        unsent_gossip: VecDeque::new(),
    };
    tokio::spawn(task.run(commands));
    Ok(event_queue)
}

/// Messages carry their own signatures, so gossipsub adds none and knows them by their hash.
fn gossip_behaviour() -> Result<gossipsub::Behaviour> {
    let config = gossipsub::ConfigBuilder::default()
        .validation_mode(gossipsub::ValidationMode::Anonymous)
        .validate_messages()
        .message_id_fn(|message| MessageId::new(&Digest::of(&[&message.data]).0[..16]))
        .build()?;
    gossipsub::Behaviour::new(gossipsub::MessageAuthenticity::Anonymous, config).map_err(|error| anyhow!(error))
}

impl SwarmTask {
    async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        let mut rosters = self.net.rosters();
        let mut looks = tokio::time::interval(LOOK_FOR_IDLE_EVERY);
        looks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        self.apply_roster();
        loop {
            tokio::select! {
                event = self.swarm.select_next_some() => self.handle_event(event),
                Some(command) = commands.recv() => self.handle_command(command),
                Ok(()) = rosters.changed() => self.apply_roster(),
                _ = looks.tick() => self.close(self.last_uses.surplus(Instant::now(), self.is_needed())),
            }
        }
    }

    fn is_needed(&self) -> impl Fn(&PeerId) -> bool {
        let gossip = self.swarm.behaviour().gossip.as_ref();
        let gossip_mesh: HashSet<_> = gossip.into_iter().flat_map(|gossip| gossip.all_mesh_peers()).collect();
        let is_wanted = |key| self.net.links.contains(&key) || self.net.membership.involves_a_collector(&key);
        move |peer| gossip_mesh.contains(peer) || transport::key_of(peer).is_some_and(is_wanted)
    }

    fn close(&mut self, peers: Vec<PeerId>) {
        for peer in peers {
            let _ = self.swarm.disconnect_peer_id(peer);
        }
    }

    fn handle_connection(&mut self, peer: PeerId) {
        self.last_uses.connected(peer, Instant::now());
        // A reader comes back to the same peers, and takes no part in gossip.
        if let Some(roster) = self.net.roster().filter(|_| self.swarm.behaviour().gossip.is_enabled()) {
            let timeout = roster.fleet.roster().parameters.timeout();
            self.close(self.last_uses.displaced(Instant::now(), timeout, self.is_needed()));
        }
    }

    fn apply_roster(&mut self) {
        let admitted = |peer: &PeerId| transport::key_of(peer).is_some_and(|key| self.net.membership.admits(&key));
        self.close(self.swarm.connected_peers().filter(|peer| !admitted(peer)).copied().collect());
        if let Some(gossip) = self.swarm.behaviour_mut().gossip.as_mut() {
            if self.net.membership.is_enrolled() {
                let _ = gossip.subscribe(&IdentTopic::new(GOSSIP_TOPIC));
            } else {
                gossip.unsubscribe(&IdentTopic::new(GOSSIP_TOPIC));
            }
        }
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Open { key, dial, reply } => match transport::peer_id(&key) {
                Some(peer) => {
                    self.last_uses.used(peer, Instant::now());
                    let dial = dial.map(|addresses| addresses.into_iter().map(transport::multiaddr).collect());
                    self.swarm.behaviour_mut().streams.open(peer, dial, reply);
                }
                None => drop(reply.send(Err(Error::Unreachable("its transport key is not valid".into())))),
            },
            Command::HangUp(key) => {
                let _ = transport::peer_id(&key).map(|peer| self.swarm.disconnect_peer_id(peer));
            }
            Command::Publish(bytes) => self.publish(Instant::now(), bytes),
            Command::Judge { id, source, pass_on } => {
                let acceptance = if pass_on { MessageAcceptance::Accept } else { MessageAcceptance::Ignore };
                if let Some(gossip) = self.swarm.behaviour_mut().gossip.as_mut() {
                    gossip.report_message_validation_result(&id, &source, acceptance);
                }
            }
        }
    }

    fn publish(&mut self, since: Instant, bytes: Vec<u8>) {
        let Some(gossip) = self.swarm.behaviour_mut().gossip.as_mut() else { return };
        let is_sent = self.net.membership.is_enrolled() && {
            let result = gossip.publish(IdentTopic::new(GOSSIP_TOPIC), bytes.clone());
            !matches!(result, Err(gossipsub::PublishError::NoPeersSubscribedToTopic))
        };
        if !is_sent {
            self.unsent_gossip.truncate(MAX_UNSENT_GOSSIP - 1);
            self.unsent_gossip.push_front((since, bytes));
        }
    }

    fn handle_event(&mut self, event: SwarmEvent<BehaviourEvent>) {
        match event {
            SwarmEvent::Behaviour(BehaviourEvent::Streams((peer, stream))) => {
                self.last_uses.used(peer, Instant::now());
                let permits =
                    self.stream_permits.entry(peer).or_insert_with(|| Arc::new(Semaphore::new(MAX_STREAMS_PER_PEER)));
                if let (Some(key), Ok(permit)) = (transport::key_of(&peer), Arc::clone(permits).try_acquire_owned()) {
                    let mut link = Link::new(stream, key, &self.net);
                    link.permit = Some(permit);
                    tokio::spawn(requests::receive(self.net.clone(), link, self.events.clone()));
                }
            }
            SwarmEvent::Behaviour(BehaviourEvent::Gossip(gossipsub::Event::Message {
                propagation_source,
                message_id,
                message,
            })) => {
                let commands = self.net.commands.clone();
                self.receive_gossip(
                    &message.data,
                    GossipTicket { id: message_id, source: propagation_source, pass_on: false, commands },
                );
            }
            SwarmEvent::Behaviour(BehaviourEvent::Gossip(gossipsub::Event::Subscribed { .. })) => {
                let unsent = std::mem::take(&mut self.unsent_gossip).into_iter().rev();
                unsent
                    .filter(|(since, _)| since.elapsed() < UNSENT_GOSSIP_AGE)
                    .for_each(|(since, bytes)| self.publish(since, bytes));
            }
            SwarmEvent::ConnectionEstablished { peer_id, .. } => self.handle_connection(peer_id),
            SwarmEvent::ConnectionClosed { peer_id, num_established: 0, .. } => {
                self.stream_permits.remove(&peer_id);
                self.last_uses.disconnected(&peer_id);
            }
            _ => {}
        }
    }

    fn receive_gossip(&self, bytes: &[u8], ticket: GossipTicket) {
        let from = transport::key_of(&ticket.source).filter(|key| self.net.membership.is_member(key));
        match (from, (bytes.len() <= MAX_GOSSIP_BYTES).then(|| decode(bytes))) {
            (Some(from), Some(Ok(Gossip::Roster { revision }))) => {
                let net = self.net.clone();
                tokio::spawn(async move {
                    net.pull_if_newer(from, revision).await;
                    if net.roster_revision() == revision {
                        ticket.pass_on();
                    }
                });
            }
            (Some(from), Some(Ok(Gossip::Register(edition)))) => {
                let net = self.net.clone();
                tokio::spawn(async move {
                    if net.follow_register(from, edition).await {
                        ticket.pass_on();
                    }
                });
            }
            (Some(_), Some(Ok(gossip))) => {
                if self.events.try_send(Incoming::Gossip { gossip, ticket }).is_err() {
                    tracing::debug!("dropped gossip, because too much is waiting");
                }
            }
            _ => tracing::debug!("dropped gossip that is malformed or from a stranger"),
        }
    }
}
