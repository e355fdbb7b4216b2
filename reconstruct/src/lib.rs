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
mod prove;
mod report;
mod scouts;
mod sql;
mod summary;
mod survey;
mod verdict;
mod verify;

#[doc(hidden)]
pub use cli::main;
#[doc(hidden)]
pub use survey::{LastHeader, ask_for_last_header};
