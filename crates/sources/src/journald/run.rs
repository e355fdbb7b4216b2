//! One run of `journalctl` on one file, cut into entries.

use std::ffi::OsString;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use custos_evidence::body::MAX_RECORD_BYTES;

use super::copies::Comparison;
use super::cursor::Cursor;
use super::export::Scanner;
use super::journalctl::{self, Failure, Journalctl};
use super::listing::Listed;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The first look at a file since the node started. It ends at the file's end.
    Backlog,
    /// A later look, at a file that has grown.
    Update,
    Follow,
}

/// An entry, or as much of it as fits a record.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub(super) cursor: Cursor,
    /// Where in the entry it begins.
    pub(super) offset: u64,
    pub(super) is_last: bool,
}

/// What becomes of an entry.
#[derive(Clone, Copy)]
pub(super) enum Fate {
    /// From this offset on.
    Seal(u64),
    /// It is sealed from another file.
    Pass,
    /// The file's mark is past it, or must not move yet.
    Ignore,
}

pub(super) struct Run {
    pub(super) purpose: Purpose,
    /// As it was just before the run began.
    pub(super) file: Listed,
    pub(super) has_met_an_entry: bool,
    pub(super) has_sealed: bool,
    /// Of the entry that is being read.
    pub(super) fate: Fate,
    pub(super) comparison: Option<Comparison>,
    /// Since when a follower's file has been seen to have more.
    pub(super) behind_since: Option<Instant>,
    process: Journalctl,
    has_output: bool,
    is_abandoned: bool,
    lacks_a_cursor: bool,
    heard_at: Instant,
    output: Vec<u8>,
    scanned: usize,
    scanner: Scanner,
    piece: Option<Piece>,
    piece_bytes: Vec<u8>,
    piece_offset: u64,
}

impl Run {
    pub(super) fn start(file: &Listed, cursor: Option<String>, purpose: Purpose) -> Result<Self> {
        let mut arguments = vec![journalctl::file_argument(&file.path)];
        arguments.extend(cursor.map(|cursor| format!("--cursor={cursor}").into()));
        if purpose == Purpose::Follow {
            // Without --merge, following shows the current boot only.
            arguments.extend(["--follow", "--no-tail", "--merge"].map(OsString::from));
        }
        Ok(Self {
            purpose,
            file: file.clone(),
            has_met_an_entry: false,
            has_sealed: false,
            fate: Fate::Ignore,
            comparison: None,
            behind_since: None,
            process: Journalctl::export(arguments)?,
            has_output: false,
            is_abandoned: false,
            lacks_a_cursor: false,
            heard_at: Instant::now(),
            output: Vec::new(),
            scanned: 0,
            scanner: Scanner::default(),
            piece: None,
            piece_bytes: Vec::new(),
            piece_offset: 0,
        })
    }

    /// Takes what `journalctl` has written, unless a piece is still waiting. Says whether there was any.
    pub(super) fn read(&mut self) -> bool {
        if self.piece.is_some() || self.has_ended() {
            return false;
        }
        self.output.clear();
        self.scanned = 0;
        if !self.process.read(&mut self.output) {
            return false;
        }
        self.heard_at = Instant::now();
        self.behind_since = None;
        // A rotation never gives a name back. So if the file has its name even now, journalctl opened no other.
        if !std::mem::replace(&mut self.has_output, true) && self.file.header.read_again(&self.file.path).is_none() {
            self.abandon();
        }
        self.find_piece();
        true
    }

    pub(super) fn piece(&self) -> Option<Piece> {
        self.piece
    }

    pub(super) fn piece_bytes(&self) -> &[u8] {
        &self.piece_bytes
    }

    pub(super) fn advance(&mut self) {
        let Some(piece) = self.piece.take() else { return };
        self.piece_offset = if piece.is_last { 0 } else { piece.offset + self.piece_bytes.len() as u64 };
        self.piece_bytes.clear();
        self.heard_at = Instant::now();
        self.find_piece();
    }

    pub(super) fn has_ended(&self) -> bool {
        self.is_abandoned || self.lacks_a_cursor || self.process.has_ended()
    }

    /// Whether it has had nothing to give for so long.
    pub(super) fn has_been_quiet_for(&self, time: Duration) -> bool {
        self.piece.is_none() && self.heard_at.elapsed() >= time
    }

    /// What becomes readable when `read` has something new.
    pub(super) fn awaited(&self) -> Option<BorrowedFd<'_>> {
        self.piece.is_none().then(|| self.process.awaited())
    }

    /// Call it once the run has ended.
    pub(super) fn outcome(&mut self) -> Result<(), Failure> {
        if self.lacks_a_cursor {
            return Err(Failure { reason: "it gave an entry without a cursor".into(), is_refusal: true });
        }
        self.process.outcome()
    }

    /// Ends the run with no verdict on the file.
    pub(super) fn abandon(&mut self) {
        self.is_abandoned = true;
        self.scanned = self.output.len();
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.is_abandoned
    }

    fn find_piece(&mut self) {
        while self.piece.is_none() && self.scanned < self.output.len() {
            let rest = &self.output[self.scanned..];
            let (size, is_last) = self.scanner.scan(&rest[..rest.len().min(MAX_RECORD_BYTES - self.piece_bytes.len())]);
            self.piece_bytes.extend_from_slice(&rest[..size]);
            self.scanned += size;
            if is_last || self.piece_bytes.len() == MAX_RECORD_BYTES {
                match self.scanner.cursor().and_then(Cursor::parse) {
                    // Another file has been copied over this one.
                    Some(cursor) if cursor.sequence != self.file.header.sequence => self.abandon(),
                    Some(cursor) => self.piece = Some(Piece { cursor, offset: self.piece_offset, is_last }),
                    None => {
                        self.lacks_a_cursor = true;
                        return;
                    }
                }
            }
            if is_last {
                self.scanner.take_cursor();
            }
        }
    }
}
