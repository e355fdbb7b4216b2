//! When the rules go up and down. It reads no clock, and reaches the kernel only through [`Kernel`].

use std::time::Duration;

use anyhow::Result;
use custos_sources::vitals::Sign;

use super::Level;

pub(super) const START: &str = "start";
/// Nothing was switched, but a hindrance has come or gone.
pub(super) const CHECK: &str = "check";
/// A sign has the rules looked at, but no more often than this. A failed switch is tried again as often.
const RECHECK_INTERVAL: Duration = Duration::from_secs(5);
/// With no sign too, since whoever removes the baseline may leave nothing that could show one.
const ROUTINE_INTERVAL: Duration = Duration::from_secs(30);

pub(super) trait Kernel {
    fn load_baseline(&mut self) -> Result<()>;
    fn load_full(&mut self) -> Result<()>;
    fn remove_full(&mut self) -> Result<()>;
    fn count(&mut self) -> Result<Loaded>;
    /// What keeps the full rules from recording, whether or not they are loaded.
    fn hindrance(&mut self) -> Result<Option<String>>;
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Loaded {
    pub(super) full: usize,
    /// The baseline's, and the operator's.
    pub(super) others: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Switch {
    /// What is in force now.
    pub(super) level: Level,
    pub(super) cause: &'static str,
    pub(super) error: Option<String>,
}

/// Each call gives what should be sealed, if anything. A failure that repeats is given once.
pub(super) struct Switchboard<K> {
    kernel: K,
    quiet: Duration,
    /// While the full rules are wanted: until when, and the latest sign.
    wanted: Option<(Duration, Sign)>,
    /// As of the last look, and whether that was the whole of the full set.
    loaded: Loaded,
    is_complete: bool,
    owes_baseline: bool,
    looked_at: Duration,
    look_at: Duration,
    last_error: Option<String>,
    hindrance: Option<String>,
}

impl<K: Kernel> Switchboard<K> {
    pub(super) fn new(kernel: K, quiet: Duration) -> Self {
        let (wanted, loaded, is_complete, looked_at, last_error) = Default::default();
        Self {
            kernel,
            quiet,
            wanted,
            loaded,
            is_complete,
            owes_baseline: false,
            looked_at,
            look_at: ROUTINE_INTERVAL,
            last_error,
            hindrance: None,
        }
    }

    pub(super) fn start(&mut self) -> Switch {
        self.look_for_hindrance();
        self.last_error = self.load_baseline().err().map(|error| format!("{error:#}")).or(self.hindrance.clone());
        self.loaded = self.kernel.count().unwrap_or(self.loaded);
        Switch { level: self.level(), cause: START, error: self.last_error.clone() }
    }

    /// [`Switchboard::poll`] follows.
    pub(super) fn handle_sign(&mut self, sign: Sign, now: Duration) {
        let is_first = self.wanted.replace((now + self.quiet, sign)).is_none();
        self.look_at = self.look_at.min(if is_first { now } else { self.looked_at + RECHECK_INTERVAL });
    }

    pub(super) fn wake_at(&self) -> Duration {
        self.wanted.map_or(self.look_at, |(until, _)| until.min(self.look_at))
    }

    pub(super) fn poll(&mut self, now: Duration) -> Option<Switch> {
        if now < self.wake_at() {
            return None;
        }
        self.wanted.take_if(|(until, _)| *until <= now);
        let has_changed = self.look_for_hindrance();
        let switch = self.put_in_order().or_else(|| has_changed.then(|| self.recheck())?);
        let has_failed = self.wanted.is_some() != (self.loaded.full > 0) || self.wanted.is_some() && !self.is_complete;
        (self.looked_at, self.look_at) = (now, now + if has_failed { RECHECK_INTERVAL } else { ROUTINE_INTERVAL });
        switch
    }

    /// At a stop, or for what a run that crashed has left.
    pub(super) fn lower(&mut self, cause: &'static str) -> Option<Switch> {
        self.loaded = self.kernel.count().unwrap_or(self.loaded);
        let removed = (self.loaded.full > 0).then(|| self.kernel.remove_full())?;
        self.outcome(cause, removed)
    }

    fn put_in_order(&mut self) -> Option<Switch> {
        let (known, found) = (self.loaded, self.kernel.count().unwrap_or(self.loaded));
        let repaired = (self.owes_baseline || found.others < known.others).then(|| self.load_baseline());
        self.loaded = found;
        match self.wanted {
            Some((_, sign)) if !self.is_complete || found.full < known.full.max(1) => {
                let loaded = self.kernel.load_full();
                self.is_complete = loaded.is_ok();
                self.outcome(sign.name(), loaded.and(repaired.unwrap_or(Ok(()))))
            }
            None if known.full.max(found.full) > 0 => {
                let removed = self.kernel.remove_full();
                self.outcome("quiet", removed.and(repaired.unwrap_or(Ok(()))))
            }
            // If nothing comes back, it was the operator's own rule that went.
            _ => self.outcome("repair", repaired?).filter(|it| it.error.is_some() || self.loaded.others > found.others),
        }
    }

    /// Says whether one has come or gone.
    fn look_for_hindrance(&mut self) -> bool {
        let found = self.kernel.hindrance().unwrap_or(self.hindrance.clone());
        std::mem::replace(&mut self.hindrance, found) != self.hindrance
    }

    /// A switch that keeps failing has been reported, and this must not clear that.
    fn recheck(&mut self) -> Option<Switch> {
        let is_failing = self.owes_baseline || self.wanted.is_some() && !self.is_complete;
        if is_failing { None } else { self.outcome(CHECK, Ok(())) }
    }

    fn load_baseline(&mut self) -> Result<()> {
        let loaded = self.kernel.load_baseline();
        self.owes_baseline = loaded.is_err();
        loaded
    }

    fn level(&self) -> Level {
        if self.loaded.full > 0 && self.hindrance.is_none() { Level::Full } else { Level::Baseline }
    }

    fn outcome(&mut self, cause: &'static str, result: Result<()>) -> Option<Switch> {
        self.loaded = self.kernel.count().unwrap_or(self.loaded);
        let error = result.err().map(|error| format!("{error:#}")).or(self.hindrance.clone());
        let is_repeated = std::mem::replace(&mut self.last_error, error.clone()) == error && error.is_some();
        (!is_repeated).then(|| Switch { level: self.level(), cause, error })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Rules {
        loaded: Loaded,
        is_immutable: bool,
        hindrance: Option<&'static str>,
    }

    impl Rules {
        fn set(&mut self, loaded: Loaded) -> Result<()> {
            anyhow::ensure!(!self.is_immutable, "immutable");
            self.loaded = loaded;
            Ok(())
        }
    }

    impl Kernel for Rules {
        fn load_baseline(&mut self) -> Result<()> {
            self.set(Loaded { others: self.loaded.others.max(20), ..self.loaded })
        }

        fn load_full(&mut self) -> Result<()> {
            self.set(Loaded { full: 3, ..self.loaded })
        }

        fn remove_full(&mut self) -> Result<()> {
            self.set(Loaded { full: 0, ..self.loaded })
        }

        fn count(&mut self) -> Result<Loaded> {
            Ok(self.loaded)
        }

        fn hindrance(&mut self) -> Result<Option<String>> {
            Ok(self.hindrance.map(Into::into))
        }
    }

    fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn sign(board: &mut Switchboard<Rules>, sign: Sign, seconds: u64) -> Option<Switch> {
        board.handle_sign(sign, at(seconds));
        board.poll(at(seconds))
    }

    fn switch(level: Level, cause: &'static str, error: Option<&str>) -> Option<Switch> {
        Some(Switch { level, cause, error: error.map(Into::into) })
    }

    #[test]
    fn signs_keep_the_rules_up_and_what_is_removed_is_put_back() {
        let left = Loaded { full: 2, others: 0 };
        let mut board = Switchboard::new(Rules { loaded: left, ..Rules::default() }, at(60));
        assert_eq!((board.lower("crash"), board.start().error), (switch(Level::Baseline, "crash", None), None));
        assert_eq!(sign(&mut board, Sign::RootGain, 1), switch(Level::Full, "root-gain", None));
        board.kernel.loaded = Loaded::default();
        assert_eq!((sign(&mut board, Sign::AuditConfig, 3), board.wake_at()), (None, at(6)));
        assert_eq!(board.poll(at(6)), switch(Level::Full, "audit-config", None));
        assert_eq!((board.kernel.loaded, board.poll(at(62))), (Loaded { full: 3, others: 20 }, None));
        assert_eq!(board.poll(at(63)), switch(Level::Baseline, "quiet", None));
        board.kernel.loaded.others = 0;
        assert_eq!((board.poll(at(93)), board.lower("stop")), (switch(Level::Baseline, "repair", None), None));
    }

    #[test]
    fn rules_that_record_nothing_are_never_called_full() {
        let mut board = Switchboard::new(Rules { hindrance: Some("never"), ..Rules::default() }, at(600));
        assert_eq!(Some(board.start()), switch(Level::Baseline, START, Some("never")));
        assert_eq!(sign(&mut board, Sign::Key, 1), None);
        board.kernel.hindrance = None;
        assert_eq!(board.poll(at(31)), switch(Level::Full, CHECK, None));
        board.kernel.hindrance = Some("never");
        assert_eq!(board.poll(at(61)), switch(Level::Baseline, CHECK, Some("never")));
        assert_eq!(board.poll(at(91)), None);
    }

    #[test]
    fn a_baseline_that_failed_to_load_is_tried_again() {
        let mut board = Switchboard::new(Rules { is_immutable: true, ..Rules::default() }, at(60));
        assert_eq!((board.start().error.as_deref(), board.poll(at(30))), (Some("immutable"), None));
        board.kernel.is_immutable = false;
        assert_eq!(board.poll(at(60)), switch(Level::Baseline, "repair", None));
    }

    #[test]
    fn immutable_rules_are_explained_once_in_either_state() {
        let mut board = Switchboard::new(Rules { is_immutable: true, ..Rules::default() }, at(60));
        assert_eq!(sign(&mut board, Sign::Key, 1), switch(Level::Baseline, "key", Some("immutable")));
        assert_eq!(sign(&mut board, Sign::Key, 10), None);
        board.kernel.is_immutable = false;
        assert_eq!(board.poll(at(15)), switch(Level::Full, "key", None));
        board.kernel.is_immutable = true;
        assert_eq!((board.poll(at(70)), board.poll(at(90))), (switch(Level::Full, "quiet", Some("immutable")), None));
    }
}
