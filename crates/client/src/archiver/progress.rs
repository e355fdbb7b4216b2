//! How far the archive has come. Each index has it, so an archiver needs no state of its own.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use custos_evidence::encoding::{Version, decode_versioned, encode};
use custos_evidence::{Digest, Fleet, NodeId, Timestamp};
use custos_protocol::retention::{Archived, Extent};
use serde::{Deserialize, Serialize};

use crate::ongoing::{HostSweep, OpenGaps};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    version: Version<1>,
    pub(super) logs: BTreeMap<NodeId, LogProgress>,
    pub(super) sweep: HostSweep,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct LogProgress {
    /// Every block up to this one is archived, in `gaps`, or lost for good.
    pub(super) last: u64,
    pub(super) gaps: OpenGaps,
    /// Gaps that every holder has said it lacks. They are no longer tried.
    pub(super) given_up: OpenGaps,
    /// The archive has only one block under each number, so the holders have to keep the other branch.
    pub(super) has_forked: bool,
    /// The log's end at the last round. Those blocks have had time to get their copies.
    pub(super) seen: u64,
    /// As many as the collectors had when the notes were last written, and the digest of those notes.
    pub(super) findings: u32,
    pub(super) notes: Option<Digest>,
    /// Of an ephemeral host.
    pub(super) enrolled: Option<Timestamp>,
    pub(super) is_finished: bool,
}

impl Progress {
    pub(super) fn decode(encoded: &[u8]) -> Result<Self> {
        decode_versioned(encoded).context("cannot go on from the archive's last run")
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        encode(self)
    }

    pub(super) fn add(&mut self, logs: Vec<(NodeId, Option<Timestamp>)>, fleet: &Fleet) {
        for (log, enrolled) in logs {
            // With an old register, an open host may have been taken for a closed one.
            let is_growing = fleet.active(&log).is_some();
            self.logs.entry(log).or_insert(LogProgress { enrolled, ..LogProgress::default() }).is_finished &=
                !is_growing;
        }
    }

    /// Gives the logs that are new, and forgets the hosts that are done with.
    pub(super) fn add_swept(
        &mut self,
        found: Vec<(NodeId, Timestamp)>,
        sweep: HostSweep,
        fleet: &Fleet,
    ) -> Vec<(NodeId, LogProgress)> {
        let news = found.into_iter().filter(|(log, _)| !self.logs.contains_key(log));
        let news =
            Vec::from_iter(news.map(|(log, at)| (log, LogProgress { enrolled: Some(at), ..Default::default() })));
        self.logs.extend(news.iter().cloned());
        self.sweep = sweep;
        self.logs.retain(|log, progress| {
            let is_open = fleet.node(&log.name).is_some_and(|host| host.is_active());
            is_open
                || !progress.is_finished
                || progress.has_forked
                || !progress.enrolled.is_some_and(|at| sweep.has_passed(log, at))
        });
        news
    }

    pub(super) fn unfinished(&self) -> Vec<(NodeId, LogProgress)> {
        self.logs.iter().filter(|(_, it)| !it.is_finished).map(|(log, it)| (log.clone(), it.clone())).collect()
    }

    pub(super) fn for_holders(&self) -> Archived {
        let extent = |progress: &LogProgress| {
            let mut gaps = Vec::from_iter(progress.gaps.spans().chain(progress.given_up.spans()));
            gaps.sort_unstable();
            if progress.has_forked { Extent::default() } else { Extent { last: progress.last, gaps } }
        };
        let logs = self.logs.iter().map(|(log, progress)| (log.clone(), extent(progress))).collect();
        Archived { logs, hosts_enrolled_before: self.sweep.since }
    }
}
