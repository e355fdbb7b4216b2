//! One host: its disk, and the starts, commits, stops and crashes of its daemon.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use custos_enclave::{Created, Enclave, Gate};
use custos_evidence::audit::Custody;
use custos_evidence::block::compress;
use custos_evidence::envelope::{BodyKey, EncryptedBody};
use custos_evidence::finding::Finding;
use custos_evidence::header::{Flags, SignedHeader};
use custos_evidence::note::Note;
use custos_evidence::retention::Expiry;
use custos_evidence::stored::StoredBlock;
use custos_evidence::{NodeId, SignedRoster, Span};
use custos_protocol::host::{Host as _, Shelf};
use custos_protocol::lifecycle::{self, CommitStep, Departure, LogState, Start, Stopped};
use custos_protocol::machine::{Event, Job, JobResult};
use custos_protocol::node::{Local, Setup};
use custos_protocol::replication::Storage;
use custos_protocol::{Machine, Node};
use serde_bytes::Bytes;

use super::daemon::{Daemon, Equipment, Logger, News};
use super::driver::{Driven, Process};
use super::faults::Fault;
use super::keys::Seeded;
use super::shelf::{Contents, Disk, MemoryShelf};
use super::{World, name_of, seconds};

/// As in the daemon: a block is committed this long after its first record, and a failed write is tried again.
const BLOCK_AGE: Duration = Duration::from_secs(1);
const URGENT_PER_SECOND: u32 = 4;

pub(crate) struct Host {
    pub(crate) id: NodeId,
    pub(crate) daemon: Option<Daemon>,
    pub(crate) disk: Rc<Disk>,
    pub(crate) log: Rc<MemoryShelf>,
    pub(crate) replicas: Rc<MemoryShelf>,
    pub(crate) storage: Storage,
    pub(crate) is_liar: bool,
    /// At each start.
    pub(crate) index_opens_in: Duration,
    /// No commit ends, and none fails.
    pub(crate) do_commits_hang: bool,
    pub(super) roster: Arc<SignedRoster>,
    sealed: Vec<u8>,
    pub(super) runs: u64,
    /// The records of a body that is on the disk and not signed for.
    unsigned_records: u64,
    pub(crate) history: History,
}

/// What really happened. Only the checks read it.
#[derive(Default)]
pub(crate) struct History {
    /// Every block that passed its commit point.
    pub(crate) written: Vec<Written>,
    /// The blocks of others that it has signed for.
    pub(crate) signed_for: Vec<(NodeId, Span)>,
    /// What it let expire by its own receipts.
    pub(crate) expired: Vec<Expired>,
    /// When it deleted some of its own log.
    pub(crate) trimmed: Vec<Duration>,
    /// Records that were on its disk at a start, and that the start did not recover.
    pub(crate) unrecovered_records: u64,
    pub(crate) has_left: bool,
}

pub(crate) struct Written {
    pub(crate) header: SignedHeader,
    pub(crate) encoded: Vec<u8>,
    /// Neither compressed nor encrypted.
    pub(crate) body: Vec<u8>,
    pub(crate) at: Duration,
    pub(crate) follows_a_crash: bool,
}

impl Written {
    /// The block as an intruder would store it with another body. Its own key is gone, so they encrypt under another.
    pub(crate) fn with_body(&self, body: &[u8]) -> Result<Vec<u8>> {
        let mut forged = compress(body)?;
        if self.header.unchecked().is_encrypted() {
            let genuine = EncryptedBody::decode(StoredBlock::decode(&self.encoded)?.body)?;
            let ciphertext = BodyKey([7; 32].into()).encrypt(forged, [7; 12])?;
            forged = EncryptedBody { ciphertext: &ciphertext, ..genuine }.encode();
        }
        Ok(StoredBlock { header: self.header.clone(), body: &forged }.encode())
    }
}

pub(crate) struct Expired {
    /// Every block up to this one.
    pub(crate) last: SignedHeader,
    pub(crate) at: Duration,
}

/// A copy of a host's own files.
pub(crate) struct Snapshot {
    sealed: Vec<u8>,
    log: Contents,
    unsigned_records: u64,
}

impl Host {
    pub(super) fn new(created: &Created, roster: Arc<SignedRoster>, random: fastrand::Rng) -> Self {
        let disk = Rc::new(Disk::new(random));
        Self {
            id: created.enrolment.unchecked().node.clone(),
            daemon: None,
            log: Rc::new(MemoryShelf::new(&disk)),
            replicas: Rc::new(MemoryShelf::new(&disk)),
            disk,
            storage: Storage::default(),
            is_liar: false,
            index_opens_in: Duration::from_millis(2),
            do_commits_hang: false,
            roster,
            sealed: created.sealed.to_vec(),
            runs: 0,
            unsigned_records: 0,
            history: History::default(),
        }
    }

    /// Running, and neither stopping nor leaving.
    pub(crate) fn is_at_work(&self) -> bool {
        self.daemon.as_ref().is_some_and(|daemon| {
            !daemon.equipment.logger.borrow().is_stopping && daemon.process.machine.member().departure().is_none()
        })
    }

    pub(crate) fn logger(&self) -> Option<std::cell::RefMut<'_, Logger>> {
        Some(self.daemon.as_ref()?.equipment.logger.borrow_mut())
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let log = self.log.contents.borrow().clone();
        Snapshot { sealed: self.sealed.clone(), log, unsigned_records: self.unsigned_records }
    }

    pub(crate) fn restore(&mut self, snapshot: Snapshot) {
        self.sealed = snapshot.sealed;
        self.unsigned_records = snapshot.unsigned_records;
        self.log.contents.replace(snapshot.log);
    }

    /// Does the next step of the commit that is under way, and says whether there was one.
    fn commit_step(&mut self, now: Duration) -> Result<bool> {
        let Some(daemon) = &self.daemon else { return Ok(false) };
        let logger = &mut *daemon.equipment.logger.borrow_mut();
        let Some(closed) = &mut logger.closed else { return Ok(false) };
        let block = StoredBlock { header: closed.committed.header.clone(), body: &closed.stored_body };
        match CommitStep::IN_ORDER.get(closed.steps_done) {
            Some(CommitStep::SyncBody) => {
                self.log.begin_block(block.header.unchecked().number, block.body)?;
                self.unsigned_records = closed.records;
            }
            Some(CommitStep::ReplaceState) => {
                self.disk.write()?;
                self.sealed = closed.committed.sealed.to_vec();
                self.unsigned_records = 0;
                self.history.add(&block, &closed.body, now);
            }
            Some(CommitStep::AddHeader) => self.log.finish_block(&block)?,
            None => {
                logger.enclave.confirm()?;
                logger.state.handle_commit(block.header, block.body.len());
                logger.news.has_state_changed = true;
                logger.closed = None;
                return Ok(false);
            }
        }
        closed.steps_done += 1;
        Ok(true)
    }

    /// From the sealed state to the signed start block.
    fn boot(&mut self, random: fastrand::Rng) -> Result<(Equipment, Start)> {
        let mut enclave = Enclave::new(Seeded(random));
        let started = enclave.start(Bytes::new(&self.sealed))?;
        let state = LogState::at_start(started.last_header.clone(), enclave.progress()?.watermark);
        let key = enclave.body_key()?.key;
        let mut logger = Logger::new(enclave, state);
        let recovery = lifecycle::recover(&*self.log, &started, &key, |run| logger.add_run(run).is_ok())?;
        self.history.unrecovered_records += self.unsigned_records.saturating_sub(recovery.records);
        let equipment = Equipment {
            logger: RefCell::new(logger),
            disk: Rc::clone(&self.disk),
            log: Rc::clone(&self.log),
            replicas: Rc::clone(&self.replicas),
        };
        equipment.record_event(&recovery.start_event, recovery.flags)?;
        equipment.logger.borrow_mut().close_block()?;
        let header = equipment.logger.borrow().closed.as_ref().context("no start block")?.committed.header.clone();
        Ok((equipment, Start { boot: started.boot, header }))
    }
}

impl History {
    fn add(&mut self, block: &StoredBlock<'_>, body: &[u8], at: Duration) {
        let header = block.header.unchecked();
        let before = self.written.iter().map(|it| it.header.unchecked()).rfind(|it| it.id().hash == header.previous);
        let follows_a_crash = before.is_some_and(|before| before.boot != header.boot && !before.flags.has(Flags::STOP));
        self.has_left |= header.flags.has(Flags::CLOSED);
        self.written.push(Written {
            header: block.header.clone(),
            encoded: block.encode(),
            body: body.into(),
            at,
            follows_a_crash,
        });
    }
}

impl World {
    /// As under a supervisor: if the last run has not ended yet, or the start fails, it is tried again.
    pub(crate) fn start(&mut self, index: usize) {
        let random = self.random.fork();
        self.set_clock(index);
        let host = &mut self.hosts[index];
        let Some(Ok((equipment, start))) = host.daemon.is_none().then(|| host.boot(random)) else {
            return self.after(seconds(1), move |world| world.start(index));
        };
        let has_recovered = start.header.unchecked().flags.has(Flags::RECOVERED);
        let node = Node::new(Setup {
            id: host.id.clone(),
            transport_key: self.keys[&index],
            start,
            log: equipment.logger.borrow().state.clone(),
            storage: host.storage,
            random: self.random.u32(..),
        });
        host.runs += 1;
        let mut process = Process::new(Machine::new(node, self.limits), host.runs);
        process.first_job_takes = Some(host.index_opens_in);
        let answers_at = self.now + host.index_opens_in;
        host.daemon = Some(Daemon { process, equipment, vital_signs: Default::default(), commit_at: None });
        let roster = Arc::clone(&host.roster);
        if has_recovered {
            self.count("recovered tail");
        }
        self.faults.end(Fault::Down, Some(index), answers_at);
        self.pass_to_node(index, Event::Roster(roster));
    }

    /// Gives the number of the record's block. `None` if the node is not running.
    pub(crate) fn log(&mut self, index: usize, record: &[u8]) -> Option<u64> {
        let time = self.wall_clock(index);
        let block = self.hosts[index].logger()?.add_record("audit".parse().ok()?, record, time).ok()?;
        self.schedule_commit(index);
        Some(block)
    }

    /// A record that shows a vital sign.
    pub(crate) fn log_urgently(&mut self, index: usize, record: &[u8]) -> Option<u64> {
        let block = self.log(index, record)?;
        let signs = &mut self.hosts[index].daemon.as_mut()?.vital_signs;
        if let Some(urgent) = signs.raise("pattern", 1, block, URGENT_PER_SECOND, self.now) {
            self.pass_to_node(index, Event::Local(Local::Urgent(urgent)));
        }
        Some(block)
    }

    /// Commits what is open, at once. On a disk in trouble it goes on later.
    pub(crate) fn commit(&mut self, index: usize) {
        self.set_clock(index);
        let host = &mut self.hosts[index];
        if let Some(daemon) = host.daemon.as_mut().filter(|_| host.do_commits_hang) {
            daemon.commit_at = None;
            return;
        }
        let mut result = host.logger().map_or(Ok(()), |mut logger| logger.close_block()).map(|()| true);
        while matches!(result, Ok(true)) {
            result = host.commit_step(self.now);
        }
        if self.is_large {
            host.history.written.clear();
        }
        let Some(daemon) = &mut host.daemon else { return };
        daemon.commit_at = None;
        if let Err(error) = result {
            let logger = daemon.equipment.logger.get_mut();
            logger.state.trouble = Some(error.to_string());
            logger.news.has_state_changed = true;
            self.commit_after(index, BLOCK_AGE);
        }
        self.take_news(index);
        self.pass_to_node(index, Event::Tick);
    }

    pub(crate) fn stop(&mut self, index: usize) {
        if self.hosts[index].is_at_work() {
            self.faults.add(Fault::Down, Some(index), self.now, Duration::MAX);
            self.pass_to_node(index, Event::Local(Local::Stop { closes_the_log: false }));
        }
    }

    /// As `custos-node leave` would. The daemon ends when the fleet no longer needs it.
    pub(crate) fn leave(&mut self, index: usize) -> Result<()> {
        self.hosts[index].daemon.as_mut().context("it is not running")?.process.machine.member_mut().begin_leaving()?;
        self.faults.add(Fault::Leaving, Some(index), self.now, Duration::MAX);
        self.pass_to_node(index, Event::Tick);
        Ok(())
    }

    /// A power cut, after `steps` of a commit.
    pub(crate) fn crash_in_commit(&mut self, index: usize, steps: usize) {
        let host = &mut self.hosts[index];
        if steps > 0 && host.logger().is_some_and(|mut logger| logger.close_block().is_ok()) {
            let done = host.logger().and_then(|logger| logger.closed.as_ref().map(|it| it.steps_done)).unwrap_or(0);
            (done..steps).for_each(|_| drop(host.commit_step(self.now)));
        }
        host.log.contents.borrow_mut().lose_unsynced();
        host.replicas.contents.borrow_mut().lose_unsynced();
        self.faults.add(Fault::Down, Some(index), self.now, Duration::MAX);
        self.end_process(index);
    }

    pub(crate) fn crash(&mut self, index: usize) {
        let steps = self.random.usize(..=CommitStep::IN_ORDER.len());
        self.crash_in_commit(index, steps);
    }

    /// As an edit of `config.toml` and a reload would.
    pub(crate) fn set_storage(&mut self, index: usize, storage: Storage) {
        self.hosts[index].storage = storage;
        self.pass_to_node(index, Event::Local(Local::Storage(storage)));
    }

    fn end_process(&mut self, index: usize) {
        self.hosts[index].daemon = None;
        self.close_streams_of(index);
    }

    pub(super) fn set_clock(&self, index: usize) {
        self.hosts[index].disk.time.set(self.wall_clock(index));
    }

    fn schedule_commit(&mut self, index: usize) {
        let Some(logger) = self.hosts[index].logger() else { return };
        let is_urgent = logger.open.is_due || logger.closed.is_some();
        // A large first-come fleet commits only when it is audited, which spares most signatures and moves no record.
        let is_by_lot = self.roster.fleet.lots_begin(&self.hosts[index].id).is_some();
        let is_waiting = logger.has_records() && (is_by_lot || !self.is_large);
        let is_in_trouble = logger.state.trouble.is_some();
        drop(logger);
        if is_urgent && !is_in_trouble && !self.hosts[index].do_commits_hang {
            let takes = Node::job_delay(self, index);
            self.commit_after(index, takes);
        } else if is_waiting {
            self.commit_after(index, BLOCK_AGE);
        }
    }

    /// Unless one is due sooner.
    fn commit_after(&mut self, index: usize, delay: Duration) {
        let at = self.now + delay;
        let Some(daemon) = self.hosts[index].daemon.as_mut().filter(|it| it.commit_at.is_none_or(|set| at < set))
        else {
            return;
        };
        daemon.commit_at = Some(at);
        let run = daemon.process.run;
        self.later_in::<Node>(index, run, delay, move |world| {
            if world.hosts[index].daemon.as_ref().is_some_and(|daemon| daemon.commit_at == Some(at)) {
                world.commit(index);
            }
        });
    }

    /// Tells the machine of changes to the log, and notes what the checks and the meter want to know.
    fn take_news(&mut self, index: usize) {
        let host = &self.hosts[index];
        let Some(mut logger) = host.logger() else { return };
        let News { has_state_changed, receipts } = std::mem::take(&mut logger.news);
        let state = has_state_changed.then(|| Box::new(logger.state.clone()));
        drop(logger);
        for note in host.disk.new_notes.take() {
            self.watch_note(index, &note);
        }
        for receipt in receipts.iter().filter(|receipt| receipt.custody != Custody::LossNoted) {
            if let Some((holder, meter)) = self.index_of(&receipt.auditor.name).zip(self.meter.as_mut()) {
                meter.note_receipt(index, holder, receipt.blocks, self.now);
            }
        }
        if let Some(state) = state {
            self.handle::<Node>(index, Event::Local(Local::Log(state)));
        }
    }

    fn watch_note(&mut self, index: usize, note: &Note) {
        match note {
            Note::Receipt { receipt, .. } if !self.is_large => {
                let receipt = receipt.unchecked();
                self.hosts[index].history.signed_for.push((receipt.origin.clone(), receipt.blocks));
            }
            Note::Expiry(Expiry { receipt, last }) if receipt.unchecked().auditor == self.hosts[index].id => {
                self.hosts[index].history.expired.push(Expired { last: last.clone(), at: self.now });
            }
            Note::Finding(loss @ Finding::Loss(_)) => {
                if let Some((origin, meter)) = self.index_of(&loss.accused().name).zip(self.meter.as_mut()) {
                    meter.note_loss_found(origin, self.now);
                }
            }
            _ => {}
        }
    }

    fn exit(&mut self, index: usize, stopped: &Stopped) {
        let host = &mut self.hosts[index];
        let resealed = host.logger().and_then(|mut logger| logger.enclave.reseal().ok());
        if let (Stopped::Cleanly { .. }, Some(sealed), Ok(())) = (stopped, resealed, host.disk.write()) {
            host.sealed = sealed.to_vec();
        }
        if host.history.has_left {
            self.tell("departure", name_of(index));
        }
        self.end_process(index);
    }
}

impl Driven for Node {
    fn process(world: &mut World, index: usize) -> Option<&mut Process<Self>> {
        Some(&mut world.hosts.get_mut(index)?.daemon.as_mut()?.process)
    }

    fn run_job(world: &mut World, index: usize, job: Job<Self>) -> Option<JobResult<Self>> {
        world.set_clock(index);
        let host = &mut world.hosts[index];
        let discards = host.log.contents.borrow().discards;
        let result = job.run(&host.daemon.as_ref()?.equipment);
        if host.log.contents.borrow().discards > discards {
            host.history.trimmed.push(world.now);
        }
        world.take_news(index);
        Some(result)
    }

    /// The delays differ, so jobs end in another order than they began.
    fn job_delay(world: &mut World, index: usize) -> Duration {
        let longest_ms = match (world.is_large, world.hosts[index].disk.is_bad.get()) {
            (true, _) => 0,
            (false, true) => 1500,
            (false, false) if world.random.u8(..50) == 0 => 100,
            (false, false) => 2,
        };
        Duration::from_micros(world.random.u64(..=longest_ms * 1000))
    }

    fn look_after(world: &mut World, index: usize) {
        let Some(daemon) = &world.hosts[index].daemon else { return };
        let node = daemon.process.machine.member();
        if let Some(stopped) = node.stopped().cloned() {
            world.exit(index, &stopped);
        } else if node.departure() == Some(Departure::Ready) && !daemon.equipment.logger.borrow().is_stopping {
            world.faults.add(Fault::Down, Some(index), world.now, Duration::MAX);
            world.pass_to_node(index, Event::Local(Local::Stop { closes_the_log: true }));
        } else {
            world.schedule_commit(index);
        }
    }
}
