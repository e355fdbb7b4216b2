//! One seed: a fleet, a storm of trouble and attacks, and then calm until the promises hold or time is up.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use custos_enclave::Created;
use custos_evidence::block::{Block, compress, decompress};
use custos_evidence::body::MAX_BODY_BYTES;
use custos_evidence::encoding::{decode, encode};
use custos_evidence::header::Flags;
use custos_evidence::retention::Term;
use custos_evidence::roster::{Parameters, Party, Roster};
use custos_evidence::{Digest, Timestamp};
use custos_report::AlertKind;

use super::checks::{self, Cast};
use crate::world::host::Host;
use crate::world::keys::Keys;
use crate::world::{COLLECTOR, Network, Story, World, seconds};

pub(crate) const MAX_HOSTS: usize = 8;
const STORM: Duration = Duration::from_secs(200);
const LONGEST_TROUBLE_S: u64 = 70;
/// A healthy fleet has settled long before this.
const CALM: Duration = Duration::from_secs(2400);
const CHECK_INTERVAL: Duration = Duration::from_secs(50);
const YEAR_S: i64 = 365 * 86_400;

pub(crate) struct Run {
    pub(crate) story: Story,
    /// Which promise was broken, and how.
    pub(crate) broken: Option<String>,
}

pub(crate) fn run(seed: u64, keys: &Keys) -> Result<Run> {
    custos_evidence::remember_signatures();
    let (mut world, mut cast) = set_up(seed, keys).context("the fleet cannot be set up")?;
    while world.now < STORM {
        let pause = seconds(world.random.u64(1..30));
        world.run_until(world.now + pause);
        strike(&mut world, &mut cast, keys);
    }
    world.run_until(world.now + seconds(LONGEST_TROUBLE_S + 10));
    world.network = Network::default();
    world.tell("calm", "all trouble has ended".into());
    loop {
        world.run_until(world.now + CHECK_INTERVAL);
        revoke_the_dead(&mut world, &cast);
        let broken = checks::check(&mut world, &cast, keys).err();
        if broken.as_ref().is_none_or(|it| it.is_final) || world.now > STORM + CALM {
            return Ok(Run { story: world.story, broken: broken.map(|it| it.text) });
        }
    }
}

fn set_up(seed: u64, keys: &Keys) -> Option<(World, Cast)> {
    let mut random = fastrand::Rng::with_seed(seed);
    let (size, fanout, replicas) = (random.usize(5..MAX_HOSTS), random.u32(1..=3), random.u32(2..=3));
    let parameters = Parameters { fanout, replicas, shutdown_grace_ms: 60_000, ..Parameters::default() };
    let mut roster = Roster::new(keys.fleet.public(), parameters, Timestamp(0));
    roster.readers.push(Party {
        name: "reader".parse().ok()?,
        key: keys.reader.public(),
        revoked: false,
        addresses: Vec::new(),
    });
    let keep_ms = (random.u8(..3) == 0).then(|| random.u64(250_000..400_000));
    roster.retention.terms.extend(keep_ms.map(|_| Term { keep_ms, since: Timestamp(0) }));
    keys.nodes.iter().take(size).try_for_each(|created| admit(&mut roster, created))?;

    let mut world = World::new(random, roster, keys.fleet.clone()).ok()?;
    world.tell("fleet", format!("{size} nodes, w = {fanout}, r = {replicas}, kept for {keep_ms:?} ms"));
    world.network.loss = world.random.choice([0.0, 0.02, 0.15])?;
    world.network.longest_delay_ms = world.random.choice([10, 500, 4000])?;
    world.collector.start()?;
    world.every(seconds(2), World::poll_collector);
    world.every(seconds(30), |world| world.collector.save());
    keys.nodes.iter().take(size).try_for_each(|created| add_host(&mut world, created))?;
    let clock = world.random.choice([COLLECTOR, 0, 1, 2, 3, 4])?;
    let has_bad_links = world.network.loss > 0.0 || world.network.longest_delay_ms > 1000;
    let cast = Cast { has_bad_links, liar: world.random.bool().then_some(0), clock, ..Cast::default() };
    if let Some(liar) = cast.liar {
        world.hosts.get_mut(liar)?.is_liar = true;
        world.every(seconds(9), move |world| world.lie(Some(liar).filter(|_| world.now < STORM)?));
    }
    Some((world, cast))
}

fn admit(roster: &mut Roster, created: &Created) -> Option<()> {
    roster.admit(&created.enrolment, Timestamp(0), |_| Ok(Digest::default())).ok().map(drop)
}

fn add_host(world: &mut World, created: &Created) -> Option<()> {
    let index = world.hosts.len();
    world.hosts.push(Host::new(created, Rc::clone(&world.roster)));
    world.every(seconds(7), move |world| {
        let record = format!("n{index} at {:?}\n", world.now);
        world.log(index, Some(record.as_bytes()).filter(|_| world.now < STORM + seconds(LONGEST_TROUBLE_S))?)
    });
    world.every(seconds(3), move |world| world.commit(index, Flags::NONE));
    world.every(seconds(3), move |world| world.deliver_notes(index));
    world.every(seconds(20), move |world| world.expire(index));
    world.start(index)
}

/// Host 0 may lie, host 1 may be taken, and host 2 may die. Honest trouble can strike any.
fn strike(world: &mut World, cast: &mut Cast, keys: &Keys) -> Option<()> {
    let (host, lasts) = (world.random.usize(..world.hosts.len()), seconds(world.random.u64(3..LONGEST_TROUBLE_S)));
    let is_up = |world: &World, host: usize| world.hosts[host].daemon.as_ref().is_some_and(|it| !it.is_stopping);
    let (kind, details) = match world.random.u8(..13) {
        choice @ 0..=2 if is_up(world, host) => {
            if choice == 0 {
                world.stop(host)
            } else {
                world.crash(host)
            };
            cast.were_down.insert(host);
            world.after(lasts, move |world| world.start(host));
            (if choice == 0 { "reboot" } else { "crash" }, format!("n{host} for {lasts:?}"))
        }
        3 => {
            cast.has_bad_links = true;
            let members = (0..world.hosts.len()).chain([COLLECTOR]);
            world.network.cut_off = members.filter(|_| world.random.u8(..3) == 0).collect();
            world.after(lasts, |world| {
                world.network.cut_off.clear();
                Some(())
            });
            (
                "partition",
                format!("{:?} for {lasts:?}", world.network.cut_off.iter().map(|it| name(*it)).collect::<Vec<_>>()),
            )
        }
        4 => {
            world.hosts.get_mut(host)?.is_disk_full = true;
            world.after(lasts, move |world| world.hosts.get_mut(host).map(|it| it.is_disk_full = false));
            ("full disk", format!("n{host} for {lasts:?}"))
        }
        5 => {
            let step = world.random.choice([0, 90, -90, 3600, -3600, YEAR_S, -YEAR_S])?;
            world.wrong_clock = Some((cast.clock, step));
            ("clock step", format!("{} is off by {step} s", name(cast.clock)))
        }
        choice @ (6 | 7) => {
            world.collector.report.as_ref()?;
            world.collector.crash();
            world.collector.saved.take_if(|_| choice == 7);
            world.after(lasts, |world| world.collector.start());
            (if choice == 7 { "lost report" } else { "collector crash" }, format!("for {lasts:?}"))
        }
        8 => {
            let created = keys.nodes.get(world.hosts.len())?;
            world.change_roster(|roster| admit(roster, created))?;
            ("enrolment", add_host(world, created).map(|()| name(world.hosts.len() - 1))?)
        }
        9 if is_up(world, 2) && cast.dead.is_none() => {
            cast.dead = world.crash(2).and(Some(2));
            cast.were_down.insert(2);
            ("death", name(2))
        }
        10 if is_up(world, 1) => tamper(world, cast, 1)?,
        11 | 12 if is_up(world, 1) => roll_back(world, cast, 1)?,
        _ => return None,
    };
    world.tell(kind, details);
    Some(())
}

fn tamper(world: &mut World, cast: &mut Cast, host: usize) -> Option<(&'static str, String)> {
    world.log(host, b"the intruder's trace\n")?;
    world.commit(host, Flags::NONE)?;
    let log = &mut world.hosts.get_mut(host)?.own.log;
    let (&number, encoded) =
        log.iter().nth_back(world.random.usize(..3)).filter(|(it, _)| !cast.altered.contains(it))?;
    let block: Block<'_> = decode(encoded).ok()?;
    let (kind, altered) = match world.random.u8(..3) {
        0 => ("deleted block", None),
        1 => ("misplaced block", Some(log.get(&(number - 1))?.clone())),
        _ => {
            let mut body = decompress(block.compressed_body, MAX_BODY_BYTES).ok()?;
            *body.last_mut()? ^= 1;
            ("edited block", Some(encode(&Block { compressed_body: &compress(&body).ok()?, ..block })))
        }
    };
    log.remove(&number);
    log.extend(altered.map(|altered| (number, altered)));
    cast.taken = Some(host);
    cast.altered.insert(number);
    Some((kind, format!("block {number} of n{host}")))
}

/// The first call takes the snapshot, and the second restores it.
fn roll_back(world: &mut World, cast: &mut Cast, index: usize) -> Option<(&'static str, String)> {
    let host = world.hosts.get_mut(index).filter(|_| !cast.has_rolled_back)?;
    let Some(snapshot) = cast.snapshot.take() else {
        cast.snapshot = Some(host.own.clone());
        return Some(("snapshot", format!("n{index} at block {}", host.truth.len())));
    };
    (host.daemon, host.own, cast.taken, cast.has_rolled_back) = (None, snapshot, Some(index), true);
    let details = format!("n{index} from block {}", host.truth.len());
    world.start(index).map(|()| ("rollback", details))
}

/// As an administrator would, once the host has been reported.
fn revoke_the_dead(world: &mut World, cast: &Cast) -> Option<()> {
    let id = world.hosts.get(cast.dead?)?.id.clone();
    world.roster.fleet.active(&id)?;
    let report = world.collector.report.as_mut()?;
    report.alerts().conditions_of(&id).contains(&AlertKind::Unresponsive).then_some(())?;
    world.change_roster(|roster| roster.node_mut(&id.name).ok().map(|node| node.revoked = true))?;
    world.tell("revocation", id.to_string());
    Some(())
}

fn name(member: usize) -> String {
    if member == COLLECTOR { "the collector".into() } else { format!("n{member}") }
}
