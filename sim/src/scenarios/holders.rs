//! A copy counts only if a reader could get it, and routine work on holders pages for no healthy node.

use std::rc::Rc;

use custos_evidence::roster::{Parameters, Role};
use custos_evidence::terms::Placement;
use custos_protocol::wire::Request;
use custos_report::{AlertState, RangeState};

use super::usual;
use crate::world::{Reaction, World, seconds};

const PLACEMENTS: [Placement; 2] = [Placement::Lot, Placement::FirstCome];

#[test]
fn a_holder_behind_a_closed_port_is_unreachable_and_its_blocks_are_copied() {
    for placement in PLACEMENTS {
        let mut world = World::enrolled_under(placement, 6, usual(2));
        world.start_all(0..6);
        world.keep_busy(5, 60);
        world.network.closed_ports.extend([4, 5]);
        world.keep_busy(5, 300);
        assert_eq!(world.alerts(), ["unreachable n4", "unreachable n5"]);
        for block in 1..50 {
            assert!(world.holders_of(0, block).iter().filter(|holder| **holder < 4).count() >= 2, "block {block}");
        }
        world.network.closed_ports.clear();
        world.run_for(seconds(20));
        assert!(world.collector.alerts_ever().iter().all(|alert| matches!(alert.state, AlertState::Resolved(_))));
    }
}

#[test]
fn copies_that_no_reader_could_get_are_not_called_replicated() {
    let mut world = World::enrolled(3, usual(2));
    world.network.closed_ports.extend([1, 2]);
    world.start_all(0..3);
    world.run_for(seconds(60));
    assert_eq!(world.holders_of(0, 1), [1, 2]);
    assert_eq!(world.state_in_report(0, 1), RangeState::Unverified);
}

#[test]
fn a_logger_that_nobody_can_dial_is_fine() {
    for placement in PLACEMENTS {
        let mut world = World::enrolled_under(placement, 4, usual(2));
        world.change_node(0, |node| node.role = Role::Logger);
        world.network.closed_ports.insert(0);
        world.start_all(0..4);
        world.keep_busy(5, 300);
        assert_eq!(world.state_in_report(0, 40), RangeState::Replicated);
        assert_eq!(world.alerts(), [""; 0]);
    }
}

#[test]
fn a_rolling_reboot_pages_for_nobody_even_if_too_few_holders_are_left() {
    for placement in PLACEMENTS {
        let mut world = World::enrolled_under(placement, 4, Parameters::default());
        world.start_all(0..4);
        for host in 0..4 {
            world.keep_busy(5, 30);
            world.stop(host);
            world.keep_busy(5, 300);
            world.start(host);
        }
        world.keep_busy(5, 200);
        assert_eq!(world.alerts(), [""; 0]);
    }
}

#[test]
fn replacing_a_holder_pages_for_nobody_while_repair_goes_on_and_for_a_log_that_it_cannot_mend() {
    for placement in PLACEMENTS {
        let mut world = World::enrolled_under(placement, 6, Parameters { fanout: 4, ..usual(2) });
        world.start_all(0..6);
        world.keep_busy(2, 800);
        // Each page takes so long that the repair outlasts the collector's patience. Those of n0 never come.
        world.interceptor = Some(Rc::new(|_, _, _, request, was_held| match request {
            Request::Copy { order, .. } if order.unchecked().repair.origin.name.as_str() == "n0" => Reaction::Refuse,
            Request::Copy { .. } if !was_held => Reaction::Hold(seconds(10)),
            _ => Reaction::LetThrough,
        }));
        world.crash_in_commit(5, 0);
        world.change_node(5, |node| node.revoked = true);
        world.run_for(seconds(150));
        assert!((1..400).any(|block| world.holders_of(1, block).len() < 2), "the repair is over too soon");
        world.run_for(seconds(900));
        assert!((1..400).all(|block| world.holders_of(1, block).len() >= 2));
        let alerts = world.alerts();
        assert!(alerts.len() == 1 && alerts[0].starts_with("under-replicated n0"), "{placement:?}: {alerts:?}");
    }
}

#[test]
fn under_first_come_a_head_without_the_due_blocks_is_silence() {
    let mut world = World::running(6, usual(2));
    world.run_for(seconds(30));
    world.interceptor = Some(Rc::new(|_, from, to, request, _| match request {
        Request::Challenge(_) if to == 0 => Reaction::HeadOnly,
        Request::Invite(_) if from == 0 => Reaction::Refuse,
        _ => Reaction::LetThrough,
    }));
    world.run_for(seconds(60));
    assert_eq!(world.alerts(), [""; 0], "nothing is due");
    world.write(0);
    world.run_for(seconds(30));
    assert_eq!(world.alerts(), ["unresponsive n0"]);
}
