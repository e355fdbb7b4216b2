//! What the daemon's threads share: the sources, the commands and the monitors.

use std::sync::Arc;

use anyhow::Result;
use custos_evidence::{NodeId, SignedRoster};
use custos_net::{Driver, Net};
use custos_protocol::Node;
use custos_store::Store;

use crate::ingest::logger::Logger;
use crate::ingest::urgency::Urgency;

pub(crate) struct RunningNode {
    pub(crate) id: NodeId,
    pub(crate) boot: u64,
    pub(crate) logger: Arc<Logger>,
    pub(crate) store: Arc<Store>,
    pub(crate) net: Net,
    /// Every decision about peers is made there.
    pub(crate) machine: Driver<Node>,
    pub(crate) urgency: Urgency,
}

impl RunningNode {
    /// The newest roster, if it lists this node. It waits for the machine.
    pub(crate) fn enrolled(&self) -> Result<Option<Arc<SignedRoster>>> {
        self.machine.call(|node, _| node.enrolled())
    }
}
