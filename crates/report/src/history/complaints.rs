//! When a lack of copies in a log's history is its origin's alert.

use custos_evidence::lot::Draw;
use custos_evidence::{Fleet, NodeId, PublicKey, Span};

use super::parts::Part;
use crate::log::covering;
use crate::presence::Presence;
use crate::shortfalls::{NO_LOT, UNACCOUNTED, patience_with, too_few_copies};
use crate::{AlertKind, Now, RangeState, Report};

/// Blocks that still have a copy are left to repair, until so many rounds in a row have brought nothing.
const FRUITLESS_ROUNDS: u32 = 2;

impl Report {
    /// Whether blocks on disk are still in the state that such an alert is about.
    pub(crate) fn is_kept_open_by_history(&self, origin: &NodeId, kind: AlertKind, fleet: &Fleet) -> bool {
        let is_called_missing = |part: &Part| {
            is_unheld(part)
                && self.ledger.logs.get(origin).is_some_and(|log| part.blocks.last() <= log.watermark())
                && self.alerts.conditions_of(origin).contains(&AlertKind::Missing)
        };
        let is_cause = |part: &Part| match kind {
            AlertKind::Missing => is_unheld(part),
            _ if fleet.active(origin).is_none() => part.condition.is_hole,
            _ => part.condition.is_short && !is_called_missing(part),
        };
        self.ledger.history.logs.get(origin).is_some_and(|past| past.parts.0.iter().any(is_cause))
    }

    pub(super) fn review_complaints(&mut self, origin: &NodeId, presence: &Presence, fleet: &Fleet, now: Now) {
        let Some(past) = self.ledger.history.logs.get(origin) else { return };
        let round = self.rounds.logs.entry(origin.clone()).or_default();
        let (unheld, short) = (past.parts.span_where(is_unheld), past.parts.span_where(|part| part.condition.is_short));
        round.unheld_since = unheld.map(|_| round.unheld_since.unwrap_or(now.monotonic));
        round.short_since = short.map(|_| round.short_since.unwrap_or(now.monotonic));
        let Some(short_since) = round.short_since else { return };
        let patience = patience_with(origin, fleet);
        let grace = if presence.stopped.is_empty() {
            Default::default()
        } else {
            fleet.parameters(&origin.name).shutdown_grace()
        };
        let is_overdue = |since| now.monotonic >= since + patience + grace;
        let holes = past.parts.span_where(|part| part.condition.is_hole).filter(|_| is_overdue(short_since));
        // A closed log is held only to its lots, since what never left its host cannot be had.
        let is_active = fleet.active(origin).is_some();
        let unheld = unheld.filter(|_| is_active && round.unheld_since.is_some_and(is_overdue));
        let is_stuck = is_active && round.fruitless >= FRUITLESS_ROUNDS && is_overdue(short_since);
        let stuck = past.parts.span_where(|part| is_stuck && part.condition.is_short && !is_unheld(part));

        // An auditor that is cut off may hold the blocks, and their receipts with them.
        let has_reported = |auditor| self.fully_heard.get(auditor).is_some_and(|at| Some(*at) > round.unheld_since);
        let watermark = self.ledger.logs.get(origin).map_or(0, |log| log.watermark());
        let claimed = unheld.and_then(|unheld| Span::new(unheld.first(), unheld.last().min(watermark)));
        let missing = claimed.filter(|_| fleet.auditors_of(&origin.name).all(has_reported));
        let unexplained = unheld.filter(|unheld| missing != Some(*unheld));
        if missing.is_some() {
            self.alerts.raise_condition(origin, AlertKind::Missing, missing, UNACCOUNTED.into(), Vec::new(), now.wall);
        }
        if let Some(blocks) = covering(covering(unexplained, stuck), holes) {
            let detail = if holes.is_some() { NO_LOT.into() } else { too_few_copies(origin, fleet) };
            self.alerts.raise_condition(origin, AlertKind::UnderReplicated, Some(blocks), detail, Vec::new(), now.wall);
        }
        // Only now, or copies at the collector's own choice would forestall the alert.
        let Some(holes) = holes else { return };
        let known = std::mem::take(&mut round.holes);
        if known.is_empty() && !round.is_under_way() {
            self.ledger
                .history
                .logs
                .get_mut(origin)
                .into_iter()
                .for_each(|past| past.make_stale(holes, |it| it.condition.is_hole));
        }
        for hole in known {
            let key = PublicKey(std::array::from_fn(|_| self.spot_checks.random.u8(..)));
            self.draw_in_history(origin, hole, Draw { key, pool: fleet.pool() }, fleet);
        }
    }
}

fn is_unheld(part: &Part) -> bool {
    part.condition.state == RangeState::Unverified && part.condition.is_short
}
