//! The `software` back end: the enclave core runs in this process, and a key from this host seals its state.
//!
//! Root can open that state. What protects committed blocks here is that their keys are no longer in it.

use anyhow::{Result, anyhow};
use custos_enclave::{Platform, Refusal};
use custos_evidence::roster::Backend;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, MAX_TAG_LEN, NONCE_LEN, Nonce, UnboundKey};
use zeroize::Zeroizing;

const PURPOSE: &[u8] = b"custos/sealed-state";

pub(crate) struct Software(LessSafeKey);

impl Software {
    pub(crate) fn new(sealing_key: &[u8; 32]) -> Result<Self> {
        let key =
            UnboundKey::new(&CHACHA20_POLY1305, sealing_key).map_err(|_| anyhow!("the sealing key is unusable"))?;
        Ok(Self(LessSafeKey::new(key)))
    }
}

impl Platform for Software {
    fn backend(&self) -> Backend {
        Backend::Software
    }

    fn fill_random(&mut self, bytes: &mut [u8]) -> Result<(), Refusal> {
        custos_host::fill_random(bytes).map_err(|error| Refusal::Platform(error.to_string()))
    }

    fn clear_registers(&self) {
        crate::backend::registers::clear();
    }

    /// Gives the nonce, the ciphertext and the tag.
    fn seal(&mut self, secret: &[u8]) -> Result<Vec<u8>, Refusal> {
        let mut nonce = [0; NONCE_LEN];
        self.fill_random(&mut nonce)?;
        // A buffer that had to grow for the tag would leave a copy behind.
        let mut sealed = Vec::with_capacity(NONCE_LEN + secret.len() + MAX_TAG_LEN);
        sealed.extend(nonce);
        sealed.extend(secret);
        let tag = self
            .0
            .seal_in_place_separate_tag(
                Nonce::assume_unique_for_key(nonce),
                Aad::from(PURPOSE),
                &mut sealed[NONCE_LEN..],
            )
            .map_err(|_| Refusal::Platform("the state is too large to seal".into()))?;
        sealed.extend(tag.as_ref());
        Ok(sealed)
    }

    fn unseal(&mut self, sealed: &[u8]) -> Result<Zeroizing<Vec<u8>>, Refusal> {
        let (nonce, ciphertext) = sealed.split_first_chunk().ok_or(Refusal::CannotUnseal)?;
        let mut secret = Zeroizing::new(ciphertext.to_vec());
        let opened = self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(PURPOSE), &mut secret);
        let length = opened.map_err(|_| Refusal::CannotUnseal)?.len();
        secret.truncate(length);
        Ok(secret)
    }
}
