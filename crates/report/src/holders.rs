//! Who holds which blocks of one log, by ranges.

use std::collections::{BTreeMap, BTreeSet};

use custos_evidence::{NodeId, Span};
use serde::{Deserialize, Serialize};

/// Ranges that do not overlap, by their first block. Neighbours with the same contents are one range.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub(crate) struct Holders {
    ranges: BTreeMap<u64, (u64, Holding)>,
    /// Ranges name their holders by place in this list, which is shorter than their names.
    names: Vec<NodeId>,
    /// Those places, in the order of their names. It is made again after loading.
    #[serde(skip)]
    by_name: Vec<u32>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Holding {
    /// Sorted.
    holders: Vec<u32>,
    /// Why no more copies will come.
    pub(crate) written_off: Option<Fate>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Fate {
    Tampered,
    Missing,
    Expired,
    /// Its node encrypted something else, so its copies are of no use.
    Spoiled,
    /// They are in the report's history, which sees to them.
    Archived,
}

static NOBODY: Holding = Holding { holders: Vec::new(), written_off: None };

impl Holding {
    pub(crate) fn is_expired(&self) -> bool {
        self.written_off == Some(Fate::Expired)
    }
}

impl Holders {
    pub(crate) fn add(&mut self, blocks: Span, holder: &NodeId) {
        if self.by_name.len() != self.names.len() {
            self.by_name = (0..self.names.len() as u32).collect();
            self.by_name.sort_unstable_by_key(|index| &self.names[*index as usize]);
        }
        let index = self.search(holder).unwrap_or_else(|place| {
            self.by_name.insert(place, self.names.len() as u32);
            self.names.push(holder.clone());
            self.names.len() as u32 - 1
        });
        self.change(blocks, |holding| {
            if let Err(place) = holding.holders.binary_search(&index) {
                holding.holders.insert(place, index);
            }
        });
    }

    pub(crate) fn remove(&mut self, blocks: Span, holder: &NodeId) {
        if let Some(index) = self.index_of(holder) {
            self.change(blocks, |holding| holding.holders.retain(|other| *other != index));
        }
    }

    pub(crate) fn write_off(&mut self, blocks: Span, fate: Fate) {
        self.change(blocks, |holding| holding.written_off = holding.written_off.or(Some(fate)));
    }

    /// The block up to which all have expired. Later ones may have too.
    pub(crate) fn expired(&self) -> u64 {
        self.ranges.get(&1).filter(|(_, holding)| holding.is_expired()).map_or(0, |(last, _)| *last)
    }

    /// Forgets who held the blocks, which is what keeps the report from growing for good.
    pub(crate) fn expire(&mut self, blocks: Span) {
        self.change(blocks, |holding| *holding = Holding { holders: Vec::new(), written_off: Some(Fate::Expired) });
    }

    /// The first block that has neither expired nor gone to history. No change reaches those before it.
    pub(crate) fn first_in_memory(&self) -> u64 {
        let after_expired = self.expired() + 1;
        let archived = self.ranges.get(&after_expired).filter(|(_, it)| it.written_off == Some(Fate::Archived));
        archived.map_or(after_expired, |(last, _)| last + 1)
    }

    pub(crate) fn len(&self) -> usize {
        self.ranges.len()
    }

    /// The last block before so many of the newest ranges.
    pub(crate) fn end_before_newest(&self, ranges: usize) -> Option<u64> {
        self.ranges.values().nth_back(ranges).map(|(last, _)| *last)
    }

    pub(crate) fn archive_up_to(&mut self, last: u64) {
        if last >= self.first_in_memory() {
            self.replace_beginning(self.expired() + 1, last, Fate::Archived);
        }
        // Or each log would come to list the whole fleet. A long backlog is not gone through for that again and again.
        if self.names.len() > self.ranges.len() {
            self.forget_unused_names();
        }
    }

    pub(crate) fn expire_archived_up_to(&mut self, last: u64) {
        self.replace_beginning(1, last, Fate::Expired);
        self.join_before(last + 1);
    }

    fn replace_beginning(&mut self, first: u64, last: u64, fate: Fate) {
        self.split_before(last + 1);
        self.ranges.extract_if(first..=last, |_, _| true).for_each(drop);
        self.ranges.insert(first, (last, Holding { holders: Vec::new(), written_off: Some(fate) }));
    }

    fn forget_unused_names(&mut self) {
        let used = BTreeSet::from_iter(self.ranges.values().flat_map(|(_, holding)| &holding.holders).copied());
        let used = Vec::from_iter(used);
        for index in self.ranges.values_mut().flat_map(|(_, holding)| &mut holding.holders) {
            *index = used.partition_point(|other| other < index) as u32;
        }
        self.names = used.iter().filter_map(|index| self.names.get(*index as usize).cloned()).collect();
        self.by_name = Vec::new();
    }

    /// Covers all of `blocks`, in order, those that nobody holds included.
    pub(crate) fn within(&self, blocks: Span) -> impl Iterator<Item = (Span, &Holding)> {
        let mut next = blocks.first();
        std::iter::from_fn(move || {
            let covering = self.ranges.range(..=next).next_back().filter(|(_, (last, _))| *last >= next);
            let (last, holding) = match covering {
                Some((_, (last, holding))) => (*last, holding),
                None => (self.ranges.range(next..).next().map_or(u64::MAX, |(first, _)| first - 1), &NOBODY),
            };
            let range = Span::new(next, last.min(blocks.last()))?;
            next = range.last() + 1;
            Some((range, holding))
        })
    }

    pub(crate) fn names<'a>(&'a self, holding: &'a Holding) -> impl Iterator<Item = &'a NodeId> {
        holding.holders.iter().filter_map(|&index| self.names.get(index as usize))
    }

    /// The ranges within `blocks` that `holder` has.
    pub(crate) fn held_by(&self, holder: &NodeId, blocks: Option<Span>) -> impl Iterator<Item = Span> {
        let ranges = self.index_of(holder).zip(blocks).into_iter();
        ranges
            .flat_map(|(index, blocks)| self.within(blocks).filter(move |(_, it)| it.holders.contains(&index)))
            .map(|(range, _)| range)
    }

    fn index_of(&self, holder: &NodeId) -> Option<u32> {
        match self.by_name.len() == self.names.len() {
            true => self.search(holder).ok(),
            false => self.names.iter().position(|name| name == holder).map(|index| index as u32),
        }
    }

    /// The holder's place in `names`, or else where it would go in `by_name`.
    fn search(&self, holder: &NodeId) -> Result<u32, usize> {
        self.by_name.binary_search_by(|index| self.names[*index as usize].cmp(holder)).map(|place| self.by_name[place])
    }

    fn change(&mut self, blocks: Span, change: impl Fn(&mut Holding)) {
        let Some(blocks) = Span::new(blocks.first().max(self.first_in_memory()), blocks.last()) else { return };
        self.split_before(blocks.first());
        self.split_before(blocks.last() + 1);
        let pieces: Vec<(Span, Holding)> =
            self.within(blocks).map(|(range, holding)| (range, holding.clone())).collect();
        for (range, mut holding) in pieces {
            if !holding.is_expired() {
                change(&mut holding);
            }
            self.ranges.insert(range.first(), (range.last(), holding));
            self.join_before(range.first());
        }
        self.join_before(blocks.last() + 1);
    }

    fn split_before(&mut self, number: u64) {
        if let Some((_, (last, holding))) =
            self.ranges.range_mut(..number).next_back().filter(|(_, (last, _))| *last >= number)
        {
            let right = (std::mem::replace(last, number - 1), holding.clone());
            self.ranges.insert(number, right);
        }
    }

    fn join_before(&mut self, number: u64) {
        let mut neighbours = self.ranges.range_mut(..=number).rev();
        if let (Some((&first, right)), Some((_, left))) = (neighbours.next(), neighbours.next())
            && (first, left.0 + 1, &left.1) == (number, number, &right.1)
        {
            left.0 = right.0;
            self.ranges.remove(&number);
        }
    }
}

#[cfg(test)]
mod tests {
    use custos_testkit::{name, seeded, span};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn ranges_say_what_a_list_of_every_block_would(changes in prop::collection::vec((1..30u64, 0..10u64, 0..3u32, any::<bool>()), 0..40)) {
            let (mut holders, mut model) = (Holders::default(), vec![BTreeSet::new(); 41]);
            for (first, more, generation, adds) in changes {
                let (blocks, holder) = (span(first, first + more), NodeId { name: name("n"), generation });
                if adds { holders.add(blocks, &holder) } else { holders.remove(blocks, &holder) }
                for number in blocks.numbers() {
                    let _ = if adds { model[number as usize].insert(holder.clone()) } else { model[number as usize].remove(&holder) };
                }
            }
            let set = |holding| holders.names(holding).cloned().collect::<BTreeSet<_>>();
            let ranges: Vec<_> = holders.within(span(1, 40)).map(|(range, holding)| (range, set(holding))).collect();
            let by_block: Vec<_> = ranges.iter().flat_map(|(range, set)| range.numbers().map(move |_| set.clone())).collect();
            prop_assert_eq!(by_block, &model[1..]);
            prop_assert!(ranges.windows(2).all(|pair| pair[0].1 != pair[1].1 || pair[0].1.is_empty()));
        }
    }
}
