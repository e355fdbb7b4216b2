//! The operating system: files, sockets, processes and systemd.

pub mod control;
pub mod descriptors;
pub mod files;
pub mod listen;
pub mod priority;
pub mod process;
pub mod service;
pub mod users;
