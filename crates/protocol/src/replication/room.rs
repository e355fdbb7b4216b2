//! How much of the disk peers and the node's own copy may take.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use anyhow::Result;
use custos_evidence::{Fleet, Name};

use crate::host::{Disk, Shelf};
use crate::wire::NoRoom;

const DEFAULT_QUOTA: Share = Share::Percent(25);
/// The default reserve is the smaller of these.
const DEFAULT_RESERVES: [Share; 2] = [Share::Percent(5), Share::Bytes(1 << 30)];

/// `[storage]` in a node's configuration.
#[derive(Debug, Clone, Copy, Default)]
pub struct Storage {
    /// What one origin may take.
    pub quota: Option<Share>,
    /// What is left free.
    pub reserve: Option<Share>,
    /// What the node keeps of its own replicated blocks. With none, it keeps all.
    pub own_copy: Option<Share>,
    /// The bytes a second that the node takes in repairs. With none, there is no limit.
    pub repair_rate: Option<NonZeroU64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Share {
    Bytes(u64),
    /// Of the disk's size.
    Percent(u8),
}

/// The settings in force, and whose blocks were declined last.
#[derive(Clone)]
pub struct Room {
    storage: Storage,
    /// Rises with each reload, so that housekeeping looks at the new settings at once.
    pub(crate) reloads: u64,
    declined: BTreeMap<Name, NoRoom>,
}

impl Storage {
    pub(crate) fn room_on(&self, replicas: &dyn Shelf, origin: &Name) -> Result<Result<(), NoRoom>> {
        Ok(self.check_room(replicas.usage(origin)?, replicas.disk()?))
    }

    /// The bytes that peers' blocks leave free.
    pub fn reserve_on(&self, disk: Disk) -> u64 {
        let [small, large] = DEFAULT_RESERVES.map(|reserve| reserve.of(disk));
        self.reserve.map_or(small.min(large), |reserve| reserve.of(disk))
    }

    /// Whether an origin that has `used` bytes here gets another block. So it passes its quota by one at most.
    fn check_room(&self, used: u64, disk: Disk) -> Result<(), NoRoom> {
        if disk.free < self.reserve_on(disk) {
            Err(NoRoom::DiskFull)
        } else if used >= self.quota.unwrap_or(DEFAULT_QUOTA).of(disk) {
            Err(NoRoom::OverQuota)
        } else {
            Ok(())
        }
    }
}

impl Share {
    pub(crate) fn of(self, disk: Disk) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => disk.size / 100 * u64::from(percent),
        }
    }
}

impl Room {
    pub(crate) fn new(storage: Storage) -> Self {
        Self { storage, reloads: 0, declined: BTreeMap::new() }
    }

    /// The origins that were declined, and would be again. It reads the disk, so call it on a copy.
    pub fn still_declined(&self, replicas: &dyn Shelf) -> Vec<Name> {
        let has_room = |origin: &Name| matches!(self.storage.room_on(replicas, origin), Ok(Ok(())));
        self.declined.keys().filter(|origin| !has_room(origin)).cloned().collect()
    }

    pub(crate) fn storage(&self) -> Storage {
        self.storage
    }

    pub(crate) fn configure(&mut self, storage: Storage) {
        self.storage = storage;
        self.reloads += 1;
    }

    /// Or hosts that come and go would fill the memory while the disk is full.
    pub(crate) fn forget_unknown(&mut self, fleet: &Fleet) {
        self.declined.retain(|name, _| fleet.node(name).is_some());
    }

    /// Logs only what is news.
    pub(crate) fn note(&mut self, origin: Name, room: Result<(), NoRoom>) {
        let Err(why) = room else {
            self.declined.remove(&origin);
            return;
        };
        match why {
            NoRoom::OverQuota if self.declined.get(&origin) != Some(&why) => {
                tracing::warn!("{origin} has reached its quota here, so its blocks are declined; see [storage] quota");
            }
            NoRoom::DiskFull if !self.declined.values().any(|earlier| *earlier == why) => {
                tracing::warn!("the disk is down to its reserve, so peers' blocks are declined; see [storage] reserve");
            }
            _ => {}
        }
        self.declined.insert(origin, why);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn by_default_one_origin_gets_a_quarter_and_all_leave_a_reserve() {
        let room = |used, size, free| Storage::default().check_room(used, Disk { size, free });
        assert_eq!([room(249, 1000, 50), room(250, 1000, 50)], [Ok(()), Err(NoRoom::OverQuota)]);
        assert_eq!([room(0, 1000, 49), room(0, 1 << 40, 1 << 30)], [Err(NoRoom::DiskFull), Ok(())]);
    }
}
