//! Configured sources in a running node.

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpStream;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;

use crate::support::harness::{Killed, Mesh, NODES, QUICK, audit_log, wait_for, wait_until};

pub(crate) const APP: &str = "[sources.app]\nkind = 'file'\npaths = ['DIR/app.log']\n";

/// While a file called `stuck` exists, a commit syncs its body and never gets to the state.
pub(crate) const STUCK_STATE: &str = r#"
    #define _GNU_SOURCE
    #include <errno.h>
    #include <string.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    ssize_t pwrite64(int file, const void *bytes, size_t size, off64_t offset) {
        if (size < 12 || memcmp(bytes, "custos-state", 12) || access("stuck", F_OK))
            return syscall(SYS_pwrite64, file, bytes, size, offset);
        errno = EIO;
        return -1;
    }"#;

impl Mesh {
    /// Gives n1 these sources. `DIR` stands for the mesh's folder, and `SYSLOG` for a free address.
    pub(crate) fn configure(&self, sources: &str) {
        let sources = sources.replace("DIR", self.path("").to_str().unwrap()).replace("SYSLOG", &self.address("n9"));
        fs::write(self.path("n1/config.toml"), format!("version = 1\nlisten = '{}'\n{sources}", self.address("n1")))
            .unwrap();
    }

    pub(crate) fn append(&self, file: &str, text: &str) {
        File::options().create(true).append(true).open(self.path(file)).unwrap().write_all(text.as_bytes()).unwrap();
    }

    #[track_caller]
    pub(crate) fn wait_for_records(&self, source: &str, count: usize) {
        wait_until(&format!("{source} has {count} records"), || {
            self.status("n1")["sources"][source].as_u64() >= Some(count as u64)
        });
    }

    pub(crate) fn fetch_text(&self, source: &str) -> String {
        String::from_utf8(self.fetch("n1", source, 0).stdout).unwrap()
    }
}

pub(crate) fn numbered(lines: std::ops::Range<usize>) -> String {
    lines.map(|number| format!("line {number}\n")).collect()
}

#[test]
fn kills_at_any_moment_neither_lose_nor_repeat_a_line() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..1]);
    mesh.configure(APP);
    mesh.spawn("n1", Some(STUCK_STATE));
    mesh.append("app.log", &numbered(0..10));
    mesh.wait_for_daemon("n1");
    mesh.wait_for_records("app", 10);
    // The worst moment first: the body is on disk, and its position is not.
    mesh.append("stuck", "");
    mesh.append("app.log", &numbered(10..20));
    wait_until("the commit is stuck", || mesh.status("n1")["commit_error"].is_string());
    mesh.kill("n1");

    let (mut random, mut written) = (fastrand::Rng::with_seed(4), 20);
    for round in 0..12 {
        mesh.start("n1");
        for _ in 0..random.u8(1..40) {
            mesh.append("app.log", &numbered(written..written + 3000));
            written += 3000;
            std::thread::sleep(Duration::from_millis(random.u64(..30)));
        }
        fs::rename(mesh.path("app.log"), mesh.path(format!("app.log-202612{round:02}"))).unwrap();
        mesh.kill("n1");
    }
    mesh.start_all(&NODES[..1]);
    mesh.wait_for_records("app", written);
    assert!(mesh.fetch_text("app") == numbered(0..written));
}

#[test]
fn a_reload_changes_what_is_read_loses_nothing_and_leaves_a_trace() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    mesh.configure("[sources.syslog]\nkind = 'syslog'\ntcp = 'SYSLOG'\n");
    mesh.start_all(&NODES[..3]);
    let mut sender = TcpStream::connect(mesh.address("n9")).unwrap();

    mesh.configure("[sources.app]\nkind = 'files'\n");
    mesh.expect("custos-node check --dir n1", 2, "write auditd, capture, file, gateway, journald, syslog or vm");
    mesh.expect("custos-node reload --dir n1", 2, "the node goes on as it was");
    mesh.expect("custos-node status --dir n1", 0, "The last reload was refused");

    mesh.append("app.log", "one\n");
    let renamed = "[sources.remote]\nkind = 'syslog'\ntcp = 'SYSLOG'\nudp = 'SYSLOG'\n";
    mesh.configure(&format!("{APP}{renamed}"));
    mesh.expect("custos-node check --dir n1", 0, "the node is listening");
    // Half a message waits only some seconds for its end, so little may lie between the two.
    sender.write_all(b"<13>before\n<13>acr").unwrap();
    mesh.wait_for_records("syslog", 1);
    mesh.signal("n1", Signal::HUP);
    mesh.wait_for_records("app", 1);
    sender.write_all(b"oss\n").unwrap();

    mesh.configure(renamed);
    mesh.ok("custos-node reload --dir n1");
    mesh.append("app.log", "while it was off\n");
    mesh.configure(&format!("{APP}{renamed}[sources.quiet]\nkind = 'file'\npaths = ['DIR/none']"));
    mesh.ok("custos-node reload --dir n1");
    mesh.wait_for_records("app", 2);
    mesh.expect("custos-node status --dir n1", 0, "Trouble: no file matches");
    mesh.allow_a_long_handover();
    mesh.append("app.log", "just before the stop\n");
    sender.write_all(b"<13>just before the stop").unwrap();
    mesh.stop("n1");

    assert_eq!(mesh.fetch_text("app"), "one\nwhile it was off\njust before the stop\n");
    assert_eq!(mesh.fetch_text("remote"), "<13>across\n<13>just before the stop\n");
    assert_eq!(mesh.fetch_text("quiet"), "");
    assert!(mesh.fetch_text("custos").contains(r#"{"event":"source","inputs":[],"source":"app"}"#));
    assert_eq!(mesh.lasting_alerts(), [""; 0]);
}

#[test]
fn a_source_that_cannot_be_opened_holds_up_no_other_and_recovers_by_itself() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..1]);
    mesh.configure(&format!("{APP}[sources.syslog]\nkind = 'syslog'\ntcp = 'SYSLOG'\n[sources.keys]\nkind = 'file'\npaths = ['DIR/n1/state/*.key']"));
    let squatter = std::net::TcpListener::bind(mesh.address("n9")).unwrap();
    mesh.expect("custos-node check --dir n1", 1, "one of the node's own files");
    mesh.append("app.log", "one\n");
    mesh.start("n1");
    mesh.wait_for_records("app", 1);
    mesh.expect("custos-node status --dir n1", 0, "stop what is using it");
    drop(squatter);
    // A connection would not tell: a process that another test is starting holds the squatter open until its exec.
    wait_until("the node listens", || !mesh.status("n1").to_string().contains("stop what is using it"));
    TcpStream::connect(mesh.address("n9")).unwrap().write_all(b"<13>in\n").unwrap();
    mesh.wait_for_records("syslog", 1);
    assert!(mesh.status("n1")["sources"]["keys"].is_null());
}

#[test]
fn a_flood_holds_up_no_other_source_and_is_itself_held_back() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..1]);
    mesh.configure(&format!("{APP}[sources.flood]\nkind = 'syslog'\ntcp = 'SYSLOG'\n"));
    mesh.spawn("n1", Some(STUCK_STATE));
    mesh.append("app.log", "one\n");
    mesh.wait_for_daemon("n1");
    mesh.wait_for_records("app", 1);
    mesh.append("stuck", "");
    let (mut flood, line) = (TcpStream::connect(mesh.address("n9")).unwrap(), format!("<13>{}\n", "x".repeat(995)));
    let flooder = std::thread::spawn(move || (0..60_000).for_each(|_| flood.write_all(line.as_bytes()).unwrap()));
    let pending = || mesh.status("n1")["pending_records"].as_u64().unwrap();
    wait_until("the flood has filled two blocks", || {
        pending() > 8000 || mesh.status("n1")["commit_error"].is_string() && pending() > 4000
    });

    // The flood can fill no more than two blocks and their margins.
    mesh.append("app.log", &"\n".repeat(20_000));
    wait_until("the other source gets in", || pending() > 24_000);
    assert!(!flooder.is_finished());
    fs::remove_file(mesh.path("stuck")).unwrap();
    flooder.join().unwrap();
    mesh.wait_for_records("flood", 60_000);
    assert!(mesh.peak_memory_mib("n1") < 100);
}

#[test]
fn each_drop_of_the_plugin_is_sealed_with_its_count_and_raises_an_alert() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..3]);
    mesh.configure("[sources.audit]\nkind = 'auditd'\nspool-limit = '1MiB'\n");
    mesh.start_all(&NODES[1..3]);
    let log = audit_log();
    for round in 1..=2 {
        let mut plugin = Killed(
            mesh.command("custos-node audit-plugin --dir n1")
                .stdin(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        );
        let mut input = plugin.0.stdin.take().unwrap();
        input.write_all(&log[..2_000_000]).unwrap();
        // auditd's reload and stop. Neither may cost a record that follows.
        for signal in [Signal::HUP, Signal::TERM] {
            rustix::process::kill_process(rustix::process::Pid::from_child(&plugin.0), signal).unwrap();
        }
        input.write_all(&log[2_000_000..]).unwrap();
        drop(input);
        assert!(wait_for("the plugin ends", || plugin.0.try_wait().unwrap()).success());

        mesh.start("n1");
        let is_open = |alert: &serde_json::Value| alert["kind"] == "records-dropped" && alert["state"] == "open";
        let alert = wait_for("the drop is reported", || mesh.alerts().into_iter().find(is_open));
        mesh.ok(&format!("custos-admin ack --dir admin {}", alert["id"]));
        mesh.expect("custos-node status --dir n1", 0, "Dropped since this start: 1 time");
        let fetched = mesh.fetch("n1", "audit", 1);
        let events = mesh.fetch_text("custos");
        let events = events.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
        let dropped: u64 = events.filter(|it| it["event"] == "dropped").map(|it| it["records"].as_u64().unwrap()).sum();
        assert_eq!(fetched.stdout.iter().filter(|byte| **byte == b'\n').count() as u64 + dropped, round * 13_942);
        assert_eq!(fetched.stderr.matches("Dropped    audit: ").count() as u64, round, "{}", fetched.stderr);
        mesh.stop("n1");
    }
    assert_eq!(mesh.lasting_alerts(), ["records-dropped n1"; 2]);
    mesh.expect("custos-reconstruct fetch --dir admin --node n1 --bundle case", 1, "INCOMPLETE");
    mesh.expect("custos-reconstruct verify --fleet admin/fleet.toml case", 1, "its spool or its disk was full");
}

#[test]
fn what_a_killed_plugin_had_in_memory_is_counted_and_a_new_name_goes_on_in_the_spool() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..1]);
    mesh.configure("[sources.audit]\nkind = 'auditd'\nspool-limit = '1MiB'\n");
    let plugin = |mesh: &Mesh, input: &[u8]| {
        let mut command = mesh.command("custos-node audit-plugin --dir n1");
        let mut plugin = Killed(command.stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
        plugin.0.stdin.as_mut().unwrap().write_all(input).unwrap();
        plugin
    };
    let first = plugin(&mesh, &audit_log());
    let tally = || fs::read(mesh.path("n1/spool/tally")).unwrap_or_default();
    wait_until("the tally has them", || tally().windows(8).any(|word| word == 13_942u64.to_be_bytes()));
    drop(first);

    let mut second = plugin(&mesh, b"one\n");
    mesh.start("n1");
    let accounted = |status: serde_json::Value| {
        Some(status["records"].as_u64()? + status["inputs"][0]["dropped_records"].as_u64()?)
    };
    wait_until("every record is sealed or counted", || accounted(mesh.status("n1")) == Some(13_943));
    mesh.configure("[sources.renamed]\nkind = 'auditd'\n");
    mesh.ok("custos-node reload --dir n1");
    second.0.stdin.as_mut().unwrap().write_all(b"two\n").unwrap();
    mesh.wait_for_records("renamed", 1);
    mesh.start_all(&NODES[..1]);
    assert_eq!(mesh.fetch_text("renamed"), "two\n");
}

#[test]
fn a_sealing_key_from_a_credential_never_touches_the_folder() {
    let mesh = Mesh::enrolled(QUICK, &[]);
    let with = |credentials: &str, line: &str| {
        let output = mesh.command(line).env("CREDENTIALS_DIRECTORY", mesh.path(credentials)).output().unwrap();
        String::from_utf8(output.stderr).unwrap()
    };
    for (dir, key) in [("right", &[7; 32][..]), ("wrong", &[8; 32]), ("short", b"hunter2")] {
        fs::create_dir(mesh.path(dir)).unwrap();
        fs::write(mesh.path(dir).join("custos-sealing-key"), key).unwrap();
    }
    let init = format!("custos-node init --dir n1 --name n1 --listen {} --fleet admin/fleet.toml", mesh.address("n1"));
    assert!(with("short", &init).contains("too short") && with("right", &init).contains("Created"));
    assert!(!mesh.path("n1/state/sealing.key").exists());
    mesh.expect("custos-node run --dir n1", 2, "start the node through systemd");
    assert!(with("wrong", "custos-node run --dir n1").contains("does not open this node's state"));
    let mut run = mesh.command("custos-node run --dir n1");
    let _daemon = Killed(run.env("CREDENTIALS_DIRECTORY", mesh.path("right")).stderr(Stdio::null()).spawn().unwrap());
    wait_until("it runs", || mesh.run("custos-node status --dir n1").status == Some(0));
}
