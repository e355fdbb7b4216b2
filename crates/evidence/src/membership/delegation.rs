//! Enrolment while the fleet key is offline: a delegate appends new nodes to the roster that the fleet key signed.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;
use core::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::encoding::{Version, encode};
use crate::enrolment::{Admission, Enrolment};
use crate::membership::roster_file::RosterFile;
use crate::roster::{Backend, Node, Role, Roster};
use crate::{Digest, Error, Fleet, Name, PublicKey, SecretKey, Signed, Statement, Timestamp};

/// A collector that may enrol nodes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delegate {
    pub name: Name,
    pub key: PublicKey,
    pub revoked: bool,
    pub scope: Scope,
}

/// Whom a delegate or a join token may enrol, and until when.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope {
    pub names: NamePattern,
    pub roles: Vec<Role>,
    pub expires: Timestamp,
}

impl Scope {
    pub fn check(&self, name: &Name, role: Role, now: Timestamp) -> Result<(), Error> {
        let fault = if now > self.expires {
            "it has expired".into()
        } else if !self.names.matches(name) {
            format!("it is for names like {}, and not for {name}", self.names)
        } else if !self.roles.contains(&role) {
            format!("it is not for the role {}", role.name())
        } else {
            return Ok(());
        };
        Err(Error::Invalid(fault))
    }
}

/// A name in which `*` stands for any run of characters.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct NamePattern(String);

impl NamePattern {
    pub fn matches(&self, name: &Name) -> bool {
        self.matches_text(name.as_str())
    }

    /// The name, if it has no `*`.
    pub fn as_name(&self) -> Option<Name> {
        self.0.parse().ok()
    }

    /// Whether every name that `other` matches, this matches too.
    pub fn covers(&self, other: &Self) -> bool {
        self.matches_text(&other.0)
    }

    fn matches_text(&self, text: &str) -> bool {
        let mut parts = self.0.split('*');
        let Some(rest) = parts.next().and_then(|first| text.strip_prefix(first)) else { return false };
        let Some(last) = parts.next_back() else { return rest.is_empty() };
        let after = |rest: &'_ str, part: &str| rest.find(part).map(|at| at + part.len());
        parts.try_fold(rest, |rest, part| rest.get(after(rest, part)?..)).is_some_and(|rest| rest.ends_with(last))
    }
}

impl FromStr for NamePattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let cure = "a pattern is a node's name with * for any run of characters, such as 'web-*'";
        text.replace('*', "x").parse::<Name>().map_err(|_| Error::invalid(cure))?;
        Ok(Self(text.trim().to_ascii_lowercase()))
    }
}

impl From<Name> for NamePattern {
    fn from(name: Name) -> Self {
        Self(name.as_str().into())
    }
}

impl TryFrom<String> for NamePattern {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// The nodes that have joined since the fleet key last signed, oldest first.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Addendum {
    /// The hash of the signed roster that it follows.
    pub base: Digest,
    pub nodes: Vec<Node>,
}

impl Statement for Addendum {
    const TAG: &'static str = "custos/addendum";
    type Version = Version<1>;
}

impl Addendum {
    /// Gives `roster_file` with an addendum of these nodes, in the place of any that it had.
    pub fn sign_onto(roster_file: &[u8], nodes: Vec<Node>, key: &SecretKey) -> Result<Vec<u8>, Error> {
        let file = RosterFile::parse(roster_file)?;
        let addendum = encode(&Signed::new(Self { base: Self::base_digest(file.base), nodes }, key));
        Ok(RosterFile { addendum: &addendum, ..file }.encode())
    }

    fn base_digest(base: &[u8]) -> Digest {
        Digest::tagged("custos/base-roster", base)
    }
}

impl Roster {
    /// There is one at a time, so that two hosts cannot each sign another next roster.
    pub fn delegate(&self) -> Option<&Delegate> {
        let is_collector = |key| self.collectors.iter().any(|party| party.key == key && !party.revoked);
        self.delegates.last().filter(|delegate| !delegate.revoked && is_collector(delegate.key))
    }

    /// Verifies an encoded addendum to `base`, adds its nodes, and gives their names in its order.
    pub(crate) fn append(&mut self, base: &[u8], addendum: &[u8]) -> Result<Vec<Name>, Error> {
        let Delegate { key, scope, .. } = self.delegate().ok_or_else(no_delegate)?;
        let Addendum { base: follows, nodes } = Signed::open(addendum, key)?;
        let is_allowed = |node: &Node| match node.generations.as_slice() {
            [only] if only.backend != Backend::Sgx => {
                node.is_active()
                    && node.parameters.is_none()
                    && scope.check(&node.name, node.role, only.enrolled).is_ok()
            }
            _ => false,
        };
        if follows != Addendum::base_digest(base) || nodes.is_empty() || !nodes.iter().all(is_allowed) {
            return Err(Error::invalid("its delegate has done what it may not"));
        }
        let names = nodes.iter().map(|node| node.name.clone()).collect();
        self.nodes.extend(nodes);
        self.nodes.sort_unstable_by(|one, other| one.name.cmp(&other.name));
        Ok(names)
    }
}

impl Fleet {
    /// The node that `request` describes, if the delegate may enrol it, or `None` if it is enrolled already.
    pub fn vet_join(&self, request: &Signed<Enrolment>, now: Timestamp) -> Result<Option<Node>, Error> {
        let Enrolment { node, role, .. } = request.unchecked();
        // Only the one node is copied, since a whole fleet may join at once.
        let mut trial = Roster::new(self.roster().first_key, self.roster().parameters, now);
        trial.nodes.extend(self.listed(&node.name).cloned());
        let is_rebuilt =
            |known: &Node| known.generations.iter().all(|it| it.identity_key != request.unchecked().identity_key);
        if trial.nodes.first().is_some_and(|known| known.is_active() && is_rebuilt(known))
            && self.came_by_token(&node.name)
        {
            return Err(Error::invalid(format!(
                "{name} is already enrolled with other keys; to replace it, empty this folder and use a token from \
                 `custos-admin token --replace {name}`",
                name = node.name
            )));
        }
        let needs_administrator = |what| Error::invalid(format!("{what} needs `custos-admin enrol`"));
        if node.generation != 1 {
            return Err(needs_administrator("a later generation"));
        }
        if trial.admit(request, now, |_| Err(needs_administrator("an sgx node")))? == Admission::AlreadyThere {
            return Ok(None);
        }
        let checked = self.roster().delegate().ok_or_else(no_delegate)?.scope.check(&node.name, *role, now);
        checked.map_err(|error| Error::invalid(format!("the fleet's delegation does not hold: {error}")))?;
        Ok(trial.nodes.pop())
    }

    /// `encoded` is what this fleet was opened from. The result has yet to be checked by opening it.
    pub fn with_joined(&self, encoded: &[u8], new: Vec<Node>, key: &SecretKey) -> Result<Vec<u8>, Error> {
        Addendum::sign_onto(encoded, self.joined().cloned().chain(new).collect(), key)
    }
}

fn no_delegate() -> Error {
    Error::invalid("the roster has no delegate; `custos-admin delegate` names one")
}
