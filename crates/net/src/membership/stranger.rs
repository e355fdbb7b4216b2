//! Asking for the roster with nothing to go by but an address.

use std::slice;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use custos_evidence::{Address, PublicKey, SecretKey};
use custos_host::fleet::fleet_file::FleetFile;
use tokio::time::timeout;

use crate::membership::PULL_WAIT;
use crate::{Config, Error, Net, Peer, resolve, transport};

/// Gives the key that answers at `address`, and the roster that it shows to `key`. Neither has been checked.
pub async fn roster_of_stranger(key: &SecretKey, address: &Address) -> Result<(PublicKey, Vec<u8>)> {
    let addresses = slice::from_ref(address);
    let shake_hands = async { transport::try_dial(None, resolve(addresses).await, &Arc::default()).await };
    let stranger = timeout(PULL_WAIT, shake_hands).await.context("it did not answer in time")??;
    // This fleet file is of no fleet, so the member takes no roster by itself.
    let fleet_file = FleetFile::new(key.public(), Vec::new(), None);
    let (net, _) = Net::start(Config { key: key.clone(), listen: None, fleet_file, roster: None, roster_dir: None })?;
    match net.ask_for_roster(Peer { key: &stranger, addresses }).await {
        Ok(roster) => Ok((stranger, roster)),
        Err(Error::Timeout) => bail!(Error::Timeout),
        Err(_) => bail!("it shows none to this key, so it is of another fleet or not enrolled, or this key is revoked"),
    }
}
