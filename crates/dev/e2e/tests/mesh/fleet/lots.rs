//! Where blocks go: lots against colluders, sites, holders that cannot be dialled, and changing the placement.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use custos_enclave::Gate;
use custos_evidence::Name;
use custos_evidence::audit::Response;
use custos_host::fleet::fleet_file::read_roster;
use custos_protocol::wire::{MAX_MESSAGE_BYTES, Request};
use custos_testkit::name;
use serde_json::{Value, json};

use crate::ingest::sources::numbered;
use crate::support::harness::{Mesh, NODES, QUICK, wait_until};
use crate::support::intruder::{StolenState, id};
use crate::support::taken_node::{Impostor, run_withholding};

const EVIDENCE: &[u8] = b"login mallory\nsudo by mallory\n";

/// n1 has committed the evidence as block 2, and has stopped. No peer has run yet.
fn with_evidence(placement: &str) -> Mesh {
    let mut mesh = Mesh::enrolled(&format!("{QUICK} --placement {placement}"), &NODES);
    mesh.start("n1");
    mesh.feed("n1", "audit", EVIDENCE, "");
    mesh.stop("n1");
    mesh
}

fn holders_of(mesh: &Mesh, node: &str, block: u64) -> BTreeSet<Name> {
    let has_it = |range: &&Value| range["first"].as_u64() <= Some(block) && range["last"].as_u64() >= Some(block);
    let holders = mesh.report(node)["ranges"].as_array().unwrap().iter().find(has_it).map(|it| it["holders"].clone());
    holders.map(|holders| serde_json::from_value(holders).unwrap()).unwrap_or_default()
}

#[test]
fn a_block_that_a_taken_node_gives_only_to_accomplices_reaches_its_drawn_holders() {
    let mut mesh = with_evidence("lot");
    let stolen = StolenState::take(&mesh.path("n1"));
    let fleet = read_roster(&mesh.path("admin"), &stolen.fleet).unwrap().fleet;
    let lot = stolen.closed_lots.iter().find(|lot| lot.blocks().unwrap().contains(2)).unwrap();
    let ranks = Vec::from_iter(fleet.ranks(&stolen.node, lot.draw()).unwrap().map(|rank| rank.name.clone()));
    let [drawn, accomplices] = [&ranks[..2], &ranks[2..]].map(|names| BTreeSet::from_iter(names.iter().cloned()));

    mesh.start_all(&NODES[1..]);
    let taken = run_withholding(&mesh, "n1", accomplices.clone());
    wait_until("all four have it", || holders_of(&mesh, "n1", 2).len() == 4);
    taken.shutdown_background();
    accomplices.iter().for_each(|accomplice| mesh.kill(accomplice.as_str()));
    assert!(holders_of(&mesh, "n1", 2).is_superset(&drawn));
    assert_eq!(mesh.run("custos-reconstruct fetch --dir admin --node n1 --source audit --blocks 2").stdout, EVIDENCE);
}

#[test]
fn under_first_come_a_node_that_gives_heads_and_no_blocks_is_reported() {
    let mut mesh = with_evidence("first-come");
    mesh.start_all(&NODES[1..]);
    let taken = run_withholding(&mesh, "n1", BTreeSet::new());
    wait_until("its heads have come", || mesh.report("n1")["blocks"] == 4);
    // To bear it out, a witness must be owed blocks twice in a row, and its own rounds use up most of that share.
    let tells_of_it =
        |alert: &Value| alert["reporters"].as_array().unwrap().len() >= 3 || alert["kind"] == "under-replicated";
    wait_until("it is reported", || mesh.alerts().iter().any(|alert| alert["node"] == "n1" && tells_of_it(alert)));
    assert!(mesh.report("n1")["last_audit"].is_string() && holders_of(&mesh, "n1", 2).is_empty());
    taken.shutdown_background();
}

#[test]
fn colluders_that_poll_are_offered_a_new_block_under_first_come_and_nothing_under_lots() {
    for (placement, is_offered) in [("first-come", true), ("lot", false)] {
        // No honest peer runs, so the block is still due whenever the colluders come.
        let mut mesh = Mesh::enrolled(&format!("{QUICK} --placement {placement}"), &NODES);
        mesh.start_all(&["n1"]);
        mesh.feed("n1", "audit", EVIDENCE, "");
        let poll = async |colluder| {
            let Impostor { mut enclave, roster, net, .. } = Impostor::of(&mesh, colluder);
            let target = roster.fleet.node(&name("n1")).unwrap();
            let request = Request::Challenge(enclave.sign_challenge(id("n1"), None).unwrap());
            let asked = net.ask::<Response>(target.into(), &request, MAX_MESSAGE_BYTES, Duration::from_secs(60));
            let (response, _) = asked.await.unwrap();
            assert_eq!(response.head.unchecked().header.number, 2);
            response.offer.span().is_some()
        };
        let offers = custos_net::run(async { Ok([poll("n2").await, poll("n3").await]) }).unwrap();
        assert_eq!(offers, [is_offered; 2], "{placement}");
    }
}

#[test]
fn killing_a_whole_site_with_the_origin_loses_no_replicated_block() {
    let nodes = ["n1 --site AMS", "n2 --site ams", "n3 --site ams", "n4 --site ams", "n5"];
    let mut mesh = Mesh::running(QUICK, &nodes);
    mesh.expect("custos-admin set --dir admin --node n5 --site lon", 0, "n5 stands at lon");
    mesh.ok("custos-admin set --dir admin --node n5 --no-site");
    mesh.expect("custos-admin set --dir admin --node n5 --no-site", 0, "nothing changed");
    mesh.expect("custos-admin set --dir admin --node n5 --site fra", 0, "n5 stands at fra");
    let version = mesh.ok("custos-admin report --dir admin --json").stdout;
    let version = serde_json::from_slice::<Value>(&version).unwrap()["roster_version"].take();
    wait_until("all know the sites", || NODES.iter().all(|node| mesh.status(node)["roster_version"] == version));
    (0..12).for_each(|line| mesh.feed("n1", "audit", numbered(line..line + 1).as_bytes(), "--wait replicated"));
    assert!(mesh.wait_until_settled("n1").iter().all(|range| range["sites"] == 2));
    assert_eq!([&mesh.report("n1")["site"], &mesh.report("n1")["placement"]], ["ams", "lot"]);
    mesh.expect("custos-node status --dir n5", 0, "peer at fra");
    mesh.expect("custos-admin report --dir admin --node n5", 0, "peer at fra");

    NODES[..4].iter().for_each(|node| mesh.kill(node));
    assert_eq!(mesh.fetch("n1", "audit", 0).stdout, numbered(0..12).as_bytes());
}

#[test]
fn a_holder_behind_a_closed_port_is_unreachable_and_a_logger_there_is_fine() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    let closed = |node| mesh.address(node).replace(":174", ":175");
    mesh.add_node(&format!("n4 --advertise {}", closed("n4")));
    mesh.add_node(&format!("n5 --role logger --advertise {}", closed("n5")));
    mesh.start_all(&NODES);
    assert!(mesh.wait_for_alert("unreachable", "n4")["detail"].as_str().unwrap().contains(":17504"));
    for node in ["n1", "n5"] {
        (0..4).for_each(|line| mesh.feed(node, "audit", numbered(line..line + 1).as_bytes(), "--wait replicated"));
        assert!(mesh.wait_until_settled(node).iter().all(|range| !range["holders"].to_string().contains("n4")));
    }
    assert_eq!(mesh.lasting_alerts(), ["unreachable n4"]);

    mesh.ok(&format!("custos-admin set --dir admin --node n4 --address {}", mesh.address("n4")));
    wait_until("it is resolved", || mesh.wait_for_alert("unreachable", "n4")["state"] == "resolved");
}

#[test]
fn a_new_disk_in_one_holder_pages_for_no_other_node() {
    let mut mesh = Mesh::running(QUICK, &NODES);
    for line in 0..6 {
        NODES
            .iter()
            .for_each(|node| mesh.feed(node, "audit", numbered(line..line + 1).as_bytes(), "--wait replicated"));
    }
    mesh.stop("n5");
    fs::remove_dir_all(mesh.path("n5")).unwrap();
    mesh.init_node("n5 --generation 2");
    mesh.ok("custos-admin enrol --dir admin --recover n5");
    mesh.start_all(&NODES);
    NODES[..4].iter().for_each(|node| drop(mesh.wait_until_settled(node)));
    assert_eq!(mesh.lasting_alerts(), [""; 0]);
}

#[test]
fn the_placement_of_a_running_fleet_changes_once_every_member_can_follow() {
    let mut mesh = Mesh::enrolled(&format!("{QUICK} --placement first-come"), &NODES[..4]);
    let set = "custos-admin set --dir admin --placement";
    mesh.expect(&format!("{set} lot"), 2, "the collector has to be running");
    mesh.start_all(&NODES[..3]);
    mesh.expect(&format!("{set} lot"), 2, "n4. Upgrade and start them");
    mesh.start_all(&NODES[..4]);
    for (round, placement) in ["lot", "first-come", "lot"].into_iter().enumerate() {
        mesh.feed("n1", "audit", numbered(2 * round..2 * round + 1).as_bytes(), "");
        wait_until("every member has greeted", || mesh.run(&format!("{set} {placement}")).status == Some(0));
        mesh.feed("n1", "audit", numbered(2 * round + 1..2 * round + 2).as_bytes(), "--wait replicated");
        mesh.wait_until_settled("n1");
        assert_eq!(mesh.report("n1")["placement"], json!(placement));
    }
    mesh.expect(&format!("{set} LOT"), 0, "nothing changed");
    mesh.kill("n1");
    assert_eq!(mesh.fetch("n1", "audit", 0).stdout, numbered(0..6).as_bytes());
    assert_eq!(mesh.lasting_alerts(), [""; 0]);
}

#[test]
fn lost_terms_come_back_from_the_other_members() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    let terms = fs::read(mesh.path("admin/terms")).unwrap();
    for member in ["admin", "n1"] {
        mesh.stop(member);
        fs::write(mesh.path(member).join("terms"), b"damaged").unwrap();
        mesh.start(member);
        wait_until("they are back", || fs::read(mesh.path(member).join("terms")).unwrap() == terms);
    }
    mesh.feed("n1", "audit", EVIDENCE, "--wait replicated");
    mesh.wait_until_settled("n1");
    assert_eq!(mesh.lasting_alerts(), [""; 0]);
}
