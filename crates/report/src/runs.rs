//! A set of numbers, as runs that do not touch.

use std::collections::BTreeMap;

use custos_evidence::Span;
use serde::{Deserialize, Serialize};

/// Each run's first number, and its last.
#[derive(Default, Clone, Serialize, Deserialize)]
pub(crate) struct Runs(BTreeMap<u64, u64>);

impl Runs {
    pub(crate) fn add(&mut self, run: Span) {
        let (mut first, mut last) = (run.first(), run.last());
        while let Some((&begin, &end)) = self.0.range(..=last + 1).next_back().filter(|(_, end)| **end + 1 >= first) {
            self.0.remove(&begin);
            first = first.min(begin);
            last = last.max(end);
        }
        self.0.insert(first, last);
    }

    pub(crate) fn remove(&mut self, number: u64) {
        let Some(run) = self.iter().find(|run| run.contains(number)) else { return };
        self.0.remove(&run.first());
        let rest = [Span::new(run.first(), number - 1), Span::new(number + 1, run.last())];
        rest.into_iter().flatten().for_each(|run| self.add(run));
    }

    /// Takes in the numbers between the two lowest runs.
    pub(crate) fn join_oldest(&mut self) {
        let both = self.iter().take(2).reduce(Span::hull);
        both.into_iter().for_each(|both| self.add(both));
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Span> {
        self.0.iter().filter_map(|(first, last)| Span::new(*first, *last))
    }

    pub(crate) fn within(&self, wanted: Span) -> impl Iterator<Item = Span> {
        self.iter().filter_map(move |run| run.overlap(wanted))
    }
}

/// Adds `next` to spans that are in order. If it follows the last directly, the two become one.
pub(crate) fn push_joined(spans: &mut Vec<Span>, next: Span) {
    match spans.last_mut().filter(|last| last.last() + 1 == next.first()) {
        Some(last) => *last = last.hull(next),
        None => spans.push(next),
    }
}
