//! Deleting replicas that are past the roster's retention.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use custos_evidence::finding::Finding;
use custos_evidence::header::SignedHeader;
use custos_evidence::note::Note;
use custos_evidence::retention::{Expiry, Retention};
use custos_evidence::{Fleet, NodeId, SignedRoster, Window};

use super::archived::Restraint;
use super::confirm_roster;
use crate::host::{Item, Segment};
use crate::machine::Then;
use crate::node::{Context, Node, Step, Work};

/// Enough for the receipts of every audit that was running when a segment ended.
const LOOK_AHEAD_BYTES: usize = 256 << 10;
const REST_AFTER_ERROR: Duration = Duration::from_secs(600);

/// What is remembered from one sweep to the next.
#[derive(Default)]
pub(super) struct Expiring {
    /// Segments in which nothing had expired, and when to look again. It is void once the retention changes.
    resting: BTreeMap<Segment, Duration>,
    retention: Retention,
}

/// How far each log that a segment has anything of has expired.
type Levels = BTreeMap<NodeId, u64>;

/// One pass over the segments that are old enough.
struct Pass<F> {
    memory: Expiring,
    roster: Arc<SignedRoster>,
    young: Window,
    rest: Duration,
    segments: VecDeque<Segment>,
    result: Result<()>,
    then: F,
}

impl Expiring {
    /// `young` runs from the end of what has expired to now. A segment that stays is left alone for `rest`.
    pub(super) fn sweep(
        mut self,
        cx: &mut Context<'_>,
        roster: Arc<SignedRoster>,
        young: Window,
        rest: Duration,
        then: impl Then<Node, (Self, Result<()>)>,
    ) -> Step {
        let retention = &roster.fleet.roster().retention;
        let is_same = self.retention == *retention;
        self.retention.clone_from(retention);
        self.resting.retain(|_, until| is_same && !cx.has_passed(*until));
        let pass = Pass { memory: self, roster, young, rest, segments: VecDeque::new(), result: Ok(()), then };
        cx.try_job(|work| work.host.replicas().closed_segments(), |cx, segments| pass.on_listed(cx, segments))
    }
}

impl<F: Then<Node, (Expiring, Result<()>)>> Pass<F> {
    fn on_listed(mut self, cx: &mut Context<'_>, segments: Result<Vec<Segment>>) -> Step {
        let mut segments = match segments {
            Ok(segments) => segments,
            Err(error) => return (self.then)(cx, (self.memory, Err(error))),
        };
        // A file's time only says where to look. One that a fast clock wrote is due with the next.
        let last_old = segments.iter().rposition(|segment| segment.last_written < self.young.since);
        segments.truncate(last_old.map_or(0, |last| last + 1));
        segments.retain(|segment| !self.memory.resting.contains_key(segment));
        if segments.is_empty() {
            return self.go_on(cx);
        }
        let roster = Arc::clone(&self.roster);
        confirm_roster(cx, &roster.fleet, move |cx, is_current| {
            if is_current {
                self.segments = segments.into();
            }
            self.go_on(cx)
        })
    }

    fn go_on(mut self, cx: &mut Context<'_>) -> Step {
        let newest = cx.state.roster.as_ref().filter(|it| it.fleet.roster().retention == self.memory.retention);
        let restraint = newest.and_then(|newest| Restraint::of(&newest.fleet, cx.state.archived.as_ref()));
        let Some((segment, restraint)) = self.segments.pop_front().zip(restraint) else {
            return (self.then)(cx, (self.memory, self.result));
        };
        let (roster, young) = (Arc::clone(&self.roster), self.young);
        cx.try_job(
            move |work| discard_expired(work, &roster.fleet, &segment, young, &restraint),
            move |cx, is_gone| {
                if !matches!(is_gone, Ok(true)) {
                    let rest = if is_gone.is_ok() { self.rest } else { self.rest.min(REST_AFTER_ERROR) };
                    self.memory.resting.insert(segment, cx.after(rest));
                }
                self.result = self.result.and(is_gone.map(drop));
                self.go_on(cx)
            },
        )
    }
}

/// Says whether the segment is gone.
fn discard_expired(
    work: &mut Work<'_>,
    fleet: &Fleet,
    segment: &Segment,
    young: Window,
    restraint: &Restraint,
) -> Result<bool> {
    let levels = raise_levels(work, fleet, segment, young, restraint)?;
    let mut has_expired = false;
    let mut has_wanted = false;
    work.host.replicas().visit(segment, &mut |item| match is_wanted(&item, &levels) {
        true => has_wanted = true,
        false => has_expired = true,
    })?;
    let is_going = has_expired || !has_wanted;
    if is_going {
        work.host.replicas().discard(segment, &mut |item| is_wanted(item, &levels))?;
    }
    Ok(is_going)
}

/// The proofs are durable before anything is deleted. A log that is under a hold gets no level.
fn raise_levels(
    work: &mut Work<'_>,
    fleet: &Fleet,
    segment: &Segment,
    young: Window,
    restraint: &Restraint,
) -> Result<Levels> {
    let replicas = work.host.replicas();
    let mut old_receipts = BTreeMap::<NodeId, Vec<Expiry>>::new();
    let mut consider = |item: Item<'_>| {
        let of_its_log = old_receipts.entry(place_of(&item).0.clone()).or_default();
        // Only its own receipts count here. What a collector has handed on deletes nothing.
        if let Item::Note(Note::Receipt { receipt, last }) = item {
            of_its_log.extend(Some(Expiry { receipt, last }).filter(|expiry| expiry.date() < young.since));
        }
    };
    replicas.visit(segment, &mut consider)?;
    replicas.notes_just_after(segment, LOOK_AHEAD_BYTES)?.into_iter().map(Item::Note).for_each(consider);

    let mut levels = Levels::new();
    for (origin, old) in old_receipts {
        if fleet.roster().retention.hold_on(&origin.name).is_some() {
            work.exercised("hold on replicas");
            continue;
        }
        // A block that two slow clocks dated must not take younger ones before it along.
        let below = replicas.first_block_dated(&origin, young)?.unwrap_or(u64::MAX);
        let signed = old.iter().map(|expiry| expiry.receipt.unchecked().time).min().unwrap_or(young.since);
        let below = below.min(restraint.first_to_keep(&origin, signed, fleet, replicas)?);
        let due = old.into_iter().filter(|expiry| expiry.last_block() < below).max_by_key(Expiry::last_block);
        let is_own = |expiry: &Expiry| expiry.receipt.unchecked().auditor.name == work.brief.me.name;
        let mut level = replicas.expiries(&origin)?.find(is_own).map_or(0, |expiry| expiry.last_block());
        if let Some(expiry) = due.filter(|expiry| expiry.last_block() > level) {
            level = expiry.last_block();
            work.keep_note(&Note::Expiry(expiry))?;
            work.exercised("expiry");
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
    let of_header = |header: &'a SignedHeader| (&header.unchecked().node, header.unchecked().number);
    match item {
        Item::Block(block) => of_header(&block.header),
        Item::Note(Note::Receipt { last, .. }) => of_header(last),
        Item::Note(Note::Finding(Finding::UncleanStart(header) | Finding::Dropped(header))) => of_header(header),
        Item::Note(Note::Lot(lot)) => (lot.origin(), lot.last_block()),
        // Evidence of misconduct is kept for good.
        Item::Note(Note::Finding(finding)) => (finding.accused(), u64::MAX),
        // It stays until a later one replaces it.
        Item::Note(Note::Expiry(expiry)) => (&expiry.last.unchecked().node, expiry.last_block() + 1),
    }
}
