//! This node as the new holder in a repair.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use custos_evidence::audit::MAX_PAGE_BLOCKS;
use custos_evidence::block::MAX_BLOCK_BYTES;
use custos_evidence::block_key::ChainCache;
use custos_evidence::lot::Lot;
use custos_evidence::note::Note;
use custos_evidence::repair::RepairOrder;
use custos_evidence::stored::IntactBlock;
use custos_evidence::{Signed, SignedRoster, Span, Verified};

use super::{Chain, Intake};
use crate::lots::{MAX_LOTS_PER_REPLY, new_lots};
use crate::machine::{Budget, Next, Peer};
use crate::node::{Context, Step, Work};
use crate::timing;
use crate::wire::{Denial, Page, Request};

/// No page is begun after this long. The collector orders the rest anew.
const REPAIR_BOUND: Duration = Duration::from_secs(20);
/// The collector takes a repair that has not ended after two minutes for a failure.
const LONGEST_REPAIR: Duration = Duration::from_secs(90);
/// Their notes must fit in one message.
const MAX_PAGES: usize = 64;
const MAX_LOTS: usize = 4 * MAX_LOTS_PER_REPLY;

type Order = Arc<Verified<Signed<RepairOrder>>>;

pub(crate) fn obey(cx: &mut Context<'_>, order: Verified<Signed<RepairOrder>>, roster: Arc<SignedRoster>) -> Step {
    if !(cx.state.lifecycle.takes_replicas() && cx.try_acquire(Budget::Repairs)) {
        return cx.deny(Denial::Busy);
    }
    cx.reply(&());
    let is_by_lot = roster.fleet.lots_begin(&order.repair.origin).is_some();
    let repair = Repair {
        runs: order.repair.runs.iter().copied().collect(),
        order: Arc::new(order),
        roster,
        began: cx.now.monotonic,
        ends_at: cx.now.monotonic,
        cache: ChainCache::default(),
        lots: Vec::new(),
        lots_up_to: if is_by_lot { 0 } else { Span::MAX },
        pages: Vec::new(),
    };
    cx.flush(|cx| repair.go_on(cx))
}

/// The exchange with the collector. It has one page copied after another, then syncs once and signs for them all.
struct Repair {
    order: Order,
    roster: Arc<SignedRoster>,
    /// What is still to be copied.
    runs: VecDeque<Span>,
    began: Duration,
    /// It keeps its place until its last page is paid for, so that the next order comes no sooner.
    ends_at: Duration,
    cache: ChainCache,
    /// They have to outlast their first holders, or a collector that has lost its report would find holes.
    lots: Vec<Lot>,
    /// The source has given all that it has up to this block.
    lots_up_to: u64,
    pages: Vec<Copy>,
}

impl Repair {
    fn go_on(mut self, cx: &mut Context<'_>) -> Step {
        // The order may be for new blocks, so its first page does not wait for the pages of others.
        let is_first = self.runs.front() == self.order.repair.runs.first();
        let turn = if is_first { self.began } else { cx.state.next_repair_page };
        let is_in_time = is_first || turn.max(cx.now.monotonic) < self.began + REPAIR_BOUND;
        let may_go_on = is_in_time && self.pages.len() < MAX_PAGES;
        let Some(&run) = self.runs.front().filter(|_| may_go_on) else { return self.conclude(cx) };
        if !cx.has_passed(turn) {
            return cx.sleep(turn - cx.now.monotonic, |cx| self.go_on(cx));
        }
        let Some(wanted) = Span::new(run.first(), run.last().min(self.lots_up_to)) else {
            return if self.lots.len() < MAX_LOTS { self.fetch_lots(cx, run.first()) } else { self.conclude(cx) };
        };
        let copy = Copy {
            order: Arc::clone(&self.order),
            roster: Arc::clone(&self.roster),
            wanted,
            chain: Chain::beginning_at(wanted.first()),
            intake: Intake::default(),
            cache: self.cache.clone(),
            bytes: 0,
            // Blocks that are gone or bad must not keep those behind them from being copied.
            skips_up_to: wanted.first(),
        };
        self.runs.pop_front();
        cx.call("copying a page", |cx| Box::new(copy).begin(cx), move |cx, copied| self.on_page(cx, run, copied))
    }

    fn fetch_lots(mut self, cx: &mut Context<'_>, from: u64) -> Step {
        let (peer, request) =
            (source(&self.order, &self.roster)?, Request::Lots { order: self.order.signed().clone(), from });
        let ask = |cx: &mut Context<'_>| {
            cx.ask(peer, request, timing::WORK, |_, lots: Result<Vec<Lot>, _>| Next::end_with(lots?))
        };
        cx.call("copying lots", ask, move |cx, lots: Result<Vec<Lot>>| {
            // The blocks are worth having even from a source that gives no lots, or bad ones.
            let mut lots = lots.unwrap_or_default();
            lots.truncate(MAX_LOTS_PER_REPLY);
            let last_of_a_full_reply = lots.get(MAX_LOTS_PER_REPLY - 1).map(Lot::last_block);
            self.lots_up_to = last_of_a_full_reply.filter(|last| *last >= from).unwrap_or(Span::MAX);
            self.lots.extend(lots);
            self.go_on(cx)
        })
    }

    fn on_page(mut self, cx: &mut Context<'_>, run: Span, copied: Result<Box<Copy>>) -> Step {
        // After a failure, the rest of that run is left for the collector to order anew.
        if let Ok(mut copy) = copied {
            self.ends_at = pay_for(cx, copy.bytes).min(self.began + LONGEST_REPAIR);
            self.cache = std::mem::take(&mut copy.cache);
            let next = copy.chain.next_number().max(copy.skips_up_to.saturating_add(1));
            Span::new(next, run.last()).into_iter().for_each(|rest| self.runs.push_front(rest));
            self.pages.extend(copy.chain.held().is_some().then_some(*copy));
        }
        self.go_on(cx)
    }

    fn conclude(self, cx: &mut Context<'_>) -> Step {
        let ends_at = self.ends_at;
        cx.try_job(
            |work| self.sign(work),
            move |cx, receipts| {
                cx.sleep(ends_at.saturating_sub(cx.now.monotonic), |cx| {
                    cx.send(&receipts.unwrap_or_default());
                    cx.finish(timing::WORK, |_| Next::end())
                })
            },
        )
    }

    /// Gives one receipt for each page.
    fn sign(mut self, work: &mut Work<'_>) -> Result<Vec<Note>> {
        let Some(first) = self.pages.first() else { return Ok(Vec::new()) };
        first.intake.sync(work)?;
        let copied = Vec::from_iter(self.pages.iter().filter_map(|page| Some(page.chain.held()?.blocks)));
        let origin = &self.order.repair.origin;
        let mut notes = new_lots(work, origin, &copied, self.lots, &mut self.cache).unwrap_or_default();
        let mut receipts = Vec::new();
        for page in &self.pages {
            notes.extend(page.intake.sign_synced(work, &page.chain, None)?);
            receipts.extend(notes.last().cloned());
            work.exercised("repair");
        }
        work.keep_notes(&notes).map(|()| receipts)
    }
}

/// All of a node's repairs together keep to its `repair-rate`. Gives when these bytes are paid for: by all of them, or by
/// their own order's share of the rate, whichever is sooner.
fn pay_for(cx: &mut Context<'_>, bytes: usize) -> Duration {
    let now = cx.now.monotonic;
    let Some(rate) = cx.state.room.storage().repair_rate else { return now };
    let price = Duration::from_secs_f64(bytes as f64 / rate.get() as f64);
    cx.state.next_repair_page = (cx.state.next_repair_page.max(now) + price).min(now + LONGEST_REPAIR);
    cx.state.next_repair_page.min(now + price * cx.limits().repairs as u32)
}

fn source(order: &Order, roster: &SignedRoster) -> Result<Peer> {
    Ok(roster.fleet.active(&order.repair.from).context("it has left the roster")?.into())
}

/// The exchange with the old holder. It verifies and stores the beginning of `wanted`, and ends with itself.
struct Copy {
    order: Order,
    roster: Arc<SignedRoster>,
    wanted: Span,
    chain: Chain,
    intake: Intake,
    cache: ChainCache,
    bytes: usize,
    /// The next page begins after this block, even if this one has brought nothing.
    skips_up_to: u64,
}

impl Copy {
    fn begin(self: Box<Self>, cx: &mut Context<'_>) -> Step {
        let origin = self.order.repair.origin.clone();
        cx.job(
            move |work| work.has_room_for(&origin),
            |cx, has_room| {
                ensure!(has_room, "there is no room for them");
                let request = Request::Copy { order: self.order.signed().clone(), blocks: self.wanted };
                cx.ask(source(&self.order, &self.roster)?, request, timing::WORK, |cx, page| self.on_page(cx, &page?))
            },
        )
    }

    fn on_page(mut self: Box<Self>, cx: &mut Context<'_>, page: &Page) -> Step {
        if let Some(lack) = page.lack_from(self.wanted.first()).filter(|_| page.count == 0) {
            self.skips_up_to = lack.last();
        }
        let count = u64::from(page.count).min(MAX_PAGE_BLOCKS as u64).min(self.wanted.count());
        self.take_blocks(cx, count)
    }

    fn take_blocks(mut self: Box<Self>, cx: &mut Context<'_>, left: u64) -> Step {
        if left == 0 {
            return Next::end_with(self);
        }
        cx.receive_large(MAX_BLOCK_BYTES, move |cx, bytes| {
            self.bytes += bytes.len();
            cx.job(
                move |work| Ok((self.take_block(work, &bytes)?, self)),
                move |cx, (is_taken, copy)| {
                    cx.release_frame();
                    copy.take_blocks(cx, if is_taken { left - 1 } else { 0 })
                },
            )
        })
    }

    /// A bad block, one of another kind or branch, or a lack of room ends the page.
    fn take_block(&mut self, work: &mut Work<'_>, bytes: &[u8]) -> Result<bool> {
        let (origin, number) = (&self.order.repair.origin, self.chain.next_number());
        let Ok(block) = IntactBlock::verify(bytes, origin, number, &self.roster.fleet, &mut self.cache) else {
            return Ok(false);
        };
        if !work.has_room_for(origin)? || !self.chain.is_of_a_kind_with(&block) || self.chain.extend(&block).is_err() {
            return Ok(false);
        }
        self.intake.keep(work, &block).map(|()| true)
    }
}
