//! One run of a large fleet, which is measured instead of checked.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use custos_evidence::roster::Parameters;
use custos_evidence::terms::Placement;
use custos_report::AlertKind;

use crate::output::Progress;
use crate::setting::Setting;
use crate::statistics::Times;
use crate::sweep::Share;
use crate::world::collector::Raised;
use crate::world::keys::Keys;
use crate::world::meter::Meter;
use crate::world::{World, seconds};

#[derive(Clone)]
pub(crate) struct Trial {
    pub(crate) setting: Setting,
    pub(crate) placement: Placement,
    pub(crate) duration: Duration,
    pub(crate) latency: Duration,
    pub(crate) loss: Share,
    pub(crate) churn: Share,
    pub(crate) downtime: Duration,
    pub(crate) erasures: u64,
    pub(crate) seed: u64,
}

pub(crate) struct Measured {
    pub(crate) meter: Meter,
    /// Those that no erasure explains.
    pub(crate) other_alerts: BTreeMap<AlertKind, u64>,
}

impl Trial {
    /// Ten quiet minutes.
    pub(crate) fn new(setting: Setting) -> Self {
        let (duration, latency, downtime) = (seconds(600), Duration::from_millis(5), Duration::ZERO);
        Self {
            setting,
            placement: Placement::FirstCome,
            duration,
            latency,
            loss: Share::NONE,
            churn: Share::NONE,
            downtime,
            erasures: 0,
            seed: 1,
        }
    }

    pub(super) fn parameters(&self) -> Parameters {
        let Setting { period, timeout, fanout, replicas, .. } = self.setting;
        let (period_ms, timeout_ms) = (period.as_millis() as u64, timeout.as_millis() as u64);
        Parameters { period_ms, timeout_ms, fanout: fanout as u32, replicas: replicas as u32, ..Parameters::default() }
    }

    pub(super) fn reboots(&self) -> usize {
        (self.churn.fraction() * (self.setting.peers + 1) as f64).round() as usize
    }

    /// For [`Progress`].
    pub(crate) fn steps(&self) -> u64 {
        100 * self.step_weight()
    }

    pub(crate) fn run(&self, keys: &Keys, progress: &Progress) -> Result<Measured> {
        custos_evidence::remember_signatures();
        let mut world = self.set_up(keys).context("the fleet cannot be set up")?;
        // Every node has had a round, and its start block its copies, before anything is counted.
        world.run_until(self.setting.period);
        world.meter = Some(Meter::new(&self.setting, world.now));
        self.schedule_trouble(&mut world);
        for step in 1..=100 {
            world.run_until(self.setting.period + self.duration * step / 100);
            progress.advance(self.step_weight());
        }
        let (mut meter, mut other_alerts) = (world.meter.take().context("the meter is gone")?, BTreeMap::new());
        for Raised { alert, at, .. } in &world.collector.raised {
            match world.index_of(&alert.node.name).and_then(|host| meter.erasures.get_mut(&host)) {
                Some(erasure) if alert.kind == AlertKind::Missing => {
                    erasure.alerted.get_or_insert(*at);
                }
                Some(_) if alert.kind == AlertKind::UnderReplicated => {}
                _ => *other_alerts.entry(alert.kind).or_default() += 1,
            }
        }
        Ok(Measured { meter, other_alerts })
    }

    fn step_weight(&self) -> u64 {
        1 + (self.setting.peers as f64 * self.setting.rate() * self.duration.as_secs_f64()) as u64
    }

    /// Only the collector is running. The first f hosts collude.
    pub(super) fn found(&self, random: fastrand::Rng, keys: &Keys) -> Result<World> {
        let hosts = self.setting.peers as usize + 1;
        let mut world = World::new(random, keys, hosts, self.parameters(), self.placement)?;
        world.network.loss = self.loss.fraction();
        world.network.latency = Some(self.latency);
        world.make_large();
        world.hosts.iter().take(self.setting.colluders as usize).for_each(|host| host.disk.drops_findings.set(true));
        world.start_collector()?;
        Ok(world)
    }

    fn set_up(&self, keys: &Keys) -> Result<World> {
        let mut world = self.found(fastrand::Rng::with_seed(self.seed), keys)?;
        let period = self.setting.period;
        // Samples this far apart have their copies from different audits.
        let between_samples =
            period.mul_f64(3.0 * self.setting.replicas as f64 / self.setting.fanout as f64).max(period);
        for index in 0..world.hosts.len() {
            world.every(seconds(1), move |world| _ = world.log(index, b"a record\n"));
            if index >= self.setting.colluders as usize {
                world.every_about(between_samples, move |world| _ = world.log_a_sample(index));
            }
            world.start(index);
        }
        Ok(world)
    }

    fn schedule_trouble(&self, world: &mut World) {
        let mut hosts = Vec::from_iter(0..world.hosts.len());
        world.random.shuffle(&mut hosts);
        for &host in hosts.iter().take(self.reboots()) {
            let (at, downtime) = (self.duration.mul_f64(world.random.f64()), self.downtime.max(seconds(3)));
            world.after(at, move |world| world.stop(host));
            world.after(at + downtime, move |world| world.start(host));
        }
        let honest = hosts.into_iter().rev().filter(|host| *host as u64 >= self.setting.colluders);
        for host in honest.take(self.erasures as usize) {
            let at = self.duration.mul_f64(world.random.f64() / 2.0);
            world.after(at, move |world| _ = world.erase_a_new_block(host));
        }
    }
}

impl World {
    fn log_a_sample(&mut self, index: usize) -> Option<()> {
        let block = self.log(index, b"a sample\n")?;
        self.meter.as_mut().map(|meter| meter.follow(index, block, self.now))
    }

    fn erase_a_new_block(&mut self, index: usize) -> Option<()> {
        let block = self.log(index, b"the intruder's trace\n")?;
        self.commit(index);
        let host = &self.hosts[index];
        host.log.contents.borrow_mut().overwrite(&host.id, block, None);
        self.meter.as_mut().map(|meter| meter.note_erasure(index, block, self.now))
    }
}

impl Measured {
    pub(crate) fn detection_times(&self) -> Times {
        self.detections().collect()
    }

    pub(crate) fn alert_times(&self) -> Times {
        self.alerts().collect()
    }

    pub(super) fn samples(&self) -> impl Iterator<Item = (&'static str, Option<Duration>)> {
        let named = |name| move |time| (name, Some(time));
        let replication = self.meter.replication.iter().copied().map(named("replication"));
        let erasures = self.detections().map(named("detection")).chain(self.alerts().map(named("alert")));
        self.meter.each_gap().map(named("gap")).chain(replication).chain(erasures)
    }

    /// Until an honest auditor or the collector knows.
    fn detections(&self) -> impl Iterator<Item = Duration> {
        self.meter.erasures.values().filter_map(|it| Some(it.found.or(it.alerted)? - it.at))
    }

    fn alerts(&self) -> impl Iterator<Item = Duration> {
        self.meter.erasures.values().filter_map(|it| Some(it.alerted?.saturating_sub(it.at)))
    }
}
