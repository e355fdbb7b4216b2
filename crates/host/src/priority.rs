//! Real-time priority for the moments on which the protection deadline depends.
//!
//! On a host with no idle core, an ordinary thread waits milliseconds for its turn. So a source's thread has the lowest
//! real-time priority, and so does any thread while it holds the enclave, which a source may be waiting for.

use std::cell::Cell;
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
/// A thread that has run for more than this share of one window is ordinary in the next. So no flood takes a core
/// from the host's own work.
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
    /// When the window began, the thread's CPU time by then, and whether it was greedy in the last.
    static ACCOUNT: Cell<(Instant, Duration, bool)> = Cell::new((Instant::now(), cpu_time(), false));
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
        if !is_on() || is_greedy() {
            self.lower();
        } else if !IS_RAISED.get() && set(ThreadPriority::Min, REAL_TIME) {
            self.0 = true;
            IS_RAISED.set(true);
        }
    }

    fn lower(&mut self) {
        if let Some(usual) = USUAL.filter(|_| std::mem::take(&mut self.0)) {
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

fn is_greedy() -> bool {
    let (began, cpu_before, _) = ACCOUNT.get();
    if began.elapsed() >= WINDOW {
        let cpu = cpu_time();
        ACCOUNT.set((Instant::now(), cpu, cpu - cpu_before > began.elapsed().mul_f64(GREATEST_SHARE)));
    }
    ACCOUNT.get().2
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
