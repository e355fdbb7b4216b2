//! Taking blocks from the node that writes them. Each is verified, so the node can only keep them back or fork.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use custos_evidence::audit::MAX_PAGE_BLOCKS;
use custos_evidence::reading::Reading;
use custos_evidence::{NodeId, Span};
use custos_net::Error;
use custos_protocol::wire::{MAX_MESSAGE_BYTES, PAGE_BYTES, Request};
use tokio::time::Instant;

use super::taking::Way;
use super::{LONGEST_PAUSE, SHORTEST_PAUSE, Tail};
use crate::reader::Reader;

/// How often a node of release 0.1 is asked for its head, since it cannot be asked to wait.
const POLL_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Origin {
    next_try: Instant,
    next_pause: Duration,
    is_slow: bool,
    pub(super) was_out_of_sight: bool,
}

impl Origin {
    pub(super) fn new() -> Self {
        Self { next_try: Instant::now(), next_pause: SHORTEST_PAUSE, is_slow: false, was_out_of_sight: true }
    }

    /// The node's word on its last block, once that is not `known` or `patience` is over. `None` if it fails, or has lately.
    pub(super) async fn await_head(
        &mut self,
        reader: &Reader,
        log: &NodeId,
        known: u64,
        patience: Duration,
    ) -> Option<u64> {
        let node = reader.fleet().active(log).filter(|_| self.pause().is_zero())?;
        let (began, request) = (Instant::now(), Request::Await { known, patience_ms: patience.as_millis() as u32 });
        let head =
            match reader.net.ask::<u64>(node.into(), &request, MAX_MESSAGE_BYTES, patience + reader.timeout).await {
                Ok((head, _)) => Some(head.min(Span::MAX - 1)),
                Err(Error::Closed) => {
                    reader.head_of(log).await.ok().flatten().map(|head| head.unchecked().header.number)
                }
                Err(_) => None,
            };
        match head {
            None => self.handle_failure(),
            Some(head) if head == known => {
                self.next_pause = SHORTEST_PAUSE;
                tokio::time::sleep_until(began + patience.min(POLL_EVERY)).await;
            }
            Some(_) => {}
        }
        head
    }

    /// Until it is worth asking again.
    pub(super) fn pause(&self) -> Duration {
        self.next_try - Instant::now()
    }

    pub(super) fn handle_failure(&mut self) {
        self.was_out_of_sight = true;
        self.next_try = Instant::now() + self.next_pause;
        self.next_pause = LONGEST_PAUSE.min(self.next_pause * 2);
    }
}

impl Tail {
    /// Takes one page. Says whether it was all that an honest node gives, so that none can hold the log up by trickling.
    pub(super) async fn take_from_origin(&mut self, head: u64) -> Result<bool> {
        let (shared, reader, log) = (Arc::clone(&self.shared), self.reader().await?, self.log.clone());
        let wanted = Span::new(self.cursor.next, head.min(self.cursor.next + MAX_PAGE_BLOCKS as u64 - 1));
        let Some((node, wanted)) = reader.fleet().active(&log).zip(wanted) else { return Ok(false) };
        let transfer = || reader.page(node, &log, wanted, reader.timeout);
        let (page, _place) = shared.lanes.transfer(&mut self.origin.is_slow, transfer).await?;
        let blocks = page.map(|(_, blocks)| blocks).unwrap_or_default();
        let (sent, bytes) = (blocks.len(), blocks.iter().map(Vec::len).sum::<usize>());
        let readings = self.verify(&reader, blocks, wanted.first()).await?;
        let is_whole = readings.len() == sent && (sent as u64 == wanted.count() || bytes >= PAGE_BYTES);
        for reading in readings {
            if self.rewind_if_forked(&reader, &reading).await? {
                return Ok(true);
            }
            self.take(&reader, reading, Way::InOrder, None).await?;
        }
        if is_whole {
            self.origin.next_pause = SHORTEST_PAUSE
        } else {
            self.origin.handle_failure()
        }
        Ok(is_whole)
    }

    pub(super) async fn block_of_origin(&mut self, reader: &Reader, number: u64) -> Result<Option<Reading>> {
        let Some((node, wanted)) = reader.fleet().active(&self.log).zip(Span::single(number)) else { return Ok(None) };
        let Ok((_, blocks)) = reader.page(node, &self.log, wanted, reader.timeout).await else { return Ok(None) };
        Ok(self.verify(reader, blocks, number).await?.pop())
    }

    /// Up to the first bad one.
    async fn verify(&mut self, reader: &Reader, blocks: Vec<Vec<u8>>, first: u64) -> Result<Vec<Reading>> {
        let (reader, log, mut cache) = (reader.clone(), self.log.clone(), std::mem::take(&mut self.cache));
        let verify = move || {
            let read = |(block, number): (Vec<u8>, u64)| reader.read(&block, &log, number, &mut cache).ok();
            (blocks.into_iter().zip(first..).map_while(read).collect(), cache)
        };
        let (readings, cache) = tokio::task::spawn_blocking(verify).await?;
        self.cache = cache;
        Ok(readings)
    }
}
