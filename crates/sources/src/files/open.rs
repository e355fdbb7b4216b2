//! A generation's open file, and what is known of its changes.

use std::io;
use std::time::{Duration, Instant};

use super::content::Content;
use super::mark::Following;
use super::recheck::Recheck;

pub(super) struct Open {
    pub(super) content: Content,
    pub(super) has_part_of_a_line: bool,
    pub(super) is_linked: bool,
    pub(super) last_change: Instant,
    pub(super) recheck: Recheck,
    /// It has taken the place of the file that was read, and has the same fingerprint. That is still to be sealed.
    pub(super) is_replacement: bool,
    /// How it was when it last had no whole line to give.
    exhausted_at: Option<State>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct State {
    length: u64,
    /// Anyone can set a file's time of modification back, but not this one.
    changed: Duration,
}

impl Open {
    pub(super) fn new(content: Content) -> Self {
        Self {
            content,
            has_part_of_a_line: false,
            is_linked: true,
            last_change: Instant::now(),
            recheck: Recheck::default(),
            is_replacement: false,
            exhausted_at: None,
        }
    }

    /// Says whether there may be more to read.
    pub(super) fn look(&mut self) -> io::Result<bool> {
        let (before, was_linked) = (self.state(), self.is_linked);
        self.is_linked = self.content.restat()?;
        let now = self.state();
        if before != now || was_linked != self.is_linked {
            self.last_change = Instant::now();
            self.recheck.is_suspect |= now.length <= before.length;
        }
        Ok(self.exhausted_at != Some(now))
    }

    pub(super) fn exhaust(&mut self, following: &Following) {
        self.exhausted_at = Some(self.state());
        self.has_part_of_a_line = matches!(following, Following::PartOfALine);
    }

    fn state(&self) -> State {
        State { length: self.content.seen.length, changed: self.content.seen.changed }
    }
}
