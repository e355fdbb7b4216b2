//! This node as an auditor: it challenges a target, stores the pages that follow, and signs for them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail};
use custos_evidence::audit::{Accusation, Challenge, Custody, Offer, Response, Sighting};
use custos_evidence::block::MAX_BLOCK_BYTES;
use custos_evidence::block_key::ChainCache;
use custos_evidence::finding::Finding;
use custos_evidence::roster::Parameters;
use custos_evidence::{Fleet, Name, NodeId, Signed, SignedRoster, Span, Verified};

use super::sightings::keep_proof;
use super::{
    BlockFault, Cause, Examination, Invited, ROUND_AUDIT, SECOND_AUDIT, Task, WITNESS_AUDIT, invite, with_highest_known,
};
use crate::machine::{Budget, Next, Peer, StreamError, Then};
use crate::node::{Context, Node, Step, Work};
use crate::replication::Intake;
use crate::timing;
use crate::wire::{Denial, Gossip, Observation, Receipts, Request, Verdict};

/// Starts what the agenda has due, and says when it will have more.
pub(crate) fn follow_agenda(cx: &mut Context<'_>, fleet: &Fleet) -> Option<Duration> {
    while let Some(task) = cx.state.agenda.poll(fleet, cx.now.monotonic) {
        match task {
            Task::DrawRound => cx.start("a round", draw_round),
            Task::Audit { target, cause } => cx.start(ROUND_AUDIT, |cx| audit_for(cx, target, cause)),
            Task::Invite => cx.start("an invitation", |cx| invite(cx, Invited::ForTheHead)),
            Task::Meet { witness } => cx.start("a greeting", move |cx| meet(cx, &witness)),
            Task::Gossip(accusation) => cx.publish(Gossip::Unanswered(accusation)),
            Task::ReportSilence(accusation) => cx.state.outboxes.observe(Observation::Silence(accusation)),
        }
    }
    cx.state.agenda.wake_at(fleet)
}

/// Audits the inviter over the stream that it opened, so it need not be dialled.
pub(crate) fn accept_invitation(cx: &mut Context<'_>, target: NodeId, roster: Arc<SignedRoster>) -> Step {
    let is_within_rate = cx.state.agenda.handle_invitation(&target.name, cx.now.monotonic);
    if !(is_within_rate && cx.state.lifecycle.takes_replicas() && cx.try_acquire(Budget::Audits)) {
        return cx.deny(Denial::Busy);
    }
    Audit::new(cx, target, roster, Occasion::Invitation).challenge_inviter(cx, ChainCache::default())
}

/// The audit in which this node gets blocks of a lot.
pub(crate) fn take_delivery(
    cx: &mut Context<'_>,
    origin: NodeId,
    blocks: Span,
    cache: ChainCache,
    roster: Arc<SignedRoster>,
) -> Step {
    Audit::new(cx, origin, roster, Occasion::Delivery { up_to: blocks.last() }).challenge_inviter(cx, cache)
}

/// Only the connection matters, so it does no harm that a node of release 0.1 refuses the request.
fn meet(cx: &mut Context<'_>, witness: &Name) -> Step {
    let roster = cx.state.require_enrolled()?;
    let witness = roster.fleet.node(witness).context("it has left the roster")?;
    let (request, wait) =
        (Request::Greeting { head: cx.state.log.head() }, roster.fleet.parameters(&cx.state.id.name).timeout());
    cx.ask(witness.into(), request, wait, |_, _: Result<(), _>| Next::end())
}

fn draw_round(cx: &mut Context<'_>) -> Step {
    cx.job(
        |work| Ok(work.host.enclave().draw_round()?),
        |cx, targets| {
            cx.state.agenda.handle_round(targets);
            Next::end()
        },
    )
}

/// However the audit ends, the agenda hears of it.
fn audit_for(cx: &mut Context<'_>, target: NodeId, cause: Cause) -> Step {
    let what = if cause == Cause::Round { ROUND_AUDIT } else { WITNESS_AUDIT };
    audit_once(cx, what, target.clone(), move |cx, ending| {
        let Ending::KeptBack(first) = ending else { return conclude(cx, &target, cause, ending) };
        // A target that is busy, or that has committed just now, also answers so. But seldom twice.
        cx.sleep(first.pause, move |cx| {
            audit_once(cx, SECOND_AUDIT, target.clone(), move |cx, ending| match ending {
                Ending::KeptBack(second) if second.watermark < first.block => {
                    cx.exercised("blocks kept back");
                    cx.state.audits.unanswered += 1;
                    conclude(cx, &target, cause, Ending::Unanswered(Box::new(second.challenge)))
                }
                ending => conclude(cx, &target, cause, ending),
            })
        })
    })
}

fn audit_once(cx: &mut Context<'_>, what: &'static str, target: NodeId, then: impl Then<Node, Ending>) -> Step {
    cx.call(
        what,
        |cx| cx.acquire([(Budget::Audits, 1)], None, |cx, _| Challenging::begin(cx, target)),
        |cx, ending: Result<Ending>| then(cx, ending.unwrap_or(Ending::NothingToReport)),
    )
}

fn conclude(cx: &mut Context<'_>, target: &NodeId, cause: Cause, ending: Ending) -> Step {
    let unanswered = if let Ending::Unanswered(accusation) = ending { Some(*accusation) } else { None };
    cx.state.agenda.handle_audit_end(target, cause, unanswered);
    Next::end()
}

enum Ending {
    NothingToReport,
    /// No valid response came within µ, and no signed stop excuses that.
    Unanswered(Box<Accusation>),
    KeptBack(Box<KeptBack>),
}

/// A head came without a block that, by its own watermark, was due to this node.
struct KeptBack {
    challenge: Accusation,
    block: u64,
    watermark: u64,
    /// Before the second audit.
    pause: Duration,
}

/// A signed challenge, and the header that it quotes.
#[derive(Clone)]
struct Question {
    challenge: Signed<Challenge>,
    quoted: Option<Verified<Sighting>>,
}

fn ask_about(cx: &mut Context<'_>, target: NodeId, then: impl Then<Node, Question>) -> Step {
    with_highest_known(cx, target.clone(), |cx, quoted| {
        let quoted = quoted?;
        let sign = move |work: &mut Work<'_>| {
            let challenge = work.host.enclave().sign_challenge(target, quoted.as_ref().map(|header| header.id()))?;
            Ok(Question { challenge, quoted })
        };
        cx.quick_job(sign, |cx, question| then(cx, question?))
    })
}

/// An audit until its first valid response. The challenge is sent again and again, until µ is over.
struct Challenging {
    audit: Audit,
    peer: Peer,
    question: Question,
    deadline: Duration,
}

impl Challenging {
    fn begin(cx: &mut Context<'_>, target: NodeId) -> Step {
        if !cx.state.lifecycle.takes_replicas() {
            return Next::end_with(Ending::NothingToReport);
        }
        let roster = cx.state.require_enrolled()?;
        let peer = roster.fleet.active(&target).context("it has left the roster")?.into();
        let audit = Audit::new(cx, target.clone(), roster, Occasion::Challenge { is_owed_bodies: false });
        ask_about(cx, target, |cx, question| {
            cx.state.audits.made += 1;
            let deadline = cx.after(audit.parameters.timeout());
            Self { audit, peer, question, deadline }.send(cx)
        })
    }

    fn send(mut self, cx: &mut Context<'_>) -> Step {
        let Audit { target, roster, occasion, .. } = &mut self.audit;
        let is_within_share = cx.state.agenda.handle_own_challenge(&target.name, &roster.fleet, cx.now.monotonic);
        // With older terms than the roster's, it is not known whether lots have begun.
        let are_terms_current = roster.fleet.terms().is_none() || roster.fleet.has_its_own_terms();
        let is_first_come = are_terms_current && roster.fleet.lots_begin(target).is_none();
        *occasion = Occasion::Challenge { is_owed_bodies: is_within_share && is_first_come };
        let retry_at = self.deadline.min(cx.after(timing::retry_interval(&self.audit.parameters)));
        let request = Request::Challenge(self.question.challenge.clone());
        cx.ask_by(self.peer.clone(), request, self.deadline, move |cx, reply| match reply {
            Ok(response) => self.on_response(cx, response, retry_at),
            Err(error @ StreamError::Incompatible) => Err(error.into()),
            Err(error) => self.on_failed_try(cx, error.into(), retry_at),
        })
    }

    fn on_response(self, cx: &mut Context<'_>, response: Response, retry_at: Duration) -> Step {
        let open = self.audit.opening(&self.question, response, ChainCache::default());
        cx.try_job(open, move |cx, page| match page {
            Ok(page) => self.audit.on_page_opened(cx, &self.question, page),
            Err(error) => self.on_failed_try(cx, error, retry_at),
        })
    }

    fn on_failed_try(self, cx: &mut Context<'_>, error: anyhow::Error, retry_at: Duration) -> Step {
        cx.close();
        cx.note_failure("a challenge", error);
        cx.sleep(retry_at.saturating_sub(cx.now.monotonic), |cx| {
            if cx.has_passed(self.deadline) {
                return self.on_silence(cx);
            }
            cx.exercised("retry");
            self.send(cx)
        })
    }

    fn on_silence(self, cx: &mut Context<'_>) -> Step {
        cx.state.audits.unanswered += 1;
        let grace = self.audit.parameters.shutdown_grace();
        if cx.state.sightings.is_excused(&self.audit.target, grace, cx.now.monotonic) {
            cx.exercised("excused silence");
            return Next::end_with(Ending::NothingToReport);
        }
        // On a thin link the response waits behind a block. Under first-come, a slow block must not excuse withholding.
        let is_by_lot = self.audit.roster.fleet.lots_begin(&self.audit.target).is_some();
        if is_by_lot && cx.used(&Budget::FrameFrom(self.peer.key)) > 0 {
            return Next::end_with(Ending::NothingToReport);
        }
        Next::end_with(Ending::Unanswered(Box::new(self.question.challenge)))
    }
}

/// An audit from its first response on. It takes page after page, up to the head of that response.
struct Audit {
    target: NodeId,
    roster: Arc<SignedRoster>,
    parameters: Parameters,
    occasion: Occasion,
    began: Duration,
    /// Set by the first response.
    goal: Option<Goal>,
    pages: u32,
    records: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Occasion {
    Challenge { is_owed_bodies: bool },
    Invitation,
    Delivery { up_to: u64 },
}

#[derive(Clone, Copy)]
struct Goal {
    block: u64,
    /// No page is begun after this. The next audit takes over.
    bound: Duration,
}

impl Audit {
    fn new(cx: &Context<'_>, target: NodeId, roster: Arc<SignedRoster>, occasion: Occasion) -> Self {
        let parameters = roster.fleet.parameters(&target.name);
        Self { target, roster, parameters, occasion, began: cx.now.monotonic, goal: None, pages: 0, records: 0 }
    }

    fn challenge_inviter(self, cx: &mut Context<'_>, cache: ChainCache) -> Step {
        ask_about(cx, self.target.clone(), |cx, question| {
            cx.reply(&question.challenge);
            cx.state.audits.made += 1;
            self.await_response(cx, question, cache)
        })
    }

    fn await_response(self, cx: &mut Context<'_>, question: Question, cache: ChainCache) -> Step {
        cx.receive(timing::WORK, |cx, response| {
            let open = self.opening(&question, response, cache);
            cx.quick_job(open, move |cx, page| self.on_page_opened(cx, &question, page?))
        })
    }

    /// The job that checks a response.
    fn opening(
        &self,
        question: &Question,
        response: Response,
        mut cache: ChainCache,
    ) -> impl FnOnce(&mut Work<'_>) -> Result<Box<Page>> + Send + use<> {
        let challenge = question.challenge.clone();
        let roster = Arc::clone(&self.roster);
        move |_| {
            let examination = Examination::open(challenge.unchecked(), response, &roster.fleet, &mut cache)?;
            let intake = Intake::default();
            Ok(Box::new(Page {
                challenge,
                examination,
                roster,
                cache,
                intake,
                received: 0,
                lost: None,
                is_over: false,
            }))
        }
    }

    fn on_page_opened(mut self, cx: &mut Context<'_>, question: &Question, mut page: Box<Page>) -> Step {
        let head = page.examination.head().clone();
        let bound = cx.after(timing::audit_bound(&self.parameters));
        let block = if let Occasion::Delivery { up_to } = self.occasion { up_to } else { head.header.number };
        self.goal.get_or_insert(Goal { block, bound });
        self.pages += 1;

        cx.state.outboxes.observe(Observation::Head(head.signed().clone()));
        cx.state.clocks.observe(&self.target.name, head.time, cx.now.monotonic);
        let challenge = question.challenge.unchecked();
        let regression = question.quoted.as_ref().and_then(|quoted| page.examination.regression(challenge, quoted));
        let conflict = cx.state.sightings.observe(head.into(), cx.now.monotonic);
        let forks: Vec<Finding> = regression.into_iter().chain(conflict).collect();
        if forks.is_empty() && !matches!(page.examination.offer(), Offer::Lost { .. }) {
            return self.take_blocks(cx, page);
        }
        let proofs = forks.clone();
        cx.try_job(
            move |work| page.keep_findings(work, proofs).map(|()| page),
            |cx, page| {
                // The sightings have moved on to the new branch, so no later audit would show these again.
                let page = page.inspect_err(|_| forks.into_iter().for_each(|fork| keep_proof(cx, fork)))?;
                self.take_blocks(cx, page)
            },
        )
    }

    fn take_blocks(self, cx: &mut Context<'_>, mut page: Box<Page>) -> Step {
        if page.received == page.examination.block_count() {
            let sign = move |work: &mut Work<'_>| Ok((page.sign_receipts(work)?, page));
            return cx.job(sign, |cx, (receipts, page)| self.on_signed(cx, receipts, *page));
        }
        page.received += 1;
        cx.receive_large(MAX_BLOCK_BYTES, |cx, bytes| {
            cx.job(
                move |work| page.take_block(work, &bytes).map(|()| page),
                |cx, page| {
                    cx.release_frame();
                    self.take_blocks(cx, page)
                },
            )
        })
    }

    fn on_signed(mut self, cx: &mut Context<'_>, receipts: Receipts, page: Page) -> Step {
        self.records += page.intake.records();
        let goal = self.goal.ok_or_else(|| anyhow!("no response has come"))?;
        let reached = receipts.iter().map(|receipt| receipt.unchecked().blocks.last()).max();
        // An invited auditor gets the newest block first, so reaching the goal on the first page means nothing.
        let may_have_skipped = self.occasion == Occasion::Invitation && self.pages == 1;
        let has_more = reached.is_some_and(|reached| may_have_skipped || reached < goal.block);
        if !has_more || cx.has_passed(goal.bound) {
            if reached.is_none() && page.examination.offer().span().is_some() {
                cx.state.agenda.handle_own_decline(&self.target.name, cx.now.monotonic);
            }
            let kept_back = self.kept_back(cx, &page, goal);
            cx.send(&Verdict { receipts, next: None });
            return cx.finish(timing::WORK, |cx| self.on_finished(cx, kept_back));
        }
        cx.exercised("further page");
        ask_about(cx, self.target.clone(), move |cx, question| {
            cx.send(&Verdict { receipts, next: Some(question.challenge.clone()) });
            self.await_response(cx, question, page.cache)
        })
    }

    /// Or else a taken host could give honest auditors heads, until r colluders have come for its blocks.
    fn kept_back(&self, cx: &Context<'_>, page: &Page, goal: Goal) -> Option<KeptBack> {
        let watermark = page.examination.head().watermark;
        // The target's bound for the audit has begun a little earlier than this node's.
        let is_in_time = cx.after(self.parameters.timeout().min(timing::WORK / 6)) < goal.bound;
        let is_due = self.occasion == Occasion::Challenge { is_owed_bodies: true } && watermark < goal.block;
        (is_due && is_in_time && *page.examination.offer() == Offer::Nothing).then(|| KeptBack {
            challenge: page.challenge.clone(),
            block: goal.block,
            watermark,
            pause: timing::retry_interval(&self.parameters),
        })
    }

    fn on_finished(self, cx: &mut Context<'_>, kept_back: Option<KeptBack>) -> Step {
        if matches!(self.occasion, Occasion::Challenge { .. }) {
            let micros = (cx.now.monotonic - self.began).as_micros();
            tracing::debug!("audited {}: {} records in {micros} µs", self.target, self.records);
        }
        let Some(kept_back) = kept_back else { return Next::end_with(Ending::NothingToReport) };
        let block = kept_back.block;
        cx.job(
            move |work| would_take(work, &self.target, block),
            |_, would_take| {
                Next::end_with(if would_take { Ending::KeptBack(Box::new(kept_back)) } else { Ending::NothingToReport })
            },
        )
    }
}

/// Whether this node has room for the block, and has neither it nor the word that it is lost.
fn would_take(work: &Work<'_>, origin: &NodeId, block: u64) -> Result<bool> {
    let replicas = work.host.replicas();
    if replicas.next_listed(origin, block)? == Some(block) || work.room_for(origin)?.is_err() {
        return Ok(false);
    }
    let accounts_for_it = |finding: Finding| match finding {
        Finding::Loss(response) => response.offer.span().is_some_and(|lost| lost.contains(block)),
        Finding::BadBlock { number, .. } => number == block,
        _ => false,
    };
    Ok(!replicas.findings(origin)?.any(accounts_for_it))
}

/// One response and its blocks, on their way into the store. Its methods are jobs.
struct Page {
    challenge: Signed<Challenge>,
    examination: Examination,
    roster: Arc<SignedRoster>,
    cache: ChainCache,
    intake: Intake,
    received: usize,
    /// Blocks that a stored finding accounts for.
    lost: Option<Span>,
    /// After a fault, or with no room, the rest of the page is read and ignored.
    is_over: bool,
}

impl Page {
    fn target(&self) -> &NodeId {
        &self.examination.head().header.node
    }

    fn keep_findings(&mut self, work: &mut Work<'_>, forks: Vec<Finding>) -> Result<()> {
        forks.into_iter().try_for_each(|fork| work.keep_finding(fork))?;
        if let Offer::Lost { blocks, .. } = *self.examination.offer()
            && work.has_room_for(self.target())?
        {
            work.keep_finding(Finding::Loss(self.examination.response()))?;
            self.lost = Some(blocks);
        }
        Ok(())
    }

    fn take_block(&mut self, work: &mut Work<'_>, bytes: &[u8]) -> Result<()> {
        self.is_over |= !work.has_room_for(self.target())?;
        if self.is_over {
            return Ok(());
        }
        let number = self.examination.chain().next_number();
        match self.examination.check_block(bytes, &self.roster.fleet, &mut self.cache, work.host.recent_blocks()) {
            Ok(block) => self.intake.keep(work, &block),
            Err(fault) => self.keep_fault(work, number, fault),
        }
    }

    fn keep_fault(&mut self, work: &mut Work<'_>, number: u64, fault: BlockFault) -> Result<()> {
        self.is_over = true;
        match fault {
            BlockFault::Tampered(finding) => {
                work.keep_finding(*finding)?;
                self.lost = Span::single(number);
            }
            BlockFault::Fork(finding) => work.keep_finding(*finding)?,
            BlockFault::Unproven(error) if self.examination.chain().held().is_none() => {
                bail!("block {number}: {error}")
            }
            BlockFault::Unproven(_) => {}
        }
        Ok(())
    }

    fn sign_receipts(&self, work: &mut Work<'_>) -> Result<Receipts> {
        let head = &self.examination.head().header;
        let held = self.intake.sign_for(work, self.examination.chain(), head)?;
        let sign_loss =
            |blocks| work.host.enclave().sign_receipt(head.clone(), blocks, Custody::LossNoted, work.host.wall_clock());
        Ok(Receipts { held, lost: self.lost.map(sign_loss).transpose()? })
    }
}
