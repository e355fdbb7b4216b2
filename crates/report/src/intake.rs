//! Checks what nodes send before any of it counts. A lying auditor can waste some work here, and no more.

use custos_evidence::audit::{Accusation, Custody, MAX_PAGE_BLOCKS, Receipt, Sighting, SignedHead};
use custos_evidence::finding::{self, Finding};
use custos_evidence::header::SignedHeader;
use custos_evidence::{Error, Fleet, Name, NodeId, Signed, Verified};
use custos_protocol::wire::{NOTES_BYTES, NoteBatch};

use crate::liveness::Liveness;
use crate::vetting::{self, VettedBatch, VettedNote, VettedObservation, VettedReceipt};
use crate::{Incident, Now, Report, SpotCheck};

/// A host whose joining was undone never comes into the roster, and must not hold up its auditors' notes for good.
pub(crate) const STALL_LIMIT: std::time::Duration = std::time::Duration::from_secs(600);

impl Report {
    /// `sender` is the node on whose connection the batch came. Gives the reason for each item that was refused.
    pub fn handle_batch(&mut self, sender: &NodeId, batch: NoteBatch, fleet: &Fleet, now: Now) -> Vec<Error> {
        let vetted = VettedBatch::of(batch, NOTES_BYTES, fleet, &mut self.cache);
        self.handle_vetted(sender, vetted, fleet, now)
    }

    /// As [`Report::handle_batch`], for a caller that vets on several threads.
    pub(crate) fn handle_vetted(&mut self, sender: &NodeId, batch: VettedBatch, fleet: &Fleet, now: Now) -> Vec<Error> {
        if batch.from == self.cursor(sender) {
            self.follow_backlog(sender, &batch);
        }
        // Heads come first, since they stand for headers that the receipts' ranges must join up with.
        let mut take = |observation| match observation? {
            VettedObservation::Head(head) => self.count_head(head, false, fleet, now),
            VettedObservation::Milestone(header) => self.handle_header(header, fleet, now),
            VettedObservation::Silence(accusation) => self.take_silence(sender, &accusation, fleet, now),
        };
        let mut refused =
            Vec::from_iter(batch.observations.into_iter().filter_map(|observation| take(observation).err()));
        if batch.from == self.cursor(sender) {
            if batch.is_last {
                self.fully_heard.insert(sender.name.clone(), now.monotonic);
            }
            let of_observations = refused.len();
            refused.extend(self.take_notes(sender, batch.notes, fleet, now));
            // The sender may have a newer roster. Its notes come again, by which time this one has it too.
            let is_stalled = refused[of_observations..].iter().any(|error| matches!(error, Error::UnknownNode(_)));
            if !is_stalled {
                self.stalled.remove(sender);
            }
            if !is_stalled || now.monotonic > *self.stalled.entry(sender.clone()).or_insert(now.monotonic) + STALL_LIMIT
            {
                if is_stalled {
                    tracing::warn!(
                        "{sender} has notes about a node that nobody knows; the report goes on without them"
                    );
                }
                self.ledger.cursors.insert(sender.clone(), batch.to);
            }
        }
        refused
    }

    /// Gives the reason for each that was refused.
    pub(crate) fn take_notes(
        &mut self,
        sender: &NodeId,
        notes: Vec<Result<VettedNote, Error>>,
        fleet: &Fleet,
        now: Now,
    ) -> Vec<Error> {
        let mut take = |note| match note? {
            VettedNote::Receipt(receipt) => self.count_receipt(sender, receipt, fleet, now),
            VettedNote::Finding(finding) => self.take_finding(*finding, Some(&sender.name), fleet, now),
            VettedNote::Expiry(expiry) => self.take_expiry(sender, expiry, fleet, now),
            VettedNote::Lot(lot) => self.take_lot(sender, *lot, fleet),
        };
        let refused = Vec::from_iter(notes.into_iter().filter_map(|note| take(note).err()));
        for error in &refused {
            if let Error::UnknownNode(node) = error {
                self.ledger.hosts.want(&node.name, Some(sender));
            }
        }
        refused
    }

    pub fn handle_header(&mut self, signed: SignedHeader, fleet: &Fleet, now: Now) -> Result<(), Error> {
        let header = signed.verified(fleet, &mut self.cache)?;
        self.count_header(header, fleet, now)
    }

    fn count_header(&mut self, header: Verified<SignedHeader>, fleet: &Fleet, now: Now) -> Result<(), Error> {
        Finding::admitted_by(header.signed()).try_for_each(|finding| self.take_finding(finding, None, fleet, now))?;
        self.observe(header.into(), fleet, now)
    }

    pub fn handle_probe(
        &mut self,
        node: &NodeId,
        nonce: &[u8; 16],
        answer: Option<SignedHead>,
        fleet: &Fleet,
        now: Now,
    ) {
        let head = answer.and_then(|head| head.verified(fleet, &mut self.cache).ok());
        let head = head.filter(|head| head.answers(node, nonce));
        let answered = head.is_some_and(|head| self.count_head(head, true, fleet, now).is_ok());
        if let Some(liveness) = self.liveness.get_mut(node) {
            liveness.end_probe(answered, &fleet.parameters(&node.name), now.monotonic);
        }
    }

    pub(crate) fn take_receipt(
        &mut self,
        sender: &NodeId,
        receipt: Signed<Receipt>,
        last: SignedHeader,
        fleet: &Fleet,
        now: Now,
    ) -> Result<(), Error> {
        let vetted = VettedReceipt::of(receipt, last, fleet, &mut self.cache)?;
        self.count_receipt(sender, vetted, fleet, now)
    }

    fn count_receipt(
        &mut self,
        sender: &NodeId,
        VettedReceipt { receipt, last }: VettedReceipt,
        fleet: &Fleet,
        now: Now,
    ) -> Result<(), Error> {
        if receipt.auditor.name == sender.name && receipt.auditor.generation < sender.generation {
            // It has recovered, and kept its replicas. They count once it has signed for them anew.
            return Ok(());
        }
        let is_plausible = receipt.auditor == *sender
            && fleet.can_hold(&sender.name, &receipt.origin.name)
            && receipt.blocks.count() <= MAX_PAGE_BLOCKS as u64;
        if !is_plausible {
            return Err(vetting::implausible());
        }
        self.ledger.hosts.admit_news_of(&receipt.origin, fleet)?;
        self.placements.kinds.add(&receipt.origin, receipt.blocks, last.is_encrypted());
        let date = last.body.latest;
        self.count_header(last, fleet, now)?;
        self.watch_receipt(&receipt, fleet, now);
        self.add_holder(&receipt.origin, receipt.blocks, date, sender, fleet);
        let log = self.ledger.logs.entry(receipt.origin.clone()).or_default();
        // The ranges do not join up. That is the auditor's word so far, and the block itself will show who is lying.
        if let (Custody::Held { before, .. }, Some(known)) = (receipt.custody, log.hash_of(receipt.blocks.first() - 1))
            && before != known
        {
            self.spot_checks.prefer(SpotCheck {
                holder: sender.clone(),
                origin: receipt.origin.clone(),
                block: receipt.blocks.first(),
            });
        }
        Ok(())
    }

    pub(crate) fn take_finding(
        &mut self,
        finding: Finding,
        reporter: Option<&Name>,
        fleet: &Fleet,
        now: Now,
    ) -> Result<(), Error> {
        let proven = finding.verify(fleet, &mut self.cache)?;
        self.ledger.hosts.admit_news_of(&proven.node, fleet)?;
        let incident = finding.forked_boots().map_or(Incident::Blocks(proven.kind, proven.blocks), Incident::Fork);
        let head = match &finding {
            Finding::BadBlock { response, .. } | Finding::Loss(response) => {
                response.head.clone().verified(fleet, &mut self.cache).ok()
            }
            _ => None,
        };
        if let Some((blocks, fate)) =
            self.ledger.logs.entry(proven.node.clone()).or_default().keep_evidence(incident, finding)
        {
            self.write_off_in_history(&proven.node, blocks, fate);
        }
        self.alerts.raise_incident(incident, proven, reporter, now.wall);
        head.map_or(Ok(()), |head| self.observe(head.into(), fleet, now))
    }

    fn count_head(
        &mut self,
        head: Verified<SignedHead>,
        answers_probe: bool,
        fleet: &Fleet,
        now: Now,
    ) -> Result<(), Error> {
        self.observe(head.clone().into(), fleet, now)?;
        let node = &head.header.node;
        if self.liveness_of(node, now).take_head(head.serial, answers_probe, now.monotonic) {
            let log = self.ledger.logs.entry(node.clone()).or_default();
            log.take_fresh_head(&head);
            self.clocks.observe(&node.name, head.time, now.monotonic);
            if !answers_probe {
                log.last_audit = Some(now.wall);
                self.liveness_of(node, now).audits.add(fleet, now.monotonic);
            }
            self.watch_head(&head, fleet, now);
        }
        Ok(())
    }

    fn take_silence(&mut self, sender: &NodeId, accusation: &Accusation, fleet: &Fleet, now: Now) -> Result<(), Error> {
        let challenge = accusation.verify(fleet)?;
        // It has been closed or revoked since.
        if fleet.active(&challenge.target).is_none() {
            return Ok(());
        }
        let witnesses = challenge.witnesses(fleet);
        let is_called = challenge.auditor == *sender || witnesses.contains(&&sender.name);
        // A witness of release 0.1 knows of no other way to be chosen.
        if !is_called && challenge.witnesses_by_hash(fleet).contains(&&sender.name) {
            return Ok(());
        }
        if !is_called {
            return Err(Error::Invalid("its sender is neither the accuser nor a witness".into()));
        }
        let parameters = fleet.parameters(&challenge.target.name);
        self.liveness_of(&challenge.target, now).take_silence(
            challenge,
            &sender.name,
            witnesses.len(),
            &parameters,
            now.monotonic,
        );
        Ok(())
    }

    pub(crate) fn observe(&mut self, header: Verified<Sighting>, fleet: &Fleet, now: Now) -> Result<(), Error> {
        let node = header.node.clone();
        self.ledger.hosts.admit_news_of(&node, fleet)?;
        self.watch_header(&header, fleet, now);
        if let Some(proven) = finding::source_rewritten(&header) {
            self.alerts.raise_incident(Incident::Blocks(proven.kind, proven.blocks), proven, None, now.wall);
        }
        let log = self.ledger.logs.entry(node.clone()).or_default();
        let fork = log.observe(header.into_signed());
        let highest = log.highest().map(|highest| highest.unchecked().clone());
        self.liveness_of(&node, now).follow(highest.as_ref(), &fleet.parameters(&node.name), now.monotonic);
        fork.map_or(Ok(()), |fork| self.take_finding(fork, None, fleet, now))
    }

    fn liveness_of(&mut self, node: &NodeId, now: Now) -> &mut Liveness {
        self.liveness.entry(node.clone()).or_insert_with(|| Liveness::new(now.monotonic))
    }
}
