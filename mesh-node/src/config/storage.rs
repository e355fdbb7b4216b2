//! `[storage]` in `config.toml`: how much of the disk peers and the node's own copy may take.

use std::num::NonZeroU64;

use anyhow::{Context, Result};
use custos_host::cli::text;
use custos_protocol::replication::{Share, Storage};
use serde::Deserialize;

/// At less, a full page could not be paid for before the collector gives up on its order.
const MIN_REPAIR_RATE: u64 = 100_000;

#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case", expecting = "a table, [storage]")]
pub(crate) struct StorageTable {
    quota: Option<WrittenShare>,
    reserve: Option<WrittenShare>,
    own_copy: Option<WrittenShare>,
    repair_rate: Option<WrittenRate>,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
struct WrittenRate(NonZeroU64);

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
struct WrittenShare(Share);

impl From<StorageTable> for Storage {
    fn from(table: StorageTable) -> Self {
        let share = |written: Option<WrittenShare>| written.map(|written| written.0);
        Self {
            quota: share(table.quota),
            reserve: share(table.reserve),
            own_copy: share(table.own_copy),
            repair_rate: table.repair_rate.map(|rate| rate.0),
        }
    }
}

impl TryFrom<String> for WrittenShare {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let share = match text.trim().strip_suffix('%') {
            Some(percent) => percent.trim().parse().ok().filter(|percent| *percent <= 100).map(Share::Percent),
            None => text::parse_size(&text).map(Share::Bytes),
        };
        share.map(Self).with_context(|| {
            format!("write a size such as \"10GiB\" or a share of the disk such as \"25%\", not {text:?}")
        })
    }
}

impl TryFrom<String> for WrittenRate {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let size =
            text.rsplit_once('/').filter(|(_, unit)| unit.trim().eq_ignore_ascii_case("s")).map(|(size, _)| size);
        // "Mb/s" is megabits to whoever runs a network.
        let size = size.filter(|size| !size.trim().ends_with('b'));
        let rate = size.and_then(text::parse_size).filter(|rate| *rate >= MIN_REPAIR_RATE).and_then(NonZeroU64::new);
        rate.map(Self).with_context(|| {
            format!("write bytes a second with a capital B, from \"100kB/s\" up, such as \"5MB/s\", not {text:?}")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_bytes_a_second() {
        let read = |text: &str| WrittenRate::try_from(text.to_owned()).ok().map(|written| written.0.get());
        assert_eq!(
            [" 5 mB / S ", "1MiB/s", "5MB", "5MB/h", "99kB/s", "5Mb/s"].map(read),
            [Some(5_000_000), Some(1 << 20), None, None, None, None]
        );
    }

    #[test]
    fn a_share_needs_a_unit() {
        let read = |text: &str| WrittenShare::try_from(text.to_owned()).ok().map(|written| written.0);
        let expected = [Some(Share::Percent(10)), Some(Share::Bytes(2048)), None, None];
        assert_eq!([" 10 % ", "2kib", "10", "101%"].map(read), expected);
    }
}
