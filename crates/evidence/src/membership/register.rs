//! The register: the passes of the hosts that are in the fleet now. The delegate closes a host by leaving it out.
//!
//! So it grows with the fleet, and not with history. Whoever has to do with a closed host's log **recalls** its pass.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::encoding::{Version, decode_prefix, encode};
use crate::pass::Pass;
use crate::roster::Node;
use crate::{Digest, Error, Fleet, Name, PublicKey, SecretKey, Signed, Statement};

pub const MAX_REGISTER_BYTES: usize = 4 << 20;
pub const MAX_OPEN_HOSTS: usize = 10_000;

/// Orders registers. A later delegate's come after all of an earlier one's, so a thief cannot outbid it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Edition {
    /// Its signer's place among the roster's delegates.
    pub delegation: u32,
    pub serial: u64,
}

#[derive(Serialize, Deserialize)]
struct Register {
    fleet: Digest,
    edition: Edition,
    passes: Vec<Signed<Pass>>,
}

impl Statement for Register {
    const TAG: &'static str = "custos/register";
    type Version = Version<1>;
}

/// The hosts with a pass that one member has in memory.
#[derive(Debug, Clone, Default)]
pub(crate) struct Hosts {
    edition: Edition,
    pub(crate) by_name: BTreeMap<Name, Host>,
    /// Of the open ones.
    pub(crate) by_transport_key: BTreeMap<PublicKey, Name>,
}

#[derive(Debug, Clone)]
pub struct Host {
    pub pass: Signed<Pass>,
    /// A logger. Once it is closed it counts as revoked, with no last block pinned.
    pub node: Node,
}

/// What the terms pin, so that the register outlasts its delegate.
pub fn register_digest(encoded: &[u8]) -> Digest {
    Digest::tagged("custos/signed-register", encoded)
}

impl Fleet {
    /// The hosts of this register take the place of all that were known. If it fails, nothing has changed.
    pub fn set_register(&mut self, encoded: &[u8]) -> Result<(), Error> {
        if encoded.len() > MAX_REGISTER_BYTES {
            return Err(Error::TooLarge(MAX_REGISTER_BYTES));
        }
        let ((_, fleet, edition), _) = decode_prefix::<(Version<1>, Digest, Edition)>(encoded)?;
        let key_of = |delegation: u32| self.roster().delegates.get(delegation as usize).map(|delegate| delegate.key);
        let is_pinned = || self.terms().is_some_and(|terms| terms.delegated.register == Some(register_digest(encoded)));
        let may_sign = |key: &PublicKey| self.roster().delegate().is_some_and(|it| it.key == *key) || is_pinned();
        let key = key_of(edition.delegation).filter(|key| fleet == *self.id() && may_sign(key));
        let key = key.ok_or_else(|| Error::invalid("it is not signed by this fleet's delegate"))?;
        let Register { passes, .. } = Signed::open(encoded, &key)?;

        let mut hosts = Hosts { edition, ..Hosts::default() };
        // A pass that does not fit is left out. The fleet key may have taken its host over, or this roster be older.
        for signed in passes.into_iter().take(MAX_OPEN_HOSTS) {
            let pass = signed.unchecked();
            let is_signed = key_of(pass.delegation) == Some(key) || self.verify_pass(&signed).is_ok();
            let is_the_delegates = pass.is_ephemeral() || self.came_by_token(&pass.name);
            let Some(node) = self.node_of(pass).ok().filter(|_| is_signed && is_the_delegates) else { continue };
            hosts.by_transport_key.extend(node.is_active().then(|| (node.transport_key, node.name.clone())));
            hosts.by_name.insert(node.name.clone(), Host { pass: signed, node });
        }
        self.hosts = hosts;
        self.count_members();
        Ok(())
    }

    /// The next register, with these passes. `floor` keeps a delegate that has lost its last one from falling behind it.
    pub fn sign_register(&self, passes: Vec<Signed<Pass>>, floor: u64, key: &SecretKey) -> Vec<u8> {
        let delegation = self.roster().delegates.len().saturating_sub(1) as u32;
        let last = Some(self.hosts.edition).filter(|last| last.delegation == delegation).unwrap_or_default();
        let edition = Edition { delegation, serial: last.serial.saturating_add(1).max(floor) };
        encode(&Signed::new(Register { fleet: *self.id(), edition, passes }, key))
    }

    /// Lets the log of a closed host be checked. `pass` has been through [`Fleet::verify_pass`].
    pub fn recall(&mut self, pass: Signed<Pass>) {
        let is_news = |known: &Host| {
            let is_later =
                pass.unchecked().id() > known.node.id() && pass.unchecked().continues(known.pass.unchecked());
            !known.node.is_active() && is_later
        };
        let node = self.node_of(pass.unchecked()).ok().filter(|node| self.host(&node.name).is_none_or(is_news));
        if let Some(node) = node {
            self.hosts.by_name.insert(node.name.clone(), Host { pass, node: Node { revoked: true, ..node } });
        }
    }

    /// Takes a closed host out of memory.
    pub fn forget(&mut self, name: &Name) {
        if self.host(name).is_some_and(|host| host.pass.unchecked().is_ephemeral() && !host.node.is_active()) {
            self.hosts.by_name.remove(name);
        }
    }

    /// The default while no register is known.
    pub fn register_edition(&self) -> Edition {
        self.hosts.edition
    }

    pub fn host(&self, name: &Name) -> Option<&Host> {
        self.hosts.by_name.get(name)
    }

    /// The open ones, and those that have been recalled.
    pub fn hosts(&self) -> impl Iterator<Item = &Host> {
        self.hosts.by_name.values()
    }

    pub fn is_ephemeral(&self, name: &Name) -> bool {
        self.host(name).is_some_and(|host| host.pass.unchecked().is_ephemeral())
    }

    /// Whether every host that both know has kept its keys.
    pub fn continues_hosts_of(&self, older: &Self) -> bool {
        let continues = |old: &Host| {
            self.host(&old.node.name).is_none_or(|new| new.pass.unchecked().continues(old.pass.unchecked()))
        };
        older.hosts().all(continues)
    }
}
