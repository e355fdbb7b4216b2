//! Asking holders for blocks that they signed for, at random, so that a discarded copy does not count for long.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use custos_evidence::header::SignedHeader;
use custos_evidence::retention::Expiry;
use custos_evidence::{Fleet, NodeId, Span, Verified};

use crate::log::Log;
use crate::{Now, Report};

/// Each period checks one block for every ten nodes, within these bounds.
const CHECKS_PER_PERIOD: (usize, usize) = (2, 64);
/// Half of the checks fall on so many of a log's newest blocks, because an intruder's traces are there.
const NEWEST_BLOCKS: u64 = 64;
/// Holders refuse a collector that asks faster.
const HOLDER_REST: Duration = Duration::from_secs(1);
const REFUSALS_THAT_COUNT_AS_LOSS: u32 = 5;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SpotCheck {
    pub holder: NodeId,
    pub origin: NodeId,
    pub block: u64,
}

#[derive(Debug)]
pub enum SpotCheckResult {
    /// The block verified. This is its header.
    Good(Box<Verified<SignedHeader>>),
    /// The holder lacks these blocks, from the one asked for on, or sent something that fails.
    Absent(Span),
    /// As `Absent`, and the holder says that it has let the block expire.
    Expired(Span, Box<Expiry>),
    /// The holder was reached and would not say.
    Refused,
    Unreachable,
}

pub(crate) struct SpotChecks {
    pub(crate) random: fastrand::Rng,
    next_round: Duration,
    /// At most one for each holder, to go before the random ones.
    preferred: BTreeMap<NodeId, SpotCheck>,
    /// Blocks to ask for as fast as their holder allows, because it has lost others.
    suspected: BTreeMap<NodeId, BTreeSet<(NodeId, u64)>>,
    holders: BTreeMap<NodeId, Standing>,
}

#[derive(Default)]
pub(crate) struct Standing {
    is_being_checked: bool,
    rests_until: Duration,
    refusals: u32,
    pub(crate) passed: u64,
    pub(crate) not_passed: u64,
}

impl SpotChecks {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            next_round: Duration::ZERO,
            preferred: BTreeMap::new(),
            suspected: BTreeMap::new(),
            holders: BTreeMap::new(),
        }
    }

    pub(crate) fn prefer(&mut self, check: SpotCheck) {
        self.preferred.insert(check.holder.clone(), check);
    }

    /// A copy that history has given.
    pub(crate) fn add_sample(&mut self, check: SpotCheck, is_suspected: bool) {
        if is_suspected {
            self.suspected.entry(check.holder).or_default().insert((check.origin, check.block));
        } else {
            self.preferred.entry(check.holder.clone()).or_insert(check);
        }
    }

    pub(crate) fn queued_logs(&self) -> impl Iterator<Item = &NodeId> {
        self.suspected.values().flatten().map(|(origin, _)| origin).chain(self.preferred.values().map(|it| &it.origin))
    }

    pub(crate) fn standing(&self, holder: &NodeId) -> Option<&Standing> {
        self.holders.get(holder)
    }

    /// Also gives the blocks that were drawn and are on disk.
    fn poll(
        &mut self,
        logs: &BTreeMap<NodeId, Log>,
        fleet: &Fleet,
        now: Duration,
    ) -> (Vec<SpotCheck>, Vec<(NodeId, Span)>) {
        self.suspected.retain(|holder, blocks| {
            let is_claimed = |(origin, block): &(NodeId, u64)| {
                logs.get(origin).is_some_and(|log| {
                    is_archived(log, *block) || log.holders.held_by(holder, Span::single(*block)).next().is_some()
                })
            };
            if let (Entry::Vacant(place), true) = (self.preferred.entry(holder.clone()), fleet.active(holder).is_some())
            {
                let next = std::iter::from_fn(|| blocks.pop_first()).find(is_claimed);
                next.map(|(origin, block)| place.insert(SpotCheck { holder: holder.clone(), origin, block }));
            }
            !blocks.is_empty() && fleet.active(holder).is_some()
        });
        self.preferred.retain(|holder, _| fleet.active(holder).is_some());
        let mut wanted = 0;
        if now >= self.next_round {
            self.next_round = now + fleet.roster().parameters.period();
            wanted = (logs.len() / 10).clamp(CHECKS_PER_PERIOD.0, CHECKS_PER_PERIOD.1);
        }
        let logs: Vec<(&NodeId, &Log)> = logs.iter().collect();
        let mut archived = Vec::new();
        let drawn = Vec::from_iter((0..wanted).filter_map(|_| draw(&logs, fleet, &mut self.random, &mut archived)));
        let mut begins = |check: &SpotCheck| {
            let standing = self.holders.entry(check.holder.clone()).or_default();
            fleet.active(&check.holder).is_some()
                && now >= standing.rests_until
                && !std::mem::replace(&mut standing.is_being_checked, true)
        };
        let mut checks: Vec<SpotCheck> =
            self.preferred.extract_if(.., |_, check| begins(check)).map(|(_, check)| check).collect();
        checks.extend(drawn.into_iter().filter(begins));
        (checks, archived)
    }
}

/// Only history knows who holds such a block. It was asked before the check began.
fn is_archived(log: &Log, block: u64) -> bool {
    (log.holders.expired() + 1..log.holders.first_in_memory()).contains(&block)
}

fn draw(
    logs: &[(&NodeId, &Log)],
    fleet: &Fleet,
    random: &mut fastrand::Rng,
    archived: &mut Vec<(NodeId, Span)>,
) -> Option<SpotCheck> {
    let (origin, log) = random.choice(logs)?;
    // Below the highest expired block only some are left, so most draws leave that stretch out.
    let expired = log.last_expired.filter(|_| random.u8(..4) > 0).unwrap_or(0).max(log.holders.expired());
    let all = Span::new(expired + 1, log.end(origin, fleet))?;
    let newest = if random.bool() { 0 } else { all.last().saturating_sub(NEWEST_BLOCKS) + 1 };
    let lowest = all.first().max(newest);
    let from_there = Span::new(random.u64(lowest..=all.last()), all.last())?;
    if is_archived(log, from_there.first()) {
        archived.push(((*origin).clone(), from_there));
        return None;
    }
    let (blocks, holding) = log.holders.within(from_there).find(|(_, holding)| !holding.is_expired())?;
    let block = blocks.first();
    let holder =
        random.choice(log.holders.names(holding).filter(|it| fleet.is_active_holder(it)).collect::<Vec<_>>())?;
    Some(SpotCheck { holder: holder.clone(), origin: (*origin).clone(), block })
}

impl Report {
    pub(crate) fn poll_spot_checks(&mut self, fleet: &Fleet, now: Duration) -> Vec<SpotCheck> {
        let (checks, archived) = self.spot_checks.poll(&self.ledger.logs, fleet, now);
        archived.into_iter().for_each(|(origin, blocks)| self.wish_for_check(&origin, blocks, None, false));
        checks
    }

    pub fn handle_spot_check(&mut self, check: SpotCheck, result: SpotCheckResult, fleet: &Fleet, now: Now) {
        let result = match result {
            SpotCheckResult::Expired(lack, expiry) => {
                let covers = expiry.last.unchecked().node == check.origin && expiry.last_block() >= check.block;
                let is_nearly_due = self.is_nearly_due(&expiry, fleet, now);
                let is_excused = covers && self.take_expiry(&check.holder, *expiry, fleet, now).is_ok();
                // Just after a start, nothing would show that it is the clock here that is slow.
                let is_too_soon_to_tell = covers && (is_nearly_due || self.clocks.of_peers(now.monotonic).is_none());
                (!is_excused && !is_too_soon_to_tell).then_some(SpotCheckResult::Absent(lack))
            }
            result => Some(result),
        };
        let standing = self.spot_checks.holders.entry(check.holder.clone()).or_default();
        (standing.is_being_checked, standing.rests_until) = (false, now.monotonic + HOLDER_REST);
        let Some(result) = result else { return };
        if let SpotCheckResult::Good(header) = result {
            (standing.passed, standing.refusals) = (standing.passed + 1, 0);
            let _ = self.observe((*header).into(), fleet, now);
            return;
        }
        standing.not_passed += 1;
        standing.refusals += u32::from(matches!(result, SpotCheckResult::Refused));
        let (last, what) = match result {
            SpotCheckResult::Absent(blocks) => (blocks.last(), "no longer has"),
            SpotCheckResult::Refused if standing.refusals >= REFUSALS_THAT_COUNT_AS_LOSS => {
                (check.block, "keeps refusing to show")
            }
            SpotCheckResult::Refused => return self.spot_checks.prefer(check),
            _ => return,
        };
        let SpotCheck { holder, origin, block } = check;
        let Some(log) = self.ledger.logs.get(&origin) else { return };
        let Some(lacked) = Span::new(block, last.min(log.head())) else { return };
        // It may have signed for more since it answered. Such a claim is dropped wrongly, which only costs one more copy.
        let on_disk =
            self.ledger.history.archived(&origin, lacked).filter(|_| self.ledger.history.may_have(&origin, &holder));
        let claimed = Vec::from_iter(on_disk.into_iter().chain(log.holders.held_by(&holder, Some(lacked))));
        let Some(lost) = claimed.iter().copied().reduce(Span::hull).filter(|lost| lost.first() == block) else {
            return;
        };
        let head = log.head();
        self.drop_holder(&origin, lost, &holder);
        let lost = if on_disk.is_some() && claimed.len() == 1 { Span::single(block).unwrap_or(lost) } else { lost };
        let detail = format!("it {what} its copy of block {lost} of {origin}, which it signed for");
        self.alerts.raise_replica_lost(&holder, detail, now.wall);
        self.suspect(&holder, &origin, Span::new(block + 1, head), fleet);
    }

    /// A holder seldom loses one block only, so its oldest and its newest block of every log are checked next. Those may
    /// have been repaired already, so its first block `after` this loss is too.
    fn suspect(&mut self, holder: &NodeId, origin: &NodeId, after: Option<Span>, fleet: &Fleet) {
        let suspected = self.spot_checks.suspected.entry(holder.clone()).or_default();
        let is_new = suspected.is_empty();
        self.ledger.hosts.tour.suspect(holder);
        let next = self.ledger.logs.get(origin).and_then(|log| log.holders.held_by(holder, after).next());
        suspected.extend(next.map(|run| (origin.clone(), run.first())));
        let mut wishes = Vec::from_iter(after.map(|after| (origin.clone(), after, false)));
        for (origin, log) in self.ledger.logs.iter().filter(|(other, _)| is_new || *other == origin) {
            let all = Span::new(1, log.end(origin, fleet));
            let mut runs = log.holders.held_by(holder, all);
            let ends = runs.next().map(|oldest| [oldest.first(), runs.last().unwrap_or(oldest).first()]);
            suspected.extend(ends.into_iter().flatten().map(|block| (origin.clone(), block)));
            wishes.extend(
                all.into_iter().flat_map(|all| [false, true].map(|is_newest| (origin.clone(), all, is_newest))),
            );
        }
        for (origin, blocks, is_newest_first) in wishes {
            self.wish_for_check(&origin, blocks, Some(holder), is_newest_first);
        }
    }
}
