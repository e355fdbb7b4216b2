//! Every log of the fleet, as it grows: verified blocks in each log's order, gaps and findings.
//!
//! Each log has a task of its own, a `Tail`. It takes new blocks from their node as they are committed, and from the
//! holders when that node fails or is behind what the collectors know. This file starts and ends those tasks.

mod cursor;
mod lanes;
mod tail;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
pub use cursor::{Cursor, Position};
use custos_evidence::block::VerifiedBlock;
use custos_evidence::bundle::GapCause;
use custos_evidence::finding::Proven;
use custos_evidence::{NodeId, Span, Timestamp};
use custos_protocol::wire::Tip;
use lanes::Lanes;
use parking_lot::Mutex;
use tail::Tail;
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinSet, LocalSet};
use tokio::time::Instant;

use crate::ongoing::{HostSweep, logs_in};
use crate::reader::Reader;

const LONGEST_BETWEEN_LOOKS: Duration = Duration::from_secs(5);
const LOOKS_PER_SWEEP: u32 = 6;
/// No more hosts that are gone are looked for while so many are being read.
const MAX_CLOSED_AT_ONCE: usize = 256;

pub struct Settings {
    pub is_wanted: Box<dyn Fn(&NodeId) -> bool + Send + Sync>,
    /// End when everything has come that there was at the start.
    pub is_once: bool,
    /// The logs that there are now begin with their next block.
    pub skips_history: bool,
}

/// Whoever takes these applies each to a [`Position`], and saves that once the items before it are safe.
pub enum Parcel {
    Log { log: NodeId, item: Option<Item>, cursor: Box<Cursor> },
    Forget(NodeId),
    Sweep(HostSweep),
}

pub enum Item {
    /// A late one fills a gap, or is of a fork's other branch.
    Block {
        block: Box<VerifiedBlock>,
        witnessed: Option<Timestamp>,
        is_late: bool,
    },
    Gap {
        blocks: Span,
        cause: GapCause,
        may_fill: bool,
    },
    Finding(Proven),
}

/// How things stand, for metrics and health.
#[derive(Default)]
pub struct Status {
    pub logs: BTreeMap<NodeId, LogStatus>,
    pub has_collector: bool,
}

#[derive(Default, Clone)]
pub struct LogStatus {
    pub next: u64,
    /// By the collectors' word.
    pub highest: u64,
    pub checked: u64,
    pub open_gaps: usize,
    /// Since when it has been behind and got no further.
    pub stuck_since: Option<Instant>,
    pub trouble: Option<String>,
}

/// What all tails have.
struct Shared {
    reader: Mutex<Reader>,
    is_once: bool,
    lanes: Lanes,
    parcels: mpsc::Sender<Parcel>,
    status: Arc<Mutex<Status>>,
}

struct Follower {
    shared: Arc<Shared>,
    settings: Settings,
    sweep: HostSweep,
    /// Those that have no task.
    finished: BTreeMap<NodeId, Cursor>,
    running: BTreeMap<NodeId, watch::Sender<Option<Tip>>>,
    tails: JoinSet<(NodeId, Result<Cursor>)>,
    first_error: Option<anyhow::Error>,
}

/// Runs until nobody takes the parcels, or with `is_once` until all is done.
pub async fn run(
    reader: Reader,
    position: Position,
    settings: Settings,
    parcels: mpsc::Sender<Parcel>,
    status: Arc<Mutex<Status>>,
) -> Result<()> {
    let shared = Shared { reader: Mutex::new(reader), is_once: settings.is_once, lanes: Lanes::new(), parcels, status };
    let follower = Follower {
        shared: Arc::new(shared),
        settings,
        sweep: position.sweep,
        finished: BTreeMap::new(),
        running: BTreeMap::new(),
        tails: JoinSet::new(),
        first_error: None,
    };
    // The tails mostly wait, so they share this thread. Blocks are verified on others.
    LocalSet::new().run_until(follower.run(position.cursors)).await
}

impl Shared {
    fn reader(&self) -> Result<Reader> {
        let mut reader = self.reader.lock();
        reader.refresh()?;
        Ok(reader.clone())
    }

    async fn send(&self, parcel: Parcel) -> Result<()> {
        self.parcels.send(parcel).await.map_err(|_| anyhow::anyhow!("the output has ended"))
    }
}

impl Follower {
    async fn run(mut self, cursors: BTreeMap<NodeId, Cursor>) -> Result<()> {
        for (log, cursor) in cursors {
            if cursor.is_finished {
                self.finished.insert(log, cursor);
            } else if (self.settings.is_wanted)(&log) {
                self.start(log, cursor).await?;
            }
        }
        self.find_logs().await?;
        self.settings.skips_history = false;
        if self.settings.is_once { self.finish().await } else { self.keep_looking().await }
    }

    async fn keep_looking(mut self) -> Result<()> {
        for look in (0..LOOKS_PER_SWEEP).cycle() {
            let pause = self.shared.reader()?.fleet().roster().parameters.period().min(LONGEST_BETWEEN_LOOKS);
            let next_look = Instant::now() + pause;
            self.exchange_tips().await?;
            while let Some(ended) = self.tails.try_join_next() {
                self.handle_end(ended?);
            }
            self.find_logs().await?;
            if look == 0 || self.sweep.is_under_way() {
                self.find_closed_hosts().await?;
            }
            tokio::time::sleep_until(next_look).await;
        }
        Ok(())
    }

    async fn finish(mut self) -> Result<()> {
        let is_swept = loop {
            let is_answered = self.find_closed_hosts().await?;
            while let Some(ended) = self.tails.join_next().await {
                self.handle_end(ended?);
            }
            if !is_answered || !self.sweep.is_under_way() {
                break is_answered;
            }
        };
        self.exchange_tips().await?;
        self.first_error.map_or(Ok(()), Err)?;
        ensure!(is_swept, "the collector does not answer, so the logs of hosts that have come and gone may be lacking");
        Ok(())
    }

    async fn exchange_tips(&mut self) -> Result<()> {
        let checked = Vec::from_iter(self.shared.status.lock().logs.iter().map(|(log, it)| (log.clone(), it.checked)));
        let tips = self.shared.reader()?.tips(&checked).await;
        let mut status = self.shared.status.lock();
        status.has_collector = tips.is_some();
        for (log, sender) in &self.running {
            let tip = tips.as_ref().and_then(|tips| tips.get(log)).copied();
            sender.send_if_modified(|known| std::mem::replace(known, tip) != tip);
            if let Some((log, tip)) = status.logs.get_mut(log).zip(tip) {
                log.highest = tip.highest.number;
                log.stuck_since = log.stuck_since.or(Some(Instant::now())).filter(|_| log.next <= log.highest);
            }
        }
        Ok(())
    }

    async fn find_logs(&mut self) -> Result<()> {
        let reader = self.shared.reader()?;
        let is_readable_now = |log: &NodeId, cursor: &mut Cursor| {
            cursor.can_read_withheld(reader.first_epoch()) && (self.settings.is_wanted)(log)
        };
        for (log, cursor) in Vec::from_iter(self.finished.extract_if(.., is_readable_now)) {
            self.start(log, cursor.reopened()).await?;
        }
        for (log, enrolled) in Vec::from_iter(logs_in(reader.fleet())) {
            // With an old register, an open host may have been taken for a closed one.
            let reopened = reader.fleet().active(&log).and_then(|_| self.finished.remove(&log));
            match reopened {
                Some(cursor) => self.start(log, cursor.reopened()).await?,
                None => self.add(log, enrolled).await?,
            }
        }
        Ok(())
    }

    /// Says whether the collector has answered.
    async fn find_closed_hosts(&mut self) -> Result<bool> {
        let (reader, before) = (self.shared.reader()?, self.sweep);
        let is_unread =
            |(log, status): &(&NodeId, &LogStatus)| status.open_gaps == 0 && reader.fleet().active(log).is_none();
        let unread = self.shared.status.lock().logs.iter().filter(is_unread).count();
        if unread >= MAX_CLOSED_AT_ONCE && !self.settings.is_once {
            return Ok(true);
        }
        let Some(found) = self.sweep.next_page(&reader).await else { return Ok(false) };
        for (log, enrolled) in found {
            self.add(log, Some(enrolled)).await?;
        }
        if self.sweep != before {
            self.shared.send(Parcel::Sweep(self.sweep)).await?;
        }
        let is_past = |log: &NodeId, cursor: &mut Cursor| {
            let is_open = reader.fleet().node(&log.name).is_some_and(|host| host.is_active());
            !is_open
                && cursor.withheld.is_none()
                && cursor.enrolled.is_some_and(|enrolled| self.sweep.has_passed(log, enrolled))
        };
        for (log, _) in Vec::from_iter(self.finished.extract_if(.., is_past)) {
            self.shared.send(Parcel::Forget(log)).await?;
        }
        Ok(true)
    }

    async fn add(&mut self, log: NodeId, enrolled: Option<Timestamp>) -> Result<()> {
        if self.running.contains_key(&log) || self.finished.contains_key(&log) || !(self.settings.is_wanted)(&log) {
            return Ok(());
        }
        self.start(log, Cursor::new(enrolled, self.settings.skips_history)).await
    }

    async fn start(&mut self, log: NodeId, cursor: Cursor) -> Result<()> {
        // So that it is saved before a sweep that has passed it.
        self.shared.send(Parcel::Log { log: log.clone(), item: None, cursor: Box::new(cursor.clone()) }).await?;
        let (sender, tips) = watch::channel(None);
        self.running.insert(log.clone(), sender);
        let tail = Tail::new(Arc::clone(&self.shared), log.clone(), cursor, tips);
        self.tails.spawn_local(async { (log, tail.run().await) });
        Ok(())
    }

    fn handle_end(&mut self, (log, result): (NodeId, Result<Cursor>)) {
        match result {
            Ok(cursor) if cursor.is_finished => {
                self.running.remove(&log);
                self.shared.status.lock().logs.remove(&log);
                self.finished.insert(log, cursor);
            }
            Ok(_) => {}
            Err(error) if self.first_error.is_some() => tracing::warn!("{error:#}"),
            Err(error) => self.first_error = Some(error),
        }
    }
}
