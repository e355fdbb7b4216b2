//! The shipped examples of the module json, before stand-ins for the paper's two services.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::{Value, json};

use super::names;
use crate::support::harness::Mesh;
use crate::support::web_server::serve;

/// `answer` gets the path's last name, the request, and whether the service lies by now.
fn example(name: &str, mut answer: impl FnMut(&str, Value, bool) -> Value + Send + 'static) -> (Mesh, Arc<AtomicBool>) {
    let (mut mesh, lies) = (Mesh::for_gateway(&["n1"]), Arc::new(AtomicBool::new(false)));
    let is_lying = Arc::clone(&lies);
    serve(&mesh.back(), move |request| match serde_json::from_slice(&request.body) {
        Ok(body) => (
            200,
            answer(request.line.rsplit('/').next().unwrap(), body, is_lying.load(Ordering::SeqCst)).to_string().into(),
        ),
        Err(_) => (400, Vec::new()),
    });
    let shipped = |ending: &str| {
        fs::read_to_string(format!("{}/../../gateway/examples/{name}.{ending}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    };
    fs::write(mesh.path(format!("{name}.sql")), shipped("sql")).unwrap();
    mesh.configure_gateway(&format!("module{}", shipped("toml").split_once("\nmodule").unwrap().1));
    mesh.start_gateway();
    mesh.wait_until_sealing(true);
    (mesh, lies)
}

fn post(mesh: &Mesh, path: &str, body: Value) {
    assert_eq!(mesh.client(None).post(mesh.url(path)).send(body.to_string()).unwrap().status(), 200);
}

#[test]
fn dropbox_is_caught_with_a_stale_block_list_and_a_file_that_it_keeps_back() {
    let (mut changes, mut told) = (Vec::<Value>::new(), BTreeMap::<String, usize>::new());
    let (mesh, lies) = example("dropbox", move |call, request, lies| {
        if call == "commit_batch" {
            changes.extend(request["files"].as_array().unwrap().iter().cloned());
            return json!({});
        }
        let from = told.insert(request["host"].to_string(), changes.len()).unwrap_or(0);
        let latest = BTreeMap::from_iter(changes[from..].iter().map(|file| (file["name"].to_string(), file)));
        json!({"files": if lies { vec![&changes[0]] } else { latest.into_values().collect() }})
    });
    let commit = |name: &str, blocks: &str, size: i64| {
        post(
            &mesh,
            "/alice/commit_batch",
            json!({"host": "laptop", "files": [{"name": name, "blocks": [blocks], "size": size}]}),
        );
    };
    let list = || post(&mesh, "/alice/list", json!({"host": "phone"}));
    for (name, blocks, size) in [("a", "1", 1), ("b", "2", 1), ("a", "3", 2), ("b", "", -1)] {
        commit(name, blocks, size);
        list();
        list();
    }
    assert!(mesh.violations().is_empty());
    commit("c", "4", 1);
    lies.store(true, Ordering::SeqCst);
    list();
    let found = mesh.violations();
    assert_eq!(
        names(&found),
        ["a host was not told of a file's last change", "a file was listed with other blocks than were committed"]
    );
    assert!(mesh.prove_violation(&found[0]).contains("commit_batch"));
}

#[test]
fn owncloud_is_caught_with_an_old_snapshot_and_a_lost_update() {
    let (mut snapshots, mut history, mut sent) = (Vec::new(), Vec::<Value>::new(), BTreeMap::<String, usize>::new());
    let (mesh, lies) = example("owncloud", move |call, request, lies| match call {
        "save" => {
            snapshots.push(request["snapshot"].clone());
            json!({})
        }
        "join" => json!({"snapshot": if lies { snapshots.first() } else { snapshots.last() }}),
        _ => {
            history.extend(request["updates"].as_array().unwrap().iter().skip(lies.into()).cloned());
            json!({"updates": history[sent.insert(request["member"].to_string(), history.len()).unwrap_or(0)..]})
        }
    });
    let call = |name: &str, body: Value| post(&mesh, &format!("/documents/7/s1/{name}"), body);
    for (member, text) in [(1, "draft"), (2, "final")] {
        call("save", json!({"member": member, "snapshot": text}));
        call("join", json!({"member": 3}));
        call("sync", json!({"member": member, "updates": [{"insert": text}, {"delete": 1}]}));
    }
    assert!(mesh.violations().is_empty());
    lies.store(true, Ordering::SeqCst);
    call("join", json!({"member": 4}));
    call("sync", json!({"member": 2, "updates": [{"insert": "lost"}, {"insert": "kept"}]}));
    assert_eq!(
        names(&mesh.violations()),
        [
            "a member got a snapshot that is not the latest",
            "a member's updates are no beginning of the document's history"
        ]
    );
}
