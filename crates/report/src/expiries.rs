//! Which blocks have expired, and who keeps the proof.
//!
//! One holder's word is not enough, or it could help an origin to hide young blocks behind a backdated one. It takes r
//! holders, as it would to destroy the blocks, or else all that are left.

use std::collections::BTreeMap;

use custos_evidence::encoding::Version;
use custos_evidence::retention::Expiry;
use custos_evidence::{Error, Fleet, NodeId, Span, Timestamp};
use serde::{Deserialize, Serialize};

use crate::log::Log;
use crate::repairs::Presence;
use crate::{Action, Now, Report};

const HANDED_ON_AT_ONCE: usize = 16;

/// For each log, the holders whose expiries reach as far as the report's, or further. Save it before the ledger.
#[derive(Default, Serialize, Deserialize)]
pub struct Expiries {
    version: Version,
    claims: BTreeMap<NodeId, BTreeMap<NodeId, Expiry>>,
}

impl Report {
    pub(crate) fn take_expiry(
        &mut self,
        holder: &NodeId,
        expiry: Expiry,
        fleet: &Fleet,
        now: Now,
    ) -> Result<(), Error> {
        let origin = expiry.verify(fleet, self.latest_time(now), &mut self.cache)?.origin.clone();
        if origin.name == holder.name || !fleet.node(&holder.name).is_some_and(|node| node.role.audits()) {
            return Err(Error::Invalid("the expiry is not from an auditor of that log".into()));
        }
        self.handle_header(expiry.last.clone(), fleet, now)?;
        let (log, claims) = (
            self.ledger.logs.entry(origin.clone()).or_default(),
            self.expiries.claims.entry(origin.clone()).or_default(),
        );
        if claims.get(holder).is_none_or(|known| known.last_block() < expiry.last_block()) {
            claims.insert(holder.clone(), expiry);
        }
        // A host that has recovered brings the notes of its earlier keys, and must not count twice.
        claims.retain(|other, _| other.name != holder.name || other == holder);
        let mut levels: Vec<u64> = claims.values().map(Expiry::last_block).collect();
        levels.sort_unstable();
        settle(log, claims, levels.into_iter().nth_back(fleet.replicas_for(&origin.name).max(1) - 1));
        Ok(())
    }

    /// Gives orders to keep the proof, where too few of those who had it are left.
    pub(crate) fn poll_expiries(&mut self, presence: &Presence, fleet: &Fleet, now: Now) -> Vec<Action> {
        let retention = &fleet.roster().retention;
        let (cutoff, mut actions) = (retention.cutoff(self.latest_time(now)), Vec::new());
        let has_heard_all = presence.counted.iter().all(|node| self.fully_heard.contains_key(&node.name));
        for (origin, claims) in &mut self.expiries.claims {
            let Some(log) = self.ledger.logs.get_mut(origin) else { continue };
            settle(log, claims, has_heard_all.then(|| unopposed(log, claims, presence)).flatten());
            // Under a hold or a longer term the others keep their copies, so the deleted ones have to be made again.
            let is_overtaken =
                |expiry: &Expiry| retention.hold_on(&origin.name).is_some() || Some(expiry.date()) > cutoff;
            for (holder, expiry) in claims.iter().filter(|(_, expiry)| is_overtaken(expiry)) {
                let Some(blocks) = Span::new(log.holders.expired() + 1, expiry.last_block()) else { continue };
                if self.withdrawn.insert((origin.clone(), holder.clone()), blocks.last()) != Some(blocks.last()) {
                    log.drop_holder(blocks, holder);
                    self.repairs.look_again(origin, blocks.first());
                }
            }
            let proof = claims.values().find(|expiry| expiry.last_block() == log.holders.expired());
            if let Some(expiry) = proof.filter(|_| {
                has_heard_all && actions.len() < HANDED_ON_AT_ONCE && lacks_keepers(origin, claims, presence, fleet)
            }) {
                let is_free = |node: &&NodeId| {
                    presence.reachable.contains(node) && node.name != origin.name && !claims.contains_key(node)
                };
                let to = self.spot_checks.random.choice(presence.counted.iter().filter(is_free).collect::<Vec<_>>());
                actions.extend(to.map(|to| Action::HandOn(to.clone(), Box::new(expiry.clone()))));
            }
        }
        actions
    }

    /// Whether `node` keeps a proof of this log's expiry that too few others do.
    pub(crate) fn needs_expiry_of(&self, node: &NodeId, origin: &NodeId, presence: &Presence, fleet: &Fleet) -> bool {
        let claims = self.expiries.claims.get(origin).filter(|claims| claims.contains_key(node));
        claims.is_some_and(|claims| {
            self.ledger.logs.get(origin).is_some_and(|log| log.holders.expired() > 0)
                && lacks_keepers(origin, claims, presence, fleet)
        })
    }

    /// A slow clock here must not make a holder that deleted its copies on time look as if it had lost them.
    fn latest_time(&self, now: Now) -> Timestamp {
        self.clocks.of_peers(now.monotonic).map_or(now.wall, |theirs| theirs.max(now.wall))
    }
}

fn settle(log: &mut Log, claims: &mut BTreeMap<NodeId, Expiry>, level: Option<u64>) {
    level.filter(|level| *level > log.holders.expired()).into_iter().for_each(|level| log.holders.expire(level));
    claims.retain(|_, expiry| expiry.last_block() >= log.holders.expired());
}

/// The highest claim below which no holder that still counts has a block that it has not let expire.
fn unopposed(log: &Log, claims: &BTreeMap<NodeId, Expiry>, presence: &Presence) -> Option<u64> {
    let levels = || claims.values().map(Expiry::last_block);
    let first_kept =
        log.holders.within(Span::new(log.holders.expired() + 1, levels().max()?)?).find_map(|(blocks, holding)| {
            let holders = log
                .holders
                .names(holding)
                .filter(|holder| presence.counted.contains(holder) || presence.leaving.contains(holder));
            let lowest = holders.map(|holder| claims.get(holder).map_or(0, Expiry::last_block)).min()?;
            (lowest < blocks.last()).then(|| blocks.first().max(lowest + 1))
        });
    levels().filter(|level| first_kept.is_none_or(|kept| *level < kept)).max()
}

fn lacks_keepers(origin: &NodeId, claims: &BTreeMap<NodeId, Expiry>, presence: &Presence, fleet: &Fleet) -> bool {
    claims.keys().filter(|keeper| presence.counted.contains(keeper)).count() < presence.wanted(origin, fleet)
}
