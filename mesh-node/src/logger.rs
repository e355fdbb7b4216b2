//! The host's half of the Logger, as the daemon's threads share it.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use custos_enclave::{Gate, Refusal, Reply, Request};
use custos_evidence::audit::{Custody, Receipt};
use custos_evidence::body::Run;
use custos_evidence::header::{Flags, SignedHeader};
use custos_evidence::{Name, Signed, Span};
use custos_host::priority::{self, Raised};
use custos_sources::{Batch, Input, Positions};
use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::watch;

use crate::bookmarks::Bookmarks;
use crate::deadline::Deadline;
use crate::delays::Timing;
use crate::open_block::{ClosedBlock, OpenBlock};

const RECEIPTS_REMEMBERED: usize = 64;

pub(crate) struct Logger {
    open: Mutex<OpenBlock>,
    /// Signalled when the open block gains its first record, falls due or is taken, and when the marks move.
    changed: Condvar,
    marks: watch::Sender<Marks>,
    deadline: Mutex<Deadline>,
    pub(crate) timing: Mutex<Timing>,
    began: Instant,
}

/// How far the log has come.
#[derive(Debug, Clone, Default)]
pub(crate) struct Marks {
    pub(crate) durable: Option<SignedHeader>,
    pub(crate) watermark: u64,
    /// The state on disk has this watermark at least.
    pub(crate) sealed_watermark: u64,
    /// The watermark at the last commit, which the next one is sure to seal.
    watermark_to_seal: u64,
    /// The highest block that passed the watermark as lost and not as replicated, since this start.
    pub(crate) highest_lost: u64,
    /// The blocks of the latest receipts.
    held: VecDeque<Span>,
    /// The last block since this start that tells of dropped records.
    pub(crate) last_drop: Option<SignedHeader>,
    /// The last block since this start that tells of a rewritten file.
    pub(crate) last_rewrite: Option<SignedHeader>,
    /// Why the last commit has not succeeded yet.
    pub(crate) trouble: Option<String>,
}

/// Whoever has the enclave may be keeping a source waiting. The lock goes first, and then the priority.
struct Turn<'a> {
    open: MutexGuard<'a, OpenBlock>,
    _raised: Raised,
}

impl Gate for Turn<'_> {
    fn call(&mut self, request: Request<'_>) -> Result<Reply, Refusal> {
        self.open.enclave.call(request)
    }
}

impl Marks {
    pub(crate) fn has_a_copy(&self, block: u64) -> bool {
        block <= self.watermark || self.held.iter().any(|held| held.contains(block))
    }

    pub(crate) fn head(&self) -> u64 {
        self.durable.as_ref().map_or(0, |header| header.unchecked().number)
    }
}

impl Logger {
    /// `enclave` has been started, and `last` is the header in its state.
    pub(crate) fn new(
        mut enclave: Box<dyn Gate + Send>,
        last: Option<SignedHeader>,
        bookmarks: Bookmarks,
    ) -> Result<Self> {
        let watermark = enclave.progress()?.watermark;
        let marks = Marks {
            durable: last,
            watermark,
            sealed_watermark: watermark,
            watermark_to_seal: watermark,
            ..Marks::default()
        };
        let open = OpenBlock::new(enclave, marks.head() + 1, bookmarks);
        Ok(Self {
            open: Mutex::new(open),
            changed: Condvar::new(),
            marks: watch::Sender::new(marks),
            deadline: Mutex::default(),
            timing: Mutex::default(),
            began: Instant::now(),
        })
    }

    /// A monotonic clock.
    pub(crate) fn clock(&self) -> Duration {
        self.began.elapsed()
    }

    pub(crate) fn deadline(&self) -> Deadline {
        *self.deadline.lock()
    }

    pub(crate) fn set_deadline(&self, deadline: Deadline) {
        *self.deadline.lock() = deadline;
    }

    /// For calls that leave the open block alone.
    pub(crate) fn enclave(&self) -> impl Gate {
        self.lock()
    }

    pub(crate) fn marks(&self) -> watch::Receiver<Marks> {
        self.marks.subscribe()
    }

    pub(crate) fn head(&self) -> u64 {
        self.marks.borrow().head()
    }

    /// Gives the last block that has any record, and these records' numbers. `None` if there was no room for all of
    /// `patience`.
    pub(crate) fn append(
        &self,
        source: &Name,
        batch: &Batch<'_>,
        patience: Duration,
    ) -> Result<Option<(u64, Option<Span>)>> {
        let time = batch.time.unwrap_or_else(custos_host::now);
        let turns = batch.records.map(|records| self.deadline().turns(records)).unwrap_or_default();
        let Turn { _raised, mut open } = self.lock();
        let must_wait = |open: &mut OpenBlock| open.must_wait(source, batch, turns.len());
        if self.changed.wait_while_for(&mut open, must_wait, patience).timed_out() {
            return Ok(None);
        }
        ensure!(!open.is_stopping, "the node is shutting down");
        let (due_before, mut numbers) = (open.commit_at, None::<Span>);
        let added = turns.iter().try_for_each(|turn| {
            if numbers.is_some() {
                open.hold_for(source, batch);
                MutexGuard::bump(&mut open);
            }
            let added = open.add_turn(source, time, batch, *turn)?;
            numbers = Some(numbers.map_or(added, |earlier| earlier.hull(added)));
            Ok(())
        });
        let added = added.and_then(|()| open.end_batch(source, batch)).map(|()| open.last_with_records());
        if open.commit_at != due_before || turns.len() > 1 {
            self.changed.notify_all();
        }
        // Or a flood would take the lock back before a waiting source has woken.
        MutexGuard::unlock_fair(open);
        Ok(Some((added?, numbers)))
    }

    /// Adds a record of the node's own, and leaves the commit to others.
    pub(crate) fn note_event(&self, event: &serde_json::Value) -> Result<u64> {
        self.change(&mut self.lock().open, |open| open.add_own(event))
    }

    /// Adds a record of the node's own, even to a full block, and has it committed now.
    pub(crate) fn record_event(&self, event: &serde_json::Value, flags: Flags) -> Result<u64> {
        self.change(&mut self.lock().open, |open| open.add_event(event, flags))
    }

    /// Seals every difference between these sources and the ones declared before.
    pub(crate) fn declare(&self, sources: &BTreeMap<Name, Vec<Input>>) -> Result<u64> {
        self.change(&mut self.lock().open, |open| {
            open.bookmarks.declare(sources).iter().try_for_each(|event| open.add_event(event, Flags::NONE))
        })
    }

    /// As of the last record taken, which may not be committed yet.
    pub(crate) fn positions(&self, source: &Name, input: &Input) -> Positions {
        let mut turn = self.lock();
        let bookmarks = &mut turn.open.bookmarks;
        if *input == Input::Auditd {
            bookmarks.claim(source, custos_sources::auditd::POSITION_KEY);
        }
        bookmarks.positions(source)
    }

    /// Takes a run that was found unsigned after a crash, unless its source will read it again. Says whether it did.
    pub(crate) fn recover(&self, run: &Run<'_>) -> bool {
        self.lock().open.recover(run)
    }

    /// Asks for a commit now, and gives the number of the last block that has any record.
    pub(crate) fn hurry(&self) -> u64 {
        let Turn { _raised, mut open } = self.lock();
        open.hurry();
        self.changed.notify_all();
        open.last_with_records()
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.lock().open.is_stopping
    }

    /// Blocks the thread until `is_reached`, or for `patience`, and gives the marks.
    pub(crate) fn wait_for(&self, is_reached: impl Fn(&Marks) -> bool, patience: Duration) -> Marks {
        self.changed.wait_while_for(&mut self.lock().open, |_| !is_reached(&self.marks.borrow()), patience);
        self.marks.borrow().clone()
    }

    /// Waits until the open block is due, and has the enclave sign it. `spare` becomes the next block's buffer.
    pub(crate) fn close_when_due(&self, spare: Vec<u8>) -> Result<ClosedBlock, Refusal> {
        let Turn { _raised, mut open } = self.lock();
        loop {
            match open.commit_at {
                Some(due) if due <= Instant::now() => {
                    if open.may_close() {
                        break;
                    }
                    self.changed.wait(&mut open);
                }
                Some(due) => drop(self.changed.wait_until(&mut open, due)),
                None => self.changed.wait(&mut open),
            }
        }
        open.close(spare).inspect(|_| _ = self.changed.notify_all())
    }

    pub(crate) fn confirm(&self, header: SignedHeader) -> Result<(), Refusal> {
        self.timing.lock().tell(|delays| delays.handle_commit(header.unchecked().number, self.clock()));
        self.update(|enclave, marks| {
            enclave.confirm()?;
            if header.unchecked().flags.has(Flags::DROPPED) {
                marks.last_drop = Some(header.clone());
            }
            if header.unchecked().flags.has(Flags::REWRITTEN) {
                marks.last_rewrite = Some(header.clone());
            }
            marks.sealed_watermark = std::mem::replace(&mut marks.watermark_to_seal, marks.watermark);
            (marks.durable, marks.trouble) = (Some(header), None);
            Ok(())
        })
    }

    pub(crate) fn report_trouble(&self, trouble: String) {
        self.update(|_, marks| marks.trouble = Some(trouble));
    }

    pub(crate) fn take_receipt(&self, receipt: Signed<Receipt>) -> Result<(), Refusal> {
        let Receipt { blocks, custody, .. } = *receipt.unchecked();
        self.update(|enclave, marks| {
            enclave.take_receipt(receipt)?;
            marks.watermark = enclave.progress()?.watermark;
            let is_loss = custody == Custody::LossNoted;
            if is_loss {
                marks.highest_lost = marks.highest_lost.max(blocks.last());
            } else {
                marks.held.truncate(RECEIPTS_REMEMBERED - 1);
                marks.held.push_front(blocks);
            }
            self.timing.lock().tell(|delays| {
                if is_loss {
                    delays.handle_loss(blocks)
                } else {
                    delays.handle_receipt(blocks, self.clock())
                }
                delays.handle_watermark(marks.watermark, self.clock());
            });
            Ok(())
        })
    }

    pub(crate) fn set_roster(&self, roster: &[u8]) -> Result<(), Refusal> {
        self.update(|enclave, marks| {
            enclave.set_roster(serde_bytes::Bytes::new(roster))?;
            marks.watermark = enclave.progress()?.watermark;
            self.timing.lock().tell(|delays| delays.handle_watermark(marks.watermark, self.clock()));
            Ok(())
        })
    }

    fn lock(&self) -> Turn<'_> {
        let _raised = priority::raise();
        Turn { open: self.open.lock(), _raised }
    }

    fn change(&self, open: &mut OpenBlock, change: impl FnOnce(&mut OpenBlock) -> Result<(), Refusal>) -> Result<u64> {
        ensure!(!open.is_stopping, "the node is shutting down");
        let due_before = open.commit_at;
        let changed = change(open);
        if open.commit_at != due_before {
            self.changed.notify_all();
        }
        Ok(changed.map(|()| open.last_with_records())?)
    }

    fn update<T>(&self, change: impl FnOnce(&mut dyn Gate, &mut Marks) -> T) -> T {
        let Turn { _raised, mut open } = self.lock();
        let mut marks = self.marks.borrow().clone();
        let result = change(open.enclave.as_mut(), &mut marks);
        self.marks.send_replace(marks);
        self.changed.notify_all();
        result
    }
}
