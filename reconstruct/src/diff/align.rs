//! Finding the runs of lines that files have in common with the sealed log, in linear time and bounded memory.
//!
//! Lines that occur once on each side are anchors, as in patience diff. Only a sample of them is looked for at a time,
//! and the stretches between anchors are then aligned in turn.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use anyhow::{Result, ensure};

use super::hashes::Sequence;

const MAX_SAMPLES: u64 = 400_000;
/// The lines at either end of a file are all looked for, since nothing beyond them pins them down.
const EDGE_SAMPLES: u64 = 64;
const MAX_DEPTH: u32 = 6;
/// Without anchors, the next equal line is looked for this far ahead.
const LOOK_AHEAD: u64 = 100_000;
const EDGE_SLACK: u64 = 1024;
pub(super) const MAX_RUNS: usize = 1_000_000;

/// Equal lines. All files' lines are numbered as one sequence.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Run {
    pub(super) sealed: u64,
    pub(super) found: u64,
    pub(super) length: u64,
}

/// A sealed line and a found one.
type Anchor = (u64, u64);

struct Aligner<'a, S> {
    sealed: &'a mut S,
    found: &'a mut S,
    runs: Vec<Run>,
    room: usize,
}

struct Sample {
    found: u64,
    sealed: Option<u64>,
    is_unique: bool,
}

/// Gives each file's runs, in order. `files` are their places in `found`.
pub(super) fn align<S: Sequence>(sealed: &mut S, found: &mut S, files: &[Range<u64>]) -> Result<Vec<Vec<Run>>> {
    let (all, mut aligner) = (0..sealed.len(), Aligner { sealed, found, runs: Vec::new(), room: MAX_RUNS });
    let samples = aligner.sample(all.clone(), files)?;
    let align_file = |(file, samples): (&Range<u64>, Vec<Sample>)| {
        let mut anchors = in_order(&samples);
        if anchors.is_empty() {
            anchors.extend(samples.iter().find_map(|sample| Some((sample.sealed?, sample.found))));
        }
        drop(samples);
        let (Some(&(first, first_found)), Some(&(last, last_found))) = (anchors.first(), anchors.last()) else {
            return Ok(Vec::new());
        };
        let from = first.saturating_sub(first_found - file.start + EDGE_SLACK);
        let to = all.end.min(last + (file.end - last_found) + EDGE_SLACK);
        aligner.around(from..to, file.clone(), &anchors, [false, false], 0)?;
        aligner.room -= aligner.runs.len();
        Ok(std::mem::take(&mut aligner.runs))
    };
    files.iter().zip(samples).map(align_file).collect()
}

impl<S: Sequence> Aligner<'_, S> {
    /// `is_pinned` says whether equal lines lie just before the ranges, and just after them.
    fn between(
        &mut self,
        mut sealed: Range<u64>,
        mut found: Range<u64>,
        is_pinned: [bool; 2],
        depth: u32,
    ) -> Result<()> {
        if is_pinned[0] {
            self.take_equal(&mut sealed, &mut found)?;
        }
        let mut tail = 0;
        while is_pinned[1]
            && !sealed.is_empty()
            && !found.is_empty()
            && self.sealed.get(sealed.end - 1)? == self.found.get(found.end - 1)?
        {
            (sealed.end, found.end, tail) = (sealed.end - 1, found.end - 1, tail + 1);
        }
        if !sealed.is_empty() && !found.is_empty() {
            let samples =
                if depth < MAX_DEPTH { self.sample(sealed.clone(), std::slice::from_ref(&found))? } else { Vec::new() };
            let anchors = samples.into_iter().next().map_or(Vec::new(), |samples| in_order(&samples));
            if !anchors.is_empty() {
                self.around(sealed.clone(), found.clone(), &anchors, is_pinned, depth + 1)?;
            } else if is_pinned[0] {
                self.greedily(sealed.clone(), found.clone())?;
            }
        }
        self.push(Run { sealed: sealed.end, found: found.end, length: tail })
    }

    fn around(
        &mut self,
        mut sealed: Range<u64>,
        mut found: Range<u64>,
        anchors: &[Anchor],
        mut is_pinned: [bool; 2],
        depth: u32,
    ) -> Result<()> {
        for &(at, at_found) in anchors {
            self.between(sealed.start..at, found.start..at_found, [is_pinned[0], true], depth)?;
            self.push(Run { sealed: at, found: at_found, length: 1 })?;
            (sealed.start, found.start, is_pinned[0]) = (at + 1, at_found + 1, true);
        }
        self.between(sealed, found, is_pinned, depth)
    }

    /// For lines that all repeat: it goes on from the nearest equal pair.
    fn greedily(&mut self, mut sealed: Range<u64>, mut found: Range<u64>) -> Result<()> {
        while !sealed.is_empty() && !found.is_empty() {
            let (mut seen_sealed, mut seen_found, mut next) = (HashMap::new(), HashMap::new(), None);
            let reach = LOOK_AHEAD.min((sealed.end - sealed.start).max(found.end - found.start));
            for (at, at_found) in (sealed.start..).zip(found.start..).take(reach as usize) {
                let hashes = [
                    sealed.contains(&at).then(|| self.sealed.get(at)).transpose()?,
                    found.contains(&at_found).then(|| self.found.get(at_found)).transpose()?,
                ];
                hashes[0].map(|hash| seen_sealed.entry(hash).or_insert(at));
                hashes[1].map(|hash| seen_found.entry(hash).or_insert(at_found));
                next = hashes
                    .into_iter()
                    .flatten()
                    .find_map(|hash| Some((*seen_sealed.get(&hash)?, *seen_found.get(&hash)?)));
                if next.is_some() {
                    break;
                }
            }
            (sealed.start, found.start) = next.unwrap_or((sealed.start + reach, found.start + reach));
            self.take_equal(&mut sealed, &mut found)?;
        }
        Ok(())
    }

    fn take_equal(&mut self, sealed: &mut Range<u64>, found: &mut Range<u64>) -> Result<()> {
        let start = Run { sealed: sealed.start, found: found.start, length: 0 };
        while !sealed.is_empty()
            && !found.is_empty()
            && self.sealed.get(sealed.start)? == self.found.get(found.start)?
        {
            (sealed.start, found.start) = (sealed.start + 1, found.start + 1);
        }
        self.push(Run { length: sealed.start - start.sealed, ..start })
    }

    /// Looks for some lines of each file in `sealed`, in one pass.
    fn sample(&mut self, sealed: Range<u64>, files: &[Range<u64>]) -> Result<Vec<Vec<Sample>>> {
        let stride = files.iter().map(|file| file.end - file.start).sum::<u64>().div_ceil(MAX_SAMPLES).max(1);
        let (mut wanted, mut by_file) = (HashMap::<u64, (Option<u64>, bool)>::new(), Vec::new());
        for file in files {
            let is_sampled = |at: &u64| {
                at.is_multiple_of(stride) || *at < file.start + EDGE_SAMPLES || *at + EDGE_SAMPLES >= file.end
            };
            let mut lines = HashMap::new();
            for at in file.clone().filter(is_sampled) {
                match lines.entry(self.found.get(at)?) {
                    Entry::Vacant(place) => _ = place.insert((at, true)),
                    Entry::Occupied(mut known) => known.get_mut().1 = false,
                }
            }
            wanted.extend(lines.keys().map(|hash| (*hash, (None, true))));
            by_file.push(lines);
        }
        for at in sealed {
            if let Some((first, is_unique)) = wanted.get_mut(&self.sealed.get(at)?) {
                *is_unique = *first.get_or_insert(at) == at;
            }
        }
        let samples = by_file.into_iter().map(|lines| {
            let sample = |(hash, (found, is_once))| {
                wanted.get(&hash).map(|&(sealed, is_unique)| Sample { found, sealed, is_unique: is_unique && is_once })
            };
            let mut samples: Vec<_> = lines.into_iter().filter_map(sample).collect();
            samples.sort_unstable_by_key(|sample| sample.found);
            samples
        });
        Ok(samples.collect())
    }

    fn push(&mut self, run: Run) -> Result<()> {
        match self.runs.last_mut() {
            _ if run.length == 0 => {}
            Some(last) if (last.sealed + last.length, last.found + last.length) == (run.sealed, run.found) => {
                last.length += run.length
            }
            _ => self.runs.push(run),
        }
        ensure!(
            self.runs.len() <= self.room,
            "they differ in over {MAX_RUNS} places; compare a shorter window, or check --source"
        );
        Ok(())
    }
}

/// The most anchors that lie in the same order on both sides.
fn in_order(samples: &[Sample]) -> Vec<Anchor> {
    let anchors: Vec<Anchor> =
        samples.iter().filter(|it| it.is_unique).filter_map(|it| Some((it.sealed?, it.found))).collect();
    let (mut ends, mut before) = (Vec::<usize>::new(), Vec::with_capacity(anchors.len()));
    for (index, (sealed, _)) in anchors.iter().enumerate() {
        let length = ends.partition_point(|end| anchors[*end].0 < *sealed);
        before.push(length.checked_sub(1).map(|shorter| ends[shorter]));
        if length == ends.len() { ends.push(index) } else { ends[length] = index }
    }
    let mut chain: Vec<_> =
        std::iter::successors(ends.last().copied(), |index| before[*index]).map(|index| anchors[index]).collect();
    chain.reverse();
    chain
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Sequence for Vec<u64> {
        fn len(&self) -> u64 {
            Vec::len(self) as u64
        }

        fn get(&mut self, index: u64) -> std::io::Result<u64> {
            Ok(self[index as usize])
        }
    }

    /// Checks that the runs are true and in order, and gives how many lines they cover.
    fn matched(sealed: &[u64], found: &[u64]) -> usize {
        let whole = 0..found.len() as u64;
        let runs = align(&mut sealed.to_vec(), &mut found.to_vec(), &[whole]).unwrap().remove(0);
        let lines = |side: &[u64], from: u64, run: &Run| side[from as usize..][..run.length as usize].to_vec();
        assert!(runs.iter().all(|run| lines(sealed, run.sealed, run) == lines(found, run.found, run)));
        assert!(
            runs.windows(2)
                .all(|it| it[0].sealed + it[0].length <= it[1].sealed && it[0].found + it[0].length <= it[1].found)
        );
        runs.iter().map(|run| run.length as usize).sum()
    }

    #[test]
    fn every_untouched_line_is_matched_and_repeats_give_a_true_alignment() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let kinds = if seed % 2 == 0 { u64::MAX / 2 } else { 4 };
            let sealed: Vec<u64> = (0..random.usize(1..300)).map(|_| random.u64(..kinds)).collect();
            let mut found = sealed[random.usize(..sealed.len())..].to_vec();
            found.retain(|_| random.u8(..) > 20);
            let untouched = found.len();
            (0..random.usize(..9)).for_each(|_| found.insert(random.usize(..=found.len()), u64::MAX));
            let matched = matched(&sealed, &found);
            assert!(matched == untouched || kinds == 4, "seed {seed}: {matched} of {untouched}");
        }
    }

    #[test]
    fn a_long_log_is_sampled_and_lines_that_all_repeat_still_align() {
        let sealed: Vec<u64> = (0..1_000_000).collect();
        let found: Vec<u64> =
            sealed.iter().copied().filter(|line| line % 1001 != 0 && !(900_000..999_990).contains(line)).collect();
        assert_eq!(matched(&sealed, &found), found.len());
        assert_eq!(matched(&[7; 500], &[&[7; 200][..], &[8], &[7; 299]].concat()), 499);
    }
}
