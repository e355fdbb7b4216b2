//! When a node audits, invites, accuses and gives out blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use custos_evidence::audit::Accusation;
use custos_evidence::roster::Role;
use custos_evidence::{Fleet, Name, NodeId};

use crate::{Buckets, Rate};

/// An auditor gets bodies at this multiple of the rate at which honest draws would pick this node.
pub const FAIR_SHARE_MARGIN: f64 = 1.25;
pub const FAIR_SHARE_BURST: u32 = 3;
const LONGEST_DECLINE_PERIODS: u32 = 16;
const INVITATIONS: Rate = Rate { interval: Duration::from_millis(100), burst: 20 };
/// In a small fleet every lot of a backlog comes to the same holders.
const DELIVERIES: Rate = Rate { interval: Duration::from_millis(5), burst: 100 };

/// Call [`Agenda::poll`] until it gives `None`, then again at [`Agenda::wake_at`] or after any `handle_*` call.
#[derive(Debug)]
pub struct Agenda {
    me: NodeId,
    /// Where in the period this node's rounds fall, from 0 to 1.
    phase: f64,
    next_round: Option<Duration>,
    /// When to invite auditors, unless one comes by itself.
    next_invitation: Duration,
    must_invite: bool,
    auditing: BTreeSet<Name>,
    witnessing: BTreeMap<Name, u32>,
    tasks: Vec<Task>,
    bodies: Buckets,
    /// The same, as this node's targets reckon it.
    own_share: Buckets,
    /// When this node last signed for nothing of a target's page, which that target then holds against it for a while.
    declined: BTreeMap<Name, Duration>,
    invitations: Buckets,
    deliveries: Buckets,
    accusations: Buckets,
    /// Auditors that signed for nothing of their last page.
    declining: BTreeMap<Name, Pause>,
}

/// A time in which an auditor gets only the head.
#[derive(Debug)]
struct Pause {
    until: Duration,
    periods: u32,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Task {
    /// Have the enclave draw a round, and pass it to [`Agenda::handle_round`].
    DrawRound,
    /// Audit the target, and tell [`Agenda::handle_audit_end`].
    Audit {
        target: NodeId,
        cause: Cause,
    },
    /// Have the enclave draw auditors, and invite them.
    Invite,
    /// This node is accused. If nobody can dial it, the witness needs a connection from this side.
    Meet {
        witness: Name,
    },
    Gossip(Accusation),
    /// Tell the collectors that this node too got no answer.
    ReportSilence(Accusation),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Cause {
    Round,
    Witness(Box<Accusation>),
}

impl Agenda {
    /// The first thing due is an invitation for the start block.
    pub fn new(me: NodeId, random: u32) -> Self {
        Self {
            me,
            phase: f64::from(random) / f64::from(u32::MAX),
            next_round: None,
            next_invitation: Duration::ZERO,
            must_invite: true,
            auditing: BTreeSet::new(),
            witnessing: BTreeMap::new(),
            tasks: Vec::new(),
            bodies: Buckets::default(),
            own_share: Buckets::default(),
            declined: BTreeMap::new(),
            invitations: Buckets::default(),
            deliveries: Buckets::default(),
            accusations: Buckets::default(),
            declining: BTreeMap::new(),
        }
    }

    pub fn poll(&mut self, fleet: &Fleet, now: Duration) -> Option<Task> {
        if let Some(task) = self.tasks.pop() {
            return Some(task);
        }
        let role = fleet.active(&self.me)?.role;
        let period = fleet.parameters(&self.me.name).period();
        // A roster may have shortened the period.
        let next_round = self.next_round.map_or(now + period.mul_f64(self.phase), |at| at.min(now + period));
        self.next_round = Some(next_round);
        if now >= next_round {
            // After a pause, rounds resume. They are not made up for.
            self.next_round = Some(if now < next_round + period { next_round + period } else { now + period });
            if role.audits() {
                return Some(Task::DrawRound);
            }
        }
        if self.must_invite || now >= self.next_invitation {
            self.must_invite = false;
            self.next_invitation = now + period;
            return role.logs().then_some(Task::Invite);
        }
        None
    }

    /// `None` while this node is not in the roster.
    pub fn wake_at(&self, fleet: &Fleet) -> Option<Duration> {
        fleet.active(&self.me).and(self.next_round).map(|round| round.min(self.next_invitation))
    }

    /// Or hosts that come and go would fill the memory.
    pub(crate) fn forget_unknown(&mut self, fleet: &Fleet) {
        let is_known = |name: &Name| fleet.node(name).is_some();
        self.witnessing.retain(|name, _| is_known(name));
        self.declined.retain(|name, _| is_known(name));
        for buckets in [&mut self.own_share, &mut self.invitations, &mut self.deliveries] {
            buckets.retain(is_known);
        }
    }

    /// A target that is still being audited from an earlier round is left out.
    pub fn handle_round(&mut self, targets: Vec<NodeId>) {
        let fresh = targets.into_iter().filter(|target| self.auditing.insert(target.name.clone()));
        self.tasks.extend(fresh.map(|target| Task::Audit { target, cause: Cause::Round }));
    }

    /// `unanswered` is this node's challenge, if no valid response came within µ and no signed stop excuses that.
    pub fn handle_audit_end(&mut self, target: &NodeId, cause: Cause, unanswered: Option<Accusation>) {
        match cause {
            Cause::Round => {
                self.auditing.remove(&target.name);
                if let Some(accusation) = unanswered {
                    self.tasks.extend([Task::Gossip(accusation.clone()), Task::ReportSilence(accusation)]);
                }
            }
            Cause::Witness(accusation) => {
                self.witnessing.entry(target.name.clone()).and_modify(|running| *running = running.saturating_sub(1));
                self.tasks.extend(unanswered.map(|_| Task::ReportSilence(*accusation)));
            }
        }
    }

    /// Says whether the gossip should be passed on.
    pub fn handle_accusation(&mut self, accusation: &Accusation, fleet: &Fleet, now: Duration) -> bool {
        let Ok(challenge) = accusation.verify(fleet) else { return false };
        let (Some(accuser), Some(_)) = (fleet.active(&challenge.auditor), fleet.active(&challenge.target)) else {
            return false;
        };
        let per_round = round_size(fleet, &accuser.name, accuser.role).max(1) as u32;
        let rate = Rate { interval: fleet.parameters(&accuser.name).period() / (2 * per_round), burst: 2 * per_round };
        if !accuser.role.audits() || !self.accusations.allow(&accuser.name, rate, now) {
            return false;
        }
        let witnesses = challenge.witnesses(fleet);
        if challenge.target == self.me {
            self.tasks.extend(witnesses.iter().map(|witness| Task::Meet { witness: (*witness).clone() }));
        }
        if witnesses.contains(&&self.me.name) {
            let running = self.witnessing.entry(challenge.target.name.clone()).or_default();
            // Many auditors accuse a dead node at once, and a few tries say as much as all of them.
            if *running < 4 {
                *running += 1;
                let cause = Cause::Witness(Box::new(accusation.clone()));
                self.tasks.push(Task::Audit { target: challenge.target.clone(), cause });
            }
        }
        true
    }

    /// Notes that `auditor` reached this node by itself, and says whether it gets bodies or only the head.
    pub fn handle_challenge(&mut self, auditor: &Name, fleet: &Fleet, now: Duration) -> bool {
        let gets_bodies = fair_share(fleet, auditor).is_some_and(|rate| self.bodies.allow(auditor, rate, now));
        // Otherwise a poller could keep the node from inviting the auditors that it needs.
        if gets_bodies {
            self.next_invitation = now + fleet.parameters(&self.me.name).period() * 2;
        }
        gets_bodies
    }

    /// Notes that this node challenges `target`, and says whether the target owes it bodies.
    pub fn handle_own_challenge(&mut self, target: &Name, fleet: &Fleet, now: Duration) -> bool {
        let longest_pause = fleet.parameters(target).period() * (LONGEST_DECLINE_PERIODS + 1);
        let has_declined = self.declined.get(target).is_some_and(|at| now < *at + longest_pause);
        fair_share(fleet, &self.me.name).is_some_and(|rate| self.own_share.allow(target, rate, now)) && !has_declined
    }

    pub fn handle_own_decline(&mut self, target: &Name, now: Duration) {
        self.declined.insert(target.clone(), now);
    }

    /// An auditor without room would otherwise be sent the same page in every audit.
    pub fn handle_page_end(&mut self, auditor: &Name, was_taken: bool, period: Duration, now: Duration) {
        let periods = self.declining.remove(auditor).map_or(1, |last| (last.periods * 2).min(LONGEST_DECLINE_PERIODS));
        if !was_taken {
            self.declining.insert(auditor.clone(), Pause { until: now + period * periods, periods });
        }
    }

    pub fn is_declining(&self, auditor: &Name, now: Duration) -> bool {
        self.declining.get(auditor).is_some_and(|pause| now < pause.until)
    }

    /// Says whether to take up an invitation from `node`.
    pub fn handle_invitation(&mut self, node: &Name, now: Duration) -> bool {
        self.invitations.allow(node, INVITATIONS, now)
    }

    /// Says whether to take a lot from `node`.
    pub fn handle_delivery(&mut self, node: &Name, now: Duration) -> bool {
        self.deliveries.allow(node, DELIVERIES, now)
    }
}

/// How often `auditor` gets bodies from any one target.
fn fair_share(fleet: &Fleet, auditor: &Name) -> Option<Rate> {
    let role = fleet.node(auditor)?.role;
    let rounds_per_visit = fleet.target_count(auditor).max(1) as f64 / round_size(fleet, auditor, role).max(1) as f64;
    let interval = fleet.parameters(auditor).period().mul_f64(rounds_per_visit / FAIR_SHARE_MARGIN);
    Some(Rate { interval, burst: FAIR_SHARE_BURST })
}

fn round_size(fleet: &Fleet, auditor: &Name, role: Role) -> usize {
    match role {
        Role::Auditor => fleet.target_count(auditor),
        _ => fleet.target_count(auditor).min(fleet.parameters(auditor).fanout as usize),
    }
}
