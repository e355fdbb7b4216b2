//! Blocks that could not be had, and may still turn up.

use std::time::Duration;

use custos_evidence::{Span, Timestamp};
use serde::{Deserialize, Serialize};

/// Of one log. Past that the nearest two are joined, and the blocks between them are taken again.
const MAX_GAPS: usize = 64;
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// Until then a block that every holder lacks may be on its way from one to another.
const SETTLES_AFTER: Duration = Duration::from_secs(600);

/// In the order of their blocks.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpenGaps(Vec<OpenGap>);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct OpenGap {
    pub(crate) blocks: Span,
    opened: Timestamp,
    next_try: Timestamp,
}

impl OpenGap {
    /// Whether it is for good, if every holder has answered that it lacks these blocks.
    pub(crate) fn has_settled(&self, now: Timestamp) -> bool {
        now >= self.opened.plus(SETTLES_AFTER)
    }
}

impl OpenGaps {
    pub fn spans(&self) -> impl Iterator<Item = Span> {
        self.0.iter().map(|gap| gap.blocks)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn open(&mut self, blocks: Span, now: Timestamp) {
        self.close(blocks);
        let place = self.0.partition_point(|gap| gap.blocks < blocks);
        self.0.insert(place, OpenGap { blocks, opened: now, next_try: now.plus(SHORTEST_PAUSE) });
        self.join_nearest();
    }

    pub(crate) fn close(&mut self, blocks: Span) {
        let remains = |gap: &OpenGap| {
            let (first, last, gap) = (gap.blocks.first(), gap.blocks.last(), *gap);
            let ends = [Span::new(first, last.min(blocks.first() - 1)), Span::new(first.max(blocks.last() + 1), last)];
            ends.into_iter().flatten().map(move |blocks| OpenGap { blocks, ..gap })
        };
        self.0 = self.0.iter().flat_map(remains).collect();
    }

    /// Those that are due, or all. The longer one has been open, the later its next turn comes.
    pub(crate) fn take_turns(&mut self, now: Timestamp, takes_all: bool) -> Vec<OpenGap> {
        self.join_nearest();
        // A turn that is too far ahead comes from a clock that has been set back since.
        let is_due = |gap: &&mut OpenGap| takes_all || gap.next_try <= now || gap.next_try > now.plus(LONGEST_PAUSE);
        let take = |gap: &mut OpenGap| {
            let age = Duration::from_micros(now.0.saturating_sub(gap.opened.0));
            gap.next_try = now.plus((age / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
            *gap
        };
        self.0.iter_mut().filter(is_due).map(take).collect()
    }

    /// For a gap whose turn has ended while its blocks were coming.
    pub(crate) fn hurry(&mut self, blocks: Span) {
        self.0
            .iter_mut()
            .filter(|gap| gap.blocks.overlap(blocks).is_some())
            .for_each(|gap| gap.next_try = Timestamp(0));
    }

    pub(crate) fn next_turn(&self) -> Option<Timestamp> {
        self.0.iter().map(|gap| gap.next_try).min()
    }

    fn join_nearest(&mut self) {
        let distance = |gaps: &[OpenGap], place: usize| gaps[place].blocks.first() - gaps[place - 1].blocks.last();
        while let Some(place) = (1..self.0.len()).min_by_key(|place| distance(&self.0, *place)) {
            if self.0.len() <= MAX_GAPS && distance(&self.0, place) > 1 {
                return;
            }
            let later = self.0.remove(place);
            let earlier = &mut self.0[place - 1];
            earlier.blocks = earlier.blocks.hull(later.blocks);
            earlier.opened = earlier.opened.max(later.opened);
            earlier.next_try = earlier.next_try.min(later.next_try);
        }
    }
}

#[cfg(test)]
mod tests {
    use custos_testkit::span;

    use super::*;

    #[test]
    fn no_block_is_forgotten_however_many_gaps_there_are() {
        let mut gaps = OpenGaps::default();
        (1..200).for_each(|number| gaps.open(span(number * 10, number * 10 + 2), Timestamp(0)));
        assert_eq!(gaps.spans().count(), MAX_GAPS);
        assert!((1..200).all(|number| gaps.spans().any(|gap| gap.contains(number * 10 + 2))));
        gaps.close(span(11, 1991));
        assert_eq!(Vec::from_iter(gaps.spans()), [span(10, 10), span(1992, 1992)]);
    }

    #[test]
    fn an_old_gap_is_tried_seldom_and_a_clock_that_steps_back_does_not_stop_that() {
        let (mut gaps, at) = (OpenGaps::default(), |seconds| Timestamp::from(Duration::from_secs(seconds)));
        gaps.open(span(1, 1), at(100_000));
        let tries = (100_000..186_400).filter(|second| !gaps.take_turns(at(*second), false).is_empty()).count();
        assert!((24..70).contains(&tries), "{tries}");
        assert_eq!(gaps.take_turns(at(0), false).len(), 1);
    }
}
