//! Destinations that are down, push back or refuse. These are stand-ins; `servers` has the real ones.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use super::{FOLLOW, text_of, without_repeats};
use crate::ingest::sources::numbered;
use crate::operation::monitoring::ask;
use crate::support::harness::{Mesh, NODES, QUICK, json_lines, wait_until};
use crate::support::web_server;

type Received = Arc<Mutex<Vec<Value>>>;

fn with_a_poison() -> (Mesh, String) {
    let mesh = Mesh::running(QUICK, &NODES[..1]);
    mesh.feed("n1", "app", format!("{}poison\n{}", numbered(0..3000), numbered(3000..6000)).as_bytes(), "");
    let address = mesh.address("n9");
    (mesh, address)
}

fn assert_only_the_poison_is_set_aside(mesh: &Mesh, received: &Received, reason: &str) {
    let mut documents = without_repeats(received.lock().unwrap().clone());
    documents.sort_by_key(|it| it["number"].as_u64());
    assert_eq!(text_of(&documents, "n1", "app"), numbered(0..6000));
    let aside = json_lines(&fs::read(mesh.path("state/set-aside.jsonl")).unwrap());
    assert!(aside.len() == 1 && aside[0]["document"]["text"] == "poison\n", "{aside:?}");
    assert!(aside[0]["reason"].as_str().unwrap().contains(reason), "{aside:?}");
}

#[test]
fn a_bulk_that_is_partly_refused_is_handled_item_by_item() {
    let ((mut mesh, address), received) = (with_a_poison(), Received::default());
    fs::write(mesh.path("headers"), "\u{feff}# A secret\r\nauthorization :  Basic c2VjcmV0 \r\n").unwrap();
    let http = mesh.address("n81");
    mesh.start_follower(&format!("--opensearch http://{address}/ --headers headers --http {http}"));
    wait_until("it says that it waits", || mesh.said("follower").contains("OpenSearch cannot be reached"));
    assert!(ask(&http, "GET /health").contains("503"));
    let (taken, mut requests) = (Arc::clone(&received), 0);
    web_server::serve(&address, move |request| {
        assert_eq!(request.authorization.unwrap(), "Basic c2VjcmV0");
        if request.line.starts_with("PUT /custos-2") {
            return (200, Vec::new());
        }
        requests += 1;
        if requests == 1 || request.body.len() > 600_000 {
            return (if requests == 1 { 429 } else { 413 }, Vec::new());
        }
        let item = |(place, pair): (usize, &[Value])| {
            assert_eq!(pair[0]["create"]["_id"], pair[1]["id"]);
            let (status, kind) = match place % 7 {
                _ if pair[1]["text"] == "poison\n" => (400, "mapper_parsing_exception"),
                1 if requests < 4 => (429, "rejected_execution_exception"),
                2 if requests < 4 => (400, "index_closed_exception"),
                _ => {
                    taken.lock().unwrap().push(pair[1].clone());
                    return json!({"create": {"status": 201}});
                }
            };
            json!({"create": {"status": status, "error": {"type": kind, "reason": "no"}}})
        };
        let items = Value::from_iter(json_lines(&request.body).chunks(2).enumerate().map(item));
        (200, json!({"items": items}).to_string().into())
    });
    wait_until("the last has come", || {
        received.lock().unwrap().iter().filter(|it| it["source"] == "app").count() >= 6000
    });
    wait_until("one is counted", || ask(&http, "GET /metrics").contains("custos_follow_set_aside_total 1\n"));
    assert!(ask(&http, "GET /health").contains("set-aside.jsonl"));
    mesh.stop("follower");
    assert_only_the_poison_is_set_aside(&mesh, &received, "mapper_parsing_exception");
    let all = received.lock().unwrap().clone();
    assert_eq!(without_repeats(all.clone()).len(), all.len(), "what was taken was sent again");
}

#[test]
fn otlp_waits_out_a_refusal_of_everything_and_finds_the_one_record_that_is_refused() {
    let ((mesh, address), received) = (with_a_poison(), Received::default());
    let (taken, mut requests) = (Arc::clone(&received), 0);
    web_server::serve(&address, move |request| {
        assert_eq!(request.line, "POST /v1/logs");
        requests += 1;
        if requests <= 4 {
            return ([200, 503, 400, 400][requests - 1], b"<html>Please log in".into());
        }
        let body: Value = serde_json::from_slice(&request.body).unwrap();
        let records = body["resourceLogs"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|it| it["scopeLogs"][0]["logRecords"].as_array().unwrap());
        let documents =
            records.map(|it| serde_json::from_str::<Value>(it["body"]["stringValue"].as_str().unwrap()).unwrap());
        let (bad, good): (Vec<_>, Vec<_>) = documents.partition(|it| it["text"] == "poison\n");
        taken.lock().unwrap().extend(good);
        (
            200,
            json!({"partialSuccess": {"rejectedLogRecords": bad.len().to_string(), "errorMessage": "too bitter"}})
                .to_string()
                .into(),
        )
    });
    mesh.expect(&format!("{FOLLOW} --once --otlp http://{address}"), 1, "Set aside: 1.");
    assert_only_the_poison_is_set_aside(&mesh, &received, "too bitter");
}

#[test]
fn what_a_syslog_server_has_not_confirmed_comes_again_and_a_long_record_comes_in_parts() {
    let mesh = Mesh::running(QUICK, &NODES[..1]);
    let text = format!("{}{}\n", numbered(0..100), "\"µ\\".repeat(9000));
    mesh.feed("n1", "app", text.as_bytes(), "");
    let (listener, received) = (TcpListener::bind(mesh.address("n9")).unwrap(), Received::default());
    let taken = Arc::clone(&received);
    std::thread::spawn(move || {
        // It reads all of the first connection, and then dies with that in its memory.
        let mut first = listener.accept().unwrap().0;
        let second = listener.accept().unwrap().0;
        first.read_to_end(&mut Vec::new()).unwrap();
        drop((first, second));
        for mut stream in listener.incoming().map(|stream| BufReader::new(stream.unwrap())) {
            let mut length = Vec::new();
            while stream.read_until(b' ', &mut length).unwrap() > 0 {
                let mut message =
                    vec![0; String::from_utf8(std::mem::take(&mut length)).unwrap().trim().parse().unwrap()];
                stream.read_exact(&mut message).unwrap();
                let message = String::from_utf8(message).unwrap();
                let (header, json) = message.split_once(" n1 custos - - - ").unwrap();
                assert!(header.starts_with("<110>1 2") && message.len() <= 8000, "{header}");
                taken.lock().unwrap().push(serde_json::from_str(json).unwrap());
            }
        }
    });
    mesh.expect(&format!("{FOLLOW} --once --syslog TCP://{}", mesh.address("n9")), 0, "it has closed the connection");
    assert_eq!(text_of(&joined(received.lock().unwrap().clone()), "n1", "app"), text);
    mesh.expect(&format!("{FOLLOW} --syslog udp://localhost:514"), 2, "UDP would lose records");
}

/// Puts the parts of long messages together again.
pub(super) fn joined(messages: Vec<Value>) -> Vec<Value> {
    let mut pieces = String::new();
    let whole = messages.into_iter().filter_map(|message| {
        if message["type"] != "part" {
            return Some(message);
        }
        pieces.truncate(if message["part"] == 1 { 0 } else { pieces.len() });
        pieces += message["piece"].as_str().unwrap();
        (message["part"] == message["parts"]).then(|| serde_json::from_str(&pieces).unwrap())
    });
    without_repeats(whole.collect())
}
