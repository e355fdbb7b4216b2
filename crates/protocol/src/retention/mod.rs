//! Deleting what has had its time: replicas that have expired, and the oldest of the node's own copy.

mod archived;
mod clocks;
mod expiry;
mod housekeeping;
mod trimming;

pub use archived::{Archived, Extent, MAX_ARCHIVED_BYTES};
pub(crate) use archived::{ArchiversWord, take_archived};
pub use clocks::Clocks;
use custos_evidence::Fleet;
pub use housekeeping::SEGMENTS_PER_TERM;
pub(crate) use housekeeping::keep_house;

use crate::machine::{Peer, Then};
use crate::node::{Context, Node, Step};

/// Beside the collectors, so many nodes are asked for a newer roster.
const NODES_ASKED: usize = 6;

/// Whom a member asks whether its roster is the newest.
pub fn asked_for_the_roster(fleet: &Fleet) -> impl Iterator<Item = Peer> {
    // Ephemeral hosts may be gone by now, and keep no records.
    let nodes = || fleet.active_nodes().filter(|node| !fleet.is_ephemeral(&node.name));
    let step = nodes().count().div_ceil(NODES_ASKED).max(1);
    fleet.active_collectors().map(Peer::from).chain(nodes().step_by(step).map(Peer::from))
}

/// A hold may have been placed while this node was away, so the fleet is asked before anything is deleted. `then`
/// learns whether the roster that the deletion was planned under is still the newest.
fn confirm_roster(cx: &mut Context<'_>, planned_under: &Fleet, then: impl Then<Node, bool>) -> Step {
    let revision = planned_under.revision();
    cx.catch_up(move |cx| {
        let is_current = cx.state.roster.as_ref().is_some_and(|roster| roster.fleet.revision() == revision);
        then(cx, is_current)
    })
}
