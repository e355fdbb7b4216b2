//! `custos-node`: wires the enclave, the store and the network together.
//!
//! It is a library only so that `custos-admin demo` can start real nodes without a second binary.

mod adaptive;
mod answering;
mod audit_plugin;
mod auditing;
mod backend;
mod bookmarks;
mod check;
mod cli;
mod committer;
mod config;
mod courier;
mod daemon;
mod deadline;
mod delays;
mod expiring;
mod feed;
mod folder;
mod housekeeping;
mod init;
mod inlet;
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
mod repairing;
mod room;
mod sealing_key;
mod serving;
mod software;
mod source_worker;
mod sources;
mod status;
mod storage;
mod stuck_index;
mod trimming;
mod urgency;

#[doc(hidden)]
pub use cli::main;
