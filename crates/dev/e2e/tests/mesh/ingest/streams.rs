//! journald, auditd and syslog at their edges.

#[path = "../../../../../sources/tests/sources/journald/files.rs"]
#[allow(dead_code, clippy::expect_used, reason = "the sources' own tests use the rest")]
mod journal_files;

use std::io::Write;
use std::net::TcpStream;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::support::harness::{Killed, Mesh, NODES, QUICK, json_lines, wait_until};

impl Mesh {
    fn wait_for_drops(&self, count: u64) {
        wait_until(&format!("there are {count} drops"), || {
            self.status("n1")["inputs"][0]["drops"].as_u64() >= Some(count)
        });
    }

    /// The cause and the count of each drop that n1 has sealed.
    fn sealed_drops(&self) -> Vec<String> {
        let events = json_lines(self.fetch_text("custos").as_bytes());
        let describe = |event: &Value| format!("{} {}", event["cause"].as_str().unwrap(), event["records"]);
        events.iter().filter(|event| event["event"] == "dropped").map(describe).collect()
    }
}

fn give(plugin: &mut Killed, node: &str, seconds: u64, serials: &[u32]) {
    for serial in serials {
        let record = format!("{node}type=SYSCALL msg=audit({seconds}.000:{serial}): arch=c000003e\n");
        plugin.0.stdin.as_mut().unwrap().write_all(record.as_bytes()).unwrap();
    }
}

#[test]
fn a_false_count_costs_no_byte_and_a_new_host_name_hides_no_gap() {
    let mut mesh = Mesh::enrolled(QUICK, &NODES[..1]);
    mesh.configure("[sources.audit]\nkind = 'auditd'\n[sources.syslog]\nkind = 'syslog'\ntcp = 'SYSLOG'\n");
    mesh.start_all(&NODES[..1]);
    let sent = include_str!("../../../cases/false-count.tcp");
    TcpStream::connect(mesh.address("n9")).unwrap().write_all(sent.as_bytes()).unwrap();
    mesh.wait_for_records("syslog", 5);
    assert_eq!((mesh.fetch_text("syslog").as_str(), &mesh.status("n1")["sources"]["syslog"]), (sent, &5.into()));

    let mut plugin = mesh.start_plugin();
    give(&mut plugin, "", 1, &[1, 2]);
    give(&mut plugin, "node=web-1 ", 1, &[3, 100]);
    mesh.wait_for_drops(1);
    kill_process(Pid::from_child(&plugin.0), Signal::HUP).unwrap();
    give(&mut plugin, "node=web-1.example ", 1, &[111]);
    give(&mut plugin, "node=db-1 ", 1, &[7000, 7001]);
    mesh.wait_for_drops(2);
    mesh.stop("n1");
    mesh.start("n1");
    assert_eq!(mesh.sealed_drops(), ["serial-gap 96", "serial-gap 10"]);
}

mod system_tools {
    use std::fs;

    use super::journal_files::{Boot, archive, messages, write};
    use super::*;

    const FULL: &str = "MESSAGE=queue to plugins is full - dropping event\nSYSLOG_IDENTIFIER=auditd\n_COMM=auditd";

    #[test]
    #[ignore = "needs journalctl and systemd-journal-remote"]
    fn the_journal_comes_back_whole_whatever_the_clocks() {
        let mut mesh = Mesh::enrolled(QUICK, &NODES[..1]);
        mesh.configure("[sources.journal]\nkind = 'journald'\ndirectory = 'DIR/journal'\n");
        let (system, mut here) = (mesh.path("journal/system.journal"), Boot::new(1, 0));
        write(&system, &here.says("a b"));
        mesh.start_all(&NODES[..1]);
        mesh.wait_for_records("journal", 2);
        write(&mesh.path("journal/remote-ahead.journal"), &Boot::new(2, 30).says("c"));
        mesh.wait_for_records("journal", 3);
        write(&mesh.path("journal/remote-late.journal"), &Boot::new(3, -5).says("d"));
        mesh.wait_for_records("journal", 4);
        write(&system, &here.says("e f g"));
        mesh.wait_for_records("journal", 7);
        mesh.kill("n1");
        archive(&system);
        write(&system, &Boot::new(4, -3600).says("h i j"));
        mesh.start("n1");
        mesh.wait_for_records("journal", 10);
        assert_eq!(messages(&mesh.fetch_text("journal")), "a b c d e f g h i j");
    }

    /// Starts n1 with a `journalctl` that takes the folder `journal` for this host's.
    fn start_with_own_journal(mesh: &Mesh) -> Killed {
        let path = std::env::var("PATH").unwrap();
        let folder = mesh.path("journal");
        let script = format!("#!/bin/sh\nPATH='{path}' exec journalctl --merge --directory {folder:?} \"$@\"\n");
        crate::support::inherited::write_program(&mesh.path("journalctl"), &script);
        let mut command = mesh.command("custos-node run --dir n1");
        let node = Killed(command.env("PATH", mesh.path("")).stderr(Stdio::null()).spawn().unwrap());
        wait_until("n1 answers", || mesh.run("custos-node status --dir n1").status != Some(2));
        node
    }

    #[test]
    #[ignore = "needs journalctl and systemd-journal-remote"]
    fn each_overflow_in_the_journal_is_one_drop_and_no_user_can_forge_one() {
        let mut mesh = Mesh::enrolled(QUICK, &NODES[..1]);
        mesh.configure("[sources.audit]\nkind = 'auditd'\n");
        let system = mesh.path("journal/system.journal");
        let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap().trim().replace('-', "");
        let mut boot = Boot::new(u128::from_str_radix(&id, 16).unwrap(), 0);
        // Each is a minute after the last by the boot's own clock, and so is another overflow if it is one at all.
        let mut log = |sender: &str, seconds_ago: u64| {
            boot.uptime += 60_000_000;
            boot.began = custos_host::now().0 - boot.uptime - seconds_ago * 1_000_000;
            write(&system, &(0..5).map(|_| boot.entry(&format!("{FULL}\n_PID=600\n{sender}"))).collect::<String>());
        };
        let auditd = "_UID=0\n_SYSTEMD_UNIT=auditd.service";
        log(auditd, 3600);
        let node = start_with_own_journal(&mesh);
        let mut plugin = mesh.start_plugin();
        let seconds = || custos_host::now().0 / 1_000_000;
        give(&mut plugin, "", seconds(), &[1, 2]);
        mesh.wait_for_records("audit", 2);
        log("_UID=1000\n_EXE=/usr/sbin/auditd\n_SYSTEMD_UNIT=user@1000.service\n_SYSTEMD_USER_UNIT=auditd.service", 0);
        log("_UID=0\n_EXE=/usr/bin/sudo\n_SYSTEMD_UNIT=session-1.scope", 0);
        log(auditd, 0);
        mesh.wait_for_drops(1);
        // The events at the end of that overflow show only now.
        give(&mut plugin, "", seconds(), &[20]);
        mesh.wait_for_records("audit", 3);

        // Notices are dealt with in order, so this one shows that the first has not been raised again.
        drop(node);
        log("_UID=0\n_EXE=/usr/sbin/auditd", 0);
        let node = start_with_own_journal(&mesh);
        mesh.wait_for_drops(1);
        give(&mut plugin, "", seconds(), &[21]);
        mesh.wait_for_records("audit", 4);
        drop(node);
        mesh.start_all(&NODES[..1]);
        assert_eq!(mesh.sealed_drops(), ["queue-overflow null"; 2]);
    }
}
