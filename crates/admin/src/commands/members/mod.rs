//! Who belongs to the fleet, and how hosts join and leave it.

pub(crate) mod addresses;
pub(crate) mod delegate;
pub(crate) mod enrol;
pub(crate) mod revoke;
pub(crate) mod sgx_policy;
pub(crate) mod token;
