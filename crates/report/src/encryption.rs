//! Which blocks are encrypted, and what readers find in decrypting them. A collector itself can decrypt none.

use std::collections::BTreeMap;

use custos_evidence::{Error, Fleet, Name, NodeId, Span};
use custos_protocol::wire::Complaint;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::alerts::merge;
use crate::holders::{Fate, Holding};
use crate::hosts::{pack, unpack};
use crate::log::Log;
use crate::runs::Runs;
use crate::{Incident, Now, Report};

/// Receipts that come in any order, as in a rebuild, leave gaps for a while.
const MAX_RUNS: usize = 256;

/// By the last header of each receipt. A holder can claim more than it has, so where they differ a block counts as plain.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct BlockKinds {
    encrypted: Ranges,
    plain: Ranges,
}

#[derive(Default, Serialize, Deserialize)]
struct Ranges(BTreeMap<NodeId, Runs>);

impl BlockKinds {
    pub(crate) fn add(&mut self, origin: &NodeId, blocks: Span, are_encrypted: bool) {
        if are_encrypted { &mut self.encrypted } else { &mut self.plain }.add(origin, blocks);
    }

    pub(crate) fn pack(&self, origin: &NodeId) -> ByteBuf {
        pack(Some(&[self.encrypted.0.get(origin), self.plain.0.get(origin)]))
    }

    pub(crate) fn unpack(&mut self, origin: &NodeId, packed: &[u8]) {
        let both: [Option<Runs>; 2] = unpack(packed).unwrap_or_default();
        for (ranges, runs) in [&mut self.encrypted, &mut self.plain].into_iter().zip(both) {
            ranges.0.extend(runs.map(|runs| (origin.clone(), runs)));
        }
    }

    pub(crate) fn forget(&mut self, origin: &NodeId) {
        self.encrypted.0.remove(origin);
        self.plain.0.remove(origin);
    }

    /// Up to `end`, in order.
    fn not_encrypted(&self, origin: &NodeId, end: u64) -> Vec<Span> {
        let plain =
            self.plain.0.get(origin).zip(Span::new(1, end)).into_iter().flat_map(|(runs, all)| runs.within(all));
        merge(plain.chain(self.encrypted.others(origin, end)).collect())
    }
}

impl Ranges {
    fn add(&mut self, origin: &NodeId, blocks: Span) {
        let runs = self.0.entry(origin.clone()).or_default();
        runs.add(blocks);
        if runs.len() > MAX_RUNS {
            runs.join_oldest();
        }
    }

    /// The other blocks up to `end`, in order.
    fn others(&self, origin: &NodeId, end: u64) -> Vec<Span> {
        let ranges = || self.0.get(origin).into_iter().flat_map(Runs::iter);
        let firsts = [1].into_iter().chain(ranges().map(|run| run.last() + 1));
        let lasts = ranges().map(|run| run.first() - 1).chain([end]);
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
        let is_plain = |holding: &Holding| {
            log.holders.names(holding).next().is_some()
                || (is_head_plain && !matches!(holding.written_off, Some(Fate::Expired | Fate::Archived)))
        };
        let others = self.placements.kinds.not_encrypted(origin, log.end(origin, fleet));
        let in_memory = others.iter().flat_map(|blocks| log.holders.within(*blocks));
        let in_memory = in_memory.filter(|(_, holding)| is_plain(holding)).map(|(blocks, _)| blocks);
        let receipted = Vec::from_iter(self.placements.kinds.plain.0.get(origin).into_iter().flat_map(Runs::iter));
        let on_disk = self.ledger.history.kept_blocks(origin).flat_map(|(kept, is_held)| {
            if is_held || is_head_plain { &others } else { &receipted }.iter().filter_map(move |it| it.overlap(kept))
        });
        merge(on_disk.chain(in_memory).collect())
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
