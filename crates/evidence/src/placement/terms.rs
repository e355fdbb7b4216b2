//! The terms: how blocks are placed, where each node stands, who can be drawn, who can read, and what has to be logged.
//!
//! They are a statement beside the roster, because members of release 0.1 refuse a roster with anything new in it.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::delegation::NamePattern;
use crate::encoding::Version;
use crate::keyring::Keyring;
use crate::roster::{Node, Role, Roster};
use crate::{Digest, Error, Name, NodeId, Statement};

pub const MAX_TERMS_BYTES: usize = 4 << 20;
pub const MAX_REQUIRED_SOURCES: usize = 1024;
pub const MAX_MIN_SITES: u32 = 32;
pub const DEFAULT_MIN_SITES: u32 = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Placement {
    /// A block's holders are drawn before it is written, and are secret until it is committed.
    Lot,
    /// The first r auditors to come are its holders, as in the paper.
    FirstCome,
}

impl Placement {
    pub fn name(self) -> &'static str {
        match self {
            Self::Lot => "lot",
            Self::FirstCome => "first-come",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    pub fleet: Digest,
    /// Of the roster that they were signed with. They stay in force until terms for a later one are known.
    pub revision: (u64, u64),
    /// For nodes that are enrolled from now on.
    pub placement: Placement,
    /// The administrator has asked for that placement, so a node that cannot follow it is refused.
    pub is_chosen: bool,
    /// How many sites a block's holders are to span, where the fleet has so many.
    pub min_sites: u32,
    /// The nodes that are not listed count as one more site.
    pub sites: BTreeMap<Name, Name>,
    /// The logs that draw lots. All others are first-come.
    pub lots: BTreeMap<NodeId, Beginning>,
    /// Seats are only ever added, so every earlier pool is a beginning of this list.
    pub seats: Vec<Seat>,
    pub encryption: Encryption,
    pub delegated: Delegated,
    pub required_sources: Vec<RequiredSource>,
    /// If set, holders let only those blocks expire that this reader has archived.
    pub archiver: Option<Name>,
    /// Each version of the roster from this one on has a record, unless release 0.1 signed it.
    pub recorded_since: Option<u64>,
}

/// What the fleet key knows of the delegate's work.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delegated {
    /// The nodes of the roster that came with a token. The delegate may replace only those.
    pub taken_over: BTreeSet<Name>,
    /// The digest of the register when these terms were signed. That one counts even if its delegate no longer does.
    pub register: Option<Digest>,
}

/// A collector alerts if one of these nodes lacks the source.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequiredSource {
    pub source: Name,
    pub nodes: NamePattern,
    /// It also alerts if the source has had no record for this long.
    pub silent_for_ms: Option<u64>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Encryption {
    /// Nodes encrypt to the keyring's current epoch.
    pub is_on: bool,
    /// The administrator has asked for that, so a node that cannot follow is refused.
    pub is_chosen: bool,
    /// The nodes that were made by release 0.1, and let in while it was on.
    pub plain_nodes: BTreeSet<Name>,
    /// It stays when encryption is switched off.
    pub keyring: Keyring,
}

impl Encryption {
    pub fn check_admission(&self, can_encrypt: bool) -> Result<(), Error> {
        if self.is_on && self.is_chosen && !can_encrypt {
            return Err(Error::invalid(
                "the fleet encrypts its blocks, which this node's release cannot; upgrade it, and make it anew",
            ));
        }
        Ok(())
    }

    /// Notes a node that is being enrolled. It fails if such a node may not be.
    pub fn admit(&mut self, node: &Name, can_encrypt: bool) -> Result<(), Error> {
        self.check_admission(can_encrypt)?;
        if self.is_on && !can_encrypt {
            self.plain_nodes.insert(node.clone());
        } else {
            self.plain_nodes.remove(node);
        }
        Ok(())
    }
}

/// Where a log's lots begin.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Beginning {
    pub block: u64,
    /// How many seats there were then. It is the pool of a lot that was opened before the node knew of them.
    pub seats: u32,
}

/// A place in the draw. Nobody else ever gets it, not even a later host of the same name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    pub name: Name,
    pub is_vacant: bool,
}

/// A host that joins with a token.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Newcomer {
    pub name: Name,
    /// As in the roster, which may drop the host later. Its seat has to stay, or those behind it would move.
    pub role: Role,
    pub site: Option<Name>,
    /// A release that can, can encrypt too.
    pub draws_lots: bool,
}

impl Statement for Terms {
    const TAG: &'static str = "custos/terms";
    type Version = Version<1>;
}

impl Terms {
    /// With nobody in them.
    pub fn new(fleet: Digest, placement: Placement) -> Self {
        Self {
            fleet,
            revision: (0, 0),
            placement,
            is_chosen: false,
            min_sites: DEFAULT_MIN_SITES,
            sites: BTreeMap::new(),
            lots: BTreeMap::new(),
            seats: Vec::new(),
            encryption: Encryption::default(),
            delegated: Delegated::default(),
            required_sources: Vec::new(),
            archiver: None,
            recorded_since: None,
        }
    }

    /// Has each of these logs draw lots from that block on, and seats their nodes.
    pub fn begin_lots(&mut self, logs: BTreeMap<NodeId, u64>, roster: &Roster) {
        let new: Vec<_> = logs.into_iter().filter(|(log, _)| !self.lots.contains_key(log)).collect();
        // The pool is known only once they are seated, and they are seated only once they are listed.
        self.lots.extend(new.iter().map(|(log, block)| (log.clone(), Beginning { block: *block, seats: 0 })));
        self.follow(roster);
        let seats = self.seats.len() as u32;
        self.lots.extend(new.into_iter().map(|(log, block)| (log, Beginning { block, seats })));
    }

    /// Gives a seat to each active auditing node that draws lots, and vacates all others.
    pub fn follow(&mut self, roster: &Roster) {
        let is_listed = |name: &Name| roster.nodes.binary_search_by(|node| node.name.cmp(name)).is_ok();
        self.sites.retain(|name, _| is_listed(name));
        self.encryption.plain_nodes.retain(is_listed);
        self.delegated.taken_over.retain(is_listed);
        self.lots.retain(|log, _| is_listed(&log.name));
        let is_drawn = |node: &&Node| node.is_active() && node.role.audits() && self.lots.contains_key(&node.id());
        let mut unseated: BTreeSet<&Name> = roster.nodes.iter().filter(is_drawn).map(|node| &node.name).collect();
        for seat in self.seats.iter_mut().filter(|seat| !seat.is_vacant) {
            seat.is_vacant = !unseated.remove(&seat.name);
        }
        self.seats.extend(unseated.into_iter().map(|name| Seat { name: name.clone(), is_vacant: false }));
    }

    /// Whether a node that can or cannot draw lots is to draw them. It fails if such a node may not be enrolled.
    pub fn placement_for(&self, can_draw_lots: bool) -> Result<Placement, Error> {
        match (self.placement, can_draw_lots) {
            (Placement::Lot, true) => Ok(Placement::Lot),
            (Placement::Lot, false) if self.is_chosen => Err(Error::invalid(
                "the fleet places its blocks by lot, which this node's release cannot; upgrade it, and make it anew",
            )),
            _ => Ok(Placement::FirstCome),
        }
    }

    /// All that a delegate may do.
    pub(crate) fn add(&mut self, newcomer: &Newcomer) -> Result<(), Error> {
        let id = NodeId { name: newcomer.name.clone(), generation: 1 };
        if self.lots.contains_key(&id) || self.sites.contains_key(&id.name) {
            return Err(Error::invalid(format!("{id} is in the terms already")));
        }
        self.sites.extend(newcomer.site.clone().map(|site| (id.name.clone(), site)));
        if self.placement_for(newcomer.draws_lots)? == Placement::Lot {
            self.seats.extend(newcomer.role.audits().then(|| Seat { name: id.name.clone(), is_vacant: false }));
            self.lots.insert(id, Beginning { block: 1, seats: self.seats.len() as u32 });
        }
        self.encryption.admit(&newcomer.name, newcomer.draws_lots)?;
        self.revision.1 += 1;
        Ok(())
    }

    pub fn check(&self) -> Result<(), Error> {
        if !(1..=MAX_MIN_SITES).contains(&self.min_sites) {
            return Err(Error::invalid(format!("the least number of sites must be between 1 and {MAX_MIN_SITES}")));
        }
        if self.required_sources.len() > MAX_REQUIRED_SOURCES {
            return Err(Error::invalid(format!(
                "at most {MAX_REQUIRED_SOURCES} sources can be required; use patterns"
            )));
        }
        let mut seated = BTreeSet::new();
        let is_seated_once = self.seats.iter().all(|seat| seat.is_vacant || seated.insert(&seat.name));
        let is_possible = |beginning: &Beginning| beginning.block > 0 && beginning.seats as usize <= self.seats.len();
        if !is_seated_once || !self.lots.values().all(is_possible) {
            return Err(Error::invalid("its seats or the beginnings of its lots are not possible"));
        }
        if self.encryption.is_on && self.encryption.keyring.current().is_none() {
            return Err(Error::invalid("it asks for encryption, and has no epoch"));
        }
        self.encryption.keyring.check()
    }
}
