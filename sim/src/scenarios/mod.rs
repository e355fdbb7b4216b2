//! The real machines in memory, through scripts that each play one thing. The seeds of `promises` play the rest.

mod access;
mod auditors;
mod encryption;
mod history;
mod holders;
mod lifecycle;
mod lots;
mod replication;
mod retention;
mod tampering;
mod urgent;

use std::sync::LazyLock;

use custos_enclave::{Enclave, Gate};
use custos_evidence::audit::{Challenge, Custody, Receipt, Response};
use custos_evidence::header::SignedHeader;
use custos_evidence::roster::Parameters;
use custos_evidence::stored::StoredBlock;
use custos_evidence::terms::Placement;
use custos_evidence::{NodeId, Signed, Span, Statement};
use custos_protocol::node::AuditCounts;
use custos_protocol::wire::{Receipts, Request, Verdict};
use custos_report::RangeState;
use serde_bytes::Bytes;

use crate::world::keys::{Keys, Seeded};
use crate::world::visitor::Visit;
use crate::world::{World, seconds};

static KEYS: LazyLock<Keys> = LazyLock::new(|| Keys::new(6).unwrap());

/// T = 10 s and µ = 3 s.
fn usual(replicas: u32) -> Parameters {
    Parameters { fanout: 2, replicas, shutdown_grace_ms: 60_000, ..Parameters::default() }
}

/// No round comes during a script, so whatever a peer holds, it was invited for.
fn no_rounds(replicas: u32) -> Parameters {
    Parameters { period_ms: 86_400_000, ..usual(replicas) }
}

fn span(first: u64, last: u64) -> Span {
    Span::new(first, last).unwrap()
}

impl World {
    /// Only the collector is running.
    fn enrolled(size: usize, parameters: Parameters) -> Self {
        Self::enrolled_under(Placement::FirstCome, size, parameters)
    }

    fn enrolled_under(placement: Placement, size: usize, parameters: Parameters) -> Self {
        custos_evidence::remember_signatures();
        let mut world = Self::new(fastrand::Rng::with_seed(1), &KEYS, size, parameters, placement).unwrap();
        world.start_collector().unwrap();
        world
    }

    fn running(size: usize, parameters: Parameters) -> Self {
        let mut world = Self::enrolled(size, parameters);
        world.start_all(0..size);
        world
    }

    fn start_all(&mut self, hosts: impl IntoIterator<Item = usize>) {
        hosts.into_iter().for_each(|host| self.start(host));
        self.run_for(seconds(1));
    }

    fn id(&self, host: usize) -> NodeId {
        self.hosts[host].id.clone()
    }

    fn change_node(&mut self, host: usize, change: impl FnOnce(&mut custos_evidence::roster::Node)) {
        let name = self.id(host).name;
        self.change_roster(|roster| Ok(roster.node_mut(&name).map(change)?)).unwrap();
    }

    /// Commits one block, and gives its number.
    fn write(&mut self, host: usize) -> u64 {
        let block = self.log(host, b"login mallory\n").unwrap();
        self.log(host, b"sudo by mallory\n");
        self.commit(host);
        block
    }

    fn watermark(&self, host: usize) -> u64 {
        self.hosts[host].logger().unwrap().state.watermark
    }

    fn audits(&self, host: usize) -> AuditCounts {
        self.hosts[host].daemon.as_ref().unwrap().process.machine.member().audit_counts()
    }

    /// The running hosts that have this block on their disks.
    fn holders_of(&self, origin: usize, block: u64) -> Vec<usize> {
        let has_it =
            |host: &usize| self.hosts[*host].replicas.contents.borrow().copies(&self.id(origin), block).count() > 0;
        (0..self.hosts.len()).filter(|host| self.is_up(*host)).filter(has_it).collect()
    }

    fn has_own_block(&self, host: usize, block: u64) -> bool {
        self.hosts[host].log.contents.borrow().copies(&self.id(host), block).count() > 0
    }

    fn state_in_report(&self, host: usize, block: u64) -> RangeState {
        let fleet = &self.roster.fleet;
        let views = self.collector.report().unwrap().view(fleet.node(&self.id(host).name).unwrap(), usize::MAX, fleet);
        views[0].ranges.iter().find(|range| (range.first..=range.last).contains(&block)).unwrap().state
    }

    /// Every alert ever, as "kind node blocks", sorted.
    fn alerts(&mut self) -> Vec<String> {
        let describe = |alert: custos_report::Alert| {
            let blocks = String::from_iter(alert.blocks.iter().map(|blocks| format!(" {blocks}")));
            format!("{} {}{blocks}", alert.kind.name(), alert.node.name)
        };
        let mut alerts: Vec<_> = self.collector.alerts_ever().into_iter().map(describe).collect();
        alerts.sort();
        alerts
    }

    /// Those that do not pass by themselves.
    fn findings(&mut self) -> Vec<String> {
        let mut alerts = self.alerts();
        alerts.retain(|alert| !alert.starts_with("unresponsive") && !alert.starts_with("under-replicated"));
        alerts
    }

    #[track_caller]
    fn run_until_true(&mut self, what: &str, holds: impl Fn(&mut Self) -> bool) {
        let deadline = self.now + seconds(3600);
        while !holds(self) {
            assert!(self.now < deadline, "gave up waiting: {what}");
            self.run_for(std::time::Duration::from_millis(20));
        }
    }
}

/// A member whose daemon is not running. The script has its keys.
struct Rogue {
    host: usize,
    enclave: Enclave<Seeded>,
}

/// An audit in which the target has responded, and waits for the verdict.
struct OpenAudit {
    response: Response,
    headers: Vec<SignedHeader>,
    visit: Visit,
}

impl Rogue {
    fn new(world: &World, host: usize) -> Self {
        let mut enclave = Enclave::new(Seeded(fastrand::Rng::with_seed(host as u64)));
        enclave.start(Bytes::new(&KEYS.nodes[host].sealed)).unwrap();
        enclave.take_roster(&world.roster).unwrap();
        Self { host, enclave }
    }

    fn challenge(&mut self, world: &World, target: usize) -> Signed<Challenge> {
        self.enclave.sign_challenge(world.id(target), None).unwrap()
    }

    fn audit(&mut self, world: &mut World, target: usize) -> OpenAudit {
        let request = Request::Challenge(self.challenge(world, target));
        let (response, visit) = world.visit::<Response>(self.host, target, request).unwrap();
        let count = response.offer.span().map_or(0, Span::count);
        let headers =
            (0..count).map(|_| StoredBlock::decode(&world.receive(&visit).unwrap()).unwrap().header).collect();
        OpenAudit { response, headers, visit }
    }

    /// An honest one for all the blocks of the audit, but that nothing is stored.
    fn receipt_for(&mut self, world: &World, audit: &OpenAudit) -> Signed<Receipt> {
        let (first, last) = (audit.headers[0].unchecked(), audit.headers.last().unwrap().unchecked());
        let custody = Custody::Held { before: first.previous, last: last.digest() };
        self.sign(world, audit, span(first.number, last.number), custody)
    }

    fn sign(&mut self, world: &World, audit: &OpenAudit, blocks: Span, custody: Custody) -> Signed<Receipt> {
        let head = audit.response.head.unchecked().header.clone();
        self.enclave.sign_receipt(head, blocks, custody, world.true_time()).unwrap()
    }
}

impl OpenAudit {
    fn conclude(self, world: &mut World, receipt: Option<Signed<Receipt>>) {
        world.send(&self.visit, &Verdict { receipts: Receipts { held: receipt, lost: None }, next: None });
        world.run_for(seconds(1));
        world.hang_up(self.visit);
    }
}
