//! `custos-node`: wires the enclave, the store and the network together.
//!
//! It is a library only so that `custos-admin demo` can start real nodes without a second binary.

mod adaptive;
mod audit_plugin;
mod backend;
mod bookmarks;
mod check;
mod cli;
mod committer;
mod config;
mod daemon;
mod deadline;
mod delays;
mod feed;
mod folder;
mod init;
mod inlet;
mod jobs;
mod join;
mod leaving;
mod logger;
mod machine;
mod measure;
mod metrics;
mod move_key;
mod node;
mod open_block;
mod protection;
mod recover;
mod requests;
mod sealing_key;
mod software;
mod source_worker;
mod sources;
mod status;
mod storage;
mod stuck_index;
mod urgency;

#[doc(hidden)]
pub use cli::main;
