//! A gateway's invariants, checked anew from its sealed records.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};
use custos_evidence::{Name, NodeId};
use custos_host::cli::terminal::{self, Outcome, count};
use custos_invariants::{Ledger, Module, Record, Violation};
use rusqlite::Connection;
use rusqlite::types::Value;

use super::rows::{Format, Printer};
use crate::database::Loaded;

const COLUMNS: [&str; 6] = ["check", "node", "generation", "record", "evidence", "details"];

#[derive(Default)]
pub(crate) struct Replay {
    pub(crate) violations: Vec<(NodeId, Violation)>,
    records: u64,
    gaps: u64,
    unjudged: u64,
    has_own_sql: bool,
}

pub(super) fn check(loaded: &Loaded, source: &Name, format: &Format) -> Result<Outcome> {
    let (replay, mut printer) = (Replay::of(loaded, source)?, Printer::new(format));
    if !replay.violations.is_empty() {
        printer.begin(None, COLUMNS.map(Into::into).into())?;
    }
    for (log, Violation { invariant, record, evidence, details }) in &replay.violations {
        printer.row(&[
            Value::Text(invariant.clone()),
            Value::Text(log.name.to_string()),
            Value::Integer(log.generation.into()),
            Value::Integer(record.cast_signed()),
            Value::Text(serde_json::to_string(evidence)?),
            Value::Text(serde_json::to_string(details)?),
        ])?;
    }
    printer.flush()?;
    let (found, records) = (count(replay.violations.len() as u64, "violation"), count(replay.records, "record"));
    terminal::note(format_args!("{found} in {records} of the gateway."));
    if replay.has_own_sql {
        terminal::note("The invariants are those that the gateway sealed at its start. Read them in that record.");
    }
    if replay.gaps > 0 {
        terminal::note(format_args!(
            "At {} the records are missing, unreadable, or tell of unsealed requests. {} went unjudged there, and what the \
             service showed next was taken on trust.",
            count(replay.gaps, "place"),
            count(replay.unjudged, "response")
        ));
    }
    Ok(Outcome::finding_if(!replay.violations.is_empty() || replay.gaps > 0 || loaded.is_lacking))
}

/// Those whose last record on some node is a gateway's.
pub(super) fn sources(database: &Connection) -> Result<BTreeSet<String>> {
    let mut select = database.prepare(
        "SELECT source, bytes FROM _records WHERE id IN (SELECT max(last_id) FROM _spans GROUP BY node, source)",
    )?;
    let (mut rows, mut sources) = (select.query([])?, BTreeSet::new());
    while let Some(row) = rows.next()? {
        if Record::decode(row.get_ref(1)?.as_bytes()?).is_ok() {
            sources.insert(row.get(0)?);
        }
    }
    Ok(sources)
}

impl Replay {
    pub(crate) fn of(loaded: &Loaded, source: &Name) -> Result<Self> {
        let mut select =
            loaded.database.prepare("SELECT DISTINCT node, generation FROM _spans WHERE source = ? ORDER BY 1, 2")?;
        let logs: Vec<(String, u32)> =
            select.query_map([source.as_str()], |row| row.try_into())?.collect::<Result<_, _>>()?;
        ensure!(!logs.is_empty(), "there is no record of {source}; `verify` lists the sources");
        let (mut replay, mut has_module) = (Self::default(), false);
        for (node, generation) in logs {
            let log = NodeId { name: node.parse()?, generation };
            let mut ledger = Ledger::open(Path::new(""))?;
            ledger.atomically(|ledger| replay.add_log(ledger, loaded, &log, source))?;
            replay.gaps += ledger.coverage().gaps;
            replay.unjudged += ledger.coverage().unjudged;
            replay.has_own_sql |= matches!(ledger.module(), Some(Module::Json { .. }));
            has_module |= ledger.module().is_some();
        }
        ensure!(
            has_module,
            "no record of {source} names a gateway's module; check the source's name, or fetch more of the log"
        );
        Ok(replay)
    }

    fn add_log(&mut self, ledger: &mut Ledger, loaded: &Loaded, log: &NodeId, source: &Name) -> Result<()> {
        let mut select = loaded.database.prepare(
            "SELECT r.number, r.bytes FROM _spans s CROSS JOIN _records r ON r.id BETWEEN s.first_id AND s.last_id
             WHERE (s.node, s.source, s.generation) = (?, ?, ?) AND r.source = s.source ORDER BY s.last_number, r.id",
        )?;
        let mut rows = select.query((log.name.as_str(), source.as_str(), log.generation))?;
        let mut found = Vec::new();
        while let Some(row) = rows.next()? {
            self.records += 1;
            found.extend(ledger.apply(row.get::<_, i64>(0)?.cast_unsigned(), row.get_ref(1)?.as_bytes()?)?);
        }
        found.extend(ledger.check()?);
        self.violations.extend(found.into_iter().map(|violation| (log.clone(), violation)));
        Ok(())
    }
}
