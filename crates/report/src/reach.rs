//! Whether a holder that is up is of any use: a reader has to be able to dial it, and it has to have room.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use custos_evidence::roster::Node;
use custos_evidence::{Address, Fleet, NodeId};
use custos_protocol::machine::StreamError;
use custos_protocol::wire::NoRoom;

use crate::{AlertKind, Now, Report, Task};

const FAILED_DIALS: u32 = 3;
/// A holder that was fine is dialled again after so many periods, or later in a fleet that would take longer.
const PERIODS_BETWEEN_DIALS: u32 = 6;
const TIME_FOR_EACH_DIAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Reach {
    holders: BTreeMap<NodeId, Holder>,
    undialable: BTreeSet<NodeId>,
}

#[derive(Default)]
struct Holder {
    addresses: Vec<Address>,
    /// `None` while a dial is under way.
    next_dial: Option<Duration>,
    failed_dials: u32,
    last_failed_dial: Duration,
    /// It has said that it takes nobody's blocks.
    declines: bool,
    /// The log to ask it about, and when.
    room_check: Option<(Duration, NodeId)>,
    /// The last log that it had no quota for.
    over_quota: Option<NodeId>,
}

impl Reach {
    /// Holders that are up, and whose copies no reader could get.
    pub(crate) fn undialable(&self) -> &BTreeSet<NodeId> {
        &self.undialable
    }

    pub(crate) fn declines(&self, holder: &NodeId) -> bool {
        self.holders.get(holder).is_some_and(|holder| holder.declines)
    }

    pub(crate) fn is_over_quota(&self, holder: &NodeId, origin: &NodeId) -> bool {
        self.holders.get(holder).is_some_and(|holder| holder.over_quota.as_ref() == Some(origin))
    }

    /// After a repair to a drawn holder has brought nothing.
    pub(crate) fn suspect(&mut self, holder: &NodeId, origin: &NodeId, now: Duration) {
        if let Some(holder) = self.holders.get_mut(holder) {
            holder.room_check.get_or_insert((now, origin.clone()));
        }
    }

    /// Gives the nodes that were holders, and are no longer.
    pub(crate) fn forget_departed(&mut self, fleet: &Fleet) -> Vec<NodeId> {
        self.undialable.retain(|holder| fleet.is_active_holder(holder));
        self.holders.extract_if(.., |holder, _| !fleet.is_active_holder(holder)).map(|(holder, _)| holder).collect()
    }
}

impl Report {
    /// Says what to ask of an auditing node.
    pub(crate) fn review_reach(&mut self, node: &Node, fleet: &Fleet, now: Duration, tasks: &mut Vec<Task>) {
        let id = node.id();
        if !self.reach.holders.contains_key(&id) {
            self.restore_reach(&id, fleet, now);
        }
        let is_up = self.liveness.get(&id).is_some_and(|liveness| liveness.answers());
        let Some(holder) = self.reach.holders.get_mut(&id).filter(|_| is_up) else { return };
        if holder.addresses != node.addresses {
            holder.addresses.clone_from(&node.addresses);
            holder.next_dial = holder.next_dial.map(|_| now);
        }
        if holder.next_dial.take_if(|at| now >= *at).is_some() {
            tasks.push(Task::Dial(id.clone()));
        }
        if let Some((_, origin)) = holder.room_check.take_if(|(at, _)| now >= *at) {
            tasks.push(Task::AskForRoom { holder: id, origin });
        }
    }

    /// The alerts are saved, and say what an earlier run had found.
    fn restore_reach(&mut self, id: &NodeId, fleet: &Fleet, now: Duration) {
        let conditions = self.alerts.conditions_of(id);
        if conditions.contains(&AlertKind::Unreachable) {
            self.set_undialable(id, true);
        }
        let declines = conditions.contains(&AlertKind::ReplicaLost);
        let any_log = fleet.targets_of(&id.name).next().and_then(|name| fleet.node(name)).map(Node::id);
        let room_check = any_log.filter(|_| declines).map(|origin| (now, origin));
        self.reach
            .holders
            .insert(id.clone(), Holder { next_dial: Some(now), declines, room_check, ..Holder::default() });
    }

    pub fn handle_dial(&mut self, id: &NodeId, result: Result<(), StreamError>, fleet: &Fleet, now: Now) {
        let Some(holder) = self.reach.holders.get_mut(id) else { return };
        let period = fleet.parameters(&id.name).period();
        let Err(error) = result else {
            let round = TIME_FOR_EACH_DIAL * fleet.roster().nodes.len() as u32;
            holder.next_dial = Some(now.monotonic + (period * PERIODS_BETWEEN_DIALS).max(round));
            holder.failed_dials = 0;
            self.set_undialable(id, false);
            return self.alerts.resolve(id, AlertKind::Unreachable, now.wall);
        };
        holder.next_dial = Some(now.monotonic + period);
        // A node that is down cannot be dialled either, but that is another alert.
        let has_lived_since = self.liveness.get(id).is_some_and(|it| it.has_lived_since(holder.last_failed_dial));
        if holder.failed_dials == 0 || has_lived_since {
            holder.failed_dials = holder.failed_dials.saturating_add(1);
            holder.last_failed_dial = now.monotonic;
        }
        if holder.failed_dials >= FAILED_DIALS {
            let addresses = Vec::from_iter(holder.addresses.iter().map(Address::as_str)).join(", ");
            let detail = match addresses.is_empty() {
                true => "it is up, but has no address for a reader to dial; give it one with `custos-admin set`".into(),
                false => format!(
                    "it is up, but no reader could get its copies from {addresses}, where {error}; open its port or correct its address"
                ),
            };
            self.set_undialable(id, true);
            self.alerts.raise_condition(id, AlertKind::Unreachable, None, detail, Vec::new(), now.wall);
        }
    }

    /// `room` is `None` if the holder did not say.
    pub fn handle_room(
        &mut self,
        id: &NodeId,
        origin: NodeId,
        room: Option<Result<(), NoRoom>>,
        fleet: &Fleet,
        now: Now,
    ) {
        let Some(holder) = self.reach.holders.get_mut(id) else { return };
        let why = match room {
            Some(Err(NoRoom::DiskFull)) => Some("its disk is down to its reserve"),
            Some(Err(NoRoom::WritesFail)) => Some("it cannot write its replicas"),
            _ => None,
        };
        if let Some(room) = room {
            holder.declines = why.is_some();
            // A taken host can use up its own quota, so that excuses no skip.
            holder.over_quota = (room == Err(NoRoom::OverQuota)).then(|| origin.clone());
        }
        if !holder.declines {
            return self.alerts.resolve(id, AlertKind::ReplicaLost, now.wall);
        }
        holder.room_check = Some((now.monotonic + fleet.parameters(&id.name).period(), origin));
        if let Some(why) = why {
            let detail = format!("it does not take the blocks that it is drawn for, because {why}");
            self.alerts.raise_condition(id, AlertKind::ReplicaLost, None, detail, Vec::new(), now.wall);
        }
    }

    fn set_undialable(&mut self, holder: &NodeId, is_undialable: bool) {
        let undialable = &mut self.reach.undialable;
        if is_undialable && undialable.insert(holder.clone()) {
            self.ledger.logs.values_mut().for_each(crate::log::Log::recount);
        } else if !is_undialable {
            undialable.remove(holder);
        }
    }
}
