//! `custos-reconstruct`: rebuilds a host's log from its peers, and verifies it offline.
//!
//! It is a library only so that `custos-admin demo` can run it without a second binary.

mod access;
mod bundle_file;
mod case_file;
mod cli;
mod diff;
mod evidence;
mod fetch;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod init;
mod output;
mod prechecks;
mod prove;
mod report;
mod sql;
mod summary;
mod verdict;
mod verify;

#[doc(hidden)]
pub use cli::main;
