//! The roster: who belongs to the fleet, with which keys, under which parameters.
//!
//! Nothing is ever removed from it, only revoked or closed, so the newest roster holds the whole history of keys.

use alloc::collections::BTreeSet;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use serde::{Deserialize, Serialize};

use crate::delegation::Delegate;
use crate::encoding::Version;
use crate::header::BlockId;
use crate::retention::Retention;
use crate::{Address, Digest, Error, Name, NodeId, PublicKey, Signed, Statement, Timestamp};

pub const MAX_ROSTER_BYTES: usize = 8 << 20;
pub const MAX_NODES: usize = 20_000;
pub const MAX_ADDRESSES: usize = 8;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    /// The fleet's first key. Its hash is the fleet's id.
    pub first_key: PublicKey,
    /// The keys that replaced it, in order. The last one signs the roster.
    pub successions: Vec<Succession>,
    pub version: u64,
    pub issued: Timestamp,
    pub parameters: Parameters,
    pub retention: Retention,
    pub enclave_policy: EnclavePolicy,
    /// Sorted by name.
    pub nodes: Vec<Node>,
    pub collectors: Vec<Party>,
    pub readers: Vec<Party>,
    pub delegates: Vec<Delegate>,
}

impl Roster {
    /// The first version of a fleet's roster, with nobody in it.
    pub fn new(first_key: PublicKey, parameters: Parameters, issued: Timestamp) -> Self {
        Self {
            first_key,
            successions: Vec::new(),
            version: 1,
            issued,
            parameters,
            retention: Retention::default(),
            enclave_policy: EnclavePolicy::default(),
            nodes: Vec::new(),
            collectors: Vec::new(),
            readers: Vec::new(),
            delegates: Vec::new(),
        }
    }

    /// The key that has to sign it.
    pub fn signing_key(&self) -> PublicKey {
        self.successions.last().map_or(self.first_key, |succession| succession.unchecked().key)
    }

    /// Every key that the fleet has had, the first one first.
    pub fn fleet_keys(&self) -> impl Iterator<Item = PublicKey> {
        [self.first_key].into_iter().chain(self.successions.iter().map(|next| next.unchecked().key))
    }

    pub fn node_mut(&mut self, name: &Name) -> Result<&mut Node, Error> {
        let found = self.nodes.iter_mut().find(|node| node.name == *name);
        found.ok_or_else(|| Error::invalid(format!("the roster has no node {name}; `custos-admin report` lists them")))
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.parameters.check()?;
        if self.nodes.len() > MAX_NODES {
            return Err(Error::invalid(format!("a roster holds at most {MAX_NODES} nodes")));
        }
        if !self.nodes.is_sorted_by(|a, b| a.name < b.name) {
            return Err(Error::invalid("its nodes are not sorted by name, or a name is used twice"));
        }
        let mut keys = BTreeSet::new();
        let parties = self.collectors.iter().chain(&self.readers).map(|party| (&party.name, &party.key));
        for (name, key) in self.nodes.iter().map(|node| (&node.name, &node.transport_key)).chain(parties) {
            if !keys.insert(key) {
                return Err(Error::invalid(format!("{name} has the same transport key as another member")));
            }
        }
        self.nodes.iter().try_for_each(Node::check)
    }
}

impl Statement for Roster {
    const TAG: &'static str = "custos/roster";
    type Version = Version<1>;
}

/// A change of the fleet key, signed by the key that it replaces. The new key countersigns by signing the roster.
pub type Succession = Signed<NextKey>;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NextKey {
    pub fleet: Digest,
    pub key: PublicKey,
}

impl Statement for NextKey {
    const TAG: &'static str = "custos/next-key";
    type Version = Version<1>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parameters {
    /// T: the time between an auditor's rounds.
    pub period_ms: u64,
    /// w: the peers challenged in a round.
    pub fanout: u32,
    /// µ: the wait for a signed response.
    pub timeout_ms: u64,
    /// r: the copies wanted of each block.
    pub replicas: u32,
    /// How long a node may stay away after a signed shutdown before it is reported.
    pub shutdown_grace_ms: u64,
}

impl Default for Parameters {
    fn default() -> Self {
        Self { period_ms: 10_000, fanout: 4, timeout_ms: 3_000, replicas: 3, shutdown_grace_ms: 600_000 }
    }
}

impl Parameters {
    pub const MAX_FANOUT: u32 = 64;
    pub const MAX_REPLICAS: u32 = 32;
    const DAY_MS: u64 = 86_400_000;

    pub fn period(&self) -> Duration {
        Duration::from_millis(self.period_ms)
    }

    pub fn timeout(&self) -> Duration {
        Duration::from_millis(self.timeout_ms)
    }

    pub fn shutdown_grace(&self) -> Duration {
        Duration::from_millis(self.shutdown_grace_ms)
    }

    pub fn check(&self) -> Result<(), Error> {
        let fault = if !(100..=Self::DAY_MS).contains(&self.period_ms) {
            "the period (T) must be between 100ms and 24h".into()
        } else if self.timeout_ms < 10 {
            "the timeout (µ) must be at least 10ms".into()
        } else if self.timeout_ms >= self.period_ms {
            format!(
                "the timeout (µ = {:?}) must be shorter than the period (T = {:?}), so that one round ends before the \
                 next begins; lower the timeout or raise the period",
                self.timeout(),
                self.period()
            )
        } else if !(1..=Self::MAX_FANOUT).contains(&self.fanout) {
            format!("the fanout (w) must be between 1 and {}", Self::MAX_FANOUT)
        } else if !(1..=Self::MAX_REPLICAS).contains(&self.replicas) {
            format!("the number of replicas (r) must be between 1 and {}", Self::MAX_REPLICAS)
        } else if self.shutdown_grace_ms > 7 * Self::DAY_MS {
            "the shutdown grace must be at most 7 days".into()
        } else {
            return Ok(());
        };
        Err(Error::Invalid(fault))
    }
}

/// Which SGX enclaves may enrol. By default none may.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EnclavePolicy {
    pub measurements: Vec<Digest>,
    /// These allow any enclave that they sign as `product`, from `min_security_version` on.
    pub signers: Vec<Digest>,
    pub product: u16,
    pub min_security_version: u16,
    /// Intel's names for how current a platform's firmware is.
    pub tcb_states: Vec<String>,
}

impl Default for EnclavePolicy {
    fn default() -> Self {
        let tcb_states = alloc::vec!["UpToDate".into()];
        Self { measurements: Vec::new(), signers: Vec::new(), product: 1, min_security_version: 1, tcb_states }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub name: Name,
    pub role: Role,
    pub revoked: bool,
    pub addresses: Vec<Address>,
    pub transport_key: PublicKey,
    /// Replaces the fleet's parameters for this node.
    pub parameters: Option<Parameters>,
    /// Generation 1 first. All but the last are closed.
    pub generations: Vec<Generation>,
}

impl Node {
    /// The id of its latest generation.
    pub fn id(&self) -> NodeId {
        NodeId { name: self.name.clone(), generation: self.generations.len() as u32 }
    }

    /// Whether it takes part in audits today.
    pub fn is_active(&self) -> bool {
        !self.revoked && self.generations.last().is_some_and(|latest| latest.closed.is_none())
    }

    fn check(&self) -> Result<(), Error> {
        let earlier_are_closed =
            self.generations.split_last().is_some_and(|(_, earlier)| earlier.iter().all(|old| old.closed.is_some()));
        if !earlier_are_closed {
            return Err(Error::invalid(format!("{} needs a key generation, with all earlier ones closed", self.name)));
        }
        if self.generations.iter().any(|it| (it.backend == Backend::Sgx) != it.attestation.is_some()) {
            return Err(Error::invalid(format!(
                "{} must have an attestation if and only if it runs on sgx",
                self.name
            )));
        }
        if self.addresses.len() > MAX_ADDRESSES {
            return Err(Error::invalid(format!("{} has more than {MAX_ADDRESSES} addresses", self.name)));
        }
        self.parameters.as_ref().map_or(Ok(()), Parameters::check)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generation {
    pub backend: Backend,
    pub identity_key: PublicKey,
    pub block_key: PublicKey,
    pub enrolled: Timestamp,
    /// The digest of its quote and collateral. The `sgx` back end has one, and no other does.
    pub attestation: Option<Digest>,
    /// The last header accepted from this generation, so that a stolen key adds no block. Number 0 accepts none.
    pub closed: Option<BlockId>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// Logs and audits: decentralized auditing.
    Peer,
    /// Logs, and holds nobody's replicas.
    Logger,
    /// Challenges every logging node in every period: centralized auditing.
    Auditor,
}

impl Role {
    pub fn logs(self) -> bool {
        self != Self::Auditor
    }

    pub fn audits(self) -> bool {
        self != Self::Logger
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Peer => "peer",
            Self::Logger => "logger",
            Self::Auditor => "auditor",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Backend {
    Software,
    /// A production enclave on SGX hardware, proven by a quote.
    Sgx,
    /// An enclave that root can read with a debugger.
    SgxDebug,
    /// Intel's simulation mode, which protects nothing.
    SgxSimulation,
}

impl Backend {
    pub fn name(self) -> &'static str {
        match self {
            Self::Software => "software",
            Self::Sgx => "sgx",
            Self::SgxDebug => "sgx-debug",
            Self::SgxSimulation => "sgx-simulation",
        }
    }
}

/// A collector or a reader. Its one key opens connections and, for a reader, seals bundles.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Party {
    pub name: Name,
    pub key: PublicKey,
    pub revoked: bool,
    pub addresses: Vec<Address>,
}
