//! The deadline and vital signs, in running fleets.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::json;

use crate::fleet::retention::noise;
use crate::support::harness::{Killed, Mesh, NODES, audit_log, json_lines, wait_until};

/// No round comes during a test, so whatever a peer holds, it was invited for.
pub(crate) const NO_ROUNDS: &str = "--period 24h --fanout 1 --timeout 30s";
pub(crate) const AUDITD: &str = "[sources.audit]\nkind = 'auditd'\n";

/// An event as the kernel writes it when `login`'s process `id` starts a program as `user`.
pub(crate) fn exec_event(serial: usize, id: usize, user: u32, program: &str) -> String {
    let stamp = format!("msg=audit(1798194300.000:{serial}):");
    format!(
        "type=SYSCALL {stamp} arch=c000003e syscall=59 success=yes exit=0 a0=55d0 a1=55d1 a2=55d2 a3=8 items=2 ppid=900 \
         pid={id} auid=1000 uid={user} gid=1000 euid={user} suid={user} fsuid={user} egid=1000 sgid=1000 fsgid=1000 \
         tty=pts0 ses=3 comm=\"sh\" exe=\"{program}\" key=(null)\n\
         type=EXECVE {stamp} argc=1 a0=\"{program}\"\ntype=EOE {stamp} \n"
    )
}

impl Mesh {
    /// The real plugin for n1, with this process as its auditd.
    pub(crate) fn start_plugin(&self) -> Killed {
        Killed(self.command("custos-node audit-plugin --dir n1").stdin(Stdio::piped()).spawn().unwrap())
    }

    /// The first round falls anywhere in the period, and the start block is handed over by invitation.
    fn start_unaudited(nodes: &[&str], replicas: u32, settings: &str) -> Self {
        let mut mesh = Self::enrolled(&format!("{NO_ROUNDS} --replicas {replicas}"), nodes);
        mesh.configure(settings);
        mesh.start_all(&nodes[1..]);
        mesh.start_all(&nodes[..1]);
        mesh
    }

    fn events(&self, kind: &str) -> Vec<serde_json::Value> {
        let events = json_lines(&self.run("custos-reconstruct fetch --dir admin --node n1 --source custos").stdout);
        events.into_iter().filter(|event| event["event"] == kind).collect()
    }
}

#[test]
fn an_escalation_reaches_peers_with_what_led_to_it_and_no_round_is_needed() {
    let mut mesh = Mesh::start_unaudited(&NODES[..3], 2, AUDITD);
    let mut plugin = mesh.start_plugin();
    let mut auditd = plugin.0.stdin.take().unwrap();
    let before = String::from_iter((1..=100).map(|serial| exec_event(serial, 1234, 1000, "/usr/bin/wget")));
    auditd.write_all(before.as_bytes()).unwrap();
    mesh.wait_for_records("audit", 300);
    assert_eq!(mesh.status("n1")["urgent_delays"]["enclave"]["count"], 0);

    let escalation = exec_event(101, 1234, 0, "/tmp/drakon");
    auditd.write_all(escalation.as_bytes()).unwrap();
    wait_until("it has both copies", || mesh.status("n1")["urgent_delays"]["replicated"]["count"] == 1);
    let status = mesh.status("n1");
    for stage in ["enclave", "commit", "first_receipt", "replicated"] {
        assert_eq!([&status["delays"][stage]["count"], &status["urgent_delays"][stage]["count"]], [303, 1], "{stage}");
    }
    assert_eq!(status["vital_signs"]["root-gain"], json!({"records": 1, "put_off": 0}));
    mesh.expect("custos-node status --dir n1", 0, "Vital signs root-gain (1 record)");
    mesh.kill("n1");
    drop(plugin);
    fs::remove_dir_all(mesh.path("n1")).unwrap();
    assert!(mesh.fetch_text("audit") == before + &escalation);
    assert_eq!(
        mesh.events("urgent"),
        [json!({"event": "urgent", "sign": "root-gain", "source": "audit", "record": 301})]
    );
}

#[test]
fn a_flood_of_one_sign_is_paced_and_puts_off_no_other() {
    let mesh = Mesh::start_unaudited(
        &NODES[..2],
        1,
        "deadline = '100us'\n[vital-signs]\npatterns = ['^alarm']\nper-second = 1",
    );
    let mut feed =
        Killed(mesh.command("custos-node feed --dir n1 --source app").stdin(Stdio::piped()).spawn().unwrap());
    let (mut input, began) = (feed.0.stdin.take().unwrap(), std::time::Instant::now());
    let mut alarms = 0;
    wait_until("the rate limit is reached", || {
        input.write_all(&[&b"alarm\n"[..], &[b'x'; 70_000], b"\n"].concat().repeat(20)).unwrap();
        alarms += 20;
        mesh.status("n1")["vital_signs"]["pattern"]["put_off"].as_u64() > Some(20)
    });
    input.write_all(&audit_log()).unwrap();
    drop(input);
    assert!(feed.0.wait().unwrap().success());
    wait_until("the last of them is replicated", || {
        let status = mesh.status("n1");
        status["urgent_delays"]["replicated"]["count"].as_u64() >= Some(alarms + 12)
    });
    assert_eq!(mesh.status("n1")["vital_signs"]["root-gain"], json!({"records": 2, "put_off": 0}));
    let paced = mesh.events("urgent").iter().filter(|event| event["sign"] == "pattern").count() as u64;
    assert!((8..=10 + began.elapsed().as_secs()).contains(&paced), "{paced} of {alarms}");
    // The short deadline has cut each batch into slices.
    assert!(mesh.fetch("n1", "app", 0).stdout.ends_with(&audit_log()));
}

/// While a file called `failing` exists, no large block can be read.
const FAILING_READS: &str = r#"
    #define _GNU_SOURCE
    #include <errno.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    ssize_t pread64(int file, void *bytes, size_t size, off64_t offset) {
        ssize_t got = syscall(SYS_pread64, file, bytes, size, offset);
        if (got < 100000 || access("failing", F_OK)) return got;
        errno = EIO;
        return -1;
    }"#;

#[test]
fn signs_are_committed_while_the_index_hangs_and_each_goes_before_the_backlog_when_it_opens() {
    let mut mesh = Mesh::start_unaudited(&NODES[..2], 1, "[vital-signs]\npatterns = ['^alarm']");
    mesh.kill("n1");
    mesh.signal("n2", Signal::STOP);
    // The database waits for whoever opens the other end of this pipe.
    let (settings, pipe) = (mesh.path("n1/index/conf"), mesh.path("pipe"));
    fs::remove_file(&settings).unwrap();
    assert!(Command::new("mkfifo").arg(&settings).status().unwrap().success());
    mesh.spawn("n1", Some(FAILING_READS));
    mesh.wait_for_answer("n1");
    let backlog = noise(600_000);
    // One sign takes all of its places, which leaves those of another free.
    let modules = [("kernel", &b"x: loading out-of-tree module taints kernel.\n"[..]); 8];
    let inputs = [("backlog", &backlog[..])].into_iter().chain(modules).chain([("app", &b"alarm\n"[..]); 3]);
    for (source, input) in inputs {
        fs::write(mesh.path("input"), input).unwrap();
        mesh.expect(&format!("custos-node feed --dir n1 --source {source} input"), 0, "");
    }
    let status = mesh.status("n1");
    assert_eq!(status["opening_index"], true);
    assert_eq!(["commit", "first_receipt"].map(|stage| status["urgent_delays"][stage]["count"].clone()), [11, 0]);

    fs::rename(&settings, &pipe).unwrap();
    let _other_end = fs::File::options().read(true).write(true).open(&pipe).unwrap();
    wait_until("the index is open", || mesh.status("n1")["opening_index"] == false);
    fs::write(mesh.path("failing"), "").unwrap();
    mesh.signal("n2", Signal::CONT);
    wait_until("each has a copy", || mesh.status("n1")["urgent_delays"]["first_receipt"]["count"] == 11);
    mesh.kill("n1");
    assert_eq!(mesh.fetch("n1", "app", 1).stdout, b"alarm\n".repeat(3));
}

#[test]
fn records_reach_the_enclave_while_the_disk_and_every_peer_hang() {
    let mut mesh = Mesh::enrolled(NO_ROUNDS, &NODES[..2]);
    mesh.configure(AUDITD);
    mesh.start_all(&NODES[1..2]);
    mesh.spawn("n1", Some(crate::ingest::sources::STUCK_STATE));
    mesh.wait_for_daemon("n1");
    let mut plugin = mesh.start_plugin();
    let mut send =
        |serial| plugin.0.stdin.as_mut().unwrap().write_all(exec_event(serial, serial, 0, "/x").as_bytes()).unwrap();
    send(1);
    mesh.wait_for_records("audit", 3);
    mesh.signal("n2", Signal::STOP);
    fs::write(mesh.path("stuck"), "").unwrap();
    send(2);
    wait_until("the commit hangs", || !mesh.status("n1")["commit_error"].is_null());
    (3..=1000).for_each(send);
    wait_until("all are hashed", || mesh.status("n1")["delays"]["enclave"]["count"] == 3000);
    assert_eq!(mesh.status("n1")["delays"]["commit"]["count"], 3);
}

#[test]
fn a_reload_applies_the_settings_and_a_missing_helper_is_explained() {
    let mut mesh = Mesh::enrolled(NO_ROUNDS, &NODES[..1]);
    mesh.start("n1");
    assert_eq!([&mesh.status("n1")["deadline_us"], &mesh.status("n1")["adaptive"]], [&json!(1000), &json!(null)]);
    mesh.configure("deadline = '0ms'");
    mesh.expect("custos-node reload --dir n1", 2, "from 100us to 1s");
    mesh.configure("deadline = '5ms'\n[vital-signs]\nsigns = []\n[adaptive]\nenabled = true\nrun-dir = 'DIR/none'");
    mesh.expect("custos-node check --dir n1", 0, "needs its helper");
    mesh.ok("custos-node reload --dir n1");
    wait_until("it has looked for the helper", || !mesh.status("n1")["adaptive"]["error"].is_null());
    for words in ["Deadline    5 ms", "Vital signs off", "systemctl enable --now custos-adaptive"] {
        mesh.expect("custos-node status --dir n1", 0, words);
    }
}

#[test]
fn a_syslog_daemon_s_file_is_compared_by_program_and_text() {
    let mesh = Mesh::running(NO_ROUNDS, &NODES[..1]);
    let texts = ["old", "Accepted password", "same", "same", "same", "Disconnected from 10.0.0.1", "last"];
    let sealed =
        texts.iter().enumerate().map(|(at, text)| format!("<38>2026-01-02T10:00:0{at}.5Z vm sshd[7]: {text}\n"));
    mesh.feed(
        "n1",
        "vm",
        (String::from_iter(sealed) + "<22>2026-01-02T10:00:09Z vm postfix[8]: mail\n").as_bytes(),
        "",
    );
    mesh.ok("custos-reconstruct fetch --dir admin --node n1 --bundle case");
    let found = [
        "logind[5]: New seat",
        "sshd[7]: same",
        "sshd[7]: message repeated 2 times: [ same]",
        "sshd: Disconnected from 10.0.0.9",
        "sshd: last",
    ];
    mesh.append("auth.log", &String::from_iter(found.map(|line| format!("2026-01-02T11:00:01+01:00 vm {line}\n"))));
    let diff = "custos-reconstruct diff --fleet admin/fleet.toml case --source vm auth.log";
    let ran = mesh.expect(&format!("{diff} --syslog=auth,authpriv --json"), 1, "the lines of logind (1)");
    let kinds = json_lines(&ran.stdout).into_iter().map(|it| json!([it["kind"], it["record"]]));
    assert_eq!(json!(Vec::from_iter(kinds)), json!([["rotated-away", 1], ["deleted", 2], ["edited", 6]]));
    mesh.expect(&format!("{diff} --syslog=kern"), 2, "no message of those facilities");
}
