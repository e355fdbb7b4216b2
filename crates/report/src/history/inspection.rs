//! The job that reads one stretch of a log's history, and finds what has expired and what repair has to do there.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use custos_evidence::repair::{MAX_BLOCKS, MAX_RUNS, Repair};
use custos_evidence::{Fleet, NodeId, Span};

use super::journal::{Record, Records};
use super::judging::{Case, Judge};
use super::parts::Parts;
use super::reading::{Archive, Snapshot};
use crate::expiries::Terms;
use crate::holders::Fate;
use crate::presence::Presence;
use crate::repairs::Attempt;
use crate::runs::push_joined;

/// A file is written anew once it is three times as long as it need be, as after a rebuild.
const WASTEFUL_BYTES_PER_RECORD: usize = 42;
const MIN_WASTED_BYTES: usize = 512;
/// Of one range. A longer one is gone on with in the next round.
const MAX_ORDERED_BLOCKS: u64 = 16 * MAX_BLOCKS;

pub struct Inspection {
    /// Of one stretch that has a file, or of any number that have none.
    pub(super) snapshot: Snapshot,
    pub(super) presence: Arc<Presence>,
    /// `None` while nothing may expire.
    pub(super) expiry: Option<Terms>,
    pub(super) attempt: Attempt,
}

pub struct Inspected {
    pub(super) parts: Parts,
    /// Blocks that have expired only now.
    pub(super) expired: Vec<Span>,
    /// More may expire as time passes, with no further word.
    pub(super) is_waiting: bool,
    pub(super) orders: Vec<Repair>,
    pub(super) needy_blocks: u64,
    pub(super) owed: BTreeMap<NodeId, Span>,
    pub(super) holes: Vec<Span>,
    /// Blocks of which the file says nothing.
    pub(super) unmentioned: Vec<Span>,
    /// The dates of neighbouring ranges, where the later range has the lower date.
    pub(super) falling_dates: Vec<(u64, u64)>,
    /// A file that says the same in fewer bytes.
    pub(super) shorter: Option<Vec<u8>>,
}

impl Inspection {
    pub fn run(&self, fleet: &Fleet, archive: &dyn Archive) -> Result<Inspected> {
        let Snapshot { origin, blocks, fates, roll, .. } = &self.snapshot;
        let (records, bytes) = match self.snapshot.stretches().next() {
            Some(stretch) => self.snapshot.read(stretch, archive)?,
            None => Default::default(),
        };
        let mut found = Inspected {
            parts: Parts::default(),
            expired: Vec::new(),
            is_waiting: false,
            orders: Vec::new(),
            needy_blocks: 0,
            owed: BTreeMap::new(),
            holes: Vec::new(),
            unmentioned: Vec::new(),
            falling_dates: falling_dates(&records),
            shorter: (bytes > MIN_WASTED_BYTES + records.len() * WASTEFUL_BYTES_PER_RECORD).then(|| records.as_file()),
        };
        let judge = Judge::new(origin, fleet, &self.presence, roll);
        for (blocks, holding) in fates.within(*blocks) {
            let mut next = blocks.first();
            for (range, record) in records.within(blocks) {
                self.take_gap(&judge, Span::new(next, range.first() - 1), holding.written_off, &mut found);
                self.take(&judge, range, record, holding.written_off, &mut found);
                next = range.last() + 1;
            }
            self.take_gap(&judge, Span::new(next, blocks.last()), holding.written_off, &mut found);
        }
        found.parts.limit();
        Ok(found)
    }

    fn take_gap(&self, judge: &Judge<'_>, gap: Option<Span>, fate: Option<Fate>, found: &mut Inspected) {
        let Some(gap) = gap else { return };
        found.unmentioned.extend((fate != Some(Fate::Expired)).then_some(gap));
        self.take(judge, gap, &Record::default(), fate, found);
    }

    fn take(&self, judge: &Judge<'_>, blocks: Span, record: &Record, fate: Option<Fate>, found: &mut Inspected) {
        let has_expired = record.is_expired || fate == Some(Fate::Expired);
        let expired = if has_expired { Some(blocks) } else { self.expire(judge, blocks, record, fate, found) };
        if let Some(expired) = expired {
            judge.sum_up(&mut found.parts, expired, &Record::default(), Some(Fate::Expired), |_| ());
        }
        let Some(rest) = Span::new(expired.map_or(blocks.first(), |it| it.last() + 1), blocks.last()) else { return };
        let Inspected { parts, orders, owed, .. } = found;
        let condition = judge.sum_up(parts, rest, record, fate, |case| {
            for holder in &case.passed_over {
                owed.entry(holder.clone()).and_modify(|blocks| *blocks = blocks.hull(rest)).or_insert(rest);
            }
            self.order(&case, orders);
        });
        found.needy_blocks += if condition.is_needy { rest.count() } else { 0 };
        if condition.is_hole {
            push_joined(&mut found.holes, rest);
        }
    }

    /// Gives those at the beginning of `blocks` that expire now.
    fn expire(
        &self,
        judge: &Judge<'_>,
        blocks: Span,
        record: &Record,
        fate: Option<Fate>,
        found: &mut Inspected,
    ) -> Option<Span> {
        let terms = self.expiry.as_ref()?;
        let proven = Span::new(blocks.first(), blocks.last().min(terms.proven))?;
        let placed = if judge.judge(proven, record, fate, |_| ()).is_short { 0 } else { Span::MAX };
        let settling = terms.settling(&self.presence, placed);
        let (expired, is_waiting) = settling.beginning_of(proven, &Vec::from_iter(judge.holders(record)), fate);
        found.is_waiting |= is_waiting;
        expired.inspect(|expired| push_joined(&mut found.expired, *expired))
    }

    /// All that one holder can give another goes into one order, as far as that has room.
    fn order(&self, Case { survey, piece, need, .. }: &Case<'_>, orders: &mut Vec<Repair>) {
        let Some(picked) = self.attempt.pick(survey, piece, need).filter(|_| !need.is_none()) else { return };
        let is_source = |from: &NodeId| {
            *from == picked.from || (!self.attempt.has_failed && survey.holders(piece).any(|it| it == from))
        };
        let last = piece.blocks.last().min(piece.blocks.first() + MAX_ORDERED_BLOCKS - 1);
        let mut first = piece.blocks.first();
        while first <= last {
            let room = |order: &Repair| MAX_BLOCKS - order.block_count();
            let fits = |order: &Repair| {
                order.to == picked.to && order.runs.len() < MAX_RUNS && is_source(&order.from) && room(order) > 0
            };
            let index = orders.iter().rposition(fits).unwrap_or_else(|| {
                orders.push(picked.clone());
                orders.len() - 1
            });
            let Some(run) = Span::new(first, last.min(first + room(&orders[index]) - 1)) else { return };
            push_joined(&mut orders[index].runs, run);
            first = run.last() + 1;
        }
    }
}

/// It begins at the first range of the stretch, so that no step is lost between two inspections of it.
fn falling_dates(records: &Records) -> Vec<(u64, u64)> {
    let dates = Vec::from_iter(records.all().map(|(_, record)| record.date).filter(|date| *date > 0));
    dates.windows(2).map(|pair| (pair[0], pair[1])).filter(|(earlier, later)| later < earlier).collect()
}
