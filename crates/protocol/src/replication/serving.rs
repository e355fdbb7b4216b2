//! Answers to what readers, collectors and the new holder in a repair ask. `access` has allowed each already.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use custos_evidence::audit::Loss;
use custos_evidence::block_key::ChainCache;
use custos_evidence::header::Flags;
use custos_evidence::note::Note;
use custos_evidence::retention::Expiry;
use custos_evidence::{Fleet, Name, NodeId, SignedRoster, Span, Timestamp, Verified, Window};
use serde::Serialize;
use serde_json::json;

use crate::access::Query;
use crate::audit::with_highest_known;
use crate::host::Shelf;
use crate::lots::lots_of_runs;
use crate::machine::{Budget, Limits, Next};
use crate::node::{Context, Node, Step, Work};
use crate::wire::{Dates, Denial, Dossier, Holdings, MAX_HOLDINGS, MAX_RIVALS, Neighbours, NoRoom, Page};
use crate::{Buckets, Rate, timing};

/// A collector may check single blocks at this rate. That does not add up to reading a log.
const SPOT_CHECKS: Rate = Rate { interval: Duration::from_millis(500), burst: 8 };
/// The pages that one reader takes of one log within this time are recorded as one read.
const ONE_READ: Duration = Duration::from_secs(600);
/// The same for all logs that a reader keeps reading. Each event makes a block, which that reader then reads.
const ONE_ONGOING_READ: Duration = Duration::from_secs(3600);
const LONGEST_AWAIT: Duration = Duration::from_secs(60);

/// Who has been given blocks lately.
#[derive(Default)]
pub(crate) struct Reads {
    /// Until when the last event stands for each reader's reading of one log, or of all.
    recorded: BTreeMap<(Name, Option<NodeId>), Duration>,
    /// The reader's other requests wait for that event, and make none of their own.
    being_recorded: BTreeSet<(Name, Option<NodeId>)>,
    spot_checks: Buckets,
}

struct Read {
    reader: Name,
    origin: NodeId,
    is_ongoing: bool,
}

/// A page ends with the block that brings it to either.
#[derive(Clone, Copy)]
pub(crate) struct PageSize {
    pub(crate) blocks: usize,
    pub(crate) bytes: usize,
}

impl PageSize {
    pub(crate) fn of(limits: &Limits) -> Self {
        Self { blocks: limits.page_blocks, bytes: limits.page_bytes }
    }
}

pub(crate) fn serve(cx: &mut Context<'_>, query: Query, roster: Arc<SignedRoster>) -> Step {
    let size = PageSize::of(&cx.limits());
    match query {
        Query::Head { nonce } => {
            answer(cx, move |work| Ok(work.host.enclave().sign_head(nonce, work.host.wall_clock())?))
        }
        Query::Holdings { origin, from } => {
            let load = cx.used(&Budget::ReaderPages) as u32;
            answer(cx, move |work| {
                let (receipts, more_from) = work.host.replicas().receipts(&origin, from, MAX_HOLDINGS)?;
                Ok(Holdings { receipts, more_from, load })
            })
        }
        Query::Dossier { origin } => cx.acquire([(Budget::ReaderPages, 1)], None, |cx, _| send_dossier(cx, origin)),
        Query::Expiry { origin } => answer(cx, move |work| Ok(work.host.replicas().expiries(&origin)?.next())),
        Query::KeepExpiry(expiry) => answer(cx, |work| keep_expiry(work, *expiry)),
        Query::Dates { origin, window } => cx.acquire([(Budget::ReaderPages, 1)], None, move |cx, _| {
            answer(cx, move |work| dates(shelf_of(work, &origin), &origin, window))
        }),
        Query::Neighbours { origin, blocks } => {
            answer(cx, move |work| neighbours(shelf_of(work, &origin), &origin, blocks))
        }
        Query::Rivals { reader, origin, number } => send_rivals(cx, roster, reader, origin, number),
        Query::Await { known, patience } => cx.wait_until(
            move |node| node.log.head() != known,
            Some(patience.min(LONGEST_AWAIT)),
            |cx, _| cx.answer(&cx.state.log.head()),
        ),
        Query::Read { reader, is_ongoing, origin, blocks } => {
            let read = Read { reader, origin: origin.clone(), is_ongoing };
            record_read(cx, &roster.fleet, read, move |cx| send_blocks(cx, origin, blocks, size))
        }
        Query::SpotCheck { collector, origin, blocks } => {
            if !cx.state.reads.spot_checks.allow(&collector, SPOT_CHECKS, cx.now.monotonic) {
                return cx.deny(Denial::Busy);
            }
            send_blocks(cx, origin, blocks, PageSize { blocks: 1, ..size })
        }
        Query::Copy { origin, blocks } => send_blocks(cx, origin, blocks, size),
        Query::Lots { origin, runs, from } => {
            answer(cx, move |work| lots_of_runs(shelf_of(work, &origin), &origin, &runs, from))
        }
        Query::EarlierNotes { before } => {
            let bytes = cx.limits().notes_bytes;
            cx.reply(&());
            with_room_for_page(
                cx,
                move |work| work.host.replicas().notes_before(before, bytes),
                |cx, notes| {
                    cx.send(&notes);
                    finish(cx)
                },
            )
        }
        Query::Room { origin } => {
            let do_writes_fail = cx.state.replica_error.is_some();
            answer(cx, move |work| {
                Ok(work.room_for(&origin)?.and(if do_writes_fail { Err(NoRoom::WritesFail) } else { Ok(()) }))
            })
        }
    }
}

/// Reads from the beginning of `wanted` until the page is full or a block is lost, and says if one was.
pub(crate) fn read_run(
    shelf: &dyn Shelf,
    origin: &NodeId,
    wanted: Span,
    size: PageSize,
) -> Result<(Vec<Vec<u8>>, Option<Loss>)> {
    let mut blocks = Vec::new();
    let mut bytes = 0;
    for number in wanted.numbers().take(size.blocks) {
        match shelf.read(origin, number)? {
            Ok(block) => {
                bytes += block.len();
                blocks.push(block);
            }
            Err(loss) => return Ok((blocks, Some(loss))),
        }
        if bytes >= size.bytes {
            break;
        }
    }
    Ok((blocks, None))
}

/// Replies with what the job gives.
fn answer<T: Serialize + Send + 'static>(
    cx: &mut Context<'_>,
    job: impl FnOnce(&mut Work<'_>) -> Result<T> + Send + 'static,
) -> Step {
    cx.try_job(job, |cx, result| match result {
        Ok(message) => {
            cx.reply(&message);
            finish(cx)
        }
        Err(error) => deny_as_unable(cx, &error),
    })
}

/// The room for an answer is free once it has been sent.
fn finish(cx: &mut Context<'_>) -> Step {
    cx.flush(|cx| {
        cx.release(&Budget::ReaderPages);
        cx.finish(timing::WORK, |_| Next::end())
    })
}

fn deny_as_unable(cx: &mut Context<'_>, error: &anyhow::Error) -> Step {
    tracing::warn!("cannot serve a request: {error:#}");
    cx.release(&Budget::ReaderPages);
    cx.deny(Denial::Unable)
}

fn send_dossier(cx: &mut Context<'_>, origin: NodeId) -> Step {
    with_highest_known(cx, origin.clone(), |cx, highest| {
        answer(cx, move |work| {
            Ok(Dossier::new(highest?.map(Verified::into_signed), work.host.replicas().findings(&origin)?))
        })
    })
}

fn keep_expiry(work: &mut Work<'_>, expiry: Expiry) -> Result<()> {
    let origin = expiry.verify(work.fleet()?, work.host.wall_clock(), &mut ChainCache::default())?.origin.clone();
    let known = work.host.replicas().expiries(&origin)?.next();
    if known.is_none_or(|known| known.last_block() < expiry.last_block()) && work.has_room_for(&origin)? {
        work.keep_note(&Note::Expiry(expiry))?;
    }
    Ok(())
}

/// The event is in the open block before any page goes out. The commit is not awaited, or a full disk would stop a
/// fetch.
fn record_read(
    cx: &mut Context<'_>,
    fleet: &Fleet,
    Read { reader, origin, is_ongoing }: Read,
    then: impl FnOnce(&mut Context<'_>) -> Step + Send + 'static,
) -> Step {
    let now = cx.now.monotonic;
    cx.state.reads.recorded.retain(|_, until| now < *until);
    let key = (reader.clone(), (!is_ongoing).then(|| origin.clone()));
    if cx.state.reads.being_recorded.contains(&key) {
        let (roster, read) = (cx.state.require_enrolled()?, Read { reader, origin, is_ongoing });
        let is_done = move |node: &Node| !node.reads.being_recorded.contains(&key);
        return cx.wait_until(is_done, Some(timing::WORK), move |cx, is_done| match is_done {
            true => record_read(cx, &roster.fleet, read, then),
            false => cx.deny(Denial::Busy),
        });
    }
    // A made-up log would let a reader fill this one with events.
    if fleet.generation(&origin).is_none() || cx.state.reads.recorded.contains_key(&key) {
        return then(cx);
    }
    let mut event = json!({"event": "read", "reader": reader, "node": origin.name, "generation": origin.generation});
    if is_ongoing {
        event["ongoing"] = true.into();
    }
    cx.state.reads.being_recorded.insert(key.clone());
    cx.quick_job(
        move |work| work.host.record_event(&event, Flags::NONE),
        move |cx, recorded| {
            cx.state.reads.being_recorded.remove(&key);
            if let Err(error) = recorded {
                return deny_as_unable(cx, &error);
            }
            tracing::info!("{reader} is fetching the log of {origin}{}", if is_ongoing { ", and others" } else { "" });
            cx.state.reads.recorded.insert(key, now + if is_ongoing { ONE_ONGOING_READ } else { ONE_READ });
            then(cx)
        },
    )
}

fn dates(shelf: &dyn Shelf, origin: &NodeId, window: Window) -> Result<Dates> {
    let just_before = window.since.0.checked_sub(1).map(Timestamp);
    Ok(Dates {
        dated_within: shelf.blocks_dated(origin, window)?,
        signed_before: just_before.map(|time| shelf.signed_for_by(origin, time)).transpose()?.flatten().unwrap_or(0),
        signed_by_the_end: shelf.signed_for_by(origin, window.until)?.unwrap_or(0),
    })
}

fn neighbours(shelf: &dyn Shelf, origin: &NodeId, blocks: Span) -> Result<Neighbours> {
    let after = blocks.last() + 1;
    let (receipts, _) = shelf.receipts(origin, after, 8)?;
    Ok(Neighbours {
        below: shelf.listed_below(origin, blocks.first())?,
        above: shelf.next_listed(origin, after)?,
        next_receipt: receipts.first().map(|receipt| receipt.unchecked().blocks.last()),
    })
}

/// Its own log holds its earlier generations too.
fn shelf_of<'a>(work: &Work<'a>, origin: &NodeId) -> &'a dyn Shelf {
    if origin.name == work.brief.me.name { work.host.log() } else { work.host.replicas() }
}

/// Nobody may hear of a block before its commit is complete.
fn last_to_give_out(work: &Work<'_>, origin: &NodeId) -> u64 {
    if *origin == work.brief.me { work.brief.head } else { u64::MAX }
}

fn send_rivals(cx: &mut Context<'_>, roster: Arc<SignedRoster>, reader: Name, origin: NodeId, number: u64) -> Step {
    let wanted = origin.clone();
    let read = move |work: &mut Work<'_>| {
        let limit = if number <= last_to_give_out(work, &wanted) { MAX_RIVALS } else { 0 };
        shelf_of(work, &wanted).rivals(&wanted, number, limit)
    };
    with_room_for_page(cx, read, move |cx, blocks: Vec<Vec<u8>>| {
        if blocks.is_empty() {
            return send_page(cx, blocks, None);
        }
        record_read(cx, &roster.fleet, Read { reader, origin, is_ongoing: false }, |cx| send_page(cx, blocks, None))
    })
}

fn send_blocks(cx: &mut Context<'_>, origin: NodeId, wanted: Span, size: PageSize) -> Step {
    let read = move |work: &mut Work<'_>| {
        let shelf = shelf_of(work, &origin);
        let blocks = match Span::new(wanted.first(), wanted.last().min(last_to_give_out(work, &origin))) {
            Some(within) => read_run(shelf, &origin, within, size)?.0,
            None => Vec::new(),
        };
        let next_held = if blocks.is_empty() { shelf.next_listed(&origin, wanted.first() + 1)? } else { None };
        Ok((blocks, next_held))
    };
    with_room_for_page(cx, read, |cx, (blocks, next_held)| send_page(cx, blocks, next_held))
}

fn with_room_for_page<T: Send + 'static>(
    cx: &mut Context<'_>,
    read: impl FnOnce(&mut Work<'_>) -> Result<T> + Send + 'static,
    then: impl FnOnce(&mut Context<'_>, T) -> Step + Send + 'static,
) -> Step {
    cx.acquire([(Budget::ReaderPages, 1)], Some(timing::WORK / 2), |cx, has_room| {
        if !has_room {
            return cx.deny(Denial::Busy);
        }
        cx.try_job(read, |cx, page| match page {
            Ok(page) => then(cx, page),
            Err(error) => deny_as_unable(cx, &error),
        })
    })
}

fn send_page(cx: &mut Context<'_>, blocks: Vec<Vec<u8>>, next_held: Option<u64>) -> Step {
    cx.reply(&Page { count: blocks.len() as u32, next_held });
    blocks.into_iter().for_each(|block| cx.send_bytes(block));
    finish(cx)
}
