//! The collector's report on disk. It is a cache of the nodes' notes, but for acknowledgements, silences, and what the
//! collector has found by itself. For the sake of those, each file is kept twice.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use custos_evidence::encoding::decode_versioned;
use custos_evidence::{Digest, Error};
use custos_host::os::files;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// An encoded value, then its SHA-256.
pub(crate) struct Saved {
    path: PathBuf,
    copy: PathBuf,
}

impl Saved {
    pub(crate) fn new(admin_dir: &Path, name: &str) -> Self {
        let path = admin_dir.join("report").join(name);
        Self { copy: path.with_extension("copy"), path }
    }

    /// `None` if neither file can be read. A copy lacks nothing that was saved before the ledger was.
    ///
    /// It fails only for what a newer release has written.
    pub(crate) fn load<T: Serialize + DeserializeOwned>(&self) -> Result<Option<T>> {
        self.load_with(|bytes| decode_versioned(bytes))
    }

    pub(crate) fn load_with<T>(&self, decode: fn(&[u8]) -> Result<T, Error>) -> Result<Option<T>> {
        if let Some(value) = read(&self.path, decode)? {
            return Ok(Some(value));
        }
        let copy = read(&self.copy, decode)?;
        if copy.is_some() {
            tracing::warn!("{} is restored from its copy", self.path.display());
        }
        Ok(copy)
    }

    pub(crate) fn store(&self, mut encoded: Vec<u8>) -> Result<()> {
        encoded.extend(Digest::of(&[&encoded]).0);
        if let Some(dir) = self.path.parent() {
            if dir.is_file() {
                set_aside(dir, "it is no folder");
            }
            files::create_private_dir(dir)?;
        }
        for path in [&self.path, &self.copy] {
            if path.is_dir() {
                set_aside(path, "it is a folder");
            }
            files::replace(path, &encoded, files::PRIVATE)?;
        }
        Ok(())
    }

    /// Release 0.1 kept none.
    pub(crate) fn has_copy(&self) -> bool {
        self.copy.exists()
    }

    /// Unlike [`Saved::store`], this works on a full disk.
    pub(crate) fn remove(&self) {
        let _ = fs::remove_file(&self.copy);
        let _ = fs::remove_file(&self.path);
    }
}

/// Keeps a damaged file for whoever wants to know what happened to it.
pub(crate) fn set_aside(path: &Path, why: &str) {
    let kept = path.with_added_extension("damaged");
    // A file and a folder cannot take each other's place.
    let _ = fs::remove_file(&kept).or_else(|_| fs::remove_dir(&kept));
    match fs::rename(path, &kept) {
        Ok(()) => tracing::warn!("{} is damaged ({why}); keeping it as {}", path.display(), kept.display()),
        Err(error) => tracing::warn!("{} is damaged ({why}), and cannot be moved aside: {error}", path.display()),
    }
}

/// `None` if the file is absent or damaged.
fn read<T>(path: &Path, decode: fn(&[u8]) -> Result<T, Error>) -> Result<Option<T>> {
    let bytes = match fs::read(path) {
        Ok(bytes) => bytes,
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
        Err(error) => {
            set_aside(path, &error.to_string());
            return Ok(None);
        }
    };
    let intact = bytes.split_last_chunk().filter(|(value, hash)| Digest::of(&[value]).0 == **hash);
    match intact.map_or(Err(Error::Malformed), |(value, _)| decode(value)) {
        Ok(value) => Ok(Some(value)),
        Err(error @ Error::NewerFormat(_)) => bail!("cannot read {}: {error}", path.display()),
        Err(_) => {
            set_aside(path, "it is not as it was written");
            Ok(None)
        }
    }
}
