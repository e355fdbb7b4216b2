//! Jobs that look something up in history: a copy to check, the holders that a reader needs, or a log's exact ranges.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use custos_evidence::{Fleet, Name, NodeId, Span, Timestamp, Window};
use custos_protocol::wire::Wanted;

use super::journal::Record;
use super::judging::Judge;
use super::past::seconds;
use super::reading::{Archive, Snapshot};
use crate::holders::Fate;
use crate::presence::Presence;
use crate::{RangeView, Report, SpotCheck};

const MAX_WISHES: usize = 1 << 15;
/// No lookup reads more stretches in a row.
const STRETCHES_PER_LOOKUP: usize = 4;
/// A reader needs the holders of the blocks on either side too, to see that it has missed nothing.
const RANGES_TO_SPARE: usize = 3;

/// A copy on disk that is to be spot-checked.
pub(super) struct Wish {
    origin: NodeId,
    blocks: Span,
    /// Or else any.
    holder: Option<NodeId>,
    is_newest_first: bool,
}

pub struct Sample {
    snapshot: Snapshot,
    wish: Wish,
    random: u64,
}

pub struct Sampled {
    check: Option<SpotCheck>,
    is_suspected: bool,
    /// The file says nothing of the block that was drawn.
    unmentioned: Option<(NodeId, Span)>,
}

/// The holders of some blocks.
pub struct HoldersLookup {
    wanted: Wanted,
    snapshot: Option<Snapshot>,
    /// Of all that is on disk.
    archived_holders: BTreeSet<Name>,
    in_memory: Vec<Dated>,
}

#[derive(Clone)]
struct Dated {
    blocks: Span,
    date: u64,
    holders: Vec<Name>,
}

/// The newest ranges of a log's history, each with its own holders.
pub struct CloserLook {
    snapshot: Snapshot,
    presence: Arc<Presence>,
}

impl Report {
    /// Has the first copy of these blocks that history knows of checked, or the last.
    pub(crate) fn wish_for_check(
        &mut self,
        origin: &NodeId,
        blocks: Span,
        holder: Option<&NodeId>,
        is_newest_first: bool,
    ) {
        let history = &self.ledger.history;
        let blocks = history.archived(origin, blocks).filter(|_| holder.is_none_or(|it| history.may_have(origin, it)));
        if let Some(blocks) = blocks.filter(|_| self.rounds.wishes.len() < MAX_WISHES) {
            self.rounds.wishes.push_back(Wish {
                origin: origin.clone(),
                blocks,
                holder: holder.cloned(),
                is_newest_first,
            });
        }
    }

    pub(super) fn next_sample(&mut self) -> Option<Box<Sample>> {
        while !self.rounds.is_sampling {
            let wish = self.rounds.wishes.pop_front()?;
            if let Some(snapshot) = self.ledger.history.snapshot(&wish.origin, wish.blocks) {
                self.rounds.is_sampling = true;
                return Some(Box::new(Sample { snapshot, wish, random: self.spot_checks.random.u64(..) }));
            }
        }
        None
    }

    pub fn handle_sample(&mut self, sampled: Result<Sampled>) {
        self.rounds.is_sampling = false;
        let Ok(Sampled { check, is_suspected, unmentioned }) = sampled else { return };
        check.into_iter().for_each(|check| self.spot_checks.add_sample(check, is_suspected));
        // So damage to the files is found before they are needed.
        if let Some((origin, block)) = unmentioned {
            let past = self.ledger.history.logs.get_mut(&origin);
            past.into_iter().for_each(|past| past.make_stale(block, |part| part.condition.copies > 0));
        }
    }

    /// `None` if the report cannot say.
    pub fn holders_lookup(&self, origin: &NodeId, wanted: Wanted) -> Option<HoldersLookup> {
        let past = self.ledger.history.logs.get(origin)?;
        let is_dated_twice =
            |window: Window| past.clock_steps.iter().any(|step| step.overlaps(window.since, window.until));
        if past.parts.last_unread().is_some() || matches!(wanted, Wanted::Window(window) if is_dated_twice(window)) {
            return None;
        }
        self.lookup(origin, wanted)
    }

    fn lookup(&self, origin: &NodeId, wanted: Wanted) -> Option<HoldersLookup> {
        let (log, history) = (self.ledger.logs.get(origin)?, &self.ledger.history);
        let past = history.logs.get(origin)?;
        // The ranges are cut where receipts end, since only those blocks have a date.
        let (mut in_memory, mut first) = (Vec::new(), log.holders.first_in_memory());
        for last in past.dates.keys().copied().chain([log.head()]) {
            for (blocks, holding) in Span::new(first, last).into_iter().flat_map(|part| log.holders.within(part)) {
                let holders = log.holders.names(holding).map(|holder| holder.name.clone()).collect();
                in_memory.push(Dated { blocks, date: past.dates.get(&last).copied().unwrap_or(u64::MAX), holders });
            }
            first = first.max(last + 1);
        }
        let numbers = past.parts.0.iter().flat_map(|part| part.holders.iter());
        let archived_holders = numbers.filter_map(|number| Some(history.roll.get(number)?.id.name.clone())).collect();
        let snapshot = history.snapshot(origin, Span::new(1, Span::MAX)?);
        Some(HoldersLookup { wanted, snapshot, archived_holders, in_memory })
    }

    /// For each log that is under no hold: its highest expired block, and a lookup for [`HoldersLookup::last_before`].
    pub fn age_lookups(&self, cutoff: Timestamp, fleet: &Fleet) -> Vec<(u64, HoldersLookup)> {
        let lookup = |(origin, log): (&NodeId, &crate::log::Log)| {
            let is_kept = fleet.roster().retention.hold_on(&origin.name).is_some();
            let lookup =
                self.lookup(origin, Wanted::Window(Window { since: cutoff, until: cutoff })).filter(|_| !is_kept)?;
            Some((log.holders.expired().max(log.last_expired.unwrap_or(0)), lookup))
        };
        self.ledger.logs.iter().filter_map(lookup).collect()
    }

    /// The logs with a copy that is about to be checked.
    pub(crate) fn logs_to_check(&self) -> impl Iterator<Item = &NodeId> {
        self.rounds.wishes.iter().map(|wish| &wish.origin).chain(self.spot_checks.queued_logs())
    }

    /// `None` if the log has nothing on disk that is known.
    pub fn closer_look(&self, origin: &NodeId) -> Option<CloserLook> {
        let unread = self.ledger.history.logs.get(origin)?.parts.last_unread().unwrap_or(0);
        let snapshot = self.ledger.history.snapshot(origin, Span::new(unread + 1, Span::MAX)?)?;
        Some(CloserLook { snapshot, presence: Arc::clone(&self.rounds.presence) })
    }
}

impl Sample {
    pub fn run(&self, fleet: &Fleet, archive: &dyn Archive) -> Result<Sampled> {
        let Self { snapshot, wish, random } = self;
        let mut sampled = Sampled { check: None, is_suspected: wish.holder.is_some(), unmentioned: None };
        let stretches: Vec<_> = match wish.is_newest_first {
            true => snapshot.stretches().rev().take(STRETCHES_PER_LOOKUP).collect(),
            false => snapshot.stretches().take(STRETCHES_PER_LOOKUP).collect(),
        };
        let copy_in = |(blocks, record): (Span, &Record)| {
            let holders = record.holders().filter_map(|number| Some(&snapshot.holder(number)?.id));
            let is_wanted = |holder: &&NodeId| {
                fleet.is_active_holder(holder) && wish.holder.as_ref().is_none_or(|it| it == *holder)
            };
            let holder = fastrand::Rng::with_seed(*random).choice(Vec::from_iter(holders.filter(is_wanted)))?;
            Some(SpotCheck { holder: holder.clone(), origin: wish.origin.clone(), block: blocks.first() })
        };
        for stretch in stretches {
            let (records, _) = snapshot.read(stretch, archive)?;
            let first = Span::single(snapshot.blocks.first()).filter(|it| snapshot.stretches.of(it.first()) == stretch);
            if let Some(first) = first.filter(|first| records.within(*first).next().is_none()) {
                sampled.unmentioned = Some((wish.origin.clone(), first));
            }
            let mut copies = records.within(snapshot.blocks).filter_map(copy_in);
            sampled.check = if wish.is_newest_first { copies.next_back() } else { copies.next() };
            if sampled.check.is_some() {
                break;
            }
        }
        Ok(sampled)
    }
}

impl HoldersLookup {
    /// `None` if the report cannot say.
    pub fn run(&self, archive: &dyn Archive) -> Result<Option<Vec<Name>>> {
        let stretches = Vec::from_iter(self.snapshot.iter().flat_map(Snapshot::stretches));
        let load = |index: usize| self.load(stretches.get(index), archive);
        let is_before = |range: &Dated| self.is_before(range);
        let is_not_after = |range: &Dated| match self.wanted {
            Wanted::Blocks(blocks) => range.blocks.last() < blocks.last(),
            Wanted::Window(window) => range.date <= seconds(window.until),
        };
        let (first, last) =
            (self.find(&stretches, &is_before, archive)?, self.find(&stretches, &is_not_after, archive)?);
        if last.saturating_sub(first) >= STRETCHES_PER_LOOKUP {
            let in_memory = self.in_memory.iter().flat_map(|range| &range.holders);
            return Ok(Some(Vec::from_iter(BTreeSet::from_iter(
                self.archived_holders.iter().chain(in_memory).cloned(),
            ))));
        }
        let around = first.saturating_sub(1)..=stretches.len().min(last + 1);
        let ranges = around.map(load).collect::<Result<Vec<_>>>()?.concat();
        let first = ranges.partition_point(is_before).saturating_sub(RANGES_TO_SPARE);
        let wanted = ranges.iter().take(ranges.partition_point(is_not_after) + 1 + RANGES_TO_SPARE).skip(first);
        // Release 0.1 kept no dates.
        let is_undated = matches!(self.wanted, Wanted::Window(_)) && wanted.clone().any(|range| range.date == 0);
        Ok((!is_undated).then(|| Vec::from_iter(BTreeSet::from_iter(wanted.flat_map(|range| range.holders.clone())))))
    }

    /// The last block of the last range that lies before what is wanted, or 0.
    pub fn last_before(&self, archive: &dyn Archive) -> Result<u64> {
        let stretches = Vec::from_iter(self.snapshot.iter().flat_map(Snapshot::stretches));
        let ranges =
            self.load(stretches.get(self.find(&stretches, &|range| self.is_before(range), archive)?), archive)?;
        let in_earlier_stretches =
            ranges.first().map_or(self.snapshot.as_ref().map_or(0, |it| it.blocks.last()), |it| it.blocks.first() - 1);
        Ok(ranges
            .iter()
            .take_while(|range| self.is_before(range))
            .last()
            .map_or(in_earlier_stretches, |it| it.blocks.last()))
    }

    fn is_before(&self, range: &Dated) -> bool {
        match self.wanted {
            Wanted::Blocks(blocks) => range.blocks.last() < blocks.first(),
            Wanted::Window(window) => range.date < seconds(window.since),
        }
    }

    /// The place of the first stretch whose last range is not such a one. The ranges in memory come after all stretches.
    fn find(&self, stretches: &[u64], is_such: &dyn Fn(&Dated) -> bool, archive: &dyn Archive) -> Result<usize> {
        let (mut low, mut high) = (0, stretches.len());
        while low < high {
            let middle = low.midpoint(high);
            let is_later = self.load(stretches.get(middle), archive)?.last().is_none_or(is_such);
            (low, high) = if is_later { (middle + 1, high) } else { (low, middle) };
        }
        Ok(low)
    }

    /// With no stretch, the ranges in memory.
    fn load(&self, stretch: Option<&u64>, archive: &dyn Archive) -> Result<Vec<Dated>> {
        match self.snapshot.as_ref().zip(stretch) {
            Some((snapshot, stretch)) => dated_ranges(snapshot, *stretch, archive),
            None => Ok(self.in_memory.clone()),
        }
    }
}

fn dated_ranges(snapshot: &Snapshot, stretch: u64, archive: &dyn Archive) -> Result<Vec<Dated>> {
    let (records, _) = snapshot.read(stretch, archive)?;
    let held = records.within(snapshot.blocks).filter(|(_, record)| record.holders().next().is_some());
    let dated = held.map(|(blocks, record)| {
        let holders = record.holders().filter_map(|number| Some(snapshot.holder(number)?.id.name.clone()));
        Dated { blocks, date: record.date, holders: holders.collect() }
    });
    Ok(dated.collect())
}

impl CloserLook {
    /// Puts exact ranges in the place of summaries, from the newest on, until `exact` of `ranges` are exact.
    pub fn refine(
        &self,
        ranges: &mut Vec<RangeView>,
        exact: usize,
        fleet: &Fleet,
        archive: &dyn Archive,
    ) -> Result<()> {
        let Self { snapshot, presence } = self;
        let newer = ranges.split_off(ranges.partition_point(|range| range.last <= snapshot.blocks.last()));
        if newer.first().is_some_and(|range| range.first <= snapshot.blocks.last()) {
            ranges.extend(newer);
            return Ok(());
        }
        let judge = Judge::new(&snapshot.origin, fleet, presence, &snapshot.roll);
        let mut newest_first = Vec::from_iter(newer.into_iter().rev());
        let mut first = snapshot.blocks.last() + 1;
        // It ends at blocks that no file has, which the summary shows exactly.
        'stretches: for stretch in snapshot.stretches().rev().take(STRETCHES_PER_LOOKUP * 4) {
            let (records, _) = snapshot.read(stretch, archive)?;
            for (blocks, record) in records.within(snapshot.blocks).rev() {
                if blocks.last() + 1 != first || newest_first.len() >= exact {
                    break 'stretches;
                }
                first = blocks.first();
                for (blocks, holding) in Vec::from_iter(snapshot.fates.within(blocks)).into_iter().rev() {
                    let fate = if record.is_expired { Some(Fate::Expired) } else { holding.written_off };
                    prepend(&mut newest_first, self.view(&judge, blocks, record, fate));
                }
            }
        }
        ranges.retain(|range| range.first < first);
        ranges.last_mut().into_iter().for_each(|range| range.last = first - 1);
        ranges.extend(newest_first.into_iter().rev());
        Ok(())
    }

    fn view(&self, judge: &Judge<'_>, blocks: Span, record: &Record, fate: Option<Fate>) -> RangeView {
        let condition = judge.judge(blocks, record, fate, |_| ());
        let holders =
            judge.listed(record).filter_map(|(number, _)| Some(self.snapshot.holder(number)?.id.name.clone()));
        let (state, copies, sites) = (condition.state, condition.copies, condition.sites);
        RangeView {
            first: blocks.first(),
            last: blocks.last(),
            state,
            copies,
            sites,
            holders: holders.collect(),
            merged: false,
        }
    }
}

fn prepend(newest_first: &mut Vec<RangeView>, older: RangeView) {
    match newest_first.last_mut().filter(|newer| (newer.state, &newer.holders) == (older.state, &older.holders)) {
        Some(newer) => newer.first = older.first,
        None => newest_first.push(older),
    }
}
