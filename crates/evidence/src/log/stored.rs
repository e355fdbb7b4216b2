//! A block as it is stored and sent, plain or encrypted, and what a holder can check of it.

use alloc::vec::Vec;

use crate::block::{Block, RecentBlocks, check_body, check_size, verify_header_at};
use crate::block_key::ChainCache;
use crate::encoding::{decode, decode_versioned, encode};
use crate::envelope::EncryptedBody;
use crate::header::{Header, SignedHeader};
use crate::{Error, Fleet, NodeId, Verified, spare};

/// It opens an encrypted block. Release 0.1 takes that for a newer format, and so not for tampering.
const ENCRYPTED_VERSION: u8 = 2;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct StoredBlock<'a> {
    pub header: SignedHeader,
    /// An encoded [`EncryptedBody`] if the header is flagged so, and otherwise the compressed body.
    pub body: &'a [u8],
}

impl<'a> StoredBlock<'a> {
    /// A plain one is encoded as a [`Block`] is.
    pub fn encode(&self) -> Vec<u8> {
        let version = self.header.unchecked().is_encrypted().then_some(ENCRYPTED_VERSION);
        let front = encode(&(&self.header, self.body.len()));
        let mut encoded = spare::with_capacity(1 + front.len() + self.body.len());
        encoded.extend(version);
        encoded.extend(front);
        encoded.extend_from_slice(self.body);
        encoded
    }

    pub fn decode(encoded: &'a [u8]) -> Result<Self, Error> {
        let block = Self::decode_either(encoded)?;
        if block.header.unchecked().is_encrypted() == is_encrypted(encoded) { Ok(block) } else { Err(Error::Malformed) }
    }

    /// Whatever the header's flag says.
    fn decode_either(encoded: &'a [u8]) -> Result<Self, Error> {
        check_size(encoded)?;
        let block: Block<'_> = match encoded {
            [ENCRYPTED_VERSION, block @ ..] => decode(block)?,
            _ => decode_versioned(encoded)?,
        };
        Ok(Self { header: block.header, body: block.compressed_body })
    }
}

/// Whether these bytes claim to be an encrypted block.
pub fn is_encrypted(encoded: &[u8]) -> bool {
    encoded.first() == Some(&ENCRYPTED_VERSION)
}

/// A stored block that is what its node signed: every record of a plain one, and the ciphertext of an encrypted one.
#[derive(Debug, Clone)]
pub struct IntactBlock<'a> {
    header: Verified<SignedHeader>,
    body: &'a [u8],
}

impl<'a> IntactBlock<'a> {
    /// Checks that `encoded` is block `number` of `node`.
    pub fn verify(
        encoded: &'a [u8],
        node: &NodeId,
        number: u64,
        fleet: &Fleet,
        cache: &mut ChainCache,
    ) -> Result<Self, Error> {
        Self::verify_with(encoded, node, number, fleet, cache, None)
    }

    /// The same, but the records of a block in `recent` are not hashed again. Its header is checked anew.
    pub fn verify_with(
        encoded: &'a [u8],
        node: &NodeId,
        number: u64,
        fleet: &Fleet,
        cache: &mut ChainCache,
        recent: Option<&RecentBlocks>,
    ) -> Result<Self, Error> {
        let StoredBlock { header, body } = StoredBlock::decode_either(encoded)?;
        let header = verify_header_at(header, node, number, fleet, cache)?;
        if is_encrypted(encoded) {
            EncryptedBody::verify(body, &header)?;
            return Ok(Self { header, body });
        }
        let check = || check_body(body, &header).map(drop);
        recent.map_or_else(check, |recent| recent.recall_or(encoded, check))?;
        if header.is_encrypted() { Err(Error::Decrypted) } else { Ok(Self { header, body }) }
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    pub fn verified_header(&self) -> &Verified<SignedHeader> {
        &self.header
    }

    pub fn as_stored(&self) -> StoredBlock<'a> {
        StoredBlock { header: self.header.signed().clone(), body: self.body }
    }
}
