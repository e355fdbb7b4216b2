//! Reading the nodes' notes again, newest first, after the report or a part of it was lost.
//!
//! A node with more than one batch of notes goes on from its newest, and the collector asks for the earlier ones beside
//! that. The blocks from before go to history unjudged, so new ones have their alerts at once and memory stays small.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use custos_evidence::note::Cursor;
use custos_evidence::{Error, Fleet, NodeId, Span};
use serde::{Deserialize, Serialize};

use super::parts::{Condition, Part, Parts};
use crate::intake::STALL_LIMIT;
use crate::presence::Presence;
use crate::vetting::VettedBatch;
use crate::{Now, Report};

/// Few, so that new notes do not wait behind old ones.
const READS_AT_ONCE: usize = 2;
/// The last few nodes get as long again as the others took, and at least so many periods and the shutdown grace.
const PATIENCE_WITH_THE_LAST: u32 = 60;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Rebuild {
    /// The ledger began empty. Otherwise it knows the blocks already, but for damage.
    is_of_all: bool,
    /// The nodes whose earlier notes are still to be read, and before which. `None` until the newest have come, and for
    /// a node of release 0.1, which can only send the oldest first.
    unread: BTreeMap<NodeId, Option<Cursor>>,
    /// The logs for which it is known where the old blocks end.
    divided: BTreeSet<NodeId>,
}

#[derive(Default)]
pub(super) struct Readers {
    turns: VecDeque<NodeId>,
    running: BTreeSet<NodeId>,
    rests_until: BTreeMap<NodeId, Duration>,
    /// Since when its notes have named a node that the roster lacks.
    stalled_since: BTreeMap<NodeId, Duration>,
    /// The nodes that old blocks wait for, and since when they wait.
    awaited: usize,
    began: Option<Duration>,
    gives_up_at: Option<Duration>,
}

impl Readers {
    /// A node that never sends its notes, or never comes to their end, must not keep all old blocks from being judged.
    fn is_wait_over(&mut self, awaited: usize, nodes: usize, fleet: &Fleet, now: Duration) -> bool {
        let parameters = fleet.roster().parameters;
        let few = (parameters.replicas as usize).saturating_sub(1).max(nodes / 10).max(1).min(nodes / 2);
        let least = parameters.shutdown_grace().max(parameters.period() * PATIENCE_WITH_THE_LAST);
        let patience = (now - *self.began.get_or_insert(now)).max(least);
        self.gives_up_at = (awaited <= few).then(|| self.gives_up_at.unwrap_or(now + patience));
        let is_over = awaited == 0 || self.gives_up_at.is_some_and(|at| now >= at);
        if is_over {
            (self.began, self.gives_up_at) = (None, None);
        }
        is_over
    }
}

impl Rebuild {
    pub(super) fn of_all() -> Self {
        Self { is_of_all: true, ..Self::default() }
    }
}

impl Report {
    /// Nothing counts twice when it comes again.
    pub fn ask_for_all_notes_again(&mut self) {
        self.ledger.cursors.clear();
        self.ledger.history.rebuild.get_or_insert_default().unread.clear();
        self.fully_heard.clear();
    }

    /// How many nodes have old notes that the report does not reflect yet.
    pub fn nodes_still_to_read(&self) -> usize {
        self.ledger.history.rebuild.as_ref().map_or(0, |rebuild| rebuild.unread.len().max(self.rounds.readers.awaited))
    }

    /// The file of these blocks has lost entries.
    pub(super) fn rebuild_log(&mut self, origin: &NodeId, blocks: Span) {
        let history = &mut self.ledger.history;
        // Damage seldom comes alone, and the notes should be read only once for all of it.
        if history.logs.values().all(|past| past.parts.last_unread().is_none()) {
            history.logs.values_mut().flat_map(|past| &mut past.parts.0).for_each(|part| part.is_stale = true);
        }
        if let Some(past) = history.logs.get_mut(origin) {
            past.parts.replace(Parts(vec![Part { is_stale: true, ..Part::new(blocks, Condition::UNREAD) }]));
        }
        self.ask_for_all_notes_again();
    }

    /// Call it for each batch that begins where the collector stands.
    pub(crate) fn follow_backlog(&mut self, sender: &NodeId, batch: &VettedBatch) {
        let Some(Rebuild { unread, .. }) = &mut self.ledger.history.rebuild else { return };
        if batch.is_last && unread.get(sender) == Some(&None) {
            unread.remove(sender);
        } else if !batch.is_last && batch.from == Cursor::default() {
            unread.entry(sender.clone()).or_default();
        }
    }

    pub(super) fn review_rebuild(&mut self, presence: &Presence, fleet: &Fleet, now: Duration) {
        let Some(rebuild) = &mut self.ledger.history.rebuild else { return };
        rebuild.unread.retain(|node, _| fleet.active(node).is_some());
        let readers = &mut self.rounds.readers;
        let queued = BTreeSet::from_iter(readers.turns.iter().chain(&readers.running).cloned());
        readers.turns.extend(rebuild.unread.keys().filter(|node| !queued.contains(node)).cloned());

        let is_read = |node: &NodeId| self.fully_heard.contains_key(&node.name) && !rebuild.unread.contains_key(node);
        let awaited = Vec::from_iter(presence.counted.iter().chain(&presence.leaving).filter(|node| !is_read(node)));
        let logs = &mut self.ledger.history.logs;
        let is_any_unread = logs.values().any(|past| past.parts.last_unread().is_some());
        readers.awaited = if is_any_unread { awaited.len() } else { 0 };
        if readers.is_wait_over(awaited.len(), presence.counted.len(), fleet, now) {
            for node in awaited.iter().filter(|_| is_any_unread) {
                tracing::warn!("{node} does not send all its old notes; the report goes on without them");
            }
            if is_any_unread {
                tracing::info!("the nodes' old notes have been read into the report");
            }
            logs.values_mut().flat_map(|past| &mut past.parts.0).for_each(|part| part.condition.is_unread = false);
            // A node that is away has its turn when it is back.
            rebuild.is_of_all &= presence.counted.is_empty();
            self.ledger.history.rebuild.take_if(|rebuild| rebuild.unread.is_empty() && !rebuild.is_of_all);
        } else if rebuild.is_of_all && !rebuild.unread.is_empty() {
            self.divide_logs(presence, fleet);
        }
    }

    /// A block is old if its origin counted it as replicated when the collector first heard from it.
    fn divide_logs(&mut self, presence: &Presence, fleet: &Fleet) {
        let Some(Rebuild { divided, .. }) = &mut self.ledger.history.rebuild else { return };
        let mut old = Vec::new();
        for (origin, log) in
            self.ledger.logs.iter().filter(|(origin, _)| fleet.node(&origin.name).is_some_and(|it| it.role.logs()))
        {
            if !divided.contains(origin) {
                old.push((origin.clone(), if log.has_had_a_head() { log.watermark() } else { log.end(origin, fleet) }));
                divided.extend(log.has_had_a_head().then(|| origin.clone()));
            }
        }
        for (origin, last) in old {
            self.archive(&origin, last, false, &mut { usize::MAX }, presence, fleet);
        }
    }

    pub(super) fn next_earlier_notes(&mut self, now: Duration) -> Vec<(NodeId, Option<Cursor>)> {
        let (history, readers) = (&self.ledger.history, &mut self.rounds.readers);
        let mut reads = Vec::new();
        while readers.running.len() < READS_AT_ONCE
            && history.has_room()
            && let Some(node) = readers.turns.pop_front()
        {
            let before = history.rebuild.as_ref().and_then(|rebuild| rebuild.unread.get(&node));
            if let Some(before) = before.filter(|_| readers.rests_until.get(&node).is_none_or(|until| now >= *until)) {
                readers.running.insert(node.clone());
                reads.push((node, *before));
            }
        }
        reads
    }

    /// `batch` is `None` if the node did not answer. Its cursors are those at its first note and at its last.
    pub(crate) fn handle_earlier_notes(
        &mut self,
        sender: &NodeId,
        before: Option<Cursor>,
        batch: Option<VettedBatch>,
        fleet: &Fleet,
        now: Now,
    ) {
        self.rounds.readers.running.remove(sender);
        let rests_until = now.monotonic + fleet.parameters(&sender.name).period();
        let Some(batch) = batch else {
            self.rounds.readers.rests_until.insert(sender.clone(), rests_until);
            return;
        };
        let rebuild = self.ledger.history.rebuild.as_mut();
        let Some(unread) = rebuild.map(|it| &mut it.unread).filter(|it| it.get(sender) == Some(&before)) else {
            return;
        };
        // One that does not go backwards would keep the rebuild from ever ending.
        if batch.notes.is_empty() || before.is_some_and(|before| batch.from.0 >= before.0) {
            unread.remove(sender);
            return;
        }
        let refused = self.take_notes(sender, batch.notes, fleet, now);
        let readers = &mut self.rounds.readers;
        // The sender may have a newer roster. These notes are asked for again, by which time this one has it too.
        if refused.iter().any(|error| matches!(error, Error::UnknownNode(_)))
            && now.monotonic < *readers.stalled_since.entry(sender.clone()).or_insert(now.monotonic) + STALL_LIMIT
        {
            readers.rests_until.insert(sender.clone(), rests_until);
            return;
        }
        readers.turns.push_back(sender.clone());
        self.ledger.history.rebuild.get_or_insert_default().unread.insert(sender.clone(), Some(batch.from));
        if before.is_none() {
            self.ledger.cursors.insert(sender.clone(), batch.to);
        }
    }
}
