//! Deleting the oldest of the node's own copy: what has expired, and what is over `own-copy`. Only replicated blocks go.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use custos_evidence::header::Flags;
use custos_evidence::{Fleet, NodeId, SignedRoster, Timestamp};
use serde_json::json;

use super::confirm_roster;
use crate::host::{Item, Segment};
use crate::machine::Then;
use crate::node::{Context, Node, Step, Work};
use crate::replication::Share;
use crate::timing;

/// What the segments that have been read hold.
#[derive(Default)]
pub(super) struct Trimming(BTreeMap<Segment, Contents>);

#[derive(Clone, Copy, Default)]
struct Contents {
    /// Of this generation.
    last_block: u64,
    /// Nothing here tells whether those have their copies, so they go by age only.
    has_earlier_generation: bool,
    date: Timestamp,
}

/// What decides which segments go.
struct Terms {
    roster: Arc<SignedRoster>,
    cutoff: Option<Timestamp>,
    own_copy: Option<Share>,
    /// The last block that has all its copies.
    replicated: u64,
}

#[derive(Default)]
struct Plan {
    segments: Vec<Segment>,
    /// Their last block.
    up_to: u64,
}

/// A trim that has been planned.
struct Trim<F> {
    memory: Trimming,
    plan: Plan,
    then: F,
}

impl Trimming {
    pub(super) fn sweep(
        mut self,
        cx: &mut Context<'_>,
        roster: Arc<SignedRoster>,
        cutoff: Option<Timestamp>,
        then: impl Then<Node, (Self, Result<()>)>,
    ) -> Step {
        let own_copy = cx.state.room.storage().own_copy;
        if cutoff.is_none() && own_copy.is_none() {
            return then(cx, (self, Ok(())));
        }
        if roster.fleet.roster().retention.hold_on(&cx.state.id.name).is_some() {
            cx.exercised("hold on the own copy");
            return then(cx, (self, Ok(())));
        }
        // On a full disk nothing can be committed, and this is what makes room.
        let log = &cx.state.log;
        let replicated = if log.trouble.is_some() { log.sealed_watermark } else { log.watermark };
        let terms = Terms { roster: Arc::clone(&roster), cutoff, own_copy, replicated };
        cx.job(
            move |work| Ok((self.plan(work, &terms), self)),
            move |cx, (plan, memory)| match plan {
                Ok(plan) if !plan.segments.is_empty() => confirm_roster(cx, &roster.fleet, |cx, is_current| {
                    let trim = Trim { memory, plan, then };
                    if is_current { trim.announce(cx) } else { trim.end(cx, Ok(())) }
                }),
                nothing => then(cx, (memory, nothing.map(drop))),
            },
        )
    }

    fn plan(&mut self, work: &Work<'_>, terms: &Terms) -> Result<Plan> {
        let log = work.host.log();
        let mut excess = match terms.own_copy {
            Some(share) => log.bytes()?.saturating_sub(share.of(log.disk()?)),
            None => 0,
        };
        let mut plan = Plan::default();
        let mut has_expired = true;
        for segment in log.closed_segments()? {
            let contents = self.contents(work, &terms.roster.fleet, segment)?;
            // In order, so that a block which a slow clock dated goes no sooner than those before it.
            has_expired &= terms.cutoff.is_some_and(|cutoff| contents.date <= cutoff);
            if contents.last_block > terms.replicated || !(has_expired || excess > 0) {
                break;
            }
            if has_expired || !contents.has_earlier_generation {
                excess = excess.saturating_sub(segment.bytes);
                plan.up_to = plan.up_to.max(contents.last_block);
                plan.segments.push(segment);
            }
        }
        Ok(plan)
    }

    fn contents(&mut self, work: &Work<'_>, fleet: &Fleet, segment: Segment) -> Result<Contents> {
        if let Some(known) = self.0.get(&segment) {
            return Ok(*known);
        }
        let mut contents = Contents::default();
        let now = work.host.wall_clock();
        work.host.log().visit(&segment, &mut |item| {
            let Item::Block(block) = item else { return };
            let header = block.header.unchecked();
            let is_current = header.node == work.brief.me;
            // The administrator's clock dated the enrolments: no block is older than its keys, and a closed log is
            // given a whole term in which to be copied.
            let keys = NodeId { generation: header.node.generation + u32::from(!is_current), ..header.node.clone() };
            let enrolled = fleet.generation(&keys).map_or(Timestamp(u64::MAX), |generation| generation.enrolled);
            contents.date = contents.date.max(header.body.latest.min(now)).max(enrolled);
            contents.last_block = contents.last_block.max(if is_current { header.number } else { 0 });
            contents.has_earlier_generation |= !is_current;
        })?;
        Ok(*self.0.entry(segment).or_insert(contents))
    }
}

impl<F: Then<Node, (Trimming, Result<()>)>> Trim<F> {
    /// The event's commit also seals the watermark. After a crash, a lower one would have the blocks declared lost.
    fn announce(self, cx: &mut Context<'_>) -> Step {
        let up_to = self.plan.up_to;
        cx.quick_job(
            move |work| work.host.record_event(&json!({"event": "trim", "up_to": up_to}), Flags::NONE),
            move |cx, recorded| match recorded {
                Ok(block) => {
                    let is_sealed = move |node: &Node| node.log.head() >= block || node.log.sealed_watermark >= up_to;
                    cx.wait_until(is_sealed, Some(timing::WORK), |cx, is_sealed| {
                        if is_sealed { self.discard(cx) } else { self.end(cx, Ok(())) }
                    })
                }
                Err(error) => self.end(cx, Err(error)),
            },
        )
    }

    fn discard(mut self, cx: &mut Context<'_>) -> Step {
        let segments = std::mem::take(&mut self.plan.segments);
        self.memory.0.retain(|segment, _| !segments.contains(segment));
        cx.exercised("trim");
        cx.try_job(
            move |work| segments.iter().try_for_each(|segment| work.host.log().discard(segment, &mut |_| false)),
            |cx, discarded| self.end(cx, discarded),
        )
    }

    fn end(self, cx: &mut Context<'_>, result: Result<()>) -> Step {
        (self.then)(cx, (self.memory, result))
    }
}
