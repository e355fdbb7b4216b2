//! For simulations, in which one thread plays every member and would check each signature many times.

extern crate std;

use std::cell::RefCell;
use std::collections::HashSet;

use crate::{Digest, PublicKey, Signature};

const MAX_REMEMBERED: usize = 1 << 20;

std::thread_local!(static VALID: RefCell<Option<HashSet<Digest>>> = const { RefCell::new(None) });

/// From now on, this thread does not check a signature again that it has made or found valid. No answer changes.
pub fn remember_signatures() {
    VALID.set(Some(HashSet::new()));
}

pub(crate) fn is_known(key: &PublicKey, message: &[u8], signature: &Signature) -> bool {
    VALID.with_borrow(|valid| {
        valid.as_ref().is_some_and(|it| it.contains(&Digest::of(&[&key.0, &signature.0, message])))
    })
}

pub(crate) fn note(key: &PublicKey, message: &[u8], signature: &Signature) {
    VALID.with_borrow_mut(|valid| {
        let Some(valid) = valid else { return };
        if valid.len() >= MAX_REMEMBERED {
            valid.clear();
        }
        valid.insert(Digest::of(&[&key.0, &signature.0, message]));
    });
}
