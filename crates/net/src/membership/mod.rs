//! The current roster and its terms, and getting newer ones from whoever has them.

mod changes;
mod register;
pub(crate) mod stranger;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use custos_evidence::roster::MAX_ROSTER_BYTES;
use custos_evidence::terms::MAX_TERMS_BYTES;
use custos_evidence::{Fleet, Member, PublicKey, SignedRoster};
use custos_host::fleet::fleet_file::{FleetFile, write_roster};
use custos_host::fleet::replaced_terms;
use custos_protocol::retention::asked_for_the_roster;
use custos_protocol::wire::{Gossip, MAX_MESSAGE_BYTES, Request};
use parking_lot::Mutex;
use serde_bytes::ByteBuf;
use tokio::sync::watch;

use crate::{Net, Peer};

pub(crate) const PULL_WAIT: Duration = Duration::from_secs(5);
const CATCH_UP_WAIT: Duration = Duration::from_secs(2);
const MAX_PULLS: usize = 4;
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(3);
const LAST_RETRY_FOR_TERMS: Duration = Duration::from_secs(60);

pub type Rosters = watch::Receiver<Option<Arc<SignedRoster>>>;

pub(crate) struct Membership {
    me: PublicKey,
    fleet_file: FleetFile,
    roster_dir: Option<PathBuf>,
    current: watch::Sender<Option<Arc<SignedRoster>>>,
    adopting: Mutex<()>,
    pulling_from: Mutex<BTreeSet<PublicKey>>,
    /// The keys of join tokens. They may connect, and only ask to join.
    guests: Mutex<BTreeSet<PublicKey>>,
    is_contradicted: Mutex<bool>,
    is_keyring_split: Mutex<bool>,
    has_been_answered: Mutex<bool>,
    register: register::RegisterState,
}

impl Membership {
    pub(crate) fn new(
        me: PublicKey,
        fleet_file: FleetFile,
        roster: Option<SignedRoster>,
        roster_dir: Option<PathBuf>,
    ) -> Self {
        let current = watch::Sender::new(roster.map(Arc::new));
        let (adopting, pulling_from, guests, is_contradicted, is_keyring_split, has_been_answered) = Default::default();
        Self {
            me,
            fleet_file,
            roster_dir,
            current,
            adopting,
            pulling_from,
            guests,
            is_contradicted,
            is_keyring_split,
            has_been_answered,
            register: Default::default(),
        }
    }

    pub(crate) fn is_member(&self, key: &PublicKey) -> bool {
        self.current.borrow().as_ref().is_some_and(|roster| roster.fleet.member(key).is_some())
    }

    pub(crate) fn is_enrolled(&self) -> bool {
        self.is_member(&self.me)
    }

    /// Until it is enrolled a node cannot tell who is a member, so it lets anyone in, and only asks for the roster.
    pub(crate) fn admits(&self, key: &PublicKey) -> bool {
        self.is_member(key) || !self.is_enrolled() || self.is_guest(key)
    }

    /// A collector reaches a node that cannot be dialled only over the connection that the node has made.
    pub(crate) fn involves_a_collector(&self, peer: &PublicKey) -> bool {
        let is_collector = |fleet: &Fleet, key| matches!(fleet.member(key), Some(Member::Collector(_)));
        let current = self.current.borrow();
        current
            .as_ref()
            .is_some_and(|roster| is_collector(&roster.fleet, &self.me) || is_collector(&roster.fleet, peer))
    }

    /// Where it keeps passes and the records of changes. Loggers and readers keep none.
    fn archive_dir(&self, fleet: &Fleet) -> Option<&PathBuf> {
        let keeps_them = |me: Member<'_>| match me {
            Member::Node(node) => node.role.audits(),
            Member::Collector(_) => true,
            Member::Reader(_) => false,
        };
        self.roster_dir.as_ref().filter(|_| fleet.member(&self.me).is_some_and(keeps_them))
    }

    pub(crate) fn is_guest(&self, key: &PublicKey) -> bool {
        self.guests.lock().contains(key)
    }
}

impl Net {
    pub fn roster(&self) -> Option<Arc<SignedRoster>> {
        self.membership.current.borrow().clone()
    }

    /// Whether the roster lists this member's transport key.
    pub fn is_enrolled(&self) -> bool {
        self.membership.is_enrolled()
    }

    /// Lets these keys connect to ask to join, and shuts out those that were let in before.
    pub fn set_guests(&self, guests: BTreeSet<PublicKey>) {
        let earlier = std::mem::replace(&mut *self.membership.guests.lock(), guests);
        for gone in earlier.into_iter().filter(|key| !self.membership.admits(key)) {
            let _ = self.commands.send(crate::Command::HangUp(gone));
        }
    }

    /// Whether a member has shown a roster in which other hosts have joined than in this one.
    pub fn is_roster_contradicted(&self) -> bool {
        *self.membership.is_contradicted.lock()
    }

    /// Whether a member has shown terms whose keyring cannot be joined with this one.
    pub fn is_keyring_split(&self) -> bool {
        *self.membership.is_keyring_split.lock()
    }

    /// Whether any member has shown its roster.
    pub fn has_been_answered(&self) -> bool {
        *self.membership.has_been_answered.lock()
    }

    pub fn rosters(&self) -> Rosters {
        self.membership.current.subscribe()
    }

    /// Takes a roster that was signed on this host, and tells the fleet.
    pub fn announce(&self, roster: SignedRoster) {
        let revision = roster.fleet.revision();
        if self.adopt(roster, None) {
            self.publish(&Gossip::Roster { revision });
        }
    }

    /// Asks the collectors and a few nodes whether they have a newer roster, and gives the newest. With no roster at
    /// all, it asks the contacts in the fleet file.
    pub async fn catch_up(&self) -> Option<Arc<SignedRoster>> {
        let Some(known) = self.roster() else {
            futures::future::join_all(self.membership.fleet_file.contacts.iter().map(|it| self.pull(it.into()))).await;
            return self.roster();
        };
        let asked: Vec<_> = asked_for_the_roster(&known.fleet).collect();
        let pulls = asked.iter().map(|peer| self.pull(peer.into()));
        let _ = tokio::time::timeout(CATCH_UP_WAIT, futures::future::join_all(pulls)).await;
        self.roster()
    }

    pub(crate) fn roster_revision(&self) -> (u64, u64) {
        self.roster().map_or((0, 0), |roster| roster.fleet.revision())
    }

    pub(crate) fn pull_in_background(&self, from: PublicKey, revision: (u64, u64)) {
        if revision > self.roster_revision() {
            let net = self.clone();
            tokio::spawn(async move { net.pull_if_newer(from, revision).await });
        }
    }

    /// Asks over the connection that is already there.
    pub(crate) async fn pull_if_newer(&self, from: PublicKey, revision: (u64, u64)) {
        let begins = |pulling: &mut BTreeSet<PublicKey>| pulling.len() < MAX_PULLS && pulling.insert(from);
        if revision > self.roster_revision() && begins(&mut self.membership.pulling_from.lock()) {
            if let Err(error) = self.pull(Peer { key: &from, addresses: &[] }).await {
                tracing::debug!("no roster from a peer that claims a newer one: {error:#}");
            }
            self.membership.pulling_from.lock().remove(&from);
        }
    }

    /// Asks the fleet file's contacts until a roster lists this member.
    pub(crate) async fn seek_roster(self) {
        let (mut retry, mut has_explained) = (FIRST_RETRY, false);
        while !self.membership.is_enrolled() {
            for contact in &self.membership.fleet_file.contacts {
                if let Err(error) = self.pull(contact.into()).await
                    && retry == LAST_RETRY
                    && !std::mem::replace(&mut has_explained, true)
                {
                    tracing::warn!(
                        "no roster yet from {}: {error:#}. Is the collector running, and has `custos-admin enrol` been \
                         given this folder's enrol.json? A node logs meanwhile",
                        contact.address
                    );
                }
            }
            tokio::time::sleep(retry).await;
            retry = LAST_RETRY.min(retry * 3 / 2);
        }
    }

    /// A member of release 0.1 passes on a roster without its terms, so they may have to come from another.
    pub(crate) async fn seek_terms(self) {
        let mut rosters = self.rosters();
        let mut retry = FIRST_RETRY;
        loop {
            let lacking = rosters.borrow_and_update().clone().filter(|roster| !roster.fleet.has_its_own_terms());
            let is_settled = match lacking {
                Some(roster) => self.ask_around_for_terms(&roster).await,
                None => true,
            };
            retry = if is_settled { FIRST_RETRY } else { LAST_RETRY_FOR_TERMS.min(retry * 2) };
            tokio::select! {
                changed = rosters.changed() => if changed.is_err() { return },
                () = tokio::time::sleep(retry), if !is_settled => {}
            }
        }
    }

    /// Says whether to leave it at that. Nodes ask only the collectors, or a fleet without terms would flood a few nodes.
    async fn ask_around_for_terms(&self, roster: &SignedRoster) -> bool {
        let fleet = &roster.fleet;
        let is_collector = |key: &PublicKey| matches!(fleet.member(key), Some(Member::Collector(_)));
        let me = &self.membership.me;
        let asked =
            asked_for_the_roster(fleet).filter(|it| it.key != *me && (is_collector(me) || is_collector(&it.key)));
        let pulls = asked.map(|peer| async move {
            let terms = self.ask_for_terms((&peer).into()).await?;
            let (net, roster) = (self.clone(), roster.clone());
            anyhow::Ok(tokio::task::spawn_blocking(move || net.adopt_pulled(roster, terms)).await?)
        });
        let has_an_answer = futures::future::join_all(pulls).await.iter().any(Result::is_ok);
        has_an_answer && fleet.terms().is_none() && !is_collector(me)
    }

    /// Asks for its roster, terms and register, and takes them if they are newer.
    pub async fn pull(&self, peer: Peer<'_>) -> anyhow::Result<()> {
        // The terms come first. If a host joins between the two answers, they then still fit the roster.
        let terms = match self.ask_for_terms(peer).await {
            Err(error @ (crate::Error::Unreachable(_) | crate::Error::Timeout)) => return Err(error.into()),
            terms => terms.unwrap_or_default(),
        };
        let encoded = self.ask_for_roster(peer).await?;
        *self.membership.has_been_answered.lock() = true;
        let is_known =
            |known: Arc<SignedRoster>| known.encoded == encoded && (terms.is_empty() || known.encoded_terms == terms);
        if !self.roster().is_some_and(is_known) {
            let net = self.clone();
            let adopt = move || {
                SignedRoster::open(encoded, &net.membership.fleet_file.id()).map(|it| net.adopt_pulled(it, terms))
            };
            tokio::task::spawn_blocking(adopt).await??;
        }
        self.pull_register(peer).await;
        Ok(())
    }

    pub(crate) async fn ask_for_roster(&self, peer: Peer<'_>) -> Result<Vec<u8>, crate::Error> {
        let limit = MAX_ROSTER_BYTES + MAX_MESSAGE_BYTES;
        Ok(self.ask::<ByteBuf>(peer, &Request::Roster, limit, PULL_WAIT).await?.0.into_vec())
    }

    async fn ask_for_terms(&self, peer: Peer<'_>) -> Result<Vec<u8>, crate::Error> {
        let limit = MAX_TERMS_BYTES + MAX_MESSAGE_BYTES;
        Ok(self.ask::<ByteBuf>(peer, &Request::Terms, limit, PULL_WAIT).await?.0.into_vec())
    }

    /// From a peer, only the terms of that roster's version count. A key that has been replaced could sign older ones.
    fn adopt_pulled(&self, mut roster: SignedRoster, terms: Vec<u8>) {
        let mut with_them = roster.clone();
        if with_them.set_terms(terms).is_ok() {
            self.look_for_a_split(&with_them);
            if with_them.fleet.has_terms_of_its_version() {
                roster = with_them;
            }
        }
        self.adopt(roster, self.membership.roster_dir.as_ref());
    }

    fn look_for_a_split(&self, shown: &SignedRoster) {
        if self.roster().is_some_and(|current| shown.fleet.is_split_from(&current.fleet))
            && !std::mem::replace(&mut *self.membership.is_keyring_split.lock(), true)
        {
            tracing::warn!(
                "the fleet key has signed two keyrings, from a restored folder or for a thief, and each member keeps to \
                 the one that it saw first. `custos-admin rotate-key` brings them together again"
            );
        }
    }

    fn adopt(&self, mut roster: SignedRoster, keep_in: Option<&PathBuf>) -> bool {
        let _one_at_a_time = self.membership.adopting.lock();
        let has_better_terms = |current: &Arc<SignedRoster>| {
            current.fleet.terms_revision() > roster.fleet.terms_revision()
                || roster.fleet.drops_epochs_of(&current.fleet)
        };
        if let Some(current) = self.roster().filter(has_better_terms) {
            // They stay in force until later ones are known.
            let _ = roster.set_terms(current.encoded_terms.clone());
        }
        *self.membership.is_contradicted.lock() |=
            self.roster().is_some_and(|current| roster.fleet.contradicts(&current.fleet));
        if self.roster().is_some_and(|current| !roster.fleet.supersedes(&current.fleet)) {
            return false;
        }
        if let Some(current) = self.roster() {
            self.membership.register.carry_over(&current, &mut roster);
        }
        let save = |dir: &PathBuf| {
            if let Some(outgoing) = self.roster().filter(|current| !roster.fleet.has_epochs_of(&current.fleet)) {
                replaced_terms::keep(dir, &outgoing)?;
            }
            write_roster(dir, &roster)
        };
        if let Some(Err(error)) = keep_in.map(save) {
            tracing::warn!("the new roster is in use but not saved: {error:#}");
        }
        tracing::debug!("using roster version {}", roster.fleet.roster().version);
        self.membership.current.send_replace(Some(Arc::new(roster)));
        true
    }
}
