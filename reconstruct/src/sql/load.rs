//! A bundle's verified records, in a temporary SQLite database.

use std::path::Path;

use anyhow::{Context, Result};
use custos_evidence::Digest;
use custos_evidence::audit::{MAX_PAGE_BLOCKS, Receipt};
use custos_evidence::block::VerifiedBlock;
use custos_evidence::bundle::{Account, Checked};
use custos_host::cli::when::precise;
use rusqlite::limits::Limit;
use rusqlite::{Connection, params};

use super::audit::{self, Origin};
use super::{Needs, paths, times};
use crate::bundle_file::BundleFile;

const SETTINGS: &str = "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -65536; BEGIN;";
const NO_ROOM: &str =
    "cannot fill a temporary database, which is larger than the log; set TMPDIR to a folder with room";

pub(super) fn empty() -> Result<Connection> {
    // SQLite keeps a database without a name on disk, and removes it whatever becomes of this process.
    let database = Connection::open("")?;
    times::teach(&database)?;
    database
        .execute_batch(SETTINGS)
        .and_then(|()| database.execute_batch(include_str!("schema.sql")))
        .context(NO_ROOM)?;
    // A file of checks may come from anyone, and must not be able to open or write other files.
    database.set_limit(Limit::SQLITE_LIMIT_ATTACHED, 0)?;
    Ok(database)
}

pub(super) fn fill(database: &Connection, bundle: &Path, fleet_id: Digest, needs: Needs) -> Result<Account> {
    let mut bundle = BundleFile::open(bundle, Some(fleet_id))?;
    while let Some(checked) = bundle.next()? {
        match checked {
            Checked::Block(block) => add_block(database, &block, needs.audit),
            Checked::Receipt(receipt) => add_receipt(database, receipt.unchecked()),
            Checked::Other => Ok(()),
        }
        .context(NO_ROOM)?;
    }
    if needs.paths {
        paths::resolve_all(database).context(NO_ROOM)?;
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
            if needs_audit && !run.source.is_own_source() {
                audit::add(database, Origin { record: id, generation: node.generation, source: &run.source }, record)?;
            }
        }
        Ok(())
    })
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
