//! `fleet.toml`, the fleet's public file, and the roster and the terms that are kept beside it.

use std::path::Path;

use anyhow::{Context, Result};
use custos_evidence::roster::MAX_ROSTER_BYTES;
use custos_evidence::terms::MAX_TERMS_BYTES;
use custos_evidence::{Address, Digest, PublicKey, SignedRoster};
use serde::{Deserialize, Serialize};

use crate::cli::text;
use crate::os::files;

pub const FLEET_FILE: &str = "fleet.toml";
pub const ROSTER_FILE: &str = "roster";
pub const TERMS_FILE: &str = "terms";
/// The terms of a roster that is being written. So a crash leaves neither roster without its own.
pub const NEXT_TERMS_FILE: &str = "terms.next";

const EXPLANATION: &str = "\
# The public file of a Custos fleet. It holds no secret.
# Nodes start from it, and anyone who has it can verify the fleet's bundles.
";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct FleetFile {
    #[serde(deserialize_with = "text::version_one")]
    version: u32,
    /// The fleet's first key.
    pub public_key: PublicKey,
    /// Members to ask for the roster.
    #[serde(default, rename = "contact")]
    pub contacts: Vec<Contact>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Contact {
    pub address: Address,
    pub transport_key: PublicKey,
}

impl FleetFile {
    pub fn new(public_key: PublicKey, contacts: Vec<Contact>) -> Self {
        Self { version: 1, public_key, contacts }
    }

    pub fn read(path: &Path) -> Result<Self> {
        text::read_toml(path)
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        files::replace(path, format!("{EXPLANATION}{}", toml::to_string(self)?).as_bytes(), files::PUBLIC)
    }

    pub fn id(&self) -> Digest {
        self.public_key.fleet_id()
    }
}

pub fn read_roster(dir: &Path, fleet_id: &Digest) -> Result<SignedRoster> {
    let path = dir.join(ROSTER_FILE);
    let mut roster = SignedRoster::open(files::read_limited(&path, MAX_ROSTER_BYTES)?, fleet_id)
        .with_context(|| format!("cannot use {}; any node has a copy of the roster to put there", path.display()))?;
    let mut read_terms = |path: &Path| anyhow::Ok(roster.set_terms(files::read_limited(path, MAX_TERMS_BYTES)?)?);
    let path = dir.join(TERMS_FILE);
    if read_terms(&dir.join(NEXT_TERMS_FILE)).is_err()
        && path.exists()
        && let Err(error) = read_terms(&path)
    {
        // Members bring them again, as they do for a roster that came without any.
        tracing::warn!("cannot use {}: {error:#}", path.display());
    }
    Ok(roster)
}

/// A member that has never connected has none.
pub fn read_roster_if_there(dir: &Path, fleet_id: &Digest) -> Result<Option<SignedRoster>> {
    dir.join(ROSTER_FILE).exists().then(|| read_roster(dir, fleet_id)).transpose()
}

pub fn write_roster(dir: &Path, roster: &SignedRoster) -> Result<()> {
    let write_roster = || files::replace(&dir.join(ROSTER_FILE), &roster.encoded, files::PRIVATE);
    if roster.encoded_terms.is_empty() {
        return write_roster();
    }
    files::replace(&dir.join(NEXT_TERMS_FILE), &roster.encoded_terms, files::PRIVATE)?;
    write_roster()?;
    files::replace(&dir.join(TERMS_FILE), &roster.encoded_terms, files::PRIVATE)?;
    // If it stays, it says the same as the other.
    let _ = std::fs::remove_file(dir.join(NEXT_TERMS_FILE));
    Ok(())
}
