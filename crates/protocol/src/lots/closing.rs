//! When the open lot is closed, and where closed ones are kept until they are delivered.

use std::time::Duration;

use anyhow::Result;
use custos_enclave::{ClosedLots, MAX_CLOSED_LOTS};
use custos_evidence::header::Flags;
use custos_evidence::note::Note;

use super::queue;
use crate::machine::Limits;
use crate::node::{Context, Node, Step, Work};
use crate::timing;

/// So many lots may close at their first commit after a quiet time.
const BURST: u32 = 3;
/// The rest of the enclave's room is for the lots that crashes and stops close.
const KEPT_IN_THE_STATE: usize = MAX_CLOSED_LOTS / 2;
const BETWEEN_TRIES: Duration = Duration::from_secs(1);

pub(super) fn begin(cx: &mut Context<'_>) -> Step {
    Closer::default().take_stock(cx)
}

#[derive(Default)]
struct Closer {
    /// When the burst is whole again.
    rested_at: Duration,
    /// What had been committed when the last lot was closed.
    bytes_before: u64,
    has_started_queue: bool,
}

impl Closer {
    fn take_stock(mut self, cx: &mut Context<'_>) -> Step {
        let Node { lots, log, .. } = &*cx.state;
        let is_watermark_of_lots = lots.are_drawn() && lots.queued_under == lots.beginning && lots.overdue.is_none();
        let delivered = if is_watermark_of_lots { log.watermark } else { 0 };
        cx.try_job(
            move |work| closed_lots(work, delivered),
            |cx, closed| {
                let Ok(ClosedLots { lots, up_to }) = closed else { return self.try_again(cx) };
                let is_crowded = lots.len() > KEPT_IN_THE_STATE;
                cx.state.lots.closed = lots;
                cx.state.lots.closed_up_to = up_to;
                if !std::mem::replace(&mut self.has_started_queue, true) {
                    queue::start(cx);
                }
                if is_crowded { self.try_again(cx) } else { self.await_block(cx) }
            },
        )
    }

    fn try_again(self, cx: &mut Context<'_>) -> Step {
        cx.sleep(BETWEEN_TRIES, |cx| self.take_stock(cx))
    }

    fn await_block(self, cx: &mut Context<'_>) -> Step {
        let is_open = |node: &Node| node.lots.are_drawn() && node.log.head() > node.lots.closed_up_to;
        cx.wait_until(is_open, None, |cx, _| self.on_open(cx))
    }

    fn on_open(mut self, cx: &mut Context<'_>) -> Step {
        let Some(roster) = cx.state.enrolled() else { return self.try_again(cx) };
        let lot_time = timing::lot_time(&roster.fleet.parameters(&cx.state.id.name));
        let now = cx.now.monotonic;
        self.rested_at = self.rested_at.clamp(now, now + lot_time * BURST);
        let wait = (self.rested_at - now).saturating_sub(lot_time * (BURST - 1));

        let (limits, bytes_before) = (cx.limits(), self.bytes_before);
        let must_close = move |node: &Node| must_close(node, limits, bytes_before);
        // While nothing can be delivered, more and smaller lots would only make the backlog slower to clear.
        let is_flowing = |Node { lots, log, .. }: &Node| {
            lots.next > lots.closed_up_to && (!lots.is_cut_off || log.watermark >= lots.closed_up_to)
        };
        let is_due = wait.is_zero();
        let news = cx.state.lots.news;
        let is_ready = move |node: &Node| must_close(node) || (is_due && is_flowing(node));
        let wakes = move |node: &Node| is_ready(node) || node.lots.news != news;
        cx.wait_until(wakes, (!is_due).then_some(wait), move |cx, _| {
            if !(cx.state.lots.are_drawn() && is_ready(cx.state)) {
                return self.await_block(cx);
            }
            self.rested_at = self.rested_at.max(cx.now.monotonic) + lot_time;
            self.close(cx)
        })
    }

    fn close(mut self, cx: &mut Context<'_>) -> Step {
        let is_stuck = cx.state.log.trouble.is_some();
        if is_stuck {
            cx.exercised("lot closed in a stuck commit");
        }
        cx.try_job(
            move |work| Ok(work.host.enclave().close_lot(is_stuck)?),
            move |cx, last| {
                let Ok(last) = last else { return self.try_again(cx) };
                let has_ended = move |node: &Node| node.log.head() >= last || node.log.trouble.is_some();
                cx.wait_until(has_ended, None, move |cx, _| {
                    if cx.state.log.head() < last {
                        return self.close(cx);
                    }
                    if cx.state.log.committed_bytes - self.bytes_before > cx.state.lots.pace.taken_along_bytes() {
                        cx.state.lots.send_alone(last);
                    }
                    self.bytes_before = cx.state.log.committed_bytes;
                    self.take_stock(cx)
                })
            },
        )
    }
}

fn must_close(Node { lots, log, .. }: &Node, limits: Limits, bytes_before: u64) -> bool {
    (lots.closed_up_to + 1..=log.head()).contains(&lots.awaited)
        || log.head().saturating_sub(lots.closed_up_to) >= limits.page_blocks as u64
        || log.committed_bytes - bytes_before >= limits.page_bytes as u64
        || log.durable.as_ref().is_some_and(|last| last.unchecked().flags.has(Flags::STOP))
}

/// Has the enclave forget those that are delivered, and moves the oldest of a backlog to the log.
fn closed_lots(work: &mut Work<'_>, delivered: u64) -> Result<ClosedLots> {
    let mut closed = work.host.enclave().closed_lots(delivered)?;
    while let Some(oldest) = closed.lots.first().filter(|_| closed.lots.len() > KEPT_IN_THE_STATE) {
        if work.host.log().put_note(&Note::Lot(oldest.clone())).is_err() {
            break;
        }
        work.exercised("lot kept in the log");
        closed = work.host.enclave().closed_lots(oldest.last_block())?;
    }
    Ok(closed)
}
