//! Each command but `run` and `demo`, and what they share.

pub(crate) mod configuration;
pub(crate) mod init;
pub(crate) mod keys;
pub(crate) mod members;
pub(crate) mod restore;
pub(crate) mod signing;
pub(crate) mod terms;
pub(crate) mod watching;
