//! Under `retention --after-archive`: what the archiver says it has, and how far that lets a holder's copies expire.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use custos_evidence::encoding::decode;
use custos_evidence::{Fleet, Name, NodeId, Span, Timestamp};
use serde::{Deserialize, Serialize};

use crate::host::Shelf;
use crate::machine::Next;
use crate::node::{Context, Step};

pub const MAX_ARCHIVED_BYTES: usize = 4 << 20;

/// A holder has it in memory only. So after a restart nothing expires until the archiver has spoken again.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Archived {
    pub logs: BTreeMap<NodeId, Extent>,
    /// The logs of ephemeral hosts that were enrolled before this are archived whole, unless they are among `logs`.
    pub hosts_enrolled_before: Timestamp,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Extent {
    pub last: u64,
    /// Blocks before the last that the archiver still hopes to get, in order.
    pub gaps: Vec<Span>,
}

/// The last word of an archiver.
#[derive(Clone)]
pub(crate) struct ArchiversWord {
    pub(crate) from: Name,
    pub(crate) archived: Arc<Archived>,
}

/// What keeps a holder from letting blocks expire.
#[derive(Clone)]
pub(super) enum Restraint {
    None,
    UntilArchived(Arc<Archived>),
}

pub(crate) fn take_archived(cx: &mut Context<'_>, from: Name) -> Step {
    cx.reply(&());
    cx.receive_large(MAX_ARCHIVED_BYTES, |cx, encoded| {
        cx.state.archived = Some(ArchiversWord { from, archived: Arc::new(decode(&encoded)?) });
        cx.send(&());
        Next::end()
    })
}

impl Restraint {
    /// `None` if nothing may expire, because the fleet's archiver has not spoken.
    pub(super) fn of(fleet: &Fleet, word: Option<&ArchiversWord>) -> Option<Self> {
        // The terms that name an archiver may come later than the roster that shortens the retention.
        if fleet.terms().is_some() && !fleet.has_terms_of_its_version() {
            return None;
        }
        let Some(archiver) = fleet.archiver() else { return Some(Self::None) };
        word.filter(|word| word.from == *archiver).map(|word| Self::UntilArchived(Arc::clone(&word.archived)))
    }

    /// The first block of `origin` that has to stay. `signed` is the time of any of the holder's receipts for that log.
    pub(super) fn first_to_keep(
        &self,
        origin: &NodeId,
        signed: Timestamp,
        fleet: &Fleet,
        replicas: &dyn Shelf,
    ) -> Result<u64> {
        let Self::UntilArchived(archived) = self else { return Ok(u64::MAX) };
        let Some(Extent { last, gaps }) = archived.logs.get(origin) else {
            // A host is enrolled before anyone signs for its blocks.
            let is_whole = fleet.listed(&origin.name).is_none() && signed < archived.hosts_enrolled_before;
            return Ok(if is_whole { u64::MAX } else { 1 });
        };
        // A gap that is another holder's to fill is no reason for this one to keep anything.
        for gap in gaps {
            if let Some(held) = replicas.next_listed(origin, gap.first())?.filter(|held| gap.contains(*held)) {
                return Ok(held);
            }
        }
        Ok(last.saturating_add(1))
    }
}
