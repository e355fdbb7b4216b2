//! The tables that interpret audit events, and the SQL that other programs write.

use std::collections::HashMap;
use std::fs;

use serde_json::{Value, json};

use super::{FLEET, bundled, public_logs};
use crate::support::harness::{Mesh, audit_log, json_lines};

/// `call` has the SYSCALL record's first fields, and `others` are the event's further records.
fn event(serial: u32, call: &str, others: &[&str]) -> String {
    let call = format!("SYSCALL {call} ppid=1 pid=50 auid=1000 uid=0 ses=3 exe=\"/tmp/x\"");
    let line =
        |record: &str| format!("type={}\n", record.replacen(' ', &format!(" msg=audit(1798500000.100:{serial}): "), 1));
    [call.as_str()].iter().chain(others).map(|record| line(record)).collect()
}

#[test]
fn files_and_connections_read_alike_on_three_architectures() {
    let (cwd, socket) = ("CWD cwd=\"/etc\"", "SOCKADDR saddr=020001BBC00002090000000000000000");
    let path = |name: &str, kind: &str| format!("PATH item=0 name=\"{name}\" nametype={kind}");
    let log = [
        event(1, "arch=c000003e syscall=257 success=yes a2=80000", &[cwd, &path("shadow", "NORMAL")]),
        event(2, "arch=40000003 syscall=5 success=no a1=8201", &[cwd, &path("../x", "NORMAL")]),
        event(3, "arch=c00000b7 syscall=38 success=yes", &[cwd, &path("/a", "DELETE"), &path("/b", "CREATE")]),
        event(4, "arch=c000003e syscall=42 success=no exit=-115", &[socket]),
        event(5, "arch=40000003 syscall=102 success=yes exit=0 a0=2", &[socket]),
        event(6, "arch=c00000b7 syscall=242 success=yes exit=4", &[socket]),
    ];
    let mesh = bundled(&[("audit", log.concat().as_bytes())]);
    assert_eq!(
        mesh.column("SELECT concat_ws(' ', syscall, action, path, success) FROM files ORDER BY event, path"),
        json!(["openat read /etc/shadow 1", "open write /x 0", "renameat rename-from /a 1", "renameat rename-to /b 1"])
    );
    assert_eq!(
        mesh.column(
            "SELECT concat_ws(' ', syscall, direction, address, port, success) FROM connections ORDER BY event"
        ),
        json!(["connect out 192.0.2.9 443", "bind listen 192.0.2.9 443 1", "accept4 in 192.0.2.9 443 1"])
    );
    assert_eq!(mesh.column("SELECT path FROM files WHERE path REGEXP '^/[ab]$' ORDER BY path"), json!(["/a", "/b"]));
    // Release 0.1 had `node` in one of these tables only.
    assert_eq!(mesh.column("SELECT DISTINCT node FROM records r JOIN audit_records a ON a.id = r.id"), json!(["n1"]));

    let endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n";
    let stopped = mesh.query_command("--time-limit 100ms", endless).output().unwrap();
    assert!(
        stopped.status.code() == Some(2) && String::from_utf8_lossy(&stopped.stderr).contains("raise --time-limit")
    );
}

#[test]
fn an_event_whose_records_lie_far_apart_is_one_and_a_rename_names_what_it_replaces() {
    let path = |name: &str, kind: &str| format!("PATH item=0 name=\"{name}\" nametype={kind}");
    let files = [path("new", "DELETE"), path("/b", "DELETE"), path("/b", "CREATE")];
    let whole =
        event(1, "arch=c000003e syscall=82 success=yes", &[&files[0], &files[1], &files[2], "CWD cwd=\"/etc\""]);
    let (call, rest) = whole.split_at(whole.find("type=PATH").unwrap());
    let (first_path, rest) = rest.split_at(rest.find('\n').unwrap() + 1);
    let between = String::from_iter((2..3000).map(|serial| event(serial, "arch=c000003e syscall=0", &[])));
    let mesh = bundled(&[("audit", [first_path, &between, call, rest].concat().as_bytes())]);
    assert_eq!(
        mesh.column("SELECT concat_ws(' ', type, number, pid) FROM audit_events WHERE serial = 1"),
        json!(["PATH 1 50"])
    );
    assert_eq!(
        mesh.column("SELECT concat_ws(' ', syscall, action, path) FROM files ORDER BY action"),
        json!(["rename delete /b", "rename rename-from /etc/new", "rename rename-to /b"])
    );
}

/// The statements are as pySigma 2.0.1 wrote them, with its SQLite back end 2.1.1, for three rules of ours.
#[test]
fn check_runs_what_pysigma_writes() {
    let statements = r"SELECT * FROM logs WHERE type='EXECVE' AND a0 LIKE '%CHMOD' ESCAPE '\' AND a1 REGEXP '^[0-7]+$' AND a2 LIKE '%tmp\_x y%' ESCAPE '\'
SELECT * FROM logs WHERE (type='SYSCALL' AND SYSCALL='connect' AND exe LIKE '/tmp/%' ESCAPE '\' AND pid > 9) AND (NOT COALESCE((`key`='a' OR `key`='b'), 0))
SELECT * FROM logs WHERE type='PATH' AND name='/etc/gshadow'
";
    let log = [
        event(1, "arch=c000003e syscall=59", &["EXECVE argc=3 a0=\"/bin/chmod\" a1=\"777\" a2=746D705F782079"]),
        event(2, "arch=c000003e syscall=59", &["EXECVE argc=3 a0=\"/bin/chmod\" a1=\"u+x\" a2=746D705F782079"]),
        event(3, "arch=c00000b7 syscall=203 key=(null)", &[]),
        event(4, "arch=c00000b7 syscall=203 key=\"b\"", &[]),
    ];
    let mesh = bundled(&[("audit", log.concat().as_bytes())]);
    for saved in [statements.to_owned(), format!("\u{feff}{}", statements.replace('\n', "\r\n"))] {
        fs::write(mesh.path("rules.sql"), saved).unwrap();
        let found = mesh.expect(&format!("custos-reconstruct check {FLEET} --json case.custos rules.sql"), 1, "2 of 3");
        assert_eq!(Vec::from_iter(json_lines(&found.stdout).iter().map(|row| row["record"].clone())), [2, 5]);
    }
}

#[test]
#[ignore = "needs ausearch; .ci/run runs it"]
fn system_tools_name_each_call_alike() {
    let logs = [("capture".into(), audit_log())];
    assert!(compare_calls(&logs) > 1000);
    assert!(compare_processes(&logs) > 20);
}

#[test]
#[ignore = "needs CUSTOS_PUBLIC_DATA and ausearch; .ci/run runs it"]
fn public_audit_logs_have_the_calls_that_ausearch_names() {
    assert!(compare_calls(&public_logs()) > 10);
    assert!(compare_processes(&public_logs()) > 3);
    assert!(compare_logins(&public_logs()) > 3);
}

/// Gives how many rows of `files` and `connections` were compared.
pub(crate) fn compare_calls(logs: &[(String, Vec<u8>)]) -> usize {
    let (mesh, theirs) = side_by_side(logs);
    let ours = mesh.rows(
        "SELECT e.source, e.serial, t.syscall, t.action FROM (SELECT event, syscall, action FROM files UNION ALL
        SELECT event, syscall, NULL FROM connections) t JOIN audit_events e ON e.id = t.event WHERE e.syscall NOT NULL",
    );
    let mut compared = 0;
    for row in &ours {
        let Some(lines) = theirs[row["source"].as_str().unwrap()].get(&format!("SYSCALL {}", row["serial"])) else {
            continue;
        };
        let name = row["syscall"].as_str().unwrap_or_else(|| panic!("{row} {lines:?}"));
        let is_that_call = |line: &&String| {
            [format!(" syscall={name} "), format!("socketcall({name})")].iter().any(|it| line.contains(it))
        };
        let line = lines.iter().find(is_that_call).unwrap_or_else(|| panic!("{row} {lines:?}"));
        if name.starts_with("open") && (row["action"] == "read" || row["action"] == "write") {
            let writes = ["O_WRONLY", "O_RDWR", "O_TRUNC"].iter().any(|flag| line.contains(flag));
            assert_eq!(row["action"] == "write", writes, "{row} {line}");
        }
        compared += 1;
    }
    println!("{compared} of {} rows were compared", ours.len());
    compared
}

fn side_by_side(logs: &[(String, Vec<u8>)]) -> (Mesh, HashMap<&str, HashMap<String, Vec<String>>>) {
    let mesh = bundled(&Vec::from_iter(logs.iter().map(|(name, log)| (name.as_str(), log.as_slice()))));
    let theirs = logs.iter().map(|(name, log)| (name.as_str(), super::ausearch::interpreted(&mesh, log))).collect();
    (mesh, theirs)
}

/// Each program that ausearch shows to have been run must be one row of `processes`. Gives how many there are.
pub(crate) fn compare_processes(logs: &[(String, Vec<u8>)]) -> usize {
    let ((mesh, theirs), mut compared) = (side_by_side(logs), 0);
    let ours = mesh.rows(
        "SELECT e.source, e.serial, p.pid, p.ppid, p.exe, p.command FROM processes p JOIN audit_events e ON e.id = p.event
        WHERE p.basis = 'exec'",
    );
    for (source, records) in &theirs {
        for (serial, calls) in records.iter().filter_map(|(key, lines)| Some((key.strip_prefix("SYSCALL ")?, lines))) {
            for call in calls.iter().filter(|line| line.contains(" syscall=execve success=yes ")) {
                let is_it = |row: &&Value| row["source"] == *source && row["serial"] == serial.parse::<u32>().unwrap();
                let row = ours.iter().find(is_it).unwrap_or_else(|| panic!("{source} {serial} {call}"));
                let exe = format!(" exe={} ", row["exe"].as_str().unwrap());
                // An orphan's row keeps the parent that it had.
                let has_parent = call.contains(&format!(" ppid={} ", row["ppid"])) || call.contains(" ppid=1 ");
                assert!(
                    has_parent && call.contains(&format!(" pid={} ", row["pid"])) && call.contains(&exe),
                    "{row} {call}"
                );
                let program = row["command"].as_str().and_then(|it| it.split(' ').next());
                let arguments = records.get(&format!("EXECVE {serial}")).map(|lines| lines.join(" "));
                assert!(program.zip(arguments).is_none_or(|(it, all)| all.contains(&format!("a0={it}"))), "{row}");
                compared += 1;
            }
        }
    }
    println!("{compared} of {} programs were compared", ours.len());
    compared
}

/// Each row of `logins` must be as ausearch has it, and each of its USER_LOGINs must have a row. Gives how many.
pub(crate) fn compare_logins(logs: &[(String, Vec<u8>)]) -> usize {
    let ((mesh, theirs), mut compared) = (side_by_side(logs), 0);
    let ours = mesh.rows("SELECT e.serial, e.type, l.* FROM logins l JOIN audit_events e ON e.id = l.event");
    for row in &ours {
        let key = format!("{} {}", row["type"].as_str().unwrap(), row["serial"]);
        let Some(lines) = theirs[row["source"].as_str().unwrap()].get(&key) else { continue };
        let outcome = if row["success"] == 1 { "res=success" } else { "res=failed" };
        let named = [("acct", "user"), ("addr", "address"), ("terminal", "terminal")];
        let is_alike = |line: &String| {
            let shows = |(field, column): &(&str, &str)| {
                !line.contains(&format!("{field}="))
                    || line.contains(&format!("{field}={}", row[column].as_str().unwrap_or("?")))
            };
            line.contains(outcome) && line.contains(&format!("pid={} ", row["pid"])) && named.iter().all(shows)
        };
        assert!(lines.iter().any(is_alike), "{row} {lines:?}");
        compared += 1;
    }
    for (source, records) in &theirs {
        for line in records.iter().filter(|(key, _)| key.starts_with("USER_LOGIN ")).flat_map(|(_, lines)| lines) {
            let is_it = |row: &Value| {
                row["source"] == *source
                    && line.contains(&format!("pid={} ", row["pid"]))
                    && line.contains("res=success") == (row["success"] == 1)
            };
            assert!(ours.iter().any(is_it), "{source} {line}");
        }
    }
    println!("{compared} of {} logins were compared", ours.len());
    compared
}
