//! Ed25519, always with strict verification so that every verifier gives the same answer.

use ed25519_dalek::{Signer, SigningKey, VerifyingKey};
use zeroize::Zeroizing;

use crate::encoding::fixed_bytes;
use crate::{Digest, Error};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PublicKey(pub [u8; 32]);
fixed_bytes!(PublicKey, 32);

impl PublicKey {
    pub fn verify(&self, message: &[u8], signature: &Signature) -> Result<(), Error> {
        #[cfg(feature = "simulation")]
        if crate::signing::memo::is_known(self, message, signature) {
            return Ok(());
        }
        let check = || {
            VerifyingKey::from_bytes(&self.0)
                .and_then(|key| key.verify_strict(message, &ed25519_dalek::Signature::from_bytes(&signature.0)))
                .map_err(|_| Error::BadSignature)
        };
        #[cfg(feature = "verifier")]
        super::recent::recall_or(self, message, signature, check)?;
        #[cfg(not(feature = "verifier"))]
        check()?;
        #[cfg(feature = "simulation")]
        crate::signing::memo::note(self, message, signature);
        Ok(())
    }

    /// The same point on the Montgomery form of the curve.
    pub(crate) fn to_x25519(self) -> Option<[u8; 32]> {
        VerifyingKey::from_bytes(&self.0).ok().map(|key| key.to_montgomery().to_bytes())
    }

    /// The id of the fleet that began with this key.
    pub fn fleet_id(&self) -> Digest {
        Digest::tagged("custos/fleet", &self.0)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Signature(pub [u8; 64]);
fixed_bytes!(Signature, 64);

/// Erased when dropped.
#[derive(Clone)]
pub struct SecretKey(SigningKey);

impl SecretKey {
    pub fn from_seed(seed: &[u8; 32]) -> Self {
        Self(SigningKey::from_bytes(seed))
    }

    pub fn seed(&self) -> &[u8; 32] {
        self.0.as_bytes()
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.verifying_key().to_bytes())
    }

    pub(crate) fn to_x25519(&self) -> Zeroizing<[u8; 32]> {
        Zeroizing::new(self.0.to_scalar_bytes())
    }

    pub(crate) fn sign(&self, message: &[u8]) -> Signature {
        let signature = Signature(self.0.sign(message).to_bytes());
        #[cfg(feature = "simulation")]
        crate::signing::memo::note(&self.public(), message, &signature);
        signature
    }
}
