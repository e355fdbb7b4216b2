//! The delegate's work on the register: giving hosts their passes, and closing them.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use custos_evidence::pass::{Pass, Purpose};
use custos_evidence::register::MAX_OPEN_HOSTS;
use custos_evidence::terms::Placement;
use custos_evidence::{Fleet, Name, NodeId, PublicKey, Signed};
use custos_host::cli::terminal::list;
use custos_host::fleet::passes::Passes;
use custos_host::os::files;
use custos_report::{Joiner, Parting};
use serde_json::json;

use super::Admission;
use crate::commands::keys::keyring;
use crate::commands::members::addresses;
use crate::folder::ROSTER_LOCK_FILE;
use crate::history;

const DIAL_WAIT: Duration = Duration::from_secs(2);

impl Admission {
    /// `token` is the key that the host connected with.
    pub(crate) fn next_generation(&self, token: &PublicKey, name: &Name) -> Result<u32> {
        let (_, grant) = self.grant_of(token)?;
        let purpose = grant.purpose.filter(|_| grant.scope.names.matches(name)).context("the token is not for that")?;
        ensure!(!grant.is_used_up(), "the token is used up; get another");
        // This folder may have been restored, and lack the passes of hosts that are gone.
        tokio::runtime::Handle::current().block_on(self.net.recall_from_elders(name));
        let fleet = &self.newest_roster()?.fleet;
        Ok(fleet.next_generation(name, self.last_pass(name, fleet)?.as_ref().map(Signed::unchecked), purpose)?)
    }

    /// Hosts that are closed already, or have new keys by now, are left alone.
    pub(crate) fn close(&self, partings: &[(NodeId, Parting)], by: &str, reason: Option<&str>) -> Result<()> {
        let _lock = files::Lock::wait_for(&self.folder.0.join(ROSTER_LOCK_FILE))?;
        let fleet = &self.newest_roster()?.fleet;
        let is_delegate = fleet.roster().delegate().is_some_and(|delegate| delegate.key == self.key.public());
        ensure!(
            is_delegate,
            "only the fleet's delegate can close an ephemeral host; `custos-admin delegate` shows which that is"
        );
        let open = Vec::from_iter(
            partings.iter().filter(|(id, _)| fleet.is_ephemeral(&id.name) && fleet.active(id).is_some()),
        );
        if open.is_empty() {
            return Ok(());
        }
        let hosts = open.iter().map(|(id, how)| json!({"node": id.name, "generation": id.generation, "how": how}));
        history::record(&self.folder.0, "close", by, json!({"hosts": Vec::from_iter(hosts), "reason": reason}))?;
        let names = BTreeSet::from_iter(open.iter().map(|(id, _)| &id.name));
        tracing::info!("closing {}", list(&names, 20));
        self.sign_register(fleet, open_passes(fleet).filter(|pass| !names.contains(&pass.unchecked().name)).collect())
    }

    pub(super) fn check_grant_for_pass(&self, purpose: Purpose, name: Option<Name>, fleet: &Fleet) -> Result<()> {
        ensure_all_can_follow(fleet)?;
        if let Some(name) = name.filter(|_| purpose == Purpose::Replace) {
            fleet.next_generation(&name, self.last_pass(&name, fleet)?.as_ref().map(Signed::unchecked), purpose)?;
        }
        Ok(())
    }

    /// The caller holds the roster's lock, and has checked the token's scope.
    pub(super) fn give_pass(
        &mut self,
        token: u64,
        purpose: Purpose,
        joiner: &Joiner,
        site: Option<Name>,
        fleet: &Fleet,
    ) -> Result<()> {
        let name = &joiner.enrolment.unchecked().node.name;
        let earlier = self.last_pass(name, fleet)?;
        let earlier = earlier.as_ref().map(Signed::unchecked);
        let site = site.or_else(|| fleet.site_of(name).cloned());
        let pass = fleet.vet_pass(&joiner.enrolment, earlier, purpose, site, custos_host::now())?;
        if fleet.active(&pass.id()).is_some() {
            return Ok(());
        }
        ensure!(self.tokens.grants.get(&token).is_some_and(|it| !it.is_used_up()), "the token is used up; get another");
        ensure!(joiner.draws_lots, "this host's release cannot have a pass; upgrade it, and make it anew");
        ensure_all_can_follow(fleet)?;
        keyring::check_first_epoch(joiner.epoch, fleet.terms())?;
        // A cloud gives the address of a host that has vanished to the next one.
        let is_there = |other: &custos_evidence::roster::Node| {
            let answers = || {
                tokio::runtime::Handle::current()
                    .block_on(self.net.dial(custos_net::Peer::from(other), DIAL_WAIT))
                    .is_ok()
            };
            !fleet.is_ephemeral(&other.name) || answers()
        };
        addresses::ensure_free(name, &pass.addresses, fleet.active_nodes(), is_there)?;
        let mut passes = Vec::from_iter(open_passes(fleet).filter(|other| other.unchecked().name != *name));
        ensure!(
            passes.len() < MAX_OPEN_HOSTS,
            "{MAX_OPEN_HOSTS} hosts have a pass already; try again when some have gone"
        );

        let what = json!({"token": token, "purpose": purpose, "generation": pass.id().generation, "addresses": pass.addresses});
        self.count_use(token, name, what)?;
        tracing::info!("{} joins with token {token}", pass.id());
        // One that comes back may have had its pass from an earlier delegate.
        let delegation = fleet.roster().delegates.len().saturating_sub(1) as u32;
        passes.push(Signed::new(Pass { delegation, ..pass }, &self.key));
        self.sign_register(fleet, passes)
    }

    pub(super) fn last_pass(&self, name: &Name, fleet: &Fleet) -> Result<Option<Signed<Pass>>> {
        match fleet.host(name) {
            Some(host) => Ok(Some(host.pass.clone())),
            None => Passes::of(&self.folder.0).find(name, fleet),
        }
    }

    fn sign_register(&self, fleet: &Fleet, passes: Vec<Signed<Pass>>) -> Result<()> {
        self.net.announce_register(fleet.sign_register(passes, custos_host::now().0, &self.key))
    }
}

/// That of a revoked node stays too, since only the register has its last keys.
fn open_passes(fleet: &Fleet) -> impl Iterator<Item = Signed<Pass>> {
    fleet
        .hosts()
        .filter(|host| host.node.is_active() || !host.pass.unchecked().is_ephemeral())
        .map(|host| host.pass.clone())
}

/// A member of release 0.1 would not let such a host connect. The members that draw lots are known to be later.
fn ensure_all_can_follow(fleet: &Fleet) -> Result<()> {
    let is_by_lot = fleet.has_terms_of_its_version() && fleet.terms().is_some_and(|it| it.placement == Placement::Lot);
    let unable =
        Vec::from_iter(fleet.active_nodes().filter(|it| fleet.lots_begin(&it.id()).is_none()).map(|it| &it.name));
    ensure!(
        is_by_lot && unable.is_empty(),
        "ephemeral and replaced hosts need a fleet in which every node draws lots{}; upgrade all members, and run \
         `custos-admin set --placement lot`",
        if is_by_lot { format!(", and these do not: {}", list(unable, 20)) } else { String::new() }
    );
    Ok(())
}
