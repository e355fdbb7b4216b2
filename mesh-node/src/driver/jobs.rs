//! The real enclave and the real disks, as the node machine's jobs see them.

use std::sync::Arc;

use anyhow::Result;
use custos_enclave::{Gate, Refusal};
use custos_evidence::audit::Receipt;
use custos_evidence::block::RecentBlocks;
use custos_evidence::header::Flags;
use custos_evidence::{Signed, SignedRoster, Timestamp};
use custos_protocol::host::{Host, Shelf};
use custos_store::Store;

use crate::ingest::logger::Logger;

pub(crate) struct ThisHost {
    pub(crate) logger: Arc<Logger>,
    pub(crate) store: Arc<Store>,
    pub(crate) recent_blocks: RecentBlocks,
}

impl Host for ThisHost {
    fn wall_clock(&self) -> Timestamp {
        custos_host::now()
    }

    fn enclave(&self) -> Box<dyn Gate + '_> {
        Box::new(self.logger.enclave())
    }

    fn set_roster(&self, roster: &SignedRoster) -> Result<(), Refusal> {
        self.logger.set_roster(roster)
    }

    fn take_receipt(&self, receipt: Signed<Receipt>) -> Result<(), Refusal> {
        self.logger.take_receipt(receipt)
    }

    fn hurry(&self) -> u64 {
        self.logger.hurry()
    }

    fn record_event(&self, event: &serde_json::Value, flags: Flags) -> Result<u64> {
        self.logger.record_event(event, flags)
    }

    fn open_index(&self) -> Result<()> {
        self.store.open_index()
    }

    fn log(&self) -> &dyn Shelf {
        &self.store.log
    }

    fn replicas(&self) -> &dyn Shelf {
        &self.store.replicas
    }

    fn recent_blocks(&self) -> Option<&RecentBlocks> {
        Some(&self.recent_blocks)
    }

    fn release_memory(&self) {
        custos_evidence::release_scratch();
    }
}
