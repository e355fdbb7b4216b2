//! An account in one word.

use serde::Serialize;

use super::{Account, GapCause, LogAccount};
use crate::finding::Kind;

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

impl Account {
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
        } else if self.logs.iter().any(has_caveat) {
            Verdict::VerifiedWithCaveats
        } else {
            Verdict::Verified
        }
    }
}
