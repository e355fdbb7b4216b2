//! Tallies that add up to the same result in any order, with their 95% intervals.

use std::time::Duration;

use crate::row::{Cell, Row};

const Z: f64 = 1.959_963_984_540_054;
/// A bin spans 1/256 of a power of two, so a quantile is within 0.2%.
const BIN_SHIFT: u32 = 44;
const SHORTEST_S: f64 = 1e-6;
const BINS: usize = 64 << (52 - BIN_SHIFT);

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Proportion {
    pub(crate) hits: u64,
    pub(crate) trials: u64,
}

/// Seconds.
#[derive(Clone)]
pub(crate) struct Times {
    bins: Vec<u64>,
    pub(crate) longest: f64,
}

impl Proportion {
    pub(crate) fn add(&mut self, is_hit: bool) {
        self.hits += u64::from(is_hit);
        self.trials += 1;
    }

    /// Wilson's.
    pub(crate) fn interval(self) -> (f64, f64) {
        let (hits, trials) = (self.hits as f64, self.trials as f64);
        let spread = Z * (hits * (trials - hits) / trials.max(1.0) + Z * Z / 4.0).sqrt();
        let end = |spread: f64| (hits + Z * Z / 2.0 + spread) / (trials + Z * Z);
        (if self.hits == 0 { 0.0 } else { end(-spread) }, if self.hits == self.trials { 1.0 } else { end(spread) })
    }

    /// With no hit there is only the bound, unless no hit is possible.
    pub(crate) fn add_to(self, row: Row, name: &str, is_possible: bool) -> Row {
        let (low, high) = if is_possible { self.interval() } else { (0.0, 0.0) };
        let estimate = match self.hits {
            0 if self.trials == 0 && is_possible => Cell::Nothing,
            0 if is_possible => Cell::Below(high),
            hits => Cell::odds(hits as f64 / self.trials.max(1) as f64),
        };
        row.result(name, estimate).interval(name, Cell::odds(low), Cell::odds(high))
    }
}

impl Default for Times {
    fn default() -> Self {
        Self { bins: vec![0; BINS], longest: 0.0 }
    }
}

impl FromIterator<Duration> for Times {
    fn from_iter<I: IntoIterator<Item = Duration>>(durations: I) -> Self {
        let mut times = Self::default();
        durations.into_iter().for_each(|duration| times.add(duration.as_secs_f64()));
        times
    }
}

impl Times {
    pub(crate) fn add(&mut self, seconds: f64) {
        let bin = (seconds.max(SHORTEST_S).to_bits() >> BIN_SHIFT) - (SHORTEST_S.to_bits() >> BIN_SHIFT);
        self.bins[(bin as usize).min(BINS - 1)] += 1;
        self.longest = self.longest.max(seconds);
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        self.bins.iter_mut().zip(&other.bins).for_each(|(own, other)| *own += other);
        self.longest = self.longest.max(other.longest);
    }

    pub(crate) fn count(&self) -> u64 {
        self.bins.iter().sum()
    }

    pub(crate) fn quantile(&self, share: f64) -> Option<f64> {
        let rank = (share * self.count() as f64).ceil().clamp(1.0, self.count().max(1) as f64) as u64;
        self.cumulative().find(|(_, so_far)| *so_far >= rank).map(|(seconds, _)| seconds)
    }

    /// Each time that occurs, with the count up to it.
    pub(crate) fn cumulative(&self) -> impl Iterator<Item = (f64, u64)> {
        let filled = (0u64..).zip(self.bins.iter().copied()).filter(|(_, count)| *count > 0);
        filled.scan(0, |so_far, (bin, count)| {
            let middle = ((SHORTEST_S.to_bits() >> BIN_SHIFT) + bin) << BIN_SHIFT | 1 << (BIN_SHIFT - 1);
            *so_far += count;
            Some((f64::from_bits(middle).min(self.longest), *so_far))
        })
    }

    /// The median has an interval from the order statistics.
    pub(crate) fn add_to(&self, row: Row, name: &str) -> Row {
        let (at, median) = (|share| Cell::seconds(self.quantile(share)), format!("{name}_median_s"));
        let spread = Z / 2.0 / (self.count().max(1) as f64).sqrt();
        // With fewer than six samples, not even the extremes make a 95% interval.
        let end = |share| if self.count() < 6 { Cell::Nothing } else { at(share) };
        row.result(&median, at(0.5))
            .interval(&median, end(0.5 - spread), end(0.5 + spread))
            .result(&format!("{name}_p99_s"), at(0.99))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn intervals_and_quantiles_have_their_textbook_values() {
        let (low, high) = Proportion { hits: 81, trials: 263 }.interval();
        assert!((low - 0.2553).abs() < 5e-5 && (high - 0.3662).abs() < 5e-5);
        assert!((Proportion { hits: 0, trials: 20 }.interval().1 - 0.1611).abs() < 5e-5);
        let mut times = Times::default();
        assert_eq!(times.quantile(0.5), None);
        (1..=1000).for_each(|step| times.add(f64::from(step) / 10.0));
        assert!(
            (times.quantile(0.5).unwrap() - 50.0).abs() < 0.11 && (times.quantile(0.99).unwrap() - 99.0).abs() < 0.2
        );
    }
}
