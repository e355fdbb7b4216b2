//! The journal, as `journalctl` exports it. One entry is one record, and the records, joined, are an export file.
//!
//! Given several files, `journalctl` merges them by their clocks, and passes over whatever sorts before the last entry
//! that it showed. Within one file it goes by the order of writing. So each file is read by itself, from a mark of its
//! own, and no clock decides what is sealed.

mod copies;
pub(crate) mod cursor;
pub(crate) mod export;
mod gaps;
mod header;
pub(crate) mod journalctl;
mod listing;
mod mark;
mod merge;
mod progress;
mod run;
mod schedule;
mod survey;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use self::copies::Copies;
use self::cursor::Id;
use self::listing::Listing;
use self::progress::Progress;
use self::run::Run;
use self::survey::{Gone, Present};
use crate::settings::JournalSettings;
use crate::waiting::{self, FolderWatch};
use crate::{Pace, Positions, Reader, Remark, Sink};

/// However often the folders change, they are looked at no more often than this.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Journal {
    settings: JournalSettings,
    progress: Progress,
    copies: Copies,
    /// The file of which an entry is sealed only in part.
    unfinished: Option<Id>,

    present: BTreeMap<Id, Present>,
    /// The same files, as [`Listing`] orders them.
    order: Vec<Id>,
    gone: BTreeMap<Id, Gone>,
    new_at_last_survey: BTreeSet<Id>,
    complaint: Option<String>,
    is_cut_short: bool,

    watch: FolderWatch,
    /// What the watch has told of since the last look.
    change: Option<Change>,
    next_look_at: Instant,
    survey_at: Instant,

    runs: BTreeMap<Id, Run>,
    schedule_at: Option<Instant>,
    next_update_at: Instant,
    hides_repeats: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Change {
    Content,
    Names,
}

impl Journal {
    pub(crate) fn open(settings: &JournalSettings, positions: &Positions, sink: &mut dyn Sink) -> Result<Self> {
        let progress = match Progress::saved(positions)? {
            Some(progress) => progress,
            None => Progress::begin(settings.from, &Listing::of(settings.directory.as_deref())?, positions, sink)?,
        };
        let now = Instant::now();
        Ok(Self {
            settings: settings.clone(),
            copies: Copies::among(progress.marks()),
            unfinished: progress.marks().iter().find(|(_, mark)| mark.part.is_some()).map(|(id, _)| *id),
            progress,
            present: BTreeMap::new(),
            order: Vec::new(),
            gone: BTreeMap::new(),
            new_at_last_survey: BTreeSet::new(),
            complaint: None,
            is_cut_short: false,
            watch: FolderWatch::new(),
            change: None,
            next_look_at: now,
            survey_at: now,
            runs: BTreeMap::new(),
            schedule_at: None,
            next_update_at: now,
            hides_repeats: None,
        })
    }

    fn look_at_folders(&mut self, sink: &mut dyn Sink) -> Result<()> {
        let now = Instant::now();
        let change = self.change.take_if(|_| self.next_look_at <= now);
        if change == Some(Change::Content) {
            self.refresh();
        }
        if change == Some(Change::Names) || self.survey_at <= Instant::now() {
            self.survey(sink)?;
        } else if change.is_none() {
            return Ok(());
        }
        // Thousands of files take a while, and must leave time for reading them.
        self.next_look_at = Instant::now() + LOOK_INTERVAL.max(now.elapsed() * 10);
        self.schedule_at = Some(now);
        Ok(())
    }
}

impl Reader for Journal {
    fn step(&mut self, sink: &mut dyn Sink) -> Result<Pace> {
        let mut is_busy = false;
        for run in self.runs.values_mut() {
            is_busy |= run.read();
        }
        is_busy |= self.conclude_runs(sink)?;
        self.look_at_folders(sink)?;
        // Before entries are taken, so that a file whose run has ended is followed by the next in the merge.
        if self.schedule_at.is_some_and(|at| at <= Instant::now()) {
            self.schedule()?;
        }
        is_busy |= self.take_entries(sink)?;
        self.progress.seal(None, sink)?;
        Ok(if is_busy { Pace::Busy } else { Pace::Idle })
    }

    fn wait(&mut self, alarm: BorrowedFd<'_>) {
        let timers = [self.schedule_at, self.change.map(|_| self.next_look_at)];
        let due_at = timers.into_iter().flatten().fold(self.survey_at, Instant::min);
        let patience = due_at.saturating_duration_since(Instant::now());
        let pipes = self.runs.values().filter_map(Run::awaited).chain([alarm]);
        if self.change.is_some() {
            waiting::readable(pipes, patience);
        } else {
            self.change = Some(if self.watch.wait(pipes, patience) { Change::Names } else { Change::Content });
        }
    }

    fn trouble(&self) -> Option<String> {
        self.complaint.clone().or_else(|| self.present.values().find_map(|present| present.failure.clone()))
    }
}

pub(crate) fn check(settings: &JournalSettings) -> Result<Vec<Remark>> {
    let mut command = journalctl::command();
    command.args(settings.directory.iter().flat_map(|dir| [Path::new("--directory"), dir]));
    let output = command.args(["--lines=1", "--output=short"]).output().context(journalctl::NOT_INSTALLED)?;
    let said = journalctl::one_line(&output.stderr);
    ensure!(output.status.success(), "journalctl failed: {said}");
    let complaint = match said.is_empty() {
        true => Listing::of(settings.directory.as_deref())?.complaint,
        false => Some(format!("journalctl says: {said}")),
    };
    let mut remarks = vec![complaint.map_or(Remark::Fact("the journal can be read".into()), Remark::Warning)];
    if settings.directory.is_none() && !Path::new("/var/log/journal").is_dir() {
        let warning = "there is no /var/log/journal, so each reboot loses the last entries; create it";
        remarks.push(Remark::Warning(warning.into()));
    }
    Ok(remarks)
}
