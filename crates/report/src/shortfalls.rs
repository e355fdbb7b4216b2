//! When a log's lack of copies is its origin's alert.

use std::time::Duration;

use custos_evidence::roster::Node;
use custos_evidence::{Fleet, NodeId, Span};

use crate::log::{Demand, Shortfall, covering};
use crate::placement::Misplaced;
use crate::presence::Presence;
use crate::{AlertKind, Now, Report};

/// How long blocks may stay short of copies before that is reported: ten times as long as r audits take on average, so
/// that chance alone raises nothing.
pub fn patience_with_copies(period: Duration, replicas: u64, fanout: u64) -> Duration {
    (period * (10 * replicas / fanout).max(10) as u32).max(Duration::from_secs(10))
}

pub(crate) const UNACCOUNTED: &str = "it counts blocks as replicated that no auditor reports holding";
pub(crate) const NO_LOT: &str =
    "it has shown no valid lot for blocks that it gave out, so it may have chosen their holders";

pub(crate) fn too_few_copies(origin: &NodeId, fleet: &Fleet) -> String {
    let (replicas, patience) = (fleet.replicas_for(&origin.name), patience_with(origin, fleet));
    format!("blocks have had fewer than {replicas} known copies for over {}s", patience.as_secs())
}

pub(crate) fn patience_with(origin: &NodeId, fleet: &Fleet) -> Duration {
    let parameters = fleet.parameters(&origin.name);
    patience_with_copies(parameters.period(), parameters.replicas.into(), parameters.fanout.into())
}

impl Report {
    pub(crate) fn review_replication(&mut self, node: &Node, presence: &Presence, fleet: &Fleet, now: Now) {
        let id = node.id();
        let patience = patience_with(&id, fleet);
        let wait = patience + self.grace_for(&id, patience, presence, fleet, now.monotonic);
        // A holder's new disk is no trouble of the logs that it held, unless their copies do not come back.
        let stuck_at = self.repairs.stuck_at(&id, patience / 2, now.monotonic);
        // Those blocks may have passed while a drawn holder was excused, and now nobody supplies them.
        if let Some(block) = stuck_at.filter(|_| self.is_second_look_due(&id, patience, now.monotonic)) {
            self.judge_again(&id, block, presence, fleet);
        }
        let demand = Demand {
            fleet,
            undialable: self.reach.undialable(),
            replicas: fleet.replicas_for(&node.name),
            sites: fleet.sites_for(&node.name),
            placed: if self.placements.lacks_terms_for(&id, fleet) {
                Some(0)
            } else {
                self.placements.placed(&id, fleet)
            },
            being_mended: if stuck_at.is_some() { 0 } else { self.placements.once_settled(&id) },
        };
        let Some(log) = self.ledger.logs.get_mut(&id) else { return };
        let shortfall = log.review(&demand, wait, now.monotonic);
        if demand.replicas > 0 {
            // Under first-come the origin may still be giving blocks out. Under lots its word must not put off repair.
            let given_out = if demand.placed.is_some() { Span::MAX } else { log.watermark() };
            self.placements.note_settled(&id, log.settled().min(given_out));
        }
        match shortfall {
            Some(shortfall) => self.raise_shortfall(&id, shortfall, presence, fleet, now),
            None if log.has_caught_up() => {
                self.end_shortfall(&id, AlertKind::Missing, fleet, now);
                self.end_shortfall(&id, AlertKind::UnderReplicated, fleet, now);
            }
            None => {}
        }
    }

    /// A closed log has no deadlines, since what never left its host cannot be had. But what did leave is held to its lots.
    pub(crate) fn review_closed_logs(&mut self, presence: &Presence, fleet: &Fleet, now: Now) {
        let closed = Vec::from_iter(self.ledger.logs.keys().filter(|log| fleet.active(log).is_none()).cloned());
        for origin in closed {
            let patience = patience_with(&origin, fleet);
            if !self.is_second_look_due(&origin, patience, now.monotonic) {
                continue;
            }
            if let Some(block) = self.repairs.stuck_at(&origin, patience / 2, now.monotonic) {
                self.judge_again(&origin, block, presence, fleet);
            }
            let Some(end) = self.ledger.logs.get(&origin).map(|log| log.end(&origin, fleet)) else { continue };
            let misplaced = self.misplaced(&origin, end, 1, presence, fleet);
            let Some(log) = self.ledger.logs.get_mut(&origin) else { continue };
            let had_fault = std::mem::replace(&mut log.second_look.has_found_fault, misplaced.is_some());
            match misplaced {
                Some(Misplaced { blocks, detail }) if had_fault => {
                    let kind = AlertKind::UnderReplicated;
                    self.alerts.raise_condition(&origin, kind, Some(blocks), detail, Vec::new(), now.wall);
                }
                Some(_) => {}
                None => self.end_shortfall(&origin, AlertKind::UnderReplicated, fleet, now),
            }
            self.leave_behind(&origin, end, presence, fleet);
        }
    }

    /// The blocks in memory give no cause for it any more.
    fn end_shortfall(&mut self, origin: &NodeId, kind: AlertKind, fleet: &Fleet, now: Now) {
        if !self.is_kept_open_by_history(origin, kind, fleet) {
            self.alerts.resolve(origin, kind, now.wall);
        }
    }

    fn is_second_look_due(&mut self, origin: &NodeId, patience: Duration, now: Duration) -> bool {
        let due = self.ledger.logs.get_mut(origin).filter(|log| now >= log.second_look.next);
        due.map(|log| log.second_look.next = now + patience).is_some()
    }

    /// The shutdown grace, if a clean stop explains the lack. It is added to the wait and not begun anew with each
    /// stop, or stopping again and again would hide a loss for good.
    fn grace_for(
        &mut self,
        origin: &NodeId,
        patience: Duration,
        presence: &Presence,
        fleet: &Fleet,
        now: Duration,
    ) -> Duration {
        let parameters = fleet.parameters(&origin.name);
        let Some(log) = self.ledger.logs.get_mut(origin) else { return Duration::ZERO };
        let is_away = |holder: &NodeId| holder != origin && presence.counted.contains(holder);
        let away = presence.stopped.iter().filter(|holder| is_away(holder)).count();
        let others = presence.counted.len() - usize::from(presence.counted.contains(origin));
        let are_too_few_up = others - away < fleet.replicas_for(&origin.name);
        // Under lots the next rank stands in. Otherwise a holder may have stopped with receipts that it had not sent.
        if away > 0 && (are_too_few_up || (fleet.lots_begin(origin).is_none() && log.lacks_only_receipts())) {
            log.holders_away_at = Some(now);
        }
        let is_stopped = self.liveness.get(origin).is_some_and(|liveness| liveness.is_stopped(&parameters, now));
        let is_catching_up = log.holders_away_at.is_some_and(|at| now < at + patience);
        if is_stopped || is_catching_up { parameters.shutdown_grace() } else { Duration::ZERO }
    }

    fn raise_shortfall(&mut self, origin: &NodeId, shortfall: Shortfall, presence: &Presence, fleet: &Fleet, now: Now) {
        let Shortfall { since, head, mut unaccounted, mut too_few_copies, uncommitted_records: records } = shortfall;
        // An auditor that is cut off may hold the blocks, and their receipts with them.
        let has_reported = |auditor| self.fully_heard.get(auditor).is_some_and(|at| *at > since);
        if !fleet.auditors_of(&origin.name).all(has_reported) {
            too_few_copies = covering(too_few_copies, unaccounted.take());
        }
        let replicas = fleet.replicas_for(&origin.name);
        let missing = unaccounted.map(|_| UNACCOUNTED.into());
        let short = too_few_copies.map(|_| self::too_few_copies(origin, fleet));
        let stuck = (records > 0)
            .then(|| format!("it has taken {records} records and does not commit them; is its disk full?"));
        let misplaced = self.misplaced(origin, head, replicas, presence, fleet);
        too_few_copies = covering(too_few_copies, misplaced.as_ref().map(|misplaced| misplaced.blocks));
        let unjudged = self.placements.lacks_terms_for(origin, fleet).then(|| {
            "it draws lots, but this collector has no terms to judge them by; sign them with `custos-admin set --placement lot`".into()
        });
        // An ephemeral host that vanishes takes its last blocks with it, and its one alert is for that too.
        let is_away =
            fleet.is_ephemeral(&origin.name) && !self.liveness.get(origin).is_some_and(|it| it.is_reachable());
        let short = misplaced.map(|misplaced| misplaced.detail).or(stuck.or(short).filter(|_| !is_away)).or(unjudged);
        for (kind, blocks, detail) in
            [(AlertKind::Missing, unaccounted, missing), (AlertKind::UnderReplicated, too_few_copies, short)]
        {
            match detail {
                Some(detail) => self.alerts.raise_condition(origin, kind, blocks, detail, Vec::new(), now.wall),
                None => self.end_shortfall(origin, kind, fleet, now),
            }
        }
        self.leave_behind(origin, head, presence, fleet);
        // Only now, or copies at the collector's own choice would forestall the alert.
        self.draw_for_holes(origin, head, presence, fleet);
    }
}
