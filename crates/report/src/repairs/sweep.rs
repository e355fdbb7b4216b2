//! A pass over one log's ranges, which makes one order of repair after another.

use std::collections::BTreeMap;
use std::time::Duration;

use custos_evidence::repair::{MAX_BLOCKS, MAX_RUNS, Repair};
use custos_evidence::{NodeId, Span};

use super::choice::{Attempt, Need};
use crate::placement::{Piece, Survey};
use crate::runs::push_joined;

/// Working out a lot's ranks takes about as long as looking at so many ranges.
const COST_OF_RANKS: usize = 4;
/// A search for a new holder goes through the whole fleet. So many nodes take about as long as one range.
const NODES_PER_RANGE: usize = 10;

#[derive(Default)]
pub(super) struct Sweep {
    /// Every block up to this one has its copies, or can never get any.
    pub(super) sound: u64,
    /// Where this pass has come to.
    pub(super) passed: u64,
    /// Each pass tries other nodes.
    pub(super) passes: u64,
    /// The last repair brought nothing. Its source may have signed for blocks that it does not have.
    pub(super) has_failed: bool,
    pub(super) rests_until: Duration,
    /// The lowest block that each excused holder is owed when it is back.
    pub(super) passed_over: BTreeMap<NodeId, u64>,
}

impl Sweep {
    /// Blocks above `limit` are still being given out by their origin, but a leaving holder does not wait for that.
    pub(super) fn next(&mut self, survey: &Survey<'_>, end: u64, limit: u64, budget: &mut usize) -> Option<Repair> {
        let mut repair = None::<Repair>;
        let mut is_by_rank = false;
        for piece in Span::new(self.passed.max(self.sound) + 1, end).into_iter().flat_map(|rest| survey.pieces(rest)) {
            if *budget == 0 {
                break;
            }
            let need = self.need_of(survey, &piece, budget);
            let (blocks, holders) = (piece.blocks, Vec::from_iter(survey.holders(&piece)));
            if need.is_none() && self.sound + 1 == blocks.first() {
                self.sound = blocks.last();
            }
            let is_leaving = holders.iter().any(|holder| survey.presence.leaving.contains(holder));
            let last = if is_leaving { blocks.last() } else { blocks.last().min(limit) };
            let due = Span::new(blocks.first(), last).filter(|_| !need.is_none());
            if due.is_some() && repair.is_none() {
                repair = Attempt { number: self.passes, has_failed: self.has_failed }.pick(survey, &piece, &need);
                *budget = budget.saturating_sub(survey.presence.counted.len() / NODES_PER_RANGE);
                is_by_rank = repair.as_ref().is_some_and(|repair| need.ranks.contains(&repair.to));
            }
            let Some((due, repair)) = due.zip(repair.as_mut()) else {
                self.passed = blocks.last();
                continue;
            };
            let has_them = holders.contains(&&repair.from) || repair.from.name == survey.origin.name;
            let is_of_use = need.ranks.contains(&repair.to)
                || (!is_by_rank && (need.copies || (need.sites && survey.adds_a_site(piece.holding, &repair.to))));
            let fits = has_them && is_of_use && !holders.contains(&&repair.to) && repair.runs.len() < MAX_RUNS;
            let room = MAX_BLOCKS - repair.block_count();
            let Some(run) = Span::new(due.first(), due.last().min(due.first() - 1 + room)).filter(|_| fits) else {
                break;
            };
            push_joined(&mut repair.runs, run);
            self.passed = run.last();
            if run != due {
                break;
            }
        }
        repair.filter(|repair| !repair.runs.is_empty())
    }

    pub(super) fn begin_anew(&mut self, rests_until: Duration) {
        self.passed = 0;
        self.passes += 1;
        self.rests_until = rests_until;
    }

    fn need_of<'a>(&mut self, survey: &Survey<'a>, piece: &Piece<'a>, budget: &mut usize) -> Need {
        let ranks = survey.ranks(piece);
        *budget = budget.saturating_sub(if ranks.is_some() { COST_OF_RANKS } else { 1 });
        let ranks = ranks.unwrap_or_default();
        for holder in ranks.passed_over {
            let lowest = self.passed_over.entry(holder).or_insert(u64::MAX);
            *lowest = piece.blocks.first().min(*lowest);
        }
        Need::of(survey, piece, ranks.lacking)
    }
}

#[cfg(test)]
mod tests {
    use custos_testkit::{TestFleet, add_strangers, span};

    use super::*;
    use crate::log::Log;
    use crate::placement::Placements;
    use crate::presence::Presence;

    #[test]
    fn searches_that_find_no_new_holder_use_up_the_budget_by_the_size_of_the_fleet() {
        let mut mesh = TestFleet::of_peers(3, 2);
        mesh.change_roster(|roster| add_strangers(roster, 997));
        let mut log = Log::default();
        (1..=100).for_each(|block| log.holders.add(span(block, block), &mesh.nodes[1 + block as usize % 2].id));
        let mut presence = Presence::default();
        presence.counted = mesh.fleet.active_nodes().map(|node| node.id()).collect();
        let placements = Placements::default();
        let survey = Survey::of(&mesh.nodes[0].id, &log, &placements, &presence, &mesh.fleet);

        let (mut sweep, mut budget) = (Sweep::default(), 1000);
        assert!(sweep.next(&survey, 100, 100, &mut budget).is_none());
        assert_eq!((sweep.passed, budget), (10, 0));
    }
}
