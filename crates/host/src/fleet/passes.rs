//! `passes/`: the last pass of every host that this member has heard of, spread over small files by the hash of its name.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, bail};
use custos_evidence::encoding::{Version, decode_versioned, encode};
use custos_evidence::pass::Pass;
use custos_evidence::{Digest, Error, Fleet, Name, Signed, Timestamp};

use crate::os::files;

pub const PASSES_DIR: &str = "passes";
/// A million hosts make each file 60 KB.
pub const PASS_FILES: u16 = 4096;
const MAX_FILE_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub struct Passes(PathBuf);

impl Passes {
    pub fn of(member_dir: &Path) -> Self {
        Self(member_dir.join(PASSES_DIR))
    }

    /// `None` too if what is on the disk does not verify.
    pub fn find(&self, name: &Name, fleet: &Fleet) -> Result<Option<Signed<Pass>>> {
        let mut passes = self.in_file(file_of(name))?.into_iter();
        Ok(passes.find(|pass| pass.unchecked().name == *name).filter(|pass| fleet.verify_pass(pass).is_ok()))
    }

    /// Whether it gives a generation other keys than the pass that is here.
    pub fn contradict(&self, pass: &Pass, fleet: &Fleet) -> Result<bool> {
        let known = self.find(&pass.name, fleet)?;
        Ok(known.is_some_and(|known| !pass.continues(known.unchecked()) && !known.unchecked().continues(pass)))
    }

    /// The keys that a name had first stay. Only one thread may call this at a time.
    pub fn keep(&self, pass: &Signed<Pass>, fleet: &Fleet) -> Result<()> {
        let new = fleet.verify_pass(pass)?;
        let file = file_of(&new.name);
        let mut passes = self.in_file(file)?;
        let known = passes.iter().position(|known| known.unchecked().name == new.name).map(|at| passes.swap_remove(at));
        if known.is_some_and(|known| known == *pass || fleet.verify_pass(&known).is_ok_and(|it| !new.continues(it))) {
            return Ok(());
        }
        passes.push(pass.clone());
        files::create_private_dir(&self.0)?;
        files::replace(&self.path(file), &encode(&(Version::<1>, passes)), files::PRIVATE)
    }

    /// They are not verified. A damaged file counts as empty, since other members have the same passes.
    pub fn in_file(&self, file: u16) -> Result<Vec<Signed<Pass>>> {
        let path = self.path(file);
        if !path.try_exists()? {
            return Ok(Vec::new());
        }
        match decode_versioned::<(Version<1>, _)>(&files::read_limited(&path, MAX_FILE_BYTES)?) {
            Ok((_, passes)) => Ok(passes),
            Err(error @ Error::NewerFormat(_)) => bail!("cannot read {}: {error}", path.display()),
            Err(_) => {
                tracing::warn!("{} is damaged, so other members are asked for its passes", path.display());
                Ok(Vec::new())
            }
        }
    }

    /// Whether a pass may have been added to the file since then.
    pub fn has_changed(&self, file: u16, since: Timestamp) -> Result<bool> {
        match self.path(file).metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            metadata => Ok(metadata?.modified()? >= UNIX_EPOCH + Duration::from_micros(since.0)),
        }
    }

    fn path(&self, file: u16) -> PathBuf {
        self.0.join(format!("{file:03x}"))
    }
}

pub fn file_of(name: &Name) -> u16 {
    let Digest([high, low, ..]) = Digest::tagged("custos/pass-file", name.as_str().as_bytes());
    u16::from_be_bytes([high, low]) % PASS_FILES
}
