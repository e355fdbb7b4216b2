//! The folder in which a follower remembers how far it has come, and keeps what its destination refuses.

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use custos_client::follow::Position;
use custos_evidence::encoding::{Version, decode_versioned, encode};
use custos_evidence::{Digest, Error, NodeId};
use custos_host::os::files::{self, Lock, Replacement};
use serde::{Deserialize, Serialize};

use super::destinations::Refused;
use super::options::Selection;
use crate::ecs::OpenEvents;

const STATE_FILE: &str = "cursor";
const SET_ASIDE_FILE: &str = "set-aside.jsonl";
const MAX_STATE_BYTES: usize = 1 << 30;
const MAX_SET_ASIDE_BYTES: u64 = 1 << 30;

/// All before it has been confirmed by the destination.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct State {
    selection: Option<Selection>,
    pub(super) position: Position,
    /// For `--format ecs`: the records that are waiting for the rest of their event.
    pub(super) open_events: BTreeMap<NodeId, OpenEvents>,
}

pub(super) struct StateDir {
    dir: PathBuf,
    fleet: Digest,
    _only_follower: Lock,
}

impl State {
    /// Hosts that are gone and were not wanted before have to be looked for again.
    pub(super) fn select(&mut self, selection: &Selection) {
        if self.selection.replace(selection.clone()).is_some_and(|before| before != *selection) {
            tracing::info!(
                "--node or --shard has changed; each log that is new to this state is read from its beginning"
            );
            self.position.sweep = Default::default();
        }
    }
}

impl StateDir {
    pub(super) fn open(dir: &Path, fleet: &Digest) -> Result<(Self, Option<State>)> {
        files::create_private_dir(dir)?;
        let lock = Lock::try_take(&dir.join("follow.lock"))?;
        let lock =
            lock.with_context(|| format!("another follower is using {}; give each its own --state", dir.display()))?;
        let (opened, path) = (Self { dir: dir.into(), fleet: *fleet, _only_follower: lock }, dir.join(STATE_FILE));
        if !path.try_exists()? {
            return Ok((opened, None));
        }
        let file = files::read_limited(&path, MAX_STATE_BYTES)?;
        let intact = file.split_last_chunk().filter(|(value, hash)| Digest::of(&[value]).0 == **hash);
        let (of_fleet, state) = match intact.map(|(value, _)| decode_versioned::<(Version<1>, Digest, State)>(value)) {
            Some(Ok((_, of_fleet, state))) => (of_fleet, state),
            Some(Err(error @ Error::NewerFormat(_))) => bail!("cannot read {}: {error}", path.display()),
            _ => {
                bail!("{} is damaged; remove it, and every record is passed on again under its old id", path.display())
            }
        };
        ensure!(of_fleet == *fleet, "{} is of another fleet; give another --state", dir.display());
        Ok((opened, Some(state)))
    }

    pub(super) fn save(&self, state: &State) -> Result<()> {
        let (path, encoded) = (self.dir.join(STATE_FILE), encode(&(Version::<1>, self.fleet, state)));
        let file = Replacement::begin_again(&path, files::PRIVATE)?;
        let written = file.file().write_all(&[&encoded[..], &Digest::of(&[&encoded]).0].concat());
        written.with_context(|| format!("cannot write {}", path.display()))?;
        file.finish()
    }

    /// They are durable when this returns.
    pub(super) fn set_aside(&self, refused: &[Refused]) -> Result<()> {
        let (path, mut lines) = (self.set_aside_path(), Vec::new());
        for Refused { document, reason } in refused {
            let reason = custos_host::cli::terminal::harmless(&serde_json::to_string(reason)?);
            lines.extend([b"{\"reason\":", reason.as_bytes(), b",\"document\":", document, b"}\n"].concat());
        }
        let append = || {
            let mut file = OpenOptions::new().append(true).create(true).mode(files::PRIVATE).open(&path)?;
            let length = file.metadata()?.len();
            ensure!(length < MAX_SET_ASIDE_BYTES, "it has reached 1 GiB; mend the cause, and move the file away");
            file.write_all(&lines).inspect_err(|_| drop(file.set_len(length)))?;
            Ok(file.sync_data()?)
        };
        append().with_context(|| format!("cannot add to {}", path.display()))
    }

    pub(super) fn set_aside_path(&self) -> PathBuf {
        self.dir.join(SET_ASIDE_FILE)
    }
}
