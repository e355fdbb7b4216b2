//! Blocks that lack copies, and the alerts about them.

use super::*;

#[test]
fn blocks_that_stay_short_of_copies_are_reported_until_they_have_them() {
    let mut world = World::settled(4, 2);
    world.mesh.nodes[0].log(&[b"x"]);
    world.audit(1);
    world.pass(100);
    assert_eq!(world.alerts(), []);
    world.pass(2);
    assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, true)]);
    world.audit(3);
    world.pass(1);
    assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, false)]);
}

#[test]
fn an_acknowledged_shortfall_stays_visible_and_hides_no_later_one() {
    let mut world = World::settled(4, 2);
    world.mesh.nodes[0].log(&[b"x"]);
    world.audit(1);
    world.pass(102);
    world.report.alerts().acknowledge(&[1], TIME).unwrap();
    world.pass(500);
    assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, false)]);
    assert_eq!(world.report.alerts().conditions_of(&world.mesh.nodes[0].id), [AlertKind::UnderReplicated]);
    world.mesh.nodes[0].log(&[b"y"]);
    world.pass(230);
    assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, false), (AlertKind::UnderReplicated, true)]);
}

#[test]
fn stopping_again_and_again_does_not_hide_unreplicated_blocks() {
    let mut world = World::settled(3, 1);
    for _ in 0..3 {
        let stop = world.mesh.nodes[0].stop();
        world.send(0, vec![], vec![Observation::Milestone(stop)]);
        assert_eq!(world.alerts(), []);
        world.pass(250);
        world.mesh.nodes[0].boot();
    }
    assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, true)]);
}

#[test]
fn blocks_are_missing_only_once_every_auditor_has_had_its_say() {
    let mut world = World::settled(3, 1);
    world.mesh.nodes[0].log(&[b"x"]);
    world.mesh.audit(2, 0);
    for _ in 0..30 {
        world.audit(1);
        world.pass(10);
    }
    assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, true)]);
    world.send(2, vec![], vec![]);
    world.audit(1);
    world.pass(10);
    assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, false), (AlertKind::Missing, true)]);
}

#[test]
fn a_busy_node_that_is_always_a_block_ahead_raises_nothing() {
    let mut world = World::settled(4, 2);
    for round in 0..30 {
        world.mesh.nodes[0].log(&[b"x"]);
        world.audit(1 + round % 3);
        world.pass(10);
    }
    assert_eq!(world.alerts(), []);
    assert_eq!(world.ranges(1), [(1, 30, RangeState::Replicated, 3), (31, 31, RangeState::Partial, 1)]);
}

#[test]
fn records_that_are_never_committed_are_reported() {
    let mut world = World::settled(2, 1);
    world.mesh.nodes[0].append("audit", &[b"stuck"]);
    world.pass(125);
    assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, true)]);
}

#[test]
fn one_loss_is_one_alert_whoever_reports_it_and_stays_acknowledged() {
    let mut world = World::settled(4, 2);
    world.mesh.nodes[0].log(&[b"x"]);
    let notes: Vec<Note> = (1..4)
        .map(|auditor| {
            let (challenge, offer) =
                (world.mesh.challenge(auditor, 0, None), Offer::Lost { blocks: span(2, 2), loss: Loss::Gone });
            Note::Finding(Finding::Loss(world.mesh.nodes[0].enclave.respond(challenge, offer, TIME).unwrap()))
        })
        .collect();
    world.send(1, vec![notes[0].clone()], vec![]);
    world.send(2, vec![notes[1].clone()], vec![]);
    world.pass(200);
    assert_eq!(world.alerts(), [(AlertKind::Missing, true)]);
    assert_eq!(world.ranges(9), [(1, 1, RangeState::Replicated, 2), (2, 2, RangeState::Missing, 0)]);

    world.report.alerts().acknowledge(&[1], TIME).unwrap();
    let alerts = decode(&encode(world.report.alerts())).unwrap();
    world.report = Report::new(decode(&encode(world.report.ledger())).unwrap(), alerts, 2);
    world.send(3, vec![notes[2].clone()], vec![]);
    assert_eq!(world.alerts(), [(AlertKind::Missing, false)]);
}

#[test]
fn a_new_destination_gets_the_open_alerts_and_hides_their_end_from_no_other() {
    let (mut world, mut notices, [old, new]) = (World::settled(6, 1), Notices::default(), ["old", "new"].map(name));
    notices.set_destinations([old.clone()], world.report.alerts());
    world.confirm_silence();
    let alerts = world.report.alerts();
    notices.take_news(&alerts.take_news(), alerts, TIME);
    notices.set_destinations([old.clone(), new.clone()], alerts);
    alerts.acknowledge(&[1], TIME).unwrap();
    notices.take_news(&alerts.take_news(), alerts, TIME);
    let mut told = |destination: &Name| {
        let next = || {
            let (number, is_open) =
                notices.next_for(destination).map(|(number, it)| (number, it.state == AlertState::Open))?;
            notices.mark_delivered(destination, number);
            Some(is_open)
        };
        std::iter::from_fn(next).collect::<Vec<_>>()
    };
    assert_eq!([told(&old), told(&new)], [vec![true, true, false], vec![true, false]]);
}
