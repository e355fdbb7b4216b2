//! auditd's state report. Only root may open it, so the plugin reads it, and leaves a note in the spool for the daemon.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use custos_evidence::Timestamp;
use custos_evidence::encoding::{Version, encode};
use custos_host::os::files;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use super::{Channel, Notice, this_boot};
use crate::auditd::PluginHost;

const NOTE_FILE: &str = "overflow";
const MAX_NOTE_BYTES: usize = 1024;
const MAX_REPORT_BYTES: usize = 16 << 10;
const OVERFLOW_LINE: &str = "plugin queue overflow detected = ";

#[derive(Serialize, Deserialize)]
pub(super) struct Note {
    pub(super) boot: String,
    pub(super) notice: Notice,
    /// An auditd that crashed leaves its report to the next.
    report_written_at: Timestamp,
}

pub(crate) struct ReportWatch {
    auditd: u32,
    /// Of the last report that was dealt with.
    written_at: Option<Timestamp>,
    /// The plugin's start, or the last report without an overflow.
    earliest: Timestamp,
    clean_at: Option<u64>,
    has_noted: bool,
}

impl Note {
    pub(super) fn written_at(spool: &Path) -> Option<SystemTime> {
        spool.join(NOTE_FILE).metadata().and_then(|metadata| metadata.modified()).ok()
    }

    pub(super) fn read(spool: &Path) -> Option<Self> {
        crate::decode_position(&files::read_limited(&spool.join(NOTE_FILE), MAX_NOTE_BYTES).ok()?).ok()
    }
}

impl ReportWatch {
    pub(crate) fn new() -> Self {
        let auditd = std::os::unix::process::parent_id();
        Self { auditd, written_at: None, earliest: custos_host::now(), clean_at: None, has_noted: false }
    }

    /// After an error, the same report is tried again at the next call.
    pub(crate) fn look(&mut self, host: &dyn PluginHost) -> Result<()> {
        let Some(report) = host.state_report() else { return Ok(()) };
        let written_at = report.metadata()?.modified()?.duration_since(SystemTime::UNIX_EPOCH)?.into();
        if self.written_at == Some(written_at) || report.metadata()?.len() == 0 {
            return Ok(());
        }
        match says_overflow(report)? {
            None => return Ok(()),
            Some(false) => {
                self.earliest = written_at;
                self.clean_at = Some(since_boot());
                self.has_noted = false;
            }
            Some(true) if self.has_noted => {}
            Some(true) => self.note(&host.spool()?, written_at)?,
        }
        self.written_at = Some(written_at);
        Ok(())
    }

    fn note(&mut self, spool: &Path, report_written_at: Timestamp) -> Result<()> {
        if Note::read(spool).is_some_and(|note| note.report_written_at == report_written_at) {
            return Ok(());
        }
        let channel = Channel::Report { clean_at: self.clean_at };
        let notice = Notice { pid: self.auditd, monotonic: since_boot(), earliest: self.earliest, channel };
        let note = Note { boot: this_boot().unwrap_or_default(), notice, report_written_at };
        files::replace(&spool.join(NOTE_FILE), &encode(&(Version::<1>, note)), 0o600)?;
        self.has_noted = true;
        Ok(())
    }
}

/// `None` while the report is being written.
fn says_overflow(report: &File) -> Result<Option<bool>> {
    let mut bytes = vec![0; MAX_REPORT_BYTES];
    let size = report.read_at(&mut bytes, 0)?;
    let text = String::from_utf8_lossy(&bytes[..size]);
    Ok(match text.lines().find_map(|line| line.strip_prefix(OVERFLOW_LINE)) {
        Some("yes") => Some(true),
        Some("no") => Some(false),
        _ => None,
    })
}

/// By the clock that journald uses.
fn since_boot() -> u64 {
    Timestamp::from(Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()).0
}
