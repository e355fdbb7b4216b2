//! `custos-reconstruct`: rebuilds a host's log from its peers, and verifies it offline.
//!
//! It is a library only so that `custos-admin demo` can run it without a second binary.

mod branch;
mod cli;
mod download;
mod fetch;
mod forks;
mod holders;
mod init;
mod log_fetch;
mod output;
mod sink;
mod survey;
mod verdict;
mod verify;

#[doc(hidden)]
pub use cli::main;
#[doc(hidden)]
pub use survey::{LastHeader, ask_for_last_header};
