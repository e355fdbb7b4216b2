//! `[storage]` in `config.toml`: how much of the disk peers and the node's own copy may take.

use anyhow::{Context, Result};
use custos_host::text;
use serde::Deserialize;

const DEFAULT_QUOTA: Share = Share::Percent(25);
/// The default reserve is the smaller of these.
const DEFAULT_RESERVES: [Share; 2] = [Share::Percent(5), Share::Bytes(1 << 30)];

#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct Storage {
    quota: Option<Share>,
    reserve: Option<Share>,
    own_copy: Option<Share>,
}

/// The file system that a folder is on.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Disk {
    pub(crate) size: u64,
    pub(crate) free: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum NoRoom {
    OverQuota,
    DiskFull,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
enum Share {
    Bytes(u64),
    Percent(u8),
}

impl Storage {
    /// Whether an origin that has `used` bytes here gets another block. So it passes its quota by one at most.
    pub(crate) fn check_room(&self, used: u64, disk: Disk) -> Result<(), NoRoom> {
        let [small, large] = DEFAULT_RESERVES.map(|reserve| reserve.of(disk));
        if disk.free < self.reserve.map_or(small.min(large), |reserve| reserve.of(disk)) {
            Err(NoRoom::DiskFull)
        } else if used >= self.quota.unwrap_or(DEFAULT_QUOTA).of(disk) {
            Err(NoRoom::OverQuota)
        } else {
            Ok(())
        }
    }

    pub(crate) fn trims(&self) -> bool {
        self.own_copy.is_some()
    }

    /// `None` if the node keeps all of its own log.
    pub(crate) fn own_copy(&self, disk: Disk) -> Option<u64> {
        self.own_copy.map(|share| share.of(disk))
    }
}

impl Share {
    fn of(self, disk: Disk) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Percent(percent) => disk.size / 100 * u64::from(percent),
        }
    }
}

impl TryFrom<String> for Share {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let share = match text.trim().strip_suffix('%') {
            Some(percent) => percent.trim().parse().ok().filter(|percent| *percent <= 100).map(Self::Percent),
            None => text::parse_size(&text).map(Self::Bytes),
        };
        share.with_context(|| {
            format!("write a size such as \"10GiB\" or a share of the disk such as \"25%\", not {text:?}")
        })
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

    #[test]
    fn a_share_needs_a_unit() {
        let of_1000 = |text: &str| Share::try_from(text.to_owned()).ok().map(|it| it.of(Disk { size: 1000, free: 0 }));
        assert_eq!([" 10 % ", "2kib", "10", "101%"].map(of_1000), [Some(100), Some(2048), None, None]);
    }
}
