//! The working database.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rusqlite::limits::Limit;
use rusqlite::types::{Value as SqlValue, ValueRef};
use rusqlite::{Connection, OptionalExtension, params_from_iter};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::rules::{Invariant, Sections};
use crate::{Module, Record, Row, Rows, Stage, Violation};

/// A crash of the process loses nothing. One of the machine may, and then the sealed log has it.
const SETTINGS: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -16384;
    CREATE TABLE IF NOT EXISTS _ledger (id INTEGER PRIMARY KEY, version INTEGER, module TEXT, coverage TEXT);";
const VERSION: u32 = 1;
const CLOCK: &str =
    "CREATE TABLE clock (now INTEGER, checked INTEGER, horizon INTEGER); INSERT INTO clock VALUES (0, 0, 0);";
/// The SQL in a log may be anyone's.
const TIME_FOR_A_RECORD: Duration = Duration::from_secs(300);
const STEPS_BETWEEN_LOOKS: i32 = 100_000;
const MAX_VIOLATIONS_AT_ONCE: usize = 10_000;

/// Tables whose names begin with `_` are not the module's.
pub struct Ledger {
    database: Connection,
    rules: Option<Rules>,
    coverage: Coverage,
}

/// How much has been judged.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coverage {
    /// The last record that was applied, and the last that was checked.
    pub last: u64,
    pub checked: u64,
    pub horizon: u64,
    /// From this record on, changes may have been missed. Nothing is judged until all requests of that time are over.
    pub blind_since: Option<u64>,
    /// Where it last began to learn anew.
    resumed: u64,
    /// How often all knowledge was given up, and how many records of responses went unjudged.
    pub gaps: u64,
    pub unjudged: u64,
}

struct Rules {
    module: Module,
    sections: Sections,
    invariants: Vec<Invariant>,
    tables: BTreeMap<String, Table>,
}

struct Table {
    columns: Vec<String>,
    insert: String,
}

impl Ledger {
    /// With an empty path, it is a temporary one.
    pub fn open(path: &Path) -> Result<Self> {
        let database = Connection::open(path)?;
        database.execute_batch(SETTINGS)?;
        database.set_limit(Limit::SQLITE_LIMIT_ATTACHED, 0)?;
        database.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_DQS_DML, false)?;
        database.set_prepared_statement_cache_capacity(64);
        let saved =
            database.query_one("SELECT version, module, coverage FROM _ledger", [], |row| row.try_into()).optional()?;
        let mut ledger = Self { database, rules: None, coverage: Coverage::default() };
        if let Some((version, module, coverage)) = saved as Option<(u32, Option<String>, String)> {
            ensure!(version == VERSION, "it has version {version}; upgrade Custos");
            ledger.coverage = serde_json::from_str(&coverage)?;
            ledger.rules =
                module.map(|module| Rules::read(serde_json::from_str(&module)?, &ledger.database)).transpose()?;
        }
        Ok(ledger)
    }

    /// Runs all of a module's SQL on empty tables. Gives each table's columns.
    pub fn try_out(module: &Module) -> Result<BTreeMap<String, Vec<String>>> {
        let mut ledger = Self::open(Path::new(""))?;
        ledger.define(module)?;
        let rules = ledger.rules.as_ref().context("it has no rules")?;
        ledger.database.execute_batch(&rules.sections.trimming).context("the trimming is not valid")?;
        ledger
            .database
            .execute_batch(&rules.sections.after_a_gap)
            .context("what is to be done after a gap is not valid")?;
        Ok(rules.tables.iter().map(|(name, table)| (name.clone(), table.columns.clone())).collect())
    }

    pub fn coverage(&self) -> &Coverage {
        &self.coverage
    }

    pub fn module(&self) -> Option<&Module> {
        self.rules.as_ref().map(|rules| &rules.module)
    }

    /// For the caller's own tables.
    pub fn database(&self) -> &Connection {
        &self.database
    }

    /// All of `work` is kept, or none. After an error the ledger has to be opened anew.
    pub fn atomically<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.database.execute_batch("BEGIN")?;
        let result = work(self)?;
        let mut save = self.database.prepare_cached(
            "INSERT INTO _ledger VALUES (1, ?, NULL, ?) ON CONFLICT DO UPDATE SET coverage = excluded.coverage",
        )?;
        save.execute((VERSION, serde_json::to_string(&self.coverage)?))?;
        self.database.execute_batch("COMMIT")?;
        Ok(result)
    }

    /// Takes the source's records in order, inside [`Ledger::atomically`]. Gives what a check has found.
    pub fn apply(&mut self, number: u64, line: &[u8]) -> Result<Vec<Violation>> {
        let deadline = Instant::now() + TIME_FOR_A_RECORD;
        self.database.progress_handler(STEPS_BETWEEN_LOOKS, Some(move || Instant::now() > deadline))?;
        let found = self.apply_in_time(number, line);
        self.database.progress_handler(0, None::<fn() -> bool>)?;
        found
    }

    fn apply_in_time(&mut self, number: u64, line: &[u8]) -> Result<Vec<Violation>> {
        let mut found = if number == self.coverage.last + 1 { Vec::new() } else { self.lose_track(number)? };
        self.coverage.last = number;
        let record = Record::decode(line).ok();
        if let Some(Record::Start { module } | Record::Check { module: Some(module), .. }) = &record
            && self.module() != Some(module)
        {
            if self.rules.is_some() {
                found.extend(self.lose_track(number)?);
            }
            // Or SQL that is not valid would hide what was found before it.
            match self.define(module) {
                Err(error) if error.downcast_ref().is_none_or(is_fault_of_the_log) => {
                    found.extend(self.lose_track(number)?)
                }
                defined => defined?,
            }
        }
        match record {
            Some(Record::Rows { exchange, began, stage, client, rows }) => {
                let is_stale = stage == Stage::Response && began < self.coverage.resumed;
                let is_unjudged = is_stale || self.coverage.blind_since.is_some();
                self.coverage.unjudged += u64::from(stage == Stage::Response && is_unjudged);
                let own = json!({"time": number, "began": began, "exchange": exchange, "client": client});
                if !is_stale && !self.insert(&rows, &own)? {
                    found.extend(self.lose_track(number)?);
                }
            }
            Some(Record::Check { horizon, .. }) => found.extend(self.check_and_trim(horizon.min(number))?),
            Some(Record::Gap { .. }) | None => found.extend(self.lose_track(number)?),
            Some(Record::Start { .. } | Record::Violations { .. }) => {}
        }
        Ok(found)
    }

    /// Judges what has come since the last check, as the next would.
    pub fn check(&mut self) -> Result<Vec<Violation>> {
        let Coverage { last, checked, blind_since, .. } = self.coverage;
        self.coverage.checked = last;
        let Some(rules) = &self.rules else { return Ok(Vec::new()) };
        self.database.execute("UPDATE clock SET now = ?, checked = ?", [last.cast_signed(), checked.cast_signed()])?;
        let mut found = Vec::new();
        for Invariant { name, select } in rules.invariants.iter().filter(|_| blind_since.is_none()) {
            // One that cannot be checked does not pass for one that holds.
            found.extend(violations(&self.database, name, select, checked).unwrap_or_else(|error| {
                let details = Row::from_iter([("error".into(), format!("it cannot be checked: {error}").into())]);
                vec![Violation { invariant: name.clone(), record: last, evidence: Vec::new(), details }]
            }));
        }
        found.sort_by_key(|violation| violation.record);
        Ok(found)
    }

    /// For a log whose numbers begin again.
    pub fn start_over(&mut self) -> Result<()> {
        self.coverage = Coverage::default();
        self.module().cloned().map_or(Ok(()), |module| self.define(&module))
    }

    fn check_and_trim(&mut self, horizon: u64) -> Result<Vec<Violation>> {
        let found = self.check()?;
        self.coverage.horizon = horizon;
        let Some(rules) = &self.rules else { return Ok(found) };
        self.database.execute("UPDATE clock SET horizon = ?", [horizon.cast_signed()])?;
        match self.database.execute_batch(&rules.sections.trimming) {
            // Some row has caused that, and would again.
            Err(error) if is_fault_of_the_log(&error) => {
                self.coverage.gaps += 1;
                self.coverage.blind_since = Some(self.coverage.last);
                self.empty_tables()?;
            }
            trimmed => trimmed.context("cannot trim the working database")?,
        }
        if self.coverage.blind_since.take_if(|since| *since <= horizon).is_some() {
            self.coverage.resumed = self.coverage.last;
            self.forget()?;
        }
        Ok(found)
    }

    fn lose_track(&mut self, number: u64) -> Result<Vec<Violation>> {
        let found = self.check()?;
        self.coverage.gaps += u64::from(self.coverage.blind_since.replace(number).is_none());
        Ok(found)
    }

    fn forget(&self) -> Result<()> {
        let Some(rules) = &self.rules else { return Ok(()) };
        match rules.sections.after_a_gap.trim() {
            "" => self.empty_tables(),
            chosen => self.database.execute_batch(chosen).or_else(|_| self.empty_tables()),
        }
    }

    fn empty_tables(&self) -> Result<()> {
        let mut names = self.rules.iter().flat_map(|rules| rules.tables.keys());
        Ok(names.try_for_each(|name| self.database.execute_batch(&format!("DELETE FROM {}", quoted(name))))?)
    }

    fn define(&mut self, module: &Module) -> Result<()> {
        self.rules = None;
        for (kind, name) in objects(&self.database)? {
            self.database.execute_batch(&format!("DROP {kind} IF EXISTS {}", quoted(&name)))?;
        }
        self.database.execute_batch(CLOCK)?;
        self.database.execute_batch(&Sections::of(module)?.schema).context("the schema is not valid")?;
        self.rules = Some(Rules::read(module.clone(), &self.database)?);
        let save = "INSERT INTO _ledger VALUES (1, ?, ?, '') ON CONFLICT DO UPDATE SET module = excluded.module";
        Ok(self.database.execute(save, (VERSION, serde_json::to_string(module)?)).map(drop)?)
    }

    /// Says whether the rows fit the schema. `own` has the columns that every table may have.
    fn insert(&self, rows: &Rows, own: &Value) -> Result<bool> {
        for (name, rows) in rows {
            let Some(table) = self.rules.as_ref().and_then(|rules| rules.tables.get(name)) else { return Ok(false) };
            let mut insert = self.database.prepare_cached(&table.insert)?;
            for row in rows {
                let values = table.columns.iter().map(|column| to_sql(own.get(column).or_else(|| row.get(column))));
                match insert.execute(params_from_iter(values)) {
                    Err(error) if is_fault_of_the_log(&error) => return Ok(false),
                    inserted => inserted.map(drop)?,
                }
            }
        }
        Ok(true)
    }
}

impl Rules {
    fn read(module: Module, database: &Connection) -> Result<Self> {
        let (sections, mut tables) = (Sections::of(&module)?, BTreeMap::new());
        for (_, name) in objects(database)?.into_iter().filter(|(kind, name)| kind == "table" && name != "clock") {
            let select = database.prepare(&format!("SELECT * FROM {}", quoted(&name)))?;
            let columns = Vec::from_iter(select.column_names().map(String::from));
            let insert = format!("INSERT INTO {} VALUES ({})", quoted(&name), vec!["?"; columns.len()].join(", "));
            tables.insert(name, Table { columns, insert });
        }
        Ok(Self { invariants: sections.invariants(database)?, module, sections, tables })
    }
}

/// The module's tables and views, with their kinds.
fn objects(database: &Connection) -> Result<Vec<(String, String)>> {
    let mut select = database.prepare(
        "SELECT type, name FROM sqlite_schema WHERE type IN ('table', 'view') AND name NOT GLOB '_*' AND name NOT GLOB 'sqlite_*'",
    )?;
    Ok(select.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?)
}

fn violations(database: &Connection, invariant: &str, select: &str, after: u64) -> Result<Vec<Violation>> {
    let mut select = database.prepare_cached(select)?;
    let columns = Vec::from_iter(select.column_names().map(String::from));
    let (mut rows, mut found) = (select.query([])?, Vec::new());
    while let Some(row) = rows.next()?.filter(|_| found.len() < MAX_VIOLATIONS_AT_ONCE) {
        let values = (0..columns.len()).map(|index| row.get_ref(index).map_or(Value::Null, to_json));
        let mut details = Row::from_iter(columns.iter().cloned().zip(values));
        let record =
            details.remove("time").and_then(|time| time.as_u64()).context("its `time` is no record's number")?;
        let mut evidence = Vec::from_iter(
            match details.remove("evidence") {
                Some(Value::String(list)) => serde_json::from_str::<Vec<Option<u64>>>(&list)?,
                one => vec![one.and_then(|number| number.as_u64())],
            }
            .into_iter()
            .flatten()
            .filter(|number| (1..record).contains(number)),
        );
        evidence.sort_unstable();
        evidence.dedup();
        details.retain(|_, value| !value.is_null());
        found.extend((record > after).then(|| Violation { invariant: invariant.into(), record, evidence, details }));
    }
    Ok(found)
}

/// And not of the disk, which would give another result the next time.
fn is_fault_of_the_log(error: &rusqlite::Error) -> bool {
    use rusqlite::ErrorCode::{ConstraintViolation, TooBig, TypeMismatch, Unknown};
    matches!(error.sqlite_error_code(), None | Some(ConstraintViolation | TooBig | TypeMismatch | Unknown))
}

fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

fn to_sql(value: Option<&Value>) -> SqlValue {
    match value {
        None | Some(Value::Null) => SqlValue::Null,
        Some(Value::Bool(is_true)) => SqlValue::Integer((*is_true).into()),
        Some(Value::Number(number)) => number.as_i64().map_or_else(|| number.as_f64().into(), SqlValue::Integer),
        Some(Value::String(text)) => SqlValue::Text(text.clone()),
        Some(nested) => SqlValue::Text(nested.to_string()),
    }
}

fn to_json(value: ValueRef<'_>) -> Value {
    match value {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(number) => number.into(),
        ValueRef::Real(number) => number.into(),
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => String::from_utf8_lossy(bytes).into(),
    }
}
