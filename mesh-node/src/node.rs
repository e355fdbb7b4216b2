//! What the daemon's tasks share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use custos_enclave::Gate;
use custos_evidence::audit::{Custody, Sighting};
use custos_evidence::block::{MAX_BLOCK_BYTES, RecentBlocks, VerifiedBlock};
use custos_evidence::block_key::ChainCache;
use custos_evidence::finding::Finding;
use custos_evidence::header::SignedHeader;
use custos_evidence::note::Note;
use custos_evidence::{Name, NodeId, Span, Statement};
use custos_host::fleet_file::SignedRoster;
use custos_net::{Link, Net};
use custos_protocol::{Agenda, Buckets, Clocks, Sightings, timing};
use custos_store::Store;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, SemaphorePermit, SetOnce};

use crate::courier::Outbox;
use crate::logger::Logger;
use crate::room::Room;
use crate::urgency::Urgency;

/// Pages being sent, to auditors and to readers each.
pub(crate) const PAGES_IN_MEMORY: usize = 3;
/// Blocks being received. A peer sends one at a time, so one that dawdles leaves room for any other.
const INCOMING_BYTES: usize = 2 * MAX_BLOCK_BYTES;
/// A central auditor works through its targets so many at a time.
const AUDITS_AT_ONCE: usize = 256;
const REPAIRS_AT_ONCE: usize = 4;
/// Without a limit, a run of urgent blocks behind a long backlog would use up a peer's streams.
const URGENT_BACKLOGS: usize = 8;

pub(crate) struct Node {
    pub(crate) id: NodeId,
    pub(crate) boot: u64,
    pub(crate) logger: Arc<Logger>,
    pub(crate) store: Arc<Store>,
    pub(crate) net: Net,
    pub(crate) agenda: Mutex<Agenda>,
    pub(crate) agenda_changed: Notify,
    pub(crate) sightings: Mutex<Sightings>,
    pub(crate) clocks: Mutex<Clocks>,
    pub(crate) recent_blocks: Arc<RecentBlocks>,
    pub(crate) room: Room,
    pub(crate) reloaded: Notify,
    pub(crate) spot_checks: Mutex<Buckets>,
    /// When each reader's fetch of each log was last recorded.
    pub(crate) reads: Mutex<BTreeMap<(Name, NodeId), Duration>>,
    pub(crate) outbox: Outbox,
    pub(crate) urgency: Urgency,
    pub(crate) budgets: Budgets,
    pub(crate) counters: Counters,
    /// Why the last write to the replicas failed, if it did.
    pub(crate) replica_error: Mutex<Option<String>>,
    pub(crate) is_leaving: AtomicBool,
    /// Set when the first try to open the index has ended.
    pub(crate) index_tried: SetOnce<()>,
    /// The last roster shown to the enclave, and whether the enclave took it.
    shown_roster: Mutex<((u64, u64), bool)>,
}

/// Together these bound the daemon's memory, whatever its peers do.
pub(crate) struct Budgets {
    pub(crate) audits: Semaphore,
    pub(crate) repairs: Semaphore,
    incoming_bytes: Semaphore,
    pub(crate) auditor_pages: Semaphore,
    pub(crate) auditor_turns: Mutex<BTreeMap<Name, Arc<tokio::sync::Mutex<()>>>>,
    /// Apart from those, so that slow auditors cannot hold up an urgent block.
    pub(crate) urgent_pages: Semaphore,
    /// Audits that go on with the backlog after an urgent block.
    pub(crate) urgent_backlogs: Semaphore,
    pub(crate) reader_pages: Semaphore,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) answered: AtomicU64,
    pub(crate) made: AtomicU64,
    pub(crate) unanswered: AtomicU64,
}

impl Node {
    pub(crate) fn new(
        id: NodeId,
        boot: u64,
        logger: Arc<Logger>,
        store: Arc<Store>,
        net: Net,
        room: Room,
    ) -> Result<Self> {
        Ok(Self {
            agenda: Mutex::new(Agenda::new(id.clone(), u32::from_le_bytes(custos_host::random()?))),
            id,
            boot,
            logger,
            store,
            net,
            agenda_changed: Notify::new(),
            sightings: Mutex::default(),
            clocks: Mutex::default(),
            recent_blocks: Arc::default(),
            room,
            reloaded: Notify::new(),
            spot_checks: Mutex::default(),
            reads: Mutex::default(),
            outbox: Outbox::default(),
            urgency: Urgency::new(),
            budgets: Budgets {
                audits: Semaphore::new(AUDITS_AT_ONCE),
                repairs: Semaphore::new(REPAIRS_AT_ONCE),
                incoming_bytes: Semaphore::new(INCOMING_BYTES),
                auditor_pages: Semaphore::new(PAGES_IN_MEMORY),
                auditor_turns: Mutex::default(),
                urgent_pages: Semaphore::new(PAGES_IN_MEMORY),
                urgent_backlogs: Semaphore::new(URGENT_BACKLOGS),
                reader_pages: Semaphore::new(PAGES_IN_MEMORY),
            },
            counters: Counters::default(),
            replica_error: Mutex::default(),
            is_leaving: AtomicBool::new(false),
            index_tried: SetOnce::new(),
            shown_roster: Mutex::default(),
        })
    }

    /// The time that `protocol` works with.
    pub(crate) fn clock(&self) -> Duration {
        self.logger.clock()
    }

    /// The newest roster, if it lists this node. The enclave has it too by the time this returns.
    pub(crate) fn enrolled(&self) -> Option<Arc<SignedRoster>> {
        let mut shown = self.shown_roster.lock();
        let roster = self.net.roster()?;
        if shown.0 != roster.fleet.revision() {
            let taken = self.logger.set_roster(&roster.encoded).inspect_err(|error| log::warn!("{error}"));
            *shown = (roster.fleet.revision(), taken.is_ok());
        }
        (shown.1 && self.net.is_enrolled() && roster.fleet.active(&self.id).is_some()).then_some(roster)
    }

    /// Remembers a verified header of another node, and stores the proof if it shows a fork. It may block.
    pub(crate) fn observe(&self, sighting: Sighting) -> Result<()> {
        let fork = self.sightings.lock().observe(sighting, self.clock());
        fork.map_or(Ok(()), |fork| self.keep_finding(fork))
    }

    /// The highest header known of `node`, from memory or else from its replicas. It may block.
    pub(crate) fn highest_known(&self, node: &NodeId) -> Result<Option<Sighting>> {
        let remembered = self.sightings.lock().highest(node).cloned();
        if remembered.is_some() {
            return Ok(remembered);
        }
        let expired = || Ok::<_, anyhow::Error>(self.store.replicas.expiry(node)?.map(|expiry| expiry.last));
        let stored = self
            .store
            .replicas
            .highest_header(node)?
            .map_or_else(expired, |held| Ok(Some(held)))?
            .map(Sighting::Header);
        stored.clone().map(|stored| self.observe(stored)).transpose()?;
        Ok(stored)
    }

    /// Ask with a turn from `audits` or `repairs` in hand, so that a node that is leaving waits for whoever got a yes.
    pub(crate) fn takes_replicas(&self) -> bool {
        !self.is_leaving.load(Ordering::Relaxed)
    }

    /// It may block.
    pub(crate) fn has_room_for(&self, origin: &NodeId) -> Result<bool> {
        self.room.has_room_for(&origin.name, &self.store.replicas)
    }

    pub(crate) fn is_taking_replicas(&self) -> bool {
        self.budgets.audits.available_permits() + self.budgets.repairs.available_permits()
            < AUDITS_AT_ONCE + REPAIRS_AT_ONCE
    }

    /// The block counts against the budget for as long as the second value lives.
    pub(crate) async fn receive_block(
        &self,
        link: &mut Link,
    ) -> Result<(Vec<u8>, (tokio::sync::OwnedMutexGuard<()>, SemaphorePermit<'_>))> {
        let size = link.receive_size(MAX_BLOCK_BYTES, timing::WORK).await?;
        let room = (self.net.turn_of(link.peer()).await, self.budgets.incoming_bytes.acquire_many(size as u32).await?);
        Ok((link.receive_contents(size).await?, room))
    }

    /// Stores a peer's block unless it is here already, and whatever it shows. It is not synced yet. It may block.
    pub(crate) fn keep_replica(&self, block: &VerifiedBlock) -> Result<()> {
        let (replicas, header) = (&self.store.replicas, block.signed_header());
        let stored = replicas.headers(&block.header().node, block.header().number)?;
        if stored.iter().any(|stored| stored.unchecked() == block.header()) {
            return Ok(());
        }
        if let Some(other) = stored.into_iter().next() {
            self.keep_finding(Finding::Conflict(Sighting::Header(other), Sighting::Header(header.clone())))?;
        }
        Finding::admitted_by(header).try_for_each(|finding| self.keep_note(&Note::Finding(finding)))?;
        self.watch_replicas(replicas.put(&block.as_block()))
    }

    /// Signs for a durable block on its own. Collectors get the last header of each receipt with the notes, so this
    /// is how one that is flagged rewritten reaches them all, whatever their release, and again after a lost report.
    pub(crate) fn keep_receipt_for(&self, last: &SignedHeader) -> Result<()> {
        let header = last.unchecked();
        let blocks = Span::single(header.number).context("there is no such block")?;
        let custody = Custody::Held { before: header.previous, last: header.digest() };
        let receipt = self.logger.enclave().sign_receipt(header.clone(), blocks, custody, custos_host::now())?;
        self.keep_note(&Note::Receipt { receipt, last: last.clone() })
    }

    /// It may block.
    pub(crate) fn keep_finding(&self, finding: Finding) -> Result<()> {
        if !self.sightings.lock().is_news(&finding) {
            return Ok(());
        }
        if let Some(Ok(proven)) =
            self.net.roster().map(|roster| finding.verify(&roster.fleet, &mut ChainCache::default()))
        {
            log::warn!("{}: {} in block {}: {}", proven.node, proven.kind.name(), proven.blocks, proven.detail);
        }
        let note = Note::Finding(finding);
        self.keep_note(&note)?;
        if let Note::Finding(finding) = &note {
            self.sightings.lock().mark_stored(finding);
        }
        Ok(())
    }

    /// It may block.
    pub(crate) fn keep_note(&self, note: &Note) -> Result<()> {
        self.watch_replicas(self.store.replicas.put_note(note))?;
        self.outbox.announce_notes();
        Ok(())
    }

    /// Passes on the result of a write to the replicas, and logs only when it differs from the last.
    pub(crate) fn watch_replicas(&self, written: Result<()>) -> Result<()> {
        let error = written.as_ref().err().map(|error| format!("{error:#}"));
        match (std::mem::replace(&mut *self.replica_error.lock(), error.clone()), error) {
            (None, Some(error)) => log::warn!("cannot keep replicas: {error}"),
            (Some(_), None) => log::info!("keeping replicas again"),
            _ => {}
        }
        written
    }

    /// Runs disk and hashing work off the network's threads.
    pub(crate) async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let node = Arc::clone(self);
        tokio::task::spawn_blocking(move || work(&node)).await?
    }
}
