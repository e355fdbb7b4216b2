//! The statements that pySigma's SQLite back end writes. They expect a table `logs` with a column for each field.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use rusqlite::Connection;

const BEGINNINGS: [&str; 2] = ["SELECT * FROM logs WHERE ", "SELECT * FROM <TABLE_NAME> WHERE "];
const MAX_COLUMNS: usize = 256;
const NUMBERS: [&str; 14] =
    ["pid", "ppid", "uid", "euid", "suid", "auid", "ouid", "gid", "egid", "ogid", "ses", "exit", "argc", "items"];

/// Rewrites each line that is such a statement, and leaves all others as they are.
pub(super) fn adapt(sql: &str, database: &Connection) -> Result<String> {
    let adapt_line = |line: &str| match BEGINNINGS.iter().find_map(|it| line.trim().strip_prefix(it)) {
        Some(condition) => statement(condition.trim_end_matches(';'), database),
        None => Ok(line.into()),
    };
    sql.split('\n').map(adapt_line).collect::<Result<Vec<_>>>().map(|lines| lines.join("\n"))
}

/// SQLite itself says which columns the condition needs. It is one line, so that messages can count statements.
fn statement(condition: &str, database: &Connection) -> Result<String> {
    let mut names = BTreeSet::<String>::new();
    loop {
        let columns = String::from_iter(
            names.iter().map(|name| format!(", {} AS \"{}\"", column(name), name.replace('"', "\"\""))),
        );
        let sql = format!(
            "SELECT _time AS time, _node AS node, _source AS source, _number AS record, _text AS text FROM (SELECT r.time \
             AS _time, r.node AS _node, r.source AS _source, r.number AS _number, r.text AS _text{columns} FROM \
             audit_records r) WHERE {condition};"
        );
        let lacking = match database.prepare(&sql) {
            Err(rusqlite::Error::SqlInputError { msg, .. }) => msg.strip_prefix("no such column: ").map(String::from),
            _ => None,
        };
        if !lacking.is_some_and(|name| names.insert(name)) {
            return Ok(sql);
        }
        ensure!(names.len() <= MAX_COLUMNS, "a rule has at most {MAX_COLUMNS} fields");
    }
}

/// Sigma compares texts without their case.
fn column(name: &str) -> String {
    let field = format!("r.fields ->> '$.\"{}\"'", name.replace('\'', "''").replace('"', ""));
    let position = name.strip_prefix('a').and_then(|digits| digits.parse::<u32>().ok());
    let value = match (name.to_ascii_lowercase().as_str(), position) {
        (lower, _) if lower == name && NUMBERS.contains(&lower) => return format!("CAST({field} AS INTEGER)"),
        ("type", _) => "r.type".into(),
        ("syscall", _) => "syscall_name(r.fields ->> 'arch', r.fields ->> 'syscall', r.fields ->> 'a0')".into(),
        (_, Some(position)) => format!(
            "iif(r.type = 'EXECVE', (SELECT group_concat(CAST(bytes AS TEXT), '' ORDER BY piece) FROM _pieces p WHERE \
             p.event = r.event AND p.position = {position}), {field})"
        ),
        _ => field,
    };
    format!("CAST({value} AS TEXT) COLLATE NOCASE")
}
