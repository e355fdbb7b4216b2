//! Each command but `run` and `demo`, and what they share.

pub(crate) mod addresses;
pub(crate) mod alerts;
pub(crate) mod configuration;
pub(crate) mod delegate;
pub(crate) mod enrol;
pub(crate) mod history;
pub(crate) mod init;
pub(crate) mod keyring;
pub(crate) mod new_epoch;
pub(crate) mod placement;
pub(crate) mod report;
pub(crate) mod required_sources;
pub(crate) mod restore;
pub(crate) mod retention;
pub(crate) mod revoke;
pub(crate) mod rotate_key;
pub(crate) mod set;
pub(crate) mod sgx_policy;
pub(crate) mod signing;
pub(crate) mod silence;
pub(crate) mod token;
