//! One host: its disk, and its daemon's starts, commits and stops.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use custos_enclave::{Batch, Committed, Created, Enclave, Gate};
use custos_evidence::audit::Sighting;
use custos_evidence::block::{Block, VerifiedBlock, compress};
use custos_evidence::block_key::ChainCache;
use custos_evidence::body::{Run, push_length};
use custos_evidence::encoding::encode;
use custos_evidence::finding::Finding;
use custos_evidence::header::{Flags, SignedHeader};
use custos_evidence::note::Note;
use custos_evidence::{Digest, Name, NodeId, Timestamp};
use custos_host::fleet_file::SignedRoster;
use custos_protocol::wire::Observation;
use custos_protocol::{Agenda, Clocks, Sightings};
use serde_bytes::Bytes;

use crate::world::audits::Question;
use crate::world::keys::Seeded;
use crate::world::{World, seconds};

pub(crate) struct Host {
    pub(crate) id: NodeId,
    pub(crate) roster: Rc<SignedRoster>,
    pub(crate) daemon: Option<Daemon>,
    pub(crate) own: OwnFiles,
    /// Several under one number after a fork.
    pub(crate) replicas: BTreeMap<(NodeId, u64), Vec<Rc<VerifiedBlock>>>,
    /// One that has expired or is forgotten leaves its place empty, so that cursors stay valid.
    pub(crate) notes: Vec<Option<Box<Note>>>,
    pub(crate) is_disk_full: bool,
    pub(crate) is_liar: bool,
    pub(crate) drops_results: bool,
    pub(crate) last_block: u64,
    /// Every block that it ever made durable. Only the checks read this.
    pub(crate) truth: Vec<Written>,
    /// Each block up to which it let a log expire, and when. Only the checks read this.
    pub(crate) expired: Vec<(SignedHeader, Duration)>,
}

/// What a snapshot restores.
#[derive(Clone)]
pub(crate) struct OwnFiles {
    sealed: Vec<u8>,
    pub(crate) log: BTreeMap<u64, Vec<u8>>,
}

pub(crate) struct Written {
    pub(crate) header: SignedHeader,
    pub(crate) encoded: Vec<u8>,
    pub(crate) at: Duration,
    pub(crate) follows_a_crash: bool,
}

pub(crate) struct Daemon {
    pub(crate) enclave: Enclave<Seeded>,
    pub(crate) agenda: Agenda,
    pub(crate) sightings: Sightings,
    pub(crate) clocks: Clocks,
    pub(crate) cache: ChainCache,
    pub(crate) questions: BTreeMap<Digest, Question>,
    pub(crate) observations: Vec<Observation>,
    pub(crate) wakes_at: Option<Duration>,
    pub(crate) is_stopping: bool,
    open_runs: Vec<u8>,
    /// Signed, and waiting for the disk.
    closed: Option<(Committed, Vec<u8>)>,
}

impl Host {
    pub(crate) fn new(created: &Created, roster: Rc<SignedRoster>) -> Self {
        let (id, own) = (
            created.enrolment.unchecked().node.clone(),
            OwnFiles { sealed: created.sealed.to_vec(), log: BTreeMap::new() },
        );
        let (daemon, replicas, notes, is_disk_full, is_liar, drops_results, last_block, truth, expired) =
            Default::default();
        Self {
            id,
            roster,
            daemon,
            own,
            replicas,
            notes,
            is_disk_full,
            is_liar,
            drops_results,
            last_block,
            truth,
            expired,
        }
    }

    /// `None` if it is down.
    pub(crate) fn offer_roster(&mut self, roster: Rc<SignedRoster>) -> Option<()> {
        let daemon = self.daemon.as_mut()?;
        if roster.fleet.supersedes(&self.roster.fleet) {
            daemon.enclave.set_roster(Bytes::new(&roster.encoded)).ok()?;
            self.roster = roster;
        }
        Some(())
    }

    pub(crate) fn append(&mut self, source: Name, record: &[u8], time: Timestamp) -> Option<()> {
        let (daemon, mut lengths) = (self.daemon.as_mut()?, Vec::new());
        push_length(&mut lengths, record.len());
        let numbers =
            daemon.enclave.append(Batch { source: source.clone(), time, lengths: &lengths, data: record }).ok()?;
        Run { source, first_number: numbers.first(), time, lengths: &lengths, data: record }
            .append_to(&mut daemon.open_runs);
        Some(())
    }

    /// Has the enclave sign the open block, unless one is waiting already.
    pub(crate) fn close_block(&mut self, flags: Flags) -> Option<()> {
        let daemon = self.daemon.as_mut()?;
        if daemon.closed.is_none() {
            let committed = daemon.enclave.commit(flags).ok()?;
            let body = compress(&[&committed.salt_key[..], &std::mem::take(&mut daemon.open_runs)].concat()).ok()?;
            let encoded = encode(&Block { header: committed.header.clone(), compressed_body: &body });
            daemon.closed = Some((committed, encoded));
        }
        Some(())
    }

    /// The commit point.
    pub(crate) fn write_block(&mut self, at: Duration) -> Option<SignedHeader> {
        let (Committed { header, sealed, .. }, encoded) =
            self.daemon.as_mut()?.closed.take_if(|_| !self.is_disk_full)?;
        let before = self.truth.iter().rfind(|it| it.header.unchecked().id().hash == header.unchecked().previous);
        let is_new_boot = |it: &&Written| it.header.unchecked().boot != header.unchecked().boot;
        let follows_a_crash =
            before.filter(is_new_boot).is_some_and(|it| !it.header.unchecked().flags.has(Flags::STOP));
        (self.own.sealed, self.last_block) = (sealed.to_vec(), header.unchecked().number);
        self.own.log.insert(header.unchecked().number, encoded.clone());
        self.truth.push(Written { header: header.clone(), encoded, at, follows_a_crash });
        Some(header)
    }

    pub(crate) fn keep_note(&mut self, note: Note) -> Option<()> {
        (!self.is_disk_full).then(|| self.notes.push(Some(Box::new(note))))
    }

    pub(crate) fn keep_finding(&mut self, finding: Finding) -> Option<()> {
        if !self.is_liar && !self.drops_results && self.daemon.as_ref()?.sightings.is_news(&finding) {
            self.keep_note(Note::Finding(finding.clone()))?;
            self.daemon.as_mut()?.sightings.mark_stored(&finding);
        }
        Some(())
    }

    pub(crate) fn observe(&mut self, sighting: Sighting, now: Duration) -> Option<()> {
        let fork = self.daemon.as_mut()?.sightings.observe(sighting, now);
        fork.map_or(Some(()), |fork| self.keep_finding(fork))
    }

    pub(crate) fn highest_known(&mut self, node: &NodeId, now: Duration) -> Option<Sighting> {
        if self.daemon.as_ref()?.sightings.highest(node).is_none() {
            let (_, blocks) = self.replicas.range((node.clone(), 0)..(node.clone(), u64::MAX)).next_back()?;
            self.observe(Sighting::Header(blocks.last()?.signed_header().clone()), now)?;
        }
        self.daemon.as_ref()?.sightings.highest(node).cloned()
    }

    pub(crate) fn keep_replica(&mut self, block: Rc<VerifiedBlock>) -> Option<()> {
        let (place, header) = ((block.header().node.clone(), block.header().number), block.signed_header().clone());
        let stored = self.replicas.get(&place).map_or(&[][..], Vec::as_slice);
        if stored.iter().any(|stored| stored.header() == block.header()) {
            return Some(());
        }
        if let Some(other) = stored.first().map(|other| other.signed_header().clone()) {
            self.keep_finding(Finding::Conflict(Sighting::Header(other), Sighting::Header(header.clone())))?;
        }
        Finding::admitted_by(&header).try_for_each(|finding| self.keep_note(Note::Finding(finding)))?;
        (!self.is_disk_full).then(|| self.replicas.entry(place).or_insert_with(|| Vec::with_capacity(1)).push(block))
    }

    /// What it serves as that block.
    pub(crate) fn read(&self, origin: &NodeId, number: u64) -> Option<&[u8]> {
        if *origin == self.id {
            return self.own.log.get(&number).map(Vec::as_slice);
        }
        self.replicas.get(&(origin.clone(), number))?.first().map(|block| block.encoded())
    }
}

impl World {
    pub(crate) fn start(&mut self, index: usize) -> Option<()> {
        let (mut enclave, phase, time) =
            (Enclave::new(Seeded(self.random.fork())), self.random.u32(..), self.wall_clock(index));
        let host = self.hosts.get_mut(index).filter(|host| host.daemon.is_none())?;
        enclave.start(Bytes::new(&host.own.sealed)).ok()?;
        match &self.large {
            Some(fleet) => enclave.share_roster(fleet.clone()).ok()?,
            None => enclave.set_roster(Bytes::new(&host.roster.encoded)).ok()?,
        }
        let (sightings, clocks, cache, questions, observations, wakes_at, is_stopping, open_runs, closed) =
            Default::default();
        let agenda = Agenda::new(host.id.clone(), phase);
        host.daemon = Some(Daemon {
            enclave,
            agenda,
            sightings,
            clocks,
            cache,
            questions,
            observations,
            wakes_at,
            is_stopping,
            open_runs,
            closed,
        });
        host.append(Name::own_source(), b"start\n", time)?;
        self.commit(index, Flags::NONE);
        self.follow_agenda(index)
    }

    pub(crate) fn log(&mut self, index: usize, record: &[u8]) -> Option<()> {
        let time = self.wall_clock(index);
        self.hosts.get_mut(index)?.append("audit".parse().ok()?, record, time)
    }

    pub(crate) fn commit(&mut self, index: usize, flags: Flags) -> Option<()> {
        let host = self.hosts.get_mut(index)?;
        host.close_block(flags)?;
        let header = host.write_block(self.now)?;
        host.daemon.as_mut()?.enclave.confirm().ok()?;
        self.large.iter().for_each(|_| host.truth.clear());
        if header.unchecked().is_milestone() {
            host.daemon.as_mut()?.observations.push(Observation::Milestone(header.clone()));
            Finding::admitted_by(&header).try_for_each(|finding| host.keep_note(Note::Finding(finding)));
            // A large fleet is taken to have been running, so its first starts are no news.
            (self.large.is_none() || header.unchecked().number > 1).then_some(())?;
            self.count_bytes(&header, self.hosts.len() - 1);
            let header = Rc::new(header);
            self.gossip(index, move |world, peer| {
                world.hosts.get_mut(peer)?.observe(Sighting::Header((*header).clone()), world.now)
            });
        }
        Some(())
    }

    /// A stop that cannot commit ends as a crash does.
    pub(crate) fn stop(&mut self, index: usize) -> Option<()> {
        self.commit(index, Flags::NONE);
        let time = self.wall_clock(index);
        let host = self.hosts.get_mut(index)?;
        host.append(Name::own_source(), b"stop\n", time)?;
        host.daemon.as_mut()?.is_stopping = true;
        self.commit(index, Flags::STOP).and_then(|()| self.invite(index));
        self.deliver_notes(index);
        self.after(seconds(2), move |world| {
            let host = world.hosts.get_mut(index)?;
            host.own.sealed = host.daemon.take_if(|daemon| daemon.is_stopping)?.enclave.reseal().ok()?.to_vec();
            Some(())
        });
        Some(())
    }

    /// Before, at or just after the commit point of the open block.
    pub(crate) fn crash(&mut self, index: usize) -> Option<()> {
        let (host, steps) = (self.hosts.get_mut(index)?, self.random.u8(..3));
        if steps > 0 && host.close_block(Flags::NONE).is_some() && steps > 1 {
            host.write_block(self.now);
        }
        host.daemon.take().map(drop)
    }

    pub(crate) fn gossip(&mut self, from: usize, arrival: impl Fn(&mut Self, usize) -> Option<()> + Clone + 'static) {
        for peer in (0..self.hosts.len()).filter(|peer| *peer != from) {
            let arrival = arrival.clone();
            self.send(from, peer, move |world| arrival(world, peer));
        }
    }
}
