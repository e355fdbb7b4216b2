//! A node's decisions about audits: events and the time go in, actions come out.
//!
//! Nothing here opens a socket or reads a clock. Times are a `Duration` since any fixed moment of a monotonic clock.

mod agenda;
mod clocks;
mod examination;
mod rate;
mod sightings;
pub mod timing;
pub mod wire;

pub use agenda::{Action, Agenda, Cause, FAIR_SHARE_BURST, FAIR_SHARE_MARGIN};
pub use clocks::Clocks;
pub use examination::{BlockFault, Examination};
pub use rate::{Buckets, Pacer, Rate};
pub use sightings::Sightings;
