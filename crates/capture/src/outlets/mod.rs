//! Where the records go: to the node on this host, or to that of a VM's host.

mod node;
mod vm;

use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::Result;
use custos_sources::capture::wire::{FromHelper, Place};

use crate::config::Destination;

/// Neither end ever waits for the other.
pub(crate) trait Outlet {
    fn next_request(&mut self) -> Option<Request>;

    /// Says whether it was taken. Nothing is before [`Request::Begin`].
    fn send(&mut self, message: &FromHelper<'_>) -> bool;

    /// It is readable when there may be a request.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// After a message was not taken: returns when another try is worthwhile, or after `patience`.
    fn wait_for_room(&self, patience: Duration);
}

pub(crate) enum Request {
    /// The other end is there. It has come to `place`, if it knows, and is `process` on this host.
    Begin {
        place: Option<Place>,
        process: Option<u32>,
    },
    /// All before this is safe.
    Free(Place),
    Sign,
}

pub(crate) fn open(destination: &Destination) -> Result<Box<dyn Outlet>> {
    Ok(match destination {
        Destination::Node { socket, user } => Box::new(node::NodeOutlet::listen(socket, user)?),
        Destination::Host { memory } => Box::new(vm::HostOutlet::open(memory)?),
    })
}
