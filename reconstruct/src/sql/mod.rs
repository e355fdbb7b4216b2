//! `custos-reconstruct query`, `check` and `search`.

mod audit;
mod functions;
mod index;
pub(crate) mod literals;
mod load;
mod paths;
mod rows;
mod search;
mod sigma;
mod times;

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use custos_host::cli::terminal::{self, Outcome, count};
use custos_host::cli::text;
use load::Columns;
use rows::{Format, Printer};
use rusqlite::fallible_iterator::FallibleIterator;
use rusqlite::types::{Value, ValueRef};
use rusqlite::{Batch, Connection, Statement};
pub(crate) use search::{SearchOptions, search};

use crate::bundle_file::{BundleFile, Trust};
use crate::case::Case;

const DEFAULT_CHECKS: &str = include_str!("../../checks.sql");
const TIME_LIMIT_FOR_A_CASE: Duration = Duration::from_secs(600);
const MAX_WARNINGS: usize = 20;
const TABLES: &str = "records, connections, files, audit_events, audit_records, audit_fields, audit_arguments, audit_paths, \
    audit_sockets, audit_decisions, audit_unparsed, node_events and receipts";

#[derive(clap::Args)]
#[command(after_help = format!("The tables are {TABLES}. `SELECT * FROM audit_events LIMIT 0` shows one's columns."))]
pub(crate) struct QueryOptions {
    #[command(flatten)]
    input: Input,
    /// One SELECT, in SQLite's dialect
    #[arg(allow_hyphen_values = true)]
    sql: String,
}

#[derive(clap::Args)]
pub(crate) struct CheckOptions {
    #[command(flatten)]
    input: Input,
    /// A file of SELECTs that list what breaks each invariant, each after a comment with its name [default: those in
    /// /usr/share/custos-reconstruct/checks.sql, which are built in]
    #[arg(value_name = "CHECKS")]
    checks: Option<PathBuf>,
}

#[derive(clap::Args)]
struct Input {
    #[command(flatten)]
    trust: Trust,
    /// The folder of a case, or a file that `fetch --bundle` wrote
    #[arg(value_name = "CASE")]
    path: PathBuf,
    /// Give up after this long, not counting the loading [default: 10m for a case, and never for a bundle]
    #[arg(long, value_name = "TIME", value_parser = text::parse_duration)]
    time_limit: Option<Duration>,
    #[command(flatten)]
    format: Format,
}

struct Loaded {
    database: Connection,
    /// Some bundle has a gap or a finding.
    is_lacking: bool,
    time_limit: Option<Duration>,
}

/// One SELECT, ready to run.
struct Select<'a> {
    name: String,
    columns: Vec<String>,
    statement: Statement<'a>,
}

/// Parsing takes most of the time, so only the tables that the SQL mentions are filled.
#[derive(Clone, Copy)]
struct Needs {
    audit: bool,
    paths: bool,
}

pub(crate) fn query(QueryOptions { input, sql }: &QueryOptions) -> Result<Outcome> {
    let (sql, columns, statements) = input.vet(sql)?;
    ensure!(statements == 1, "give one SELECT; `check` runs a file of several");
    let (loaded, mut printer) = (input.load(columns, Needs::of(&sql))?, Printer::new(&input.format));
    for Select { columns, statement, .. } in &mut prepare(&loaded.database, &sql)? {
        printer.begin(None, columns.clone())?;
        loaded.within_limit(|| for_each_row(statement, |values| printer.row(&values)))?;
    }
    printer.flush().map(|()| Outcome::AllIsWell)
}

pub(crate) fn check(CheckOptions { input, checks }: &CheckOptions) -> Result<Outcome> {
    let sql = checks.as_deref().map_or(Ok(DEFAULT_CHECKS.into()), text::read)?;
    let (sql, columns, statements) = input.vet(&sql)?;
    ensure!(statements > 0, "the file has no SELECT, so there is nothing to check");
    let (loaded, mut printer, mut broken) = (input.load(columns, Needs::of(&sql))?, Printer::new(&input.format), 0);
    let mut statements = prepare(&loaded.database, &sql)?;
    let is_table = !input.format.json && !input.format.csv;
    for Select { name, columns, statement } in &mut statements {
        let mut heading = Some((!is_table).then(|| "check".into()).into_iter().chain(columns.clone()).collect());
        let listed = loaded.within_limit(|| {
            for_each_row(statement, |values| {
                if let Some(heading) = heading.take() {
                    broken += 1;
                    printer.begin(is_table.then_some(name), heading)?;
                }
                printer.row(&Vec::from_iter((!is_table).then(|| Value::Text(name.clone())).into_iter().chain(values)))
            })
        });
        listed.with_context(|| format!("cannot check {name:?}"))?;
    }
    printer.flush()?;
    let coverage = if Needs::of(&sql).audit { coverage(&loaded.database)? } else { ".".into() };
    terminal::note(format_args!("{broken} of {} broken{coverage}", count(statements.len() as u64, "invariant")));
    Ok(Outcome::finding_if(broken > 0 || loaded.is_lacking))
}

/// How much the checks have seen, and how much they may have missed.
fn coverage(database: &Connection) -> Result<String> {
    let rows = |table: &str| database.query_one(&format!("SELECT count(*) FROM {table}"), [], |row| row.get(0));
    let events: i64 = rows("_events")?;
    let missed = match rows("_unparsed")? {
        0 => "Every audit-like line was understood".into(),
        1 => "1 audit-like line was not understood; the table audit_unparsed has it".into(),
        lines => {
            format!("{} were not understood; the table audit_unparsed has them", count(lines as u64, "audit-like line"))
        }
    };
    Ok(format!(", among {}. {missed}.", count(events as u64, "audit event")))
}

impl Needs {
    fn of(sql: &str) -> Self {
        let sql = sql.to_ascii_lowercase();
        let paths = sql.contains("audit_paths") || sql.contains("files");
        Self { audit: paths || sql.contains("audit_") || sql.contains("connections"), paths }
    }
}

impl Input {
    /// It comes before the loading, so that a slip shows at once. Gives the SQL to run, and how many statements that has.
    fn vet(&self, sql: &str) -> Result<(String, Columns, usize)> {
        let empty = load::create(Path::new(""), Columns::All)?;
        let sql = sigma::adapt(sql, &empty)?;
        literals::doubts(&sql)?.iter().for_each(terminal::note);
        let (columns, statements) = match prepare(&empty, &sql) {
            // It was written when only `records` had that column.
            Err(error) if !self.path.is_dir() && error.to_string().contains("ambiguous column name: node") => {
                (Columns::Released, prepare(&load::create(Path::new(""), Columns::Released)?, &sql)?.len())
            }
            statements => (Columns::All, statements?.len()),
        };
        Ok((sql, columns, statements))
    }

    fn load(&self, columns: Columns, needs: Needs) -> Result<Loaded> {
        let (fleet_id, is_a_case) = (self.trust.fleet_id()?, self.path.is_dir());
        let (database, mut is_lacking) = match is_a_case.then(|| Case::open(&self.path, fleet_id)).transpose()? {
            Some(case) => {
                let lacking = terminal::list(&case.manifest.lacking, 20);
                (!lacking.is_empty()).then(|| terminal::note(format_args!("The case still lacks {lacking}.")));
                (index::open(&case, needs)?, !lacking.is_empty())
            }
            None => {
                let (database, mut bundle) =
                    (load::create(Path::new(""), columns)?, BundleFile::open(&self.path, Some(fleet_id))?);
                load::add_bundle(&database, &mut bundle, needs)?;
                load::add_verdict(&database, "", &bundle.finish()?.0)?;
                load::finish(&database, needs)?;
                (database, false)
            }
        };
        let mut select = database.prepare("SELECT text, is_finding FROM _warnings ORDER BY is_finding DESC")?;
        let warnings: Vec<(String, bool)> = select.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?;
        drop(select);
        warnings.iter().take(MAX_WARNINGS).for_each(|(text, _)| terminal::note(text));
        if warnings.len() > MAX_WARNINGS {
            terminal::note(format_args!("`verify` has warnings on {} more.", warnings.len() - MAX_WARNINGS));
        }
        is_lacking |= warnings.iter().any(|(_, is_finding)| *is_finding);
        Ok(Loaded { database, is_lacking, time_limit: self.time_limit.or(is_a_case.then_some(TIME_LIMIT_FOR_A_CASE)) })
    }
}

impl Loaded {
    fn within_limit(&self, statement: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(limit) = self.time_limit else { return statement() };
        let (interrupt, (is_running, ended)) = (self.database.get_interrupt_handle(), mpsc::channel::<()>());
        let watch = std::thread::spawn(move || {
            let is_over = ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout);
            is_over.then(|| interrupt.interrupt()).is_some()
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
}

fn prepare<'a>(database: &'a Connection, sql: &str) -> Result<Vec<Select<'a>>> {
    let (mut batch, mut statements) = (Batch::new(database, sql), Vec::new());
    while let Some(statement) = batch.next().map_err(|error| explain(&error, statements.len() + 1))? {
        let text = statement.expanded_sql().unwrap_or_default();
        let comments = text.lines().map(str::trim).take_while(|line| line.is_empty() || line.starts_with("--"));
        let name =
            comments.filter_map(|line| line.strip_prefix("--")).map(str::trim).filter(|line| !line.is_empty()).last();
        let name = name.map_or(format!("statement {}", statements.len() + 1), Into::into);
        ensure!(
            statement.readonly() && statement.column_count() > 0,
            "{name} is not a SELECT; the records cannot be changed"
        );
        // A column with no name of its own is called by its expression, as that was typed.
        let columns = statement.column_names().map(Into::into).collect();
        // Only outside an expression, as in a PRAGMA, can SQLite refuse the loosened form.
        let statement = database.prepare(&literals::loosen(&text)).unwrap_or(statement);
        statements.push(Select { name, columns, statement });
    }
    Ok(statements)
}

fn explain(error: &rusqlite::Error, statement: usize) -> anyhow::Error {
    let reason = match error {
        rusqlite::Error::SqlInputError { msg, .. } => msg.clone(),
        other => other.to_string(),
    };
    let cure = match &reason {
        _ if reason.contains(['\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}', '\u{a0}']) => {
            "; type plain quotes and spaces".into()
        }
        _ if reason.to_lowercase().starts_with("near \"select\"") => "; end each statement with a semicolon".into(),
        _ if reason.starts_with("no such table") => format!("; the tables are {TABLES}"),
        _ if reason.starts_with("no such column") => "; `SELECT * FROM table LIMIT 0` shows a table's columns".into(),
        _ => String::new(),
    };
    anyhow!("statement {statement} of the SQL is not valid: {reason}{cure}")
}

fn for_each_row(statement: &mut Statement<'_>, mut take: impl FnMut(Vec<Value>) -> Result<()>) -> Result<()> {
    let (width, mut rows) = (statement.column_count(), statement.raw_query());
    while let Some(row) = rows.next()? {
        let value = |column| match row.get_ref(column)? {
            ValueRef::Null => anyhow::Ok(Value::Null),
            ValueRef::Integer(number) => Ok(Value::Integer(number)),
            ValueRef::Real(number) => Ok(Value::Real(number)),
            ValueRef::Text(text) => Ok(Value::Text(String::from_utf8_lossy(text).into())),
            ValueRef::Blob(bytes) => Ok(Value::Blob(bytes.into())),
        };
        take((0..width).map(value).collect::<Result<_>>()?)?;
    }
    Ok(())
}
