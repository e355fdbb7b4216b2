use custos_enclave::MAX_CLOSED_LOTS;
use custos_evidence::audit::Offer;
use custos_evidence::header::Flags;
use custos_evidence::lot::Lot;
use custos_evidence::{Digest, Span};
use custos_testkit::{TIME, TestFleet, span};

use super::peers;

fn closed(mesh: &mut TestFleet) -> Vec<Lot> {
    mesh.nodes[0].enclave.closed_lots(0).unwrap().lots
}

fn closed_blocks(mesh: &mut TestFleet) -> Vec<Span> {
    closed(mesh).iter().map(|lot| lot.blocks().unwrap()).collect()
}

/// Says whether the enclave let the holder have them.
fn deliver(mesh: &mut TestFleet, holder: usize, blocks: Span) -> bool {
    let (challenge, receipt) = (mesh.challenge(holder, 0, None), mesh.receipt(holder, 0, blocks));
    let offer = Offer::Blocks { first: blocks.first(), digests: vec![Digest::default(); blocks.count() as usize] };
    let enclave = &mut mesh.nodes[0].enclave;
    enclave.respond(challenge, offer, TIME).and_then(|_| enclave.take_receipt(receipt)).is_ok()
}

#[test]
fn lots_cover_the_log_each_with_a_key_of_its_own_and_none_shows_while_it_is_open() {
    let mut mesh = peers(2, 1);
    mesh.nodes[0].log(&[b"x"]);
    assert_eq!(closed(&mut mesh), []);
    let first = mesh.nodes[0].close_lot();
    mesh.begin_lots();
    mesh.nodes[0].log(&[b"y"]);
    assert_eq!(closed(&mut mesh), std::slice::from_ref(&first));
    mesh.nodes[0].stop();
    let [_, second] = closed(&mut mesh).try_into().unwrap();
    assert_eq!(closed_blocks(&mut mesh), [span(1, 2), span(3, 4)]);
    assert_eq!([first.draw().pool, second.draw().pool], [Default::default(), mesh.fleet.pool()]);
    assert_ne!(first.draw().key, second.draw().key);
    assert!([first, second].into_iter().all(|lot| lot.verified(&mesh.fleet, &mut Default::default()).is_ok()));
}

#[test]
fn a_state_from_before_a_reveal_closes_the_lot_in_the_very_same_way() {
    let mut mesh = peers(2, 1);
    mesh.nodes[0].log(&[b"x"]);
    let revealed = mesh.nodes[0].close_lot();
    mesh.nodes[0].boot();
    mesh.nodes[0].close_lot();
    assert_eq!(closed_blocks(&mut mesh), [span(1, 2), span(3, 3)]);
    assert_eq!(closed(&mut mesh)[0], revealed);
}

#[test]
fn a_lot_ends_with_the_commit_that_is_under_way_and_is_revealed_before_it_only_if_that_is_stuck() {
    for (is_stuck, before) in [(false, vec![]), (true, vec![span(1, 1)])] {
        let mut mesh = peers(2, 1);
        mesh.nodes[0].append("audit", &[b"x"]);
        mesh.nodes[0].enclave.commit(Flags::NONE).unwrap();
        assert_eq!(mesh.nodes[0].enclave.close_lot(is_stuck), Ok(if is_stuck { 1 } else { 2 }));
        assert_eq!(closed_blocks(&mut mesh), before);
        mesh.nodes[0].enclave.confirm().unwrap();
        mesh.nodes[0].log(&[b"y"]);
        mesh.nodes[0].close_lot();
        assert_eq!(closed_blocks(&mut mesh), [before, vec![span(1, 2), span(3, 3)]].concat());
    }
}

#[test]
fn the_state_keeps_a_few_closed_lots_until_the_host_lets_them_go() {
    let mut mesh = peers(2, 1);
    for _ in 0..20 {
        mesh.nodes[0].close_lot();
        mesh.nodes[0].log(&[b"x"]);
    }
    assert_eq!(closed(&mut mesh).len(), MAX_CLOSED_LOTS);
    let left = mesh.nodes[0].enclave.closed_lots(19).unwrap();
    assert_eq!((left.lots.len(), left.up_to), (1, 20));
}

#[test]
fn under_lots_nothing_is_due_to_a_challenger_and_only_closed_lots_are_given_out_in_any_order() {
    let mut mesh = peers(4, 2);
    mesh.begin_lots();
    assert_eq!(mesh.audit(1, 0).0.offer, Offer::Nothing);
    assert!(!deliver(&mut mesh, 1, span(1, 1)));
    mesh.nodes[0].close_lot();
    mesh.nodes[0].log(&[b"x"]);
    mesh.nodes[0].close_lot();
    for (holder, block, watermark) in [(2, 2, 0), (3, 2, 0), (1, 1, 0), (1, 1, 0), (2, 1, 2)] {
        assert!(deliver(&mut mesh, holder, span(block, block)));
        assert_eq!(mesh.nodes[0].enclave.progress().unwrap().watermark, watermark);
    }
}

#[test]
fn a_start_without_the_terms_does_not_make_the_log_first_come() {
    let mut mesh = peers(2, 1);
    mesh.begin_lots();
    mesh.nodes[0].stop();
    mesh.nodes[0].boot();
    assert_eq!(mesh.audit(1, 0).0.offer, Offer::Nothing);
}
