//! The documented commands, from `init` to `verify`.

mod move_key;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Stdio;

use crate::support::harness::{Killed, Mesh, NODES, QUICK, audit_log, files_under, wait_until};

/// Runs the manual's transcript, with each of `logs` as a source, and rebuilds them with the origin and r - 1 of the
/// holders dead.
fn run_transcript(logs: &[(String, Vec<u8>)]) {
    let mut mesh = Mesh::empty();
    let parameters = "--period 1s --fanout 2 --timeout 500ms --replicas 2";
    mesh.ok(&format!("custos-admin init --dir admin --listen {} {parameters}", mesh.address("admin")));
    for (index, dir) in NODES.iter().enumerate() {
        let (name, address) = (format!("web-{}", index + 1), mesh.address(dir));
        mesh.ok(&format!("custos-node init --dir {dir} --name {name} --listen {address} --fleet admin/fleet.toml"));
    }
    mesh.ok(&format!("custos-admin enrol --dir admin {}", NODES.map(|dir| format!("{dir}/enrol.json")).join(" ")));
    ["admin"].iter().chain(&NODES).for_each(|dir| mesh.start(dir));

    let more = b"one more line\n";
    for (source, log) in logs {
        mesh.feed("n1", source, log, "");
    }
    mesh.feed("n1", &logs[0].0, more, "--wait replicated");
    let status = mesh.status("n1");
    let lines = logs.iter().map(|(_, log)| log.split_inclusive(|byte| *byte == b'\n').count()).sum::<usize>();
    assert_eq!((&status["records"], &status["unreplicated_blocks"]), (&(lines + 1).into(), &0.into()));
    assert!(status["blocks"].as_u64() >= Some(3) && status["bytes_sent"].as_u64() > Some(0), "{status}");

    let has_heard = || {
        let report = mesh.report("web-1");
        report["blocks"] == status["blocks"]
            && report["ranges"].as_array().unwrap().iter().all(|range| range["state"] == "replicated")
    };
    wait_until("the report shows every block replicated", has_heard);
    assert!(mesh.run("custos-admin report --dir admin").text().contains("VERIFIED AND HELD BY"));
    assert_eq!(mesh.lasting_alerts(), [""; 0]);

    let report = mesh.report("web-1");
    let holds_block_2 = report["ranges"].as_array().unwrap().iter().find(|range| range["last"].as_u64() >= Some(2));
    let holder = holds_block_2.unwrap()["holders"][0].as_str().unwrap().replace("web-", "n");
    for dead in ["n1", &holder] {
        mesh.kill(dead);
        fs::remove_dir_all(mesh.path(dead)).unwrap();
    }
    for (index, (source, log)) in logs.iter().enumerate() {
        mesh.ok(&format!(
            "custos-reconstruct fetch --dir admin --node web-1 --source {source} --output out.log --bundle case.custos"
        ));
        let expected = [log.as_slice(), if index == 0 { more } else { b"" }].concat();
        assert!(fs::read(mesh.path("out.log")).unwrap() == expected, "{source} came back changed");
    }
    let verdict = mesh.expect("custos-reconstruct verify --fleet admin/fleet.toml case.custos", 0, "VERIFIED:").text();
    assert!(verdict.contains("is unknown") && verdict.contains("software"), "{verdict}");
}

#[test]
fn the_transcript_brings_back_a_real_audit_log() {
    run_transcript(&[("audit".into(), audit_log())]);
}

#[test]
#[ignore = "needs CUSTOS_PUBLIC_DATA; .ci/run runs it"]
fn public_go_libaudit_files_come_back() {
    let data =
        PathBuf::from(std::env::var_os("CUSTOS_PUBLIC_DATA").unwrap_or_else(|| panic!("set CUSTOS_PUBLIC_DATA")));
    let files = files_under(&data.join("go-libaudit")).into_iter().enumerate();
    let logs: Vec<_> = files.map(|(index, path)| (format!("file-{index}"), fs::read(path).unwrap())).collect();
    assert!(logs.len() > 10, "only {} files", logs.len());
    run_transcript(&logs);
}

#[test]
fn any_bytes_come_back_exactly() {
    let mut mesh = Mesh::running(QUICK, &NODES[..3]);
    let mut noise = vec![0; 3 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let logs = [
        ("crlf", b"\xef\xbb\xbfone\r\ntwo\r\nno final newline".to_vec()),
        ("binary", b"\0\0\n\xff\xfe\x80\n\x1d\x1b[2J\n".to_vec()),
        ("repeats", [b"same\n".repeat(1000), vec![b'\n'; 300_000]].concat()),
        ("noise", noise),
        ("long", vec![b'x'; 100_000_000]),
        ("empty", Vec::new()),
    ];
    for (source, log) in &logs {
        mesh.feed("n1", source, log, "--wait replicated");
    }
    assert_eq!(mesh.status("n1")["sources"]["long"], 96);
    mesh.kill("n1");
    for (source, log) in &logs {
        assert!(mesh.fetch("n1", source, 0).stdout == *log, "{source} came back changed");
    }
    mesh.expect(
        "custos-reconstruct fetch --dir admin --node n1 --source lnog --output typo.log",
        2,
        "it has binary, crlf, long",
    );
    assert!(!mesh.path("typo.log").exists());
}

#[test]
fn a_pipe_is_committed_as_it_flows_and_a_stop_says_how_far_it_got() {
    let mut mesh = Mesh::enrolled(QUICK, &["n1"]);
    mesh.start("n1");
    let said = File::create(mesh.path("feed.txt")).unwrap();
    let mut feed = Killed(
        mesh.command("custos-node feed --dir n1 --source app").stdin(Stdio::piped()).stderr(said).spawn().unwrap(),
    );
    for (count, text) in [(1, "a line\n"), (2, "no newline yet")] {
        feed.0.stdin.as_ref().unwrap().write_all(text.as_bytes()).unwrap();
        wait_until("the line is committed unasked", || mesh.status("n1")["records"] == count);
    }
    mesh.stop("n1");
    assert_eq!(feed.0.wait().unwrap().code(), Some(2));
    assert!(
        ["7", "21"].iter().any(|bytes| mesh
            .said("feed")
            .contains(&format!("the first {bytes} bytes of standard input are committed"))),
        "{}",
        mesh.said("feed")
    );
}

#[test]
fn a_live_node_closes_its_bundle_and_any_change_to_that_fails() {
    let mesh = Mesh::running(QUICK, &NODES[..3]);
    mesh.feed("n1", "audit", b"first\nsecond\n", "--wait replicated");
    mesh.ok("custos-reconstruct fetch --dir admin --node N1 --bundle case.custos");
    let verify = "custos-reconstruct verify --fleet admin/fleet.toml case.custos";
    mesh.expect(verify, 0, "that block 2 was its latest");

    mesh.ok("custos-admin init --dir other --listen 127.0.0.1:1");
    mesh.expect("custos-reconstruct verify --fleet other/fleet.toml case.custos", 1, "another fleet");
    let bundle = fs::read(mesh.path("case.custos")).unwrap();
    let mut flipped = bundle.clone();
    flipped[bundle.len() / 2] ^= 1;
    for changed in [flipped, bundle[..bundle.len() - 1].to_vec(), [bundle.as_slice(), b"\n"].concat(), Vec::new()] {
        fs::write(mesh.path("case.custos"), changed).unwrap();
        mesh.expect(verify, 1, "FAILED");
    }
}

#[test]
fn a_log_with_no_block_never_verifies() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..2]);
    mesh.expect("custos-reconstruct fetch --dir admin --node n1 --bundle case.custos", 2, "no node answered");
    mesh.start_all(&["n2"]);
    mesh.expect("custos-reconstruct fetch --dir admin --node n1 --bundle case.custos", 1, "EMPTY");
    mesh.expect("custos-reconstruct verify --fleet admin/fleet.toml case.custos", 1, "EMPTY");
}

#[test]
fn secrets_and_logs_are_for_their_owner_only() {
    let mesh = Mesh::running(QUICK, &NODES[..2]);
    mesh.feed("n1", "audit", b"secret\n", "--wait replicated");
    mesh.ok("custos-reconstruct fetch --dir admin --node n1 --source audit --output out.log --bundle case.custos");
    let folders = ["admin", "n1", "n2"].map(|dir| mesh.path(dir));
    let inside = folders.iter().flat_map(|dir| files_under(dir));
    let is_public = |path: &PathBuf| path.ends_with("fleet.toml") || path.ends_with("enrol.json");
    let private: Vec<_> = inside
        .chain(folders.clone())
        .chain(["out.log", "case.custos"].map(|file| mesh.path(file)))
        .filter(|path| !is_public(path))
        .collect();
    assert!(private.len() > 25);
    // The collector may replace a file between the listing and the look.
    for (path, metadata) in private.iter().filter_map(|path| Some((path, path.metadata().ok()?))) {
        assert_eq!(metadata.permissions().mode() & 0o077, 0, "{}", path.display());
    }
}
