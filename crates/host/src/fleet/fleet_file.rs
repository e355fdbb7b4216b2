//! `fleet.toml`, the fleet's public file, and the roster and the terms that are kept beside it.

use std::path::Path;

use anyhow::{Context, Result};
use custos_evidence::keyring::Epoch;
use custos_evidence::register::MAX_REGISTER_BYTES;
use custos_evidence::roster::MAX_ROSTER_BYTES;
use custos_evidence::terms::MAX_TERMS_BYTES;
use custos_evidence::{Address, Digest, PublicKey, SignedRoster};
use serde::{Deserialize, Serialize};

use super::epoch_line;
use crate::cli::text;
use crate::os::files;

pub const FLEET_FILE: &str = "fleet.toml";
pub const ROSTER_FILE: &str = "roster";
pub const TERMS_FILE: &str = "terms";
/// The terms of a roster that is being written. So a crash leaves neither roster without its own.
pub const NEXT_TERMS_FILE: &str = "terms.next";
pub const REGISTER_FILE: &str = "register";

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
    /// Only `custos-node init` needs it, so damage to it stops nothing else.
    #[serde(skip)]
    epoch_line: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Contact {
    pub address: Address,
    pub transport_key: PublicKey,
}

impl FleetFile {
    pub fn new(public_key: PublicKey, contacts: Vec<Contact>, epoch: Option<Epoch>) -> Self {
        let epoch_line = epoch.map(|epoch| epoch_line::write(epoch, &public_key.fleet_id()));
        Self { version: 1, public_key, contacts, epoch_line }
    }

    pub fn read(path: &Path) -> Result<Self> {
        let text = text::read(path)?;
        let epoch_line = text.lines().find(|line| epoch_line::is_one(line)).map(Into::into);
        Ok(Self { epoch_line, ..text::parse_toml(&text, path)? })
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        write_lines(path, &format!("{EXPLANATION}{}", toml::to_string(self)?), self.epoch_line.as_deref())
    }

    /// Changes that one line, and keeps what else people have written in the file.
    pub fn set_epoch(&self, path: &Path, epoch: Option<Epoch>) -> Result<()> {
        let line = epoch.map(|epoch| epoch_line::write(epoch, &self.id()));
        if line == self.epoch_line { Ok(()) } else { write_lines(path, &text::read(path)?, line.as_deref()) }
    }

    /// What a new node encrypts to. `None` if the fleet did not encrypt when this copy was made.
    pub fn epoch(&self) -> Result<Option<Epoch>> {
        self.epoch_line.as_deref().map(|line| epoch_line::parse(line, &self.id())).transpose()
    }

    pub fn id(&self) -> Digest {
        self.public_key.fleet_id()
    }
}

fn write_lines(path: &Path, text: &str, epoch_line: Option<&str>) -> Result<()> {
    let lines = text.lines().filter(|line| !epoch_line::is_one(line)).chain(epoch_line);
    files::replace(path, String::from_iter(lines.flat_map(|line| [line, "\n"])).as_bytes(), files::PUBLIC)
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
    if let Ok(register) = files::read_limited(&dir.join(REGISTER_FILE), MAX_REGISTER_BYTES)
        && let Err(error) = roster.set_register(register)
    {
        tracing::debug!("the register has to come from another member: {error}");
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

pub fn write_register(dir: &Path, roster: &SignedRoster) -> Result<()> {
    files::replace(&dir.join(REGISTER_FILE), &roster.encoded_register, files::PRIVATE)
}
