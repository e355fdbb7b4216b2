//! A node's request to join a fleet.

use alloc::format;
use alloc::vec;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::encoding::encode;
use crate::roster::{Backend, EnclavePolicy, Generation, Node, Role, Roster};
use crate::{Address, Digest, Error, NodeId, PublicKey, Signed, Statement, Timestamp};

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
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Admission {
    Added,
    AlreadyThere,
}

impl Roster {
    /// Adds the node that `request` describes. The caller raises the version and signs.
    ///
    /// `attest` is called for a new node that claims the `sgx` back end. It gives the digest of an attestation that
    /// it has checked against the policy.
    pub fn admit(
        &mut self,
        request: &Signed<Enrolment>,
        now: Timestamp,
        attest: impl FnOnce(&EnclavePolicy) -> Result<Digest, Error>,
    ) -> Result<Admission, Error> {
        let request = request.verify_with(&request.unchecked().identity_key).map_err(|_| {
            Error::invalid("it was changed after the node signed it; copy it from the node again, unedited")
        })?;
        if request.fleet != self.first_key.fleet_id() {
            return Err(Error::invalid("it was made for another fleet; initialize the node with this fleet's file"));
        }
        let name = &request.node.name;
        let place = match self.nodes.binary_search_by(|node| node.name.cmp(name)) {
            Err(place) => place,
            Ok(index) if has_keys_of(&self.nodes[index], request) => return Ok(Admission::AlreadyThere),
            Ok(_) => {
                return Err(Error::invalid(format!(
                    "{name} is already enrolled with other keys; initialize this node under another name"
                )));
            }
        };
        if request.node.generation != 1 {
            return Err(Error::invalid(format!("{name} is new to the fleet, so its generation must be 1")));
        }
        let Enrolment { backend, identity_key, block_key, .. } = *request;
        let attestation = (backend == Backend::Sgx).then(|| attest(&self.enclave_policy)).transpose()?;
        let node = Node {
            name: name.clone(),
            role: request.role,
            revoked: false,
            addresses: request.addresses.clone(),
            transport_key: request.transport_key,
            parameters: None,
            generations: vec![Generation {
                backend,
                identity_key,
                block_key,
                enrolled: now,
                attestation,
                closed: None,
            }],
        };
        self.nodes.insert(place, node);
        Ok(Admission::Added)
    }
}

fn has_keys_of(node: &Node, request: &Enrolment) -> bool {
    let same = |known: &Generation| (known.identity_key, known.block_key) == (request.identity_key, request.block_key);
    node.generations.iter().any(same)
}
