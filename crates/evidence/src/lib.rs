//! What Custos signs, and the one place where each rule of verification is written.
//!
//! Auditors, collectors and the offline verifier all call into this crate. `docs/formats.md` describes the same
//! bytes in prose.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

#[cfg(feature = "verifier")]
pub mod bundle;
pub mod encoding;
#[cfg(feature = "verifier")]
pub mod excerpt;
#[cfg(feature = "verifier")]
pub mod proof;

mod encryption;
mod error;
mod log;
mod membership;
mod mesh;
mod name;
mod placement;
mod signing;
mod values;

#[cfg(feature = "verifier")]
pub use encryption::reading;
pub use encryption::{envelope, keyring, wrap};
pub use error::Error;
#[cfg(feature = "verifier")]
pub use log::scratch::release_scratch;
pub use log::{block, body, dropped, header, merkle, replaced};
#[cfg(feature = "verifier")]
pub use log::{spare, stored};
#[cfg(feature = "verifier")]
pub use membership::attestation;
pub use membership::fleet::{Fleet, Member, SignedRoster};
pub use membership::{change, delegation, enrolment, key_list, pass, register, roster};
#[cfg(feature = "verifier")]
pub use mesh::finding;
#[cfg(feature = "verifier")]
pub use mesh::note;
pub use mesh::{audit, repair, retention};
pub use name::{Address, Name, NodeId};
pub use placement::{lot, terms};
pub use signing::block_key;
pub use signing::keys::{PublicKey, SecretKey, Signature};
#[cfg(feature = "simulation")]
pub use signing::memo::remember_signatures;
pub use signing::signed::{BlockSigned, BlockStatement, NodeStatement, PeriodStatement, Signed, Statement};
pub use signing::verified::Verified;
pub use values::{Digest, Span, Timestamp, Window};
