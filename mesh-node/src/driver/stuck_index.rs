//! An index whose database has panicked or hangs can only be rebuilt by a new process.
//!
//! So the daemon stops as it does on SIGTERM, which raises no alert, and starts again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use custos_store::Store;
use tokio::sync::Notify;

const PATIENCE_WITH_A_CALL: Duration = Duration::from_secs(30);
/// The thread that is stuck may be one that the stop waits for.
const PATIENCE_WITH_THE_STOP: Duration = Duration::from_secs(45);

#[derive(Default)]
pub(crate) struct IndexWatch {
    is_stuck: Notify,
    /// Not if the daemon was stopping anyway.
    must_start_again: AtomicBool,
}

impl IndexWatch {
    pub(crate) fn start(self: &Arc<Self>, store: &Store) -> Result<()> {
        let watch = Arc::clone(self);
        store.watch_index(PATIENCE_WITH_A_CALL, move || {
            watch.is_stuck.notify_one();
            std::thread::sleep(PATIENCE_WITH_THE_STOP);
            tracing::warn!("the stop cannot be finished without the index");
            watch.start_again_if_needed();
            std::process::exit(2)
        })
    }

    /// When this returns, the daemon should stop.
    pub(crate) async fn wait_until_stuck(&self) {
        self.is_stuck.notified().await;
        self.must_start_again.store(true, Ordering::SeqCst);
    }

    /// It returns only if the index was not the reason for the stop.
    pub(crate) fn start_again_if_needed(&self) {
        if !self.must_start_again.load(Ordering::SeqCst) {
            return;
        }
        tracing::warn!("starting again, to rebuild the index");
        // systemd has been told of the stop, and has sockets to hand over. There, a failure is the way to a new start.
        let is_service = std::env::var_os("NOTIFY_SOCKET").is_some();
        if !is_service {
            tracing::error!("cannot start again: {}", custos_host::os::process::execute_anew());
        }
        std::process::exit(2)
    }
}
