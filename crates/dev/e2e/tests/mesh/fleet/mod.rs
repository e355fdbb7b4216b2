//! Members and what they do to one another, over real connections.

pub(crate) mod attacks;
pub(crate) mod encryption;
pub(crate) mod ephemeral;
pub(crate) mod fleets;
mod history;
pub(crate) mod joining;
pub(crate) mod keyring;
mod lots;
pub(crate) mod members;
pub(crate) mod membership;
mod replacing;
pub(crate) mod retention;
