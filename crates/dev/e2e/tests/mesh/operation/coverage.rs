//! Green means that the sources are being sealed. The guest's tests have the real auditd.

use std::fs;

use serde_json::Value;

use crate::ingest::sources::APP;
use crate::operation::monitoring::ask;
use crate::support::harness::{Mesh, NODES, QUICK, wait_for, wait_until};

impl Mesh {
    fn source(&self, node: &str, name: &str) -> Value {
        let sources = self.report(node)["sources"].take();
        sources.as_array().into_iter().flatten().find(|it| it["name"] == name).cloned().unwrap_or_default()
    }

    fn wait_for_failure(&self, node: &str, source: &str, failure: &str) -> Value {
        wait_until(&format!("{source} is {failure} on {node}"), || self.source(node, source)["failure"] == failure);
        self.open_alerts("source-failing").into_iter().find(|it| it["node"] == node).unwrap()
    }

    fn add_source(&self, node: &str, table: &str) {
        fs::create_dir_all(self.path(node).join("conf.d")).unwrap();
        let table = table.replace("DIR", self.path("").to_str().unwrap());
        fs::write(self.path(node).join("conf.d/source.toml"), table).unwrap();
    }
}

#[test]
fn a_source_that_is_removed_unreadable_or_without_its_plugin_alerts_until_it_is_back() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..4]);
    mesh.append("app.log", "a secret line\n");
    ["n1", "n4"].iter().for_each(|node| mesh.add_source(node, APP));
    mesh.add_source("n2", &APP.replace("app.log", "late.log"));
    mesh.add_source("n3", "[sources.audit]\nkind = 'auditd'\n");
    mesh.start_all(&NODES[..4]);
    wait_until("the record shows", || ["n1", "n4"].iter().all(|node| mesh.source(node, "app")["records"] == 1));
    assert!(mesh.source("n1", "app")["last_record"].is_string());
    assert!(mesh.metric("source_last_record_timestamp_seconds{node=\"n1\",source=\"app\"}") > Some(1 << 30));
    for node in ["n1", "n4"] {
        mesh.add_source(node, "");
        mesh.ok(&format!("custos-node reload --dir {node}"));
    }

    let alert = mesh.wait_for_failure("n1", "app", "removed");
    assert!(alert["detail"].as_str().unwrap().starts_with("app: it has been removed"), "{alert}");
    mesh.wait_for_failure("n2", "app", "unreadable");
    let no_plugin = mesh.wait_for_failure("n3", "audit", "no-plugin");
    let meant = mesh.wait_for_failure("n4", "app", "removed");
    assert_eq!(mesh.metric("source_failing{node=\"n2\",source=\"app\"}"), Some(1));
    let page = ask(&mesh.address("n80"), "GET /?node=n1");
    assert!(page.contains("FAILING: it has been removed") && !page.contains("secret"), "{page}");
    assert!(ask(&mesh.address("n80"), "GET /").contains("?node=n1"));

    // An acknowledgement accepts a removal. It does not make a fault look well.
    mesh.ok(&format!("custos-admin ack --dir admin {} {}", meant["id"], no_plugin["id"]));
    assert_eq!(mesh.report("n4")["conditions"], Value::Array(Vec::new()));
    mesh.expect("custos-admin report --dir admin --node n3", 0, "source-failing (acknowledged)");

    // Neither side forgets by restarting.
    for name in ["admin", "n1"] {
        mesh.stop(name);
        mesh.start(name);
    }
    mesh.wait_for_audits("n1", 4);
    assert_eq!(mesh.wait_for_failure("n1", "app", "removed")["id"], alert["id"]);

    mesh.add_source("n1", APP);
    mesh.ok("custos-node reload --dir n1");
    mesh.append("late.log", "there\n");
    wait_until("both are resolved", || mesh.open_alerts("source-failing").is_empty());
    assert_eq!(mesh.lasting_alerts(), NODES[..4].iter().map(|it| format!("source-failing {it}")).collect::<Vec<_>>());
}

#[test]
fn what_a_source_sealed_before_the_collector_knew_it_does_not_meet_a_requirement() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    mesh.start("n1");
    mesh.feed("n1", "app", b"long ago\n", "");
    mesh.stop("n1");
    mesh.start_all(&NODES[..3]);
    mesh.ok("custos-admin set --dir admin --node n1 --require-source app");
    mesh.wait_for_failure("n1", "app", "absent");
    mesh.feed("n1", "app", b"by a command\n", "");
    wait_for("it is resolved", || mesh.open_alerts("source-failing").is_empty().then_some(()));
}

#[test]
fn a_required_source_that_is_absent_or_silent_alerts_until_it_speaks() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    mesh.append("app.log", "one\n");
    mesh.add_source("n1", APP);
    mesh.start_all(&NODES[..3]);
    mesh.expect("custos-admin set --dir admin --require-source custos", 2, "name another source");
    mesh.expect("custos-admin set --dir admin --silent-for 1m", 2, "--require-source");
    mesh.expect("custos-admin set --dir admin --node n1 --require-source App --silent-for 6s", 0, "app on n1");
    mesh.expect("custos-admin set --dir admin --node *2 --require-source app", 0, "app on *2");
    mesh.wait_for_failure("n2", "app", "absent");
    mesh.wait_for_failure("n1", "app", "silent");
    assert_eq!(mesh.lasting_alerts(), ["source-failing n1", "source-failing n2"]);
    mesh.expect("custos-admin report --dir admin --node n3", 0, "no sources");

    mesh.ok("custos-admin set --dir admin --node *2 --unrequire-source app");
    wait_for("both are resolved", || {
        mesh.append("app.log", "more\n");
        mesh.open_alerts("source-failing").is_empty().then_some(())
    });
}
