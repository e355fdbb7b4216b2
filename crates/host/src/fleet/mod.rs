//! The files that make a host a fleet's member.

pub mod changes;
pub mod config;
pub mod enrol_file;
mod epoch_line;
pub mod fleet_file;
pub mod joining;
pub mod key_file;
pub mod passes;
pub mod replaced_terms;
pub mod token;
