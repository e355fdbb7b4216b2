//! What a member that root has taken does against the others. It may have its enclave sign whatever that allows.

use custos_enclave::Gate;
use custos_evidence::audit::{Custody, Offer, Receipt, Response, Sighting};
use custos_evidence::block::transfer_digest;
use custos_evidence::finding::Finding;
use custos_evidence::header::Header;
use custos_evidence::note::Note;
use custos_evidence::retention::Expiry;
use custos_evidence::{NodeId, Signed, Span, Statement, Timestamp};
use custos_protocol::wire::Observation;

use crate::world::World;

impl World {
    pub(crate) fn lie(&mut self, me: usize) -> Option<()> {
        let host = self.hosts.get_mut(me)?;
        let block = self.random.choice(host.replicas.values())?.first()?.clone();
        let (victim, genuine) = (block.header().clone(), block.signed_header().clone());
        let (seen, mut altered) = (host.highest_known(&victim.node, self.now)?, block.encoded().to_vec());
        *altered.last_mut()? ^= 1;
        let daemon = host.daemon.as_mut()?;
        let challenge = daemon.enclave.sign_challenge(victim.node.clone(), Some(seen.unchecked().id())).ok()?;
        let (lie, finding) = match (self.random.u8(..8), seen.clone()) {
            (0, Sighting::Head(head)) => {
                let offer = Offer::Blocks { first: victim.number, digests: vec![transfer_digest(&altered)] };
                (
                    "framing",
                    Finding::BadBlock { response: Response { head, offer }, number: victim.number, bytes: altered },
                )
            }
            (1, Sighting::Head(head)) => {
                // An old head, set against a header that came later.
                let later = self.hosts.iter().find(|it| it.id == victim.node)?.truth.last()?.header.clone();
                let challenge = custos_evidence::audit::Challenge {
                    known: Some(later.unchecked().id()),
                    ..challenge.unchecked().clone()
                };
                ("framing", Finding::Regression { quoted: Sighting::Header(later), challenge, head })
            }
            (2, _) => ("framing", Finding::Conflict(seen, Sighting::Header(genuine))),
            (3, _) => {
                daemon.observations.push(Observation::Silence(challenge.clone()));
                self.accuse(me, challenge);
                self.tell("false accusation", victim.node.to_string());
                return Some(());
            }
            (4, _) => {
                let custody = Custody::Held { before: victim.previous, last: victim.digest() };
                let receipt = daemon
                    .enclave
                    .sign_receipt(victim.clone(), Span::single(victim.number)?, custody, Timestamp(0))
                    .ok()?;
                host.keep_note(Note::Expiry(Expiry { receipt, last: genuine }))?;
                self.tell("backdated receipt", format!("block {} of {}", victim.number, victim.node));
                return Some(());
            }
            _ => {
                host.replicas.remove(&(victim.node.clone(), victim.number));
                self.tell("discarded copy", format!("block {} of {}", victim.number, victim.node));
                return Some(());
            }
        };
        self.hosts.get_mut(me)?.keep_note(Note::Finding(finding))?;
        self.tell(lie, victim.node.to_string());
        Some(())
    }

    /// A liar calls good blocks bad, or signs for more than it was offered.
    pub(crate) fn false_receipt(&mut self, me: usize, head: &Header, offer: &Offer) -> Option<Signed<Receipt>> {
        let (time, choice) = (self.wall_clock(me), self.random.u8(..8));
        let host = self.hosts.get_mut(me).filter(|host| host.is_liar && choice < 2)?;
        let blocks = if choice == 0 { Span::single(offer.span()?.last()) } else { Span::new(1, head.number + 1) };
        host.daemon.as_mut()?.enclave.sign_receipt(head.clone(), blocks?, Custody::LossNoted, time).ok()
    }

    /// What a host sends as that block. A liar often alters it.
    pub(crate) fn served(&mut self, holder: usize, origin: &NodeId, number: u64) -> Option<Vec<u8>> {
        let host = self.hosts.get(holder)?;
        let mut bytes = host.read(origin, number)?.to_vec();
        if host.is_liar && *origin != host.id && self.random.bool() {
            *self.random.choice(&mut bytes)? ^= 1;
        }
        Some(bytes)
    }
}
