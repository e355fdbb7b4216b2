//! Which blocks have expired, and who keeps the proof.
//!
//! A host that has been taken can backdate a block, and a colluder can sign that all up to it are past the retention.
//! So an expiry speaks only for its sender's own copies, and is refused if the collector knows the blocks to be younger.

mod retiring;
mod settling;
mod watch;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use custos_evidence::audit::{Head, Receipt};
use custos_evidence::encoding::Version;
use custos_evidence::header::Header;
use custos_evidence::retention::Expiry;
use custos_evidence::{Error, Fleet, NodeId, Span, Timestamp};
use serde::{Deserialize, Serialize};

use self::settling::Settling;
pub(crate) use self::settling::Terms;
pub use self::watch::Watches;
use crate::log::Log;
use crate::presence::Presence;
use crate::{Now, Report, SpotCheck, Task};

/// Of each log. In a large fleet nearly every node has one, and a few are enough.
const MAX_PROOFS: usize = 16;
const HANDED_ON_AT_ONCE: usize = 16;
/// They are read from heads, which take some time to come.
const LAG_OF_PEERS_CLOCKS: Duration = Duration::from_secs(30);

/// Save it before the ledger.
#[derive(Default, Serialize, Deserialize)]
pub struct Expiries {
    version: Version<1>,
    /// For each log, the nodes whose proofs reach as far as the report has let it expire, or further.
    proofs: BTreeMap<NodeId, BTreeMap<NodeId, Expiry>>,
    /// The logs in which more may be ready to expire.
    #[serde(skip)]
    changed: BTreeSet<NodeId>,
    /// The roster and the holders that all other logs were last settled with.
    #[serde(skip)]
    settled_with: Option<((u64, u64), BTreeSet<NodeId>)>,
}

impl Expiries {
    /// Some proof shows that the log's blocks up to this one are dated before the retention.
    pub(crate) fn proven(&self, origin: &NodeId) -> u64 {
        self.proofs
            .get(origin)
            .into_iter()
            .flat_map(|proofs| proofs.values())
            .map(Expiry::last_block)
            .max()
            .unwrap_or(0)
    }

    pub(crate) fn note_change(&mut self, origin: &NodeId) {
        self.changed.insert(origin.clone());
    }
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
        if !fleet.can_hold(&holder.name, &origin.name) {
            return Err(Error::Invalid("the expiry is not from an auditor of that log".into()));
        }
        self.handle_header(expiry.last.clone(), fleet, now)?;
        let watch = self.watches.of(&origin);
        if let Some(young) = watch.backdated_by(&expiry, &fleet.roster().retention) {
            if let Some(log) = self.ledger.logs.get(&origin).filter(|log| log.has_forked()) {
                // One branch's heads do not date the other's blocks, so the holder may be honest. Nothing expires on
                // its word, but its copies are gone.
                if let Some(blocks) = Span::new(log.holders.expired() + 1, expiry.last_block()) {
                    self.drop_holder(&origin, blocks, holder);
                }
                return Ok(());
            }
            // If it has deleted copies that are still to be kept, that is a loss.
            let held = self.ledger.logs.get(&origin).and_then(|log| log.holders.held_by(holder, Some(young)).next());
            self.wish_for_check(&origin, young, Some(holder), false);
            if let Some(held) = held {
                self.spot_checks.prefer(SpotCheck { holder: holder.clone(), origin, block: held.first() });
            }
            return Err(Error::Invalid(format!("the expiry dates block {young} before the log had come that far")));
        }
        watch.take_word(holder, &expiry);
        let proofs = self.expiries.proofs.entry(origin.clone()).or_default();
        if proofs.get(holder).is_none_or(|known| known.last_block() < expiry.last_block()) {
            proofs.insert(holder.clone(), expiry);
        }
        // A host that has recovered brings the notes of its earlier keys, and must not count twice.
        proofs.retain(|other, _| other.name != holder.name || other == holder);
        if proofs.len() > MAX_PROOFS.max(fleet.replicas_for(&origin.name)) {
            let lowest = proofs.iter().min_by_key(|(_, expiry)| expiry.last_block()).map(|(keeper, _)| keeper.clone());
            lowest.map(|keeper| proofs.remove(&keeper));
        }
        self.expiries.changed.insert(origin);
        Ok(())
    }

    /// Whether it is not due yet, by so little that the clock here may be at fault.
    pub(crate) fn is_nearly_due(&mut self, expiry: &Expiry, fleet: &Fleet, now: Now) -> bool {
        let time = self.latest_time(now);
        let mut is_due = |time| expiry.verify(fleet, time, &mut self.cache).is_ok();
        !is_due(time) && is_due(time.plus(LAG_OF_PEERS_CLOCKS))
    }

    /// `head` is verified, and no replay.
    pub(crate) fn watch_head(&mut self, head: &Head, fleet: &Fleet, now: Now) {
        let highest = self.ledger.logs.get(&head.header.node).map_or(head.header.number, Log::head);
        self.watches.of(&head.header.node).take_head(head, highest, &fleet.roster().retention, now.wall);
    }

    /// `header` is verified.
    pub(crate) fn watch_header(&mut self, header: &Header, fleet: &Fleet, now: Now) {
        for time in [self.earliest_time(now), self.latest_time(now)] {
            self.watches.of(&header.node).take_header(header, &fleet.roster().retention, time);
        }
    }

    /// `receipt` is verified, and from its signer.
    pub(crate) fn watch_receipt(&mut self, receipt: &Receipt, fleet: &Fleet, now: Now) {
        if Some(receipt.time) <= cutoff_in_force(&receipt.origin, fleet, self.earliest_time(now)) {
            self.watches.of(&receipt.origin).take_outdated_receipt(receipt);
            self.expiries.changed.insert(receipt.origin.clone());
        }
    }

    /// Gives orders to keep the proof, where too few of those who had it are left.
    pub(crate) fn poll_expiries(&mut self, presence: &Presence, fleet: &Fleet, now: Now) -> Vec<Task> {
        if !self.may_settle(presence) {
            return Vec::new();
        }
        let conditions = Some((fleet.revision(), &presence.counted | &presence.leaving));
        if self.expiries.settled_with != conditions {
            self.expiries.settled_with = conditions;
            self.expiries.changed.extend(self.expiries.proofs.keys().cloned());
        }
        for origin in std::mem::take(&mut self.expiries.changed) {
            self.settle(&origin, presence, fleet, now);
            self.withdraw_overtaken(&origin, fleet, now);
        }
        self.hand_on_proofs(presence, fleet)
    }

    /// Whether `node` keeps a proof of this log's expiry that too few others do.
    pub(crate) fn needs_expiry_of(&self, node: &NodeId, origin: &NodeId, presence: &Presence, fleet: &Fleet) -> bool {
        let proofs = self.expiries.proofs.get(origin).filter(|proofs| proofs.contains_key(node));
        // With no level yet, it is not known whether the proof is needed.
        self.ledger.logs.get(origin).is_some_and(|log| log.last_expired != Some(0))
            && proofs.is_some_and(|it| lacks_keepers(origin, it, presence, fleet))
    }

    /// `None` while nothing of this log may expire.
    pub(crate) fn expiry_terms(
        &mut self,
        origin: &NodeId,
        presence: &Presence,
        fleet: &Fleet,
        now: Now,
    ) -> Option<Terms> {
        let proven = Some(self.expiries.proven(origin)).filter(|proven| *proven > 0 && self.may_settle(presence))?;
        let (cutoff, own_cutoff) = self.cutoffs(origin, fleet, now);
        let watch = self.watches.of(origin).clone();
        Some(Terms { watch, copies: copies_demanded(origin, fleet), cutoff, own_cutoff, proven })
    }

    /// Until all have reported, a range may have holders whose receipts are still to come.
    fn may_settle(&self, presence: &Presence) -> bool {
        self.repairs.has_stopped_waiting()
            || presence.counted.iter().all(|node| self.fully_heard.contains_key(&node.name))
    }

    /// For the dates that nodes have signed, and for the collector's own.
    fn cutoffs(&self, origin: &NodeId, fleet: &Fleet, now: Now) -> (Option<Timestamp>, Option<Timestamp>) {
        let cutoff = |time| fleet.roster().retention.latest_cutoff(&origin.name, time);
        (cutoff(self.earliest_time(now)), cutoff(now.wall))
    }

    fn settle(&mut self, origin: &NodeId, presence: &Presence, fleet: &Fleet, now: Now) {
        let (cutoff, own_cutoff) = self.cutoffs(origin, fleet, now);
        let history = &self.ledger.history;
        let latest = self.clocks.of_peers(now.monotonic).map(|_| self.latest_time(now));
        let placed = self.placements.placed(origin, fleet).unwrap_or(Span::MAX);
        let Expiries { proofs, changed, .. } = &mut self.expiries;
        let (Some(proofs), Some(log)) = (proofs.get_mut(origin), self.ledger.logs.get_mut(origin)) else { return };
        // Just after a start, one fast clock may have been the only one known, and have let an early proof in.
        proofs.retain(|_, expiry| latest.is_none_or(|latest| expiry.is_due(fleet, latest)));
        let watch = self.watches.of(origin);
        proofs.iter().for_each(|(holder, expiry)| watch.take_word(holder, expiry));
        watch.note_replicated(history.settled(origin, log, fleet));
        let copies = copies_demanded(origin, fleet);
        let proven = proofs.values().map(Expiry::last_block).max().unwrap_or(0);
        let settled = Settling { watch, presence, copies, placed, cutoff, own_cutoff }.expire(&mut log.holders, proven);
        let level = settled.level.max(history.last_expired(origin));
        proofs.retain(|_, expiry| expiry.last_block() >= level);
        watch.forget_words_below(log.holders.expired());
        log.last_expired = Some(level);
        if Span::new(1, proven).is_some_and(|proven| history.archived(origin, proven).is_some()) {
            self.rounds.note_expiry(origin);
        }
        if settled.is_waiting {
            changed.insert(origin.clone());
        }
    }

    /// Under a hold or a longer term the others keep their copies, so the deleted ones have to be made again.
    fn withdraw_overtaken(&mut self, origin: &NodeId, fleet: &Fleet, now: Now) {
        let cutoff = cutoff_in_force(origin, fleet, self.latest_time(now));
        let Some(expired) = self.ledger.logs.get(origin).map(|log| log.holders.expired()) else { return };
        let overtaken = self.watches.of(origin).words().filter(|(_, word)| Some(word.date) > cutoff);
        for (holder, last) in Vec::from_iter(overtaken.map(|(holder, word)| (holder.clone(), word.block))) {
            let Some(blocks) = Span::new(expired + 1, last) else { continue };
            if self.withdrawn.insert((origin.clone(), holder.clone()), last) != Some(last) {
                self.drop_holder(origin, blocks, &holder);
            }
        }
    }

    fn hand_on_proofs(&mut self, presence: &Presence, fleet: &Fleet) -> Vec<Task> {
        let wanting = self.expiries.proofs.iter().filter(|(origin, proofs)| {
            self.ledger.logs.get(origin).is_some_and(|log| log.last_expired > Some(0))
                && lacks_keepers(origin, proofs, presence, fleet)
        });
        let orders = wanting.filter_map(|(origin, proofs)| {
            let expiry = proofs.values().min_by_key(|expiry| expiry.last_block())?;
            let is_free = |node: &&NodeId| {
                presence.reachable.contains(node) && node.name != origin.name && !proofs.contains_key(node)
            };
            let to = self.spot_checks.random.choice(presence.counted.iter().filter(is_free).collect::<Vec<_>>())?;
            Some(Task::HandOn(to.clone(), Box::new(expiry.clone())))
        });
        orders.take(HANDED_ON_AT_ONCE).collect()
    }

    /// A fast clock here must not make young blocks look old.
    fn earliest_time(&self, now: Now) -> Timestamp {
        self.clocks.agreed(now.wall, now.monotonic).unwrap_or(now.wall)
    }

    /// A slow clock here must not make a holder that deleted its copies on time look as if it had lost them.
    fn latest_time(&self, now: Now) -> Timestamp {
        self.clocks.of_peers(now.monotonic).map_or(now.wall, |theirs| theirs.max(now.wall))
    }
}

/// Holders may delete what is older than this today. `None` under a hold, or if blocks are kept for good.
fn cutoff_in_force(origin: &NodeId, fleet: &Fleet, now: Timestamp) -> Option<Timestamp> {
    let retention = &fleet.roster().retention;
    retention.cutoff(now).filter(|_| retention.hold_on(&origin.name).is_none())
}

fn copies_demanded(origin: &NodeId, fleet: &Fleet) -> usize {
    let is_reviewed = fleet.active(origin).is_some_and(|node| node.role.logs());
    if is_reviewed { fleet.replicas_for(&origin.name) } else { 0 }
}

fn lacks_keepers(origin: &NodeId, proofs: &BTreeMap<NodeId, Expiry>, presence: &Presence, fleet: &Fleet) -> bool {
    proofs.keys().filter(|keeper| presence.counted.contains(keeper)).count() < presence.wanted(origin, fleet)
}
