//! This node as the new holder in a repair.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use custos_enclave::Gate;
use custos_evidence::audit::{Custody, MAX_PAGE_BLOCKS};
use custos_evidence::block::VerifiedBlock;
use custos_evidence::block_key::ChainCache;
use custos_evidence::header::{Flags, SignedHeader};
use custos_evidence::note::Note;
use custos_evidence::repair::RepairOrder;
use custos_evidence::{Digest, Signed, Span, Statement};
use custos_host::fleet_file::SignedRoster;
use custos_net::Link;
use custos_protocol::timing;
use custos_protocol::wire::{Denial, MAX_MESSAGE_BYTES, Page, Request};
use tokio::time::Instant;

use crate::node::Node;

/// No page is begun after this long. The collector orders the rest anew.
const REPAIR_BOUND: Duration = Duration::from_secs(20);
/// Their notes must fit in one message.
const MAX_PAGES: usize = 64;

pub(crate) async fn obey(node: &Arc<Node>, mut link: Link, order: Signed<RepairOrder>) -> Result<()> {
    let Some(roster) = node.enrolled() else { return Ok(link.deny(Denial::Unable).await?) };
    let is_from_its_signer = order.unchecked().collector == *link.peer();
    let Some(repair) = order.verify_order(&roster.fleet).ok().filter(|it| it.to == node.id && is_from_its_signer)
    else {
        return Ok(link.deny(Denial::NotAllowed).await?);
    };
    let Some(_turn) = node.budgets.repairs.try_acquire().ok().filter(|_| node.takes_replicas()) else {
        return Ok(link.deny(Denial::Busy).await?);
    };
    link.reply(Ok(())).await?;
    let (bound, mut notes) = (Instant::now() + REPAIR_BOUND, Vec::new());
    for run in &repair.runs {
        let mut next = run.first();
        while let Some(rest) = Span::new(next, run.last()).filter(|_| Instant::now() < bound && notes.len() < MAX_PAGES)
        {
            match copy_page(node, &roster, &order, rest).await {
                Ok((after, note)) => (next, ()) = (after, notes.extend(note)),
                Err(error) => {
                    log::debug!("cannot copy block {rest} of {} from {}: {error:#}", repair.origin, repair.from);
                    break;
                }
            }
        }
    }
    link.send(&notes).await?;
    link.finish(timing::WORK).await;
    Ok(())
}

/// Verifies and stores the beginning of `wanted`. Gives where to go on, and the receipt if it got any good block.
async fn copy_page(
    node: &Arc<Node>,
    roster: &Arc<SignedRoster>,
    order: &Signed<RepairOrder>,
    wanted: Span,
) -> Result<(u64, Option<Note>)> {
    let repair = &order.unchecked().repair;
    let origin = repair.origin.clone();
    ensure!(node.blocking(move |node| node.has_room_for(&origin)).await?, "there is no room for them");
    let source = roster.fleet.active(&repair.from).context("it has left the roster")?;
    let request = Request::Copy { order: order.clone(), blocks: wanted };
    let (page, mut link) = node.net.ask::<Page>(source.into(), &request, MAX_MESSAGE_BYTES, timing::WORK).await?;
    let mut held = Held { ends: None, rewritten: Vec::new(), cache: ChainCache::default() };
    let ticket = node.blocking(|node| Ok(node.store.replicas.ticket())).await?;
    for number in wanted.numbers().take((page.count as usize).min(MAX_PAGE_BLOCKS)) {
        let (bytes, _room) = node.receive_block(&mut link).await?;
        let (roster, origin) = (Arc::clone(roster), repair.origin.clone());
        let take = move |node: &Node| {
            let block = VerifiedBlock::verify(&bytes, &origin, number, &roster.fleet, &mut held.cache);
            Ok((block.map_or(Ok(false), |block| held.take(node, &block))?, held))
        };
        let is_taken;
        (is_taken, held) = node.blocking(take).await?;
        if !is_taken {
            break;
        }
    }
    let Some((before, last)) = held.ends else {
        // One block that is gone or bad must not keep those behind it from being copied.
        let lack = page.lack_from(wanted.first()).filter(|_| page.count == 0);
        return Ok((lack.map_or(wanted.first(), Span::last).saturating_add(1), None));
    };
    node.blocking(move |node| {
        node.store.replicas.sync(&ticket)?;
        held.rewritten.iter().filter(|it| **it != last).try_for_each(|header| node.keep_receipt_for(header))?;
        let header = last.unchecked().clone();
        let (number, custody) = (header.number, Custody::Held { before, last: header.digest() });
        let blocks = Span::new(wanted.first(), number).context("no block is held")?;
        let receipt = node.logger.enclave().sign_receipt(header, blocks, custody, custos_host::now())?;
        let note = Note::Receipt { receipt, last };
        node.keep_note(&note).map(|()| (number + 1, Some(note)))
    })
    .await
}

struct Held {
    /// What the first block follows, and the last block's header.
    ends: Option<(Digest, SignedHeader)>,
    /// The headers that are flagged rewritten.
    rewritten: Vec<SignedHeader>,
    cache: ChainCache,
}

impl Held {
    /// A receipt is for one unbroken chain, so a block from another branch ends the page.
    fn take(&mut self, node: &Node, block: &VerifiedBlock) -> Result<bool> {
        let breaks_chain = self.ends.as_ref().is_some_and(|(_, last)| last.unchecked().conflicts_with(block.header()));
        if breaks_chain || !node.has_room_for(&block.header().node)? {
            return Ok(false);
        }
        node.keep_replica(block)?;
        if block.header().flags.has(Flags::REWRITTEN) {
            self.rewritten.push(block.signed_header().clone());
        }
        let before = self.ends.as_ref().map_or(block.header().previous, |(before, _)| *before);
        self.ends = Some((before, block.signed_header().clone()));
        Ok(true)
    }
}
