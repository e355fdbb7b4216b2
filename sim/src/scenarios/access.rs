//! Who may ask what.

use custos_evidence::repair::{Repair, RepairOrder};
use custos_evidence::{SecretKey, Signed, Timestamp, Window};
use custos_protocol::machine::StreamError;
use custos_protocol::wire::{Denial, Page, Request};

use super::{KEYS, Rogue, span, usual};
use crate::world::{COLLECTOR, READER, World, seconds};

const NOT_ALLOWED: Option<StreamError> = Some(StreamError::Denied(Denial::NotAllowed));

/// n3 is not running.
fn fleet_with_history() -> World {
    let mut world = World::enrolled(4, usual(2));
    world.start_all(0..3);
    world.write(0);
    world.run_for(seconds(30));
    world
}

/// For block 1 of n0, from n0. It names the collector, whoever signs it.
pub(super) fn order(world: &World, to: usize, key: &SecretKey) -> Signed<RepairOrder> {
    let repair = Repair { origin: world.id(0), runs: vec![span(1, 1)], from: world.id(0), to: world.id(to) };
    Signed::new(RepairOrder { fleet: *world.roster.fleet.id(), collector: KEYS.collector.public(), repair }, key)
}

#[test]
fn a_node_may_not_ask_what_a_reader_may() {
    let mut world = fleet_with_history();
    let (origin, blocks) = (world.id(0), span(1, 1));
    let window = Window { since: Timestamp(0), until: world.true_time() };
    for request in [
        Request::Head { nonce: [0; 16] },
        Request::Blocks { origin: origin.clone(), blocks },
        Request::Rivals { origin: origin.clone(), number: 1 },
        Request::Holdings { origin: origin.clone(), from: 1 },
        Request::Dossier { origin: origin.clone() },
        Request::Expiry { origin: origin.clone() },
        Request::Dates { origin: origin.clone(), window },
        Request::Neighbours { origin, blocks },
    ] {
        for asked in [0, 1, COLLECTOR] {
            assert_eq!(world.ask::<()>(3, asked, request.clone()).err(), NOT_ALLOWED, "{request:?}");
        }
        // Whatever the answer is, it is not `()`.
        assert_eq!(world.ask::<()>(READER, 1, request.clone()), Err(StreamError::Malformed), "{request:?}");
    }
}

#[test]
fn a_challenge_counts_only_on_its_signers_connection() {
    let mut world = fleet_with_history();
    let challenge = Rogue::new(&world, 2).challenge(&world, 0);
    assert_eq!(world.ask::<()>(3, 0, Request::Challenge(challenge)).err(), NOT_ALLOWED);
}

#[test]
fn a_repair_order_needs_the_collectors_signature() {
    let mut world = fleet_with_history();
    let copy = |world: &World, key| Request::Copy { order: order(world, 3, key), blocks: span(1, 1) };
    assert_eq!(world.ask::<Page>(3, 0, copy(&world, &KEYS.reader)).err(), NOT_ALLOWED);
    assert_eq!(world.ask::<()>(COLLECTOR, 1, Request::Repair(order(&world, 1, &KEYS.reader))).err(), NOT_ALLOWED);
    assert_eq!(world.ask::<Page>(3, 0, copy(&world, &KEYS.collector)).unwrap().count, 1);
}

#[test]
fn a_repair_order_opens_only_its_blocks_and_only_to_the_node_that_it_names() {
    let mut world = fleet_with_history();
    for (asked, request) in [
        (0, Request::Copy { order: order(&world, 3, &KEYS.collector), blocks: span(1, 2) }),
        (0, Request::Copy { order: order(&world, 2, &KEYS.collector), blocks: span(1, 1) }),
        (1, Request::Copy { order: order(&world, 3, &KEYS.collector), blocks: span(1, 1) }),
        (1, Request::Repair(order(&world, 1, &KEYS.collector))),
    ] {
        assert_eq!(world.ask::<Page>(3, asked, request.clone()).err(), NOT_ALLOWED, "{request:?}");
    }
}

#[test]
fn a_collector_cannot_read_a_log_by_spot_checks() {
    let mut world = fleet_with_history();
    let request = Request::Blocks { origin: world.id(0), blocks: span(1, 2) };
    assert_eq!(world.ask::<Page>(COLLECTOR, 0, request.clone()).err(), NOT_ALLOWED);
    let pages: Vec<_> = (0..30).filter_map(|_| world.ask::<Page>(COLLECTOR, 1, request.clone()).ok()).collect();
    assert!((6..=9).contains(&pages.len()) && pages.iter().all(|page| page.count == 1), "{pages:?}");
}

#[test]
fn a_fetch_is_recorded_once_in_the_log_of_the_holder() {
    let mut world = fleet_with_history();
    let before = world.hosts[1].history.written.len();
    for _ in 0..3 {
        world.ask::<Page>(READER, 1, Request::Blocks { origin: world.id(0), blocks: span(1, 2) }).unwrap();
        world.run_for(seconds(2));
    }
    assert_eq!(world.hosts[1].history.written.len(), before + 1);
}
