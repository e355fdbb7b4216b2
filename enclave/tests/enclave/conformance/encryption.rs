use custos_enclave::Refusal;
use custos_evidence::Digest;
use custos_evidence::header::Flags;
use custos_evidence::reading::{ReadKeys, Reading};
use custos_testkit::span;
use serde_bytes::Bytes;

use super::peers;

#[test]
fn a_reader_opens_what_it_encrypts_through_new_epochs_and_restarts() {
    let mut mesh = peers(2, 1);
    for _ in 0..2 {
        mesh.begin_epoch();
        mesh.nodes[0].log(&[b"x"]);
        mesh.nodes[0].boot();
    }
    let (keys, node) = (ReadKeys::of(&mesh.reader_key, &mesh.fleet).unwrap(), &mut mesh.nodes[0]);
    for number in 2..=5 {
        let reading = keys.read(node.block(number), &node.id, number, &mesh.fleet, &mut Default::default());
        assert!(matches!(reading, Ok(Reading::Block(block)) if block.header().is_encrypted()), "{number}");
    }
    let progress = node.enclave.progress().unwrap();
    assert_eq!((progress.epoch, progress.plain_blocks), (Some(2), vec![span(1, 1)]));
}

#[test]
fn it_signs_one_envelope_for_a_block_and_then_forgets_the_key() {
    let mut mesh = peers(1, 1);
    mesh.begin_epoch();
    let (node, hash) = (&mut mesh.nodes[0], Digest::default());
    assert_eq!(node.enclave.sign_envelope(hash), Err(Refusal::OutOfOrder));
    node.append("audit", &[b"x"]);
    node.enclave.commit(Flags::NONE).unwrap();
    assert_eq!(node.enclave.confirm(), Err(Refusal::OutOfOrder));
    let [first, second] = [(); 2].map(|()| node.enclave.body_key().unwrap());
    assert!(first.key == second.key && first.nonce != second.nonce);
    assert_eq!(node.enclave.sign_envelope(hash).unwrap().unchecked().key_hash, first.key.hash());
    assert_eq!(node.enclave.sign_envelope(hash), Err(Refusal::OutOfOrder));
    node.enclave.confirm().unwrap();
    assert_ne!(node.enclave.body_key().unwrap().key, first.key);
}

#[test]
fn a_crash_leaves_the_key_of_the_block_that_was_open() {
    let mut mesh = peers(1, 1);
    let node = &mut mesh.nodes[0];
    let key = node.enclave.body_key().unwrap().key;
    let mut again = super::LOAD(9);
    again.start(Bytes::new(&node.sealed)).unwrap();
    assert_eq!(again.body_key().unwrap().key, key);
}

#[test]
fn older_terms_bring_back_neither_plain_blocks_nor_an_earlier_epoch() {
    let mut mesh = peers(1, 1);
    let earlier = [mesh.begin_lots(), mesh.begin_epoch()];
    mesh.begin_epoch();
    for terms in earlier {
        mesh.nodes[0].enclave.set_terms(Bytes::new(&terms)).unwrap();
        assert_eq!(mesh.nodes[0].enclave.progress().unwrap().epoch, Some(2));
    }
}

#[test]
fn a_node_that_encrypts_goes_on_when_the_terms_list_it_as_one_that_cannot() {
    let mut mesh = peers(1, 1);
    mesh.begin_epoch();
    let mut terms = mesh.fleet.terms().cloned().unwrap();
    terms.encryption.plain_nodes.insert(mesh.nodes[0].id.name.clone());
    mesh.set_terms(terms);
    assert_eq!(mesh.nodes[0].enclave.progress().unwrap().epoch, Some(1));
}

#[test]
fn terms_whose_roster_does_not_list_the_node_leave_its_epoch_alone() {
    let mut mesh = peers(2, 1);
    mesh.begin_epoch();
    let mut terms = mesh.fleet.terms().cloned().unwrap();
    terms.encryption.is_on = false;
    mesh.change_roster(|roster| drop(roster.nodes.remove(0)));
    mesh.set_terms(terms);
    assert_eq!([0, 1].map(|node| mesh.nodes[node].enclave.progress().unwrap().epoch), [Some(1), None]);
}
