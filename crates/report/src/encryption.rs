//! Which blocks are encrypted, and what readers find in decrypting them. A collector itself can decrypt none.

use std::collections::BTreeMap;

use custos_evidence::{Error, Fleet, Name, NodeId, Span};
use custos_protocol::wire::Complaint;
use serde::{Deserialize, Serialize};

use crate::alerts::merge;
use crate::holders::Holding;
use crate::log::Log;
use crate::{Incident, Now, Report};

/// By the last header of each receipt. A holder can claim more than it has, so where they differ a block counts as plain.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct BlockKinds {
    encrypted: Ranges,
    plain: Ranges,
}

/// For each log: ranges that do not touch, as their first block and their last.
#[derive(Default, Serialize, Deserialize)]
struct Ranges(BTreeMap<NodeId, BTreeMap<u64, u64>>);

impl BlockKinds {
    pub(crate) fn add(&mut self, origin: &NodeId, blocks: Span, are_encrypted: bool) {
        if are_encrypted { &mut self.encrypted } else { &mut self.plain }.add(origin, blocks);
    }

    /// Up to `end`, in order.
    fn not_encrypted(&self, origin: &NodeId, end: u64) -> Vec<Span> {
        let plain = self.plain.0.get(origin).into_iter().flatten();
        let plain = plain.filter_map(|(first, last)| Span::new(*first, end.min(*last)));
        merge(plain.chain(self.encrypted.others(origin, end)).collect())
    }
}

impl Ranges {
    fn add(&mut self, origin: &NodeId, blocks: Span) {
        let ranges = self.0.entry(origin.clone()).or_default();
        let (mut first, mut last) = (blocks.first(), blocks.last());
        while let Some((&begin, &end)) = ranges.range(..=last + 1).next_back().filter(|(_, end)| **end + 1 >= first) {
            ranges.remove(&begin);
            first = first.min(begin);
            last = last.max(end);
        }
        ranges.insert(first, last);
    }

    /// The other blocks up to `end`, in order.
    fn others(&self, origin: &NodeId, end: u64) -> Vec<Span> {
        let ranges = || self.0.get(origin).into_iter().flatten();
        let firsts = [1].into_iter().chain(ranges().map(|(_, last)| last + 1));
        let lasts = ranges().map(|(first, _)| first - 1).chain([end]);
        firsts.zip(lasts).filter_map(|(first, last)| Span::new(first, last.min(end))).collect()
    }
}

impl Report {
    pub fn handle_complaint(
        &mut self,
        reader: &Name,
        complaint: Complaint,
        fleet: &Fleet,
        now: Now,
    ) -> Result<(), Error> {
        let (header, envelope) = match complaint {
            Complaint::Proven(finding) => return self.take_finding(*finding, Some(reader), fleet, now),
            Complaint::Unreadable { header, envelope } => (header.verified(fleet, &mut self.cache)?, envelope),
        };
        let epoch = envelope.verify_for(&header)?.epoch;
        let blocks = Span::single(header.number).ok_or(Error::Malformed)?;
        let detail = match fleet.keyring().and_then(|keyring| keyring.epoch(epoch)) {
            Some(_) => {
                "a reader says that the envelope does not give the block's key; fetch with another to confirm that"
                    .into()
            }
            None => format!("it has encrypted to epoch {epoch}, which the keyring does not have"),
        };
        // The blocks keep their copies and their repairs, since a reader may lie.
        self.alerts.raise_once(
            Incident::Unreadable(blocks),
            header.node.clone(),
            blocks,
            detail,
            Some(reader),
            now.wall,
        );
        Ok(())
    }

    /// Those that nobody holds are taken to be like the highest.
    pub(crate) fn plain_blocks(&self, origin: &NodeId, log: &Log, fleet: &Fleet) -> Vec<Span> {
        let is_head_plain = log.highest().is_some_and(|highest| !highest.unchecked().is_encrypted());
        let is_plain =
            |holding: &Holding| log.holders.names(holding).next().is_some() || (is_head_plain && !holding.is_expired());
        let others = self.placements.kinds.not_encrypted(origin, log.end(origin, fleet));
        let ranges = others.into_iter().flat_map(|blocks| log.holders.within(blocks));
        merge(ranges.filter(|(_, holding)| is_plain(holding)).map(|(blocks, _)| blocks).collect())
    }
}

#[cfg(test)]
mod tests {
    use custos_testkit::{name, span};

    use super::*;

    #[test]
    fn receipts_in_any_order_join_up_and_leave_the_other_blocks() {
        let (mut encrypted, origin) = (Ranges::default(), NodeId { name: name("n0"), generation: 1 });
        for (first, last) in [(9, 9), (3, 4), (12, 14), (6, 7), (5, 5), (4, 8)] {
            encrypted.add(&origin, span(first, last));
        }
        assert_eq!(encrypted.0[&origin].len(), 2);
        assert_eq!(encrypted.others(&origin, 20), [span(1, 2), span(10, 11), span(15, 20)]);
        assert_eq!(encrypted.others(&origin, 10), [span(1, 2), span(10, 10)]);
    }

    #[test]
    fn one_holder_cannot_pass_plain_blocks_off_as_encrypted() {
        let (mut kinds, origin) = (BlockKinds::default(), NodeId { name: name("n0"), generation: 1 });
        kinds.add(&origin, span(1, 9), true);
        kinds.add(&origin, span(2, 4), false);
        assert_eq!(kinds.not_encrypted(&origin, 10), [span(2, 4), span(10, 10)]);
    }
}
