//! This node as the target of an audit: it responds, sends the blocks that are due, and takes receipts for them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use custos_evidence::audit::{Challenge, Custody, Invitation, Offer, Receipt, Response};
use custos_evidence::block_key::ChainCache;
use custos_evidence::roster::Parameters;
use custos_evidence::stored::IntactBlock;
use custos_evidence::{Fleet, Name, NodeId, Signed, SignedRoster, Span, Verified};

use super::page::{Page, SharedPage};
use crate::lots::Consignment;
use crate::machine::{Budget, Next};
use crate::node::{Context, Node, Step, Work};
use crate::replication::PageSize;
use crate::wire::{Request, Verdict};
use crate::{access, timing};

/// What the invited auditors get first.
#[derive(Clone, Copy)]
pub(crate) enum Invited {
    ForTheHead,
    ForUrgentBlock(u64),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Opening {
    Challenged,
    /// The auditor comes more often than honest draws would bring it, and gets only the head.
    OverFairShare,
    Invited,
    /// Invited for a block that has just been committed.
    Urgent,
    /// Invited as a rank of a lot. It has the blocks that the holder is still to get.
    Delivery(Consignment),
}

pub(crate) fn answer_challenge(cx: &mut Context<'_>, challenge: Verified<Signed<Challenge>>, fleet: &Fleet) -> Step {
    tracing::debug!("challenged by {}", challenge.auditor);
    cx.state.lots.handle_sign_of_life(&challenge.auditor.name);
    let gets_bodies = cx.state.agenda.handle_challenge(&challenge.auditor.name, fleet, cx.now.monotonic);
    Answer::begin(cx, challenge, if gets_bodies { Opening::Challenged } else { Opening::OverFairShare }, fleet)
}

/// The audit in which a drawn holder gets its blocks.
pub(crate) fn hand_over(
    cx: &mut Context<'_>,
    challenge: Verified<Signed<Challenge>>,
    consignment: Consignment,
    fleet: &Fleet,
) -> Step {
    Answer::begin(cx, challenge, Opening::Delivery(consignment), fleet)
}

/// Whether any auditor gets this node's blocks by coming for them.
pub(super) fn takes_first_comers(node: &Node) -> bool {
    let is_any_served =
        |fleet: &Fleet| fleet.auditors_of(&node.id.name).any(|it| fleet.serves_first_comer(&node.id, it));
    !node.lots.are_drawn() || node.roster.as_ref().is_some_and(|roster| is_any_served(&roster.fleet))
}

/// An exchange that makes one try to get the durable blocks their copies now.
pub(crate) fn seek_copies(cx: &mut Context<'_>) -> Step {
    let head = cx.state.log.head();
    cx.state.lots.hurry(head);
    if takes_first_comers(cx.state) {
        return invite(cx, Invited::ForTheHead);
    }
    let patience = cx.state.require_enrolled()?.fleet.parameters(&cx.state.id.name).timeout();
    cx.wait_until(move |node| node.log.watermark >= head, Some(patience), |_, _| Next::end())
}

/// An exchange that has the enclave draw auditors, and lets each audit this node now. It ends when they all have.
pub(crate) fn invite(cx: &mut Context<'_>, invited: Invited) -> Step {
    let roster = cx.state.require_enrolled()?;
    ensure!(cx.state.has_log_in(&roster.fleet), "nobody keeps an auditor's log");
    let draw = move |work: &mut Work<'_>| match invited {
        Invited::ForTheHead => Ok(work.host.enclave().invite()?),
        Invited::ForUrgentBlock(block) => Ok(work.host.enclave().invite_for(block)?),
    };
    let opening = if matches!(invited, Invited::ForTheHead) { Opening::Invited } else { Opening::Urgent };
    cx.job(draw, move |cx, invitation| {
        for auditor in invitation.unchecked().auditors.clone() {
            let roster = Arc::clone(&roster);
            let invitation = invitation.clone();
            cx.spawn("an invited audit", move |cx| invite_one(cx, roster, invitation, &auditor, opening));
        }
        cx.join(|_, _: Vec<Result<()>>| Next::end())
    })
}

fn invite_one(
    cx: &mut Context<'_>,
    roster: Arc<SignedRoster>,
    invitation: Signed<Invitation>,
    auditor: &Name,
    opening: Opening,
) -> Step {
    let auditor = roster.fleet.node(auditor).context("it has left the roster")?;
    let key = auditor.transport_key;
    let wait = roster.fleet.parameters(&cx.state.id.name).timeout();
    cx.ask(auditor.into(), Request::Invite(invitation), wait, move |cx, challenge| {
        let challenge = access::own_challenge(challenge?, &key, &cx.state.id, &roster.fleet);
        let challenge = challenge.context("it sent a challenge that is not its own")?;
        Answer::begin(cx, challenge, opening, &roster.fleet)
    })
}

/// For each page: make room, respond, send the blocks, and take the verdict.
struct Answer {
    auditor: NodeId,
    parameters: Parameters,
    opening: Opening,
    /// The last block to give out. With none, the auditor gets only the head.
    goal: Option<u64>,
    /// No block is given out after this. The next audit takes over.
    bound: Duration,
    is_first_page: bool,
    /// When the last page began to go out, and its bytes.
    page_sent: Option<(Duration, usize)>,
}

impl Answer {
    fn begin(cx: &mut Context<'_>, challenge: Verified<Signed<Challenge>>, opening: Opening, fleet: &Fleet) -> Step {
        let parameters = fleet.parameters(&cx.state.id.name);
        let bound = cx.after(timing::audit_bound(&parameters));
        let auditor = challenge.auditor.clone();
        let answer = Self { auditor, parameters, opening, goal: None, bound, is_first_page: true, page_sent: None };
        let challenge = challenge.into_signed();
        match opening {
            Opening::OverFairShare => {
                cx.exercised("fair share");
                cx.state.audits.answered += 1;
                answer.make_room(cx, challenge)
            }
            Opening::Delivery(consignment) => {
                cx.state.audits.answered += 1;
                Self { goal: Some(consignment.blocks.last()), ..answer }.make_room(cx, challenge)
            }
            Opening::Urgent => answer.on_committed(cx, challenge),
            Opening::Challenged | Opening::Invited => cx.quick_job(
                |work| Ok(work.host.hurry()),
                move |cx, latest| {
                    let latest = latest?;
                    let is_durable = move |node: &Node| node.log.head() >= latest;
                    let patience = Some(timing::commit_wait(&parameters));
                    cx.wait_until(is_durable, patience, |cx, _| answer.on_committed(cx, challenge))
                },
            ),
        }
    }

    fn on_committed(mut self, cx: &mut Context<'_>, challenge: Signed<Challenge>) -> Step {
        let is_declining = cx.state.agenda.is_declining(&self.auditor.name, cx.now.monotonic);
        if is_declining {
            cx.exercised("declining auditor");
        }
        let is_served = cx.state.require_enrolled()?.fleet.serves_first_comer(&cx.state.id, &self.auditor.name);
        self.goal = Some(cx.state.log.head()).filter(|head| *head > 0 && is_served && !is_declining);
        cx.state.audits.answered += 1;
        self.make_room(cx, challenge)
    }

    fn is_urgent_page(&self) -> bool {
        self.opening == Opening::Urgent && self.is_first_page
    }

    fn consignment(&self) -> Option<Consignment> {
        if let Opening::Delivery(consignment) = self.opening { Some(consignment) } else { None }
    }

    fn own_budget(&self) -> Budget {
        Budget::PageFor(self.auditor.name.clone())
    }

    fn make_room(self, cx: &mut Context<'_>, challenge: Signed<Challenge>) -> Step {
        if self.goal.is_none() {
            return self.respond(cx, challenge, None);
        }
        let claims = match self.opening {
            Opening::Delivery(Consignment { is_urgent: true, .. }) => vec![(Budget::UrgentPages, 1)],
            Opening::Delivery(_) => vec![(Budget::AuditorPages, 1)],
            _ if self.is_urgent_page() => vec![(Budget::UrgentPages, 1)],
            _ => vec![(self.own_budget(), 1), (Budget::AuditorPages, 1)],
        };
        // The first response must come within µ. A drawn holder waits longer.
        let is_hurried = self.is_first_page && self.consignment().is_none();
        let patience = if is_hurried { timing::commit_wait(&self.parameters) } else { timing::WORK } / 2;
        cx.acquire(claims, Some(patience), |cx, has_room| {
            // With no room for a page in time, the head alone is still a valid answer.
            let up_to = self.goal.filter(|_| has_room && !cx.has_passed(self.bound));
            self.respond(cx, challenge, up_to)
        })
    }

    fn respond(self, cx: &mut Context<'_>, challenge: Signed<Challenge>, up_to: Option<u64>) -> Step {
        let mut size = PageSize::of(&cx.limits());
        // If a second invitation finds the urgent block gone, the backlog must not take its place.
        if self.is_urgent_page() {
            size.blocks = 1;
        }
        let from = self.consignment().map(|consignment| consignment.blocks.first());
        let shared = self.consignment().map(|it| cx.state.lots.page_of(it.delivery)).unwrap_or_default();
        cx.job(
            move |work| sign_response(work, challenge, from, up_to, size, &shared),
            |cx, (response, page)| self.on_response_signed(cx, response, page),
        )
    }

    fn on_response_signed(mut self, cx: &mut Context<'_>, response: Response, page: Page) -> Step {
        if self.is_first_page && matches!(self.opening, Opening::Challenged | Opening::OverFairShare) {
            cx.reply(&response);
        } else {
            cx.send(&response);
        }
        if page.blocks.is_empty() {
            return self.on_page_sent(cx, response.offer);
        }
        if let Some(consignment) = self.consignment() {
            let bytes = page.bytes();
            self.page_sent = Some((cx.now.monotonic, bytes));
            let slow_at = cx.after(self.parameters.timeout() + timing::transfer(bytes));
            cx.state.lots.wait_for(consignment.delivery, &self.auditor.name, slow_at);
        }
        page.blocks.into_iter().for_each(|block| cx.send_shared(block));
        cx.flush(|cx| self.on_page_sent(cx, response.offer))
    }

    fn on_page_sent(self, cx: &mut Context<'_>, offer: Offer) -> Step {
        let own_budget = self.own_budget();
        cx.release(&Budget::UrgentPages);
        cx.release(&Budget::AuditorPages);
        if offer.span().is_none() {
            cx.release(&own_budget);
        }
        // An auditor that has died in this audit may be back with another long before the wait for its verdict is over.
        let presumed_dead_at = cx.after(self.parameters.timeout());
        if let Some(consignment) = self.consignment() {
            cx.state.lots.wait_for(consignment.delivery, &self.auditor.name, presumed_dead_at);
        }
        let verdict = cx.receive(timing::WORK * 2, |cx, verdict| self.on_verdict(cx, offer, verdict))?;
        Ok(verdict.releasing_at(presumed_dead_at, own_budget))
    }

    fn on_verdict(mut self, cx: &mut Context<'_>, offer: Offer, verdict: Verdict) -> Step {
        if let Some((sent_at, bytes)) = self.page_sent.take().filter(|_| verdict.receipts.held.is_some()) {
            cx.state.lots.pace.handle_page(bytes, cx.now.monotonic - sent_at);
        }
        if offer.span().is_some() && self.consignment().is_none() {
            let was_taken = verdict.receipts.iter().next().is_some();
            cx.state.agenda.handle_page_end(&self.auditor.name, was_taken, self.parameters.period(), cx.now.monotonic);
        }
        self.take_receipts(cx, offer, verdict)
    }

    fn take_receipts(mut self, cx: &mut Context<'_>, offer: Offer, mut verdict: Verdict) -> Step {
        let Some(receipt) = verdict.receipts.held.take().or_else(|| verdict.receipts.lost.take()) else {
            return self.on_page_settled(cx, verdict.next.filter(|_| offer.span().is_some()));
        };
        // The enclave checks the signature, and that it has made such an offer at some time. These two checks tie the
        // receipt to this very page.
        let Receipt { auditor, blocks, custody, time, .. } = receipt.unchecked().clone();
        ensure!(auditor == self.auditor, "{} brought another's receipt", self.auditor);
        let was_offered = offer.span().and_then(|offered| offered.overlap(blocks)) == Some(blocks);
        ensure!(was_offered, "{auditor} signed for blocks that it was not offered");
        let claims_bad_block = custody == Custody::LossNoted && !matches!(offer, Offer::Lost { .. });
        let is_held_back = self.consignment().is_some_and(|it| cx.state.lots.holds_back_receipts(it.delivery));
        let take = move |work: &mut Work<'_>| {
            ensure!(!claims_bad_block || is_bad(work, blocks)?, "an auditor called a good block bad");
            if is_held_back {
                return Ok(Some(receipt));
            }
            work.host.take_receipt(receipt)?;
            Ok(None)
        };
        cx.job(take, move |cx, held_back| {
            if let Opening::Delivery(consignment) = &mut self.opening {
                ensure!(blocks.first() == consignment.blocks.first(), "{auditor} left out blocks of its lot");
                cx.state.lots.handle_receipt(consignment.delivery, &auditor.name, blocks, held_back);
                match Span::new(blocks.last() + 1, consignment.blocks.last()) {
                    Some(rest) => consignment.blocks = rest,
                    None => self.goal = None,
                }
            }
            cx.state.clocks.observe(&auditor.name, time, cx.now.monotonic);
            self.take_receipts(cx, offer, verdict)
        })
    }

    fn on_page_settled(mut self, cx: &mut Context<'_>, next: Option<Signed<Challenge>>) -> Step {
        cx.release(&self.own_budget());
        // The enclave verifies it before it says what is due.
        let Some(challenge) = next.filter(|next| next.unchecked().auditor == self.auditor) else {
            return cx.finish(self.parameters.timeout(), |_| Next::end());
        };
        if self.is_urgent_page() && !cx.try_acquire(Budget::UrgentBacklogs) {
            self.goal = None;
        }
        self.is_first_page = false;
        self.make_room(cx, challenge)
    }
}

/// Whether `blocks` is one block that fails here too. Serving checks only the disk's checksums.
fn is_bad(work: &Work<'_>, blocks: Span) -> Result<bool> {
    let (me, fleet) = (&work.brief.me, work.fleet()?);
    let fails =
        |block: Vec<u8>| IntactBlock::verify(&block, me, blocks.first(), fleet, &mut ChainCache::default()).is_err();
    Ok(blocks.count() == 1 && work.host.log().read(me, blocks.first())?.map_or(true, fails))
}

/// Offers the blocks up to `up_to`: from block `from` on, or else those that the enclave finds due.
fn sign_response(
    work: &Work<'_>,
    challenge: Signed<Challenge>,
    from: Option<u64>,
    up_to: Option<u64>,
    size: PageSize,
    shared: &SharedPage,
) -> Result<(Response, Page)> {
    let due = match (from, up_to) {
        (_, None) => None,
        (Some(from), Some(up_to)) => Span::new(from, up_to),
        (None, Some(_)) => work.host.enclave().due(challenge.clone())?,
    };
    let wanted = due.zip(up_to).and_then(|(due, up_to)| Span::new(due.first(), due.last().min(up_to)));
    // Trouble with the disk is no reason to call a block lost, or to stay silent.
    let page = wanted.and_then(|wanted| {
        shared.read(work, wanted, size).inspect_err(|error| tracing::warn!("cannot read the log: {error:#}")).ok()
    });
    let page = page.unwrap_or(Page::EMPTY);
    Ok((work.host.enclave().respond(challenge, page.offer.clone(), work.host.wall_clock())?, page))
}
