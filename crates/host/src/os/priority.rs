//! Real-time priority for the moments on which the protection deadline depends.
//!
//! On a host with no idle core, an ordinary thread waits milliseconds for its turn. So a source's thread has the lowest
//! real-time priority, and so does any thread while it holds the enclave, which a source may be waiting for.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use thread_priority::{
    NormalThreadSchedulePolicy, RealtimeThreadSchedulePolicy, ThreadPriority, ThreadSchedulePolicy,
    set_thread_priority_and_policy, thread_native_id,
};

const ORDINARY: ThreadSchedulePolicy = ThreadSchedulePolicy::Normal(NormalThreadSchedulePolicy::Other);
const REAL_TIME: ThreadSchedulePolicy = ThreadSchedulePolicy::Realtime(RealtimeThreadSchedulePolicy::Fifo);
/// A thread that has run with the priority for more than this share of one window is ordinary in the next. So a flood
/// leaves every other window to the host's own work.
const WINDOW: Duration = Duration::from_millis(100);
const GREATEST_SHARE: f64 = 0.7;

static IS_ON: AtomicBool = AtomicBool::new(false);
/// The niceness that the process was started with.
static USUAL: LazyLock<Option<ThreadPriority>> = LazyLock::new(|| {
    let niceness = rustix::process::getpriority_process(None).ok()?;
    let mut all = (0..100u8).filter_map(|value| value.try_into().ok()).map(ThreadPriority::Crossplatform);
    all.find(|priority| priority.to_posix(ORDINARY) == Ok(niceness))
});

thread_local! {
    static IS_RAISED: Cell<bool> = const { Cell::new(false) };
    static ACCOUNT: RefCell<Account> = RefCell::new(Account::new(Instant::now()));
}

/// The CPU time that one thread has spent with the priority.
struct Account {
    window_began: Instant,
    spent: Duration,
    /// The thread's CPU time at the last entry, if it has been raised since.
    raised_at: Option<Duration>,
    was_greedy: bool,
}

/// The thread is ordinary again when this is dropped. It must start no thread or process meanwhile.
pub struct Raised(bool, PhantomData<*const ()>);

/// It stays off if the process may not have it.
pub fn switch(is_wanted: bool) {
    let is_on = is_wanted && USUAL.is_some() && set(ThreadPriority::Min, REAL_TIME);
    drop(Raised(is_on, PhantomData));
    IS_ON.store(is_on, Ordering::Relaxed);
}

pub fn is_on() -> bool {
    IS_ON.load(Ordering::Relaxed)
}

pub fn raise() -> Raised {
    let mut raised = Raised(false, PhantomData);
    raised.renew();
    raised
}

impl Raised {
    /// For a thread that keeps it: it lapses while the thread is greedy.
    pub fn renew(&mut self) {
        if !is_on() || ACCOUNT.with_borrow_mut(|account| account.is_greedy(Instant::now(), cpu_time)) {
            self.lower();
        } else if !IS_RAISED.get() && set(ThreadPriority::Min, REAL_TIME) {
            self.0 = true;
            IS_RAISED.set(true);
            ACCOUNT.with_borrow_mut(|account| account.enter(cpu_time(), true));
        }
    }

    fn lower(&mut self) {
        if let Some(usual) = USUAL.filter(|_| std::mem::take(&mut self.0)) {
            ACCOUNT.with_borrow_mut(|account| account.enter(cpu_time(), false));
            set(usual, ORDINARY);
            IS_RAISED.set(false);
        }
    }
}

impl Drop for Raised {
    fn drop(&mut self) {
        self.lower();
    }
}

fn set(priority: ThreadPriority, policy: ThreadSchedulePolicy) -> bool {
    set_thread_priority_and_policy(thread_native_id(), priority, policy).is_ok()
}

impl Account {
    fn new(now: Instant) -> Self {
        Self { window_began: now, spent: Duration::ZERO, raised_at: None, was_greedy: false }
    }

    fn enter(&mut self, cpu: Duration, is_raised: bool) {
        self.spent += self.raised_at.map_or(Duration::ZERO, |at| cpu.saturating_sub(at));
        self.raised_at = is_raised.then_some(cpu);
    }

    fn is_greedy(&mut self, now: Instant, cpu: impl FnOnce() -> Duration) -> bool {
        let window = now - self.window_began;
        if window >= WINDOW {
            self.enter(cpu(), self.raised_at.is_some());
            (self.window_began, self.was_greedy) =
                (now, std::mem::take(&mut self.spent) > window.mul_f64(GREATEST_SHARE));
        }
        self.was_greedy
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_time_with_the_priority_makes_a_busy_thread_greedy() {
        let (began, ms) = (Instant::now(), Duration::from_millis);
        let mut account = Account::new(began);
        account.enter(ms(10), true);
        account.enter(ms(60), false);
        assert!(!account.is_greedy(began + ms(100), || ms(100)));
        account.enter(ms(110), true);
        assert!(account.is_greedy(began + ms(200), || ms(200)));
        account.enter(ms(200), false);
        assert!(account.is_greedy(began + ms(250), || ms(250)) && !account.is_greedy(began + ms(300), || ms(300)));
    }
}
