//! Whether this node takes more of a peer's blocks. A holder without room declines, and never evicts.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use custos_evidence::Name;
use custos_store::Shelf;
use parking_lot::Mutex;

use crate::storage::{Disk, NoRoom, Storage};

pub(crate) struct Room {
    dir: PathBuf,
    pub(crate) storage: Mutex<Storage>,
    declined: Mutex<BTreeMap<Name, NoRoom>>,
}

impl Room {
    pub(crate) fn new(dir: PathBuf, storage: Storage) -> Self {
        Self { dir, storage: Mutex::new(storage), declined: Mutex::default() }
    }

    /// It may block.
    pub(crate) fn has_room_for(&self, origin: &Name, replicas: &Shelf) -> Result<bool> {
        let (used, disk) = (replicas.usage(origin)?, self.disk(custos_store::REPLICAS_DIR)?);
        let (room, mut declined) = (self.storage.lock().check_room(used, disk), self.declined.lock());
        let is_disk_known_full = declined.values().any(|why| *why == NoRoom::DiskFull);
        match room.map_err(|why| (why, declined.insert(origin.clone(), why))) {
            Ok(()) => _ = declined.remove(origin),
            Err((NoRoom::OverQuota, None | Some(NoRoom::DiskFull))) => {
                log::warn!("{origin} has reached its quota here, so its blocks are declined; see [storage] quota");
            }
            Err((NoRoom::DiskFull, _)) if !is_disk_known_full => {
                log::warn!("the disk is down to its reserve, so peers' blocks are declined; see [storage] reserve");
            }
            Err(_) => {}
        }
        Ok(room.is_ok())
    }

    /// The origins that were declined, and would be again. It may block.
    pub(crate) fn declined(&self, replicas: &Shelf) -> Vec<Name> {
        let mut names: Vec<_> = self.declined.lock().keys().cloned().collect();
        names.retain(|origin| !self.has_room_for(origin, replicas).unwrap_or(false));
        names
    }

    /// Either folder may be a disk of its own.
    pub(crate) fn disk(&self, folder: &str) -> Result<Disk> {
        let stats = rustix::fs::statvfs(self.dir.join(folder)).or_else(|_| rustix::fs::statvfs(&self.dir));
        let stats = stats.context("cannot learn how full the disk is")?;
        Ok(match stats.f_blocks.saturating_mul(stats.f_frsize) {
            // Some file systems do not say.
            0 => Disk { size: u64::MAX, free: u64::MAX },
            size => Disk { size, free: stats.f_bavail.saturating_mul(stats.f_frsize) },
        })
    }
}
