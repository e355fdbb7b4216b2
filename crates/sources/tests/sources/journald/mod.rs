//! The real `journalctl` on real journal files.

#![allow(clippy::expect_used, reason = "a failure here is a failed test")]

mod files;
mod system_tools;
