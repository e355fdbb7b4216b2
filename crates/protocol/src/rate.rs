//! Rate limits, one bucket for each member.

use std::collections::BTreeMap;
use std::time::Duration;

use custos_evidence::Name;

#[derive(Debug, Clone, Copy)]
pub struct Rate {
    /// One more is allowed each time this passes.
    pub interval: Duration,
    /// So many may come at once after a quiet time.
    pub burst: u32,
}

/// Holds, for each name, the time at which its bucket is full again. Callers pass roster names only, which bounds it.
#[derive(Debug, Default)]
pub struct Buckets(BTreeMap<Name, Duration>);

impl Buckets {
    pub fn allow(&mut self, name: &Name, rate: Rate, now: Duration) -> bool {
        let full_at = self.0.get(name).map_or(now, |&full_at| full_at.max(now)) + rate.interval;
        let allowed = full_at <= now + rate.interval * rate.burst;
        if allowed {
            self.0.insert(name.clone(), full_at);
        }
        allowed
    }

    pub(crate) fn retain(&mut self, is_kept: impl Fn(&Name) -> bool) {
        self.0.retain(|name, _| is_kept(name));
    }
}

/// Like a bucket, but what is over the rate is put off and not refused.
#[derive(Debug, Default)]
pub struct Pacer {
    full_at: Duration,
    last_slot: Duration,
}

impl Pacer {
    /// When to act. `None` if a slot is booked already, which will do for this time too.
    pub fn book(&mut self, rate: Rate, now: Duration) -> Option<Duration> {
        if self.last_slot > now {
            return None;
        }
        self.full_at = self.full_at.max(now) + rate.interval;
        self.last_slot = self.full_at.saturating_sub(rate.interval * rate.burst).max(now);
        Some(self.last_slot)
    }
}
