//! The condition of blocks in history, by the rules that hold for those in memory.

use custos_evidence::{Fleet, NodeId, Span};

use super::journal::Record;
use super::parts::{Condition, Parts};
use super::roll::{Enrolled, Standing};
use crate::RangeState;
use crate::holders::Fate;
use crate::log::Log;
use crate::placement::{Piece, Placements, Survey};
use crate::presence::Presence;
use crate::repairs::Need;

pub(super) struct Judge<'a> {
    origin: &'a NodeId,
    fleet: &'a Fleet,
    presence: &'a Presence,
    roll: &'a [Enrolled],
    replicas: usize,
    sites: usize,
    /// The first block that has to have a lot.
    lots_begin: u64,
}

/// Blocks that repair has to see to, now or when an excused holder is back.
pub(super) struct Case<'a> {
    pub(super) survey: Survey<'a>,
    pub(super) piece: Piece<'a>,
    pub(super) need: Need,
    pub(super) passed_over: Vec<NodeId>,
}

impl<'a> Judge<'a> {
    pub(super) fn new(origin: &'a NodeId, fleet: &'a Fleet, presence: &'a Presence, roll: &'a [Enrolled]) -> Self {
        let lots_begin = fleet.lots_begin(origin).filter(|_| fleet.are_ranks_enough(origin));
        Self {
            origin,
            fleet,
            presence,
            roll,
            replicas: fleet.replicas_for(&origin.name),
            sites: fleet.sites_for(&origin.name),
            lots_begin: lots_begin.map_or(u64::MAX, |beginning| beginning.block),
        }
    }

    /// Adds the blocks to `parts`.
    pub(super) fn sum_up(
        &self,
        parts: &mut Parts,
        blocks: Span,
        record: &Record,
        fate: Option<Fate>,
        on_case: impl FnOnce(Case<'_>),
    ) -> Condition {
        let condition = self.judge(blocks, record, fate, on_case);
        let part = parts.extend(blocks, condition);
        for (number, _) in self.listed(record) {
            part.holders.insert(number);
            if condition.lacks_copies_or_sites {
                part.needed.insert(number);
            }
        }
        condition
    }

    pub(super) fn judge(
        &self,
        blocks: Span,
        record: &Record,
        fate: Option<Fate>,
        on_case: impl FnOnce(Case<'_>),
    ) -> Condition {
        let (copies, sites) = (self.listed(record).count(), count_sites(|| self.listed(record).map(|(_, it)| it)));
        let has_lot = record.ranks().next().is_some();
        let is_demanded = blocks.last() >= self.lots_begin && fate.is_none();
        let is_hole = is_demanded && !has_lot && !record.is_judged;
        let mut condition = Condition { copies, sites, is_hole: is_hole && copies > 0, ..Condition::UNKNOWN };
        let mut is_placed = !is_hole;
        if fate != Some(Fate::Expired) && !self.is_plainly_sound(record, copies, sites) {
            self.survey(blocks, record, fate, |case| {
                is_placed &= !is_demanded || case.need.ranks.is_empty();
                condition.is_needy = !case.need.is_none();
                condition.lacks_copies_or_sites = case.need.copies || case.need.sites;
                on_case(case);
            });
        }
        condition.is_short = fate.is_none() && (copies < self.replicas || !is_placed);
        condition.state = RangeState::of(fate, copies, copies >= self.replicas && sites >= self.sites && is_placed);
        condition
    }

    pub(super) fn listed(&self, record: &Record) -> impl Iterator<Item = (u32, &'a Standing)> {
        let roll = self.roll;
        let known = record.holders().filter_map(move |number| Some((number, &roll.get(number as usize)?.standing)));
        known.filter(|(_, standing)| standing.is_listed)
    }

    pub(super) fn holders(&self, record: &Record) -> impl Iterator<Item = &'a NodeId> {
        let roll = self.roll;
        record.holders().filter_map(move |number| Some(&roll.get(number as usize)?.id))
    }

    /// It spares nearly all blocks the survey, which takes ten times as long and would find nothing.
    fn is_plainly_sound(&self, record: &Record, copies: usize, sites: usize) -> bool {
        let standing = |number: u32| self.roll.get(number as usize).map(|holder| &holder.standing);
        let drawn = || record.ranks().take(self.replicas);
        let are_ranks_served = drawn().all(|rank| rank.holds())
            && count_sites(|| drawn().filter_map(|rank| standing(rank.number()))) >= self.sites;
        copies >= self.replicas.max(1)
            && sites >= self.sites
            && record.holders().all(|number| standing(number).is_some_and(|it| it.is_counted))
            && (are_ranks_served || record.ranks().next().is_none())
    }

    fn survey(&self, blocks: Span, record: &Record, fate: Option<Fate>, then: impl FnOnce(Case<'_>)) {
        let (mut log, placements) = (Log::default(), Placements::default());
        self.holders(record).for_each(|holder| log.holders.add(blocks, holder));
        fate.into_iter().for_each(|fate| log.holders.write_off(blocks, fate));
        let survey = Survey::of(self.origin, &log, &placements, self.presence, self.fleet);
        let Some((blocks, holding)) = log.holders.within(blocks).next() else { return };
        let piece = Piece::without_lot(blocks, holding);
        // A rank is a name, so a host that has recovered is owed what it was drawn for.
        let names = record.ranks().filter_map(|rank| Some(&self.roll.get(rank.number() as usize)?.id.name));
        let is_by_lot = self.fleet.lots_begin(self.origin).is_some_and(|beginning| blocks.last() >= beginning.block);
        let seated =
            names.filter(|name| is_by_lot && self.fleet.has_seat(name)).filter_map(|name| self.fleet.node(name));
        let ranks = survey.ranks_among(&piece, seated);
        let need = Need::of(&survey, &piece, ranks.lacking);
        then(Case { survey, piece, need, passed_over: ranks.passed_over });
    }
}

fn count_sites<'a, I: Iterator<Item = &'a Standing>>(holders: impl Fn() -> I) -> usize {
    let is_first_of_its_site =
        |(index, holder): &(usize, &Standing)| holders().take(*index).all(|it| it.site != holder.site);
    holders().enumerate().filter(is_first_of_its_site).count()
}
