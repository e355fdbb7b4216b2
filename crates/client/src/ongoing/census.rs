//! Which logs there are. The roster and the register give all but those of hosts that have come and gone.

use std::time::Duration;

use custos_evidence::{Fleet, NodeId, Timestamp};
use custos_host::fleet::passes::file_of;
use custos_protocol::wire::{HostPage, MAX_EVIDENCE_BYTES, Request};
use serde::{Deserialize, Serialize};

use crate::reader::Reader;

/// Each sweep looks back this far, in case the collector's clock has stepped.
const OVERLAP: Duration = Duration::from_secs(3600);

/// Goes through the ephemeral hosts that a collector has heard of, again and again, but each time only the newer ones.
/// So a host that is done with can be forgotten, and is not found again.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostSweep {
    /// All hosts that were enrolled before this have been found.
    pub(crate) since: Timestamp,
    next_group: u16,
    /// What `since` becomes when this sweep is over.
    next_since: Timestamp,
}

impl HostSweep {
    pub fn from(since: Timestamp) -> Self {
        Self { since, next_group: 0, next_since: since }
    }

    /// Every generation of the next hosts, each with its host's last enrolment. `None` if no collector answers.
    pub async fn next_page(&mut self, reader: &Reader) -> Option<Vec<(NodeId, Timestamp)>> {
        let Some(delegate) = reader.fleet().roster().delegates.last() else { return Some(Vec::new()) };
        // Only the collector that lets hosts in is sure to have heard of each.
        let collectors = || reader.fleet().active_collectors();
        let collector = collectors().find(|it| it.key == delegate.key).or_else(|| collectors().next())?;
        let request = Request::Hosts { enrolled_since: self.since, group: self.next_group };
        let (page, _) = reader.ask::<HostPage>(collector.into(), &request, MAX_EVIDENCE_BYTES).await.ok()?;
        self.advance(page.next_group, page.time.min(custos_host::now()));
        let generations = |(latest, enrolled): (NodeId, Timestamp)| {
            let count = latest.generation.min(custos_evidence::pass::MAX_PASS_GENERATIONS as u32);
            (1..=count).map(move |generation| (NodeId { generation, ..latest.clone() }, enrolled))
        };
        Some(page.hosts.into_iter().flat_map(generations).collect())
    }

    pub fn is_under_way(&self) -> bool {
        self.next_group > 0
    }

    /// Whether no later page will name this host.
    pub(crate) fn has_passed(&self, log: &NodeId, enrolled: Timestamp) -> bool {
        enrolled < self.since || (enrolled < self.next_since && file_of(&log.name) < self.next_group)
    }

    fn advance(&mut self, next_group: Option<u16>, now: Timestamp) {
        if !self.is_under_way() {
            self.next_since = self.since.max(now.minus(OVERLAP));
        }
        match next_group.filter(|next| *next > self.next_group) {
            Some(next) => self.next_group = next,
            None => *self = Self::from(self.next_since),
        }
    }
}

/// Every generation of every node and open host that logs. One of an ephemeral host comes with that host's last enrolment.
pub(crate) fn logs_in(fleet: &Fleet) -> impl Iterator<Item = (NodeId, Option<Timestamp>)> {
    let nodes = fleet.nodes().filter(|node| node.role.logs() && (node.is_active() || !fleet.is_ephemeral(&node.name)));
    nodes.flat_map(|node| {
        let enrolled = node.generations.last().map(|keys| keys.enrolled).filter(|_| fleet.is_ephemeral(&node.name));
        (1..=node.id().generation).map(move |generation| (NodeId { name: node.name.clone(), generation }, enrolled))
    })
}

#[cfg(test)]
mod tests {
    use custos_testkit::name;

    use super::*;

    #[test]
    fn a_host_is_forgotten_only_when_no_page_will_name_it_again() {
        let (log, hour) = (NodeId { name: name("job-1"), generation: 1 }, |count| Timestamp::from(OVERLAP * count));
        let (mut sweep, group) = (HostSweep::default(), file_of(&log.name));
        sweep.advance(Some(group), hour(10));
        assert!(!sweep.has_passed(&log, hour(5)));
        sweep.advance(Some(group + 1), hour(20));
        assert!(sweep.has_passed(&log, hour(5)) && !sweep.has_passed(&log, hour(9)));
        sweep.advance(None, hour(30));
        assert_eq!(sweep, HostSweep::from(hour(9)));
    }
}
