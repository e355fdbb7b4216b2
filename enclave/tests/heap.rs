//! The core's peak memory against the SGX enclave's fixed heap. It counts every allocation, so it is alone in here.

#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

use std::alloc::System;

use cap::Cap;
use custos_enclave::HEAP_BYTES;
use custos_evidence::encoding::encode;
use custos_evidence::roster::{MAX_ROSTER_BYTES, Parameters, Role};
use custos_evidence::terms::{Placement, Terms};
use custos_evidence::{Fleet, Signed};
use custos_testkit::{THROUGH_BYTES, TestFleet, add_strangers};
use serde_bytes::Bytes;

#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, usize::MAX);

#[test]
fn the_heap_is_enough_for_ten_thousand_nodes_and_for_a_forged_roster() {
    let mut mesh = TestFleet::loaded(THROUGH_BYTES, &[Role::Auditor], Parameters::default());
    let mut roster = mesh.fleet.roster().clone();
    add_strangers(&mut roster, 10_000);
    let large = encode(&Signed::new(roster.clone(), &mesh.fleet_key));
    let fleet = Fleet::open(&large, mesh.fleet.id()).unwrap();
    let mut terms = Terms::new(*fleet.id(), Placement::Lot);
    terms.begin_lots(fleet.active_nodes().map(|node| (node.id(), 1)).collect(), fleet.roster());
    terms.sites.extend(fleet.active_nodes().map(|node| (node.name.clone(), node.name.clone())));
    let terms = terms.sign(&fleet, &mesh.fleet_key);
    // One byte each on the wire, and many times that once decoded.
    roster.enclave_policy.tcb_states = vec![String::new(); MAX_ROSTER_BYTES - large.len() - 8];
    let forged = encode(&Signed::new(roster, &mesh.reader_key));

    // Past this an allocation fails and the test aborts. The bridge's copy of each request is inside the limit, and
    // the other half of the heap is left for the allocator's own losses.
    HEAP.set_limit(HEAP.allocated() + HEAP_BYTES / 2).unwrap();
    let enclave = &mut mesh.nodes[0].enclave;
    for _ in 0..3 {
        enclave.set_roster(Bytes::new(&large)).unwrap();
        enclave.set_terms(Bytes::new(&terms)).unwrap();
        assert!(enclave.set_roster(Bytes::new(&forged)).is_err());
        assert_eq!(enclave.draw_round().unwrap().len(), 10_000);
    }
    let config = include_str!("../sgx/config.xml");
    assert!(config.contains(&format!("<HeapMaxSize>{HEAP_BYTES:#x}<")), "config.xml and HEAP_BYTES differ");
}
