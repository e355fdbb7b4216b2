//! Wrapping a key to another: HPKE (RFC 9180) in base mode, with X25519, HKDF-SHA256 and ChaCha20-Poly1305.

use core::convert::Infallible;

use hpke::aead::{AeadTag, ChaCha20Poly1305};
use hpke::kdf::HkdfSha256;
use hpke::kem::X25519HkdfSha256;
use hpke::rand_core::{TryCryptoRng, TryRng, utils};
use hpke::{Deserializable, HpkeError, Kem, OpModeR, OpModeS, Serializable};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::encoding::fixed_bytes;
use crate::{Error, PublicKey, SecretKey};

pub type Secret = Zeroizing<[u8; 32]>;

/// An X25519 public key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct WrapKey(pub [u8; 32]);
fixed_bytes!(WrapKey, 32);

/// Erased when dropped.
pub struct UnwrapKey(<X25519HkdfSha256 as Kem>::PrivateKey);

/// What HPKE gives beside the ciphertext.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Capsule {
    pub encapsulated_key: [u8; 32],
    pub tag: [u8; 16],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wrapped {
    pub ciphertext: [u8; 32],
    pub capsule: Capsule,
}

impl WrapKey {
    /// A member's Ed25519 key as an X25519 key, so that a reader of release 0.1 needs no new one.
    pub fn of(member: &PublicKey) -> Result<Self, Error> {
        member.to_x25519().map(Self).ok_or_else(unusable)
    }

    /// `random` is for this one use. `info` says what the secret is for, and has to be the same for unwrapping.
    pub fn wrap(&self, secret: &Secret, info: &[u8], random: &Secret) -> Result<Wrapped, Error> {
        let mut text = secret.clone();
        let capsule = self.seal(&mut *text, info, &[], random)?;
        Ok(Wrapped { ciphertext: *text, capsule })
    }

    /// The RFC's `SealBase`, in place.
    pub fn seal(&self, text: &mut [u8], info: &[u8], aad: &[u8], random: &Secret) -> Result<Capsule, Error> {
        let mut seal = || -> Result<Capsule, HpkeError> {
            let (key, tag) =
                hpke::single_shot_seal_inout_detached_with_rng::<ChaCha20Poly1305, HkdfSha256, X25519HkdfSha256>(
                    &OpModeS::Base,
                    &Deserializable::from_bytes(&self.0)?,
                    info,
                    text.into(),
                    aad,
                    &mut Drawn(random),
                )?;
            Ok(Capsule { encapsulated_key: key.to_bytes().into(), tag: tag.to_bytes().into() })
        };
        seal().map_err(|_| unusable())
    }
}

impl UnwrapKey {
    /// The RFC's `DeriveKeyPair`.
    pub fn derive(secret: &Secret) -> (Self, WrapKey) {
        let (private, public) = X25519HkdfSha256::derive_keypair(&**secret);
        (Self(private), WrapKey(public.to_bytes().into()))
    }

    /// It opens what was wrapped to [`WrapKey::of`] that member.
    pub fn of(member: &SecretKey) -> Result<Self, Error> {
        Deserializable::from_bytes(&*member.to_x25519()).map(Self).map_err(|_| unusable())
    }

    pub fn open_wrapped(&self, wrapped: &Wrapped, info: &[u8]) -> Option<Secret> {
        let mut secret = Zeroizing::new(wrapped.ciphertext);
        self.open(&mut *secret, &wrapped.capsule, info, &[]).map(|()| secret)
    }

    /// The RFC's `OpenBase`, in place.
    pub fn open(&self, text: &mut [u8], capsule: &Capsule, info: &[u8], aad: &[u8]) -> Option<()> {
        let key = Deserializable::from_bytes(&capsule.encapsulated_key).ok()?;
        let tag = AeadTag::<ChaCha20Poly1305>::from_bytes(&capsule.tag).ok()?;
        let open = hpke::single_shot_open_inout_detached::<_, HkdfSha256, X25519HkdfSha256>;
        open(&OpModeR::Base, &self.0, &key, info, text.into(), aad, &tag).ok()
    }
}

fn unusable() -> Error {
    Error::invalid("nothing can be encrypted to that key")
}

/// Bytes that the caller has drawn, as the generator that the crate wants. It asks once, for its ephemeral key's seed.
struct Drawn<'a>(&'a [u8; 32]);

impl TryRng for Drawn<'_> {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        utils::next_word_via_fill(self)
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        utils::next_word_via_fill(self)
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        bytes.copy_from_slice(self.0);
        Ok(())
    }
}

impl TryCryptoRng for Drawn<'_> {}
