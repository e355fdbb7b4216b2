//! A world for the real machines to run in: virtual time, a network, disks, and faults.
//!
//! It holds no rule of the protocol. Whatever happens is a closure that runs at its time.

mod administrator;
pub(crate) mod collector;
mod daemon;
mod driver;
pub(crate) mod faults;
pub(crate) mod host;
pub(crate) mod keys;
mod liar;
pub(crate) mod meter;
mod network;
pub(crate) mod reader;
pub(crate) mod shelf;
mod streams;
pub(crate) mod visitor;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use custos_enclave::Created;
use custos_evidence::encoding::encoded_size;
use custos_evidence::roster::Parameters;
use custos_evidence::terms::Placement;
use custos_evidence::{Name, PublicKey, SecretKey, SignedRoster, Timestamp};
use custos_protocol::{Limits, Now};

use self::collector::CollectorSite;
use self::faults::{Faults, Refusal};
use self::host::Host;
use self::keys::Keys;
use self::meter::Meter;
pub(crate) use self::network::Network;
pub(crate) use self::streams::Reaction;
use self::streams::{Interceptor, Streams};

/// These stand for the collector and the reader wherever a host's index does.
pub(crate) const COLLECTOR: usize = usize::MAX;
pub(crate) const READER: usize = usize::MAX - 1;
const EPOCH: Duration = Duration::from_secs(1_800_000_000);

type Happening = Box<dyn FnOnce(&mut World)>;

/// One line of what `--replay` shows.
pub(crate) struct Told {
    pub(crate) at: Duration,
    pub(crate) kind: &'static str,
    pub(crate) details: String,
}

pub(crate) struct World {
    pub(crate) now: Duration,
    pub(crate) random: fastrand::Rng,
    pub(crate) hosts: Vec<Host>,
    pub(crate) collector: CollectorSite,
    pub(crate) network: Network,
    /// The administrator's, which is the newest.
    pub(crate) roster: Arc<SignedRoster>,
    /// Of each machine that starts from now on.
    pub(crate) limits: Limits,
    pub(crate) faults: Faults,
    pub(crate) refusals: Vec<Refusal>,
    /// How often each request was granted, and each rule came into play.
    pub(crate) exercised: BTreeMap<&'static str, u64>,
    pub(crate) story: Vec<Told>,
    pub(crate) meter: Option<Meter>,
    pub(crate) interceptor: Option<Interceptor>,
    /// A large fleet is measured and not checked, so its hosts forget what only the checks need.
    is_large: bool,
    fleet_key: SecretKey,
    reader_key: SecretKey,
    /// Each member's transport key, and the other way round.
    keys: BTreeMap<usize, PublicKey>,
    members: BTreeMap<PublicKey, usize>,
    streams: Streams,
    agenda: BTreeMap<(Duration, u64), Happening>,
    scheduled: u64,
}

impl World {
    /// The first `hosts` of the keys are enrolled, and nothing is running yet.
    pub(crate) fn new(
        random: fastrand::Rng,
        keys: &Keys,
        hosts: usize,
        parameters: Parameters,
        placement: Placement,
    ) -> Result<Self> {
        let roster = administrator::found(keys, hosts, parameters, placement)?;
        let mut world = Self {
            now: Duration::ZERO,
            random,
            hosts: Vec::new(),
            collector: CollectorSite::new(keys.collector.clone()),
            network: Network::default(),
            roster,
            limits: Limits::NODE,
            faults: Faults::default(),
            refusals: Vec::new(),
            exercised: BTreeMap::new(),
            story: Vec::new(),
            meter: None,
            interceptor: None,
            is_large: false,
            fleet_key: keys.fleet.clone(),
            reader_key: keys.reader.clone(),
            keys: BTreeMap::new(),
            members: BTreeMap::new(),
            streams: Streams::default(),
            agenda: BTreeMap::new(),
            scheduled: 0,
        };
        world.connect(COLLECTOR, keys.collector.public());
        world.connect(READER, keys.reader.public());
        keys.nodes.iter().take(hosts).for_each(|created| _ = world.add_host(created));
        Ok(world)
    }

    pub(crate) fn make_large(&mut self) {
        self.is_large = true;
        self.hosts.iter().for_each(|host| host.disk.forgets_sent_notes.set(true));
    }

    pub(crate) fn run_until(&mut self, end: Duration) {
        while self.agenda.first_key_value().is_some_and(|((at, _), _)| *at <= end) {
            self.step();
        }
        self.now = self.now.max(end);
    }

    pub(crate) fn run_for(&mut self, time: Duration) {
        self.run_until(self.now + time);
    }

    /// Runs the next thing that is to happen, and says whether there was one.
    fn step(&mut self) -> bool {
        let Some(((at, _), happening)) = self.agenda.pop_first() else { return false };
        self.now = at;
        happening(self);
        true
    }

    pub(crate) fn after(&mut self, delay: Duration, happening: impl FnOnce(&mut Self) + 'static) {
        self.scheduled += 1;
        self.agenda.insert((self.now + delay, self.scheduled), Box::new(happening));
    }

    /// From a random offset.
    pub(crate) fn every(&mut self, interval: Duration, happening: impl Fn(&mut Self) + 'static) {
        let offset = interval.mul_f64(self.random.f64());
        self.repeat(offset, interval, happening);
    }

    /// At random times, so that it falls in step with no round.
    pub(crate) fn every_about(&mut self, interval: Duration, happening: impl Fn(&mut Self) + 'static) {
        let delay = interval.mul_f64(0.5 + self.random.f64());
        self.after(delay, move |world| {
            happening(world);
            world.every_about(interval, happening);
        });
    }

    pub(crate) fn index_of(&self, name: &Name) -> Option<usize> {
        name.as_str().strip_prefix('n')?.parse().ok().filter(|index| *index < self.hosts.len())
    }

    pub(crate) fn true_time(&self) -> Timestamp {
        (EPOCH + self.now).into()
    }

    pub(crate) fn wall_clock(&self, member: usize) -> Timestamp {
        Timestamp(self.true_time().0.saturating_add_signed(self.faults.clock_error_s(member) * 1_000_000))
    }

    pub(crate) fn tell(&mut self, kind: &'static str, details: String) {
        self.story.push(Told { at: self.now, kind, details });
    }

    pub(crate) fn count(&mut self, exercised: &'static str) {
        *self.exercised.entry(exercised).or_default() += 1;
    }

    fn clocks_of(&self, member: usize) -> Now {
        Now { wall: self.wall_clock(member), monotonic: self.now }
    }

    fn count_bytes(&mut self, message: &impl serde::Serialize, times: usize) {
        self.meter.iter_mut().for_each(|meter| meter.bytes += (encoded_size(message) * times) as u64);
    }

    fn repeat(&mut self, delay: Duration, interval: Duration, happening: impl Fn(&mut Self) + 'static) {
        self.after(delay, move |world| {
            happening(world);
            world.repeat(interval, interval, happening);
        });
    }

    fn add_host(&mut self, created: &Created) -> usize {
        let index = self.hosts.len();
        self.connect(index, created.enrolment.unchecked().transport_key);
        self.hosts.push(Host::new(created, Arc::clone(&self.roster), self.random.fork()));
        index
    }

    fn connect(&mut self, member: usize, key: PublicKey) {
        self.keys.insert(member, key);
        self.members.insert(key, member);
    }
}

pub(crate) fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub(crate) fn name_of(member: usize) -> String {
    match member {
        COLLECTOR => "the collector".into(),
        READER => "the reader".into(),
        host => format!("n{host}"),
    }
}
