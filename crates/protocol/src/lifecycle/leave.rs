//! Leaving the fleet: the node takes no more replicas, and waits until nobody needs anything that it has.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use custos_evidence::PublicKey;

use crate::audit::seek_copies;
use crate::machine::{Budget, Next, Peer};
use crate::node::{Context, Node, Step};
use crate::wire::Request;
use crate::{notes, timing};

const BETWEEN_CHECKS: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Departure {
    Beginning,
    Waiting(Obstacle),
    /// The log may be closed now, with [`crate::node::Local::Stop`].
    Ready,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    IndexNotOpen,
    AuditRunning,
    NoCollector,
    /// Blocks of so many logs are being copied to others.
    ReplicasNeeded {
        logs: u64,
    },
    OwnBlocksLackCopies,
}

impl Node {
    /// [`Node::departure`] then tells how far it has come.
    pub fn begin_leaving(&mut self) -> Result<()> {
        let roster =
            self.enrolled().context("this node is not enrolled, so nobody would keep its log; just stop it")?;
        let has_holders = !self.has_log_in(&roster.fleet) || roster.fleet.replicas_for(&self.id.name) > 0;
        ensure!(has_holders, "no other node could keep this one's log; enrol one first");
        ensure!(self.lifecycle.departure.is_none(), "the node is leaving already");
        self.lifecycle.departure = Some(Departure::Beginning);
        self.lifecycle.departures += 1;
        self.lifecycle.is_departure_driven = false;
        Ok(())
    }

    /// The node goes on as before.
    pub fn cancel_leaving(&mut self) {
        self.lifecycle.departure = None;
    }

    pub fn departure(&self) -> Option<Departure> {
        self.lifecycle.departure
    }
}

pub(super) fn start_if_asked(cx: &mut Context<'_>) {
    let lifecycle = &mut cx.state.lifecycle;
    if lifecycle.departure.is_some() && !std::mem::replace(&mut lifecycle.is_departure_driven, true) {
        let number = lifecycle.departures;
        cx.start("leaving", move |cx| Leaving::begin(cx, number));
    }
}

struct Leaving {
    number: u64,
    /// The last block that must have its copies before the log is closed.
    own_blocks: u64,
}

impl Leaving {
    fn begin(cx: &mut Context<'_>, number: u64) -> Step {
        let has_log = cx.state.enrolled().is_some_and(|roster| cx.state.has_log_in(&roster.fleet));
        cx.quick_job(
            move |work| Ok(if has_log { work.host.hurry() } else { 0 }),
            move |cx, latest| Self { number, own_blocks: latest? }.check(cx),
        )
    }

    fn lacks_copies(&self, node: &Node) -> bool {
        node.log.watermark < self.own_blocks
    }

    fn is_cancelled(&self, node: &Node) -> bool {
        node.lifecycle.departure.is_none() || node.lifecycle.departures != self.number
    }

    fn check(self, cx: &mut Context<'_>) -> Step {
        if self.is_cancelled(cx.state) {
            Next::end()
        } else if !cx.state.lifecycle.has_tried_index {
            self.conclude(cx, Some(Obstacle::IndexNotOpen))
        } else if self.lacks_copies(cx.state) {
            cx.call("an invitation", seek_copies, |cx, _: Result<()>| self.ask_collectors(cx))
        } else {
            self.ask_collectors(cx)
        }
    }

    fn ask_collectors(self, cx: &mut Context<'_>) -> Step {
        if cx.used(&Budget::Audits) + cx.used(&Budget::Repairs) > 0 {
            return self.conclude(cx, Some(Obstacle::AuditRunning));
        }
        // A node that has been revoked meanwhile is owed nothing, and owes nothing.
        let Some(roster) = cx.state.enrolled() else { return self.conclude(cx, None) };
        for collector in roster.fleet.active_collectors() {
            let (key, peer) = (collector.key, collector.into());
            cx.spawn("asking to leave", move |cx| ask_collector(cx, key, peer));
        }
        cx.join(|cx, answers: Vec<Result<u64>>| {
            let obstacle = match answers.into_iter().flatten().max() {
                None => Some(Obstacle::NoCollector),
                Some(logs @ 1..) => Some(Obstacle::ReplicasNeeded { logs }),
                Some(0) => self.lacks_copies(cx.state).then_some(Obstacle::OwnBlocksLackCopies),
            };
            self.conclude(cx, obstacle)
        })
    }

    fn conclude(self, cx: &mut Context<'_>, obstacle: Option<Obstacle>) -> Step {
        if self.is_cancelled(cx.state) {
            return Next::end();
        }
        cx.state.lifecycle.departure = Some(obstacle.map_or(Departure::Ready, Departure::Waiting));
        if obstacle.is_none() {
            cx.exercised("leaving");
            return Next::end();
        }
        cx.sleep(BETWEEN_CHECKS, |cx| self.check(cx))
    }
}

/// An exchange that ends with the number of logs that still need this node's replicas.
fn ask_collector(cx: &mut Context<'_>, key: PublicKey, peer: Peer) -> Step {
    // The collector can move only those replicas that it knows of.
    cx.call(
        "a visit to a collector",
        move |cx| notes::deliver(cx, key, Vec::new()),
        |cx, delivered: Result<()>| {
            delivered?;
            cx.ask(peer, Request::Leaving, timing::WORK, |_, logs: Result<u64, _>| Next::end_with(logs?))
        },
    )
}
