//! Spot checks and repairs.

use super::*;

#[test]
fn a_holder_loses_its_claim_by_refusing_but_not_by_being_away() {
    let mut world = World::settled(3, 2);
    let check = SpotCheck { holder: world.mesh.nodes[1].id.clone(), origin: world.mesh.nodes[0].id.clone(), block: 1 };
    let mut after = |times: usize, result: fn() -> SpotCheckResult| {
        let now = world.now();
        (0..times).for_each(|_| world.report.handle_spot_check(check.clone(), result(), &world.mesh.fleet, now));
        (world.ranges(9)[0].2, world.report.alerts().all().map(|alert| alert.kind).collect::<Vec<_>>())
    };
    assert_eq!(after(20, || SpotCheckResult::Unreachable), (RangeState::Replicated, vec![]));
    assert_eq!(after(4, || SpotCheckResult::Refused), (RangeState::Replicated, vec![]));
    assert_eq!(after(1, || SpotCheckResult::Refused), (RangeState::Partial, vec![AlertKind::ReplicaLost]));
}

#[test]
fn a_receipt_that_is_only_late_causes_no_repair_and_a_revoked_holder_does() {
    let mut world = World::new(5, 2);
    let pass_reporting = |world: &mut World, reporters: &[usize]| {
        for _ in 0..10 {
            reporters.iter().for_each(|node| assert_eq!(world.send(*node, vec![], vec![]), 0));
            world.pass(10);
        }
    };
    world.audit(1);
    let late = world.mesh.audit(2, 0).1.unwrap();
    pass_reporting(&mut world, &[0, 1, 3, 4]);
    world.send(2, vec![Note::Receipt { receipt: late, last: world.mesh.nodes[0].header(1) }], vec![]);
    pass_reporting(&mut world, &[0, 1, 2, 3, 4]);
    assert_eq!(world.repairs, []);

    world.mesh.change_roster(|roster| roster.nodes[2].revoked = true);
    world.pass(1);
    let [repair] = std::mem::take(&mut world.repairs).try_into().unwrap();
    assert_eq!((repair.from.name.as_str(), &repair.runs[..]), ("n1", &[span(1, 1)][..]));
    let to = (3..5).find(|node| world.mesh.nodes[*node].id == repair.to).unwrap();
    let note = Note::Receipt { receipt: world.mesh.receipt(to, 0, span(1, 1)), last: world.mesh.nodes[0].header(1) };
    world.report.handle_repair(&repair, vec![note], &world.mesh.fleet, world.now());
    pass_reporting(&mut world, &[0, 1, 3, 4]);
    assert_eq!((world.ranges(1), world.repairs), (vec![(1, 1, RangeState::Replicated, 2)], vec![]));
}

#[test]
fn the_last_holder_of_a_block_is_still_needed_even_with_nobody_to_take_over() {
    let mut world = World::settled(2, 1);
    let (holder, now) = (world.mesh.nodes[1].id.clone(), world.now());
    assert_eq!(world.report.handle_leaving(&holder, &world.mesh.fleet, now), 1);
}

#[test]
fn a_holder_that_gives_nothing_does_not_keep_the_origin_from_being_tried() {
    let mut world = World::settled(5, 2);
    world.mesh.change_roster(|roster| roster.nodes[2].revoked = true);
    let mut sources = std::collections::BTreeSet::new();
    for _ in 0..30 {
        [0, 1, 3, 4].iter().for_each(|node| assert_eq!(world.send(*node, vec![], vec![]), 0));
        world.pass(10);
        for repair in std::mem::take(&mut world.repairs) {
            world.report.handle_repair(&repair, vec![], &world.mesh.fleet, world.now());
            sources.insert(repair.from.name);
        }
    }
    assert_eq!(Vec::from_iter(sources), ["n0", "n1"].map(name));
}

#[test]
fn a_loss_is_followed_block_by_block_although_both_ends_are_there() {
    let mut world = World::settled(3, 2);
    (0..200).for_each(|_| _ = world.mesh.nodes[0].log(&[b"x"]));
    [1, 2].into_iter().for_each(|auditor| world.audit(auditor));
    let (holder, lost) = (world.mesh.nodes[1].id.clone(), span(50, 59));
    let mut checks = vec![SpotCheck { holder: holder.clone(), origin: world.mesh.nodes[0].id.clone(), block: 50 }];
    for _ in 0..40 {
        for check in checks {
            let result = match check.holder == holder && lost.contains(check.block) {
                true => SpotCheckResult::Absent(span(check.block, check.block)),
                false => SpotCheckResult::Good(Box::new(
                    world.mesh.nodes[0]
                        .header(check.block)
                        .verified(&world.mesh.fleet, &mut Default::default())
                        .unwrap(),
                )),
            };
            world.report.handle_spot_check(check, result, &world.mesh.fleet, world.now());
        }
        world.seconds += 1;
        let tasks = world.report.poll(&world.mesh.fleet, world.now()).into_iter();
        checks = tasks.filter_map(|task| if let Task::SpotCheck(it) = task { Some(it) } else { None }).collect();
    }
    assert_eq!(world.ranges(9)[1], (50, 59, RangeState::Partial, 1));
}
