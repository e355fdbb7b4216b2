//! The report on a whole case, for a reader who is no engineer. `templates/case.html` lays it out.

mod examinations;
mod exhibits;
mod hosts;
mod picture;
mod summary;
mod timeline;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use askama::Template;
use custos_evidence::Digest;
use custos_host::cli::terminal::{self, Outcome, harmless, time};
use custos_host::cli::text;
use custos_host::cli::when::precise;
use examinations::{Checks, Compared, HostFile};
use exhibits::{Attachment, Quote};
use hosts::Host;
use picture::Picture;
use timeline::Timeline;

use super::bundle::is_bad;
use super::figure;
use crate::case::Case;
use crate::case::manifest::{MANIFEST_FILE, Manifest, sha256};
use crate::database::{Depth, Loaded};
use crate::trace::graph::Trace;
use crate::trace::start::Place;
use crate::trace::{self, Direction, shortened};
use crate::{sql, verdict};

#[derive(clap::Args)]
pub(super) struct Contents {
    /// The page's title [default: the folder's name]
    #[arg(long)]
    title: Option<String>,
    /// Your own notes, as plain text
    #[arg(long, value_name = "FILE")]
    notes: Option<PathBuf>,
    /// Show the whole trace from this record, or from the host's last
    #[arg(long, value_name = "NODE[:SOURCE:RECORD]")]
    trace: Option<Place>,
    #[command(flatten)]
    settings: trace::Settings,
    /// Run these checks, and not the shipped ones
    #[arg(long, value_name = "FILE")]
    checks: Option<PathBuf>,
    /// Compare a file from the host with what it sealed, as `diff` does. Give it again for more files
    #[arg(long, value_name = "NODE:SOURCE:FILE")]
    diff: Vec<HostFile>,
    /// The same for a syslog daemon's file, as `diff --syslog` does
    #[arg(long, value_name = "NODE:SOURCE:FILE")]
    diff_syslog: Vec<HostFile>,
    /// List this file as an exhibit. A proof is verified, and its records are shown. Give it again for more
    #[arg(long, value_name = "FILE")]
    exhibit: Vec<PathBuf>,
}

#[derive(Template)]
#[template(path = "case.html")]
struct Page<'a> {
    title: String,
    made: String,
    manifest: &'a Manifest,
    is_whole: bool,
    verdict: String,
    summary: Vec<String>,
    notes: Option<String>,
    timeline: Timeline,
    traced: Option<(&'a Trace, Picture)>,
    clock_skew: String,
    checks: &'a Checks,
    comparisons: &'a [Compared],
    quotes: Vec<Quote>,
    attachments: Vec<Attachment>,
    hosts: &'a [Host],
    /// Each one's name and SHA-256.
    files: Vec<(String, Digest)>,
    /// The page's own name, if it gets a time stamp.
    stamped: Option<String>,
}

pub(super) fn write(
    dir: &Path,
    fleet_id: Digest,
    contents: &Contents,
    no_records: bool,
    stamped: Option<&Path>,
) -> Result<(String, Outcome)> {
    // What the user names comes first, so that a slip shows before the long work.
    let notes = contents.notes.as_deref().map(text::read).transpose()?;
    let vetted = sql::read_checks(contents.checks.as_deref(), dir)?;
    let attachments = contents.exhibit.iter().map(|path| Attachment::read(path, &fleet_id)).collect::<Result<_>>()?;
    let case = Case::open(dir, fleet_id)?;
    let files = list_files(&case, contents)?;
    let comparisons = examinations::compare(&case, &contents.diff, &contents.diff_syslog)?;

    let loaded = Loaded::of_case(&case, Depth::Meanings)?;
    let follow = |place| trace::follow(&loaded, place, Direction::Whole, &contents.settings);
    let trace = contents.trace.as_ref().map(follow).transpose()?;
    let checks = Checks::run(&loaded, &vetted.sql, no_records)?;
    let hosts = hosts::read(&case, &loaded)?;
    let (is_whole, verdict) = summary::verdict(&case.manifest, &hosts);
    terminal::note(&verdict);
    comparisons.iter().map(summary::comparison).for_each(terminal::note);
    trace.iter().flat_map(|trace| &trace.open_ends).map(|end| terminal::one_line(end)).for_each(terminal::note);
    let page = Page {
        title: harmless(&contents.title.clone().unwrap_or_else(|| name_of(&dir.canonicalize().unwrap_or(dir.into())))),
        made: time(custos_host::now()),
        manifest: &case.manifest,
        is_whole,
        verdict,
        summary: summary::paragraphs(&hosts, trace.as_ref(), &checks, &comparisons),
        notes: notes.map(|notes| harmless(notes.replace("\r\n", "\n").trim())).filter(|notes| !notes.is_empty()),
        timeline: Timeline::of(&hosts, trace.as_ref(), &checks),
        traced: trace.as_ref().map(|trace| (trace, Picture::of(trace))),
        clock_skew: terminal::duration(contents.settings.clock_skew),
        checks: &checks,
        comparisons: &comparisons,
        quotes: trace.as_ref().map(|trace| exhibits::quote(&loaded, trace)).transpose()?.unwrap_or_default(),
        attachments,
        hosts: &hosts,
        files,
        stamped: stamped.map(name_of),
    };
    Ok((page.render()?, Outcome::finding_if(!is_whole)))
}

impl Contents {
    pub(super) fn files(&self) -> impl Iterator<Item = &Path> {
        let compared = self.diff.iter().chain(&self.diff_syslog).map(|it| &it.path);
        self.notes.iter().chain(&self.checks).chain(compared).chain(&self.exhibit).map(PathBuf::as_path)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.title.is_none() && self.trace.is_none() && self.files().next().is_none()
    }
}

fn list_files(case: &Case, contents: &Contents) -> Result<Vec<(String, Digest)>> {
    let mut files = vec![(MANIFEST_FILE.into(), sha256(&case.dir.join(MANIFEST_FILE))?)];
    files.extend(case.bundles().map(|(node, listed)| (format!("{node}.custos"), listed.sha256)));
    for path in BTreeSet::from_iter(contents.files()) {
        files.push((terminal::one_line(&path.to_string_lossy()), sha256(path)?));
    }
    Ok(files)
}

fn name_of(path: &Path) -> String {
    terminal::one_line(&path.file_name().unwrap_or_default().to_string_lossy())
}

/// The sentences that name a flag are for the investigator, who gets them on the terminal.
fn without_advice(text: &str) -> String {
    shortened(
        String::from_iter(text.split_inclusive(". ").filter(|sentence| !sentence.contains(" --"))).trim_end(),
        1000,
    )
}
