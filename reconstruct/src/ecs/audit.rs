//! The ECS fields of an audit event.

use std::collections::BTreeMap;
use std::net::IpAddr;

use custos_audit_log::{Record, Socket};
use serde_json::Value;

use super::set;

/// Each field of the main record, and where it goes.
const TEXTS: [(&str, &str); 7] = [
    ("exe", "process.executable"),
    ("comm", "process.name"),
    ("UID", "user.name"),
    ("AUID", "user.audit.name"),
    ("acct", "user.target.name"),
    ("op", "auditd.operation"),
    ("SYSCALL", "auditd.syscall"),
];
const NUMBERS: [(&str, &str); 5] = [
    ("pid", "process.pid"),
    ("ppid", "process.parent.pid"),
    ("ses", "auditd.session"),
    ("exit", "auditd.exit"),
    ("syscall", "auditd.syscall_number"),
];
/// ECS has ids as text.
const IDS: [(&str, &str); 4] =
    [("uid", "user.id"), ("euid", "user.effective.id"), ("auid", "user.audit.id"), ("gid", "group.id")];

/// Does nothing if the lines are no audit records.
pub(super) fn describe(lines: &[Vec<u8>], document: &mut Value) {
    let records = Vec::from_iter(lines.iter().filter_map(|line| Record::find(line)));
    let of_kind = |kind: &'static str| records.iter().filter(move |record| record.kind == kind);
    let Some(main) = of_kind("SYSCALL").next().or(records.first()) else { return };
    let number = |name| {
        main.field(name)?.number().filter(|number| name == "exit" || (*number >= 0 && *number != i64::from(u32::MAX)))
    };
    TEXTS.into_iter().for_each(|(name, path)| set(document, path, text(main, name)));
    NUMBERS.into_iter().for_each(|(name, path)| set(document, path, number(name)));
    IDS.into_iter().for_each(|(name, path)| set(document, path, number(name).map(|id| id.to_string())));
    set(document, "event.module", Some("auditd"));
    set(document, "event.sequence", Some(main.stamp.serial));
    set(document, "event.action", text(main, "SYSCALL").or(Some(main.kind.to_lowercase())));
    set(document, "event.outcome", main.succeeded().map(|is_good| if is_good { "success" } else { "failure" }));
    set(document, "event.category", category(&records));
    set(document, "auditd.types", Some(Vec::from_iter(records.iter().map(|record| record.kind))));
    set(document, "auditd.node", Some(String::from_utf8_lossy(main.host())).filter(|host| !host.is_empty()));
    set(document, "tags", text(main, "key").map(|keys| Value::from_iter(keys.split('\x01'))));
    set(document, "source.ip", text(main, "addr").filter(|address| address.parse::<IpAddr>().is_ok()));

    set(document, "process.working_directory", of_kind("CWD").find_map(|record| text(record, "cwd")));
    let title = of_kind("PROCTITLE").find_map(|record| text(record, "proctitle"));
    set(document, "process.title", title.map(|title| title.replace('\0', " ")));
    let arguments = Some(arguments(of_kind("EXECVE"))).filter(|arguments| !arguments.is_empty());
    set(document, "process.command_line", arguments.as_ref().map(|arguments| arguments.join(" ")));
    set(document, "process.args", arguments);
    let mut files = of_kind("PATH").filter(|record| text(record, "nametype").is_none_or(|kind| kind != "PARENT"));
    set(document, "file.path", files.find_map(|record| text(record, "name")));
    if let Some(Socket { address, port, .. }) = records.iter().find_map(Socket::read) {
        set(document, "auditd.socket.address", address);
        set(document, "auditd.socket.port", port);
    }
}

fn text(record: &Record<'_>, name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&record.field(name)?.text()?).into())
}

/// A long one comes in pieces, over several records.
fn arguments<'a>(records: impl Iterator<Item = &'a Record<'a>>) -> Vec<String> {
    let mut all = BTreeMap::<u32, Vec<u8>>::new();
    for argument in records.flat_map(Record::fields).filter_map(|field| field.argument()) {
        all.entry(argument.position).or_default().extend_from_slice(&argument.bytes);
    }
    all.values().map(|argument| String::from_utf8_lossy(argument).into()).collect()
}

fn category(records: &[Record<'_>]) -> Option<Vec<&'static str>> {
    let categories = [
        ("process", &["EXECVE"][..]),
        ("network", &["SOCKADDR"]),
        ("authentication", &["USER_AUTH", "USER_LOGIN", "USER_ACCT", "USER_ERR"]),
        ("session", &["USER_START", "USER_END", "LOGIN"]),
        ("iam", &["ADD_USER", "DEL_USER", "ADD_GROUP", "DEL_GROUP", "USER_MGMT", "USER_CHAUTHTOK"]),
        ("configuration", &["CONFIG_CHANGE"]),
        ("file", &["PATH"]),
    ];
    let found = categories.into_iter().find(|(_, kinds)| records.iter().any(|record| kinds.contains(&record.kind)));
    found.map(|(category, _)| vec![category])
}
