//! What follows a vital sign: a commit, and invitations until the block has a copy.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::ensure;
use serde::{Deserialize, Serialize};

use super::target::takes_first_comers;
use super::{Invited, invite};
use crate::machine::{Budget, Next};
use crate::node::{Context, Node, Step};
use crate::{Pacer, Rate, timing};

const BURST: u32 = 8;
/// An audit event is several records, which come one by one. This lets the rest into the urgent block.
const REST_OF_THE_EVENT: Duration = Duration::from_millis(2);
/// Signs that come closer together than this share a commit and a delivery.
const BETWEEN_SEND_OFFS: Duration = Duration::from_millis(10);
/// Until there is a receipt, the enclave draws anew: when the invited have all ended, or this time has passed, which
/// doubles with each try.
const FIRST_PATIENCE: Duration = Duration::from_millis(120);
const TRIES: u32 = 10;
const BETWEEN_TRIES: Duration = Duration::from_millis(10);

/// The rate of each vital sign, so that a flood of one does not put off another.
///
/// It is apart from the machine because the sources ask it, and they never wait for the machine.
#[derive(Default)]
pub struct VitalSigns {
    by_sign: BTreeMap<&'static str, (Pacer, SignCounts)>,
    /// For the last block that was within its sign's rate.
    last_send_off: Option<Duration>,
}

/// `docs/commands.md` describes each field.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SignCounts {
    pub records: u64,
    pub put_off: u64,
}

/// A block that holds a record with a vital sign.
pub struct UrgentBlock {
    sign: &'static str,
    block: u64,
    delay: Duration,
}

impl VitalSigns {
    /// Notes `records` that show `sign`. `None` if an earlier block is waiting for the rate, and will take them along.
    pub fn raise(
        &mut self,
        sign: &'static str,
        records: u64,
        block: u64,
        per_second: u32,
        now: Duration,
    ) -> Option<UrgentBlock> {
        let (pacer, counts) = self.by_sign.entry(sign).or_default();
        let slot = pacer.book(Rate { interval: Duration::from_secs(1) / per_second, burst: BURST }, now);
        counts.records += records;
        if slot != Some(now) {
            counts.put_off += records;
        }
        let send_off = if slot? == now { self.next_send_off(now) } else { slot?.max(now + REST_OF_THE_EVENT) };
        Some(UrgentBlock { sign, block, delay: send_off - now })
    }

    fn next_send_off(&mut self, now: Duration) -> Duration {
        let earliest = now + REST_OF_THE_EVENT;
        let next = match self.last_send_off {
            Some(booked) if booked >= earliest => booked,
            Some(earlier) => earliest.max(earlier + BETWEEN_SEND_OFFS),
            None => earliest,
        };
        *self.last_send_off.insert(next)
    }

    pub fn counts(&self, sign: &str) -> Option<SignCounts> {
        self.by_sign.get(sign).map(|(_, counts)| *counts)
    }
}

#[derive(Default)]
pub(crate) struct UrgentBlocks {
    last_sent_off: Option<SentOff>,
    /// How many blocks of each sign have waited for the index.
    early: BTreeMap<&'static str, u32>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct SentOff {
    block: u64,
    /// The last block that had any record at the time.
    latest: u64,
}

/// An exchange. If it fails, the block goes with the next audit like any other.
pub(crate) fn send_off(cx: &mut Context<'_>, UrgentBlock { sign, block, delay }: UrgentBlock) -> Step {
    cx.sleep(delay, move |cx| {
        cx.quick_job(
            |work| Ok(work.host.hurry()),
            move |cx, latest| {
                let sent_off = SentOff { block, latest: latest? };
                let is_durable = move |node: &Node| node.log.head() >= sent_off.latest;
                cx.wait_until(is_durable, Some(timing::WORK), move |cx, is_durable| {
                    ensure!(is_durable, "it is not committed yet");
                    sent_off.on_committed(cx, sign)
                })
            },
        )
    })
}

impl SentOff {
    fn on_committed(self, cx: &mut Context<'_>, sign: &'static str) -> Step {
        if cx.state.lifecycle.has_tried_index {
            return self.begin_tries(cx);
        }
        // Peers excuse a node's silence until they hear of it again, and it cannot answer audits without its index.
        let earlier = cx.state.urgent.early.entry(sign).or_default();
        ensure!(*earlier < BURST, "the index is not open yet");
        *earlier += 1;
        cx.wait_until(|node| node.lifecycle.has_tried_index, None, move |cx, _| self.on_index_open(cx))
    }

    /// Those that have waited go one after another, or they would all invite at once.
    fn on_index_open(self, cx: &mut Context<'_>) -> Step {
        cx.state.lots.send_alone(self.block);
        cx.acquire([(Budget::EarlyUrgentBlock, 1)], None, move |cx, _| {
            if cx.state.log.has_a_copy(self.block) { Next::end() } else { self.begin_tries(cx) }
        })
    }

    fn begin_tries(self, cx: &mut Context<'_>) -> Step {
        // Several signs can be in one block.
        let is_repeated = cx.state.urgent.last_sent_off.replace(self) == Some(self);
        if is_repeated || cx.state.log.watermark >= self.latest {
            return Next::end();
        }
        if cx.state.lots.are_drawn() {
            cx.exercised("urgent lot");
            cx.state.lots.send_ahead(self.block);
            cx.state.lots.hurry(self.latest);
        }
        if takes_first_comers(cx.state) { self.try_once(cx, 0) } else { Next::end() }
    }

    fn try_once(self, cx: &mut Context<'_>, attempt: u32) -> Step {
        let block = self.block;
        cx.exercised(if attempt == 0 { "urgent block" } else { "urgent retry" });
        cx.spawn("an urgent invitation", move |cx| invite(cx, Invited::ForUrgentBlock(block)));
        let has_a_copy = move |node: &Node| node.log.has_a_copy(block);
        cx.join_unless(has_a_copy, FIRST_PATIENCE * (1 << attempt), move |cx, ended| {
            let pause = if ended.transpose()?.is_some() { BETWEEN_TRIES * attempt } else { Duration::ZERO };
            cx.sleep(pause, move |cx| {
                if has_a_copy(cx.state) || attempt + 1 == TRIES { Next::end() } else { self.try_once(cx, attempt + 1) }
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signs_that_come_close_together_are_sent_off_together() {
        let mut signs = VitalSigns::default();
        let sent_off_at = [("a", 0), ("b", 1), ("a", 5), ("b", 9), ("a", 11), ("a", 100)].map(|(sign, millis)| {
            let now = Duration::from_secs(60) + Duration::from_millis(millis);
            millis + signs.raise(sign, 1, 1, 4, now).unwrap().delay.as_millis() as u64
        });
        assert_eq!(sent_off_at, [2, 12, 12, 12, 22, 102]);
    }
}
