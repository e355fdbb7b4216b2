//! How much of its lot an urgent block takes along. Sent alone, it costs every holder a second audit with three syncs.

use std::collections::BTreeMap;
use std::time::Duration;

/// On any link, so much keeps it waiting no longer than the rest of a delivery does.
const LEAST_BYTES: u64 = 128 << 10;
const LONGEST_PAGE_TIME: Duration = Duration::from_millis(25);
const SHORTEST_MEASURED: Duration = Duration::from_millis(1);
const DELIVERIES_REMEMBERED: usize = 6;

/// For each of the last deliveries, the bytes that its slowest holder would have taken in [`LONGEST_PAGE_TIME`]. So one
/// quick holder does not speak for a thin link to the others.
#[derive(Default)]
pub(crate) struct Pace(BTreeMap<u64, u64>);

impl Pace {
    pub(crate) fn handle_page(&mut self, delivery: u64, bytes: usize, until_signed: Duration) {
        let pages_in_time = LONGEST_PAGE_TIME.div_duration_f64(until_signed.max(SHORTEST_MEASURED));
        let in_time = (bytes as f64 * pages_in_time) as u64;
        self.0.entry(delivery).and_modify(|slowest| *slowest = in_time.min(*slowest)).or_insert(in_time);
        if self.0.len() > DELIVERIES_REMEMBERED {
            self.0.pop_first();
        }
    }

    /// Each time has the round trip and the syncs in it too, so even the best errs on the slow side.
    pub(super) fn taken_along_bytes(&self) -> u64 {
        self.0.values().copied().fold(LEAST_BYTES, u64::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_urgent_block_takes_more_along_only_if_all_holders_of_a_recent_delivery_were_quick() {
        let (mut pace, quick) = (Pace::default(), Duration::from_millis(5));
        pace.handle_page(0, 200_000, quick);
        pace.handle_page(0, 200_000, Duration::from_secs(1));
        assert_eq!(pace.taken_along_bytes(), LEAST_BYTES);
        pace.handle_page(1, 200_000, quick);
        for delivery in (2..).take(DELIVERIES_REMEMBERED) {
            assert_eq!(pace.taken_along_bytes(), 1_000_000);
            pace.handle_page(delivery, 1000, quick);
        }
        assert_eq!(pace.taken_along_bytes(), LEAST_BYTES);
    }
}
