//! What is lost and what is delayed, and the two things that travel without a stream: gossip and rosters.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use custos_evidence::SignedRoster;
use custos_protocol::machine::{Event, StreamError, StreamId};
use custos_protocol::retention::asked_for_the_roster;
use custos_protocol::wire::Gossip;

use super::driver::Arrival;
use super::{COLLECTOR, World};

#[derive(Default)]
pub(crate) struct Network {
    pub(crate) loss: f64,
    /// Most messages take a tenth of this at most.
    pub(crate) longest_delay_ms: u64,
    /// If set, it rules instead, and a message takes from half to one and a half times this.
    pub(crate) latency: Option<Duration>,
    /// These reach each other, and nobody else.
    pub(crate) cut_off: BTreeSet<usize>,
    /// These cannot be dialled. Streams reach them all the same, over the connections that they have made.
    pub(crate) closed_ports: BTreeSet<usize>,
}

impl World {
    /// How long a message takes. `None` if it is lost.
    pub(super) fn flight(&mut self, from: usize, to: usize) -> Option<Duration> {
        let Network { loss, longest_delay_ms, latency, .. } = self.network;
        if !self.are_connected(from, to) || self.random.f64() < loss {
            return None;
        }
        let longest = if self.random.u8(..20) == 0 { longest_delay_ms } else { longest_delay_ms / 10 };
        Some(match latency {
            Some(latency) => latency.mul_f64(0.5 + self.random.f64()),
            None => Duration::from_millis(1 + self.random.u64(..=longest)),
        })
    }

    /// How long a new connection takes, and whether it comes about.
    pub(super) fn dial(&mut self, from: usize, to: usize, wait: Duration) -> (Duration, Result<(), StreamError>) {
        self.count("dial");
        let refused = Err(StreamError::Unreachable("the connection is refused".into()));
        match self.flight(from, to).map(|one_way| one_way * 2).filter(|takes| *takes < wait) {
            Some(takes) if self.is_up(to) && !self.network.closed_ports.contains(&to) => (takes, Ok(())),
            Some(takes) => (takes, refused),
            None => (wait, Err(StreamError::Timeout)),
        }
    }

    /// Every member gets it from `from` itself, so none has to pass it on.
    pub(super) fn publish(&mut self, from: usize, gossip: &Gossip) {
        let audience: Vec<usize> = match gossip {
            // A large fleet is taken to have been running, so its first starts are no news.
            Gossip::Milestone(header) if self.is_large && header.unchecked().number == 1 => return,
            // The others would only pass it on.
            Gossip::Unanswered(accusation) if self.is_large => {
                let witnesses = accusation.unchecked().witnesses(&self.roster.fleet);
                witnesses.into_iter().filter_map(|name| self.index_of(name)).collect()
            }
            _ => (0..self.hosts.len()).chain([COLLECTOR]).filter(|member| *member != from).collect(),
        };
        self.count_bytes(gossip, self.hosts.len() - 1);
        let gossip = std::rc::Rc::new(gossip.clone());
        for member in audience {
            let Some(delay) = self.flight(from, member) else { continue };
            let gossip = std::rc::Rc::clone(&gossip);
            self.after(delay, move |world| {
                let stream = StreamId::Incoming(world.streams.next_number());
                world.arrive(member, Arrival::Gossip { stream, gossip: Box::new(Gossip::clone(&gossip)) });
            });
        }
    }

    /// Every stream shows which end has the older roster, and that end fetches the newer.
    pub(super) fn compare_rosters(&mut self, one: usize, other: usize) {
        self.offer_roster(one, self.roster_of(other));
        self.offer_roster(other, self.roster_of(one));
    }

    /// From those who can be reached, unless all their answers are lost.
    pub(super) fn catch_up(&mut self, member: usize) {
        for peer in asked_for_the_roster(&self.roster_of(member).fleet) {
            let other = self.members[&peer.key];
            if self.is_up(other) && self.flight(other, member).is_some() {
                self.offer_roster(member, self.roster_of(other));
            }
        }
    }

    pub(super) fn announce_roster(&mut self) {
        self.pass_to_collector(Event::Roster(Arc::clone(&self.roster)));
        for host in 0..self.hosts.len() {
            let Some(delay) = self.flight(COLLECTOR, host).filter(|_| self.is_up(COLLECTOR)) else { continue };
            let roster = Arc::clone(&self.roster);
            self.after(delay, move |world| world.offer_roster(host, roster));
        }
    }

    /// The collector and the reader are on the administrator's host.
    pub(super) fn roster_of(&self, member: usize) -> Arc<SignedRoster> {
        Arc::clone(self.hosts.get(member).map_or(&self.roster, |host| &host.roster))
    }

    fn offer_roster(&mut self, member: usize, roster: Arc<SignedRoster>) {
        let Some(host) = self.hosts.get_mut(member).filter(|host| host.daemon.is_some()) else { return };
        if roster.fleet.supersedes(&host.roster.fleet) {
            host.roster = Arc::clone(&roster);
            self.pass_to_node(member, Event::Roster(roster));
        }
    }

    fn are_connected(&self, one: usize, other: usize) -> bool {
        self.network.cut_off.contains(&one) == self.network.cut_off.contains(&other)
    }
}
