//! The file that says which bundles a case has, so that none can be dropped or swapped unseen.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use custos_client::reader::Reader;
use custos_evidence::encoding::{Version, decode_versioned, encode};
use custos_evidence::{Digest, Error, Fleet, Member, Name, PublicKey, Signed, Statement, Timestamp};
use custos_host::os::files;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use sha2::{Digest as _, Sha256};

use crate::bundle_file::failure;

pub(crate) const MANIFEST_FILE: &str = "manifest";
pub(crate) const MAX_BUNDLES: usize = 20_000;
pub(crate) const MAGIC: &[u8] = b"custos-case\n";
const MAX_FILE_BYTES: usize = 32 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) fleet: Digest,
    pub(crate) reader: Name,
    key: PublicKey,
    pub(crate) time: Timestamp,
    pub(crate) bundles: BTreeMap<Name, Listed>,
    /// Nodes that were asked for, and have no bundle yet.
    pub(crate) lacking: Vec<Name>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Listed {
    pub(crate) sha256: Digest,
    /// The flags that chose its window, as they were typed.
    pub(crate) asked: String,
    /// Another fetch may do better.
    pub(crate) has_gaps: bool,
}

impl Statement for Manifest {
    const TAG: &'static str = "custos/case";
    type Version = Version<1>;
}

impl Manifest {
    pub(crate) fn new(reader: &Reader) -> Result<Self> {
        let (fleet, key, time) = (*reader.fleet().id(), reader.key.public(), custos_host::now());
        Ok(Self { fleet, reader: reader.name()?, key, time, bundles: BTreeMap::new(), lacking: Vec::new() })
    }

    pub(crate) fn read(dir: &Path, fleet_id: &Digest) -> Result<Self> {
        let path = dir.join(MANIFEST_FILE);
        ensure!(
            path.exists(),
            "{} has no {MANIFEST_FILE}; name a file, or a folder that `fetch --case` made",
            dir.display()
        );
        Self::open(&files::read_limited(&path, MAX_FILE_BYTES)?, fleet_id).map_err(|error| failure(&path, None, error))
    }

    /// This reader signs for all of it, whoever began the case.
    pub(crate) fn write(&self, dir: &Path, reader: &Reader) -> Result<()> {
        let manifest = Self { bundles: self.bundles.clone(), lacking: self.lacking.clone(), ..Self::new(reader)? };
        let file = encode(&(Signed::new(manifest, &reader.key), ByteBuf::from(reader.roster.encoded.clone())));
        files::replace(&dir.join(MANIFEST_FILE), &[MAGIC, &file].concat(), files::PRIVATE)
    }

    fn open(file: &[u8], fleet_id: &Digest) -> Result<Self, Error> {
        let encoded = file.strip_prefix(MAGIC).ok_or_else(|| Error::Invalid("it is not a case's manifest".into()))?;
        let (signed, roster) = decode_versioned::<(Signed<Self>, ByteBuf)>(encoded)?;
        let (fleet, manifest) = (Fleet::open(&roster, fleet_id)?, signed.verify_with(&signed.unchecked().key)?);
        let is_by_its_reader =
            matches!(fleet.member(&manifest.key), Some(Member::Reader(it)) if it.name == manifest.reader);
        if manifest.fleet != *fleet_id || !is_by_its_reader || manifest.bundles.len() > MAX_BUNDLES {
            return Err(Error::Invalid("no reader of this fleet has signed it".into()));
        }
        Ok(manifest.clone())
    }
}

impl Listed {
    pub(crate) fn is_in_place(&self, path: &Path) -> Result<bool> {
        Ok(path.is_file() && sha256(path)? == self.sha256)
    }
}

pub(crate) fn sha256(path: &Path) -> Result<Digest> {
    let hash = || {
        let (mut file, mut hasher, mut buffer) = (File::open(path)?, Sha256::new(), vec![0; 1 << 17]);
        loop {
            match file.read(&mut buffer) {
                Ok(0) => return Ok(Digest(hasher.finalize().into())),
                Ok(length) => hasher.update(&buffer[..length]),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
    };
    hash().with_context(|| format!("cannot read {}", path.display()))
}
