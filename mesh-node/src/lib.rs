//! `custos-node`: wires the enclave, the store and the network together.
//!
//! It is a library only so that `custos-admin demo` can start real nodes without a second binary.

mod adaptive;
mod backend;
mod commands;
mod config;
mod doctor;
mod driver;
mod ingest;
mod status;

#[doc(hidden)]
pub use commands::main;
