//! What a running node has around its machine: the real enclave core, the open block, and the commit under way.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::{Result, ensure};
use custos_enclave::{Batch, Committed, Enclave, Gate, Refusal, Reply, Request};
use custos_evidence::audit::Receipt;
use custos_evidence::block::RecentBlocks;
use custos_evidence::body::{Run, push_length};
use custos_evidence::header::Flags;
use custos_evidence::{Name, Signed, SignedRoster, Timestamp};
use custos_protocol::Node;
use custos_protocol::audit::VitalSigns;
use custos_protocol::host::{Host, Shelf};
use custos_protocol::lifecycle::{LogState, pack_body};

use super::driver::Process;
use super::keys::Seeded;
use super::shelf::{Disk, MemoryShelf};

pub(crate) struct Daemon {
    pub(crate) process: Process<Node>,
    pub(crate) equipment: Equipment,
    pub(super) vital_signs: VitalSigns,
    /// When the open block is to be committed.
    pub(super) commit_at: Option<std::time::Duration>,
}

/// What the machine's jobs run on.
pub(crate) struct Equipment {
    pub(crate) logger: RefCell<Logger>,
    pub(super) disk: Rc<Disk>,
    pub(super) log: Rc<MemoryShelf>,
    pub(super) replicas: Rc<MemoryShelf>,
}

pub(crate) struct Logger {
    pub(crate) enclave: Enclave<Seeded>,
    pub(crate) state: LogState,
    pub(super) open: OpenBlock,
    /// Signed, and on its way to the disk.
    pub(super) closed: Option<ClosedBlock>,
    pub(crate) is_stopping: bool,
    /// As root can have it do.
    pub(crate) encrypts_nonsense: bool,
    pub(super) news: News,
}

#[derive(Default)]
pub(super) struct OpenBlock {
    pub(super) number: u64,
    runs: Vec<u8>,
    pub(super) flags: Flags,
    /// Not counting the node's own events.
    records: u64,
    pub(super) is_due: bool,
}

pub(super) struct ClosedBlock {
    pub(super) committed: Committed,
    pub(super) body: Vec<u8>,
    pub(super) stored_body: Vec<u8>,
    pub(super) records: u64,
    pub(super) steps_done: usize,
}

/// What the world has not looked at yet.
#[derive(Default)]
pub(super) struct News {
    pub(super) has_state_changed: bool,
    pub(super) receipts: Vec<Receipt>,
}

impl Logger {
    pub(super) fn new(enclave: Enclave<Seeded>, state: LogState) -> Self {
        let open = OpenBlock { number: state.head() + 1, ..OpenBlock::default() };
        Self { enclave, state, open, closed: None, is_stopping: false, encrypts_nonsense: false, news: News::default() }
    }

    /// Gives the number of the record's block.
    pub(crate) fn add_record(&mut self, source: Name, record: &[u8], time: Timestamp) -> Result<u64> {
        let mut lengths = Vec::new();
        push_length(&mut lengths, record.len());
        self.add_run(&Run { source, first_number: 0, time, lengths: &lengths, data: record })
    }

    pub(super) fn add_run(&mut self, run: &Run<'_>) -> Result<u64> {
        ensure!(!self.is_stopping, "the node is shutting down");
        let (source, time, lengths, data) = (run.source.clone(), run.time, run.lengths, run.data);
        let numbers = self.enclave.append(Batch { source: source.clone(), time, lengths, data })?;
        if !source.is_own_source() {
            self.open.records += numbers.count();
        }
        Run { source, first_number: numbers.first(), time, lengths, data }.append_to(&mut self.open.runs);
        Ok(self.open.number)
    }

    pub(super) fn has_records(&self) -> bool {
        !self.open.runs.is_empty()
    }

    /// Has the enclave sign the open block, unless it is empty or the one before is still on its way.
    pub(super) fn close_block(&mut self) -> Result<()> {
        if self.closed.is_none() && self.has_records() {
            let committed = self.enclave.commit(self.open.flags)?;
            let next = OpenBlock { number: self.open.number + 1, ..OpenBlock::default() };
            let OpenBlock { runs, records, .. } = std::mem::replace(&mut self.open, next);
            let body = [&committed.salt_key[..], &runs].concat();
            let packed: &[u8] = if self.encrypts_nonsense { b"nonsense" } else { &body };
            let stored_body = pack_body(&mut self.enclave, committed.header.unchecked(), packed)?;
            self.closed = Some(ClosedBlock { committed, body, stored_body, records, steps_done: 0 });
        }
        Ok(())
    }

    fn watermark(&mut self) -> Result<u64, Refusal> {
        self.news.has_state_changed = true;
        Ok(self.enclave.progress()?.watermark)
    }
}

struct Borrowed<'a>(&'a RefCell<Logger>);

impl Gate for Borrowed<'_> {
    fn call(&mut self, request: Request<'_>) -> Result<Reply, Refusal> {
        self.0.borrow_mut().enclave.call(request)
    }
}

impl Host for Equipment {
    fn wall_clock(&self) -> Timestamp {
        self.disk.time.get()
    }

    fn enclave(&self) -> Box<dyn Gate + '_> {
        Box::new(Borrowed(&self.logger))
    }

    fn set_roster(&self, roster: &SignedRoster) -> Result<(), Refusal> {
        let logger = &mut *self.logger.borrow_mut();
        logger.enclave.take_roster(roster)?;
        logger.state.watermark = logger.watermark()?;
        Ok(())
    }

    fn take_receipt(&self, receipt: Signed<Receipt>) -> Result<(), Refusal> {
        let stated = receipt.unchecked().clone();
        self.enclave().take_receipt(receipt)?;
        let logger = &mut *self.logger.borrow_mut();
        let watermark = logger.watermark()?;
        logger.state.handle_receipt(&stated, watermark);
        logger.news.receipts.push(stated);
        Ok(())
    }

    fn hurry(&self) -> u64 {
        let logger = &mut *self.logger.borrow_mut();
        logger.open.is_due = logger.has_records();
        logger.open.number - u64::from(!logger.has_records())
    }

    fn record_event(&self, event: &serde_json::Value, flags: Flags) -> Result<u64> {
        let logger = &mut *self.logger.borrow_mut();
        let block = logger.add_record(Name::own_source(), format!("{event}\n").as_bytes(), self.wall_clock())?;
        logger.open.flags = logger.open.flags.with(flags, true);
        logger.open.is_due = true;
        logger.is_stopping = flags.has(Flags::STOP);
        Ok(block)
    }

    fn open_index(&self) -> Result<()> {
        Ok(())
    }

    fn log(&self) -> &dyn Shelf {
        &*self.log
    }

    fn replicas(&self) -> &dyn Shelf {
        &*self.replicas
    }

    fn recent_blocks(&self) -> Option<&RecentBlocks> {
        None
    }
}
