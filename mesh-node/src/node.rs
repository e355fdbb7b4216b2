//! What the daemon's tasks share.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use anyhow::Result;
use custos_evidence::NodeId;
use custos_evidence::audit::Sighting;
use custos_evidence::block::MAX_BLOCK_BYTES;
use custos_evidence::block_key::ChainCache;
use custos_evidence::finding::Finding;
use custos_evidence::note::Note;
use custos_host::fleet_file::SignedRoster;
use custos_net::Net;
use custos_protocol::{Agenda, Buckets, Sightings};
use custos_store::Store;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use crate::courier::Outbox;
use crate::logger::Logger;

/// Pages being sent, to auditors and to readers each.
pub(crate) const PAGES_IN_MEMORY: usize = 3;
/// Blocks being received. A peer sends one at a time, so one that dawdles leaves room for any other.
const INCOMING_BYTES: usize = 2 * MAX_BLOCK_BYTES;
/// A central auditor works through its targets so many at a time.
const AUDITS_AT_ONCE: usize = 256;

pub(crate) struct Node {
    pub(crate) id: NodeId,
    pub(crate) boot: u64,
    pub(crate) logger: Arc<Logger>,
    pub(crate) store: Arc<Store>,
    pub(crate) net: Net,
    pub(crate) agenda: Mutex<Agenda>,
    pub(crate) agenda_changed: Notify,
    pub(crate) sightings: Mutex<Sightings>,
    pub(crate) spot_checks: Mutex<Buckets>,
    pub(crate) outbox: Outbox,
    pub(crate) budgets: Budgets,
    pub(crate) counters: Counters,
    /// Why the last write to the replicas failed, if it did.
    pub(crate) replica_error: Mutex<Option<String>>,
    began: Instant,
    /// The last roster shown to the enclave, and whether the enclave took it.
    shown_roster: Mutex<((u64, u64), bool)>,
}

/// Together these bound the daemon's memory, whatever its peers do.
pub(crate) struct Budgets {
    pub(crate) audits: Semaphore,
    pub(crate) incoming_bytes: Semaphore,
    pub(crate) auditor_pages: Semaphore,
    pub(crate) reader_pages: Semaphore,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) answered: AtomicU64,
    pub(crate) made: AtomicU64,
    pub(crate) unanswered: AtomicU64,
}

impl Node {
    pub(crate) fn new(id: NodeId, boot: u64, logger: Arc<Logger>, store: Arc<Store>, net: Net) -> Result<Self> {
        Ok(Self {
            agenda: Mutex::new(Agenda::new(id.clone(), u32::from_le_bytes(custos_host::random()?))),
            id,
            boot,
            logger,
            store,
            net,
            agenda_changed: Notify::new(),
            sightings: Mutex::default(),
            spot_checks: Mutex::default(),
            outbox: Outbox::default(),
            budgets: Budgets {
                audits: Semaphore::new(AUDITS_AT_ONCE),
                incoming_bytes: Semaphore::new(INCOMING_BYTES),
                auditor_pages: Semaphore::new(PAGES_IN_MEMORY),
                reader_pages: Semaphore::new(PAGES_IN_MEMORY),
            },
            counters: Counters::default(),
            replica_error: Mutex::default(),
            began: Instant::now(),
            shown_roster: Mutex::default(),
        })
    }

    /// The time that `protocol` works with.
    pub(crate) fn clock(&self) -> Duration {
        self.began.elapsed()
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
        let stored = self.store.replicas.highest_header(node)?.map(Sighting::Header);
        stored.clone().map(|stored| self.observe(stored)).transpose()?;
        Ok(stored)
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
