//! What the administrator does with the fleet key.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use custos_enclave::Created;
use custos_evidence::encoding::encode;
use custos_evidence::roster::{Parameters, Party, Roster};
use custos_evidence::terms::{Placement, Terms};
use custos_evidence::{Digest, SecretKey, Signed, SignedRoster, Timestamp};

use super::faults::Fault;
use super::keys::Keys;
use super::{EPOCH, World};

pub(super) fn found(
    keys: &Keys,
    hosts: usize,
    parameters: Parameters,
    placement: Placement,
) -> Result<Arc<SignedRoster>> {
    let party = |name: &str, key: &SecretKey| {
        anyhow::Ok(Party { name: name.parse()?, key: key.public(), revoked: false, addresses: Vec::new() })
    };
    let mut roster = Roster::new(keys.fleet.public(), parameters, Timestamp(0));
    roster.collectors.push(party("collector", &keys.collector)?);
    roster.readers.push(party("reader", &keys.reader)?);
    let mut terms = Terms::new(keys.fleet.public().fleet_id(), placement);
    admit(&mut roster, &mut terms, keys.nodes.get(..hosts).context("there are too few keys")?, EPOCH.into())?;
    sign(roster, terms, &keys.fleet)
}

impl World {
    /// Gives the new host's index. It is not running yet.
    pub(crate) fn enrol(&mut self, created: &Created) -> Result<usize> {
        let now = self.true_time();
        self.change_terms(|roster, terms| admit(roster, terms, std::slice::from_ref(created), now))?;
        Ok(self.add_host(created))
    }

    pub(crate) fn change_roster(&mut self, change: impl FnOnce(&mut Roster) -> Result<()>) -> Result<()> {
        self.change_terms(|roster, _| change(roster))
    }

    /// Signs the next version, and gives it to the collector, which tells the fleet.
    pub(crate) fn change_terms(&mut self, change: impl FnOnce(&mut Roster, &mut Terms) -> Result<()>) -> Result<()> {
        let mut roster = self.roster.fleet.roster().clone();
        let mut terms = self.roster.fleet.terms().context("there are no terms")?.clone();
        change(&mut roster, &mut terms)?;
        roster.version += 1;
        self.roster = sign(roster, terms, &self.fleet_key)?;
        self.faults.add(Fault::RosterChange, None, self.now, Duration::ZERO);
        let unstarted = self.hosts.iter_mut().filter(|host| host.runs == 0);
        unstarted.for_each(|host| host.roster = Arc::clone(&self.roster));
        self.announce_roster();
        Ok(())
    }

    /// As `custos-admin set --placement` would, which refuses lots until the collector has heard from every node.
    pub(crate) fn set_placement(&mut self, placement: Placement) -> Result<()> {
        let readiness = self.collector.readiness().context("the collector is down")?;
        ensure!(placement == Placement::FirstCome || readiness.unable.is_empty(), "some nodes may be unable");
        self.change_terms(|roster, terms| {
            terms.placement = placement;
            match placement {
                Placement::Lot => terms.begin_lots(readiness.beginnings.into_iter().collect(), roster),
                Placement::FirstCome => terms.lots.clear(),
            }
            Ok(())
        })
    }

    /// As `custos-admin set --encryption` would, or `new-epoch` if it is on already.
    pub(crate) fn set_encryption(&mut self, is_on: bool) -> Result<()> {
        let (now, mut random) = (self.true_time(), self.random.fork());
        let mut secret = || anyhow::Ok(std::array::from_fn(|_| random.u8(..)).into());
        self.change_terms(|roster, terms| {
            terms.encryption.is_on = is_on;
            if is_on {
                terms.encryption.keyring.begin_epoch(roster.signing_key(), roster, now, &mut secret)?;
            }
            Ok(())
        })
    }

    /// Puts each host at the site that `site_of` gives for its index.
    pub(crate) fn set_sites(&mut self, site_of: impl Fn(usize) -> usize) -> Result<()> {
        let site = |(index, host): (usize, &super::Host)| {
            anyhow::Ok((host.id.name.clone(), format!("site-{}", site_of(index)).parse()?))
        };
        let sites = self.hosts.iter().enumerate().map(site).collect::<Result<_>>()?;
        self.change_terms(|_, terms| {
            terms.sites = sites;
            Ok(())
        })
    }
}

fn admit(roster: &mut Roster, terms: &mut Terms, nodes: &[Created], now: Timestamp) -> Result<()> {
    let mut beginnings = BTreeMap::new();
    for Created { enrolment, .. } in nodes {
        roster.admit(enrolment, now, |_| Ok(Digest::default()))?;
        beginnings.extend((terms.placement == Placement::Lot).then(|| (enrolment.unchecked().node.clone(), 1)));
    }
    terms.begin_lots(beginnings, roster);
    Ok(())
}

fn sign(roster: Roster, terms: Terms, key: &SecretKey) -> Result<Arc<SignedRoster>> {
    let mut signed = SignedRoster::open(encode(&Signed::new(roster, key)), &key.public().fleet_id())?;
    signed.set_terms(terms.sign(&signed.fleet, key))?;
    Ok(Arc::new(signed))
}
