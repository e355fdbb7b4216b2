use custos_evidence::encoding::encode;
use custos_evidence::roster::{NextKey, Parameters, Role};
use custos_evidence::{Error, Fleet, SecretKey, Signed};
use custos_testkit::{TestFleet, name};

#[test]
fn only_the_fleet_key_signs_a_roster() {
    let mesh = TestFleet::of_peers(2, 1);
    let (mut roster, stranger) = (mesh.fleet.roster().clone(), SecretKey::from_seed(&[8; 32]));
    let open = |roster: &custos_evidence::roster::Roster| {
        Fleet::open(&encode(&Signed::new(roster.clone(), &stranger)), mesh.fleet.id()).unwrap_err()
    };
    assert_eq!(open(&roster), Error::BadSignature);
    roster.successions.push(Signed::new(NextKey { fleet: *mesh.fleet.id(), key: stranger.public() }, &stranger));
    assert_eq!(open(&roster), Error::BadSignature);
    roster.first_key = stranger.public();
    assert_eq!(open(&roster), Error::OtherFleet);
}

#[test]
fn a_successor_key_outranks_any_version_of_the_key_before() {
    let mut mesh = TestFleet::of_peers(1, 1);
    let (mut roster, successor) = (mesh.fleet.roster().clone(), SecretKey::from_seed(&[8; 32]));
    roster.successions.push(Signed::new(NextKey { fleet: *mesh.fleet.id(), key: successor.public() }, &mesh.fleet_key));
    let rotated = Fleet::open(&encode(&Signed::new(roster, &successor)), mesh.fleet.id()).unwrap();
    mesh.change_roster(|roster| roster.version = 1_000_000);
    assert!(rotated.revision() > mesh.fleet.revision());
}

#[test]
fn a_small_fleet_uses_the_auditors_that_it_has() {
    let mesh = TestFleet::new(&[Role::Logger, Role::Peer, Role::Auditor], Parameters::default());
    assert_eq!([0, 1].map(|node| mesh.fleet.replicas_for(&mesh.nodes[node].id.name)), [2, 1]);
    assert_eq!(mesh.fleet.targets_of(&name("n2")).collect::<Vec<_>>(), [&name("n0"), &name("n1")]);
}

#[test]
fn witnesses_are_distinct_bystanders() {
    let mut mesh = TestFleet::of_peers(6, 1);
    let mut seen = std::collections::BTreeSet::new();
    for _ in 0..30 {
        let challenge = mesh.challenge(0, 1, None);
        let witnesses: std::collections::BTreeSet<_> =
            challenge.unchecked().witnesses(&mesh.fleet).into_iter().cloned().collect();
        assert_eq!(witnesses.len(), 3);
        seen.extend(witnesses);
    }
    assert_eq!(Vec::from_iter(seen), ["n2", "n3", "n4", "n5"].map(name));
}

#[test]
fn the_timeout_must_be_shorter_than_the_period() {
    let error = Parameters { period_ms: 1000, timeout_ms: 1000, ..Parameters::default() }.check().unwrap_err();
    assert!(error.to_string().contains("lower the timeout or raise the period"), "{error}");
}
