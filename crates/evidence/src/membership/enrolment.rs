//! Requests to join a fleet.

use alloc::format;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::encoding::{Version, encode};
use crate::roster::{Backend, EnclavePolicy, Generation, MAX_ADDRESSES, Node, Party, Role, Roster};
use crate::{Address, Digest, Error, Name, NodeId, PublicKey, Signed, Statement, Timestamp};

/// Signed with the identity key that it names.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enrolment {
    pub fleet: Digest,
    pub node: NodeId,
    pub role: Role,
    pub backend: Backend,
    pub addresses: Vec<Address>,
    pub transport_key: PublicKey,
    pub identity_key: PublicKey,
    pub block_key: PublicKey,
}

impl Enrolment {
    pub fn report_data(&self) -> [u8; 64] {
        report_data(&self.fleet, &self.node, &self.identity_key, &self.block_key)
    }
}

/// What an enclave puts in its report, so that a quote binds the keys that it has just made to one node of one fleet.
pub(crate) fn report_data(fleet: &Digest, node: &NodeId, identity_key: &PublicKey, block_key: &PublicKey) -> [u8; 64] {
    let digest = Digest::tagged("custos/enclave-keys", &encode(&(fleet, node, identity_key, block_key)));
    core::array::from_fn(|index| digest.0.get(index).copied().unwrap_or(0))
}

impl Statement for Enrolment {
    const TAG: &'static str = "custos/enrolment";
    type Version = Version<1>;
}

/// A reader's or a collector's, signed with the key that it names.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartyEnrolment {
    pub fleet: Digest,
    pub kind: PartyKind,
    pub name: Name,
    pub key: PublicKey,
    pub addresses: Vec<Address>,
}

impl Statement for PartyEnrolment {
    const TAG: &'static str = "custos/party-enrolment";
    type Version = Version<1>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PartyKind {
    Reader,
    Collector,
}

impl PartyKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Reader => "reader",
            Self::Collector => "collector",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    Added,
    AlreadyThere,
}

impl Roster {
    /// Adds the node that `request` describes, or the next generation of one whose log is closed.
    /// The caller raises the version and signs.
    ///
    /// `attest` is called for a new node that claims the `sgx` back end. It gives the digest of an attestation that
    /// it has checked against the policy.
    pub fn admit(
        &mut self,
        request: &Signed<Enrolment>,
        now: Timestamp,
        attest: impl FnOnce(&EnclavePolicy) -> Result<Digest, Error>,
    ) -> Result<Admission, Error> {
        let request = self.verify_request(request, &request.unchecked().identity_key, &request.unchecked().fleet)?;
        let (name, place) = (&request.node.name, self.nodes.binary_search_by(|node| node.name.cmp(&request.node.name)));
        let earlier = place.ok().and_then(|index| self.nodes.get(index));
        let next = earlier.map_or(1, |node| node.id().generation + 1);
        let fault = match earlier {
            Some(node) if has_keys_of(node, request) && node.is_active() && node.id() == request.node => {
                return Ok(Admission::AlreadyThere);
            }
            Some(node) if has_keys_of(node, request) => {
                Some(format!("these keys of {name} were revoked or replaced; `custos-node recover` makes new ones"))
            }
            None if request.node.generation != 1 => {
                Some(format!("{name} is new to the fleet, so its generation must be 1"))
            }
            Some(_) if request.node.generation != next => Some(format!(
                "{name} is already enrolled with other keys; initialize this node under another name, or, to replace \
                 {name}, with --generation {next}"
            )),
            Some(node) if node.generations.iter().any(|generation| generation.closed.is_none()) => {
                Some(format!("it would replace the keys of {name}, whose log is still open"))
            }
            Some(node) if node.role != request.role => {
                Some(format!("{name} has the role {}, and new keys must keep it", node.role.name()))
            }
            Some(node)
                if request.backend != Backend::Sgx
                    && node.generations.last().is_some_and(|it| it.backend == Backend::Sgx) =>
            {
                Some(format!("{name} runs on sgx, and new keys must too; otherwise use another name"))
            }
            _ => None,
        };
        fault.map_or(Ok(()), |fault| Err(Error::Invalid(fault)))?;
        let Enrolment { backend, identity_key, block_key, role, transport_key, .. } = *request;
        let attestation = (backend == Backend::Sgx).then(|| attest(&self.enclave_policy)).transpose()?;
        let (parameters, mut generations) =
            earlier.map_or((None, Vec::new()), |old| (old.parameters, old.generations.clone()));
        generations.push(Generation { backend, identity_key, block_key, enrolled: now, attestation, closed: None });
        let (name, addresses) = (name.clone(), request.addresses.clone());
        let node = Node { name, role, revoked: false, addresses, transport_key, parameters, generations };
        self.nodes.splice(place.map_or_else(|index| index..index, |index| index..index + 1), [node]);
        Ok(Admission::Added)
    }

    /// A name that was revoked may be used again, with another key.
    pub fn admit_party(&mut self, request: &Signed<PartyEnrolment>) -> Result<Admission, Error> {
        let request = self.verify_request(request, &request.unchecked().key, &request.unchecked().fleet)?;
        let PartyEnrolment { kind, name, key, addresses, .. } = request.clone();
        let parties = if kind == PartyKind::Reader { &mut self.readers } else { &mut self.collectors };
        let party = Party { name, key, revoked: false, addresses };
        let fault = match parties.iter().find(|known| known.key == key || (known.name == party.name && !known.revoked))
        {
            Some(known) if *known == party => return Ok(Admission::AlreadyThere),
            Some(known) if known.revoked => "this key was revoked; make a new one in another folder",
            Some(_) => "that name or that key is enrolled already; choose another name, or revoke the old one",
            None if party.addresses.len() > MAX_ADDRESSES => "it has too many addresses",
            None => {
                parties.push(party);
                return Ok(Admission::Added);
            }
        };
        Err(Error::invalid(fault))
    }

    pub(crate) fn verify_request<'a, T: Statement>(
        &self,
        request: &'a Signed<T>,
        key: &PublicKey,
        fleet: &Digest,
    ) -> Result<&'a T, Error> {
        let request = request.verify_with(key).map_err(|_| {
            Error::invalid("it was changed after the node signed it; copy it from the node again, unedited")
        })?;
        if *fleet != self.first_key.fleet_id() {
            return Err(Error::invalid("it was made for another fleet; initialize the node with this fleet's file"));
        }
        Ok(request)
    }
}

fn has_keys_of(node: &Node, request: &Enrolment) -> bool {
    let same = |known: &Generation| (known.identity_key, known.block_key) == (request.identity_key, request.block_key);
    node.generations.iter().any(same)
}
