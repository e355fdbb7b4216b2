//! Crashes, stops and leaving.

use custos_evidence::Name;
use custos_evidence::header::Flags;
use custos_protocol::lifecycle::{Departure, Obstacle};
use custos_protocol::machine::StreamError;
use custos_protocol::wire::{Denial, Request};

use super::{KEYS, access, no_rounds, usual};
use crate::world::{COLLECTOR, World, seconds};

fn departure(world: &World, host: usize) -> Option<Departure> {
    world.hosts[host].daemon.as_ref()?.process.machine.member().departure()
}

#[test]
fn a_crash_at_any_step_of_a_commit_loses_no_record_that_reached_the_disk() {
    // After so many steps: the start block's number, and the records in it beside the start event.
    for (steps, start_block, recovered) in [(0, 2, 0), (1, 2, 1), (2, 3, 0), (3, 3, 0)] {
        let mut world = World::running(2, usual(1));
        world.log(0, b"the last record\n");
        world.crash_in_commit(0, steps);
        world.start(0);
        world.run_for(seconds(60));
        let start = world.hosts[0].history.written.last().unwrap().header.unchecked().clone();
        assert_eq!((start.number, start.body.records - 1), (start_block, recovered), "{steps}");
        assert_eq!(start.flags.has(Flags::RECOVERED), recovered > 0);
        assert_eq!(world.alerts(), [format!("unclean-restart n0 {start_block}")], "{steps}");
    }
}

#[test]
fn an_event_that_was_never_signed_is_not_recovered() {
    let mut world = World::running(2, usual(1));
    world.log(0, b"the last record\n");
    let now = world.true_time();
    world.hosts[0].logger().unwrap().add_record(Name::own_source(), b"{\"event\":\"stop\"}\n", now).unwrap();
    world.crash_in_commit(0, 1);
    world.start_all([0]);
    let start = world.hosts[0].history.written.last().unwrap().header.unchecked();
    assert_eq!(start.body.records, 2, "only the last record and the start event");
}

#[test]
fn a_stop_hands_over_the_last_blocks_without_a_round() {
    let mut world = World::running(4, no_rounds(2));
    let block = world.write(0);
    world.stop(0);
    world.run_until_true("it has stopped", |world| !world.is_up(0));
    assert_eq!([block, block + 1].map(|block| world.holders_of(0, block).len()), [2, 2]);
}

#[test]
fn a_signed_stop_excuses_silence_until_the_grace_is_over() {
    let mut world = World::running(5, usual(2));
    world.run_for(seconds(30));
    world.stop(0);
    world.run_for(seconds(55));
    assert!(world.exercised["excused silence"] > 0 && world.alerts().is_empty());
    world.run_for(seconds(60));
    assert_eq!(world.alerts(), ["unresponsive n0"]);

    // The collector would notice by itself, but its witnesses must stop excusing too.
    let (excused, unanswered) = (world.exercised["excused silence"], world.audits(1).unanswered);
    world.run_for(seconds(120));
    assert!(world.audits(1).unanswered > unanswered);
    assert_eq!(world.exercised["excused silence"], excused);
}

#[test]
fn a_full_disk_holds_up_commits_and_is_neither_silence_nor_tampering() {
    let mut world = World::running(3, usual(2));
    world.hosts[0].disk.is_full.set(true);
    let block = world.write(0);
    world.run_for(seconds(60));
    world.hosts[0].disk.is_full.set(false);
    world.run_until_true("it is replicated", |world| world.watermark(0) >= block);
    assert_eq!(world.alerts(), [""; 0]);
}

#[test]
fn a_node_leaves_only_when_others_have_all_that_it_held() {
    let mut world = World::running(4, usual(2));
    let blocks = [0, 1, 2, 3].map(|host| world.write(host));
    world.run_for(seconds(60));
    assert!((1..4).any(|origin| world.holders_of(origin, blocks[origin]).contains(&0)));
    world.leave(0).unwrap();
    world.run_until_true("it has left", |world| !world.is_up(0));
    for (origin, last) in blocks.into_iter().enumerate() {
        assert!((1..=last).all(|block| world.holders_of(origin, block).len() >= 2), "n{origin}");
    }
    assert!(world.hosts[0].history.has_left && world.holders_of(0, blocks[0] + 1).len() >= 2);
}

#[test]
fn a_node_that_is_leaving_waits_for_a_collector_and_takes_no_replicas_meanwhile() {
    let mut world = World::running(3, usual(1));
    world.run_for(seconds(20));
    world.crash_collector();
    world.leave(1).unwrap();
    let blocks: Vec<_> = (0..10).map(|_| (world.write(0), world.run_for(seconds(10))).0).collect();
    assert_eq!(departure(&world, 1), Some(Departure::Waiting(Obstacle::NoCollector)));
    assert!(blocks.iter().all(|block| !world.holders_of(0, *block).contains(&1)));
    let order = Request::Repair(access::order(&world, 1, &KEYS.collector));
    assert_eq!(world.ask::<()>(COLLECTOR, 1, order), Err(StreamError::Denied(Denial::Busy)));
}
