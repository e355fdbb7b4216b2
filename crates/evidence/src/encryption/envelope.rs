//! An encrypted body: the ciphertext, and the envelope that ties it and its key to a header.

use alloc::vec::Vec;
use core::fmt;

use serde::{Deserialize, Serialize};

use crate::encoding::{Version, decode_prefix, encode};
use crate::header::{Header, SignedHeader};
use crate::keyring::Epoch;
use crate::wrap::{Secret, UnwrapKey, Wrapped};
use crate::{Digest, Error, Signed, Statement, Verified};

pub(crate) const CIPHERTEXT_TAG: &str = "custos/ciphertext";

/// The key of one block's body. Erased when dropped.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BodyKey(pub Secret);

pub type Nonce = [u8; 12];

/// The block's own period signs it, and the commit erases that period. So a committed block can get no other.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Envelope {
    /// The header's digest.
    pub header: Digest,
    pub epoch: u32,
    pub wrapped_key: Wrapped,
    /// So that anyone who is shown the key can tell that it is the right one.
    pub key_hash: Digest,
    pub ciphertext_hash: Digest,
}

impl Statement for Envelope {
    const TAG: &'static str = "custos/envelope";
    type Version = Version<1>;
}

impl Envelope {
    /// `random` is for this one use.
    pub fn new(
        header: &Header,
        epoch: Epoch,
        key: &BodyKey,
        ciphertext_hash: Digest,
        random: &Secret,
    ) -> Result<Self, Error> {
        let header = header.digest();
        let wrapped_key = epoch.key.wrap(&key.0, &wrap_info(&header), random)?;
        Ok(Self { header, epoch: epoch.number, wrapped_key, key_hash: key.hash(), ciphertext_hash })
    }

    /// `None` if the wrap does not hold the key that the envelope names.
    pub fn open(&self, epoch_key: &UnwrapKey) -> Option<BodyKey> {
        let key = BodyKey(epoch_key.open_wrapped(&self.wrapped_key, &wrap_info(&self.header))?);
        (key.hash() == self.key_hash).then_some(key)
    }
}

impl Signed<Envelope> {
    pub fn verify_for(&self, header: &Verified<SignedHeader>) -> Result<&Envelope, Error> {
        let envelope = self.verify_with(header.signed().period_key())?;
        if envelope.header != header.digest() || !header.is_encrypted() {
            return Err(Error::invalid("its envelope is not that of its header"));
        }
        Ok(envelope)
    }
}

/// Otherwise a taken host could put another block's wrap in its own envelope, and have a reader publish that key.
fn wrap_info(header: &Digest) -> Vec<u8> {
    [b"custos/body-key\0".as_slice(), &header.0].concat()
}

pub fn hash_ciphertext(ciphertext: &[u8]) -> Digest {
    Digest::tagged(CIPHERTEXT_TAG, ciphertext)
}

#[derive(Debug, Clone)]
pub struct EncryptedBody<'a> {
    pub envelope: Signed<Envelope>,
    pub ciphertext: &'a [u8],
}

impl<'a> EncryptedBody<'a> {
    pub fn encode(&self) -> Vec<u8> {
        Self::encode_in_place(&self.envelope, self.ciphertext.to_vec())
    }

    /// It needs no second buffer of a block's size.
    pub fn encode_in_place(envelope: &Signed<Envelope>, mut ciphertext: Vec<u8>) -> Vec<u8> {
        ciphertext.splice(..0, encode(envelope));
        ciphertext
    }

    pub fn decode(encoded: &'a [u8]) -> Result<Self, Error> {
        decode_prefix(encoded).map(|(envelope, ciphertext)| Self { envelope, ciphertext })
    }

    /// Checks that `encoded` is the body that was committed with `header`.
    pub fn verify(encoded: &'a [u8], header: &Verified<SignedHeader>) -> Result<Self, Error> {
        let body = Self::decode(encoded)?;
        body.verify_hashed(&hash_ciphertext(body.ciphertext), header).map(|()| body)
    }

    /// `ciphertext_hash` is that of this very ciphertext.
    pub(crate) fn verify_hashed(&self, ciphertext_hash: &Digest, header: &Verified<SignedHeader>) -> Result<(), Error> {
        if self.envelope.verify_for(header)?.ciphertext_hash != *ciphertext_hash {
            return Err(Error::invalid("its ciphertext does not match its signed envelope"));
        }
        Ok(())
    }
}

impl BodyKey {
    pub fn hash(&self) -> Digest {
        Digest::tagged("custos/body-key", &*self.0)
    }
}

impl fmt::Debug for BodyKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("BodyKey")
    }
}

/// ChaCha20-Poly1305. The enclave never sees a body, so it builds without this.
#[cfg(feature = "verifier")]
mod cipher {
    use alloc::vec::Vec;

    use ring::aead::{self, Aad, CHACHA20_POLY1305, LessSafeKey, UnboundKey};

    use super::{BodyKey, Nonce};
    use crate::Error;

    impl BodyKey {
        /// Gives the encrypted text, its tag and the nonce. That has to be random: after a crash, a key is used again.
        pub fn encrypt(&self, mut text: Vec<u8>, nonce: Nonce) -> Result<Vec<u8>, Error> {
            let unique = aead::Nonce::assume_unique_for_key(nonce);
            let sealed = self.cipher().and_then(|it| it.seal_in_place_append_tag(unique, Aad::empty(), &mut text).ok());
            sealed.ok_or_else(|| Error::invalid("the body cannot be encrypted"))?;
            text.extend(nonce);
            Ok(text)
        }

        pub fn decrypt(&self, ciphertext: &[u8]) -> Option<Vec<u8>> {
            let (sealed, nonce) = ciphertext.split_last_chunk()?;
            let mut text = sealed.to_vec();
            let nonce = aead::Nonce::assume_unique_for_key(*nonce);
            let length = self.cipher()?.open_in_place(nonce, Aad::empty(), &mut text).ok()?.len();
            text.truncate(length);
            Some(text)
        }

        fn cipher(&self) -> Option<LessSafeKey> {
            UnboundKey::new(&CHACHA20_POLY1305, &*self.0).ok().map(LessSafeKey::new)
        }
    }
}
