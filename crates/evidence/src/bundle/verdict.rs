//! An account in one word.

use serde::Serialize;

use super::{Account, GapCause, LogAccount};
use crate::finding::Kind;
use crate::header::Flags;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Findings,
    Expired,
    Empty,
    Incomplete,
    Excerpt,
    VerifiedWithCaveats,
    Verified,
}

impl Verdict {
    pub fn is_finding(self) -> bool {
        matches!(self, Self::Findings | Self::Expired | Self::Empty | Self::Incomplete)
    }
}

/// What is known of whether a log went on after its last block here.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum End {
    /// The node signed that this block was its latest.
    Signed,
    /// The node signed that it left the fleet with this block.
    Left,
    /// The node stopped cleanly with this block, and the roster accepts no later one.
    Closed,
    /// The reader asked for a window, which ends before that question arises.
    NotAsked,
    /// Closing a log in the roster does not change this: the administrator knows only what the peers had heard.
    Unknown,
}

impl Account {
    pub fn end_of(&self, log: &LogAccount) -> End {
        let is_last = |number| log.span().is_some_and(|span| span.last() == number);
        let has_stopped = log.last_header().is_some_and(|last| is_last(last.number) && last.flags.has(Flags::STOP));
        let has_window = self.inquiry.is_some_and(|inquiry| inquiry.window.is_some());
        if log.has_left() {
            End::Left
        } else if log.is_closed() && has_stopped {
            End::Closed
        } else if log.has_open_end || log.is_closed() {
            End::Unknown
        } else if log.head.is_some() {
            End::Signed
        } else if has_window {
            End::NotAsked
        } else {
            End::Unknown
        }
    }

    pub fn has_unknown_end(&self) -> bool {
        self.logs.iter().any(|log| self.end_of(log) == End::Unknown)
    }

    pub fn has_rewritten_source(&self) -> bool {
        self.logs.iter().flat_map(|log| log.findings.keys()).any(|(_, kind)| *kind == Kind::SourceRewritten)
    }

    pub fn verdict(&self) -> Verdict {
        let is_only_expired =
            |log: &LogAccount| !log.has_open_end && log.gaps.iter().all(|gap| gap.cause == GapCause::Expired);
        let has_caveat = |log: &LogAccount| {
            !log.recovered.is_empty() || log.findings.keys().any(|(_, kind)| *kind == Kind::UncleanRestart)
        };
        if self.has_misconduct() {
            Verdict::Findings
        } else if self.has_gaps() && !self.has_drops() && self.logs.iter().all(is_only_expired) {
            Verdict::Expired
        } else if self.is_empty() {
            Verdict::Empty
        } else if self.has_gaps() || self.has_drops() {
            Verdict::Incomplete
        } else if self.is_excerpt() {
            Verdict::Excerpt
        } else if self.logs.iter().any(has_caveat) || self.has_rewritten_source() {
            Verdict::VerifiedWithCaveats
        } else {
            Verdict::Verified
        }
    }
}
