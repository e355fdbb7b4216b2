//! Who is there, at one moment: whose copies count, and who can be asked to take more.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use custos_evidence::{Fleet, Name, NodeId};

use crate::Report;

#[derive(Default)]
pub(crate) struct Presence {
    /// Auditors whose copies count. One that was down only for a while is among them.
    pub(crate) counted: BTreeSet<NodeId>,
    pub(crate) reachable: BTreeSet<NodeId>,
    pub(crate) leaving: BTreeSet<NodeId>,
    /// Auditors that an origin may skip. Only the collector's own findings and their own word put them here, because
    /// colluders can have any node accused.
    pub(crate) excused: BTreeSet<NodeId>,
    /// Auditors within the grace of a clean stop.
    pub(crate) stopped: BTreeSet<NodeId>,
    /// Auditors that are up, and whose copies no reader could get.
    pub(crate) undialable: BTreeSet<NodeId>,
    /// Those for which [`Presence::takes_copies`] holds.
    pub(crate) takers: Vec<NodeId>,
    /// How many of the counted each site has.
    sites: BTreeMap<Option<Name>, usize>,
}

impl Presence {
    pub(crate) fn wanted(&self, origin: &NodeId, fleet: &Fleet) -> usize {
        let others = self.counted.len() - usize::from(self.counts(&origin.name, fleet));
        // With nobody to hold a block it is still short, so that its last holder cannot leave.
        fleet.replicas_for(&origin.name).min(others).max(1)
    }

    pub(crate) fn wanted_sites(&self, origin: &NodeId, fleet: &Fleet) -> usize {
        let is_alone =
            self.counts(&origin.name, fleet) && self.sites.get(&fleet.site_of(&origin.name).cloned()) == Some(&1);
        (fleet.min_sites() as usize).min(self.sites.len() - usize::from(is_alone))
    }

    /// The copies and sites that the terms ask of this log, and those that can be had.
    pub(crate) fn demands(&self, origin: &NodeId, fleet: &Fleet) -> [usize; 4] {
        let (copies, sites) = (fleet.replicas_for(&origin.name), fleet.sites_for(&origin.name));
        [copies, sites, self.wanted(origin, fleet), self.wanted_sites(origin, fleet)]
    }

    pub(crate) fn takes_copies(&self, node: &NodeId) -> bool {
        self.counted.contains(node) && self.reachable.contains(node) && !self.excused.contains(node)
    }

    fn counts(&self, name: &Name, fleet: &Fleet) -> bool {
        fleet.node(name).is_some_and(|node| self.counted.contains(&node.id()))
    }
}

impl Report {
    pub(crate) fn presence(&mut self, fleet: &Fleet, now: Duration) -> Presence {
        let mut presence = Presence { leaving: self.repairs.leaving(now), ..Presence::default() };
        for node in fleet.active_nodes() {
            let (id, parameters) = (node.id(), fleet.parameters(&node.name));
            let liveness = self.liveness.get(&id);
            if liveness.is_some_and(|liveness| liveness.is_reachable()) {
                presence.reachable.insert(id.clone());
            }
            if !node.role.audits() {
                continue;
            }
            let is_stopped = liveness.is_some_and(|liveness| liveness.is_stopped(&parameters, now));
            if is_stopped {
                presence.stopped.insert(id.clone());
            }
            let is_out = presence.leaving.contains(&id) || self.reach.undialable().contains(&id);
            if is_out || is_stopped || liveness.is_some_and(|it| it.is_found_down()) || self.reach.declines(&id) {
                presence.excused.insert(id.clone());
            }
            if !is_out && !liveness.is_some_and(|liveness| liveness.is_gone(&parameters, now)) {
                *presence.sites.entry(fleet.site_of(&node.name).cloned()).or_default() += 1;
                presence.counted.insert(id);
            }
        }
        presence.undialable.clone_from(self.reach.undialable());
        presence.takers = presence.counted.iter().filter(|node| presence.takes_copies(node)).cloned().collect();
        self.repairs.follow(&presence);
        presence
    }
}
