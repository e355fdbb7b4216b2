//! Blocks past the retention.

use custos_evidence::header::Flags;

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
    world.hear_from_all();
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
    world.hear_from_all();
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

const DAY: Duration = Duration::from_secs(86_400);
const COLLUDERS: [usize; 3] = [4, 5, 6];

/// Nodes 1 to 3 are honest and hold block 1, and blocks are kept for a day. Node 0 has written block 2, the evidence,
/// and given it to nobody. Then it was taken, and dated block 3 a month ago, as its colluders will their receipts.
fn with_a_backdated_block(has_watched_the_term: bool) -> World {
    let mut world = World::new(7, 3);
    let term = Term { keep_ms: Some(DAY.as_millis() as u64), since: TIME };
    world.mesh.change_roster(|roster| roster.retention.terms.extend(has_watched_the_term.then_some(term)));
    (1..=3).for_each(|auditor| world.audit(auditor));
    world.mesh.change_roster(|roster| roster.retention.terms = vec![term]);
    world.mesh.nodes[0].log(&[b"evidence"]);
    COLLUDERS.iter().chain(&[0]).for_each(|node| world.mesh.nodes[*node].time = TIME.minus(DAY * 30));
    world.mesh.nodes[0].log(&[b"backdated"]);
    world
}

impl World {
    fn hear_from_all(&mut self) {
        (0..self.mesh.nodes.len()).for_each(|node| _ = self.send(node, vec![], vec![]));
    }

    /// Gives the number of notes that were refused.
    fn sign_for(&mut self, holders: &[usize], blocks: Span, lets_expire: bool) -> usize {
        let mut send = |&holder: &usize| {
            let (receipt, last) = (self.mesh.receipt(holder, 0, blocks), self.mesh.nodes[0].header(blocks.last()));
            let expiry = lets_expire.then(|| Note::Expiry(Expiry { receipt: receipt.clone(), last: last.clone() }));
            self.send(holder, [Note::Receipt { receipt, last }].into_iter().chain(expiry).collect(), vec![])
        };
        holders.iter().map(&mut send).sum()
    }

    /// Long enough for blocks that are short of copies to be reported twice.
    fn wait_for_alerts(&mut self) {
        for _ in 0..25 {
            self.hear_from_all();
            self.pass(10);
        }
    }

    fn states(&self) -> Vec<(u64, RangeState)> {
        self.ranges(9).into_iter().map(|(_, last, state, _)| (last, state)).collect()
    }
}

#[test]
fn colluders_and_a_backdated_block_cannot_make_a_withheld_block_expire() {
    for (colluders, has_watched_the_term) in [(&COLLUDERS[..], false), (&COLLUDERS[..1], false), (&COLLUDERS, true)] {
        let mut world = with_a_backdated_block(has_watched_the_term);
        world.sign_for(colluders, span(3, 3), true);
        world.wait_for_alerts();
        assert_eq!(world.states()[..2], [(1, RangeState::Replicated), (2, RangeState::Unverified)]);
        assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, true)]);
    }
}

#[test]
fn the_withheld_block_stays_named_when_those_before_it_have_expired() {
    let mut world = with_a_backdated_block(false);
    world.sign_for(&COLLUDERS, span(3, 3), true);
    world.mesh.change_roster(|roster| roster.retention.terms[0].keep_ms = Some(1000));
    world.pass(30);
    assert_eq!(world.sign_for(&[1, 2, 3], span(1, 1), true), 0);
    world.wait_for_alerts();
    assert_eq!(world.states(), [(1, RangeState::Expired), (2, RangeState::Unverified), (3, RangeState::Expired)]);
    assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, true)]);
}

#[test]
fn nor_can_they_when_the_report_has_been_lost() {
    for (colluders, signed, state) in
        [(&COLLUDERS[..], span(3, 3), RangeState::Unverified), (&COLLUDERS[..1], span(2, 3), RangeState::Partial)]
    {
        let mut world = with_a_backdated_block(true);
        world.report = Report::new(Default::default(), Default::default(), 2);
        world.sign_for(colluders, signed, true);
        world.pass(5);
        world.sign_for(&[1, 2, 3], span(1, 1), false);
        world.wait_for_alerts();
        assert_eq!([world.states()[0].1, world.states()[1].1], [RangeState::Replicated, state]);
        assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, true)]);
    }
}

#[test]
fn a_host_that_goes_back_to_an_old_head_cannot_have_its_holders_expiries_refused() {
    let mut world = World::new(3, 2);
    world.mesh.change_roster(|it| it.retention.terms.push(Term { keep_ms: Some(DAY.as_millis() as u64), since: TIME }));
    let old_head = world.mesh.nodes[0].enclave.sign_head([1; 16], TIME).unwrap();
    world.mesh.nodes.iter_mut().for_each(|node| node.time = TIME.minus(DAY * 2));
    world.mesh.nodes[0].log(&[b"x"]);
    world.sign_for(&[1, 2], span(1, 2), false);
    let (origin, now) = (world.mesh.nodes[0].id.clone(), world.now());
    world.report.handle_probe(&origin, &[1; 16], Some(old_head), &world.mesh.fleet, now);
    assert_eq!(world.sign_for(&[1, 2], span(1, 2), true), 0);
}

#[test]
fn a_commit_that_was_stuck_and_a_slow_holder_make_no_expiry_look_backdated() {
    let mut world = World::new(3, 2);
    world.mesh.change_roster(|it| it.retention.terms.push(Term { keep_ms: Some(DAY.as_millis() as u64), since: TIME }));
    world.mesh.nodes.iter_mut().for_each(|node| node.time = TIME.minus(DAY * 2));
    world.mesh.nodes[0].log(&[b"committed"]);
    world.mesh.nodes[0].append("audit", &[b"waits for room on the disk"]);
    let head = world.mesh.nodes[0].enclave.sign_head([1; 16], TIME).unwrap();
    let (origin, now) = (world.mesh.nodes[0].id.clone(), world.now());
    world.report.handle_probe(&origin, &[1; 16], Some(head), &world.mesh.fleet, now);
    world.mesh.nodes[0].commit(Flags::NONE);
    assert_eq!(world.sign_for(&[1, 2], span(1, 3), true), 0);
}

#[test]
fn no_number_of_expiries_cancels_another_holders_receipt() {
    let mut world = with_a_backdated_block(false);
    world.sign_for(&[1], span(2, 3), false);
    world.sign_for(&COLLUDERS, span(2, 3), true);
    world.wait_for_alerts();
    assert_eq!(world.ranges(9), [(1, 1, RangeState::Replicated, 3), (2, 3, RangeState::Replicated, 4)]);
}

#[test]
fn one_colluder_that_signs_for_the_withheld_block_neither_forestalls_nor_ends_the_alert() {
    let mut world = with_a_backdated_block(false);
    world.sign_for(&COLLUDERS[..1], span(2, 3), true);
    world.wait_for_alerts();
    assert_eq!(world.states(), [(1, RangeState::Replicated), (3, RangeState::Partial)]);
    assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, true)]);
}

#[test]
fn its_only_holders_lose_a_block_that_they_let_expire_before_its_time() {
    let mut world = with_a_backdated_block(true);
    assert_eq!(world.sign_for(&COLLUDERS, span(2, 3), true), 3);
    let expiry = Expiry { receipt: world.mesh.receipt(4, 0, span(2, 3)), last: world.mesh.nodes[0].header(3) };
    let check = SpotCheck { holder: world.mesh.nodes[4].id.clone(), origin: world.mesh.nodes[0].id.clone(), block: 2 };
    let (excuse, now) = (SpotCheckResult::Expired(span(2, 3), Box::new(expiry)), world.now());
    world.report.handle_spot_check(check, excuse, &world.mesh.fleet, now);
    world.wait_for_alerts();
    assert_eq!(world.states(), [(1, RangeState::Replicated), (3, RangeState::Partial)]);
    assert!(world.report.alerts().all().any(|it| it.kind == AlertKind::ReplicaLost && it.node.name == name("n4")));
}

#[test]
fn a_new_report_takes_blocks_for_expired_that_only_their_slowest_holder_still_has() {
    let mut world = World::new(4, 2);
    world.mesh.nodes.iter_mut().for_each(|node| node.time = TIME.minus(DAY * 2));
    world.mesh.change_roster(|it| it.retention.terms.push(Term { keep_ms: Some(DAY.as_millis() as u64), since: TIME }));
    (0..3).for_each(|_| drop(world.mesh.nodes[0].log(&[b"x"])));
    let expiry = Expiry { receipt: world.mesh.receipt(1, 0, span(4, 4)), last: world.mesh.nodes[0].header(4) };
    assert_eq!(world.send(1, vec![Note::Expiry(expiry)], vec![]), 0);
    world.sign_for(&[2], span(3, 3), false);
    world.wait_for_alerts();
    assert_eq!(world.states(), [(4, RangeState::Expired)]);
    assert!(world.alerts().is_empty() && world.repairs.is_empty());
}

#[test]
fn an_expiry_that_seems_early_is_a_loss_only_once_another_clock_has_been_seen() {
    let mut world = World::new(3, 1);
    world.mesh.change_roster(|it| it.retention.terms.push(Term { keep_ms: Some(DAY.as_millis() as u64), since: TIME }));
    world.sign_for(&[1], span(1, 1), false);
    let expiry = Expiry { receipt: world.mesh.receipt(1, 0, span(1, 1)), last: world.mesh.nodes[0].header(1) };
    let is_blamed = |world: &mut World| {
        let (holder, origin) = (world.mesh.nodes[1].id.clone(), world.mesh.nodes[0].id.clone());
        let (excuse, now) = (SpotCheckResult::Expired(span(1, 1), Box::new(expiry.clone())), world.now());
        world.report.handle_spot_check(SpotCheck { holder, origin, block: 1 }, excuse, &world.mesh.fleet, now);
        world.report.alerts().all().any(|alert| alert.kind == AlertKind::ReplicaLost)
    };
    assert!(!is_blamed(&mut world));
    world.audit(2);
    assert!(is_blamed(&mut world));
}

#[test]
fn a_rollback_does_not_frame_the_holder_that_lets_the_other_branch_expire() {
    let mut world = World::new(3, 1);
    world.mesh.change_roster(|it| it.retention.terms.push(Term { keep_ms: Some(DAY.as_millis() as u64), since: TIME }));
    world.mesh.nodes.iter_mut().for_each(|node| node.time = TIME.minus(DAY * 2));
    let snapshot = (world.mesh.nodes[0].stop(), world.mesh.nodes[0].sealed.clone()).1;
    world.mesh.nodes[0].boot();
    let last = (0..4).map(|_| world.mesh.nodes[0].log(&[b"x"])).last().unwrap();
    let blocks = span(1, last.unchecked().number);
    let receipt = world.mesh.receipt(1, 0, blocks);

    // The collector sees the short branch first, long after the other was written.
    world.mesh.nodes.iter_mut().for_each(|node| node.time = TIME);
    world.mesh.nodes[0].sealed = snapshot;
    world.mesh.nodes[0].boot();
    world.audit(2);
    world.send(1, vec![Note::Receipt { receipt: receipt.clone(), last: last.clone() }], vec![]);
    assert_eq!(world.alerts(), [(AlertKind::Fork, true)]);

    let (holder, origin) = (world.mesh.nodes[1].id.clone(), world.mesh.nodes[0].id.clone());
    let check = SpotCheck { holder, origin, block: 1 };
    let (excuse, now) = (SpotCheckResult::Expired(blocks, Box::new(Expiry { receipt, last })), world.now());
    world.report.handle_spot_check(check, excuse, &world.mesh.fleet, now);
    world.wait_for_alerts();
    assert!(world.report.alerts().all().all(|alert| alert.kind != AlertKind::ReplicaLost));
    assert_eq!(world.states().last(), Some(&(blocks.last(), RangeState::Unverified)), "and nothing expires");
}

#[test]
fn an_early_expiry_that_one_fast_clock_let_in_expires_nothing() {
    let mut world = World::new(4, 1);
    world.mesh.change_roster(|it| it.retention.terms.push(Term { keep_ms: Some(DAY.as_millis() as u64), since: TIME }));
    world.mesh.nodes[0].log(&[b"x"]);
    let fast = world.mesh.nodes[3].enclave.sign_head([2; 16], TIME.plus(DAY * 2)).unwrap();
    world.send(2, vec![], vec![Observation::Head(fast)]);
    assert_eq!(world.sign_for(&[1], span(1, 2), true), 0);
    let right = world.mesh.nodes[2].enclave.sign_head([3; 16], TIME).unwrap();
    world.send(3, vec![], vec![Observation::Head(right)]);
    world.wait_for_alerts();
    assert!(world.states().iter().all(|(_, state)| *state != RangeState::Expired), "{:?}", world.states());
}

#[test]
fn an_expiry_that_seems_a_few_seconds_early_is_no_loss() {
    for (seconds_early, is_blamed) in [(5, false), (100, true)] {
        let mut world = World::new(3, 1);
        world
            .mesh
            .change_roster(|it| it.retention.terms.push(Term { keep_ms: Some(seconds_early * 1000), since: TIME }));
        world.sign_for(&[1], span(1, 1), false);
        world.audit(2);
        let expiry = Expiry { receipt: world.mesh.receipt(1, 0, span(1, 1)), last: world.mesh.nodes[0].header(1) };
        let (holder, origin) = (world.mesh.nodes[1].id.clone(), world.mesh.nodes[0].id.clone());
        let (excuse, now) = (SpotCheckResult::Expired(span(1, 1), Box::new(expiry)), world.now());
        world.report.handle_spot_check(SpotCheck { holder, origin, block: 1 }, excuse, &world.mesh.fleet, now);
        assert_eq!(world.report.alerts().all().any(|alert| alert.kind == AlertKind::ReplicaLost), is_blamed);
    }
}
