//! A secret key as a line of text in a private file.

use std::path::Path;

use anyhow::{Context, Result};
use custos_evidence::SecretKey;
use zeroize::Zeroizing;

use crate::cli::text;
use crate::os::files::{PRIVATE, replace};

const SECRET_PREFIX: &str = "custos-secret-1";

pub fn read_secret(path: &Path) -> Result<Zeroizing<[u8; 32]>> {
    let secret = parse_secret(&Zeroizing::new(text::read(path)?));
    secret
        .with_context(|| format!("{} is not a Custos key file of version 1; restore it from a backup", path.display()))
}

pub fn parse_secret(text: &str) -> Option<Zeroizing<[u8; 32]>> {
    let mut secret = Zeroizing::new([0; 32]);
    hex::decode_to_slice(text.trim().strip_prefix(SECRET_PREFIX)?.trim(), secret.as_mut_slice()).ok().map(|()| secret)
}

/// Keeps a key that is already there, so that an interrupted `init` can be repeated.
pub fn read_or_create_secret(path: &Path) -> Result<Zeroizing<[u8; 32]>> {
    if !path.exists() {
        let digits = Zeroizing::new(hex::encode(Zeroizing::new(crate::random::<32>()?)));
        replace(path, Zeroizing::new(format!("{SECRET_PREFIX} {}\n", *digits)).as_bytes(), PRIVATE)?;
    }
    read_secret(path)
}

pub fn read_key(path: &Path) -> Result<SecretKey> {
    Ok(SecretKey::from_seed(&*read_secret(path)?))
}

pub fn read_or_create_key(path: &Path) -> Result<SecretKey> {
    Ok(SecretKey::from_seed(&*read_or_create_secret(path)?))
}
