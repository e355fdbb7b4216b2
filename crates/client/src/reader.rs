//! A reader's way to the fleet: its connections, its roster and its keys.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use custos_archive::NodeArchive;
use custos_evidence::block::MAX_BLOCK_BYTES;
use custos_evidence::block_key::ChainCache;
use custos_evidence::keyring::Keyring;
use custos_evidence::reading::{ReadKeys, Reading};
use custos_evidence::roster::Node;
use custos_evidence::{Fleet, Member, Name, NodeId, SecretKey, SignedRoster, Span};
use custos_host::READER_KEY_FILE;
use custos_host::fleet::enrol_file::ENROL_FILE;
use custos_host::fleet::fleet_file::{
    FLEET_FILE, FleetFile, REGISTER_FILE, ROSTER_FILE, TERMS_FILE, read_roster_if_there,
};
use custos_host::fleet::replaced_terms;
use custos_net::{Error, Net, Peer};
use custos_protocol::timing;
use custos_protocol::wire::{MAX_MESSAGE_BYTES, PAGE_BYTES, Page, Request};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;

#[derive(Clone)]
pub struct Reader {
    pub net: Net,
    pub roster: Arc<SignedRoster>,
    pub timeout: Duration,
    pub dir: PathBuf,
    pub key: SecretKey,
    pub manner: Manner,
    /// It has what the holders lack, of the one node that is being fetched.
    pub archive: Option<Arc<NodeArchive>>,
    pub(crate) replaced_keyrings: Arc<Vec<Keyring>>,
    read_keys: Arc<ReadKeys>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    /// Each node records each log that it is asked for.
    Fetch,
    /// Each node records once an hour that it is being read.
    Ongoing,
    /// No member is asked anything.
    Offline,
}

impl Reader {
    pub async fn connect(dir: &Path, key: SecretKey, timeout: Duration) -> Result<Self> {
        let fleet_file = FleetFile::read(&dir.join(FLEET_FILE))?;
        let roster = read_roster_if_there(dir, &fleet_file.id())?;
        Self::start(dir, key, timeout, fleet_file, roster, Manner::Fetch).await
    }

    /// A reader's own folder keeps the newest roster. The administrator's is written by `custos-admin` only.
    pub(crate) async fn start(
        dir: &Path,
        key: SecretKey,
        timeout: Duration,
        fleet_file: FleetFile,
        roster: Option<SignedRoster>,
        manner: Manner,
    ) -> Result<Self> {
        let roster_dir = dir.join(ENROL_FILE).exists().then(|| dir.to_owned());
        let (net, _) =
            Net::start(custos_net::Config { key: key.clone(), listen: None, fleet_file, roster, roster_dir })?;
        let roster = if manner == Manner::Offline { net.roster() } else { net.catch_up().await };
        let roster = roster.with_context(|| {
            format!(
                "{} has no roster, and no contact in its {FLEET_FILE} gives one; is this reader enrolled? \
                 If the collector is down, copy the files `roster` and `terms` there from any member's folder",
                dir.display()
            )
        })?;
        let replaced_keyrings = Arc::new(replaced_terms::read_keyrings(dir, &roster.fleet)?);
        let (dir, read_keys) = (dir.into(), Arc::default());
        let mut reader = Self { net, roster, timeout, dir, key, manner, archive: None, replaced_keyrings, read_keys };
        reader.open_keyrings().map(|()| reader)
    }

    /// Takes the newest roster that the connections have brought.
    pub fn refresh(&mut self) -> Result<()> {
        let Some(newest) = self.net.roster().filter(|newest| !Arc::ptr_eq(newest, &self.roster)) else { return Ok(()) };
        let before = std::mem::replace(&mut self.roster, newest);
        if before.fleet.terms_revision() == self.fleet().terms_revision() {
            return Ok(());
        }
        if !self.fleet().has_epochs_of(&before.fleet) {
            Arc::make_mut(&mut self.replaced_keyrings).extend(before.fleet.keyring().cloned());
        }
        self.open_keyrings()
    }

    pub(crate) fn open_keyrings(&mut self) -> Result<()> {
        let mut read_keys = ReadKeys::of(&self.key, self.fleet())?;
        self.replaced_keyrings.iter().try_for_each(|keyring| read_keys.add_replaced(&self.key, keyring))?;
        self.read_keys = Arc::new(read_keys);
        Ok(())
    }

    /// Lets [`Reader::fleet`] know this host, even if the delegate has closed it.
    pub async fn recall(&mut self, name: &Name) -> Result<()> {
        if self.manner != Manner::Offline {
            self.net.recall_from_fleet(name).await;
        }
        self.refresh()
    }

    /// Fails unless `encoded` is block `number` of `origin`, as that node signed it.
    pub fn read(
        &self,
        encoded: &[u8],
        origin: &NodeId,
        number: u64,
        cache: &mut ChainCache,
    ) -> Result<Reading, custos_evidence::Error> {
        self.read_keys.read(encoded, origin, number, self.fleet(), cache)
    }

    pub fn name(&self) -> Result<Name> {
        match self.fleet().member(&self.key.public()) {
            Some(Member::Reader(me)) => Ok(me.name.clone()),
            _ => bail!("the roster does not list {} as a reader's key", self.dir.join(READER_KEY_FILE).display()),
        }
    }

    pub fn ensure_not_ours(&self, path: &Path) -> Result<()> {
        let is_in_dir = path.canonicalize().is_ok_and(|path| path.parent() == self.dir.canonicalize().ok().as_deref());
        let is_ours = path.ends_with(ROSTER_FILE)
            || path.ends_with(TERMS_FILE)
            || path.ends_with(REGISTER_FILE)
            || path.extension().is_some_and(|kind| kind == "key" || kind == "toml");
        ensure!(!(is_in_dir && is_ours), "{} is one of the fleet's own files; choose another name", path.display());
        Ok(())
    }

    /// The earliest that it can open. It is the highest number if it has none.
    pub(crate) fn first_epoch(&self) -> u32 {
        self.fleet().keyring().and_then(|keyring| keyring.first_of(&self.key.public())).unwrap_or(u32::MAX)
    }

    pub fn fleet(&self) -> &Fleet {
        &self.roster.fleet
    }

    pub async fn ask<T: Serialize + DeserializeOwned>(
        &self,
        peer: Peer<'_>,
        request: &Request,
        limit: usize,
    ) -> Result<(T, custos_net::Link), Error> {
        if self.manner == Manner::Offline {
            return Err(Error::Unreachable("--offline".into()));
        }
        match self.net.ask(peer, request, limit, self.timeout).await {
            // An idle connection may close just as it is used.
            Err(Error::Closed) => self.net.ask(peer, request, limit, self.timeout).await,
            answer => answer,
        }
    }

    /// The beginning of `blocks`, as far as the node has it and a page holds. Nothing is verified.
    pub(crate) async fn page(
        &self,
        node: &Node,
        origin: &NodeId,
        blocks: Span,
        wait: Duration,
    ) -> Result<(Page, Vec<Vec<u8>>), Error> {
        let ask = async |request| self.net.ask::<Page>(node.into(), &request, MAX_MESSAGE_BYTES, wait).await;
        let mut answer = Err(Error::Closed);
        if self.manner == Manner::Ongoing {
            answer = ask(Request::OngoingRead { origin: origin.clone(), blocks }).await;
        }
        // A node of release 0.1 hangs up at that request.
        if matches!(answer, Err(Error::Closed)) {
            answer = ask(Request::Blocks { origin: origin.clone(), blocks }).await;
        }
        let (page, mut link) = answer?;
        let (began, mut bytes, mut received) = (Instant::now(), 0, Vec::new());
        while bytes < PAGE_BYTES && (received.len() as u64) < blocks.count().min(page.count.into()) {
            let deadline = began + wait + timing::slowest_transfer(bytes);
            let block = link.receive_bytes(MAX_BLOCK_BYTES, deadline - Instant::now()).await?;
            bytes += block.len();
            received.push(block);
        }
        Ok((page, received))
    }
}
