//! What is deleted when.

use custos_evidence::Timestamp;
use custos_evidence::retention::{Hold, Term};
use custos_protocol::replication::{Share, Storage};
use custos_report::RangeState;

use super::{no_rounds, usual};
use crate::world::{COLLECTOR, World, seconds};

const KEEP_S: u64 = 400;
const YEAR_S: i64 = 365 * 86_400;

impl World {
    pub(super) fn keep_for(&mut self, keep_s: u64) {
        let term = Term { keep_ms: Some(keep_s * 1000), since: Timestamp(0) };
        self.change_roster(|roster| {
            roster.retention.terms.push(term);
            Ok(())
        })
        .unwrap();
        self.run_for(seconds(1));
    }

    fn hold(&mut self, host: Option<usize>) {
        let holds = Vec::from_iter(host.map(|host| Hold { node: self.id(host).name, since: self.true_time() }));
        self.change_roster(|roster| {
            roster.retention.holds = holds;
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn blocks_expire_after_their_term_and_not_before() {
    let mut world = World::running(3, usual(2));
    world.keep_for(KEEP_S);
    world.run_for(seconds(KEEP_S - 10));
    assert!(world.holders_of(0, 1).len() == 2 && world.has_own_block(0, 1));
    world.run_for(seconds(KEEP_S / 2));
    assert!(world.holders_of(0, 1).is_empty() && !world.has_own_block(0, 1));
    assert_eq!(world.state_in_report(0, 1), RangeState::Expired);
    assert_eq!(world.alerts(), [""; 0]);
}

#[test]
fn a_legal_hold_keeps_the_replicas_and_the_own_copy_of_that_log_until_it_is_released() {
    let mut world = World::running(3, usual(2));
    world.keep_for(KEEP_S);
    world.hold(Some(0));
    world.run_for(seconds(2 * KEEP_S));
    assert_eq!([world.holders_of(0, 1), world.holders_of(1, 1)], [vec![1, 2], vec![]]);
    assert_eq!([0, 1].map(|host| world.has_own_block(host, 1)), [true, false]);

    world.hold(None);
    world.run_for(seconds(2 * KEEP_S));
    assert!(world.holders_of(0, 1).is_empty() && !world.has_own_block(0, 1));
}

#[test]
fn a_holder_that_missed_word_of_a_hold_asks_before_it_deletes() {
    let mut world = World::running(2, no_rounds(1));
    world.keep_for(KEEP_S);
    world.run_for(seconds(100));
    world.network.cut_off = [COLLECTOR].into();
    world.hold(Some(0));
    world.network.cut_off.clear();
    world.run_for(seconds(2 * KEEP_S));
    assert!(world.holders_of(0, 1) == [1] && world.has_own_block(0, 1));
}

#[test]
fn one_wrong_clock_expires_nothing() {
    for by_seconds in [YEAR_S, -YEAR_S] {
        let mut world = World::enrolled(4, usual(3));
        world.keep_for(86_400);
        world.faults.set_clock(1, by_seconds, world.now);
        world.start_all(0..4);
        world.run_for(seconds(100));
        // Once the slow clock is set right, all that it dated looks a year old. The fast one now makes the rest look so.
        world.faults.set_clock(if by_seconds > 0 { 2 } else { 1 }, by_seconds.max(0), world.now);
        world.run_for(seconds(300));
        assert!(
            (0..4).all(|host| world.holders_of(host, 1).len() == 3 && world.has_own_block(host, 1)),
            "{by_seconds}"
        );
        assert_eq!(world.alerts(), [""; 0]);
    }
}

#[test]
fn expired_blocks_still_read_as_expired_when_their_holder_and_the_report_are_gone() {
    let mut world = World::running(2, usual(1));
    world.keep_for(KEEP_S);
    world.run_for(seconds(2 * KEEP_S));
    for created in &super::KEYS.nodes[2..4] {
        let host = world.enrol(created).unwrap();
        world.start_all([host]);
    }
    world.leave(1).unwrap();
    world.run_until_true("it has left", |world| !world.is_up(1));
    world.crash_collector();
    world.collector.lose_report();
    world.start_collector().unwrap();
    world.run_for(seconds(60));
    assert_eq!(world.state_in_report(0, 1), RangeState::Expired);
}

#[test]
fn a_node_trims_its_own_copy_only_once_it_is_replicated() {
    let mut world = World::enrolled(3, usual(2));
    world.start_all(0..2);
    world.set_storage(0, Storage { own_copy: Some(Share::Bytes(1)), ..Storage::default() });
    (0..40).for_each(|_| _ = world.write(0));
    world.run_for(seconds(60));
    assert!(world.has_own_block(0, 1));

    // Nor before a commit has sealed the watermark, which a crash would otherwise set back below the trimmed blocks.
    world.hosts[0].do_commits_hang = true;
    world.start(2);
    world.run_for(seconds(100));
    assert!(world.watermark(0) > 40 && world.has_own_block(0, 1));
    world.hosts[0].do_commits_hang = false;
    world.run_until_true("it is trimmed", |world| !world.has_own_block(0, 1));
    world.crash_in_commit(0, 0);
    world.start(0);
    world.run_for(seconds(100));
    assert!(world.findings().iter().all(|alert| alert.starts_with("unclean-restart")), "{:?}", world.findings());
}
