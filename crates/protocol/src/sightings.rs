use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use custos_evidence::NodeId;
use custos_evidence::audit::Sighting;
use custos_evidence::finding::Finding;
use custos_evidence::header::Flags;

/// A node that keeps misbehaving cannot fill its auditors' disks with the proof.
const MAX_INCIDENTS_PER_NODE: usize = 64;

/// The highest header known of each node. This memory is what makes the mesh a rollback counter.
#[derive(Debug, Default)]
pub struct Sightings {
    highest: BTreeMap<NodeId, (Sighting, Duration)>,
    incidents: BTreeMap<NodeId, BTreeSet<Incident>>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Incident {
    /// Between these two boots.
    Fork([[u8; 16]; 2]),
    BadBlock(u64),
}

impl Sightings {
    pub fn highest(&self, node: &NodeId) -> Option<&Sighting> {
        self.highest.get(node).map(|(sighting, _)| sighting)
    }

    /// Takes a verified sighting, and gives the proof if it conflicts with the highest so far.
    pub fn observe(&mut self, sighting: Sighting, now: Duration) -> Option<Finding> {
        let header = sighting.unchecked();
        let known = self.highest(&header.node);
        let conflict = known.filter(|known| known.unchecked().conflicts_with(header));
        let finding = conflict.map(|known| Finding::Conflict(known.clone(), sighting.clone()));
        // After a fork it follows the branch seen last, so that a second rollback on that branch shows too.
        if finding.is_some() || known.is_none_or(|known| known.unchecked().number < header.number) {
            self.highest.insert(header.node.clone(), (sighting, now));
        } else if let Some((known, _)) = self.highest.get_mut(&header.node).filter(|(known, _)| sighting.renews(known))
        {
            // It shows a reader how long the node was quiet. The time stays, or a stop's grace would never end.
            *known = sighting;
        }
        finding
    }

    /// Whether the node's last word was a signed stop, less than `grace` ago.
    pub fn is_excused(&self, node: &NodeId, grace: Duration, now: Duration) -> bool {
        let stop = self.highest.get(node).filter(|(sighting, _)| sighting.unchecked().flags.has(Flags::STOP));
        stop.is_some_and(|(_, seen)| now < *seen + grace)
    }

    /// Whether this finding is worth storing. The same fork or bad block shows again in every later audit.
    pub fn is_news(&self, finding: &Finding) -> bool {
        let Some(incident) = Incident::of(finding) else { return true };
        let known = self.incidents.get(finding.accused());
        known.is_none_or(|known| known.len() < MAX_INCIDENTS_PER_NODE && !known.contains(&incident))
    }

    pub fn mark_stored(&mut self, finding: &Finding) {
        self.incidents.entry(finding.accused().clone()).or_default().extend(Incident::of(finding));
    }
}

impl Incident {
    fn of(finding: &Finding) -> Option<Self> {
        match finding {
            Finding::BadBlock { number, .. } => Some(Self::BadBlock(*number)),
            _ => finding.forked_boots().map(Self::Fork),
        }
    }
}
