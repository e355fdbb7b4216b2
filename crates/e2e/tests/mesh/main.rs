#![allow(clippy::unwrap_used, clippy::panic, reason = "a failure here is a failed test")]

mod analysis;
mod attacks;
mod bad_input;
mod benchmarks;
mod case;
mod chaos;
mod commands;
mod demo;
mod fixtures;
mod fleets;
mod harness;
mod intruder;
mod joining;
mod members;
mod membership;
mod monitoring;
mod page;
mod power_loss;
mod restarts;
mod retention;
mod second_verifier;
mod sgx;
mod sources;
mod system_tools;
mod volume;
mod windows;
