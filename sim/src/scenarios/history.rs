//! Blocks whose ranges the collector has moved to disk.

use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::rc::Rc;

use custos_evidence::encoding::{encode, encoded_size};
use custos_evidence::terms::Placement;
use custos_evidence::{Name, Window};
use custos_protocol::replication::Storage;
use custos_protocol::wire::{Request, Wanted};
use custos_report::{RangeState, RangeView};

use super::{span, usual};
use crate::world::{COLLECTOR, READER, Reaction, World, seconds};

const HOSTS: usize = 6;

impl World {
    /// Each host has some 150 blocks, and the collector has only the last few in memory.
    fn with_history(placement: Placement) -> Self {
        let mut world = Self::enrolled_under(placement, HOSTS, usual(2));
        world.set_encryption(true).unwrap();
        world.limits.notes_bytes = 8 << 10;
        world.collector.has_small_memory = true;
        world.crash_collector();
        world.start_collector().unwrap();
        world.every(seconds(10), |world| world.collector.save());
        world.start_all(0..HOSTS);
        world.keep_busy(2, 300);
        world.run_for(seconds(60));
        world
    }

    fn summary(&self, host: usize) -> Vec<RangeView> {
        let fleet = &self.roster.fleet;
        self.collector.report().unwrap().view(fleet.node(&self.id(host).name).unwrap(), 0, fleet).remove(0).ranges
    }

    fn is_all(&self, state: RangeState) -> bool {
        (0..HOSTS).filter(|host| self.is_up(*host)).all(|host| self.summary(host).iter().all(|it| it.state == state))
    }

    fn names_of_holders(&self, origin: usize, block: u64) -> BTreeSet<Name> {
        self.holders_of(origin, block).into_iter().map(|holder| self.id(holder).name).collect()
    }

    #[track_caller]
    fn assert_report_is_exact(&self, host: usize) {
        let (fleet, report) = (&self.roster.fleet, self.collector.report().unwrap());
        let mut ranges = report.view(fleet.node(&self.id(host).name).unwrap(), usize::MAX, fleet).remove(0).ranges;
        let look = report.closer_look(&self.id(host)).unwrap();
        look.refine(&mut ranges, usize::MAX, fleet, self.collector.archive()).unwrap();
        for block in 1..=self.head(host) {
            let range = ranges.iter().find(|range| (range.first..=range.last).contains(&block)).unwrap();
            assert_eq!(
                (range.state, &range.holders),
                (RangeState::Replicated, &self.names_of_holders(host, block)),
                "{block}"
            );
        }
    }

    fn has_two_copies_of_all(&self, origin: usize) -> bool {
        (1..=self.head(origin)).all(|block| self.holders_of(origin, block).len() >= 2)
    }

    fn revoke(&mut self, host: usize) {
        self.crash_in_commit(host, 0);
        self.change_node(host, |node| node.revoked = true);
    }

    fn lose_the_report(&mut self) {
        self.crash_collector();
        self.collector.lose_report();
        self.start_collector().unwrap();
    }
}

#[test]
fn the_ledger_stops_growing_and_the_files_say_exactly_who_holds_what() {
    for placement in [Placement::Lot, Placement::FirstCome] {
        let mut world = World::with_history(placement);
        world.assert_report_is_exact(0);
        let size = |world: &World| {
            world.collector.report().map(|it| encoded_size(it.ledger()) + encoded_size(it.placements())).unwrap()
        };
        let (before, files) = (size(&world), world.collector.history().clone());
        world.keep_busy(2, 600);
        world.run_for(seconds(60));
        assert!(size(&world) < before + before / 50, "{} after {before}", size(&world));
        assert!(
            files.iter().all(|(name, old)| world.collector.history()[name].starts_with(old)),
            "a file was rewritten"
        );
        assert!(world.is_all(RangeState::Replicated) && world.alerts().is_empty());
    }
}

#[test]
fn a_revoked_holder_shows_at_once_and_its_blocks_go_to_their_next_ranks() {
    let mut world = World::with_history(Placement::Lot);
    world.revoke(5);
    world.run_until_true("the collector has the roster", |world| world.summary(0)[0].state == RangeState::Partial);
    world.crash_collector();
    world.start_collector().unwrap();
    world.run_until_true("all is replicated", |world| world.is_all(RangeState::Replicated));
    world.run_for(seconds(60));
    world.assert_drawn_holders_have_all(0, 1);
    world.assert_report_is_exact(0);
    assert!((1..=world.head(0)).all(|block| world.holders_of(0, block).len() == 2) && world.findings().is_empty());
}

#[test]
fn a_node_leaves_only_when_its_old_blocks_have_other_holders() {
    for placement in [Placement::Lot, Placement::FirstCome] {
        let mut world = World::with_history(placement);
        world.leave(5).unwrap();
        world.run_until_true("it has left", |world| !world.is_up(5));
        assert!((0..HOSTS).all(|origin| world.has_two_copies_of_all(origin)));
    }
}

#[test]
fn a_holder_that_was_away_gets_the_old_blocks_that_it_was_drawn_for() {
    let mut world = World::with_history(Placement::Lot);
    world
        .change_roster(|roster| {
            roster.parameters.shutdown_grace_ms = 3_600_000;
            Ok(())
        })
        .unwrap();
    world.run_for(seconds(5));
    world.stop(5);
    world.keep_busy(2, 200);
    world.start(5);
    world.run_for(seconds(120));
    world.assert_drawn_holders_have_all(0, 1);
    assert_eq!(world.alerts(), [""; 0]);
}

#[test]
fn a_holder_that_discards_only_old_blocks_is_found_out_and_they_are_copied() {
    let mut world = World::with_history(Placement::Lot);
    for (origin, block) in (0..HOSTS).flat_map(|origin| (1..100).map(move |block| (origin, block))) {
        world.hosts[5].replicas.contents.borrow_mut().overwrite(&world.id(origin), block, None);
    }
    world.run_until_true("all have their copies", |world| (0..HOSTS).all(|it| world.has_two_copies_of_all(it)));
    assert_eq!(world.findings(), ["replica-lost n5"]);
}

#[test]
fn old_blocks_that_nobody_can_supply_are_missing() {
    let mut world = World::with_history(Placement::Lot);
    let (origin, holders) = (world.id(0), world.holders_of(0, 20));
    (1..100).for_each(|block| world.hosts[0].log.contents.borrow_mut().overwrite(&origin, block, None));
    holders.into_iter().for_each(|holder| world.revoke(holder));
    world.run_for(seconds(300));
    let report = world.collector.report_mut().unwrap();
    let is_about_it =
        |alert: &&custos_report::Alert| alert.node == origin && alert.blocks.iter().any(|it| it.contains(20));
    let alerts = Vec::from_iter(report.alerts().all().filter(is_about_it).map(|it| (it.kind.name(), it.state)));
    assert!(alerts.iter().any(|(_, state)| *state == custos_report::AlertState::Open), "{alerts:?}");
    assert_eq!(world.state_in_report(0, 20), RangeState::Unverified);
}

#[test]
fn old_blocks_that_repair_cannot_copy_are_under_replicated_until_it_can() {
    let mut world = World::with_history(Placement::Lot);
    let quota = Storage { quota: Some(custos_protocol::replication::Share::Bytes(1)), ..Storage::default() };
    (0..HOSTS).for_each(|host| world.set_storage(host, quota));
    world.revoke(5);
    world.run_for(seconds(300));
    let is_raised = |world: &mut World| {
        let id = world.id(0);
        let alerts = world.collector.report_mut().unwrap().alerts();
        alerts.all().any(|it| it.node == id && it.state == custos_report::AlertState::Open && it.blocks[0].first() < 50)
    };
    assert!(is_raised(&mut world));
    (0..HOSTS - 1).for_each(|host| world.set_storage(host, Storage::default()));
    world.run_until_true("the alert ends", |world| !is_raised(world) && world.has_two_copies_of_all(0));
}

#[test]
fn expired_history_leaves_no_file_behind() {
    let mut world = World::with_history(Placement::Lot);
    let last = world.head(0);
    world.keep_for(400);
    world.run_for(seconds(700));
    let first = &world.summary(0)[0];
    assert!(first.state == RangeState::Expired && first.last >= last, "{first:?}");
    let origin = world.id(0);
    assert!((1..last / 16 - 1).all(|stretch| world.collector.history()[&(origin.clone(), stretch)].is_empty()));
    assert_eq!(world.alerts(), [""; 0]);
}

#[test]
fn a_lost_report_comes_back_newest_first_and_alerts_meanwhile() {
    let mut world = World::with_history(Placement::Lot);
    world.network.longest_delay_ms = 900;
    world.lose_the_report();
    world.run_until_true("it is rebuilding", |world| world.collector.report().unwrap().nodes_still_to_read() > 2);
    let block = world.write(0);
    world.hosts[0].log.contents.borrow_mut().overwrite(&world.id(0), block, None);
    world.run_until_true("the loss is raised", |world| world.findings() == [format!("missing n0 {block}")]);
    assert!(world.collector.report().unwrap().nodes_still_to_read() > 0);
    assert_eq!(world.summary(1)[0].state, RangeState::Unverified);

    world.network.longest_delay_ms = 10;
    world.run_until_true("it is rebuilt", |world| world.summary(1).iter().all(|it| it.state == RangeState::Replicated));
    world.run_for(seconds(200));
    world.assert_report_is_exact(1);
    assert_eq!(world.findings(), [format!("missing n0 {block}")]);
    assert!((1..=world.head(1)).all(|block| world.holders_of(1, block).len() == 2), "blocks were copied for nothing");
}

#[test]
fn no_encrypted_block_is_called_plain_while_the_report_is_rebuilt() {
    let mut world = World::with_history(Placement::Lot);
    let plain = world.plain_blocks(0);
    assert!(plain.iter().all(|blocks| blocks.last() < 3), "{plain:?}");
    world.network.longest_delay_ms = 900;
    world.lose_the_report();
    world.run_until_true("it is rebuilding", |world| world.collector.report().unwrap().nodes_still_to_read() > 0);
    world.run_until_true("it is rebuilt", |world| {
        assert!(world.plain_blocks(0).iter().all(|blocks| plain.contains(blocks)), "{:?}", world.plain_blocks(0));
        world.collector.report().unwrap().nodes_still_to_read() == 0
    });
}

#[test]
fn a_node_that_keeps_its_old_notes_to_itself_does_not_keep_the_report_from_being_rebuilt() {
    let mut world = World::with_history(Placement::Lot);
    world.interceptor = Some(Rc::new(|_, from, _, request, _| match request {
        Request::Notes if from == 5 => Reaction::Refuse,
        _ => Reaction::LetThrough,
    }));
    world.network.longest_delay_ms = 900;
    world.lose_the_report();
    world.run_for(seconds(100));
    assert_eq!(world.collector.report().unwrap().nodes_still_to_read(), 1);
    assert_eq!(world.summary(0)[0].state, RangeState::Unverified);
    world.run_until_true("old blocks are judged", |world| world.summary(0)[0].state != RangeState::Unverified);
}

#[test]
fn no_holders_are_named_for_a_time_that_the_clock_has_run_through_twice_even_after_a_rebuild() {
    let mut world = World::with_history(Placement::Lot);
    let time = world.wall_clock(0).minus(seconds(100));
    world.faults.set_clock(0, -200, world.now);
    world.keep_busy(2, 400);
    for _ in 0..2 {
        let request =
            Request::Holders { origin: world.id(0), wanted: Wanted::Window(Window { since: time, until: time }) };
        assert_eq!(world.ask::<Option<Vec<Name>>>(READER, COLLECTOR, request).unwrap(), None);
        world.network.longest_delay_ms = 900;
        world.lose_the_report();
        world.run_for(seconds(20));
        world.network.longest_delay_ms = 10;
        world.run_until_true("it is rebuilt", |world| world.is_all(RangeState::Replicated));
    }
}

#[test]
fn a_crash_between_saving_the_placements_and_the_ledger_loses_no_draw() {
    let mut world = World::with_history(Placement::Lot);
    world.collector.save();
    world.keep_busy(1, 9);
    world.collector.files.placements = world.collector.report().map(|it| encode(it.placements()));
    world.crash_collector();
    world.start_collector().unwrap();
    world.keep_busy(2, 60);
    world.revoke(5);
    world.run_for(seconds(200));
    (0..HOSTS - 1).for_each(|host| world.assert_drawn_holders_have_all(host, 1));
}

#[test]
fn a_rebuilt_report_finds_old_blocks_that_have_no_lot() {
    let mut world = World::with_history(Placement::Lot);
    let origin = world.id(0);
    let is_hidden = |note: &custos_evidence::note::Note| matches!(note, custos_evidence::note::Note::Lot(lot) if *lot.origin() == origin && lot.blocks().unwrap().contains(20));
    world.hosts.iter().for_each(|host| host.replicas.contents.borrow_mut().forget_notes(is_hidden));
    world.lose_the_report();
    world.run_for(seconds(400));
    let alerts = world.collector.alerts_ever();
    assert!(
        matches!(&alerts[..], [it] if it.node == origin && it.detail.contains("no valid lot") && it.blocks[0].contains(20)),
        "{alerts:?}"
    );
    assert!(world.is_all(RangeState::Replicated));
}

#[test]
fn a_lost_file_of_history_is_made_again_from_the_notes() {
    let mut world = World::with_history(Placement::Lot);
    let origin = world.id(0);
    world.collector.history().retain(|(log, stretch), _| *log != origin || *stretch > 4);
    world.run_until_true("it is back", |world| {
        (1..=4).all(|it| world.collector.history().contains_key(&(origin.clone(), it)))
    });
    world.run_for(seconds(200));
    world.assert_report_is_exact(0);
    assert_eq!(world.alerts(), [""; 0]);
}

#[test]
fn repair_keeps_to_its_rate_says_how_long_it_will_take_and_holds_up_no_new_block() {
    const RATE: u64 = 1000;
    let mut world = World::with_history(Placement::Lot);
    (0..HOSTS)
        .for_each(|host| world.set_storage(host, Storage { repair_rate: NonZeroU64::new(RATE), ..Storage::default() }));
    let stored = |world: &World| custos_protocol::host::Shelf::bytes(&*world.hosts[1].replicas).unwrap();
    let (began, before) = (world.now, stored(&world));
    world.revoke(5);
    world.run_for(seconds(30));
    // Half of what is stored is receipts and lots.
    assert!(stored(&world) - before < 4 * RATE * 30, "{}", stored(&world) - before);
    let block = world.write(0);
    world.run_for(seconds(2));
    assert!(world.watermark(0) >= block);
    let now = world.now;
    let progress = world.collector.report().unwrap().repair_progress(now).unwrap();
    assert!(progress.copied_blocks > 0 && progress.remaining_seconds > Some(0), "{progress:?}");
    world.run_until_true("all is replicated", |world| world.is_all(RangeState::Replicated));
    assert!(world.now - began > seconds(40));
}

#[test]
fn a_reader_learns_the_holders_of_old_blocks_by_number_and_by_time() {
    let mut world = World::with_history(Placement::Lot);
    for block in [1, 16, 17, 70, world.head(0)] {
        let time = world.hosts[0].history.written[block as usize - 1].header.unchecked().body.latest;
        for wanted in [Wanted::Blocks(span(block, block)), Wanted::Window(Window { since: time, until: time })] {
            let named: Option<Vec<Name>> =
                world.ask(READER, COLLECTOR, Request::Holders { origin: world.id(0), wanted }).unwrap();
            let near =
                (block.saturating_sub(25).max(1)..=block + 25).flat_map(|it| world.names_of_holders(0, it)).collect();
            let named = BTreeSet::from_iter(named.unwrap());
            assert!(named.is_superset(&world.names_of_holders(0, block)) && named.is_subset(&near), "{wanted:?}");
        }
    }
    let request = Request::Holders { origin: world.id(0), wanted: Wanted::Blocks(span(1, 1)) };
    assert!(world.ask::<Option<Vec<Name>>>(1, COLLECTOR, request).is_err());
}
