//! Finds the sealed lines that are a rewritten file's new text, so that files are compared with what was sealed first.
//!
//! A node seals a replaced file from its beginning, and a `replaced` event comes before that. Release 0.1 sealed no
//! event. There the sign is a batch that begins as one of the files does, and repeats lines that the files have once.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use anyhow::Result;
use custos_evidence::replaced::Replaced;

use super::align::{self, Run};
use super::hashes::{Hashes, Sequence};
use super::provenance::Provenance;

/// Each takes a pass over the log. Later ones are compared as they were sealed.
pub(super) const MAX_REWRITES: usize = 100;
/// So many of a file's first lines are counted on both sides.
const PROBES: u64 = 64;
/// The origin of late lines in the file that was replaced ends so.
const OLD_FILE: &str = " (moved or removed)";

/// A `replaced` event, and how many lines were sealed before it.
pub(super) struct Announced {
    pub(super) at: u64,
    pub(super) event: Replaced,
}

/// All places count every sealed line.
#[derive(Default)]
pub(super) struct Rewrites {
    /// The lines that were sealed a second time, in order.
    pub(super) repeats: Vec<Range<u64>>,
    /// What each rewritten file held before. It was not rotated away while the file is there.
    pub(super) originals: Vec<Range<u64>>,
    /// How many were found with no event.
    pub(super) unannounced: u64,
    /// A file was rewritten whose first text the bundle does not have all of.
    pub(super) lacks_an_original: bool,
}

pub(super) struct Log<'a> {
    pub(super) hashes: &'a mut Hashes,
    pub(super) provenance: &'a mut Hashes,
    pub(super) origins: &'a HashMap<String, u32>,
}

/// Some of the log's lines, in order.
#[derive(Default)]
struct Selection(Vec<Range<u64>>);

/// `files` are the places of the files' lines in `found`.
pub(super) fn find(
    mut log: Log<'_>,
    announced: &[Announced],
    found: &mut Hashes,
    files: &[Range<u64>],
) -> Result<Rewrites> {
    let mut rewrites = Rewrites::default();
    if log.origins.is_empty() {
        rewrites.lacks_an_original = announced.iter().any(|it| it.event.rewritten);
        return Ok(rewrites);
    }
    let suspects = log.suspect_batches(found, files)?;
    let mut starts: Vec<_> = announced.iter().map(|it| (it.at, Some(&it.event))).collect();
    starts.extend(suspects.iter().map(|at| (*at, None)));
    starts.sort_by_key(|(at, event)| (*at, event.is_none()));
    for (index, (at, event)) in starts.iter().enumerate() {
        match event {
            Some(event) => rewrites.add_announced(&mut log, *at, event)?,
            None if rewrites.repeats.iter().any(|repeat| repeat.contains(at)) => {}
            None => {
                let end = starts.get(index + 1).map_or(log.hashes.len(), |(next, _)| *next);
                rewrites.add_if_repeated(&mut log, *at..end)?;
            }
        }
    }
    Ok(rewrites)
}

impl Rewrites {
    /// The lines that are left to compare, of so many.
    pub(super) fn kept(&self, lines: u64) -> Vec<Range<u64>> {
        let starts = [0].into_iter().chain(self.repeats.iter().map(|repeat| repeat.end));
        let ends = self.repeats.iter().map(|repeat| repeat.start).chain([lines]);
        starts.zip(ends).map(|(start, end)| start..end).filter(|kept| !kept.is_empty()).collect()
    }

    /// A sealed line's place among those.
    pub(super) fn place_of(&self, line: u64) -> u64 {
        let before = self.repeats.iter().take_while(|repeat| repeat.start < line);
        line - before.map(|repeat| repeat.end.min(line) - repeat.start).sum::<u64>()
    }

    fn add_announced(&mut self, log: &mut Log<'_>, at: u64, event: &Replaced) -> Result<()> {
        // The file may have been read under a longer or a shorter name, before or after a rotation.
        let names =
            log.origins.iter().filter(|(name, _)| name.starts_with(&event.file) || event.file.starts_with(*name));
        let origins: HashSet<u32> = names.clone().map(|(_, number)| *number).collect();
        let new_origins = names.filter(|(name, _)| !name.ends_with(OLD_FILE)).map(|(_, number)| *number).collect();
        let (mut start, mut lines) = (at, 0);
        while start > 0 && (lines < event.sealed_lines || event.sealed_lines == 0) {
            start -= 1;
            lines += u64::from(origins.contains(&log.about(start)?.origin));
        }
        // A file that is rewritten twice held its first text before that.
        let earlier = self.originals.iter().filter(|original| original.end >= start && original.start < start);
        let is_again = self.repeats.iter().any(|repeat| repeat.contains(&start));
        let start = earlier.filter(|_| is_again).map(|original| original.start).min().unwrap_or(start);
        if event.rewritten {
            self.lacks_an_original |= lines < event.sealed_lines;
            self.originals.push(start..at);
        }
        let old = self.select(log, start..at, &origins, u64::MAX)?;
        let new = self.select(log, at..log.hashes.len(), &new_origins, event.new_lines)?;
        let runs = log.align(&old, &new)?;
        let length = log.length_of_repeat(&old, &new, &runs, |_| true)?;
        self.add_repeat(new.first(length));
        Ok(())
    }

    fn add_if_repeated(&mut self, log: &mut Log<'_>, lines: Range<u64>) -> Result<()> {
        let origins = HashSet::from([log.about(lines.start)?.origin]);
        let old = self.select(log, 0..lines.start, &origins, u64::MAX)?;
        let new = self.select(log, lines.clone(), &origins, u64::MAX)?;
        let runs = log.align(&old, &new)?;
        let (Some(first), Some(last)) = (runs.first(), runs.last()) else { return Ok(()) };
        let (mut telling, mut has_a_time) = (0, false);
        for line in runs.iter().flat_map(|run| run.found..run.found + run.length).take(PROBES as usize) {
            let about = log.about(new.line(line))?;
            telling += u64::from(!about.is_heading);
            has_a_time |= !about.is_heading && about.time.is_some();
        }
        // A banner is in every generation, so lines without a time count only in numbers.
        let same: u64 = runs.iter().map(|run| run.length).sum();
        let is_most_of_the_old = telling + runs.len() as u64 >= 4 && same * 2 > old.len() - first.sealed;
        if same * 2 < last.found + last.length || !((has_a_time && telling >= 2) || is_most_of_the_old) {
            return Ok(());
        }
        let mut start = old.line(first.sealed.saturating_sub(first.found));
        while start > 0 && !log.about(start)?.begins_a_batch {
            start -= 1;
        }
        self.originals.push(start..lines.start);
        self.unannounced += 1;
        let length = log.length_of_repeat(&old, &new, &runs, |about| !about.begins_a_batch)?;
        self.add_repeat(new.first(length));
        Ok(())
    }

    /// Up to `limit` of `lines` that are from `origins` and no repeats.
    fn select(&self, log: &mut Log<'_>, lines: Range<u64>, origins: &HashSet<u32>, limit: u64) -> Result<Selection> {
        let (mut selection, mut left) = (Selection::default(), limit);
        for kept in self.kept(lines.end) {
            for line in kept.start.max(lines.start)..kept.end.min(lines.end) {
                if left == 0 {
                    return Ok(selection);
                }
                if origins.contains(&log.about(line)?.origin) {
                    selection.push(line);
                    left -= 1;
                }
            }
        }
        Ok(selection)
    }

    fn add_repeat(&mut self, lines: Selection) {
        self.repeats.extend(lines.0);
        self.repeats.sort_unstable_by_key(|repeat| repeat.start);
    }
}

impl Log<'_> {
    fn about(&mut self, line: u64) -> Result<Provenance> {
        Ok(Provenance::from_bits(self.provenance.get(line)?))
    }

    fn align(&self, old: &Selection, new: &Selection) -> Result<Vec<Run>> {
        let (mut old, mut new) = (self.hashes.excerpt(&old.0), self.hashes.excerpt(&new.0));
        let whole = 0..new.len();
        Ok(align::align(&mut old, &mut new, &[whole])?.pop().unwrap_or_default())
    }

    /// The new text ends with its last old line, or with what stands in the place of old lines after that. What follows
    /// was logged later.
    fn length_of_repeat(
        &mut self,
        old: &Selection,
        new: &Selection,
        runs: &[Run],
        was_there_at_once: impl Fn(Provenance) -> bool,
    ) -> Result<u64> {
        let (old_end, new_end) = runs.last().map_or((0, 0), |run| (run.sealed + run.length, run.found + run.length));
        let mut times = HashSet::new();
        for line in old.lines().skip(old_end as usize) {
            times.insert(self.about(line)?.time);
        }
        let limit = new.len().min(new_end + old.len() - old_end);
        for (index, line) in (new_end..limit).zip(new.lines().skip(new_end as usize)) {
            let about = self.about(line)?;
            if !was_there_at_once(about) || (about.time.is_some() && !times.contains(&about.time)) {
                return Ok(index);
            }
        }
        Ok(limit)
    }

    /// The batches that begin as a file does, one of whose first lines was sealed more often than the files have it.
    fn suspect_batches(&mut self, found: &mut Hashes, files: &[Range<u64>]) -> Result<Vec<u64>> {
        let mut probes = Vec::new();
        for file in files.iter().filter(|file| !file.is_empty()) {
            probes.push(file.clone().take(PROBES as usize).map(|line| found.get(line)).collect::<Result<Vec<_>, _>>()?);
        }
        let mut excess: HashMap<u64, i64> = probes.iter().flatten().map(|hash| (*hash, 0)).collect();
        for line in 0..found.len() {
            excess.entry(found.get(line)?).and_modify(|excess| *excess -= 1);
        }
        for line in 0..self.hashes.len() {
            if let Some(excess) = excess.get_mut(&self.hashes.get(line)?) {
                *excess += i64::from(!self.about(line)?.is_heading);
            }
        }
        let suspects = probes.iter().filter(|probes| probes.iter().any(|hash| excess[hash] > 0));
        let beginnings: HashSet<_> = suspects.map(|probes| probes[0]).collect();
        let mut batches = Vec::new();
        for line in (1..self.hashes.len()).rev().take_while(|_| !beginnings.is_empty()) {
            if batches.len() < MAX_REWRITES
                && beginnings.contains(&self.hashes.get(line)?)
                && self.about(line)?.begins_a_batch
            {
                batches.push(line);
            }
        }
        Ok(batches)
    }
}

impl Selection {
    fn push(&mut self, line: u64) {
        match self.0.last_mut() {
            Some(last) if last.end == line => last.end += 1,
            _ => self.0.push(line..line + 1),
        }
    }

    fn lines(&self) -> impl Iterator<Item = u64> {
        self.0.iter().flat_map(Range::clone)
    }

    fn len(&self) -> u64 {
        self.0.iter().map(|range| range.end - range.start).sum()
    }

    /// Where the line of this index is in the log.
    fn line(&self, index: u64) -> u64 {
        self.lines().nth(index as usize).unwrap_or_default()
    }

    fn first(&self, count: u64) -> Self {
        let mut first = Self::default();
        self.lines().take(count as usize).for_each(|line| first.push(line));
        first
    }
}
