//! A bundle's verified records, in a temporary SQLite database.

use std::path::Path;

use anyhow::{Context, Result};
use custos_evidence::audit::{MAX_PAGE_BLOCKS, Receipt};
use custos_evidence::block::VerifiedBlock;
use custos_evidence::bundle::{Account, Checked};
use custos_evidence::{Digest, Name};
use rusqlite::limits::Limit;
use rusqlite::{Connection, params};
use serde_json::{Map, Value};

use crate::audit_line::AuditLine;
use crate::bundle_file::BundleFile;
use crate::when::precise;

const SETTINGS: &str = "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -65536; BEGIN;";
const NO_ROOM: &str =
    "cannot fill a temporary database, which is larger than the log; set TMPDIR to a folder with room";
/// A record of a mebibyte could otherwise have half a million.
const MAX_FIELDS: usize = 1024;

pub(super) fn empty() -> Result<Connection> {
    // SQLite keeps a database without a name on disk, and removes it whatever becomes of this process.
    let database = Connection::open("")?;
    database
        .execute_batch(SETTINGS)
        .and_then(|()| database.execute_batch(include_str!("schema.sql")))
        .context(NO_ROOM)?;
    // A file of checks may come from anyone, and must not be able to open or write other files.
    database.set_limit(Limit::SQLITE_LIMIT_ATTACHED, 0)?;
    Ok(database)
}

/// Parsing takes most of the time, so it is done only for SQL that `needs_audit`.
pub(super) fn fill(database: &Connection, bundle: &Path, fleet_id: Digest, needs_audit: bool) -> Result<Account> {
    let mut bundle = BundleFile::open(bundle, Some(fleet_id))?;
    while let Some(checked) = bundle.next()? {
        match checked {
            Checked::Block(block) => add_block(database, &block, needs_audit),
            Checked::Receipt(receipt) => add_receipt(database, receipt.unchecked()),
            Checked::Other => Ok(()),
        }
        .context(NO_ROOM)?;
    }
    database.execute_batch("COMMIT; PRAGMA query_only = ON;").context(NO_ROOM)?;
    Ok(bundle.finish()?.0)
}

fn add_block(database: &Connection, block: &VerifiedBlock, needs_audit: bool) -> Result<()> {
    let (node, block_number) = (&block.header().node, block.header().number as i64);
    let mut insert = database.prepare_cached("INSERT INTO _records VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)")?;
    block.for_each_run(|run| {
        let time = precise(run.time);
        for (number, record) in (run.first_number as i64..).zip(run.records()) {
            let id = insert.insert(params![
                node.name.as_str(),
                node.generation,
                block_number,
                run.source.as_str(),
                number,
                time,
                record
            ])?;
            if let Some(line) = AuditLine::parse(record).filter(|line| needs_audit && !line.is_end_of_event()) {
                add_audit_record(database, id, (node.generation, &run.source), &line)?;
            }
        }
        Ok(())
    })
}

/// An event's main record is its SYSCALL, or else its first.
fn add_audit_record(
    database: &Connection,
    record: i64,
    (generation, source): (u32, &Name),
    line: &AuditLine<'_>,
) -> Result<()> {
    let mut upsert = database.prepare_cached(
        "INSERT INTO _events VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?8) \
         ON CONFLICT DO UPDATE SET main = iif(?7 = 'SYSCALL', ?8, main) RETURNING id",
    )?;
    let host = String::from_utf8_lossy(line.host);
    let values =
        params![generation, source.as_str(), host, line.stamp, precise(line.time), line.serial, line.kind, record];
    let (event, mut fields): (i64, _) = (upsert.query_one(values, |row| row.get(0))?, Map::new());
    for field in line.fields() {
        if let Some((position, piece, bytes)) = field.argument().filter(|_| line.kind == "EXECVE") {
            database
                .prepare_cached("INSERT OR IGNORE INTO _pieces VALUES (?, ?, ?, ?)")?
                .execute(params![event, position, piece, &*bytes])?;
        } else if fields.len() < MAX_FIELDS {
            // A NUL parts a title's words, and 0x01 a rule's keys.
            let text =
                || field.text().map(|text| String::from_utf8_lossy(&text).replace('\0', " ").replace('\x01', ","));
            // The first of a name counts, because the kernel's fields come before those that a user's program wrote.
            fields
                .entry(String::from_utf8_lossy(field.name))
                .or_insert_with(|| field.number().map_or_else(|| text().into(), Value::from));
        }
    }
    let mut insert = database.prepare_cached("INSERT INTO _audit VALUES (?, ?, ?, ?)")?;
    Ok(insert.execute(params![record, event, line.kind, Value::Object(fields).to_string()]).map(drop)?)
}

fn add_receipt(database: &Connection, Receipt { auditor, origin, blocks, time, .. }: &Receipt) -> Result<()> {
    let (generation, time) = (origin.generation, precise(*time));
    let values = params![generation, auditor.name.as_str(), blocks.first() as i64, blocks.last() as i64, time];
    database.prepare_cached("INSERT INTO receipts VALUES (?, ?, ?, ?, ?)")?.execute(values)?;
    let mut upsert = database
        .prepare_cached("INSERT INTO _witnessed VALUES (?, ?, ?3) ON CONFLICT DO UPDATE SET time = min(time, ?3)")?;
    blocks
        .numbers()
        .rev()
        .take(MAX_PAGE_BLOCKS)
        .try_for_each(|block| Ok(upsert.execute(params![generation, block as i64, time]).map(drop)?))
}
