//! Carries notes and observations to each collector.
//!
//! The collector says how far it has read this node's notes, and the node sends what follows. So a collector that
//! was down catches up, and one that lost its report gets everything again.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use custos_evidence::PublicKey;
use custos_evidence::note::Cursor;
use custos_protocol::timing;
use custos_protocol::wire::{MAX_MESSAGE_BYTES, MAX_OBSERVATIONS, NOTES_BYTES, NoteBatch, Observation, Request};
use tokio::sync::broadcast::error::TryRecvError;
use tokio::sync::{broadcast, watch};
use tokio::time::{sleep, timeout};

use crate::node::Node;

const CONNECT_WAIT: Duration = Duration::from_secs(5);

pub(crate) struct Outbox {
    observations: broadcast::Sender<Arc<Observation>>,
    news: watch::Sender<()>,
}

impl Default for Outbox {
    fn default() -> Self {
        Self { observations: broadcast::Sender::new(MAX_OBSERVATIONS), news: watch::Sender::new(()) }
    }
}

impl Outbox {
    pub(crate) fn observe(&self, observation: Observation) {
        let _ = self.observations.send(Arc::new(observation));
        self.announce_notes();
    }

    pub(crate) fn announce_notes(&self) {
        self.news.send_replace(());
    }
}

/// Starts a courier for each collector that is not in `running` yet.
pub(crate) fn start_missing(node: &Arc<Node>, running: &mut BTreeSet<PublicKey>) {
    let Some(roster) = node.enrolled() else { return };
    for collector in roster.fleet.active_collectors().map(|party| party.key).filter(|key| running.insert(*key)) {
        let (observations, news) = (node.outbox.observations.subscribe(), node.outbox.news.subscribe());
        tokio::spawn(run(Arc::clone(node), collector, observations, news));
    }
}

/// Sends the observations, and all notes that the collector lacks.
pub(crate) async fn deliver(node: &Arc<Node>, collector: &PublicKey, observations: Vec<Observation>) -> Result<()> {
    let roster = node.enrolled().context("this node is not enrolled")?;
    let party = roster.fleet.active_collectors().find(|party| party.key == *collector).context("it was revoked")?;
    let mut observations = Some(observations);
    loop {
        let (from, mut link) =
            node.net.ask::<Cursor>(party.into(), &Request::Notes, MAX_MESSAGE_BYTES, CONNECT_WAIT).await?;
        let (notes, to) = node.blocking(move |node| node.store.replicas.notes_after(from, NOTES_BYTES)).await?;
        let batch = NoteBatch { from, to, notes, observations: observations.take().unwrap_or_default() };
        let may_have_more = custos_evidence::encoding::encoded_size(&batch.notes) >= NOTES_BYTES;
        link.send(&batch).await?;
        let reached: Cursor = link.receive(MAX_MESSAGE_BYTES, timing::WORK).await?;
        if !may_have_more || reached == from {
            return Ok(());
        }
    }
}

async fn run(
    node: Arc<Node>,
    collector: PublicKey,
    mut observations: broadcast::Receiver<Arc<Observation>>,
    mut news: watch::Receiver<()>,
) {
    let mut told_of_rewrite = None;
    while let Some(roster) = node.net.roster() {
        let period = roster.fleet.parameters(&node.id.name).period();
        // The audits of one round end close together, so a short wait gathers them into one batch.
        sleep((period / 10).min(Duration::from_secs(1))).await;
        news.mark_unchanged();
        // Holders of release 0.1 sign no receipt for this block alone, so its header might reach no collector.
        let rewrite = node.logger.marks().borrow().last_rewrite.clone();
        let untold = rewrite.clone().filter(|_| rewrite != told_of_rewrite).map(Observation::Milestone);
        let batch = untold.into_iter().chain(drain(&mut observations)).collect();
        if let Err(error) = deliver(&node, &collector, batch).await {
            log::debug!("cannot reach a collector: {error:#}");
            sleep(period).await;
            // Old heads would pass for signs of life.
            observations = observations.resubscribe();
            continue;
        }
        told_of_rewrite = rewrite;
        // Even with nothing to say, a visit shows whether the collector has started over or has a newer roster.
        let _ = timeout(period * 3, news.changed()).await;
    }
}

fn drain(observations: &mut broadcast::Receiver<Arc<Observation>>) -> Vec<Observation> {
    let mut drained = Vec::new();
    while drained.len() < MAX_OBSERVATIONS {
        match observations.try_recv() {
            Ok(observation) => drained.push(Observation::clone(&observation)),
            Err(TryRecvError::Lagged(count)) => log::debug!("{count} observations were too late for a collector"),
            Err(_) => break,
        }
    }
    drained
}
