//! Keeps track of which journal files there are, which have grown, and which are gone.

use std::collections::BTreeMap;
use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Journal;
use super::cursor::Id;
use super::gaps::{self, LastSight};
use super::header::{self, Header};
use super::listing::{Kind, Listed, Listing, MAX_FILES};
use super::mark::ReadThrough;
use super::run::Purpose;
use crate::{Loss, Sink};

const SURVEY_INTERVAL: Duration = Duration::from_secs(5);
/// A file that is renamed while its folder is listed can be missed, so it counts as gone only the second time.
const SECOND_LOOK: Duration = Duration::from_millis(200);
/// How long a verdict waits for files that never stop growing.
const VERDICT_PATIENCE: Duration = Duration::from_secs(60);
/// How long a file that is gone may come back, or turn up as a copy, without being read twice.
const MEMORY_OF_GONE_FILES: Duration = Duration::from_secs(3600);
const MAX_HELD_FILES: usize = 32;

pub(super) struct Present {
    pub(super) file: Listed,
    /// A file that is being written is held open, so that its header can tell what was in it even after its removal.
    held: Option<File>,
    pub(super) last_run_at: Option<Instant>,
    pub(super) retry_at: Option<Instant>,
    /// Runs in a row that came to nothing, and what the last of them said.
    pub(super) failures: u32,
    pub(super) failure: Option<String>,
    /// The fingerprint of an entry that another file began with, but went on from differently.
    pub(super) false_lead: Option<u64>,
}

pub(super) struct Gone {
    since: Instant,
    sight: Option<LastSight>,
}

impl Journal {
    pub(super) fn survey(&mut self, sink: &mut dyn Sink) -> Result<()> {
        let listing = Listing::of(self.settings.directory.as_deref())?;
        let was_cut_short = std::mem::replace(&mut self.is_cut_short, listing.is_cut_short);
        self.watch.watch(listing.folders);
        self.complaint = listing.complaint;
        self.take_stock(listing.files);
        if self.is_cut_short && !was_cut_short {
            let detail = format!("there are more than {MAX_FILES} journal files, and the others are not read");
            self.progress.seal(Some(Loss { records: None, cause: "too-many-files", detail }), sink)?;
        }
        self.forget_old_files();
        let is_verdict_due = self.give_verdicts(sink)?;
        self.survey_at = Instant::now() + if is_verdict_due { SECOND_LOOK } else { SURVEY_INTERVAL };
        Ok(())
    }

    /// Reads anew the headers of the files that are being written.
    pub(super) fn refresh(&mut self) {
        for present in self.present.values_mut().filter(|present| !present.file.is_closed) {
            match present.file.header.read_again(&present.file.path) {
                Some(header) if header.stamp.entries >= present.file.header.stamp.entries => {
                    present.file.header = header;
                    self.progress.describe(&present.file);
                }
                _ => self.survey_at = Instant::now(),
            }
        }
    }

    /// Whether the file may have entries that no run is about to bring by itself.
    pub(super) fn is_behind(&self, file: &Listed) -> bool {
        let id = file.header.file_id;
        let is_followed = self.runs.get(&id).is_some_and(|run| run.purpose == Purpose::Follow);
        self.progress.marks().get(&id).is_some_and(|mark| {
            let is_read_through = mark.read_through == Some(ReadThrough::of(file)) && mark.part.is_none();
            !(is_read_through || (is_followed && !file.is_closed && mark.is_at_end_of(&file.header)))
        })
    }

    fn take_stock(&mut self, files: Vec<Listed>) {
        let mut earlier = std::mem::take(&mut self.present);
        let mut found = BTreeMap::<Id, Listed>::new();
        self.order.clear();
        for file in files {
            let id = file.header.file_id;
            // Of a file and a copy of it, the fuller is read.
            let is_known = |file: &Listed| earlier.get(&id).is_some_and(|it| it.file.path == file.path);
            let rank = |file: &Listed| (file.header.stamp.entries, file.header.stamp.bytes, is_known(file));
            match found.get(&id) {
                Some(twin) if rank(twin) >= rank(&file) => continue,
                Some(_) => {}
                None => self.order.push(id),
            }
            found.insert(id, file);
        }
        for (id, file) in found {
            self.progress.describe(&file);
            self.gone.remove(&id);
            let mut present = earlier.remove(&id).unwrap_or_else(|| Present::new(file.clone()));
            let old = std::mem::replace(&mut present.file, file).header;
            let new = present.file.header;
            if new.stamp.entries < old.stamp.entries {
                self.runs.remove(&id);
            }
            present.held.take_if(|_| present.file.is_closed || new.inode != old.inode);
            self.present.insert(id, present);
        }
        self.hold_files();
        for id in self.progress.marks().keys().filter(|id| !self.present.contains_key(*id)) {
            let sight = earlier.remove(id).map(Present::last_sight);
            self.gone.entry(*id).or_insert(Gone { since: Instant::now(), sight });
        }
    }

    /// journald's own files come first.
    fn hold_files(&mut self) {
        let room = MAX_HELD_FILES.saturating_sub(self.present.values().filter(|it| it.held.is_some()).count());
        let mut wanting: Vec<_> =
            self.present.values_mut().filter(|it| it.held.is_none() && !it.file.is_closed).collect();
        wanting.sort_by_key(|present| present.file.series.kind);
        for present in wanting.into_iter().take(room) {
            let id = present.file.header.file_id;
            let is_that_file = |file: &File| Header::read(file).is_ok_and(|it| it.is_some_and(|it| it.file_id == id));
            present.held = header::open(&present.file.path).ok().filter(is_that_file);
        }
    }

    /// Says whether any is still to be given.
    fn give_verdicts(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let marks = self.progress.marks();
        let is_open_case = |id: &&Id| marks.get(*id).is_some_and(|mark| !mark.is_written_off);
        let gone: Vec<Id> = self.gone.keys().filter(is_open_case).copied().collect();
        let new = marks.iter().filter(|(_, mark)| mark.is_new && mark.entries > 0 && mark.series.kind != Kind::User);
        let new: Vec<Id> = new.map(|(id, _)| *id).collect();
        // Those that were there at the last survey too. This one has seen the files that were made along with them.
        let earlier_new = std::mem::replace(&mut self.new_at_last_survey, new.iter().copied().collect());
        let mut is_any_left = false;
        for id in &gone {
            if self.is_ripe(id) {
                self.write_off(*id, sink)?;
            } else {
                is_any_left = true;
            }
        }
        for id in new {
            if is_any_left || !earlier_new.contains(&id) {
                is_any_left = true;
                continue;
            }
            self.progress.change(id).is_new = false;
            let marks = self.progress.marks();
            let loss = marks.get(&id).and_then(|mark| gaps::judge_new(mark, marks));
            self.progress.seal(loss, sink)?;
        }
        Ok(is_any_left)
    }

    /// The entries of a file that is gone may have been moved to another, which shows only when that is read.
    fn is_ripe(&self, id: &Id) -> bool {
        let Some((gone, mark)) = self.gone.get(id).zip(self.progress.marks().get(id)) else { return false };
        if gone.since.elapsed() < SECOND_LOOK || self.runs.contains_key(id) {
            return false;
        }
        let has_waited = gone.since.elapsed() >= VERDICT_PATIENCE;
        let has_backlog = || self.runs.values().any(|run| run.purpose == Purpose::Backlog);
        let is_all_read = || !self.present.values().any(|present| self.is_behind(&present.file));
        mark.is_finished() || mark.part.is_some() || is_all_read() || (has_waited && !has_backlog())
    }

    fn write_off(&mut self, id: Id, sink: &mut dyn Sink) -> Result<()> {
        let sight = self.gone.get_mut(&id).and_then(|gone| gone.sight.take());
        let marks = self.progress.marks();
        let Some(verdict) = marks.get(&id).map(|mark| gaps::judge_gone(mark, sight.as_ref(), marks)) else {
            return Ok(());
        };
        let mark = self.progress.change(id);
        mark.last_number = verdict.last_number;
        mark.is_written_off = true;
        mark.part = None;
        self.unfinished.take_if(|file| *file == id);
        self.progress.seal(verdict.loss, sink)
    }

    fn forget_old_files(&mut self) {
        // What cannot be read now may be back when it can.
        let is_too_many = self.gone.len() > MAX_FILES;
        let is_old = |gone: &Gone| self.complaint.is_none() && gone.since.elapsed() >= MEMORY_OF_GONE_FILES;
        let is_written_off = |id: &Id| self.progress.marks().get(id).is_none_or(|mark| mark.is_written_off);
        let old = self.gone.extract_if(.., |id, gone| is_written_off(id) && (is_too_many || is_old(gone)));
        for id in old.map(|(id, _)| id).collect::<Vec<_>>() {
            if let Some(mark) = self.progress.marks().get(&id) {
                self.copies.forget(id, mark);
            }
            self.progress.forget(id);
        }
    }
}

impl Present {
    fn new(file: Listed) -> Self {
        Self { file, held: None, last_run_at: None, retry_at: None, failures: 0, failure: None, false_lead: None }
    }

    fn last_sight(self) -> LastSight {
        let is_that_file = |header: &Header| header.file_id == self.file.header.file_id;
        let last_header = self.held.as_ref().and_then(|file| Header::read(file).ok()?).filter(is_that_file);
        LastSight {
            name: self.file.path.display().to_string(),
            header: last_header.unwrap_or(self.file.header),
            is_final: last_header.is_some() || self.file.is_closed,
        }
    }
}
