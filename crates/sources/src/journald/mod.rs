//! The journal, as `journalctl` exports it. One entry is one record, and the records, joined, are an export file.
//!
//! Running the host's own `journalctl` needs no C library, and reads every format that the host's journald writes.

pub(crate) mod export;

use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStderr, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use custos_evidence::body::MAX_RECORD_BYTES;
use serde::{Deserialize, Serialize};

use self::export::Scanner;
use crate::settings::{JournalSettings, Start};
use crate::{BATCH_BYTES, Batch, Lines, Pace, Positions, Reader, Remark, Sink, saved_position, waiting};

const KEY: &[u8] = b"journald";
/// A few numbers go missing in any journal. So many at once may be a file that was removed under a slow reader.
const SUSPECT_JUMP: u64 = 100;
const MAX_COMPLAINT_BYTES: usize = 400;
const NOT_INSTALLED: &str = "cannot run journalctl; is systemd installed?";

#[derive(Clone, Default, Serialize, Deserialize)]
struct Position {
    /// With no entry read yet, those before this time are left out. In seconds.
    since: Option<u64>,
    /// The last entry that is sealed, at least in part.
    cursor: Option<String>,
    /// How much of it, if it is over the limit for a record and not finished.
    part: Option<u64>,
}

pub(crate) struct Journal {
    settings: JournalSettings,
    position: Position,
    export: Option<Export>,
    /// Why the last `journalctl` ended, until another has given an entry.
    failure: Option<String>,
}

/// One run of `journalctl`.
struct Export {
    child: Child,
    output: ChildStdout,
    errors: Option<ChildStderr>,
    complaint: Vec<u8>,
    scanner: Scanner,
    /// What is not sealed yet of the entry that is being read, and how much came before that.
    entry: Vec<u8>,
    entry_offset: u64,
    /// How much of this entry an earlier run sealed. `None` until its cursor has been seen.
    repeated: Option<u64>,
    entries_seen: u64,
}

impl Journal {
    pub(crate) fn open(settings: &JournalSettings, positions: &Positions, sink: &mut dyn Sink) -> Result<Self> {
        let since = (settings.from == Start::Now).then(|| custos_host::now().0 / 1_000_000);
        let position = saved_position(positions, KEY)?.unwrap_or(Position { since, ..Position::default() });
        sink.seal(Batch::default().at(KEY, &position))?;
        Ok(Self { settings: settings.clone(), position, export: None, failure: None })
    }

    /// Says whether this run of `journalctl` is to go on.
    fn take(&mut self, export: &mut Export, mut bytes: &[u8], sink: &mut dyn Sink) -> Result<bool> {
        let (mut lines, mut goes_on) = (Lines::default(), true);
        while !bytes.is_empty() && goes_on {
            let (size, has_ended) =
                export.scanner.scan(&bytes[..bytes.len().min(MAX_RECORD_BYTES - export.entry.len())]);
            export.entry.extend_from_slice(&bytes[..size]);
            bytes = &bytes[size..];
            if let (None, Some(cursor)) = (export.repeated, export.scanner.cursor()) {
                export.entries_seen += 1;
                export.repeated = self.meet(cursor, export.entries_seen, sink)?;
                goes_on = export.repeated.is_some();
            }
            if has_ended || export.entry.len() == MAX_RECORD_BYTES {
                let cursor =
                    if has_ended { export.scanner.take_cursor() } else { export.scanner.cursor().map(Into::into) };
                let end = export.entry_offset + export.entry.len() as u64;
                if export.repeated.is_some_and(|repeated| repeated < end) {
                    lines.push_whole(&export.entry);
                    (self.position.cursor, self.position.part) = (cursor, (!has_ended).then_some(end));
                }
                export.entry.clear();
                (export.entry_offset, export.repeated) = if has_ended { (0, None) } else { (end, export.repeated) };
            }
        }
        if lines.records().is_some() {
            sink.seal(Batch { records: lines.records(), ..Batch::default() }.at(KEY, &self.position))?;
        }
        Ok(goes_on)
    }

    /// Gives how much of the entry is sealed already, or `None` if `journalctl` has to look for the last one again.
    fn meet(&mut self, cursor: &str, ordinal: u64, sink: &mut dyn Sink) -> Result<Option<u64>> {
        let Some(last) = &self.position.cursor else { return Ok(Some(0)) };
        let between = export::entries_between(last, cursor);
        match ordinal {
            // Asking for the last entry itself, and not for those after it, shows whether the journal still has it.
            1 if export::is_same_entry(last, cursor) => Ok(Some(self.position.part.unwrap_or(u64::MAX))),
            1 if between == Some(0) && self.position.part.is_none() => Ok(Some(0)),
            1 => {
                let detail = "the journal no longer has the last entry that was sealed; it was vacuumed, removed, or \
                              kept only in memory over a reboot";
                self.position = Position::default();
                sink.seal(Batch::of_loss(between, "journal-lost", detail.into()).at(KEY, &self.position))?;
                Ok(Some(0))
            }
            _ => Ok((ordinal == 2 || between.is_none_or(|between| between < SUSPECT_JUMP)).then_some(0)),
        }
    }
}

impl Reader for Journal {
    fn step(&mut self, sink: &mut dyn Sink) -> Result<Pace> {
        let mut export = self.export.take().map_or_else(|| Export::start(&self.settings, &self.position), Ok)?;
        export.hear_complaints();
        if waiting::readable([export.output.as_fd()], Duration::ZERO) != [true] {
            self.export = Some(export);
            return Ok(Pace::Idle);
        }
        let mut bytes = vec![0; BATCH_BYTES];
        let size = export.output.read(&mut bytes).context("cannot read from journalctl")?;
        if size == 0 {
            export.hear_complaints();
            let reason = export.complaint().unwrap_or("it gave no reason".into());
            bail!(self.failure.insert(format!("journalctl ended: {reason}")).clone());
        }
        self.failure = None;
        self.export = self.take(&mut export, &bytes[..size], sink)?.then_some(export);
        Ok(Pace::Busy)
    }

    fn wait(&mut self, alarm: BorrowedFd<'_>) {
        let Some(export) = &self.export else { return };
        let pipes = [export.output.as_fd()].into_iter().chain(export.errors.as_ref().map(AsFd::as_fd));
        waiting::readable(pipes.chain([alarm]), Duration::MAX);
    }

    fn trouble(&self) -> Option<String> {
        self.failure.clone().or_else(|| Some(format!("journalctl says: {}", self.export.as_ref()?.complaint()?)))
    }
}

impl Export {
    fn start(settings: &JournalSettings, position: &Position) -> Result<Self> {
        let mut command = journalctl(settings);
        // Without --merge, following shows the current boot only, even with --boot=all.
        command.args(["--output=export", "--all", "--follow", "--no-tail", "--merge"]);
        match (&position.cursor, position.since) {
            (Some(cursor), _) => command.arg(format!("--cursor={cursor}")),
            (None, since) => command.args(since.map(|since| format!("--since=@{since}"))),
        };
        // In a group of its own, Ctrl-C does not end it before the node has had its last entries.
        let mut child =
            command.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0).spawn().context(NOT_INSTALLED)?;
        let (output, errors) = (child.stdout.take().context("journalctl has no output")?, child.stderr.take());
        let (complaint, scanner, entry) = Default::default();
        Ok(Self { child, output, errors, complaint, scanner, entry, entry_offset: 0, repeated: None, entries_seen: 0 })
    }

    fn hear_complaints(&mut self) {
        let is_ready = |errors: &&mut ChildStderr| waiting::readable([errors.as_fd()], Duration::ZERO) == [true];
        let Some(errors) = self.errors.as_mut().filter(is_ready) else { return };
        let mut text = [0; 4096];
        match errors.read(&mut text) {
            Ok(size @ 1..) => {
                self.complaint.extend(text[..size].iter().take(MAX_COMPLAINT_BYTES - self.complaint.len()))
            }
            _ => self.errors = None,
        }
    }

    fn complaint(&self) -> Option<String> {
        Some(one_line(&self.complaint)).filter(|text| !text.is_empty())
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) fn check(settings: &JournalSettings) -> Result<Vec<Remark>> {
    let output = journalctl(settings).args(["--lines=1", "--output=short"]).output().context(NOT_INSTALLED)?;
    let complaint = one_line(&output.stderr);
    ensure!(output.status.success(), "journalctl failed: {complaint}");
    let is_volatile = settings.directory.is_none() && !Path::new("/var/log/journal").is_dir();
    let warnings = [
        (!complaint.is_empty()).then(|| format!("journalctl says: {complaint}")),
        is_volatile.then(|| "there is no /var/log/journal, so each reboot loses the last entries; create it".into()),
    ];
    let fact = complaint.is_empty().then(|| Remark::Fact("the journal can be read".into()));
    Ok(fact.into_iter().chain(warnings.into_iter().flatten().map(Remark::Warning)).collect())
}

fn journalctl(settings: &JournalSettings) -> Command {
    let mut command = Command::new("journalctl");
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).stdin(Stdio::null());
    command.arg("--no-pager").args(settings.directory.iter().flat_map(|dir| [Path::new("--directory"), dir]));
    command
}

fn one_line(text: &[u8]) -> String {
    String::from_utf8_lossy(text).split_whitespace().collect::<Vec<_>>().join(" ")
}
