//! How a block is closed to all but the fleet's readers, and how they open it.

pub mod envelope;
pub mod keyring;
mod policy;
#[cfg(feature = "verifier")]
pub mod reading;
pub mod wrap;
