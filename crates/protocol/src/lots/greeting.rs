//! Telling the collectors that this member can follow lots and encryption. Nothing else shows which release it runs.

use std::time::Duration;

use anyhow::Result;
use custos_evidence::{Fleet, PublicKey};

use crate::machine::{self, Member, Next};
use crate::node::{Context, Node, Step};
use crate::wire::Request;

const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// A collector keeps this in memory only, so it is said again and again, until lots have begun.
pub(super) fn keep_greeting(cx: &mut Context<'_>) -> Step {
    let is_first_come = |node: &Node| {
        let roster = node.roster.as_ref().filter(|_| node.is_enrolled && node.lifecycle.takes_part());
        roster.is_some_and(|roster| roster.fleet.lots_begin(&node.id).is_none())
    };
    cx.wait_until(is_first_come, None, |cx, _| {
        let roster = cx.state.require_enrolled()?;
        let pause = greet(cx, &roster.fleet, None, cx.state.log.head());
        cx.sleep(pause, keep_greeting)
    })
}

/// Starts a greeting to each collector but `me`, and gives the time until the next. Every block after `head` is in a
/// lot.
pub fn greet<M: Member>(cx: &mut machine::Context<'_, M>, fleet: &Fleet, me: Option<PublicKey>, head: u64) -> Duration {
    let parameters = fleet.roster().parameters;
    for collector in fleet.active_collectors().filter(|party| Some(party.key) != me).map(Into::into) {
        cx.start("a greeting", move |cx| {
            // One of release 0.1 hangs up.
            cx.ask(collector, Request::Greeting { head }, parameters.timeout(), |_, _: Result<(), _>| Next::end())
        });
    }
    (parameters.period() * 3).min(LONGEST_PAUSE)
}
