//! The last run that this reader has written to an archive. Without it, an archive that has lost its end looks whole.

use std::path::{Path, PathBuf};

use anyhow::Result;
use custos_archive::{Address, Run};
use custos_evidence::Digest;
use custos_host::cli::text;
use custos_host::os::files;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(super) struct Head {
    #[serde(deserialize_with = "text::version_one")]
    version: u32,
    archive: String,
    pub(super) run: u64,
    pub(super) digest: Digest,
}

pub(super) struct HeadFile {
    pub(super) path: PathBuf,
    archive: String,
}

impl HeadFile {
    pub(super) fn of(dir: &Path, address: &Address) -> Result<Self> {
        let archive = match address {
            Address::Folder(folder) => {
                PathBuf::from_iter(std::path::absolute(folder)?.components()).display().to_string()
            }
            bucket => bucket.to_string(),
        };
        let name = format!("archive-{}.json", hex::encode(&Digest::of(&[archive.as_bytes()]).0[..6]));
        Ok(Self { path: dir.join(name), archive })
    }

    pub(super) fn read(&self) -> Result<Option<Head>> {
        let read = || anyhow::Ok(serde_json::from_str(&text::read(&self.path)?)?);
        let head = self.path.exists().then(read).transpose();
        head.map_err(|error| error.context(format!("cannot use {}; remove it", self.path.display())))
    }

    /// Of the other archives that this reader has written to.
    pub(super) fn others(&self) -> Result<Vec<(PathBuf, String)>> {
        let mut others = Vec::new();
        for entry in std::fs::read_dir(self.path.parent().unwrap_or(Path::new(".")))? {
            let path = entry?.path();
            let is_a_head = |name: &str| name.starts_with("archive-") && name.ends_with(".json");
            if path != self.path && path.file_name().and_then(|name| name.to_str()).is_some_and(is_a_head) {
                others.extend(
                    Self { path: path.clone(), archive: String::new() }.read()?.map(|head| (path, head.archive)),
                );
            }
        }
        Ok(others)
    }

    pub(super) fn write(&self, run: &Run) -> Result<()> {
        let head = Head { version: 1, archive: self.archive.clone(), run: run.index().run, digest: run.digest };
        files::replace(&self.path, (serde_json::to_string(&head)? + "\n").as_bytes(), files::PUBLIC)
    }
}
