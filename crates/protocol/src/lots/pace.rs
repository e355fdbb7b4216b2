//! How much of its lot an urgent block takes along. Sent alone, it costs every holder a second audit with three syncs.

use std::time::Duration;

/// On any link, so much keeps it waiting no longer than the rest of a delivery does.
const LEAST_BYTES: u64 = 128 << 10;
const LONGEST_PAGE_TIME: Duration = Duration::from_millis(25);
const SHORTEST_MEASURED: Duration = Duration::from_millis(1);

/// The bytes that a holder takes in [`LONGEST_PAGE_TIME`], going by the last page.
#[derive(Default)]
pub(crate) struct Pace(u64);

impl Pace {
    /// `until_signed` has the round trip and the syncs in it too, so this errs on the slow side.
    pub(crate) fn handle_page(&mut self, bytes: usize, until_signed: Duration) {
        self.0 = (bytes as f64 * LONGEST_PAGE_TIME.div_duration_f64(until_signed.max(SHORTEST_MEASURED))) as u64;
    }

    pub(super) fn taken_along_bytes(&self) -> u64 {
        self.0.max(LEAST_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quick_holder_gets_more_with_an_urgent_block_and_a_thin_link_the_least() {
        let mut pace = Pace::default();
        assert_eq!(pace.taken_along_bytes(), LEAST_BYTES);
        pace.handle_page(200_000, Duration::from_millis(5));
        assert_eq!(pace.taken_along_bytes(), 1_000_000);
        pace.handle_page(2_000_000, Duration::from_secs(10));
        assert_eq!(pace.taken_along_bytes(), LEAST_BYTES);
    }
}
