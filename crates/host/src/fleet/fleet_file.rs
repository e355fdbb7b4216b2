//! `fleet.toml`, the fleet's public file, and the roster that is kept beside it.

use std::path::Path;

use anyhow::{Context, Result};
use custos_evidence::roster::MAX_ROSTER_BYTES;
use custos_evidence::{Address, Digest, PublicKey, SignedRoster};
use serde::{Deserialize, Serialize};

use crate::cli::text;
use crate::os::files;

pub const FLEET_FILE: &str = "fleet.toml";
pub const ROSTER_FILE: &str = "roster";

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
    SignedRoster::open(files::read_limited(&path, MAX_ROSTER_BYTES)?, fleet_id)
        .with_context(|| format!("cannot use {}; any node has a copy of the roster to put there", path.display()))
}

/// A member that has never connected has none.
pub fn read_roster_if_there(dir: &Path, fleet_id: &Digest) -> Result<Option<SignedRoster>> {
    dir.join(ROSTER_FILE).exists().then(|| read_roster(dir, fleet_id)).transpose()
}

pub fn write_roster(dir: &Path, roster: &SignedRoster) -> Result<()> {
    files::replace(&dir.join(ROSTER_FILE), &roster.encoded, files::PRIVATE)
}
