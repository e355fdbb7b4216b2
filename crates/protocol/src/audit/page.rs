//! The blocks that one response offers, as they are read from this node's log.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context as _, Result};
use custos_evidence::Span;
use custos_evidence::audit::Offer;
use custos_evidence::block::transfer_digest;
use custos_evidence::spare::Recycled;

use crate::node::Work;
use crate::replication::{PageSize, read_run};
use crate::wire::PAGE_BYTES;

/// Finding where a run of lost blocks ends takes a read for each, so one response declares at most so many.
const MAX_LOST_PER_RESPONSE: u64 = 4096;
/// No budget counts a page that waits for a slow holder. So one that ends with a very large block is not kept.
const MAX_SHARED_BYTES: usize = PAGE_BYTES + (512 << 10);

#[derive(Clone)]
pub(super) struct Page {
    pub(super) offer: Offer,
    pub(super) blocks: Vec<Arc<Recycled>>,
}

/// The page that a delivery has read last, so that it is read and hashed once for all holders.
#[derive(Clone, Default)]
pub(crate) struct SharedPage(Arc<Mutex<Option<(Span, Page)>>>);

impl Page {
    pub(super) const EMPTY: Self = Self { offer: Offer::Nothing, blocks: Vec::new() };

    pub(super) fn bytes(&self) -> usize {
        self.blocks.iter().map(|block| block.len()).sum()
    }

    fn read(work: &Work<'_>, due: Span, size: PageSize) -> Result<Self> {
        let (log, me) = (work.host.log(), &work.brief.me);
        let first = due.first();
        let (blocks, loss) = read_run(log, me, due, size)?;
        let Some(loss) = loss.filter(|_| blocks.is_empty()) else {
            let offer = Offer::Blocks { first, digests: blocks.iter().map(|block| transfer_digest(block)).collect() };
            return Ok(Self { offer, blocks: blocks.into_iter().map(|block| Arc::new(Recycled(block))).collect() });
        };
        // It has its copies, and may have been trimmed.
        if first <= work.host.enclave().progress()?.watermark {
            return Ok(Self::EMPTY);
        }
        let mut last = first;
        while last < due.last().min(first + MAX_LOST_PER_RESPONSE - 1) && log.read(me, last + 1)? == Err(loss) {
            last += 1;
        }
        let blocks = Span::new(first, last).context("no block is lost")?;
        tracing::warn!("block {blocks} of this node's log is lost before it was replicated; telling the auditor");
        Ok(Self { offer: Offer::Lost { blocks, loss }, ..Self::EMPTY })
    }
}

impl SharedPage {
    /// Either the readable blocks at the beginning of `due`, or the lost ones.
    pub(super) fn read(&self, work: &Work<'_>, due: Span, size: PageSize) -> Result<Page> {
        let mut last_read = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, page)) = last_read.as_ref().filter(|(blocks, _)| *blocks == due) {
            return Ok(page.clone());
        }
        let page = Page::read(work, due, size)?;
        *last_read = (1..=MAX_SHARED_BYTES).contains(&page.bytes()).then(|| (due, page.clone()));
        Ok(page)
    }
}
