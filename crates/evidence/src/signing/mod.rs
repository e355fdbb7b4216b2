//! Keys, and statements that are signed with them.

pub mod block_key;
pub(crate) mod keys;
#[cfg(feature = "simulation")]
pub(crate) mod memo;
#[cfg(feature = "verifier")]
mod recent;
pub(crate) mod signed;
pub(crate) mod verified;
