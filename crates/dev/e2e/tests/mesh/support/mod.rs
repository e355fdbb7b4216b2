//! What the tests are made with.

pub(crate) mod harness;
pub(crate) mod inherited;
pub(crate) mod intruder;
pub(crate) mod passing_hosts;
pub(crate) mod past;
pub(crate) mod taken_node;
pub(crate) mod web_server;

use std::sync::atomic::{AtomicBool, Ordering};

/// So that a failure ends the threads that watch it too.
pub(crate) struct SetWhenDropped<'a>(pub(crate) &'a AtomicBool);

impl Drop for SetWhenDropped<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
