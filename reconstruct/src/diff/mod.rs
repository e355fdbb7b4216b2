//! `custos-reconstruct diff`.
//!
//! It reads both sides twice: once for a hash of each line, from which they are aligned, and once for the text of the
//! lines that differ.

mod align;
mod hashes;
mod lines;
mod listing;
mod pairing;
mod plan;
pub(crate) mod syslog;

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use custos_evidence::{Digest, Name, Timestamp};
use custos_host::terminal::{self, Outcome};

use crate::audit_line::AuditLine;
use crate::bundle_file::{self, Trust};
use hashes::{HashWriter, Sequence};
use lines::{FileLines, Filter, Filtered, Line, LineSource, SealedLines};
use listing::{Listing, Spot};
use plan::Stretch;
use syslog::{Facilities, Programs};

const MAX_FILES: usize = 1000;
const DATED_LINES: u64 = 10_000;
const NO_ROOM: &str =
    "cannot write a temporary file, which takes 8 bytes for each line; set TMPDIR to a folder with room";

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    trust: Trust,
    /// A file that `fetch --bundle` wrote
    bundle: PathBuf,
    /// The source to compare, such as audit
    #[arg(long)]
    source: Name,
    /// The host's log and its rotated files, in any order: plain, gzip or zstd
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The files are a syslog daemon's: compare each message's program and text only. A list such as
    /// --syslog=auth,authpriv or --syslog=all,-auth,-authpriv says which facilities go to them
    #[arg(long, value_name = "FACILITIES", num_args = 0..=1, require_equals = true, default_missing_value = "all")]
    syslog: Option<Facilities>,
    /// Print one JSON object for each difference, a line each
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(options: &Options) -> Result<Outcome> {
    let Options { trust, bundle, source, files: paths, syslog, json } = options;
    ensure!(paths.len() <= MAX_FILES, "at most {MAX_FILES} files can be compared at once; join some with `cat`");
    crate::output::ensure_distinct(paths.iter().chain([bundle]).map(PathBuf::as_path))?;
    // They stay open, so that a rotation between the two readings changes nothing.
    let (fleet_id, files) =
        (trust.fleet_id()?, paths.iter().map(|path| bundle_file::open(path)).collect::<Result<Vec<_>>>()?);
    // With a key that the intruder cannot know, nobody can make an edited line hash like the sealed one.
    let (key, mut found, mut gaps) = (RandomState::new(), HashWriter::new().context(NO_ROOM)?, Vec::new());
    let (mut programs, mut sealed, mut sealed_dates) = (Programs::default(), HashWriter::new().context(NO_ROOM)?, None);
    let learn = syslog.map(|facilities| -> Filter<'_> {
        let programs = &mut programs;
        Box::new(move |message| {
            programs.add(message.program);
            facilities.include(message)
        })
    });
    let mut lines = Filtered::new(SealedLines::open(bundle, fleet_id, source)?, learn);
    hash(&mut lines, &key, &mut sealed, &mut gaps, &mut sealed_dates)?;
    let (account, _) = { lines }.lines.bundle.finish()?;
    let (mut dates, mut of_others, mut began) = (vec![None; files.len()], BTreeMap::<_, u64>::new(), Vec::new());
    let hash_file = |((path, file), dates): ((&PathBuf, &File), _)| {
        let mut lines = options.file_lines(path, file, &programs)?;
        let place = hash(&mut lines, &key, &mut found, &mut Vec::new(), dates);
        lines.passed_over.into_iter().for_each(|(program, count)| *of_others.entry(program).or_default() += count);
        began.extend(lines.began);
        place
    };
    let places = paths.iter().zip(&files).zip(&mut dates).map(hash_file).collect::<Result<Vec<_>>>()?;
    let names = || account.logs.iter().flat_map(|log| log.sources.keys());
    let others = terminal::list(names().filter(|name| !name.is_own_source()), 20);
    ensure!(
        names().any(|name| name == source),
        "{} has no record of {source}; it has {}",
        bundle.display(),
        if others.is_empty() { "none" } else { &others }
    );

    let (mut sealed, mut found) = (sealed.finish().context(NO_ROOM)?, found.finish().context(NO_ROOM)?);
    ensure!(sealed.len() > 0 || syslog.is_none(), "{source} has no message of those facilities; change --syslog");
    let runs = align::align(&mut sealed, &mut found, &places)?;
    let mut listing = Listing::new(*json);
    listing.tally.same = runs.iter().flatten().map(|run| run.length).sum();
    let mut texts = Texts {
        options,
        fleet_id,
        files: &files,
        programs: &programs,
        began: began.into_iter().min(),
        sealed: None,
        found: None,
    };
    let stretches = plan::plan(sealed.len(), &gaps, &places, &runs);
    let is_any_left = stretches.iter().any(|it| matches!(it, Stretch::RotatedAway(_) | Stretch::InNoFile { .. }));
    // A file in which every line was rewritten must not pass for one of another time.
    let is_suspect = |file: usize| sealed_dates.zip(dates[file]).map_or(is_any_left, |(a, b)| a.0 < b.1 && b.0 < a.1);
    stretches.into_iter().try_for_each(|stretch| match stretch {
        Stretch::Unrelated { file } if is_suspect(file) => {
            listing.add_unmatched(&paths[file], places[file].end - places[file].start)
        }
        stretch => texts.list(stretch, &places, &mut listing),
    })?;
    let (sum, differs) = listing.finish()?;
    terminal::note(sum);
    if !of_others.is_empty() {
        let programs = terminal::list(of_others.iter().map(|(program, lines)| format!("{program} ({lines})")), 100);
        terminal::note(terminal::one_line(&format!(
            "Not compared, since {source} has no message of theirs: the lines of {programs}."
        )));
    }
    if runs.iter().all(Vec::is_empty) {
        let hint = if syslog.is_none() {
            " For a syslog daemon's files, add --syslog."
        } else {
            " Is each line TIME HOST PROGRAM: TEXT, and are those their facilities?"
        };
        terminal::note(format_args!(
            "No line is in both. Are these the files of this source, from the time of this bundle?{hint}"
        ));
    }
    bundle_file::warn_if_lacking(&account);
    Ok(Outcome::finding_if(differs || account.verdict().is_finding()))
}

impl Options {
    fn file_lines<'a>(
        &self,
        path: &'a Path,
        file: &'a File,
        programs: &'a Programs,
    ) -> Result<Filtered<'a, FileLines<'a>>> {
        let filter = self.syslog.map(|_| -> Filter<'a> { Box::new(|message| programs.may_have(message.program)) });
        Ok(Filtered::new(FileLines::open(path, file)?, filter))
    }

    fn sealed_lines(&self, fleet_id: Digest) -> Result<Filtered<'_, SealedLines<'_>>> {
        let filter =
            self.syslog.map(|facilities| -> Filter<'_> { Box::new(move |message| facilities.include(message)) });
        Ok(Filtered::new(SealedLines::open(&self.bundle, fleet_id, &self.source)?, filter))
    }
}

/// Gives the lines' place among the hashes. `dates` become the range of a sample of their audit stamps.
fn hash(
    lines: &mut Filtered<'_, impl LineSource>,
    key: &RandomState,
    hashes: &mut HashWriter,
    gaps: &mut Vec<u64>,
    dates: &mut Option<(Timestamp, Timestamp)>,
) -> Result<Range<u64>> {
    let (start, mut line) = (hashes.len(), Line::default());
    while lines.read(&mut line)? {
        gaps.extend(line.follows_a_gap.then_some(hashes.len()));
        let is_sampled = hashes.len() - start < DATED_LINES || hashes.len().is_multiple_of(16);
        if let Some(AuditLine { time, .. }) = is_sampled.then(|| AuditLine::parse(&line.text)).flatten() {
            *dates = Some(dates.map_or((time, time), |(earliest, latest)| (earliest.min(time), latest.max(time))));
        }
        hashes.push(key.hash_one(line.compared())).context(NO_ROOM)?;
    }
    Ok(start..hashes.len())
}

/// The second reading.
struct Texts<'a> {
    options: &'a Options,
    fleet_id: Digest,
    files: &'a [File],
    programs: &'a Programs,
    /// For `--syslog`: the earliest time with which a file begins.
    began: Option<jiff::Timestamp>,
    sealed: Option<Cursor<'a, SealedLines<'a>>>,
    found: Option<(usize, Cursor<'a, FileLines<'a>>)>,
}

struct Cursor<'a, L> {
    lines: Filtered<'a, L>,
    next: u64,
    last: Line,
}

impl<'a> Texts<'a> {
    fn list(&mut self, stretch: Stretch, places: &[Range<u64>], listing: &mut Listing<'a>) -> Result<()> {
        let path = |file: usize| -> &'a Path { &self.options.files[file] };
        let length = |file: usize| places[file].end - places[file].start;
        let (sealed, file, found, is_at_a_gap) = match stretch {
            Stretch::Differs { sealed, file, found, is_at_a_gap } => (sealed, Some(file), found, is_at_a_gap),
            Stretch::InNoFile { sealed, after } => {
                (sealed, after, after.map_or(0..0, |file| length(file)..length(file)), false)
            }
            Stretch::Unrelated { file } => return listing.add_outside(path(file), 1, length(file), length(file)),
            Stretch::RotatedAway(lines) => {
                let end = self.first_since_the_files_began(&lines)?;
                if end > lines.start {
                    let first = self.sealed_at(lines.start + 1)?.last.clone();
                    listing.add_rotated_away(&first, &self.sealed_at(end)?.last, end - lines.start)?;
                }
                (end..lines.end, None, 0..0, false)
            }
        };
        let mut spot = Spot { file: file.map(path), after_line: 0, is_at_a_gap };
        if !sealed.is_empty() {
            self.sealed_at(sealed.start)?;
        }
        if let Some(file) = file {
            spot.after_line = self.found_at(file, found.start)?.last.number;
        }
        let sealed = self.sealed.iter_mut().flat_map(|cursor| cursor.take(sealed.end - sealed.start));
        let found = self.found.iter_mut().flat_map(|(_, cursor)| cursor.take(found.end - found.start));
        pairing::pair(sealed, found, |sealed, found| {
            spot.after_line = found.as_ref().map_or(spot.after_line, |line| line.number);
            listing.add(spot, sealed.as_ref(), found.as_ref())
        })
    }

    /// Such a message was not rotated away, though no sealed line before it is in a file.
    fn first_since_the_files_began(&mut self, lines: &Range<u64>) -> Result<u64> {
        let Some(began) = self.began else { return Ok(lines.end) };
        for index in lines.clone() {
            let message = syslog::Message::parse(&self.sealed_at(index + 1)?.last.text);
            if message.and_then(|it| it.time()).is_some_and(|time| time > began) {
                return Ok(index);
            }
        }
        Ok(lines.end)
    }

    /// It has to begin anew only for files that overlap.
    fn sealed_at(&mut self, index: u64) -> Result<&mut Cursor<'a, SealedLines<'a>>> {
        let open = || self.options.sealed_lines(self.fleet_id).map(Cursor::new);
        let cursor = self.sealed.take().filter(|cursor| cursor.next <= index).map_or_else(open, Ok)?;
        self.sealed.insert(cursor).skip_to(index)
    }

    fn found_at(&mut self, file: usize, index: u64) -> Result<&mut Cursor<'a, FileLines<'a>>> {
        let open = || {
            self.options
                .file_lines(&self.options.files[file], &self.files[file], self.programs)
                .map(|lines| (file, Cursor::new(lines)))
        };
        let cursor =
            self.found.take().filter(|(open, cursor)| *open == file && cursor.next <= index).map_or_else(open, Ok)?;
        self.found.insert(cursor).1.skip_to(index)
    }
}

impl<'a, L: LineSource> Cursor<'a, L> {
    fn new(lines: Filtered<'a, L>) -> Self {
        Self { lines, next: 0, last: Line::default() }
    }

    fn skip_to(&mut self, index: u64) -> Result<&mut Self> {
        while self.next < index {
            ensure!(self.lines.read(&mut self.last)?, "a file got shorter while it was being compared; compare a copy");
            self.next += 1;
        }
        Ok(self)
    }

    fn take(&mut self, count: u64) -> impl Iterator<Item = Result<Line>> {
        (0..count).map(|_| Ok(self.skip_to(self.next + 1)?.last.clone()))
    }
}
