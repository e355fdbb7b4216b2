//! A node's log: records, bodies, headers and blocks, and the node's own events.

pub mod block;
pub mod body;
pub mod dropped;
pub mod header;
pub mod merkle;
#[cfg(feature = "verifier")]
pub(crate) mod recent;
pub mod replaced;
#[cfg(feature = "verifier")]
pub(crate) mod scratch;
#[cfg(feature = "verifier")]
pub mod spare;
#[cfg(feature = "verifier")]
pub mod stored;
