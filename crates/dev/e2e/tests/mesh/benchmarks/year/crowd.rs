//! This process as a thousand nodes. Each has its own keys and connection, and tells the collector what a busy node would.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use custos_evidence::audit::Custody;
use custos_evidence::header::SignedHeader;
use custos_evidence::note::{Cursor, Note};
use custos_evidence::roster::{Parameters, Party, Role};
use custos_evidence::terms::{Placement, Terms};
use custos_evidence::{Digest, SecretKey, SignedRoster, Span, Statement};
use custos_host::fleet::fleet_file::FleetFile;
use custos_net::Net;
use custos_protocol::wire::{MAX_MESSAGE_BYTES, NoteBatch, Observation, Request};
use custos_testkit::{TestFleet, name};
use tokio::runtime::Runtime;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::support::harness::Mesh;

pub(super) const NODES: usize = 1000;
/// The logs begin after this block, which leaves room for 388 days of history.
pub(super) const SKIPPED_BLOCKS: u64 = 2 << 24;
/// At the default parameters a busy host closes a lot this often, and is audited three times meanwhile.
const LOT_TIME: Duration = Duration::from_millis(7500);
const AUDITS_PER_LOT: usize = 3;
/// A courier gathers for so long before each visit.
const GATHERING: Duration = Duration::from_secs(1);
const WAIT: Duration = Duration::from_secs(30);

pub(super) struct Crowd {
    pub(super) fleet: TestFleet,
    pub(super) head: u64,
    roster: Vec<u8>,
    terms: Vec<u8>,
    random: fastrand::Rng,
}

/// The couriers, while one collector runs.
pub(super) struct Couriers {
    _runtime: Runtime,
    outboxes: Vec<UnboundedSender<NoteBatch>>,
    pub(super) undelivered: Arc<AtomicU64>,
}

impl Crowd {
    /// `mesh` has the collector's folder.
    pub(super) fn new(mesh: &Mesh) -> Self {
        let mut fleet = TestFleet::new(&[Role::Peer; NODES], Parameters::default());
        fleet.nodes.iter_mut().for_each(|node| node.skip_blocks(SKIPPED_BLOCKS >> 24));
        let key = custos_host::fleet::key_file::read_key(&mesh.path("admin/collector.key")).unwrap().public();
        fleet.change_roster(|roster| {
            for index in 0..NODES {
                roster.node_mut(&name(&format!("n{index}"))).unwrap().addresses =
                    vec![address_of(mesh, index).parse().unwrap()];
            }
            let addresses = vec![mesh.address("admin").parse().unwrap()];
            roster.collectors.push(Party { name: name("collector"), key, revoked: false, addresses });
        });
        let mut terms = Terms::new(*fleet.fleet.id(), Placement::Lot);
        terms.begin_lots(fleet.nodes.iter().map(|node| (node.id.clone(), 1)).collect(), fleet.fleet.roster());
        let terms = fleet.set_terms(terms);
        Self { roster: fleet.roster.clone(), terms, fleet, head: SKIPPED_BLOCKS, random: fastrand::Rng::with_seed(1) }
    }

    pub(super) fn enrol_collector(&self, mesh: &Mesh) {
        let fleet_file = format!("version = 1\npublic-key = '{}'\n", self.fleet.fleet_key.public());
        for (file, contents) in
            [("fleet.toml", fleet_file.as_bytes()), ("roster", &self.roster), ("terms", &self.terms)]
        {
            std::fs::write(mesh.path("admin").join(file), contents).unwrap();
        }
    }

    pub(super) fn couriers(&self, mesh: &Mesh) -> Couriers {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let (inside, undelivered) = (runtime.enter(), Arc::new(AtomicU64::default()));
        let start = |index: usize| {
            let (outbox, news) = unbounded_channel();
            let collector = self.fleet.fleet.roster().collectors[0].clone();
            runtime.spawn(carry(self.join(mesh, index), collector, news, Arc::clone(&undelivered)));
            outbox
        };
        let outboxes = (0..NODES).map(start).collect();
        drop(inside);
        Couriers { _runtime: runtime, outboxes, undelivered }
    }

    /// Each node closes so many lots, in real time.
    pub(super) fn play(&mut self, lots: u32, couriers: &Couriers) {
        let began = Instant::now();
        for turn in 0..lots as usize * NODES {
            std::thread::sleep((LOT_TIME * turn as u32 / NODES as u32).saturating_sub(began.elapsed()));
            self.close_lot(turn % NODES, couriers);
        }
        self.head += u64::from(lots) * (AUDITS_PER_LOT as u64 + 1);
    }

    /// It leaves out the blocks that neither an audit nor the lot ends with, since the collector never hears of those.
    fn close_lot(&mut self, origin: usize, couriers: &Couriers) {
        let node = &mut self.fleet.nodes[origin];
        node.time = custos_host::now();
        node.blocks.clear();
        let mut headers: Vec<SignedHeader> = Vec::new();
        for _ in 0..AUDITS_PER_LOT {
            headers.push(node.log(&[b"a record"]));
            let head = node.enclave.sign_head([0; 16], node.time).unwrap();
            couriers.tell((origin + self.random.usize(1..NODES)) % NODES, Vec::new(), Observation::Head(head));
        }
        let (first, last) = (headers[0].unchecked(), node.log(&[b"a record"]));
        node.enclave.close_lot(false).unwrap();
        let lot = node.enclave.closed_lots(first.number - 1).unwrap().lots.pop().unwrap();
        let (id, fleet) = (node.id.clone(), &self.fleet.fleet);
        let drawn = fleet.first_holders(&id.name, fleet.ranks(&id, lot.draw()).unwrap());
        for holder in Vec::from_iter(drawn.iter().map(|holder| holder.name.as_str()[1..].parse::<usize>().unwrap())) {
            let now = custos_host::now();
            let head = self.fleet.nodes[origin].enclave.sign_head([0; 16], now).unwrap();
            let custody = Custody::Held { before: first.previous, last: last.unchecked().digest() };
            let blocks = Span::new(first.number, last.unchecked().number).unwrap();
            let receipt =
                self.fleet.nodes[holder].enclave.sign_receipt(last.unchecked().clone(), blocks, custody, now).unwrap();
            couriers.tell(
                holder,
                vec![Note::Lot(lot.clone()), Note::Receipt { receipt, last: last.clone() }],
                Observation::Head(head),
            );
        }
    }

    /// A thousand copies of the roster would take longer than the measurement. This one has the same version, so nobody
    /// asks for the other.
    fn join(&self, mesh: &Mesh, index: usize) -> Net {
        let mut small = self.fleet.fleet.roster().clone();
        small.nodes.retain(|node| node.id() == self.fleet.nodes[index].id);
        let mut roster = SignedRoster::open(small.sign(&self.fleet.fleet_key), self.fleet.fleet.id()).unwrap();
        let terms = Terms::new(*self.fleet.fleet.id(), Placement::Lot).sign(&roster.fleet, &self.fleet.fleet_key);
        roster.set_terms(terms).unwrap();
        let key = SecretKey::from_seed(&Digest::of(&[format!("n{index}").as_bytes()]).0);
        let fleet_file = FleetFile::read(&mesh.path("admin/fleet.toml")).unwrap();
        let listen = address_of(mesh, index).parse().ok();
        Net::start(custos_net::Config { key, listen, fleet_file, roster: Some(roster), roster_dir: None }).unwrap().0
    }
}

impl Couriers {
    fn tell(&self, node: usize, notes: Vec<Note>, observation: Observation) {
        self.undelivered.fetch_add(1, Ordering::Relaxed);
        self.outboxes[node].send(NoteBatch { notes, observations: vec![observation], ..NoteBatch::default() }).unwrap();
    }
}

async fn carry(net: Net, collector: Party, mut news: UnboundedReceiver<NoteBatch>, undelivered: Arc<AtomicU64>) {
    while let Some(mut batch) = news.recv().await {
        tokio::time::sleep(GATHERING).await;
        while let Ok(more) = news.try_recv() {
            batch.notes.extend(more.notes);
            batch.observations.extend(more.observations);
        }
        let (from, mut link) =
            net.ask::<Cursor>((&collector).into(), &Request::Notes, MAX_MESSAGE_BYTES, WAIT).await.unwrap();
        (batch.from, batch.to) = (from, Cursor([from.0[0] + 1, 0, 0]));
        link.send(&batch).await.unwrap();
        assert_eq!(link.receive::<Cursor>(MAX_MESSAGE_BYTES, WAIT).await.unwrap(), batch.to);
        undelivered.fetch_sub(batch.observations.len() as u64, Ordering::Relaxed);
    }
}

/// The ports just above the collector's include that of its page.
fn address_of(mesh: &Mesh, index: usize) -> String {
    mesh.address(&format!("n{}", index + 1000))
}
