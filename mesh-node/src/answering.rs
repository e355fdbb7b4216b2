//! This node as the target of an audit.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, ensure};
use custos_enclave::Gate;
use custos_evidence::audit::{Challenge, Custody, Invitation, MAX_PAGE_BLOCKS, Offer, Response};
use custos_evidence::block::{VerifiedBlock, transfer_digest};
use custos_evidence::roster::Parameters;
use custos_evidence::{Fleet, Name, Signed, Span};
use custos_net::Link;
use custos_protocol::timing;
use custos_protocol::wire::{Denial, MAX_MESSAGE_BYTES, PAGE_BYTES, Request, Verdict};
use tokio::time::{Instant, sleep, timeout};

use crate::node::Node;

/// Finding where a run of lost blocks ends takes a read for each, so one response declares at most so many.
const MAX_LOST_PER_RESPONSE: u64 = 4096;

pub(crate) async fn answer_challenge(node: &Arc<Node>, mut link: Link, challenge: Signed<Challenge>) -> Result<()> {
    let Some(roster) = node.enrolled() else { return Ok(link.deny(Denial::Unable).await?) };
    if !is_from_its_auditor(&challenge, &link, node, &roster.fleet) {
        return Ok(link.deny(Denial::NotAllowed).await?);
    }
    let gets_bodies =
        node.agenda.lock().handle_challenge(&challenge.unchecked().auditor.name, &roster.fleet, node.clock());
    log::debug!("challenged by {}", challenge.unchecked().auditor);
    let opening = if gets_bodies { Opening::Challenged } else { Opening::OverFairShare };
    answer(node, link, challenge, opening, &roster.fleet.parameters(&node.id.name)).await
}

/// Has the enclave draw auditors, and lets each audit this node now. They get the `urgent` block first, or else the
/// head.
pub(crate) async fn invite(node: &Arc<Node>, urgent: Option<u64>) -> Result<()> {
    let roster = node.enrolled().context("this node is not enrolled")?;
    ensure!(roster.fleet.active(&node.id).is_some_and(|me| me.role.logs()), "nobody keeps an auditor's log");
    let draw = move |node: &Node| {
        let mut enclave = node.logger.enclave();
        Ok(if let Some(block) = urgent { enclave.invite_for(block)? } else { enclave.invite()? })
    };
    let (invitation, opening) =
        (node.blocking(draw).await?, if urgent.is_some() { Opening::Urgent } else { Opening::Invited });
    let audits = invitation.unchecked().auditors.iter().map(async |auditor| {
        if let Err(error) = invite_one(node, &roster.fleet, &invitation, auditor, opening).await {
            log::debug!("{auditor} did not take up an invitation: {error:#}");
        }
    });
    futures::future::join_all(audits).await;
    Ok(())
}

async fn invite_one(
    node: &Arc<Node>,
    fleet: &Fleet,
    invitation: &Signed<Invitation>,
    auditor: &Name,
    opening: Opening,
) -> Result<()> {
    let (peer, parameters) = (fleet.node(auditor).context("it has left the roster")?, fleet.parameters(&node.id.name));
    let request = Request::Invite(invitation.clone());
    let (challenge, link) = node.net.ask(peer.into(), &request, MAX_MESSAGE_BYTES, parameters.timeout()).await?;
    ensure!(is_from_its_auditor(&challenge, &link, node, fleet), "it sent a challenge that is not its own");
    answer(node, link, challenge, opening, &parameters).await
}

/// A challenge counts only on its signer's own connection, so nobody can replay one to read the log.
fn is_from_its_auditor(challenge: &Signed<Challenge>, link: &Link, node: &Node, fleet: &Fleet) -> bool {
    let auditor =
        challenge.verify(fleet).ok().filter(|it| it.target == node.id).and_then(|it| fleet.active(&it.auditor));
    auditor.is_some_and(|auditor| auditor.role.audits() && auditor.transport_key == *link.peer())
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Opening {
    Challenged,
    OverFairShare,
    Invited,
    /// Invited for a block that has just been committed.
    Urgent,
}

async fn answer(
    node: &Arc<Node>,
    mut link: Link,
    mut challenge: Signed<Challenge>,
    opening: Opening,
    parameters: &Parameters,
) -> Result<()> {
    let (auditor, bound) = (challenge.unchecked().auditor.clone(), Instant::now() + timing::audit_bound(parameters));
    let (mut is_reply, mut wait_for_room) =
        (matches!(opening, Opening::Challenged | Opening::OverFairShare), timing::commit_wait(parameters) / 2);
    let mut goal = 0;
    let (budgets, is_urgent) = (&node.budgets, opening == Opening::Urgent);
    let (mut pages, mut backlog_turn) = (if is_urgent { &budgets.urgent_pages } else { &budgets.auditor_pages }, None);
    if opening != Opening::OverFairShare {
        let (latest, mut marks) = (if is_urgent { 0 } else { node.logger.hurry() }, node.logger.marks());
        let _ = timeout(timing::commit_wait(parameters), marks.wait_for(|marks| marks.head() >= latest)).await;
        goal = if node.agenda.lock().is_declining(&auditor.name, node.clock()) { 0 } else { node.logger.head() };
    }
    node.counters.answered.fetch_add(1, Ordering::Relaxed);
    let own_turn = Arc::clone(budgets.auditor_turns.lock().entry(auditor.name.clone()).or_default());
    loop {
        // With no room for a page in time, the head alone is still a valid answer.
        let (own_turn, goes_first) = (Arc::clone(&own_turn), is_urgent && backlog_turn.is_none());
        let make_room = async move {
            // One page at a time for each auditor, or two of its audits would be sent the same blocks.
            let turn = if goes_first { None } else { Some(own_turn.lock_owned().await) };
            (turn, pages.acquire().await)
        };
        let (mut turn, room) =
            if goal == 0 { (None, None) } else { timeout(wait_for_room, make_room).await.ok().unzip() };
        // If a second invitation finds the urgent block gone, the backlog must not take its place.
        let most = if goes_first { 1 } else { MAX_PAGE_BLOCKS };
        let limit = if room.is_some() && Instant::now() < bound { goal } else { 0 };
        let (response, blocks) = node.blocking(move |node| respond(node, challenge, limit, most)).await?;
        if is_reply {
            link.reply(Ok(&response)).await?
        } else {
            link.send(&response).await?
        }
        for block in blocks {
            link.send_bytes(&block).await?;
        }
        drop(room);

        let offered = response.offer.span();
        turn.take_if(|_| offered.is_none());
        // An auditor that has died in this audit may be back with another long before this wait is over.
        let let_go = async {
            sleep(parameters.timeout()).await;
            turn = None;
            std::future::pending().await
        };
        let Verdict { receipts, next } = tokio::select! {
            verdict = link.receive(MAX_MESSAGE_BYTES, timing::WORK * 2) => verdict?,
            never = let_go => never,
        };
        if offered.is_some() {
            node.agenda.lock().handle_page_end(
                &auditor.name,
                receipts.iter().any(Option::is_some),
                parameters.period(),
                node.clock(),
            );
        }
        for receipt in receipts.into_iter().flatten() {
            // Or an auditor could sign for blocks that it was never given, past its fair share.
            let (signer, blocks) = (&receipt.unchecked().auditor, receipt.unchecked().blocks);
            let was_offered = offered.and_then(|offered| offered.overlap(blocks)) == Some(blocks);
            ensure!(*signer == auditor && was_offered, "{auditor} signed for blocks that it was not offered");
            let claims_bad_block =
                receipt.unchecked().custody == Custody::LossNoted && !matches!(response.offer, Offer::Lost { .. });
            let take = move |node: &Node| {
                ensure!(!claims_bad_block || is_bad(node, blocks)?, "an auditor called a good block bad");
                let (signer, time) = (receipt.unchecked().auditor.name.clone(), receipt.unchecked().time);
                node.logger.take_receipt(receipt)?;
                node.clocks.lock().observe(&signer, time, node.clock());
                Ok(())
            };
            node.blocking(take).await?;
        }
        match next.filter(|next| offered.is_some() && next.unchecked().auditor == auditor) {
            Some(next) => (challenge, is_reply, wait_for_room) = (next, false, timing::WORK / 2),
            None => break,
        }
        if is_urgent && backlog_turn.is_none() {
            (pages, backlog_turn) = (&budgets.auditor_pages, budgets.urgent_backlogs.try_acquire().ok());
            goal = if backlog_turn.is_some() { goal } else { 0 };
        }
    }
    link.finish(parameters.timeout()).await;
    Ok(())
}

/// Whether `blocks` is one block that fails here too. Serving checks only the disk's checksums.
fn is_bad(node: &Node, blocks: Span) -> Result<bool> {
    let (roster, number) = (node.enrolled().context("this node is not enrolled")?, blocks.first());
    let fails = |block: Vec<u8>| {
        VerifiedBlock::verify(&block, &node.id, number, &roster.fleet, &mut Default::default()).is_err()
    };
    Ok(blocks.count() == 1 && node.store.log.read(&node.id, number)?.map_or(true, fails))
}

/// Offers what is due, up to block `limit` and in at `most` so many blocks.
fn respond(node: &Node, challenge: Signed<Challenge>, limit: u64, most: usize) -> Result<(Response, Vec<Vec<u8>>)> {
    let due = node.logger.enclave().due(challenge.clone())?;
    let page = due.and_then(|due| Span::new(due.first(), due.last().min(limit))).map(|due| read_page(node, due, most));
    // Trouble with the disk is no reason to call a block lost, or to stay silent.
    let page = page.transpose().inspect_err(|error| log::warn!("cannot read the log: {error:#}"));
    let (offer, blocks) = page.ok().flatten().unwrap_or((Offer::Nothing, Vec::new()));
    Ok((node.logger.enclave().respond(challenge, offer, custos_host::now())?, blocks))
}

/// Either the readable blocks at the beginning of `due`, or the lost ones.
fn read_page(node: &Node, due: Span, most: usize) -> Result<(Offer, Vec<Vec<u8>>)> {
    let first = due.first();
    let (blocks, loss) = crate::serving::read_run(&node.store.log, &node.id, due, most, PAGE_BYTES)?;
    let Some(loss) = loss.filter(|_| blocks.is_empty()) else {
        return Ok((
            Offer::Blocks { first, digests: blocks.iter().map(|block| transfer_digest(block)).collect() },
            blocks,
        ));
    };
    let mut last = first;
    while last < due.last().min(first + MAX_LOST_PER_RESPONSE - 1)
        && node.store.log.read(&node.id, last + 1)? == Err(loss)
    {
        last += 1;
    }
    let blocks = Span::new(first, last).context("no block is lost")?;
    log::warn!("block {blocks} of this node's log is lost before it was replicated; telling the auditor");
    Ok((Offer::Lost { blocks, loss }, Vec::new()))
}
