//! Start-up, and the thread that makes blocks durable.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use custos_enclave::{Gate, Refusal, Reply, Request, Started};
use custos_evidence::Digest;
use custos_evidence::header::{Flags, SignedHeader};
use custos_evidence::spare::Recycled;
use custos_evidence::stored::StoredBlock;
use custos_host::cli::terminal;
use custos_host::fleet::fleet_file::FLEET_FILE;
use custos_protocol::lifecycle::{self, CommitStep};
use custos_store::{StateFile, Store};
use serde_bytes::Bytes;

use crate::backend;
use crate::backend::sealing_key;
use crate::backend::traces::without_trace;
use crate::config::folder::Folder;
use crate::ingest::bookmarks::Bookmarks;
use crate::ingest::logger::Logger;
use crate::ingest::open_block::ClosedBlock;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const LOST_STATE_CURE: &str =
    "its keys are lost. `custos-node recover` makes new ones, and its log so far stays fetchable";

pub(crate) struct Running {
    pub(crate) logger: Arc<Logger>,
    pub(crate) started: Started,
    /// It may not be durable yet, and must not leave the host before it is.
    pub(crate) start_header: SignedHeader,
    /// Ends after the stop block, and gives back the state file.
    pub(crate) thread: JoinHandle<StateFile>,
}

pub(crate) fn start(folder: &Folder, fleet: &Digest, store: Arc<Store>) -> Result<Running> {
    let lost = || format!("{} holds no usable state; {LOST_STATE_CURE}", folder.state().display());
    let (state, sealed) = StateFile::open(&folder.state())?.with_context(lost)?;
    let mut enclave = backend::load(folder)?;
    let started = match enclave.start(Bytes::new(&sealed)) {
        Err(Refusal::CannotUnseal) if backend::Kind::of(folder)? == backend::Kind::Sgx => {
            bail!(
                "{}. Try the custos-node that last ran here. If that fails too, {LOST_STATE_CURE}",
                Refusal::CannotUnseal
            )
        }
        Err(Refusal::CannotUnseal) if sealing_key::from_credential()?.is_some() => {
            bail!(sealing_key::wrong_credential())
        }
        Err(Refusal::CannotUnseal) => bail!(lost()),
        Err(Refusal::Left) => {
            folder.mark_as_left();
            bail!(Refusal::Left)
        }
        started => started?,
    };
    drop(sealed);
    ensure!(
        started.fleet == *fleet,
        "{FLEET_FILE} in {} is another fleet's; put back the one that `init` used",
        folder.0.display()
    );
    let logger = Arc::new(Logger::new(enclave, started.last_header.clone(), Bookmarks::decode(&state.positions)?)?);

    let recovery = without_trace(|| {
        let key = logger.enclave().body_key()?.key;
        lifecycle::recover(&store.log, &started, &key, |run| logger.recover(run))
    })?;
    if started.unclean {
        let recovered = terminal::count(recovery.records, "unsigned record");
        tracing::warn!("the last run ended without a shutdown; recovered {recovered}");
    }
    logger.record_event(&recovery.start_event, recovery.flags)?;
    let first = logger.close_when_due(Vec::new())?;
    let start_header = first.committed.header.clone();

    let committer = Committer { logger: Arc::clone(&logger), store, state };
    let thread = thread::Builder::new().name("committer".into()).spawn(move || committer.run(first))?;
    Ok(Running { logger, started, start_header, thread })
}

struct Committer {
    logger: Arc<Logger>,
    store: Arc<Store>,
    state: StateFile,
}

impl Committer {
    fn run(mut self, first: ClosedBlock) -> StateFile {
        if let Err(error) = self.commit_until_stop(first) {
            // Only a failing enclave gets here. A restart is the cure, and logging must not just stop.
            tracing::error!("cannot commit: {error:#}");
            std::process::exit(2);
        }
        self.state
    }

    fn commit_until_stop(&mut self, mut closed: ClosedBlock) -> Result<()> {
        loop {
            let ClosedBlock { committed, mut body, bookmarks } = closed;
            if let Some(bookmarks) = bookmarks {
                self.state.positions = bookmarks;
            }
            let logger = &self.logger;
            let stored =
                without_trace(|| lifecycle::pack_body(&mut CallByCall(logger), committed.header.unchecked(), &body))?;
            if committed.header.unchecked().is_encrypted() {
                // The buffer is used again, and on a quiet host most of it would keep these records for long. After the
                // syncs it would no longer be in the cache.
                body.fill(0);
            }
            let stored = Recycled(stored);
            let block = StoredBlock { header: committed.header, body: &stored };
            for step in CommitStep::IN_ORDER {
                until_done(logger, || match step {
                    CommitStep::SyncBody => self.store.log.begin_block(block.header.unchecked().number, &stored),
                    CommitStep::ReplaceState => self.state.replace(&committed.sealed),
                    CommitStep::AddHeader => self.store.log.finish_block(&block),
                });
            }
            drop(committed.sealed);
            let is_last = block.header.unchecked().flags.has(Flags::STOP);
            logger.confirm(block.header, stored.len())?;
            if is_last {
                return Ok(());
            }
            drop(stored);
            closed = logger.close_when_due(body)?;
        }
    }
}

/// It has the enclave only during each call, so that the sources do not wait while a body is encrypted.
struct CallByCall<'a>(&'a Logger);

impl Gate for CallByCall<'_> {
    fn call(&mut self, request: Request<'_>) -> Result<Reply, Refusal> {
        self.0.enclave().call(request)
    }
}

/// A full disk holds the log up. It loses nothing, and logging resumes when there is room.
fn until_done(logger: &Logger, mut step: impl FnMut() -> Result<()>) {
    let mut has_failed = false;
    while let Err(error) = step() {
        if !std::mem::replace(&mut has_failed, true) {
            tracing::warn!("cannot commit, and will keep trying: {error:#}");
        }
        logger.report_trouble(format!("{error:#}"));
        thread::sleep(RETRY_INTERVAL);
    }
    if has_failed {
        tracing::info!("committing again");
    }
}
