//! What readers, collectors and the new holder in a repair ask of a node.

use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use custos_enclave::Gate;
use custos_evidence::audit::{Loss, MAX_PAGE_BLOCKS};
use custos_evidence::header::Flags;
use custos_evidence::note::Note;
use custos_evidence::repair::Repair;
use custos_evidence::{Member, Name, NodeId, Span, Window};
use custos_net::Link;
use custos_protocol::wire::{
    Dates, Denial, Dossier, Holdings, MAX_HOLDINGS, MAX_RIVALS, Neighbours, PAGE_BYTES, Page, Request,
};
use custos_protocol::{Rate, timing};
use custos_store::Shelf;
use tokio::time::timeout;

use crate::node::{Node, PAGES_IN_MEMORY};

/// A collector may check single blocks at this rate. That does not add up to reading a log.
const SPOT_CHECKS: Rate = Rate { interval: Duration::from_millis(500), burst: 8 };

/// The pages that one reader takes of one log within this time are recorded as one read.
const ONE_READ: Duration = Duration::from_secs(600);

pub(crate) async fn serve(node: &Arc<Node>, mut link: Link, request: Request) -> Result<()> {
    let Some(roster) = node.enrolled() else { return Ok(link.deny(Denial::Unable).await?) };
    match (roster.fleet.member(link.peer()), request) {
        (Some(Member::Reader(_) | Member::Collector(_)), Request::Head { nonce }) => {
            let head = node.blocking(move |node| Ok(node.logger.enclave().sign_head(nonce, custos_host::now())?)).await;
            link.reply(or_unable(head)).await?;
        }
        (Some(Member::Reader(_)), Request::Holdings { origin, from }) => {
            let load = (PAGES_IN_MEMORY - node.budgets.reader_pages.available_permits()) as u32;
            let listed = node.blocking(move |node| node.store.replicas.receipts(&origin, from, MAX_HOLDINGS)).await;
            link.reply(or_unable(listed).map(|(receipts, more_from)| Holdings { receipts, more_from, load })).await?;
        }
        (Some(Member::Reader(_)), Request::Dossier { origin }) => {
            let _room = node.budgets.reader_pages.acquire().await?;
            let compile = move |node: &Node| {
                Ok(Dossier::new(node.highest_known(&origin)?, node.store.replicas.findings(&origin)?))
            };
            link.reply(or_unable(node.blocking(compile).await)).await?;
        }
        (Some(Member::Reader(_) | Member::Collector(_)), Request::Expiry { origin }) => {
            link.reply(or_unable(node.blocking(move |node| node.store.replicas.expiry(&origin)).await)).await?;
        }
        (Some(Member::Collector(_)), Request::KeepExpiry(expiry)) => {
            let roster = Arc::clone(&roster);
            let keep = move |node: &Node| {
                let origin = &expiry.verify(&roster.fleet, custos_host::now(), &mut Default::default())?.origin;
                let is_news =
                    node.store.replicas.expiry(origin)?.is_none_or(|known| known.last_block() < expiry.last_block());
                if is_news && node.has_room_for(origin)? { node.keep_note(&Note::Expiry(*expiry)) } else { Ok(()) }
            };
            link.reply(or_unable(node.blocking(keep).await)).await?;
        }
        (Some(Member::Reader(_)), Request::Dates { origin, window }) => {
            let _room = node.budgets.reader_pages.acquire().await?;
            link.reply(or_unable(node.blocking(move |node| dates(node, &origin, window)).await)).await?;
        }
        (Some(Member::Reader(_)), Request::Neighbours { origin, blocks }) => {
            link.reply(or_unable(node.blocking(move |node| neighbours(node, &origin, blocks)).await)).await?;
        }
        (Some(Member::Reader(reader)), Request::Rivals { origin, number }) => {
            let reader = reader.name.clone();
            let read = move |node: &Node| {
                let (shelf, last) = shelf_of(node, &origin);
                let blocks = shelf.rivals(&origin, number, if number <= last { MAX_RIVALS } else { 0 })?;
                if !blocks.is_empty() {
                    record_read(node, reader, origin)?;
                }
                Ok((blocks, None))
            };
            send_page(node, &mut link, read).await?;
        }
        (Some(Member::Reader(reader)), Request::Blocks { origin, blocks }) => {
            let (reader, read) = (reader.name.clone(), origin.clone());
            if let Err(denial) = or_unable(node.blocking(move |node| record_read(node, reader, read)).await) {
                return Ok(link.deny(denial).await?);
            }
            send_blocks(node, &mut link, origin, blocks, MAX_PAGE_BLOCKS).await?;
        }
        (Some(Member::Collector(collector)), Request::Blocks { origin, blocks }) if origin.name != node.id.name => {
            if node.spot_checks.lock().allow(&collector.name, SPOT_CHECKS, node.clock()) {
                send_blocks(node, &mut link, origin, blocks, 1).await?;
            } else {
                link.deny(Denial::Busy).await?;
            }
        }
        (Some(Member::Node(asker)), Request::Copy { order, blocks }) => {
            let covers = |repair: &&Repair| {
                (&repair.from, &repair.to) == (&node.id, &asker.id())
                    && repair.runs.iter().any(|run| run.overlap(blocks) == Some(blocks))
            };
            match order.verify_order(&roster.fleet).ok().filter(covers) {
                Some(repair) => send_blocks(node, &mut link, repair.origin.clone(), blocks, MAX_PAGE_BLOCKS).await?,
                None => link.deny(Denial::NotAllowed).await?,
            }
        }
        _ => link.deny(Denial::NotAllowed).await?,
    }
    link.finish(timing::WORK).await;
    Ok(())
}

/// Reads from the beginning of `wanted` until a limit is reached or a block is lost, and says if one was.
pub(crate) fn read_run(
    shelf: &Shelf,
    origin: &NodeId,
    wanted: Span,
    max_blocks: usize,
    max_bytes: usize,
) -> Result<(Vec<Vec<u8>>, Option<Loss>)> {
    let (mut blocks, mut bytes) = (Vec::new(), 0);
    for number in wanted.numbers().take(max_blocks) {
        match shelf.read(origin, number)? {
            Ok(block) => {
                bytes += block.len();
                blocks.push(block);
            }
            Err(loss) => return Ok((blocks, Some(loss))),
        }
        if bytes >= max_bytes {
            break;
        }
    }
    Ok((blocks, None))
}

/// It is in the open block before any page goes out. The commit is not awaited, or a full disk would stop a fetch.
fn record_read(node: &Node, reader: Name, origin: NodeId) -> Result<()> {
    // A made-up log would let a reader fill this one with events.
    if node.net.roster().is_none_or(|roster| roster.fleet.generation(&origin).is_none()) {
        return Ok(());
    }
    let (mut reads, now) = (node.reads.lock(), node.clock());
    reads.retain(|_, at| now < *at + ONE_READ);
    if let Entry::Vacant(place) = reads.entry((reader.clone(), origin.clone())) {
        let event = serde_json::json!({"event": "read", "reader": reader, "node": origin.name, "generation": origin.generation});
        node.logger.record_event(&event, Flags::NONE)?;
        log::info!("{reader} is fetching the log of {origin}");
        place.insert(now);
    }
    Ok(())
}

fn dates(node: &Node, origin: &NodeId, window: Window) -> Result<Dates> {
    let (shelf, mut dates) = (shelf_of(node, origin).0, Dates::default());
    shelf.visit_block_dates(origin, |number, [earliest, latest]| {
        if window.overlaps(earliest, latest) {
            dates.dated_within = Span::new(dates.dated_within.map_or(number, Span::first), number);
        }
    })?;
    shelf.visit_receipt_times(origin, |last, time| {
        dates.signed_before = if time < window.since { last } else { dates.signed_before };
        dates.signed_by_the_end = if time <= window.until { last } else { dates.signed_by_the_end };
    })?;
    Ok(dates)
}

fn neighbours(node: &Node, origin: &NodeId, blocks: Span) -> Result<Neighbours> {
    let (shelf, after) = (shelf_of(node, origin).0, blocks.last() + 1);
    Ok(Neighbours {
        below: shelf.listed_below(origin, blocks.first())?,
        above: shelf.next_listed(origin, after)?,
        next_receipt: shelf.receipts(origin, after, 8)?.0.first().map(|receipt| receipt.unchecked().blocks.last()),
    })
}

/// Where the blocks of `origin` are, and the last that may be given out.
fn shelf_of<'a>(node: &'a Node, origin: &NodeId) -> (&'a Shelf, u64) {
    // Its own log holds its earlier generations too.
    let shelf = if origin.name == node.id.name { &node.store.log } else { &node.store.replicas };
    (shelf, if *origin == node.id { node.logger.head() } else { u64::MAX })
}

async fn send_blocks(node: &Arc<Node>, link: &mut Link, origin: NodeId, wanted: Span, max_blocks: usize) -> Result<()> {
    let read = move |node: &Node| {
        let (shelf, last) = shelf_of(node, &origin);
        let within = Span::new(wanted.first(), wanted.last().min(last));
        let blocks = within.map(|within| read_run(shelf, &origin, within, max_blocks, PAGE_BYTES)).transpose()?;
        let blocks = blocks.map_or(Vec::new(), |(blocks, _)| blocks);
        let next_held = if blocks.is_empty() { shelf.next_listed(&origin, wanted.first() + 1)? } else { None };
        Ok((blocks, next_held))
    };
    send_page(node, link, read).await
}

/// `read` gives the blocks, and with none the next that is held.
async fn send_page(
    node: &Arc<Node>,
    link: &mut Link,
    read: impl FnOnce(&Node) -> Result<(Vec<Vec<u8>>, Option<u64>)> + Send + 'static,
) -> Result<()> {
    let Ok(_room) = timeout(timing::WORK / 2, node.budgets.reader_pages.acquire()).await else {
        return Ok(link.deny(Denial::Busy).await?);
    };
    match or_unable(node.blocking(read).await) {
        Ok((blocks, next_held)) => {
            link.reply(Ok(Page { count: blocks.len() as u32, next_held })).await?;
            for block in blocks {
                link.send_bytes(&block).await?;
            }
        }
        Err(denial) => link.deny(denial).await?,
    }
    Ok(())
}

fn or_unable<T>(result: Result<T>) -> Result<T, Denial> {
    result.inspect_err(|error| log::warn!("cannot serve a request: {error:#}")).map_err(|_| Denial::Unable)
}
