//! What a reader does about an encrypted block that it cannot read.

use anyhow::{Result, anyhow, ensure};
use custos_evidence::Name;
use custos_evidence::reading::Unread;
use custos_evidence::roster::Party;
use custos_host::cli::terminal::time;
use custos_host::cli::when::precise;
use custos_host::fleet::fleet_file::{FLEET_FILE, FleetFile};
use custos_protocol::timing;
use custos_protocol::wire::{Complaint, MAX_MESSAGE_BYTES, Request};

use crate::reader::Reader;

/// For a block of an epoch that was not given to this reader.
pub fn lack_of_key(reader: &Reader, unread: &Unread) -> anyhow::Error {
    let (header, epoch) = (&unread.header, unread.envelope.unchecked().epoch);
    let keyring = reader.fleet().keyring();
    let own_since = keyring.and_then(|keyring| keyring.began(keyring.first_of(&reader.key.public())?));
    // A node takes a while to hear of an epoch, and a window reaches a little beyond its edges.
    let for_less = own_since.map(|since| {
        format!(
            ". Or leave it out, with --blocks, or a --since a minute after this reader's first epoch began at {}",
            time(since)
        )
    });
    let began = keyring.and_then(|keyring| keyring.began(epoch)).unwrap_or_else(custos_host::now);
    anyhow!(
        "block {} of {} is encrypted to epoch {epoch}, which this reader was not given. That says nothing against the node. \
         To read it, have `custos-admin enrol --from {}` run on this reader's enrol.json{}",
        header.number,
        header.node,
        precise(began),
        for_less.unwrap_or_default()
    )
}

/// For a block whose envelope gives no key. An honest node's does not if it has another keyring than this reader.
pub fn ensure_keyring_is_the_only_one(reader: &Reader, unread: &Unread) -> Result<()> {
    ensure!(
        !reader.net.is_keyring_split(),
        "block {} of {} cannot be judged while the fleet has two keyrings. That says nothing against the node. Have \
         `custos-admin rotate-key` run, and then copy a node's file terms.replaced-… to {}",
        unread.header.number,
        unread.header.node,
        reader.dir.display()
    );
    Ok(())
}

/// An epoch that this reader's keyring lacks counts against the node only if the fleet's lacks it too.
pub async fn ensure_keyring_is_current(reader: &Reader, unread: &Unread) -> Result<()> {
    let newest = reader.net.catch_up().await.unwrap_or_else(|| reader.roster.clone());
    let (header, epoch) = (&unread.header, unread.envelope.unchecked().epoch);
    let is_listed = newest.fleet.keyring().is_some_and(|keyring| keyring.epoch(epoch).is_some());
    ensure!(!is_listed, "epoch {epoch} has begun during this fetch; run it again");
    // Where nothing speaks of terms, the node has made the epoch up, and must not be able to stop every fetch.
    let names_an_epoch = FleetFile::read(&reader.dir.join(FLEET_FILE))?.epoch().is_ok_and(|epoch| epoch.is_some());
    ensure!(
        newest.fleet.has_its_own_terms() || (newest.fleet.terms().is_none() && !names_an_epoch),
        "block {} of {} is encrypted, and no member has given this reader the keyring for its roster; reach a collector, \
         or copy the files `roster` and `terms` to {} from any member's folder",
        header.number,
        header.node,
        reader.dir.display()
    );
    Ok(())
}

/// Tells every collector, and gives those that have not taken it.
pub async fn complain(reader: &Reader, complaint: &Complaint) -> Vec<Name> {
    let tell = async |collector: &Party| {
        let ((), mut link) = reader.ask::<()>(collector.into(), &Request::Complain, MAX_MESSAGE_BYTES).await.ok()?;
        link.send(complaint).await.ok()?;
        link.receive::<bool>(MAX_MESSAGE_BYTES, timing::WORK).await.ok()
    };
    let collectors = || reader.fleet().active_collectors();
    let answers = futures::future::join_all(collectors().map(tell)).await;
    collectors().zip(answers).filter(|(_, taken)| *taken != Some(true)).map(|(party, _)| party.name.clone()).collect()
}
