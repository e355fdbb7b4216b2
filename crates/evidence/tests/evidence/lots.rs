//! Terms, lots and the draw.

use std::collections::BTreeMap;

use custos_evidence::lot::{Closing, Draw, Lot, Opening};
use custos_evidence::roster::Role;
use custos_evidence::terms::{Newcomer, Placement, Terms};
use custos_evidence::{Digest, Error, Fleet, Name, NodeId, PublicKey, SecretKey, Signed};
use custos_testkit::{TestFleet, add_strangers, name};

/// n0, and so many more peers.
fn by_lot(others: usize, replicas: u32, change: impl FnOnce(&mut Terms)) -> TestFleet {
    let mut mesh = TestFleet::of_peers(1, replicas);
    mesh.change_roster(|roster| add_strangers(roster, others));
    sign_terms(&mut mesh, change);
    mesh
}

/// Every node draws lots, and those that are new get seats.
fn sign_terms(mesh: &mut TestFleet, change: impl FnOnce(&mut Terms)) {
    let mut terms = Terms::new(*mesh.fleet.id(), Placement::Lot);
    change(&mut terms);
    terms.begin_lots(mesh.fleet.active_nodes().map(|node| (node.id(), 1)).collect(), mesh.fleet.roster());
    let signed = terms.sign(&mesh.fleet, &mesh.fleet_key);
    mesh.fleet.set_terms(&signed).unwrap();
}

fn origin() -> NodeId {
    NodeId { name: name("n0"), generation: 1 }
}

fn draw(fleet: &Fleet, number: u32) -> Draw {
    Draw { key: PublicKey(Digest::of(&[&number.to_be_bytes()]).0), pool: fleet.pool() }
}

fn ranks(fleet: &Fleet, draw: Draw) -> Vec<Name> {
    fleet.ranks(&origin(), draw).unwrap().map(|node| node.name.clone()).collect()
}

fn stranger(index: usize) -> Name {
    name(&format!("x{index:063}"))
}

#[test]
fn every_ordered_pair_of_peers_is_as_likely_as_any_other_and_the_origin_is_never_drawn() {
    let fleet = by_lot(5, 2, |_| ()).fleet;
    let mut counts = BTreeMap::new();
    for number in 0..20_000 {
        let ranks = ranks(&fleet, draw(&fleet, number));
        assert!(ranks.len() == 5 && (0..5).all(|index| ranks.contains(&stranger(index))));
        *counts.entry(ranks[..2].to_vec()).or_insert(0) += 1;
    }
    assert!(counts.len() == 20 && counts.values().all(|count| (880..1120).contains(count)), "{counts:?}");
}

#[test]
fn the_draw_is_the_one_that_the_manual_gives() {
    let fleet = by_lot(5, 2, |_| ()).fleet;
    let draw = draw(&fleet, 7);
    let mut seats = Vec::from_iter([name("n0")].into_iter().chain((0..5).map(stranger)));
    for rank in 0..seats.len() {
        let hash = Digest::tagged("custos/rank", &[&draw.key.0[..], &(rank as u32).to_be_bytes()].concat()).0;
        let place = rank + (u64::from_be_bytes(hash[..8].try_into().unwrap()) % (seats.len() - rank) as u64) as usize;
        seats.swap(rank, place);
    }
    seats.retain(|seat| *seat != name("n0"));
    assert_eq!(ranks(&fleet, draw), seats);
}

#[test]
fn joining_and_leaving_move_nobody_ahead_in_a_lot_that_is_drawn() {
    let mut mesh = by_lot(6, 2, |_| ());
    let (earlier, draws) = (mesh.fleet.clone(), (0..50).map(|number| draw(&mesh.fleet, number)).collect::<Vec<_>>());
    mesh.change_roster(|roster| {
        roster.nodes.truncate(1);
        add_strangers(roster, 12);
        roster.nodes[1].revoked = true;
    });
    sign_terms(&mut mesh, |terms| terms.clone_from(earlier.terms().unwrap()));
    for draw in draws {
        let mut before = ranks(&earlier, draw);
        before.retain(|rank| *rank != stranger(0));
        let after = ranks(&mesh.fleet, draw);
        assert!(after.starts_with(&before) && after.len() == 11);
    }
    assert!(earlier.ranks(&origin(), draw(&mesh.fleet, 0)).is_none(), "that pool is not known yet");
}

#[test]
fn a_pool_with_other_names_in_its_seats_is_unknown() {
    let fleet = by_lot(6, 2, |_| ()).fleet;
    let mut draw = draw(&fleet, 0);
    draw.pool.digest.0[0] ^= 1;
    assert!(fleet.ranks(&origin(), draw).is_none());
}

#[test]
fn sites_add_holders_and_take_none_away() {
    let fleet = by_lot(20, 3, |terms| terms.sites.extend([(stranger(0), name("b")), (stranger(1), name("c"))])).fleet;
    for number in 0..200 {
        let (draw, origin) = (draw(&fleet, number), origin());
        let holders = fleet.first_holders(&origin.name, fleet.ranks(&origin, draw).unwrap());
        let holders = Vec::from_iter(holders.into_iter().map(|node| node.name.clone()));
        assert_eq!(holders[..3], ranks(&fleet, draw)[..3]);
        assert!(fleet.sites_spanned(&holders) >= 2);
        assert_eq!(holders.len(), 3 + usize::from(fleet.sites_spanned(&holders[..3]) == 1));
    }
    let alone = by_lot(20, 3, |terms| terms.sites.extend([(name("n0"), name("b"))])).fleet;
    assert_eq!([alone.sites_for(&name("n0")), alone.sites_for(&stranger(0))], [1, 2]);
}

#[test]
fn a_lot_holds_only_with_its_own_period_key_and_closing() {
    let mut mesh = TestFleet::of_peers(1, 1);
    let first = mesh.nodes[0].close_lot();
    mesh.nodes[0].log(&[b"x"]);
    let second = mesh.nodes[0].close_lot();
    let holds = |lot: Lot| lot.verified(&mesh.fleet, &mut Default::default()).is_ok();
    assert!(holds(first.clone()) && holds(second.clone()));
    assert!(!holds(Lot { opening: first.opening.clone(), closing: second.closing.clone() }));

    let stretched = Closing { last: second.closing.unchecked().last, ..first.closing.unchecked().clone() };
    assert!(!holds(Lot { opening: first.opening, closing: Signed::new(stretched, &SecretKey::from_seed(&[9; 32])) }));
    // The second opening's signature, on the claim that it began a block earlier.
    let mut moved = custos_evidence::encoding::encode(&second);
    let earlier = Opening { first: 1, ..second.opening.unchecked().clone() };
    let earlier = custos_evidence::encoding::encode(&earlier);
    moved[1..=earlier.len()].copy_from_slice(&earlier);
    assert!(!holds(custos_evidence::encoding::decode(&moved).unwrap()));
}

#[test]
fn only_the_fleet_key_signs_terms_and_only_a_delegate_adds_to_them() {
    let mut mesh = TestFleet::of_peers(2, 1);
    let terms = Terms::new(*mesh.fleet.id(), Placement::FirstCome);
    let forged = terms.clone().sign(&mesh.fleet, &mesh.reader_key);
    assert_eq!(mesh.fleet.set_terms(&forged), Err(Error::BadSignature));
    let signed = terms.sign(&mesh.fleet, &mesh.fleet_key);
    let newcomer = Newcomer { name: name("n1"), role: Role::Peer, site: Some(name("b")), draws_lots: true };
    let extended = Terms::sign_newcomers(&signed, vec![newcomer], &mesh.reader_key).unwrap();
    assert_eq!(mesh.fleet.set_terms(&extended), Err(Error::BadSignature));
    assert_eq!(mesh.fleet.set_terms(&[&[2], &signed[1..]].concat()), Err(Error::NewerFormat(2)));
    assert!(mesh.fleet.terms().is_none());

    let mut earlier = mesh.fleet.clone();
    mesh.change_roster(|_| ());
    mesh.fleet.set_terms(&signed).unwrap();
    assert!(!mesh.fleet.has_its_own_terms());
    assert!(earlier.set_terms(&mesh.begin_lots()).is_err());
}
