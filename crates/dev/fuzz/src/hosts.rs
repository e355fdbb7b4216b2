//! Passes, registers and the records of changes.

use custos_evidence::change::Change;
use custos_evidence::encoding::{decode, encode};
use custos_evidence::pass::{Pass, PassedKeys};
use custos_evidence::roster::{Backend, Node, Role, Roster};
use custos_evidence::{Fleet, Signed, SignedRoster};
use custos_testkit::{TIME, name};

use crate::evidence::{MESH, delegate_key, rosters};

thread_local! {
    /// Its delegate may admit loggers named `n*3*`.
    static DELEGATING: SignedRoster = {
        let (mut roster, _): (Roster, Vec<Node>) = decode(&rosters()[1]).unwrap();
        roster.delegates[0].scope.roles.push(Role::Logger);
        MESH.with_borrow(|mesh| SignedRoster::open(roster.sign(&mesh.fleet_key), mesh.fleet.id()).unwrap())
    };
}

/// A register, a roster file with a pass, or passes for a stolen delegate's key to sign.
pub(crate) fn pass(input: &[u8]) -> bool {
    let before = DELEGATING.with(Clone::clone);
    let mut after = before.clone();
    let register = decode::<Vec<Pass>>(input).map_or(input.to_vec(), |passes| register_of(passes, &before.fleet));
    if after.set_register(register).is_err() {
        return Fleet::open_as_evidence(input, before.fleet.id()).is_ok();
    }
    for node in before.fleet.active_nodes() {
        assert_eq!(after.fleet.node(&node.name), Some(node), "the fleet key has enrolled it");
        assert_eq!(after.fleet.replicas_for(&node.name), before.fleet.replicas_for(&node.name));
    }
    for host in after.fleet.hosts() {
        let for_a_stranger = Fleet::open_as_evidence(&after.evidence_for(&host.node.name), before.fleet.id()).unwrap();
        assert_eq!(for_a_stranger.generation(&host.node.id()), host.node.generations.last());
    }
    after.fleet.hosts().next().is_some()
}

pub(crate) fn passes() -> Vec<Vec<u8>> {
    let (mut roster, key) = (DELEGATING.with(Clone::clone), custos_evidence::SecretKey::from_seed(&[8; 32]).public());
    let keys = PassedKeys { backend: Backend::Software, identity_key: key, block_key: key, enrolled: TIME, seats: 3 };
    let pass = Pass {
        fleet: *roster.fleet.id(),
        delegation: 0,
        name: name("n30"),
        addresses: vec!["n30:7401".parse().unwrap()],
        transport_key: key,
        site: Some(name("berlin")),
        listed_generations: 0,
        generations: vec![keys],
    };
    let register = register_of(vec![pass.clone()], &roster.fleet);
    roster.set_register(register.clone()).unwrap();
    vec![roster.evidence_for(&pass.name), encode(&vec![pass]), register]
}

fn register_of(passes: Vec<Pass>, fleet: &Fleet) -> Vec<u8> {
    let key = delegate_key();
    fleet.sign_register(passes.into_iter().map(|pass| Signed::new(pass, &key)).collect(), 1, &key)
}

/// Only the genuine record opens.
pub(crate) fn change(input: &[u8]) -> bool {
    let opened = MESH.with_borrow(|mesh| Change::open(input, 2, &mesh.fleet));
    assert!(opened.is_err() || changes().iter().any(|genuine| genuine == input));
    opened.is_ok()
}

pub(crate) fn changes() -> Vec<Vec<u8>> {
    MESH.with_borrow(|mesh| {
        let change = Change {
            fleet: *mesh.fleet.id(),
            successions: 0,
            roster_version: 2,
            signed: Default::default(),
            time: TIME,
            by: "root".into(),
            action: "revoke".into(),
            reason: Some("a test".into()),
            effects: vec!["revoked n1".into()],
        };
        vec![encode(&Signed::new(change, &mesh.fleet_key))]
    })
}
