//! A thread for each core, which check a bundle's entries ahead of the verifier. Results come back in order.

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use anyhow::{Context, Result};
use custos_evidence::bundle::{Prechecked, Prechecker};

/// Each may hold a whole body.
const MAX_THREADS: usize = 32;
/// Small entries travel together, or waking threads would cost more than their signatures.
pub(crate) const PARCEL_BYTES: usize = 64 << 10;
const PARCELS_EACH: usize = 2;
/// For blocks that do not compress, this bounds the reading ahead, and not the number of cores.
const MAX_BYTES_AHEAD: usize = 24 << 20;

#[derive(Default)]
pub(crate) struct Prechecks {
    threads: Vec<Worker>,
    sent: usize,
    received: usize,
    bytes_ahead: usize,
    ready: VecDeque<Prechecked>,
}

struct Worker {
    parcels: Sender<Vec<Vec<u8>>>,
    results: Receiver<Vec<Prechecked>>,
}

impl Prechecks {
    /// It has no threads if `prechecker` gives `None`, or none can be started.
    pub(crate) fn start(mut prechecker: impl FnMut() -> Option<Prechecker>) -> Self {
        let start_one = |_| {
            let (mut prechecker, (parcels, inbox), (outbox, results)) =
                (prechecker()?, mpsc::channel::<Vec<_>>(), mpsc::channel());
            let work = move || {
                inbox
                    .iter()
                    .try_for_each(|parcel| outbox.send(parcel.into_iter().map(|it| prechecker.check(it)).collect()))
            };
            thread::Builder::new().spawn(work).ok().map(|_| Worker { parcels, results })
        };
        let cores = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        Self { threads: (0..cores).map_while(start_one).collect(), ..Self::default() }
    }

    pub(crate) fn is_running(&self) -> bool {
        !self.threads.is_empty()
    }

    pub(crate) fn wants_more(&self) -> bool {
        self.sent - self.received < self.threads.len() * PARCELS_EACH && self.bytes_ahead < MAX_BYTES_AHEAD
    }

    /// Only if it wants more.
    pub(crate) fn send(&mut self, parcel: Vec<Vec<u8>>) {
        self.bytes_ahead += parcel.iter().map(Vec::len).sum::<usize>();
        let _ = self.threads[self.sent % self.threads.len()].parcels.send(parcel);
        self.sent += 1;
    }

    /// `None` if all that was sent has come back.
    pub(crate) fn next(&mut self) -> Result<Option<Prechecked>> {
        while self.ready.is_empty() && self.received < self.sent {
            let results = self.threads[self.received % self.threads.len()].results.recv();
            (self.ready, self.received) = (results.context("a thread has failed")?.into(), self.received + 1);
        }
        Ok(self.ready.pop_front().inspect(|entry| self.bytes_ahead -= entry.size()))
    }
}
