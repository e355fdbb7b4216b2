//! A case: a folder with one ordinary bundle for each node, and a signed manifest that lists them.

pub(crate) mod manifest;
pub(crate) mod verification;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use custos_evidence::bundle::{Account, Seal};
use custos_evidence::{Digest, Error, Name};
use manifest::{Listed, MANIFEST_FILE, Manifest};

use crate::bundle_file::{BundleFile, failure};

/// Its manifest is signed by a reader of the fleet, and each bundle is the one that the manifest lists.
pub(crate) struct Case {
    pub(crate) dir: PathBuf,
    pub(crate) manifest: Manifest,
}

impl Case {
    pub(crate) fn open(dir: &Path, fleet_id: Digest) -> Result<Self> {
        let manifest = Manifest::read(dir, &fleet_id)?;
        for (node, listed) in &manifest.bundles {
            if !listed.is_in_place(&bundle_path(dir, node))? {
                let reason = format!("{node}.custos is absent, or not the bundle that the manifest lists");
                return Err(failure(dir, None, Error::Invalid(reason)));
            }
        }
        Ok(Self { dir: dir.into(), manifest })
    }

    pub(crate) fn bundles(&self) -> impl Iterator<Item = (&Name, &Listed)> {
        self.manifest.bundles.iter()
    }

    /// `read` may take the bundle's entries. The rest is verified here.
    pub(crate) fn read(
        &self,
        node: &Name,
        read: impl FnOnce(&mut BundleFile) -> Result<()>,
    ) -> Result<(Account, Seal)> {
        let path = bundle_path(&self.dir, node);
        let mut bundle = BundleFile::open(&path, Some(self.manifest.fleet))?;
        read(&mut bundle)?;
        let (account, seal) = bundle.finish()?;
        if account.logs.iter().any(|log| log.node.name != *node) {
            return Err(failure(&path, None, Error::Invalid(format!("it is not of {node}"))));
        }
        Ok((account, seal))
    }
}

/// Refuses an output that would replace `input`, or one of the files that make it a case.
pub(crate) fn ensure_spared(input: &Path, output: &Path) -> Result<()> {
    crate::output::ensure_distinct([input, output])?;
    let (Ok(dir), Ok(file)) = (input.canonicalize(), output.canonicalize()) else { return Ok(()) };
    let is_its_own = file.ends_with(MANIFEST_FILE) || file.extension().is_some_and(|kind| kind == "custos");
    ensure!(
        !is_its_own || file.parent() != Some(&dir),
        "{} belongs to the case; choose another name",
        output.display()
    );
    Ok(())
}

pub(crate) fn bundle_path(dir: &Path, node: &Name) -> PathBuf {
    dir.join(format!("{node}.custos"))
}
