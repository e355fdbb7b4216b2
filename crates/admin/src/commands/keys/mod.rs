//! The fleet key, and the keys that open the logs.

pub(crate) mod keyring;
pub(crate) mod new_epoch;
pub(crate) mod rotate_key;
