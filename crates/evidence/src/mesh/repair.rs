//! A collector's order to copy replicas again.

use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::encoding::Version;
use crate::{Digest, Error, Fleet, NodeId, PublicKey, Signed, Span, Statement, Verified};

pub const MAX_RUNS: usize = 64;
pub const MAX_BLOCKS: u64 = 4096;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repair {
    pub origin: NodeId,
    pub runs: Vec<Span>,
    /// Who has the blocks.
    pub from: NodeId,
    /// Who is to hold them too.
    pub to: NodeId,
}

/// History goes only to readers, and to the node that such an order names.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RepairOrder {
    pub fleet: Digest,
    pub collector: PublicKey,
    pub repair: Repair,
}

impl Repair {
    pub fn block_count(&self) -> u64 {
        self.runs.iter().map(|run| run.count()).sum()
    }
}

impl Statement for RepairOrder {
    const TAG: &'static str = "custos/repair-order";
    type Version = Version<1>;
}

impl Signed<RepairOrder> {
    pub fn verified_order(self, fleet: &Fleet) -> Result<Verified<Self>, Error> {
        let RepairOrder { fleet: id, collector, repair } = self.verify_with(&self.unchecked().collector)?;
        fleet.generation_in(id, &repair.origin)?;
        let is_valid = fleet.active_collectors().any(|party| party.key == *collector)
            && fleet.active(&repair.from).is_some()
            && fleet.active(&repair.to).is_some_and(|to| to.role.audits() && to.name != repair.origin.name)
            && repair.runs.len() <= MAX_RUNS
            && repair.runs.iter().fold(0, |sum: u64, run| sum.saturating_add(run.count())) <= MAX_BLOCKS;
        is_valid
            .then_some(Verified(self))
            .ok_or_else(|| Error::invalid("no collector of this fleet may give this order"))
    }
}
