//! Fetching, verifying and searching a log.

pub(crate) mod analysis;
pub(crate) mod case;
mod excerpts;
pub(crate) mod intrusion;
mod many_hosts;
mod named_holders;
pub(crate) mod second_verifier;
pub(crate) mod verdicts;
pub(crate) mod windows;
