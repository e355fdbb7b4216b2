//! The fleet key's signature on a tree of all nodes' keys, so that a proof can show a few without the whole roster.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::encoding::{Version, encode};
use crate::membership::roster_file::RosterFile;
use crate::merkle::{Tree, inclusion_path, leaf_hash, root_from_path};
use crate::roster::{Generation, Node, Parameters, Role, Roster, Succession};
use crate::{Digest, Error, Fleet, Name, PublicKey, Signed, Statement, Timestamp};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyList {
    pub fleet: Digest,
    pub roster_version: u64,
    pub nodes: u64,
    pub root: Digest,
}

impl Statement for KeyList {
    const TAG: &'static str = "custos/key-list";
    type Version = Version<1>;
}

impl KeyList {
    pub(crate) fn of(roster: &Roster) -> Self {
        let tree: Tree = roster.nodes.iter().map(|node| leaf(&node.name, &node.generations)).collect();
        Self {
            fleet: roster.first_key.fleet_id(),
            roster_version: roster.version,
            nodes: tree.size(),
            root: tree.root(),
        }
    }
}

/// What leads from a fleet's id to the keys of some of its nodes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Keys {
    /// For a roster without a key list, or a node that only the delegate has signed.
    Roster(#[serde(with = "serde_bytes")] Vec<u8>),
    Listed {
        first_key: PublicKey,
        successions: Vec<Succession>,
        list: Signed<KeyList>,
        nodes: Vec<ListedNode>,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedNode {
    name: Name,
    generations: Vec<Generation>,
    index: u64,
    path: Vec<Digest>,
}

impl Keys {
    /// `roster_file` is what `fleet` was opened from.
    pub fn select(fleet: &Fleet, roster_file: &[u8], names: &[&Name]) -> Result<Self, Error> {
        let Roster { first_key, successions, nodes, .. } = fleet.roster();
        let joined: alloc::collections::BTreeSet<_> = fleet.joined().map(|node| &node.name).collect();
        let Some(list) =
            RosterFile::parse(roster_file)?.key_list.filter(|_| !names.iter().any(|it| joined.contains(it)))
        else {
            return Ok(Self::Roster(roster_file.into()));
        };
        let listed: Vec<_> = nodes.iter().filter(|node| !joined.contains(&node.name)).collect();
        let leaves: Vec<_> = listed.iter().map(|node| leaf(&node.name, &node.generations)).collect();
        let chosen = listed.iter().enumerate().filter(|(_, node)| names.contains(&&node.name));
        let nodes = chosen.filter_map(|(index, Node { name, generations, .. })| {
            let path = inclusion_path(&leaves, index)?;
            Some(ListedNode { name: name.clone(), generations: generations.clone(), index: index as u64, path })
        });
        Ok(Self::Listed { first_key: *first_key, successions: successions.clone(), list, nodes: nodes.collect() })
    }

    /// A fleet that is good for checking these nodes' signatures, and may know nothing else.
    pub fn open(&self, id: &Digest) -> Result<Fleet, Error> {
        let (first_key, successions, list, nodes) = match self {
            Self::Roster(file) => return Fleet::open_as_evidence(file, id),
            Self::Listed { first_key, successions, list, nodes } => (first_key, successions, list, nodes),
        };
        let list = list.verify_with(&crate::membership::fleet::signing_key(*first_key, successions, id)?)?;
        let is_listed = |node: &ListedNode| {
            root_from_path(leaf(&node.name, &node.generations), node.index, list.nodes, &node.path) == Some(list.root)
        };
        if list.fleet != *id || !nodes.iter().all(is_listed) || !nodes.is_sorted_by(|one, other| one.name < other.name)
        {
            return Err(Error::invalid("a key in it is not one that the fleet key has listed"));
        }
        let mut roster = Roster::new(*first_key, Parameters::default(), Timestamp(0));
        roster.nodes.extend(nodes.iter().map(|ListedNode { name, generations, .. }| Node {
            name: name.clone(),
            role: Role::Peer,
            revoked: false,
            addresses: Vec::new(),
            transport_key: *first_key,
            parameters: None,
            generations: generations.clone(),
        }));
        Ok(Fleet::assemble(*id, roster, Vec::new()))
    }
}

fn leaf(name: &Name, generations: &[Generation]) -> Digest {
    leaf_hash(&encode(&(name, generations)))
}
