//! Keeping the register current, and recalling the passes of hosts that it no longer has.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use custos_evidence::pass::Pass;
use custos_evidence::register::{Edition, Host, MAX_REGISTER_BYTES};
use custos_evidence::{Fleet, Member, Name, NodeId, PublicKey, Signed, SignedRoster, Timestamp};
use custos_host::fleet::fleet_file::write_register;
use custos_host::fleet::passes::{PASS_FILES, Passes};
use custos_protocol::retention::asked_for_the_roster;
use custos_protocol::wire::{Gossip, HOSTS_PER_PAGE, HostPage, MAX_MESSAGE_BYTES, Request};
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use serde_bytes::ByteBuf;
use tokio::sync::Semaphore;

use super::PULL_WAIT;
use crate::{Net, Peer};

/// So many closed hosts stay in memory, the latest that were closed or recalled.
const MAX_RECALLED: usize = 256;
const MAX_WAITING_NEWS: usize = 64;
const ASKED_AT_ONCE: usize = 64;
/// One of them may be down, and must not hold up every host that joins.
const ELDERS_ASKED: usize = 4;
const ELDERS_HEARD: usize = 2;
const WAIT_FOR_ELDERS: Duration = Duration::from_secs(3);
const LONGEST_BETWEEN_LOOKS: Duration = Duration::from_secs(30);

pub(super) struct RegisterState {
    /// The oldest first.
    recalled: Mutex<VecDeque<Name>>,
    /// News is followed one at a time, so that a burst of joins costs few transfers.
    following: tokio::sync::Mutex<()>,
    waiting_news: Semaphore,
}

impl Default for RegisterState {
    fn default() -> Self {
        Self {
            recalled: Mutex::default(),
            following: Default::default(),
            waiting_news: Semaphore::new(MAX_WAITING_NEWS),
        }
    }
}

impl RegisterState {
    /// Gives `new` the register of `old`, unless its own is later, and keeps the closed hosts in memory for a while.
    pub(super) fn carry_over(&self, old: &SignedRoster, new: &mut SignedRoster) {
        if new.fleet.register_edition() < old.fleet.register_edition() {
            // It fails if its delegate has been revoked, and the fleet key has pinned another.
            let _ = new.set_register(old.encoded_register.clone());
        }
        let gone = old.fleet.hosts().filter(|host| new.fleet.node(&host.node.name).is_none());
        for host in Vec::from_iter(gone) {
            let is_just_closed = host.node.is_active();
            if is_just_closed || self.recalled.lock().contains(&host.node.name) {
                self.recall(host.pass.clone(), is_just_closed, new);
            }
        }
    }

    fn recall(&self, pass: Signed<Pass>, is_news: bool, roster: &mut SignedRoster) {
        let (fleet, mut recalled) = (Arc::make_mut(&mut roster.fleet), self.recalled.lock());
        if is_news {
            recalled.retain(|name| *name != pass.unchecked().name);
            recalled.push_back(pass.unchecked().name.clone());
        }
        fleet.recall(pass);
        let surplus = recalled.len().saturating_sub(MAX_RECALLED);
        recalled.drain(..surplus).for_each(|name| fleet.forget(&name));
    }
}

impl Net {
    /// Takes a register that was signed on this host, and tells the fleet. It is durable when this returns.
    pub fn announce_register(&self, encoded: Vec<u8>) -> Result<()> {
        let edition = self.adopt_register(encoded, true)?;
        self.publish(&Gossip::Register(edition));
        Ok(())
    }

    /// Puts a closed host into [`Net::roster`], by the word of the collectors and the elders, or else of any auditor.
    pub async fn recall_from_fleet(&self, name: &Name) {
        let Some(roster) = self.roster().filter(|it| it.fleet.node(name).is_none() && has_delegated(&it.fleet)) else {
            return;
        };
        // They come first, so that a collector with the delegate's key cannot change the keys that they know.
        self.recall_from_elders(name).await;
        let collectors = Vec::from_iter(roster.fleet.active_collectors().map(Peer::from));
        let auditors = Vec::from_iter(roster.fleet.active_nodes().filter(|it| it.role.audits()).map(Peer::from));
        for asked in [collectors.as_slice()].into_iter().chain(auditors.chunks(ASKED_AT_ONCE)) {
            let answers = join_all(asked.iter().map(|peer| self.ask_for_pass(*peer, name))).await;
            if let Some(latest) = answers.into_iter().flatten().max_by_key(|pass| pass.unchecked().id()) {
                return self.recall(latest).await;
            }
            if self.roster().is_some_and(|roster| roster.fleet.node(name).is_some()) {
                return;
            }
        }
    }

    /// The same by the word of the auditors that have been in the fleet for longest, and so have the most passes.
    pub async fn recall_from_elders(&self, name: &Name) {
        let Some(roster) = self.roster().filter(|it| it.fleet.node(name).is_none()) else { return };
        let mut elders = Vec::from_iter(roster.fleet.active_nodes().filter(|node| node.role.audits()));
        elders.sort_by_key(|node| node.generations.last().map(|keys| keys.enrolled));
        let ask = async |peer: Peer<'_>| self.try_to_ask_for_pass(peer, name).await.ok();
        let answers = FuturesUnordered::from_iter(elders.into_iter().take(ELDERS_ASKED).map(|node| ask(node.into())));
        let answers =
            answers.filter_map(std::future::ready).take(ELDERS_HEARD).take_until(tokio::time::sleep(WAIT_FOR_ELDERS));
        let passes = answers.collect::<Vec<_>>().await.into_iter().flatten().filter(|it| it.unchecked().is_ephemeral());
        if let Some(latest) = passes.max_by_key(|pass| pass.unchecked().id()) {
            self.recall(latest).await;
        }
    }

    /// Before a node's machine gets a request about `log`, which may be a closed host's.
    pub(crate) async fn recall_for_request(&self, log: &NodeId, sender: &PublicKey) {
        let is_needed = |fleet: &Fleet| {
            has_delegated(fleet)
                && fleet.generation(log).is_none()
                && matches!(fleet.member(&self.membership.me), Some(Member::Node(_)))
        };
        let Some(roster) = self.roster().filter(|roster| is_needed(&roster.fleet)) else { return };
        let mut pass = self.pass_of(log.name.clone()).await.filter(|pass| pass.unchecked().id() >= *log);
        if pass.is_none() && !matches!(roster.fleet.member(sender), Some(Member::Reader(_))) {
            pass = self.ask_for_pass(Peer { key: sender, addresses: &[] }, &log.name).await;
        }
        if let Some(pass) = pass.filter(|pass| pass.unchecked().is_ephemeral()) {
            self.recall(pass).await;
        }
    }

    /// From memory, or from this member's disk.
    pub(crate) async fn pass_of(&self, name: Name) -> Option<Signed<Pass>> {
        let roster = self.roster()?;
        if let Some(open) = roster.fleet.host(&name).filter(|host| host.node.is_active()) {
            return Some(open.pass.clone());
        }
        let passes = Passes::of(self.membership.roster_dir.as_ref()?);
        tokio::task::spawn_blocking(move || passes.find(&name, &roster.fleet)).await.ok()?.ok()?
    }

    /// From this member's disk.
    pub(crate) async fn hosts_enrolled_since(&self, since: Timestamp, first_group: u16) -> Result<HostPage> {
        let passes = Passes::of(self.membership.roster_dir.as_ref().context("this member keeps no passes")?);
        let list = move || {
            let mut page = HostPage { hosts: Vec::new(), next_group: None, time: custos_host::now() };
            for group in first_group..PASS_FILES {
                if page.hosts.len() >= HOSTS_PER_PAGE {
                    page.next_group = Some(group);
                    break;
                }
                let all = if passes.has_changed(group, since)? { passes.in_file(group)? } else { Vec::new() };
                let ephemeral = all.iter().map(Signed::unchecked).filter(|pass| pass.is_ephemeral());
                let dated = ephemeral.filter_map(|pass| Some((pass.id(), pass.generations.last()?.enrolled)));
                page.hosts.extend(dated.filter(|(_, enrolled)| *enrolled >= since));
            }
            Ok(page)
        };
        tokio::task::spawn_blocking(list).await?
    }

    /// Puts a pass on this member's disk, if it is one that keeps them.
    pub fn keep_pass(&self, pass: &Signed<Pass>) -> Result<()> {
        let _one_at_a_time = self.membership.adopting.lock();
        let fleet = &self.roster().context("there is no roster")?.fleet;
        self.membership.archive_dir(fleet).map_or(Ok(()), |dir| Passes::of(dir).keep(pass, fleet))
    }

    /// Says whether this member now has that very edition.
    pub(crate) async fn follow_register(&self, from: PublicKey, edition: Edition) -> bool {
        let state = &self.membership.register;
        let Ok(_place) = state.waiting_news.try_acquire() else { return false };
        let _one_at_a_time = state.following.lock().await;
        if self.register_edition() < edition {
            self.pull_register(Peer { key: &from, addresses: &[] }).await;
        }
        self.register_edition() == edition
    }

    /// Gossip may be lost, and a host that this member has not heard of cannot even connect.
    pub(crate) async fn keep_register_current(self) {
        let mut rosters = self.rosters();
        let mut has_asked_nodes = false;
        loop {
            let delegating = rosters.wait_for(|it| it.as_ref().is_some_and(|roster| has_delegated(&roster.fleet)));
            let Ok(Some(roster)) = delegating.await.map(|roster| roster.clone()) else { return };
            let is_collector = |key: &PublicKey| matches!(roster.fleet.member(key), Some(Member::Collector(_)));
            // A collector's folder may be from a backup.
            let asks_nodes = is_collector(&self.membership.me) && !std::mem::replace(&mut has_asked_nodes, true);
            let asked = asked_for_the_roster(&roster.fleet).filter(|it| asks_nodes || is_collector(&it.key));
            let asked = Vec::from_iter(asked.filter(|peer| peer.key != self.membership.me));
            join_all(asked.iter().map(|peer| self.pull_register(peer.into()))).await;
            tokio::time::sleep((roster.fleet.roster().parameters.period() * 3).min(LONGEST_BETWEEN_LOOKS)).await;
        }
    }

    /// Takes its register, if that is newer.
    pub async fn pull_register(&self, peer: Peer<'_>) {
        if !self.roster().is_some_and(|roster| has_delegated(&roster.fleet)) {
            return;
        }
        let request = Request::Register { known: self.register_edition() };
        let answer = self.ask::<ByteBuf>(peer, &request, MAX_REGISTER_BYTES + MAX_MESSAGE_BYTES, PULL_WAIT).await;
        let Some(encoded) = answer.ok().map(|(encoded, _)| encoded.into_vec()).filter(|it| !it.is_empty()) else {
            return;
        };
        let net = self.clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || net.adopt_register(encoded, false)).await {
            tracing::debug!("a member's register is not taken: {error:#}");
        }
    }

    fn register_edition(&self) -> Edition {
        self.roster().map(|roster| roster.fleet.register_edition()).unwrap_or_default()
    }

    async fn ask_for_pass(&self, peer: Peer<'_>, name: &Name) -> Option<Signed<Pass>> {
        self.try_to_ask_for_pass(peer, name).await.ok()?
    }

    async fn try_to_ask_for_pass(&self, peer: Peer<'_>, name: &Name) -> Result<Option<Signed<Pass>>> {
        let request = Request::Pass { name: name.clone() };
        let (pass, _) = self.ask::<Option<Signed<Pass>>>(peer, &request, MAX_MESSAGE_BYTES, PULL_WAIT).await?;
        let roster = self.roster().context("there is no roster")?;
        Ok(pass.filter(|pass| roster.fleet.verify_pass(pass).is_ok_and(|it| it.name == *name)))
    }

    fn contradicts_the_disk(&self, pass: &Signed<Pass>, fleet: &Fleet) -> bool {
        let passes = self.membership.archive_dir(fleet).map(|dir| Passes::of(dir));
        passes.is_some_and(|passes| passes.contradict(pass.unchecked(), fleet).unwrap_or_default())
    }

    /// `pass` is verified.
    async fn recall(&self, pass: Signed<Pass>) {
        let net = self.clone();
        let recall = move || {
            if net.roster().is_some_and(|roster| net.contradicts_the_disk(&pass, &roster.fleet)) {
                return tracing::warn!(
                    "the delegate has changed the keys of {}; its key may be stolen",
                    pass.unchecked().name
                );
            }
            if let Err(error) = net.keep_pass(&pass) {
                tracing::warn!("a host's pass is in use but not saved: {error:#}");
            }
            let _one_at_a_time = net.membership.adopting.lock();
            let Some(mut roster) = net.roster().map(Arc::unwrap_or_clone) else { return };
            net.membership.register.recall(pass, true, &mut roster);
            net.membership.current.send_replace(Some(Arc::new(roster)));
        };
        let _ = tokio::task::spawn_blocking(recall).await;
    }

    fn adopt_register(&self, encoded: Vec<u8>, must_save: bool) -> Result<Edition> {
        let _one_at_a_time = self.membership.adopting.lock();
        let current = self.roster().context("there is no roster")?;
        let mut next = SignedRoster::clone(&current);
        next.set_register(encoded)?;
        let edition = next.fleet.register_edition();
        ensure!(edition > current.fleet.register_edition(), "it is no later than the one here");
        let is_changed = |host: &Host| {
            current.fleet.host(&host.node.name).is_none() && self.contradicts_the_disk(&host.pass, &next.fleet)
        };
        let keeps_all_keys = next.fleet.continues_hosts_of(&current.fleet) && !next.fleet.hosts().any(is_changed);
        ensure!(keeps_all_keys, "its delegate has changed a host's keys");
        match self.save_register(&current.fleet, &next) {
            Err(error) if must_save => return Err(error),
            Err(error) => tracing::warn!("the new register is in use but not saved: {error:#}"),
            Ok(()) => {}
        }
        self.membership.register.carry_over(&current, &mut next);
        self.membership.current.send_replace(Some(Arc::new(next)));
        Ok(edition)
    }

    /// The passes come first, so that no host can be closed and leave none behind.
    fn save_register(&self, before: &Fleet, next: &SignedRoster) -> Result<()> {
        if let Some(passes) = self.membership.archive_dir(&next.fleet).map(|dir| Passes::of(dir)) {
            let mut news =
                next.fleet.hosts().filter(|it| before.host(&it.node.name).is_none_or(|old| old.pass != it.pass));
            news.try_for_each(|host| passes.keep(&host.pass, &next.fleet))?;
        }
        self.membership.roster_dir.iter().try_for_each(|dir| write_register(dir, next))
    }
}

fn has_delegated(fleet: &Fleet) -> bool {
    !fleet.roster().delegates.is_empty()
}
