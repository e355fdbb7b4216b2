use std::collections::BTreeMap;

use custos_enclave::Refusal;
use custos_evidence::audit::{Custody, Loss, Offer};
use custos_evidence::roster::{Parameters, Role};
use custos_evidence::{Digest, Signed};
use custos_testkit::{TIME, TestFleet, span};
use serde_bytes::Bytes;

use super::{LOAD, peers};

fn watermark(mesh: &mut TestFleet) -> u64 {
    mesh.nodes[0].enclave.progress().unwrap().watermark
}

#[test]
fn each_block_is_offered_until_r_auditors_have_it() {
    let mut mesh = peers(4, 2);
    mesh.nodes[0].log(&[b"x"]);
    assert_eq!(mesh.audit(1, 0).0.offer.span(), Some(span(1, 2)));
    assert_eq!(mesh.audit(1, 0).0.offer, Offer::Nothing);
    mesh.nodes[0].log(&[b"y"]);
    assert_eq!(mesh.audit(2, 0).0.offer.span(), Some(span(1, 3)));
    assert_eq!(watermark(&mut mesh), 2);
    assert_eq!(mesh.audit(3, 0).0.offer.span(), Some(span(3, 3)));
}

#[test]
fn the_host_cannot_skip_a_block_or_offer_one_that_is_not_committed() {
    let mut mesh = peers(2, 1);
    mesh.nodes[0].log(&[b"x"]);
    let challenge = mesh.challenge(1, 0, None);
    for (first, count, allowed) in [(2, 1, false), (1, 3, false), (1, 0, false), (0, 2, false), (1, 1, true)] {
        let offer = Offer::Blocks { first, digests: vec![Digest::default(); count] };
        assert_eq!(mesh.nodes[0].enclave.respond(challenge.clone(), offer, TIME).is_ok(), allowed, "{first} {count}");
    }
}

#[test]
fn a_declared_loss_stops_holding_up_later_blocks_once_it_is_witnessed() {
    let mut mesh = peers(2, 1);
    mesh.nodes[0].log(&[b"x"]);
    let (challenge, origin) = (mesh.challenge(1, 0, None), mesh.nodes[0].head());
    let lost = Offer::Lost { blocks: span(1, 1), loss: Loss::Gone };
    mesh.nodes[0].enclave.respond(challenge, lost, TIME).unwrap();
    assert_eq!(watermark(&mut mesh), 0);
    let noted = mesh.nodes[1].enclave.sign_receipt(origin, span(1, 1), Custody::LossNoted, TIME).unwrap();
    mesh.nodes[0].enclave.take_receipt(noted).unwrap();
    assert_eq!(mesh.audit(1, 0).0.offer.span(), Some(span(2, 2)));
}

#[test]
fn only_an_auditors_own_receipt_for_these_blocks_counts() {
    let mut mesh = peers(3, 1);
    let (true_one, for_another) = (mesh.receipt(1, 0, span(1, 1)), mesh.receipt(1, 2, span(1, 1)));
    let forged = Signed::new(true_one.unchecked().clone(), &mesh.reader_key);
    let origin = mesh.nodes[0].head();
    let too_high = mesh.nodes[1].enclave.sign_receipt(origin.clone(), span(1, 9), Custody::LossNoted, TIME).unwrap();
    assert!(mesh.nodes[0].enclave.sign_receipt(origin, span(1, 1), Custody::LossNoted, TIME).is_err());
    mesh.change_roster(|roster| roster.nodes[1].revoked = true);
    for receipt in [forged, for_another, too_high, true_one] {
        assert!(mesh.nodes[0].enclave.take_receipt(receipt).is_err());
    }
    assert_eq!(watermark(&mut mesh), 0);
}

#[test]
fn a_receipt_counts_only_for_blocks_that_its_auditor_was_offered() {
    let mut mesh = peers(3, 1);
    let challenge = mesh.challenge(1, 0, None);
    mesh.nodes[0].respond(&challenge);
    mesh.nodes[0].log(&[b"x"]);
    for (auditor, blocks, counts) in [(2, span(1, 1), false), (1, span(1, 2), false), (1, span(1, 1), true)] {
        let receipt = mesh.receipt(auditor, 0, blocks);
        assert_eq!(mesh.nodes[0].enclave.take_receipt(receipt).is_ok(), counts);
        assert_eq!(watermark(&mut mesh), u64::from(counts));
    }
}

#[test]
fn a_receipt_from_before_a_rollback_counts_for_nothing_after_it() {
    let mut mesh = peers(2, 1);
    let snapshot = mesh.nodes[0].sealed.clone();
    mesh.nodes[0].log(&[b"erased"]);
    let receipt = mesh.receipt(1, 0, span(1, 2));
    mesh.nodes[0].sealed = snapshot;
    mesh.nodes[0].boot();
    assert!(mesh.nodes[0].enclave.take_receipt(receipt).is_err());
}

#[test]
fn the_host_cannot_sign_a_roster_of_its_own() {
    let mut mesh = peers(3, 2);
    let mut roster = mesh.fleet.roster().clone();
    (roster.version, roster.parameters.replicas) = (9, 1);
    let forged = custos_evidence::encoding::encode(&Signed::new(roster, &mesh.reader_key));
    assert!(mesh.nodes[0].enclave.set_roster(Bytes::new(&forged)).is_err());
    mesh.audit(1, 0);
    assert_eq!(watermark(&mut mesh), 0);
}

#[test]
fn an_older_roster_is_refused_after_a_restart_too() {
    let mut mesh = peers(2, 1);
    let old = mesh.roster.clone();
    mesh.change_roster(|roster| roster.parameters.replicas = 2);
    mesh.nodes[0].stop();
    mesh.nodes[0].boot();
    assert_eq!(mesh.nodes[0].enclave.set_roster(Bytes::new(&old)), Err(Refusal::StaleRoster));
}

#[test]
fn an_invited_auditor_gets_the_head_before_the_backlog() {
    let mut mesh = peers(2, 1);
    (0..4).for_each(|_| drop(mesh.nodes[0].log(&[b"x"])));
    let invitation = mesh.nodes[0].enclave.invite().unwrap();
    assert_eq!(invitation.verify(&mesh.fleet).unwrap().auditors, [mesh.nodes[1].id.name.clone()]);
    assert_eq!(mesh.audit(1, 0).0.offer.span(), Some(span(5, 5)));
    assert_eq!(mesh.audit(1, 0).0.offer.span(), Some(span(1, 5)));
}

#[test]
fn rounds_follow_the_roles_and_draw_evenly() {
    let roles = [Role::Peer, Role::Peer, Role::Logger, Role::Logger, Role::Logger, Role::Auditor];
    let mut mesh = TestFleet::loaded(LOAD, &roles, Parameters { fanout: 2, ..Parameters::default() });
    assert_eq!([2, 5].map(|node| mesh.nodes[node].enclave.draw_round().unwrap().len()), [0, 5]);
    let mut draws = BTreeMap::new();
    for _ in 0..2000 {
        let round = mesh.nodes[0].enclave.draw_round().unwrap();
        assert!(round.len() == 2 && round[0] != round[1]);
        round.into_iter().for_each(|target| *draws.entry(target.name.to_string()).or_insert(0) += 1);
    }
    assert_eq!(draws.keys().collect::<Vec<_>>(), ["n1", "n2", "n3", "n4"]);
    assert!(draws.values().all(|count| (900..1100).contains(count)), "{draws:?}");
}

#[test]
fn the_latest_urgent_blocks_go_first_and_move_no_watermark() {
    let mut mesh = peers(2, 1);
    (0..6).for_each(|_| drop(mesh.nodes[0].log(&[b"x"])));
    assert_eq!(mesh.nodes[0].enclave.invite_for(8).unwrap_err(), Refusal::OutOfOrder);
    [2, 3, 4, 5, 6].into_iter().for_each(|block| drop(mesh.nodes[0].enclave.invite_for(block).unwrap()));
    for expected in [span(6, 6), span(5, 5), span(4, 4), span(3, 3), span(1, 7)] {
        assert_eq!(mesh.nodes[0].enclave.progress().unwrap().watermark, 0);
        assert_eq!(mesh.audit(1, 0).0.offer.span(), Some(expected));
    }
}
