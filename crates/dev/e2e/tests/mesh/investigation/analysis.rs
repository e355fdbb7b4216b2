//! `query`, `check` and `report` on real and on hostile logs.

mod audit_records;
pub(super) mod ausearch;
mod checks;
mod comparisons;
pub(super) mod interpreted;

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::investigation::case::FLEET;
use crate::support::harness::{Killed, Mesh, QUICK, audit_log, files_under, json_lines};

/// Each source's log, in `case.custos`.
fn bundled(sources: &[(&str, &[u8])]) -> Mesh {
    let mesh = Mesh::running(QUICK, &["n1"]);
    sources.iter().for_each(|(source, log)| mesh.feed("n1", source, log, ""));
    mesh.ok("custos-reconstruct fetch --dir admin --node n1 --bundle case.custos");
    mesh
}

fn case(name: &str) -> Vec<u8> {
    fs::read(PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("cases").join(name)).unwrap()
}

/// The name and the content of each of go-libaudit's logs.
fn public_logs() -> Vec<(String, Vec<u8>)> {
    let dir = PathBuf::from(std::env::var_os("CUSTOS_PUBLIC_DATA").unwrap()).join("go-libaudit");
    let files = files_under(&dir).into_iter().filter(|path| path.extension().is_some_and(|kind| kind == "log"));
    let logs =
        Vec::from_iter(files.map(|path| (path.file_stem().unwrap().display().to_string(), fs::read(path).unwrap())));
    assert!(logs.len() >= 10);
    logs
}

impl Mesh {
    fn query_command(&self, flags: &str, sql: &str) -> Command {
        let mut command = self.command(&format!("custos-reconstruct query {FLEET} {flags} case.custos"));
        command.arg(sql);
        command
    }

    #[track_caller]
    fn query(&self, flags: &str, sql: &str) -> String {
        let output = self.query_command(flags, sql).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn rows(&self, sql: &str) -> Vec<Value> {
        json_lines(self.query("--json", sql).as_bytes())
    }

    /// The values of one column.
    #[track_caller]
    fn column(&self, sql: &str) -> Value {
        self.rows(sql).iter().map(|row| row.as_object().unwrap().values().next().unwrap().clone()).collect()
    }

    /// For SQL that gives `name` and `count`.
    fn counts(&self, sql: &str) -> BTreeMap<String, u64> {
        let count = |row: &Value| (row["name"].to_string().replace('"', ""), row["count"].as_u64().unwrap());
        self.rows(sql).iter().map(count).collect()
    }

    /// Runs one of auditd's own tools on the file `audit.log`.
    fn audit_tool(&self, line: &str) -> String {
        let mut words = line.split(' ');
        let mut tool = Command::new(words.next().unwrap());
        let output = tool.args(["--input", "audit.log"]).args(words).current_dir(self.path("")).output().unwrap();
        assert!(output.status.success(), "{line}: {output:?}");
        String::from_utf8_lossy(&output.stdout).into()
    }

    fn aureport(&self, report: &str) -> BTreeMap<String, u64> {
        let count =
            |line: &str| line.split_once("  ").and_then(|(count, name)| Some((name.into(), count.parse().ok()?)));
        self.audit_tool(&format!("aureport {report} --summary")).lines().filter_map(count).collect()
    }
}

#[test]
#[ignore = "needs ausearch and aureport; .ci/run runs it"]
fn system_tools_count_the_same_events_by_type_executable_and_user() {
    let mesh = bundled(&[("audit", &audit_log())]);
    mesh.ok("custos-reconstruct fetch --dir admin --node n1 --source audit --output audit.log");
    // auditd's tools pass over AppArmor's two status lines, and take each LOGIN and its SYSCALL for two events.
    let theirs = "SELECT type, exe, auid FROM audit_events WHERE type NOT IN ('AVC', 'LOGIN') \
        UNION ALL SELECT 'SYSCALL', exe, auid FROM audit_events WHERE type = 'LOGIN' \
        UNION ALL SELECT type, NULL, auid FROM audit_events WHERE type = 'LOGIN'";
    assert_eq!(mesh.rows("SELECT type FROM audit_events WHERE type IN ('AVC', 'LOGIN')").len(), 4);
    let by = |column: &str| {
        mesh.counts(&format!(
            "SELECT {column} AS name, count(*) AS count FROM ({theirs}) WHERE name NOT NULL GROUP BY 1"
        ))
    };
    assert_eq!(by("type"), mesh.aureport("--event --interpret"));
    assert_eq!(by("exe"), mesh.aureport("--executable"));
    assert_eq!(by("iif(auid = 4294967295, -1, auid)"), mesh.aureport("--user"));
    let with_type = mesh.counts(
        "SELECT type AS name, count(DISTINCT event) AS count FROM audit_records WHERE type <> 'AVC' GROUP BY 1",
    );
    assert!(with_type.len() > 15 && by("exe").len() > 15);
    let found = |filter: String| mesh.audit_tool(&format!("ausearch {filter}")).matches("----\ntime->").count() as u64;
    for (kind, count) in with_type {
        assert_eq!(found(format!("--message {kind}")), count, "{kind}");
    }
    assert_eq!(found("--loginuid 2000".into()), by("auid")["2000"]);
    assert_eq!(found("--word --executable /usr/lib/systemd/systemd".into()), by("exe")["/usr/lib/systemd/systemd"]);
}

#[test]
#[ignore = "needs CUSTOS_PUBLIC_DATA; .ci/run runs it"]
fn public_audit_logs_load_with_a_row_for_every_line() {
    let logs = public_logs();
    let mesh = bundled(&Vec::from_iter(logs.iter().map(|(name, log)| (name.as_str(), log.as_slice()))));
    let lines = |is_counted: fn(&str) -> bool| {
        let count = |log| String::from_utf8_lossy(log).lines().filter(|line| is_counted(line)).count() as u64;
        BTreeMap::from_iter(logs.iter().map(|(name, log)| (name.clone(), count(log))))
    };
    let rows = |table| mesh.counts(&format!("SELECT source AS name, count(*) AS count FROM {table} GROUP BY 1"));
    assert_eq!(rows("records"), lines(|_| true));
    assert_eq!(rows("audit_records"), lines(|line| line.contains("msg=audit(")));
    assert_eq!(mesh.rows("SELECT text FROM audit_unparsed"), [json!({"text": "type=UNKNOWN[1329] msg=?"})]);
    let checked = mesh.run(&format!("custos-reconstruct check {FLEET} case.custos"));
    assert!(checked.status != Some(2) && checked.stderr.contains("1 audit-like line was not"), "{}", checked.text());
}

#[test]
fn a_command_with_70_000_arguments_is_one_event_with_all_of_them() {
    let head = |kind: &str| format!("type={kind} msg=audit(1700000000.000:7):");
    let mut log =
        format!("{} syscall=59 success=yes exe=2F746D702F612062\n{} argc=70001", head("SYSCALL"), head("EXECVE"));
    for position in 0..70_000 {
        log += &if position % 500 == 499 { format!("\n{}", head("EXECVE")) } else { String::new() };
        log += &format!(" a{position}=\"w{position}\"");
    }
    log += &format!(" a70000_len=12 a70000[0]=612062\n{} a70000[1]=C3A963\nnot an audit record\n", head("EXECVE"));
    let mesh = bundled(&[("audit", log.as_bytes())]);
    let command = String::from_iter((0..70_000).map(|position| format!("w{position} "))) + "a béc";
    assert!(mesh.rows("SELECT exe, command FROM audit_events") == [json!({"exe": "/tmp/a b", "command": command})]);
    assert_eq!(mesh.rows("SELECT count(*) AS n FROM audit_arguments"), [json!({"n": 70_001})]);
    let unparsed = mesh.rows("SELECT text FROM records WHERE id NOT IN (SELECT id FROM audit_records)");
    assert_eq!(unparsed, [json!({"text": "not an audit record"})]);
}

#[test]
fn each_shipped_invariant_finds_its_violation_and_passes_the_harmless_twin() {
    let call = |session, rest: &str| format!("SYSCALL|success=yes auid=1000 ses={session} {rest}");
    let harmless = [
        "CONFIG_CHANGE|op=set audit_enabled=1 old=1 auid=4294967295 res=1".into(),
        "CONFIG_CHANGE|op=remove_rule auid=4294967295 res=1".into(),
        call(1, "euid=0 pid=5 exe=\"/usr/bin/sudo\""),
        "USER_START|auid=1000 ses=1 msg='op=PAM:session_open exe=\"/usr/bin/sudo\" res=success'".into(),
        call(1, "euid=0 pid=6 exe=\"/usr/bin/bash\""),
        call(1, "euid=1000 exe=\"/usr/bin/rm\"&PATH|name=\"/tmp/x\" nametype=DELETE"),
    ];
    let failure = "USER_AUTH|auid=4294967295 msg='op=PAM:authentication addr=192.0.2.1 res=failed'".to_owned();
    let violations = [
        "CONFIG_CHANGE|op=set audit_enabled=0 old=1 auid=1000 res=1".into(),
        "DAEMON_END|op=terminate auid=0 res=success".into(),
        "CONFIG_CHANGE|op=remove_rule auid=1000 res=1".into(),
        "SYSTEM_BOOT|auid=4294967295 res=success".into(),
        call(1, "euid=0 pid=9 exe=\"/tmp/exploit\""),
        call(1, "euid=1000 exe=\"/usr/bin/kmod\"&KERN_MODULE|name=\"rootkit\""),
        call(1, "euid=1000 exe=\"/usr/bin/rm\"&PATH|name=\"/var/log/auth.log\" nametype=DELETE"),
        failure.clone(),
    ];
    let mut serial = 0;
    let mut lines = |events: &[String]| {
        String::from_iter(events.iter().map(|event| {
            serial += 1;
            let stamp = format!(" msg=audit(1700000000.000:{serial}): ");
            String::from_iter(event.split('&').map(|record| format!("type={}\n", record.replace('|', &stamp))))
        }))
    };
    let mesh = bundled(&[("audit", (lines(&harmless) + &lines(&vec![failure; 9])).as_bytes())]);
    let check = format!("custos-reconstruct check {FLEET} --json case.custos");
    assert!(mesh.expect(&check, 0, "0 of 8 invariants broken").stdout.is_empty());

    mesh.feed("n1", "audit", lines(&violations).as_bytes(), "");
    for sources in [crate::ingest::sources::APP, ""] {
        mesh.configure(sources);
        mesh.ok("custos-node reload --dir n1");
        mesh.feed("n1", "other", b"x\n", "");
    }
    mesh.ok("custos-reconstruct fetch --dir admin --node n1 --bundle case.custos");
    let rows = json_lines(&mesh.expect(&check, 1, "8 of 8 invariants broken").stdout);
    assert_eq!(Vec::from_iter(rows[..6].iter().map(|row| &row["record"])), [17, 18, 19, 21, 22, 24]);
    assert_eq!((rows.len(), &rows[3]["exe"], &rows[7]["detail"]), (8, &json!("/tmp/exploit"), &json!("app")));

    fs::write(mesh.path("own.sql"), "\u{feff}-- no x\r\nselect number from records where text = 'x';\r\n").unwrap();
    assert_eq!(
        json_lines(&mesh.expect(&format!("{check} own.sql"), 1, "").stdout)[0],
        json!({"check": "no x", "number": 1})
    );
    fs::write(mesh.path("own.sql"), "DELETE FROM _records").unwrap();
    mesh.expect(&format!("{check} own.sql"), 2, "is not a SELECT");
    fs::write(mesh.path("own.sql"), "SELECT 1 FROM records WHERE time LIKE '2020-01-01 10%' AND \"txet\" = 'x'")
        .unwrap();
    assert!(mesh.expect(&format!("{check} own.sql"), 2, "no such column").stderr.contains("needs a T"));
    mesh.ok(&format!("custos-reconstruct report {FLEET} case.custos.earlier-1 --output case.custos"));
    mesh.ok(&format!("custos-reconstruct verify {FLEET} case.custos.earlier-2"));
}

#[test]
fn log_text_stays_text_and_a_closed_pipe_ends_quietly() {
    let hostile = b"=cmd|' /c calc'!A0\n\x1b]0;title\x07\x1b[2J\xc2\x9b\n<script>alert(1)</script>\n\xff\0\"x\",y\n";
    let mesh = bundled(&[("big", &audit_log()), ("app", hostile)]);
    let sql = "SELECT text FROM records WHERE source = 'app'";
    for flags in ["", "--json", "--csv"] {
        let printed = mesh.query(flags, sql);
        assert!(printed.contains("title") && !printed.contains(['\x1b', '\x07', '\u{9b}', '\0']), "{printed:?}");
    }
    assert!(mesh.query("--csv", sql).lines().nth(1).unwrap().trim_start_matches('"').starts_with("'=cmd"));
    assert_eq!(mesh.rows(sql)[1]["text"], "\x1b]0;title\x07\x1b[2J\u{9b}");
    assert_eq!(mesh.fetch("n1", "app", 0).stdout, hostile);
    mesh.ok(&format!("custos-reconstruct report {FLEET} case.custos --output case.html"));
    let page = fs::read_to_string(mesh.path("case.html")).unwrap();
    assert!(page.contains("alert(1)") && !page.contains("<script"), "{page}");

    fs::write(mesh.path("other.log"), [&audit_log()[..500], b"\n"].concat()).unwrap();
    for mut command in [
        mesh.query_command("", "SELECT * FROM records"),
        mesh.query_command("--csv", "SELECT * FROM records"),
        mesh.command("custos-reconstruct fetch --dir admin --node n1 --format json"),
        mesh.command(&format!("custos-reconstruct diff {FLEET} case.custos --source big --json other.log")),
    ] {
        let (mut reading, mut said) =
            (Killed(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()), String::new());
        reading.0.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        reading.0.stderr.take().unwrap().read_to_string(&mut said).unwrap();
        assert_eq!(said, "", "{command:?}");
    }
}
