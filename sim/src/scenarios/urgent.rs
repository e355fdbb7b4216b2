//! Blocks with a vital sign, which do not wait for a round.

use std::time::Duration;

use custos_protocol::replication::{Share, Storage};

use super::no_rounds;
use crate::world::{World, seconds};

#[test]
fn an_urgent_block_has_its_copies_at_once_and_what_led_to_it_follows() {
    let mut world = World::running(4, no_rounds(2));
    let earlier = world.write(0);
    world.run_for(seconds(5));
    assert_eq!(world.holders_of(0, earlier).len(), 0);
    let block = world.log_urgently(0, b"a vital sign\n").unwrap();
    world.run_for(Duration::from_millis(500));
    assert_eq!([earlier, block].map(|block| world.holders_of(0, block).len()), [2, 2]);
}

#[test]
fn an_urgent_block_goes_before_a_long_backlog() {
    let mut world = World::running(2, no_rounds(1));
    let backlog: Vec<_> = (0..20).map(|_| world.write(0)).collect();
    world.network.latency = Some(Duration::from_millis(100));
    let block = world.log_urgently(0, b"a vital sign\n").unwrap();
    world.run_until_true("it has a copy", |world| !world.holders_of(0, block).is_empty());
    assert_eq!(world.holders_of(0, backlog[0]).len(), 0);
}

#[test]
fn an_urgent_block_gets_past_peers_that_are_full_or_hang() {
    let mut world = World::running(4, no_rounds(1));
    world.set_storage(1, Storage { reserve: Some(Share::Percent(100)), ..Storage::default() });
    world.network.cut_off = [2].into();
    for _ in 0..5 {
        let block = world.log_urgently(0, b"a vital sign\n").unwrap();
        world.run_for(seconds(130));
        assert_eq!(world.holders_of(0, block), [3]);
    }
    assert!(world.exercised["urgent retry"] > 0);
}

#[test]
fn a_flood_of_signs_is_paced_and_its_last_block_still_gets_its_copy() {
    let mut world = World::running(2, no_rounds(1));
    let mut last = 0;
    for _ in 0..500 {
        last = world.log_urgently(0, b"a vital sign\n").unwrap();
        world.run_for(Duration::from_millis(10));
    }
    world.run_for(seconds(1));
    // A burst of 8, and then 4 a second.
    assert!((20..=8 + 4 * 5 + 1).contains(&world.exercised["urgent block"]), "{:?}", world.exercised);
    assert_eq!(world.holders_of(0, last), [1]);
}

#[test]
fn a_node_tells_nobody_of_its_start_or_of_an_urgent_block_until_its_index_is_open() {
    let mut world = World::running(2, no_rounds(1));
    world.stop(0);
    world.run_until_true("it has stopped", |world| !world.is_up(0));
    world.hosts[0].index_opens_in = seconds(20);
    world.start_all([0]);
    let invitations = world.exercised["request: invite"];
    let block = world.log_urgently(0, b"a vital sign\n").unwrap();
    world.run_for(seconds(15));
    assert!(world.has_own_block(0, block) && world.exercised["request: invite"] == invitations);
    world.run_for(seconds(5));
    assert_eq!(world.holders_of(0, block), [1]);
}
