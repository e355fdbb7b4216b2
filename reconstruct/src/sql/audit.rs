//! The rows that one audit record adds.

use anyhow::Result;
use custos_audit_log::{Field, Record, Socket, looks_like_audit, program};
use custos_evidence::{Name, NodeId, Timestamp};
use custos_host::cli::when::precise;
use rusqlite::{Connection, params};
use serde_json::{Map, Value};

/// A record of a mebibyte could otherwise have half a million.
const MAX_FIELDS: usize = 1024;

#[derive(Clone, Copy)]
pub(super) struct Origin<'a> {
    /// Its `id` in `records`.
    pub(super) record: i64,
    pub(super) log: &'a NodeId,
    pub(super) source: &'a Name,
}

/// Takes a line of any kind.
pub(super) fn add(database: &Connection, origin: Origin<'_>, line: &[u8]) -> Result<()> {
    let record = Record::find(line);
    if record.map_or_else(|| looks_like_audit(line), |record| record.hides_another()) {
        database.prepare_cached("INSERT INTO _unparsed VALUES (?)")?.execute([origin.record])?;
    }
    let Some(record) = record.filter(|record| !record.is_end_of_event()) else { return Ok(()) };
    let event = join_event(database, origin, &record)?;
    let fields = add_arguments_and_keep_fields(database, event, &record)?;
    // Most records have no outcome, and are spared the search for it.
    let has_outcome = ["success", "res", "result"].iter().any(|name| fields.contains_key(*name));
    let success = has_outcome.then(|| record.succeeded()).flatten();
    let program = fields.get("exe").and_then(Value::as_str).and_then(|exe| program(exe.as_bytes()));
    let values = params![origin.record, event, record.kind, success, program, serde_json::to_string(&fields)?];
    database.prepare_cached("INSERT INTO _audit VALUES (?, ?, ?, ?, ?, ?)")?.execute(values)?;
    if let Some(Socket { family, address, port }) = Socket::read(&record) {
        let mut insert = database.prepare_cached("INSERT INTO _sockets VALUES (?, ?, ?, ?, ?)")?;
        insert.execute(params![origin.record, event, family, address, port])?;
    }
    Ok(())
}

/// An event's main record is its SYSCALL, or else its first. A later line with the same stamp cannot displace that.
fn join_event(database: &Connection, origin: Origin<'_>, record: &Record<'_>) -> Result<i64> {
    let mut upsert = database.prepare_cached(
        "INSERT INTO _events VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?9, ?10) ON CONFLICT DO UPDATE \
         SET main = iif(?8 = 'SYSCALL' AND (SELECT a.type FROM _audit a WHERE a.record = main) <> 'SYSCALL', ?9, main) \
         RETURNING id",
    )?;
    let values = params![
        origin.log.generation,
        origin.source.as_str(),
        String::from_utf8_lossy(record.host()),
        record.carrier.name(),
        record.stamp.micros.cast_signed(),
        precise(Timestamp(record.stamp.micros)),
        record.stamp.serial,
        record.kind,
        origin.record,
        origin.log.name.as_str()
    ];
    Ok(upsert.query_one(values, |row| row.get(0))?)
}

fn add_arguments_and_keep_fields(database: &Connection, event: i64, record: &Record<'_>) -> Result<Map<String, Value>> {
    let mut fields = Map::new();
    for field in record.fields() {
        if let Some(argument) = (record.kind == "EXECVE").then(|| field.argument()).flatten() {
            let mut insert = database.prepare_cached("INSERT OR IGNORE INTO _pieces VALUES (?, ?, ?, ?)")?;
            insert.execute(params![event, argument.position, argument.piece, &*argument.bytes])?;
        } else if fields.len() < MAX_FIELDS {
            // The first of a name counts, because the kernel's fields come before those that a user's program wrote.
            fields.entry(String::from_utf8_lossy(field.name)).or_insert_with(|| as_json(&field));
        }
    }
    Ok(fields)
}

fn as_json(field: &Field<'_>) -> Value {
    if let Some(number) = field.number() {
        return number.into();
    }
    let Some(text) = field.text() else { return Value::Null };
    // A NUL parts a title's words, and 0x01 a rule's keys.
    let text = String::from_utf8_lossy(&text).replace('\0', " ");
    if field.name == b"key" { text.replace('\x01', ",").into() } else { text.into() }
}
