//! The shipped invariants, on each way to write what breaks one and on its harmless twin.

use std::collections::BTreeSet;

use serde_json::json;

use super::{bundled, case};
use crate::investigation::case::FLEET;
use crate::support::harness::{Mesh, json_lines};

const WORKING_DIRECTORY: &str = "ffffff9c";
const DELETED: &str = "a login user deleted or replaced a log";
const ROOT: &str = "a login user gained root outside sudo and su";

fn bundled_texts(logs: &[(&str, String)]) -> Mesh {
    bundled(&Vec::from_iter(logs.iter().map(|(source, log)| (*source, log.as_bytes()))))
}

/// `SOURCE:RECORD` of each row that the invariant lists.
fn listed(mesh: &Mesh, invariant: &str) -> BTreeSet<String> {
    let rows = json_lines(&mesh.expect(&format!("custos-reconstruct check {FLEET} --json case.custos"), 1, "").stdout);
    let rows = rows.iter().filter(|row| row["check"] == invariant);
    rows.map(|row| format!("{}:{}", row["source"].as_str().unwrap(), row["record"])).collect()
}

fn set<const N: usize>(places: [&str; N]) -> BTreeSet<String> {
    places.map(Into::into).into()
}

fn hex(text: &str) -> String {
    text.bytes().map(|byte| format!("{byte:02X}")).collect()
}

/// A call by a login user. Each item is `NAMETYPE NAME INODE`, and a folder's inode is below 100.
fn event(serial: u32, call: &str, cwd: &str, command: &str, items: &[&str]) -> String {
    let record = |kind: &str, body: String| format!("type={kind} msg=audit(1798500000.100:{serial}): {body}\n");
    let mut log = record("SYSCALL", format!("arch=c000003e {call} success=yes auid=1000 euid=1000 exe=\"/usr/bin/x\""));
    log += &record("CWD", format!("cwd={}", hex(cwd)));
    for item in items {
        let [nametype, name, inode] = Vec::from_iter(item.split(' ')).try_into().unwrap();
        let mode = if inode.len() < 3 { "040755" } else { "0100640" };
        log += &record("PATH", format!("name=\"{name}\" inode={inode} dev=fe:01 mode={mode} nametype={nametype}"));
    }
    log + &record("PROCTITLE", format!("proctitle={}", hex(&command.replace(' ', "\0"))))
}

fn unlink(serial: u32, folder: &str, cwd: &str, command: &str, items: [&str; 2]) -> String {
    event(serial, &format!("syscall=263 a0={folder} a1=55d0c0de a2=0"), cwd, command, &items)
}

#[test]
fn a_deleted_log_is_found_by_whatever_way_it_was_named() {
    let from_cwd = |cwd: &str, items| unlink(1, WORKING_DIRECTORY, cwd, "rm", items);
    // As a script would do it, so that the command line tells nothing. Each event takes five lines.
    let tree = |top: &str, cwd: &str| {
        let parent = |inode: u32| format!("PARENT {cwd} {inode}");
        unlink(1, "5", cwd, "python3", [&parent(12), "DELETE a.log 500"])
            + &unlink(2, "4", cwd, "python3", [&parent(11), "DELETE old 12"])
            + &unlink(
                3,
                WORKING_DIRECTORY,
                cwd,
                "python3",
                [&format!("PARENT {top}/ 10"), &format!("DELETE {top}/app 11")],
            )
    };
    let opened = event(1, "syscall=257 a0=ffffff9c", "/root", "python3", &["NORMAL /var/log 10"]);
    let by_descriptor = |serial| unlink(serial, "3", "/root", "python3", ["PARENT /root 10", "DELETE syslog 500"]);
    let moved = ["PARENT /tmp/ 20", "PARENT /var/log 10", "DELETE syslog 500", "CREATE /tmp/x 500"];
    let mesh = bundled_texts(&[
        ("case-relative", String::from_utf8(case("delete-relative.log")).unwrap()),
        ("case-tree", String::from_utf8(case("delete-tree.log")).unwrap()),
        ("dots", from_cwd("/home/a b", ["PARENT ../../var/log/ 10", "DELETE ../../var/log/./syslog 500"])),
        ("slashes", from_cwd("/", ["PARENT //var//log/ 10", "DELETE //var//log/syslog 500"])),
        ("red-hat", from_cwd("/var", ["PARENT log/ 10", "DELETE log/secure 500"]).replace("nametype", "objtype")),
        ("moved", event(1, "syscall=316 a0=ffffff9c a2=ffffff9c", "/var/log", "mv", &moved)),
        ("tree", tree("/var/log", "/root")),
        ("opened", opened.clone() + &by_descriptor(2)),
        ("find", unlink(1, "5", "/root", "find /var/log -name x -delete", ["PARENT /root 10", "DELETE x 500"])),
        ("harmless-dots", from_cwd("/var/log", ["PARENT /var/log/../tmp/ 10", "DELETE /var/log/../tmp/x 500"])),
        ("harmless-name", from_cwd("/var/logs", ["PARENT /var/logs 10", "DELETE syslog 500"])),
        ("harmless-tree", tree("/tmp", "/var/log")),
        ("harmless-find", unlink(1, "5", "/var/log", "find /tmp -name x", ["PARENT /var/log 10", "DELETE x 500"])),
        // The folder's inode has gone to another.
        (
            "harmless-reuse",
            opened + &event(2, "syscall=83 a0=55d0c0de", "/", "mkdir", &["CREATE /tmp/new 10"]) + &by_descriptor(3),
        ),
        (
            "harmless-logrotate",
            from_cwd("/var/log", ["PARENT /var/log 10", "DELETE a 500"]).replace("/usr/bin/x", "/sbin/logrotate"),
        ),
    ]);
    let expected = [
        "case-relative:1",
        "case-tree:1",
        "case-tree:6",
        "dots:1",
        "slashes:1",
        "red-hat:1",
        "moved:1",
        "tree:1",
        "tree:6",
        "tree:11",
        "opened:5",
        "find:1",
    ];
    assert_eq!(listed(&mesh, DELETED), set(expected));
    let paths = "SELECT path || ' ' || basis FROM audit_paths p JOIN records r ON r.id = p.record \
        WHERE source IN ('dots', 'tree', 'find') AND nametype = 'DELETE' ORDER BY record";
    let expected = [
        "/var/log/syslog cwd",
        "/var/log/app/old/a.log inode",
        "/var/log/app/old inode",
        "/var/log/app name",
        "/var/log/x guess",
    ];
    assert_eq!(mesh.column(paths), json!(expected));
}

#[test]
fn the_system_s_programs_are_excused_wherever_they_lie_and_nothing_else_is() {
    let as_root =
        |exe: &str| format!("type=SYSCALL msg=audit(5.000:2): auid=1000 ses=3 euid=0 pid=5 exe={}\n", hex(exe));
    let granted =
        |exe: &str| format!("type=USER_START msg=audit(5.000:1): auid=1000 ses=3 msg='exe=\"{exe}\" res=success'\n");
    let mesh = bundled_texts(&[
        ("case", String::from_utf8(case("sshd-session.log")).unwrap()),
        ("upgraded", as_root("/usr/lib/ssh/sshd-session (deleted)")),
        ("sudo-rs", granted("/usr/lib/cargo/bin/sudo") + &as_root("/usr/bin/bash")),
        ("look-alike", as_root("/tmp/usr/libexec/openssh/sshd-session")),
        ("false-sudo", granted("/tmp/sudo") + &as_root("/usr/bin/bash")),
        ("forged-sudo", format!("<14>x: {}", granted("/usr/bin/sudo")) + &as_root("/usr/bin/bash")),
        ("forged-call", as_root("/tmp/exploit") + &as_root("/usr/bin/sudo")),
    ]);
    assert_eq!(listed(&mesh, ROOT), set(["look-alike:1", "false-sudo:2", "forged-sudo:2", "forged-call:1"]));
}

#[test]
fn a_record_inside_another_line_is_checked_and_one_that_is_not_understood_is_counted() {
    let off = "op=set audit_enabled=0 old=1 auid=1000 res=1";
    let mesh = bundled(&[("sshd", &case("sshd-session.log"))]);
    let check = format!("custos-reconstruct check {FLEET} case.custos");
    mesh.expect(&check, 0, "0 of 8 invariants broken, among 1 audit event. Every audit-like line was understood.");

    mesh.feed("n1", "syslog", &case("in-syslog.log"), "");
    let others = format!(
        "[   12.500000] audit: type=1305 audit(1798500000.100:6): {off}\n\
         Dec 29 04:00:00 web sshd[1]: Invalid user type=CONFIG_CHANGE msg=audit(1798500000.100:7): {off} from 192.0.2.1\n\
         Dec 29 04:00:00 web audit: CONFIG_CHANGE {off}\n\
         Dec 29 04:00:00 web auditd[1]: The audit daemon is exiting.\n"
    );
    mesh.feed("n1", "messages", others.as_bytes(), "");
    mesh.ok("custos-reconstruct fetch --dir admin --node n1 --bundle case.custos");
    assert_eq!(listed(&mesh, "auditing was switched off"), set(["syslog:1", "messages:1"]));
    mesh.expect(&check, 1, "among 3 audit events. 2 audit-like lines were not understood");
    assert_eq!(mesh.column("SELECT number FROM audit_unparsed"), json!([2, 3]));
}
