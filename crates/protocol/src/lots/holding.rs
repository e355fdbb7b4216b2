//! This node as a drawn holder. It keeps each lot with its receipts, and so tells the collectors of it.

use std::sync::Arc;

use anyhow::{Result, ensure};
use custos_evidence::block_key::ChainCache;
use custos_evidence::lot::Lot;
use custos_evidence::note::Note;
use custos_evidence::{NodeId, SignedRoster, Span};

use crate::audit;
use crate::host::Shelf;
use crate::machine::Budget;
use crate::node::{Context, Step, Work};
use crate::wire::Denial;

/// They fit in one message.
pub(crate) const MAX_LOTS_PER_REPLY: usize = 64;
/// They only help with origins that deliver often.
const MAX_RECENT_CHAINS: usize = 16;

/// Any rank may be asked, since the origin goes on to the next whenever one fails.
pub(crate) fn accept_delivery(
    cx: &mut Context<'_>,
    origin: NodeId,
    lot: Option<Box<Lot>>,
    blocks: Span,
    roster: Arc<SignedRoster>,
) -> Step {
    let is_within_rate = cx.state.agenda.handle_delivery(&origin.name, cx.now.monotonic);
    if !(is_within_rate && cx.state.lifecycle.takes_replicas() && cx.try_acquire(Budget::Audits)) {
        return cx.deny(Denial::Busy);
    }
    let sender = origin.clone();
    let mut cache = cx.state.lots.recent_chains.get(&origin).cloned().unwrap_or_default();
    let prepare = move |work: &mut Work<'_>| {
        ensure!(work.has_room_for(&sender)?, "there is no room for its blocks");
        let lots = new_lots(work, &sender, &[blocks], lot.map(|lot| *lot), &mut cache)?;
        work.keep_notes(&lots).map(|()| cache)
    };
    cx.try_job(prepare, move |cx, cache| match cache {
        Ok(cache) => {
            let chains = &mut cx.state.lots.recent_chains;
            if chains.insert(origin.clone(), cache.clone()).is_none() && chains.len() > MAX_RECENT_CHAINS {
                chains.clear();
            }
            audit::take_delivery(cx, origin, blocks, cache, roster)
        }
        Err(error) => {
            cx.note_failure("a delivery", error);
            cx.deny(Denial::Unable)
        }
    })
}

/// Verifies those that are lots of any of `runs`, and are not here yet. Gives them as notes.
pub(crate) fn new_lots(
    work: &Work<'_>,
    origin: &NodeId,
    runs: &[Span],
    lots: impl IntoIterator<Item = Lot>,
    cache: &mut ChainCache,
) -> Result<Vec<Note>> {
    // In a first-come fleet, a collector of release 0.1 could refuse all of this node's notes from then on.
    ensure!(work.fleet()?.lots_begin(origin).is_some(), "the terms here do not place that log by lot");
    let is_wanted = |lot: &Lot| {
        lot.origin() == origin && runs.iter().any(|run| lot.blocks().and_then(|it| it.overlap(*run)).is_some())
    };
    let mut notes = Vec::new();
    for lot in lots.into_iter().filter(is_wanted) {
        if !work.host.replicas().lots(origin, lot.last_block(), 1)?.contains(&lot) {
            notes.push(Note::Lot(lot.verified(work.fleet()?, cache)?.into_signed()));
        }
    }
    Ok(notes)
}

/// Those that `shelf` has of `runs`, from block `from` on, as far as one reply holds them.
pub(crate) fn lots_of_runs(shelf: &dyn Shelf, origin: &NodeId, runs: &[Span], mut from: u64) -> Result<Vec<Lot>> {
    let mut lots = Vec::new();
    for run in runs {
        from = from.max(run.first());
        while from <= run.last() && lots.len() < MAX_LOTS_PER_REPLY {
            let next = shelf.lots(origin, from, 1)?.pop();
            let Some(lot) = next.filter(|lot| lot.blocks().is_some_and(|it| it.first() <= run.last())) else { break };
            from = lot.last_block() + 1;
            lots.push(lot);
        }
    }
    Ok(lots)
}
