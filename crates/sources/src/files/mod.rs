//! Files and patterns of files, followed across rotation.

mod content;
mod finished;
mod folders;
mod likeness;
mod links;
mod log;
mod mark;
mod matching;
pub(crate) mod naming;
mod open;
mod order;
mod place;
mod recheck;
mod renames;
mod sealed_text;
mod search;
mod seen;
mod strays;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use custos_host::cli::terminal::{count, list};

use self::content::Content;
use self::finished::Finished;
use self::folders::Folders;
use self::log::Log;
use self::mark::Mark;
use self::matching::{MAX_LOGS, Matches};
use self::place::{PLACE_KEY, Place, Trail};
use self::renames::Renames;
use self::seen::{Identity, Seen};
use crate::settings::{FileSettings, Start};
use crate::waiting::{self, FolderWatch};
use crate::{Batch, Closed, Pace, Positions, Reader, Remark, Sink, saved_position};

const BEGAN_KEY: &[u8] = b"files-began";
const MATCH_INTERVAL: Duration = Duration::from_secs(2);
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// Looking at every log takes at most one part in this many of the time, however often the kernel wakes the reader.
const LOOKING_SHARE: u32 = 10;
/// How long an unfinished line waits for its end. Beside other logs, sealing it early would join it to their lines.
const LINE_PATIENCE_ALONE: Duration = Duration::from_secs(1);
const LINE_PATIENCE_AMONG_OTHERS: Duration = Duration::from_secs(60);
/// A rotation makes the new file first, and sets its owner a moment later.
const FAULT_PATIENCE: Duration = Duration::from_secs(1);
/// So many logs read packed copies at a time, since each decoder can take 128 MiB.
const MAX_UNPACKING: usize = 2;

pub(crate) struct Files {
    settings: FileSettings,
    /// When the source first ran. Rotated copies from before then are left alone.
    began: Duration,
    logs: BTreeMap<PathBuf, Log>,
    /// The logs that had more to give in the last step.
    busy: Vec<PathBuf>,
    context: Context,
    /// The logs that have a packed file open.
    unpacking: BTreeSet<PathBuf>,
    match_at: Instant,
    match_cost: Duration,
    look_at: Instant,
    must_retry: bool,
    match_faults: Vec<String>,
    is_over_limit: bool,
    faults: BTreeMap<PathBuf, (Instant, String)>,
}

/// What all logs of a source share.
struct Context {
    folders: Folders,
    watch: FolderWatch,
    /// A link leads elsewhere, so other folders may have to be watched.
    has_new_folders: bool,
    renames: Renames,
    /// How many logs there are.
    logs: u32,
    private: Vec<PathBuf>,
    line_patience: Duration,
    /// The ends of rotated copies, since finding one can mean unpacking the whole file.
    ends: BTreeMap<(Identity, u64, Duration), Mark>,
}

impl Context {
    /// `None` if the file cannot be read to its end.
    fn end_of(&mut self, content: &mut Content) -> io::Result<Option<Mark>> {
        let key = (content.seen.identity, content.seen.length, content.seen.modified);
        if self.ends.len() >= MAX_LOGS {
            self.ends.clear();
        }
        if !self.ends.contains_key(&key) {
            self.ends.extend(content::unless_unreadable(Mark::at_end(content))?.map(|end| (key, end)));
        }
        Ok(self.ends.get(&key).cloned())
    }
}

impl Files {
    pub(crate) fn open(
        settings: &FileSettings,
        positions: &Positions,
        private: &[PathBuf],
        sink: &mut dyn Sink,
    ) -> Result<Self> {
        let saved_began = saved_position(positions, BEGAN_KEY)?;
        let began = saved_began.unwrap_or_else(|| seen::since_epoch(Ok(SystemTime::now())));
        let (mut logs, mut batch) = (BTreeMap::new(), Batch::default().at(BEGAN_KEY, &began));
        for (key, position) in positions {
            let Some(path) = key.strip_prefix(PLACE_KEY).map(|path| Path::new(OsStr::from_bytes(path))) else {
                continue;
            };
            // A log that the settings no longer name keeps its place, in case they name it again.
            if matching::names(settings, path) {
                logs.insert(path.to_owned(), Log::new(path.to_owned(), Place::load(path, position, positions)?));
            } else if !path.exists() {
                Place::forget(path, &mut batch);
            }
        }
        if saved_began.is_none() && settings.from == Start::Now {
            for (path, seen) in matching::find(settings, |_| false).logs.into_iter().take(MAX_LOGS) {
                let Ok(current) = Content::open(&seen, private).and_then(|mut it| Mark::at_last_line(&mut it)) else {
                    continue;
                };
                let mut place = Place { current, finished: Finished::up_to(began), ..Place::default() };
                links::follow(&mut place.trail.link, &seen, &place.current, false);
                batch = place.save(&path, batch);
                logs.insert(path.clone(), Log::new(path, place));
            }
        }
        sink.seal(batch)?;
        let folders = Folders::new(settings);
        Ok(Self {
            settings: settings.clone(),
            began,
            logs,
            busy: Vec::new(),
            context: Context {
                folders,
                watch: FolderWatch::new(),
                has_new_folders: false,
                renames: Renames::default(),
                logs: 1,
                private: private.into(),
                line_patience: LINE_PATIENCE_ALONE,
                ends: BTreeMap::new(),
            },
            unpacking: BTreeSet::new(),
            match_at: Instant::now(),
            match_cost: Duration::ZERO,
            look_at: Instant::now(),
            must_retry: false,
            match_faults: Vec::new(),
            is_over_limit: false,
            faults: BTreeMap::new(),
        })
    }

    /// Takes up the logs that have come, and forgets those that are gone for good.
    fn match_anew(&mut self, sink: &mut dyn Sink) -> Result<()> {
        let started = Instant::now();
        let found = matching::find(&self.settings, |path| self.logs.contains_key(path));
        let mut batch = Batch::default();
        let folders = &mut self.context.folders;
        let is_gone = |path: &PathBuf, log: &mut Log| {
            let is_vacant = !found.logs.contains_key(path) && log.is_at_rest() && matches!(Seen::at(path), Ok(None));
            is_vacant && folders.copies_of(path, &log.place.trail).is_ok_and(|copies| copies.is_empty())
        };
        self.logs.extract_if(.., is_gone).for_each(|(path, _)| Place::forget(&path, &mut batch));
        self.unpacking.retain(|path| self.logs.contains_key(path));
        self.faults.retain(|path, _| self.logs.contains_key(path));

        let packed = found.packed.iter().filter(|(_, seen)| seen.modified > self.began).map(|(path, _)| path);
        let new: BTreeSet<_> = found.logs.keys().chain(packed).filter(|path| !self.logs.contains_key(*path)).collect();
        let room = MAX_LOGS.saturating_sub(self.logs.len());
        let is_over_limit = new.len() > room || found.is_cut_short;
        if is_over_limit && !self.is_over_limit {
            batch.loss = Batch::of_loss(None, "too-many-files", over_limit()).loss;
        }
        self.is_over_limit = is_over_limit;
        for path in new.into_iter().take(room) {
            self.logs.insert(
                path.clone(),
                Log::new(path.clone(), Place { finished: Finished::up_to(self.began), ..Place::default() }),
            );
            self.context.folders.changes += 1;
        }
        for path in self.hand_over_renamed(&found) {
            batch = self.logs.get(&path).into_iter().fold(batch, |batch, log| log.place.save(&path, batch));
        }

        let needed: BTreeSet<_> =
            self.logs.values().flat_map(|log| self.context.folders.of(&log.path, &log.place.trail)).collect();
        self.context.folders.forget_all_but(|folder| needed.contains(folder));
        let linked = found.logs.keys().filter(|path| path.is_symlink()).filter_map(|path| path.canonicalize().ok());
        let linked: BTreeSet<_> = linked.filter_map(|path| Some(path.parent()?.to_owned())).collect();
        self.context.watch.watch(needed.into_iter().chain(linked).chain(found.folders).collect::<BTreeSet<_>>());
        // A name can lead to a new file with no change in any folder that is listed: through a link, or a mount.
        let is_replaced = |(path, seen): (&PathBuf, &Seen)| {
            self.logs.get(path).is_some_and(|log| log.place.current.identity != seen.identity)
        };
        self.context.folders.changes += u64::from(found.logs.iter().any(is_replaced));
        self.context.line_patience = if self.logs.len() > 1 { LINE_PATIENCE_AMONG_OTHERS } else { LINE_PATIENCE_ALONE };
        self.context.logs = self.logs.len() as u32;
        self.match_faults = found.faults;
        if self.logs.is_empty() && self.match_faults.is_empty() {
            self.match_faults.push(format!("no file matches {} yet", list(&self.settings.paths, 3)));
        }
        self.match_cost = started.elapsed();
        self.match_at = Instant::now() + MATCH_INTERVAL.max(self.match_cost * 10 * LOOKING_SHARE);
        Ok(sink.seal(batch).map(drop)?)
    }

    /// A file that is renamed to another name that matches takes its place along. Gives the logs that changed.
    fn hand_over_renamed(&mut self, found: &Matches) -> Vec<PathBuf> {
        let by_identity: BTreeMap<_, _> = found.logs.values().map(|seen| (seen.identity, seen)).collect();
        let mut moves = Vec::new();
        for (path, log) in &self.logs {
            let Some(seen) = by_identity.get(&log.place.current.identity).filter(|seen| seen.path != *path) else {
                continue;
            };
            if self.logs.contains_key(&seen.path) && log::has_moved_to(&log.place.current, seen, &self.context) {
                moves.push([path.clone(), seen.path.clone()]);
            }
        }
        let released: Vec<_> =
            moves.iter().filter_map(|[from, to]| Some((to, self.logs.get_mut(from)?.release()))).collect();
        for (to, generation) in released {
            self.logs.get_mut(to).into_iter().zip([generation]).for_each(|(log, generation)| log.adopt(generation));
        }
        moves.into_flattened()
    }

    fn step_log(&mut self, path: PathBuf, sink: &mut dyn Sink) -> Result<()> {
        let Some(log) = self.logs.get_mut(&path) else { return Ok(()) };
        let has_room = self.unpacking.len() < MAX_UNPACKING || self.unpacking.contains(&path);
        if log.awaits_a_decoder && !has_room {
            self.must_retry = true;
            return Ok(());
        }
        let stepped = log.step(&mut self.context, sink);
        if !log.is_unpacking() {
            self.unpacking.remove(&path);
        } else if has_room {
            self.unpacking.insert(path.clone());
        } else {
            log.close_packed_files();
        }
        match stepped {
            Ok(pace) => {
                self.must_retry |= log.is_in_doubt();
                self.faults.remove(&path);
                self.busy.extend((pace == Pace::Busy).then_some(path));
            }
            Err(error) if error.is::<Closed>() => return Err(error),
            Err(error) if error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == ErrorKind::Interrupted) => {
                self.must_retry = true;
            }
            Err(error) => {
                let text = cannot_read(&path, &error);
                let (since, _) = self.faults.entry(path).or_insert((Instant::now(), text));
                self.must_retry |= since.elapsed() < FAULT_PATIENCE;
            }
        }
        Ok(())
    }

    /// Waits for a change in the folders, or for one of `others`.
    fn watch_folders(&mut self, others: Option<BorrowedFd<'_>>, patience: Duration) {
        let Context { watch, renames, .. } = &mut self.context;
        if watch.wait_and_tell(others, patience, |event| renames.note(event)) {
            self.match_at = Instant::now();
        }
    }
}

impl Reader for Files {
    fn step(&mut self, sink: &mut dyn Sink) -> Result<Pace> {
        let mut paths = std::mem::take(&mut self.busy);
        // How a file came by its name bears on whether it was rewritten, so the kernel's news of that comes first.
        let is_judging = paths.iter().any(|path| self.logs.get(path).is_some_and(|log| log.may_be_replaced()));
        if is_judging {
            self.watch_folders(None, Duration::ZERO);
        }
        let started = Instant::now();
        let looks_at_all = paths.is_empty() || is_judging || self.look_at <= started;
        if looks_at_all {
            let changes = self.context.folders.changes;
            self.context.folders.refresh();
            let has_new_folders = std::mem::take(&mut self.context.has_new_folders);
            if self.match_at <= started || has_new_folders || self.context.folders.changes != changes {
                self.match_anew(sink)?;
            }
            (paths, self.must_retry) = (self.logs.keys().cloned().collect(), false);
        }
        paths.into_iter().try_for_each(|path| self.step_log(path, sink))?;
        if looks_at_all {
            // Time that went into sealing does not count.
            let cost = started.elapsed().min(self.match_cost * 2 + Duration::from_micros(20) * self.logs.len() as u32);
            self.look_at = Instant::now() + (cost * LOOKING_SHARE).min(LOOK_INTERVAL);
        }
        Ok(if self.busy.is_empty() { Pace::Idle } else { Pace::Busy })
    }

    fn wait(&mut self, alarm: BorrowedFd<'_>) {
        self.watch_folders(Some(alarm), if self.must_retry { RETRY_INTERVAL } else { LOOK_INTERVAL });
        waiting::readable([alarm], self.look_at.saturating_duration_since(Instant::now()));
    }

    fn trouble(&self) -> Option<String> {
        let lasting = self.faults.values().filter(|(since, _)| since.elapsed() >= FAULT_PATIENCE);
        let all = self.match_faults.iter().cloned().chain(lasting.map(|(_, fault)| fault.clone()));
        Some(list(all.chain(self.is_over_limit.then(over_limit)), 2)).filter(|text| !text.is_empty())
    }
}

pub(crate) fn check(settings: &FileSettings, private: &[PathBuf]) -> Vec<Remark> {
    let (found, mut readable, mut remarks) = (matching::find(settings, |_| false), Vec::new(), Vec::new());
    for seen in found.logs.values() {
        match Content::open(seen, private) {
            Ok(_) => readable.push(seen.path.display()),
            Err(error) => remarks.push(Remark::Fault(cannot_read(&seen.path, &error.into()))),
        }
    }
    if !readable.is_empty() {
        let copies = (found.copies > 0)
            .then(|| format!(", and takes {} for rotated copies", count(found.copies as u64, "other")));
        let files = count(readable.len() as u64, "file");
        remarks.insert(
            0,
            Remark::Fact(format!("it follows {files}{}: {}", copies.unwrap_or_default(), list(readable, 5))),
        );
    }
    remarks.extend(found.unmatched.iter().map(|pattern| {
        let hint = if pattern.contains('{') { "; braces are not expanded, so list each path" } else { "" };
        Remark::Warning(format!("no file matches {pattern} yet{hint}"))
    }));
    let folders = Folders::new(settings);
    let absent: BTreeSet<_> = found
        .logs
        .keys()
        .flat_map(|log| folders.of(log, &Trail::default()))
        .filter(|folder| !folder.is_dir())
        .collect();
    remarks.extend(
        absent
            .iter()
            .map(|folder| Remark::Warning(format!("`rotated-dir` is {}, which is no folder yet", folder.display()))),
    );
    let is_over_limit = found.is_cut_short || found.logs.len() > MAX_LOGS;
    remarks.extend(found.faults.iter().cloned().chain(is_over_limit.then(over_limit)).map(Remark::Fault));
    remarks
}

fn cannot_read(path: &Path, error: &anyhow::Error) -> String {
    let is_denied = error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == ErrorKind::PermissionDenied);
    let cure =
        if is_denied { "; let the node's user or one of its groups read the file and list its folder" } else { "" };
    format!("cannot read {}: {error:#}{cure}", path.display())
}

fn over_limit() -> String {
    format!(
        "more than {} match, and the others are not followed; narrow the patterns or split the source",
        count(MAX_LOGS as u64, "file")
    )
}
