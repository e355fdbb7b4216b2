//! The parts of a roster file.

use alloc::vec::Vec;

use serde_bytes::Bytes;

use crate::encoding::{decode, decode_prefix, encode};
use crate::key_list::KeyList;
use crate::pass::Pass;
use crate::roster::Roster;
use crate::{Error, SecretKey, Signed};

/// Version 1 is a `Signed<Roster>` alone.
const VERSION: u8 = 2;
/// A roster file and one host's pass. Only bundles and proofs have it.
const VERSION_WITH_PASS: u8 = 3;

pub(crate) struct RosterFile<'a> {
    /// A `Signed<Roster>`.
    pub(crate) base: &'a [u8],
    pub(crate) key_list: Option<Signed<KeyList>>,
    /// A `Signed<Addendum>`, or nothing.
    pub(crate) addendum: &'a [u8],
}

impl<'a> RosterFile<'a> {
    pub(crate) fn parse(encoded: &'a [u8]) -> Result<Self, Error> {
        let Some((&VERSION, rest)) = encoded.split_first() else {
            return Ok(Self { base: encoded, key_list: None, addendum: &[] });
        };
        let ((base, key_list), addendum) = decode_prefix::<(&Bytes, _)>(rest)?;
        Ok(Self { base, key_list, addendum })
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        [&encode(&(VERSION, Bytes::new(self.base), &self.key_list)), self.addendum].concat()
    }
}

pub(crate) fn with_pass(roster_file: &[u8], pass: &Signed<Pass>) -> Vec<u8> {
    encode(&(VERSION_WITH_PASS, Bytes::new(roster_file), pass))
}

pub(crate) fn split_off_pass(encoded: &[u8]) -> Result<(&[u8], Option<Signed<Pass>>), Error> {
    let Some((&VERSION_WITH_PASS, rest)) = encoded.split_first() else { return Ok((encoded, None)) };
    decode::<(&Bytes, _)>(rest).map(|(roster_file, pass)| (&**roster_file, Some(pass)))
}

impl Roster {
    /// Gives the roster file.
    pub fn sign(self, key: &SecretKey) -> Vec<u8> {
        let key_list = Some(Signed::new(KeyList::of(&self), key));
        RosterFile { base: &encode(&Signed::new(self, key)), key_list, addendum: &[] }.encode()
    }
}
