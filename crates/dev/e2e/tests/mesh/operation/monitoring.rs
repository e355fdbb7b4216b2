//! How alerts and figures reach people.

mod webhooks;

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::time::Duration;

use custos_report::AlertKind;
use serde_json::Value;

use crate::support::harness::{Mesh, NODES, QUICK, wait_for, wait_until};

const COMMAND: &str = "[notify.script]\ncommand = ['sh', '-c', 'test ! -e broken && cat >>notices']\n";

impl Mesh {
    pub(crate) fn configure_collector(&self, rest: &str) {
        fs::write(self.path("admin/config.toml"), format!("version = 1\nlisten = '{}'\n{rest}", self.address("admin")))
            .unwrap();
    }

    pub(crate) fn crash(&mut self, node: &str) {
        self.kill(node);
        self.start(node);
    }

    /// What the command has been told of crashes, as "node state".
    fn told(&self) -> Vec<String> {
        let text = fs::read_to_string(self.path("notices")).unwrap_or_default();
        let notices = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let crashes = notices.filter(|it| it["kind"] == "unclean-restart");
        crashes.map(|it| format!("{} {}", it["node"], it["state"]).replace('"', "")).collect()
    }
}

/// Answers one request with `status`, and gives its head and its body.
pub(crate) fn answer(server: &TcpListener, status: u16) -> (String, Value) {
    answer_with(server, |_| status)
}

fn answer_with(server: &TcpListener, status_for: impl FnOnce(&Value) -> u16) -> (String, Value) {
    let (stream, _) = wait_for("the webhook is called", || server.accept().ok());
    let (mut reader, mut head) = (BufReader::new(&stream), String::new());
    while !head.ends_with("\r\n\r\n") {
        assert_ne!(reader.read_line(&mut head).unwrap(), 0);
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    let body = serde_json::from_reader(reader.take(length.parse().unwrap())).unwrap();
    let status = status_for(&body);
    write!(&stream, "HTTP/1.1 {status} X\r\nLocation: /elsewhere\r\nContent-Length: 0\r\n\r\n").unwrap();
    (head, body)
}

pub(crate) fn ask(address: &str, request: &str) -> String {
    let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
    stream.write_all(format!("{request} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes()).unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

#[test]
fn an_alert_reaches_a_webhook_syslog_and_a_command_through_failures_and_a_killed_collector() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    let [web, log] = ["n8", "n9"].map(|port| mesh.address(port));
    mesh.configure_collector(&format!(
        "{COMMAND}[notify.web]\nwebhook = 'http://{web}/hook'\nheaders = {{ Authorization = 'Bearer t0ken' }}\n\
         [notify.local]\nsyslog = '{}'\n[notify.remote]\nsyslog = 'TCP://{log}'",
        mesh.path("devlog").display()
    ));
    mesh.append("broken", "");
    mesh.start_all(&NODES[..3]);
    mesh.crash("n1");
    let id = mesh.wait_for_alert("unclean-restart", "n1")["id"].take();
    // An acknowledgement returns only when the alert is saved, so this one cannot be raised again.
    mesh.ok(&format!("custos-admin ack --dir admin {id} --reason drill"));
    mesh.kill("admin");

    let (server, syslog, local) = (
        TcpListener::bind(&web).unwrap(),
        TcpListener::bind(&log).unwrap(),
        UnixDatagram::bind(mesh.path("devlog")).unwrap(),
    );
    [&server, &syslog].iter().for_each(|listener| listener.set_nonblocking(true).unwrap());
    local.set_read_timeout(Some(Duration::from_secs(180))).unwrap();
    fs::remove_file(mesh.path("broken")).unwrap();
    mesh.start("admin");
    let ([(head, first), (_, second)], mut states) = ([500, 302].map(|status| answer(&server, status)), Vec::new());
    assert!(
        first == second && head.starts_with("POST /hook ") && head.contains("authorization: Bearer t0ken"),
        "{head}"
    );
    while states.len() < 2 {
        let (_, mut notice) = answer(&server, 204);
        states.extend((notice["id"] == id).then(|| notice["state"].take()));
    }
    assert_eq!(states, ["open", "acknowledged"]);
    wait_until("the command is told", || mesh.told() == ["n1 open", "n1 acknowledged"]);

    let (mut datagram, mut line) = (vec![0; 4096], String::new());
    let size = local.recv(&mut datagram).unwrap();
    assert_eq!(
        serde_json::from_slice::<Value>(datagram[..size].strip_prefix(b"<84>custos: ").unwrap()).unwrap(),
        first
    );
    wait_for("syslog is called", || syslog.accept().ok()).0.read_to_string(&mut line).unwrap();
    assert!(
        line.starts_with("<84>1 20") && line.contains(r#"custos - alert - {"version":1,"#) && line.ends_with("}\n"),
        "{line}"
    );
    assert!(fs::read_to_string(mesh.path("admin/history.jsonl")).unwrap().contains(r#""reason":"drill""#));
}

#[test]
fn a_silence_holds_back_only_what_it_names_and_only_while_it_lasts() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    mesh.configure_collector(COMMAND);
    mesh.start_all(&NODES[..3]);
    for (flags, words) in [
        ("--until 10", "needs a unit"),
        ("--until 2020-01-01T00:00:00Z", "has passed"),
        ("--until 90d", "31 days"),
        ("--until 31/12", "not a duration"),
        ("--until 1h --node n9", "no node n9"),
        ("--until 1h --kind loud", "the kinds are"),
        ("--lift 7", "no silence 7"),
    ] {
        mesh.expect(&format!("custos-admin silence --dir admin {flags}"), 2, words);
    }
    mesh.expect(
        "custos-admin silence --dir admin --until 1h --node n1 --kind Unclean-Restart --reason maintenance",
        0,
        "Silence 1",
    );
    mesh.kill("admin");
    mesh.start("admin");
    mesh.expect("custos-admin silence --dir admin", 0, "maintenance");
    mesh.crash("n1");
    mesh.wait_for_alert("unclean-restart", "n1");
    mesh.crash("n2");
    wait_until("the other node's alert is sent", || !mesh.told().is_empty());
    assert_eq!(mesh.told(), ["n2 open"]);

    mesh.ok("custos-admin silence --dir admin --until 2s");
    mesh.ok("custos-admin silence --dir admin --lift 1");
    wait_until("the held alert is sent", || mesh.told() == ["n2 open", "n1 open"]);
    mesh.expect("custos-admin silence --dir admin", 0, "Nothing is silenced");
    assert_eq!(
        fs::read_to_string(mesh.path("admin/history.jsonl"))
            .unwrap()
            .lines()
            .filter(|it| !it.contains("enrol"))
            .count(),
        3
    );
}

/// With the collector's `http` on n8's address, and n1's on n9's.
fn monitored() -> Mesh {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    mesh.configure_collector(&format!("http = '{}'\n{COMMAND}", mesh.address("n8")));
    mesh.configure(&format!("http = 'SYSLOG'\n{}", crate::ingest::sources::APP));
    mesh.start_all(&NODES[..3]);
    mesh
}

#[test]
fn both_daemons_serve_metrics_and_their_health() {
    let mut mesh = monitored();
    let [collector, node] = ["n8", "n9"].map(|port| mesh.address(port));
    let _idle = TcpStream::connect(&node).unwrap();
    wait_until("the absent file shows", || ask(&node, "GET /health").contains("503 Service Unavailable"));
    mesh.append("app.log", "one\ntwo\n");
    wait_until("the records show", || {
        ask(&node, "GET /metrics?x").contains("custos_node_records_total{source=\"app\"} 2\n")
    });
    wait_until("it is healthy", || ask(&node, "GET /health").ends_with("\r\n\r\nok\n"));
    for (request, status) in
        [("HEAD /health", "200"), ("GET /../state", "404"), ("POST /metrics", "405"), ("\0 /", "400")]
    {
        assert!(ask(&collector, request).starts_with(&format!("HTTP/1.1 {status} ")), "{request}");
    }
    // The server stops reading at the first bad byte, and the reply must still arrive.
    assert!(ask(&collector, &"\0".repeat(40_000)).starts_with("HTTP/1.1 400 "));
    mesh.append("broken", "");
    mesh.crash("n2");
    let has = |line: &str| ask(&collector, "GET /metrics").contains(line);
    wait_until("the alert shows", || has("custos_collector_open_alerts{kind=\"unclean-restart\"} 1\n"));
    wait_until("the backlog shows", || !has("custos_collector_undelivered_notices{destination=\"script\"} 0\n"));
    wait_until("nothing lags", || {
        has("custos_collector_node_lag_blocks{node=\"n1\"} 0\n")
            && has("node_last_audit_timestamp_seconds{node=\"n1\"} 1")
    });
}

#[test]
#[ignore = "needs promtool"]
fn system_tools_promtool_accepts_the_metrics_and_rules_that_name_only_those() {
    let (mut mesh, rules) =
        (monitored(), concat!(env!("CARGO_MANIFEST_DIR"), "/../../../deploy/prometheus/custos.rules.yml"));
    mesh.start_follower(&format!("--output out --http {}", mesh.address("n81")));
    let archive = format!("custos-reconstruct archive --dir admin --to vault --http {}", mesh.address("n82"));
    mesh.spawn_as("archiver", &mut mesh.command(&archive));
    wait_until("both have begun", || mesh.path("state/cursor").exists() && mesh.path("vault/index").exists());
    let metrics = ["n8", "n9", "n81", "n82"]
        .map(|port| ask(&mesh.address(port), "GET /metrics").split_once("\r\n\r\n").unwrap().1.to_owned())
        .concat();
    fs::write(mesh.path("metrics"), &metrics).unwrap();
    for arguments in [&["check", "metrics"][..], &["check", "rules", rules]] {
        let output = Command::new("promtool")
            .args(arguments)
            .stdin(fs::File::open(mesh.path("metrics")).unwrap())
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    let rules = fs::read_to_string(rules).unwrap();
    let names: Vec<_> =
        rules.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| word.starts_with("custos_")).collect();
    assert!(names.len() > 5 && names.iter().all(|name| metrics.contains(&format!("\n{name}"))), "{names:?}");
}

#[test]
fn the_example_rules_call_the_same_alerts_critical_as_the_collector() {
    let rules = include_str!("../../../../../../deploy/prometheus/custos.rules.yml");
    let grave = AlertKind::ALL.into_iter().filter(|kind| kind.is_grave()).map(AlertKind::name).collect::<Vec<_>>();
    for operator in ["=~", "!~"] {
        assert!(rules.contains(&format!("kind{operator}\"{}\"", grave.join("|"))), "{operator} {grave:?}");
    }
}
