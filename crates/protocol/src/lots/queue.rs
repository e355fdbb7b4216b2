//! The order in which closed lots are delivered, and the tries for those that have fallen short.

use std::time::Duration;

use anyhow::{Context as _, Result};
use custos_evidence::Span;
use custos_evidence::lot::Lot;

use super::Lots;
use super::delivery::{Parcel, Turn, deliver};
use crate::machine::Then;
use crate::node::{Context, Node, Step};

/// Deliveries at once, so that one slow holder does not hold up the lots behind its own.
const WINDOW: usize = 4;
const URGENT_BEYOND_THE_WINDOW: usize = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub(super) fn start(cx: &mut Context<'_>) {
    cx.start("delivering lots", take_next);
    cx.start("delivering lots again", |cx| await_shortfall(cx, FIRST_PAUSE));
}

impl Lots {
    fn is_set_up(&self) -> bool {
        self.are_drawn() && self.queued_under == self.beginning
    }

    fn delivery_of(&self, block: u64) -> Option<Span> {
        self.deliveries.values().map(|delivery| delivery.blocks).find(|blocks| blocks.contains(block))
    }

    /// Ends `blocks` before the first one after `needed` that is on its way, so that an urgent block is sent once.
    fn short_of_deliveries(&self, blocks: Span, needed: u64) -> Span {
        let ahead = self.deliveries.values().map(|delivery| delivery.blocks.first()).filter(|first| *first > needed);
        ahead.min().and_then(|first| Span::new(blocks.first(), blocks.last().min(first - 1))).unwrap_or(blocks)
    }

    fn ready_urgent_block(&self) -> Option<u64> {
        let has_room = self.deliveries.len() < WINDOW + URGENT_BEYOND_THE_WINDOW;
        self.urgent.range(..=self.closed_up_to).next().copied().filter(|_| has_room)
    }

    fn has_next(&self) -> bool {
        self.next <= self.closed_up_to && self.deliveries.len() < WINDOW
    }
}

/// An exchange that gives each closed lot its first try.
fn take_next(cx: &mut Context<'_>) -> Step {
    let has_work = |Node { lots, .. }: &Node| {
        lots.queued_under != lots.beginning
            || (lots.is_set_up() && (lots.has_next() || lots.ready_urgent_block().is_some()))
    };
    cx.wait_until(has_work, None, |cx, _| {
        let Node { lots, log, .. } = &mut *cx.state;
        if !lots.is_set_up() {
            return set_up(cx);
        }
        lots.next = lots.next.max(log.watermark + 1);
        let urgent = lots.ready_urgent_block().inspect(|block| _ = lots.urgent.remove(block));
        let block = urgent.unwrap_or(lots.next);
        if let Some(under_way) = lots.delivery_of(block) {
            lots.next = if urgent.is_some() { lots.next } else { under_way.last() + 1 };
            return take_next(cx);
        }
        if !(lots.next..=lots.closed_up_to).contains(&block) {
            return take_next(cx);
        }
        let (lowest, alone) = (lots.next, urgent.filter(|block| *block <= lots.alone_up_to).and_then(Span::single));
        find_parcel(cx, lowest, block, move |cx, parcel| {
            let Ok(mut parcel) = parcel else { return cx.sleep(FIRST_PAUSE * 10, take_next) };
            parcel.blocks = alone.unwrap_or_else(|| cx.state.lots.short_of_deliveries(parcel.blocks, block));
            if parcel.blocks.first() == lowest {
                cx.state.lots.next = parcel.blocks.last() + 1;
            }
            let turn = if urgent.is_some() { Turn::Urgent } else { Turn::First };
            let delivery = deliver(cx, parcel, turn);
            cx.start("a delivery", delivery);
            take_next(cx)
        })
    })
}

/// The watermark may have passed blocks first-come that are owed to drawn holders. It has, if it stands in a lot that
/// was opened before this node knew where its lots begin.
fn set_up(cx: &mut Context<'_>) -> Step {
    let (beginning, watermark) = (cx.state.lots.beginning, cx.state.log.watermark);
    let finish = move |cx: &mut Context<'_>, overdue: Option<Span>| {
        let lots = &mut cx.state.lots;
        lots.queued_under = beginning;
        lots.next = watermark + 1;
        lots.overdue = overdue;
        take_next(cx)
    };
    let Some((beginning, passed)) = beginning.and_then(|it| Some((it, Span::new(it.block, watermark)?))) else {
        return finish(cx, None);
    };
    if watermark > cx.state.lots.closed_up_to {
        return finish(cx, Some(passed));
    }
    find_parcel(cx, watermark, watermark, move |cx, parcel| {
        let Ok(parcel) = parcel else { return cx.sleep(FIRST_PAUSE * 10, take_next) };
        finish(cx, parcel.lot.filter(|lot| lot.draw().pool.seats < beginning.seats).map(|_| passed))
    })
}

/// The lowest block that has been tried, and still lacks holders.
fn first_short(Node { lots, log, .. }: &Node) -> Option<u64> {
    let stuck = Some(log.watermark + 1).filter(|block| *block < lots.next);
    let block = lots.overdue.map(Span::first).or(stuck)?;
    (lots.is_set_up() && block <= lots.closed_up_to && lots.delivery_of(block).is_none()).then_some(block)
}

/// An exchange that tries those lots again, oldest first, for as long as that brings them their holders.
fn await_shortfall(cx: &mut Context<'_>, pause: Duration) -> Step {
    let pause = if first_short(cx.state).is_some() { pause } else { FIRST_PAUSE };
    cx.wait_until(
        |node| first_short(node).is_some(),
        None,
        move |cx, _| {
            let news = cx.state.lots.news;
            cx.sleep(pause.min(FIRST_PAUSE), move |cx| {
                let rest = pause.saturating_sub(FIRST_PAUSE);
                cx.wait_until(move |node| node.lots.news != news, Some(rest), move |cx, _| try_again(cx, pause))
            })
        },
    )
}

fn try_again(cx: &mut Context<'_>, pause: Duration) -> Step {
    let Some((block, roster)) = first_short(cx.state).zip(cx.state.enrolled()) else {
        return await_shortfall(cx, FIRST_PAUSE);
    };
    let longest = roster.fleet.parameters(&cx.state.id.name).period().min(LONGEST_PAUSE);
    let longer = (pause * 2).clamp(FIRST_PAUSE, longest);
    let overdue = cx.state.lots.overdue;
    find_parcel(cx, block, block, move |cx, parcel| {
        let Ok(mut parcel) = parcel else { return await_shortfall(cx, longer) };
        parcel.blocks = overdue.and_then(|overdue| overdue.overlap(parcel.blocks)).unwrap_or(parcel.blocks);
        let last = parcel.blocks.last();
        cx.exercised(if overdue.is_some() { "overdue lot" } else { "lot tried again" });
        let delivery = deliver(cx, parcel, if overdue.is_some() { Turn::Overdue } else { Turn::Again });
        cx.call("a delivery", delivery, move |cx, has_a_holder: Result<bool>| {
            let Node { lots, log, .. } = &mut *cx.state;
            // Once one holder has told the collectors of an overdue lot, they can have it copied to the others.
            let is_done = log.watermark >= last && (overdue.is_none() || has_a_holder.unwrap_or(false));
            if !is_done {
                return await_shortfall(cx, longer);
            }
            if lots.overdue == overdue {
                lots.overdue = overdue.and_then(|overdue| Span::new(last + 1, overdue.last()));
            }
            try_again(cx, FIRST_PAUSE)
        })
    })
}

/// Up to a page of closed blocks, with `block` among them and none below `lowest`, that all have the same holders.
fn find_parcel(cx: &mut Context<'_>, lowest: u64, block: u64, then: impl Then<Node, Result<Parcel>>) -> Step {
    let page = cx.limits().page_blocks as u64;
    let first = lowest.max((block + 1).saturating_sub(page));
    let closed_up_to = cx.state.lots.closed_up_to;
    let cut = move |lot: Option<Lot>| {
        let (lot, within) = match lot.as_ref().and_then(Lot::blocks) {
            Some(blocks) if blocks.contains(block) => (lot, Span::new(first.max(blocks.first()), blocks.last())),
            // Blocks from before an upgrade have no lot, and nor have those whose lot is lost.
            later => (None, Span::new(block, later.map_or(closed_up_to, |later| later.first() - 1))),
        };
        let blocks =
            within.and_then(|it| Span::new(it.first(), it.last().min(closed_up_to).min(it.first() + page - 1)));
        Ok(Parcel { blocks: blocks.context("that block is in the open lot")?, lot })
    };
    let in_the_state = cx.state.lots.closed.iter().find(|lot| lot.last_block() >= block).cloned();
    if in_the_state.as_ref().and_then(Lot::blocks).is_some_and(|blocks| blocks.contains(block)) {
        return then(cx, cut(in_the_state));
    }
    cx.try_job(move |work| cut(work.host.log().lots(&work.brief.me, block, 1)?.pop().or(in_the_state)), then)
}
