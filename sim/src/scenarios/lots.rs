//! Holders drawn by lot: dead, full and hung ranks, sites, and changes of placement.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use custos_evidence::note::Note;
use custos_evidence::roster::Parameters;
use custos_evidence::terms::Placement;
use custos_protocol::replication::{Share, Storage};
use custos_protocol::wire::Request;
use custos_report::RangeState;

use super::{Rogue, usual};
use crate::world::{Reaction, World, seconds};

impl World {
    pub(super) fn drawing_lots(size: usize, parameters: Parameters) -> Self {
        let mut world = Self::enrolled_under(Placement::Lot, size, parameters);
        world.start_all(0..size);
        world.run_for(seconds(30));
        world
    }

    /// Every host commits a block every `seconds_apart`, for so many seconds.
    pub(super) fn keep_busy(&mut self, seconds_apart: u64, lasts: u64) {
        for _ in 0..lasts / seconds_apart {
            for host in 0..self.hosts.len() {
                self.log(host, b"a record\n");
            }
            self.run_for(seconds(seconds_apart));
        }
    }

    pub(super) fn head(&self, host: usize) -> u64 {
        self.hosts[host].history.written.len() as u64
    }

    /// By the lot that some holder has.
    pub(super) fn drawn_for(&self, origin: usize, block: u64) -> Vec<usize> {
        let (id, fleet) = (self.id(origin), &self.roster.fleet);
        let draw = self.hosts.iter().find_map(|host| {
            host.replicas.contents.borrow().notes().find_map(|note| match note {
                Note::Lot(lot) if *lot.origin() == id && lot.blocks().unwrap().contains(block) => Some(lot.draw()),
                _ => None,
            })
        });
        let holders = fleet.first_holders(&id.name, fleet.ranks(&id, draw.unwrap()).unwrap());
        BTreeSet::from_iter(holders.iter().map(|holder| self.index_of(&holder.name).unwrap())).into_iter().collect()
    }

    #[track_caller]
    pub(super) fn assert_drawn_holders_have_all(&self, origin: usize, from: u64) {
        for block in from..=self.head(origin) {
            let holders = self.holders_of(origin, block);
            assert!(self.drawn_for(origin, block).iter().all(|drawn| holders.contains(drawn)), "block {block}");
            assert_eq!(self.state_in_report(origin, block), RangeState::Replicated, "block {block}");
        }
    }

    /// How long each of these commits, a second apart, takes to get its receipts.
    fn times_to_copies(&mut self, commits: usize) -> Vec<Duration> {
        let (mut waiting, mut times) = (Vec::new(), Vec::new());
        for tick in 0.. {
            if tick % 50 == 0 && tick / 50 < commits {
                waiting.push((self.write(0), self.now));
            }
            self.run_for(Duration::from_millis(20));
            let watermark = self.watermark(0);
            times.extend(waiting.extract_if(.., |(block, _)| *block <= watermark).map(|(_, at)| self.now - at));
            if times.len() == commits {
                break;
            }
        }
        times
    }
}

#[test]
fn a_block_goes_to_its_drawn_holders_and_to_nobody_else() {
    let mut world = World::drawing_lots(6, usual(2));
    world.keep_busy(1, 100);
    world.run_for(seconds(30));
    for block in 2..=world.head(0) {
        assert_eq!(world.holders_of(0, block), world.drawn_for(0, block), "block {block}");
    }
    assert!(BTreeSet::from_iter((2..=world.head(0)).map(|block| world.drawn_for(0, block))).len() > 4);
    assert_eq!(world.alerts(), [""; 0]);
}

#[test]
fn a_challenge_gets_only_the_head() {
    let mut world = World::enrolled_under(Placement::Lot, 3, usual(1));
    world.start_all([0]);
    let audit = Rogue::new(&world, 1).audit(&mut world, 0);
    assert!(audit.headers.is_empty() && audit.response.head.unchecked().watermark == 0);
}

#[test]
fn only_a_busy_host_waits_for_its_lot_to_end() {
    let mut world = World::drawing_lots(6, Parameters::default());
    assert!(world.times_to_copies(1)[0] < Duration::from_millis(500));
    let longest = world.times_to_copies(60).into_iter().max().unwrap();
    assert!((seconds(6)..seconds(8)).contains(&longest), "{longest:?}");
}

#[test]
fn an_urgent_block_closes_its_lot_and_is_sent_once() {
    let mut world = World::drawing_lots(6, usual(2));
    (0..5).for_each(|_| _ = world.write(0));
    let block = world.log_urgently(0, b"a vital sign\n").unwrap();
    world.run_for(Duration::from_millis(500));
    assert_eq!(world.watermark(0), block);
    world.run_for(seconds(60));
    let signed = world.hosts.iter().flat_map(|host| &host.history.signed_for);
    assert_eq!(signed.filter(|(origin, blocks)| *origin == world.id(0) && blocks.contains(block)).count(), 2);
}

#[test]
fn an_urgent_block_goes_ahead_of_the_rest_of_a_large_lot() {
    let mut world = World::drawing_lots(6, usual(2));
    (0..5).for_each(|_| _ = world.write(0));
    let noise = Vec::from_iter(std::iter::repeat_with(|| world.random.u8(..)).take(200_000));
    world.log(0, &noise);
    world.commit(0);
    let block = world.log_urgently(0, b"a vital sign\n").unwrap();
    world.run_for(Duration::from_millis(500));
    assert_eq!(world.watermark(0), block);
    let signed = world.hosts.iter().flat_map(|host| &host.history.signed_for);
    let with_it = signed.filter(|(origin, blocks)| *origin == world.id(0) && blocks.contains(block));
    assert_eq!(Vec::from_iter(with_it.map(|(_, blocks)| blocks.count())), [1, 1]);
}

#[test]
fn a_holder_that_hangs_costs_a_second() {
    let mut world = World::drawing_lots(4, usual(2));
    world.network.cut_off.insert(3);
    for _ in 0..10 {
        assert!(world.times_to_copies(1)[0] < Duration::from_millis(1500));
        world.run_for(seconds(30));
    }
    assert!(world.exercised["slow rank"] > 0);
}

#[test]
fn a_backlog_outlasts_a_partition_and_crashes_with_its_lots() {
    let mut world = World::drawing_lots(5, usual(2));
    world.network.cut_off.insert(0);
    for steps in (0..12).map(|crash| crash % 4) {
        world.write(0);
        world.log(0, b"the last record\n");
        world.crash_in_commit(0, steps);
        world.start_all([0]);
    }
    world.network.cut_off.clear();
    world.run_for(seconds(300));
    assert!(world.exercised["lot kept in the log"] > 0);
    world.assert_drawn_holders_have_all(0, 1);
}

#[test]
fn what_was_committed_before_a_disk_filled_is_delivered() {
    let mut world = World::drawing_lots(4, usual(2));
    let last = (0..6).map(|_| world.write(0)).max().unwrap();
    world.hosts[0].disk.is_full.set(true);
    world.write(0);
    world.run_for(seconds(30));
    assert_eq!(world.watermark(0), last);
    world.hosts[0].disk.is_full.set(false);
    world.run_for(seconds(60));
    world.assert_drawn_holders_have_all(0, last);
}

#[test]
fn one_dead_or_full_holder_among_a_hundred_gives_one_alert_and_stalls_nobody() {
    let keys = crate::world::keys::Keys::new(100).unwrap();
    for (is_dead, alert) in [(true, "unresponsive n7"), (false, "replica-lost n7")] {
        custos_evidence::remember_signatures();
        let parameters = Parameters { fanout: 1, period_ms: 4000, ..Parameters::default() };
        let mut world = World::new(fastrand::Rng::with_seed(1), &keys, 100, parameters, Placement::Lot).unwrap();
        world.make_large();
        world.start_collector().unwrap();
        world.start_all(0..100);
        world.run_for(seconds(15));
        match is_dead {
            true => world.crash_in_commit(7, 0),
            false => world.set_storage(7, Storage { reserve: Some(Share::Percent(100)), ..Storage::default() }),
        }
        for _ in 0..5 {
            let blocks = Vec::from_iter((0..100).filter_map(|host| Some((host, world.log(host, b"a record\n")?))));
            world.run_for(seconds(3));
            assert!(blocks.into_iter().all(|(host, block)| world.watermark(host) >= block));
            world.run_for(seconds(27));
        }
        assert!(world.exercised["rank skipped"] > 5);
        assert_eq!(world.alerts(), [alert]);
    }
}

#[test]
fn a_skipped_holder_gets_its_lots_when_it_is_back() {
    let mut world = World::drawing_lots(6, usual(2));
    world.stop(5);
    world.keep_busy(5, 50);
    world.start(5);
    world.run_for(seconds(120));
    (0..5).for_each(|origin| world.assert_drawn_holders_have_all(origin, 1));
    assert!(world.exercised["repair"] > 0);
    assert_eq!(world.alerts(), [""; 0]);
}

#[test]
fn an_origin_over_its_quota_is_named_and_the_holder_is_not() {
    let mut world = World::drawing_lots(4, usual(2));
    world.set_storage(3, Storage { quota: Some(Share::Bytes(1 << 30)), ..Storage::default() });
    world.hosts[3].replicas.contents.borrow_mut().charge(&world.id(0).name, 1 << 30);
    world.keep_busy(10, 200);
    let [alert] = world.collector.alerts_ever().try_into().unwrap();
    assert!(alert.node == world.id(0) && alert.detail.contains("n3 (where its quota is used up)"), "{alert:?}");
}

#[test]
fn lots_outlast_their_first_holders_and_a_lost_report() {
    let mut world = World::drawing_lots(6, usual(2));
    let block = world.write(0);
    world.run_for(seconds(30));
    for holder in world.holders_of(0, block) {
        world.crash_in_commit(holder, 0);
        world.change_node(holder, |node| node.revoked = true);
        world.run_for(seconds(100));
    }
    world.crash_collector();
    world.collector.lose_report();
    world.start_collector().unwrap();
    world.run_for(seconds(300));
    assert_eq!(world.state_in_report(0, block), RangeState::Replicated);
    assert_eq!(world.alerts(), [""; 0]);
}

#[test]
fn a_block_that_is_lost_for_good_keeps_its_alert_and_holds_up_no_later_one() {
    let mut world = World::drawing_lots(6, usual(2));
    let lost = world.write(0);
    world.run_for(seconds(30));
    world.crash_collector();
    world.collector.lose_report();
    world.hosts[0].log.contents.borrow_mut().overwrite(&world.id(0), lost, None);
    for holder in world.holders_of(0, lost) {
        world.crash_in_commit(holder, 0);
        world.change_node(holder, |node| node.revoked = true);
    }
    world.start_collector().unwrap();
    world.run_for(seconds(300));
    let later = world.write(0);
    world.run_for(seconds(30));
    assert_ne!(world.state_in_report(0, lost), RangeState::Replicated);
    world.assert_drawn_holders_have_all(0, later);
    assert!(world.alerts().iter().any(|alert| alert.contains("n0")), "{:?}", world.alerts());
}

/// n0 gives its next block to others than one drawn holder, and nobody supplies it afterwards. Gives both.
fn skip_a_holder(world: &mut World) -> (u64, usize) {
    let block = world.head(0) + 1;
    let skipped = Rc::new(Cell::new(None));
    let first_asked = Rc::clone(&skipped);
    world.interceptor = Some(Rc::new(move |_, from, to, request, _| match request {
        Request::Deliver { blocks, .. } if from == 0 && blocks.contains(block) => {
            first_asked.set(first_asked.get().or(Some(to)));
            if first_asked.get() == Some(to) { Reaction::Refuse } else { Reaction::LetThrough }
        }
        Request::Copy { blocks, .. } if blocks.contains(block) => Reaction::Refuse,
        _ => Reaction::LetThrough,
    }));
    assert_eq!(world.write(0), block);
    world.run_for(seconds(5));
    assert_eq!(world.holders_of(0, block).len(), 2);
    (block, skipped.get().unwrap())
}

#[test]
fn a_skip_that_passed_while_its_holder_rebooted_is_judged_again() {
    let mut world = World::drawing_lots(6, usual(2));
    let (block, skipped) = skip_a_holder(&mut world);
    world.stop(skipped);
    world.run_for(seconds(30));
    assert_eq!(world.state_in_report(0, block), RangeState::Replicated);
    world.start_all([skipped]);
    world.run_for(seconds(200));
    assert_eq!(world.state_in_report(0, block), RangeState::Partial);
    assert_eq!(world.alerts(), [format!("under-replicated n0 {block}")]);
}

#[test]
fn closing_a_log_neither_forestalls_nor_ends_the_alert_for_a_skip() {
    for closed_after in [0, 130] {
        let mut world = World::drawing_lots(6, usual(2));
        let (block, _) = skip_a_holder(&mut world);
        world.run_for(seconds(closed_after));
        world.crash_in_commit(0, 0);
        world.change_node(0, |node| node.revoked = true);
        world.run_for(seconds(130 - closed_after + 5));
        assert_eq!(world.alerts(), [format!("under-replicated n0 {block}")]);
        world.interceptor = None;
        world.run_for(seconds(130));
        world.assert_drawn_holders_have_all(0, block);
        assert!(
            world.collector.report().unwrap().view(
                world.roster.fleet.node(&world.id(0).name).unwrap(),
                0,
                &world.roster.fleet
            )[0]
            .conditions
            .is_empty()
        );
    }
}

#[test]
fn delivering_one_lot_just_in_time_buys_no_time_for_the_next() {
    let mut world = World::drawing_lots(6, usual(2));
    let (early, began) = (world.head(0) + 1, world.now);
    world.interceptor = Some(Rc::new(move |world, _, _, request, _| match request {
        Request::Deliver { blocks, .. } | Request::Copy { blocks, .. }
            if blocks.contains(early + 1) || (blocks.contains(early) && world.now < began + seconds(85)) =>
        {
            Reaction::Refuse
        }
        _ => Reaction::LetThrough,
    }));
    world.write(0);
    world.run_for(seconds(15));
    let withheld = world.write(0);
    world.run_for(seconds(125));
    assert_eq!(world.alerts(), [format!("under-replicated n0 {withheld}")]);
}

#[test]
fn a_whole_site_may_burn_with_the_origin() {
    for placement in [Placement::Lot, Placement::FirstCome] {
        let mut world = World::enrolled_under(placement, 6, usual(2));
        world.set_sites(|host| usize::from(host >= 4)).unwrap();
        world.start_all(0..6);
        world.keep_busy(3, 200);
        let counts = |block: &u64| match placement {
            Placement::Lot => *block <= world.watermark(0),
            Placement::FirstCome => *block < 60 && world.state_in_report(0, *block) == RangeState::Replicated,
        };
        let replicated = Vec::from_iter((1..=world.head(0)).filter(counts));
        assert!(replicated.len() > 40, "{replicated:?}");
        (0..4).for_each(|host| world.crash_in_commit(host, 0));
        assert!(replicated.into_iter().all(|block| !world.holders_of(0, block).is_empty()));
        assert_eq!(world.alerts(), [""; 0]);
    }
}

#[test]
fn the_placement_changes_under_load_and_blocks_that_left_meanwhile_reach_their_drawn_holders() {
    let mut world = World::running(5, usual(2));
    world.keep_busy(1, 40);
    // The collector's word of this log is old, so lots begin at blocks that have left already.
    let written = world.head(0);
    world.write(0);
    world.network.cut_off.insert(crate::world::COLLECTOR);
    world.keep_busy(1, 15);
    world.network.cut_off.clear();
    world.set_placement(Placement::Lot).unwrap();
    let begin = world.roster.fleet.lots_begin(&world.id(0)).unwrap().block;
    assert!(begin <= written + 2 && begin <= world.watermark(0));
    world.keep_busy(1, 40);
    world.run_for(seconds(200));
    world.assert_drawn_holders_have_all(0, begin);

    world.set_placement(Placement::FirstCome).unwrap();
    world.keep_busy(1, 40);
    world.run_for(seconds(200));
    assert_eq!(world.state_in_report(0, world.head(0)), RangeState::Replicated);
    assert_eq!(world.alerts(), [""; 0]);
}

#[test]
fn witnesses_do_not_change_with_the_nonce() {
    let world = World::enrolled_under(Placement::Lot, 6, usual(2));
    let mut accuser = Rogue::new(&world, 1);
    let mut choose = || {
        let accusation = accuser.challenge(&world, 0);
        Vec::from_iter(accusation.unchecked().witnesses(&world.roster.fleet).into_iter().cloned())
    };
    let choices = BTreeSet::from_iter((0..20).map(|_| choose()));
    assert!(choices.len() == 1 && choices.first().unwrap().len() == 3);
}
