use custos_evidence::delegation::{Delegate, NamePattern, Scope};
use custos_evidence::encoding::encode;
use custos_evidence::roster::{Backend, NextKey, Node, Parameters, Role};
use custos_evidence::{Error, Fleet, SecretKey, Signed};
use custos_testkit::{TIME, TestFleet, name};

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

/// `n0` and `n1` are enrolled, `n2` to `n4` are not, and the reader's key may enrol peers named `n*` until `TIME`.
fn delegated() -> (TestFleet, Vec<Node>) {
    let (mut mesh, mut waiting) = (TestFleet::of_peers(5, 1), Vec::new());
    let key = mesh.reader_key.public();
    mesh.change_roster(|roster| {
        waiting = roster.nodes.split_off(2);
        roster.collectors = std::mem::take(&mut roster.readers);
        let scope = Scope { names: "n*".parse().unwrap(), roles: vec![Role::Peer], expires: TIME };
        roster.delegates.push(Delegate { name: name("admin"), key, revoked: false, scope });
    });
    (mesh, waiting)
}

fn joined(mesh: &TestFleet, nodes: &[Node], key: &SecretKey) -> Result<Fleet, Error> {
    Fleet::open(&mesh.fleet.with_joined(&mesh.roster, nodes.to_vec(), key)?, mesh.fleet.id())
}

#[test]
fn a_delegate_can_only_add_what_the_fleet_key_allowed() {
    let (mut mesh, waiting) = delegated();
    assert_eq!(joined(&mesh, &waiting, &mesh.reader_key).unwrap().active_nodes().count(), 5);
    assert_eq!(joined(&mesh, &waiting, &mesh.fleet_key).unwrap_err(), Error::BadSignature);
    let overreaches: [fn(&mut Node); 6] = [
        |node| node.name = name("db"),
        |node| node.name = name("n1"),
        |node| node.role = Role::Auditor,
        |node| node.generations[0].enrolled.0 += 1,
        |node| node.parameters = Some(Parameters::default()),
        |node| {
            (node.generations[0].backend, node.generations[0].attestation) = (Backend::Sgx, Some(Default::default()))
        },
    ];
    for overreach in overreaches {
        let mut node = waiting[0].clone();
        overreach(&mut node);
        assert!(joined(&mesh, &[node], &mesh.reader_key).is_err());
    }
    mesh.change_roster(|roster| roster.delegates[0].revoked = true);
    assert!(joined(&mesh, &waiting, &mesh.reader_key).is_err());
}

#[test]
fn a_delegate_can_neither_take_a_host_back_nor_outbid_the_fleet_key() {
    let (mut mesh, waiting) = delegated();
    let [one, more, other] =
        [&waiting[..1], &waiting, &waiting[1..]].map(|it| joined(&mesh, it, &mesh.reader_key).unwrap());
    assert!(one.supersedes(&mesh.fleet) && more.supersedes(&one) && !other.supersedes(&one));
    mesh.change_roster(|_| ());
    assert!(mesh.fleet.supersedes(&more) && !more.supersedes(&mesh.fleet));
}

#[test]
fn a_pattern_matches_whole_names() {
    let cases = [
        ("web-*", "web-1", true),
        ("web-*", "aweb-1", false),
        ("web", "web-1", false),
        ("a*a", "a", false),
        ("*b*b", "abab", true),
        ("*b*b", "ab", false),
    ];
    for (pattern, text, matches) in cases {
        assert_eq!(pattern.parse::<NamePattern>().unwrap().matches(&name(text)), matches, "{pattern} {text}");
    }
}
