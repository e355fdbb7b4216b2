//! The memory that a VM shares with its host. A record that is in it is beyond this kernel's crash, and the host's node
//! has it a moment later. `custos-syslog` may write to the same ring.

use std::fs::File;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use custos_sources::capture::wire::{FromHelper, Place};
use custos_sources::vm_layout::{ALIGNMENT, DROPPED_AT, HEAD_AT, HEADER_BYTES, MAGIC, PULSE_AT, TAIL_AT, fnv1a, stamp};

use super::{Outlet, Request};
use crate::shared_memory;

/// The host cannot call the guest.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

pub(super) struct HostOutlet {
    header: &'static [AtomicU64],
    ring: &'static [AtomicU64],
    has_begun: bool,
    /// What the host has been given, and whether the buffer has yet to hear of that.
    handed_over: Place,
    has_news: bool,
}

impl HostOutlet {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let file = File::options().read(true).write(true).open(path).with_context(|| {
            format!("give the VM an ivshmem device, and install custos-syslog: cannot open {}", path.display())
        })?;
        let bytes = file.metadata()?.len();
        ensure!(
            bytes >= 1 << 20 && bytes.is_power_of_two(),
            "{} is no ivshmem device of 1 MiB or more",
            path.display()
        );
        let words = shared_memory::map(file, 0, bytes as usize, true);
        let words = words.with_context(|| format!("cannot map {}", path.display()))?;
        let (header, ring) = words.split_at(HEADER_BYTES as usize / 8);
        let outlet = Self { header, ring, has_begun: false, handed_over: Place::default(), has_news: false };
        if !outlet.is_ready() {
            tracing::warn!("waiting for a node on the host to make {} ready", path.display());
        }
        Ok(outlet)
    }

    /// Until the host has put its mark there, the memory may be another device's.
    fn is_ready(&self) -> bool {
        [0, 8].map(|at| self.field(at).load(Ordering::Acquire).to_le_bytes()).as_flattened() == MAGIC
    }

    fn field(&self, at: usize) -> &AtomicU64 {
        &self.header[at / 8]
    }

    /// All of them, or none.
    fn put(&self, lines: &[u8]) -> bool {
        let records = || lines.split_inclusive(|byte| *byte == b'\n');
        let size_of = |record: &[u8]| ALIGNMENT + (record.len() as u64).next_multiple_of(ALIGNMENT);
        let (size, capacity) = (records().map(size_of).sum::<u64>(), self.ring.len() as u64 * 8);
        let take_place = |head: u64| {
            let used = head.checked_sub(self.field(TAIL_AT as usize).load(Ordering::Acquire))?;
            head.checked_add(size).filter(|_| used.saturating_add(size) <= capacity && head.is_multiple_of(ALIGNMENT))
        };
        let Ok(mut position) = self.field(HEAD_AT).fetch_update(Ordering::SeqCst, Ordering::SeqCst, take_place) else {
            return false;
        };
        for record in records() {
            let first = (position % capacity / 8) as usize;
            let padded = |bytes: &[u8]| u64::from_le_bytes(std::array::from_fn(|at| *bytes.get(at).unwrap_or(&0)));
            let (whole, rest) = record.as_chunks();
            let text =
                whole.iter().map(|bytes| u64::from_le_bytes(*bytes)).chain((!rest.is_empty()).then(|| padded(rest)));
            let head = record.len() as u64 | u64::from(fnv1a(record)) << 32;
            let places = self.ring[first + 1..].iter().chain(self.ring);
            places.zip([head].into_iter().chain(text)).for_each(|(place, word)| place.store(word, Ordering::Relaxed));
            self.ring[first].store(stamp(position), Ordering::Release);
            position += size_of(record);
        }
        true
    }
}

impl Outlet for HostOutlet {
    fn next_request(&mut self) -> Option<Request> {
        if !self.has_begun && self.is_ready() {
            self.has_begun = true;
            return Some(Request::Begin { place: None, process: None });
        }
        std::mem::take(&mut self.has_news).then_some(Request::Free(self.handed_over))
    }

    fn send(&mut self, message: &FromHelper<'_>) -> bool {
        if !self.has_begun || !self.is_ready() {
            return false;
        }
        match *message {
            FromHelper::Welcome(place) => self.handed_over = place,
            FromHelper::Records { place, lines, .. } if self.put(lines) => self.handed_over.offset = place.offset,
            FromHelper::Records { .. } => return false,
            FromHelper::Pulse { place, trouble } => {
                let dropped = place.dropped.saturating_sub(self.handed_over.dropped);
                self.field(DROPPED_AT).fetch_add(dropped, Ordering::SeqCst);
                self.field(PULSE_AT).fetch_add(trouble.is_none().into(), Ordering::SeqCst);
                self.handed_over = place;
            }
            FromHelper::Goodbye => {}
        }
        self.has_news = true;
        true
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn wait_for_room(&self, patience: Duration) {
        std::thread::sleep(patience.min(RETRY_INTERVAL));
    }
}
