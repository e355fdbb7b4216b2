//! From what the user names to a process.

use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use custos_audit_log::Record;
use custos_audit_log::event::UNSET;
use custos_evidence::{Name, Timestamp};
use custos_host::cli::terminal::{count, list};
use custos_host::cli::when::precise;
use rusqlite::params;

use super::facts::{Facts, Process};
use super::graph::Citation;
use crate::database::Speech;

/// A line may be written a little before the process's first event is.
const SLACK_MICROS: i64 = 1_000_000;

#[derive(Clone, clap::Args)]
pub(crate) struct Place {
    /// The host. A case of one host needs none
    #[arg(long)]
    node: Option<Name>,
    /// The record's source [default: the one with the host's audit records]
    #[arg(long)]
    source: Option<Name>,
    /// Its number in that source, as `search`, `query` and `check` show it [default: the last that belongs to a login]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i64).range(1..))]
    record: Option<i64>,
    /// Its key generation, if several have a record with that number [default: the latest]
    #[arg(long, value_name = "N")]
    generation: Option<u32>,
}

pub(super) struct Start {
    pub(super) process: Process,
    /// The record's own event, if it is an audit record.
    pub(super) event: Option<i64>,
    pub(super) record: Citation,
}

/// The events of one kernel, as they came one way.
struct Trail {
    id: i64,
    source: String,
}

pub(super) fn by_record(facts: Facts<'_>, place: &Place) -> Result<Start> {
    let node = node_of(facts, place)?;
    let best = best_trail(facts, &node, place, false)?;
    let source = place.source.as_ref().map_or(best.source.as_str(), Name::as_str);
    let of_a_login =
        if place.record.is_none() && source == best.source { last_of_a_login(facts, best.id)? } else { None };
    let (id, generation) = of_a_login.map_or_else(|| find_record(facts, &node, source, place), Ok)?;
    let record = facts.cite(id)?;
    let line: Vec<u8> =
        facts.first("SELECT bytes FROM _records WHERE id = ?", [id], |row| row.get(0))?.unwrap_or_default();
    let no_process = || {
        format!("{node}'s record {record} names no process that its audit records show; choose another with --record")
    };

    if let Some(audit) = Record::find(&line) {
        let sql = "SELECT e.id, e.process FROM _trails t CROSS JOIN _events e ON e.trail = t.id WHERE t.node = ? AND \
            t.generation = ? AND t.source = ? AND t.host = ? AND t.carrier = ? AND e.micros = ? AND e.serial = ? AND e.process NOT NULL";
        let (host, micros) = (String::from_utf8_lossy(audit.host()), audit.stamp.micros.cast_signed());
        let values = params![node, generation, source, host, audit.carrier.name(), micros, audit.stamp.serial];
        let (event, process) = facts.first(sql, values, |row| row.try_into())?.with_context(no_process)?;
        return Ok(Start { process: facts.process(process)?, event: Some(event), record });
    }
    let Speech { pid, time, .. } = Speech::read(&line).with_context(no_process)?;
    let arrival = "SELECT CAST(unixepoch(time, 'subsec') * 1e6 AS INTEGER) FROM _records WHERE id = ?";
    let at = time.map(|it| it.0.cast_signed()).or(facts.first(arrival, [id], |row| row.get(0))?).unwrap_or(0);
    let trail = best_trail(facts, &node, &Place { generation: Some(generation), ..place.clone() }, false)?;
    let mut processes = facts.processes_with(trail.id, pid.with_context(no_process)?)?;
    processes.retain(|it| {
        it.micros <= at.saturating_add(SLACK_MICROS) && it.ended.is_none_or(|ended| at - ended <= SLACK_MICROS)
    });
    let place = processes.iter().rposition(|it| it.micros <= at).unwrap_or(0);
    Ok(Start { process: processes.get(place).with_context(no_process)?.clone(), event: None, record })
}

pub(super) fn by_pid(facts: Facts<'_>, place: &Place, pid: u32, at: Option<Timestamp>) -> Result<Process> {
    let node = node_of(facts, place)?;
    let all = facts.processes_with(best_trail(facts, &node, place, true)?.id, pid)?;
    // A process that has run several programs is one.
    let goes_on = |place: usize| all.get(place + 1).is_some_and(|next| next.parent == Some(all[place].id));
    let found = match at {
        Some(at) => Vec::from_iter(all.iter().rfind(|it| it.micros <= at.0.cast_signed())),
        None => all.iter().enumerate().filter(|(place, _)| !goes_on(*place)).map(|(_, it)| it).collect(),
    };
    match found[..] {
        [] => bail!("no audit record of {node} shows a process {pid}{}", if at.is_some() { " by then" } else { "" }),
        [only] => Ok(only.clone()),
        _ => {
            let describe = |it: &&Process| {
                format!("{} at {}", it.exe.as_deref().unwrap_or("one"), precise(Timestamp(it.micros.cast_unsigned())))
            };
            let (times, choices) = (count(found.len() as u64, "time"), list(found.iter().map(describe), 10));
            bail!(
                "{node} gave the id {pid} out {times}; choose with --at: {}",
                custos_host::cli::terminal::one_line(&choices)
            )
        }
    }
}

fn node_of(facts: Facts<'_>, place: &Place) -> Result<String> {
    let sql = "WITH RECURSIVE n(node) AS (SELECT min(node) FROM _spans UNION ALL \
        SELECT (SELECT min(node) FROM _spans WHERE node > n.node) FROM n WHERE node NOT NULL) SELECT node FROM n WHERE node NOT NULL";
    let nodes: Vec<String> = facts.all(sql, [], |row| row.get(0))?;
    ensure!(!nodes.is_empty(), "there is no record here");
    match (&place.node, &nodes[..]) {
        (None, [only]) => Ok(only.clone()),
        (None, _) => bail!("name a host with --node: {}", list(&nodes, 20)),
        (Some(node), _) if nodes.iter().any(|it| it == node.as_str()) => Ok(node.to_string()),
        (Some(node), _) => bail!("there is no record of {node} here, only of {}", list(&nodes, 20)),
    }
}

fn best_trail(facts: Facts<'_>, node: &str, place: &Place, in_source: bool) -> Result<Trail> {
    let sql = "SELECT id, source FROM _trails WHERE node = ?1 AND generation = coalesce(?2, generation) \
        AND source = coalesce(?3, source) ORDER BY rank, generation DESC, id";
    let source = place.source.as_ref().filter(|_| in_source).map(Name::as_str);
    let found = facts.first(sql, params![node, place.generation, source], |row| {
        Ok(Trail { id: row.get(0)?, source: row.get(1)? })
    })?;
    found.with_context(|| format!("there is no such audit record of {node} here, and only those tell of processes"))
}

/// A host's very last record is often a daemon's, which leads nowhere.
fn last_of_a_login(facts: Facts<'_>, trail: i64) -> Result<Option<(i64, u32)>> {
    let sql = "SELECT (SELECT max(record) FROM _parts WHERE event = e.id), t.generation FROM _trails t CROSS JOIN _events e \
        ON e.trail = t.id WHERE t.id = ? AND e.session <> ? AND e.process NOT NULL ORDER BY e.micros DESC, e.serial DESC LIMIT 1";
    facts.first(sql, params![trail, UNSET], |row| row.try_into())
}

/// Gives its `id` and its generation.
fn find_record(facts: Facts<'_>, node: &str, source: &str, place: &Place) -> Result<(i64, u32)> {
    let sql = "SELECT r.id, r.generation FROM _spans s CROSS JOIN _records r ON r.id BETWEEN s.first_id AND s.last_id
        WHERE s.node = ?1 AND s.source = ?2 AND s.generation = coalesce(?3, s.generation) AND r.source = ?2
            AND (?4 IS NULL OR ?4 BETWEEN s.first_number AND s.last_number) AND r.number = coalesce(?4, s.last_number)
        ORDER BY s.generation DESC, s.last_number DESC LIMIT 1";
    let found = facts.first(sql, params![node, source, place.generation, place.record], |row| row.try_into())?;
    let number = place.record.map_or(String::new(), |number| format!(" {number}"));
    found.with_context(|| format!("{node} has no record{number} of {source} here; `verify` lists what it has"))
}

/// `NODE`, `NODE:SOURCE` or `NODE:SOURCE:RECORD`.
impl FromStr for Place {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parts = text.splitn(3, ':').map(str::trim);
        let (node, source) = (parts.next().map(str::parse).transpose()?, parts.next().map(str::parse).transpose()?);
        let record = parts.next().map(str::parse).transpose().context("write it as db-1, or as db-1:audit:4711")?;
        Ok(Self { node, source, record, generation: None })
    }
}
