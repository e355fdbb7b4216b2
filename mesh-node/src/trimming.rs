//! Deleting the oldest of the node's own copy: what has expired, and what is over `own-copy`. Only replicated blocks go.

use std::collections::BTreeMap;

use anyhow::Result;
use custos_evidence::header::Flags;
use custos_evidence::{Fleet, NodeId, Timestamp};
use custos_protocol::timing;
use custos_store::{Item, Segment};

use crate::housekeeping::is_roster_current;
use crate::logger::Marks;
use crate::node::Node;

/// What the segments that have been read hold.
#[derive(Default)]
pub(crate) struct Trimming(BTreeMap<Segment, Contents>);

#[derive(Clone, Copy, Default)]
struct Contents {
    /// Of this generation.
    last_block: u64,
    /// Nothing here tells whether those have their copies, so they go by age only.
    has_earlier_generation: bool,
    date: Timestamp,
}

impl Trimming {
    pub(crate) fn sweep(&mut self, node: &Node, fleet: &Fleet, cutoff: Option<Timestamp>) -> Result<()> {
        let (log, marks) = (&node.store.log, node.logger.marks().borrow().clone());
        let disk = node.room.disk(custos_store::LOG_DIR)?;
        let limit = node.room.storage.lock().own_copy(disk);
        let is_held = fleet.roster().retention.hold_on(&node.id.name).is_some();
        if is_held || (cutoff.is_none() && limit.is_none()) {
            return Ok(());
        }
        let mut excess = limit.map_or(Ok(0), |limit| log.bytes().map(|bytes| bytes.saturating_sub(limit)))?;
        // On a full disk nothing can be committed, and this is what makes room.
        let replicated = if marks.trouble.is_some() { marks.sealed_watermark } else { marks.watermark };
        let (mut going, mut up_to, mut has_expired) = (Vec::new(), 0, true);
        for segment in log.closed_segments()? {
            let contents = self.contents(node, fleet, segment)?;
            // In order, so that a block which a slow clock dated goes no sooner than those before it.
            has_expired &= cutoff.is_some_and(|cutoff| contents.date <= cutoff);
            if contents.last_block > replicated || !(has_expired || excess > 0) {
                break;
            }
            if has_expired || !contents.has_earlier_generation {
                (excess, up_to) = (excess.saturating_sub(segment.bytes), up_to.max(contents.last_block));
                going.push(segment);
            }
        }
        if going.is_empty() || !is_roster_current(node, fleet.revision()) {
            return Ok(());
        }
        // This commit also seals the watermark. After a crash, a lower one would have the blocks declared lost.
        let block = node.logger.record_event(&serde_json::json!({"event": "trim", "up_to": up_to}), Flags::NONE)?;
        let is_sealed = |marks: &Marks| marks.head() >= block || marks.sealed_watermark >= up_to;
        if !is_sealed(&node.logger.wait_for(is_sealed, timing::WORK)) {
            return Ok(());
        }
        going.iter().try_for_each(|segment| log.discard(segment, |_| false).map(|()| _ = self.0.remove(segment)))
    }

    fn contents(&mut self, node: &Node, fleet: &Fleet, segment: Segment) -> Result<Contents> {
        if let Some(known) = self.0.get(&segment) {
            return Ok(*known);
        }
        let (mut contents, now) = (Contents::default(), custos_host::now());
        node.store.log.visit(&segment, |item| {
            let Item::Block(block) = item else { return };
            let header = block.header.unchecked();
            let is_current = header.node == node.id;
            // The administrator's clock dated the enrolments: no block is older than its keys, and a closed log is
            // given a whole term in which to be copied.
            let keys = NodeId { generation: header.node.generation + u32::from(!is_current), ..header.node.clone() };
            let enrolled = fleet.generation(&keys).map_or(Timestamp(u64::MAX), |generation| generation.enrolled);
            contents.date = contents.date.max(header.body.latest.min(now)).max(enrolled);
            contents.last_block = contents.last_block.max(if is_current { header.number } else { 0 });
            contents.has_earlier_generation |= !is_current;
        })?;
        Ok(*self.0.entry(segment).or_insert(contents))
    }
}
