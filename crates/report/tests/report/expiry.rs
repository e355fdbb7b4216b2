//! Blocks past the retention.

use super::*;

#[test]
fn blocks_expire_on_the_word_of_r_holders_and_an_expired_copy_is_not_lost() {
    let mut world = World::settled(4, 2);
    let mut expiry =
        |holder| Expiry { receipt: world.mesh.receipt(holder, 0, span(1, 1)), last: world.mesh.nodes[0].header(1) };
    let [first, second] = [1, 2].map(&mut expiry);
    assert_eq!(world.send(1, vec![Note::Expiry(first.clone())], vec![]), 1, "there is no retention");
    world.mesh.change_roster(|roster| roster.retention.terms.push(Term { keep_ms: Some(1000), since: TIME }));
    let check = SpotCheck { holder: world.mesh.nodes[1].id.clone(), origin: world.mesh.nodes[0].id.clone(), block: 1 };
    let now = world.now();
    world.report.handle_spot_check(
        check,
        SpotCheckResult::Expired(span(1, 1), Box::new(first.clone())),
        &world.mesh.fleet,
        now,
    );
    assert_eq!(world.send(0, vec![Note::Expiry(first)], vec![]), 1, "the origin has no say");
    assert_eq!(world.ranges(9), [(1, 1, RangeState::Replicated, 2)]);
    world.send(2, vec![Note::Expiry(second)], vec![]);
    world.pass(300);
    assert_eq!(world.ranges(9), [(1, 1, RangeState::Expired, 0)]);
    assert!(
        world.report.alerts().all().all(|alert| alert.node.name != name("n0") && alert.kind != AlertKind::ReplicaLost)
    );
}

/// Nodes 1 and 2 hold blocks 1 and 2, node 1 alone says that both have expired, and all have reported.
fn with_one_expiry() -> World {
    let mut world = World::settled(5, 2);
    world.mesh.nodes[0].log(&[b"x"]);
    [1, 2].into_iter().for_each(|auditor| world.audit(auditor));
    world.mesh.change_roster(|roster| roster.retention.terms.push(Term { keep_ms: Some(1000), since: TIME }));
    let expiry = Expiry { receipt: world.mesh.receipt(1, 0, span(2, 2)), last: world.mesh.nodes[0].header(2) };
    world.pass(30);
    assert_eq!(world.send(1, vec![Note::Expiry(expiry)], vec![]), 0);
    (0..5).for_each(|node| _ = world.send(node, vec![], vec![]));
    world.pass(1);
    assert_eq!(world.ranges(9), [(1, 2, RangeState::Replicated, 2)]);
    world
}

#[test]
fn the_last_holder_left_has_the_last_word_and_its_proof_is_handed_on() {
    let mut world = with_one_expiry();
    world.mesh.change_roster(|roster| roster.nodes[2].revoked = true);
    world.pass(1);
    assert_eq!(world.ranges(9), [(1, 2, RangeState::Expired, 0)]);
    assert!(matches!(&world.handed_on[..], [(to, 2)] if *to >= name("n3")), "{:?}", world.handed_on);
}

#[test]
fn a_copy_that_expired_just_before_a_longer_term_stops_counting() {
    let mut world = with_one_expiry();
    world.mesh.change_roster(|roster| roster.retention.terms.push(Term { keep_ms: None, since: TIME }));
    world.pass(1);
    assert_eq!(world.ranges(9), [(1, 2, RangeState::Partial, 1)]);
}
