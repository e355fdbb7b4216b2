//! Verified records, in an SQLite database.

use std::path::Path;

use anyhow::{Context, Result};
use custos_evidence::audit::{MAX_PAGE_BLOCKS, Receipt};
use custos_evidence::block::VerifiedBlock;
use custos_evidence::bundle::{Account, Checked};
use custos_host::cli::when::precise;
use rusqlite::config::DbConfig;
use rusqlite::limits::Limit;
use rusqlite::{Connection, params};

use super::audit::{self, Origin};
use super::{Needs, functions, paths, times};
use crate::bundle_file::{self, BundleFile};

pub(super) const SCHEMA: &str = include_str!("schema.sql");
const SETTINGS: &str = "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -65536; BEGIN;";
const NO_ROOM: &str =
    "cannot fill the database, which is larger than the log; it needs room in the case's folder, or else in TMPDIR";

/// Whether the tables have the columns that release 0.1 lacked.
#[derive(Clone, Copy)]
pub(super) enum Columns {
    All,
    Released,
}

/// SQLite keeps a database with an empty path on disk, and removes it whatever becomes of this process.
pub(super) fn create(path: &Path, columns: Columns) -> Result<Connection> {
    let database = equip(Connection::open(path)?)?;
    let schema = match columns {
        Columns::All => SCHEMA.into(),
        Columns::Released => SCHEMA.replace(", /* new */ e.node", "").replace(", /* new */ node", ""),
    };
    database.execute_batch(SETTINGS).and_then(|()| database.execute_batch(&schema)).context(NO_ROOM)?;
    Ok(database)
}

pub(super) fn equip(database: Connection) -> Result<Connection> {
    times::teach(&database)?;
    functions::teach(&database)?;
    // A file of checks may come from anyone, and must not be able to open or write other files.
    database.set_limit(Limit::SQLITE_LIMIT_ATTACHED, 0)?;
    // SQLite would take a mistyped "column" for a text, and the statement would find nothing.
    database.set_db_config(DbConfig::SQLITE_DBCONFIG_DQS_DML, false)?;
    Ok(database)
}

pub(super) fn add_bundle(database: &Connection, bundle: &mut BundleFile, needs: Needs) -> Result<()> {
    while let Some(checked) = bundle.next()? {
        match checked {
            Checked::Block(block) => add_block(database, &block, needs.audit),
            Checked::Receipt(receipt) => add_receipt(database, receipt.unchecked()),
            Checked::Other => Ok(()),
        }
        .context(NO_ROOM)?;
    }
    Ok(())
}

/// `prefix` names the bundle, if it is one of several.
pub(super) fn add_verdict(database: &Connection, prefix: &str, account: &Account) -> Result<()> {
    let Some(warning) = bundle_file::warning(account) else { return Ok(()) };
    let values = params![format!("{prefix}{warning}"), account.verdict().is_finding()];
    Ok(database.execute("INSERT INTO _warnings VALUES (?, ?)", values).map(drop)?)
}

pub(super) fn finish(database: &Connection, needs: Needs) -> Result<()> {
    if needs.paths {
        paths::resolve_all(database).context(NO_ROOM)?;
    }
    database.execute_batch("COMMIT; PRAGMA query_only = ON;").context(NO_ROOM)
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
            if needs_audit && !run.source.is_own_source() {
                audit::add(database, Origin { record: id, log: node, source: &run.source }, record)?;
            }
        }
        Ok(())
    })
}

fn add_receipt(database: &Connection, Receipt { auditor, origin, blocks, time, .. }: &Receipt) -> Result<()> {
    let (generation, time) = (origin.generation, precise(*time));
    let values = params![
        generation,
        auditor.name.as_str(),
        blocks.first() as i64,
        blocks.last() as i64,
        time,
        origin.name.as_str()
    ];
    database.prepare_cached("INSERT INTO _receipts VALUES (?, ?, ?, ?, ?, ?)")?.execute(values)?;
    let mut upsert = database.prepare_cached(
        "INSERT INTO _witnessed VALUES (?4, ?1, ?2, ?3) ON CONFLICT DO UPDATE SET time = min(time, ?3)",
    )?;
    blocks.numbers().rev().take(MAX_PAGE_BLOCKS).try_for_each(|block| {
        Ok(upsert.execute(params![generation, block as i64, time, origin.name.as_str()]).map(drop)?)
    })
}
