//! An intrusion that was played in three guests, among routine sessions. `data/README.md` tells of it.

mod reporting;
mod tracing;
mod unclear;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::analysis::{ausearch, interpreted};
use super::case::FLEET;
use crate::support::harness::{Mesh, NODES, QUICK, json_lines};

pub(crate) const HOSTS: [&str; 3] = ["web-1", "app-1", "db-1"];
const SOURCES: [&[&str]; 3] = [&["audit", "auth"], &["audit"], &["audit", "auth"]];
/// The nodes of a test listen on loopback, so their roster does not have these.
const ADDRESSES: &str = "--address n1=10.0.0.11 --address n2=10.0.0.12 --address n3=10.0.0.13";

/// The folder `case`, with those three hosts.
struct Capture {
    mesh: Mesh,
    nodes: [&'static str; 3],
    addresses: &'static str,
}

/// What `cargo xtask release-check intrusion` has just captured.
fn fresh_capture() -> Option<PathBuf> {
    std::env::var_os("CUSTOS_CAPTURE").map(Into::into)
}

pub(crate) fn log(name: &str) -> Vec<u8> {
    let kept =
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/mesh/investigation/intrusion/data/{name}.zst"));
    match fresh_capture() {
        Some(dir) => fs::read(dir.join("logs").join(name)).unwrap(),
        None => zstd::decode_all(fs::File::open(kept).unwrap()).unwrap(),
    }
}

impl Capture {
    /// The guests' own case if there is a fresh one, and otherwise the logs that were kept, sealed again.
    fn open() -> Self {
        let Some(dir) = fresh_capture() else { return Self::sealed_again(|_| true) };
        let mesh = Mesh::empty();
        fs::create_dir(mesh.path("admin")).unwrap();
        fs::copy(dir.join("fleet.toml"), mesh.path("admin/fleet.toml")).unwrap();
        assert!(Command::new("cp").arg("-r").arg(dir.join("case")).arg(mesh.path("case")).status().unwrap().success());
        Self { mesh, nodes: HOSTS, addresses: "" }
    }

    fn sealed_again(is_kept: impl Fn(&str) -> bool) -> Self {
        let kept = |name: String| {
            String::from_iter(String::from_utf8(log(&name)).unwrap().split_inclusive('\n').filter(|it| is_kept(it)))
        };
        Self::of(std::array::from_fn(|host| {
            SOURCES[host].iter().map(|it| (*it, kept(format!("{}.{it}", HOSTS[host])))).collect()
        }))
    }

    /// Each host's sources and their logs.
    fn of(logs: [Vec<(&str, String)>; 3]) -> Self {
        let (mut mesh, nodes) = (Mesh::running(QUICK, &NODES[..3]), [NODES[0], NODES[1], NODES[2]]);
        for (node, sources) in nodes.iter().zip(logs) {
            sources.iter().for_each(|(source, log)| mesh.feed(node, source, log.as_bytes(), ""));
        }
        mesh.ok("custos-reconstruct fetch --dir admin --all --case case");
        nodes.iter().chain(&["admin"]).for_each(|name| mesh.kill(name));
        Self { mesh, nodes, addresses: ADDRESSES }
    }

    #[track_caller]
    fn rows(&self, sql: &str) -> Vec<Value> {
        let output =
            self.mesh.command(&format!("custos-reconstruct query {FLEET} --json case")).arg(sql).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        json_lines(&output.stdout)
    }

    #[track_caller]
    fn walk(&self, command: &str, flags: &str) -> Value {
        let output = self
            .mesh
            .command(&format!("custos-reconstruct {command} {FLEET} case --format json {flags}"))
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        serde_json::from_slice(&output.stdout).unwrap()
    }

    #[track_caller]
    fn trace(&self, flags: &str) -> Value {
        self.walk("trace", &format!("{} {flags}", self.addresses))
    }
}

fn steps<'a>(trace: &'a Value, kind: &'a str) -> impl Iterator<Item = &'a Value> {
    trace["steps"].as_array().unwrap().iter().filter(move |step| step["kind"] == kind)
}

/// Each as `NODE USER ADDRESS`.
fn logins(trace: &Value) -> Vec<String> {
    steps(trace, "login")
        .map(|step| ["node", "user", "address"].map(|name| step[name].as_str().unwrap()).join(" "))
        .collect()
}

#[test]
#[ignore = "needs ausearch; .ci/run runs it"]
fn system_tools_read_the_intrusion_alike() {
    let logs = HOSTS.map(|host| (host.to_owned(), log(&format!("{host}.audit"))));
    assert!(ausearch::compare(&logs).contains("socket"));
    assert!(interpreted::compare_calls(&logs) > 1000);
    assert!(interpreted::compare_processes(&logs) > 500);
    assert!(interpreted::compare_logins(&logs) > 70);
}

#[test]
fn every_log_tells_of_the_same_logins() {
    let capture = Capture::open();
    // app-1's journal is only in a fresh capture.
    let unmatched = capture.rows(
        "SELECT * FROM logins a WHERE told_by = 'audit' AND success AND service = 'sshd'
            AND time > (SELECT min(time) FROM logins WHERE told_by <> 'audit' AND node = a.node)
            AND NOT EXISTS (SELECT 1 FROM logins b WHERE b.told_by <> 'audit' AND b.success AND b.port > 0
                AND (b.node, b.pid, b.user, b.address) = (a.node, a.pid, a.user, a.address))",
    );
    assert_eq!(unmatched, [] as [Value; 0]);
    let intruder = capture.rows(
        "SELECT concat_ws(' ', user, method, success) AS it FROM logins WHERE address = '203.0.113.7' AND told_by = 'syslog' ORDER BY time",
    );
    assert_eq!(
        Vec::from_iter(intruder.iter().map(|row| &row["it"])),
        ["admin password 0", "alice password 0", "deploy password 1"]
    );
    let ended = capture
        .rows("SELECT ended > time AS it FROM logins WHERE address = '203.0.113.7' AND told_by = 'audit' AND success");
    assert_eq!(Vec::from_iter(ended.iter().map(|row| &row["it"])), [1]);
}

#[test]
fn the_checks_find_the_deleted_logs_and_nothing_in_an_ordinary_login() {
    let Capture { mesh, nodes: [web, _, db], .. } = Capture::open();
    let found = json_lines(&mesh.expect(&format!("custos-reconstruct check {FLEET} --json case"), 1, "1 of 8").stdout);
    let mut nodes = Vec::from_iter(found.iter().map(|row| row["node"].as_str().unwrap()));
    nodes.sort_unstable();
    nodes.dedup();
    assert!(nodes.len() == 2 && nodes.contains(&web) && nodes.contains(&db), "{found:?}");
}
