//! Holders that die, lose power, lack room or alter their copies.

use custos_evidence::encoding::decode;
use custos_evidence::note::Note;
use custos_evidence::repair::{Repair, RepairOrder};
use custos_evidence::stored::StoredBlock;
use custos_evidence::{Signed, Span};
use custos_protocol::host::Shelf;
use custos_protocol::replication::{Share, Storage};
use custos_protocol::wire::Request;

use super::{KEYS, no_rounds, span, usual};
use crate::world::reader::Piece;
use crate::world::{COLLECTOR, World, seconds};

fn spoil_copies(world: &World, holder: usize, blocks: Span) {
    let mut replicas = world.hosts[holder].replicas.contents.borrow_mut();
    for number in blocks.numbers() {
        let mut altered = world.hosts[0].history.written[number as usize - 1].encoded.clone();
        *altered.last_mut().unwrap() ^= 1;
        replicas.overwrite(&world.id(0), number, Some(altered));
    }
}

#[test]
fn a_block_that_a_holder_has_signed_for_outlasts_a_power_cut() {
    let mut world = World::running(2, usual(1));
    let block = world.write(0);
    world.run_until_true("it has its receipt", |world| world.watermark(0) >= block);
    world.crash_in_commit(1, 0);
    world.start(1);
    assert_eq!(world.holders_of(0, block), [1]);
}

#[test]
fn copies_come_back_when_a_holder_dies_and_another_loses_its_disk() {
    let mut world = World::running(5, usual(2));
    let block = world.write(0);
    world.run_for(seconds(60));
    let [dead, forgetful, ..] = world.holders_of(0, block)[..] else { panic!("it has too few copies") };
    [0, dead].into_iter().for_each(|host| world.crash_in_commit(host, 0));
    world.run_until_true("the first copy is back", |world| world.holders_of(0, block).len() >= 2);

    world.hosts[forgetful].replicas.contents.take();
    world.run_until_true("the second is too", |world| world.holders_of(0, block).len() >= 2);
    assert_eq!(world.findings(), [format!("replica-lost n{forgetful}")]);
}

#[test]
fn a_spot_check_counts_an_altered_copy_as_lost() {
    let mut world = World::running(3, usual(2));
    world.run_for(seconds(30));
    spoil_copies(&world, 1, span(1, 1));
    world.run_for(seconds(600));
    assert_eq!(world.alerts(), ["replica-lost n1"]);
}

#[test]
fn a_reader_turns_from_a_holder_with_bad_blocks_and_from_one_that_is_down() {
    let mut world = World::running(4, usual(3));
    let last = (0..5).map(|_| world.write(0)).last().unwrap();
    world.run_until_true("all have their copies", |world| world.watermark(0) >= last);
    spoil_copies(&world, 1, span(1, last));
    [0, 2].into_iter().for_each(|host| world.crash_in_commit(host, 0));
    let pieces = world.fetch(&world.id(0), span(1, last));
    assert!(pieces.len() as u64 == last && pieces.iter().all(|piece| matches!(piece, Piece::Block(_))));

    world.crash_in_commit(3, 0);
    assert!(world.fetch(&world.id(0), span(1, last)).iter().all(|piece| matches!(piece, Piece::Gap(_))));
}

#[test]
fn a_repair_signs_no_receipt_across_a_fork() {
    let mut world = World::enrolled(3, no_rounds(1));
    world.start_all([0]);
    let snapshot = world.hosts[0].snapshot();
    world.write(0);
    world.crash_in_commit(0, 0);
    world.hosts[0].restore(snapshot);
    world.start_all([0]);
    world.write(0);
    world.crash_in_commit(0, 0);
    world.start_all(1..3);
    // Blocks 1 and 2 of the first branch, and block 3 of the second.
    for written in [0, 1, 3].map(|place| &world.hosts[0].history.written[place]) {
        world.hosts[1].replicas.put(&StoredBlock::decode(&written.encoded).unwrap()).unwrap();
    }

    let repair = Repair { origin: world.id(0), runs: vec![span(1, 3)], from: world.id(1), to: world.id(2) };
    let order = RepairOrder { fleet: *world.roster.fleet.id(), collector: KEYS.collector.public(), repair };
    let ((), visit) = world.visit(COLLECTOR, 2, Request::Repair(Signed::new(order, &KEYS.collector))).unwrap();
    let notes: Vec<Note> = decode(&world.receive(&visit).unwrap()).unwrap();
    let blocks =
        |note: &Note| if let Note::Receipt { receipt, .. } = note { Some(receipt.unchecked().blocks) } else { None };
    assert_eq!(Vec::from_iter(notes.iter().filter_map(blocks)), [span(1, 2), span(3, 3)]);
}

#[test]
fn a_holder_over_its_quota_declines_evicts_nothing_and_catches_up_when_it_is_raised() {
    let mut world = World::running(2, usual(1));
    world.run_for(seconds(20));
    world.set_storage(1, Storage { quota: Some(Share::Bytes(1)), ..Storage::default() });
    let block = world.write(0);
    world.run_for(seconds(200));
    assert_eq!([world.holders_of(0, 1), world.holders_of(0, block)], [vec![1], vec![]]);
    assert_eq!(world.alerts(), ["under-replicated n0 2"]);

    world.set_storage(1, Storage::default());
    world.run_until_true("it has its copy", |world| world.watermark(0) >= block);
}
