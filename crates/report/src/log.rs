//! What the report knows about one node's log.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use custos_evidence::audit::{Head, Sighting};
use custos_evidence::finding::{Finding, Kind};
use custos_evidence::header::Flags;
use custos_evidence::{Digest, Fleet, NodeId, Span, Statement, Timestamp};
use serde::{Deserialize, Serialize};

use crate::holders::{Fate, Holders, Holding};
use crate::{AlertKind, Incident};

const RECENT_HEADERS: usize = 6;
/// Each of these holds a block, and one proves the point. The auditors keep the others.
const MAX_BAD_BLOCKS: usize = 4;
const MAX_FINDINGS_PER_KIND: usize = 128;
/// With only one, an origin could deliver each just in time, and so get twice the patience for the next block.
const CHECKPOINTS_PER_PATIENCE: u32 = 32;
const SHORTFALLS_PER_PATIENCE: u32 = 3;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Log {
    pub(crate) holders: Holders,
    pub(crate) last_audit: Option<Timestamp>,
    /// Lowest first. Each new header is checked against all of them.
    recent: Vec<Sighting>,
    evidence: BTreeMap<Incident, Finding>,
    watermark: u64,
    /// The block that the latest head was at, and the records that it said were waiting.
    pending: (u64, u64),
    /// See [`crate::Report::checked_up_to`].
    #[serde(skip)]
    pub(crate) checked: u64,
    /// The highest expired block, once the expiries have been gone through.
    #[serde(skip)]
    pub(crate) last_expired: Option<u64>,
    /// No block up to this one is short of copies.
    #[serde(skip)]
    settled: u64,
    /// No block up to this one lies in too few sites.
    #[serde(skip)]
    spread: u64,
    /// When it last lacked copies because holders had stopped cleanly.
    #[serde(skip)]
    pub(crate) holders_away_at: Option<Duration>,
    /// Those that it has not met, oldest first.
    #[serde(skip)]
    checkpoints: VecDeque<Checkpoint>,
    #[serde(skip)]
    next_shortfall: Duration,
    #[serde(skip)]
    pub(crate) second_look: SecondLook,
    /// The head at the last checkpoint that was missed.
    #[serde(skip)]
    reported_up_to: Option<u64>,
    #[serde(skip)]
    reported_twice_up_to: u64,
}

/// How the log stood at one moment. What it had then must have its copies some time later.
#[derive(Clone, Copy)]
struct Checkpoint {
    at: Duration,
    head: u64,
    watermark: u64,
}

/// At the placement of blocks that have no checkpoint: old ones, and those of a closed generation.
#[derive(Default, Clone, Copy)]
pub(crate) struct SecondLook {
    pub(crate) next: Duration,
    pub(crate) has_found_fault: bool,
}

/// What has been short of copies since `since`. Each span runs from the first such block to the last.
#[derive(Default)]
pub(crate) struct Shortfall {
    pub(crate) since: Duration,
    /// The head then.
    pub(crate) head: u64,
    /// With no holder known, though the node counted them as replicated.
    pub(crate) unaccounted: Option<Span>,
    pub(crate) too_few_copies: Option<Span>,
    pub(crate) uncommitted_records: u64,
}

/// What a log's blocks are held to.
pub(crate) struct Demand<'a> {
    pub(crate) fleet: &'a Fleet,
    pub(crate) undialable: &'a BTreeSet<NodeId>,
    pub(crate) replicas: usize,
    pub(crate) sites: usize,
    /// Under lots, the last block that has been seen with its drawn holders.
    pub(crate) placed: Option<u64>,
    /// Repair is seeing to the blocks up to this one that have any copy left.
    pub(crate) being_mended: u64,
}

impl Log {
    pub(crate) fn highest(&self) -> Option<&Sighting> {
        self.recent.last()
    }

    pub(crate) fn head(&self) -> u64 {
        self.highest().map_or(0, |highest| highest.unchecked().number)
    }

    pub(crate) fn is_stopped(&self) -> bool {
        self.highest().is_some_and(|highest| highest.unchecked().flags.has(Flags::STOP))
    }

    /// The last block that counts: where the roster has closed the log, or else its head.
    pub(crate) fn end(&self, origin: &NodeId, fleet: &Fleet) -> u64 {
        fleet.generation(origin).and_then(|generation| generation.closed).map_or(self.head(), |last| last.number)
    }

    /// No block in memory up to this one is short of copies.
    pub(crate) fn settled(&self) -> u64 {
        self.settled
    }

    /// Each block up to this one has its copies, or has been in two shortfalls. The first may come too soon to say that
    /// it is missing.
    pub(crate) fn reviewed(&self) -> u64 {
        self.settled.max(self.reported_twice_up_to)
    }

    pub(crate) fn has_had_a_head(&self) -> bool {
        self.pending.0 > 0
    }

    pub(crate) fn watermark(&self) -> u64 {
        self.watermark
    }

    pub(crate) fn evidence(&self) -> impl Iterator<Item = &Finding> {
        self.evidence.values()
    }

    pub(crate) fn hash_of(&self, number: u64) -> Option<Digest> {
        self.recent.iter().map(Sighting::unchecked).find(|header| header.number == number).map(Statement::digest)
    }

    /// Takes a verified sighting, and gives the proof if it conflicts with a recent one.
    pub(crate) fn observe(&mut self, sighting: Sighting) -> Option<Finding> {
        let header = sighting.unchecked();
        if let Some(known) = self.recent.iter_mut().find(|known| known.unchecked() == header) {
            if sighting.renews(known) {
                *known = sighting;
            }
            return None;
        }
        let rival = self.recent.iter().rfind(|known| known.unchecked().conflicts_with(header));
        let fork = rival.map(|rival| Finding::Conflict(rival.clone(), sighting.clone()));
        let place = self.recent.partition_point(|known| known.unchecked().number <= header.number);
        self.recent.insert(place, sighting);
        if self.recent.len() > RECENT_HEADERS {
            // The last header of an earlier boot is the one that a rollback would contradict, so those stay longest.
            let is_superseded = |pair: &[Sighting]| pair[0].unchecked().boot == pair[1].unchecked().boot;
            self.recent.remove(self.recent.windows(2).position(is_superseded).unwrap_or(0));
        }
        fork
    }

    pub(crate) fn take_fresh_head(&mut self, head: &Head) {
        self.watermark = head.watermark.min(head.header.number);
        self.pending = (head.header.number, head.pending);
    }

    /// Gives the blocks that it has written off.
    pub(crate) fn keep_evidence(&mut self, incident: Incident, finding: Finding) -> Option<(Span, Fate)> {
        let loss = match incident {
            Incident::Blocks(_, blocks) if matches!(finding, Finding::BadBody { .. }) => Some((blocks, Fate::Spoiled)),
            Incident::Blocks(Kind::Tampered, blocks) => Some((blocks, Fate::Tampered)),
            Incident::Blocks(Kind::Missing, blocks) => Some((blocks, Fate::Missing)),
            _ => None,
        };
        loss.into_iter().for_each(|(blocks, fate)| self.holders.write_off(blocks, fate));
        let limit = if incident.kind() == AlertKind::Tampered { MAX_BAD_BLOCKS } else { MAX_FINDINGS_PER_KIND };
        if self.evidence.keys().filter(|known| known.kind() == incident.kind()).count() < limit {
            self.evidence.entry(incident).or_insert(finding);
        }
        loss
    }

    pub(crate) fn has_forked(&self) -> bool {
        self.evidence.keys().any(|incident| incident.kind() == AlertKind::Fork)
    }

    pub(crate) fn drop_holder(&mut self, blocks: Span, holder: &NodeId) {
        self.holders.remove(blocks, holder);
        self.settled = self.settled.min(blocks.first() - 1);
        self.spread = self.spread.min(blocks.first() - 1);
    }

    /// After a change of the roster, which may have raised r or revoked a holder.
    pub(crate) fn recount(&mut self) {
        self.settled = 0;
        self.spread = 0;
    }

    /// A copy counts only if a reader could get it.
    pub(crate) fn counted_holders<'a>(
        &'a self,
        holding: &'a Holding,
        fleet: &'a Fleet,
        undialable: &'a BTreeSet<NodeId>,
    ) -> impl Iterator<Item = &'a NodeId> {
        self.holders.names(holding).filter(|holder| fleet.is_active_holder(holder) && !undialable.contains(holder))
    }

    /// The first of the blocks that the origin has given out and that lie in too few sites.
    pub(crate) fn first_in_too_few_sites(&self) -> Option<u64> {
        (self.spread < self.watermark).then_some(self.spread + 1)
    }

    /// Whether the oldest block that is short has some copies, and all of them by its origin's count.
    pub(crate) fn lacks_only_receipts(&self) -> bool {
        let oldest = Span::new(self.settled + 1, self.watermark).and_then(|rest| self.holders.within(rest).next());
        oldest.is_some_and(|(_, holding)| self.holders.names(holding).next().is_some())
    }

    /// Gives a shortfall now and then, for as long as there is one. Slow progress does not put it off.
    pub(crate) fn review(&mut self, demand: &Demand<'_>, patience: Duration, now: Duration) -> Option<Shortfall> {
        let head = self.head();
        let placed = demand.placed.map_or(head, |placed| placed.min(head));
        let first_short = self.short_ranges(self.settled, placed, demand).next().map(|(blocks, _)| blocks.first());
        self.settled = first_short.map_or(placed, |first| first - 1);
        self.spread = self.first_crowded(demand).map_or(self.watermark, |first| first - 1);
        let uncommitted_at = |at: u64| if self.pending.0 == at && head == at { self.pending.1 } else { 0 };
        let is_behind = |checkpoint: &Checkpoint| self.settled < checkpoint.head || uncommitted_at(checkpoint.head) > 0;
        self.checkpoints.retain(is_behind);
        let has_a_fresh_one =
            self.checkpoints.back().is_some_and(|it| now < it.at + patience / CHECKPOINTS_PER_PATIENCE);
        let fresh = Some(Checkpoint { at: now, head, watermark: self.watermark }).filter(is_behind);
        self.checkpoints.extend(fresh.filter(|_| !has_a_fresh_one));
        let overdue = self.checkpoints.partition_point(|checkpoint| now >= checkpoint.at + patience);
        let missed = self.checkpoints.drain(..if now < self.next_shortfall { 0 } else { overdue }).next_back()?;

        let uncommitted_records = uncommitted_at(missed.head);
        let mut shortfall =
            Shortfall { since: missed.at, head: missed.head, uncommitted_records, ..Shortfall::default() };
        let is_news = |(blocks, copies): &(Span, usize)| *copies == 0 || blocks.last() > demand.being_mended;
        for (blocks, copies) in self.short_ranges(self.settled, missed.head, demand).filter(is_news) {
            let claimed = Span::new(blocks.first(), blocks.last().min(missed.watermark)).filter(|_| copies == 0);
            let rest = Span::new(claimed.map_or(blocks.first(), |claimed| claimed.last() + 1), blocks.last());
            shortfall.unaccounted = covering(shortfall.unaccounted, claimed);
            shortfall.too_few_copies = covering(shortfall.too_few_copies, rest);
        }
        self.reported_twice_up_to = self.reported_up_to.unwrap_or(0);
        (self.next_shortfall, self.reported_up_to) = (now + patience / SHORTFALLS_PER_PATIENCE, Some(missed.head));
        Some(shortfall)
    }

    /// Whether everything that was short when a shortfall was reported has its copies now.
    pub(crate) fn has_caught_up(&self) -> bool {
        self.checkpoints.is_empty()
            || self.reported_up_to.is_some_and(|head| self.settled >= head && self.head() > head)
    }

    fn short_ranges(&self, after: u64, up_to: u64, demand: &Demand<'_>) -> impl Iterator<Item = (Span, usize)> {
        let unsettled = Span::new(after + 1, up_to).into_iter().flat_map(|rest| self.holders.within(rest));
        let counted = unsettled
            .filter(|(_, holding)| holding.written_off.is_none())
            .map(|(blocks, holding)| (blocks, self.counted_holders(holding, demand.fleet, demand.undialable).count()));
        counted.filter(|(_, copies)| *copies < demand.replicas)
    }

    /// Blocks with no copy at all are another matter.
    fn first_crowded(&self, demand: &Demand<'_>) -> Option<u64> {
        let is_crowded = |holding: &Holding| {
            let holders = self.counted_holders(holding, demand.fleet, demand.undialable);
            (1..demand.sites).contains(&demand.fleet.sites_spanned(holders.map(|holder| &holder.name)))
        };
        let rest = Span::new(self.spread + 1, self.watermark).filter(|_| demand.sites > 1)?;
        self.holders.within(rest).find(|(_, holding)| is_crowded(holding)).map(|(blocks, _)| blocks.first())
    }
}

pub(crate) fn covering(one: Option<Span>, other: Option<Span>) -> Option<Span> {
    one.into_iter().chain(other).reduce(Span::hull)
}
