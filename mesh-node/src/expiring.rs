//! Deleting replicas that are past the roster's retention.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use custos_evidence::finding::Finding;
use custos_evidence::note::Note;
use custos_evidence::retention::Expiry;
use custos_evidence::{Fleet, NodeId, Window};
use custos_store::{Item, Segment};

use crate::housekeeping::{is_roster_current, last_written};
use crate::node::Node;

/// Enough for the receipts of every audit that was running when a segment ended.
const LOOK_AHEAD_BYTES: usize = 256 << 10;
const REST_AFTER_ERROR: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(crate) struct Expiring {
    /// Segments in which nothing had expired, and when to look again. It is void once the retention changes.
    resting: BTreeMap<Segment, Duration>,
    retention: custos_evidence::retention::Retention,
}

/// How far each log that a segment has anything of has expired.
type Levels = BTreeMap<NodeId, u64>;

impl Expiring {
    /// `young` runs from the end of what has expired to now.
    pub(crate) fn sweep(&mut self, node: &Node, fleet: &Fleet, young: Window, rest: Duration) -> Result<()> {
        let is_same = std::mem::replace(&mut self.retention, fleet.roster().retention.clone()) == self.retention;
        self.resting.retain(|_, until| is_same && node.clock() < *until);
        let mut segments = node.store.replicas.closed_segments()?;
        // A file's time only says where to look. One that a fast clock wrote is due with the next.
        segments.truncate(segments.iter().rposition(|it| last_written(it) < young.since).map_or(0, |last| last + 1));
        segments.retain(|segment| !self.resting.contains_key(segment));
        if segments.is_empty() || !is_roster_current(node, fleet.revision()) {
            return Ok(());
        }
        let mut result = Ok(());
        for segment in segments {
            if node.net.roster().is_none_or(|roster| roster.fleet.roster().retention != self.retention) {
                break;
            }
            let discarded = discard_expired(node, fleet, &segment, young);
            if !matches!(discarded, Ok(true)) {
                self.resting.insert(
                    segment,
                    node.clock().saturating_add(if discarded.is_ok() { rest } else { rest.min(REST_AFTER_ERROR) }),
                );
            }
            result = result.and(discarded.map(drop));
        }
        result
    }
}

/// Says whether the segment is gone.
fn discard_expired(node: &Node, fleet: &Fleet, segment: &Segment, young: Window) -> Result<bool> {
    let (levels, mut has_expired, mut has_wanted) = (raise_levels(node, fleet, segment, young)?, false, false);
    node.store.replicas.visit(segment, |item| match is_wanted(&item, &levels) {
        true => has_wanted = true,
        false => has_expired = true,
    })?;
    let is_going = has_expired || !has_wanted;
    if is_going {
        node.store.replicas.discard(segment, |item| is_wanted(item, &levels))?;
    }
    Ok(is_going)
}

/// The proofs are durable before anything is deleted. A log that is under a hold gets no level.
fn raise_levels(node: &Node, fleet: &Fleet, segment: &Segment, young: Window) -> Result<Levels> {
    let (replicas, mut old) = (&node.store.replicas, BTreeMap::<NodeId, Vec<Expiry>>::new());
    let mut consider = |item: Item<'_>| {
        let of_its_log = old.entry(place_of(&item).0.clone()).or_default();
        // Only its own receipts count here. What a collector has handed on deletes nothing.
        if let Item::Note(Note::Receipt { receipt, last }) = item {
            of_its_log.extend(Some(Expiry { receipt, last }).filter(|expiry| expiry.date() < young.since));
        }
    };
    replicas.visit(segment, &mut consider)?;
    replicas.notes_just_after(segment, LOOK_AHEAD_BYTES)?.into_iter().map(Item::Note).for_each(consider);
    let mut levels = Levels::new();
    for (origin, old) in old.into_iter().filter(|(origin, _)| fleet.roster().retention.hold_on(&origin.name).is_none())
    {
        // A block that two slow clocks dated must not take younger ones before it along.
        let below = replicas.first_block_dated(&origin, young)?.unwrap_or(u64::MAX);
        let due = old.into_iter().filter(|expiry| expiry.last_block() < below).max_by_key(Expiry::last_block);
        let known = replicas.expiries(&origin)?.find(|it| it.receipt.unchecked().auditor.name == node.id.name);
        let mut level = known.map_or(0, |expiry| expiry.last_block());
        if let Some(expiry) = due.filter(|expiry| expiry.last_block() > level) {
            level = expiry.last_block();
            node.keep_note(&Note::Expiry(expiry))?;
        }
        levels.insert(origin, level.min(below - 1));
    }
    Ok(levels)
}

fn is_wanted(item: &Item<'_>, levels: &Levels) -> bool {
    let (origin, last) = place_of(item);
    levels.get(origin).is_none_or(|level| last > *level)
}

/// The log that an item belongs to, and the block with which it expires.
fn place_of<'a>(item: &'a Item<'_>) -> (&'a NodeId, u64) {
    let of_header =
        |header: &'a custos_evidence::header::SignedHeader| (&header.unchecked().node, header.unchecked().number);
    match item {
        Item::Block(block) => of_header(&block.header),
        Item::Note(Note::Receipt { last, .. }) => of_header(last),
        Item::Note(Note::Finding(Finding::UncleanStart(header) | Finding::Dropped(header))) => of_header(header),
        // Evidence of misconduct is kept for good.
        Item::Note(Note::Finding(finding)) => (finding.accused(), u64::MAX),
        // It stays until a later one replaces it.
        Item::Note(Note::Expiry(expiry)) => (&expiry.last.unchecked().node, expiry.last_block() + 1),
    }
}
