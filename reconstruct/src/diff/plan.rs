//! From each file's equal runs to the stretches that differ, and what each means.

use std::ops::Range;

use super::align::Run;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Stretch {
    /// Sealed lines from before the oldest file.
    RotatedAway(Range<u64>),
    /// What a file has in the place of these sealed lines. Its lines count from the file's beginning.
    Differs { sealed: Range<u64>, file: usize, found: Range<u64>, is_at_a_gap: bool },
    /// Sealed lines that lie in no file's reach, after the end of this one.
    InNoFile { sealed: Range<u64>, after: Option<usize> },
    /// A file with no sealed line in it.
    Unrelated { file: usize },
}

/// `gaps` are the sealed lines before which the bundle lacks records, in order.
pub(super) fn plan(sealed_lines: u64, gaps: &[u64], files: &[Range<u64>], runs: &[Vec<Run>]) -> Vec<Stretch> {
    let mut order: Vec<_> =
        runs.iter().enumerate().filter_map(|(file, runs)| Some((runs.first()?.sealed, file))).collect();
    order.sort_unstable();
    let (mut stretches, mut covered, mut previous) = (Vec::new(), 0, None);
    for (place, &(first, file)) in order.iter().enumerate() {
        let (Range { start, end }, runs) = (files[file].clone(), &runs[file]);
        // The lines before a file's first run stand in the place of as many sealed ones, if no other file has those.
        let leading = runs.first().map_or(0, |run| run.found - start);
        let from = first.saturating_sub(leading).max(covered.min(first));
        if covered < from {
            stretches.push(previous.map_or(Stretch::RotatedAway(0..from), |_| Stretch::InNoFile {
                sealed: covered..from,
                after: previous,
            }));
        }
        let reach = runs.last().map_or(0, |run| run.sealed + run.length);
        let trailing = runs.last().map_or(0, |run| end - run.found - run.length);
        let next =
            order[place + 1..].iter().map(|(first, _)| *first).find(|first| *first >= reach).unwrap_or(sealed_lines);
        let last = Run { sealed: (reach + trailing).min(next), found: end, length: 0 };
        let mut at = (from, start);
        for run in runs.iter().chain([&last]) {
            let (sealed, found) = (at.0..run.sealed, at.1 - start..run.found - start);
            let is_at_an_end = (at == (0, start)) || (run.length == 0 && sealed.end == sealed_lines);
            let is_at_a_gap = is_at_an_end
                || gaps.get(gaps.partition_point(|gap| *gap < sealed.start)).is_some_and(|gap| *gap <= sealed.end);
            if !sealed.is_empty() || !found.is_empty() {
                stretches.push(Stretch::Differs { sealed, file, found, is_at_a_gap });
            }
            at = (run.sealed + run.length, run.found + run.length);
        }
        if last.sealed >= covered {
            (covered, previous) = (last.sealed, Some(file));
        }
    }
    stretches.extend(
        (covered < sealed_lines).then_some(Stretch::InNoFile { sealed: covered..sealed_lines, after: previous }),
    );
    let unrelated = (0..files.len()).filter(|file| runs[*file].is_empty() && !files[*file].is_empty());
    stretches.extend(unrelated.map(|file| Stretch::Unrelated { file }));
    stretches
}
