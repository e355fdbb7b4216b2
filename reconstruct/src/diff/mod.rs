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
mod provenance;
mod rewrites;
mod sealed;
pub(crate) mod syslog;
mod texts;
mod utf16;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use custos_audit_log::Record;
use custos_evidence::bundle::Account;
use custos_evidence::{Digest, Name, Timestamp};
use custos_host::cli::terminal::{self, Outcome};
use encoding_rs::Encoding;
use hashes::{HashWriter, Hashes, Sequence};
use lines::{FileLines, Filter, Filtered, Line, LineSource};
use listing::Listing;
use plan::Stretch;
use provenance::Provenance;
use rewrites::{Announced, MAX_REWRITES, Rewrites};
use sealed::SealedLines;
use syslog::{Facilities, Gist, Message, Programs};
use texts::Texts;

use crate::bundle_file::{self, Trust};

const MAX_FILES: usize = 1000;
const DATED_LINES: u64 = 10_000;
const NO_ROOM: &str =
    "cannot write a temporary file, which takes 16 bytes for each line; set TMPDIR to a folder with room";

#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    trust: Trust,
    /// A file that `fetch --bundle` wrote
    bundle: PathBuf,
    /// The source to compare, such as audit
    #[arg(long)]
    source: Name,
    /// The host's log and its rotated files, in any order: plain, gzip, zstd, xz or bzip2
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

pub(crate) struct Comparison {
    /// The sum comes first.
    pub(crate) notes: Vec<String>,
    pub(crate) differs: bool,
    pub(crate) is_in_doubt: bool,
    pub(crate) has_nothing_in_common: bool,
}

/// The two sides, and how they are read.
struct Sides<'a> {
    options: &'a Options,
    fleet_id: Digest,
    /// They stay open, so that a rotation between the two readings changes nothing.
    files: Vec<File>,
    /// With a key that the intruder cannot know, nobody can make an edited line hash like the sealed one.
    key: RandomState,
    utf16: Option<&'static Encoding>,
    has_short_programs: bool,
}

/// The first reading of the bundle.
struct Sealed {
    account: Account,
    hashes: Hashes,
    provenance: Hashes,
    origins: HashMap<String, u32>,
    /// The lines before which the bundle lacks records.
    gaps: Vec<u64>,
    dates: Dates,
    programs: Programs,
    announced: Vec<Announced>,
    /// Files in whose place came text that has nothing of theirs, or all of it.
    other_replacements: u64,
    /// How many lines were sealed before each of the latest of those.
    replaced_at: VecDeque<u64>,
}

/// The first reading of the files.
struct Found {
    hashes: Hashes,
    /// Each file's place among those.
    places: Vec<Range<u64>>,
    dates: Vec<Dates>,
    /// For `--syslog`: the earliest time with which a file begins, and the lines that are not compared, by program.
    began: Option<jiff::Timestamp>,
    of_others: BTreeMap<String, u64>,
}

/// The earliest and the latest in a sample of audit stamps.
#[derive(Clone, Copy, Default)]
struct Dates(Option<(Timestamp, Timestamp)>);

pub(crate) fn run(mut options: Options) -> Result<Outcome> {
    // A pattern for a linked log matches the link and its target.
    let mut seen = BTreeSet::new();
    options.files.retain(|path| seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())));
    let Comparison { notes, differs, is_in_doubt, .. } = compare(&options, &mut io::stdout())?;
    notes.iter().for_each(terminal::note);
    Ok(Outcome::finding_if(differs || is_in_doubt))
}

/// For a report. `files` are a syslog daemon's if `is_syslog`.
pub(crate) fn compare_files(
    fleet_id: Digest,
    bundle: PathBuf,
    source: Name,
    files: Vec<PathBuf>,
    is_syslog: bool,
    out: &mut dyn Write,
) -> Result<Comparison> {
    let syslog = is_syslog.then(|| "all".parse()).transpose()?;
    compare(&Options { trust: Trust::in_fleet(fleet_id), bundle, source, files, syslog, json: false }, out)
}

fn compare(options: &Options, out: &mut dyn Write) -> Result<Comparison> {
    let Options { bundle, source, files: paths, syslog, json, .. } = options;
    let sides = Sides::open(options)?;
    let mut sealed = sides.hash_sealed()?;
    let mut found = sides.hash_files(&sealed.programs)?;
    let names = || sealed.account.logs.iter().flat_map(|log| log.sources.keys());
    let others = terminal::list(names().filter(|name| !name.is_own_source()), 20);
    ensure!(
        names().any(|name| name == source),
        "{} has no record of {source}; it has {}",
        bundle.display(),
        if others.is_empty() { "none" } else { &others }
    );
    ensure!(
        sealed.hashes.len() > 0 || syslog.is_none(),
        "{source} has no message of those facilities; change --syslog"
    );

    let log =
        rewrites::Log { hashes: &mut sealed.hashes, provenance: &mut sealed.provenance, origins: &sealed.origins };
    let rewrites = rewrites::find(log, &sealed.announced, &mut found.hashes, &found.places)?;
    let mut sealed_first = sealed.hashes.excerpt(&rewrites.kept(sealed.hashes.len()));
    let gaps = Vec::from_iter(sealed.gaps.iter().map(|gap| rewrites.place_of(*gap)));
    let runs = align::align(&mut sealed_first, &mut found.hashes, &found.places)?;
    let stretches = plan::plan(sealed_first.len(), &gaps, &found.places, &runs);

    let mut listing = Listing::new(out, *json);
    listing.tally.same = runs.iter().flatten().map(|run| run.length).sum();
    let mut texts = Texts::new(&sides, &sealed.programs, &rewrites, found.began);
    let is_any_left = stretches.iter().any(|it| matches!(it, Stretch::RotatedAway(_) | Stretch::InNoFile { .. }));
    // An edit of every line leaves nothing by which to tell the file from a new one.
    let is_replacement = |first: u64| sealed.replaced_at.iter().any(|at| rewrites.place_of(*at) == first);
    let begins_with_replacement =
        stretches.iter().any(|it| matches!(it, Stretch::RotatedAway(before) if is_replacement(before.end)));
    // A file in which every line was rewritten must not pass for one of another time.
    let is_suspect = |file: usize| sealed.dates.overlap(found.dates[file]).unwrap_or(is_any_left);
    stretches.into_iter().try_for_each(|stretch| match stretch {
        Stretch::Unrelated { file } if is_suspect(file) => {
            listing.add_unmatched(&paths[file], found.places[file].end - found.places[file].start)
        }
        stretch => texts.list(stretch, &found.places, &mut listing),
    })?;
    // After a rewrite, lines that seem rotated away or outside may be the very ones that it removed or added.
    let has_loose_ends = listing.tally.rotated_away + listing.tally.outside > 0;
    let is_in_doubt = rewrites.lacks_an_original
        || begins_with_replacement
        || (!rewrites.originals.is_empty() && has_loose_ends)
        || sealed.announced.len() == MAX_REWRITES;
    let (sum, differs) = listing.finish()?;
    let mut notes = vec![sum];
    note_rewrites(&mut notes, &sealed, &rewrites);
    if begins_with_replacement {
        notes.push("The oldest file took the place of the lines that seem rotated away, and no copy of those was made. That is \
             a rotation which keeps none, or an edit of every line; compare them with `fetch`.".into());
    }
    let has_nothing_in_common = runs.iter().all(Vec::is_empty);
    note_what_was_not_compared(&mut notes, options, &found, has_nothing_in_common);
    notes.extend(bundle_file::warning(&sealed.account));
    Ok(Comparison {
        notes,
        differs,
        has_nothing_in_common,
        is_in_doubt: is_in_doubt || sealed.account.verdict().is_finding(),
    })
}

fn note_rewrites(notes: &mut Vec<String>, sealed: &Sealed, rewrites: &Rewrites) {
    let rewritten =
        BTreeSet::from_iter(sealed.announced.iter().filter(|it| it.event.rewritten).map(|it| &it.event.file));
    if !rewritten.is_empty() {
        notes.push(terminal::one_line(&format!(
            "Rewritten on the host: {}. The files were compared with what was sealed first.",
            terminal::list(rewritten, 5)
        )));
    }
    if rewrites.unannounced > 0 {
        notes.push(
            "A file was sealed again from its beginning, so it was replaced on the host. The files were compared with \
             what was sealed first."
                .into(),
        );
    }
    if rewrites.lacks_an_original {
        notes.push("The bundle lacks some of what a rewritten file held before; fetch from an earlier time.".into());
    }
    if sealed.other_replacements > 0 {
        notes.push(format!(
            "The node saw a file replaced {} with no sign of an edit; the `replaced` events of the source custos say when.",
            terminal::count(sealed.other_replacements, "time")
        ));
    }
}

fn note_what_was_not_compared(
    notes: &mut Vec<String>,
    Options { source, syslog, .. }: &Options,
    found: &Found,
    has_nothing_in_common: bool,
) {
    if !found.of_others.is_empty() {
        let programs = found.of_others.iter().map(|(program, lines)| format!("{program} ({lines})"));
        notes.push(terminal::one_line(&format!(
            "Not compared, since {source} has no message of theirs: the lines of {}.",
            terminal::list(programs, 100)
        )));
    }
    if has_nothing_in_common {
        let hint = if syslog.is_none() {
            " For a syslog daemon's files, add --syslog."
        } else {
            " Is each line TIME HOST PROGRAM: TEXT, and are those their facilities?"
        };
        notes.push(format!(
            "No line is in both. Are these the files of this source, from the time of this bundle?{hint}"
        ));
    }
}

impl<'a> Sides<'a> {
    fn open(options: &'a Options) -> Result<Self> {
        let paths = &options.files;
        ensure!(paths.len() <= MAX_FILES, "at most {MAX_FILES} files can be compared at once; join some with `cat`");
        crate::output::ensure_distinct(paths.iter().chain([&options.bundle]).map(PathBuf::as_path))?;
        let fleet_id = options.trust.fleet_id()?;
        let files = paths.iter().map(|path| bundle_file::open(path)).collect::<Result<Vec<_>>>()?;
        let (mut utf16, mut has_short_programs, mut first) = (None, false, Line::default());
        for (path, file) in paths.iter().zip(&files) {
            let mut lines = FileLines::open(path, file)?;
            utf16 = utf16.or(lines.utf16);
            if options.syslog.is_some() && lines.read(&mut first)? {
                has_short_programs |= Message::parse_written(&first.text).is_some_and(|it| it.is_rfc_5424());
            }
        }
        Ok(Self { options, fleet_id, files, key: RandomState::new(), utf16, has_short_programs })
    }

    fn hash_sealed(&self) -> Result<Sealed> {
        let (mut hashes, mut provenance) = (HashWriter::new().context(NO_ROOM)?, HashWriter::new().context(NO_ROOM)?);
        let (mut programs, mut gaps, mut dates) = (Programs::default(), Vec::new(), Dates::default());
        let (mut announced, mut other_replacements, mut replaced_at) = (Vec::new(), 0, VecDeque::new());
        let (mut lines, mut line) = (self.sealed_lines(|gist| programs.add(&gist.program))?, Line::default());
        loop {
            let has_more = lines.read(&mut line)?;
            for event in lines.lines.replacements.drain(..) {
                match (event.rewritten || event.new_lines > 0) && announced.len() < MAX_REWRITES {
                    true => announced.push(Announced { at: hashes.len(), event }),
                    false => {
                        other_replacements += 1;
                        replaced_at.truncate(MAX_REWRITES - 1);
                        replaced_at.push_front(hashes.len());
                    }
                }
            }
            if !has_more {
                break;
            }
            gaps.extend(line.follows_a_gap.then_some(hashes.len()));
            dates.sample(hashes.len(), &line);
            hashes.push(self.key.hash_one(line.compared())).context(NO_ROOM)?;
            provenance.push(Provenance::of(&line).to_bits()).context(NO_ROOM)?;
        }
        let SealedLines { bundle, origins, .. } = { lines }.lines;
        Ok(Sealed {
            account: bundle.finish()?.0,
            hashes: hashes.finish().context(NO_ROOM)?,
            provenance: provenance.finish().context(NO_ROOM)?,
            origins,
            gaps,
            dates,
            programs,
            announced,
            other_replacements,
            replaced_at,
        })
    }

    fn hash_files(&self, programs: &Programs) -> Result<Found> {
        let (mut hashes, mut places) = (HashWriter::new().context(NO_ROOM)?, Vec::new());
        let (mut dates, mut began, mut of_others) = (vec![Dates::default(); self.files.len()], None, BTreeMap::new());
        for (file, dates) in dates.iter_mut().enumerate() {
            let (mut lines, mut line, start) = (self.file_lines(file, programs)?, Line::default(), hashes.len());
            while lines.read(&mut line)? {
                dates.sample(hashes.len() - start, &line);
                hashes.push(self.key.hash_one(line.compared())).context(NO_ROOM)?;
            }
            places.push(start..hashes.len());
            began = began.into_iter().chain(lines.began).min();
            lines.passed_over.into_iter().for_each(|(program, count)| *of_others.entry(program).or_default() += count);
        }
        Ok(Found { hashes: hashes.finish().context(NO_ROOM)?, places, dates, began, of_others })
    }

    fn file_lines<'b>(&'b self, file: usize, programs: &'b Programs) -> Result<Filtered<'b, FileLines<'b>>> {
        let filter = self.options.syslog.map(|_| self.filter(|gist| programs.may_have(&gist.program)));
        Ok(Filtered::new(FileLines::open(&self.options.files[file], &self.files[file])?, filter))
    }

    /// `note` sees each message, whatever its facility.
    fn sealed_lines<'b>(&'b self, mut note: impl FnMut(&Gist) + 'b) -> Result<Filtered<'b, SealedLines<'b>>> {
        let Options { bundle, source, syslog, .. } = self.options;
        let filter = syslog.map(|facilities| {
            self.filter(move |gist| {
                note(gist);
                facilities.include(gist)
            })
        });
        Ok(Filtered::new(SealedLines::open(bundle, self.fleet_id, source, syslog.is_some(), self.utf16)?, filter))
    }

    fn filter<'b>(&self, admits: impl FnMut(&Gist) -> bool + 'b) -> Filter<'b> {
        Filter { admits: Box::new(admits), has_short_programs: self.has_short_programs }
    }
}

impl Dates {
    fn sample(&mut self, index: u64, line: &Line) {
        let is_sampled = index < DATED_LINES || index.is_multiple_of(16);
        if let Some(record) = is_sampled.then(|| Record::parse(&line.text)).flatten() {
            let time = Timestamp(record.stamp.micros);
            self.0 = Some(self.0.map_or((time, time), |(earliest, latest)| (earliest.min(time), latest.max(time))));
        }
    }

    /// `None` unless both have audit stamps.
    fn overlap(self, other: Self) -> Option<bool> {
        self.0.zip(other.0).map(|((start, end), (other_start, other_end))| start < other_end && other_start < end)
    }
}
