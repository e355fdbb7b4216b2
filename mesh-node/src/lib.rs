//! `custos-node`: wires the enclave, the store and the network together.
//!
//! It is a library only so that `custos-admin demo` can start real nodes without a second binary.

mod answering;
mod auditing;
mod backend;
mod cli;
mod committer;
mod courier;
mod daemon;
mod feed;
mod folder;
mod init;
mod lines;
mod logger;
mod node;
mod serving;
mod software;
mod status;

#[doc(hidden)]
pub use cli::main;
