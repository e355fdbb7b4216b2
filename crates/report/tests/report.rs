#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

use std::time::Duration;

use custos_evidence::audit::{Accusation, Loss, Offer};
use custos_evidence::encoding::{decode, encode};
use custos_evidence::finding::Finding;
use custos_evidence::note::{Cursor, Note};
use custos_evidence::repair::Repair;
use custos_evidence::retention::{Expiry, Term};
use custos_evidence::{Name, Timestamp};
use custos_protocol::wire::{NoteBatch, Observation};
use custos_report::{Action, AlertKind, AlertState, Notices, Now, RangeState, Report, SpotCheck, SpotCheckResult};
use custos_testkit::{TIME, TestFleet, name, span};

/// A fleet at the default T = 10 s and µ = 3 s, and its report, in virtual time. Node 0 is the one under test.
struct World {
    mesh: TestFleet,
    report: Report,
    seconds: u64,
    is_reachable: bool,
    repairs: Vec<Repair>,
    handed_on: Vec<(Name, u64)>,
}

impl World {
    fn new(nodes: usize, replicas: u32) -> Self {
        let (mesh, report) =
            (TestFleet::of_peers(nodes, replicas), Report::new(Default::default(), Default::default(), 1));
        Self { mesh, report, seconds: 0, is_reachable: true, repairs: Vec::new(), handed_on: Vec::new() }
    }

    /// Node 0's start block is replicated, and the time after its start in which silence is ignored is over.
    fn settled(nodes: usize, replicas: u32) -> Self {
        let mut world = Self::new(nodes, replicas);
        (1..=replicas as usize).for_each(|auditor| world.audit(auditor));
        world.pass(15);
        world
    }

    fn now(&self) -> Now {
        // The wall clock runs backwards, to show that nothing waits on it.
        Now { wall: Timestamp(TIME.0 - self.seconds), monotonic: Duration::from_secs(self.seconds) }
    }

    fn send(&mut self, sender: usize, notes: Vec<Note>, observations: Vec<Observation>) -> usize {
        let (sender, now) = (&self.mesh.nodes[sender].id, self.now());
        let from = self.report.cursor(sender);
        self.report.handle_batch(sender, NoteBatch { from, to: from, notes, observations }, &self.mesh.fleet, now).len()
    }

    fn audit(&mut self, auditor: usize) {
        let (response, receipt) = self.mesh.audit(auditor, 0);
        let note = receipt.map(|receipt| Note::Receipt {
            last: self.mesh.nodes[0].header(receipt.unchecked().blocks.last()),
            receipt,
        });
        assert_eq!(self.send(auditor, note.into_iter().collect(), vec![Observation::Head(response.head)]), 0);
    }

    fn pass(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.seconds += 1;
            let now = self.now();
            for action in self.report.poll(&self.mesh.fleet, now) {
                if let Action::Repair(repair) = &action {
                    self.repairs.push(repair.clone());
                }
                if let Action::HandOn(to, expiry) = &action {
                    self.handed_on.push((to.name.clone(), expiry.last_block()));
                }
                let Action::Probe(id) = action else { continue };
                let index = self.mesh.nodes.iter().position(|node| node.id == id).unwrap();
                let head = self.mesh.nodes[index]
                    .enclave
                    .sign_head([1; 16], TIME)
                    .ok()
                    .filter(|_| index != 0 || self.is_reachable);
                self.report.handle_probe(&id, &[1; 16], head, &self.mesh.fleet, now);
            }
        }
    }

    /// An accusation by node 1, and the nodes chosen as its witnesses.
    fn accusation(&mut self) -> (Accusation, Vec<usize>) {
        let accusation = self.mesh.challenge(1, 0, None);
        let index = |name: &Name| self.mesh.nodes.iter().position(|node| node.id.name == *name).unwrap();
        let witnesses = accusation.unchecked().witnesses(&self.mesh.fleet).into_iter().map(index).collect();
        (accusation, witnesses)
    }

    fn report_silence(&mut self, accusation: &Accusation, reporters: &[usize]) {
        reporters
            .iter()
            .for_each(|&node| assert_eq!(self.send(node, vec![], vec![Observation::Silence(accusation.clone())]), 0));
        self.pass(1);
    }

    fn confirm_silence(&mut self) {
        let (accusation, witnesses) = self.accusation();
        self.report_silence(&accusation, &[1, witnesses[0], witnesses[1]]);
    }

    /// Node 0's alerts, and whether each is open.
    fn alerts(&mut self) -> Vec<(AlertKind, bool)> {
        let about_node_0 = self.report.alerts().all().filter(|alert| alert.node.name.as_str() == "n0");
        about_node_0.map(|alert| (alert.kind, alert.state == AlertState::Open)).collect()
    }

    fn ranges(&self, exact: usize) -> Vec<(u64, u64, RangeState, usize)> {
        let view = self.report.view(&self.mesh.fleet.roster().nodes[0], exact, &self.mesh.fleet).remove(0);
        view.ranges.iter().map(|range| (range.first, range.last, range.state, range.holders.len())).collect()
    }
}

#[test]
fn silence_needs_the_accuser_and_two_witnesses() {
    let mut world = World::settled(7, 1);
    let (accusation, witnesses) = world.accusation();
    world.report_silence(&accusation, &[1, 1, witnesses[0], witnesses[0]]);
    let bystander = (2..7).find(|node| !witnesses.contains(node)).unwrap();
    assert_eq!(world.send(bystander, vec![], vec![Observation::Silence(accusation)]), 1);
    let (replayed, witnesses) = world.accusation();
    world.report_silence(&replayed, &witnesses);
    assert_eq!(world.alerts(), []);
    world.confirm_silence();
    assert_eq!(world.alerts(), [(AlertKind::Unresponsive, true)]);
}

#[test]
fn a_node_that_answers_only_an_accomplice_stays_one_open_alert() {
    let mut world = World::settled(6, 1);
    for _ in 0..10 {
        world.confirm_silence();
        world.audit(5);
        world.pass(9);
        assert_eq!(world.alerts(), [(AlertKind::Unresponsive, true)]);
    }
    world.pass(30);
    assert_eq!(world.alerts(), [(AlertKind::Unresponsive, false)]);
}

#[test]
fn a_replayed_head_does_not_keep_a_dead_node_alive() {
    let mut world = World::settled(2, 1);
    let head = world.mesh.audit(1, 0).0.head;
    world.is_reachable = false;
    for _ in 0..10 {
        world.send(1, vec![], vec![Observation::Head(head.clone())]);
        world.pass(5);
    }
    assert_eq!(world.alerts(), [(AlertKind::Unresponsive, true)]);
}

#[test]
fn a_signed_stop_buys_the_grace_period_and_no_more() {
    let mut world = World::settled(5, 1);
    let stop = world.mesh.nodes[0].stop();
    world.audit(1);
    world.is_reachable = false;
    for _ in 0..59 {
        world.send(0, vec![], vec![Observation::Milestone(stop.clone())]);
        world.confirm_silence();
        world.pass(9);
    }
    assert_eq!(world.alerts(), []);
    world.pass(11);
    assert_eq!(world.alerts(), [(AlertKind::Unresponsive, true)]);
}

#[test]
fn a_new_node_has_a_minute_to_start() {
    let mut world = World::new(5, 1);
    world.is_reachable = false;
    world.pass(59);
    assert_eq!(world.alerts(), []);
    world.pass(5);
    assert_eq!(world.alerts(), [(AlertKind::Unresponsive, true)]);
}

#[test]
fn blocks_that_stay_short_of_copies_are_reported_until_they_have_them() {
    let mut world = World::settled(4, 2);
    world.mesh.nodes[0].log(&[b"x"]);
    world.audit(1);
    world.pass(100);
    assert_eq!(world.alerts(), []);
    world.pass(2);
    assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, true)]);
    world.audit(3);
    world.pass(1);
    assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, false)]);
}

#[test]
fn an_acknowledged_shortfall_stays_visible_and_hides_no_later_one() {
    let mut world = World::settled(4, 2);
    world.mesh.nodes[0].log(&[b"x"]);
    world.audit(1);
    world.pass(102);
    world.report.alerts().acknowledge(&[1], TIME).unwrap();
    world.pass(500);
    assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, false)]);
    assert_eq!(world.report.alerts().conditions_of(&world.mesh.nodes[0].id), [AlertKind::UnderReplicated]);
    world.mesh.nodes[0].log(&[b"y"]);
    world.pass(230);
    assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, false), (AlertKind::UnderReplicated, true)]);
}

#[test]
fn stopping_again_and_again_does_not_hide_unreplicated_blocks() {
    let mut world = World::settled(3, 1);
    for _ in 0..3 {
        let stop = world.mesh.nodes[0].stop();
        world.send(0, vec![], vec![Observation::Milestone(stop)]);
        assert_eq!(world.alerts(), []);
        world.pass(250);
        world.mesh.nodes[0].boot();
    }
    assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, true)]);
}

#[test]
fn blocks_are_missing_only_once_every_auditor_has_had_its_say() {
    let mut world = World::settled(3, 1);
    world.mesh.nodes[0].log(&[b"x"]);
    world.mesh.audit(2, 0);
    for _ in 0..30 {
        world.audit(1);
        world.pass(10);
    }
    assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, true)]);
    world.send(2, vec![], vec![]);
    world.audit(1);
    world.pass(10);
    assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, false), (AlertKind::Missing, true)]);
}

#[test]
fn a_busy_node_that_is_always_a_block_ahead_raises_nothing() {
    let mut world = World::settled(4, 2);
    for round in 0..30 {
        world.mesh.nodes[0].log(&[b"x"]);
        world.audit(1 + round % 3);
        world.pass(10);
    }
    assert_eq!(world.alerts(), []);
    assert_eq!(world.ranges(1), [(1, 30, RangeState::Replicated, 3), (31, 31, RangeState::Partial, 1)]);
}

#[test]
fn records_that_are_never_committed_are_reported() {
    let mut world = World::settled(2, 1);
    world.mesh.nodes[0].append("audit", &[b"stuck"]);
    world.pass(125);
    assert_eq!(world.alerts(), [(AlertKind::UnderReplicated, true)]);
}

#[test]
fn one_loss_is_one_alert_whoever_reports_it_and_stays_acknowledged() {
    let mut world = World::settled(4, 2);
    world.mesh.nodes[0].log(&[b"x"]);
    let notes: Vec<Note> = (1..4)
        .map(|auditor| {
            let (challenge, offer) =
                (world.mesh.challenge(auditor, 0, None), Offer::Lost { blocks: span(2, 2), loss: Loss::Gone });
            Note::Finding(Finding::Loss(world.mesh.nodes[0].enclave.respond(challenge, offer, TIME).unwrap()))
        })
        .collect();
    world.send(1, vec![notes[0].clone()], vec![]);
    world.send(2, vec![notes[1].clone()], vec![]);
    world.pass(200);
    assert_eq!(world.alerts(), [(AlertKind::Missing, true)]);
    assert_eq!(world.ranges(9), [(1, 1, RangeState::Replicated, 2), (2, 2, RangeState::Missing, 0)]);

    world.report.alerts().acknowledge(&[1], TIME).unwrap();
    let alerts = decode(&encode(world.report.alerts())).unwrap();
    world.report = Report::new(decode(&encode(world.report.ledger())).unwrap(), alerts, 2);
    world.send(3, vec![notes[2].clone()], vec![]);
    assert_eq!(world.alerts(), [(AlertKind::Missing, false)]);
}

#[test]
fn the_collector_sees_a_fork_that_no_single_auditor_does() {
    let mut world = World::settled(3, 1);
    let snapshot = (world.mesh.nodes[0].stop(), world.mesh.nodes[0].sealed.clone()).1;
    for auditor in [1, 2] {
        world.mesh.nodes[0].sealed.clone_from(&snapshot);
        world.mesh.nodes[0].boot();
        (0..auditor * 4).for_each(|_| drop(world.mesh.nodes[0].log(&[b"x"])));
        world.audit(auditor);
    }
    assert_eq!(world.alerts(), [(AlertKind::Fork, true)]);
    assert!(!world.report.dossier(&world.mesh.nodes[0].id).findings.is_empty());
}

#[test]
fn notes_count_only_from_where_the_collector_stands() {
    let mut world = World::new(2, 1);
    let note = Note::Receipt { receipt: world.mesh.receipt(1, 0, span(1, 1)), last: world.mesh.nodes[0].header(1) };
    let (sender, now) = (world.mesh.nodes[1].id.clone(), world.now());
    for (from, reached, ranges) in [(Cursor([1; 3]), Cursor::default(), 0), (Cursor::default(), Cursor([2; 3]), 1)] {
        let batch = NoteBatch { from, to: Cursor([2; 3]), notes: vec![note.clone()], observations: vec![] };
        world.report.handle_batch(&sender, batch, &world.mesh.fleet, now);
        assert_eq!((world.report.cursor(&sender), world.ranges(9).len()), (reached, ranges));
    }
}

#[test]
fn a_holder_loses_its_claim_by_refusing_but_not_by_being_away() {
    let mut world = World::settled(3, 2);
    let check = SpotCheck { holder: world.mesh.nodes[1].id.clone(), origin: world.mesh.nodes[0].id.clone(), block: 1 };
    let mut after = |times: usize, result: fn() -> SpotCheckResult| {
        let now = world.now();
        (0..times).for_each(|_| world.report.handle_spot_check(check.clone(), result(), &world.mesh.fleet, now));
        (world.ranges(9)[0].2, world.report.alerts().all().map(|alert| alert.kind).collect::<Vec<_>>())
    };
    assert_eq!(after(20, || SpotCheckResult::Unreachable), (RangeState::Replicated, vec![]));
    assert_eq!(after(4, || SpotCheckResult::Refused), (RangeState::Replicated, vec![]));
    assert_eq!(after(1, || SpotCheckResult::Refused), (RangeState::Partial, vec![AlertKind::ReplicaLost]));
}

#[test]
fn a_receipt_that_is_only_late_causes_no_repair_and_a_revoked_holder_does() {
    let mut world = World::new(5, 2);
    let pass_reporting = |world: &mut World, reporters: &[usize]| {
        for _ in 0..10 {
            reporters.iter().for_each(|node| assert_eq!(world.send(*node, vec![], vec![]), 0));
            world.pass(10);
        }
    };
    world.audit(1);
    let late = world.mesh.audit(2, 0).1.unwrap();
    pass_reporting(&mut world, &[0, 1, 3, 4]);
    world.send(2, vec![Note::Receipt { receipt: late, last: world.mesh.nodes[0].header(1) }], vec![]);
    pass_reporting(&mut world, &[0, 1, 2, 3, 4]);
    assert_eq!(world.repairs, []);

    world.mesh.change_roster(|roster| roster.nodes[2].revoked = true);
    world.pass(1);
    let [repair] = std::mem::take(&mut world.repairs).try_into().unwrap();
    assert_eq!((repair.from.name.as_str(), &repair.runs[..]), ("n1", &[span(1, 1)][..]));
    let to = (3..5).find(|node| world.mesh.nodes[*node].id == repair.to).unwrap();
    let note = Note::Receipt { receipt: world.mesh.receipt(to, 0, span(1, 1)), last: world.mesh.nodes[0].header(1) };
    world.report.handle_repair(&repair, vec![note], &world.mesh.fleet, world.now());
    pass_reporting(&mut world, &[0, 1, 3, 4]);
    assert_eq!((world.ranges(1), world.repairs), (vec![(1, 1, RangeState::Replicated, 2)], vec![]));
}

#[test]
fn the_last_holder_of_a_block_is_still_needed_even_with_nobody_to_take_over() {
    let mut world = World::settled(2, 1);
    let (holder, now) = (world.mesh.nodes[1].id.clone(), world.now());
    assert_eq!(world.report.handle_leaving(&holder, &world.mesh.fleet, now), 1);
}

#[test]
fn a_new_destination_gets_the_open_alerts_and_hides_their_end_from_no_other() {
    let (mut world, mut notices, [old, new]) = (World::settled(6, 1), Notices::default(), ["old", "new"].map(name));
    notices.set_destinations([old.clone()], world.report.alerts());
    world.confirm_silence();
    let alerts = world.report.alerts();
    notices.take_news(&alerts.take_news(), alerts, TIME);
    notices.set_destinations([old.clone(), new.clone()], alerts);
    alerts.acknowledge(&[1], TIME).unwrap();
    notices.take_news(&alerts.take_news(), alerts, TIME);
    let mut told = |destination: &Name| {
        let next = || {
            let (number, is_open) =
                notices.next_for(destination).map(|(number, it)| (number, it.state == AlertState::Open))?;
            notices.mark_delivered(destination, number);
            Some(is_open)
        };
        std::iter::from_fn(next).collect::<Vec<_>>()
    };
    assert_eq!([told(&old), told(&new)], [vec![true, true, false], vec![true, false]]);
}

#[test]
fn blocks_expire_on_the_word_of_r_holders_and_an_expired_copy_is_not_lost() {
    let mut world = World::settled(4, 2);
    let mut expiry =
        |holder| Expiry { receipt: world.mesh.receipt(holder, 0, span(1, 1)), last: world.mesh.nodes[0].header(1) };
    let [first, second] = [1, 2].map(&mut expiry);
    assert_eq!(world.send(1, vec![Note::Expiry(first.clone())], vec![]), 1, "there is no retention");
    world.mesh.change_roster(|roster| roster.retention.terms.push(Term { keep_ms: Some(1000), since: TIME }));
    let check = SpotCheck { holder: world.mesh.nodes[1].id.clone(), origin: world.mesh.nodes[0].id.clone(), block: 1 };
    let now = world.now();
    world.report.handle_spot_check(
        check,
        SpotCheckResult::Expired(span(1, 1), Box::new(first.clone())),
        &world.mesh.fleet,
        now,
    );
    assert_eq!(world.send(0, vec![Note::Expiry(first)], vec![]), 1, "the origin has no say");
    assert_eq!(world.ranges(9), [(1, 1, RangeState::Replicated, 2)]);
    world.send(2, vec![Note::Expiry(second)], vec![]);
    world.pass(300);
    assert_eq!(world.ranges(9), [(1, 1, RangeState::Expired, 0)]);
    assert!(
        world.report.alerts().all().all(|alert| alert.node.name != name("n0") && alert.kind != AlertKind::ReplicaLost)
    );
}

#[test]
fn a_holder_that_gives_nothing_does_not_keep_the_origin_from_being_tried() {
    let mut world = World::settled(5, 2);
    world.mesh.change_roster(|roster| roster.nodes[2].revoked = true);
    let mut sources = std::collections::BTreeSet::new();
    for _ in 0..30 {
        [0, 1, 3, 4].iter().for_each(|node| assert_eq!(world.send(*node, vec![], vec![]), 0));
        world.pass(10);
        for repair in std::mem::take(&mut world.repairs) {
            world.report.handle_repair(&repair, vec![], &world.mesh.fleet, world.now());
            sources.insert(repair.from.name);
        }
    }
    assert_eq!(Vec::from_iter(sources), ["n0", "n1"].map(name));
}

/// Nodes 1 and 2 hold blocks 1 and 2, node 1 alone says that both have expired, and all have reported.
fn with_one_expiry() -> World {
    let mut world = World::settled(5, 2);
    world.mesh.nodes[0].log(&[b"x"]);
    [1, 2].into_iter().for_each(|auditor| world.audit(auditor));
    world.mesh.change_roster(|roster| roster.retention.terms.push(Term { keep_ms: Some(1000), since: TIME }));
    let expiry = Expiry { receipt: world.mesh.receipt(1, 0, span(2, 2)), last: world.mesh.nodes[0].header(2) };
    world.pass(30);
    assert_eq!(world.send(1, vec![Note::Expiry(expiry)], vec![]), 0);
    (0..5).for_each(|node| _ = world.send(node, vec![], vec![]));
    world.pass(1);
    assert_eq!(world.ranges(9), [(1, 2, RangeState::Replicated, 2)]);
    world
}

#[test]
fn the_last_holder_left_has_the_last_word_and_its_proof_is_handed_on() {
    let mut world = with_one_expiry();
    world.mesh.change_roster(|roster| roster.nodes[2].revoked = true);
    world.pass(1);
    assert_eq!(world.ranges(9), [(1, 2, RangeState::Expired, 0)]);
    assert!(matches!(&world.handed_on[..], [(to, 2)] if *to >= name("n3")), "{:?}", world.handed_on);
}

#[test]
fn a_copy_that_expired_just_before_a_longer_term_stops_counting() {
    let mut world = with_one_expiry();
    world.mesh.change_roster(|roster| roster.retention.terms.push(Term { keep_ms: None, since: TIME }));
    world.pass(1);
    assert_eq!(world.ranges(9), [(1, 2, RangeState::Partial, 1)]);
}
