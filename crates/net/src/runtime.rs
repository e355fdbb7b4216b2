//! The async runtime, and the signals that end a daemon.

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// A daemon is a guest on its host, so it uses few threads however many cores there are.
const NETWORK_THREADS: usize = 2;
const DISK_THREADS: usize = 6;

/// Runs `main` to its end. Tasks that it leaves behind end with the process.
pub fn run<T>(main: impl Future<Output = Result<T>>) -> Result<T> {
    run_on(NETWORK_THREADS, main)
}

/// As [`run`], for a member with few connections. A second thread would mostly be woken to find nothing to do.
pub fn run_on_one_thread<T>(main: impl Future<Output = Result<T>>) -> Result<T> {
    run_on(1, main)
}

fn run_on<T>(network_threads: usize, main: impl Future<Output = Result<T>>) -> Result<T> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(network_threads).max_blocking_threads(DISK_THREADS).enable_all().build()?;
    let result = runtime.block_on(main);
    // Dropping it would cancel those tasks in the middle of their work, and libp2p's do not expect that.
    std::mem::forget(runtime);
    result
}

/// SIGTERM or SIGINT. One that comes during start-up is kept until [`StopSignal::wait`].
pub struct StopSignal {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignal {
    pub fn listen() -> Result<Self> {
        // A closed terminal is no reason to stop logging.
        drop(signal(SignalKind::hangup())?);
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    pub async fn wait(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}
