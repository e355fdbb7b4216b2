//! The report as people and programs read it: the paper's Table III, by ranges.

use std::collections::BTreeSet;

use custos_evidence::roster::{Backend, Node, Role};
use custos_evidence::terms::Placement;
use custos_evidence::{Fleet, Name, NodeId, Span, Timestamp};
use serde::{Deserialize, Serialize};

use crate::holders::{Fate, Holding};
use crate::log::Log;
use crate::{AlertKind, Report};

#[derive(Debug)]
pub struct NodeView {
    pub node: NodeId,
    pub role: Role,
    pub backend: Backend,
    pub revoked: bool,
    /// The roster has pinned its last header, or the delegate has replaced it.
    pub closed: bool,
    /// Its last header is a stop block.
    pub stopped: bool,
    /// The highest block known.
    pub blocks: u64,
    /// The copies that each block should have.
    pub replicas: usize,
    /// The sites that they should span.
    pub sites: usize,
    pub site: Option<Name>,
    pub placement: Placement,
    /// The terms have its next blocks encrypted.
    pub encrypts: bool,
    pub plain_blocks: Vec<Span>,
    pub last_audit: Option<Timestamp>,
    /// As a holder, since the collector started: checks passed, and checks failed or unanswered.
    pub spot_checks: (u64, u64),
    /// What is wrong with it now, even if the alert was acknowledged.
    pub conditions: Vec<AlertKind>,
    pub ranges: Vec<RangeView>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RangeView {
    pub first: u64,
    pub last: u64,
    pub state: RangeState,
    /// The fewest copies that any block of the range has.
    pub copies: usize,
    /// The fewest sites that any block of the range lies in.
    #[serde(default)]
    pub sites: usize,
    pub holders: BTreeSet<Name>,
    /// If so, each holder has only part of the range.
    pub merged: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RangeState {
    /// Verified and held by r auditors in enough sites, and under lots by those that were drawn.
    Replicated,
    /// Verified and held by some, so far.
    Partial,
    /// Known only from a signed head.
    Unverified,
    Tampered,
    Missing,
    /// Past the roster's retention.
    Expired,
}

impl RangeState {
    pub(crate) fn of(written_off: Option<Fate>, copies: usize, is_as_demanded: bool) -> Self {
        match (written_off, copies) {
            (Some(Fate::Spoiled), _) | (Some(Fate::Tampered), 0) => Self::Tampered,
            (Some(Fate::Expired), 0) => Self::Expired,
            (Some(_), 0) => Self::Missing,
            (None, 0) => Self::Unverified,
            _ if is_as_demanded => Self::Replicated,
            _ => Self::Partial,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Replicated => "replicated",
            Self::Partial => "partial",
            Self::Unverified => "unverified",
            Self::Tampered => "tampered",
            Self::Missing => "missing",
            Self::Expired => "expired",
        }
    }
}

/// What can be said of a node without going through its history.
#[derive(Debug, Default)]
pub struct Glance {
    pub blocks: u64,
    /// The blocks from the oldest that is short of copies on.
    pub lag: u64,
    pub first_in_too_few_sites: Option<u64>,
    pub is_stopped: bool,
    pub last_audit: Option<Timestamp>,
}

impl Report {
    pub fn glance(&self, node: &Node, fleet: &Fleet) -> Glance {
        let (id, history) = (node.id(), &self.ledger.history);
        let crowded = |log: &Log| history.first_in_too_few_sites(&id, fleet).or(log.first_in_too_few_sites());
        let glance = |log: &Log| Glance {
            blocks: log.head(),
            lag: if node.role.logs() { log.head().saturating_sub(history.settled(&id, log, fleet)) } else { 0 },
            first_in_too_few_sites: crowded(log).filter(|_| node.role.logs()),
            is_stopped: log.is_stopped(),
            last_audit: log.last_audit,
        };
        self.ledger.logs.get(&node.id()).map(glance).unwrap_or_default()
    }

    /// One view for each key generation of `node`. The newest `exact` ranges have one set of holders each, as far as they
    /// are in memory, and older ones are merged by state.
    pub fn view(&self, node: &Node, exact: usize, fleet: &Fleet) -> Vec<NodeView> {
        let views = node.generations.iter().zip(1..).map(|(generation, number)| {
            let id = NodeId { name: node.name.clone(), generation: number };
            let (log, replicas) = (self.ledger.logs.get(&id), fleet.replicas_for(&node.name));
            let standing = self.spot_checks.standing(&id);
            NodeView {
                role: node.role,
                backend: generation.backend,
                revoked: node.revoked,
                closed: generation.closed.is_some() || (number as usize) < node.generations.len(),
                stopped: log.is_some_and(Log::is_stopped),
                blocks: log.map_or(0, |log| log.end(&id, fleet)),
                replicas,
                sites: fleet.sites_for(&node.name),
                site: fleet.site_of(&node.name).cloned(),
                placement: fleet.placement_of(&id),
                encrypts: fleet.active(&id).is_some() && fleet.epoch_for(&node.name).is_some(),
                plain_blocks: log
                    .filter(|_| node.role.logs())
                    .map(|log| self.plain_blocks(&id, log, fleet))
                    .unwrap_or_default(),
                last_audit: log.and_then(|log| log.last_audit),
                spot_checks: standing.map_or((0, 0), |standing| (standing.passed, standing.not_passed)),
                ranges: log
                    .filter(|_| node.role.logs())
                    .map(|log| self.ranges(&id, log, exact, fleet))
                    .unwrap_or_default(),
                conditions: self.alerts.conditions_of(&id),
                node: id,
            }
        });
        views.collect()
    }

    fn ranges(&self, origin: &NodeId, log: &Log, exact: usize, fleet: &Fleet) -> Vec<RangeView> {
        let end = log.end(origin, fleet);
        let unplaced = Vec::from_iter(self.placements.unplaced(origin, end, fleet));
        let cuts = unplaced.iter().flat_map(|blocks| [blocks.first(), blocks.last() + 1]);
        let cuts = Vec::from_iter([1].into_iter().chain(cuts).chain([end + 1]));
        let parts = || cuts.windows(2).filter_map(|pair| Span::new(pair[0], pair[1] - 1));
        let all = || parts().flat_map(|part| log.holders.within(part));
        let is_placed = |blocks: Span| {
            let next = unplaced.get(unplaced.partition_point(|it| it.last() < blocks.first()));
            next.is_none_or(|it| it.overlap(blocks).is_none())
        };
        let (wanted_copies, wanted_sites) = (fleet.replicas_for(&origin.name), fleet.sites_for(&origin.name));
        let view = |(blocks, holding): (Span, &Holding)| {
            let holders = log.counted_holders(holding, fleet, self.reach.undialable());
            let holders: BTreeSet<Name> = holders.map(|holder| holder.name.clone()).collect();
            let (copies, sites) = (holders.len(), fleet.sites_spanned(&holders));
            let is_as_demanded = copies >= wanted_copies && sites >= wanted_sites && is_placed(blocks);
            let state = RangeState::of(holding.written_off, copies, is_as_demanded);
            RangeView { first: blocks.first(), last: blocks.last(), state, copies, sites, holders, merged: false }
        };
        let expired = all().take_while(|(_, holding)| holding.is_expired()).map(view);
        let in_memory = || all().filter(|(blocks, _)| blocks.first() >= log.holders.first_in_memory());
        let on_disk = self.archived_ranges(origin, fleet).into_iter().filter(|range| range.first <= end);
        let older =
            Vec::from_iter(expired.chain(on_disk.map(|range| RangeView { last: range.last.min(end), ..range })));
        let to_merge = older.len() + in_memory().count().saturating_sub(exact);
        let mut ranges: Vec<RangeView> = Vec::new();
        for (index, range) in older.into_iter().chain(in_memory().map(view)).enumerate() {
            match ranges.last_mut().filter(|last| index < to_merge && last.state == range.state) {
                Some(last) => {
                    last.last = range.last;
                    last.copies = last.copies.min(range.copies);
                    last.sites = last.sites.min(range.sites);
                    last.merged = true;
                    last.holders.extend(range.holders);
                }
                None => ranges.push(range),
            }
        }
        ranges
    }
}
