//! A pass: the delegate's word for the keys of a host that is not in the roster, or for new keys of one that is.
//!
//! It stands by itself, so the log of a host that is long gone can be checked with the roster and this alone.

use alloc::format;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::encoding::Version;
use crate::enrolment::Enrolment;
use crate::roster::{Backend, Generation, MAX_ADDRESSES, Node, Role};
use crate::{Address, Digest, Error, Fleet, Member, Name, NodeId, PublicKey, Signed, Statement, Timestamp};

/// Of one name.
pub const MAX_PASS_GENERATIONS: usize = 256;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pass {
    pub fleet: Digest,
    /// Its signer's place among the roster's delegates.
    pub delegation: u32,
    pub name: Name,
    pub addresses: Vec<Address>,
    pub transport_key: PublicKey,
    pub site: Option<Name>,
    /// So many generations of this name are in the roster. An ephemeral host has none there.
    pub listed_generations: u32,
    /// Those that follow them.
    pub generations: Vec<PassedKeys>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PassedKeys {
    pub backend: Backend,
    pub identity_key: PublicKey,
    pub block_key: PublicKey,
    pub enrolled: Timestamp,
    /// How many seats the pool had then.
    pub seats: u32,
}

/// What a join token is for, if it is not for a new name in the roster.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Purpose {
    Ephemeral,
    Replace,
}

impl Statement for Pass {
    const TAG: &'static str = "custos/pass";
    type Version = Version<1>;
}

impl Pass {
    pub fn is_ephemeral(&self) -> bool {
        self.listed_generations == 0
    }

    /// The id of its latest generation.
    pub fn id(&self) -> NodeId {
        let generation = self.listed_generations.saturating_add(self.generations.len() as u32);
        NodeId { name: self.name.clone(), generation }
    }

    /// Whether it keeps all keys of `earlier`. A delegate that could change those could frame the host.
    pub fn continues(&self, earlier: &Self) -> bool {
        self.listed_generations > earlier.listed_generations
            || (self.listed_generations == earlier.listed_generations
                && self.generations.starts_with(&earlier.generations))
    }

    pub fn keys_of(&self, generation: u32) -> Option<&PassedKeys> {
        self.generations.get(generation.checked_sub(self.listed_generations)?.checked_sub(1)? as usize)
    }
}

impl PassedKeys {
    pub fn as_generation(&self) -> Generation {
        let Self { backend, identity_key, block_key, enrolled, .. } = *self;
        Generation { backend, identity_key, block_key, enrolled, attestation: None, closed: None }
    }
}

impl Fleet {
    /// The pass of a delegate that has been revoked still counts, or its hosts' logs would be lost with it.
    pub fn verify_pass<'a>(&self, pass: &'a Signed<Pass>) -> Result<&'a Pass, Error> {
        let delegate = self.roster().delegates.get(pass.unchecked().delegation as usize).ok_or_else(not_allowed)?;
        let pass = pass.verify_with(&delegate.key)?;
        self.node_of(pass).map(|_| pass)
    }

    /// The host as a node, if the pass keeps to its delegation. It checks no signature.
    pub(crate) fn node_of(&self, pass: &Pass) -> Result<Node, Error> {
        let scope = &self.roster().delegates.get(pass.delegation as usize).ok_or_else(not_allowed)?.scope;
        let listed = self.listed(&pass.name);
        let earlier = listed.map_or(&[][..], |node| &node.generations);
        let is_plain = |keys: &PassedKeys| keys.backend != Backend::Sgx && keys.enrolled <= scope.expires;
        let is_allowed = pass.fleet == *self.id()
            && scope.names.matches(&pass.name)
            && (!pass.is_ephemeral() || scope.roles.contains(&Role::Logger))
            && earlier.len() == pass.listed_generations as usize
            && earlier.iter().all(|generation| generation.backend != Backend::Sgx)
            && (1..=MAX_PASS_GENERATIONS).contains(&pass.generations.len())
            && pass.generations.iter().all(is_plain)
            && pass.addresses.len() <= MAX_ADDRESSES;
        let node = Node {
            name: pass.name.clone(),
            role: Role::Logger,
            revoked: listed.is_some_and(|node| !node.is_active()),
            addresses: pass.addresses.clone(),
            transport_key: pass.transport_key,
            parameters: listed.and_then(|node| node.parameters),
            generations: earlier
                .iter()
                .cloned()
                .chain(pass.generations.iter().map(PassedKeys::as_generation))
                .collect(),
        };
        is_allowed.then_some(node).ok_or_else(not_allowed)
    }

    /// Whether the roster has this name from the delegate.
    pub fn came_by_token(&self, name: &Name) -> bool {
        self.terms().is_some_and(|terms| terms.delegated.taken_over.contains(name))
            || self.joined().any(|node| node.name == *name)
    }

    /// The generation that a token for `purpose` would give this name. `earlier` is its last pass, if it has had one.
    pub fn next_generation(&self, name: &Name, earlier: Option<&Pass>, purpose: Purpose) -> Result<u32, Error> {
        let earlier = earlier.filter(|pass| self.node_of(pass).is_ok());
        let fault = match (purpose, self.listed(name)) {
            _ if earlier.is_some_and(|pass| pass.generations.len() == MAX_PASS_GENERATIONS) => {
                format!("{name} has had {MAX_PASS_GENERATIONS} generations; choose another --name")
            }
            (Purpose::Ephemeral, Some(_)) => format!("{name} is a node of the roster; choose another --name"),
            (Purpose::Ephemeral, None) if self.node(name).is_some_and(Node::is_active) => format!(
                "another host is still enrolled as {name}; choose another --name, or close that one with \
                 `custos-admin revoke {name}`"
            ),
            (Purpose::Replace, None) if earlier.is_none() => format!("there is no host {name} to replace"),
            (Purpose::Replace, Some(node)) if !node.is_active() || !self.came_by_token(name) => format!(
                "the fleet key has {} {name}, so only that can give it new keys: run `custos-node init --generation {}` \
                 without a token, and then `custos-admin enrol --recover`",
                if node.is_active() { "enrolled" } else { "revoked" },
                node.id().generation + 1
            ),
            (_, listed) => return Ok(earlier.map(Pass::id).or(listed.map(Node::id)).map_or(1, |id| id.generation + 1)),
        };
        Err(Error::Invalid(fault))
    }

    /// The pass for `request`. A host that comes again with its latest keys gets the one that it had.
    pub fn vet_pass(
        &self,
        request: &Signed<Enrolment>,
        earlier: Option<&Pass>,
        purpose: Purpose,
        site: Option<Name>,
        now: Timestamp,
    ) -> Result<Pass, Error> {
        let claimed = request.unchecked();
        let request = self.roster().verify_request(request, &claimed.identity_key, &claimed.fleet)?;
        let Enrolment { backend, identity_key, block_key, transport_key, .. } = *request;
        let (name, earlier) = (&request.node.name, earlier.filter(|pass| self.node_of(pass).is_ok()));
        let has_these_keys = |keys: &PassedKeys| (keys.identity_key, keys.block_key) == (identity_key, block_key);
        if let Some(same) = earlier.filter(|pass| pass.generations.last().is_some_and(has_these_keys)) {
            return Ok(same.clone());
        }
        let next = self.next_generation(name, earlier, purpose)?;
        if request.node.generation != next {
            return Err(Error::invalid(format!(
                "these keys are for generation {} of {name}, and the next is {next}; stop the daemon, run `custos-node \
                 recover --generation {next}`",
                request.node.generation
            )));
        }
        if backend == Backend::Sgx {
            return Err(Error::invalid("an sgx node needs `custos-admin enrol`"));
        }
        if self.member(&transport_key).is_some_and(|it| !matches!(it, Member::Node(node) if node.name == *name)) {
            return Err(Error::invalid("it has the same transport key as another member"));
        }
        let keys = PassedKeys { backend, identity_key, block_key, enrolled: now, seats: self.pool().seats };
        let pass = Pass {
            fleet: *self.id(),
            delegation: self.roster().delegates.len().saturating_sub(1) as u32,
            name: name.clone(),
            addresses: request.addresses.clone(),
            transport_key,
            site,
            listed_generations: self.listed(name).map_or(0, |node| node.id().generation),
            generations: earlier.into_iter().flat_map(|pass| pass.generations.clone()).chain([keys]).collect(),
        };
        self.node_of(&pass).map(|_| pass)
    }
}

fn not_allowed() -> Error {
    Error::invalid("the fleet's delegation does not allow that pass")
}
