//! The plain blocks whose records were checked lately. An urgent block comes to a holder again with the backlog.

extern crate std;

use alloc::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Digest, Error};

const REMEMBERED: usize = 256;
/// A smaller block is soon checked again, and would push out those that are not.
const SMALLEST_BYTES: usize = 4 << 10;

/// Only a check that passed adds to it, and only the very same bytes find that result.
#[derive(Debug, Default)]
pub struct RecentBlocks(Mutex<VecDeque<Digest>>);

impl RecentBlocks {
    /// `check` must depend on nothing but the `size` bytes that have this `digest`.
    pub(crate) fn recall_or(
        &self,
        digest: Digest,
        size: usize,
        check: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        if size < SMALLEST_BYTES {
            return check();
        }
        if self.lock().contains(&digest) {
            return Ok(());
        }
        check()?;
        let mut recent = self.lock();
        recent.truncate(REMEMBERED - 1);
        recent.push_front(digest);
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Digest>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_bytes_after_a_passed_check_are_spared_it() {
        let (recent, digest) = (RecentBlocks::default(), |number: usize| Digest::of(&[&number.to_be_bytes()]));
        let is_spared = |number| recent.recall_or(digest(number), SMALLEST_BYTES, || Err(Error::BodyMismatch)).is_ok();
        let pass = |number| recent.recall_or(digest(number), SMALLEST_BYTES, || Ok(())).unwrap();
        assert!(!is_spared(0) && !is_spared(0));
        pass(0);
        assert!(is_spared(0) && !is_spared(1));
        (1..=REMEMBERED).for_each(pass);
        assert!(!is_spared(0) && is_spared(1));
    }
}
