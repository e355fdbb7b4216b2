//! One round of archiving: what is new in every log goes into the archive, and the holders are told.

mod log;
mod progress;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use custos_archive::Writer;
use custos_archive::format::{Chunk, Membership, Notes, Stretch};
use custos_evidence::roster::Node;
use custos_evidence::{Name, NodeId};
use custos_host::fleet::fleet_file::FLEET_FILE;
use custos_host::fleet::replaced_terms;
use custos_protocol::timing;
use custos_protocol::wire::{MAX_MESSAGE_BYTES, Request, Tip};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
pub use progress::{LogProgress, Progress};

use crate::ongoing::logs_in;
use crate::reader::Reader;
use crate::survey::NODES_AT_ONCE;

/// Each has several pages under way.
const LOGS_AT_ONCE: usize = 6;

/// What a round has done.
#[derive(Debug, Default, Clone)]
pub struct Round {
    pub blocks: u64,
    /// Logs that have gaps which may still fill.
    pub with_gaps: Vec<NodeId>,
    /// Logs whose newest blocks wait for their first copy.
    pub waiting: usize,
    /// Some log had more than its turn could take.
    pub is_behind: bool,
    /// A sentence for each thing that the archive will never have. Each is given once.
    pub losses: Vec<String>,
    /// What could not be done. The rest is archived all the same.
    pub troubles: Vec<String>,
}

pub struct Archiver {
    reader: Reader,
    /// Also ask each node for its newest blocks, and not only the collectors.
    is_thorough: bool,
    shared: Arc<Mutex<Shared>>,
}

/// The progress says no more than the writer has, so a run may end at any moment.
struct Shared {
    writer: Writer,
    progress: Progress,
    membership: Membership,
    round: Round,
    /// The writer has lost a pack.
    has_failed: bool,
}

enum Addition {
    Chunk(Stretch, Chunk),
    Notes(Box<Notes>),
    Nothing,
}

impl Archiver {
    pub fn new(reader: Reader, writer: Writer, is_thorough: bool) -> Result<Self> {
        let progress =
            writer.latest().map(|run| Progress::decode(&run.index().progress)).transpose()?.unwrap_or_default();
        let shared =
            Shared { writer, progress, membership: membership(&reader)?, round: Round::default(), has_failed: false };
        Ok(Self { reader, is_thorough, shared: Arc::new(Mutex::new(shared)) })
    }

    /// It blocks while the writer is in use.
    pub async fn with_writer<T: Send + 'static>(&self, work: impl FnOnce(&Writer) -> T + Send + 'static) -> Result<T> {
        self.locked(|shared| Ok(work(&shared.writer))).await
    }

    /// If it fails, make a new archiver, which goes on from the last run.
    pub async fn round(&mut self) -> Result<Round> {
        self.locked(|shared| shared.writer.ensure_latest_is_there()).await?;
        self.reader.net.catch_up().await;
        self.reader.refresh()?;
        self.reader.name()?;
        let (newest, logs) = (membership(&self.reader)?, Vec::from_iter(logs_in(self.reader.fleet())));
        self.shared.lock().membership = newest;
        self.shared.lock().progress.add(logs, self.reader.fleet());
        let unfinished = self.shared.lock().progress.unfinished();
        self.archive_logs(unfinished).await?;
        self.archive_closed_hosts().await?;
        let round = self.locked(|shared| {
            if shared.writer.has_news(&shared.membership) || !shared.round.losses.is_empty() {
                shared.finish_run()?;
            }
            let with_gaps = shared.progress.logs.iter().filter(|(_, log)| !log.gaps.is_empty());
            Ok(Round {
                with_gaps: with_gaps.map(|(log, _)| log.clone()).collect(),
                ..std::mem::take(&mut shared.round)
            })
        });
        round.await
    }

    /// Under `retention --after-archive`. Call it only after a round that has not failed. Gives those that have not heard.
    pub async fn tell_holders(&self) -> Result<Vec<Name>> {
        if self.reader.fleet().archiver() != Some(&self.reader.name()?) {
            return Ok(Vec::new());
        }
        let archived = custos_evidence::encoding::encode(&self.shared.lock().progress.for_holders());
        let tell = async |node: &Node| {
            let ((), mut link) = self.reader.ask::<()>(node.into(), &Request::Archived, MAX_MESSAGE_BYTES).await?;
            link.send_bytes(&archived).await?;
            link.receive::<()>(MAX_MESSAGE_BYTES, timing::WORK).await
        };
        let holders = stream::iter(self.reader.fleet().active_nodes().filter(|node| node.role.audits()));
        let told = holders.map(async |node| tell(node).await.err().map(|_| node.name.clone()));
        Ok(told.buffer_unordered(NODES_AT_ONCE).collect::<Vec<_>>().await.into_iter().flatten().collect())
    }

    async fn archive_closed_hosts(&self) -> Result<()> {
        loop {
            let mut sweep = self.shared.lock().progress.sweep;
            let Some(found) = sweep.next_page(&self.reader).await else {
                let trouble = "the collector does not answer, so hosts that have come and gone may be lacking";
                self.shared.lock().round.troubles.push(trouble.into());
                return Ok(());
            };
            let news = self.shared.lock().progress.add_swept(found, sweep, self.reader.fleet());
            self.archive_logs(news).await?;
            if !sweep.is_under_way() {
                return Ok(());
            }
        }
    }

    async fn archive_logs(&self, logs: Vec<(NodeId, LogProgress)>) -> Result<()> {
        let unchecked = Vec::from_iter(logs.iter().map(|(log, _)| (log.clone(), 0)));
        let tips: BTreeMap<NodeId, Tip> = self.reader.tips(&unchecked).await.unwrap_or_default();
        let archive = async |(log, progress): (NodeId, LogProgress)| {
            let result = log::archive(self, &log, progress, tips.get(&log).copied()).await;
            result.with_context(|| format!("cannot archive {log}"))
        };
        let mut results = stream::iter(logs).map(archive).buffer_unordered(LOGS_AT_ONCE);
        while let Some(result) = results.next().await {
            let Err(error) = result else { continue };
            let mut shared = self.shared.lock();
            if shared.has_failed {
                return Err(error);
            }
            shared.round.troubles.push(format!("{error:#}"));
        }
        Ok(())
    }

    async fn add(&self, log: &NodeId, addition: Addition, progress: &LogProgress) -> Result<()> {
        let (log, progress) = (log.clone(), progress.clone());
        let add = move |shared: &mut Shared| {
            match addition {
                Addition::Chunk(stretch, chunk) => {
                    shared.writer.add_chunk(&log, stretch, &chunk)?;
                    shared.round.blocks += stretch.blocks.count();
                }
                Addition::Notes(notes) => shared.writer.add_notes(&log, &notes)?,
                Addition::Nothing => {}
            }
            shared.progress.logs.insert(log, progress);
            if shared.writer.is_run_full() { shared.finish_run() } else { Ok(()) }
        };
        self.locked(add).await
    }

    async fn locked<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Shared) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let shared = Arc::clone(&self.shared);
        let work = move || {
            let mut shared = shared.lock();
            ensure!(!shared.has_failed, "the archive could not be written");
            work(&mut shared).inspect_err(|_| shared.has_failed = true)
        };
        tokio::task::spawn_blocking(work).await?
    }
}

impl Shared {
    fn finish_run(&mut self) -> Result<()> {
        self.writer.finish_run(&self.membership, self.progress.encode())
    }
}

fn membership(reader: &Reader) -> Result<Membership> {
    let path = reader.dir.join(FLEET_FILE);
    Ok(Membership {
        fleet_file: custos_host::cli::text::read(&path)?.into_bytes().into(),
        roster: reader.roster.encoded.clone().into(),
        terms: reader.roster.encoded_terms.clone().into(),
        replaced_terms: replaced_terms::read(&reader.dir)?.into_values().map(Into::into).collect(),
    })
}
