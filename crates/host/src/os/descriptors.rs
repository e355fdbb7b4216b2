//! Sharing out a daemon's file descriptors, so that no flood of connections takes those that its own files need.
//!
//! Each kind of connection has a share, so that one kind cannot crowd out the others. Together they never get the
//! reserve.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::process::{Resource, getrlimit};

/// The reserve is one part in this many of the limit on open files.
const RESERVE_PARTS: usize = 4;
const MAX_RESERVE: usize = 2048;

/// Connections from peers that have not said yet who they are.
pub static HANDSHAKES: Share = Share::new(8, 512);
/// All connections from peers, those too.
pub static PEERS: Share = Share::new(2, usize::MAX);
pub static COMMANDS: Share = Share::new(8, 256);
pub static MONITORS: Share = Share::new(16, 32);
/// Connections to all syslog sources together.
pub static SYSLOG: Share = Share::new(4, usize::MAX);

pub struct Share {
    /// It is one part in this many of the limit on open files.
    parts: usize,
    at_most: usize,
    taken: AtomicUsize,
}

/// Counts against a share until it is dropped.
pub struct Place(&'static Share);

impl Share {
    const fn new(parts: usize, at_most: usize) -> Self {
        Self { parts, at_most, taken: AtomicUsize::new(0) }
    }

    /// How many connections it allows.
    pub fn size(&self) -> usize {
        (limit() / self.parts).clamp(1, self.at_most)
    }

    pub fn taken(&self) -> usize {
        self.taken.load(Ordering::Relaxed)
    }

    /// A place for a connection that has just been accepted. Without one, it must be closed.
    pub fn admit(&'static self, connection: impl AsFd) -> Option<Place> {
        let taken_before = self.taken.fetch_add(1, Ordering::Relaxed);
        let place = Place(self);
        (taken_before < self.size() && !is_reserved(connection)).then_some(place)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.taken.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The kernel gives out the lowest free number, so a high one shows that all below it are in use.
fn is_reserved(descriptor: impl AsFd) -> bool {
    let limit = limit();
    let first_reserved = limit - (limit / RESERVE_PARTS).min(MAX_RESERVE);
    descriptor.as_fd().as_raw_fd() as usize >= first_reserved
}

/// On this process's open files.
pub fn limit() -> usize {
    getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}
