//! The host's half of the Logger, as the daemon's threads share it.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use custos_enclave::{Gate, Refusal, Reply, Request};
use custos_evidence::audit::{Custody, Receipt};
use custos_evidence::body::Run;
use custos_evidence::header::{Flags, SignedHeader};
use custos_evidence::{Name, Signed, SignedRoster, Span};
use custos_host::os::priority::{self, Raised};
use custos_protocol::lifecycle::LogState;
use custos_sources::{Batch, Input, Positions};
use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::watch;

use crate::ingest::bookmarks::Bookmarks;
use crate::ingest::deadline::Deadline;
use crate::ingest::delays::Timing;
use crate::ingest::open_block::{ClosedBlock, OpenBlock};

pub(crate) struct Logger {
    open: Mutex<OpenBlock>,
    /// Signalled when the open block gains its first record, falls due or is taken, and when the state changes.
    changed: Condvar,
    state: watch::Sender<LogState>,
    listener: OnceLock<Listener>,
    deadline: Mutex<Deadline>,
    pub(crate) timing: Mutex<Timing>,
    began: Instant,
}

type Listener = Box<dyn Fn(&LogState) + Send + Sync>;

/// Whoever has the enclave may be keeping a source waiting. The lock goes first, and then the priority.
struct Locked<'a> {
    open: MutexGuard<'a, OpenBlock>,
    _raised: Raised,
}

impl Gate for Locked<'_> {
    fn call(&mut self, request: Request<'_>) -> Result<Reply, Refusal> {
        self.open.enclave.call(request)
    }
}

impl Logger {
    /// `enclave` has been started, and `last` is the header in its state.
    pub(crate) fn new(
        mut enclave: Box<dyn Gate + Send>,
        last: Option<SignedHeader>,
        bookmarks: Bookmarks,
    ) -> Result<Self> {
        let state = LogState::at_start(last, enclave.progress()?.watermark);
        let open = OpenBlock::new(enclave, state.head() + 1, bookmarks);
        Ok(Self {
            open: Mutex::new(open),
            changed: Condvar::new(),
            state: watch::Sender::new(state),
            listener: OnceLock::new(),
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

    pub(crate) fn state(&self) -> LogState {
        self.state.borrow().clone()
    }

    pub(crate) fn watch(&self) -> watch::Receiver<LogState> {
        self.state.subscribe()
    }

    /// `listener` gets the state now, and then each change before anyone else can see it. It must not wait.
    pub(crate) fn tell_changes_to(&self, listener: impl Fn(&LogState) + Send + Sync + 'static) {
        self.update(|_, _| _ = self.listener.set(Box::new(listener)));
    }

    pub(crate) fn head(&self) -> u64 {
        self.state.borrow().head()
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
        let slices = batch.records.map(|records| self.deadline().slices(records)).unwrap_or_default();
        let Locked { _raised, mut open } = self.lock();
        let must_wait = |open: &mut OpenBlock| open.must_wait(source, batch, slices.len());
        if self.changed.wait_while_for(&mut open, must_wait, patience).timed_out() {
            return Ok(None);
        }
        ensure!(!open.is_stopping, "the node is shutting down");
        let (due_before, mut numbers) = (open.commit_at, None::<Span>);
        let added = slices.iter().try_for_each(|slice| {
            if numbers.is_some() {
                open.hold_for(source, batch);
                MutexGuard::bump(&mut open);
            }
            let added = open.add_slice(source, time, batch, *slice)?;
            numbers = Some(numbers.map_or(added, |earlier| earlier.hull(added)));
            Ok(())
        });
        let added = added.and_then(|()| open.end_batch(source, batch)).map(|()| open.last_with_records());
        if open.commit_at != due_before || slices.len() > 1 {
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
        let mut locked = self.lock();
        let bookmarks = &mut locked.open.bookmarks;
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
        let Locked { _raised, mut open } = self.lock();
        open.hurry();
        self.changed.notify_all();
        open.last_with_records()
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.lock().open.is_stopping
    }

    /// Blocks the thread until `is_reached`, or for `patience`, and gives the state.
    pub(crate) fn wait_for(&self, is_reached: impl Fn(&LogState) -> bool, patience: Duration) -> LogState {
        self.changed.wait_while_for(&mut self.lock().open, |_| !is_reached(&self.state.borrow()), patience);
        self.state.borrow().clone()
    }

    /// Waits until the open block is due, and has the enclave sign it. `spare` becomes the next block's buffer.
    pub(crate) fn close_when_due(&self, spare: Vec<u8>) -> Result<ClosedBlock, Refusal> {
        let Locked { _raised, mut open } = self.lock();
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

    pub(crate) fn confirm(&self, header: SignedHeader, stored_bytes: usize) -> Result<(), Refusal> {
        self.timing.lock().tell(|delays| delays.handle_commit(header.unchecked().number, self.clock()));
        self.update(|enclave, state| {
            enclave.confirm()?;
            state.handle_commit(header, stored_bytes);
            Ok(())
        })
    }

    pub(crate) fn report_trouble(&self, trouble: String) {
        self.update(|_, state| state.trouble = Some(trouble));
    }

    pub(crate) fn take_receipt(&self, receipt: Signed<Receipt>) -> Result<(), Refusal> {
        let stated = receipt.unchecked().clone();
        self.update(|enclave, state| {
            enclave.take_receipt(receipt)?;
            state.handle_receipt(&stated, enclave.progress()?.watermark);
            self.timing.lock().tell(|delays| {
                if stated.custody == Custody::LossNoted {
                    delays.handle_loss(stated.blocks)
                } else {
                    delays.handle_receipt(stated.blocks, self.clock())
                }
                delays.handle_watermark(state.watermark, self.clock());
            });
            Ok(())
        })
    }

    pub(crate) fn set_roster(&self, roster: &SignedRoster) -> Result<(), Refusal> {
        self.update(|enclave, state| {
            enclave.take_roster(roster)?;
            state.watermark = enclave.progress()?.watermark;
            self.timing.lock().tell(|delays| delays.handle_watermark(state.watermark, self.clock()));
            Ok(())
        })
    }

    fn lock(&self) -> Locked<'_> {
        let _raised = priority::raise();
        Locked { open: self.open.lock(), _raised }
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

    fn update<T>(&self, change: impl FnOnce(&mut dyn Gate, &mut LogState) -> T) -> T {
        let Locked { _raised, mut open } = self.lock();
        let mut state = self.state.borrow().clone();
        let result = change(open.enclave.as_mut(), &mut state);
        if let Some(listener) = self.listener.get() {
            listener(&state);
        }
        self.state.send_replace(state);
        self.changed.notify_all();
        result
    }
}
