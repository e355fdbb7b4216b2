#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a failure here is a failed test")]

mod carriers;
mod fields;
mod programs;
