//! A clean stop: the stop block, word of it to the fleet, and the last blocks to their holders.

use std::time::Duration;

use anyhow::Result;
use custos_evidence::header::{Flags, SignedHeader};
use serde_json::json;

use super::Phase;
use crate::audit::seek_copies;
use crate::machine::Next;
use crate::node::{Context, Node, Step};
use crate::wire::{Gossip, Observation};
use crate::{notes, timing};

const LAST_COMMIT_WAIT: Duration = Duration::from_secs(20);
const BETWEEN_INVITATIONS: Duration = Duration::from_millis(200);
const BETWEEN_HANDOVERS: Duration = Duration::from_secs(1);

/// How a stop has ended. The host may now seal the enclave's state once more, and exit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Stopped {
    Cleanly {
        last_block: u64,
        unreplicated: u64,
    },
    /// The next start counts as unclean.
    WithoutCommit {
        why: String,
    },
}

impl Node {
    pub fn stopped(&self) -> Option<&Stopped> {
        self.lifecycle.stopped.as_ref()
    }

    /// How many blocks up to `last` are still owed copies.
    fn unreplicated(&self, last: u64) -> u64 {
        let needs_holders = self
            .enrolled()
            .is_some_and(|roster| self.has_log_in(&roster.fleet) && roster.fleet.replicas_for(&self.id.name) > 0);
        if needs_holders { last.saturating_sub(self.log.watermark) } else { 0 }
    }
}

pub(crate) fn stop(cx: &mut Context<'_>, closes_the_log: bool) -> Step {
    cx.state.lifecycle.phase = Phase::Stopping;
    let event = json!({"event": if closes_the_log { "leave" } else { "stop" }, "boot": cx.state.lifecycle.start.boot});
    cx.quick_job(
        move |work| work.host.record_event(&event, Flags::STOP.with(Flags::CLOSED, closes_the_log)),
        move |cx, recorded| match recorded {
            Ok(number) => await_commit(cx, number, closes_the_log),
            Err(error) => end(cx, Stopped::WithoutCommit { why: format!("{error:#}") }),
        },
    )
}

fn await_commit(cx: &mut Context<'_>, number: u64, closes_the_log: bool) -> Step {
    if cx.state.log.trouble.is_some() {
        tracing::warn!("stopping, but first waiting up to {LAST_COMMIT_WAIT:?} for a commit to succeed");
    }
    cx.wait_until(
        move |node| node.log.head() >= number,
        Some(LAST_COMMIT_WAIT),
        move |cx, is_durable| match cx.state.log.durable.clone().filter(|_| is_durable) {
            Some(header) => Handover { header, last: number, closes_the_log }.begin(cx),
            None => {
                let why = cx.state.log.trouble.clone().unwrap_or_else(|| "the disk does not answer".into());
                end(cx, Stopped::WithoutCommit { why })
            }
        },
    )
}

fn end(cx: &mut Context<'_>, stopped: Stopped) -> Step {
    cx.state.lifecycle.stopped = Some(stopped);
    Next::end()
}

/// Tells the fleet of the stop, and gets the last blocks to their holders if that can be done in time.
struct Handover {
    header: SignedHeader,
    last: u64,
    closes_the_log: bool,
}

impl Handover {
    fn begin(self, cx: &mut Context<'_>) -> Step {
        let Some(roster) = cx.state.enrolled() else { return self.end(cx) };
        let parameters = roster.fleet.parameters(&cx.state.id.name);
        let patience = timing::handover(&parameters);
        cx.publish(Gossip::Milestone(self.header.clone()));
        let replication = Replication {
            last: self.last,
            pause: timing::retry_interval(&parameters).min(BETWEEN_INVITATIONS),
            deadline: cx.after(patience),
        };
        cx.spawn("replicating the last blocks", move |cx| replication.go_on(cx));
        for collector in roster.fleet.active_collectors().map(|party| party.key) {
            let observations = vec![Observation::Milestone(self.header.clone())];
            cx.spawn("a visit to a collector", move |cx| notes::deliver(cx, collector, observations));
        }
        cx.join_unless(|_| false, patience, |cx, _| self.on_tried(cx))
    }

    /// A closed log gets no next start in which to catch up.
    fn on_tried(self, cx: &mut Context<'_>) -> Step {
        if !self.closes_the_log || cx.state.unreplicated(self.last) == 0 {
            return self.end(cx);
        }
        cx.wait_until(
            |node| node.lifecycle.is_impatient,
            Some(BETWEEN_HANDOVERS),
            |cx, is_impatient| if is_impatient { self.end(cx) } else { self.begin(cx) },
        )
    }

    fn end(self, cx: &mut Context<'_>) -> Step {
        end(cx, Stopped::Cleanly { last_block: self.last, unreplicated: cx.state.unreplicated(self.last) })
    }
}

/// Invites auditors until the last block has its copies.
#[derive(Clone, Copy)]
struct Replication {
    last: u64,
    pause: Duration,
    deadline: Duration,
}

impl Replication {
    fn go_on(self, cx: &mut Context<'_>) -> Step {
        if cx.state.unreplicated(self.last) == 0 || cx.has_passed(self.deadline) {
            return Next::end();
        }
        cx.call("an invitation", seek_copies, move |cx, invited: Result<()>| {
            invited?;
            let pause = if cx.state.unreplicated(self.last) == 0 { Duration::ZERO } else { self.pause };
            cx.sleep(pause, move |cx| self.go_on(cx))
        })
    }
}
