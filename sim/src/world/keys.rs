//! The keys of a simulated fleet. Making a block key is slow, so every run starts from the same ones.

use anyhow::Result;
use custos_enclave::{Created, Enclave, Gate, Identity, Platform, Refusal};
use custos_evidence::roster::{Backend, Role};
use custos_evidence::{NodeId, SecretKey};
use zeroize::Zeroizing;

pub(crate) struct Keys {
    pub(crate) fleet: SecretKey,
    pub(crate) collector: SecretKey,
    pub(crate) reader: SecretKey,
    pub(crate) nodes: Vec<Created>,
}

impl Keys {
    pub(crate) fn new(nodes: usize) -> Result<Self> {
        let [fleet, reader, collector] = [255, 254, 253].map(|byte| SecretKey::from_seed(&[byte; 32]));
        let create = |index: usize| {
            let (node, mut random) =
                (NodeId { name: format!("n{index}").parse()?, generation: 1 }, fastrand::Rng::with_seed(index as u64));
            let transport_key = SecretKey::from_seed(&std::array::from_fn(|_| random.u8(..))).public();
            let identity = Identity {
                fleet: fleet.public().fleet_id(),
                node,
                role: Role::Peer,
                addresses: Vec::new(),
                transport_key,
                epoch: None,
            };
            Ok(Enclave::new(Seeded(random)).create(identity, None)?)
        };
        let share = nodes.div_ceil(crate::cores()).max(1);
        let nodes = std::thread::scope(|scope| {
            let spawn = |first: usize| {
                scope.spawn(move || (first..nodes.min(first + share)).map(create).collect::<Vec<Result<_>>>())
            };
            let threads = Vec::from_iter((0..nodes).step_by(share).map(spawn));
            threads
                .into_iter()
                .flat_map(|it| it.join().unwrap_or_else(|it| std::panic::resume_unwind(it)))
                .collect::<Result<_>>()
        })?;
        Ok(Self { nodes, fleet, collector, reader })
    }
}

/// Randomness that replays, and sealing that hides nothing.
pub(crate) struct Seeded(pub(crate) fastrand::Rng);

impl Platform for Seeded {
    fn backend(&self) -> Backend {
        Backend::Software
    }

    fn fill_random(&mut self, bytes: &mut [u8]) -> Result<(), Refusal> {
        self.0.fill(bytes);
        Ok(())
    }

    fn seal(&mut self, secret: &[u8]) -> Result<Vec<u8>, Refusal> {
        Ok(secret.to_vec())
    }

    fn unseal(&mut self, sealed: &[u8]) -> Result<Zeroizing<Vec<u8>>, Refusal> {
        Ok(Zeroizing::new(sealed.to_vec()))
    }
}
