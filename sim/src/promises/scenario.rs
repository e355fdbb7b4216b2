//! One seed: a fleet, a storm of trouble and attacks, and then calm until the promises hold or time is up.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use custos_evidence::Timestamp;
use custos_evidence::retention::Term;
use custos_evidence::roster::Parameters;
use custos_evidence::terms::Placement;
use custos_protocol::Limits;
use custos_report::AlertKind;

use super::cast::{self, Cast};
use super::workload::{LONGEST_TROUBLE_S, STORM, put_to_work};
use super::{checks, strikes};
use crate::row::Cell;
use crate::world::faults::Fault;
use crate::world::keys::Keys;
use crate::world::{COLLECTOR, Network, Told, World, name_of, seconds};

pub(crate) const MAX_HOSTS: usize = 8;
/// A healthy fleet has settled long before this.
const CALM: Duration = Duration::from_secs(2400);
const CHECK_INTERVAL: Duration = Duration::from_secs(50);
/// Small, so that most backlogs take several pages, and most reports several batches.
const SMALL_MESSAGES: Limits = Limits { page_blocks: 3, notes_bytes: 8 << 10, ..Limits::NODE };
const TIGHT_BUDGETS: Limits =
    Limits { audits: 3, repairs: 1, pages: 1, urgent_backlogs: 1, probes: 2, spot_checks: 1, ..SMALL_MESSAGES };

/// How a seed's fleet places its blocks.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Placing {
    Lot,
    FirstCome,
    /// The administrator changes it in the middle of the trouble
    Changing,
}

/// Whether a seed's fleet encrypts.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Encrypting {
    On,
    Off,
    /// The administrator switches it on and off, and begins new epochs, in the middle of the trouble
    Changing,
}

/// Where nothing is chosen, the seeds take turns.
#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Variant {
    /// How every fleet places its blocks [default: each of these in turn]
    #[arg(long, value_enum, ignore_case = true)]
    placement: Option<Placing>,
    /// Whether every fleet encrypts its blocks [default: each of these in turn]
    #[arg(long, value_enum, ignore_case = true)]
    encryption: Option<Encrypting>,
}

impl Variant {
    pub(crate) fn as_flags(self) -> String {
        let placement = self.placement.map(|it| format!(" --placement {}", Cell::choice(&it).text()));
        let encryption = self.encryption.map(|it| format!(" --encryption {}", Cell::choice(&it).text()));
        placement.into_iter().chain(encryption).collect()
    }
}

pub(crate) struct Run {
    pub(crate) story: Vec<Told>,
    pub(crate) exercised: BTreeMap<&'static str, u64>,
    /// Which promise was broken, and how.
    pub(crate) broken: Option<String>,
}

pub(crate) fn run(seed: u64, variant: Variant, keys: &Keys) -> Result<Run> {
    use Encrypting::{Changing, Off, On};
    custos_evidence::remember_signatures();
    let placing = [Placing::Lot, Placing::FirstCome, Placing::Changing][(seed % 3) as usize];
    let encrypting = [On, Changing, On, Changing, Off][(seed % 5) as usize];
    let (mut world, mut cast) =
        set_up(seed, variant.placement.unwrap_or(placing), variant.encryption.unwrap_or(encrypting), keys)?;
    let broken = storm(&mut world, &mut cast, keys).err().or_else(|| calm(&mut world, &cast, keys));
    Ok(Run { story: world.story, exercised: world.exercised, broken })
}

fn set_up(seed: u64, placing: Placing, encrypting: Encrypting, keys: &Keys) -> Result<(World, Cast)> {
    let mut random = fastrand::Rng::with_seed(seed);
    let size = random.usize(5..MAX_HOSTS);
    let fanout = random.u32(1..=3);
    let replicas = random.u32(2..=3);
    let parameters = Parameters { fanout, replicas, shutdown_grace_ms: 60_000, ..Parameters::default() };
    let is_by_lot = placing == Placing::Lot || (placing == Placing::Changing && random.u8(..4) == 0);
    let placement = if is_by_lot { Placement::Lot } else { Placement::FirstCome };
    let mut world = World::new(random, keys, size, parameters, placement)?;
    let sites = world.random.choice([1, 1, 2, 3]).unwrap_or(1);
    if sites > 1 {
        world.set_sites(|host| host % sites)?;
    }
    if placing == Placing::Changing {
        change_placement_soon(&mut world);
    }
    match encrypting {
        Encrypting::On => world.set_encryption(true)?,
        Encrypting::Changing => change_encryption_soon(&mut world),
        Encrypting::Off => {}
    }
    let keep_ms = (world.random.u8(..3) == 0).then(|| world.random.u64(200_000..300_000));
    if keep_ms.is_some() {
        world.change_roster(|roster| {
            roster.retention.terms.push(Term { keep_ms, since: Timestamp(0) });
            Ok(())
        })?;
    }
    world.tell(
        "fleet",
        format!(
            "{size} nodes in {sites} sites, {}, w = {fanout}, r = {replicas}, kept for {keep_ms:?} ms",
            placement.name()
        ),
    );
    // Without a fault, any alert or refusal at all fails the seed.
    let is_faultless = world.random.u8(..10) == 0;
    let clock = world.random.choice([COLLECTOR, 0, 1, 2, 3, 4]).unwrap_or(COLLECTOR);
    let mut cast = Cast { is_faultless, is_always_encrypted: encrypting == Encrypting::On, clock, ..Cast::default() };
    world.limits = SMALL_MESSAGES;
    if !is_faultless {
        set_up_lasting_faults(&mut world, &mut cast);
    }
    world.collector.has_small_memory = seed.is_multiple_of(2);
    world.start_collector()?;
    world.every(seconds(30), |world| world.collector.save());
    (0..size).for_each(|host| put_to_work(&mut world, host));
    Ok((world, cast))
}

fn change_placement_soon(world: &mut World) {
    let delay = seconds(world.random.u64(5..90));
    world.after(delay, |world| {
        let is_by_lot = world.roster.fleet.terms().is_some_and(|terms| terms.placement == Placement::Lot);
        let other = if is_by_lot { Placement::FirstCome } else { Placement::Lot };
        if world.set_placement(other).is_ok() {
            world.tell("change of placement", other.name().into());
        }
        if world.now < STORM {
            change_placement_soon(world);
        }
    });
}

fn change_encryption_soon(world: &mut World) {
    let delay = seconds(world.random.u64(5..90));
    world.after(delay, |world| {
        let is_on = world.roster.fleet.current_epoch().is_none() || world.random.bool();
        if world.set_encryption(is_on).is_ok() {
            world.tell("change of encryption", if is_on { "a new epoch" } else { "off" }.into());
        }
        if world.now < STORM {
            change_encryption_soon(world);
        }
    });
}

fn set_up_lasting_faults(world: &mut World, cast: &mut Cast) {
    world.network.loss = world.random.choice([0.0, 0.0, 0.02, 0.1]).unwrap_or_default();
    world.network.longest_delay_ms = world.random.choice([10, 500, 4000]).unwrap_or_default();
    if world.network.loss > 0.0 || world.network.longest_delay_ms > 1000 {
        world.faults.add(Fault::BadLinks, None, Duration::ZERO, Duration::MAX);
    }
    if world.random.u8(..4) == 0 {
        world.limits = TIGHT_BUDGETS;
        world.faults.add(Fault::TightBudgets, None, Duration::ZERO, Duration::MAX);
    }
    if world.random.bool() {
        cast.liar = Some(cast::LIAR);
        world.hosts[cast::LIAR].is_liar = true;
        world.hosts[cast::LIAR].disk.drops_findings.set(true);
        world.faults.add(Fault::Liar, Some(cast::LIAR), Duration::ZERO, Duration::MAX);
    }
}

/// An error is a promise that was broken on the spot.
fn storm(world: &mut World, cast: &mut Cast, keys: &Keys) -> Result<(), String> {
    let mut next_strike = seconds(world.random.u64(1..20));
    while world.now < STORM {
        world.run_for(seconds(3));
        if let Some(liar) = cast.liar.filter(|_| world.random.u8(..3) == 0) {
            world.lie(liar);
        }
        if world.now >= next_strike {
            next_strike = world.now + seconds(world.random.u64(1..20));
            strikes::strike(world, cast, keys)?;
        }
    }
    world.run_for(seconds(LONGEST_TROUBLE_S + 10));
    world.network = Network::default();
    world.faults.end(Fault::BadLinks, None, world.now);
    world.tell("calm", "all trouble has ended".into());
    Ok(())
}

/// Gives the promise that is broken for good, or still broken when time is up.
fn calm(world: &mut World, cast: &Cast, keys: &Keys) -> Option<String> {
    // With a retention, the first blocks must have had the time to expire.
    let keep_ms = world.roster.fleet.roster().retention.keep_ms().unwrap_or(0);
    world.run_until(Duration::from_millis(keep_ms) + CHECK_INTERVAL);
    loop {
        world.run_for(CHECK_INTERVAL);
        revoke_the_gone(world, cast);
        mend_a_clock_that_holds_up_a_leave(world, cast);
        let broken = checks::check(world, cast, keys).err()?;
        if broken.is_final || world.now > STORM + CALM {
            return Some(broken.text);
        }
    }
}

/// As an administrator would, once the host has been reported dead, or has left.
fn revoke_the_gone(world: &mut World, cast: &Cast) -> Option<()> {
    let host = cast.gone?;
    let id = world.hosts[host].id.clone();
    world.roster.fleet.active(&id)?;
    let is_reported = world.collector.report_mut()?.alerts().conditions_of(&id).contains(&AlertKind::Unresponsive);
    (!world.is_up(host) && (is_reported || world.hosts[host].history.has_left)).then_some(())?;
    let revoked = world.change_roster(|roster| {
        roster.node_mut(&id.name)?.revoked = true;
        Ok(())
    });
    revoked.ok()?;
    world.faults.end(Fault::Down, Some(host), world.now);
    world.faults.end(Fault::Leaving, Some(host), world.now);
    world.tell("revocation", id.to_string());
    Some(())
}

/// A node with a slow clock refuses to keep an expiry. If no other is free to, the one that leaves has to wait.
fn mend_a_clock_that_holds_up_a_leave(world: &mut World, cast: &Cast) {
    let is_waiting = cast.gone.is_some_and(|host| world.is_up(host)) && world.now > STORM + CALM / 2;
    let is_wrong = world.faults.struck(&[Fault::WrongClock], Some(cast.clock), world.now, Duration::ZERO);
    if is_waiting && is_wrong && world.roster.fleet.roster().retention.keep_ms().is_some() {
        world.faults.set_clock(cast.clock, 0, world.now);
        world.tell("clock step", format!("{} is set right", name_of(cast.clock)));
    }
}
