//! Virtual time, the network, and the roster.
//!
//! Whatever happens is a closure that runs at its time. One that gives `None` has met a host that is down or a refusal,
//! and ends there, as a task of the daemon would.

mod audits;
mod collector;
mod expiry;
pub(crate) mod host;
pub(crate) mod keys;
mod liar;
pub(crate) mod meter;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use custos_evidence::encoding::{encode, encoded_size};
use custos_evidence::roster::Roster;
use custos_evidence::{Fleet, Name, SecretKey, Signed, Timestamp};
use custos_host::fleet_file::SignedRoster;

use collector::Collector;
use host::Host;
use meter::Meter;

/// Stands for the collector wherever a host's index does.
pub(crate) const COLLECTOR: usize = usize::MAX;
const EPOCH: Duration = Duration::from_secs(1_800_000_000);

type Event = Box<dyn FnOnce(&mut World) -> Option<()>>;
/// When, what kind of thing, and the details.
pub(crate) type Story = Vec<(Duration, &'static str, String)>;

pub(crate) struct World {
    pub(crate) now: Duration,
    pub(crate) random: fastrand::Rng,
    pub(crate) hosts: Vec<Host>,
    pub(crate) collector: Collector,
    pub(crate) network: Network,
    /// The administrator's, which is the newest.
    pub(crate) roster: Rc<SignedRoster>,
    /// Whose wall clock is wrong, and by how many seconds.
    pub(crate) wrong_clock: Option<(usize, i64)>,
    pub(crate) story: Story,
    pub(crate) meter: Option<Meter>,
    /// In a large fleet the enclaves share one copy of the roster, and hosts forget what only the checks need.
    large: Option<Arc<Fleet>>,
    fleet_key: SecretKey,
    events: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
}

#[derive(Default)]
pub(crate) struct Network {
    pub(crate) loss: f64,
    /// Most messages take a tenth of this at most.
    pub(crate) longest_delay_ms: u64,
    /// If set, it rules instead, and a message takes from half to one and a half times this.
    pub(crate) latency: Option<Duration>,
    /// These reach each other, and nobody else.
    pub(crate) cut_off: BTreeSet<usize>,
}

impl World {
    pub(crate) fn new(random: fastrand::Rng, roster: Roster, fleet_key: SecretKey) -> Result<Self> {
        let roster = sign(roster, &fleet_key)?;
        let (now, hosts, network, wrong_clock, story, events, scheduled, meter, large) = Default::default();
        let collector = Collector::new(Rc::clone(&roster));
        Ok(Self {
            now,
            random,
            hosts,
            collector,
            network,
            roster,
            wrong_clock,
            story,
            fleet_key,
            events,
            scheduled,
            meter,
            large,
        })
    }

    pub(crate) fn make_large(&mut self) {
        self.large = Fleet::open(&self.roster.encoded, self.roster.fleet.id()).ok().map(Arc::new);
    }

    pub(crate) fn run_until(&mut self, end: Duration) {
        while let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= end) {
            let ((at, _), event) = next.remove_entry();
            self.now = at;
            event(self);
        }
        self.now = end;
    }

    pub(crate) fn after(&mut self, delay: Duration, event: impl FnOnce(&mut Self) -> Option<()> + 'static) {
        self.scheduled += 1;
        self.events.insert((self.now + delay, self.scheduled), Box::new(event));
    }

    /// From a random offset, and whatever `event` gives.
    pub(crate) fn every(&mut self, interval: Duration, event: impl Fn(&mut Self) -> Option<()> + 'static) {
        fn repeat(
            world: &mut World,
            delay: Duration,
            interval: Duration,
            event: impl Fn(&mut World) -> Option<()> + 'static,
        ) {
            world.after(delay, move |world| {
                event(world);
                repeat(world, interval, interval, event);
                Some(())
            });
        }
        let offset = interval.mul_f64(self.random.f64());
        repeat(self, offset, interval, event);
    }

    /// At random times, so that it falls in step with no round.
    pub(crate) fn every_about(&mut self, interval: Duration, event: impl Fn(&mut Self) -> Option<()> + 'static) {
        let delay = interval.mul_f64(0.5 + self.random.f64());
        self.after(delay, move |world| {
            event(world);
            world.every_about(interval, event);
            Some(())
        });
    }

    pub(crate) fn count_bytes(&mut self, message: &impl serde::Serialize, times: usize) {
        self.meter.iter_mut().for_each(|meter| meter.bytes += (encoded_size(message) * times) as u64);
    }

    /// `arrival` runs at `to`, unless the message is lost. A newer roster travels with it, as with every exchange.
    pub(crate) fn send(&mut self, from: usize, to: usize, arrival: impl FnOnce(&mut Self) -> Option<()> + 'static) {
        let Network { loss, longest_delay_ms, latency, cut_off } = &self.network;
        if cut_off.contains(&from) != cut_off.contains(&to) || self.random.f64() < *loss {
            return;
        }
        let longest = if self.random.u8(..20) == 0 { *longest_delay_ms } else { longest_delay_ms / 10 };
        let (delay, roster) = (Duration::from_millis(1 + self.random.u64(..=longest)), self.roster_of(from));
        let delay = latency.map_or(delay, |latency| latency.mul_f64(0.5 + self.random.f64()));
        self.after(delay, move |world| {
            world.offer_roster(to, roster)?;
            let theirs = world.roster_of(to);
            world.offer_roster(from, theirs);
            arrival(world)
        });
    }

    /// Signs the next version, and gives it to the collector.
    pub(crate) fn change_roster(&mut self, change: impl FnOnce(&mut Roster) -> Option<()>) -> Option<()> {
        let mut roster = self.roster.fleet.roster().clone();
        change(&mut roster)?;
        roster.version += 1;
        self.roster = sign(roster, &self.fleet_key).ok()?;
        self.collector.roster = Rc::clone(&self.roster);
        Some(())
    }

    pub(crate) fn roster_of(&self, member: usize) -> Rc<SignedRoster> {
        Rc::clone(self.hosts.get(member).map_or(&self.collector.roster, |host| &host.roster))
    }

    pub(crate) fn index_of(&self, name: &Name) -> Option<usize> {
        name.as_str().strip_prefix('n')?.parse().ok().filter(|index| *index < self.hosts.len())
    }

    pub(crate) fn true_time(&self) -> Timestamp {
        (EPOCH + self.now).into()
    }

    pub(crate) fn since_the_epoch(&self, time: Timestamp) -> Duration {
        Duration::from_micros(time.0).saturating_sub(EPOCH)
    }

    pub(crate) fn wall_clock(&self, member: usize) -> Timestamp {
        let seconds = self.wrong_clock.filter(|(whose, _)| *whose == member).map_or(0, |(_, seconds)| seconds);
        Timestamp(self.true_time().0.saturating_add_signed(seconds * 1_000_000))
    }

    pub(crate) fn tell(&mut self, kind: &'static str, details: String) {
        self.story.push((self.now, kind, details));
    }

    /// `None` if the member is down.
    fn offer_roster(&mut self, member: usize, roster: Rc<SignedRoster>) -> Option<()> {
        match self.hosts.get_mut(member) {
            Some(host) => host.offer_roster(roster),
            None => self.collector.report.as_ref().map(drop),
        }
    }
}

pub(crate) fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn sign(roster: Roster, key: &SecretKey) -> Result<Rc<SignedRoster>> {
    Ok(Rc::new(SignedRoster::open(encode(&Signed::new(roster, key)), &key.public().fleet_id())?))
}
