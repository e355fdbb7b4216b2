//! Auditors that lie, poll or collude, and honest ones that get no answer.

use custos_evidence::audit::Custody;
use custos_evidence::note::{Cursor, Note};
use custos_protocol::wire::{NoteBatch, Request};

use super::{Rogue, no_rounds, span, usual};
use crate::world::{COLLECTOR, World, seconds};

/// Only n0 runs. It has its start block, which needs one receipt.
fn lone_target() -> World {
    let mut world = World::enrolled(3, no_rounds(1));
    world.start_all([0]);
    world
}

fn send_notes(world: &mut World, sender: usize, notes: Vec<Note>) {
    let (from, visit) = world.visit::<Cursor>(sender, COLLECTOR, Request::Notes).unwrap();
    world.send(&visit, &NoteBatch { from, to: from, notes, observations: Vec::new() });
    world.receive(&visit).unwrap();
    world.hang_up(visit);
}

#[test]
fn an_auditor_cannot_bring_its_accomplices_receipt() {
    let mut world = lone_target();
    let [mut auditor, mut accomplice] = [1, 2].map(|host| Rogue::new(&world, host));
    let audit = auditor.audit(&mut world, 0);
    let receipt = accomplice.receipt_for(&world, &audit);
    audit.conclude(&mut world, Some(receipt));
    assert_eq!(world.watermark(0), 0);

    let audit = auditor.audit(&mut world, 0);
    let own = auditor.receipt_for(&world, &audit);
    audit.conclude(&mut world, Some(own));
    assert_eq!(world.watermark(0), 1);
}

#[test]
fn polling_gets_only_heads_past_the_fair_share_and_a_receipt_for_what_it_saw_before_counts_nothing() {
    let mut world = lone_target();
    let mut poller = Rogue::new(&world, 1);
    let mut audits = Vec::new();
    for _ in 0..6 {
        audits.push(poller.audit(&mut world, 0));
        // After µ, the page that it has not signed for no longer keeps it from the next.
        world.run_for(seconds(4));
    }
    assert_eq!(Vec::from_iter(audits.iter().map(|audit| audit.headers.len())), [1, 1, 1, 0, 0, 0]);
    let receipt = poller.receipt_for(&world, &audits[0]);
    audits.pop().unwrap().conclude(&mut world, Some(receipt));
    assert_eq!(world.watermark(0), 0);
}

#[test]
fn an_auditor_gets_one_page_at_a_time() {
    let mut world = lone_target();
    let mut auditor = Rogue::new(&world, 1);
    let audits = [(); 2].map(|()| auditor.audit(&mut world, 0));
    assert_eq!(audits.map(|audit| audit.headers.len()), [1, 0]);
}

#[test]
fn an_auditor_cannot_write_off_a_good_block_as_bad() {
    let mut world = lone_target();
    let mut auditor = Rogue::new(&world, 1);
    let audit = auditor.audit(&mut world, 0);
    let receipt = auditor.sign(&world, &audit, span(1, 1), Custody::LossNoted);
    audit.conclude(&mut world, Some(receipt));
    assert_eq!(world.watermark(0), 0);
}

#[test]
fn a_colluder_that_keeps_its_receipt_from_the_collector_leaves_blocks_missing() {
    let mut world = World::enrolled(2, usual(1));
    world.start_all([0]);
    world.write(0);
    let mut colluder = Rogue::new(&world, 1);
    // An invited auditor gets the newest block first, and n0 has invited at its start.
    while world.watermark(0) < 2 {
        let audit = colluder.audit(&mut world, 0);
        let receipt = (!audit.headers.is_empty()).then(|| colluder.receipt_for(&world, &audit));
        audit.conclude(&mut world, receipt);
    }
    for _ in 0..20 {
        send_notes(&mut world, 1, Vec::new());
        world.run_for(seconds(10));
    }
    assert_eq!(world.findings(), ["missing n0 1-2"]);
}

#[test]
fn an_auditor_cannot_cover_for_tampering_and_is_found_out() {
    let mut world = World::enrolled(4, usual(2));
    world.start_all([0]);
    (0..3).for_each(|_| _ = world.write(0));
    world.change_body(0, 3, |body| *body.last_mut().unwrap() ^= 1);
    let mut cover = Rogue::new(&world, 3);
    let audit = cover.audit(&mut world, 0);
    let (all_is_well, last) = (cover.receipt_for(&world, &audit), audit.headers.last().unwrap().clone());
    assert_eq!(all_is_well.unchecked().blocks, span(1, 4));
    audit.conclude(&mut world, Some(all_is_well.clone()));
    send_notes(&mut world, 3, vec![Note::Receipt { receipt: all_is_well, last }]);

    world.start_all(1..3);
    world.run_for(seconds(30));
    world.start_all([3]);
    world.run_for(seconds(600));
    assert_eq!(world.findings(), ["replica-lost n3", "tampered n0 3"]);
}

#[test]
fn a_liar_frames_nobody() {
    let mut world = World::running(5, usual(3));
    world.hosts[0].is_liar = true;
    for round in 0..120 {
        world.write(round % 5);
        world.lie(0);
        world.run_for(seconds(2));
    }
    world.run_for(seconds(100));
    for lie in ["framing", "false accusation", "backdated receipt", "refused note"] {
        assert!(world.story.iter().any(|told| told.kind == lie), "no {lie}");
    }
    assert_eq!(Vec::from_iter(world.alerts().into_iter().filter(|alert| alert != "replica-lost n0")), [""; 0]);
}

#[test]
fn a_target_that_is_back_within_the_timeout_has_answered() {
    let mut world = World::running(2, usual(1));
    world.crash_in_commit(0, 0);
    let made = world.audits(1).made;
    world.run_until_true("a challenge has gone out", |world| world.audits(1).made > made);
    world.run_for(seconds(1));
    world.start(0);
    world.run_for(seconds(5));
    assert_eq!(world.audits(1).unanswered, 0);
}

#[test]
fn a_dead_node_is_reported_by_its_auditor_and_the_witnesses() {
    let mut world = World::running(5, usual(2));
    world.run_for(seconds(30));
    world.crash_in_commit(0, 0);
    world.run_for(seconds(60));
    assert_eq!(world.alerts(), ["unresponsive n0"]);
    assert!(world.collector.alerts_ever()[0].reporters.len() >= 3);
}
