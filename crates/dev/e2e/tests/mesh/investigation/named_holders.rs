//! `fetch` begins with the holders that a collector names, and does not depend on its word.

use std::collections::BTreeSet;
use std::time::Duration;

use custos_evidence::{Name, SignedRoster, Timestamp};
use custos_host::cli::terminal::time;
use custos_host::fleet::fleet_file::{FleetFile, read_roster};
use custos_host::fleet::key_file::read_key;
use custos_net::{Incoming, Net};
use custos_protocol::wire::{Dossier, Request};
use rustix::process::Signal;

use crate::ingest::sources::numbered;
use crate::support::harness::{Mesh, wait_until};
use crate::support::inherited::BorrowedPort;
use crate::support::past::Past;

const LOTS: usize = 200;
const HOUR: Duration = Duration::from_secs(3600);
const HOLDERS: [&str; 3] = ["n2", "n3", "n4"];

fn time_of(now: Timestamp, lot: usize) -> Timestamp {
    now.minus(HOUR * (LOTS - lot) as u32)
}

/// n1 is gone, and had a line an hour. n5 was enrolled after that, and holds none of them.
fn fleet(now: Timestamp) -> Mesh {
    let mut mesh =
        Mesh::enrolled("--period 2s --fanout 1 --timeout 1900ms --replicas 1", &["n1 --role logger", "n2", "n3", "n4"]);
    let mut past = Past::of(&mesh, "n1");
    (0..LOTS).for_each(|lot| _ = past.add_lot(&[numbered(lot..lot + 1).as_bytes()], time_of(now, lot)));
    past.finish();
    mesh.add_node("n5");
    mesh.start_all(&["n2", "n3", "n4", "n5"]);
    mesh
}

/// Gives what it said, once it has fetched lots 20 to 22.
#[track_caller]
fn fetch_window(mesh: &Mesh, now: Timestamp, flags: &str) -> String {
    let [since, until] = [time_of(now, 20).minus(HOUR / 2), time_of(now, 22).plus(HOUR / 2)].map(time);
    let ran = mesh.ok(&format!(
        "custos-reconstruct fetch --dir admin --node n1 --source audit --since {since} --until {until} --output records {flags}"
    ));
    assert_eq!(std::fs::read_to_string(mesh.path("records")).unwrap(), numbered(20..23), "{}", ran.stderr);
    std::fs::remove_file(mesh.path("records")).unwrap();
    ran.stderr
}

#[test]
fn a_hung_peer_that_holds_nothing_is_not_asked_unless_the_end_is_in_doubt() {
    let now = custos_host::now();
    let mesh = fleet(now);
    wait_until("the report has all of n1, and its history on disk", || {
        let report = mesh.report("n1");
        let ranges = report["ranges"].as_array().unwrap();
        report["blocks"] == LOTS
            && ranges.iter().all(|it| it["state"] == "replicated")
            && mesh.path("admin/report/history/n1@1/1").exists()
    });
    mesh.signal("n5", Signal::STOP);
    wait_until("the collector answers in time, and n5 is not asked", || !fetch_window(&mesh, now, "").contains("n5"));
    assert!(fetch_window(&mesh, now, "--ask-everyone --timeout 3s").contains("n5"));
    let whole = mesh.run("custos-reconstruct fetch --dir admin --node n1 --source audit --timeout 3s");
    assert!(whole.stdout == numbered(0..LOTS).as_bytes() && whole.stderr.contains("n5"), "{}", whole.stderr);
}

#[test]
fn a_collector_that_names_the_wrong_holders_costs_only_time() {
    let now = custos_host::now();
    let mut mesh = fleet(now);
    mesh.kill("admin");
    let honest = fetch_window(&mesh, now, "--bundle honest");
    for named in [&["n5"][..], &HOLDERS[..1], &HOLDERS[1..], &["n2", "n4"]] {
        let _liar = lying_collector(&mesh, named.iter().map(|name| name.parse().unwrap()).collect());
        let said = fetch_window(&mesh, now, "--bundle misled");
        let verdict = |said: &str| said.lines().find(|line| line.starts_with("EXCERPT")).map(str::to_owned).unwrap();
        assert_eq!(verdict(&said), verdict(&honest), "{named:?}");
        std::fs::remove_file(mesh.path("misled")).unwrap();
    }
}

/// It runs until the result is dropped.
fn lying_collector(mesh: &Mesh, named: BTreeSet<Name>) -> (tokio::runtime::Runtime, BorrowedPort) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let inside = runtime.enter();
    let fleet_file = FleetFile::read(&mesh.path("admin/fleet.toml")).unwrap();
    let roster: Option<SignedRoster> = read_roster(&mesh.path("admin"), &fleet_file.id()).ok();
    let (key, listen) = (read_key(&mesh.path("admin/collector.key")).unwrap(), mesh.address("admin").parse().ok());
    let (net, mut incoming) =
        Net::start(custos_net::Config { key, listen, fleet_file, roster, roster_dir: None }).unwrap();
    runtime.spawn(async move {
        let _net = net;
        while let Some(arrival) = incoming.recv().await {
            let Incoming::Request { request, mut link } = arrival else { continue };
            let _ = match request {
                Request::Holders { .. } => link.reply(Ok(Some(&named))).await,
                Request::WholeDossier { .. } => link.reply(Ok(Dossier::default())).await,
                _ => continue,
            };
            tokio::spawn(link.finish(Duration::from_secs(10)));
        }
    });
    drop(inside);
    (runtime, BorrowedPort(listen.unwrap()))
}
