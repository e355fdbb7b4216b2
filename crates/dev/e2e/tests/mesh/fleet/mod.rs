//! Members and what they do to one another, over real connections.

pub(crate) mod attacks;
pub(crate) mod encryption;
pub(crate) mod fleets;
pub(crate) mod joining;
mod keyring;
mod lots;
pub(crate) mod members;
pub(crate) mod membership;
pub(crate) mod retention;
