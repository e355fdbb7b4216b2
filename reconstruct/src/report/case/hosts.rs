//! What each bundle of the case proves, and when its host was busy.

use std::collections::BTreeMap;

use anyhow::Result;
use custos_evidence::bundle::{Account, Checked};
use custos_evidence::finding::Kind;
use custos_evidence::{Name, Timestamp};

use crate::case::Case;
use crate::database::Loaded;

const MAX_SLOTS: usize = 1024;
const MAX_REWRITES: usize = 20;

pub(super) struct Host {
    pub(super) name: Name,
    pub(super) account: Account,
    pub(super) activity: Activity,
    /// When the node saw that a log file had been edited, and the file.
    pub(super) rewrites: Vec<(Timestamp, String)>,
}

/// Records over time, in slots that widen as needed.
#[derive(Default)]
pub(super) struct Activity {
    slots: BTreeMap<u64, u64>,
    shift: u32,
}

pub(super) fn read(case: &Case, loaded: &Loaded) -> Result<Vec<Host>> {
    let mut rewrites = loaded.database.prepare(&format!(
        "SELECT CAST(unixepoch(r.time, 'subsec') * 1e6 AS INTEGER), CAST(r.text ->> 'file' AS TEXT) FROM _spans s \
         CROSS JOIN node_events r ON r.id BETWEEN s.first_id AND s.last_id WHERE s.node = ? AND s.source = 'custos' \
         AND r.event = 'replaced' AND r.text ->> 'rewritten' LIMIT {MAX_REWRITES}"
    ))?;
    let mut hosts = Vec::new();
    for (name, _) in case.bundles() {
        let mut activity = Activity::default();
        let (account, _) = case.read(name, |bundle| {
            while let Some(checked) = bundle.next()? {
                if let Checked::Block(block) = checked {
                    activity.add(block.header().body.latest, block.header().body.records);
                }
            }
            Ok(())
        })?;
        let read = |row: &rusqlite::Row<'_>| {
            let (micros, file): (Option<i64>, Option<String>) = row.try_into()?;
            Ok((
                Timestamp(micros.unwrap_or(0).cast_unsigned()),
                crate::trace::shortened(&file.unwrap_or_default(), 200),
            ))
        };
        let rewrites = match account.has_rewritten_source() {
            true => rewrites.query_map([name.as_str()], read)?.collect::<Result<_, _>>()?,
            false => Vec::new(),
        };
        hosts.push(Host { name: name.clone(), account, activity, rewrites });
    }
    Ok(hosts)
}

impl Host {
    pub(super) fn records(&self) -> u64 {
        let sources = self.account.logs.iter().flat_map(|log| &log.sources);
        sources.filter(|(source, _)| !source.is_own_source()).map(|(_, present)| present.records).sum()
    }

    pub(super) fn times(&self) -> impl Iterator<Item = Timestamp> {
        self.account.logs.iter().flat_map(|log| log.times).flat_map(<[Timestamp; 2]>::from)
    }

    pub(super) fn has_crashed(&self) -> bool {
        self.account.logs.iter().flat_map(|log| log.findings.values()).any(|it| it.kind == Kind::UncleanRestart)
    }

    pub(super) fn has_trouble(&self) -> bool {
        self.has_crashed()
            || self.account.verdict().is_finding()
            || self.account.has_unknown_end()
            || self.account.has_rewritten_source()
    }
}

impl Activity {
    pub(super) fn slots(&self) -> impl Iterator<Item = (Timestamp, u64)> {
        self.slots.iter().map(|(slot, records)| (Timestamp(slot << self.shift), *records))
    }

    fn add(&mut self, time: Timestamp, records: u64) {
        *self.slots.entry(time.0 >> self.shift).or_default() += records;
        while self.slots.len() > MAX_SLOTS {
            self.shift += 1;
            for (slot, records) in std::mem::take(&mut self.slots) {
                *self.slots.entry(slot >> 1).or_default() += records;
            }
        }
    }
}
