//! When the delegate closes an ephemeral host, and when any closing by the delegate is an alert.
//!
//! Every collector judges a closing for itself, since the delegate's key may be stolen.

use std::collections::BTreeSet;
use std::time::Duration;

use custos_evidence::{Fleet, Name, NodeId, Span};
use serde::Serialize;

use crate::placement::Survey;
use crate::{AlertKind, Now, Report};

/// After a closing or a waking, notes have so many periods to come.
const PERIODS_FOR_NOTES: u32 = 6;
const RETIRED_AT_ONCE: usize = 512;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Parting {
    /// It has left, or has stopped cleanly and stayed away, and all of its log has its copies.
    Left,
    Vanished,
    /// By a command.
    Revoked,
}

/// What one log lacks.
#[derive(Default)]
pub(crate) struct Lack {
    /// Some blocks have no copy, and no finding explains that.
    pub(crate) has_unheld_blocks: bool,
    /// Repair has something to do for others, now or when a holder is back.
    pub(crate) is_needy: bool,
    pub(crate) is_owed: bool,
}

impl Report {
    /// Whether it is an ephemeral host whose absence is no news.
    pub(crate) fn has_parted_cleanly(&self, id: &NodeId, fleet: &Fleet) -> bool {
        fleet.is_ephemeral(&id.name)
            && self.ledger.logs.get(id).is_some_and(|log| log.is_stopped())
            && self.is_settled(id, fleet)
    }

    pub(super) fn partings(&self, fleet: &Fleet, now: Duration) -> Vec<(NodeId, Parting)> {
        let open = fleet.hosts().filter(|host| host.node.is_active() && host.pass.unchecked().is_ephemeral());
        let parting = |id: NodeId| {
            let (liveness, parameters) = (self.liveness.get(&id)?, fleet.parameters(&id.name));
            let may_return = !liveness.has_left() && liveness.is_stopped(&parameters, now);
            match !may_return && self.has_parted_cleanly(&id, fleet) {
                true => Some((id, Parting::Left)),
                false => liveness.is_long_silent(&parameters, now).then_some((id, Parting::Vanished)),
            }
        };
        open.filter_map(|host| parting(host.node.id())).collect()
    }

    /// Judges the closings that are due, and gives the files of the hosts that can be retired.
    pub(super) fn review_closed_hosts(&mut self, fleet: &Fleet, now: Now) -> Vec<(Name, Vec<u8>)> {
        let period = fleet.roster().parameters.period();
        let heard = |node: &NodeId| self.fully_heard.get(&node.name).copied().unwrap_or_default();
        let presence = &self.rounds.presence;
        // A holder that is down may have receipts still to send, and its notes wake the host then.
        let all_heard = presence.counted.iter().filter(|it| !presence.excused.contains(it)).map(heard).min();
        let is_rebuilding = self.nodes_still_to_read() > 0;
        let mut due = Vec::new();
        for (name, host) in self.ledger.hosts.awake.iter_mut().filter(|(_, host)| host.is_read && !host.is_retiring) {
            let Some(node) = fleet.node(name) else { continue };
            let closed = node.id().generation - u32::from(node.is_active());
            let has_work = host.judged < closed || !node.is_active();
            host.waiting_since = has_work.then(|| host.waiting_since.unwrap_or(now.monotonic));
            let has_waited = |since| {
                now.monotonic >= since + period * PERIODS_FOR_NOTES && all_heard.is_none_or(|heard| heard > since)
            };
            if host.waiting_since.is_some_and(has_waited) && !is_rebuilding {
                due.push((name.clone(), std::mem::replace(&mut host.judged, closed) + 1..=closed));
            }
        }
        let being_checked: BTreeSet<Name> = self.logs_to_check().map(|log| log.name.clone()).collect();
        let mut files = Vec::new();
        for (name, generations) in due {
            generations
                .for_each(|generation| self.judge_closing(&NodeId { name: name.clone(), generation }, fleet, now));
            if files.len() < RETIRED_AT_ONCE && !being_checked.contains(&name) {
                files.extend(self.begin_retiring(&name, fleet).map(|file| (name, file)));
            }
        }
        files
    }

    fn judge_closing(&mut self, id: &NodeId, fleet: &Fleet, now: Now) {
        let is_replaced = fleet.node(&id.name).is_some_and(|node| node.id() != *id);
        let detail = match self.is_settled(id, fleet) {
            true if is_replaced || self.has_parted_cleanly(id, fleet) => {
                return self.alerts.resolve(id, AlertKind::Unresponsive, now.wall);
            }
            true => "the delegate has closed its log, which does not end with a clean stop",
            false => "the delegate has closed its log, some of whose blocks lack their copies",
        };
        // A host that has vanished has this alert already.
        self.alerts.raise_condition(id, AlertKind::Unresponsive, None, detail.into(), Vec::new(), now.wall);
    }

    fn is_settled(&self, id: &NodeId, fleet: &Fleet) -> bool {
        let lack = self.lack_of(id, fleet);
        !lack.has_unheld_blocks && !lack.is_needy
    }

    pub(super) fn lack_of(&self, id: &NodeId, fleet: &Fleet) -> Lack {
        let Some(log) = self.ledger.logs.get(id) else { return Lack::default() };
        let mut lack = self.ledger.history.lack_of(id);
        let survey = Survey::of(id, log, &self.placements, &self.rounds.presence, fleet);
        let in_memory = Span::new(log.holders.first_in_memory(), log.end(id, fleet));
        let is_by_lot = fleet.lots_begin(id).is_some() && fleet.are_ranks_enough(id);
        for piece in in_memory.into_iter().flat_map(|blocks| survey.pieces(blocks)) {
            if survey.holders(&piece).next().is_none() {
                lack.has_unheld_blocks |= piece.holding.written_off.is_none();
                continue;
            }
            let is_misplaced = is_by_lot && !survey.is_placed(&piece);
            lack.is_needy |= survey.lacks_copies(piece.holding) || survey.lacks_sites(piece.holding) || is_misplaced;
            lack.is_owed |= survey.ranks(&piece).is_some_and(|ranks| !ranks.passed_over.is_empty());
        }
        lack
    }
}
