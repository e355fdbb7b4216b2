use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use super::{LINES_PER_ROUND, installed, isolated_mesh};
use crate::flow::FOLLOW;
use crate::support::harness::{Mesh, audit_log, json_lines, wait_until};

const URL: &str = "http://127.0.0.1:9200";
const ROUNDS: usize = 4;
const NOBODY: u32 = 65_534;

fn ask(method: &str, path: &str, body: &Value) -> Value {
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--noproxy", "*", "-X", method, "-H", "Content-Type: application/json"])
        .arg(format!("{URL}/{path}"));
    curl.args((!body.is_null()).then(|| ["--data".into(), body.to_string()]).into_iter().flatten());
    serde_json::from_slice(&curl.output().unwrap().stdout).unwrap_or_default()
}

fn count(index: &str, query: &Value) -> u64 {
    ask("POST", &format!("{index}/_refresh"), &Value::Null);
    ask("POST", &format!("{index}/_count"), &json!({"query": query}))["count"].as_u64().unwrap_or(0)
}

/// It refuses to run as root, and wants to write beside its programs. So it gets a copy of its own.
fn start_opensearch(mesh: &mut Mesh) {
    let home = mesh.path("opensearch");
    if !home.exists() {
        let copy = format!("cp -r {} {}", installed("CUSTOS_SERVERS", "libexec/opensearch").display(), home.display());
        crate::chaos::site::run(&copy);
        fs::create_dir_all(home.join("plugins")).unwrap();
        let settings = "discovery.type: single-node\nnetwork.host: 127.0.0.1\ncluster.routing.allocation.disk.threshold_enabled: false\n";
        fs::write(home.join("config/opensearch.yml"), settings).unwrap();
        crate::chaos::site::run(&format!("chown -R {NOBODY} {}", home.display()));
        crate::chaos::site::run(&format!("chmod o+x {}", mesh.path("").display()));
    }
    let mut server = Command::new(home.join("bin/opensearch"));
    server
        .env("OPENSEARCH_JAVA_HOME", installed("CUSTOS_SERVERS", "lib/jvm"))
        .env("OPENSEARCH_JAVA_OPTS", "-Xms1g -Xmx1g");
    mesh.spawn_as("opensearch", server.uid(NOBODY).gid(NOBODY).stdout(Stdio::null()));
    wait_until("OpenSearch is up", || {
        assert!(mesh.has_ended("opensearch").is_none(), "{}", mesh.said("opensearch"));
        matches!(ask("GET", "_cluster/health", &Value::Null)["status"].as_str(), Some("green" | "yellow"))
    });
}

#[test]
#[ignore = "a release check"]
fn has_each_record_once() {
    let (mut mesh, flags, app) = (isolated_mesh(), format!("--opensearch {URL}"), json!({"term": {"source": "app"}}));
    mesh.feed("n1", "dates", b"2026-03-04", "");
    mesh.start_follower(&flags);
    start_opensearch(&mut mesh);
    for round in 0..ROUNDS {
        let (before, victim) = (count("custos-*", &app), if round % 2 == 0 { "follower" } else { "opensearch" });
        mesh.feed_round(round);
        wait_until("some have arrived", || count("custos-*", &app) > before);
        mesh.kill(victim);
        if victim == "follower" { mesh.start_follower(&flags) } else { start_opensearch(&mut mesh) }
    }
    assert_eq!(ask("POST", "custos-*/_close", &Value::Null)["acknowledged"], true);
    mesh.feed_round(ROUNDS);
    mesh.kill("follower");
    mesh.start_follower(&flags);
    wait_until("it waits for the closed index", || mesh.said("follower").contains("index_closed_exception"));
    ask("POST", "custos-*/_open", &Value::Null);
    mesh.kill("follower");
    mesh.expect(&format!("{FOLLOW} --once {flags}"), 0, "Set aside: 0.");
    let expected = (ROUNDS + 1) * LINES_PER_ROUND;
    assert_eq!(count("custos-*", &app), 3 * expected as u64);
    let numbers = json!({"terms": {"field": "node"}, "aggs": {"numbers": {"stats": {"field": "number"}}}});
    let found = ask("POST", "custos-*/_search", &json!({"size": 0, "query": app, "aggs": {"nodes": numbers}}));
    for bucket in found["aggregations"]["nodes"]["buckets"].as_array().unwrap() {
        assert_eq!(bucket["numbers"]["sum"], (expected * (expected + 1) / 2) as f64);
    }
    // A lost cursor repeats everything, and adds nothing.
    fs::remove_dir_all(mesh.path("state")).unwrap();
    mesh.ok(&format!("{FOLLOW} --once {flags}"));
    assert_eq!(count("custos-*", &app), 3 * expected as u64);
    println!("OpenSearch has each of {} records once", 3 * expected);

    let template = json!({"index_patterns": ["events"], "data_stream": {}});
    assert_eq!(ask("PUT", "_index_template/events", &template)["acknowledged"], true);
    mesh.feed("n2", "audit", &audit_log(), "");
    let ecs = "custos-reconstruct follow --dir admin --once --node n2 --format ecs --state";
    mesh.expect(&format!("{ecs} ecs {flags} --index events"), 0, "Set aside: 0.");
    assert_eq!(
        count("events", &json!({"match_all": {}})),
        json_lines(&mesh.ok(&format!("{ecs} lines")).stdout).len() as u64
    );

    ask("PUT", "narrow", &json!({"mappings": {"properties": {"number": {"type": "byte"}}}}));
    let narrow =
        format!("custos-reconstruct follow --dir admin --once --node n3 --state narrow {flags} --index narrow");
    mesh.expect(&narrow, 1, &format!("Set aside: {}.", expected - 127));
    assert_eq!(count("narrow", &app), 127);
}
