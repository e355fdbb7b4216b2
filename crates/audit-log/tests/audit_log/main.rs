#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a failure here is a failed test")]

mod calls;
mod carriers;
mod fields;
mod logins;
mod processes;
mod programs;
