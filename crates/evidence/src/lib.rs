//! What Custos signs, and the one place where each rule of verification is written.
//!
//! Auditors, collectors and the offline verifier all call into this crate. `docs/formats.md` describes the same
//! bytes in prose.

#![no_std]

extern crate alloc;

#[cfg(feature = "verifier")]
pub mod attestation;
pub mod audit;
pub mod block;
pub mod block_key;
pub mod body;
#[cfg(feature = "verifier")]
pub mod bundle;
pub mod delegation;
pub mod dropped;
pub mod encoding;
pub mod enrolment;
#[cfg(feature = "verifier")]
pub mod finding;
pub mod header;
pub mod key_list;
pub mod merkle;
#[cfg(feature = "verifier")]
pub mod note;
#[cfg(feature = "verifier")]
pub mod proof;
pub mod repair;
pub mod replaced;
pub mod retention;
pub mod roster;

mod error;
mod fleet;
mod hashing;
mod keys;
#[cfg(feature = "simulation")]
mod memo;
mod name;
#[cfg(feature = "verifier")]
mod recent;
mod roster_file;
#[cfg(feature = "verifier")]
mod scratch;
mod signed;
mod values;
mod verified;

pub use error::Error;
pub use fleet::{Fleet, Member, SignedRoster};
pub use keys::{PublicKey, SecretKey, Signature};
#[cfg(feature = "simulation")]
pub use memo::remember_signatures;
pub use name::{Address, Name, NodeId};
#[cfg(feature = "verifier")]
pub use scratch::release_scratch;
pub use signed::{BlockSigned, BlockStatement, NodeStatement, Signed, Statement};
pub use values::{Digest, Span, Timestamp, Window};
pub use verified::Verified;
