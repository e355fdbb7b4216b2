//! Having the node commit an exchange's rows, and checking them afterwards.

mod node;
pub(crate) mod store;
mod traffic;
mod worker;

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use custos_host::os::files;
use custos_invariants::{Coverage, Module, Record, Rows, Stage};
use hyper::StatusCode;
use parking_lot::Mutex;
use store::{DATABASE_FILE, Findings, Store};
use tokio::sync::oneshot;
use traffic::Traffic;
use worker::Worker;

use crate::modules::Refusal;

pub(crate) const LACKS_RECORDS: &str = "the working database lacks some sealed records, so it has forgotten what the service held; run `custos-gateway rebuild`";
/// It is there from before the first unsealed request until the gap is sealed, so that a crash cannot hide one.
const UNSEALED_FILE: &str = "unsealed";
const FULL_RECORD_BYTES: usize = 256 << 10;
const MAX_ROW_BYTES: usize = 704 << 10;
/// Of the checks that clients ask for.
const BETWEEN_CHECKS: Duration = Duration::from_secs(1);

pub(crate) struct Settings {
    pub(crate) socket: PathBuf,
    pub(crate) dir: PathBuf,
    pub(crate) passes_unsealed: bool,
    pub(crate) check_every: Duration,
    /// How long the service may go on with a change that got no answer.
    pub(crate) settle: Duration,
}

#[derive(Clone)]
pub(crate) struct Sealer {
    shared: Arc<Shared>,
    jobs: mpsc::Sender<Job>,
}

#[derive(Clone, Default)]
pub(crate) struct Status {
    pub(crate) node_trouble: Option<String>,
    pub(crate) coverage: Coverage,
    pub(crate) findings: Findings,
    pub(crate) commits: u64,
    pub(crate) unsealed_requests: u64,
}

/// One exchange, from before its first row until its response is over.
pub(crate) struct Ticket {
    sealer: Sealer,
    exchange: u64,
    began: u64,
    client: Option<String>,
    /// It has told of a change, and not of its outcome.
    is_unanswered: bool,
    is_unsealed: bool,
}

struct Shared {
    settings: Settings,
    traffic: Mutex<Traffic>,
    status: Mutex<Status>,
    asked_to_check_at: Mutex<Option<Instant>>,
}

enum Job {
    /// `named` gets the name of the last record, once all are durable.
    Seal {
        lines: Vec<String>,
        named: oneshot::Sender<String>,
    },
    Check(oneshot::Sender<()>),
}

impl Sealer {
    pub(crate) fn start(settings: Settings, module: Module) -> Result<Self> {
        let lock = store::lock(&settings.dir)?;
        let store = Store::open(&settings.dir.join(DATABASE_FILE))?;
        let mut traffic = Traffic::default();
        traffic.last = store.coverage().last;
        traffic.unsealed = settings.dir.join(UNSEALED_FILE).exists().into();
        // The service may still be at work on requests of the last run.
        traffic.hold(store.coverage().horizon, Instant::now() + settings.settle);
        let shared = Arc::new(Shared {
            settings,
            traffic: traffic.into(),
            status: Mutex::default(),
            asked_to_check_at: Mutex::default(),
        });
        let (jobs, queue) = mpsc::channel();
        let mut worker = Worker::new(Arc::clone(&shared), queue, store, module);
        worker.step()?;
        std::thread::Builder::new().name("sealer".into()).spawn(move || {
            let _lock = lock;
            if let Err(error) = worker.run() {
                // The next start finds all that was sealed, so a restart is the cure.
                tracing::error!("the working database has failed: {error:#}");
                std::process::exit(2);
            }
        })?;
        Ok(Self { shared, jobs })
    }

    pub(crate) fn status(&self) -> Status {
        self.shared.status.lock().clone()
    }

    /// For every request, whether or not it has rows.
    pub(crate) fn admit(&self) -> Result<(), Refusal> {
        if self.is_node_down() && !self.shared.settings.passes_unsealed { Err(unavailable()) } else { Ok(()) }
    }

    pub(crate) fn begin(&self, client: Option<String>) -> Result<Ticket, Refusal> {
        // JSON's readers take 53 bits of a number.
        let exchange = u64::from_ne_bytes(custos_host::random().map_err(|_| unavailable())?) >> 11;
        let began = self.shared.traffic.lock().begin();
        Ok(Ticket { sealer: self.clone(), exchange, began, client, is_unanswered: false, is_unsealed: false })
    }

    /// Runs the invariants, unless a client has just had that done. Gives the result for a header.
    pub(crate) async fn check(&self) -> String {
        let is_fresh = self.takes_turn_to_check() && {
            let (done, is_done) = oneshot::channel();
            self.jobs.send(Job::Check(done)).is_ok() && is_done.await.is_ok()
        };
        let Status { coverage, findings, .. } = self.status();
        let is_partial = coverage.blind_since.is_some() || findings.lacks_records;
        let verdict = match (findings.violations, findings.latest_violation) {
            (0, _) if is_partial => "unknown".into(),
            (0, _) => "ok".into(),
            (count, latest) if is_partial => format!("violated; count={count}; latest={latest}; partial"),
            (count, latest) => format!("violated; count={count}; latest={latest}"),
        };
        let gaps = if coverage.gaps > 0 { format!("; gaps={}", coverage.gaps) } else { String::new() };
        format!("{verdict}; through={}{gaps}{}", coverage.checked, if is_fresh { "" } else { "; cached" })
    }

    fn takes_turn_to_check(&self) -> bool {
        let mut asked_at = self.shared.asked_to_check_at.lock();
        let is_time = asked_at.is_none_or(|at| at.elapsed() >= BETWEEN_CHECKS) && !self.is_node_down();
        *asked_at = if is_time { Some(Instant::now()) } else { *asked_at };
        is_time
    }

    fn is_node_down(&self) -> bool {
        self.shared.status.lock().node_trouble.is_some()
    }
}

impl Ticket {
    /// Gives the name of the last record, unless there are no rows, or the exchange passes unsealed.
    pub(crate) async fn seal(&mut self, stage: Stage, rows: Rows) -> Result<Option<String>, Refusal> {
        if rows.is_empty() {
            return Ok(None);
        }
        self.is_unanswered |= stage == Stage::Request;
        let name = self.commit(stage, split_into_records(rows)?).await?;
        self.is_unanswered &= stage == Stage::Request;
        Ok(name)
    }

    /// Seals a record with no rows, for a response that has to name one before its rows are known.
    pub(crate) async fn announce(&mut self) -> Result<Option<String>, Refusal> {
        self.commit(Stage::Response, vec![Rows::new()]).await
    }

    async fn commit(&mut self, stage: Stage, records: Vec<Rows>) -> Result<Option<String>, Refusal> {
        if self.is_unsealed {
            return Ok(None);
        }
        let record = |rows| Record::Rows {
            exchange: self.exchange,
            began: self.began,
            stage,
            client: self.client.clone(),
            rows,
        };
        let lines =
            records.into_iter().map(|rows| record(rows).encode()).collect::<Result<_>>().map_err(|_| unavailable())?;
        let (named, name) = oneshot::channel();
        let is_sent = !self.sealer.is_node_down() && self.sealer.jobs.send(Job::Seal { lines, named }).is_ok();
        if is_sent && let Ok(name) = name.await {
            return Ok(Some(name));
        }
        self.sealer.shared.pass_unsealed()?;
        self.is_unsealed = true;
        Ok(None)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let Shared { traffic, settings, .. } = &*self.sealer.shared;
        let mut traffic = traffic.lock();
        if self.is_unanswered {
            traffic.hold(self.began, Instant::now() + settings.settle);
        }
        traffic.end(self.began);
    }
}

impl Shared {
    fn pass_unsealed(&self) -> Result<(), Refusal> {
        let (mut traffic, dir) = (self.traffic.lock(), &self.settings.dir);
        let is_noted = || File::create(dir.join(UNSEALED_FILE)).and_then(|_| files::sync_dir(dir)).is_ok();
        if !self.settings.passes_unsealed || (traffic.unsealed == 0 && !is_noted()) {
            return Err(unavailable());
        }
        traffic.unsealed += 1;
        self.status.lock().unsealed_requests += 1;
        Ok(())
    }

    /// The commit has told of so many `unsealed` requests.
    fn note_commit(&self, last: u64, unsealed: u64) {
        let (mut traffic, mut status) = (self.traffic.lock(), self.status.lock());
        status.commits += u64::from(last > traffic.last);
        status.node_trouble = None;
        traffic.last = last;
        traffic.unsealed -= unsealed;
        if unsealed > 0 && traffic.unsealed == 0 {
            let _ = fs::remove_file(self.settings.dir.join(UNSEALED_FILE));
        }
    }

    fn publish(&self, store: &Store) {
        let mut status = self.status.lock();
        (status.coverage, status.findings) = (store.coverage().clone(), store.findings.clone());
    }
}

fn unavailable() -> Refusal {
    Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the gateway cannot seal now, so it serves nothing; try again soon")
}

fn split_into_records(rows: Rows) -> Result<Vec<Rows>, Refusal> {
    let (mut records, mut last, mut bytes) = (Vec::new(), Rows::new(), 0);
    for (table, rows) in rows {
        for row in rows {
            let size = serde_json::to_string(&row).map_or(usize::MAX, |text| text.len() + 1);
            if size > MAX_ROW_BYTES {
                return Err(Refusal::new(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    "a row may have 704 KiB; seal a hash of what is long",
                ));
            }
            if bytes > 0 && bytes + size > FULL_RECORD_BYTES {
                records.push(std::mem::take(&mut last));
                bytes = 0;
            }
            bytes += size;
            last.entry(table.clone()).or_default().push(row);
        }
    }
    records.push(last);
    Ok(records)
}
