//! Alerts: one for each incident, however many auditors see it.

use std::collections::BTreeMap;

use custos_evidence::encoding::Version;
use custos_evidence::finding::{Kind, Proven};
use custos_evidence::{Name, NodeId, Span, Timestamp};
use serde::{Deserialize, Serialize};

/// The oldest closed alerts are forgotten beyond this. Open ones never are.
const MAX_ALERTS: usize = 100_000;
const MAX_INCIDENTS_PER_NODE: usize = 4096;
const MAX_RANGES: usize = 64;
const MAX_REPORTERS: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AlertKind {
    Tampered,
    Missing,
    Fork,
    Unresponsive,
    UncleanRestart,
    ReplicaLost,
    UnderReplicated,
    RecordsDropped,
    SourceRewritten,
    Unreachable,
    Unreadable,
    SourceFailing,
    InvariantBroken,
}

impl AlertKind {
    pub const ALL: [Self; 13] = [
        Self::Tampered,
        Self::Missing,
        Self::Fork,
        Self::Unresponsive,
        Self::UncleanRestart,
        Self::ReplicaLost,
        Self::UnderReplicated,
        Self::RecordsDropped,
        Self::SourceRewritten,
        Self::Unreachable,
        Self::Unreadable,
        Self::SourceFailing,
        Self::InvariantBroken,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Tampered => "tampered",
            Self::Missing => "missing",
            Self::Fork => "fork",
            Self::Unresponsive => "unresponsive",
            Self::UncleanRestart => "unclean-restart",
            Self::ReplicaLost => "replica-lost",
            Self::UnderReplicated => "under-replicated",
            Self::RecordsDropped => "records-dropped",
            Self::SourceRewritten => "source-rewritten",
            Self::Unreachable => "unreachable",
            Self::Unreadable => "unreadable",
            Self::SourceFailing => "source-failing",
            Self::InvariantBroken => "invariant-broken",
        }
    }

    /// Whether a log has been changed or has lost blocks, or a service its data, which may be an intruder's work.
    pub fn is_grave(self) -> bool {
        matches!(
            self,
            Self::Tampered
                | Self::Missing
                | Self::Fork
                | Self::SourceRewritten
                | Self::Unreadable
                | Self::InvariantBroken
        )
    }

    pub fn severity(self) -> &'static str {
        if self.is_grave() { "critical" } else { "warning" }
    }
}

impl From<Kind> for AlertKind {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::Tampered => Self::Tampered,
            Kind::Missing => Self::Missing,
            Kind::Fork => Self::Fork,
            Kind::UncleanRestart => Self::UncleanRestart,
            Kind::RecordsDropped => Self::RecordsDropped,
            Kind::SourceRewritten => Self::SourceRewritten,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum AlertState {
    Open,
    /// Its cause ended.
    Resolved(Timestamp),
    Acknowledged(Timestamp),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alert {
    pub id: u64,
    pub kind: AlertKind,
    pub node: NodeId,
    /// Sorted, and never touching.
    pub blocks: Vec<Span>,
    pub detail: String,
    pub reporters: Vec<Name>,
    pub raised: Timestamp,
    pub state: AlertState,
}

/// What makes two findings the same thing seen twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Incident {
    Blocks(Kind, Span),
    /// Between these two boots.
    Fork([[u8; 16]; 2]),
    /// By a reader's word.
    Unreadable(Span),
    /// By a gateway's word, in this block.
    Violation(u64),
}

impl Incident {
    pub(crate) fn kind(self) -> AlertKind {
        match self {
            Self::Blocks(kind, _) => kind.into(),
            Self::Fork(_) => AlertKind::Fork,
            Self::Unreadable(_) => AlertKind::Unreadable,
            Self::Violation(_) => AlertKind::InvariantBroken,
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Alerts {
    version: Version<1>,
    by_id: BTreeMap<u64, Alert>,
    /// The alert of each proven incident, so that a repeat opens nothing while that alert is kept, even a closed one.
    incidents: BTreeMap<NodeId, BTreeMap<Incident, u64>>,
    /// The latest alert of each kind for something that happened. While it is open, more of the same joins it.
    events: BTreeMap<(NodeId, AlertKind), u64>,
    /// The alert for each condition that holds now. An acknowledged one stays here until the condition ends.
    conditions: BTreeMap<(NodeId, AlertKind), u64>,
    #[serde(skip)]
    /// Each alert that was raised or closed, and the state that it came to.
    changed: Vec<(u64, AlertState)>,
    #[serde(skip)]
    is_unsaved: bool,
}

impl Alerts {
    /// Oldest first.
    pub fn all(&self) -> impl Iterator<Item = &Alert> {
        self.by_id.values()
    }

    pub fn get(&self, id: u64) -> Option<&Alert> {
        self.by_id.get(&id)
    }

    /// The conditions of `node` that hold now, acknowledged or not.
    pub fn conditions_of(&self, node: &NodeId) -> Vec<AlertKind> {
        let from_its_first = self.conditions.range((node.clone(), AlertKind::Tampered)..);
        from_its_first.take_while(|((other, _), _)| other == node).map(|((_, kind), _)| *kind).collect()
    }

    /// Closes all of them, or none and gives the id that does not exist. One that is already closed stays as it is.
    pub fn acknowledge(&mut self, ids: &[u64], now: Timestamp) -> Result<(), u64> {
        if let Some(unknown) = ids.iter().find(|id| !self.by_id.contains_key(id)) {
            return Err(*unknown);
        }
        ids.iter().for_each(|id| self.close(*id, AlertState::Acknowledged(now)));
        Ok(())
    }

    /// The alerts that were raised or closed since the last call.
    pub fn take_news(&mut self) -> Vec<Alert> {
        let changed = std::mem::take(&mut self.changed).into_iter();
        changed.filter_map(|(id, state)| Some(Alert { state, ..self.by_id.get(&id)?.clone() })).collect()
    }

    /// Whether anything changed since the last call.
    pub fn take_unsaved(&mut self) -> bool {
        std::mem::take(&mut self.is_unsaved)
    }

    pub(crate) fn raise_incident(
        &mut self,
        incident: Incident,
        proven: Proven,
        reporter: Option<&Name>,
        now: Timestamp,
    ) {
        self.raise_once(incident, proven.node, proven.blocks, proven.detail, reporter, now);
    }

    pub(crate) fn raise_once(
        &mut self,
        incident: Incident,
        node: NodeId,
        blocks: Span,
        detail: String,
        reporter: Option<&Name>,
        now: Timestamp,
    ) {
        let kind = incident.kind();
        let known = self.incidents.get(&node).and_then(|known| known.get(&incident)).copied();
        let id = known.unwrap_or_else(|| match kind {
            // Each crash is an incident of its own.
            AlertKind::UncleanRestart => self.open(&node, kind, detail, now),
            _ => self.open_or_join(&node, kind, detail, now),
        });
        if known.is_none() {
            let incidents = self.incidents.entry(node).or_default();
            if incidents.len() >= MAX_INCIDENTS_PER_NODE {
                // A long run of drops must not push out what is known of tampering.
                let oldest = incidents.keys().find(|old| old.kind() == kind).or(incidents.keys().next()).copied();
                oldest.map(|oldest| incidents.remove(&oldest));
            }
            incidents.insert(incident, id);
            self.is_unsaved = true;
        }
        self.add_to(id, known.is_none().then_some(blocks), reporter.cloned());
    }

    pub(crate) fn raise_replica_lost(&mut self, holder: &NodeId, detail: String, now: Timestamp) {
        self.open_or_join(holder, AlertKind::ReplicaLost, detail, now);
    }

    pub(crate) fn raise_condition(
        &mut self,
        node: &NodeId,
        kind: AlertKind,
        blocks: Option<Span>,
        detail: String,
        reporters: Vec<Name>,
        now: Timestamp,
    ) {
        let key = (node.clone(), kind);
        // An acknowledgement covers the blocks that the alert named then, and no others.
        let covers = |alert: &Alert| {
            alert.state == AlertState::Open
                || blocks.is_none_or(|new| alert.blocks.iter().any(|old| old.overlap(new) == Some(new)))
        };
        let known = self.conditions.get(&key).copied().filter(|id| self.by_id.get(id).is_some_and(covers));
        let id = known.unwrap_or_else(|| self.open(node, kind, detail, now));
        self.conditions.insert(key, id);
        self.add_to(id, blocks, reporters);
    }

    /// For a condition with several causes. An acknowledgement covers only those that the alert named then.
    pub(crate) fn restate_condition(
        &mut self,
        node: &NodeId,
        kind: AlertKind,
        detail: String,
        is_news: bool,
        now: Timestamp,
    ) {
        let key = (node.clone(), kind);
        match self.conditions.get(&key).and_then(|id| self.by_id.get_mut(id)) {
            Some(alert) if alert.state == AlertState::Open => {
                self.is_unsaved |= alert.detail != detail;
                alert.detail = detail;
            }
            Some(_) if !is_news => {}
            _ => {
                let id = self.open(node, kind, detail, now);
                self.conditions.insert(key, id);
            }
        }
    }

    /// Its open alerts stay open until they are acknowledged.
    pub(crate) fn forget(&mut self, node: &NodeId) {
        for kind in AlertKind::ALL {
            self.is_unsaved |= self.conditions.remove(&(node.clone(), kind)).is_some();
        }
    }

    /// Ends a condition. An alert for something that happened is closed only by an acknowledgement.
    pub(crate) fn resolve(&mut self, node: &NodeId, kind: AlertKind, now: Timestamp) {
        if let Some(id) = self.conditions.remove(&(node.clone(), kind)) {
            self.is_unsaved = true;
            self.close(id, AlertState::Resolved(now));
        }
    }

    fn open_or_join(&mut self, node: &NodeId, kind: AlertKind, detail: String, now: Timestamp) -> u64 {
        let key = (node.clone(), kind);
        let is_open = |id: &u64| self.by_id.get(id).is_some_and(|alert| alert.state == AlertState::Open);
        let id = self.events.get(&key).copied().filter(is_open).unwrap_or_else(|| self.open(node, kind, detail, now));
        self.events.insert(key, id);
        id
    }

    fn open(&mut self, node: &NodeId, kind: AlertKind, detail: String, raised: Timestamp) -> u64 {
        let id = self.by_id.last_key_value().map_or(1, |(id, _)| id + 1);
        if self.by_id.len() >= MAX_ALERTS {
            self.forget_oldest_closed();
        }
        let (blocks, reporters) = Default::default();
        self.by_id.insert(
            id,
            Alert { id, kind, node: node.clone(), blocks, detail, reporters, raised, state: AlertState::Open },
        );
        self.changed.push((id, AlertState::Open));
        self.is_unsaved = true;
        id
    }

    /// With all that points to it, or hosts that come and go would fill the memory.
    fn forget_oldest_closed(&mut self) {
        let oldest = self.by_id.extract_if(.., |_, alert| alert.state != AlertState::Open).next();
        let Some((id, Alert { node, kind, .. })) = oldest else { return };
        if let Some(incidents) = self.incidents.get_mut(&node) {
            incidents.retain(|_, alert| *alert != id);
            if incidents.is_empty() {
                self.incidents.remove(&node);
            }
        }
        let key = (node, kind);
        if self.events.get(&key) == Some(&id) {
            self.events.remove(&key);
        }
    }

    fn close(&mut self, id: u64, state: AlertState) {
        if let Some(alert) = self.by_id.get_mut(&id).filter(|alert| alert.state == AlertState::Open) {
            alert.state = state;
            self.changed.push((id, state));
            self.is_unsaved = true;
        }
    }

    fn add_to(&mut self, id: u64, blocks: Option<Span>, reporters: impl IntoIterator<Item = Name>) {
        let Some(alert) = self.by_id.get_mut(&id).filter(|alert| alert.state == AlertState::Open) else { return };
        for reporter in reporters {
            if let (Err(place), true) =
                (alert.reporters.binary_search(&reporter), alert.reporters.len() < MAX_REPORTERS)
            {
                alert.reporters.insert(place, reporter);
                self.is_unsaved = true;
            }
        }
        if let Some(blocks) = blocks {
            let merged = merge(alert.blocks.iter().copied().chain([blocks]).collect());
            self.is_unsaved |= merged != alert.blocks;
            alert.blocks = merged;
        }
    }
}

/// Past the limit the last range takes in all that follow, so no block goes unlisted.
pub(crate) fn merge(mut ranges: Vec<Span>) -> Vec<Span> {
    ranges.sort_unstable();
    let mut merged: Vec<Span> = Vec::new();
    for range in ranges {
        let is_full = merged.len() == MAX_RANGES;
        match merged.last_mut().filter(|last| is_full || range.first() <= last.last() + 1) {
            Some(last) => *last = Span::new(last.first(), last.last().max(range.last())).unwrap_or(*last),
            None => merged.push(range),
        }
    }
    merged
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_kept_of_a_host_whose_alerts_are_forgotten() {
        let (mut alerts, now) = (Alerts::default(), Timestamp::default());
        let blocks = Span::new(1, 1).unwrap();
        let raise = |alerts: &mut Alerts, host: usize| {
            let node = NodeId { name: format!("host-{host}").parse().unwrap(), generation: 1 };
            alerts.raise_once(Incident::Blocks(Kind::RecordsDropped, blocks), node, blocks, String::new(), None, now);
            alerts.take_news().iter().filter(|alert| alert.state == AlertState::Open).count()
        };
        for host in 1..=MAX_ALERTS + 10 {
            assert_eq!(raise(&mut alerts, host), 1);
            alerts.acknowledge(&[host as u64], now).unwrap();
        }
        assert_eq!([alerts.by_id.len(), alerts.incidents.len(), alerts.events.len()], [MAX_ALERTS; 3]);
        assert_eq!(raise(&mut alerts, 11), 0, "its acknowledged alert is still known");
        assert_eq!(raise(&mut alerts, 10), 1);
    }
}
