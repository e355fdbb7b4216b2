//! auditd's lines about its queue, in this host's journal.

use std::ffi::OsString;
use std::os::fd::BorrowedFd;

use anyhow::Result;
use custos_evidence::Timestamp;

use super::{Channel, Notice};
use crate::journald::cursor::Cursor;
use crate::journald::journalctl::Journalctl;

/// One for each `overflow_action` but `ignore`. They are the same from audit 3.0 to 4.2.
const MESSAGES: [&str; 4] = [
    "queue to plugins is full - dropping event",
    "Auditd is suspending event passing to plugins due to overflowing its queue.",
    "Auditd is now changing the system to single user mode due to overflowing its queue",
    "Auditd is now halting the system due to overflowing its queue",
];

/// Anyone can log those words under auditd's name. But fields with an underscore are journald's own, and no user can be
/// root in auditd's unit, or root in auditd's program. A set-user-ID program can be root under any `_COMM`.
const SENDERS: [&[&str]; 2] = [
    &["_UID=0", "_SYSTEMD_UNIT=auditd.service"],
    &["_UID=0", "_EXE=/usr/sbin/auditd", "_EXE=/usr/bin/auditd", "_EXE=/sbin/auditd"],
];

pub(super) struct Search {
    process: Journalctl,
    /// The beginning of a line.
    output: Vec<u8>,
    cursor: Option<Cursor>,
    pid: u32,
}

impl Search {
    /// Within one boot the journal has one order, whatever the clock does.
    pub(super) fn start(boot: &str, follow: bool) -> Result<Self> {
        let mut arguments = vec!["--output-fields=_PID".to_owned()];
        if follow {
            arguments.extend(["--follow", "--no-tail"].map(String::from));
        }
        // Values of one field are alternatives, different fields must all match, and `+` begins another such set.
        let matches = SENDERS.map(|sender| {
            let messages = MESSAGES.iter().map(|message| format!("MESSAGE={message}"));
            let sender = sender.iter().map(|field| (*field).to_owned());
            messages.chain(sender).chain([format!("_BOOT_ID={boot}")]).collect::<Vec<_>>()
        });
        arguments.extend(matches.join(&"+".to_owned()));
        let process = Journalctl::export(arguments.into_iter().map(OsString::from))?;
        Ok(Self { process, output: Vec::new(), cursor: None, pid: 0 })
    }

    pub(super) fn awaited(&self) -> BorrowedFd<'_> {
        self.process.awaited()
    }

    pub(super) fn has_ended(&self) -> bool {
        self.process.has_ended()
    }

    /// Gives what has come. Only fields that hold numbers were asked for, so each is a line.
    pub(super) fn read(&mut self) -> Vec<Notice> {
        self.process.read(&mut self.output);
        let whole = memchr::memrchr(b'\n', &self.output).map_or(0, |at| at + 1);
        let mut notices = Vec::new();
        for line in String::from_utf8_lossy(self.output.drain(..whole).as_slice()).lines() {
            match line.split_once('=') {
                Some(("__CURSOR", cursor)) => self.cursor = Cursor::parse(cursor),
                Some(("_PID", pid)) => self.pid = pid.parse().unwrap_or_default(),
                Some(_) => {}
                None => notices.extend(self.cursor.take().map(|cursor| Notice {
                    pid: self.pid,
                    monotonic: cursor.monotonic,
                    earliest: Timestamp(cursor.realtime),
                    channel: Channel::Journal,
                })),
            }
        }
        notices
    }
}
