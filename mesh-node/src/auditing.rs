//! This node as an auditor.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, bail};
use custos_enclave::Gate;
use custos_evidence::audit::{Accusation, Challenge, Custody, Invitation, Offer, Receipt, Response, Sighting};
use custos_evidence::block_key::ChainCache;
use custos_evidence::finding::Finding;
use custos_evidence::header::{Flags, SignedHeader};
use custos_evidence::note::Note;
use custos_evidence::{NodeId, Signed, Span};
use custos_host::fleet_file::SignedRoster;
use custos_net::Link;
use custos_protocol::wire::{Denial, MAX_MESSAGE_BYTES, Observation, Request, Verdict};
use custos_protocol::{BlockFault, Examination, timing};
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::node::Node;

/// A signed challenge, and the header that it quotes.
struct Question {
    challenge: Signed<Challenge>,
    quoted: Option<Sighting>,
}

/// Gives the challenge back if no valid response came within µ and nothing excuses that.
pub(crate) async fn audit(node: &Arc<Node>, target: &NodeId) -> Result<Option<Accusation>> {
    let _turn = node.budgets.audits.acquire().await?;
    if !node.takes_replicas() {
        return Ok(None);
    }
    let roster = node.enrolled().context("this node is not enrolled")?;
    let (fleet, parameters) = (&roster.fleet, roster.fleet.parameters(&target.name));
    let peer = fleet.active(target).context("it has left the roster")?;
    let (began, question) = (Instant::now(), ask_about(node, target).await?);
    let request = Request::Challenge(question.challenge.clone());
    node.counters.made.fetch_add(1, Ordering::Relaxed);

    let deadline = Instant::now() + parameters.timeout();
    while Instant::now() < deadline {
        let retry_at = deadline.min(Instant::now() + timing::retry_interval(&parameters));
        let answer = node.net.ask(peer.into(), &request, MAX_MESSAGE_BYTES, deadline - Instant::now());
        match timeout_at(deadline, answer).await.unwrap_or(Err(custos_net::Error::Timeout)) {
            Ok((response, link)) => match Page::open(&question, response, &roster, ChainCache::default()) {
                Ok(page) => {
                    let records = follow(node, link, question, page, false).await?;
                    log::debug!("audited {target}: {records} records in {} µs", began.elapsed().as_micros());
                    return Ok(None);
                }
                Err(error) => log::debug!("{target} gave no valid response: {error}"),
            },
            Err(error @ custos_net::Error::Incompatible) => return Err(error.into()),
            Err(error) => log::debug!("{target} gave no response: {error}"),
        }
        sleep_until(retry_at).await;
    }
    node.counters.unanswered.fetch_add(1, Ordering::Relaxed);
    let is_excused = node.sightings.lock().is_excused(target, parameters.shutdown_grace(), node.clock());
    Ok((!is_excused).then_some(question.challenge))
}

/// Audits the inviter over the stream that it opened, so it need not be dialled.
pub(crate) async fn accept_invitation(node: &Arc<Node>, mut link: Link, invitation: Signed<Invitation>) -> Result<()> {
    let Some(roster) = node.enrolled() else { return Ok(link.deny(Denial::Unable).await?) };
    let is_valid = |invitation: &&Invitation| {
        let inviter = roster.fleet.active(&invitation.node);
        invitation.auditors.contains(&node.id.name) && inviter.is_some_and(|it| it.transport_key == *link.peer())
    };
    let Some(Invitation { node: target, .. }) = invitation.verify(&roster.fleet).ok().filter(is_valid) else {
        return Ok(link.deny(Denial::NotAllowed).await?);
    };
    let is_within_rate = node.agenda.lock().handle_invitation(&target.name, node.clock());
    let Some(_turn) = node.budgets.audits.try_acquire().ok().filter(|_| is_within_rate && node.takes_replicas()) else {
        return Ok(link.deny(Denial::Busy).await?);
    };
    let question = ask_about(node, target).await?;
    link.reply(Ok(&question.challenge)).await?;
    node.counters.made.fetch_add(1, Ordering::Relaxed);
    let response = link.receive(MAX_MESSAGE_BYTES, timing::WORK).await?;
    let page = Page::open(&question, response, &roster, ChainCache::default())?;
    follow(node, link, question, page, true).await.map(drop)
}

async fn ask_about(node: &Arc<Node>, target: &NodeId) -> Result<Question> {
    let target = target.clone();
    node.blocking(move |node| {
        let quoted = node.highest_known(&target)?;
        let known = quoted.as_ref().map(|quoted| quoted.unchecked().id());
        Ok(Question { challenge: node.logger.enclave().sign_challenge(target, known)?, quoted })
    })
    .await
}

/// Takes page after page, up to the head of the first response. Gives the number of records stored.
async fn follow(
    node: &Arc<Node>,
    mut link: Link,
    mut question: Question,
    mut page: Page,
    invited: bool,
) -> Result<u64> {
    let (target, goal) = (page.target().clone(), page.examination.head().header.number);
    let bound = Instant::now() + timing::audit_bound(&page.roster.fleet.parameters(&target.name));
    // An invited auditor gets the newest block first, so reaching the goal on the first page means nothing.
    let (mut may_have_skipped, mut records) = (invited, 0);
    loop {
        page = node.blocking(move |node| page.note_head(node, &question).map(|()| page)).await?;
        for _ in 0..page.examination.block_count() {
            let (bytes, _room) = node.receive_block(&mut link).await?;
            page = node.blocking(move |node| page.take_block(node, &bytes).map(|()| page)).await?;
        }
        let receipts;
        (receipts, page) = node.blocking(move |node| Ok((page.sign_receipts(node)?, page))).await?;

        records += page.records;
        let reached = receipts.iter().flatten().map(|receipt| receipt.unchecked().blocks.last()).max();
        let has_more = reached.is_some_and(|reached| std::mem::take(&mut may_have_skipped) || reached < goal);
        if !has_more || Instant::now() >= bound {
            link.send(&Verdict { receipts, next: None }).await?;
            link.finish(timing::WORK).await;
            return Ok(records);
        }
        question = ask_about(node, &target).await?;
        link.send(&Verdict { receipts, next: Some(question.challenge.clone()) }).await?;
        page = Page::open(&question, link.receive(MAX_MESSAGE_BYTES, timing::WORK).await?, &page.roster, page.cache)?;
    }
}

/// One response and its blocks, on their way into the store.
struct Page {
    examination: Examination,
    roster: Arc<SignedRoster>,
    cache: ChainCache,
    ticket: Option<custos_store::WriteTicket>,
    /// Blocks that a stored finding accounts for.
    lost: Option<Span>,
    /// The headers of good blocks that are flagged rewritten.
    rewritten: Vec<SignedHeader>,
    /// After a fault, or with no room, the rest of the page is read and ignored.
    is_over: bool,
    records: u64,
}

impl Page {
    fn open(
        question: &Question,
        response: Response,
        roster: &Arc<SignedRoster>,
        mut cache: ChainCache,
    ) -> Result<Self> {
        let examination = Examination::open(question.challenge.unchecked(), response, &roster.fleet, &mut cache)?;
        Ok(Self {
            examination,
            roster: Arc::clone(roster),
            cache,
            ticket: None,
            lost: None,
            rewritten: Vec::new(),
            is_over: false,
            records: 0,
        })
    }

    fn target(&self) -> &NodeId {
        &self.examination.head().header.node
    }

    fn note_head(&mut self, node: &Node, question: &Question) -> Result<()> {
        let response = self.examination.response();
        node.outbox.observe(Observation::Head(response.head.clone()));
        node.clocks.lock().observe(&self.target().name, self.examination.head().time, node.clock());
        let quoted = question.quoted.as_ref();
        if let Some(fork) =
            quoted.and_then(|quoted| self.examination.regression(question.challenge.unchecked(), quoted))
        {
            node.keep_finding(fork)?;
        }
        node.observe(Sighting::Head(response.head.clone()))?;
        if let Offer::Lost { blocks, .. } = response.offer
            && node.has_room_for(self.target())?
        {
            node.keep_finding(Finding::Loss(response.clone()))?;
            self.lost = Some(blocks);
        }
        Ok(())
    }

    fn take_block(&mut self, node: &Node, bytes: &[u8]) -> Result<()> {
        self.is_over |= !node.has_room_for(self.target())?;
        if self.is_over {
            return Ok(());
        }
        let (number, replicas) = (self.examination.next_number(), &node.store.replicas);
        self.examination.share(&node.recent_blocks);
        let block = match self.examination.check_block(bytes, &self.roster.fleet, &mut self.cache) {
            Ok(block) => block,
            Err(fault) => return self.note_fault(node, number, fault),
        };
        self.ticket.get_or_insert_with(|| replicas.ticket());
        self.records += block.header().body.records;
        if block.header().flags.has(Flags::REWRITTEN) {
            self.rewritten.push(block.signed_header().clone());
        }
        node.keep_replica(&block)
    }

    fn note_fault(&mut self, node: &Node, number: u64, fault: BlockFault) -> Result<()> {
        self.is_over = true;
        match fault {
            BlockFault::Tampered(finding) => node.keep_finding(*finding).map(|()| self.lost = Span::single(number)),
            BlockFault::Fork(finding) => node.keep_finding(*finding),
            BlockFault::Unproven(error) if self.examination.held().is_none() => bail!("block {number}: {error}"),
            BlockFault::Unproven(_) => Ok(()),
        }
    }

    fn sign_receipts(&self, node: &Node) -> Result<[Option<Signed<Receipt>>; 2]> {
        let sign = |blocks, custody| {
            node.logger.enclave().sign_receipt(
                self.examination.head().header.clone(),
                blocks,
                custody,
                custos_host::now(),
            )
        };
        let mut held = None;
        if let Some(((blocks, custody, last), ticket)) = self.examination.held().zip(self.ticket.as_ref()) {
            node.store.replicas.sync(ticket)?;
            self.rewritten.iter().filter(|it| *it != last).try_for_each(|header| node.keep_receipt_for(header))?;
            let receipt = sign(blocks, custody)?;
            node.keep_note(&Note::Receipt { receipt: receipt.clone(), last: last.clone() })?;
            held = Some(receipt);
        }
        Ok([held, self.lost.map(|blocks| sign(blocks, Custody::LossNoted)).transpose()?])
    }
}
