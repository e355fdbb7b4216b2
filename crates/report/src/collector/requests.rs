//! Who may ask a collector what, and its answers.

use custos_evidence::block_key::ChainCache;
use custos_evidence::encoding::{decode, encoded_size};
use custos_evidence::{Error, Member, Name, NodeId, PublicKey, Span};
use custos_protocol::machine::Next;
use custos_protocol::wire::{Denial, JoinReply, MAX_EVIDENCE_BYTES, MAX_MESSAGE_BYTES, MAX_TIPS, Request, Wanted};

use super::greetings::Greeting;
use super::{CollectorHost, Context, Joiner, Step, hosts, update};
use crate::vetting::{Caches, VettedBatch};

pub(super) fn handle(cx: &mut Context<'_>, from: PublicKey, request: Request) -> Step {
    let is_reader = matches!(cx.state.roster.fleet.member(&from), Some(Member::Reader(_)));
    match request.origin().filter(|_| is_reader).map(|log| log.name.clone()) {
        Some(name) => hosts::with_host(cx, name, move |cx| answer(cx, from, request)),
        None => answer(cx, from, request),
    }
}

fn answer(cx: &mut Context<'_>, from: PublicKey, request: Request) -> Step {
    let roster = cx.state.roster();
    match (roster.fleet.member(&from), request) {
        // The network lets in no stranger but the bearer of a token.
        (None, Request::Join(enrolment)) => {
            admit(cx, from, Joiner { enrolment, site: None, epoch: None, draws_lots: false })
        }
        (None, Request::JoinAt { enrolment, site, epoch }) => {
            admit(cx, from, Joiner { enrolment, site, epoch, draws_lots: true })
        }
        (None, Request::NextGeneration { name }) => cx.try_job(
            move |work| work.host.next_generation(&from, &name),
            |cx, generation| cx.answer(&generation.map_err(|error| format!("{error:#}"))),
        ),
        (Some(Member::Node(node)), Request::Sources(sources)) if node.role.logs() => {
            update(cx, |report, fleet, now| report.handle_sources(&node.id(), &sources, fleet, now));
            cx.answer(&())
        }
        (Some(member @ (Member::Node(_) | Member::Collector(_))), Request::Greeting { head }) => {
            let node = if let Member::Node(node) = member { Some(node.id()) } else { None };
            cx.state.greetings.insert(from, Greeting { node, head: head.min(Span::MAX - 1) });
            cx.answer(&())
        }
        (Some(Member::Node(node)), Request::Notes) => take_notes(cx, node.id()),
        (Some(Member::Node(node)), Request::Leaving) => {
            let logs = update(cx, |report, fleet, now| report.handle_leaving(&node.id(), fleet, now));
            cx.answer(&logs)
        }
        (Some(Member::Reader(_)), Request::Dossier { origin }) => cx.answer(&cx.state.report.dossier(&origin)),
        (Some(Member::Reader(_)), Request::WholeDossier { origin }) => {
            cx.answer(&cx.state.report.whole_dossier(&origin))
        }
        (Some(Member::Reader(_)), Request::Holders { origin, wanted }) => name_holders(cx, &origin, wanted),
        (Some(Member::Reader(_)), Request::Tips { checked }) if checked.len() <= MAX_TIPS => {
            let tip =
                |(origin, block): &(NodeId, u64)| cx.state.report.handle_tip_request(origin, *block, &roster.fleet);
            let tips = Vec::from_iter(checked.iter().map(tip));
            cx.answer(&tips)
        }
        (Some(Member::Reader(reader)), Request::Complain) => take_complaint(cx, reader.name.clone()),
        _ => cx.deny(Denial::NotAllowed),
    }
}

fn admit(cx: &mut Context<'_>, token: PublicKey, joiner: Joiner) -> Step {
    cx.try_job(
        move |work| work.host.admit(&token, &joiner),
        |cx, roster| {
            let reply: JoinReply = roster.map(Into::into).map_err(|error| format!("{error:#}"));
            cx.answer(&reply)
        },
    )
}

fn name_holders(cx: &mut Context<'_>, origin: &NodeId, wanted: Wanted) -> Step {
    let lookup = cx.state.report.holders_lookup(origin, wanted);
    cx.try_job(
        move |work| lookup.map_or(Ok(None), |lookup| lookup.run(work.host.archive())),
        |cx, holders| {
            let fits = |holders: &Vec<Name>| encoded_size(holders) < MAX_MESSAGE_BYTES / 2;
            cx.answer(&holders.ok().flatten().filter(fits))
        },
    )
}

fn take_complaint(cx: &mut Context<'_>, reader: Name) -> Step {
    cx.reply(&());
    cx.receive_large(MAX_EVIDENCE_BYTES, move |cx, encoded| {
        let complaint = decode(&encoded)?;
        let taken = update(cx, |report, fleet, now| report.handle_complaint(&reader, complaint, fleet, now));
        if let Err(error) = &taken {
            tracing::warn!("refused a complaint from the reader {reader}: {error}");
        }
        cx.send(&taken.is_ok());
        Next::end()
    })
}

fn take_notes(cx: &mut Context<'_>, sender: NodeId) -> Step {
    cx.reply(&cx.state.report.cursor(&sender));
    cx.receive_large(MAX_EVIDENCE_BYTES, |cx, encoded| {
        let roster = cx.state.roster();
        let full_bytes = cx.limits().notes_bytes;
        cx.job(
            move |work| Ok((VettedBatch::of(decode(&encoded)?, full_bytes, &roster.fleet, &mut work.host), roster)),
            move |cx, (batch, roster)| {
                let refused = cx.state.report.handle_vetted(&sender, batch, &roster.fleet, cx.now);
                hosts::wake_those_wanted(cx);
                // Those notes come again, when the host has been woken or the newer roster has come.
                if let Some(first) = refused.into_iter().find(|error| !matches!(error, Error::UnknownNode(_))) {
                    tracing::warn!("refused a statement from {sender}: {first}");
                    cx.note_failure(crate::REFUSED_STATEMENT, first.into());
                }
                cx.send(&cx.state.report.cursor(&sender));
                Next::end()
            },
        )
    })
}

impl Caches for &(dyn CollectorHost + 'static) {
    fn lend<T>(&mut self, origin: &Name, work: impl FnOnce(&mut ChainCache) -> T) -> T {
        work(&mut self.cache_for(origin))
    }
}
