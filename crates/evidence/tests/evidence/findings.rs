use custos_evidence::audit::Sighting;
use custos_evidence::block_key::ChainCache;
use custos_evidence::finding::{Finding, Kind};
use custos_evidence::header::Header;
use custos_testkit::{TestFleet, seeded};
use proptest::prelude::*;

use crate::blocks::with_body;

fn kind(mesh: &TestFleet, finding: &Finding) -> Option<Kind> {
    finding.verify(&mesh.fleet, &mut ChainCache::default()).ok().map(|proven| proven.kind)
}

#[test]
fn an_altered_block_counts_only_if_its_node_vouched_for_it() {
    let mut mesh = TestFleet::of_peers(2, 1);
    mesh.nodes[0].log(&[b"uid=0\n"]);
    let (good, altered) = (mesh.nodes[0].block(2).to_vec(), with_body(mesh.nodes[0].block(2), |body| body.push(0)));
    let challenge = mesh.challenge(1, 0, None);
    let honest = mesh.nodes[0].respond(&challenge);
    mesh.nodes[0].blocks[1].clone_from(&altered);
    let guilty = mesh.nodes[0].respond(&challenge);

    let accuse = |response: &custos_evidence::audit::Response, number: u64, bytes: &[u8]| {
        kind(&mesh, &Finding::BadBlock { response: response.clone(), number, bytes: bytes.to_vec() })
    };
    assert_eq!(accuse(&guilty, 2, &altered), Some(Kind::Tampered));
    assert_eq!(accuse(&honest, 2, &altered), None, "the auditor altered it");
    assert_eq!(accuse(&honest, 2, &good), None, "it is not altered");
    assert_eq!(accuse(&honest, 1, &good), None, "the auditor moved it");
    let swapped = custos_evidence::audit::Response { head: honest.head.clone(), offer: guilty.offer.clone() };
    assert_eq!(accuse(&swapped, 2, &altered), None, "the auditor wrote the offer");
    assert_eq!(kind(&mesh, &Finding::Loss(honest)), None);
}

#[test]
fn a_block_in_a_newer_format_is_not_tampering() {
    let mut mesh = TestFleet::of_peers(2, 1);
    mesh.nodes[0].blocks[0][0] = 3;
    let challenge = mesh.challenge(1, 0, None);
    let response = mesh.nodes[0].respond(&challenge);
    assert_eq!(kind(&mesh, &Finding::BadBlock { response, number: 1, bytes: mesh.nodes[0].block(1).to_vec() }), None);
}

#[test]
fn an_old_head_cannot_be_passed_off_as_a_rollback() {
    let mut mesh = TestFleet::of_peers(2, 1);
    let early_challenge = mesh.challenge(1, 0, None);
    let early_head = mesh.nodes[0].respond(&early_challenge).head;
    let later = mesh.nodes[0].log(&[b"x"]);
    let quoting = mesh.challenge(1, 0, Some(later.unchecked().id()));
    for challenge in [early_challenge, quoting] {
        let (quoted, challenge) = (Sighting::Header(later.clone()), challenge.unchecked().clone());
        assert_eq!(kind(&mesh, &Finding::Regression { quoted, challenge, head: early_head.clone() }), None);
    }
}

#[test]
fn a_rollback_shows_between_any_header_before_it_and_any_after() {
    let mut mesh = TestFleet::of_peers(1, 1);
    let snapshot = mesh.nodes[0].sealed.clone();
    let erased: Vec<_> = (0..3).map(|_| mesh.nodes[0].log(&[b"erased"])).collect();
    mesh.nodes[0].sealed = snapshot;
    mesh.nodes[0].boot();
    for _ in 0..6 {
        let after = mesh.nodes[0].log(&[b"harmless"]);
        for before in &erased {
            let conflict = Finding::Conflict(Sighting::Header(before.clone()), Sighting::Header(after.clone()));
            assert_eq!(kind(&mesh, &conflict), Some(Kind::Fork));
        }
    }
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn no_run_of_crashes_and_restarts_makes_a_conflict(steps in prop::collection::vec(0..3u8, 1..12)) {
        let mut mesh = TestFleet::of_peers(1, 1);
        let node = &mut mesh.nodes[0];
        for step in steps {
            match step {
                0 => drop(node.log(&[b"x"])),
                1 => drop(node.boot()),
                _ => drop((node.stop(), node.boot())),
            }
        }
        let headers: Vec<Header> = (1..=node.blocks.len() as u64).map(|n| node.header(n).unchecked().clone()).collect();
        prop_assert!(headers.iter().all(|one| headers.iter().all(|other| !one.conflicts_with(other))));
    }
}
