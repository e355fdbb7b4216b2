//! A courier for each collector carries the node's notes and observations there.
//!
//! The collector says how far it has read this node's notes, and the node sends what follows. So a collector that was
//! down catches up, and one that lost its report gets everything again.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use custos_evidence::encoding::encoded_size;
use custos_evidence::header::SignedHeader;
use custos_evidence::note::Cursor;
use custos_evidence::{Fleet, PublicKey};

use crate::machine::Next;
use crate::node::{Context, Node, Step};
use crate::timing;
use crate::wire::{MAX_OBSERVATIONS, NoteBatch, Observation, Request};

const CONNECT_WAIT: Duration = Duration::from_secs(5);

/// One for each collector that has a courier.
#[derive(Default)]
pub(crate) struct Outboxes(BTreeMap<PublicKey, Outbox>);

#[derive(Default)]
struct Outbox {
    /// The latest ones. They are not worth keeping for a collector that is down.
    observations: VecDeque<Arc<Observation>>,
    has_news: bool,
}

impl Outboxes {
    pub(crate) fn observe(&mut self, observation: Observation) {
        let observation = Arc::new(observation);
        for outbox in self.0.values_mut() {
            if outbox.observations.len() == MAX_OBSERVATIONS {
                outbox.observations.pop_front();
            }
            outbox.observations.push_back(Arc::clone(&observation));
        }
        self.announce_notes();
    }

    pub(crate) fn announce_notes(&mut self) {
        self.0.values_mut().for_each(|outbox| outbox.has_news = true);
    }

    fn empty(&mut self, collector: PublicKey) -> impl Iterator<Item = Observation> + use<> {
        std::mem::take(self.0.entry(collector).or_default()).observations.into_iter().map(Arc::unwrap_or_clone)
    }
}

/// Starts a courier for each collector that has none.
pub(crate) fn start_couriers(cx: &mut Context<'_>, fleet: &Fleet) {
    for collector in fleet.active_collectors().map(|party| party.key) {
        if let Entry::Vacant(outbox) = cx.state.outboxes.0.entry(collector) {
            outbox.insert(Outbox::default());
            cx.start("a courier", move |cx| Courier { collector, told_of_rewrite: None }.gather(cx));
        }
    }
}

struct Courier {
    collector: PublicKey,
    told_of_rewrite: Option<SignedHeader>,
}

impl Courier {
    fn gather(self, cx: &mut Context<'_>) -> Step {
        let is_wanted = |fleet: &Fleet| fleet.active_collectors().any(|party| party.key == self.collector);
        let Some(roster) = cx.state.enrolled().filter(|roster| is_wanted(&roster.fleet)) else {
            cx.state.outboxes.0.remove(&self.collector);
            return Next::end();
        };
        let period = roster.fleet.parameters(&cx.state.id.name).period();
        // The audits of one round end close together, so a short wait gathers them into one batch.
        cx.sleep((period / 10).min(Duration::from_secs(1)), move |cx| self.on_gathered(cx, period))
    }

    fn on_gathered(self, cx: &mut Context<'_>, period: Duration) -> Step {
        let collector = self.collector;
        // Holders of release 0.1 sign no receipt for this block alone, so its header might reach no collector.
        let rewrite = cx.state.log.last_rewrite.clone();
        let untold = rewrite.clone().filter(|_| rewrite != self.told_of_rewrite).map(Observation::Milestone);
        let observations = untold.into_iter().chain(cx.state.outboxes.empty(collector)).collect();
        cx.call(
            "a visit to a collector",
            move |cx| deliver(cx, collector, observations),
            move |cx, delivered: Result<()>| match delivered {
                Ok(()) => Self { told_of_rewrite: rewrite, ..self }.on_delivered(cx, period),
                Err(_) => self.on_failed(cx, period),
            },
        )
    }

    fn on_delivered(self, cx: &mut Context<'_>, period: Duration) -> Step {
        cx.state.last_visit = Some(cx.now.monotonic);
        let collector = self.collector;
        let has_news = move |node: &Node| node.outboxes.0.get(&collector).is_some_and(|outbox| outbox.has_news);
        // Even with nothing to say, a visit shows whether the collector has started over or has a newer roster.
        cx.wait_until(has_news, Some(period * 3), |cx, _| self.gather(cx))
    }

    fn on_failed(self, cx: &mut Context<'_>, period: Duration) -> Step {
        cx.sleep(period, |cx| {
            // Old heads would pass for signs of life.
            drop(cx.state.outboxes.empty(self.collector));
            self.gather(cx)
        })
    }
}

/// An exchange that sends the observations, and all notes that the collector lacks.
pub(crate) fn deliver(cx: &mut Context<'_>, collector: PublicKey, observations: Vec<Observation>) -> Step {
    let roster = cx.state.require_enrolled()?;
    let party = roster.fleet.active_collectors().find(|party| party.key == collector).context("it was revoked")?;
    let batch_bytes = cx.limits().notes_bytes;
    cx.ask(party.into(), Request::Notes, CONNECT_WAIT, move |cx, cursor| {
        let from: Cursor = cursor?;
        cx.job(
            move |work| work.host.replicas().notes_after(from, batch_bytes),
            move |cx, (notes, to)| send_batch(cx, collector, &NoteBatch { from, to, notes, observations }),
        )
    })
}

fn send_batch(cx: &mut Context<'_>, collector: PublicKey, batch: &NoteBatch) -> Step {
    let from = batch.from;
    let may_have_more = encoded_size(&batch.notes) >= cx.limits().notes_bytes;
    cx.send(batch);
    cx.receive(timing::WORK, move |cx, reached: Cursor| {
        if !may_have_more || reached == from {
            return Next::end();
        }
        cx.exercised("further batch of notes");
        deliver(cx, collector, Vec::new())
    })
}
