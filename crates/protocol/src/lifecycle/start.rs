//! From a start until the node takes part in the mesh. It seals records all the while.

use custos_evidence::Fleet;
use custos_evidence::finding::Finding;
use custos_evidence::header::{Flags, SignedHeader};
use custos_evidence::note::Note;

use super::{Phase, leave};
use crate::machine::Next;
use crate::node::{Context, Node, Step};
use crate::wire::{Gossip, Observation};
use crate::{lots, notes, retention};

pub struct Start {
    pub boot: u64,
    /// The start block's. It may not be durable yet, and must not leave the host before it is.
    pub header: SignedHeader,
}

pub(crate) fn start_what_is_due(cx: &mut Context<'_>) {
    let node = &mut *cx.state;
    let is_start_durable = node.log.head() >= node.lifecycle.start.header.unchecked().number;
    // The start block takes milliseconds. On a full disk, auditing begins without it.
    let is_ready = node.lifecycle.has_tried_index && (is_start_durable || node.log.trouble.is_some());
    match node.lifecycle.phase {
        Phase::New => {
            node.lifecycle.phase = Phase::Starting;
            cx.start("opening the index", open_index);
        }
        Phase::Starting if is_ready => node.lifecycle.phase = Phase::Running,
        _ => {}
    }
    leave::start_if_asked(cx);

    // Until peers hear of the start, the last stop excuses this node's silence. So they hear of it only now.
    let Some(roster) = cx.state.enrolled().filter(|_| cx.state.lifecycle.takes_part()) else { return };
    if !std::mem::replace(&mut cx.state.lifecycle.has_explained_fleet, true) {
        explain_fleet(cx.state, &roster.fleet);
    }
    if is_start_durable && !std::mem::replace(&mut cx.state.lifecycle.has_announced_start, true) {
        notes::start_couriers(cx, &roster.fleet);
        announce_start(cx);
    }
}

fn open_index(cx: &mut Context<'_>) -> Step {
    cx.try_job(
        |work| work.host.open_index(),
        |cx, opened| {
            if let Err(error) = opened {
                tracing::warn!("cannot open the index, and will keep trying: {error:#}");
            }
            cx.state.lifecycle.has_tried_index = true;
            cx.start("noting drops", |cx| note_drops(cx, None));
            cx.start("housekeeping", retention::keep_house);
            lots::start(cx);
            Next::end()
        },
    )
}

fn explain_fleet(node: &Node, fleet: &Fleet) {
    let nodes = |count: usize| format!("{count} node{}", if count == 1 { "" } else { "s" });
    let wanted = fleet.parameters(&node.id.name).replicas;
    let possible = fleet.replicas_for(&node.id.name);
    tracing::info!("enrolled in a fleet of {}", nodes(fleet.active_nodes().count()));
    if possible < wanted as usize {
        tracing::warn!("r is {wanted}, but only {} can audit this node", nodes(possible));
    }
}

fn announce_start(cx: &mut Context<'_>) {
    let header = cx.state.lifecycle.start.header.clone();
    cx.publish(Gossip::Milestone(header.clone()));
    cx.state.outboxes.observe(Observation::Milestone(header.clone()));
    if header.unchecked().flags.has(Flags::UNCLEAN) {
        let note = Note::Finding(Finding::UncleanStart(header));
        cx.start("noting an unclean start", |cx| cx.job(move |work| work.keep_note(&note), |_, ()| Next::end()));
    }
}

/// Auditors report a drop when they get its block. This is for a node whose blocks wait, or that has no auditor.
fn note_drops(cx: &mut Context<'_>, noted: Option<u64>) -> Step {
    let last_drop = |node: &Node| node.log.last_drop.as_ref().map(|header| header.unchecked().number);
    cx.wait_until(
        move |node| last_drop(node) != noted,
        None,
        move |cx, _| {
            let noted = last_drop(cx.state);
            let note = cx.state.log.last_drop.clone().map(|header| Note::Finding(Finding::Dropped(header)));
            // The status shows a write that fails.
            cx.try_job(
                move |work| note.iter().try_for_each(|note| work.keep_note(note)),
                move |cx, _| note_drops(cx, noted),
            )
        },
    )
}
