//! How far a node's own log has come. The host keeps it beside the enclave, and gives the machine a copy of each change.

use std::collections::VecDeque;

use custos_evidence::Span;
use custos_evidence::audit::{Custody, Receipt};
use custos_evidence::header::{Flags, SignedHeader};

const RECEIPTS_REMEMBERED: usize = 64;

#[derive(Debug, Clone, Default)]
pub struct LogState {
    pub durable: Option<SignedHeader>,
    pub watermark: u64,
    /// The stored bodies since this start.
    pub(crate) committed_bytes: u64,
    /// The state on disk has this watermark at least.
    pub(crate) sealed_watermark: u64,
    /// The watermark at the last commit, which the next one is sure to seal.
    watermark_to_seal: u64,
    /// The highest block that passed the watermark as lost and not as replicated, since this start.
    pub highest_lost: u64,
    /// The blocks of the latest receipts.
    held: VecDeque<Span>,
    /// The last block since this start that tells of dropped records.
    pub(crate) last_drop: Option<SignedHeader>,
    /// The last block since this start that tells of a rewritten file.
    pub(crate) last_rewrite: Option<SignedHeader>,
    /// Why the last commit has not succeeded yet.
    pub trouble: Option<String>,
}

impl LogState {
    /// As the sealed state has it.
    pub fn at_start(durable: Option<SignedHeader>, watermark: u64) -> Self {
        Self { durable, watermark, sealed_watermark: watermark, watermark_to_seal: watermark, ..Self::default() }
    }

    /// The last durable block.
    pub fn head(&self) -> u64 {
        self.durable.as_ref().map_or(0, |header| header.unchecked().number)
    }

    pub fn has_a_copy(&self, block: u64) -> bool {
        block <= self.watermark || self.held.iter().any(|held| held.contains(block))
    }

    pub fn handle_commit(&mut self, header: SignedHeader, stored_bytes: usize) {
        self.committed_bytes += stored_bytes as u64;
        let flags = header.unchecked().flags;
        if flags.has(Flags::DROPPED) {
            self.last_drop = Some(header.clone());
        }
        if flags.has(Flags::REWRITTEN) {
            self.last_rewrite = Some(header.clone());
        }
        self.sealed_watermark = std::mem::replace(&mut self.watermark_to_seal, self.watermark);
        self.durable = Some(header);
        self.trouble = None;
    }

    /// The enclave has taken the receipt, and `watermark` is what it has now.
    pub fn handle_receipt(&mut self, receipt: &Receipt, watermark: u64) {
        self.watermark = watermark;
        if receipt.custody == Custody::LossNoted {
            self.highest_lost = self.highest_lost.max(receipt.blocks.last());
        } else {
            self.held.truncate(RECEIPTS_REMEMBERED - 1);
            self.held.push_front(receipt.blocks);
        }
    }
}
