//! `custos-reconstruct query` and `check`.

mod audit;
pub(crate) mod literals;
mod load;
mod paths;
mod rows;
mod times;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use custos_host::cli::terminal::{self, Outcome, count};
use custos_host::cli::text;
use rows::{Format, Printer};
use rusqlite::fallible_iterator::FallibleIterator;
use rusqlite::types::{Value, ValueRef};
use rusqlite::{Batch, Connection, Statement};

use crate::bundle_file::{self, Trust};

const DEFAULT_CHECKS: &str = include_str!("../../checks.sql");
const TABLES: &str = "records, audit_events, audit_records, audit_fields, audit_arguments, audit_paths, \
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
    /// A file that `fetch --bundle` wrote
    bundle: PathBuf,
    #[command(flatten)]
    format: Format,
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
    let (database, mut printer) = (load::empty()?, Printer::new(&input.format));
    let mut statements = prepare(&database, sql)?;
    ensure!(statements.len() == 1, "give one SELECT; `check` runs a file of several");
    input.fill(&database, sql)?;
    for Select { columns, statement, .. } in &mut statements {
        printer.begin(None, columns.clone())?;
        for_each_row(statement, |values| printer.row(&values))?;
    }
    printer.flush().map(|()| Outcome::AllIsWell)
}

pub(crate) fn check(CheckOptions { input, checks }: &CheckOptions) -> Result<Outcome> {
    let sql = checks.as_deref().map_or(Ok(DEFAULT_CHECKS.into()), text::read)?;
    let (database, mut printer, mut broken) = (load::empty()?, Printer::new(&input.format), 0);
    let mut statements = prepare(&database, &sql)?;
    ensure!(!statements.is_empty(), "the file has no SELECT, so there is nothing to check");
    let is_lacking = input.fill(&database, &sql)?;
    let is_table = !input.format.json && !input.format.csv;
    for Select { name, columns, statement } in &mut statements {
        let mut heading = Some((!is_table).then(|| "check".into()).into_iter().chain(columns.clone()).collect());
        let listed = for_each_row(statement, |values| {
            if let Some(heading) = heading.take() {
                broken += 1;
                printer.begin(is_table.then_some(name), heading)?;
            }
            printer.row(&Vec::from_iter((!is_table).then(|| Value::Text(name.clone())).into_iter().chain(values)))
        });
        listed.with_context(|| format!("cannot check {name:?}"))?;
    }
    printer.flush()?;
    let coverage = if Needs::of(&sql).audit { coverage(&database)? } else { ".".into() };
    terminal::note(format_args!("{broken} of {} broken{coverage}", count(statements.len() as u64, "invariant")));
    Ok(Outcome::finding_if(broken > 0 || is_lacking))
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
        Self { audit: sql.contains("audit_"), paths: sql.contains("audit_paths") }
    }
}

impl Input {
    /// Says whether the verdict on the bundle is a finding.
    fn fill(&self, database: &Connection, sql: &str) -> Result<bool> {
        load::fill(database, &self.bundle, self.trust.fleet_id()?, Needs::of(sql))
            .inspect(bundle_file::warn_if_lacking)
            .map(|account| account.verdict().is_finding())
    }
}

/// It comes before the loading, so that a slip shows at once.
fn prepare<'a>(database: &'a Connection, sql: &str) -> Result<Vec<Select<'a>>> {
    // SQLite would take a mistyped "column" for a text, and the statement would find nothing.
    database.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_DQS_DML, false)?;
    literals::doubts(sql)?.iter().for_each(|doubt| terminal::note(format_args!("{doubt}")));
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
