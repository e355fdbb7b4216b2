//! A started enclave: the Logger and the Auditor under one roster, and who may ask them what.

use alloc::collections::VecDeque;
use alloc::sync::Arc;
use alloc::vec::Vec;

use custos_evidence::audit::{Challenge, Head, Invitation, Offer, Receipt, Response};
use custos_evidence::pass::Pass;
use custos_evidence::{Fleet, Name, NodeId, SecretKey, Signed, Span, Statement, Timestamp, roster};

use crate::logger::Logger;
use crate::platform::random;
use crate::state::State;
use crate::{Platform, Refusal, Reply, Request, Started, auditor};

const MAX_INVITED: usize = 128;
const MAX_INVITED_EACH: usize = 4;
/// Far more than the audits that can be waiting for their receipts.
const MAX_OFFERS: usize = 512;

pub(crate) struct Node {
    logger: Logger,
    identity: SecretKey,
    fleet: Option<Arc<Fleet>>,
    /// The newest last, which goes first: older ones may be of invitations that never arrived.
    invited: VecDeque<Invited>,
    /// The latest, with whom each was made to.
    offers: VecDeque<(NodeId, Span)>,
}

/// An auditor that may get one block ahead of its turn.
struct Invited {
    auditor: Name,
    block: u64,
    was_offered: bool,
}

impl Node {
    pub(crate) fn start(sealed: &[u8], platform: &mut impl Platform) -> Result<(Self, Started), Refusal> {
        let state = State::unseal(sealed, platform)?;
        let identity = SecretKey::from_seed(&state.identity_seed);
        let (logger, started) = Logger::start(state, platform)?;
        Ok((Self { logger, identity, fleet: None, invited: VecDeque::new(), offers: VecDeque::new() }, started))
    }

    pub(crate) fn handle(&mut self, request: Request<'_>, platform: &mut impl Platform) -> Result<Reply, Refusal> {
        match request {
            Request::Backend {} | Request::Create { .. } | Request::Start { .. } => Err(Refusal::OutOfOrder),
            Request::SetRoster { roster } => self.set_roster(roster).map(Reply::SetRoster),
            Request::SetTerms { terms } => self.set_terms(terms).map(Reply::SetTerms),
            Request::SetRegister { register } => self.set_register(register).map(Reply::SetRegister),
            Request::Recall { pass } => self.recall(pass).map(Reply::Recall),
            Request::CloseLot { is_commit_stuck } => Ok(Reply::CloseLot(self.logger.close_lot(is_commit_stuck))),
            Request::ClosedLots { forget_up_to } => Ok(Reply::ClosedLots(self.logger.closed_lots(forget_up_to))),
            Request::Lacked { holder, blocks } => {
                Ok(Reply::Lacked(self.logger.state.watermark.lacked_by(&holder, blocks)))
            }
            Request::Append { batch } => self.logger.append(batch).map(Reply::Append),
            Request::Commit { flags } => self.logger.commit(flags, platform).map(Reply::Commit),
            Request::BodyKey {} => self.logger.body_key(platform).map(Reply::BodyKey),
            Request::SignEnvelope { ciphertext_hash } => {
                self.logger.sign_envelope(ciphertext_hash, platform).map(Reply::SignEnvelope)
            }
            Request::Confirm {} => self.logger.confirm().map(Reply::Confirm),
            Request::Reseal {} => self.logger.reseal(platform).map(Reply::Reseal),
            Request::Progress {} => Ok(Reply::Progress(self.logger.progress())),
            Request::Due { challenge } => Ok(Reply::Due(self.due(self.challenger(&challenge)?))),
            Request::Respond { challenge, offer, time } => self.respond(&challenge, offer, time).map(Reply::Respond),
            Request::SignHead { nonce, time } => {
                self.logger.sign_head(Head::nonce_digest(&nonce), &Offer::Nothing, time).map(Reply::SignHead)
            }
            Request::TakeReceipt { receipt } => self.take_receipt(&receipt).map(Reply::TakeReceipt),
            Request::Invite {} => self.invite(self.logger.head_number(), platform).map(Reply::Invite),
            Request::InviteFor { block } => self.invite(block, platform).map(Reply::InviteFor),
            Request::DrawRound {} => {
                let (fleet, me) = self.enrolled()?;
                auditor::draw_round(me, fleet, platform).map(Reply::DrawRound)
            }
            Request::SignChallenge { target, known } => {
                let (fleet, auditor) =
                    (self.logger.state.fleet, self.auditor_of(&target, |fleet| fleet.active(&target).is_some())?);
                let challenge = Challenge { fleet, auditor, target, nonce: random(platform)?, known };
                Ok(Reply::SignChallenge(Signed::new(challenge, &self.identity)))
            }
            Request::SignReceipt { head, blocks, custody, time } => {
                let (origin, origin_boot) = (head.node, head.boot.nonce);
                // A repair may bring blocks of a log that is closed.
                let (fleet, auditor) =
                    (self.logger.state.fleet, self.auditor_of(&origin, |fleet| fleet.generation(&origin).is_some())?);
                let receipt = Receipt { fleet, auditor, origin, origin_boot, blocks, custody, time };
                Ok(Reply::SignReceipt(Signed::new(receipt, &self.identity)))
            }
        }
    }

    fn set_roster(&mut self, roster: &[u8]) -> Result<(), Refusal> {
        self.take_fleet(Arc::new(Fleet::open(roster, &self.logger.state.fleet)?))
    }

    pub(crate) fn take_fleet(&mut self, fleet: Arc<Fleet>) -> Result<(), Refusal> {
        let state = &mut self.logger.state;
        if *fleet.id() != state.fleet {
            return Err(custos_evidence::Error::OtherFleet.into());
        }
        if fleet.revision() < state.roster_revision {
            return Err(Refusal::StaleRoster);
        }
        state.roster_revision = fleet.revision();
        state.watermark.apply_roster(fleet.replicas_for(&state.node.name), |id| may_audit(&fleet, id, &state.node));
        self.fleet = Some(fleet);
        self.follow_terms();
        Ok(())
    }

    fn set_terms(&mut self, terms: &[u8]) -> Result<(), Refusal> {
        Arc::make_mut(self.fleet.as_mut().ok_or(Refusal::NotEnrolled)?).set_terms(terms)?;
        self.follow_terms();
        Ok(())
    }

    fn set_register(&mut self, register: &[u8]) -> Result<(), Refusal> {
        let mut fleet = Fleet::clone(self.fleet.as_ref().ok_or(Refusal::NotEnrolled)?);
        fleet.set_register(register)?;
        self.take_fleet(Arc::new(fleet))
    }

    fn recall(&mut self, pass: Signed<Pass>) -> Result<(), Refusal> {
        let fleet = Arc::make_mut(self.fleet.as_mut().ok_or(Refusal::NotEnrolled)?);
        fleet.verify_pass(&pass)?;
        fleet.recall(pass);
        Ok(())
    }

    fn follow_terms(&mut self) {
        let State { lots, encryption, node, .. } = &mut self.logger.state;
        let Some(fleet) = self.fleet.as_ref().filter(|fleet| fleet.terms().is_some()) else { return };
        encryption.follow(fleet, node);
        let are_drawn = fleet.lots_begin(node).is_some();
        if are_drawn && !lots.are_drawn {
            // Their receipts could take the watermark past blocks that the drawn holders are still to get.
            self.offers.clear();
        }
        lots.pool = fleet.pool();
        lots.are_drawn = are_drawn;
    }

    /// Whether `auditor` gets the blocks that it comes for.
    fn serves(&self, auditor: &NodeId) -> bool {
        let State { lots, node, .. } = &self.logger.state;
        let is_let_in = |fleet: &Fleet| fleet.terms().is_some() && fleet.serves_first_comer(node, &auditor.name);
        !lots.are_drawn || self.fleet.as_deref().is_some_and(is_let_in)
    }

    fn due(&self, auditor: &NodeId) -> Option<Span> {
        if !self.serves(auditor) {
            return None;
        }
        let next = self.logger.state.watermark.next_for(auditor);
        match self.invited.iter().rfind(|it| it.auditor == auditor.name && !it.was_offered && it.block > next) {
            Some(invited) => Span::single(invited.block),
            None => Span::new(next, self.logger.head_number()),
        }
    }

    fn respond(&mut self, challenge: &Signed<Challenge>, offer: Offer, time: Timestamp) -> Result<Response, Refusal> {
        let auditor = self.challenger(challenge)?;
        // Other audits may raise the watermark after `due`, so an offer may begin lower than is due by now.
        let first = offer.span().map(Span::first);
        let is_invited = |it: &Invited| it.auditor == auditor.name && Some(it.block) == first;
        let skips_blocks =
            first > Some(self.logger.state.watermark.next_for(auditor)) && !self.invited.iter().any(is_invited);
        let is_allowed = match self.serves(auditor) {
            true => !skips_blocks && offer.fits_below(self.logger.head_number()),
            // Whether a rank was rightly skipped only the collector can judge, so any seat will do here.
            false if self.enrolled()?.0.has_seat(&auditor.name) => offer.fits_below(self.logger.revealed_up_to()),
            false => offer == Offer::Nothing,
        };
        if !is_allowed {
            return Err(Refusal::Invalid("the offer is not for blocks that are due".into()));
        }
        let head = self.logger.sign_head(challenge.unchecked().digest(), &offer, time)?;
        self.invited.iter_mut().filter(|it| is_invited(it)).for_each(|it| it.was_offered = true);
        self.offers.extend(offer.span().map(|blocks| (auditor.clone(), blocks)));
        self.offers.drain(..self.offers.len().saturating_sub(MAX_OFFERS));
        Ok(Response { head, offer })
    }

    fn take_receipt(&mut self, receipt: &Signed<Receipt>) -> Result<(), Refusal> {
        let (fleet, me) = self.enrolled()?;
        let receipt = receipt.verify(fleet)?;
        let is_for_my_blocks = receipt.origin == me.id()
            && self
                .logger
                .head()
                .is_some_and(|head| head.boot.nonce == receipt.origin_boot && receipt.blocks.last() <= head.number);
        if !is_for_my_blocks || !may_audit(fleet, &receipt.auditor, &receipt.origin) {
            return Err(Refusal::Invalid("the receipt is not an auditor's receipt for this node's blocks".into()));
        }
        let covers = |offered: Span| offered.overlap(receipt.blocks) == Some(receipt.blocks);
        if !self.offers.iter().any(|(auditor, offered)| *auditor == receipt.auditor && covers(*offered)) {
            return Err(Refusal::Invalid("the receipt is for blocks that its auditor was not offered".into()));
        }
        let replicas = fleet.replicas_for(&me.name);
        let State { watermark, lots, .. } = &mut self.logger.state;
        match lots.are_drawn {
            true => watermark.record_in_any_order(&receipt.auditor, receipt.blocks, replicas),
            false => watermark.record(&receipt.auditor, receipt.blocks, replicas),
        }
        Ok(())
    }

    fn invite(&mut self, block: u64, platform: &mut impl Platform) -> Result<Signed<Invitation>, Refusal> {
        let (fleet, me) = self.enrolled()?;
        if block > self.logger.head_number() {
            return Err(Refusal::OutOfOrder);
        }
        let watermark = &self.logger.state.watermark;
        let others = fleet.active_nodes().filter(|node| node.role.audits() && node.name != me.name);
        let others = others.filter(|node| fleet.understands_blocks_of(&node.name, &me.name));
        // If the block is already replicated, the head is still worth showing, so then anyone will do.
        let lacks_block = |node: &&roster::Node| watermark.level() >= block || watermark.next_for(&node.id()) <= block;
        let (lacking, holding): (Vec<_>, Vec<_>) = others.partition(lacks_block);
        let wanted = fleet.replicas_for(&me.name).saturating_sub(holding.len());
        let auditors: Vec<Name> = auditor::draw(lacking, wanted, platform)?.into_iter().map(|id| id.name).collect();
        let invitation = Invitation { fleet: *fleet.id(), node: me.id(), block, auditors: auditors.clone() };
        for auditor in auditors {
            let earlier = self.invited.iter().enumerate().filter(|(_, it)| it.auditor == auditor);
            if let Some((oldest, _)) = earlier.rev().nth(MAX_INVITED_EACH - 1) {
                self.invited.remove(oldest);
            }
            self.invited.push_back(Invited { auditor, block, was_offered: false });
        }
        self.invited.drain(..self.invited.len().saturating_sub(MAX_INVITED));
        Ok(Signed::new(invitation, &self.identity))
    }

    fn challenger<'a>(&self, challenge: &'a Signed<Challenge>) -> Result<&'a NodeId, Refusal> {
        let (fleet, me) = self.enrolled()?;
        let challenge = challenge.verify(fleet)?;
        if challenge.target != me.id() || !may_audit(fleet, &challenge.auditor, &challenge.target) {
            return Err(Refusal::Invalid("the challenge is not an auditor's challenge to this node".into()));
        }
        Ok(&challenge.auditor)
    }

    /// This node's id, if it may audit `target`.
    fn auditor_of(&self, target: &NodeId, is_listed: impl FnOnce(&Fleet) -> bool) -> Result<NodeId, Refusal> {
        let (fleet, me) = self.enrolled()?;
        if !may_audit(fleet, &me.id(), target) || !is_listed(fleet) {
            return Err(Refusal::Invalid("the roster does not let this node audit that one".into()));
        }
        Ok(me.id())
    }

    fn enrolled(&self) -> Result<(&Fleet, &roster::Node), Refusal> {
        let (fleet, id) = (self.fleet.as_deref().ok_or(Refusal::NotEnrolled)?, &self.logger.state.node);
        let has_my_key = fleet.generation(id).is_some_and(|listed| listed.identity_key == self.identity.public());
        Ok((fleet, fleet.active(id).filter(|_| has_my_key).ok_or(Refusal::NotEnrolled)?))
    }
}

fn may_audit(fleet: &Fleet, auditor: &NodeId, target: &NodeId) -> bool {
    auditor.name != target.name && fleet.active(auditor).is_some_and(|node| node.role.audits())
}
