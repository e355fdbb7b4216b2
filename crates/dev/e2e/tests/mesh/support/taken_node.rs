//! A node that root has rebuilt: the real machine, enclave core, store and network, with the node's stolen keys.

use std::collections::BTreeSet;
use std::sync::Mutex;

use anyhow::{Result, bail};
use custos_enclave::{Batch, Enclave, Gate, Platform, Refusal, Reply, Request};
use custos_evidence::audit::Receipt;
use custos_evidence::block::RecentBlocks;
use custos_evidence::body::Run;
use custos_evidence::encoding::encode;
use custos_evidence::header::Flags;
use custos_evidence::stored::StoredBlock;
use custos_evidence::{Name, Signed, SignedRoster, Timestamp};
use custos_host::fleet::fleet_file::{FleetFile, read_roster};
use custos_host::fleet::key_file::read_key;
use custos_net::{Driver, Incoming, Net};
use custos_protocol::host::{Host, Shelf};
use custos_protocol::lifecycle::{LogState, Start, pack_body};
use custos_protocol::node::{Local, Setup};
use custos_protocol::{Limits, Machine, Node};
use custos_store::Store;
use custos_testkit::TestPlatform;
use tokio::runtime::Runtime;
use tokio::sync::mpsc;

use super::harness::Mesh;
use super::intruder::StolenState;

/// The keys of a node whose daemon is not running, at work in this process.
pub(crate) struct Impostor {
    pub(crate) enclave: Enclave<TestPlatform>,
    pub(crate) roster: SignedRoster,
    pub(crate) net: Net,
    incoming: mpsc::Receiver<Incoming>,
    started: custos_enclave::Started,
}

impl Impostor {
    /// Call it within a runtime.
    pub(crate) fn of(mesh: &Mesh, node: &str) -> Self {
        let (mut enclave, started) = stolen_enclave(mesh, node);
        let fleet_file = FleetFile::read(&mesh.path("admin/fleet.toml")).unwrap();
        let roster = read_roster(&mesh.path("admin"), &fleet_file.id()).unwrap();
        enclave.take_roster(&roster).unwrap();
        let config = custos_net::Config {
            key: read_key(&mesh.path(node).join("state/transport.key")).unwrap(),
            listen: Some(mesh.address(node).parse().unwrap()),
            fleet_file,
            roster: Some(roster.clone()),
            roster_dir: None,
        };
        let (net, incoming) = Net::start(config).unwrap();
        Self { enclave, roster, net, incoming, started }
    }
}

/// It has no roster yet.
pub(crate) fn stolen_enclave(mesh: &Mesh, node: &str) -> (Enclave<TestPlatform>, custos_enclave::Started) {
    let mut platform = TestPlatform(fastrand::Rng::with_seed(1));
    let sealed = platform.seal(&encode(&StolenState::take(&mesh.path(node)))).unwrap();
    let mut enclave = Enclave::new(platform);
    let started = enclave.start(sealed.as_slice().into()).unwrap();
    (enclave, started)
}

/// Runs `node` until the result is dropped. It answers everyone, and gives its blocks only to `accomplices`.
pub(crate) fn run_withholding(mesh: &Mesh, node: &str, accomplices: BTreeSet<Name>) -> Runtime {
    let runtime = Runtime::new().unwrap();
    let inside = runtime.enter();
    let Impostor { mut enclave, roster, net, mut incoming, started } = Impostor::of(mesh, node);
    let store = Store::open(&mesh.path(node)).unwrap();

    let (source, time, lengths, data) = (Name::own_source(), custos_host::now(), &[3], b"{}\n");
    let numbers = enclave.append(Batch { source: source.clone(), time, lengths, data }).unwrap();
    let committed = enclave.commit(Flags::NONE).unwrap();
    let mut body = committed.salt_key.to_vec();
    Run { source, first_number: numbers.first(), time, lengths, data }.append_to(&mut body);
    let body = pack_body(&mut enclave, committed.header.unchecked(), &body).unwrap();
    store.log.put(&StoredBlock { header: committed.header.clone(), body: &body }).unwrap();
    enclave.confirm().unwrap();

    let log = LogState::at_start(Some(committed.header.clone()), enclave.progress().unwrap().watermark);
    let setup = Setup {
        transport_key: roster.fleet.active(&started.node).unwrap().transport_key,
        id: started.node,
        start: Start { boot: started.boot, header: committed.header },
        log: log.clone(),
        storage: Default::default(),
        random: 0,
    };
    let (news, mut changes) = mpsc::unbounded_channel();
    let host = Withholder { enclave: Mutex::new(enclave), log: Mutex::new(log), news, store, accomplices };
    let (passed_on, filtered) = mpsc::channel(64);
    let (driver, task) =
        Driver::new(Machine::new(Node::new(setup), Limits::NODE), net, filtered, move |job| job.run(&host));
    task.start();
    tokio::spawn(async move {
        while let Some(log) = changes.recv().await {
            driver.tell(Local::Log(Box::new(log)));
        }
    });
    tokio::spawn(async move {
        while let Some(arrival) = incoming.recv().await {
            if !matches!(arrival, Incoming::Request { request: custos_protocol::wire::Request::Copy { .. }, .. }) {
                let _ = passed_on.send(arrival).await;
            }
        }
    });
    drop(inside);
    runtime
}

struct Withholder {
    enclave: Mutex<Enclave<TestPlatform>>,
    log: Mutex<LogState>,
    news: mpsc::UnboundedSender<LogState>,
    store: Store,
    accomplices: BTreeSet<Name>,
}

impl Gate for &Withholder {
    fn call(&mut self, request: Request<'_>) -> Result<Reply, Refusal> {
        match &request {
            Request::Due { challenge } if !self.accomplices.contains(&challenge.unchecked().auditor.name) => {
                Ok(Reply::Due(None))
            }
            Request::Respond { challenge, offer, .. }
                if offer.span().is_some() && !self.accomplices.contains(&challenge.unchecked().auditor.name) =>
            {
                Err(Refusal::OutOfOrder)
            }
            _ => self.enclave.lock().unwrap().call(request),
        }
    }
}

impl Host for Withholder {
    fn wall_clock(&self) -> Timestamp {
        custos_host::now()
    }

    fn enclave(&self) -> Box<dyn Gate + '_> {
        Box::new(self)
    }

    fn set_roster(&self, roster: &SignedRoster) -> Result<(), Refusal> {
        self.enclave().take_roster(roster)
    }

    fn take_receipt(&self, receipt: Signed<Receipt>) -> Result<(), Refusal> {
        let mut log = self.log.lock().unwrap();
        self.enclave().take_receipt(receipt.clone())?;
        log.handle_receipt(receipt.unchecked(), self.enclave().progress()?.watermark);
        let _ = self.news.send(log.clone());
        Ok(())
    }

    fn hurry(&self) -> u64 {
        self.log.lock().unwrap().head()
    }

    fn record_event(&self, _: &serde_json::Value, _: Flags) -> Result<u64> {
        bail!("it logs nothing more")
    }

    fn open_index(&self) -> Result<()> {
        Ok(())
    }

    fn log(&self) -> &dyn Shelf {
        &self.store.log
    }

    fn replicas(&self) -> &dyn Shelf {
        &self.store.replicas
    }

    fn recent_blocks(&self) -> Option<&RecentBlocks> {
        None
    }
}
