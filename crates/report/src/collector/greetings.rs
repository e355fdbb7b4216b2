//! Which members can follow lots, and from which block each log could begin them.

use std::collections::BTreeMap;

use custos_evidence::terms::Placement;
use custos_evidence::{Name, NodeId};
use custos_protocol::lots::greet;
use serde::{Deserialize, Serialize};

use super::{Collector, Context, Step};

pub(super) struct Greeting {
    /// A node keeps its transport key when it recovers, perhaps with another release.
    pub(super) node: Option<NodeId>,
    pub(super) head: u64,
}

/// Of the members that do not draw lots yet.
#[derive(Default, Serialize, Deserialize)]
pub struct Readiness {
    pub beginnings: Vec<(NodeId, u64)>,
    /// They run release 0.1, or have not been heard from.
    pub unable: Vec<Name>,
}

impl Collector {
    pub fn readiness(&self) -> Readiness {
        let fleet = &self.roster.fleet;
        let mut beginnings = BTreeMap::new();
        let mut unable = Vec::new();
        for node in fleet.active_nodes().filter(|node| fleet.lots_begin(&node.id()).is_none()) {
            match self.greetings.get(&node.transport_key).filter(|greeting| greeting.node == Some(node.id())) {
                Some(greeting) => {
                    beginnings
                        .insert(node.id(), greeting.head.max(self.report.glance(node, fleet).blocks).saturating_add(1));
                }
                None => unable.push(node.name.clone()),
            }
        }
        // Where lots are the rule already, no other collector can have been enrolled.
        let others = fleet.active_collectors().filter(|party| party.key != self.key.public() && !self.is_by_lot());
        unable.extend(others.filter(|party| !self.greetings.contains_key(&party.key)).map(|party| party.name.clone()));
        Readiness { beginnings: beginnings.into_iter().collect(), unable }
    }

    fn is_by_lot(&self) -> bool {
        self.roster.fleet.terms().is_some_and(|terms| terms.placement == Placement::Lot)
    }
}

pub(super) fn keep_greeting(cx: &mut Context<'_>) -> Step {
    cx.wait_until(
        |collector| !collector.is_by_lot(),
        None,
        |cx, _| {
            let roster = cx.state.roster();
            let pause = greet(cx, &roster.fleet, Some(cx.state.key.public()), 0);
            cx.sleep(pause, keep_greeting)
        },
    )
}
