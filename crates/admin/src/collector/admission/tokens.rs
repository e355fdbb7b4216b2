//! `tokens.json`: the join tokens that are valid.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use custos_host::os::files;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::collector::saved;
use crate::grant::Grant;

const TOKENS_FILE: &str = "tokens.json";
const MAX_TOKENS_BYTES: usize = 32 << 20;
/// Release 0.1 would take a token for a pass for an ordinary one.
const VERSION_WITH_PURPOSES: u64 = 2;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Tokens {
    version: u64,
    pub(super) issued: u64,
    pub(super) grants: BTreeMap<u64, Grant>,
}

impl Tokens {
    /// Damage withdraws every token, which is safe, and must not keep the collector from its alerts.
    pub(super) fn read(dir: &Path) -> Result<Self> {
        let path = dir.join(TOKENS_FILE);
        if !path.exists() {
            return Ok(Self::default());
        }
        let json =
            files::read_limited(&path, MAX_TOKENS_BYTES).and_then(|it| Ok(serde_json::from_slice::<Value>(&it)?));
        let version = json.as_ref().ok().and_then(|json| json["version"].as_u64()).unwrap_or(0);
        anyhow::ensure!(
            version <= VERSION_WITH_PURPOSES,
            "cannot read {}; removing it withdraws every token: it is of version {version}, so upgrade Custos",
            path.display()
        );
        Ok(json.and_then(|json| Ok(serde_json::from_value(json)?)).unwrap_or_else(|error| {
            saved::set_aside(&path, &format!("every token is withdrawn: {error:#}"));
            Self::default()
        }))
    }

    pub(super) fn write(&mut self, dir: &Path) -> Result<()> {
        self.version =
            if self.grants.values().any(|grant| grant.purpose.is_some()) { VERSION_WITH_PURPOSES } else { 1 };
        files::replace(&dir.join(TOKENS_FILE), &serde_json::to_vec(self)?, files::PRIVATE)
    }
}
