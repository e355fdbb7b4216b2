#![allow(clippy::unwrap_used, clippy::panic, reason = "a failure here is a failed test")]

mod auditd;
mod capture;
mod files;
mod journald;
mod rig;
mod rotations;
mod settings;
mod syslog;
mod vitals;
mod vm;
