//! Changing a fleet that runs: many nodes at once, roles, destinations, and files that configuration tools write.

use std::fs;
use std::net::TcpListener;

use rustix::process::Signal;
use serde_json::Value;

use crate::operation::monitoring::answer;
use crate::support::harness::{Mesh, NODES, QUICK, json_lines, wait_for, wait_until};

#[test]
fn patterns_choose_nodes_for_ack_silence_set_and_revoke() {
    let nodes = ["n1", "n11", "n12", "n2", "n3"];
    let mut mesh = Mesh::running(QUICK, &nodes);
    mesh.ok("custos-admin silence --dir admin --until 1h --node N1*");
    mesh.expect("custos-admin silence --dir admin", 0, "n1*");
    for node in ["n11", "n12", "n2"] {
        mesh.crash(node);
        mesh.wait_for_alert("unclean-restart", node);
    }
    mesh.ok("custos-admin ack --dir admin --node n1* --kind unclean-restart --reason rack");
    assert_eq!(Vec::from_iter(mesh.open_alerts("unclean-restart").iter().map(|it| &it["node"])), ["n2"]);

    mesh.expect("custos-admin set --dir admin --node n1* --replicas 1", 0, "n1, n11, n12");
    assert_eq!(nodes.map(|node| mesh.report(node)["replicas"].take()), [1, 1, 1, 2, 2]);
    mesh.expect("custos-admin set --dir admin --node n1* --address a:1", 2, "matches several");
    for command in ["set --replicas 1 --node", "revoke"] {
        mesh.expect(&format!("custos-admin {command} web-* --dir admin"), 2, "matches web-*");
    }
    mesh.ok("custos-admin revoke --dir admin n*2");
    assert_eq!(nodes.map(|node| mesh.report(node)["revoked"].take()), [false, false, true, true, false]);
}

#[test]
fn a_peer_that_becomes_a_logger_has_its_copies_made_anew_and_can_become_a_peer_again() {
    let mesh = Mesh::running(QUICK, &NODES[..4]);
    let holders = || {
        let ranges = mesh.wait_until_settled("n1");
        Vec::from_iter(ranges.iter().flat_map(|it| it["holders"].as_array().unwrap().clone()))
    };
    mesh.feed("n1", "app", b"one\n", "--wait replicated");
    let holder = holders()[0].as_str().unwrap().to_owned();
    mesh.ok(&format!("custos-admin set --dir admin --node {holder} --role logger"));
    wait_until("others hold it all", || !holders().contains(&holder.as_str().into()));
    mesh.feed(&holder, "app", b"still logs\n", "--wait replicated");
    mesh.expect(&format!("custos-admin set --dir admin --node {holder} --role auditor"), 2, "would be given up");

    mesh.ok(&format!("custos-admin set --dir admin --node {holder} --role peer"));
    wait_until("it is drawn again", || {
        mesh.feed("n1", "app", b"more\n", "--wait replicated");
        mesh.wait_until_settled("n1").last().unwrap()["holders"].as_array().unwrap().contains(&holder.as_str().into())
    });
    assert_eq!(mesh.fetch(&holder, "app", 0).stdout, b"still logs\n");
    assert_eq!(mesh.lasting_alerts(), [""; 0]);
}

#[test]
fn destinations_are_checked_tried_and_reloaded_without_a_restart() {
    let mut mesh = Mesh::running(QUICK, &NODES[..1]);
    mesh.expect("custos-admin check --dir admin", 0, "nobody is told");
    mesh.configure_collector("[notify.a]\nwebhok = 'http://a'");
    ["check", "reload"].iter().for_each(|it| _ = mesh.expect(&format!("custos-admin {it} --dir admin"), 2, "webhok"));
    let told = || json_lines(&fs::read(mesh.path("notices")).unwrap_or_default());

    mesh.configure_collector(
        "[notify.good]\ncommand = ['sh', '-c', 'cat >>notices']\n[notify.bad]\ncommand = ['false']",
    );
    mesh.expect("custos-admin check --dir admin", 0, "2 destinations: bad, good");
    mesh.ok("custos-admin reload --dir admin");
    let tried = mesh.expect("custos-admin notify --dir admin --test", 1, "bad: FAILED").text();
    assert!(tried.contains("good: sent"), "{tried}");
    assert_eq!(Vec::from_iter(told().iter().map(|it| [&it["kind"], &it["severity"]])), [["test", "info"]]);

    let server = TcpListener::bind(mesh.address("n9")).unwrap();
    server.set_nonblocking(true).unwrap();
    mesh.configure_collector(&format!("[notify.paging]\nalertmanager = 'http://{}/'", mesh.address("n9")));
    mesh.signal("admin", Signal::HUP);
    mesh.crash("n1");
    let next = |wanted: &dyn Fn(&Value) -> bool| {
        wait_for("Alertmanager is told", || {
            let (head, alerts) = answer(&server, 200);
            assert!(head.starts_with("POST /api/v2/alerts "), "{head}");
            let of_the_crash = |it: &&Value| it["labels"]["alertname"] == "custos-unclean-restart" && wanted(it);
            alerts.as_array().unwrap().iter().find(of_the_crash).cloned()
        })
    };
    let raised = next(&|_| true);
    assert_eq!([&raised["labels"]["node"], &raised["labels"]["severity"]], ["n1", "warning"]);
    mesh.ok("custos-admin ack --dir admin n*");
    let closed = mesh.wait_for_alert("unclean-restart", "n1")["closed"].take();
    assert_eq!(next(&|it| it["endsAt"] == closed)["labels"], raised["labels"]);
}

#[test]
fn settings_may_be_there_before_init_and_in_several_files() {
    let mut mesh = Mesh::empty();
    let write = |file: &str, text: &str| {
        fs::create_dir_all(mesh.path(file).parent().unwrap()).unwrap();
        fs::write(mesh.path(file), text.replace("DIR", mesh.path("").to_str().unwrap())).unwrap();
    };
    let settings = ["admin", "n1"].map(|name| format!("# mine\nversion = 1\nlisten = '{}'\n", mesh.address(name)));
    write("admin/config.toml", &settings[0]);
    write("n1/config.toml", &settings[1]);
    write("n1/conf.d/10-App.TOML", &format!("\u{feff}{}", crate::ingest::sources::APP.replace('\n', "\r\n")));
    write("n1/conf.d/old.toml.bak", "not read");
    write("app.log", "one\n");
    mesh.expect("custos-node check --dir n1", 0, "10-App.TOML adds to it");
    mesh.ok(&format!("custos-admin init --dir admin {QUICK}"));
    let init = "custos-node init --dir n1 --name n1 --fleet admin/fleet.toml";
    mesh.expect(&format!("{init} --listen {}", mesh.address("n2")), 2, "make them agree");
    mesh.expect(init, 0, &mesh.address("n1"));
    assert_eq!(["admin", "n1"].map(|dir| fs::read_to_string(mesh.path(dir).join("config.toml")).unwrap()), settings);

    write("n1/conf.d/20-other.toml", "[sources.app]\nkind = 'journald'\n");
    mesh.expect(
        "custos-node check --dir n1",
        2,
        "20-other.toml is not valid: an earlier file gives `sources.app.kind`",
    );
    fs::remove_file(mesh.path("n1/conf.d/20-other.toml")).unwrap();
    mesh.ok("custos-admin enrol --dir admin n1");
    mesh.start_all(&NODES[..1]);
    mesh.wait_for_records("app", 1);
}
