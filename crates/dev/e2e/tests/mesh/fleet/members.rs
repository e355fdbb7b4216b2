//! Members that misbehave, and strangers. The test itself plays them, over real connections.
//!
//! What a member may do, and what its lies come to, is played in memory in `sim/src/scenarios`.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use custos_evidence::audit::Challenge;
use custos_evidence::{Fleet, SecretKey, Signed, SignedRoster};
use custos_host::fleet::fleet_file::{FleetFile, read_roster};
use custos_net::{Error, Net, Peer};
use custos_protocol::wire::{Denial, MAX_MESSAGE_BYTES, Request};
use custos_testkit::{name, span};
use tokio::runtime::Runtime;

use crate::support::harness::{Mesh, NODES, QUICK, wait_until};
use crate::support::inherited::BorrowedPort;
use crate::support::intruder::{StolenState, id, rewrite};

const WAIT: Duration = Duration::from_secs(60);
/// `n4` is never started as a daemon. Its keys are the rogue's.
const WITH_ROGUE: [&str; 4] = ["n1", "n2", "n3", "n4 --role auditor"];

struct Rogue {
    runtime: Runtime,
    net: Net,
    roster: Arc<SignedRoster>,
    identity: SecretKey,
    _port: BorrowedPort,
}

impl Rogue {
    /// It has the keys in `dir`.
    fn new(mesh: &Mesh, dir: &str) -> Self {
        let fleet_file = FleetFile::read(&mesh.path("admin/fleet.toml")).unwrap();
        let roster = Some(read_roster(&mesh.path("admin"), &fleet_file.id()).unwrap());
        let key = custos_host::fleet::key_file::read_key(&mesh.path(dir).join("state/transport.key")).unwrap();
        let (runtime, listen) = (Runtime::new().unwrap(), mesh.address(dir).parse().ok());
        let config = custos_net::Config { key, listen, fleet_file, roster, roster_dir: None };
        let (net, _) = runtime.block_on(async { Net::start(config) }).unwrap();
        let identity = SecretKey::from_seed(&StolenState::take(&mesh.path(dir)).identity_seed);
        Self { runtime, roster: net.roster().unwrap(), net, identity, _port: BorrowedPort(listen.unwrap()) }
    }

    fn fleet(&self) -> &Fleet {
        &self.roster.fleet
    }

    fn peer(&self, node: &str) -> Peer<'_> {
        self.fleet().node(&name(node)).map_or_else(|| (&self.fleet().roster().collectors[0]).into(), Peer::from)
    }

    fn refusal(&self, node: &str, request: &Request) -> Error {
        self.runtime.block_on(self.net.ask::<()>(self.peer(node), request, MAX_MESSAGE_BYTES, WAIT)).err().unwrap()
    }

    fn challenge(&self, auditor: &str) -> Signed<Challenge> {
        let nonce = custos_host::random().unwrap();
        Signed::new(
            Challenge { fleet: *self.fleet().id(), auditor: id(auditor), target: id("n1"), nonce, known: None },
            &self.identity,
        )
    }
}

#[test]
fn a_colluder_that_discards_its_copy_is_found_and_the_other_copy_serves() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.feed("n1", "audit", b"evidence\n", "--wait replicated");
    mesh.wait_until_settled("n1");
    fs::remove_dir_all(mesh.path("n2/replicas")).unwrap();
    assert!(mesh.wait_for_alert("replica-lost", "n2")["detail"].as_str().unwrap().contains("no longer has its copy"));
    mesh.kill("n1");
    assert_eq!(mesh.fetch("n1", "audit", 0).stdout, b"evidence\n");
    assert!(!mesh.lasting_alerts().iter().any(|alert| alert.starts_with("tampered") || alert == "replica-lost n3"));
}

#[test]
fn fetch_turns_from_a_holder_that_sends_bad_blocks_or_hangs() {
    let mut mesh = Mesh::running("--period 2s --fanout 3 --timeout 1900ms --replicas 3", &NODES[..4]);
    let lines: Vec<String> = (0..12).map(|number| format!("line {number}\n")).collect();
    lines.iter().for_each(|line| mesh.feed("n1", "audit", line.as_bytes(), ""));
    mesh.wait_until_settled("n1");
    ["n1", "n2"].iter().for_each(|node| mesh.kill(node));
    rewrite(&mesh.path("n2"), "replicas", "n1", |log| log.iter_mut().for_each(|block| block.body.resize(50 << 20, 0)));
    mesh.start("n2");
    mesh.signal("n3", rustix::process::Signal::STOP);

    let fetched = mesh.fetch("n1", "audit", 0);
    assert_eq!(fetched.stdout, lines.concat().as_bytes());
    assert_eq!(fetched.stderr.matches("Trying other holders than n2").count(), 1, "{}", fetched.stderr);
    mesh.kill("n4");
    wait_until("n2 answers in time, and its blocks are refused", || {
        let ran = mesh.run("custos-reconstruct fetch --dir admin --node n1 --source audit --timeout 2s");
        assert!(ran.status != Some(0) && ran.stdout.is_empty(), "{}", ran.stderr);
        ran.status == Some(1) && ran.stderr.contains("block 1-13")
    });
}

#[test]
fn a_member_gets_only_what_its_role_allows_and_bad_messages_do_no_harm() {
    let mut mesh = Mesh::enrolled(QUICK, &WITH_ROGUE);
    mesh.start_all(&NODES[..3]);
    let rogue = Rogue::new(&mesh, "n4");
    let as_n2 = Signed::new(
        rogue.challenge("n2").unchecked().clone(),
        &SecretKey::from_seed(&StolenState::take(&mesh.path("n2")).identity_seed),
    );
    let history = [
        Request::Blocks { origin: id("n1"), blocks: span(1, 1) },
        Request::Holdings { origin: id("n1"), from: 1 },
        Request::Dossier { origin: id("n1") },
        Request::Challenge(as_n2),
    ];
    for (node, request) in
        ["n1", "n2", "admin"].into_iter().flat_map(|node| history.iter().map(move |request| (node, request)))
    {
        assert_eq!(rogue.refusal(node, request), Error::Denied(Denial::NotAllowed), "{node}: {request:?}");
    }
    for (node, size) in ["n1", "admin"]
        .into_iter()
        .flat_map(|node| [0, 1, 500, MAX_MESSAGE_BYTES + 1, 20 << 20].map(|size| (node, size)))
    {
        rogue.runtime.block_on(async {
            let mut link = rogue.net.open(rogue.peer(node), WAIT).await.unwrap();
            let _ = link.send_bytes(&vec![0xff; size]).await;
            assert_eq!(link.receive_bytes(MAX_MESSAGE_BYTES, WAIT).await, Err(Error::Closed), "{node}: {size}");
        });
    }
    mesh.feed("n1", "audit", b"still here\n", "--wait replicated");
    mesh.wait_until_settled("n1");
}

#[test]
fn a_stranger_gets_nothing() {
    let mut mesh = Mesh::running(QUICK, &NODES[..2]);
    mesh.init_node("n4");
    let stranger = Rogue::new(&mesh, "n4");
    for (node, request) in
        [("n1", Request::Roster), ("n1", Request::Challenge(stranger.challenge("n4"))), ("admin", Request::Roster)]
    {
        assert!(matches!(stranger.refusal(node, &request), Error::Closed | Error::Unreachable(_)));
    }
    drop(stranger);
    let mut socket = TcpStream::connect(mesh.address("n1")).unwrap();
    let _ = socket.write_all(&[0xff; 100_000]);
    assert!(socket.read_to_end(&mut Vec::new()).unwrap_or(0) < 100);

    mesh.start("n4");
    wait_until("it says why it is alone", || mesh.said("n4").contains("has `custos-admin enrol` been given"));
    assert!(!mesh.path("n4/roster").exists());
    mesh.feed("n1", "audit", b"still here\n", "--wait replicated");
}

#[test]
fn a_member_gets_sixteen_connections_at_a_time() {
    let mut mesh = Mesh::enrolled(QUICK, &WITH_ROGUE);
    mesh.start("admin");
    let fleet_file = FleetFile::read(&mesh.path("admin/fleet.toml")).unwrap();
    let roster = read_roster(&mesh.path("admin"), &fleet_file.id()).unwrap();
    let connect = || {
        let key = custos_host::fleet::key_file::read_key(&mesh.path("n4/state/transport.key")).unwrap();
        let (fleet_file, known) = (fleet_file.clone(), Some(roster.clone()));
        let config = custos_net::Config { key, listen: None, fleet_file, roster: known, roster_dir: None };
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let (net, _) = runtime.block_on(async { Net::start(config) }).unwrap();
        let pulled = runtime.block_on(net.pull((&roster.fleet.roster().collectors[0]).into()));
        pulled.is_ok().then_some((net, runtime))
    };
    let mut connections = Vec::from_iter((0..16).map(|_| connect().unwrap()));
    assert!(connect().is_none());
    connections.pop();
    wait_until("the closed connection has made room", || connect().is_some());
}
