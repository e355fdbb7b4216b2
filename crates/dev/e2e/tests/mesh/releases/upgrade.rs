//! A fleet of the released build, upgraded one host at a time.
//!
//! `cargo xtask release-check upgrade` builds the released commands, and names their folder in
//! `CUSTOS_RELEASED_BIN_DIR`.

mod load;

use std::fs;
use std::path::Path;

use load::Load;

use crate::ingest::sources::numbered;
use crate::support::harness::{Mesh, NODES, Ran, wait_until};
use crate::support::intruder::rewrite;

const HOSTS: &[&str] = NODES.split_at(4).0;
/// µ leaves room for a machine that is busy with the load.
const PARAMETERS: &str = "--period 4s --fanout 3 --timeout 3900ms --replicas 2";
const FLEET: &str = "--fleet admin/fleet.toml";
const SOURCES: [&str; 3] = ["app", "audit", "fed"];

#[derive(Debug, Clone, Copy)]
enum Build {
    Released,
    Current,
}

const BUILDS: [Build; 2] = [Build::Released, Build::Current];

impl Build {
    /// The command line that runs this build's program.
    fn line(self, mesh: &Mesh, line: &str) -> String {
        match self {
            Self::Released => format!("{}/{line}", mesh.path("released").display()),
            Self::Current => line.into(),
        }
    }

    #[track_caller]
    fn run(self, mesh: &Mesh, line: &str, status: i32, words: &str) -> Ran {
        mesh.expect(&self.line(mesh, line), status, words)
    }

    fn start(self, mesh: &mut Mesh, name: &str) {
        let program = if name == "admin" { "custos-admin" } else { "custos-node" };
        let mut daemon = mesh.command(&self.line(mesh, &format!("{program} run --dir {name}")));
        mesh.spawn_as(name, &mut daemon);
        mesh.wait_for_daemon(name);
    }
}

fn released_fleet() -> Mesh {
    let released = std::env::var_os("CUSTOS_RELEASED_BIN_DIR").unwrap();
    let mut mesh = Mesh::empty();
    std::os::unix::fs::symlink(Path::new(&released), mesh.path("released")).unwrap();
    let run = |line: String| Build::Released.run(&mesh, &line, 0, "");
    run(format!("custos-admin init --dir admin --listen {} {PARAMETERS}", mesh.address("admin")));
    for host in HOSTS {
        run(format!("custos-node init --dir {host} --name {host} --listen {} {FLEET}", mesh.address(host)));
        run(format!("custos-admin enrol --dir admin {host}/enrol.json"));
        let log = mesh.path(format!("{host}.log"));
        let sources = format!("[sources.app]\nkind = 'file'\npaths = [{log:?}]\n[sources.audit]\nkind = 'auditd'\n");
        let config = format!("version = 1\nlisten = '{}'\n{sources}", mesh.address(host));
        fs::write(mesh.path(host).join("config.toml"), config).unwrap();
        fs::write(log, "").unwrap();
    }
    ["admin"].iter().chain(HOSTS).for_each(|name| Build::Released.start(&mut mesh, name));
    mesh.start_all(HOSTS);
    mesh
}

/// These builds fetch the host's log. Each build verifies every bundle and proves a record of it, and verifies all proofs.
fn assert_readers_agree(mesh: &Mesh, host: &str, fetchers: &[Build]) {
    for fetcher in fetchers {
        let bundle = format!("{host}-{fetcher:?}.custos");
        let _ = fs::remove_file(mesh.path(&bundle));
        fetcher.run(mesh, &format!("custos-reconstruct fetch --dir admin --node {host} --bundle {bundle}"), 0, "");
        for prover in BUILDS {
            prover.run(mesh, &format!("custos-reconstruct verify {FLEET} {bundle}"), 0, "VERIFIED");
            let _ = fs::remove_file(mesh.path("one.proof"));
            let prove = format!("custos-reconstruct prove {bundle} --source app --record 2 --output one.proof");
            prover.run(mesh, &prove, 0, "");
            for verifier in BUILDS {
                verifier.run(mesh, &format!("custos-reconstruct verify {FLEET} one.proof"), 0, "line 1");
            }
        }
    }
}

/// Both builds' commands work with the collector, whichever it is, and it has raised nothing.
fn assert_no_alert(mesh: &Mesh) {
    assert_eq!(mesh.alerts(), [0; 0]);
    Build::Released.run(mesh, "custos-admin alerts --dir admin --all", 0, "");
}

fn feed_each_host(mesh: &Mesh, round: usize) {
    fs::write(mesh.path("input"), numbered(round..round + 1)).unwrap();
    for (host, build) in HOSTS.iter().zip(BUILDS.iter().cycle().skip(round)) {
        build.run(mesh, &format!("custos-node feed --dir {host} --source fed --wait replicated input"), 0, "");
    }
}

fn upgrade_in_this_order(order: [&str; 5]) {
    let mut mesh = released_fleet();
    let mut load = Load::start(&mesh, HOSTS);
    load.wait_for_more();
    feed_each_host(&mesh, 0);
    for (done, name) in order.into_iter().enumerate() {
        mesh.stop(name);
        // The new build has to go on from the released one's position and spool, and find a rotation.
        load.wait_for_more();
        if HOSTS.contains(&name) {
            load.rotate(name);
            load.wait_for_more();
        }
        Build::Current.start(&mut mesh, name);
        if HOSTS.contains(&name) {
            load.upgrade_plugin(&mesh, name);
        }
        feed_each_host(&mesh, done + 1);
        if done == 2 {
            ["n1", "n4"].iter().for_each(|host| assert_readers_agree(&mesh, host, &BUILDS));
        }
        assert_no_alert(&mesh);
        if done == 3 && order[0] == "admin" {
            mesh.expect("custos-admin set --dir admin --placement lot", 2, "n4. Upgrade");
            mesh.expect("custos-admin set --dir admin --encryption on", 2, "n4. Upgrade");
        }
    }
    assert_eq!(mesh.report("n1")["placement"], "first-come");
    wait_until("lots begin", || mesh.run("custos-admin set --dir admin --placement lot").status == Some(0));
    load.wait_for_more();
    feed_each_host(&mesh, order.len() + 1);
    HOSTS.iter().for_each(|host| assert_readers_agree(&mesh, host, &BUILDS));

    mesh.expect("custos-admin set --dir admin --encryption on", 0, "none with release 0.1: admin");
    wait_until("all encrypt", || HOSTS.iter().all(|host| mesh.status(host)["epoch"] == 1));
    load.wait_for_more();
    feed_each_host(&mesh, order.len() + 2);
    assert_no_alert(&mesh);
    let lines = load.finish();
    for host in HOSTS {
        for source in ["app", "audit"] {
            wait_until("all is sealed", || mesh.status(host)["sources"][source].as_u64() >= Some(lines as u64));
        }
        wait_until("all is committed", || mesh.status(host)["pending_records"] == 0);
    }
    for host in HOSTS {
        mesh.wait_until_settled(host);
        assert_readers_agree(&mesh, host, &[Build::Current]);
    }
    let told =
        Build::Released.run(&mesh, "custos-reconstruct fetch --dir admin --node n1 --bundle old", 1, "upgrade Custos");
    assert!(!told.text().contains("FINDINGS"), "{}", told.text());
    // The plugins have ended with the load, which is worth an alert by now.
    let is_of_a_plugin =
        |alert: &serde_json::Value| alert["detail"].as_str().unwrap().contains("its plugin is not running");
    assert!(mesh.alerts().iter().all(is_of_a_plugin), "{:?}", mesh.alerts());

    // With the origin gone, the copies that either build has stored must do.
    mesh.stop("n1");
    let written = [numbered(0..lines), load::audit_records(0..lines), numbered(0..order.len() + 3)];
    for host in HOSTS {
        let last_plain = mesh.report(host)["plain_blocks"][0]["last"].take();
        for (source, written) in SOURCES.iter().zip(&written) {
            let fetch = format!("custos-reconstruct fetch --dir admin --node {host} --source {source}");
            assert!(mesh.ok(&fetch).stdout == written.as_bytes(), "{source} of {host}");
            let plain = Build::Released.run(&mesh, &format!("{fetch} --blocks 1-{last_plain}"), 0, "").stdout;
            assert!(!plain.is_empty() && plain.len() < written.len() && written.as_bytes().starts_with(&plain));
        }
    }
    eprintln!("{lines} lines in each of two sources on each of {} hosts", HOSTS.len());
}

#[test]
#[ignore = "needs the released build; `cargo xtask release-check upgrade` runs it"]
fn the_collector_first_and_then_each_host_loses_nothing_and_raises_nothing() {
    upgrade_in_this_order(["admin", "n1", "n2", "n3", "n4"]);
}

#[test]
#[ignore = "needs the released build; `cargo xtask release-check upgrade` runs it"]
fn so_does_the_collector_last() {
    upgrade_in_this_order(["n1", "n2", "n3", "n4", "admin"]);
}

#[test]
#[ignore = "needs the released build; `cargo xtask release-check upgrade` runs it"]
fn either_build_finds_tampering_in_the_other_and_each_verifies_the_others_evidence() {
    let mut mesh = released_fleet();
    HOSTS.iter().for_each(|host| mesh.stop(host));
    for (host, build) in [("n1", Build::Released), ("n2", Build::Current)] {
        build.start(&mut mesh, host);
        mesh.feed(host, "fed", b"login mallory\nsudo by mallory\n", "");
        mesh.stop(host);
        rewrite(&mesh.path(host), "log", host, |log| {
            let has_trace = |body: &[u8]| body.windows(7).any(|word| word == b"mallory");
            log.iter_mut().find(|block| has_trace(&block.body)).unwrap().change_records(|records| records.truncate(1));
        });
    }
    HOSTS.iter().zip(BUILDS.iter().cycle()).for_each(|(host, build)| build.start(&mut mesh, host));
    let findings = |mesh: &Mesh| ["n1", "n2"].map(|host| mesh.wait_for_alert("tampered", host)["id"].take());
    let ids = findings(&mesh);
    for collector in BUILDS {
        mesh.stop("admin");
        collector.start(&mut mesh, "admin");
        assert_eq!(findings(&mesh), ids);
        for (host, exporter) in ["n1", "n2"].into_iter().flat_map(|host| BUILDS.map(|exporter| (host, exporter))) {
            let _ = fs::remove_file(mesh.path("evidence"));
            exporter.run(
                &mesh,
                &format!("custos-reconstruct evidence --dir admin --node {host} --output evidence"),
                1,
                "",
            );
            for verifier in BUILDS {
                verifier.run(&mesh, &format!("custos-reconstruct verify {FLEET} evidence"), 1, "Finding    tampered");
            }
        }
    }
}

#[test]
#[ignore = "needs the released build; `cargo xtask release-check upgrade` runs it"]
fn a_new_fleet_admits_released_nodes_as_first_come_unless_lots_were_asked_for() {
    let mut mesh = Mesh::enrolled(PARAMETERS, &HOSTS[..2]);
    std::os::unix::fs::symlink(std::env::var_os("CUSTOS_RELEASED_BIN_DIR").unwrap(), mesh.path("released")).unwrap();
    let init = |mesh: &Mesh, host: &str, flags: &str| {
        format!("custos-node init --dir {host} --name {host} --listen {} {FLEET} {flags}", mesh.address(host))
    };
    Build::Released.run(&mesh, &init(&mesh, "n3", ""), 0, "");
    let said = mesh.expect("custos-admin enrol --dir admin n3", 0, "outside the pool: n3").stderr;
    assert!(said.contains("hold no encrypted block: n3"), "{said}");
    mesh.start_all(&HOSTS[..2]);
    mesh.ok("custos-admin delegate --dir admin --names n* --until 1d");
    fs::write(mesh.path("token"), mesh.ok("custos-admin token --dir admin --names n* --hosts 2").stdout).unwrap();
    Build::Released.run(&mesh, &init(&mesh, "n4", "--token token"), 0, "Enrolled n4");
    HOSTS[2..].iter().for_each(|host| Build::Released.start(&mut mesh, host));
    mesh.start_all(HOSTS);
    // The released nodes can hold no encrypted block, so the others have fewer copies than r.
    feed_each_host(&mesh, 0);
    HOSTS.iter().for_each(|host| drop(mesh.wait_until_settled(host)));
    assert_eq!(
        Vec::from_iter(HOSTS.iter().map(|it| mesh.report(it)["placement"].take())),
        ["lot", "lot", "first-come", "first-come"]
    );
    assert_eq!(Vec::from_iter(HOSTS.iter().map(|it| mesh.report(it)["encrypts"].take())), [true, true, false, false]);
    Build::Released.run(&mesh, &format!("custos-reconstruct init --dir old --name old {FLEET}"), 0, "");
    mesh.expect("custos-admin enrol --dir admin old", 0, "old was made by release 0.1, which cannot open");
    mesh.ok("custos-reconstruct fetch --dir old --node n1 --source fed");
    assert_no_alert(&mesh);

    for host in &HOSTS[2..] {
        mesh.stop(host);
        mesh.start(host);
    }
    wait_until("lots begin", || mesh.run("custos-admin set --dir admin --placement lot").status == Some(0));
    feed_each_host(&mesh, 1);
    HOSTS.iter().for_each(|host| drop(mesh.wait_until_settled(host)));
    assert_no_alert(&mesh);
    Build::Released.run(&mesh, &init(&mesh, "n5", "--token token"), 2, "places its blocks by lot");
    mesh.expect("custos-admin enrol --dir admin n5", 2, "places its blocks by lot");
    let second = format!("custos-admin init --dir second --name second {FLEET} --listen {}", mesh.address("n9"));
    Build::Released.run(&mesh, &second, 0, "");
    mesh.expect("custos-admin enrol --dir admin second", 2, "cannot read lots");
    mesh.ok(&second);
    mesh.ok("custos-admin enrol --dir admin second");
}

#[test]
#[ignore = "needs the released build; `cargo xtask release-check upgrade` runs it"]
fn a_new_node_joins_through_a_released_delegate() {
    let mut mesh = released_fleet();
    Build::Released.run(&mesh, "custos-admin delegate --dir admin --names n* --until 1d", 0, "");
    let token = Build::Released.run(&mesh, "custos-admin token --dir admin --names n*", 0, "").stdout;
    fs::write(mesh.path("token"), token).unwrap();
    mesh.init_node("n5 --token token");
    mesh.start_all(&NODES);
    mesh.feed("n5", "fed", b"joined\n", "--wait replicated");
    mesh.wait_until_settled("n5");
    assert_no_alert(&mesh);
}

#[test]
#[ignore = "needs the released build; `cargo xtask release-check upgrade` runs it"]
fn the_released_verifier_takes_what_an_encrypted_fleet_gives_and_refuses_new_evidence_by_its_version() {
    let mesh = crate::fleet::encryption::with_spoiled_blocks();
    std::os::unix::fs::symlink(std::env::var_os("CUSTOS_RELEASED_BIN_DIR").unwrap(), mesh.path("released")).unwrap();
    mesh.feed("n2", "app", numbered(0..3).as_bytes(), "--wait replicated");
    assert_readers_agree(&mesh, "n2", &[Build::Current]);
    mesh.expect("custos-reconstruct fetch --dir admin --node n1 --bundle case", 1, "FINDINGS");
    Build::Released.run(&mesh, &format!("custos-reconstruct verify {FLEET} case"), 2, "format version 2");
}
