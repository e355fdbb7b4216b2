#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

use std::time::Duration;

use custos_evidence::audit::Sighting;
use custos_evidence::block_key::ChainCache;
use custos_evidence::finding::Kind;
use custos_evidence::{Fleet, Signed, Timestamp};
use custos_protocol::audit::{Agenda, BlockFault, Cause, Examination, Incident, Incidents, Sightings, Task};
use custos_protocol::retention::Clocks;
use custos_testkit::{TestFleet, name, span};

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Jumps from timer to timer, and gives each task with its time.
fn run(agenda: &mut Agenda, fleet: &Fleet, mut now: Duration, until: Duration) -> Vec<(u64, Task)> {
    let mut tasks = Vec::new();
    while now <= until {
        tasks.extend(std::iter::from_fn(|| agenda.poll(fleet, now)).map(|task| (now.as_secs(), task)));
        now = agenda.wake_at(fleet).unwrap();
    }
    tasks
}

fn times_of(tasks: &[(u64, Task)], wanted: &Task) -> Vec<u64> {
    tasks.iter().filter(|(_, task)| task == wanted).map(|(time, _)| *time).collect()
}

#[test]
fn rounds_come_every_period_from_an_offset_and_are_not_made_up_for() {
    let mesh = TestFleet::of_peers(3, 1);
    let mut agenda = Agenda::new(mesh.nodes[0].id.clone(), u32::MAX / 4);
    assert_eq!(times_of(&run(&mut agenda, &mesh.fleet, seconds(0), seconds(30)), &Task::DrawRound), [2, 12, 22]);
    assert_eq!(times_of(&run(&mut agenda, &mesh.fleet, seconds(99), seconds(110)), &Task::DrawRound), [99, 109]);
}

#[test]
fn a_node_invites_at_its_start_and_when_nobody_comes() {
    let mesh = TestFleet::of_peers(3, 1);
    let mut agenda = Agenda::new(mesh.nodes[0].id.clone(), 0);
    assert_eq!(times_of(&run(&mut agenda, &mesh.fleet, seconds(0), seconds(5)), &Task::Invite), [0]);
    agenda.handle_challenge(&name("n1"), &mesh.fleet, seconds(5));
    assert_eq!(times_of(&run(&mut agenda, &mesh.fleet, seconds(5), seconds(40)), &Task::Invite), [25, 35]);
}

#[test]
fn polling_gains_little_more_than_the_fair_share() {
    // With w = 4 of 20 targets and T = 10 s, an honest auditor comes 100 times in 5,000 s.
    let mesh = TestFleet::of_peers(21, 3);
    let mut agenda = Agenda::new(mesh.nodes[0].id.clone(), 0);
    let mut granted = |auditor: &str, every: usize| {
        (0..5000)
            .step_by(every)
            .filter(|&now| agenda.handle_challenge(&name(auditor), &mesh.fleet, seconds(now)))
            .count()
    };
    assert_eq!((granted("n1", 50), granted("n2", 1)), (100, 127));
}

#[test]
fn only_the_chosen_witnesses_try_again_and_they_report_only_a_failure() {
    let mut mesh = TestFleet::of_peers(7, 1);
    let accusation = mesh.challenge(0, 1, None);
    let (target, mut witnesses) = (mesh.nodes[1].id.clone(), 0);
    for node in &mesh.nodes {
        let mut agenda = Agenda::new(node.id.clone(), u32::MAX);
        run(&mut agenda, &mesh.fleet, seconds(0), seconds(0));
        assert!(agenda.handle_accusation(&accusation, &mesh.fleet, seconds(1)));
        let Some(Task::Audit { cause, .. }) = agenda.poll(&mesh.fleet, seconds(1)) else { continue };
        assert!(accusation.unchecked().witnesses(&mesh.fleet).contains(&&node.id.name));
        witnesses += 1;
        agenda.handle_audit_end(&target, cause.clone(), None);
        assert_eq!(agenda.poll(&mesh.fleet, seconds(1)), None);
        agenda.handle_audit_end(&target, cause, Some(accusation.clone()));
        assert_eq!(agenda.poll(&mesh.fleet, seconds(1)), Some(Task::ReportSilence(accusation.clone())));
        assert_eq!(agenda.poll(&mesh.fleet, seconds(1)), None);
    }
    assert_eq!(witnesses, 3);
}

#[test]
fn an_accused_node_connects_to_each_witness() {
    let mut mesh = TestFleet::of_peers(8, 1);
    let accusation = mesh.challenge(0, 1, None);
    let mut agenda = Agenda::new(mesh.nodes[1].id.clone(), u32::MAX);
    assert!(agenda.handle_accusation(&accusation, &mesh.fleet, seconds(0)));
    let tasks = Vec::from_iter(std::iter::from_fn(|| agenda.poll(&mesh.fleet, seconds(0))));
    let witnesses = accusation.unchecked().witnesses(&mesh.fleet);
    assert_eq!(witnesses.len(), 3);
    assert!(witnesses.into_iter().all(|witness| tasks.contains(&Task::Meet { witness: witness.clone() })));
}

#[test]
fn forged_and_flooding_accusations_are_not_passed_on() {
    let mut mesh = TestFleet::of_peers(5, 1);
    let mut agenda = Agenda::new(mesh.nodes[2].id.clone(), 0);
    let forged = Signed::new(mesh.challenge(0, 1, None).unchecked().clone(), &mesh.reader_key);
    assert!(!agenda.handle_accusation(&forged, &mesh.fleet, seconds(0)));
    let flood: Vec<_> = (0..50).map(|_| mesh.challenge(0, 1, None)).collect();
    assert_eq!(
        flood.iter().filter(|accusation| agenda.handle_accusation(accusation, &mesh.fleet, seconds(0))).count(),
        8
    );
}

#[test]
fn a_target_is_audited_once_at_a_time() {
    let mesh = TestFleet::of_peers(2, 1);
    let (mut agenda, target) = (Agenda::new(mesh.nodes[0].id.clone(), u32::MAX), mesh.nodes[1].id.clone());
    let audits_after_round = |agenda: &mut Agenda| {
        agenda.handle_round(vec![target.clone()]);
        std::iter::from_fn(|| agenda.poll(&mesh.fleet, seconds(0))).filter(|task| *task != Task::Invite).count()
    };
    assert_eq!([audits_after_round(&mut agenda), audits_after_round(&mut agenda)], [1, 0]);
    agenda.handle_audit_end(&target, Cause::Round, None);
    assert_eq!(audits_after_round(&mut agenda), 1);
}

#[test]
fn an_examination_signs_for_the_good_prefix_and_tells_garbling_from_tampering() {
    let (mut mesh, cache) = (TestFleet::of_peers(2, 1), &mut ChainCache::default());
    (0..3).for_each(|_| drop(mesh.nodes[0].log(&[b"x"])));
    mesh.nodes[0].blocks.swap(2, 3);
    let (challenge, other) = (mesh.challenge(1, 0, None), mesh.challenge(1, 0, None));
    let response = mesh.nodes[0].respond(&challenge);
    assert!(Examination::open(other.unchecked(), response.clone(), &mesh.fleet, cache).is_err(), "a replay");

    let mut examination = Examination::open(challenge.unchecked(), response, &mesh.fleet, cache).unwrap();
    let mut check = |number| examination.check_block(mesh.nodes[0].block(number), &mesh.fleet, cache, None);
    assert!(check(1).is_ok() && check(2).is_ok());
    assert!(matches!(check(4), Err(BlockFault::Unproven(_))));
    let Err(BlockFault::Tampered(finding)) = check(3) else { panic!("the swap went unseen") };
    assert_eq!(finding.verify(&mesh.fleet, cache).unwrap().kind, Kind::Tampered);
    assert_eq!(examination.chain().held().unwrap().blocks, span(1, 2));
}

#[test]
fn a_head_below_the_quoted_header_is_a_fork_that_is_stored_once() {
    let (mut mesh, cache) = (TestFleet::of_peers(2, 1), &mut ChainCache::default());
    let (snapshot, mut sightings) = (mesh.nodes[0].sealed.clone(), Sightings::default());
    mesh.nodes[0].log(&[b"x"]);
    let quoted = Sighting::Header(mesh.nodes[0].log(&[b"y"])).verified(&mesh.fleet, cache).unwrap();
    assert_eq!(sightings.observe(quoted.clone(), seconds(0)), None);
    mesh.nodes[0].sealed = snapshot;
    mesh.nodes[0].boot();

    let challenge = mesh.challenge(1, 0, Some(quoted.id()));
    let response = mesh.nodes[0].respond(&challenge);
    let examination = Examination::open(challenge.unchecked(), response, &mesh.fleet, cache).unwrap();
    let regression = examination.regression(challenge.unchecked(), &quoted).unwrap();
    assert_eq!(regression.verify(&mesh.fleet, cache).unwrap().kind, Kind::Fork);
    let mut incidents = Incidents::default();
    assert!(incidents.is_news(&regression));
    incidents.add(regression.accused().clone(), Incident::of(&regression).unwrap());
    let conflict = sightings.observe(examination.head().clone().into(), seconds(1)).unwrap();
    assert!(!incidents.is_news(&conflict));
}

#[test]
fn a_signed_stop_excuses_silence_for_a_bounded_time() {
    let (mut mesh, mut sightings) = (TestFleet::of_peers(1, 1), Sightings::default());
    let stop = Sighting::Header(mesh.nodes[0].stop()).verified(&mesh.fleet, &mut ChainCache::default()).unwrap();
    sightings.observe(stop.clone(), seconds(100));
    sightings.observe(stop, seconds(150));
    assert_eq!([159, 160].map(|now| sightings.is_excused(&mesh.nodes[0].id, seconds(60), seconds(now))), [true, false]);
}

#[test]
fn no_single_clock_moves_the_agreed_time_forward() {
    let (at, mut clocks) = (|time| Timestamp::from(seconds(time)), Clocks::default());
    assert_eq!(clocks.agreed(at(9000), seconds(0)), None);
    clocks.observe(&name("fast"), at(9000), seconds(0));
    assert_eq!(clocks.agreed(at(100), seconds(0)), Some(at(100)));
    (0..9).for_each(|_| clocks.observe(&name("slow"), at(1), seconds(0)));
    ["a", "b", "c"].iter().for_each(|peer| clocks.observe(&name(peer), at(100), seconds(0)));
    assert_eq!(clocks.agreed(at(9000), seconds(5)), Some(at(105)));
}

#[test]
fn an_auditor_that_declines_is_sent_pages_ever_less_often_until_it_takes_one() {
    let (mut agenda, auditor) = (Agenda::new(TestFleet::of_peers(1, 1).nodes[0].id.clone(), 0), name("full"));
    let mut offered = Vec::new();
    for now in 0..60 {
        if !agenda.is_declining(&auditor, seconds(now)) {
            agenda.handle_page_end(&auditor, now > 40, seconds(1), seconds(now));
            offered.push(now);
        }
    }
    assert_eq!(offered[..9], [0, 1, 3, 7, 15, 31, 47, 48, 49]);
}

#[test]
fn a_flood_is_paced_and_its_last_request_is_still_served_within_one_interval() {
    let rate = custos_protocol::Rate { interval: Duration::from_millis(250), burst: 3 };
    let mut pacer = custos_protocol::Pacer::default();
    let slots = (0..=1010).filter_map(|millis| pacer.book(rate, Duration::from_millis(millis)));
    assert_eq!(Vec::from_iter(slots.map(|slot| slot.as_millis())), [0, 1, 2, 250, 500, 750, 1000, 1250]);
    assert_eq!(pacer.book(rate, Duration::from_secs(3)), Some(Duration::from_secs(3)));
}
