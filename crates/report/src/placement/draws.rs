//! The draw of each block of one log, by ranges.

use std::collections::BTreeMap;

use custos_evidence::Span;
use custos_evidence::lot::Draw;
use serde::{Deserialize, Serialize};

/// Ranges that do not overlap, by their last block.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Draws(BTreeMap<u64, Drawn>);

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Drawn {
    first: u64,
    draw: Draw,
}

impl Draws {
    /// The draw of `block`, and the last block that is like it in having that draw, or none.
    pub(super) fn at(&self, block: u64) -> (Option<Draw>, u64) {
        match self.0.range(block..).next() {
            Some((last, drawn)) if drawn.first <= block => (Some(drawn.draw), *last),
            later => (None, later.map_or(Span::MAX, |(_, drawn)| drawn.first - 1)),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn covers(&self, blocks: Span) -> bool {
        matches!(self.at(blocks.first()), (Some(_), last) if last >= blocks.last())
    }

    /// The first lot seen for a block stands. A block that was committed before a takeover can have no second one.
    pub(super) fn fill(&mut self, blocks: Span, draw: Draw) {
        let mut first = blocks.first();
        while first <= blocks.last() {
            let (known, last) = self.at(first);
            if known.is_none() {
                self.0.insert(last.min(blocks.last()), Drawn { first, draw });
            }
            first = last + 1;
        }
    }

    /// `blocks` have one draw, or none.
    pub(super) fn replace(&mut self, blocks: Span, draw: Draw) {
        let around = self.0.range(blocks.first()..).next().filter(|(_, drawn)| drawn.first <= blocks.first());
        let around = around.map(|(last, drawn)| (*last, *drawn));
        if let Some((last, _)) = around {
            self.0.remove(&last);
        }
        self.fill(blocks, draw);
        if let Some((whole, old)) = around.and_then(|(last, drawn)| Some((Span::new(drawn.first, last)?, drawn.draw))) {
            self.fill(whole, old);
        }
    }

    pub(super) fn forget_up_to(&mut self, block: u64) {
        while let Some(oldest) = self.0.first_entry().filter(|oldest| *oldest.key() <= block) {
            oldest.remove();
        }
    }
}
