//! Verified records and what they mean, in an SQLite database. `schema.sql` has the tables.

mod fields;
mod functions;
mod index;
mod load;
mod paths;
pub(crate) mod times;

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use custos_evidence::Digest;
use custos_host::cli::terminal;
pub(crate) use load::speech::Speech;
use rusqlite::Connection;
use rusqlite::config::DbConfig;
use rusqlite::limits::Limit;

use crate::bundle_file::{BundleFile, Trust};
use crate::case::Case;

const SCHEMA: &str = include_str!("schema.sql");
const INDEXES: &str = include_str!("indexes.sql");
/// With larger pages, each of SQLite's temporary tables would take its memory from the kernel.
const SETTINGS: &str = "PRAGMA page_size = 8192; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; \
    PRAGMA cache_size = -65536; PRAGMA threads = 2; BEGIN;";
const NO_ROOM: &str =
    "cannot fill the database, which is larger than the log; it needs room in the case's folder, or else in TMPDIR";
const TIME_LIMIT_FOR_A_CASE: Duration = Duration::from_secs(600);
const MAX_WARNINGS: usize = 20;

/// The arguments that name what to load.
#[derive(clap::Args)]
pub(crate) struct Source {
    #[command(flatten)]
    pub(crate) trust: Trust,
    /// The folder of a case, or a file that `fetch --bundle` wrote
    #[arg(value_name = "CASE")]
    pub(crate) path: PathBuf,
    /// Give up after this long, not counting the loading [default: 10m for a case, and never for a bundle]
    #[arg(long, value_name = "TIME", value_parser = custos_host::cli::text::parse_duration)]
    pub(crate) time_limit: Option<Duration>,
}

/// Whether the tables have the columns that release 0.1 lacked.
#[derive(Clone, Copy)]
pub(crate) enum Columns {
    All,
    Released,
}

/// Which tables are filled. A case's index has them all.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Depth {
    Records,
    Meanings,
}

pub(crate) struct Loaded {
    pub(crate) database: Connection,
    /// Some bundle has a gap or a finding.
    pub(crate) is_lacking: bool,
    time_limit: Option<Duration>,
    /// Where another connection can read the same.
    index: Option<PathBuf>,
}

impl Source {
    pub(crate) fn load(&self, columns: Columns, depth: Depth) -> Result<Loaded> {
        let loaded = Loaded::from(&self.path, self.trust.fleet_id()?, columns, depth)?;
        Ok(Loaded { time_limit: self.time_limit.or(loaded.time_limit), ..loaded })
    }
}

impl Loaded {
    /// It warns of gaps and findings.
    pub(crate) fn from(path: &Path, fleet_id: Digest, columns: Columns, depth: Depth) -> Result<Self> {
        if path.is_dir() {
            return Self::of_case(&Case::open(path, fleet_id)?, depth);
        }
        let mut bundle = BundleFile::open(path, Some(fleet_id))?;
        let database = load::load(Path::new(""), columns, depth, |loader| {
            loader.add_bundle(&mut bundle)?;
            loader.add_verdict("", &bundle.finish()?.0)
        })?;
        Self { database, is_lacking: false, time_limit: None, index: None }.warn()
    }

    pub(crate) fn of_case(case: &Case, depth: Depth) -> Result<Self> {
        let lacking = terminal::list(&case.manifest.lacking, 20);
        (!lacking.is_empty()).then(|| terminal::note(format_args!("The case still lacks {lacking}.")));
        let (database, index) = index::open(case, depth)?;
        Self { database, is_lacking: !lacking.is_empty(), time_limit: Some(TIME_LIMIT_FOR_A_CASE), index }.warn()
    }

    /// The same for another thread, if the database is a case's index.
    pub(crate) fn share(&self) -> Result<Option<Self>> {
        let database = self.index.as_deref().map(index::connect).transpose()?;
        Ok(database.map(|database| Self { database, index: self.index.clone(), ..*self }))
    }

    pub(crate) fn within_limit<T>(&self, statement: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(limit) = self.time_limit else { return statement() };
        let (interrupt, (is_running, ended)) = (self.database.get_interrupt_handle(), mpsc::channel::<()>());
        let watch = std::thread::spawn(move || {
            let (mut patience, mut is_over) = (limit, false);
            // An interrupt that falls between two statements is lost.
            while ended.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
                interrupt.interrupt();
                (patience, is_over) = (Duration::from_millis(1), true);
            }
            is_over
        });
        let result = statement();
        drop(is_running);
        let has_interrupted = watch.join().unwrap_or_default();
        ensure!(
            result.is_ok() || !has_interrupted,
            "it has run for {}; narrow it, or raise --time-limit",
            terminal::duration(limit)
        );
        result
    }

    fn warn(self) -> Result<Self> {
        let mut select = self.database.prepare("SELECT text, is_finding FROM _warnings ORDER BY is_finding DESC")?;
        let warnings: Vec<(String, bool)> = select.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?;
        drop(select);
        warnings.iter().take(MAX_WARNINGS).for_each(|(text, _)| terminal::note(text));
        if warnings.len() > MAX_WARNINGS {
            terminal::note(format_args!("`verify` has warnings on {} more.", warnings.len() - MAX_WARNINGS));
        }
        Ok(Self { is_lacking: self.is_lacking || warnings.iter().any(|(_, is_finding)| *is_finding), ..self })
    }
}

/// Empty tables. SQLite keeps a database with an empty path on disk, and removes it whatever becomes of this process.
pub(crate) fn create(path: &Path, columns: Columns) -> Result<Connection> {
    let database = equip(Connection::open(path)?)?;
    let schema = match columns {
        Columns::All => SCHEMA.into(),
        Columns::Released => SCHEMA.replace(", /* new */ e.node", "").replace(", /* new */ node", ""),
    };
    database.execute_batch(SETTINGS).and_then(|()| database.execute_batch(&schema)).context(NO_ROOM)?;
    Ok(database)
}

fn equip(database: Connection) -> Result<Connection> {
    times::teach(&database)?;
    functions::teach(&database)?;
    database.set_prepared_statement_cache_capacity(64);
    // A file of checks may come from anyone, and must not be able to open or write other files.
    database.set_limit(Limit::SQLITE_LIMIT_ATTACHED, 0)?;
    // SQLite would take a mistyped "column" for a text, and the statement would find nothing.
    database.set_db_config(DbConfig::SQLITE_DBCONFIG_DQS_DML, false)?;
    Ok(database)
}
