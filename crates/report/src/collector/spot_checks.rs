//! What the collector finds out for itself: whether a node answers, can be dialled, has room, and still has a block.

use anyhow::{Context as _, Result};
use custos_evidence::audit::SignedHead;
use custos_evidence::block::MAX_BLOCK_BYTES;
use custos_evidence::block_key::ChainCache;
use custos_evidence::finding::is_tampering;
use custos_evidence::retention::Expiry;
use custos_evidence::stored::IntactBlock;
use custos_evidence::{NodeId, Span};
use custos_protocol::machine::{Budget, Next, StreamError};
use custos_protocol::wire::{Page, Request};

use super::{Context, Step, update};
use crate::{SpotCheck, SpotCheckResult};

pub(super) fn probe(cx: &mut Context<'_>, node: NodeId) -> Step {
    cx.acquire([(Budget::Probes, 1)], None, |cx, _| {
        cx.quick_job(|work| work.host.nonce(), |cx, nonce| ask_for_head(cx, node, nonce?))
    })
}

fn ask_for_head(cx: &mut Context<'_>, node: NodeId, nonce: [u8; 16]) -> Step {
    let (peer, wait) = cx.state.way_to(&node)?;
    cx.exercised("probe");
    cx.ask(peer, Request::Head { nonce }, wait, move |cx, head: Result<SignedHead, _>| {
        update(cx, |report, fleet, now| report.handle_probe(&node, &nonce, head.ok(), fleet, now));
        Next::end()
    })
}

pub(super) fn dial(cx: &mut Context<'_>, holder: NodeId) -> Step {
    cx.acquire([(Budget::Dials, 1)], None, |cx, _| {
        let (peer, wait) = cx.state.way_to(&holder)?;
        cx.dial(peer, wait, move |cx, result| {
            update(cx, |report, fleet, now| report.handle_dial(&holder, result, fleet, now));
            Next::end()
        })
    })
}

pub(super) fn ask_for_room(cx: &mut Context<'_>, holder: NodeId, origin: NodeId) -> Step {
    let (peer, wait) = cx.state.way_to(&holder)?;
    cx.ask(peer, Request::Room { origin: origin.clone() }, wait, move |cx, room| {
        update(cx, |report, fleet, now| report.handle_room(&holder, origin, room.ok(), fleet, now));
        Next::end()
    })
}

/// However the check ends, the report hears of it.
pub(super) fn spot_check(cx: &mut Context<'_>, check: SpotCheck) -> Step {
    let asked = check.clone();
    cx.call(
        "a spot check",
        |cx| cx.acquire([(Budget::SpotChecks, 1)], None, |cx, _| ask_for_block(cx, asked)),
        |cx, result: Result<SpotCheckResult>| {
            let result = result.unwrap_or(SpotCheckResult::Unreachable);
            cx.exercised("spot check");
            update(cx, |report, fleet, now| report.handle_spot_check(check, result, fleet, now));
            Next::end()
        },
    )
}

fn ask_for_block(cx: &mut Context<'_>, check: SpotCheck) -> Step {
    let (peer, wait) = cx.state.way_to(&check.holder)?;
    let asked = Span::single(check.block).context("there is no block 0")?;
    let request = Request::Blocks { origin: check.origin.clone(), blocks: asked };
    cx.ask(peer, request, wait, move |cx, page: Result<Page, _>| match page {
        Ok(page) if page.count == 0 => on_lack(cx, &check, page.lack_from(check.block).unwrap_or(asked)),
        Ok(_) => cx.receive_frame(MAX_BLOCK_BYTES, wait, move |cx, bytes| match bytes {
            Ok(bytes) => on_block(cx, check.origin, asked, bytes),
            Err(error) => on_failure(&error),
        }),
        Err(error) => on_failure(&error),
    })
}

fn on_block(cx: &mut Context<'_>, origin: NodeId, asked: Span, bytes: Vec<u8>) -> Step {
    let roster = cx.state.roster();
    cx.job(
        move |_| {
            let block = IntactBlock::verify(&bytes, &origin, asked.first(), &roster.fleet, &mut ChainCache::default());
            Ok(block.map(|block| block.verified_header().clone()))
        },
        move |_, header| {
            Next::end_with(match header {
                Ok(header) => SpotCheckResult::Good(Box::new(header)),
                Err(error) if is_tampering(&error) => SpotCheckResult::Absent(asked),
                // It may be in a format that this release cannot judge.
                Err(_) => SpotCheckResult::Unreachable,
            })
        },
    )
}

/// In a fleet that lets blocks expire, the holder gets a chance to show that these have.
fn on_lack(cx: &mut Context<'_>, check: &SpotCheck, lack: Span) -> Step {
    if cx.state.roster.fleet.roster().retention.terms.is_empty() {
        return Next::end_with(SpotCheckResult::Absent(lack));
    }
    let (peer, wait) = cx.state.way_to(&check.holder)?;
    cx.ask(peer, Request::Expiry { origin: check.origin.clone() }, wait, move |_, expiry: Result<Option<Expiry>, _>| {
        Next::end_with(match expiry {
            Ok(Some(expiry)) => SpotCheckResult::Expired(lack, Box::new(expiry)),
            Ok(None) => SpotCheckResult::Absent(lack),
            Err(_) => SpotCheckResult::Refused,
        })
    })
}

fn on_failure(error: &StreamError) -> Step {
    Next::end_with(match error {
        StreamError::Denied(_) | StreamError::Malformed | StreamError::TooLarge { .. } => SpotCheckResult::Refused,
        _ => SpotCheckResult::Unreachable,
    })
}
