//! The record of one signing of the roster: who, what and why.
//!
//! Versions of the roster are consecutive, and each has one record. So a record that is taken away shows as a hole.

use alloc::string::String;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::encoding::{Version, decode_prefix};
use crate::{Digest, Error, Fleet, Signed, Statement, Timestamp};

pub const MAX_CHANGE_BYTES: usize = 64 << 10;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub fleet: Digest,
    /// How often the fleet key had been replaced, which says who signs this.
    pub successions: u32,
    pub roster_version: u64,
    /// The hash of that roster's file, and of its terms' file.
    pub signed: [Digest; 2],
    pub time: Timestamp,
    /// By that user's own word.
    pub by: String,
    pub action: String,
    pub reason: Option<String>,
    /// What differs from the version before, a phrase for each thing.
    pub effects: Vec<String>,
}

impl Statement for Change {
    const TAG: &'static str = "custos/change";
    type Version = Version<1>;
}

impl Change {
    /// Verifies an encoded `Signed<Change>`, which has to be for `roster_version`.
    pub fn open(encoded: &[u8], roster_version: u64, fleet: &Fleet) -> Result<Self, Error> {
        if encoded.len() > MAX_CHANGE_BYTES {
            return Err(Error::TooLarge(MAX_CHANGE_BYTES));
        }
        let ((_, id, successions, version), _) = decode_prefix::<(Version<1>, Digest, u32, u64)>(encoded)?;
        let key = fleet.roster().fleet_keys().nth(successions as usize);
        let key = key.filter(|_| (id, version) == (*fleet.id(), roster_version));
        Signed::open(encoded, &key.ok_or_else(|| Error::invalid("it is the record of another roster"))?)
    }
}
