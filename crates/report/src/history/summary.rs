//! What can be said of a log's history without reading it.

use custos_evidence::{Fleet, NodeId, Span};

use super::History;
use super::parts::Part;
use crate::log::Log;
use crate::{RangeState, RangeView, Report};

impl Report {
    /// A stale part is shown as if each holder that has stopped counting had been needed for all of it.
    pub(crate) fn archived_ranges(&self, origin: &NodeId, fleet: &Fleet) -> Vec<RangeView> {
        let history = &self.ledger.history;
        let is_listed = |holder: &NodeId| fleet.is_active_holder(holder) && !self.reach.undialable().contains(holder);
        let view = |part: &Part| {
            let all = Vec::from_iter(part.holders.iter().filter_map(|number| Some(&history.roll.get(number)?.id)));
            let holders: std::collections::BTreeSet<_> =
                all.iter().filter(|it| is_listed(it)).map(|it| it.name.clone()).collect();
            let lost = all.len() - holders.len();
            let (copies, sites) = (part.condition.copies.saturating_sub(lost), part.condition.sites);
            let sites = sites.saturating_sub(lost).max(copies.min(1));
            let is_enough = copies >= fleet.replicas_for(&origin.name) && sites >= fleet.sites_for(&origin.name);
            let state = match part.condition.state {
                RangeState::Replicated if !is_enough => RangeState::Partial,
                state => state,
            };
            let merged = holders.len() > copies;
            RangeView { first: part.blocks.first(), last: part.blocks.last(), state, copies, sites, holders, merged }
        };
        history.parts_of(origin).map(view).collect()
    }
}

impl History {
    /// No block up to this one is short of copies or not known to have them, on disk or in `log`.
    pub(crate) fn settled(&self, origin: &NodeId, log: &Log, fleet: &Fleet) -> u64 {
        let replicas = fleet.replicas_for(&origin.name);
        let is_short = |part: &&Part| match part.condition.state {
            RangeState::Unverified => true,
            RangeState::Replicated => part.condition.copies < replicas,
            _ => part.condition.is_short,
        };
        self.parts_of(origin).find(is_short).map_or(log.settled(), |part| part.blocks.first() - 1)
    }

    pub(crate) fn first_in_too_few_sites(&self, origin: &NodeId, fleet: &Fleet) -> Option<u64> {
        let too_few = 1..fleet.sites_for(&origin.name);
        self.parts_of(origin).find(|part| too_few.contains(&part.condition.sites)).map(|part| part.blocks.first())
    }

    /// The blocks on disk that have not expired, each with whether all of them are known to have a holder.
    pub(crate) fn kept_blocks(&self, origin: &NodeId) -> impl Iterator<Item = (Span, bool)> {
        let kept = self.parts_of(origin).filter(|part| part.condition.state != RangeState::Expired);
        let is_held =
            |part: &Part| part.holders.iter().next().is_some() && part.condition.state != RangeState::Unverified;
        kept.map(move |part| (part.blocks, is_held(part)))
    }

    pub(crate) fn last_expired(&self, origin: &NodeId) -> u64 {
        self.logs.get(origin).map_or(0, |past| past.last_expired)
    }

    pub(crate) fn may_have(&self, origin: &NodeId, holder: &NodeId) -> bool {
        self.roll.find(holder).is_some_and(|number| self.parts_of(origin).any(|part| part.holders.contains(number)))
    }

    /// Whether blocks on disk may still need the copy of a node that is leaving.
    pub(crate) fn needs(&self, origin: &NodeId, node: &NodeId) -> bool {
        let number = self.roll.find(node);
        let needs_it = |part: &Part| match origin.name == node.name {
            true => part.is_stale || part.condition.lacks_copies_or_sites,
            false => number.is_some_and(|it| part.needed.contains(it) || (part.is_stale && part.holders.contains(it))),
        };
        self.parts_of(origin).any(|part| part.condition.is_unread || needs_it(part))
    }

    /// Those that are inspected only to see that their repair has worked count if `or_needy`.
    pub(super) fn stale_blocks(&self, or_needy: bool) -> u64 {
        let parts = self.logs.values().flat_map(|past| &past.parts.0);
        let stale = parts.filter(|part| part.is_due() && (or_needy || !part.condition.is_needy));
        stale.map(|part| part.blocks.count()).fold(0, u64::saturating_add)
    }

    fn parts_of(&self, origin: &NodeId) -> impl Iterator<Item = &Part> + use<'_> {
        self.logs.get(origin).into_iter().flat_map(|past| &past.parts.0)
    }
}
