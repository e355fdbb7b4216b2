//! What an auditor remembers of other nodes: their highest headers, and the misconduct that it has proof of.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use custos_evidence::audit::Sighting;
use custos_evidence::block_key::ChainCache;
use custos_evidence::finding::Finding;
use custos_evidence::header::Flags;
use custos_evidence::{Fleet, NodeId, Verified};

use crate::machine::{Budget, Next, Then};
use crate::node::{Context, Node, Step, Work};

/// A node that keeps misbehaving cannot fill its auditors' disks with the proof.
const MAX_INCIDENTS_PER_NODE: usize = 64;
const BETWEEN_TRIES: Duration = Duration::from_secs(5);

/// The highest header known of each node. This memory is what makes the mesh a rollback counter.
#[derive(Debug, Default)]
pub struct Sightings(BTreeMap<NodeId, Highest>);

#[derive(Debug)]
struct Highest {
    sighting: Verified<Sighting>,
    first_seen: Duration,
}

/// The incidents whose proof is stored. The same fork or bad block shows again in every later audit.
#[derive(Debug, Clone, Default)]
pub struct Incidents(BTreeMap<NodeId, BTreeSet<Incident>>);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Incident {
    /// Between these two boots.
    Fork([[u8; 16]; 2]),
    BadBlock(u64),
}

impl Sightings {
    pub fn highest(&self, node: &NodeId) -> Option<&Verified<Sighting>> {
        self.0.get(node).map(|highest| &highest.sighting)
    }

    /// Gives the proof if the sighting conflicts with the highest so far.
    pub fn observe(&mut self, sighting: Verified<Sighting>, now: Duration) -> Option<Finding> {
        let Some(known) = self.0.get_mut(&sighting.node) else {
            self.0.insert(sighting.node.clone(), Highest { sighting, first_seen: now });
            return None;
        };
        let is_fork = known.sighting.conflicts_with(&sighting);
        let fork = is_fork.then(|| Finding::Conflict(known.sighting.signed().clone(), sighting.signed().clone()));
        if is_fork || known.sighting.number < sighting.number {
            // After a fork it follows the branch seen last, so that a second rollback on that branch shows too.
            *known = Highest { sighting, first_seen: now };
        } else if sighting.signed().renews(known.sighting.signed()) {
            // It shows a reader how long the node was quiet. The time stays, or a stop's grace would never end.
            known.sighting = sighting;
        }
        fork
    }

    /// Or hosts that come and go would fill the memory.
    pub(crate) fn forget_unknown(&mut self, fleet: &Fleet) {
        self.0.retain(|node, _| fleet.node(&node.name).is_some());
    }

    /// Whether the node's last word was a signed stop, less than `grace` ago.
    pub fn is_excused(&self, node: &NodeId, grace: Duration, now: Duration) -> bool {
        self.0.get(node).is_some_and(|it| it.sighting.flags.has(Flags::STOP) && now < it.first_seen + grace)
    }
}

impl Incidents {
    /// Whether this finding is worth storing.
    pub fn is_news(&self, finding: &Finding) -> bool {
        let Some(incident) = Incident::of(finding) else { return true };
        let known = self.0.get(finding.accused());
        known.is_none_or(|known| known.len() < MAX_INCIDENTS_PER_NODE && !known.contains(&incident))
    }

    pub fn add(&mut self, accused: NodeId, incident: Incident) {
        self.0.entry(accused).or_default().insert(incident);
    }
}

impl Incident {
    /// `None` for the kinds of finding that are made only once anyway.
    pub fn of(finding: &Finding) -> Option<Self> {
        match finding {
            Finding::BadBlock { number, .. } => Some(Self::BadBlock(*number)),
            _ => finding.forked_boots().map(Self::Fork),
        }
    }
}

/// Gives `then` the highest header known of `node`, from memory or else from its replicas.
pub(crate) fn with_highest_known(
    cx: &mut Context<'_>,
    node: NodeId,
    then: impl Then<Node, Result<Option<Verified<Sighting>>>>,
) -> Step {
    if let Some(remembered) = cx.state.sightings.highest(&node).cloned() {
        return then(cx, Ok(Some(remembered)));
    }
    cx.try_job(
        move |work| highest_stored(work, &node),
        |cx, stored| {
            if let Ok(Some(stored)) = &stored {
                observe(cx, stored.clone());
            }
            then(cx, stored)
        },
    )
}

/// Remembers a header of another node, and stores the proof if it shows a fork.
pub(super) fn observe(cx: &mut Context<'_>, sighting: Verified<Sighting>) {
    if let Some(fork) = cx.state.sightings.observe(sighting, cx.now.monotonic) {
        keep_proof(cx, fork);
    }
}

/// Stores a proof that may never show again, so it is tried until the disk takes it.
pub(super) fn keep_proof(cx: &mut Context<'_>, proof: Finding) {
    let Some(incident) = Incident::of(&proof).filter(|_| cx.state.incidents.is_news(&proof)) else { return };
    let waiting = cx.state.proofs_waiting.0.entry(proof.accused().clone()).or_default();
    // The proofs of one node are stored one at a time, so that each sees those before it.
    if waiting.len() < MAX_INCIDENTS_PER_NODE && waiting.insert(incident) {
        let claim = (Budget::ProofAgainst(proof.accused().name.clone()), 1);
        cx.start("keeping a proof", move |cx| cx.acquire([claim], None, move |cx, _| store(cx, proof, incident)));
    }
}

fn store(cx: &mut Context<'_>, proof: Finding, incident: Incident) -> Step {
    let copy = proof.clone();
    cx.try_job(
        |work| work.keep_finding(copy),
        move |cx, kept| {
            if kept.is_err() {
                return cx.sleep(BETWEEN_TRIES, move |cx| store(cx, proof, incident));
            }
            cx.state.proofs_waiting.0.entry(proof.accused().clone()).or_default().remove(&incident);
            Next::end()
        },
    )
}

fn highest_stored(work: &Work<'_>, node: &NodeId) -> Result<Option<Verified<Sighting>>> {
    let replicas = work.host.replicas();
    let header = match replicas.highest_header(node)? {
        Some(held) => Some(held),
        None => replicas.expiries(node)?.next().map(|expiry| expiry.last),
    };
    let fleet = work.fleet()?;
    Ok(header.and_then(|header| Sighting::Header(header).verified(fleet, &mut ChainCache::default()).ok()))
}
