//! Small values that every statement is built from.

use core::fmt;
use core::time::Duration;

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::encoding::fixed_bytes;

/// A SHA-256 hash.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest(pub [u8; 32]);
fixed_bytes!(Digest, 32);

impl Digest {
    /// The hash of `parts`, joined.
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut hasher = Sha256::new();
        for part in parts {
            hasher.update(part);
        }
        Self(hasher.finalize().into())
    }

    /// A hash that cannot collide with one made for another purpose.
    pub fn tagged(tag: &str, bytes: &[u8]) -> Self {
        Self::of(&[tag.as_bytes(), &[0], bytes])
    }

    /// [`Digest::tagged`] of each. With the SHA extensions, two take the time of one if the longer comes first.
    #[cfg(feature = "verifier")]
    pub(crate) fn tagged_side_by_side(both: [(&'static str, &[u8]); 2]) -> [Self; 2] {
        let (mut messages, mut digests) = (both.into_iter(), alloc::vec::Vec::new());
        let mut next = |prefix: &mut [u8; custos_leaf_hash::MAX_PREFIX_BYTES]| {
            let (tag, bytes) = messages.next()?;
            prefix[..tag.len()].copy_from_slice(tag.as_bytes());
            prefix[tag.len()] = 0;
            Some((tag.len() + 1, bytes))
        };
        custos_leaf_hash::Hasher::default().hash(2, &mut next, &mut digests);
        [digests[0], digests[1]]
    }
}

impl custos_leaf_hash::Sha256Digest for Digest {
    fn of(parts: &[&[u8]]) -> Self {
        Self::of(parts)
    }

    #[inline]
    fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    #[inline]
    fn bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

/// Microseconds since 1970 UTC, by the clock of whoever signed it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Timestamp(pub u64);

impl From<Duration> for Timestamp {
    fn from(since_epoch: Duration) -> Self {
        Self(u64::try_from(since_epoch.as_micros()).unwrap_or(u64::MAX))
    }
}

impl Timestamp {
    #[must_use]
    pub fn plus(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(Self::from(duration).0))
    }

    #[must_use]
    pub fn minus(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(Self::from(duration).0))
    }
}

/// A stretch of time, both ends included.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub since: Timestamp,
    pub until: Timestamp,
}

impl Window {
    pub fn contains(self, time: Timestamp) -> bool {
        self.overlaps(time, time)
    }

    pub fn overlaps(self, earliest: Timestamp, latest: Timestamp) -> bool {
        earliest <= self.until && self.since <= latest
    }
}

/// Consecutive block or record numbers, both ends included. It is never empty and never holds 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Ends")]
pub struct Span {
    first: u64,
    last: u64,
}

impl Span {
    /// Leaves room for `last + 1` and for sums of lengths, whatever a peer sends.
    pub const MAX: u64 = 1 << 62;

    pub fn new(first: u64, last: u64) -> Option<Self> {
        (1 <= first && first <= last && last <= Self::MAX).then_some(Self { first, last })
    }

    pub fn single(number: u64) -> Option<Self> {
        Self::new(number, number)
    }

    pub fn first(self) -> u64 {
        self.first
    }

    pub fn last(self) -> u64 {
        self.last
    }

    pub fn count(self) -> u64 {
        self.last - self.first + 1
    }

    pub fn contains(self, number: u64) -> bool {
        (self.first..=self.last).contains(&number)
    }

    pub fn overlap(self, other: Self) -> Option<Self> {
        Self::new(self.first.max(other.first), self.last.min(other.last))
    }

    /// From the first of either to the last of either.
    #[must_use]
    pub fn hull(self, other: Self) -> Self {
        Self { first: self.first.min(other.first), last: self.last.max(other.last) }
    }

    pub fn numbers(self) -> core::ops::RangeInclusive<u64> {
        self.first..=self.last
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.first == self.last { write!(f, "{}", self.first) } else { write!(f, "{}-{}", self.first, self.last) }
    }
}

#[derive(Deserialize)]
struct Ends {
    first: u64,
    last: u64,
}

impl TryFrom<Ends> for Span {
    type Error = &'static str;

    fn try_from(ends: Ends) -> Result<Self, Self::Error> {
        Self::new(ends.first, ends.last).ok_or("a range must run upwards from 1")
    }
}
