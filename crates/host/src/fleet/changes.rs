//! `changes/`: the signed record of each version of the roster, in a file that has the version's number.

use std::path::{Path, PathBuf};

use anyhow::Result;
use custos_evidence::Fleet;
use custos_evidence::change::{Change, MAX_CHANGE_BYTES};

use crate::os::files;

pub const CHANGES_DIR: &str = "changes";
/// Version 1 is made by `init`, and has no record.
const FIRST_VERSION: u64 = 2;
/// A roster may claim any version, so only so many of the latest are looked for.
const MAX_VERSIONS: u64 = 1 << 20;

#[derive(Clone)]
pub struct Changes(PathBuf);

impl Changes {
    pub fn of(member_dir: &Path) -> Self {
        Self(member_dir.join(CHANGES_DIR))
    }

    /// Those that should have a record.
    pub fn versions(fleet: &Fleet) -> std::ops::RangeInclusive<u64> {
        let latest = fleet.roster().version;
        latest.saturating_sub(MAX_VERSIONS).max(FIRST_VERSION)..=latest
    }

    /// With its encoding. `None` if it is absent, or not as the fleet key signed it.
    pub fn read(&self, version: u64, fleet: &Fleet) -> Option<(Change, Vec<u8>)> {
        let encoded = files::read_limited(&self.path(version), MAX_CHANGE_BYTES).ok()?;
        Some((Change::open(&encoded, version, fleet).ok()?, encoded))
    }

    pub fn write(&self, version: u64, encoded: &[u8]) -> Result<()> {
        files::create_private_dir(&self.0)?;
        files::replace(&self.path(version), encoded, files::PRIVATE)
    }

    fn path(&self, version: u64) -> PathBuf {
        self.0.join(version.to_string())
    }
}
