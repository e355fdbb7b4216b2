//! Fills the database. One thread verifies and parses a bundle, and another writes the rows.

mod events;
mod parcels;
mod processes;
pub(super) mod speech;

use std::path::Path;
use std::sync::mpsc;

use anyhow::{Context, Result, anyhow};
use custos_evidence::Name;
use custos_evidence::audit::{MAX_PAGE_BLOCKS, Receipt};
use custos_evidence::body;
use custos_evidence::bundle::{Account, Checked};
use custos_host::cli::when::precise;
use events::EventWriter;
use parcels::{Packer, Parcel, PlainBlock};
use rusqlite::{Connection, params};

use super::{Columns, Depth, NO_ROOM, paths};
use crate::bundle_file::{self, BundleFile};

pub(super) struct Loader {
    database: Connection,
    depth: Depth,
    /// How many there are so far, which is the `id` of the last.
    records: i64,
    events: EventWriter,
}

impl Loader {
    pub(super) fn new(path: &Path, columns: Columns, depth: Depth) -> Result<Self> {
        Ok(Self { database: super::create(path, columns)?, depth, records: 0, events: EventWriter::default() })
    }

    pub(super) fn add_bundle(&mut self, bundle: &mut BundleFile) -> Result<()> {
        let (mut packer, mut node) = (Packer::new(self.records, self.depth), None);
        let (parcels, inbox) = mpsc::sync_channel::<Parcel>(1);
        std::thread::scope(|threads| {
            let writer = threads.spawn(|| inbox.into_iter().try_for_each(|parcel| self.write(parcel)));
            let mut read = || {
                while let Some(checked) = bundle.next()? {
                    if let (None, Checked::Block(block)) = (&node, &checked) {
                        node = Some(block.header().node.name.clone());
                    }
                    if packer.add(checked)?.is_some_and(|parcel| parcels.send(parcel).is_err()) {
                        break;
                    }
                }
                // If the writer has failed, it says why.
                let _ = parcels.send(packer.finish());
                anyhow::Ok(())
            };
            let result = read();
            drop(parcels);
            writer.join().map_err(|_| anyhow!("a thread has failed"))?.context(NO_ROOM).and(result)
        })?;
        self.records = packer.records;
        self.events.end_bundle();
        node.map_or(Ok(()), |node| self.add_addresses(&node, bundle))
    }

    /// `prefix` names the bundle, if it is one of several.
    pub(super) fn add_verdict(&self, prefix: &str, account: &Account) -> Result<()> {
        let Some(warning) = bundle_file::warning(account) else { return Ok(()) };
        let values = params![format!("{prefix}{warning}"), account.verdict().is_finding()];
        Ok(self.database.execute("INSERT INTO _warnings VALUES (?, ?)", values).map(drop)?)
    }

    pub(super) fn finish(self) -> Result<Connection> {
        paths::resolve_doubtful(&self.database).context(NO_ROOM)?;
        self.database.execute_batch("COMMIT; PRAGMA query_only = ON;").context(NO_ROOM)?;
        Ok(self.database)
    }

    fn write(&mut self, parcel: Parcel) -> Result<()> {
        let database = &self.database;
        parcel.blocks.iter().try_for_each(|block| add_block(database, block))?;
        parcel.receipts.iter().try_for_each(|receipt| add_receipt(database, receipt))?;
        for record in parcel.unparsed {
            database.prepare_cached("INSERT INTO _unparsed VALUES (?)")?.execute([record])?;
        }
        parcel.logins.iter().try_for_each(|login| login.insert(database))?;
        parcel.events.iter().try_for_each(|event| self.events.add(database, event))
    }

    /// Where the roster says that the node listens.
    fn add_addresses(&self, node: &Name, bundle: &BundleFile) -> Result<()> {
        let listed = bundle.verifier.roster().and_then(|(fleet, _)| fleet.node(node));
        let addresses = listed.iter().flat_map(|it| &it.addresses).filter_map(|it| it.as_str().parse().ok());
        for address in addresses.map(|it: std::net::SocketAddr| it.ip().to_canonical()).filter(|it| !it.is_loopback()) {
            self.database.execute("INSERT INTO _addresses VALUES (?, ?)", [node.as_str(), &address.to_string()])?;
        }
        Ok(())
    }
}

fn add_block(database: &Connection, block: &PlainBlock) -> Result<()> {
    let (node, mut id) = (&block.node, block.first_record);
    let mut insert = database.prepare_cached("INSERT INTO _records VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?;
    // What stays the same is bound once, which saves a third of the time.
    insert.raw_bind_parameter(2, node.name.as_str())?;
    insert.raw_bind_parameter(3, node.generation)?;
    insert.raw_bind_parameter(4, block.number as i64)?;
    for run in body::parse(&block.body)?.1 {
        let run = run?;
        insert.raw_bind_parameter(5, run.source.as_str())?;
        insert.raw_bind_parameter(7, precise(run.time))?;
        for (number, record) in (run.first_number as i64..).zip(run.records()) {
            insert.raw_bind_parameter(1, id)?;
            insert.raw_bind_parameter(6, number)?;
            insert.raw_bind_parameter(8, record)?;
            insert.raw_execute()?;
            id += 1;
        }
    }
    for (source, numbers) in &block.sources {
        let (first, last) = (numbers.first() as i64, numbers.last() as i64);
        let values =
            params![node.name.as_str(), source.as_str(), node.generation, last, first, block.first_record, id - 1];
        database.prepare_cached("INSERT OR IGNORE INTO _spans VALUES (?, ?, ?, ?, ?, ?, ?)")?.execute(values)?;
    }
    Ok(())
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
