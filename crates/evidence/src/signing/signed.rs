//! Signed statements. What is signed is the statement's tag, a zero byte, the format version and its encoding.

use alloc::vec::Vec;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::block_key::{BlockKey, BlockSignature, ChainCache};
use crate::encoding::{FormatVersion, decode, encode};
use crate::header::Header;
use crate::{Digest, Error, Fleet, NodeId, PublicKey, SecretKey, Signature, Verified};

pub trait Statement: Serialize + Sized {
    /// Unique to the type, so that no signature can be passed off as another kind.
    const TAG: &'static str;
    /// It is signed too, and opens the statement's encoding.
    type Version: FormatVersion;

    fn digest(&self) -> Digest {
        Digest::of(&[&signed_text(self)])
    }
}

/// A statement that a node signs with its identity key.
pub trait NodeStatement: Statement {
    fn fleet(&self) -> &Digest;
    fn signer(&self) -> &NodeId;
}

/// A statement that one period of a block key signs.
pub trait PeriodStatement: Statement {
    fn period(&self) -> u64;
}

/// A statement that vouches for a header, and is signed with the block key of that header's node.
pub trait BlockStatement: PeriodStatement {
    fn header(&self) -> &Header;
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signed<T: Statement> {
    version: T::Version,
    statement: T,
    signature: Signature,
}

impl<T: Statement> Signed<T> {
    pub fn new(statement: T, key: &SecretKey) -> Self {
        let signature = key.sign(&signed_text(&statement));
        Self { version: T::Version::default(), statement, signature }
    }

    pub fn verify_with(&self, key: &PublicKey) -> Result<&T, Error> {
        key.verify(&signed_text(&self.statement), &self.signature)?;
        Ok(&self.statement)
    }

    /// The statement, for callers that do not rely on it, or that signed or stored it themselves.
    pub fn unchecked(&self) -> &T {
        &self.statement
    }

    /// Verifies an encoded statement, and only then decodes it.
    pub(crate) fn open(encoded: &[u8], key: &PublicKey) -> Result<T, Error>
    where
        T: DeserializeOwned,
    {
        let (versioned, signature) = encoded.split_last_chunk().ok_or(Error::Malformed)?;
        key.verify(&[T::TAG.as_bytes(), &[0], versioned].concat(), &Signature(*signature))?;
        decode::<(T::Version, T)>(versioned).map(|(_, statement)| statement)
    }
}

impl<T: NodeStatement> Signed<T> {
    pub fn verify(&self, fleet: &Fleet) -> Result<&T, Error> {
        self.verify_with(&fleet.generation_in(self.statement.fleet(), self.statement.signer())?.identity_key)
    }

    pub fn verified(self, fleet: &Fleet) -> Result<Verified<Self>, Error> {
        self.verify(fleet)?;
        Ok(Verified(self))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockSigned<T: Statement> {
    version: T::Version,
    statement: T,
    signature: BlockSignature,
}

impl<T: PeriodStatement> BlockSigned<T> {
    /// The result verifies only if `key` is at the statement's period.
    pub fn new(statement: T, key: &BlockKey) -> Self {
        let signature = key.sign(&signed_text(&statement));
        Self { version: T::Version::default(), statement, signature }
    }

    /// The key of the period that has signed it. It means nothing until the signature is verified.
    pub(crate) fn period_key(&self) -> &PublicKey {
        self.signature.period_key()
    }

    pub fn verify_with(&self, block_key: &PublicKey, cache: &mut ChainCache) -> Result<&T, Error> {
        self.signature.verify(block_key, self.statement.period(), &signed_text(&self.statement), cache)?;
        Ok(&self.statement)
    }

    /// The statement, for callers that do not rely on it, or that signed or stored it themselves.
    pub fn unchecked(&self) -> &T {
        &self.statement
    }
}

impl<T: BlockStatement> BlockSigned<T> {
    pub fn verify(&self, fleet: &Fleet, cache: &mut ChainCache) -> Result<&T, Error> {
        let header = self.statement.header();
        let generation = fleet.generation_in(&header.fleet, &header.node)?;
        self.verify_with(&generation.block_key, cache)?;
        header.check_limits()?;
        match generation.closed {
            Some(last) if header.number > last.number || (header.number == last.number && header.id() != last) => {
                Err(Error::PastClosing(header.node.clone()))
            }
            _ => Ok(&self.statement),
        }
    }

    pub fn verified(self, fleet: &Fleet, cache: &mut ChainCache) -> Result<Verified<Self>, Error> {
        self.verify(fleet, cache)?;
        Ok(Verified(self))
    }
}

fn signed_text<T: Statement>(statement: &T) -> Vec<u8> {
    [T::TAG.as_bytes(), &[0], &encode(&(T::Version::default(), statement))].concat()
}
