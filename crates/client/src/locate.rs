//! Asking the holders which blocks a window needs. A holder that lies can only add to them.

use anyhow::Result;
use custos_evidence::{NodeId, Span, Window};
use custos_protocol::wire::{Dates, Neighbours, Request};

use crate::archived;
use crate::reader::Reader;
use crate::survey::Survey;

pub struct Location {
    /// With a block to spare on either side, if anyone has one.
    pub blocks: Span,
    /// From the first block that the host dates in the window to the last.
    pub dated: Option<Span>,
}

/// `None` if the log has no block.
pub async fn locate(reader: &Reader, origin: &NodeId, survey: &mut Survey, window: Window) -> Result<Option<Location>> {
    let Some(live) = among_holders(reader, origin, survey, window).await else { return Ok(None) };
    let Some(archived) = archived::locate(reader, origin, window).await? else { return Ok(Some(live)) };
    // Holders know nothing of the blocks that they have let expire, and the archive nothing of the newest.
    let first = match archived.dated.is_some() || archived.after.is_some() {
        true => archived.before.max(1),
        false => archived.before.max(live.blocks.first()),
    };
    let last = archived.after.or(archived.dated.map(Span::last).max(Some(live.blocks.last()))).unwrap_or(first);
    let dated = live.dated.into_iter().chain(archived.dated).reduce(Span::hull);
    let blocks = Span::new(first.min(last), last).into_iter().chain(dated).reduce(Span::hull);
    let blocks = blocks.and_then(|blocks| blocks.overlap(Span::new(1, survey.highest)?)).unwrap_or(live.blocks);
    Ok(Some(Location { blocks, dated }))
}

async fn among_holders(reader: &Reader, origin: &NodeId, survey: &mut Survey, window: Window) -> Option<Location> {
    let all = Span::new(1, survey.highest)?;
    let dates: Vec<Dates> = reader.ask_all(origin, survey, &Request::Dates { origin: origin.clone(), window }).await;
    let dated = dates.iter().filter_map(|it| it.dated_within?.overlap(all)).reduce(Span::hull);
    let mut signed_before: Vec<u64> = dates.iter().map(|it| it.signed_before).collect();
    signed_before.sort_unstable();
    // The second highest, so that one slow clock cannot move the beginning forward.
    let has_second = survey.answered.len() > 1 && reader.fleet().replicas_for(&origin.name) > 1;
    let first =
        signed_before.iter().nth_back(has_second.into()).map_or(1, |last| last.saturating_add(1)).min(all.last());
    let last = dates.iter().map(|it| it.signed_by_the_end).max().unwrap_or(0).clamp(first, all.last());
    let core = dated.into_iter().fold(Span::new(first, last)?, Span::hull);

    let around: Vec<Neighbours> =
        reader.ask_all(origin, survey, &Request::Neighbours { origin: origin.clone(), blocks: core }).await;
    let lowest_above =
        |pick: fn(&Neighbours) -> Option<u64>| around.iter().filter_map(pick).filter(|it| *it > core.last()).min();
    let below = around.iter().filter_map(|it| it.below).filter(|it| *it < core.first()).max();
    let above = lowest_above(|it| it.above).map(|above| above.max(lowest_above(|it| it.next_receipt).unwrap_or(0)));
    let blocks = Span::new(below.unwrap_or(1).max(1), above.unwrap_or(all.last()).min(all.last()))?;
    Some(Location { blocks, dated })
}
