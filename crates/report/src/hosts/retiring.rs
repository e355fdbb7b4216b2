//! Moving all that the report knows of a closed host to its file, and back.
//!
//! The file is durable before the report lets go, and stays when the host is woken. So a crash at any point loses
//! nothing that the nodes do not send again.

use anyhow::Result;
use custos_evidence::encoding::{Version, decode, decode_versioned, encode};
use custos_evidence::pass::Pass;
use custos_evidence::{Digest, Error, Fleet, Name, NodeId, Signed, Span, Timestamp};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::Awake;
use crate::log::Log;
use crate::{AlertKind, Report};

/// The files of retired hosts, and the passes that lead to them.
pub trait RetiredHosts {
    /// How many groups the passes are kept in.
    fn groups(&self) -> u16;
    /// They are not verified.
    fn passes_in(&self, group: u16) -> Result<Vec<Signed<Pass>>>;
    /// A verified one.
    fn pass_of(&self, name: &Name, fleet: &Fleet) -> Result<Option<Signed<Pass>>>;
    fn keep_pass(&self, pass: &Signed<Pass>) -> Result<()>;
    /// Empty if there is none.
    fn read(&self, name: &Name) -> Result<Vec<u8>>;
    /// It is durable when this returns.
    fn write(&self, name: &Name, file: &[u8]) -> Result<()>;
}

#[derive(Serialize, Deserialize)]
pub struct Retired {
    version: Version<1>,
    /// The holders that it rested on, with their sites.
    pub(super) holders: Vec<(NodeId, Option<Name>)>,
    /// The copies and sites that it was held to.
    pub(super) demands: [usize; 4],
    /// One for each generation.
    logs: Vec<RetiredLog>,
}

/// Each part is encoded, and empty if the report had none.
#[derive(Serialize, Deserialize)]
struct RetiredLog {
    unexpired_blocks: u64,
    last_record: Timestamp,
    log: ByteBuf,
    past: ByteBuf,
    placement: ByteBuf,
    kinds: ByteBuf,
    expiries: ByteBuf,
}

pub(crate) fn pack(part: Option<&impl Serialize>) -> ByteBuf {
    part.map(encode).unwrap_or_default().into()
}

pub(crate) fn unpack<T: Serialize + DeserializeOwned>(part: &[u8]) -> Option<T> {
    decode(part).ok()
}

impl Retired {
    /// `None` if the host has no file, or a damaged one.
    pub fn read(name: &Name, files: &dyn RetiredHosts) -> Result<Option<Self>> {
        let file = files.read(name)?;
        let intact = file.split_last_chunk().filter(|(value, hash)| Digest::of(&[value]).0 == **hash);
        match intact.map(|(value, _)| decode_versioned(value)) {
            Some(Err(error @ Error::NewerFormat(_))) => Err(error.into()),
            decoded => Ok(decoded.and_then(Result::ok)),
        }
    }

    /// Those of its logs that ended by `cutoff`.
    pub fn blocks_older_than(&self, cutoff: Timestamp) -> u64 {
        self.logs
            .iter()
            .filter(|log| log.last_record <= cutoff)
            .map(|log| log.unexpired_blocks)
            .fold(0, u64::saturating_add)
    }
}

impl Report {
    /// Gives its file, if the report has nothing more to do for this host.
    pub(super) fn begin_retiring(&mut self, name: &Name, fleet: &Fleet) -> Option<Vec<u8>> {
        let latest = fleet.node(name).filter(|node| !node.is_active() && fleet.is_ephemeral(name))?.id();
        let ids = Vec::from_iter(generations_up_to(&latest));
        let is_busy = |id: &NodeId| {
            let lack = self.lack_of(id, fleet);
            lack.is_needy
                || lack.is_owed
                || self.ledger.history.is_writing(id)
                || self.repairs.is_running(id)
                || self.alerts.conditions_of(id).contains(&AlertKind::UnderReplicated)
        };
        if ids.iter().any(is_busy) {
            return None;
        }
        let presence = &self.rounds.presence;
        let has_any = |holder: &&NodeId| {
            ids.iter().any(|id| self.first_held_by(id, holder).is_some() || self.ledger.history.may_have(id, holder))
        };
        let keepers = || ids.iter().flat_map(|id| self.expiries.keepers(id));
        let holders = presence.counted.iter().filter(|holder| has_any(holder) || keepers().any(|it| it == *holder));
        let retired = Retired {
            version: Version,
            holders: holders.map(|holder| (holder.clone(), fleet.site_of(&holder.name).cloned())).collect(),
            demands: presence.demands(&latest, fleet),
            logs: ids.iter().map(|id| self.pack_log(id)).collect(),
        };
        let file = encode(&retired);
        self.ledger.hosts.awake.get_mut(name)?.is_retiring = true;
        Some([&file[..], &Digest::of(&[&file]).0].concat())
    }

    pub(crate) fn handle_retirement(&mut self, name: &Name, is_written: bool) {
        let Some(host) = self.ledger.hosts.awake.get_mut(name) else { return };
        if !(std::mem::take(&mut host.is_retiring) && is_written) {
            return;
        }
        host.pass.unchecked().generations.iter().for_each(|keys| self.cache.forget(&keys.block_key));
        for id in generations_up_to(&host.pass.unchecked().id()) {
            self.ledger.logs.remove(&id);
            self.ledger.cursors.remove(&id);
            self.ledger.history.forget(&id);
            self.placements.forget(&id);
            self.forget_expiries(&id);
            self.repairs.forget(&id);
            self.rounds.forget(&id);
            self.stalled.remove(&id);
            self.alerts.forget(&id);
        }
        self.fully_heard.remove(name);
        self.ledger.hosts.awake.remove(name);
        self.ledger.hosts.has_retired_any = true;
        self.ledger.hosts.tour.handle_retirement(name);
    }

    /// `pass` is verified.
    pub(crate) fn handle_waking(&mut self, pass: Signed<Pass>, file: Option<Retired>) {
        let name = pass.unchecked().name.clone();
        let host = self.ledger.hosts.awake.entry(name.clone()).or_insert_with(|| Awake::new(pass, false));
        if std::mem::replace(&mut host.is_read, true) {
            return;
        }
        for (retired, generation) in file.into_iter().flat_map(|file| file.logs).zip(1..) {
            let id = NodeId { name: name.clone(), generation };
            self.ledger.logs.extend(unpack::<Log>(&retired.log).map(|log| (id.clone(), log)));
            self.ledger.history.unpack(&id, &retired.past);
            self.placements.unpack(&id, &retired.placement, &retired.kinds);
            self.unpack_expiries(&id, &retired.expiries);
        }
    }

    /// The placements are saved before the ledger. So after a crash they may lack a host that the ledger still has.
    pub(crate) fn read_hosts_again_that_lack_placements(&mut self) {
        for host in self.ledger.hosts.awake.values_mut() {
            let pass = host.pass.unchecked();
            let lacks = |id: NodeId| self.ledger.logs.contains_key(&id) && self.placements.of(&id).is_none();
            host.is_read &= !(pass.is_ephemeral() && generations_up_to(&pass.id()).any(lacks));
        }
    }

    /// Of the blocks in memory.
    pub(super) fn first_held_by(&self, log: &NodeId, holder: &NodeId) -> Option<u64> {
        Some(self.ledger.logs.get(log)?.holders.held_by(holder, Span::new(1, Span::MAX)).next()?.first())
    }

    fn pack_log(&self, id: &NodeId) -> RetiredLog {
        let log = self.ledger.logs.get(id);
        let [placement, kinds] = self.placements.pack(id);
        RetiredLog {
            unexpired_blocks: log.map_or(0, |log| log.head().saturating_sub(log.holders.expired())),
            last_record: log.and_then(Log::highest).map(|it| it.unchecked().body.latest).unwrap_or_default(),
            log: pack(log),
            past: self.ledger.history.pack(id),
            placement,
            kinds,
            expiries: self.pack_expiries(id),
        }
    }
}

pub(super) fn generations_up_to(latest: &NodeId) -> impl Iterator<Item = NodeId> + use<> {
    let name = latest.name.clone();
    (1..=latest.generation).map(move |generation| NodeId { name: name.clone(), generation })
}
