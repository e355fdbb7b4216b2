//! The archive: packs of blocks as their holders have them, and a chain of signed indexes that say where each lies.
//!
//! A [`Writer`] adds a run to an [`Archive`]. A [`NodeArchive`] finds one node's blocks in it, and [`verify`] checks all
//! of it. Nothing here talks to the fleet. `docs/formats.md` describes the same bytes in prose.

mod chain;
pub mod format;
mod lookup;
mod store;
pub mod time_stamp;
mod verification;
mod writer;

pub use chain::{Archive, Run};
pub use lookup::{NodeArchive, WindowPlace};
pub use store::{Address, S3Settings, Store};
pub use verification::{Fault, FaultKind, Verified, verify};
pub use writer::Writer;
