//! What stays in memory of a log's history: a few parts, each with the worst that is true of any of its blocks.

use custos_evidence::Span;
use serde::{Deserialize, Serialize};

use super::roll::HolderSet;
use crate::RangeState;

/// Past this, the neighbours that differ least become one.
const MAX_PARTS: usize = 64;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Part {
    pub(super) blocks: Span,
    pub(super) condition: Condition,
    /// The listed holders of any of its blocks.
    pub(super) holders: HolderSet,
    /// Those of the blocks that lack copies or sites.
    pub(super) needed: HolderSet,
    /// Something has changed since the disk was read for it.
    pub(super) is_stale: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Condition {
    pub(super) state: RangeState,
    pub(super) copies: usize,
    pub(super) sites: usize,
    /// It lacks copies, or those of its drawn holders, and no finding explains that.
    pub(super) is_short: bool,
    /// It has no lot, and should.
    pub(super) is_hole: bool,
    /// Repair has something to do.
    pub(super) is_needy: bool,
    pub(super) lacks_copies_or_sites: bool,
    /// While the report is rebuilt, its receipts may be still to come. Nothing is made of it until then.
    pub(super) is_unread: bool,
}

/// In order, with no gap between them.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Parts(pub(super) Vec<Part>);

impl Condition {
    pub(super) const UNKNOWN: Self = Self {
        state: RangeState::Unverified,
        copies: 0,
        sites: 0,
        is_short: false,
        is_hole: false,
        is_needy: false,
        lacks_copies_or_sites: false,
        is_unread: false,
    };
    pub(super) const UNREAD: Self = Self { is_unread: true, ..Self::UNKNOWN };

    pub(super) fn is_sound(&self) -> bool {
        matches!(self.state, RangeState::Replicated | RangeState::Expired) && !self.is_needy
    }

    fn and(self, other: Self) -> Self {
        match (self.state, other.state) {
            (RangeState::Expired, _) => other,
            (_, RangeState::Expired) => self,
            _ => Self {
                state: std::cmp::max_by_key(self.state, other.state, |state| gravity(*state)),
                copies: self.copies.min(other.copies),
                sites: self.sites.min(other.sites),
                is_short: self.is_short || other.is_short,
                is_hole: self.is_hole || other.is_hole,
                is_needy: self.is_needy || other.is_needy,
                lacks_copies_or_sites: self.lacks_copies_or_sites || other.lacks_copies_or_sites,
                is_unread: self.is_unread || other.is_unread,
            },
        }
    }

    fn is_like(&self, other: &Self) -> bool {
        (self.state, self.is_needy, self.is_unread) == (other.state, other.is_needy, other.is_unread)
    }
}

impl Part {
    pub(super) fn new(blocks: Span, condition: Condition) -> Self {
        Self { blocks, condition, holders: HolderSet::default(), needed: HolderSet::default(), is_stale: false }
    }

    pub(super) fn is_due(&self) -> bool {
        self.is_stale && !self.condition.is_unread
    }

    fn take_in(&mut self, next: &Self) {
        self.blocks = self.blocks.hull(next.blocks);
        self.condition = self.condition.and(next.condition);
        self.holders.add_all(&next.holders);
        self.needed.add_all(&next.needed);
        self.is_stale |= next.is_stale;
    }
}

impl Parts {
    /// Adds the next blocks, and gives the part that they are in.
    pub(super) fn extend(&mut self, blocks: Span, condition: Condition) -> &mut Part {
        match self.0.last_mut().filter(|last| last.condition.is_like(&condition)) {
            Some(last) => last.take_in(&Part::new(blocks, condition)),
            None => {
                self.limit();
                self.0.push(Part::new(blocks, condition));
            }
        }
        let last = self.0.len() - 1;
        &mut self.0[last]
    }

    /// `new` may also follow the last part.
    pub(super) fn replace(&mut self, new: Self) {
        let Some(blocks) = new.span() else { return };
        let old = self.isolate(blocks);
        self.0.splice(old, new.0);
        self.tidy();
    }

    /// Cuts the parts at the ends of `blocks`, and changes those within for which `is_affected` holds.
    pub(super) fn change(&mut self, blocks: Span, is_affected: impl Fn(&Part) -> bool, change: impl Fn(&mut Part)) {
        if self.within(blocks).any(&is_affected) {
            let within = self.isolate(blocks);
            self.0[within].iter_mut().filter(|part| is_affected(part)).for_each(change);
            self.tidy();
        }
    }

    pub(super) fn within(&self, blocks: Span) -> impl Iterator<Item = &Part> {
        self.0.iter().filter(move |part| part.blocks.overlap(blocks).is_some())
    }

    pub(super) fn span(&self) -> Option<Span> {
        Some(self.0.first()?.blocks.hull(self.0.last()?.blocks))
    }

    /// From the first such part to the last.
    pub(super) fn span_where(&self, is_wanted: impl Fn(&Part) -> bool) -> Option<Span> {
        self.0.iter().filter(|part| is_wanted(part)).map(|part| part.blocks).reduce(Span::hull)
    }

    /// The first run of blocks that are to be inspected.
    pub(super) fn first_due(&self) -> Option<Span> {
        let run = self.0.iter().skip_while(|part| !part.is_due()).take_while(|part| part.is_due());
        run.map(|part| part.blocks).reduce(Span::hull)
    }

    pub(super) fn last_unread(&self) -> Option<u64> {
        self.span_where(|part| part.condition.is_unread).map(Span::last)
    }

    fn isolate(&mut self, blocks: Span) -> std::ops::Range<usize> {
        self.split_before(blocks.first())..self.split_before(blocks.last() + 1)
    }

    /// Gives the number of parts before that block.
    fn split_before(&mut self, block: u64) -> usize {
        let index = self.0.partition_point(|part| part.blocks.last() < block);
        let halves = self
            .0
            .get(index)
            .and_then(|part| Span::new(part.blocks.first(), block - 1).zip(Span::new(block, part.blocks.last())));
        let Some((left, right)) = halves else { return index };
        self.0.insert(index, Part { blocks: left, ..self.0[index].clone() });
        self.0[index + 1].blocks = right;
        index + 1
    }

    fn tidy(&mut self) {
        self.0.dedup_by(|next, part| {
            let is_alike = part.condition.is_like(&next.condition) && part.is_stale == next.is_stale;
            if is_alike {
                part.take_in(next);
            }
            is_alike
        });
        self.limit();
    }

    /// The first part stays as it is, since what has expired from the beginning on has to be known exactly. Stale parts
    /// keep to themselves, or an inspection would never come to an end.
    pub(super) fn limit(&mut self) {
        while self.0.len() > MAX_PARTS {
            let cost = |index: &usize| {
                let [one, next] = [&self.0[*index - 1], &self.0[*index]];
                let worse = gravity(one.condition.state).max(gravity(next.condition.state));
                (one.is_stale != next.is_stale, worse, one.blocks.count() + next.blocks.count())
            };
            let Some(index) = (2..self.0.len()).min_by_key(cost) else { return };
            let next = self.0.remove(index);
            self.0[index - 1].take_in(&next);
        }
    }
}

fn gravity(state: RangeState) -> u8 {
    match state {
        RangeState::Expired => 0,
        RangeState::Replicated => 1,
        RangeState::Partial => 2,
        RangeState::Missing => 3,
        RangeState::Tampered => 4,
        // It is the only one of the three without a finding, so its alert must not be lost.
        RangeState::Unverified => 5,
    }
}
