//! Where the `software` back end gets the key that seals its state: a systemd credential, or else a file.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use custos_evidence::Digest;
use custos_host::fleet::key_file;
use custos_host::os::files;
use zeroize::Zeroizing;

use crate::config::folder::Folder;

pub(crate) const CREDENTIAL: &str = "custos-sealing-key";
const MIN_RANDOM_BYTES: usize = 32;
const MAX_CREDENTIAL_BYTES: usize = 4096;

pub(crate) type SealingKey = Zeroizing<[u8; 32]>;

pub(crate) fn credentials_dir() -> Option<PathBuf> {
    std::env::var_os("CREDENTIALS_DIRECTORY").map(Into::into)
}

/// The credential is a key file that was moved there, or any random bytes.
pub(crate) fn from_credential() -> Result<Option<SealingKey>> {
    let Some(path) = credentials_dir().map(|dir| dir.join(CREDENTIAL)).filter(|path| path.exists()) else {
        return Ok(None);
    };
    let bytes = Zeroizing::new(files::read_limited(&path, MAX_CREDENTIAL_BYTES)?);
    ensure!(
        bytes.len() >= MIN_RANDOM_BYTES,
        "the credential {CREDENTIAL} is too short; give it state/sealing.key, or {MIN_RANDOM_BYTES} random bytes"
    );
    let key_file = str::from_utf8(&bytes).ok().and_then(key_file::parse_secret);
    Ok(Some(key_file.unwrap_or_else(|| Zeroizing::new(Digest::tagged("custos/sealing-key", &bytes).0))))
}

pub(crate) fn load(folder: &Folder) -> Result<SealingKey> {
    let path = folder.sealing_key();
    let Some(key) = from_credential()? else {
        ensure!(
            path.exists(),
            "there is no {} and no credential {CREDENTIAL}; if the key was moved to a credential, start the node \
             through systemd",
            path.display()
        );
        return key_file::read_secret(&path);
    };
    tracing::info!("the sealing key is the credential {CREDENTIAL}");
    if key_file::read_secret(&path).is_ok_and(|on_disk| on_disk == key) {
        tracing::warn!(
            "{} holds the same key; until `custos-node move-key` has removed it, the credential protects nothing",
            path.display()
        );
    }
    Ok(key)
}

pub(crate) fn wrong_credential() -> String {
    format!(
        "the credential {CREDENTIAL} does not open this node's state; put back the one that it was made with, or remove \
         the credential if state/sealing.key is still there"
    )
}
