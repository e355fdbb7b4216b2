//! The paper's Algorithm 6: blocks from several holders at once, each verified, handed on in order.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use anyhow::{Context, Result};
use custos_archive::NodeArchive;
use custos_evidence::audit::{MAX_PAGE_BLOCKS, Receipt};
use custos_evidence::block::VerifiedBlock;
use custos_evidence::block_key::ChainCache;
use custos_evidence::header::Header;
use custos_evidence::reading::{Reading, Unread};
use custos_evidence::stored::IntactBlock;
use custos_evidence::{Name, NodeId, Signed, Span, Timestamp};
use custos_net::Error;
use custos_protocol::fetch::{Holders, Move, Search, Standing};
use custos_protocol::timing;
use custos_protocol::wire::PAGE_BYTES;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use crate::reader::{Manner, Reader};
use crate::resume::Resume;

/// Each holds at most a page, still compressed. Each of four holders then has its next one waiting.
const CHUNKS_AT_ONCE: usize = 8;
/// A chunk is sized to decompress to about this much, so that verifying is spread over the cores.
const CHUNK_BODY_BYTES: u64 = 8 << 20;

pub enum Piece {
    Block(Box<VerifiedBlock>),
    Unread(Box<Unread>),
    /// Only in [`Form::Stored`], which gives neither of the two above.
    Stored(Box<Stored>),
    Gap(Span),
}

/// A block as its holders have it, with all checked that they can check.
pub struct Stored {
    pub header: Header,
    pub encoded: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Plain,
    Stored,
}

impl Piece {
    pub fn last(&self) -> u64 {
        match self {
            Self::Block(block) => block.header().number,
            Self::Unread(unread) => unread.header.number,
            Self::Stored(stored) => stored.header.number,
            Self::Gap(gap) => gap.last(),
        }
    }
}

impl From<Reading> for Piece {
    fn from(reading: Reading) -> Self {
        match reading {
            Reading::Block(block) => Self::Block(block),
            Reading::Unread(unread) => Self::Unread(unread),
        }
    }
}

pub struct Download {
    shared: Arc<Shared>,
    unplanned: Option<Span>,
    chunk_blocks: f64,
    chunks: VecDeque<JoinHandle<Result<Chunk>>>,
    ready: VecDeque<Piece>,
}

struct Shared {
    reader: Reader,
    origin: NodeId,
    form: Form,
    holders: Mutex<Holders>,
    /// One transfer at a time from each holder, so that those over a slow link do not starve each other into timeouts.
    links: Mutex<BTreeMap<Name, Arc<tokio::sync::Mutex<()>>>>,
    resume: Option<Arc<Resume>>,
}

struct Chunk {
    pieces: Vec<Piece>,
    /// What did not fit in a page's worth of memory.
    rest: Option<Span>,
    is_from_earlier_run: bool,
}

impl Download {
    pub fn new(
        reader: Reader,
        origin: NodeId,
        form: Form,
        holders: Holders,
        blocks: Option<Span>,
        resume: Option<Arc<Resume>>,
    ) -> Self {
        let shared =
            Arc::new(Shared { reader, origin, form, holders: Mutex::new(holders), links: Mutex::default(), resume });
        Self { shared, unplanned: blocks, chunk_blocks: 1.0, chunks: VecDeque::new(), ready: VecDeque::new() }
    }

    /// The pieces cover every block asked for, in order.
    pub async fn next(&mut self) -> Result<Option<Piece>> {
        while self.ready.is_empty() {
            self.plan().await;
            let Some(chunk) = self.chunks.pop_front() else { break };
            let Chunk { pieces, rest, is_from_earlier_run } = chunk.await??;
            for (piece, resume) in pieces.iter().zip(self.shared.resume.iter().cycle()).filter(|_| !is_from_earlier_run)
            {
                if let Piece::Block(block) = piece {
                    resume.keep(block)?;
                }
            }
            if let Some(rest) = rest {
                self.chunks.push_front(tokio::spawn(Arc::clone(&self.shared).fetch_chunk(rest)));
            }
            self.resize_chunks(&pieces);
            self.ready.extend(pieces);
        }
        Ok(self.ready.pop_front())
    }

    /// Forgets all that is planned or has come, and goes on with `blocks` and these holders.
    pub fn start_over(&mut self, holders: Holders, blocks: Span) {
        let Shared { reader, origin, form, resume, .. } = &*self.shared;
        *self = Self::new(reader.clone(), origin.clone(), *form, holders, Some(blocks), resume.clone());
    }

    /// Asks for more, once the last piece has come.
    pub fn go_on(&mut self, blocks: Span) {
        self.unplanned = Some(blocks);
    }

    /// Removes and gives the receipts that end at block `number` or before.
    pub fn take_receipts(&self, number: u64) -> Vec<Signed<Receipt>> {
        self.shared.holders.lock().take_receipts(number)
    }

    pub fn witnessed(&self, number: u64) -> Option<Timestamp> {
        self.shared.holders.lock().witnessed(number)
    }

    pub fn receipts_of(&self, number: u64) -> Vec<Signed<Receipt>> {
        self.shared.holders.lock().receipts_of(number).cloned().collect()
    }

    pub fn holders_of(&self, number: u64) -> Vec<Name> {
        self.shared.holders.lock().of_block(number)
    }

    pub fn has_lost_a_holder(&self) -> bool {
        self.shared.holders.lock().is_any_offline()
    }

    async fn plan(&mut self) {
        while let Some(unplanned) = self.unplanned.filter(|_| self.chunks.len() < CHUNKS_AT_ONCE) {
            let mut last = unplanned.last().min(unplanned.first() + self.chunk_blocks as u64 - 1);
            self.shared.learn_holdings(last).await;
            // A node may sign any number for its head. A long run that nobody holds is one chunk, not billions.
            last = last.max(self.shared.holders.lock().unheld_up_to(unplanned));
            self.chunks.extend(
                Span::new(unplanned.first(), last)
                    .map(|chunk| tokio::spawn(Arc::clone(&self.shared).fetch_chunk(chunk))),
            );
            self.unplanned = Span::new(last + 1, unplanned.last());
        }
    }

    fn resize_chunks(&mut self, pieces: &[Piece]) {
        let fitting = pieces.iter().filter_map(|piece| match piece {
            Piece::Block(block) => {
                Some((CHUNK_BODY_BYTES / block.header().body.length).min((PAGE_BYTES / block.encoded().len()) as u64))
            }
            Piece::Stored(stored) => Some((PAGE_BYTES / stored.encoded.len()) as u64),
            Piece::Unread(_) | Piece::Gap(_) => None,
        });
        // It grows slowly, since a chunk that is too large comes a page at a time while the other holders wait.
        let fitting = fitting.min().map_or(self.chunk_blocks, |blocks| blocks as f64);
        self.chunk_blocks = fitting.min(self.chunk_blocks * 1.25).clamp(1.0, MAX_PAGE_BLOCKS as f64);
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        self.chunks.iter().for_each(JoinHandle::abort);
    }
}

impl Shared {
    async fn learn_holdings(&self, up_to: u64) {
        // A holder could give one useless page after another.
        let deadline = tokio::time::Instant::now() + self.reader.timeout.max(timing::WORK);
        loop {
            let needed = self.holders.lock().pages_needed(up_to);
            if needed.is_empty() {
                return;
            }
            let pages = needed.into_iter().map(async |(name, from)| {
                let Some(node) = self.reader.fleet().node(&name).filter(|_| tokio::time::Instant::now() < deadline)
                else {
                    return self.note_failure(&name, &custos_net::Error::Timeout);
                };
                match self.reader.holdings(node.into(), &self.origin, from).await {
                    Ok(holdings) => self.holders.lock().add(name, from, holdings, self.reader.fleet()),
                    Err(error) => self.note_failure(&name, &error),
                }
            });
            futures::future::join_all(pages).await;
        }
    }

    async fn fetch_chunk(self: Arc<Self>, blocks: Span) -> Result<Chunk> {
        let shared = Arc::clone(&self);
        let mut chunk = tokio::task::spawn_blocking(move || shared.resumed_chunk(blocks)).await?;
        if chunk.is_from_earlier_run {
            return Ok(chunk);
        }
        let mut search = Search::of(blocks);
        let mut bytes = 0;
        while bytes < PAGE_BYTES {
            let next = search.next(&mut self.holders.lock());
            match next {
                None => break,
                Some(Move::Gap(gap)) if let Some(archive) = self.reader.archive.clone() => {
                    let take = move || self.take_from_archive(&archive, gap);
                    chunk.pieces.extend(tokio::task::spawn_blocking(take).await??);
                    chunk.rest = chunk.pieces.last().and_then(|last| Span::new(last.last() + 1, blocks.last()));
                    return Ok(chunk);
                }
                Some(Move::Gap(gap)) => chunk.pieces.push(Piece::Gap(gap)),
                Some(Move::Ask { holder, run }) => {
                    let Some(verified) = self.transfer(&holder, run).await? else { continue };
                    search.handle_transfer(holder, verified.len() as u64);
                    bytes += verified.iter().map(|(size, _)| size).sum::<usize>();
                    chunk.pieces.extend(verified.into_iter().map(|(_, piece)| piece));
                }
            }
        }
        chunk.rest = search.rest();
        Ok(chunk)
    }

    /// The beginning of `blocks`, as far as an earlier run got it.
    fn resumed_chunk(&self, blocks: Span) -> Chunk {
        let (mut cache, mut bytes) = (ChainCache::default(), 0);
        let kept = self.resume.iter().flat_map(|resume| resume.blocks_from(self.origin.generation, blocks.first()));
        let verified = blocks.numbers().zip(kept).map_while(|(number, block)| {
            bytes = Some(bytes).filter(|bytes| *bytes < PAGE_BYTES)? + block.len();
            VerifiedBlock::verify(&block, &self.origin, number, self.reader.fleet(), &mut cache).ok()
        });
        let pieces: Vec<_> = verified.map(|block| Piece::Block(Box::new(block))).collect();
        let rest = Span::new(blocks.first() + pieces.len() as u64, blocks.last());
        Chunk { is_from_earlier_run: !pieces.is_empty(), pieces, rest }
    }

    /// The good blocks at the beginning of `run`, which may be none, each with its size. `None` if the holder's standing has fallen
    /// instead, so that the choice should be made again.
    async fn transfer(self: &Arc<Self>, holder: &Name, run: Span) -> Result<Option<Vec<(usize, Piece)>>> {
        let node = self.reader.fleet().node(holder).context("a holder is not in the roster")?;
        let standing = self.holders.lock().standing(holder);
        let link = Arc::clone(self.links.lock().entry(holder.clone()).or_default());
        let only_transfer = link.lock().await;
        let has_fallen = self.holders.lock().standing(holder) > standing || standing == Standing::Offline;
        let wait = if standing == Standing::Slow { self.reader.timeout.max(timing::WORK) } else { self.reader.timeout };
        let result = if has_fallen { None } else { Some(self.reader.page(node, &self.origin, run, wait).await) };
        self.holders.lock().end_transfer(holder);
        let received = match result {
            None => return Ok(None),
            Some(Err(error)) => {
                self.note_failure(holder, &error);
                return Ok(None);
            }
            Some(Ok((page, received))) => {
                if self.holders.lock().handle_page(holder, run.first(), &page) {
                    self.tell_of_others(holder, format_args!("it lacks block {}", run.first()));
                }
                received
            }
        };
        drop(only_transfer);
        let (shared, holder) = (Arc::clone(self), holder.clone());
        let verify = move || {
            let mut cache = ChainCache::default();
            let verified = received.into_iter().zip(run.numbers()).map_while(|(bytes, number)| {
                let size = bytes.len();
                let piece = shared.verify(bytes, number, &mut cache).inspect_err(|error| {
                    if shared.holders.lock().handle_bad_block(&holder) {
                        shared.tell_of_others(&holder, format_args!("its block {number} is bad: {error}"));
                    }
                });
                Some((size, piece.ok()?))
            });
            verified.collect()
        };
        Ok(Some(tokio::task::spawn_blocking(verify).await?))
    }

    fn verify(&self, encoded: Vec<u8>, number: u64, cache: &mut ChainCache) -> Result<Piece, custos_evidence::Error> {
        if self.form == Form::Plain {
            return self.reader.read(&encoded, &self.origin, number, cache).map(Piece::from);
        }
        let header = IntactBlock::verify(&encoded, &self.origin, number, self.reader.fleet(), cache)?.header().clone();
        Ok(Piece::Stored(Box::new(Stored { header, encoded })))
    }

    /// The beginning of what no holder has: the blocks of one of the archive's chunks, or the gap up to the next.
    fn take_from_archive(&self, archive: &NodeArchive, gap: Span) -> Result<Vec<Piece>> {
        let Some((blocks, chunk)) = archive.first_chunk(self.origin.generation, gap)? else {
            return Ok(vec![Piece::Gap(gap)]);
        };
        if let Some(before) = Span::new(gap.first(), blocks.first() - 1) {
            return Ok(vec![Piece::Gap(before)]);
        }
        let (chunk, mut cache) = (chunk.unwrap_or_default(), ChainCache::default());
        let wanted = blocks.overlap(gap).unwrap_or(gap);
        self.holders.lock().add_archived(chunk.receipts, wanted, self.reader.fleet());
        let numbered = chunk.blocks.into_iter().zip(blocks.numbers()).filter(|(_, number)| gap.contains(*number));
        let pieces = numbered.map_while(|(bytes, number)| self.verify(bytes.into_vec(), number, &mut cache).ok());
        let mut pieces = Vec::from_iter(pieces);
        pieces.extend(Span::new(wanted.first() + pieces.len() as u64, wanted.last()).map(Piece::Gap));
        Ok(pieces)
    }

    fn note_failure(&self, holder: &Name, error: &Error) {
        if self.holders.lock().handle_failure(holder) {
            self.tell_of_others(holder, error);
        }
    }

    fn tell_of_others(&self, holder: &Name, reason: impl std::fmt::Display) {
        match self.reader.manner {
            Manner::Ongoing => tracing::debug!("trying other holders than {holder}: {reason}"),
            _ => custos_host::cli::terminal::note(format_args!("Trying other holders than {holder}: {reason}.")),
        }
    }
}
