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
use crate::lots::{MAX_LOTS_PER_REPLY, keep_lots};
use crate::machine::{Budget, Next, Peer};
use crate::node::{Context, Step, Work};
use crate::timing;
use crate::wire::{Denial, Page, Request};

/// No page is begun after this long. The collector orders the rest anew.
const REPAIR_BOUND: Duration = Duration::from_secs(20);
/// Their notes must fit in one message.
const MAX_PAGES: usize = 64;

type Order = Arc<Verified<Signed<RepairOrder>>>;

pub(crate) fn obey(cx: &mut Context<'_>, order: Verified<Signed<RepairOrder>>, roster: Arc<SignedRoster>) -> Step {
    if !(cx.state.lifecycle.takes_replicas() && cx.try_acquire(Budget::Repairs)) {
        return cx.deny(Denial::Busy);
    }
    cx.reply(&());
    let runs = order.repair.runs.iter().copied().collect();
    let repair = Repair { order: Arc::new(order), roster, runs, bound: cx.after(REPAIR_BOUND), notes: Vec::new() };
    cx.flush(|cx| repair.go_on(cx))
}

/// The exchange with the collector. It has one page copied after another, and then sends their receipts.
struct Repair {
    order: Order,
    roster: Arc<SignedRoster>,
    /// What is still to be copied.
    runs: VecDeque<Span>,
    bound: Duration,
    notes: Vec<Note>,
}

impl Repair {
    fn go_on(mut self, cx: &mut Context<'_>) -> Step {
        let may_go_on = !cx.has_passed(self.bound) && self.notes.len() < MAX_PAGES;
        let Some(wanted) = self.runs.pop_front().filter(|_| may_go_on) else {
            cx.send(&self.notes);
            return cx.finish(timing::WORK, |_| Next::end());
        };
        let copy = Copy {
            order: Arc::clone(&self.order),
            roster: Arc::clone(&self.roster),
            wanted,
            chain: Chain::beginning_at(wanted.first()),
            intake: Intake::default(),
            cache: ChainCache::default(),
        };
        cx.call("copying a page", |cx| Box::new(copy).begin(cx), move |cx, copied| self.on_page(cx, wanted, copied))
    }

    fn on_page(mut self, cx: &mut Context<'_>, wanted: Span, copied: Result<Copied>) -> Step {
        // After a failure, the rest of that run is left for the collector to order anew.
        if let Ok(Copied { up_to, receipt }) = copied {
            self.notes.extend(receipt);
            if let Some(rest) = Span::new(up_to.saturating_add(1), wanted.last()) {
                self.runs.push_front(rest);
            }
        }
        self.go_on(cx)
    }
}

/// The exchange with the old holder. It verifies and stores the beginning of `wanted`.
struct Copy {
    order: Order,
    roster: Arc<SignedRoster>,
    wanted: Span,
    chain: Chain,
    intake: Intake,
    cache: ChainCache,
}

struct Copied {
    /// The last block that is copied or skipped.
    up_to: u64,
    receipt: Option<Note>,
}

impl Copy {
    fn begin(self: Box<Self>, cx: &mut Context<'_>) -> Step {
        let origin = self.order.repair.origin.clone();
        cx.job(
            move |work| work.has_room_for(&origin),
            |cx, has_room| {
                ensure!(has_room, "there is no room for them");
                let is_by_lot = self.roster.fleet.lots_begin(&self.order.repair.origin).is_some();
                if is_by_lot { self.ask_for_lots(cx) } else { self.ask_for_page(cx) }
            },
        )
    }

    fn source(&self) -> Result<Peer> {
        Ok(self.roster.fleet.active(&self.order.repair.from).context("it has left the roster")?.into())
    }

    /// The lots have to outlast their first holders, or a collector that has lost its report would find holes.
    fn ask_for_lots(mut self: Box<Self>, cx: &mut Context<'_>) -> Step {
        let request = Request::Lots { order: self.order.signed().clone(), from: self.wanted.first() };
        cx.ask(self.source()?, request, timing::WORK, |cx, lots: Result<Vec<Lot>, _>| {
            // The blocks are worth having even from a source that gives no lots, or bad ones.
            let mut lots = lots.unwrap_or_default();
            lots.truncate(MAX_LOTS_PER_REPLY);
            if let Some(last) = lots.get(MAX_LOTS_PER_REPLY - 1).map(Lot::last_block) {
                self.wanted = Span::new(self.wanted.first(), last.min(self.wanted.last())).unwrap_or(self.wanted);
            }
            let keep = move |work: &mut Work<'_>| {
                let _ = keep_lots(work, &self.order.repair.origin, self.wanted, lots, &mut self.cache);
                Ok(self)
            };
            cx.job(keep, |cx, copy| copy.ask_for_page(cx))
        })
    }

    fn ask_for_page(self: Box<Self>, cx: &mut Context<'_>) -> Step {
        let request = Request::Copy { order: self.order.signed().clone(), blocks: self.wanted };
        cx.ask(self.source()?, request, timing::WORK, |cx, page| self.on_page(cx, &page?))
    }

    fn on_page(self: Box<Self>, cx: &mut Context<'_>, page: &Page) -> Step {
        if page.count == 0 {
            // Blocks that are gone must not keep those behind them from being copied.
            let up_to = page.lack_from(self.wanted.first()).map_or(self.wanted.first(), Span::last);
            return Next::end_with(Copied { up_to, receipt: None });
        }
        let count = u64::from(page.count).min(MAX_PAGE_BLOCKS as u64).min(self.wanted.count());
        self.take_blocks(cx, count)
    }

    fn take_blocks(mut self: Box<Self>, cx: &mut Context<'_>, left: u64) -> Step {
        if left == 0 {
            return cx.job(move |work| self.sign(work), |_, copied| Next::end_with(copied));
        }
        cx.receive_large(MAX_BLOCK_BYTES, move |cx, bytes| {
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

    fn sign(&self, work: &mut Work<'_>) -> Result<Copied> {
        Ok(match self.intake.sign_for(work, &self.chain, None)? {
            Some((receipt, last)) => {
                work.exercised("repair");
                Copied { up_to: self.chain.next_number() - 1, receipt: Some(Note::Receipt { receipt, last }) }
            }
            // Nor must one bad block.
            None => Copied { up_to: self.wanted.first(), receipt: None },
        })
    }
}
