//! Nodes that do not answer.

use super::*;

#[test]
fn silence_needs_the_accuser_and_two_witnesses() {
    let mut world = World::settled(7, 1);
    let (accusation, witnesses) = world.accusation();
    world.report_silence(&accusation, &[1, 1, witnesses[0], witnesses[0]]);
    let bystander = (2..7).find(|node| !witnesses.contains(node)).unwrap();
    assert_eq!(world.send(bystander, vec![], vec![Observation::Silence(accusation)]), 1);
    let (replayed, witnesses) = world.accusation();
    world.report_silence(&replayed, &witnesses);
    assert_eq!(world.alerts(), []);
    world.confirm_silence();
    assert_eq!(world.alerts(), [(AlertKind::Unresponsive, true)]);
}

#[test]
fn a_node_that_answers_only_an_accomplice_stays_one_open_alert() {
    let mut world = World::settled(6, 1);
    for _ in 0..10 {
        world.confirm_silence();
        world.audit(5);
        world.pass(9);
        assert_eq!(world.alerts(), [(AlertKind::Unresponsive, true)]);
    }
    world.pass(30);
    assert_eq!(world.alerts(), [(AlertKind::Unresponsive, false)]);
}

#[test]
fn a_replayed_head_does_not_keep_a_dead_node_alive() {
    let mut world = World::settled(2, 1);
    let head = world.mesh.audit(1, 0).0.head;
    world.is_reachable = false;
    for _ in 0..10 {
        world.send(1, vec![], vec![Observation::Head(head.clone())]);
        world.pass(5);
    }
    assert_eq!(world.alerts(), [(AlertKind::Unresponsive, true)]);
}

#[test]
fn a_signed_stop_buys_the_grace_period_and_no_more() {
    let mut world = World::settled(5, 1);
    let stop = world.mesh.nodes[0].stop();
    world.audit(1);
    world.is_reachable = false;
    for _ in 0..59 {
        world.send(0, vec![], vec![Observation::Milestone(stop.clone())]);
        world.confirm_silence();
        world.pass(9);
    }
    assert_eq!(world.alerts(), []);
    world.pass(11);
    assert_eq!(world.alerts(), [(AlertKind::Unresponsive, true)]);
}

#[test]
fn a_new_node_has_a_minute_to_start() {
    let mut world = World::new(5, 1);
    world.is_reachable = false;
    world.pass(59);
    assert_eq!(world.alerts(), []);
    world.pass(5);
    assert_eq!(world.alerts(), [(AlertKind::Unresponsive, true)]);
}
