//! What can happen in a storm: ordinary things, honest trouble, and attacks.

use std::time::Duration;

use custos_enclave::Gate;
use custos_evidence::repair::{Repair, RepairOrder};
use custos_evidence::{Signed, Span, retention};
use custos_protocol::machine::StreamError;
use custos_protocol::replication::{Share, Storage};
use custos_protocol::wire::{Denial, Request};

use super::cast::{Cast, GONE, Hold, TAKEN};
use super::workload::{LONGEST_TROUBLE_S, put_to_work};
use crate::world::faults::Fault;
use crate::world::keys::Keys;
use crate::world::{COLLECTOR, World, name_of, seconds};

const YEAR_S: i64 = 365 * 86_400;

/// Its kind, and the details for the story. `None` if it could not happen just now.
type Struck = Option<(&'static str, String)>;

/// An error is a promise that was broken on the spot.
pub(super) fn strike(world: &mut World, cast: &mut Cast, keys: &Keys) -> Result<(), String> {
    let host = world.random.usize(..world.hosts.len());
    let lasts = seconds(world.random.u64(3..LONGEST_TROUBLE_S));
    let struck = match world.random.u8(..if cast.is_faultless { 4 } else { 22 }) {
        0 | 1 => vital_signs(world, host),
        2 => read(world, host),
        3 => place_hold(world, cast, host),
        4 => reboot(world, host, lasts),
        5 | 6 => crash(world, host, lasts),
        7 => partition(world, lasts),
        8 => disk_trouble(world, host, Fault::FullDisk, lasts),
        9 => disk_trouble(world, host, Fault::BadDisk, lasts),
        10 => quota(world, host, lasts),
        11 => clock_step(world, cast),
        choice @ (12 | 13) => collector_crash(world, choice == 13, lasts),
        14 => enrol(world, keys),
        15 => death(world, cast),
        16 => leave(world, cast),
        17 | 18 => tamper(world, cast),
        19 | 20 => roll_back(world, cast),
        _ => return cast.liar.map_or(Ok(()), |liar| trespass(world, liar, host, keys)),
    };
    if let Some((kind, details)) = struck {
        world.tell(kind, details);
    }
    Ok(())
}

fn vital_signs(world: &mut World, host: usize) -> Struck {
    let records = world.random.choice([1, 1, 12])?;
    for _ in 0..records {
        world.log_urgently(host, b"a vital sign\n")?;
        world.run_for(Duration::from_millis(30));
    }
    Some(("vital signs", format!("{records} on {}", name_of(host))))
}

fn read(world: &mut World, host: usize) -> Struck {
    let origin = world.hosts[host].id.clone();
    let blocks = Span::new(1, world.hosts[host].history.written.len().min(12) as u64)?;
    let holder = world.random.usize(..world.hosts.len());
    world.ask_around(holder, &origin, blocks);
    world.fetch(&origin, blocks);
    Some(("fetch", format!("block {blocks} of {origin}")))
}

fn place_hold(world: &mut World, cast: &mut Cast, host: usize) -> Struck {
    cast.hold.is_none().then_some(())?;
    let hold = retention::Hold { node: world.hosts[host].id.name.clone(), since: world.true_time() };
    let placed = world.change_roster(|roster| {
        roster.retention.holds.push(hold);
        Ok(())
    });
    placed.ok()?;
    cast.hold = Some(Hold { host, since: world.now });
    Some(("hold", name_of(host)))
}

fn reboot(world: &mut World, host: usize, lasts: Duration) -> Struck {
    world.hosts[host].is_at_work().then(|| world.stop(host))?;
    world.after(lasts, move |world| world.start(host));
    Some(("reboot", format!("{} for {lasts:?}", name_of(host))))
}

fn crash(world: &mut World, host: usize, lasts: Duration) -> Struck {
    world.hosts[host].is_at_work().then(|| world.log(host, b"the last record\n"))?;
    world.crash(host);
    world.hosts[host].index_opens_in = Duration::from_millis(world.random.choice([2, 2, 15_000])?);
    world.after(lasts, move |world| world.start(host));
    Some(("crash", format!("{} for {lasts:?}", name_of(host))))
}

fn partition(world: &mut World, lasts: Duration) -> Struck {
    let members = (0..world.hosts.len()).chain([COLLECTOR]);
    world.network.cut_off = members.filter(|_| world.random.u8(..3) == 0).collect();
    world.faults.add(Fault::Partition, None, world.now, lasts);
    world.after(lasts, |world| world.network.cut_off.clear());
    let names: Vec<_> = world.network.cut_off.iter().copied().map(name_of).collect();
    Some(("partition", format!("{names:?} for {lasts:?}")))
}

fn disk_trouble(world: &mut World, host: usize, fault: Fault, lasts: Duration) -> Struck {
    let set = move |world: &mut World, is_on: bool| {
        let disk = &world.hosts[host].disk;
        if fault == Fault::FullDisk { &disk.is_full } else { &disk.is_bad }.set(is_on);
    };
    set(world, true);
    world.faults.add(fault, Some(host), world.now, lasts);
    world.after(lasts, move |world| set(world, false));
    Some((if fault == Fault::FullDisk { "full disk" } else { "bad disk" }, format!("{} for {lasts:?}", name_of(host))))
}

fn quota(world: &mut World, host: usize, lasts: Duration) -> Struck {
    let set = move |world: &mut World, quota| world.set_storage(host, Storage { quota, ..world.hosts[host].storage });
    set(world, Some(Share::Bytes(1)));
    world.faults.add(Fault::Quota, Some(host), world.now, lasts);
    world.after(lasts, move |world| set(world, None));
    Some(("quota", format!("{} for {lasts:?}", name_of(host))))
}

fn clock_step(world: &mut World, cast: &Cast) -> Struck {
    let step = world.random.choice([0, 90, -90, 3600, -3600, YEAR_S, -YEAR_S])?;
    world.faults.set_clock(cast.clock, step, world.now);
    Some(("clock step", format!("{} is off by {step} s", name_of(cast.clock))))
}

fn collector_crash(world: &mut World, loses_report: bool, lasts: Duration) -> Struck {
    world.is_up(COLLECTOR).then(|| world.crash_collector())?;
    match loses_report.then(|| world.random.u8(..7)) {
        None => {}
        Some(0) => world.collector.files.alerts = None,
        Some(1) => world.collector.files.expiries = None,
        Some(2) => world.collector.files.watches = None,
        Some(3) => world.collector.files.placements = None,
        Some(_) => world.collector.lose_report(),
    }
    world.after(lasts, |world| drop(world.start_collector()));
    Some((if loses_report { "lost report" } else { "collector crash" }, format!("for {lasts:?}")))
}

fn enrol(world: &mut World, keys: &Keys) -> Struck {
    let host = world.enrol(keys.nodes.get(world.hosts.len())?).ok()?;
    put_to_work(world, host);
    Some(("enrolment", name_of(host)))
}

fn death(world: &mut World, cast: &mut Cast) -> Struck {
    (cast.gone.is_none() && world.hosts[GONE].is_at_work()).then(|| world.crash(GONE))?;
    cast.gone = Some(GONE);
    cast.has_died = true;
    Some(("death", name_of(GONE)))
}

fn leave(world: &mut World, cast: &mut Cast) -> Struck {
    (cast.gone.is_none() && world.hosts[GONE].is_at_work()).then(|| world.leave(GONE))?.ok()?;
    cast.gone = Some(GONE);
    Some(("leave", name_of(GONE)))
}

fn tamper(world: &mut World, cast: &mut Cast) -> Struck {
    world.hosts[TAKEN].is_at_work().then(|| world.log(TAKEN, b"the intruder's trace\n"))?;
    world.commit(TAKEN);
    let host = &world.hosts[TAKEN];
    let mut log = host.log.contents.borrow_mut();
    let number = log.places().nth_back(world.random.usize(..3)).map(|(_, number)| *number)?;
    let encoded = log.copies(&host.id, number).next().filter(|_| !cast.altered.contains(&number))?;
    let written = host.history.written.iter().rfind(|written| *written.encoded == **encoded)?;
    let (kind, altered) = match world.random.u8(..3) {
        0 => ("deleted block", None),
        1 => ("misplaced block", Some(log.copies(&host.id, number - 1).next()?.to_vec())),
        _ => {
            let mut body = written.body.clone();
            *body.last_mut()? ^= 1;
            ("edited block", Some(written.with_body(&body).ok()?))
        }
    };
    log.overwrite(&host.id, number, altered);
    cast.taken = Some(TAKEN);
    cast.altered.insert(number);
    world.faults.add(Fault::Intruder, Some(TAKEN), world.now, Duration::MAX);
    Some((kind, format!("block {number} of {}", host.id)))
}

/// The first call takes the snapshot, and the second restores it.
fn roll_back(world: &mut World, cast: &mut Cast) -> Struck {
    (world.hosts[TAKEN].is_at_work() && !cast.has_rolled_back).then_some(())?;
    let place = format!("{} at block {}", name_of(TAKEN), world.hosts[TAKEN].history.written.len());
    let Some(snapshot) = cast.snapshot.take() else {
        cast.snapshot = Some(world.hosts[TAKEN].snapshot());
        return Some(("snapshot", place));
    };
    world.crash_in_commit(TAKEN, 0);
    world.hosts[TAKEN].restore(snapshot);
    cast.taken = Some(TAKEN);
    cast.has_rolled_back = true;
    world.faults.add(Fault::Intruder, Some(TAKEN), world.now, Duration::MAX);
    world.start(TAKEN);
    Some(("rollback", place))
}

/// The liar asks `host` for what a node has no right to. Anything but a refusal or silence breaks a promise.
fn trespass(world: &mut World, liar: usize, host: usize, keys: &Keys) -> Result<(), String> {
    let Some((what, request)) = forbidden_request(world, liar, host, keys) else { return Ok(()) };
    world.tell("trespass", format!("{what}, to {}", name_of(host)));
    match world.ask::<()>(liar, host, request) {
        Ok(()) | Err(StreamError::Malformed | StreamError::Denied(Denial::Busy)) => {
            Err(format!("access: {} took {what} from {}", name_of(host), name_of(liar)))
        }
        Err(_) => Ok(()),
    }
}

fn forbidden_request(world: &mut World, liar: usize, host: usize, keys: &Keys) -> Option<(&'static str, Request)> {
    let third = (1..world.hosts.len()).find(|other| *other != host).filter(|_| host != liar)?;
    let origin = world.hosts[third].id.clone();
    let blocks = Span::new(1, 3)?;
    let (from, to) = (world.hosts[host].id.clone(), world.hosts[liar].id.clone());
    let repair = Repair { origin: origin.clone(), runs: vec![blocks], from: from.clone(), to };
    let order = RepairOrder { fleet: *world.roster.fleet.id(), collector: keys.collector.public(), repair };
    Some(match world.random.u8(..5) {
        0 => ("a reader's request for blocks", Request::Blocks { origin, blocks }),
        1 => ("a forged repair order", Request::Copy { order: Signed::new(order, &keys.reader), blocks }),
        2 => {
            let order = Signed::new(order, &keys.collector);
            ("more blocks than were ordered", Request::Copy { order, blocks: Span::new(1, 4)? })
        }
        3 => ("a reader's request for a head", Request::Head { nonce: [0; 16] }),
        _ => {
            let challenge = world.hosts[third].logger()?.enclave.sign_challenge(from, None).ok()?;
            ("another's challenge", Request::Challenge(challenge))
        }
    })
}
