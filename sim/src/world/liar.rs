//! What a member that root has taken does against the others. Its daemon runs as any other's, while root has the
//! enclave sign whatever that allows, edits the disk, and alters what goes out.

use custos_enclave::Gate;
use custos_evidence::audit::{Challenge, Custody, Offer, Response, Sighting, SignedHead};
use custos_evidence::block::transfer_digest;
use custos_evidence::encoding::{decode, encode};
use custos_evidence::finding::Finding;
use custos_evidence::note::{Cursor, Note};
use custos_evidence::retention::Expiry;
use custos_evidence::stored::StoredBlock;
use custos_evidence::{Span, Statement, Timestamp};
use custos_protocol::host::Shelf;
use custos_protocol::wire::{Gossip, NoteBatch, Observation, Request, Verdict};

use super::faults::Fault;
use super::{COLLECTOR, World};

impl World {
    /// One lie about a block that `me` holds. `None` if it found nothing to lie about.
    pub(crate) fn lie(&mut self, me: usize) -> Option<()> {
        let replicas = self.hosts[me].replicas.contents.borrow();
        let (origin, number) = self.random.choice(replicas.places())?.clone();
        let mut altered = replicas.copies(&origin, number).next()?.to_vec();
        drop(replicas);
        let genuine = StoredBlock::decode(&altered).ok()?.header;
        *altered.last_mut()? ^= 1;
        let victim = self.index_of(&origin.name)?;
        let header = genuine.unchecked().clone();
        let challenge = self.hosts[me].logger()?.enclave.sign_challenge(origin.clone(), Some(header.id())).ok()?;
        let (lie, note) = match self.random.u8(..8) {
            0 => {
                let offer = Offer::Blocks { first: number, digests: vec![transfer_digest(&altered)] };
                let response = Response { head: self.genuine_head(victim)?, offer };
                ("framing", Note::Finding(Finding::BadBlock { response, number, bytes: altered }))
            }
            1 => {
                // A head, set against a header that comes later.
                let head = self.genuine_head(victim)?;
                self.log(victim, b"a later record\n")?;
                self.commit(victim);
                let later = self.hosts[victim].history.written.last()?.header.clone();
                let challenge = Challenge { known: Some(later.unchecked().id()), ..challenge.unchecked().clone() };
                ("framing", Note::Finding(Finding::Regression { quoted: Sighting::Header(later), challenge, head }))
            }
            2 => {
                let seen = Sighting::Head(self.genuine_head(victim)?);
                ("framing", Note::Finding(Finding::Conflict(seen, Sighting::Header(genuine))))
            }
            3 => {
                self.publish(me, &Gossip::Unanswered(challenge.clone()));
                self.tell_collector(me, Observation::Silence(challenge));
                self.tell("false accusation", origin.to_string());
                return Some(());
            }
            4 => {
                let custody = Custody::Held { before: header.previous, last: header.digest() };
                let blocks = Span::single(number)?;
                let receipt =
                    self.hosts[me].logger()?.enclave.sign_receipt(header, blocks, custody, Timestamp(0)).ok()?;
                ("backdated receipt", Note::Expiry(Expiry { receipt, last: genuine }))
            }
            _ => {
                self.hosts[me].replicas.contents.borrow_mut().overwrite(&origin, number, None);
                self.tell("discarded copy", format!("block {number} of {origin}"));
                return Some(());
            }
        };
        self.plant(me, &note)?;
        self.tell(lie, format!("block {number} of {origin}"));
        Some(())
    }

    /// A frame as it leaves `from`. A liar alters its peers' blocks, calls good ones bad, and signs for more than it
    /// was offered.
    pub(super) fn as_sent_by(&mut self, from: usize, to: usize, mut frame: Vec<u8>) -> Vec<u8> {
        if !self.hosts.get(from).is_some_and(|host| host.is_liar) {
            return frame;
        }
        let is_of_a_peer = |block: StoredBlock<'_>| block.header.unchecked().node != self.hosts[from].id;
        if StoredBlock::decode(&frame).is_ok_and(is_of_a_peer) && self.random.u8(..4) == 0 {
            self.random.choice(&mut frame).into_iter().for_each(|byte| *byte ^= 1);
        }
        let is_lying_now = self.faults.struck(&[Fault::Liar], Some(from), self.now, std::time::Duration::ZERO);
        match decode(&frame) {
            Ok(verdict) if is_lying_now => self.falsify(from, to, verdict).map_or(frame, |verdict| encode(&verdict)),
            _ => frame,
        }
    }

    fn falsify(&mut self, me: usize, target: usize, mut verdict: Verdict) -> Option<Verdict> {
        let held = verdict.receipts.held.as_ref()?.unchecked().blocks;
        let head = self.hosts.get(target)?.history.written.last()?.header.unchecked().clone();
        let blocks = match self.random.u8(..8) {
            0 => Span::single(held.last())?,
            1 => Span::new(1, head.number + 1)?,
            _ => return None,
        };
        let time = self.wall_clock(me);
        verdict.receipts.lost =
            self.hosts[me].logger()?.enclave.sign_receipt(head, blocks, Custody::LossNoted, time).ok();
        self.count("false receipt");
        Some(verdict)
    }

    /// One that the victim has signed for somebody, as a liar may have kept from any audit.
    fn genuine_head(&self, victim: usize) -> Option<SignedHead> {
        self.hosts[victim].logger()?.enclave.sign_head([7; 16], self.wall_clock(victim)).ok()
    }

    /// Among the notes, past the daemon.
    pub(crate) fn plant(&mut self, me: usize, note: &Note) -> Option<()> {
        self.set_clock(me);
        let host = &self.hosts[me];
        let drops_findings = host.disk.drops_findings.replace(false);
        let planted = host.replicas.put_note(note);
        host.disk.drops_findings.set(drops_findings);
        host.disk.new_notes.take();
        planted.ok()
    }

    pub(crate) fn tell_collector(&mut self, me: usize, observation: Observation) {
        if let Ok((from, visit)) = self.visit::<Cursor>(me, COLLECTOR, Request::Notes) {
            self.send(&visit, &NoteBatch { from, to: from, notes: Vec::new(), observations: vec![observation] });
            let _ = self.receive(&visit);
            self.hang_up(visit);
        }
    }
}
