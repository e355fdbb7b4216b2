//! The Logger and the Auditor: a node's keys, and what only they may sign.
//!
//! The core does no I/O, reads no clock and trusts nothing that the host passes in. Its memory does not grow with
//! the log. The host reaches it through [`Gate`], which also states the calling order.

#![no_std]

extern crate alloc;

mod auditor;
mod boundary;
mod calls;
mod encryption;
mod logger;
mod lots;
mod node;
mod platform;
mod sealed;
mod state;
mod traces;
mod watermark;

use alloc::sync::Arc;

pub use boundary::{Boundary, HEAP_BYTES, Remote};
pub use calls::{
    Batch, ClosedLots, Committed, Created, Gate, Identity, Keying, Progress, Refusal, Reply, Request, Started,
};
use custos_evidence::SignedRoster;
pub use logger::MAX_SOURCES;
pub use lots::MAX_CLOSED_LOTS;
use node::Node;
pub use platform::Platform;
pub use sealed::Sealed;
pub use watermark::Watermark;

pub struct Enclave<P> {
    platform: P,
    node: Option<Node>,
}

impl<P: Platform> Enclave<P> {
    pub fn new(platform: P) -> Self {
        Self { platform, node: None }
    }
}

impl<P: Platform> Gate for Enclave<P> {
    /// A core in the caller's own process can rely on the caller's check, since only that makes a `Fleet`.
    fn take_roster(&mut self, roster: &SignedRoster) -> Result<(), Refusal> {
        self.node.as_mut().ok_or(Refusal::OutOfOrder)?.take_fleet(Arc::clone(&roster.fleet))
    }

    fn call(&mut self, request: Request<'_>) -> Result<Reply, Refusal> {
        let platform = &mut self.platform;
        match (&mut self.node, request) {
            (_, Request::Backend {}) => Ok(Reply::Backend(platform.backend())),
            (None, Request::Create { identity, quoting_target }) => {
                state::create(identity, quoting_target, platform).map(Reply::Create)
            }
            (None, Request::Start { sealed }) => {
                let (node, started) = Node::start(sealed, platform)?;
                self.node = Some(node);
                Ok(Reply::Start(started))
            }
            (None, _) => Err(Refusal::OutOfOrder),
            (Some(node), request) => node.handle(request, platform),
        }
    }
}
