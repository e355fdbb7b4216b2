//! `enrol.json`, and the attestations that enrolment leaves in the administrator's folder.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use custos_evidence::encoding::{decode, encode};
use custos_evidence::enrolment::Enrolment;
use custos_evidence::header::SignedHeader;
use custos_evidence::keyring::Epoch;
use custos_evidence::{Digest, Name, Signed};
use serde::{Deserialize, Serialize};

use crate::cli::text;
use crate::os::files;

pub const ENROL_FILE: &str = "enrol.json";

#[derive(Serialize, Deserialize)]
pub struct EnrolFile {
    #[serde(flatten)]
    pub request: Signed<Enrolment>,
    /// A DCAP quote, in hex.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    quote: Option<String>,
    /// The last header of the generation before, as the node has it on its disk, in hex.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    previous: Option<String>,
    /// Release 0.1 does not say so, and cannot encrypt either.
    #[serde(default)]
    pub draws_lots: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub site: Option<Name>,
    /// What the node encrypts to until it is enrolled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub epoch: Option<Epoch>,
}

impl EnrolFile {
    pub fn new(request: Signed<Enrolment>, quote: Option<Vec<u8>>, site: Option<Name>, epoch: Option<Epoch>) -> Self {
        Self { request, quote: quote.map(hex::encode), previous: None, draws_lots: true, site, epoch }
    }

    #[must_use]
    pub fn after(self, previous: Option<&SignedHeader>) -> Self {
        Self { previous: previous.map(|header| hex::encode(encode(header))), ..self }
    }

    /// It is not verified.
    pub fn previous(&self) -> Option<SignedHeader> {
        decode(&hex::decode(self.previous.as_ref()?).ok()?).ok()
    }

    pub fn read(path: &Path) -> Result<Self> {
        serde_json::from_str(&text::read(path)?).with_context(|| {
            format!("{} is not valid; give the {ENROL_FILE} that `custos-node init` wrote", path.display())
        })
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        files::replace(path, (serde_json::to_string_pretty(self)? + "\n").as_bytes(), files::PUBLIC)
    }

    pub fn quote(&self) -> Result<Option<Vec<u8>>> {
        self.quote
            .as_deref()
            .map(hex::decode)
            .transpose()
            .ok()
            .context("its quote is not hex; copy it from the node again")
    }
}

pub fn attestation_path(admin_dir: &Path, digest: &Digest) -> PathBuf {
    admin_dir.join("attestations").join(digest.to_string())
}
