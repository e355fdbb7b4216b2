//! What a webhook is sent, by which way, and what becomes of a notice that it refuses.

use std::fs;
use std::net::TcpListener;

use serde_json::Value;

use super::{answer, answer_with, ask};
use crate::support::harness::{Mesh, NODES, QUICK, json_lines, wait_until};

/// Three alerts wait for the webhook, which is on n9's address. The collector's `http` is on n8's.
fn with_three_notices(headers: &str, environment: &[(&str, &str)]) -> (Mesh, TcpListener) {
    let mut mesh = Mesh::running(QUICK, &NODES[..1]);
    for crashes in 1..=3 {
        mesh.crash("n1");
        wait_until("the crash is known", || mesh.lasting_alerts().len() == crashes);
    }
    mesh.stop("admin");
    let [http, web] = ["n8", "n9"].map(|port| mesh.address(port));
    mesh.configure_collector(&format!("http = '{http}'\n[notify.web]\nwebhook = 'http://{web}/'\n{headers}"));
    let server = TcpListener::bind(web).unwrap();
    server.set_nonblocking(true).unwrap();
    let mut collector = mesh.command("custos-admin run --dir admin");
    mesh.spawn_as("admin", collector.env_clear().envs(environment.iter().copied()));
    (mesh, server)
}

fn crash_ids(mesh: &Mesh) -> Vec<Value> {
    mesh.alerts().into_iter().filter(|it| it["kind"] == "unclean-restart").map(|mut it| it["id"].take()).collect()
}

fn given_up(mesh: &Mesh) -> Vec<Value> {
    let history = json_lines(&fs::read(mesh.path("admin/history.jsonl")).unwrap_or_default());
    history.into_iter().filter(|it| it["action"] == "give-up").map(|mut it| it["what"]["alert"]["id"].take()).collect()
}

#[test]
fn a_bad_request_is_given_up_by_name_and_later_notices_arrive() {
    // Nothing listens on this proxy's port, and it is not for this scheme.
    let (mesh, server) = with_three_notices("", &[("HTTPS_PROXY", "http://127.0.0.1:1")]);
    let asked = [400, 429, 503, 200, 200].map(|status| answer(&server, status));
    let ids = crash_ids(&mesh);
    assert_eq!(asked.each_ref().map(|(_, notice)| &notice["id"]), [0, 1, 1, 1, 2].map(|at| &ids[at]));
    let head = &asked[0].0;
    assert!(head.matches("content-type").count() == 1 && head.contains("content-type: application/json\r"), "{head}");
    assert_eq!(given_up(&mesh), ids[..1]);
    assert!(mesh.said("admin").contains(&format!("web is not told of alert {}, unclean-restart on n1", ids[0])));
    assert!(ask(&mesh.address("n8"), "GET /metrics").contains("refused_notices_total{destination=\"web\"} 1\n"));
}

#[test]
fn a_refusal_of_every_notice_loses_none_and_that_of_one_holds_up_no_other() {
    let environment = [("http_proxy", "http://127.0.0.1:1"), ("NO_PROXY", "example.test, 127.0.0.0/8")];
    let (mesh, server) = with_three_notices("headers = { Content-Type = 'text/plain' }", &environment);
    let [(head, _), ..] = [401; 4].map(|status| answer(&server, status));
    assert!(head.matches("content-type").count() == 1 && head.contains("content-type: text/plain\r"), "{head}");
    assert_eq!(given_up(&mesh), [0; 0]);

    let (ids, mut arrived) = (crash_ids(&mesh), Vec::new());
    while arrived.len() < 2 {
        let (_, mut notice) = answer_with(&server, |notice| if notice["id"] == ids[1] { 403 } else { 200 });
        arrived.extend(Some(notice["id"].take()).filter(|id| *id != ids[1]));
    }
    assert_eq!(arrived, [ids[0].clone(), ids[2].clone()]);
    answer(&server, 403);
    wait_until("the second is given up", || given_up(&mesh) == ids[1..2]);
    wait_until("none waits", || {
        ask(&mesh.address("n8"), "GET /metrics").contains("undelivered_notices{destination=\"web\"} 0\n")
    });
}
