//! Reading one log's history, beside the machine.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use custos_evidence::{NodeId, Span};

use super::History;
use super::journal::Records;
use super::past::{Stretches, Write};
use super::roll::Enrolled;
use crate::holders::Holders;
use crate::runs::Runs;

/// The files of history.
pub trait Archive {
    /// It is empty if there is no such file.
    fn read(&self, log: &NodeId, stretch: u64) -> Result<Vec<u8>>;
}

/// What a job has to know to read a log's history as it was when the job began.
pub(super) struct Snapshot {
    pub(super) origin: NodeId,
    pub(super) blocks: Span,
    pub(super) stretches: Stretches,
    pub(super) files: Runs,
    pub(super) fates: Holders,
    pub(super) roll: Arc<Vec<Enrolled>>,
    unwritten: BTreeMap<u64, Write>,
}

impl History {
    /// Of those of `blocks` that are on disk.
    pub(super) fn snapshot(&self, origin: &NodeId, blocks: Span) -> Option<Snapshot> {
        let past = self.logs.get(origin)?;
        let blocks = past.parts.span()?.overlap(blocks)?;
        let unwritten = past.unwritten.range(self.stretches.around(blocks).numbers());
        Some(Snapshot {
            origin: origin.clone(),
            blocks,
            stretches: self.stretches,
            files: past.files.clone(),
            fates: past.fates.clone(),
            roll: self.roll.shared(),
            unwritten: unwritten.map(|(stretch, unwritten)| (*stretch, unwritten.as_write())).collect(),
        })
    }
}

impl Snapshot {
    /// Those that have a file, in order.
    pub(super) fn stretches(&self) -> impl DoubleEndedIterator<Item = u64> {
        let runs = Vec::from_iter(self.files.within(self.stretches.around(self.blocks)));
        runs.into_iter().flat_map(Span::numbers)
    }

    /// With the bytes that it took to say so.
    pub(super) fn read(&self, stretch: u64, archive: &dyn Archive) -> Result<(Records, usize)> {
        let unwritten = self.unwritten.get(&stretch).cloned().unwrap_or_default();
        let file = if unwritten.replaces { Vec::new() } else { archive.read(&self.origin, stretch)? };
        let mut records = Records::default();
        records.play(&file);
        records.play(&unwritten.frames);
        Ok((records, file.len()))
    }

    pub(super) fn holder(&self, number: u32) -> Option<&Enrolled> {
        self.roll.get(number as usize)
    }
}
