//! A case of several hosts: fetching it, and what each command makes of it.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::case::FLEET;
use crate::support::harness::{Mesh, NODES, QUICK, json_lines};

/// Each host has an event with this one stamp, which must stay three events.
fn fleet() -> Mesh {
    let mesh = Mesh::running(QUICK, &NODES[..3]);
    for (node, address) in NODES.iter().zip(["0A000001", "0A000002", "0A00000C"]) {
        let event = format!(
            "type=SYSCALL msg=audit(1798500000.100:1): arch=c000003e syscall=42 success=yes exit=0 pid=7 auid=0 uid=0 exe=\"/bin/{node}\"\n\
             type=SOCKADDR msg=audit(1798500000.100:1): saddr=02000016{address}0000000000000000\n\
             type=PROCTITLE msg=audit(1798500000.100:1): proctitle=737368002D69006B6579\n"
        );
        mesh.feed(node, "audit", event.as_bytes(), "");
    }
    mesh.feed("n2", "auth", b"Accepted key from 10.0.0.1 \x1b[2J\"}\n", "");
    mesh
}

fn column(mesh: &Mesh, line: &str, last_argument: &str, name: &str) -> Value {
    let output =
        mesh.command(&format!("custos-reconstruct {line} {FLEET} --json case")).arg(last_argument).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    json_lines(&output.stdout).iter().map(|row| row[name].clone()).collect()
}

#[test]
fn a_case_is_extended_verified_searched_and_exported() {
    let (mesh, fetch) = (fleet(), "custos-reconstruct fetch --dir admin --case case");
    mesh.expect(&format!("{fetch} --node db-*"), 2, "no node matches db-*");
    mesh.expect(&format!("{fetch} --node n1 --node n3"), 0, "has 2 bundles");
    assert_eq!(column(&mesh, "query", "SELECT node FROM audit_events", "node"), json!(["n1", "n3"]));
    let first = fs::read(mesh.path("case/n1.custos")).unwrap();
    mesh.expect(&format!("{fetch} --all"), 0, "It had 2 nodes already");
    assert_eq!(fs::read(mesh.path("case/n1.custos")).unwrap(), first);
    mesh.expect(&format!("custos-reconstruct verify {FLEET} case"), 0, "VERIFIED: the case has 3 bundles");
    mesh.ok(&format!("custos-reconstruct verify {FLEET} case/n2.custos"));

    let to_ssh =
        "SELECT concat_ws(' ', node, exe, direction, address) AS it FROM connections WHERE port = 22 ORDER BY node";
    let expected = json!(["n1 /bin/n1 out 10.0.0.1", "n2 /bin/n2 out 10.0.0.2", "n3 /bin/n3 out 10.0.0.12"]);
    assert_eq!(column(&mesh, "query", to_ssh, "it"), expected);
    assert_eq!(column(&mesh, "search", "10.0.0.1", "source"), json!(["audit", "auth"]));
    assert_eq!(column(&mesh, "search", "10.0.0.1", "decoded"), json!(["10.0.0.1 port 22", null]));
    let mentioning = "SELECT source FROM records WHERE mentions(text, '10.0.0.1')";
    assert_eq!(column(&mesh, "query", mentioning, "source"), json!(["audit", "auth"]));
    assert_eq!(column(&mesh, "search", "SSH -i", "node"), json!(["n1", "n2", "n3"]));
    assert_eq!(column(&mesh, "search --regex", "bin/n[23]", "node"), json!(["n2", "n3"]));
    assert!(
        !mesh
            .expect(&format!("custos-reconstruct search {FLEET} case accepted"), 0, "in 1 record")
            .stdout
            .contains(&0x1b)
    );
    mesh.expect(&format!("custos-reconstruct check {FLEET} case"), 0, "among 3 audit events");

    let export = |format: &str| {
        let written = mesh.ok(&format!("custos-reconstruct export {FLEET} case --format {format}")).stdout;
        assert!(!written.contains(&0x1b));
        json_lines(&written)
    };
    let (ecs, timesketch) = (export("ecs"), export("timesketch"));
    assert_eq!(ecs.iter().filter(|it| it["event"]["module"] == "auditd").count(), 3);
    assert_eq!(ecs.len(), timesketch.len());
    assert!(
        timesketch.iter().all(|it| ["message", "datetime", "timestamp_desc"].iter().all(|name| it[name].is_string()))
    );
    assert!(
        timesketch.iter().any(|it| it["process_executable"] == "/bin/n3" && it["timestamp"] == 1798500000100000_u64)
    );
}

#[test]
fn only_what_the_manifest_lists_counts_and_the_index_never_does() {
    let (mesh, fetch) = (fleet(), "custos-reconstruct fetch --dir admin --case case --all");
    mesh.ok(fetch);
    let (search, verify) =
        (format!("custos-reconstruct search {FLEET} case accepted"), format!("custos-reconstruct verify {FLEET} case"));
    mesh.expect(&search, 0, "Building");
    assert!(!mesh.expect(&search, 0, "Found in 1 record").stderr.contains("Building"));

    let (index, spare) = (mesh.path("case/index.sqlite"), mesh.path("spare"));
    let mut edited = fs::read(&index).unwrap();
    let place = edited.windows(8).position(|it| it == b"Accepted").unwrap();
    edited[place..place + 8].copy_from_slice(b"Rejected");
    assert!(Command::new("cp").arg("-p").args([&index, &spare]).status().unwrap().success());
    fs::write(&index, edited).unwrap();
    assert!(Command::new("touch").arg("-r").args([&spare, &index]).status().unwrap().success());
    assert!(mesh.expect(&search, 0, "Found in 1 record").stderr.contains("Building"));

    fs::copy(mesh.path("case/n1.custos"), mesh.path("case/n2.custos")).unwrap();
    for command in [&search, &verify] {
        mesh.expect(command, 1, "n2.custos is absent, or not the bundle that the manifest lists");
    }
    mesh.expect(fetch, 0, "It had 2 nodes already");
    mesh.ok(&verify);
    let mut manifest = fs::read(mesh.path("case/manifest")).unwrap();
    let place = manifest.windows(2).position(|it| it == b"n3").unwrap();
    manifest[place + 1] = b'4';
    fs::write(mesh.path("case/manifest"), manifest).unwrap();
    mesh.expect(&verify, 1, "FAILED");
    mesh.expect(&format!("custos-reconstruct verify {FLEET} admin"), 2, "has no manifest");
}

#[test]
fn a_host_that_was_down_leaves_the_case_incomplete_until_it_is_fetched_again() {
    let (mut mesh, fetch) =
        (Mesh::enrolled(QUICK, &NODES[..2]), "custos-reconstruct fetch --dir admin --case case --all");
    mesh.start_all(&NODES[..1]);
    mesh.feed("n1", "audit", b"one\n", "");
    assert_ne!(mesh.run(fetch).status, Some(0));
    mesh.expect(&format!("custos-reconstruct verify {FLEET} case"), 1, "INCOMPLETE");
    mesh.expect(&format!("custos-reconstruct check {FLEET} case"), 1, "n2");
    mesh.start("n2");
    mesh.feed("n2", "audit", b"two\n", "");
    mesh.expect(fetch, 0, "It had 1 node already");
    assert_eq!(column(&mesh, "query", "SELECT text FROM records", "text"), json!(["one", "two"]));
}
