//! A roster whose signature has been checked, and the questions that everyone asks of it.

use alloc::collections::BTreeMap;
use alloc::sync::Arc;
use alloc::vec::Vec;

use crate::encoding::{decode_prefix, decode_versioned};
use crate::key_list::KeyList;
use crate::membership::roster_file::{self, RosterFile};
use crate::placement::terms_file::CheckedTerms;
use crate::register::Hosts;
use crate::roster::{Generation, MAX_ROSTER_BYTES, Node, Parameters, Party, Roster, Succession};
use crate::terms::{Newcomer, Terms};
use crate::{Digest, Error, Name, NodeId, PublicKey, Signed, Statement};

type RosterVersion = <Roster as Statement>::Version;

/// More than a roster can hold.
const JOINS_PER_VERSION: u64 = 1 << 20;

#[derive(Debug, Clone)]
pub struct Fleet {
    id: Digest,
    /// Shared, like the terms, since a fleet is copied whenever a host with a pass comes or goes.
    roster: Arc<Roster>,
    node_by_transport_key: Arc<BTreeMap<PublicKey, usize>>,
    active_auditors: usize,
    active_loggers: usize,
    pub(crate) seats_taken: usize,
    /// The nodes that only the delegate has signed for, in the order in which they joined.
    joined: Vec<Name>,
    /// A fleet that was made by release 0.1 has none, until its administrator sets some.
    pub(crate) terms: Option<Arc<CheckedTerms>>,
    /// Each takes the place of any node that the roster has under its name.
    pub(crate) hosts: Hosts,
    pub(crate) auditors_by_site: BTreeMap<Option<Name>, usize>,
}

/// A verified roster and its terms, with the bytes that they came from, which is what others need to verify them.
#[derive(Debug, Clone)]
pub struct SignedRoster {
    pub fleet: Arc<Fleet>,
    pub encoded: Vec<u8>,
    /// Empty if no terms are known.
    pub encoded_terms: Vec<u8>,
    /// Empty if no register is known.
    pub encoded_register: Vec<u8>,
}

impl SignedRoster {
    pub fn open(encoded: Vec<u8>, fleet_id: &Digest) -> Result<Self, Error> {
        let fleet = Arc::new(Fleet::open(&encoded, fleet_id)?);
        Ok(Self { fleet, encoded, encoded_terms: Vec::new(), encoded_register: Vec::new() })
    }

    /// For whoever does not know the fleet's id. It may be any fleet's.
    pub fn open_any(encoded: Vec<u8>) -> Result<Self, Error> {
        let ((_, first_key), _) = decode_prefix::<(RosterVersion, PublicKey)>(RosterFile::parse(&encoded)?.base)?;
        Self::open(encoded, &first_key.fleet_id())
    }

    /// If it fails, nothing has changed.
    pub fn set_terms(&mut self, encoded: Vec<u8>) -> Result<(), Error> {
        Arc::make_mut(&mut self.fleet).set_terms(&encoded)?;
        self.encoded_terms = encoded;
        Ok(())
    }

    /// Call it after [`SignedRoster::set_terms`]. If it fails, nothing has changed.
    pub fn set_register(&mut self, encoded: Vec<u8>) -> Result<(), Error> {
        Arc::make_mut(&mut self.fleet).set_register(&encoded)?;
        self.encoded_register = encoded;
        Ok(())
    }

    /// What a bundle or a proof of this node's log carries, for [`Fleet::open_as_evidence`].
    pub fn evidence_for(&self, name: &Name) -> Vec<u8> {
        self.fleet
            .host(name)
            .map_or_else(|| self.encoded.clone(), |host| roster_file::with_pass(&self.encoded, &host.pass))
    }
}

/// Who is at the other end of a connection.
#[derive(Debug, Clone, Copy)]
pub enum Member<'a> {
    Node(&'a Node),
    Collector(&'a Party),
    Reader(&'a Party),
}

impl Fleet {
    /// Opens an encoded, signed roster of the fleet `id`.
    pub fn open(encoded: &[u8], id: &Digest) -> Result<Self, Error> {
        if encoded.len() > MAX_ROSTER_BYTES {
            return Err(Error::TooLarge(MAX_ROSTER_BYTES));
        }
        let RosterFile { base: encoded, key_list, addendum } = RosterFile::parse(encoded)?;
        // Decoding can take thirty times the input's size, so the signature comes first. Its key is at the front.
        decode_versioned::<RosterVersion>(encoded.get(..1).unwrap_or_default())?;
        let ((_, first_key, successions), _) = decode_prefix::<(RosterVersion, PublicKey, Vec<Succession>)>(encoded)?;
        let key = signing_key(first_key, &successions, id)?;
        let mut roster: Roster = Signed::open(encoded, &key)?;
        if key_list.is_some_and(|list| list.verify_with(&key) != Ok(&KeyList::of(&roster))) {
            return Err(Error::invalid("its key list is not the one that the fleet key signed"));
        }
        let joined = if addendum.is_empty() { Vec::new() } else { roster.append(encoded, addendum)? };
        roster.check()?;
        Ok(Self::assemble(*id, roster, joined))
    }

    /// As [`Fleet::open`], for a roster that may come with one host's pass.
    pub fn open_as_evidence(encoded: &[u8], id: &Digest) -> Result<Self, Error> {
        let (encoded, pass) = roster_file::split_off_pass(encoded)?;
        let mut fleet = Self::open(encoded, id)?;
        if let Some(pass) = pass {
            fleet.verify_pass(&pass)?;
            fleet.recall(pass);
        }
        Ok(fleet)
    }

    pub(crate) fn assemble(id: Digest, roster: Roster, joined: Vec<Name>) -> Self {
        let active = roster.nodes.iter().enumerate().filter(|(_, node)| node.is_active());
        let mut fleet = Self {
            id,
            node_by_transport_key: Arc::new(active.map(|(index, node)| (node.transport_key, index)).collect()),
            active_auditors: 0,
            active_loggers: 0,
            seats_taken: 0,
            joined,
            roster: Arc::new(roster),
            terms: None,
            hosts: Hosts::default(),
            auditors_by_site: BTreeMap::new(),
        };
        fleet.count_members();
        fleet
    }

    pub(crate) fn count_members(&mut self) {
        self.active_auditors = self.active_nodes().filter(|node| node.role.audits()).count();
        self.active_loggers = self.active_nodes().filter(|node| node.role.logs()).count();
        self.seats_taken = self.active_nodes().filter(|node| self.has_seat(&node.name)).count();
        self.auditors_by_site = self.count_auditors_by_site();
    }

    /// Verifies encoded terms, which are for this roster or an earlier one.
    pub fn set_terms(&mut self, encoded: &[u8]) -> Result<(), Error> {
        self.terms = Some(Arc::new(CheckedTerms::open(encoded, self)?));
        self.count_members();
        Ok(())
    }

    pub fn terms(&self) -> Option<&Terms> {
        self.terms.as_ref().map(|checked| &checked.terms)
    }

    /// The reader that has to archive a block before it may expire, if any.
    pub fn archiver(&self) -> Option<&Name> {
        self.terms()?.archiver.as_ref()
    }

    pub fn terms_revision(&self) -> Option<(u64, u64)> {
        self.terms().map(|terms| terms.revision)
    }

    /// Whether the terms are those that were signed with this very roster.
    pub fn has_its_own_terms(&self) -> bool {
        self.terms_revision() == Some(self.revision())
    }

    /// The hosts that the delegate has added to the terms.
    pub fn newcomers(&self) -> &[Newcomer] {
        self.terms.as_ref().map_or(&[], |checked| &checked.newcomers)
    }

    /// The id of the fleet that a roster file says it is for.
    pub fn claimed_id(encoded: &[u8]) -> Result<Digest, Error> {
        decode_prefix::<(RosterVersion, PublicKey)>(RosterFile::parse(roster_file::split_off_pass(encoded)?.0)?.base)
            .map(|((_, key), _)| key.fleet_id())
    }

    pub fn id(&self) -> &Digest {
        &self.id
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    /// Orders rosters: by changes of the key, then by version, then by nodes that have joined. So a replaced key
    /// cannot outbid its successor, nor a delegate the fleet key.
    pub fn revision(&self) -> (u64, u64) {
        let (successions, version) = self.revision_before_joins();
        (successions, version.saturating_add(self.joined.len() as u64))
    }

    pub(crate) fn revision_before_joins(&self) -> (u64, u64) {
        (self.roster.successions.len() as u64, self.roster.version.saturating_mul(JOINS_PER_VERSION))
    }

    /// A replaced key could sign a longer chain of successors, and a delegate a longer list with other keys in it. So
    /// what is known of either must be kept.
    pub fn supersedes(&self, older: &Self) -> bool {
        (self.revision(), self.terms_revision()) > (older.revision(), older.terms_revision())
            && self.roster.successions.starts_with(&older.roster.successions)
            && !self.contradicts(older)
    }

    /// Whether the delegate has signed two lists of hosts under one version, which an honest one never does.
    pub fn contradicts(&self, other: &Self) -> bool {
        let has_same_base = (self.revision().0, self.roster.version) == (other.revision().0, other.roster.version);
        let has_other_hosts = self.joined().zip(other.joined()).any(|(ours, theirs)| ours != theirs);
        let has_other_terms = self.has_terms_of_its_version()
            && other.has_terms_of_its_version()
            && self.newcomers().iter().zip(other.newcomers()).any(|(ours, theirs)| ours != theirs);
        has_same_base && (has_other_hosts || has_other_terms)
    }

    /// They may lack the hosts that have joined last.
    pub fn has_terms_of_its_version(&self) -> bool {
        self.terms_revision() >= Some(self.revision_before_joins())
    }

    /// The nodes that the delegate has enrolled since the fleet key last signed.
    pub fn joined(&self) -> impl Iterator<Item = &Node> {
        self.joined.iter().filter_map(|name| self.listed(name))
    }

    /// Whether only the delegate has signed for some of this node's keys.
    pub fn is_by_delegate(&self, name: &Name) -> bool {
        self.joined.contains(name) || self.host(name).is_some()
    }

    /// As its pass has it, or else as the roster does.
    pub fn node(&self, name: &Name) -> Option<&Node> {
        self.host(name).map(|host| &host.node).or_else(|| self.listed(name))
    }

    /// As the roster has it.
    pub fn listed(&self, name: &Name) -> Option<&Node> {
        let index = self.roster.nodes.binary_search_by(|node| node.name.cmp(name)).ok()?;
        self.roster.nodes.get(index)
    }

    /// The node, if it is active and `id` is its latest generation.
    pub fn active(&self, id: &NodeId) -> Option<&Node> {
        self.node(&id.name).filter(|node| node.is_active() && node.generations.len() == id.generation as usize)
    }

    /// Whether a reader would ask this node for copies.
    pub fn is_active_holder(&self, id: &NodeId) -> bool {
        self.active(id).is_some_and(|node| node.role.audits())
    }

    /// Those of the roster, and then the hosts with a pass that are in memory.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        let listed = self.roster.nodes.iter().filter(|node| self.host(&node.name).is_none());
        listed.chain(self.hosts().map(|host| &host.node))
    }

    pub fn active_nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes().filter(|node| node.is_active())
    }

    pub fn auditor_count(&self) -> usize {
        self.active_auditors
    }

    pub fn active_collectors(&self) -> impl Iterator<Item = &Party> {
        self.roster.collectors.iter().filter(|party| !party.revoked)
    }

    pub fn generation(&self, id: &NodeId) -> Option<&Generation> {
        self.node(&id.name)?.generations.get((id.generation as usize).checked_sub(1)?)
    }

    pub fn member(&self, transport_key: &PublicKey) -> Option<Member<'_>> {
        let matches = |party: &&Party| !party.revoked && party.key == *transport_key;
        let node = self.node_by_transport_key.get(transport_key).and_then(|&index| self.roster.nodes.get(index));
        let host = || self.node(self.hosts.by_transport_key.get(transport_key)?).filter(|node| node.is_active());
        node.filter(|node| self.host(&node.name).is_none())
            .map(Member::Node)
            .or_else(|| self.roster.collectors.iter().find(matches).map(Member::Collector))
            .or_else(|| self.roster.readers.iter().find(matches).map(Member::Reader))
            .or_else(|| host().map(Member::Node))
    }

    /// A node's own T and w rule its rounds. Its µ and r rule audits of it.
    pub fn parameters(&self, name: &Name) -> Parameters {
        self.node(name).and_then(|node| node.parameters).unwrap_or(self.roster.parameters)
    }

    /// The active nodes that may audit `target`, by name.
    pub fn auditors_of<'a>(&'a self, target: &Name) -> impl Iterator<Item = &'a Name> + use<'a> {
        let target = target.clone();
        self.active_nodes().filter(move |node| node.role.audits() && node.name != target).map(|node| &node.name)
    }

    /// Whether `holder` has a role in which it gets blocks of `origin`, or had one before it was revoked.
    pub fn can_hold(&self, holder: &Name, origin: &Name) -> bool {
        holder != origin && self.listed(holder).is_some_and(|node| node.role.audits())
    }

    /// The active nodes that `auditor` may audit, by name.
    pub fn targets_of<'a>(&'a self, auditor: &Name) -> impl Iterator<Item = &'a Name> + use<'a> {
        let auditor = auditor.clone();
        self.active_nodes().filter(move |node| node.role.logs() && node.name != auditor).map(|node| &node.name)
    }

    pub fn target_count(&self, auditor: &Name) -> usize {
        self.active_loggers - usize::from(self.node(auditor).is_some_and(|node| node.is_active() && node.role.logs()))
    }

    /// The copies that `origin`'s blocks need: r, or fewer in a fleet with fewer auditors that can hold them.
    pub fn replicas_for(&self, origin: &Name) -> usize {
        let is_auditor = self.node(origin).is_some_and(|node| node.is_active() && node.role.audits());
        let holders = self.active_auditors.saturating_sub(usize::from(is_auditor) + self.auditors_unfit_for(origin));
        (self.parameters(origin).replicas as usize).min(holders)
    }

    pub(crate) fn generation_in(&self, fleet: &Digest, id: &NodeId) -> Result<&Generation, Error> {
        if *fleet != self.id {
            return Err(Error::OtherFleet);
        }
        self.generation(id).ok_or_else(|| Error::UnknownNode(id.clone()))
    }
}

/// The key that the first has handed on to.
pub(crate) fn signing_key(first: PublicKey, successions: &[Succession], id: &Digest) -> Result<PublicKey, Error> {
    let start = Some(first).filter(|key| key.fleet_id() == *id).ok_or(Error::OtherFleet)?;
    successions.iter().try_fold(start, |key, succession| {
        let next = succession.verify_with(&key)?;
        (next.fleet == *id).then_some(next.key).ok_or(Error::OtherFleet)
    })
}
