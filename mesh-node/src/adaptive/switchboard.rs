//! When the rules go up and down. It reads no clock, and reaches the kernel only through [`Kernel`].

use std::time::Duration;

use anyhow::Result;
use custos_sources::vitals::Sign;

use super::Level;

pub(super) const START: &str = "start";
/// How often a failed switch is tried again, and a sign makes it look whether the full rules are still there.
const RECHECK_INTERVAL: Duration = Duration::from_secs(5);

pub(super) trait Kernel {
    fn load_baseline(&mut self) -> Result<()>;
    fn load_full(&mut self) -> Result<()>;
    fn remove_full(&mut self) -> Result<()>;
    /// How many rules of the full set are loaded.
    fn count_full(&mut self) -> Result<usize>;
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Switch {
    /// What is loaded now.
    pub(super) level: Level,
    pub(super) cause: &'static str,
    pub(super) error: Option<String>,
}

/// Each call gives what should be sealed, if anything. A failure that repeats is given once.
pub(super) struct Switchboard<K> {
    kernel: K,
    quiet: Duration,
    /// While the full rules are loaded: when they go, and how many they are.
    full: Option<(Duration, usize)>,
    recheck_at: Duration,
    last_error: Option<String>,
}

impl<K: Kernel> Switchboard<K> {
    pub(super) fn new(kernel: K, quiet: Duration) -> Self {
        Self { kernel, quiet, full: None, recheck_at: Duration::ZERO, last_error: None }
    }

    /// Removes what a run that crashed has left.
    pub(super) fn restore(&mut self, now: Duration) -> Option<Switch> {
        self.full = self.kernel.count_full().ok().filter(|count| *count > 0).map(|count| (now, count));
        self.lower("crash", now)
    }

    pub(super) fn start(&mut self) -> Switch {
        self.last_error = self.kernel.load_baseline().err().map(|error| format!("{error:#}"));
        Switch { level: self.level(), cause: START, error: self.last_error.clone() }
    }

    pub(super) fn handle_sign(&mut self, sign: Sign, now: Duration) -> Option<Switch> {
        self.full = self.full.map(|(_, count)| (now + self.quiet, count));
        if now < self.recheck_at {
            return None;
        }
        self.recheck_at = now + RECHECK_INTERVAL;
        if self.full.is_some_and(|(_, count)| self.kernel.count_full().is_ok_and(|loaded| loaded >= count)) {
            return None;
        }
        let loaded = self.kernel.load_full();
        // Even a part of the set records more than none, and it has to be removed later.
        let count = self.kernel.count_full().unwrap_or(1);
        self.full = (count > 0).then_some((now + self.quiet, count + usize::from(loaded.is_err())));
        self.outcome(sign.name(), loaded)
    }

    pub(super) fn wake_at(&self) -> Option<Duration> {
        self.full.map(|(until, _)| until)
    }

    pub(super) fn poll(&mut self, now: Duration) -> Option<Switch> {
        self.wake_at().filter(|until| *until <= now).and_then(|_| self.lower("quiet", now))
    }

    pub(super) fn lower(&mut self, cause: &'static str, now: Duration) -> Option<Switch> {
        let (_, count) = self.full?;
        let removed = self.kernel.remove_full();
        self.full = removed.is_err().then_some((now + RECHECK_INTERVAL, count));
        // The next sign must not wait.
        self.recheck_at = now;
        self.outcome(cause, removed)
    }

    fn level(&self) -> Level {
        if self.full.is_some() { Level::Full } else { Level::Baseline }
    }

    fn outcome(&mut self, cause: &'static str, result: Result<()>) -> Option<Switch> {
        let error = result.err().map(|error| format!("{error:#}"));
        let is_repeated = std::mem::replace(&mut self.last_error, error.clone()) == error && error.is_some();
        (!is_repeated).then(|| Switch { level: self.level(), cause, error })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Rules {
        full: usize,
        is_immutable: bool,
    }

    impl Rules {
        fn set(&mut self, full: usize) -> Result<()> {
            anyhow::ensure!(!self.is_immutable, "immutable");
            self.full = full;
            Ok(())
        }
    }

    impl Kernel for Rules {
        fn load_baseline(&mut self) -> Result<()> {
            self.set(self.full)
        }

        fn load_full(&mut self) -> Result<()> {
            self.set(3)
        }

        fn remove_full(&mut self) -> Result<()> {
            self.set(0)
        }

        fn count_full(&mut self) -> Result<usize> {
            Ok(self.full)
        }
    }

    fn at(seconds: u64) -> Duration {
        Duration::from_secs(seconds)
    }

    fn switch(level: Level, cause: &'static str, error: Option<&str>) -> Option<Switch> {
        Some(Switch { level, cause, error: error.map(Into::into) })
    }

    #[test]
    fn signs_keep_the_rules_up_and_put_back_what_was_removed() {
        let mut board = Switchboard::new(Rules { full: 2, ..Rules::default() }, at(60));
        assert_eq!(board.restore(at(0)), switch(Level::Baseline, "crash", None));
        assert_eq!(board.handle_sign(Sign::RootGain, at(1)), switch(Level::Full, "root-gain", None));
        assert_eq!((board.handle_sign(Sign::Key, at(50)), board.poll(at(109))), (None, None));
        board.kernel.full = 1;
        assert_eq!(board.handle_sign(Sign::AuditConfig, at(109)), switch(Level::Full, "audit-config", None));
        assert_eq!((board.wake_at(), board.poll(at(169))), (Some(at(169)), switch(Level::Baseline, "quiet", None)));
        assert_eq!((board.kernel.full, board.wake_at(), board.lower("stop", at(170))), (0, None, None));
    }

    #[test]
    fn immutable_rules_are_explained_once_in_either_state() {
        let mut board = Switchboard::new(Rules { is_immutable: true, full: 0 }, at(60));
        assert_eq!(board.handle_sign(Sign::Key, at(1)), switch(Level::Baseline, "key", Some("immutable")));
        assert_eq!((board.handle_sign(Sign::Key, at(10)), board.wake_at()), (None, None));
        board.kernel.is_immutable = false;
        assert_eq!(board.handle_sign(Sign::Key, at(20)), switch(Level::Full, "key", None));
        board.kernel.is_immutable = true;
        assert_eq!((board.poll(at(80)), board.poll(at(90))), (switch(Level::Full, "quiet", Some("immutable")), None));
    }
}
