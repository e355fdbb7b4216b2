//! What root does to a host's own log before any peer has seen it.

use custos_report::RangeState;

use super::usual;
use crate::world::{World, seconds};

const RECORDS: &[u8] = b"login mallory\n";

impl World {
    pub(super) fn change_body(&mut self, host: usize, number: u64, change: impl FnOnce(&mut Vec<u8>)) {
        let mut body = self.body_of(host, number);
        change(&mut body);
        let altered = self.hosts[host].history.written[number as usize - 1].with_body(&body).unwrap();
        self.hosts[host].log.contents.borrow_mut().overwrite(&self.id(host), number, Some(altered));
    }

    fn body_of(&self, host: usize, number: u64) -> Vec<u8> {
        self.hosts[host].history.written[number as usize - 1].body.clone()
    }
}

/// n0 writes blocks 2 to 5, `attack` changes its disk, and then its peers come. It is played in plain, and encrypted.
#[track_caller]
fn assert_found(finding: &str, attack: impl Fn(&mut World)) {
    for is_encrypted in [false, true] {
        let mut world = World::enrolled(3, usual(2));
        world.set_encryption(is_encrypted).unwrap();
        world.start_all([0]);
        (0..4).for_each(|_| _ = world.write(0));
        assert_eq!(world.hosts[0].history.written[2].header.unchecked().is_encrypted(), is_encrypted);
        attack(&mut world);
        world.start_all(1..3);
        world.run_for(seconds(300));
        assert_eq!(world.alerts(), [finding]);
        assert_eq!([2, 5].map(|block| world.state_in_report(0, block)), [RangeState::Replicated; 2]);
    }
}

fn place_of(text: &[u8], body: &[u8]) -> usize {
    body.windows(text.len()).position(|window| window == text).unwrap()
}

#[test]
fn editing_a_record_is_tampering() {
    assert_found("tampered n0 3", |world| {
        world.change_body(0, 3, |body| {
            let at = place_of(RECORDS, body);
            body[at..at + RECORDS.len()].copy_from_slice(b"login allison\n");
        });
    });
}

#[test]
fn cutting_off_a_record_is_tampering() {
    assert_found("tampered n0 3", |world| {
        world.change_body(0, 3, |body| body.truncate(place_of(RECORDS, body) + RECORDS.len()));
    });
}

#[test]
fn swapping_two_blocks_is_tampering() {
    assert_found("tampered n0 3-4", |world| {
        let [third, fourth] = [3, 4].map(|number| world.body_of(0, number));
        world.change_body(0, 3, |body| *body = fourth);
        world.change_body(0, 4, |body| *body = third);
    });
}

#[test]
fn deleting_a_block_leaves_it_missing() {
    assert_found("missing n0 3", |world| world.hosts[0].log.contents.borrow_mut().overwrite(&world.id(0), 3, None));
}

#[test]
fn a_rollback_is_a_fork_even_if_every_auditor_has_restarted_since() {
    let mut world = World::running(3, usual(2));
    let snapshot = world.hosts[0].snapshot();
    (0..3).for_each(|_| _ = world.write(0));
    world.run_for(seconds(30));
    world.crash_collector();
    world.collector.lose_report();
    (0..3).for_each(|host| world.crash_in_commit(host, 0));
    world.hosts[0].restore(snapshot);
    world.start_all(0..3);
    world.run_for(seconds(30));
    let has_proof = |host: usize| {
        let is_fork =
            |note: &_| matches!(note, custos_evidence::note::Note::Finding(it) if it.forked_boots().is_some());
        world.hosts[host].replicas.contents.borrow().notes().any(is_fork)
    };
    assert!(has_proof(1) && has_proof(2));
    world.start_collector().unwrap();
    world.run_for(seconds(30));
    assert!(world.findings().iter().any(|alert| alert.starts_with("fork n0")));
}

#[test]
fn an_auditor_whose_disk_is_full_keeps_the_proof_of_a_rollback_until_there_is_room() {
    let mut world = World::running(2, usual(1));
    let snapshot = world.hosts[0].snapshot();
    world.crash_collector();
    // n1 declines the blocks, so all that it has of them is a head in its memory.
    world.hosts[1].disk.is_full.set(true);
    (0..3).for_each(|_| _ = world.write(0));
    world.run_for(seconds(30));
    world.crash_in_commit(0, 0);
    world.hosts[0].restore(snapshot);
    world.start(0);
    world.run_for(seconds(30));
    world.hosts[1].disk.is_full.set(false);
    world.run_for(seconds(30));
    world.start_collector().unwrap();
    world.run_for(seconds(30));
    assert!(world.findings().iter().any(|alert| alert.starts_with("fork n0")), "{:?}", world.findings());
}
