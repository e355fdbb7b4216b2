//! This node as an auditor: it challenges a target, stores the pages that follow, and signs for them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail};
use custos_evidence::audit::{Accusation, Challenge, Custody, Offer, Response, Sighting};
use custos_evidence::block::MAX_BLOCK_BYTES;
use custos_evidence::block_key::ChainCache;
use custos_evidence::finding::Finding;
use custos_evidence::roster::Parameters;
use custos_evidence::{Fleet, NodeId, Signed, SignedRoster, Span, Verified};

use super::sightings::keep_proof;
use super::{BlockFault, Cause, Examination, Invited, ROUND_AUDIT, Task, WITNESS_AUDIT, invite, with_highest_known};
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
    let audit = Audit::new(cx, target, roster, true);
    ask_about(cx, audit.target.clone(), |cx, question| {
        cx.reply(&question.challenge);
        cx.state.audits.made += 1;
        audit.await_response(cx, question, ChainCache::default())
    })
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
    let audited = target.clone();
    cx.call(
        what,
        |cx| cx.acquire([(Budget::Audits, 1)], None, |cx, _| Challenging::begin(cx, audited)),
        move |cx, ending: Result<Ending>| {
            let unanswered = match ending {
                Ok(Ending::Unanswered(accusation)) => Some(*accusation),
                _ => None,
            };
            cx.state.agenda.handle_audit_end(&target, cause, unanswered);
            Next::end()
        },
    )
}

enum Ending {
    NothingToReport,
    /// No valid response came within µ, and no signed stop excuses that.
    Unanswered(Box<Accusation>),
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
        cx.job(sign, then)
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
        let audit = Audit::new(cx, target.clone(), roster, false);
        ask_about(cx, target, |cx, question| {
            cx.state.audits.made += 1;
            let deadline = cx.after(audit.parameters.timeout());
            Self { audit, peer, question, deadline }.send(cx)
        })
    }

    fn send(self, cx: &mut Context<'_>) -> Step {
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
        Next::end_with(Ending::Unanswered(Box::new(self.question.challenge)))
    }
}

/// An audit from its first response on. It takes page after page, up to the head of that response.
struct Audit {
    target: NodeId,
    roster: Arc<SignedRoster>,
    parameters: Parameters,
    is_invited: bool,
    began: Duration,
    /// Set by the first response.
    goal: Option<Goal>,
    pages: u32,
    records: u64,
}

#[derive(Clone, Copy)]
struct Goal {
    block: u64,
    /// No page is begun after this. The next audit takes over.
    bound: Duration,
}

impl Audit {
    fn new(cx: &Context<'_>, target: NodeId, roster: Arc<SignedRoster>, is_invited: bool) -> Self {
        let parameters = roster.fleet.parameters(&target.name);
        Self { target, roster, parameters, is_invited, began: cx.now.monotonic, goal: None, pages: 0, records: 0 }
    }

    fn await_response(self, cx: &mut Context<'_>, question: Question, cache: ChainCache) -> Step {
        cx.receive(timing::WORK, |cx, response| {
            cx.job(self.opening(&question, response, cache), move |cx, page| self.on_page_opened(cx, &question, page))
        })
    }

    /// The job that checks a response.
    fn opening(
        &self,
        question: &Question,
        response: Response,
        mut cache: ChainCache,
    ) -> impl FnOnce(&mut Work<'_>) -> Result<Box<Page>> + Send + use<> {
        let challenge = question.challenge.unchecked().clone();
        let roster = Arc::clone(&self.roster);
        move |_| {
            let examination = Examination::open(&challenge, response, &roster.fleet, &mut cache)?;
            let intake = Intake::default();
            Ok(Box::new(Page { examination, roster, cache, intake, received: 0, lost: None, is_over: false }))
        }
    }

    fn on_page_opened(mut self, cx: &mut Context<'_>, question: &Question, mut page: Box<Page>) -> Step {
        let head = page.examination.head().clone();
        let bound = cx.after(timing::audit_bound(&self.parameters));
        self.goal.get_or_insert(Goal { block: head.header.number, bound });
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
        let may_have_skipped = self.is_invited && self.pages == 1;
        let has_more = reached.is_some_and(|reached| may_have_skipped || reached < goal.block);
        if !has_more || cx.has_passed(goal.bound) {
            cx.send(&Verdict { receipts, next: None });
            return cx.finish(timing::WORK, |cx| self.on_finished(cx));
        }
        cx.exercised("further page");
        ask_about(cx, self.target.clone(), move |cx, question| {
            cx.send(&Verdict { receipts, next: Some(question.challenge.clone()) });
            self.await_response(cx, question, page.cache)
        })
    }

    fn on_finished(self, cx: &Context<'_>) -> Step {
        if !self.is_invited {
            let micros = (cx.now.monotonic - self.began).as_micros();
            tracing::debug!("audited {}: {} records in {micros} µs", self.target, self.records);
        }
        Next::end_with(Ending::NothingToReport)
    }
}

/// One response and its blocks, on their way into the store. Its methods are jobs.
struct Page {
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
        let held = self.intake.sign_for(work, self.examination.chain(), Some(head))?;
        let sign_loss =
            |blocks| work.host.enclave().sign_receipt(head.clone(), blocks, Custody::LossNoted, work.host.wall_clock());
        Ok(Receipts { held: held.map(|(receipt, _)| receipt), lost: self.lost.map(sign_loss).transpose()? })
    }
}
