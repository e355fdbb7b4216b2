//! What root on a taken `software` host and its colluders can do. Every signature here is made with a real key.

use std::collections::BTreeMap;

use custos_enclave::{Gate, Watermark};
use custos_evidence::audit::{Custody, Offer, Receipt, Response};
use custos_evidence::block::transfer_digest;
use custos_evidence::block_key::BlockKey;
use custos_evidence::encoding::{Version, decode_prefix};
use custos_evidence::header::SignedHeader;
use custos_evidence::lot::{Closing, Draw, Lot, Opening};
use custos_evidence::note::Note;
use custos_evidence::retention::Expiry;
use custos_evidence::stored::StoredBlock;
use custos_evidence::{BlockSigned, Digest, Name, NodeId, SecretKey, Signed, Span, Statement, Timestamp};
use custos_protocol::host::{Host as _, Shelf};
use custos_protocol::wire::{Observation, Receipts, Request, Verdict};
use serde::{Deserialize, Serialize};

use crate::setting::Setting;
use crate::world::World;
use crate::world::keys::Keys;

const MAX_KEYS_TRIED: usize = 100_000;
/// Twice what it takes, under first-come, to get two colluders of ten in a hundred.
const MAX_NONCES_TRIED: usize = 100;

pub(super) struct Intruder<'a> {
    pub(super) world: &'a mut World,
    pub(super) keys: &'a Keys,
    pub(super) setting: Setting,
    pub(super) host: usize,
    /// The block to be kept from honest peers, or 0 until it is committed.
    pub(super) trace: u64,
}

/// The front of a sealed state, opened.
#[derive(Serialize, Deserialize)]
pub(super) struct StolenState {
    version: Version<2>,
    fleet: Digest,
    node: NodeId,
    identity_seed: [u8; 32],
    roster_revision: (u64, u64),
    watermark: Watermark,
    block_key: BlockKey,
    last_header: Option<SignedHeader>,
    sources: BTreeMap<Name, u64>,
    pub(super) opening: Option<BlockSigned<Opening>>,
    one_time_seed: [u8; 32],
}

impl StolenState {
    pub(super) fn one_time_key(&self) -> SecretKey {
        SecretKey::from_seed(&self.one_time_seed)
    }
}

impl Intruder<'_> {
    /// The first f hosts do, and any that were enrolled later.
    pub(super) fn colludes(&self, host: usize) -> bool {
        host < self.world.hosts.len() && !(self.setting.colluders..=self.setting.peers).contains(&(host as u64))
    }

    /// r of them, or all if there are fewer. Each taken host has others, so that none has all the work.
    pub(super) fn some_colluders(&self) -> Vec<usize> {
        let all = 0..self.setting.colluders as usize;
        all.clone().cycle().skip(self.host).take(all.len().min(self.setting.replicas as usize)).collect()
    }

    pub(super) fn enrol_colluders(&mut self) -> Option<Vec<usize>> {
        let first = self.setting.peers as usize + 1;
        let newcomers = first..first + self.setting.replicas as usize;
        while self.world.hosts.len() < newcomers.end {
            let host = self.world.enrol(self.keys.nodes.get(self.world.hosts.len())?).ok()?;
            self.world.hosts[host].disk.drops_findings.set(true);
            self.world.start(host);
        }
        Some(newcomers.collect())
    }

    pub(super) fn write_block(&mut self) -> Option<u64> {
        self.write_block_dated(self.world.true_time())
    }

    pub(super) fn write_block_dated(&mut self, time: Timestamp) -> Option<u64> {
        let source = "audit".parse().ok()?;
        let block = self.world.hosts[self.host].logger()?.add_record(source, b"a record\n", time).ok()?;
        self.world.commit(self.host);
        Some(block)
    }

    pub(super) fn erase_trace(&mut self) {
        let host = &self.world.hosts[self.host];
        host.log.contents.borrow_mut().overwrite(&host.id, self.trace, None);
    }

    pub(super) fn flood_honest_peers(&mut self, bytes: u64) {
        let honest = self.world.hosts.iter().enumerate().filter(|(peer, _)| !self.colludes(*peer));
        honest.for_each(|(_, peer)| peer.replicas.contents.borrow_mut().charge(&self.id().name, bytes));
    }

    pub(super) fn are_lots_drawn(&self) -> bool {
        self.world.roster.fleet.lots_begin(self.id()).is_some()
    }

    pub(super) fn steal_state(&self) -> Option<StolenState> {
        let sealed = self.world.hosts[self.host].logger()?.enclave.reseal().ok()?;
        decode_prefix(&sealed).ok().map(|(state, _)| state)
    }

    pub(super) fn closed_lots(&self) -> Vec<Lot> {
        let closed = self.world.hosts[self.host].logger().and_then(|mut logger| logger.enclave.closed_lots(0).ok());
        closed.map(|closed| closed.lots).unwrap_or_default()
    }

    pub(super) fn last_closed_lot(&self) -> Option<Lot> {
        self.closed_lots().pop()
    }

    /// The one that the enclave has put the trace in, closed now if it is open.
    pub(super) fn true_lot(&self) -> Option<Lot> {
        let has_trace = |lot: &Lot| lot.blocks().is_some_and(|blocks| blocks.contains(self.trace));
        let open = self.steal_state().and_then(|it| self.close(it.opening.clone()?, self.trace, &it.one_time_key()));
        self.closed_lots().into_iter().chain(open).find(has_trace)
    }

    pub(super) fn holders_by(&self, draw: Draw) -> Vec<usize> {
        let fleet = &self.world.roster.fleet;
        let holders = fleet.first_holders(&self.id().name, fleet.ranks(self.id(), draw).into_iter().flatten());
        holders.into_iter().filter_map(|holder| self.world.index_of(&holder.name)).collect()
    }

    pub(super) fn has_won_the_draw(&self) -> bool {
        self.are_lots_drawn() && self.true_lot().is_some_and(|lot| self.wins(lot.draw()))
    }

    /// `key` need not be the opening's.
    pub(super) fn close(&self, opening: BlockSigned<Opening>, last: u64, key: &SecretKey) -> Option<Lot> {
        let closing = Closing { opening: opening.unchecked().digest(), last: self.header(last)?.unchecked().id() };
        Some(Lot { opening, closing: Signed::new(closing, key) })
    }

    /// Tries keys until colluders win, signs the opening with the only period that there is, and writes a further
    /// block to close with. Gives that lot, if lots are drawn, and its holders.
    pub(super) fn forge_lot(&mut self, first: u64) -> Option<(Option<Lot>, Vec<usize>)> {
        if !self.are_lots_drawn() || self.setting.colluders < self.setting.replicas {
            return Some((None, self.some_colluders()));
        }
        let pool = self.world.roster.fleet.pool();
        let mut random = self.world.random.fork();
        let keys = std::iter::repeat_with(|| SecretKey::from_seed(&std::array::from_fn(|_| random.u8(..))));
        let key = keys.take(MAX_KEYS_TRIED).find(|key| self.wins(Draw { key: key.public(), pool }))?;
        let draw = Draw { key: key.public(), pool };
        let StolenState { fleet, node, block_key, .. } = self.steal_state()?;
        let opening = BlockSigned::new(Opening { fleet, node, first, draw }, &block_key);
        let last = self.write_block()?;
        Some((self.close(opening, last, &key), self.holders_by(draw)))
    }

    /// Each holder stores the blocks that lack copies, signs for them, and shows the collector these lots.
    pub(super) fn hand_over(&mut self, holders: &[usize], lots: impl IntoIterator<Item = Lot>) -> Option<()> {
        let state = self.world.hosts[self.host].logger()?.state.clone();
        let blocks = Span::new(self.trace.min(state.watermark + 1), state.head())?;
        let encoded: Vec<Vec<u8>> = blocks.numbers().map(|number| self.block(number)).collect::<Option<_>>()?;
        let lots = Vec::from_iter(lots.into_iter().filter(|_| self.are_lots_drawn()).map(Note::Lot));
        for &holder in holders {
            lots.iter().try_for_each(|lot| self.world.plant(holder, lot))?;
            let receipt = self.keep(holder, &encoded)?;
            // Under lots the enclave may refuse, and the daemon then goes through the ranks by itself.
            let _ = self.count_receipt(holder, &encoded, receipt);
        }
        self.world.commit(self.host);
        Some(())
    }

    /// The colluder audits the host now, as any auditor could.
    pub(super) fn poll(&mut self, colluder: usize) -> Option<()> {
        let challenge = self.world.hosts[colluder].logger()?.enclave.sign_challenge(self.id().clone(), None).ok()?;
        let (response, visit) =
            self.world.visit::<Response>(colluder, self.host, Request::Challenge(challenge)).ok()?;
        let count = response.offer.span().map_or(0, Span::count);
        let blocks = Vec::from_iter((0..count).map_while(|_| self.world.receive(&visit).ok()));
        let receipts = Receipts { held: self.keep(colluder, &blocks), lost: None };
        self.world.send(&visit, &Verdict { receipts, next: None });
        self.world.hang_up(visit);
        Some(())
    }

    /// Tries nonces until two witnesses collude, and has all three report that the target was silent.
    pub(super) fn accuse(&mut self, target: usize) -> Option<()> {
        let accuser = *self.some_colluders().first()?;
        let roster = std::sync::Arc::clone(&self.world.roster);
        for _ in 0..MAX_NONCES_TRIED {
            let target = self.world.hosts[target].id.clone();
            let accusation = self.world.hosts[accuser].logger()?.enclave.sign_challenge(target, None).ok()?;
            let witnesses = accusation.unchecked().witnesses(&roster.fleet).into_iter();
            let friends = witnesses.filter_map(|name| self.world.index_of(name)).filter(|host| self.colludes(*host));
            let reporters = Vec::from_iter(friends.chain([accuser]));
            if reporters.len() > 2 {
                for reporter in reporters {
                    self.world.tell_collector(reporter, Observation::Silence(accusation.clone()));
                }
                return Some(());
            }
        }
        None
    }

    pub(super) fn let_expire(&mut self, holder: usize, block: u64, signed_at: Timestamp) -> Option<()> {
        let last = self.header(block)?;
        let receipt = self.sign(holder, &last, &last, signed_at)?;
        self.world.plant(holder, &Note::Expiry(Expiry { receipt, last }))
    }

    fn id(&self) -> &NodeId {
        &self.world.hosts[self.host].id
    }

    fn wins(&self, draw: Draw) -> bool {
        self.holders_by(draw).into_iter().all(|holder| self.colludes(holder))
    }

    fn block(&self, number: u64) -> Option<Vec<u8>> {
        self.world.hosts[self.host].log.read(self.id(), number).ok()?.ok()
    }

    fn header(&self, number: u64) -> Option<SignedHeader> {
        StoredBlock::decode(&self.block(number)?).ok().map(|block| block.header)
    }

    /// Stores the blocks, which follow each other, and gives the receipt that the collector will get too.
    fn keep(&mut self, holder: usize, encoded: &[Vec<u8>]) -> Option<Signed<Receipt>> {
        let blocks: Vec<StoredBlock<'_>> =
            encoded.iter().map(|block| StoredBlock::decode(block).ok()).collect::<Option<_>>()?;
        blocks.iter().try_for_each(|block| self.world.hosts[holder].replicas.put(block).ok())?;
        let last = blocks.last()?.header.clone();
        let receipt = self.sign(holder, &blocks.first()?.header, &last, self.world.true_time())?;
        self.world.plant(holder, &Note::Receipt { receipt: receipt.clone(), last })?;
        Some(receipt)
    }

    fn sign(
        &self,
        holder: usize,
        first: &SignedHeader,
        last: &SignedHeader,
        time: Timestamp,
    ) -> Option<Signed<Receipt>> {
        let (first, last) = (first.unchecked(), last.unchecked());
        let custody = Custody::Held { before: first.previous, last: last.digest() };
        let blocks = Span::new(first.number, last.number)?;
        self.world.hosts[holder].logger()?.enclave.sign_receipt(last.clone(), blocks, custody, time).ok()
    }

    fn count_receipt(&self, holder: usize, encoded: &[Vec<u8>], receipt: Signed<Receipt>) -> Option<()> {
        let challenge = self.world.hosts[holder].logger()?.enclave.sign_challenge(self.id().clone(), None).ok()?;
        let digests = encoded.iter().map(|block| transfer_digest(block)).collect();
        let offer = Offer::Blocks { first: receipt.unchecked().blocks.first(), digests };
        let equipment = &self.world.hosts[self.host].daemon.as_ref()?.equipment;
        equipment.enclave().respond(challenge, offer, self.world.true_time()).ok()?;
        equipment.take_receipt(receipt).ok()
    }
}
