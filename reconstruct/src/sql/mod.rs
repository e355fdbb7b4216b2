//! `custos-reconstruct query`, `check` and `search`.

pub(crate) mod gateway;
pub(crate) mod literals;
mod rows;
mod search;
mod sigma;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use custos_evidence::Name;
use custos_host::cli::terminal::{self, Outcome, count};
use custos_host::cli::text;
pub(crate) use rows::as_text;
use rows::{Format, Printer};
use rusqlite::fallible_iterator::FallibleIterator;
use rusqlite::types::{Value, ValueRef};
use rusqlite::{Batch, Connection, Statement};
pub(crate) use search::{SearchOptions, search};

use crate::database::{self, Columns, Depth, Source};

const DEFAULT_CHECKS: &str = include_str!("../../checks.sql");
const TABLES: &str = "records, processes, connections, files, logins, audit_events, audit_records, audit_fields, \
    audit_arguments, audit_paths, audit_sockets, audit_decisions, audit_unparsed, log_writes, node_events and receipts";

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
    /// Check the invariants of the gateway that sealed this source, and no others
    #[arg(long, value_name = "SOURCE", conflicts_with = "checks")]
    gateway: Option<Name>,
}

#[derive(clap::Args)]
struct Input {
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    format: Format,
}

/// SQL that is valid, and ready for tables with these columns.
pub(crate) struct Vetted {
    pub(crate) sql: String,
    pub(crate) columns: Columns,
    pub(crate) statements: usize,
}

/// One SELECT, ready to run.
pub(crate) struct Select<'a> {
    pub(crate) name: String,
    pub(crate) columns: Vec<String>,
    pub(crate) statement: Statement<'a>,
}

pub(crate) fn query(QueryOptions { input, sql }: &QueryOptions) -> Result<Outcome> {
    let Vetted { sql, columns, statements } = vet(sql, &input.source.path)?;
    ensure!(statements == 1, "give one SELECT; `check` runs a file of several");
    let (loaded, mut printer) = (input.source.load(columns, depth_for(&sql))?, Printer::new(&input.format));
    for Select { columns, statement, .. } in &mut prepare(&loaded.database, &sql)? {
        printer.begin(None, columns.clone())?;
        loaded.within_limit(|| for_each_row(statement, |values| printer.row(&values)))?;
    }
    printer.flush().map(|()| Outcome::AllIsWell)
}

pub(crate) fn check(CheckOptions { input, checks, gateway }: &CheckOptions) -> Result<Outcome> {
    if let Some(source) = gateway {
        return gateway::check(&input.source.load(Columns::All, Depth::Records)?, source, &input.format);
    }
    let Vetted { sql, columns, .. } = read_checks(checks.as_deref(), &input.source.path)?;
    let (loaded, mut printer, mut broken) =
        (input.source.load(columns, depth_for(&sql))?, Printer::new(&input.format), 0);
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
    let coverage = if depth_for(&sql) == Depth::Meanings { coverage(&loaded.database)? } else { ".".into() };
    terminal::note(format_args!("{broken} of {} broken{coverage}", count(statements.len() as u64, "invariant")));
    for source in gateway::sources(&loaded.database)? {
        terminal::note(format_args!("That leaves out the invariants of a gateway. `--gateway {source}` checks those."));
    }
    Ok(Outcome::finding_if(broken > 0 || loaded.is_lacking))
}

/// How much the checks have seen, and how much they may have missed.
pub(crate) fn coverage(database: &Connection) -> Result<String> {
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

/// Parsing takes much of the time, so it is left out for SQL that mentions none of its tables.
pub(crate) fn depth_for(sql: &str) -> Depth {
    let sql = sql.to_ascii_lowercase();
    let needs_parsing =
        ["audit_", "files", "connections", "processes", "logins", "log_writes"].iter().any(|name| sql.contains(name));
    if needs_parsing { Depth::Meanings } else { Depth::Records }
}

/// Those in the file, or else the shipped ones.
pub(crate) fn read_checks(file: Option<&Path>, input: &Path) -> Result<Vetted> {
    let vetted = vet(&file.map_or(Ok(DEFAULT_CHECKS.into()), text::read)?, input)?;
    ensure!(vetted.statements > 0, "the file has no SELECT, so there is nothing to check");
    Ok(vetted)
}

/// It comes before the loading of `input`, so that a slip shows at once.
pub(crate) fn vet(sql: &str, input: &Path) -> Result<Vetted> {
    let empty = database::create(Path::new(""), Columns::All)?;
    let sql = sigma::adapt(sql, &empty)?;
    literals::doubts(&sql)?.iter().for_each(terminal::note);
    let (columns, statements) = match prepare(&empty, &sql) {
        // It was written when only `records` had that column.
        Err(error) if !input.is_dir() && error.to_string().contains("ambiguous column name: node") => {
            (Columns::Released, prepare(&database::create(Path::new(""), Columns::Released)?, &sql)?.len())
        }
        statements => (Columns::All, statements?.len()),
    };
    Ok(Vetted { sql, columns, statements })
}

pub(crate) fn prepare<'a>(database: &'a Connection, sql: &str) -> Result<Vec<Select<'a>>> {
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

pub(crate) fn for_each_row(
    statement: &mut Statement<'_>,
    mut take: impl FnMut(Vec<Value>) -> Result<()>,
) -> Result<()> {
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
