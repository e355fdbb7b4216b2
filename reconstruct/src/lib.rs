//! `custos-reconstruct`: rebuilds a host's log from its peers, and verifies it offline.
//!
//! It is a library only so that `custos-admin demo` can run it without a second binary.

mod access;
mod archive;
mod bundle_file;
mod bundle_writer;
mod case;
mod cli;
mod database;
mod diff;
mod ecs;
mod evidence;
mod export;
mod fetch;
mod follow;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod init;
mod matcher;
mod output;
mod prechecks;
mod prove;
mod provenance;
mod report;
mod servers;
mod sql;
mod summary;
mod trace;
mod verdict;
mod verify;

#[doc(hidden)]
pub use cli::main;
