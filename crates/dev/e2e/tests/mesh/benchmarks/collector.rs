//! What one collector can take. This process plays the nodes, with real signatures over real connections.

use std::fs;
use std::time::{Duration, Instant};

use custos_evidence::note::{Cursor, Note};
use custos_evidence::roster::{Parameters, Party, Role};
use custos_evidence::{Digest, SecretKey, SignedRoster};
use custos_host::fleet::fleet_file::FleetFile;
use custos_net::Net;
use custos_protocol::wire::{MAX_MESSAGE_BYTES, NoteBatch, Observation, Request};
use custos_testkit::{TestFleet, add_strangers, name};

use super::meter::{Spread, cpu_seconds, memory_mib, row};
use crate::chaos::site;
use crate::support::harness::Mesh;

const SENDERS: usize = 100;
const ROSTER: usize = 10_000;
const RUNS: usize = 3;
/// As in a round at the default w.
const AUDITS_PER_VISIT: usize = 4;
/// The runs together last long enough for the collector to save its report.
const VISITS: usize = 80;
const WAIT: Duration = Duration::from_secs(60);

#[test]
#[ignore = "a benchmark"]
fn receipts() {
    site::build(&[]);
    let (mut mesh, mut fleet) = fleet_with_collector();
    // The first run fills the collector's cache of certificates, as its first seconds do.
    let runs = Vec::from_iter((0..=RUNS).map(|run| audits(&mut fleet, run * VISITS)));
    mesh.start("admin");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let roster = SignedRoster::open(fleet.roster.clone(), fleet.fleet.id()).unwrap();
    let collector = &roster.fleet.roster().collectors[0];
    let join = |index: usize| {
        let key = SecretKey::from_seed(&Digest::of(&[format!("n{index}").as_bytes()]).0);
        let fleet_file = FleetFile::read(&mesh.path("admin/fleet.toml")).unwrap();
        let roster = Some(SignedRoster::open(fleet.roster.clone(), &fleet_file.id()).unwrap());
        let listen = Some(address_of(&mesh, index).parse().unwrap());
        Net::start(custos_net::Config { key, listen, fleet_file, roster, roster_dir: None }).unwrap().0
    };
    let nets = runtime.block_on(async { Vec::from_iter((0..SENDERS).map(join)) });
    let (mut per_cpu_second, mut per_second) = (Spread::default(), Spread::default());
    for batches in runs {
        let visit = async |(net, batches): (&Net, Vec<Vec<u8>>)| {
            for batch in batches {
                let (from, mut link) =
                    net.ask::<Cursor>(collector.into(), &Request::Notes, MAX_MESSAGE_BYTES, WAIT).await.unwrap();
                let to = Cursor([from.0[0] + 1, 0, 0]);
                link.send_bytes(&batch).await.unwrap();
                assert_eq!(link.receive::<Cursor>(MAX_MESSAGE_BYTES, WAIT).await.unwrap(), to);
            }
        };
        let (began, before) = (Instant::now(), cpu_seconds(mesh.process("admin")));
        runtime.block_on(futures::future::join_all(nets.iter().zip(batches).map(visit)));
        let receipts = (SENDERS * VISITS * AUDITS_PER_VISIT) as f64;
        per_second.0.push(receipts / began.elapsed().as_secs_f64());
        per_cpu_second.0.push(receipts / (cpu_seconds(mesh.process("admin")) - before));
    }
    [&mut per_second, &mut per_cpu_second].into_iter().for_each(|it| _ = it.0.remove(0));
    assert!(!mesh.said("admin").contains("refused"), "{}", mesh.said("admin"));
    let report = mesh.report("n1");
    assert!(
        report["blocks"] == fleet.nodes[1].head().number && report["ranges"][0]["state"] == "replicated",
        "{report}"
    );
    row("Receipts that one collector takes, beside their senders", &per_second, "a second", 0, [5000.0, 20_000.0]);
    let memory = memory_mib(mesh.process("admin"), "VmHWM");
    println!(
        "That is {per_cpu_second} for each of its CPU-seconds. {SENDERS} active nodes in a roster of {ROSTER}; {memory:.0} MiB."
    );
}

fn address_of(mesh: &Mesh, sender: usize) -> String {
    // The ports just above the collector's include that of its page.
    mesh.address(&format!("n{}", sender + 1000))
}

fn fleet_with_collector() -> (Mesh, TestFleet) {
    let mesh = Mesh::enrolled("", &[]);
    let mut fleet = TestFleet::new(&[Role::Peer; SENDERS], Parameters { replicas: 1, ..Parameters::default() });
    let key = custos_host::fleet::key_file::read_key(&mesh.path("admin/collector.key")).unwrap().public();
    fleet.change_roster(|roster| {
        // The collector dials each holder, and its copies count only if that works.
        for index in 0..SENDERS {
            let addresses = vec![address_of(&mesh, index).parse().unwrap()];
            roster.node_mut(&name(&format!("n{index}"))).unwrap().addresses = addresses;
        }
        let addresses = vec![mesh.address("admin").parse().unwrap()];
        roster.collectors.push(Party { name: name("collector"), key, revoked: false, addresses });
    });
    // Only the collector gets the large roster, since a hundred copies would take minutes here. It has the same
    // version, so nobody asks for it. The other entries never run.
    let mut large = fleet.fleet.roster().clone();
    add_strangers(&mut large, ROSTER - SENDERS);
    large.nodes[SENDERS..].iter_mut().for_each(|node| node.addresses.clear());
    // Those are of the fleet that `init` made. Release 0.1 writes none.
    let _ = fs::remove_file(mesh.path("admin/terms"));
    let fleet_file = format!("version = 1\npublic-key = '{}'\n", fleet.fleet_key.public());
    fs::write(mesh.path("admin/fleet.toml"), fleet_file).unwrap();
    fs::write(mesh.path("admin/roster"), large.sign(&fleet.fleet_key)).unwrap();
    (mesh, fleet)
}

/// For each sender, its visits after the `earlier` ones, encoded. Every audit brings a head, and a receipt for a new block.
fn audits(fleet: &mut TestFleet, earlier: usize) -> Vec<Vec<Vec<u8>>> {
    let mut visits = Vec::from_iter((0..SENDERS).map(|_| Vec::new()));
    for (visit, sender) in (0..VISITS).flat_map(|visit| (0..SENDERS).map(move |sender| (visit, sender))) {
        let [from, to] = [0, 1].map(|step| Cursor([(earlier + visit + step) as u64, 0, 0]));
        let mut batch = NoteBatch { from, to, ..NoteBatch::default() };
        for audit in 0..AUDITS_PER_VISIT {
            let target = (sender + 1 + (visit * AUDITS_PER_VISIT + audit) % (SENDERS - 1)) % SENDERS;
            let last = fleet.nodes[target].log(&[b"a record"]);
            let (response, receipt) = fleet.audit(sender, target);
            batch.notes.push(Note::Receipt { receipt: receipt.unwrap(), last });
            batch.observations.push(Observation::Head(response.head));
        }
        visits[sender].push(custos_evidence::encoding::encode(&batch));
    }
    visits
}
