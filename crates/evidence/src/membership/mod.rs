//! Who belongs to the fleet, and how they came to.

#[cfg(feature = "verifier")]
pub mod attestation;
pub mod change;
pub mod delegation;
pub mod enrolment;
pub(crate) mod fleet;
pub mod key_list;
pub mod pass;
pub mod register;
pub mod roster;
pub(crate) mod roster_file;
