//! The blocks whose records were checked lately. An urgent block comes to a holder again with the backlog.

extern crate std;

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::block::transfer_digest;
use crate::{Digest, Error, Name, Span};

const REMEMBERED: usize = 256;
/// A smaller block is soon checked again, and would push out those that are not.
const SMALLEST_BYTES: usize = 4 << 10;
/// This bounds the memory.
const MOST_SOURCES: usize = 16;

type Sources = Vec<(Name, Span)>;

/// Only a check that passed adds to it, and only the very same bytes find that result.
#[derive(Debug, Default)]
pub struct RecentBlocks(Mutex<VecDeque<(Digest, Sources)>>);

impl RecentBlocks {
    /// `check` must depend on nothing but `encoded`.
    pub(crate) fn recall_or(
        &self,
        encoded: &[u8],
        check: impl FnOnce() -> Result<Sources, Error>,
    ) -> Result<Sources, Error> {
        if encoded.len() < SMALLEST_BYTES {
            return check();
        }
        let digest = transfer_digest(encoded);
        if let Some((_, sources)) = self.lock().iter().find(|(known, _)| *known == digest) {
            return Ok(sources.clone());
        }
        let sources = check()?;
        if sources.len() <= MOST_SOURCES {
            let mut recent = self.lock();
            recent.truncate(REMEMBERED - 1);
            recent.push_front((digest, sources.clone()));
        }
        Ok(sources)
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<(Digest, Sources)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_bytes_after_a_passed_check_are_spared_it() {
        let (recent, block) = (RecentBlocks::default(), |number: usize| number.to_be_bytes().repeat(SMALLEST_BYTES));
        let is_spared = |number| recent.recall_or(&block(number), || Err(Error::BodyMismatch)).is_ok();
        let pass = |number| drop(recent.recall_or(&block(number), || Ok(Vec::new())).unwrap());
        assert!(!is_spared(0) && !is_spared(0));
        pass(0);
        assert!(is_spared(0) && !is_spared(1));
        (1..=REMEMBERED).for_each(pass);
        assert!(!is_spared(0) && is_spared(1));
    }
}
