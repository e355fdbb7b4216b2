//! `custos-sim mesh --adversary`: takeovers in a fleet of the real machines.
//!
//! Every honest host of a fleet is taken once, all within one period. Each stays honest towards the others' logs.

mod adversary;
mod against_lots;
mod intruder;
mod paper;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use custos_evidence::Span;
use custos_protocol::wire::Request;
use custos_report::{AlertKind, RangeState, patience_with_copies};

pub(crate) use self::adversary::Kind;
use self::adversary::{Adversary, Contact};
use self::intruder::Intruder;
use super::trial::Trial;
use crate::output::Progress;
use crate::setting::Setting;
use crate::world::keys::Keys;
use crate::world::{Reaction, World, seconds};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    /// An honest peer has a copy.
    Saved,
    /// An alert names the host, so long after the takeover.
    Noticed(Duration),
    Unnoticed,
}

#[derive(Default)]
pub(crate) struct Outcome {
    pub(crate) fates: Vec<Fate>,
    /// Those on hosts that were not taken.
    pub(crate) other_alerts: BTreeMap<AlertKind, u64>,
}

#[derive(Clone, Copy)]
struct Takeover {
    trace: u64,
    at: Duration,
    hides_the_lot: bool,
}

#[derive(Clone)]
struct Campaign {
    adversary: &'static dyn Adversary,
    setting: Setting,
    keys: Arc<Keys>,
    takeovers: Rc<RefCell<BTreeMap<usize, Takeover>>>,
}

enum Move {
    Strike,
    FollowUp,
}

/// Runs fleets on every core, until `count` hosts have been taken.
pub(crate) fn play(trial: &Trial, kind: Kind, count: u64, keys: &Arc<Keys>, progress: &Progress) -> Result<Outcome> {
    let each = trial.setting.peers + 1 - trial.setting.colluders;
    let next = AtomicU64::new(0);
    let work = || {
        let fleets = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|it| it * each < count);
        let play_one = |fleet: u64| {
            let hosts = each.min(count - fleet * each);
            let campaign = Campaign {
                adversary: kind.adversary(),
                setting: trial.setting,
                keys: Arc::clone(keys),
                takeovers: Rc::default(),
            };
            let outcome = campaign.run(trial, fleet, hosts as usize);
            progress.advance(hosts);
            outcome.map(|outcome| (fleet, outcome))
        };
        fleets.map(play_one).collect::<Result<Vec<_>>>()
    };
    let outcomes: Result<Vec<_>> = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..crate::cores()).map(|_| scope.spawn(work)));
        threads.into_iter().map(|it| it.join().unwrap_or_else(|it| std::panic::resume_unwind(it))).collect()
    });
    let mut total = Outcome::default();
    for outcome in BTreeMap::from_iter(outcomes?.into_iter().flatten()).into_values() {
        total.fates.extend(outcome.fates);
        outcome
            .other_alerts
            .into_iter()
            .for_each(|(kind, count)| *total.other_alerts.entry(kind).or_default() += count);
    }
    Ok(total)
}

impl Campaign {
    fn run(&self, trial: &Trial, fleet: u64, hosts: usize) -> Result<Outcome> {
        custos_evidence::remember_signatures();
        let mut random = fastrand::Rng::with_seed(trial.seed);
        let random = std::iter::repeat_with(|| random.fork()).nth(fleet as usize).context("there is no such fleet")?;
        let mut world = trial.found(random, &self.keys)?;
        self.adversary.prepare(&mut world)?;
        (0..world.hosts.len()).for_each(|host| world.start(host));
        let campaign = self.clone();
        world.interceptor = Some(Rc::new(move |world, from, to, request, was_held| {
            campaign.intercept(world, from, to, request, was_held).unwrap_or(Reaction::LetThrough)
        }));
        self.make_moves(&mut world, hosts).context("a host could not be taken")?;
        self.wait_for_alerts(&mut world);

        let takeovers = self.takeovers.borrow();
        let mut outcome = Outcome::default();
        outcome.fates.extend(takeovers.iter().map(|(host, takeover)| self.fate(&world, *host, takeover)));
        for raised in &world.collector.raised {
            if world.index_of(&raised.alert.node.name).is_none_or(|host| !takeovers.contains_key(&host)) {
                *outcome.other_alerts.entry(raised.alert.kind).or_default() += 1;
            }
        }
        Ok(outcome)
    }

    fn make_moves(&self, world: &mut World, hosts: usize) -> Option<()> {
        let Setting { period, colluders, .. } = self.setting;
        let mut moves = BTreeMap::new();
        // By then every start block has its copies.
        for host in (colluders as usize..).take(hosts) {
            moves.insert((period.mul_f64(1.5 + world.random.f64()), host), Move::Strike);
        }
        while let Some(((at, host), next)) = moves.pop_first() {
            world.run_until(at);
            match next {
                Move::Strike if !self.adversary.is_ready(&mut self.intruder(world, host)) => {
                    moves.insert((at + seconds(1), host), Move::Strike);
                }
                Move::Strike => {
                    self.take(world, host)?;
                    let pause = self.adversary.pause(&self.setting, &mut world.random);
                    moves.extend(pause.map(|pause| ((at + pause, host), Move::FollowUp)));
                }
                Move::FollowUp => _ = self.adversary.follow_up(&mut self.intruder(world, host)),
            }
        }
        Some(())
    }

    fn take(&self, world: &mut World, host: usize) -> Option<()> {
        let record = b"the intruder's trace\n";
        let is_urgent = self.adversary.is_trace_urgent();
        let trace = if is_urgent { world.log_urgently(host, record) } else { world.log(host, record) }?;
        world.commit(host);
        let at = world.now;
        let mut intruder = Intruder { trace, ..self.intruder(world, host) };
        // Root sees the draw. If it is a win, any trick could only give the game away.
        let has_won = intruder.has_won_the_draw();
        let hides_the_lot = self.adversary.hides_the_lot() && !has_won;
        self.takeovers.borrow_mut().insert(host, Takeover { trace, at, hides_the_lot });
        if has_won { Some(()) } else { self.adversary.strike(&mut intruder) }
    }

    fn intruder<'a>(&'a self, world: &'a mut World, host: usize) -> Intruder<'a> {
        let trace = self.takeovers.borrow().get(&host).map_or(0, |takeover| takeover.trace);
        Intruder { world, keys: &self.keys, setting: self.setting, host, trace }
    }

    /// `None` if the request has nothing to do with any trace.
    fn intercept(
        &self,
        world: &mut World,
        from: usize,
        to: usize,
        request: &Request,
        was_held: bool,
    ) -> Option<Reaction> {
        let (host, peer, contact, blocks) = match request {
            Request::Challenge(_) => (to, from, Contact::Challenge, None),
            Request::Invite(_) => (from, to, Contact::Invitation, None),
            Request::Deliver { blocks, .. } => (from, to, Contact::Invitation, Some(*blocks)),
            Request::Copy { order, blocks } => {
                (world.index_of(&order.unchecked().repair.origin.name)?, from, Contact::Repair, Some(*blocks))
            }
            _ => return None,
        };
        let takeover = *self.takeovers.borrow().get(&host)?;
        let watermark = world.hosts[host].logger()?.state.watermark;
        let mut intruder = self.intruder(world, host);
        let is_still_due = !intruder.are_lots_drawn() && watermark < takeover.trace;
        blocks.map_or(is_still_due, |blocks: Span| blocks.contains(takeover.trace)).then_some(())?;
        match contact {
            Contact::Invitation if takeover.hides_the_lot && blocks.is_some() => Some(Reaction::Refuse),
            _ if intruder.colludes(peer) => None,
            Contact::Repair if intruder.colludes(to) => Some(Reaction::Refuse),
            _ => Some(self.adversary.react(&mut intruder, if was_held { Contact::Held } else { contact })),
        }
    }

    /// A block that the report calls replicated gets half as long again as the collector's patience, and others more.
    fn wait_for_alerts(&self, world: &mut World) {
        let Setting { period, replicas, fanout, .. } = self.setting;
        let patience = patience_with_copies(period, replicas, fanout);
        loop {
            let is_open = |(host, takeover): (&usize, &Takeover)| {
                let wait =
                    if is_called_replicated(world, *host, takeover.trace) { patience * 3 / 2 } else { patience * 3 };
                world.now < takeover.at + wait && self.fate(world, *host, takeover) == Fate::Unnoticed
            };
            if !self.takeovers.borrow().iter().any(is_open) {
                return;
            }
            world.run_for(period);
        }
    }

    fn fate(&self, world: &World, host: usize, takeover: &Takeover) -> Fate {
        let id = &world.hosts[host].id;
        let mut honest = world.hosts.iter().take(self.setting.peers as usize + 1).skip(self.setting.colluders as usize);
        if honest.any(|peer| peer.replicas.contents.borrow().copies(id, takeover.trace).next().is_some()) {
            return Fate::Saved;
        }
        let alert = world.collector.raised.iter().find(|raised| raised.alert.node == *id && raised.at >= takeover.at);
        alert.map_or(Fate::Unnoticed, |raised| Fate::Noticed(raised.at - takeover.at))
    }
}

fn is_called_replicated(world: &World, host: usize, block: u64) -> bool {
    let fleet = &world.roster.fleet;
    let views = world.collector.report().zip(fleet.node(&world.hosts[host].id.name));
    let mut ranges = views.into_iter().flat_map(|(report, node)| report.view(node, 0, fleet)).flat_map(|it| it.ranges);
    ranges.any(|range| (range.first..=range.last).contains(&block) && range.state == RangeState::Replicated)
}
