//! Notices when sled panics, or does not return from a call.
//!
//! Neither can be undone within the process: a release build cannot unwind, and sled's locks and threads are shared by
//! all its databases. All that can be done is to keep the rest of the process alive until it has stopped in good order.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;

/// Patience is counted in looks and not by a clock, so that a process which was frozen does not blame sled for it.
const LOOKS_PER_CALL: u32 = 30;
/// A call that reads a whole file gets one more look for each so many bytes.
const BYTES_PER_LOOK: u64 = 1 << 20;
/// How the names of sled's own threads begin.
const SLED_THREADS: [&str; 2] = ["sled-io", "log flusher"];

thread_local! {
    static IS_IN_SLED: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
pub(super) struct Watchdog {
    calls: Mutex<Calls>,
    why_stuck: OnceLock<String>,
}

#[derive(Default)]
struct Calls {
    last_id: u64,
    looks_left: BTreeMap<u64, u64>,
}

/// A call into sled, from its making until it is dropped on the same thread.
pub(super) struct Call {
    watchdog: Arc<Watchdog>,
    id: u64,
}

impl Watchdog {
    pub(super) fn begin_call(self: &Arc<Self>) -> Call {
        self.begin_long_call(0)
    }

    pub(super) fn begin_long_call(self: &Arc<Self>, bytes_to_read: u64) -> Call {
        let mut calls = self.calls.lock();
        calls.last_id += 1;
        let id = calls.last_id;
        calls.looks_left.insert(id, u64::from(LOOKS_PER_CALL) + bytes_to_read / BYTES_PER_LOOK);
        IS_IN_SLED.set(true);
        Call { watchdog: Arc::clone(self), id }
    }

    pub(super) fn has_given_up(&self) -> bool {
        self.why_stuck.get().is_some()
    }

    /// `on_stuck` gets the reason, and a thread of its own.
    pub(super) fn start(
        self: &Arc<Self>,
        patience: Duration,
        on_stuck: impl FnOnce(&str) + Send + 'static,
    ) -> Result<()> {
        self.catch_panics();
        let watchdog = Arc::clone(self);
        thread::Builder::new().name("index watchdog".into()).spawn(move || {
            loop {
                thread::sleep(patience / LOOKS_PER_CALL);
                watchdog.look();
                if let Some(why) = watchdog.why_stuck.get() {
                    return on_stuck(why);
                }
            }
        })?;
        Ok(())
    }

    fn look(&self) {
        for looks_left in self.calls.lock().looks_left.values_mut() {
            *looks_left = looks_left.saturating_sub(1);
            if *looks_left == 0 {
                self.why_stuck.get_or_init(|| "the database does not answer".into());
            }
        }
    }

    fn catch_panics(self: &Arc<Self>) {
        let watchdog = Arc::clone(self);
        let for_other_panics = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            let is_sleds_name = |name: &str| SLED_THREADS.iter().any(|prefix| name.starts_with(prefix));
            if !IS_IN_SLED.get() && !thread::current().name().is_some_and(is_sleds_name) {
                return for_other_panics(panic);
            }
            watchdog.why_stuck.get_or_init(|| format!("the database {panic}").replace('\n', " "));
            // To return from here would abort the process.
            loop {
                thread::park();
            }
        }));
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.watchdog.calls.lock().looks_left.remove(&self.id);
        IS_IN_SLED.set(false);
    }
}
