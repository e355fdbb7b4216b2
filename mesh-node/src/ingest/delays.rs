//! How long records take from their arrival to each stage of safety. There is no I/O and no clock here.

use std::collections::VecDeque;
use std::time::Duration;

use custos_evidence::Span;
use custos_host::monitoring::histogram::{Distribution, Histogram};
use serde::{Deserialize, Serialize};

use crate::ingest::deadline::Deadline;

/// Past this, neighbours are joined, so a node that is cut off does not grow.
const MAX_COHORTS: usize = 4096;
/// Records of one block that arrive this close are followed as one.
const SAME_COHORT: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(crate) struct Timing {
    pub(crate) all: Delays,
    pub(crate) urgent: Delays,
    /// Records that reached the enclave after the deadline.
    pub(crate) late: u64,
}

/// Wherever records are followed as one, all count from the first arrival. So no delay is understated.
#[derive(Default)]
pub(crate) struct Delays {
    stages: Stages<Histogram>,
    /// By block. They leave when the watermark passes them.
    cohorts: VecDeque<Cohort>,
    durable: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Stages<T> {
    enclave: T,
    commit: T,
    first_receipt: T,
    replicated: T,
}

#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) block: u64,
    pub(crate) records: u64,
    /// By the node's clock.
    pub(crate) hashed_at: Duration,
    /// How long after their arrival the enclave had them.
    pub(crate) to_enclave: Duration,
}

struct Cohort {
    block: u64,
    records: u64,
    /// In microseconds of the node's clock. It is negative for what waited in the spool since before the start.
    arrived: i128,
    without_receipt: u64,
}

impl<T> Stages<T> {
    pub(crate) fn named(&self) -> [(&'static str, &T); 4] {
        let Self { enclave, commit, first_receipt, replicated } = self;
        [("enclave", enclave), ("commit", commit), ("first_receipt", first_receipt), ("replicated", replicated)]
    }
}

impl Timing {
    pub(crate) fn add(&mut self, arrival: Arrival, deadline: Deadline, now: Duration) {
        self.late += if arrival.to_enclave > deadline.0 { arrival.records } else { 0 };
        self.all.add(arrival, now);
    }

    pub(crate) fn tell(&mut self, handle: impl Fn(&mut Delays)) {
        [&mut self.all, &mut self.urgent].into_iter().for_each(handle);
    }
}

impl Delays {
    pub(crate) fn add(&mut self, Arrival { block, records, hashed_at, to_enclave }: Arrival, now: Duration) {
        self.stages.enclave.add(to_enclave, records);
        if block <= self.durable {
            self.stages.commit.add(to_enclave + now.saturating_sub(hashed_at), records);
        }
        let (place, arrived) = (self.up_to(block), hashed_at.as_micros() as i128 - to_enclave.as_micros() as i128);
        let cohort = Cohort { block, records, arrived, without_receipt: records };
        let before = place.checked_sub(1).and_then(|before| self.cohorts.get_mut(before));
        match before.filter(|it| it.block == block && it.arrived.abs_diff(arrived) <= SAME_COHORT.as_micros()) {
            Some(known) => known.join(&cohort),
            None => self.cohorts.insert(place, cohort),
        }
        if self.cohorts.len() > MAX_COHORTS {
            self.join_neighbours();
        }
    }

    pub(crate) fn handle_commit(&mut self, block: u64, now: Duration) {
        let fresh = self.cohorts.range(self.up_to(self.durable.min(block))..self.up_to(block));
        fresh.for_each(|cohort| self.stages.commit.add(cohort.age(now), cohort.records));
        self.durable = block;
    }

    pub(crate) fn handle_receipt(&mut self, blocks: Span, now: Duration) {
        let held = self.up_to(blocks.first() - 1)..self.up_to(blocks.last());
        for cohort in self.cohorts.range_mut(held) {
            self.stages.first_receipt.add(cohort.age(now), std::mem::take(&mut cohort.without_receipt));
        }
    }

    /// These will never be replicated, though the watermark passes them.
    pub(crate) fn handle_loss(&mut self, blocks: Span) {
        self.cohorts.retain(|cohort| !blocks.contains(cohort.block));
    }

    pub(crate) fn handle_watermark(&mut self, watermark: u64, now: Duration) {
        while let Some(cohort) = self.cohorts.pop_front_if(|cohort| cohort.block <= watermark) {
            self.stages.first_receipt.add(cohort.age(now), cohort.without_receipt);
            self.stages.replicated.add(cohort.age(now), cohort.records);
        }
    }

    pub(crate) fn distributions(&self) -> Stages<Distribution> {
        let [enclave, commit, first_receipt, replicated] = self.stages.named().map(|(_, it)| it.distribution());
        Stages { enclave, commit, first_receipt, replicated }
    }

    fn up_to(&self, block: u64) -> usize {
        self.cohorts.partition_point(|cohort| cohort.block <= block)
    }

    /// Joins what lies closer than an even share of the whole span, so the error stays a small part of that span.
    fn join_neighbours(&mut self) {
        let arrivals = || self.cohorts.iter().map(|cohort| cohort.arrived);
        let span = arrivals().max().unwrap_or(0).abs_diff(arrivals().min().unwrap_or(0));
        let (mut reach, durable) = (span * 4 / MAX_COHORTS as u128 + 1, self.durable);
        // Sources can lag each other, and then it takes a wider reach.
        while self.cohorts.len() > MAX_COHORTS / 2 {
            let mut cohorts = Vec::from(std::mem::take(&mut self.cohorts));
            cohorts.dedup_by(|later, kept| {
                let joins = kept.arrived.abs_diff(later.arrived) <= reach
                    && (kept.block <= durable) == (later.block <= durable);
                if joins {
                    kept.join(later);
                }
                joins
            });
            (self.cohorts, reach) = (cohorts.into(), reach * 2);
        }
    }
}

impl Cohort {
    fn join(&mut self, later: &Self) {
        (self.block, self.arrived) = (later.block, self.arrived.min(later.arrived));
        self.records += later.records;
        self.without_receipt += later.without_receipt;
    }

    fn age(&self, now: Duration) -> Duration {
        Duration::from_micros(u64::try_from(now.as_micros() as i128 - self.arrived).unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use custos_testkit::span;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn arrival(block: u64, records: u64) -> Arrival {
        Arrival { block, records, hashed_at: SECOND * block as u32, to_enclave: Duration::from_micros(40) }
    }

    fn counts_and_longest(delays: &Delays) -> [(u64, u64); 4] {
        delays.distributions().named().map(|(_, it)| (it.count, it.max_us.unwrap_or(0) / 1_000_000))
    }

    #[test]
    fn each_record_counts_once_at_each_stage_though_receipts_come_out_of_order() {
        let mut delays = Delays::default();
        for block in 1..=3 {
            delays.add(arrival(block, 10 * block), SECOND * block as u32);
            delays.handle_commit(block, SECOND * (block as u32 + 1));
        }
        delays.handle_receipt(span(3, 3), SECOND * 5);
        assert_eq!(counts_and_longest(&delays), [(60, 0), (60, 1), (30, 2), (0, 0)]);
        delays.handle_loss(span(1, 1));
        delays.handle_receipt(span(2, 3), SECOND * 6);
        delays.handle_watermark(3, SECOND * 9);
        assert_eq!(counts_and_longest(&delays), [(60, 0), (60, 1), (50, 4), (50, 7)]);
    }

    #[test]
    fn a_day_without_auditors_takes_bounded_memory_and_is_still_told_truly() {
        let mut delays = Delays::default();
        for block in 1..=86_400 {
            delays.add(arrival(block, 1), SECOND * block as u32);
            delays.handle_commit(block, SECOND * (block as u32 + 1));
            if block % 2 == 0 {
                delays.handle_receipt(span(block, block), SECOND * (block as u32 + 1));
            }
            assert!(delays.cohorts.len() <= MAX_COHORTS);
        }
        delays.handle_watermark(86_400, SECOND * 86_401);
        assert_eq!(counts_and_longest(&delays), [(86_400, 0), (86_400, 1), (86_400, 86_400), (86_400, 86_400)]);
        let mean = delays.distributions().replicated.sum_seconds / 86_400.0;
        assert!((43_200.0..43_400.0).contains(&mean), "{mean}");
    }
}
