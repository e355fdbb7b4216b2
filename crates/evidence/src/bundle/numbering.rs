//! Follows each source's record numbers from block to block.
//!
//! A Logger uses every number once and in order. A host that has been taken can sign any, and so could put a second,
//! backdated record under a number that an investigator has cited.

use alloc::collections::BTreeMap;

use crate::{Name, Span};

#[derive(Debug)]
pub(super) struct Numbering {
    is_from_the_start: bool,
    sources: BTreeMap<Name, Reached>,
}

#[derive(Debug, Clone, Copy, Default)]
struct Reached {
    highest: u64,
    /// How many gaps the log had at the source's last record.
    gaps: usize,
}

/// How a block's numbers of one source follow those before.
pub(super) enum Step {
    InOrder,
    /// These lie in the gaps from the one with this index on.
    Absent {
        records: Span,
        first_gap: usize,
    },
    /// These of the block's numbers are not above all earlier ones.
    Reused(Span),
    /// These are passed over, and no gap could hold them.
    Skipped(Span),
}

impl Numbering {
    pub(super) fn new(is_from_the_start: bool) -> Self {
        Self { is_from_the_start, sources: BTreeMap::new() }
    }

    /// `gaps` is how many the log has so far.
    pub(super) fn follow(&mut self, source: &Name, numbers: Span, gaps: usize) -> Step {
        let known = self.sources.get(source).copied();
        let highest = known.map_or(0, |known| known.highest).max(numbers.last());
        self.sources.insert(source.clone(), Reached { highest, gaps });
        let Some(before) = known.or(self.is_from_the_start.then(Reached::default)) else { return Step::InOrder };
        if let Some(reused) = Span::new(numbers.first(), numbers.last().min(before.highest)) {
            return Step::Reused(reused);
        }
        match Span::new(before.highest + 1, numbers.first() - 1) {
            None => Step::InOrder,
            Some(records) if gaps > before.gaps => Step::Absent { records, first_gap: before.gaps },
            Some(records) => Step::Skipped(records),
        }
    }
}
