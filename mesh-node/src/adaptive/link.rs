//! The daemon's end: it passes signs on, and seals what the helper reports.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use custos_evidence::header::Flags;
use custos_sources::vitals::Sign;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use super::switchboard::{CHECK, START};
use super::{DEFAULT_RUN_DIR, Level, MAX_LINE_BYTES, Report, SOCKET_FILE, Told};
use crate::ingest::logger::Logger;

const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// The helper's timer counts in seconds, so it need not hear of every sign in a flood.
const BETWEEN_SIGNS: Duration = Duration::from_millis(100);

/// The `[adaptive]` table of `config.toml`.
#[derive(Clone, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case", expecting = "a table, [adaptive]")]
pub(crate) struct Settings {
    pub(crate) enabled: bool,
    pub(crate) signs: BTreeSet<Sign>,
    pub(crate) run_dir: PathBuf,
}

/// `docs/commands.md` describes each field.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct AdaptiveStatus {
    pub(crate) rules: Option<Level>,
    pub(crate) switches: u64,
    pub(crate) error: Option<String>,
}

#[derive(Default)]
pub(crate) struct Link {
    settings: watch::Sender<Settings>,
    /// The first that the helper has not been told of. It waits while the helper is away.
    sign: Mutex<Option<Sign>>,
    has_sign: Notify,
    /// For `custos-capture`, whose own settings say whether it switches.
    signs_seen: AtomicU64,
    status: Mutex<AdaptiveStatus>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { enabled: false, signs: Sign::ALL.into(), run_dir: DEFAULT_RUN_DIR.into() }
    }
}

impl Settings {
    pub(crate) fn socket(&self) -> PathBuf {
        self.run_dir.join(SOCKET_FILE)
    }
}

impl Link {
    pub(crate) fn configure(&self, settings: Settings) {
        self.settings.send_if_modified(|old| std::mem::replace(old, settings) != *old);
    }

    pub(crate) fn report(&self, sign: Sign) {
        let settings = self.settings.borrow();
        if !settings.signs.contains(&sign) {
            return;
        }
        self.signs_seen.fetch_add(1, Ordering::Relaxed);
        if settings.enabled {
            self.sign.lock().get_or_insert(sign);
            self.has_sign.notify_one();
        }
    }

    pub(crate) fn signs_seen(&self) -> u64 {
        self.signs_seen.load(Ordering::Relaxed)
    }

    /// `None` while it is off.
    pub(crate) fn status(&self) -> Option<AdaptiveStatus> {
        self.settings.borrow().enabled.then(|| self.status.lock().clone())
    }

    pub(crate) async fn keep_linked(self: Arc<Self>, logger: Arc<Logger>) {
        let (mut settings, mut sealed) = (self.settings.subscribe(), 0);
        loop {
            let current = settings.borrow_and_update().clone();
            let converse_and_rest = async {
                if let Err(error) = converse(&self, &logger, &current.socket(), &mut sealed).await {
                    let mut status = self.status.lock();
                    (status.rules, status.error) = (None, Some(format!("{error:#}")));
                }
                sleep(RETRY_INTERVAL).await;
            };
            tokio::select! {
                () = converse_and_rest, if current.enabled => {}
                _ = settings.changed() => {}
            }
        }
    }
}

async fn converse(link: &Link, logger: &Logger, socket: &Path, sealed: &mut u64) -> Result<()> {
    let stream = UnixStream::connect(socket).await.with_context(|| {
        format!("run `systemctl enable --now custos-adaptive`, since no helper answers on {}", socket.display())
    })?;
    let (reader, writer) = stream.into_split();
    let writer = tokio::sync::Mutex::new(writer);
    let pass_signs = async {
        loop {
            let Some(sign) = *link.sign.lock() else {
                link.has_sign.notified().await;
                continue;
            };
            tell(&writer, &Told::Sign(sign)).await?;
            *link.sign.lock() = None;
            sleep(BETWEEN_SIGNS).await;
        }
    };
    tokio::select! {
        result = pass_signs => result,
        result = seal_reports(link, logger, reader, &writer, sealed) => result,
    }
}

/// `sealed` is the last report in the log, so that a connection that breaks seals none twice.
async fn seal_reports(
    link: &Link,
    logger: &Logger,
    reader: OwnedReadHalf,
    writer: &tokio::sync::Mutex<OwnedWriteHalf>,
    sealed: &mut u64,
) -> Result<()> {
    let (mut reader, mut state) = (BufReader::new(reader), logger.watch());
    loop {
        let mut line = Vec::new();
        (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await?;
        ensure!(!line.is_empty(), "the helper hung up; see `journalctl -u custos-adaptive`");
        let Report { id, time, rules, cause, error, .. } =
            serde_json::from_slice(&line).context("restart custos-adaptive, which is of another release")?;
        let event =
            serde_json::json!({"event": "audit-rules", "rules": rules, "cause": cause, "time": time, "error": error});
        let is_new = id.is_some_and(|id| id > *sealed);
        let block = if is_new { logger.record_event(&event, Flags::NONE)? } else { logger.hurry() };
        {
            let mut status = link.status.lock();
            status.switches += u64::from(is_new && error.is_none() && ![START, CHECK].contains(&cause.as_str()));
            (status.rules, status.error) = (Some(rules), error);
        }
        if let Some(id) = id {
            *sealed = id.max(*sealed);
            drop(state.wait_for(|state| state.head() >= block).await?);
            tell(writer, &Told::Sealed(id)).await?;
        }
    }
}

async fn tell(writer: &tokio::sync::Mutex<OwnedWriteHalf>, told: &Told) -> Result<()> {
    let line = format!("{}\n", serde_json::to_string(told)?);
    writer.lock().await.write_all(line.as_bytes()).await.context("the helper hung up")
}
