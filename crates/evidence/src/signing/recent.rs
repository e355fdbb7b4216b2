//! The signatures that this process has lately found valid.
//!
//! A collector gets each lot and its last header from every holder, and a node checks a challenge before its enclave does.

extern crate std;

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{Digest, Error, PublicKey, Signature};

const PLACES: usize = 1024;

/// Each digest has one place, so whoever pushes another out costs it only a second check.
static VALID: Mutex<[Option<Digest>; PLACES]> = Mutex::new([None; PLACES]);

/// Only a check that passed is remembered, and only the very same key, message and signature find that result.
pub(crate) fn recall_or(
    key: &PublicKey,
    message: &[u8],
    signature: &Signature,
    check: impl FnOnce() -> Result<(), Error>,
) -> Result<(), Error> {
    let digest = Digest::of(&[&key.0, &signature.0, message]);
    let place = usize::from(u16::from_be_bytes([digest.0[0], digest.0[1]])) % PLACES;
    if valid()[place] != Some(digest) {
        check()?;
        valid()[place] = Some(digest);
    }
    Ok(())
}

fn valid() -> MutexGuard<'static, [Option<Digest>; PLACES]> {
    VALID.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_key_message_and_signature_are_spared_a_check_and_only_after_one_has_passed() {
        let (key, signature) = (PublicKey([1; 32]), Signature([2; 64]));
        let is_spared =
            |key, message, signature| recall_or(key, message, signature, || Err(Error::BadSignature)).is_ok();
        assert!(!is_spared(&key, b"message", &signature) && !is_spared(&key, b"message", &signature));
        // Another test may take the place in between.
        assert!((0..100).any(|_| {
            recall_or(&key, b"message", &signature, || Ok(())).is_ok() && is_spared(&key, b"message", &signature)
        }));
        assert!(!is_spared(&PublicKey([3; 32]), b"message", &signature));
        assert!(!is_spared(&key, b"massage", &signature));
        assert!(!is_spared(&key, b"message", &Signature([4; 64])));
    }
}
