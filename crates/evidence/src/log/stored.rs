//! A block as it is stored and sent, plain or encrypted, and what a holder can check of it.

use alloc::vec::Vec;

use crate::block::{Block, RecentBlocks, TRANSFER_TAG, check_body, check_size, transfer_digest, verify_header_at};
use crate::block_key::ChainCache;
use crate::encoding::{decode, decode_versioned, encode};
use crate::envelope::{CIPHERTEXT_TAG, EncryptedBody};
use crate::header::{Header, SignedHeader};
use crate::{Digest, Error, Fleet, NodeId, Verified, spare};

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

/// Bytes that came as a block in an audit, hashed in one pass for all that their holder checks.
pub struct ReceivedBlock<'a> {
    encoded: &'a [u8],
    transfer_digest: Digest,
    /// If they are an encrypted block.
    ciphertext_hash: Option<Digest>,
}

impl<'a> ReceivedBlock<'a> {
    pub fn hash(encoded: &'a [u8]) -> Self {
        let block = StoredBlock::decode_either(encoded).ok().filter(|_| is_encrypted(encoded));
        let Some(body) = block.and_then(|block| EncryptedBody::decode(block.body).ok()) else {
            return Self { encoded, transfer_digest: transfer_digest(encoded), ciphertext_hash: None };
        };
        let [transfer_digest, ciphertext_hash] =
            Digest::tagged_side_by_side([(TRANSFER_TAG, encoded), (CIPHERTEXT_TAG, body.ciphertext)]);
        Self { encoded, transfer_digest, ciphertext_hash: Some(ciphertext_hash) }
    }

    pub fn transfer_digest(&self) -> &Digest {
        &self.transfer_digest
    }

    /// As [`IntactBlock::verify`], but the records of a block in `recent` are not hashed again. Its header is checked anew.
    pub fn verify(
        &self,
        node: &NodeId,
        number: u64,
        fleet: &Fleet,
        cache: &mut ChainCache,
        recent: Option<&RecentBlocks>,
    ) -> Result<IntactBlock<'a>, Error> {
        IntactBlock::verify_by(self.encoded, node, number, fleet, cache, |body, header| {
            let check = || check_stored_body(self.encoded, body, header);
            match (&self.ciphertext_hash, recent) {
                (Some(hash), _) => EncryptedBody::decode(body)?.verify_hashed(hash, header),
                (None, Some(recent)) => recent.recall_or(self.transfer_digest, self.encoded.len(), check),
                (None, None) => check(),
            }
        })
    }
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
        Self::verify_by(encoded, node, number, fleet, cache, |body, header| check_stored_body(encoded, body, header))
    }

    fn verify_by(
        encoded: &'a [u8],
        node: &NodeId,
        number: u64,
        fleet: &Fleet,
        cache: &mut ChainCache,
        check: impl FnOnce(&[u8], &Verified<SignedHeader>) -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let StoredBlock { header, body } = StoredBlock::decode_either(encoded)?;
        let header = verify_header_at(header, node, number, fleet, cache)?;
        check(body, &header).map(|()| Self { header, body })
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

/// `body` and `header` are those of `encoded`.
fn check_stored_body(encoded: &[u8], body: &[u8], header: &Verified<SignedHeader>) -> Result<(), Error> {
    if is_encrypted(encoded) {
        return EncryptedBody::verify(body, header).map(drop);
    }
    check_body(body, header)?;
    if header.is_encrypted() { Err(Error::Decrypted) } else { Ok(()) }
}
