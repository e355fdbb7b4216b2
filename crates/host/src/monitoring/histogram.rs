//! Delays, counted in buckets from 10 µs to 1,000 s.

use std::time::Duration;

use serde::{Deserialize, Serialize};

const STEPS: [u64; 6] = [10, 15, 20, 30, 50, 70];
const DECADES: usize = 8;
const BOUNDED: usize = STEPS.len() * DECADES + 1;

#[derive(Clone)]
pub struct Histogram {
    /// The last has no upper bound.
    counts: [u64; BOUNDED + 1],
    sum_us: u128,
    max_us: u64,
}

/// `docs/commands.md` describes each field.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Distribution {
    pub count: u64,
    pub sum_seconds: f64,
    pub p50_us: Option<u64>,
    pub p99_us: Option<u64>,
    pub max_us: Option<u64>,
    /// Each bound in microseconds, and how many delays were no longer.
    pub buckets: Vec<(u64, u64)>,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { counts: [0; BOUNDED + 1], sum_us: 0, max_us: 0 }
    }
}

impl Histogram {
    pub fn add(&mut self, delay: Duration, times: u64) {
        let micros = u64::try_from(delay.as_nanos().div_ceil(1000)).unwrap_or(u64::MAX);
        self.counts[bounds().take_while(|bound| *bound < micros).count()] += times;
        self.sum_us += u128::from(micros) * u128::from(times);
        if times > 0 {
            self.max_us = self.max_us.max(micros);
        }
    }

    pub fn distribution(&self) -> Distribution {
        let running = self.counts.iter().scan(0, |sum, count| {
            *sum += count;
            Some(*sum)
        });
        let (buckets, count) = (Vec::from_iter(bounds().zip(running)), self.counts.iter().sum::<u64>());
        // The bucket's upper bound, so that a percentile never flatters.
        let percentile = |percent: u64| {
            let bucket = buckets.iter().find(|(_, within)| *within >= count - count * (100 - percent) / 100);
            (count > 0).then(|| bucket.map_or(self.max_us, |(bound, _)| self.max_us.min(*bound)))
        };
        let (p50_us, p99_us, max_us) = (percentile(50), percentile(99), percentile(100));
        Distribution { count, sum_seconds: self.sum_us as f64 / 1e6, p50_us, p99_us, max_us, buckets }
    }
}

fn bounds() -> impl Iterator<Item = u64> {
    (0..BOUNDED).map(|index| STEPS[index % STEPS.len()] * 10u64.pow((index / STEPS.len()) as u32))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_never_below_the_true_one() {
        let mut histogram = Histogram::default();
        assert_eq!(histogram.distribution().p99_us, None);
        histogram.add(Duration::from_micros(1000), 99);
        histogram.add(Duration::from_nanos(1_000_001), 1);
        assert_eq!((histogram.distribution().p99_us, histogram.distribution().max_us), (Some(1000), Some(1001)));
        histogram.add(Duration::from_secs(5000), 1);
        let Distribution { count, p50_us, p99_us, max_us, buckets, .. } = histogram.distribution();
        assert_eq!((count, p50_us, p99_us, max_us), (101, Some(1000), Some(1500), Some(5_000_000_000)));
        assert_eq!(buckets.last(), Some(&(1_000_000_000, 100)));
    }
}
