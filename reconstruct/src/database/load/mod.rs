//! Fills the database. One thread verifies and parses a bundle, and another writes the rows.

mod events;
mod parcels;
mod processes;
pub(super) mod speech;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, SyncSender};

use anyhow::{Context, Result, anyhow};
use custos_evidence::audit::{MAX_PAGE_BLOCKS, Receipt};
use custos_evidence::body;
use custos_evidence::bundle::{Account, Checked};
use custos_host::cli::when::precise;
use events::EventWriter;
use parcels::{Packer, Parcel, PlainBlock};
use rusqlite::{Connection, params};

use super::{Columns, Depth, INDEXES, NO_ROOM, paths};
use crate::bundle_file::{self, BundleFile};

/// They keep the writer at work while the next bundle is opened.
const PARCELS_AHEAD: usize = 3;

/// The reading thread's end of a load.
pub(super) struct Loader {
    packer: Packer,
    parcels: SyncSender<Parcel>,
    /// Freeing a parcel would be much of the writer's work, and it has no time to spare.
    written: Receiver<Parcel>,
}

/// `add` gives the loader each bundle and its verdict.
pub(super) fn load(
    path: &Path,
    columns: Columns,
    depth: Depth,
    add: impl FnOnce(&mut Loader) -> Result<()>,
) -> Result<Connection> {
    let database = super::create(path, columns)?;
    let ((parcels, inbox), (outbox, written)) = (mpsc::sync_channel(PARCELS_AHEAD), mpsc::channel());
    let writer = std::thread::spawn(move || {
        let mut events = EventWriter::default();
        for parcel in inbox {
            write(&database, &mut events, &parcel)?;
            let _ = outbox.send(parcel);
        }
        anyhow::Ok(database)
    });
    let added = add(&mut Loader { packer: Packer::new(depth), parcels, written });
    // If the writer has failed, that is why the reading did.
    let database = writer.join().map_err(|_| anyhow!("a thread has failed"))?.context(NO_ROOM)?;
    added?;
    database.execute_batch(INDEXES).context(NO_ROOM)?;
    paths::resolve_doubtful(&database).context(NO_ROOM)?;
    database.execute_batch("COMMIT; PRAGMA query_only = ON;").context(NO_ROOM)?;
    Ok(database)
}

impl Loader {
    pub(super) fn add_bundle(&mut self, bundle: &mut BundleFile) -> Result<()> {
        let mut node = None;
        while let Some(checked) = bundle.next()? {
            if let (None, Checked::Block(block)) = (&node, &checked) {
                node = Some(block.header().node.name.clone());
            }
            if let Some(parcel) = self.packer.add(checked)? {
                self.send(parcel)?;
            }
        }
        let listed = bundle.verifier.roster().zip(node).and_then(|((fleet, _), node)| fleet.node(&node));
        let addresses = listed.into_iter().flat_map(|node| {
            let literal = node.addresses.iter().filter_map(|address| address.as_str().parse::<SocketAddr>().ok());
            literal.map(|it| it.ip().to_canonical()).filter(|it| !it.is_loopback()).map(|it| (node.name.clone(), it))
        });
        let mut last = self.packer.finish();
        last.addresses.extend(addresses);
        last.ends_bundle = true;
        self.send(last)
    }

    /// `prefix` names the bundle, if it is one of several.
    pub(super) fn add_verdict(&self, prefix: &str, account: &Account) -> Result<()> {
        let Some(warning) = bundle_file::warning(account) else { return Ok(()) };
        let mut parcel = Parcel::default();
        parcel.warning = Some((format!("{prefix}{warning}"), account.verdict().is_finding()));
        self.send(parcel)
    }

    fn send(&self, parcel: Parcel) -> Result<()> {
        self.written.try_iter().for_each(drop);
        self.parcels.send(parcel).map_err(|_| anyhow!("the writer has stopped"))
    }
}

fn write(database: &Connection, events: &mut EventWriter, parcel: &Parcel) -> Result<()> {
    parcel.blocks.iter().try_for_each(|block| add_block(database, block))?;
    parcel.receipts.iter().try_for_each(|receipt| add_receipt(database, receipt))?;
    for record in &parcel.unparsed {
        database.prepare_cached("INSERT INTO _unparsed VALUES (?)")?.execute([record])?;
    }
    parcel.logins.iter().try_for_each(|login| login.insert(database))?;
    events.add_all(database, &parcel.events)?;
    for (node, address) in &parcel.addresses {
        database.execute("INSERT INTO _addresses VALUES (?, ?)", [node.as_str(), &address.to_string()])?;
    }
    if let Some((text, is_finding)) = &parcel.warning {
        database.execute("INSERT INTO _warnings VALUES (?, ?)", params![text, is_finding])?;
    }
    if parcel.ends_bundle {
        events.end_bundle();
    }
    Ok(())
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
