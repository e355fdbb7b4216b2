#![allow(clippy::unwrap_used, clippy::panic, reason = "a failure here is a failed test")]

mod benchmarks;
mod chaos;
mod fleet;
mod flow;
mod gateway;
mod ingest;
mod investigation;
mod operation;
mod releases;
mod support;
