//! Having a node keep what has too few copies: blocks, or the proof that some have expired.

use anyhow::Result;
use custos_evidence::note::Note;
use custos_evidence::repair::{Repair, RepairOrder};
use custos_evidence::retention::Expiry;
use custos_evidence::{NodeId, Signed};
use custos_protocol::machine::Next;
use custos_protocol::timing;
use custos_protocol::wire::Request;

use super::{Context, Step, update};

/// However the repair ends, the report hears of it.
pub(super) fn order(cx: &mut Context<'_>, repair: Repair) -> Step {
    let ordered = repair.clone();
    cx.call(
        "a repair",
        |cx| send_order(cx, ordered),
        move |cx, receipts: Result<Vec<Note>>| {
            let receipts = receipts.unwrap_or_default();
            update(cx, |report, fleet, now| report.handle_repair(&repair, receipts, fleet, now));
            let next = update(cx, |report, fleet, now| report.next_repair(&repair.origin, fleet, now));
            next.map_or_else(Next::end, |next| order(cx, next))
        },
    )
}

/// An exchange that ends with the new holder's receipts.
pub(super) fn send_order(cx: &mut Context<'_>, repair: Repair) -> Step {
    let (new_holder, wait) = cx.state.way_to(&repair.to)?;
    let key = &cx.state.key;
    let order = Signed::new(RepairOrder { fleet: *cx.state.roster.fleet.id(), collector: key.public(), repair }, key);
    cx.ask(new_holder, Request::Repair(order), wait, |cx, accepted: Result<(), _>| {
        accepted?;
        cx.receive(timing::WORK * 4, |_, receipts: Vec<Note>| Next::end_with(receipts))
    })
}

pub(super) fn hand_on(cx: &mut Context<'_>, to: &NodeId, expiry: Box<Expiry>) -> Step {
    let (peer, wait) = cx.state.way_to(to)?;
    cx.exercised("expiry handed on");
    cx.ask(peer, Request::KeepExpiry(expiry), wait, |_, kept: Result<(), _>| Next::end_with(kept?))
}
