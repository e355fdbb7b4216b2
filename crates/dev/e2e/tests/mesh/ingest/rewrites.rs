//! Followed files that are rotated, linked or rewritten, and what `diff` says of them.

mod comparing;

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::ingest::sources::numbered;
use crate::investigation::case::FLEET;
use crate::support::harness::{Mesh, NODES, QUICK, json_lines, wait_until};

fn sed(mesh: &Mesh, script: &str, file: &str) {
    assert!(Command::new("sed").args(["-i", script]).arg(mesh.path(file)).status().unwrap().success());
}

/// Each source follows the file of its name.
fn configure(mesh: &Mesh, sources: &[&str]) {
    let table = |name| format!("[sources.{name}]\nkind = 'file'\npaths = ['DIR/{name}.log']\n");
    mesh.configure(&sources.iter().map(table).collect::<String>());
}

fn bundle(mesh: &Mesh) {
    let fetched = mesh.run("custos-reconstruct fetch --dir admin --node n1 --bundle case");
    assert!(fetched.status < Some(2), "{}", fetched.stderr);
}

/// The kind of each difference, with the sealed text and the found one.
#[track_caller]
fn differences(mesh: &Mesh, arguments: &str, status: i32) -> Value {
    let ran = mesh.expect(&format!("custos-reconstruct diff --json {arguments}"), status, "");
    json_lines(&ran.stdout).iter().map(|it| json!([it["kind"], it["sealed"]["text"], it["found"]["text"]])).collect()
}

fn wait_for_rewrites(mesh: &Mesh, count: usize) {
    wait_until(&format!("{count} rewrites are sealed"), || {
        let events = mesh.run("custos-reconstruct fetch --dir admin --node n1 --source custos").stdout;
        json_lines(&events).iter().filter(|it| it["event"] == "replaced" && it["rewritten"] == true).count() == count
    });
}

#[test]
fn sed_on_a_followed_log_raises_an_alert_and_diff_compares_with_what_was_sealed_first() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    let timed = |seconds: std::ops::Range<u32>| String::from_iter(seconds.map(|it| format!("04:00:{it:02} in\n")));
    let edits = [
        ("auth", numbered(0..5), "s/line 1/forged/;/line 3/d"),
        ("last", numbered(0..19), "$d"),
        ("first", numbered(0..5), "1d"),
        ("end", numbered(0..5), "$s/line/LINE/"),
        ("twice", numbered(0..9), "3d"),
        ("down", timed(0..5), "$d"),
    ];
    configure(&mesh, &edits.each_ref().map(|(source, ..)| *source));
    edits.iter().for_each(|(source, text, _)| mesh.append(&format!("{source}.log"), text));
    mesh.start_all(&NODES[..3]);
    edits.iter().for_each(|(source, text, _)| mesh.wait_for_records(source, text.lines().count()));
    edits[..5].iter().for_each(|(source, _, script)| sed(&mesh, script, &format!("{source}.log")));
    wait_for_rewrites(&mesh, 5);
    mesh.wait_for_alert("source-rewritten", "n1");
    mesh.append("auth.log", "later\n");
    mesh.append("twice.log", "later\n");
    mesh.wait_for_records("twice", 18);
    sed(&mesh, "1d;s/later/forged/", "twice.log");
    wait_for_rewrites(&mesh, 6);
    mesh.stop("n1");
    sed(&mesh, edits[5].2, "down.log");
    mesh.append("down.log", &timed(5..7));
    mesh.start("n1");
    mesh.wait_for_records("down", 11);

    bundle(&mesh);
    let diff = |source: &str| differences(&mesh, &format!("{FLEET} case --source {source} {source}.log"), 1);
    assert_eq!(diff("auth"), json!([["edited", "line 1", "forged"], ["deleted", "line 3", null]]));
    assert_eq!(diff("last"), json!([["deleted", "line 18", null]]));
    assert_eq!(diff("first"), json!([["deleted", "line 0", null]]));
    assert_eq!(diff("end"), json!([["edited", "line 4", "LINE 4"]]));
    assert_eq!(diff("down"), json!([["deleted", "04:00:04 in", null]]));
    let twice = json!([["deleted", "line 0", null], ["deleted", "line 2", null], ["edited", "later", "forged"]]);
    assert_eq!(diff("twice"), twice);
    mesh.expect(&format!("custos-reconstruct diff {FLEET} case --source auth auth.log"), 1, "Rewritten on the host");
}

#[test]
fn a_containers_log_that_is_rotated_twice_while_the_node_is_frozen_loses_nothing() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..1]);
    mesh.configure("[sources.pods]\nkind = 'file'\npaths = ['DIR/containers/*.log']\n");
    ["containers", "pods"].iter().for_each(|folder| fs::create_dir(mesh.path(folder)).unwrap());
    mesh.append("pods/0.log", &numbered(0..5));
    symlink("../pods/0.log", mesh.path("containers/p.log")).unwrap();
    mesh.start_all(&NODES[..1]);
    mesh.wait_for_records("pods", 5);
    mesh.signal("n1", Signal::STOP);
    for (lines, copy) in [(5..10, "pods/0.log.20261229-040001"), (10..15, "pods/0.log.20261229-040011")] {
        mesh.append("pods/0.log", &numbered(lines));
        fs::rename(mesh.path("pods/0.log"), mesh.path(copy)).unwrap();
    }
    mesh.append("pods/0.log", &numbered(15..20));
    mesh.signal("n1", Signal::CONT);
    mesh.wait_for_records("pods", 20);
    assert_eq!(mesh.fetch_text("pods"), numbered(0..20));
    assert!(!mesh.fetch_text("custos").contains("replaced"));
}

#[test]
fn diff_does_not_clear_a_file_whose_every_line_was_changed_nor_refuse_a_link_beside_it() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..1]);
    configure(&mesh, &["auth"]);
    mesh.append("auth.log", &numbered(0..20));
    mesh.start_all(&NODES[..1]);
    mesh.wait_for_records("auth", 20);
    fs::remove_file(mesh.path("auth.log")).unwrap();
    mesh.append("auth.log", &numbered(0..20).to_uppercase());
    mesh.wait_for_records("auth", 40);
    bundle(&mesh);
    symlink("auth.log", mesh.path("current")).unwrap();
    mesh.expect(
        &format!("custos-reconstruct diff {FLEET} case --source auth auth.log current"),
        1,
        "edit of every line",
    );
}
