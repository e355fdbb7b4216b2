//! Terms with an epoch that a new fleet key has left out. They may be all that opens the blocks of that epoch.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use custos_evidence::keyring::Keyring;
use custos_evidence::terms::MAX_TERMS_BYTES;
use custos_evidence::{Digest, Fleet, SignedRoster};

use crate::os::files;

const PREFIX: &str = "terms.replaced-";

/// The file is named after its contents, so that those of several members can lie in one folder.
pub fn keep(dir: &Path, outgoing: &SignedRoster) -> Result<()> {
    let digest = Digest::of(&[&outgoing.encoded_terms]);
    let path = dir.join(format!("{PREFIX}{}", hex::encode(&digest.0[..8])));
    files::replace(&path, &outgoing.encoded_terms, files::PRIVATE)?;
    tracing::warn!(
        "the new fleet key's keyring lacks an epoch. To read that epoch's blocks, copy {} to the reader's folder",
        path.display()
    );
    Ok(())
}

pub fn read_keyrings(dir: &Path, fleet: &Fleet) -> Result<Vec<Keyring>> {
    let mut keyrings = Vec::new();
    for (path, terms) in read(dir)? {
        let mut earlier = fleet.clone();
        earlier
            .set_terms(&terms)
            .with_context(|| format!("cannot use {}; copy it again, or remove it", path.display()))?;
        keyrings.extend(earlier.keyring().cloned());
    }
    Ok(keyrings)
}

/// They are not verified.
pub fn read(dir: &Path) -> Result<BTreeMap<PathBuf, Vec<u8>>> {
    let mut all = BTreeMap::new();
    for entry in fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()) {
            all.insert(entry.path(), files::read_limited(&entry.path(), MAX_TERMS_BYTES)?);
        }
    }
    Ok(all)
}
