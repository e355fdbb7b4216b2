//! The Auditor's draws. They use the enclave's randomness, so that no peer can predict who comes next.

use alloc::vec::Vec;

use custos_evidence::roster::{Node, Role};
use custos_evidence::{Fleet, NodeId};

use crate::platform::random;
use crate::{Platform, Refusal};

/// A peer challenges `w` others. A central auditor challenges everyone.
pub(crate) fn draw_round(me: &Node, fleet: &Fleet, platform: &mut impl Platform) -> Result<Vec<NodeId>, Refusal> {
    let count = match me.role {
        Role::Peer => fleet.parameters(&me.name).fanout as usize,
        Role::Logger => 0,
        Role::Auditor => usize::MAX,
    };
    draw(fleet.active_nodes().filter(|node| node.role.logs() && node.name != me.name).collect(), count, platform)
}

/// Up to `count` of `candidates`, each as likely as any other, none twice.
pub(crate) fn draw(
    mut candidates: Vec<&Node>,
    count: usize,
    platform: &mut impl Platform,
) -> Result<Vec<NodeId>, Refusal> {
    (0..count.min(candidates.len()))
        .map(|_| {
            // With 64 bits over at most 20,000 candidates, the bias of the remainder is below 2^-49.
            let index = u64::from_le_bytes(random(platform)?) % candidates.len() as u64;
            Ok(candidates.swap_remove(index as usize).id())
        })
        .collect()
}
