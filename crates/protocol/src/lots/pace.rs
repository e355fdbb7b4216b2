//! How much of its lot an urgent block takes along. Sent alone, it costs every holder a second audit with three syncs.

use std::collections::VecDeque;
use std::time::Duration;

/// On any link, so much keeps it waiting no longer than the rest of a delivery does.
const LEAST_BYTES: u64 = 128 << 10;
const LONGEST_PAGE_TIME: Duration = Duration::from_millis(25);
const SHORTEST_MEASURED: Duration = Duration::from_millis(1);
/// The slowest of these counts, so that one quick holder does not speak for a thin link to the others.
const PAGES_REMEMBERED: usize = 6;

/// For each of the last pages, the bytes that its holder would have taken in [`LONGEST_PAGE_TIME`].
#[derive(Default)]
pub(crate) struct Pace(VecDeque<u64>);

impl Pace {
    /// `until_signed` has the round trip and the syncs in it too, so this errs on the slow side.
    pub(crate) fn handle_page(&mut self, bytes: usize, until_signed: Duration) {
        let pages_in_time = LONGEST_PAGE_TIME.div_duration_f64(until_signed.max(SHORTEST_MEASURED));
        self.0.truncate(PAGES_REMEMBERED - 1);
        self.0.push_front((bytes as f64 * pages_in_time) as u64);
    }

    pub(super) fn taken_along_bytes(&self) -> u64 {
        self.0.iter().copied().min().unwrap_or(0).max(LEAST_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_urgent_block_takes_more_along_only_while_all_recent_holders_are_quick() {
        let mut pace = Pace::default();
        assert_eq!(pace.taken_along_bytes(), LEAST_BYTES);
        pace.handle_page(2_000_000, Duration::from_secs(10));
        for _ in 0..PAGES_REMEMBERED {
            assert_eq!(pace.taken_along_bytes(), LEAST_BYTES);
            pace.handle_page(200_000, Duration::from_millis(5));
        }
        assert_eq!(pace.taken_along_bytes(), 1_000_000);
    }
}
