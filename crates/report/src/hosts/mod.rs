//! The hosts that have a pass, as they come and go.
//!
//! Once an ephemeral host is closed and repair has nothing to do for it, all that the report knows of it is **retired** to a
//! file. It is **woken** from there when a note or a reader names it, and when a **tour** of the files finds that it needs copies.

mod closing;
mod retiring;
mod tour;

use std::collections::BTreeMap;
use std::time::Duration;

use custos_evidence::pass::Pass;
use custos_evidence::{Error, Fleet, Name, NodeId, Signed};
use serde::{Deserialize, Serialize};

pub(crate) use self::closing::Lack;
pub use self::closing::Parting;
pub use self::retiring::{Retired, RetiredHosts};
pub(crate) use self::retiring::{pack, unpack};
pub(crate) use self::tour::Tour;
use crate::{Now, Report};

/// Of the hosts that notes name between two polls. The notes come again.
const MAX_WANTED: usize = 512;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Hosts {
    awake: BTreeMap<Name, Awake>,
    has_retired_any: bool,
    /// To be woken, each with a node that may have its pass.
    #[serde(skip)]
    wanted: BTreeMap<Name, Option<NodeId>>,
    #[serde(skip)]
    pub(crate) tour: Tour,
}

#[derive(Serialize, Deserialize)]
struct Awake {
    pass: Signed<Pass>,
    /// Until its file has been looked for, nothing is taken in about its logs.
    is_read: bool,
    /// The last closed generation that has had its alert, or needed none.
    judged: u32,
    /// Since it was last closed or woken.
    #[serde(skip)]
    waiting_since: Option<Duration>,
    /// Its file is being written. Any news of it calls the retirement off.
    #[serde(skip)]
    is_retiring: bool,
}

/// What [`Report::poll_hosts`] asks for.
pub(crate) enum HostTask {
    /// Have the delegate take these out of the register.
    Close(Vec<(NodeId, Parting)>),
    /// Find its pass and read its file, and tell [`Report::handle_waking`].
    Wake { name: Name, may_have_pass: Option<NodeId> },
    /// Write these files, and tell [`Report::handle_retirement`].
    Retire(Vec<(Name, Vec<u8>)>),
    /// Run it, and tell [`Report::handle_tour`].
    Tour(Box<tour::Leg>),
}

impl Hosts {
    pub(crate) fn want(&mut self, name: &Name, may_have_pass: Option<&NodeId>) {
        if self.wanted.len() < MAX_WANTED {
            self.wanted.entry(name.clone()).or_insert_with(|| may_have_pass.cloned());
        }
    }

    /// Call it before anything is noted of a log.
    pub(crate) fn admit_news_of(&mut self, log: &NodeId, fleet: &Fleet) -> Result<(), Error> {
        match self.awake.get_mut(&log.name) {
            Some(awake) if awake.is_read => awake.is_retiring = false,
            _ if fleet.listed(&log.name).is_some() => {}
            _ => return Err(Error::UnknownNode(log.clone())),
        }
        Ok(())
    }
}

impl Awake {
    fn new(signed: Signed<Pass>, is_open: bool) -> Self {
        let pass = signed.unchecked();
        // Of a closed host that is new here, whoever saw it close has judged it. Its file says so too.
        let unjudged = if pass.is_ephemeral() { u32::from(is_open) } else { 2 };
        let (is_read, judged) = (!pass.is_ephemeral(), pass.id().generation.saturating_sub(unjudged));
        Self { pass: signed, is_read, judged, waiting_since: None, is_retiring: false }
    }
}

impl Report {
    /// Notes the hosts of the register. `fleet` then gets each closed host that the report has in memory.
    pub(crate) fn follow_register(&mut self, fleet: &mut Fleet) {
        let Hosts { awake, wanted, .. } = &mut self.ledger.hosts;
        for host in fleet.hosts().filter(|host| host.node.is_active()) {
            let known = awake.entry(host.node.name.clone()).or_insert_with(|| Awake::new(host.pass.clone(), true));
            if known.pass != host.pass {
                known.pass = host.pass.clone();
            }
            known.judged = known.judged.min(host.node.id().generation - 1);
            known.is_retiring = false;
        }
        // A host that has replaced a node of the roster is never closed, only taken over by the fleet key.
        awake.retain(|name, host| host.pass.unchecked().is_ephemeral() || fleet.host(name).is_some());
        for (name, host) in awake {
            if fleet.host(name).is_none() {
                fleet.recall(host.pass.clone());
            }
            if !host.is_read {
                wanted.entry(name.clone()).or_default();
            }
        }
    }

    pub(crate) fn has_hosts(&self) -> bool {
        !self.ledger.hosts.awake.is_empty()
    }

    /// Whether it is a host with a pass, and all that is known of it is in memory.
    pub fn is_awake(&self, name: &Name) -> bool {
        self.ledger.hosts.awake.get(name).is_some_and(|host| host.is_read)
    }

    /// How many closed hosts are still in memory.
    pub fn closed_hosts_in_memory(&self, fleet: &Fleet) -> usize {
        let is_closed = |name: &&Name| fleet.node(name).is_some_and(|node| !node.is_active());
        self.ledger.hosts.awake.keys().filter(is_closed).count()
    }

    /// Call it after each [`Report::poll`].
    pub(crate) fn poll_hosts(&mut self, is_delegate: bool, fleet: &Fleet, now: Now) -> Vec<HostTask> {
        let mut tasks = self.take_wanted_hosts();
        if self.has_hosts() {
            let partings = if is_delegate { self.partings(fleet, now.monotonic) } else { Vec::new() };
            tasks.extend((!partings.is_empty()).then_some(HostTask::Close(partings)));
            let files = self.review_closed_hosts(fleet, now);
            tasks.extend((!files.is_empty()).then_some(HostTask::Retire(files)));
        }
        tasks.extend(self.next_leg(fleet, now.monotonic).map(HostTask::Tour));
        tasks
    }

    pub(crate) fn take_wanted_hosts(&mut self) -> Vec<HostTask> {
        let wanted = std::mem::take(&mut self.ledger.hosts.wanted).into_iter().filter(|(name, _)| !self.is_awake(name));
        wanted.map(|(name, may_have_pass)| HostTask::Wake { name, may_have_pass }).collect()
    }
}
