//! What every job of a node can do, and what the machine learns from it afterwards.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use custos_evidence::block_key::ChainCache;
use custos_evidence::finding::Finding;
use custos_evidence::note::Note;
use custos_evidence::{Fleet, Name, NodeId, SignedRoster};

use crate::audit::{Incident, Incidents};
use crate::node::{Context, Node, Work};
use crate::replication::Storage;
use crate::wire::NoRoom;

/// A job runs beside the machine, so it gets a copy of what it must know, and notes what it did.
pub struct Brief {
    pub(crate) me: NodeId,
    /// The last durable block when the job was started.
    pub(crate) head: u64,
    roster: Option<Arc<SignedRoster>>,
    storage: Storage,
    incidents: Arc<Incidents>,
    outcomes: Vec<Outcome>,
}

enum Outcome {
    NoteKept,
    IncidentKept(NodeId, Incident),
    /// With the error, if the write to the replicas failed.
    Write(Option<String>),
    Room(Name, Result<(), NoRoom>),
    Exercised(&'static str),
}

impl Brief {
    pub(crate) fn of(node: &Node) -> Self {
        Self {
            me: node.id.clone(),
            head: node.log.head(),
            roster: node.roster.clone(),
            storage: node.room.storage(),
            incidents: Arc::clone(&node.incidents),
            outcomes: Vec::new(),
        }
    }

    pub(crate) fn report_to(self, cx: &mut Context<'_>) {
        // Or the next change would copy the incidents.
        drop(self.incidents);
        for outcome in self.outcomes {
            match outcome {
                Outcome::NoteKept => cx.state.outboxes.announce_notes(),
                Outcome::IncidentKept(node, incident) => Arc::make_mut(&mut cx.state.incidents).add(node, incident),
                Outcome::Write(error) => note_write(cx.state, error),
                Outcome::Room(origin, room) => {
                    if let Err(why) = room {
                        cx.exercised(if why == NoRoom::OverQuota { "quota" } else { "reserve" });
                    }
                    cx.state.room.note(origin, room);
                }
                Outcome::Exercised(rule) => cx.exercised(rule),
            }
        }
    }
}

/// Logs only when the result differs from the last.
fn note_write(node: &mut Node, error: Option<String>) {
    match (&node.replica_error, &error) {
        (None, Some(error)) => tracing::warn!("cannot keep replicas: {error}"),
        (Some(_), None) => tracing::info!("keeping replicas again"),
        _ => {}
    }
    node.replica_error = error;
}

impl Work<'_> {
    pub(crate) fn fleet(&self) -> Result<&Fleet> {
        Ok(&self.brief.roster.as_ref().context("this node has no roster")?.fleet)
    }

    pub(crate) fn exercised(&mut self, rule: &'static str) {
        self.brief.outcomes.push(Outcome::Exercised(rule));
    }

    pub(crate) fn room_for(&self, origin: &NodeId) -> Result<Result<(), NoRoom>> {
        self.brief.storage.room_on(self.host.replicas(), &origin.name)
    }

    /// Whether this node takes more of a peer's blocks. A holder without room declines, and never evicts.
    pub(crate) fn has_room_for(&mut self, origin: &NodeId) -> Result<bool> {
        let room = self.room_for(origin)?;
        self.brief.outcomes.push(Outcome::Room(origin.name.clone(), room));
        Ok(room.is_ok())
    }

    /// Stores the proof, unless one of the same incident is stored already.
    pub(crate) fn keep_finding(&mut self, finding: Finding) -> Result<()> {
        if !self.brief.incidents.is_news(&finding) {
            return Ok(());
        }
        if let Ok(proven) = finding.verify(self.fleet()?, &mut ChainCache::default()) {
            tracing::warn!("{}: {} in block {}: {}", proven.node, proven.kind.name(), proven.blocks, proven.detail);
        }
        let accused = finding.accused().clone();
        let incident = Incident::of(&finding);
        self.keep_note(&Note::Finding(finding))?;
        if let Some(incident) = incident {
            Arc::make_mut(&mut self.brief.incidents).add(accused.clone(), incident);
            self.brief.outcomes.push(Outcome::IncidentKept(accused, incident));
        }
        Ok(())
    }

    /// The note is durable when this returns, and goes to the collectors soon.
    pub(crate) fn keep_note(&mut self, note: &Note) -> Result<()> {
        self.keep_notes(std::slice::from_ref(note))
    }

    pub(crate) fn keep_notes(&mut self, notes: &[Note]) -> Result<()> {
        if notes.is_empty() {
            return Ok(());
        }
        self.watch_write(self.host.replicas().put_notes(notes))?;
        self.brief.outcomes.push(Outcome::NoteKept);
        Ok(())
    }

    /// Passes on the result of a write to the replicas, which the node's status shows.
    pub(crate) fn watch_write(&mut self, written: Result<()>) -> Result<()> {
        self.brief.outcomes.push(Outcome::Write(written.as_ref().err().map(|error| format!("{error:#}"))));
        written
    }
}
