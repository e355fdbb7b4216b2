//! The host's half of the Logger: it keeps the open block's body while the enclave keeps its hash.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use custos_enclave::{Batch, Committed, Gate, Refusal};
use custos_evidence::audit::{Custody, Receipt};
use custos_evidence::body::{FULL_BODY_BYTES, Run, SALT_KEY_BYTES, push_length};
use custos_evidence::header::{Flags, SignedHeader};
use custos_evidence::{Name, Signed, Timestamp};
use parking_lot::{Condvar, MappedMutexGuard, Mutex, MutexGuard};
use tokio::sync::watch;

const MAX_BLOCK_AGE: Duration = Duration::from_secs(1);

pub(crate) struct Logger {
    open: Mutex<Open>,
    /// Signalled when the open block gains its first record, falls due or is taken, and when the marks move.
    changed: Condvar,
    marks: watch::Sender<Marks>,
}

/// How far the log has come.
#[derive(Debug, Clone, Default)]
pub(crate) struct Marks {
    pub(crate) durable: Option<SignedHeader>,
    pub(crate) watermark: u64,
    /// The highest block that passed the watermark as lost and not as replicated, since this start.
    pub(crate) highest_lost: u64,
    /// Why the last commit has not succeeded yet.
    pub(crate) trouble: Option<String>,
}

/// Signed, and still to be made durable.
pub(crate) struct ClosedBlock {
    pub(crate) committed: Committed,
    pub(crate) body: Vec<u8>,
}

struct Open {
    enclave: Box<dyn Gate + Send>,
    number: u64,
    /// Room for the salt key, which the enclave gives out at the commit, and then the runs.
    body: Vec<u8>,
    commit_at: Option<Instant>,
    flags: Flags,
    stopping: bool,
}

impl Marks {
    pub(crate) fn head(&self) -> u64 {
        self.durable.as_ref().map_or(0, |header| header.unchecked().number)
    }
}

impl Logger {
    /// `enclave` has been started, and `last` is the header in its state.
    pub(crate) fn new(mut enclave: Box<dyn Gate + Send>, last: Option<SignedHeader>) -> Result<Self> {
        let marks = Marks { durable: last, watermark: enclave.progress()?.watermark, ..Marks::default() };
        let (number, body) = (marks.head() + 1, vec![0; SALT_KEY_BYTES]);
        let open = Open { enclave, number, body, commit_at: None, flags: Flags::NONE, stopping: false };
        Ok(Self { open: Mutex::new(open), changed: Condvar::new(), marks: watch::Sender::new(marks) })
    }

    /// For calls that leave the open block alone.
    pub(crate) fn enclave(&self) -> MappedMutexGuard<'_, dyn Gate + Send> {
        MutexGuard::map(self.open.lock(), |open| open.enclave.as_mut())
    }

    pub(crate) fn marks(&self) -> watch::Receiver<Marks> {
        self.marks.subscribe()
    }

    pub(crate) fn head(&self) -> u64 {
        self.marks.borrow().head()
    }

    /// Gives the number of the block that the records went into, or `None` if it stayed full for all of `patience`.
    pub(crate) fn append(&self, source: &Name, lengths: &[u8], data: &[u8], patience: Duration) -> Result<Option<u64>> {
        let time = custos_host::now();
        let mut open = self.open.lock();
        let is_full = |open: &mut Open| open.body.len() >= FULL_BODY_BYTES && !open.stopping;
        if self.changed.wait_while_for(&mut open, is_full, patience).timed_out() {
            return Ok(None);
        }
        ensure!(!open.stopping, "the node is shutting down");
        let due_before = open.commit_at;
        open.add(source, time, lengths, data)?;
        if open.commit_at != due_before {
            self.changed.notify_all();
        }
        Ok(Some(open.number))
    }

    /// Adds a record of the node's own, even to a full block, and has it committed now.
    pub(crate) fn record_event(&self, event: &serde_json::Value, flags: Flags) -> Result<u64> {
        let (line, mut lengths, mut open) = (format!("{event}\n"), Vec::new(), self.open.lock());
        ensure!(!open.stopping, "the node is shutting down");
        push_length(&mut lengths, line.len());
        open.add(&Name::own_source(), custos_host::now(), &lengths, line.as_bytes())?;
        open.stopping = flags.has(Flags::STOP);
        open.flags = open.flags.with(flags, true);
        open.commit_at = Some(Instant::now());
        self.changed.notify_all();
        Ok(open.number)
    }

    /// Takes a run that was found unsigned after a crash.
    pub(crate) fn recover(&self, run: &Run<'_>) -> Result<(), Refusal> {
        let mut open = self.open.lock();
        open.add(&run.source, run.time, run.lengths, run.data)?;
        open.flags = open.flags.with(Flags::RECOVERED, true);
        Ok(())
    }

    /// Asks for a commit now, and gives the number of the last block that has any record.
    pub(crate) fn hurry(&self) -> u64 {
        let mut open = self.open.lock();
        if open.commit_at.is_none() {
            return open.number - 1;
        }
        open.commit_at = Some(Instant::now());
        self.changed.notify_all();
        open.number
    }

    /// Blocks the thread until `is_reached`, or for `patience`, and gives the marks.
    pub(crate) fn wait_for(&self, is_reached: impl Fn(&Marks) -> bool, patience: Duration) -> Marks {
        self.changed.wait_while_for(&mut self.open.lock(), |_| !is_reached(&self.marks.borrow()), patience);
        self.marks.borrow().clone()
    }

    /// Waits until the open block is due, and has the enclave sign it. `spare` becomes the next block's buffer.
    pub(crate) fn close_when_due(&self, mut spare: Vec<u8>) -> Result<ClosedBlock, Refusal> {
        let mut open = self.open.lock();
        loop {
            match open.commit_at {
                Some(due) if due <= Instant::now() => break,
                Some(due) => drop(self.changed.wait_until(&mut open, due)),
                None => self.changed.wait(&mut open),
            }
        }
        let flags = std::mem::take(&mut open.flags);
        let committed = open.enclave.commit(flags)?;
        spare.resize(SALT_KEY_BYTES, 0);
        let mut body = std::mem::replace(&mut open.body, spare);
        body[..SALT_KEY_BYTES].copy_from_slice(&committed.salt_key);
        (open.number, open.commit_at) = (open.number + 1, None);
        self.changed.notify_all();
        Ok(ClosedBlock { committed, body })
    }

    pub(crate) fn confirm(&self, header: SignedHeader) -> Result<(), Refusal> {
        self.update(|enclave, marks| enclave.confirm().map(|()| (marks.durable, marks.trouble) = (Some(header), None)))
    }

    pub(crate) fn report_trouble(&self, trouble: String) {
        self.update(|_, marks| marks.trouble = Some(trouble));
    }

    pub(crate) fn take_receipt(&self, receipt: Signed<Receipt>) -> Result<(), Refusal> {
        let Receipt { blocks, custody, .. } = *receipt.unchecked();
        self.update(|enclave, marks| {
            enclave.take_receipt(receipt)?;
            marks.watermark = enclave.progress()?.watermark;
            if custody == Custody::LossNoted {
                marks.highest_lost = marks.highest_lost.max(blocks.last());
            }
            Ok(())
        })
    }

    pub(crate) fn set_roster(&self, roster: &[u8]) -> Result<(), Refusal> {
        self.update(|enclave, marks| {
            enclave.set_roster(serde_bytes::Bytes::new(roster))?;
            marks.watermark = enclave.progress()?.watermark;
            Ok(())
        })
    }

    fn update<T>(&self, change: impl FnOnce(&mut dyn Gate, &mut Marks) -> T) -> T {
        let mut open = self.open.lock();
        let mut marks = self.marks.borrow().clone();
        let result = change(open.enclave.as_mut(), &mut marks);
        self.marks.send_replace(marks);
        self.changed.notify_all();
        result
    }
}

impl Open {
    fn add(&mut self, source: &Name, time: Timestamp, lengths: &[u8], data: &[u8]) -> Result<(), Refusal> {
        let numbers = self.enclave.append(Batch { source: source.clone(), time, lengths, data })?;
        Run { source: source.clone(), first_number: numbers.first(), time, lengths, data }.append_to(&mut self.body);
        if self.body.len() >= FULL_BODY_BYTES {
            self.commit_at = Some(Instant::now());
        }
        self.commit_at.get_or_insert_with(|| Instant::now() + MAX_BLOCK_AGE);
        Ok(())
    }
}
