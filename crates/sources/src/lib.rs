//! Turns auditd, files, journald, syslog, `custos-capture`, `custos-gateway` and a VM's shared memory into records.
//!
//! A [`Reader`] hands [`Batch`]es to a [`Sink`]. A batch carries the position that its records bring the reader to,
//! and the sink commits both or neither. So a reader that is opened at the committed positions neither loses nor
//! repeats a record, and what it cannot get back it reports as a [`Loss`].

pub mod auditd;
pub mod capture;
mod files;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
pub mod gateway;
mod journald;
mod lines;
mod settings;
mod syslog;
pub mod vitals;
mod vm;
mod waiting;

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::Result;
use custos_evidence::encoding::{Version, decode_versioned, encode};
use custos_evidence::replaced::Replaced;
use custos_evidence::{Name, Timestamp};
pub use lines::Lines;
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use settings::{Endpoint, Input, Settings};
pub use syslog::Inherited;
pub use vm::layout as vm_layout;

/// A reader hands over about this much at a time, so that others get their turn.
const BATCH_BYTES: usize = 128 << 10;

/// What one source has read so far, under keys of its reader's choosing.
pub type Positions = BTreeMap<Vec<u8>, Vec<u8>>;

/// Call `step` until it is idle, then `wait`, and so on. At the end, call `finish`.
pub trait Reader: Send {
    /// Hands over a bounded amount. After an error it may be called again, unless the error is [`Closed`].
    fn step(&mut self, sink: &mut dyn Sink) -> Result<Pace>;

    /// Returns when there may be more to do, or when `alarm` is readable.
    fn wait(&mut self, alarm: BorrowedFd<'_>);

    /// Hands over what exists only in memory, and names what is left behind for good.
    fn finish(&mut self, _: &mut dyn Sink) -> Result<()> {
        Ok(())
    }

    /// What an operator should know, although `step` goes on.
    fn trouble(&self) -> Option<String> {
        None
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    Busy,
    Idle,
}

pub trait Sink {
    /// Waits for room. Gives a ticket for this batch and all before it.
    fn seal(&mut self, batch: Batch<'_>) -> Result<u64, Closed>;

    /// Whether the records up to this ticket are committed.
    fn is_committed(&self, ticket: u64) -> bool;

    /// Commits now, and waits until all so far is durable.
    fn commit(&mut self) -> Result<gateway::Answer, Closed> {
        Err(Closed)
    }

    /// Whether any source of this host has shown a sign for adaptive auditing, since the last call.
    fn take_sign(&mut self) -> bool {
        false
    }
}

/// The sink takes nothing more, and did not take the last batch.
#[derive(Debug)]
pub struct Closed;

#[derive(Default)]
pub struct Batch<'a> {
    /// Their lengths and their bytes.
    pub records: Option<(&'a [u8], &'a [u8])>,
    /// When they arrived, if that was not just now.
    pub time: Option<Timestamp>,
    /// The file or the sender that they came from.
    pub origin: Option<&'a str>,
    pub loss: Option<Loss>,
    pub replacement: Option<Replacement>,
    /// New values for some keys. `None` removes the key.
    pub positions: Vec<(Vec<u8>, Option<Vec<u8>>)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Loss {
    /// `None` if nobody can know how many, or whether there were any.
    pub records: Option<u64>,
    /// One of the words that `docs/sources.md` lists.
    pub cause: &'static str,
    pub detail: String,
}

/// A followed file has other text than was read of it, and no rotation explains that.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Replacement {
    pub file: String,
    /// Whether lines that were sealed have changed.
    pub rewritten: bool,
    /// How many lines were sealed of the old text.
    pub sealed_lines: u64,
    /// How many of the file's next lines are that text again, edited or not.
    pub new_lines: u64,
}

impl Replacement {
    pub fn event(&self, source: &Name) -> Replaced {
        let Self { file, rewritten, sealed_lines, new_lines } = self.clone();
        Replaced { source: source.clone(), file, rewritten, sealed_lines, new_lines }
    }
}

/// What readers need to know of the node that runs them.
pub struct Surroundings {
    /// Where the auditd plugin spools.
    pub spool: PathBuf,
    /// Folders with keys in them, which no pattern and no link may lead into.
    pub private: Vec<PathBuf>,
    pub inherited: Inherited,
}

impl Input {
    /// Fixes the starting point in `sink`, if `positions` has none. It hands over no record and no loss.
    pub fn open(&self, positions: &Positions, around: &Surroundings, sink: &mut dyn Sink) -> Result<Box<dyn Reader>> {
        Ok(match self {
            Self::Auditd => Box::new(auditd::SpoolReader::open(around.spool.clone(), positions)?),
            Self::Capture { socket } => Box::new(capture::Capture::open(socket, positions)?),
            Self::Files(settings) => Box::new(files::Files::open(settings, positions, &around.private, sink)?),
            Self::Gateway { socket, user } => Box::new(gateway::Gateway::open(socket, user, &around.inherited)?),
            Self::Journald(settings) => Box::new(journald::Journal::open(settings, positions, sink)?),
            Self::Vm(settings) => Box::new(vm::Vm::open(settings, positions, &around.private)?),
            Self::Syslog(endpoint) => syslog::open(endpoint, positions, &around.inherited)?,
        })
    }

    /// Looks at this host without changing it. Gives remarks, or the reason why nothing could be read.
    pub fn check(&self, around: &Surroundings) -> Result<Vec<Remark>> {
        match self {
            Self::Auditd => Ok(auditd::check(&around.spool)),
            Self::Capture { socket } => capture::check(socket),
            Self::Files(settings) => Ok(files::check(settings, &around.private)),
            Self::Gateway { user, .. } => gateway::check(user),
            Self::Journald(settings) => journald::check(settings),
            Self::Vm(settings) => vm::check(settings, &around.private),
            Self::Syslog(endpoint) => syslog::check(endpoint),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Remark {
    Fact(String),
    /// It may be as the operator meant it.
    Warning(String),
    /// Something that is configured cannot be read.
    Fault(String),
}

impl Batch<'_> {
    fn of_loss(records: Option<u64>, cause: &'static str, detail: String) -> Self {
        Self { loss: Some(Loss { records, cause, detail }), ..Self::default() }
    }

    fn at(mut self, key: &[u8], position: &impl Serialize) -> Self {
        self.positions.push((key.to_vec(), Some(encode(&(Version::<1>, position)))));
        self
    }
}

/// Empty where the kernel gives none.
fn boot_id() -> &'static str {
    static ID: LazyLock<String> =
        LazyLock::new(|| std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default());
    &ID
}

fn decode_position<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let decoded = decode_versioned::<(Version<1>, T)>(bytes);
    Ok(decoded.map_err(|error| anyhow::anyhow!("its saved position cannot be read: {error}"))?.1)
}

fn saved_position<T: Serialize + DeserializeOwned>(positions: &Positions, key: &[u8]) -> Result<Option<T>> {
    positions.get(key).map(|bytes| decode_position(bytes)).transpose()
}

impl std::fmt::Display for Closed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the source is being closed")
    }
}

impl std::error::Error for Closed {}
