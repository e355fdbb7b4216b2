#![allow(clippy::unwrap_used, clippy::panic, reason = "a failure here is a failed test")]

mod attestation;
mod block_key;
mod blocks;
mod bundles;
mod encodings;
mod encryption;
mod findings;
mod lots;
mod roster;
mod tree;
