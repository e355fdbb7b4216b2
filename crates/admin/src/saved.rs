//! The collector's report on disk. It is a cache of the nodes' notes, but for acknowledgements and past alerts.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use custos_evidence::encoding::decode_versioned;
use custos_evidence::{Digest, Error};
use custos_host::files;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// An encoded value, then its SHA-256.
pub(crate) struct Saved(PathBuf);

impl Saved {
    pub(crate) fn new(admin_dir: &Path, name: &str) -> Self {
        Self(admin_dir.join("report").join(name))
    }

    /// A file that is absent or damaged gives an empty value, which the nodes then fill again.
    pub(crate) fn load<T: Default + Serialize + DeserializeOwned>(&self) -> Result<T> {
        let bytes = match fs::read(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(T::default()),
            bytes => bytes.with_context(|| format!("cannot read {}", self.0.display()))?,
        };
        let intact = bytes.split_last_chunk().filter(|(value, hash)| Digest::of(&[value]).0 == **hash);
        match intact.map_or(Err(Error::Malformed), |(value, _)| decode_versioned(value)) {
            Ok(value) => Ok(value),
            Err(error @ Error::NewerFormat(_)) => bail!("cannot read {}: {error}", self.0.display()),
            Err(_) => {
                let kept = self.0.with_extension("damaged");
                log::warn!(
                    "{} is damaged; keeping it as {} and rebuilding from the nodes",
                    self.0.display(),
                    kept.display()
                );
                fs::rename(&self.0, kept).map(|()| T::default()).context("cannot move it aside")
            }
        }
    }

    pub(crate) fn store(&self, mut encoded: Vec<u8>) -> Result<()> {
        encoded.extend(Digest::of(&[&encoded]).0);
        self.0.parent().map(files::create_private_dir).transpose()?;
        files::replace(&self.0, &encoded, files::PRIVATE)
    }
}
