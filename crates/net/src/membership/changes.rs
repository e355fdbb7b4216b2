//! Spreading the signed record of each version of the roster to every collector and auditing node.

use std::time::Duration;

use custos_evidence::change::{Change, MAX_CHANGE_BYTES};
use custos_evidence::{Fleet, Member};
use custos_host::fleet::changes::Changes;
use custos_protocol::retention::asked_for_the_roster;
use custos_protocol::wire::{MAX_CHANGES_PER_REPLY, MAX_MESSAGE_BYTES, Request};
use serde_bytes::ByteBuf;

use super::PULL_WAIT;
use crate::{Error, Net, Peer};

const FIRST_RETRY: Duration = Duration::from_secs(1);
/// Release 0.1 signs without a record, so some are never found.
const LAST_RETRY: Duration = Duration::from_secs(86_400);

type Records = Vec<(u64, ByteBuf)>;

impl Net {
    /// Gets these versions' records from the collectors and a few nodes. Gives the versions that nobody had.
    pub async fn pull_changes(&self, into: &Changes, mut lacking: Vec<u64>) -> Vec<u64> {
        let Some(roster) = self.roster() else { return lacking };
        let keeps_them = |key| !matches!(roster.fleet.member(key), Some(Member::Node(node)) if !node.role.audits());
        let asked = Vec::from_iter(asked_for_the_roster(&roster.fleet).filter(|peer| peer.key != self.membership.me));
        for peer in asked.iter().filter(|peer| keeps_them(&peer.key)) {
            for versions in lacking.clone().chunks(MAX_CHANGES_PER_REPLY) {
                let Ok(mut records) = self.ask_for_changes(peer.into(), versions).await else { break };
                records.retain(|(version, _)| versions.contains(version));
                let (into, fleet) = (into.clone(), roster.fleet.clone());
                let kept = tokio::task::spawn_blocking(move || keep(records, &into, &fleet)).await.unwrap_or_default();
                lacking.retain(|version| !kept.contains(version));
            }
        }
        lacking
    }

    pub(crate) async fn keep_changes_current(self) {
        let mut rosters = self.rosters();
        let (mut lacking, mut looked_up_to, mut retry) = (Vec::new(), 0, FIRST_RETRY);
        loop {
            let archive = |it: &Option<std::sync::Arc<custos_evidence::SignedRoster>>| {
                let fleet = &it.as_ref()?.fleet;
                Some((Changes::of(self.membership.archive_dir(fleet)?), fleet.clone()))
            };
            let is_later = |it: &_| archive(it).is_some_and(|(_, fleet)| fleet.roster().version > looked_up_to);
            tokio::select! {
                _ = async { rosters.wait_for(is_later).await.is_ok() } => retry = FIRST_RETRY,
                () = tokio::time::sleep(retry), if !lacking.is_empty() => retry = LAST_RETRY.min(retry * 2),
            }
            let Some((changes, fleet)) = archive(&self.roster()) else { continue };
            lacking.extend(Changes::versions(&fleet).filter(|version| *version > looked_up_to));
            looked_up_to = fleet.roster().version;
            let on_disk = changes.clone();
            let look = move || lacking.into_iter().filter(|version| on_disk.read(*version, &fleet).is_none()).collect();
            lacking = self.pull_changes(&changes, tokio::task::spawn_blocking(look).await.unwrap_or_default()).await;
        }
    }

    /// Those that this member has. A record of a version that it has not seen signed may be of a signing that was cut short.
    pub(crate) async fn changes_of(&self, versions: Vec<u64>) -> Records {
        let Some((roster, dir)) = self.roster().zip(self.membership.roster_dir.as_ref()) else { return Vec::new() };
        let changes = Changes::of(dir);
        let read = move || {
            let signed =
                versions.into_iter().take(MAX_CHANGES_PER_REPLY).filter(|it| *it <= roster.fleet.roster().version);
            signed.filter_map(|version| Some((version, changes.read(version, &roster.fleet)?.1.into()))).collect()
        };
        tokio::task::spawn_blocking(read).await.unwrap_or_default()
    }

    async fn ask_for_changes(&self, peer: Peer<'_>, versions: &[u64]) -> Result<Records, Error> {
        let limit = versions.len() * MAX_CHANGE_BYTES + MAX_MESSAGE_BYTES;
        Ok(self.ask(peer, &Request::Changes { versions: versions.into() }, limit, PULL_WAIT).await?.0)
    }
}

/// Gives the versions whose records are genuine, and now on the disk.
fn keep(records: Records, into: &Changes, fleet: &Fleet) -> Vec<u64> {
    let is_kept = |(version, encoded): &(u64, ByteBuf)| {
        // A key that has been replaced must not write the history after that.
        let before = into.read(version - 1, fleet).map_or(0, |(before, _)| before.successions);
        Change::open(encoded, *version, fleet).is_ok_and(|change| change.successions >= before)
            && into.write(*version, encoded).inspect_err(|error| tracing::warn!("{error:#}")).is_ok()
    };
    records.into_iter().filter(is_kept).map(|(version, _)| version).collect()
}
