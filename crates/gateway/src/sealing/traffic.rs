//! The requests that are under way, which decide how far the working database may be trimmed. It reads no clock.

use std::collections::BTreeMap;
use std::time::Instant;

#[derive(Default)]
pub(super) struct Traffic {
    /// The last committed record.
    pub(super) last: u64,
    /// How many requests began at each record.
    under_way: BTreeMap<u64, usize>,
    /// For changes that got no answer: until when the service may still be making them.
    unsettled: BTreeMap<u64, Instant>,
    /// Requests that have passed unsealed, and that no record tells of yet.
    pub(super) unsealed: u64,
}

impl Traffic {
    pub(super) fn begin(&mut self) -> u64 {
        *self.under_way.entry(self.last).or_default() += 1;
        self.last
    }

    pub(super) fn end(&mut self, began: u64) {
        self.under_way.entry(began).and_modify(|count| *count -= 1);
        if self.under_way.get(&began) == Some(&0) {
            self.under_way.remove(&began);
        }
    }

    pub(super) fn hold(&mut self, began: u64, until: Instant) {
        self.unsettled.insert(began, until);
    }

    /// Whatever is not over began at this record or later.
    pub(super) fn horizon(&mut self, now: Instant) -> u64 {
        self.unsettled.retain(|_, until| *until > now);
        let firsts = self.under_way.keys().next().into_iter().chain(self.unsettled.keys().next());
        firsts.fold(self.last, |horizon, began| horizon.min(*began))
    }
}
