//! Going through the files of retired hosts, to wake those that need copies.
//!
//! A whole tour follows each start, and each change in who holds copies. In between, a little is looked at in each
//! period, and one host of that is woken for a spot check.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use custos_evidence::pass::Pass;
use custos_evidence::{Fleet, Name, NodeId, Signed, Span};

use super::retiring::{Retired, RetiredHosts, generations_up_to};
use crate::presence::Presence;
use crate::{Report, SpotCheck};

const GROUPS_PER_LEG: u16 = 32;
/// The tour waits for repair while so many closed hosts are in memory.
const MAX_AWAKE: usize = 1024;

#[derive(Default)]
pub(crate) struct Tour {
    next_group: u16,
    /// How many groups have been looked at since the last reason for a whole tour. `None` once that is over.
    covered: Option<u32>,
    /// Rises with each such reason.
    number: u64,
    /// The holders that counted then, and the revision of the fleet key's last signing.
    cause: Option<(BTreeSet<NodeId>, u64)>,
    /// Holders that have lost other copies.
    suspects: BTreeSet<NodeId>,
    is_running: bool,
    /// The leg that is running may have looked for their files too early.
    retired_meanwhile: BTreeSet<Name>,
    rests_until: Duration,
    has_asked_for_notes: bool,
}

/// A job that looks at a few groups.
pub(crate) struct Leg {
    first_group: u16,
    number: u64,
    presence: Arc<Presence>,
    suspects: BTreeSet<NodeId>,
    /// Picks the host to check, outside a whole tour.
    random: Option<u64>,
}

pub(crate) struct Toured {
    number: u64,
    next_group: u16,
    groups: u16,
    to_wake: Vec<Woken>,
}

struct Woken {
    pass: Signed<Pass>,
    file: Option<Retired>,
    to_check: Vec<NodeId>,
}

impl Tour {
    pub(crate) fn suspect(&mut self, holder: &NodeId) {
        if self.suspects.insert(holder.clone()) {
            self.begin();
        }
    }

    pub(super) fn handle_retirement(&mut self, name: &Name) {
        if self.is_running {
            self.retired_meanwhile.insert(name.clone());
        }
    }

    fn begin(&mut self) {
        self.covered = Some(0);
        self.number += 1;
    }
}

impl Leg {
    pub(crate) fn run(&self, fleet: &Fleet, files: &dyn RetiredHosts) -> Result<Toured> {
        let groups = files.groups();
        let (mut to_wake, mut random) = (Vec::new(), self.random.map(fastrand::Rng::with_seed));
        for group in (self.first_group..).take(GROUPS_PER_LEG.into()) {
            let mut passes = files.passes_in(group % groups)?;
            passes.retain(|it| it.unchecked().is_ephemeral() && fleet.active(&it.unchecked().id()).is_none());
            random.iter_mut().for_each(|random| random.shuffle(&mut passes));
            for pass in passes {
                let file = Retired::read(&pass.unchecked().name, files)?;
                let holders = || file.iter().flat_map(|file| &file.holders);
                let is_as_it_was = |(holder, site): &(NodeId, Option<_>)| {
                    self.presence.counted.contains(holder) && fleet.site_of(&holder.name) == site.as_ref()
                };
                let demands = self.presence.demands(&pass.unchecked().id(), fleet);
                let is_sound = file.as_ref().is_some_and(|file| file.demands == demands) && holders().all(is_as_it_was);
                let names = Vec::from_iter(holders().map(|(holder, _)| holder.clone()));
                let mut to_check = Vec::from_iter(names.iter().filter(|it| self.suspects.contains(it)).cloned());
                to_check.extend(random.take().and_then(|mut random| random.choice(names)));
                if (!is_sound || !to_check.is_empty()) && fleet.verify_pass(&pass).is_ok() {
                    to_wake.push(Woken { pass, file, to_check });
                }
            }
        }
        Ok(Toured { number: self.number, next_group: (self.first_group + GROUPS_PER_LEG) % groups, groups, to_wake })
    }
}

impl Report {
    /// Whether retired hosts may still need copies that a leaving node has.
    pub(crate) fn is_touring(&mut self, presence: &Presence, fleet: &Fleet) -> bool {
        let hosts = &mut self.ledger.hosts;
        let version = fleet.roster().version;
        if hosts.tour.cause.as_ref().is_none_or(|(counted, at)| *counted != presence.counted || *at != version) {
            hosts.tour.cause = Some((presence.counted.clone(), version));
            hosts.tour.begin();
        }
        hosts.has_retired_any && hosts.tour.covered.is_some()
    }

    pub(crate) fn next_leg(&mut self, fleet: &Fleet, now: Duration) -> Option<Box<Leg>> {
        let presence = Arc::clone(&self.rounds.presence);
        // A node has begun to leave since the last poll.
        let is_behind = self.repairs.leaving(now) != presence.leaving;
        if !self.ledger.hosts.has_retired_any || self.ledger.hosts.tour.is_running || is_behind {
            return None;
        }
        let is_whole = self.is_touring(&presence, fleet);
        let is_held_up = self.closed_hosts_in_memory(fleet) >= MAX_AWAKE || self.nodes_still_to_read() > 0;
        let tour = &mut self.ledger.hosts.tour;
        if is_held_up || now < tour.rests_until && !is_whole {
            return None;
        }
        tour.is_running = true;
        tour.rests_until = now + fleet.roster().parameters.period();
        let random = (!is_whole).then(|| self.spot_checks.random.u64(..));
        let Tour { next_group: first_group, number, .. } = *tour;
        Some(Box::new(Leg { first_group, number, presence, suspects: tour.suspects.clone(), random }))
    }

    /// Says whether the next leg may follow at once.
    pub(crate) fn handle_tour(&mut self, toured: Result<Toured>) -> bool {
        let tour = &mut self.ledger.hosts.tour;
        tour.is_running = false;
        let retired_meanwhile = std::mem::take(&mut tour.retired_meanwhile);
        let toured = toured.inspect_err(|error| tracing::warn!("cannot read the files of closed hosts: {error:#}"));
        let Ok(Toured { number, next_group, groups, to_wake }) = toured else { return false };
        // The leg is repeated. Woken from what it has read, a host would later write that over its newer file.
        if to_wake.iter().any(|woken| retired_meanwhile.contains(&woken.pass.unchecked().name)) {
            return tour.covered.is_some();
        }
        tour.next_group = next_group;
        if number == tour.number {
            tour.covered = tour.covered.map(|it| it + u32::from(GROUPS_PER_LEG)).filter(|it| *it < groups.into());
        }
        if tour.covered.is_none() {
            tour.suspects.clear();
        }
        for Woken { pass, file, to_check } in to_wake {
            let latest = pass.unchecked().id();
            let is_lost = file.is_none() && !self.ledger.hosts.awake.contains_key(&latest.name);
            if is_lost && !std::mem::replace(&mut self.ledger.hosts.tour.has_asked_for_notes, true) {
                tracing::warn!(
                    "the report has nothing of the closed host {}; reading the nodes' notes again",
                    latest.name
                );
                self.ask_for_all_notes_again();
            }
            self.handle_waking(pass, file);
            for holder in to_check {
                generations_up_to(&latest).for_each(|log| self.check_a_copy(log, &holder));
            }
        }
        self.ledger.hosts.tour.covered.is_some()
    }

    fn check_a_copy(&mut self, origin: NodeId, holder: &NodeId) {
        match (self.first_held_by(&origin, holder), Span::new(1, Span::MAX)) {
            (Some(block), _) => self.spot_checks.add_sample(SpotCheck { holder: holder.clone(), origin, block }, true),
            (None, all) => all.into_iter().for_each(|all| self.wish_for_check(&origin, all, Some(holder), false)),
        }
    }
}

#[cfg(test)]
mod tests {
    use custos_evidence::pass::PassedKeys;
    use custos_evidence::roster::Backend;
    use custos_testkit::{TIME, TestFleet, name};

    use super::*;

    #[test]
    fn a_host_that_is_retired_during_a_leg_is_read_again_and_not_taken_for_lost() {
        let (mesh, host) = (TestFleet::of_peers(2, 1), name("passing"));
        let key = mesh.reader_key.public();
        let keys =
            PassedKeys { backend: Backend::Software, identity_key: key, block_key: key, enrolled: TIME, seats: 2 };
        let pass = Pass {
            fleet: *mesh.fleet.id(),
            delegation: 0,
            name: host.clone(),
            addresses: Vec::new(),
            transport_key: key,
            site: None,
            listed_generations: 0,
            generations: vec![keys],
        };
        let pass = Signed::new(pass, &mesh.fleet_key);
        let without_a_file = || {
            let to_wake = vec![Woken { pass: pass.clone(), file: None, to_check: Vec::new() }];
            Ok(Toured { number: 0, next_group: GROUPS_PER_LEG, groups: 2 * GROUPS_PER_LEG, to_wake })
        };
        let mut report = Report::new(Default::default(), Default::default(), 1);
        report.handle_waking(pass.clone(), None);
        report.ledger.hosts.awake.get_mut(&host).unwrap().is_retiring = true;
        report.ledger.hosts.tour.is_running = true;
        report.handle_retirement(&host, true);
        report.handle_tour(without_a_file());
        assert!(!report.is_awake(&host) && !report.ledger.hosts.tour.has_asked_for_notes);
        assert_eq!(report.ledger.hosts.tour.next_group, 0, "the leg is repeated");

        report.handle_tour(without_a_file());
        assert!(report.ledger.hosts.tour.has_asked_for_notes, "a later leg that finds no file has found a loss");
    }
}
