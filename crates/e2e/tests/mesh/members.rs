//! Members that misbehave, and strangers. The test itself plays them, over real connections.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use custos_evidence::SignedRoster;
use custos_evidence::audit::{Challenge, Custody, Offer, Receipt, Response, Sighting};
use custos_evidence::block::MAX_BLOCK_BYTES;
use custos_evidence::finding::Finding;
use custos_evidence::note::{Cursor, Note};
use custos_evidence::repair::{Repair, RepairOrder};
use custos_evidence::{Fleet, SecretKey, Signed, Span, Statement};
use custos_host::fleet_file::{FleetFile, read_roster};
use custos_net::{Error, Incoming, Link, Net, Peer};
use custos_protocol::wire::{
    Denial, Gossip, MAX_MESSAGE_BYTES, NoteBatch, Observation, Page, Receipts, Request, Verdict,
};
use custos_testkit::{TIME, name, span};
use serde_json::json;
use tokio::runtime::Runtime;

use crate::attacks::unreplicated_log;
use crate::harness::{FAST, Mesh, NODES, wait_for, wait_until};
use crate::intruder::{Opened, StolenState, id, rewrite};

const WAIT: Duration = Duration::from_secs(60);
/// `n4` is never started as a daemon. Its keys are the rogue's.
const WITH_ROGUE: [&str; 4] = ["n1", "n2", "n3", "n4 --role auditor"];

struct Rogue {
    runtime: Runtime,
    net: Net,
    roster: Arc<SignedRoster>,
    identity: SecretKey,
}

impl Rogue {
    /// It has the keys in `dir`, and says that it lacks any block that it is asked for.
    fn new(mesh: &Mesh, dir: &str) -> Self {
        let fleet_file = FleetFile::read(&mesh.path("admin/fleet.toml")).unwrap();
        let roster = Some(read_roster(&mesh.path("admin"), &fleet_file.id()).unwrap());
        let key = custos_host::files::read_key(&mesh.path(dir).join("state/transport.key")).unwrap();
        let (runtime, listen) = (Runtime::new().unwrap(), mesh.address(dir).parse().ok());
        let config = custos_net::Config { key, listen, fleet_file, roster, roster_dir: None };
        let (net, mut events) = runtime.block_on(async { Net::start(config) }).unwrap();
        runtime.spawn(async move {
            while let Some(event) = events.recv().await {
                if let Incoming::Request { request: Request::Blocks { .. }, mut link } = event {
                    let _ = link.reply(Ok(Page { count: 0, next_held: None })).await;
                }
            }
        });
        let identity = SecretKey::from_seed(&StolenState::take(&mesh.path(dir)).identity_seed);
        Self { runtime, roster: net.roster().unwrap(), net, identity }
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

    fn audit(&self) -> (Response, Vec<Opened>, Link) {
        self.runtime.block_on(async {
            let request = Request::Challenge(self.challenge("n4"));
            let (response, mut link) =
                self.net.ask::<Response>(self.peer("n1"), &request, MAX_MESSAGE_BYTES, WAIT).await.unwrap();
            let mut blocks = Vec::new();
            for _ in 0..response.offer.span().map_or(0, Span::count) {
                blocks.push(Opened::new(&link.receive_bytes(MAX_BLOCK_BYTES, WAIT).await.unwrap()));
            }
            (response, blocks, link)
        })
    }

    /// An auditor that the node has invited gets the newest block alone, so this may take a second try.
    fn audit_from_block_1(&self) -> (Response, Vec<Opened>, Link) {
        wait_for("block 1 is offered", || {
            Some(self.audit()).filter(|(response, ..)| response.offer.span().map(Span::first) == Some(1))
        })
    }

    fn receipt(&self, blocks: Span, last: &Opened) -> Signed<Receipt> {
        let custody = Custody::Held { before: Default::default(), last: last.header.unchecked().digest() };
        Signed::new(
            Receipt {
                fleet: *self.fleet().id(),
                auditor: id("n4"),
                origin: id("n1"),
                origin_boot: last.header.unchecked().boot.nonce,
                blocks,
                custody,
                time: TIME,
            },
            &self.identity,
        )
    }

    fn conclude(&self, mut link: Link, receipt: Signed<Receipt>) {
        self.runtime.block_on(async {
            link.send(&Verdict { receipts: Receipts { held: Some(receipt), lost: None }, next: None }).await.unwrap();
            link.finish(WAIT).await;
        });
    }

    fn tell_collector(&self, notes: Vec<Note>, observations: Vec<Observation>) {
        self.runtime.block_on(async {
            let (from, mut link) =
                self.net.ask::<Cursor>(self.peer("admin"), &Request::Notes, MAX_MESSAGE_BYTES, WAIT).await.unwrap();
            link.send(&NoteBatch { from, to: from, notes, observations }).await.unwrap();
            link.receive::<Cursor>(MAX_MESSAGE_BYTES, WAIT).await.unwrap();
        });
    }
}

#[test]
fn a_lying_auditor_cannot_frame_an_honest_node() {
    crate::harness::run_alone();
    let mut mesh = unreplicated_log(&WITH_ROGUE);
    mesh.start_all(&["n1"]);
    let rogue = Rogue::new(&mesh, "n4");
    let (response, blocks, _) = rogue.audit_from_block_1();
    mesh.start_all(&NODES[..3]);

    let mut altered = blocks[2].clone();
    altered.change_records(|records| records.truncate(1));
    let mut forged = blocks[2].clone();
    forged.sign_again(&StolenState::take(&mesh.path("n4")).key);
    let header = |block: &Opened| Sighting::Header(block.header.clone());
    let lost = Offer::Lost { blocks: span(3, 3), loss: custos_evidence::audit::Loss::Gone };
    let lies = [
        Note::Finding(Finding::BadBlock { response: response.clone(), number: 3, bytes: altered.encoded() }),
        Note::Finding(Finding::Loss(Response { head: response.head, offer: lost })),
        Note::Finding(Finding::Conflict(header(&blocks[1]), header(&blocks[2]))),
        Note::Finding(Finding::Conflict(header(&blocks[1]), header(&forged))),
        Note::Finding(Finding::UncleanStart(blocks[0].header.clone())),
        Note::Receipt { receipt: rogue.receipt(span(900, 999), &blocks[2]), last: blocks[2].header.clone() },
    ];
    lies.iter().for_each(|lie| rogue.tell_collector(vec![lie.clone()], vec![]));
    assert_eq!(mesh.said("admin").matches("refused a statement from n4").count(), lies.len());

    let began = std::time::Instant::now();
    // It must outlast the seconds after a start in which the collector ignores all such reports.
    while began.elapsed() < Duration::from_secs(7) {
        let accusation = rogue.challenge("n4");
        rogue.net.publish(&Gossip::Unanswered(accusation.clone()));
        rogue.tell_collector(vec![], vec![Observation::Silence(accusation)]);
        mesh.wait_for_audits("n1", 3);
    }
    assert_eq!(mesh.alerts().iter().filter(|alert| alert["node"] == "n1").count(), 0, "{:?}", mesh.alerts());
    assert_eq!(mesh.report("n1")["blocks"], 6);
}

#[test]
fn a_lying_auditor_cannot_cover_for_tampering_and_is_found_out() {
    let mut mesh = unreplicated_log(&WITH_ROGUE);
    rewrite(&mesh.path("n1"), "log", "n1", |log| log[2].change_records(|records| records.truncate(1)));
    mesh.start_all(&["n1"]);
    let rogue = Rogue::new(&mesh, "n4");
    let (response, blocks, link) = rogue.audit_from_block_1();
    let last = blocks.last().unwrap();
    let all_is_well = rogue.receipt(response.offer.span().unwrap(), last);
    rogue.conclude(link, all_is_well.clone());
    rogue.tell_collector(vec![Note::Receipt { receipt: all_is_well, last: last.header.clone() }], vec![]);

    mesh.start_all(&NODES[..3]);
    assert_eq!(mesh.wait_for_alert("tampered", "n1")["blocks"], json!([{"first": 3, "last": 3}]));
    mesh.wait_for_alert("replica-lost", "n4");
}

#[test]
fn a_colluder_that_keeps_its_receipt_from_the_collector_leaves_blocks_missing() {
    let mut mesh = Mesh::enrolled(FAST, &["n1", "n4 --role auditor"]);
    mesh.start_all(&["n1"]);
    mesh.feed("n1", "audit", b"evidence\n", "");
    let rogue = Rogue::new(&mesh, "n4");
    let (_, blocks, link) = rogue.audit_from_block_1();
    rogue.conclude(link, rogue.receipt(span(1, 2), &blocks[1]));
    assert_eq!(mesh.status("n1")["unreplicated_blocks"], 0);
    wait_until("the blocks are missing", || {
        rogue.tell_collector(vec![], vec![]);
        mesh.lasting_alerts().contains(&"missing n1".into())
    });
    assert_eq!(mesh.wait_for_alert("missing", "n1")["blocks"], json!([{"first": 1, "last": 2}]));
}

#[test]
fn a_colluder_that_discards_its_copy_is_found_and_the_other_copy_serves() {
    let mut mesh = Mesh::running(FAST, &NODES[..3]);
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
    crate::harness::run_alone();
    let mut mesh = Mesh::running("--period 1s --fanout 3 --timeout 900ms --replicas 3", &NODES[..4]);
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
    assert!(
        mesh.expect("custos-reconstruct fetch --dir admin --node n1 --source audit --timeout 2s", 1, "block 1-13")
            .stdout
            .is_empty()
    );
}

#[test]
fn polling_and_false_receipts_capture_no_replicas() {
    let mut mesh = Mesh::enrolled("--period 1h --timeout 30s --replicas 1", &["n1", "n4 --role auditor"]);
    mesh.start_all(&["n1"]);
    let rogue = Rogue::new(&mesh, "n4");
    // An auditor gets one page at a time, so these two hang up.
    assert_eq!([(); 2].map(|()| rogue.audit().1.len()), [1, 1]);
    let mut audits: Vec<_> = (0..8).map(|_| rogue.audit()).collect();
    assert_eq!(audits.iter().map(|(_, blocks, _)| blocks.len()).collect::<Vec<_>>(), [1, 0, 0, 0, 0, 0, 0, 0]);
    let (_, _, link) = audits.pop().unwrap();
    let receipt = rogue.receipt(span(1, 1), &audits[0].1[0]);
    rogue.conclude(link, receipt.clone());
    let says_it_was_bad = Receipt { custody: Custody::LossNoted, ..receipt.unchecked().clone() };
    rogue.conclude(audits.swap_remove(0).2, Signed::new(says_it_was_bad, &rogue.identity));
    assert_eq!(mesh.status("n1")["unreplicated_blocks"], 1);
}

#[test]
fn a_member_gets_only_what_its_role_allows_and_bad_messages_do_no_harm() {
    let mut mesh = Mesh::enrolled(FAST, &WITH_ROGUE);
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
    let mut mesh = Mesh::running(FAST, &NODES[..2]);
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
fn a_node_gets_history_only_under_a_collectors_order_that_names_it_and_those_blocks() {
    let mut mesh = Mesh::enrolled(FAST, &WITH_ROGUE);
    mesh.start_all(&NODES[..3]);
    mesh.feed("n1", "audit", b"history\n", "");
    let rogue = Rogue::new(&mesh, "n4");
    let collector = custos_host::files::read_key(&mesh.path("admin/collector.key")).unwrap();
    let order = |key: &SecretKey, to: &str| {
        let repair = Repair { origin: id("n1"), runs: vec![span(1, 1)], from: id("n1"), to: id(to) };
        Signed::new(RepairOrder { fleet: *rogue.fleet().id(), collector: key.public(), repair }, key)
    };
    for request in [
        Request::Copy { order: order(&rogue.identity, "n4"), blocks: span(1, 1) },
        Request::Copy { order: order(&collector, "n2"), blocks: span(1, 1) },
        Request::Copy { order: order(&collector, "n4"), blocks: span(1, 2) },
    ] {
        assert_eq!(rogue.refusal("n1", &request), Error::Denied(Denial::NotAllowed));
    }
    assert_eq!(rogue.refusal("n2", &Request::Repair(order(&collector, "n2"))), Error::Denied(Denial::NotAllowed));
    let request = Request::Copy { order: order(&collector, "n4"), blocks: span(1, 1) };
    let (page, _) =
        rogue.runtime.block_on(rogue.net.ask::<Page>(rogue.peer("n1"), &request, MAX_MESSAGE_BYTES, WAIT)).unwrap();
    assert_eq!(page.count, 1);
}
