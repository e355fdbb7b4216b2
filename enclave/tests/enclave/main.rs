#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

mod audits;
mod logging;
mod watermark;
