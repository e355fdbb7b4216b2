//! A writer on each host, which remembers what the node acknowledged.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

const RECORDS_PER_BATCH: usize = 100;
const PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Writer {
    is_wanted: Arc<AtomicBool>,
    thread: JoinHandle<(usize, Vec<usize>)>,
}

impl Writer {
    /// `feed` is run again and again. The batches are numbered from `first`.
    pub(super) fn start(mut feed: Command, first: usize) -> Self {
        let is_wanted = Arc::new(AtomicBool::new(true));
        let goes_on = Arc::clone(&is_wanted);
        let thread = thread::spawn(move || {
            let (mut next, mut acknowledged) = (first, Vec::new());
            while goes_on.load(Ordering::Relaxed) {
                let mut process = feed.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
                let is_sent = process.stdin.take().unwrap().write_all(batch(next).as_bytes()).is_ok();
                acknowledged.extend((process.wait().unwrap().success() && is_sent).then_some(next));
                next += 1;
                thread::sleep(PAUSE);
            }
            (next, acknowledged)
        });
        Self { is_wanted, thread }
    }

    /// Gives the number of the next batch, and those that were acknowledged.
    pub(super) fn finish(self) -> (usize, Vec<usize>) {
        self.is_wanted.store(false, Ordering::Relaxed);
        self.thread.join().unwrap()
    }
}

/// Gives the number of records. A batch that was not acknowledged may be there too, whole or in part.
pub(super) fn assert_all_came_back(node: &str, log: &str, acknowledged: &[usize]) -> usize {
    assert!(acknowledged.len() >= 2, "{node} acknowledged next to nothing");
    let mut rest = log;
    for number in acknowledged {
        let (batch, mark) = (batch(*number), format!("batch={number} record=0 "));
        assert_eq!(log.matches(&mark).count(), 1, "batch {number} of {node} is not there once");
        rest =
            rest.split_once(&batch).unwrap_or_else(|| panic!("batch {number} of {node} is changed or out of order")).1;
    }
    acknowledged.len() * RECORDS_PER_BATCH
}

fn batch(number: usize) -> String {
    let mut random = fastrand::Rng::with_seed(number as u64);
    let record = |index| {
        format!("batch={number} record={index} type=SYSCALL success=yes a0={:x} exe=\"/usr/bin/cat\"\n", random.u64(..))
    };
    (0..RECORDS_PER_BATCH).map(record).collect()
}
