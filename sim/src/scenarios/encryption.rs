//! Encrypted logs: a change of kind in mid-log, hosts that encrypt nonsense, and readers that lie.

use custos_evidence::Span;
use custos_evidence::encoding::decode;
use custos_evidence::envelope::{BodyKey, EncryptedBody};
use custos_evidence::finding::Finding;
use custos_evidence::reading::Cause;
use custos_evidence::stored::StoredBlock;
use custos_protocol::wire::{Complaint, Dossier, Request};
use custos_report::RangeState;

use super::{span, usual};
use crate::world::reader::Piece;
use crate::world::{COLLECTOR, READER, World, seconds};

impl World {
    fn encrypting(size: usize) -> Self {
        let mut world = Self::enrolled(size, usual(2));
        world.set_encryption(true).unwrap();
        world.start_all(0..size);
        world
    }

    pub(super) fn plain_blocks(&self, host: usize) -> Vec<Span> {
        let fleet = &self.roster.fleet;
        self.collector.report().unwrap().view(fleet.node(&self.id(host).name).unwrap(), 0, fleet).remove(0).plain_blocks
    }

    /// Says whether the collector has taken it.
    fn complain(&mut self, from: usize, complaint: &Complaint) -> bool {
        let Ok(((), visit)) = self.visit(from, COLLECTOR, Request::Complain) else { return false };
        self.send(&visit, complaint);
        let taken = decode(&self.receive(&visit).unwrap()).unwrap();
        self.hang_up(visit);
        taken
    }
}

#[test]
fn a_backlog_that_is_part_plain_is_reported_block_for_block_and_fetches_as_one() {
    let mut world = World::enrolled(4, usual(2));
    world.start_all([0]);
    for is_on in [true, false, true] {
        (0..2).for_each(|_| _ = world.write(0));
        world.set_encryption(is_on).unwrap();
        world.run_for(seconds(5));
    }
    let last = world.write(0);
    world.start_all(1..4);
    world.run_for(seconds(120));
    assert_eq!(world.plain_blocks(0), [span(1, 3), span(6, 7)]);
    let pieces = world.fetch(&world.id(0), span(1, last));
    assert!(pieces.len() == 8 && pieces.iter().all(|piece| matches!(piece, Piece::Block(_))));

    world.crash_collector();
    world.collector.lose_report();
    world.start_collector().unwrap();
    world.run_for(seconds(120));
    assert_eq!(world.plain_blocks(0), [span(1, 3), span(6, 7)]);
    assert_eq!(world.findings(), [""; 0]);
}

#[test]
fn nonsense_passes_its_holders_and_is_proven_by_the_first_reader() {
    let mut world = World::encrypting(3);
    world.hosts[0].logger().unwrap().encrypts_nonsense = true;
    let block = world.write(0);
    world.run_for(seconds(60));
    assert!(world.state_in_report(0, block) == RangeState::Replicated && world.alerts().is_empty());

    let [Piece::Unread(unread)] = &world.fetch(&world.id(0), span(block, block))[..] else { panic!("it is read") };
    assert!(matches!(unread.cause, Cause::BadBody(_)) && world.complain(READER, &Complaint::about(unread).unwrap()));
    assert_eq!(world.alerts(), [format!("tampered n0 {block}")]);
    assert_eq!(world.state_in_report(0, block), RangeState::Tampered);
    let origin = world.id(0);
    let asked = [Request::Dossier { origin: origin.clone() }, Request::WholeDossier { origin }];
    assert_eq!(asked.map(|request| world.ask::<Dossier>(READER, COLLECTOR, request).unwrap().findings.len()), [0, 1]);
}

#[test]
fn a_lying_reader_gets_no_further_than_its_own_word_and_a_node_not_that_far() {
    let mut world = World::encrypting(3);
    let block = world.write(0);
    world.run_for(seconds(60));
    let encoded = world.hosts[0].history.written[block as usize - 1].encoded.clone();
    let StoredBlock { header, body } = StoredBlock::decode(&encoded).unwrap();
    let envelope = Box::new(EncryptedBody::decode(body).unwrap().envelope);
    let framing = Finding::BadBody { header: header.clone(), body: body.into(), key: BodyKey([1; 32].into()) };
    assert!(!world.complain(READER, &Complaint::Proven(Box::new(framing))));

    let other_header = Box::new(world.hosts[0].history.written[0].header.clone());
    assert!(!world.complain(READER, &Complaint::Unreadable { header: other_header, envelope: envelope.clone() }));
    let word = Complaint::Unreadable { header: Box::new(header), envelope };
    assert!(!world.complain(1, &word) && world.alerts().is_empty());
    assert!(world.complain(READER, &word) && world.complain(READER, &word));
    assert_eq!(world.alerts(), [format!("unreadable n0 {block}")]);
    assert_eq!(world.state_in_report(0, block), RangeState::Replicated);
}

#[test]
fn a_node_that_cannot_encrypt_is_given_no_encrypted_block_and_holds_nobody_up() {
    let mut world = World::enrolled(3, usual(2));
    let name = world.id(2).name;
    world.set_encryption(true).unwrap();
    world.change_terms(|_, terms| Ok(terms.encryption.admit(&name, false)?)).unwrap();
    world.start_all(0..3);
    let [encrypted, plain] = [0, 2].map(|host| world.write(host));
    world.run_for(seconds(300));
    assert_eq!([world.holders_of(0, encrypted), world.holders_of(2, plain)], [vec![1], vec![0, 1]]);
    assert_eq!((world.watermark(0), world.plain_blocks(2)), (encrypted, vec![span(1, plain)]));
    assert_eq!(world.alerts(), [""; 0]);
}
