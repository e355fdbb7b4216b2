//! The exchanges and jobs that history asks for. The end of each may let others begin.

use anyhow::Result;
use custos_evidence::NodeId;
use custos_evidence::encoding::decode;
use custos_evidence::note::{Cursor, Note};
use custos_evidence::repair::Repair;
use custos_protocol::host::EarlierNotes;
use custos_protocol::machine::Next;
use custos_protocol::wire::{MAX_EVIDENCE_BYTES, NoteBatch, Request};

use super::{Context, Step, repair_orders, update};
use crate::vetting::VettedBatch;
use crate::{HistoryTask, Report};

pub(super) fn start_tasks(cx: &mut Context<'_>) {
    for task in update(cx, Report::poll_history) {
        let roster = cx.state.roster();
        match task {
            HistoryTask::Inspect(inspection) => cx.start("an inspection", move |cx| {
                cx.exercised("history inspected");
                cx.try_job(
                    move |work| inspection.run(&roster.fleet, work.host.archive()),
                    |cx, found| {
                        cx.state.report.handle_inspection(found, cx.now);
                        go_on(cx)
                    },
                )
            }),
            HistoryTask::Sample(sample) => cx.start("a sample of history", move |cx| {
                cx.try_job(
                    move |work| sample.run(&roster.fleet, work.host.archive()),
                    |cx, sampled| {
                        cx.state.report.handle_sample(sampled);
                        go_on(cx)
                    },
                )
            }),
            HistoryTask::Repair(order) => cx.start("a repair", |cx| repair(cx, order)),
            HistoryTask::ReadEarlier(node, before) => {
                cx.start("earlier notes", move |cx| read_earlier(cx, node, before))
            }
        }
    }
}

fn go_on(cx: &mut Context<'_>) -> Step {
    start_tasks(cx);
    Next::end()
}

fn repair(cx: &mut Context<'_>, order: Repair) -> Step {
    let ordered = order.clone();
    cx.exercised("repair of history");
    cx.call(
        "a repair",
        |cx| repair_orders::send_order(cx, ordered),
        move |cx, receipts: Result<Vec<Note>>| {
            update(cx, |report, fleet, now| {
                report.handle_old_repair(&order, &receipts.unwrap_or_default(), fleet, now)
            });
            go_on(cx)
        },
    )
}

fn read_earlier(cx: &mut Context<'_>, node: NodeId, before: Option<Cursor>) -> Step {
    let asked = node.clone();
    cx.call(
        "earlier notes",
        move |cx| ask_for_earlier(cx, &asked, before),
        move |cx, batch: Result<VettedBatch>| {
            update(cx, |report, fleet, now| report.handle_earlier_notes(&node, before, batch.ok(), fleet, now));
            go_on(cx)
        },
    )
}

fn ask_for_earlier(cx: &mut Context<'_>, node: &NodeId, before: Option<Cursor>) -> Step {
    let (peer, wait) = cx.state.way_to(node)?;
    cx.ask(peer, Request::EarlierNotes { before }, wait, |cx, accepted: Result<(), _>| {
        accepted?;
        cx.exercised("earlier notes");
        cx.receive_large(MAX_EVIDENCE_BYTES, |cx, encoded| {
            let roster = cx.state.roster();
            cx.job(
                move |work| {
                    let EarlierNotes { notes, ends } = decode(&encoded)?;
                    let [from, to] = ends.unwrap_or_default();
                    let batch = NoteBatch { from, to, notes, observations: Vec::new() };
                    Ok(VettedBatch::of(batch, 0, &roster.fleet, &mut work.host))
                },
                |_, batch| Next::end_with(batch),
            )
        })
    })
}
