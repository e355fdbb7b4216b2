//! Other shapes of fleet, and the fleet without its collector.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use serde_json::json;

use crate::support::harness::{Mesh, NODES, QUICK, wait_for, wait_until};

#[test]
fn central_auditors_hold_every_log_and_loggers_hold_none() {
    let nodes = ["n1 --role logger", "n2 --role logger", "n3 --role logger", "n4 --role auditor", "n5 --role Auditor"];
    let mut mesh = Mesh::running("--period 2s --fanout 1 --timeout 1900ms --replicas 2", &nodes);
    for logger in &NODES[..3] {
        mesh.feed(logger, "audit", logger.as_bytes(), "--wait replicated");
        assert!(mesh.wait_until_settled(logger).iter().all(|range| range["holders"] == json!(["n4", "n5"])));
        let status = mesh.status(logger);
        assert_eq!((&status["audits_made"], &status["replica_bytes"]), (&json!(0), &json!(0)));
    }
    mesh.expect("custos-node feed --dir n4 --source audit input", 2, "feed a peer or a logger");
    mesh.kill("n1");
    mesh.wait_for_alert("unresponsive", "n1");
    mesh.kill("n4");
    assert_eq!(mesh.fetch("n1", "audit", 0).stdout, b"n1");
}

#[test]
fn a_node_logs_before_it_is_enrolled_and_joins_a_running_fleet() {
    let mut mesh = Mesh::running(QUICK, &NODES[..2]);
    mesh.init_node("n3");
    mesh.start("n3");
    mesh.feed("n3", "audit", b"early\n", "");
    assert_eq!(mesh.status("n3")["enrolled"], false);
    mesh.add_node("n3");
    mesh.feed("n3", "audit", b"late\n", "--wait replicated");
    mesh.kill("n3");
    assert_eq!(mesh.fetch("n3", "audit", 0).stdout, b"early\nlate\n");
}

#[test]
fn a_node_gets_the_roster_from_a_peer_and_audits_go_on_without_the_collector() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    mesh.start_all(&NODES[..2]);
    mesh.kill("admin");
    mesh.start("n3");
    mesh.feed("n3", "audit", b"no collector\n", "--wait replicated");
    mesh.kill("n3");
    assert_eq!(mesh.fetch("n3", "audit", 0).stdout, b"no collector\n");
}

#[test]
fn a_node_that_nobody_can_dial_is_audited_by_invitation() {
    let mut mesh = Mesh::enrolled(QUICK, &["n2", "n3"]);
    mesh.add_node(&format!("n1 --role logger --advertise {}", mesh.address("n99")));
    mesh.start_all(&NODES[..3]);
    mesh.wait_until_settled("n1");
    mesh.feed("n1", "audit", b"behind a NAT\n", "--wait replicated");
    mesh.kill("n1");
    assert_eq!(mesh.fetch("n1", "audit", 0).stdout, b"behind a NAT\n");
}

#[test]
fn a_fleet_too_small_for_r_uses_what_it_has_and_says_so() {
    let mut mesh = Mesh::running("--period 2s --timeout 1900ms --replicas 3", &["n1"]);
    fs::write(mesh.path("input"), b"alone\n").unwrap();
    mesh.expect(
        "custos-node feed --dir n1 --source audit --wait replicated input",
        2,
        "no other node that could hold a replica",
    );
    mesh.add_node("n2");
    mesh.start("n2");
    wait_until("n1 has the new roster", || mesh.status("n1")["replicas_possible"] == 1);
    mesh.feed("n1", "audit", b"together\n", "--wait replicated");
    mesh.expect("custos-node status --dir n1", 0, "r = 3, but the fleet allows only 1");
}

#[test]
fn a_lost_report_and_a_lost_index_are_rebuilt() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.kill("n1");
    mesh.start("n1");
    mesh.feed("n1", "audit", b"kept\n", "--wait replicated");
    let ranges = mesh.wait_until_settled("n1");
    ["admin", "n2"].iter().for_each(|name| mesh.stop(name));
    fs::write(mesh.path("admin/report/ledger"), b"ruined").unwrap();
    fs::remove_file(mesh.path("admin/report/alerts")).unwrap();
    fs::remove_dir_all(mesh.path("n2/index")).unwrap();
    mesh.start_all(&NODES[..3]);
    assert_eq!(mesh.wait_until_settled("n1"), ranges);
    assert_eq!(mesh.lasting_alerts(), ["unclean-restart n1"]);
    ["n1", "n3"].iter().for_each(|node| mesh.kill(node));
    assert_eq!(mesh.fetch("n1", "audit", 0).stdout, b"kept\n");
}

#[test]
fn an_old_roster_in_the_administrators_folder_is_brought_up_to_date_first() {
    let mut mesh = Mesh::running(QUICK, &["n1 --role logger", "n2 --role logger"]);
    let old = fs::read(mesh.path("admin/roster")).unwrap();
    mesh.add_node("n3");
    mesh.start_all(&NODES[..3]);
    mesh.feed("n1", "audit", b"held by the newcomer\n", "--wait replicated");
    wait_until("n2 has the new roster", || mesh.status("n2")["replicas_possible"] == 1);
    ["admin", "n1"].iter().for_each(|name| mesh.kill(name));
    fs::write(mesh.path("admin/roster"), old).unwrap();

    assert_eq!(mesh.fetch("n1", "audit", 0).stdout, b"held by the newcomer\n");
    mesh.add_node("n4");
    mesh.start("admin");
    assert_eq!(mesh.report("n3")["name"], "n3");
}

#[test]
fn a_worse_fetch_keeps_the_earlier_file() {
    let mut mesh = Mesh::running(QUICK, &["n1", "n2", "n3 --role logger"]);
    mesh.feed("n1", "audit", b"kept\n", "--wait replicated");
    mesh.wait_until_settled("n1");
    let fetch = "custos-reconstruct fetch --dir admin --node n1 --source audit --output";
    mesh.ok(&format!("{fetch} out.log"));
    mesh.expect(&format!("{fetch} admin/reader.key"), 2, "choose another name");
    mesh.kill("n1");
    fs::remove_dir_all(mesh.path("n2/replicas")).unwrap();
    mesh.expect(&format!("{fetch} out.log"), 1, "is now out.log.earlier-1");
    assert_eq!(fs::read(mesh.path("out.log.earlier-1")).unwrap(), b"kept\n");
}

#[test]
fn the_last_holder_is_enough_over_a_slow_link() {
    let mut mesh = Mesh::enrolled(QUICK, &["n1 --role logger"]);
    let proxy = std::net::TcpListener::bind(mesh.address("n9")).unwrap();
    mesh.add_node(&format!("n2 --advertise {}", mesh.address("n9")));
    let holder = mesh.address("n2");
    std::thread::spawn(move || proxy.incoming().for_each(|client| drop(relay_slowly(client.unwrap(), &holder))));
    mesh.start_all(&NODES[..2]);
    let mut noise = vec![0; 24 << 20];
    fastrand::Rng::with_seed(2).fill(&mut noise);
    mesh.feed("n1", "audit", &noise, "--wait replicated");
    mesh.kill("n1");
    // A block takes twice the timeout to cross. On a busy machine a first reply may miss it too, and so end one try.
    let fetch = || mesh.run("custos-reconstruct fetch --dir admin --node n1 --source audit --timeout 1s");
    let fetched = wait_for("a fetch succeeds", || Some(fetch()).filter(|ran| ran.status == Some(0)));
    assert!(fetched.stdout == noise);
}

/// What `server` sends arrives at about 2 MiB a second.
fn relay_slowly(mut client: TcpStream, server: &str) -> std::io::Result<()> {
    let mut server = TcpStream::connect(server)?;
    let (mut from_client, mut to_server) = (client.try_clone()?, server.try_clone()?);
    std::thread::spawn(move || (std::io::copy(&mut from_client, &mut to_server), to_server.shutdown(Shutdown::Both)));
    std::thread::spawn(move || {
        let mut piece = [0; 16 << 10];
        while let Ok(size @ 1..) = server.read(&mut piece)
            && client.write_all(&piece[..size]).is_ok()
        {
            std::thread::sleep(Duration::from_secs(size as u64) / (2 << 20));
        }
        client.shutdown(Shutdown::Both)
    });
    Ok(())
}
