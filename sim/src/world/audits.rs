//! Both sides of an audit, as messages. `protocol` and the enclave make every decision that the daemon leaves to them.

use std::rc::Rc;

use custos_enclave::Gate;
use custos_evidence::audit::{
    Accusation, Challenge, Custody, Loss, MAX_PAGE_BLOCKS, Offer, Receipt, Response, Sighting,
};
use custos_evidence::block::{VerifiedBlock, transfer_digest};
use custos_evidence::finding::Finding;
use custos_evidence::header::Flags;
use custos_evidence::note::Note;
use custos_evidence::{NodeId, Signed, Span, Statement};
use custos_protocol::wire::Observation;
use custos_protocol::{Action, BlockFault, Cause, Examination};

use crate::world::World;

/// Small, so that most backlogs take several pages.
const SMALL_PAGE_BLOCKS: usize = 3;

/// A challenge that awaits its response.
pub(crate) struct Question {
    challenge: Signed<Challenge>,
    quoted: Option<Sighting>,
    opening: Opening,
}

enum Opening {
    Agenda(Cause),
    Invitation,
    NextPage,
}

impl World {
    pub(crate) fn follow_agenda(&mut self, me: usize) -> Option<()> {
        let roster = self.roster_of(me);
        loop {
            let daemon = self.hosts.get_mut(me)?.daemon.as_mut().filter(|daemon| !daemon.is_stopping)?;
            match daemon.agenda.poll(&roster.fleet, self.now) {
                Some(Action::DrawRound) => daemon.agenda.handle_round(daemon.enclave.draw_round().ok()?),
                Some(Action::Audit { target, cause }) => _ = self.audit(me, target, cause),
                Some(Action::Invite) => _ = self.invite(me),
                Some(Action::Gossip(accusation)) => self.accuse(me, accusation),
                Some(Action::ReportSilence(accusation)) => daemon.observations.push(Observation::Silence(accusation)),
                None => {
                    let at = daemon.agenda.wake_at(&roster.fleet)?;
                    if daemon.wakes_at.replace(at) != Some(at) {
                        self.after(at.saturating_sub(self.now), move |world| world.follow_agenda(me));
                    }
                    return Some(());
                }
            }
        }
    }

    pub(crate) fn accuse(&mut self, me: usize, accusation: Accusation) {
        self.count_bytes(&accusation, self.hosts.len() - 1);
        let roster = self.roster_of(me);
        let witnesses = accusation.unchecked().witnesses(&roster.fleet).into_iter().filter_map(|it| self.index_of(it));
        let witnesses = Vec::from_iter(witnesses);
        let arrival = move |world: &mut Self, peer: usize| {
            let host = world.hosts.get_mut(peer)?;
            host.daemon.as_mut()?.agenda.handle_accusation(&accusation, &host.roster.fleet, world.now);
            world.follow_agenda(peer)
        };
        if self.large.is_none() {
            return self.gossip(me, arrival);
        }
        // The others would only pass it on.
        for (peer, arrival) in witnesses.into_iter().zip(std::iter::repeat(arrival)) {
            self.send(me, peer, move |world| arrival(world, peer));
        }
    }

    pub(crate) fn invite(&mut self, me: usize) -> Option<()> {
        let invitation = self.hosts.get_mut(me)?.daemon.as_mut()?.enclave.invite().ok()?;
        self.count_bytes(&invitation, invitation.unchecked().auditors.len());
        for name in &invitation.unchecked().auditors {
            let (auditor, target) = (self.index_of(name)?, invitation.unchecked().node.clone());
            self.send(me, auditor, move |world| {
                let is_taken =
                    world.hosts.get_mut(auditor)?.daemon.as_mut()?.agenda.handle_invitation(&target.name, world.now);
                let challenge = world.ask_about(auditor, target, is_taken.then_some(Opening::Invitation)?)?;
                world.send(auditor, me, move |world| world.answer(me, auditor, challenge, true));
                Some(())
            });
        }
        Some(())
    }

    fn audit(&mut self, me: usize, target: NodeId, cause: Cause) -> Option<()> {
        let (peer, parameters) = (self.index_of(&target.name)?, self.roster_of(me).fleet.parameters(&target.name));
        let Some(challenge) = self.ask_about(me, target.clone(), Opening::Agenda(cause.clone())) else {
            self.hosts.get_mut(me)?.daemon.as_mut()?.agenda.handle_audit_end(&target, cause, None);
            return None;
        };
        let (digest, is_round) = (challenge.unchecked().digest(), cause == Cause::Round);
        self.send(me, peer, move |world| {
            let (host, auditor) = (world.hosts.get_mut(peer)?, &challenge.unchecked().auditor.name);
            let gets_bodies = host.daemon.as_mut()?.agenda.handle_challenge(auditor, &host.roster.fleet, world.now);
            world.meter.iter_mut().filter(|_| is_round).for_each(|meter| meter.challenges[peer].push(world.now));
            world.answer(peer, me, challenge, gets_bodies)
        });
        self.after(parameters.timeout(), move |world| {
            let daemon = world.hosts.get_mut(me)?.daemon.as_mut()?;
            let unanswered = daemon.questions.remove(&digest)?.challenge;
            let is_excused = daemon.sightings.is_excused(&target, parameters.shutdown_grace(), world.now);
            daemon.agenda.handle_audit_end(&target, cause, (!is_excused).then_some(unanswered));
            world.follow_agenda(me)
        });
        Some(())
    }

    fn ask_about(&mut self, me: usize, target: NodeId, opening: Opening) -> Option<Signed<Challenge>> {
        let host = self.hosts.get_mut(me)?;
        let (quoted, daemon) = (host.highest_known(&target, self.now), host.daemon.as_mut()?);
        let challenge = daemon.enclave.sign_challenge(target, quoted.as_ref().map(|it| it.unchecked().id())).ok()?;
        daemon
            .questions
            .insert(challenge.unchecked().digest(), Question { challenge: challenge.clone(), quoted, opening });
        self.count_bytes(&challenge, 1);
        Some(challenge)
    }

    fn answer(&mut self, me: usize, auditor: usize, challenge: Signed<Challenge>, with_bodies: bool) -> Option<()> {
        with_bodies.then(|| self.commit(me, Flags::NONE));
        let (time, page) =
            (self.wall_clock(me), if self.large.is_some() { MAX_PAGE_BLOCKS } else { SMALL_PAGE_BLOCKS });
        let host = self.hosts.get_mut(me)?;
        let (enclave, log) = (&mut host.daemon.as_mut()?.enclave, &host.own.log);
        let due = enclave.due(challenge.clone()).ok()?.filter(|_| with_bodies);
        let numbers = || due.into_iter().flat_map(Span::numbers);
        let blocks: Vec<_> = numbers().take(page).map_while(|number| log.get(&number).cloned()).collect();
        let offer = match (due, numbers().take_while(|number| !log.contains_key(number)).last()) {
            (None, _) => Offer::Nothing,
            (Some(due), Some(last)) => Offer::Lost { blocks: Span::new(due.first(), last)?, loss: Loss::Gone },
            (Some(due), None) => {
                Offer::Blocks { first: due.first(), digests: blocks.iter().map(|it| transfer_digest(it)).collect() }
            }
        };
        let response = enclave.respond(challenge, offer, time).ok()?;
        self.count_bytes(&response, 1);
        blocks.iter().for_each(|block| self.count_bytes(&serde_bytes::Bytes::new(block), 1));
        self.send(me, auditor, move |world| world.examine(auditor, me, response, &blocks));
        Some(())
    }

    fn examine(&mut self, me: usize, target: usize, response: Response, blocks: &[Vec<u8>]) -> Option<()> {
        let (roster, daemon) = (self.roster_of(me), self.hosts.get_mut(me)?.daemon.as_mut()?);
        let question = daemon.questions.remove(&response.head.unchecked().challenge)?;
        if let Opening::Agenda(cause) = &question.opening {
            daemon.agenda.handle_audit_end(&question.challenge.unchecked().target, cause.clone(), None);
        }
        let examination =
            Examination::open(question.challenge.unchecked(), response, &roster.fleet, &mut daemon.cache).ok()?;
        let (head, offer) = (examination.head().header.clone(), examination.response().offer.clone());
        let mut receipts = self.take_page(me, &question, examination, blocks)?;
        receipts.extend(self.false_receipt(me, &head, &offer));
        self.count_bytes(&receipts, 1);
        if matches!(offer, Offer::Lost { .. }) && !self.hosts.get(me)?.drops_results {
            self.meter.iter_mut().for_each(|meter| meter.note_loss_found(target, self.now));
        }
        let may_have_skipped = matches!(question.opening, Opening::Invitation);
        let has_more = receipts.last().is_some_and(|it| may_have_skipped || it.unchecked().blocks.last() < head.number);
        let next = has_more.then(|| self.ask_about(me, head.node, Opening::NextPage)).flatten();
        self.send(me, target, move |world| {
            receipts.into_iter().try_for_each(|receipt| world.take_receipt(target, receipt, &offer))?;
            world.answer(target, me, next?, true)
        });
        Some(())
    }

    fn take_page(
        &mut self,
        me: usize,
        question: &Question,
        mut examination: Examination,
        blocks: &[Vec<u8>],
    ) -> Option<Vec<Signed<Receipt>>> {
        let (roster, time, response) = (self.roster_of(me), self.wall_clock(me), examination.response().clone());
        let (host, head, mut lost) = (self.hosts.get_mut(me)?, examination.head().clone(), None);
        host.daemon.as_mut()?.observations.push(Observation::Head(response.head.clone()));
        host.daemon.as_mut()?.clocks.observe(&head.header.node.name, head.time, self.now);
        let regression =
            question.quoted.as_ref().and_then(|it| examination.regression(question.challenge.unchecked(), it));
        regression.into_iter().try_for_each(|fork| host.keep_finding(fork))?;
        host.observe(Sighting::Head(response.head.clone()), self.now)?;
        if let Offer::Lost { blocks, .. } = response.offer {
            lost = host.keep_finding(Finding::Loss(response)).map(|()| blocks);
        }
        for bytes in blocks {
            let number = examination.next_number();
            match examination.check_block(bytes, &roster.fleet, &mut host.daemon.as_mut()?.cache) {
                Ok(block) => host.keep_replica(Rc::new(block))?,
                Err(BlockFault::Tampered(finding)) => lost = host.keep_finding(*finding).and(Span::single(number)),
                Err(BlockFault::Fork(finding)) => host.keep_finding(*finding)?,
                Err(BlockFault::Unproven(_)) => {}
            }
            if examination.next_number() == number {
                break;
            }
        }
        if self.large.is_some() {
            // Signatures are remembered for all hosts at once.
            host.daemon.as_mut()?.cache = Default::default();
        }
        let enclave = &mut host.daemon.as_mut()?.enclave;
        let mut sign = |blocks, custody| enclave.sign_receipt(head.header.clone(), blocks, custody, time).ok();
        let held = examination.held().and_then(|(blocks, custody, last)| Some((sign(blocks, custody)?, last.clone())));
        let noted = lost.and_then(|blocks| sign(blocks, Custody::LossNoted));
        held.clone().into_iter().try_for_each(|(receipt, last)| host.keep_note(Note::Receipt { receipt, last }))?;
        Some(held.map(|(receipt, _)| receipt).into_iter().chain(noted).collect())
    }

    fn take_receipt(&mut self, me: usize, signed: Signed<Receipt>, offer: &Offer) -> Option<()> {
        let (host, Receipt { blocks, custody, auditor, time, .. }) =
            (self.hosts.get_mut(me)?, signed.unchecked().clone());
        let is_good = |bytes| {
            VerifiedBlock::verify(bytes, &host.id, blocks.first(), &host.roster.fleet, &mut Default::default()).is_ok()
        };
        let is_bad = || blocks.count() == 1 && !host.read(&host.id, blocks.first()).is_some_and(is_good);
        let is_believed = custody != Custody::LossNoted || matches!(offer, Offer::Lost { .. }) || is_bad();
        offer.span()?.overlap(blocks).filter(|offered| *offered == blocks && is_believed)?;
        let daemon = host.daemon.as_mut()?;
        daemon.enclave.take_receipt(signed).ok().map(|()| daemon.clocks.observe(&auditor.name, time, self.now))?;
        let holder = self.index_of(&auditor.name).filter(|_| custody != Custody::LossNoted);
        self.meter.iter_mut().zip(holder).for_each(|(meter, holder)| meter.note_receipt(me, holder, blocks, self.now));
        Some(())
    }
}
