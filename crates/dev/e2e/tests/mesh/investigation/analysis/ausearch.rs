//! Every value in the tables, beside what `ausearch --interpret` prints of the same record.

use std::collections::{BTreeSet, HashMap};
use std::fs;

use serde_json::Value;

use super::{bundled, case, public_logs};
use crate::support::harness::{Mesh, audit_log};

/// The fields that auparse takes for texts that may be in hex, but for `data`, which ausearch prints key by key.
const IN_HEX: &str = "path comm exe file name watch cwd cmd acct dir key vm old-chardev new-chardev old-disk new-disk \
    old-fs new-fs old-net new-net device cgroup apparmor operation denied_mask info profile requested_mask old-rng \
    new-rng ocomm proctitle grp new_group invalid_context sw root_dir";
/// Those that ausearch prints as they are written. For most others it prints a name.
const AS_WRITTEN: &str = "op hostname addr terminal unit grantors tty subj obj scontext tcontext tclass nametype \
    objtype success pid ppid inode item items dev";

#[test]
#[ignore = "needs ausearch; .ci/run runs it"]
fn system_tools_interpret_each_field_alike() {
    let in_hex = IN_HEX.split(' ').zip(1..).map(|(name, serial)| {
        format!("type=VIRT_RESOURCE msg=audit(1798500000.100:{serial}): pid=1 uid=0 auid=0 ses=1 msg='{name}=2F6120C3A9 res=success'\n")
    });
    let mut logs = vec![("capture".to_owned(), audit_log()), ("hex".into(), String::from_iter(in_hex).into())];
    logs.extend(
        ["avc.log", "old-pam.log", "spaced-and-hex.log", "delete-tree.log"].map(|name| (name.into(), case(name))),
    );
    let compared = compare(&logs);
    for name in IN_HEX.split(' ').chain(["op", "addr", "seresult", "seperms", "argument", "socket"]) {
        assert!(compared.contains(name), "{name} was never compared");
    }
}

#[test]
#[ignore = "needs CUSTOS_PUBLIC_DATA and ausearch; .ci/run runs it"]
fn public_audit_logs_are_interpreted_as_ausearch_does() {
    let compared = compare(&public_logs());
    assert!(["exe", "cmd", "acct", "op", "seperms", "argument", "socket"].iter().all(|it| compared.contains(*it)));
}

/// Gives the names of the fields that were compared.
pub(crate) fn compare(logs: &[(String, Vec<u8>)]) -> BTreeSet<String> {
    let mesh = bundled(&Vec::from_iter(logs.iter().map(|(name, log)| (name.as_str(), log.as_slice()))));
    let theirs: HashMap<&str, _> = logs.iter().map(|(name, log)| (name.as_str(), interpreted(&mesh, log))).collect();
    let names =
        Vec::from_iter(IN_HEX.split(' ').chain(AS_WRITTEN.split(' ')).chain(["seresult", "seperms"])).join("', '");
    let ours = mesh.rows(&format!(
        "SELECT source, serial, r.type, r.fields ->> 'item' AS item, v.name, v.value FROM audit_records r JOIN (
            SELECT record, name, CAST(value AS TEXT) AS value FROM audit_fields WHERE name IN ('{names}') AND value NOT NULL
            UNION ALL SELECT record, 'socket', concat(family, iif(port IS NULL, ' path=', ' laddr='), address, ' lport=' || port)
                FROM audit_sockets WHERE address NOT LIKE '@%'
            UNION ALL SELECT r.id, 'a' || position, value FROM audit_arguments JOIN audit_records r USING (event)
                WHERE type = 'EXECVE' AND instr(text, ' a' || position || '=')
        ) v ON v.record = r.id"
    ));
    let (mut compared, mut differences, mut passed_over) = (BTreeSet::new(), Vec::new(), 0);
    for row in &ours {
        let text = |column: &str| row[column].as_str().unwrap();
        let Some(lines) = theirs[text("source")].get(&format!("{} {}", text("type"), row["serial"])) else {
            passed_over += 1;
            continue;
        };
        let is_same_item =
            |line: &&String| row["item"] == Value::Null || line.contains(&format!(" item={} ", row["item"]));
        if !lines.iter().filter(is_same_item).any(|line| shows(line, text("name"), text("value"))) {
            differences.push(format!("{row}\n{lines:?}"));
        }
        compared.insert(if text("type") == "EXECVE" { "argument" } else { text("name") }.to_owned());
    }
    assert!(
        differences.is_empty(),
        "{} differ:\n{}",
        differences.len(),
        differences[..differences.len().min(20)].join("\n")
    );
    // ausearch leaves out AppArmor's lines, and some events that are not whole.
    assert!(passed_over * 20 < ours.len(), "{passed_over} of {}", ours.len());
    println!("{} values are alike, and ausearch left out {passed_over}", ours.len() - passed_over);
    compared
}

/// The lines of each `TYPE SERIAL`, without their beginning.
pub(super) fn interpreted(mesh: &Mesh, log: &[u8]) -> HashMap<String, Vec<String>> {
    fs::write(mesh.path("audit.log"), [log.trim_ascii_end(), b"\n"].concat()).unwrap();
    let mut lines = HashMap::<_, Vec<_>>::new();
    for line in mesh.audit_tool("ausearch --interpret").lines() {
        let Some((kind, rest)) = line.strip_prefix("type=").and_then(|it| it.split_once(" msg=audit(")) else {
            continue;
        };
        let (stamp, fields) = rest.split_once(')').unwrap();
        lines.entry(format!("{kind} {}", stamp.rsplit(':').next().unwrap())).or_default().push(fields.into());
    }
    lines
}

/// Whether the line has that value, and no more words before its next field.
fn shows(line: &str, name: &str, value: &str) -> bool {
    let escaped =
        |letter: char| if letter.is_ascii_control() { format!("\\{:03o}", letter as u8) } else { letter.into() };
    let value = String::from_iter(value.chars().map(escaped));
    let expected = match name {
        "seresult" => return line.contains(&format!("avc:  {value} ")),
        "seperms" => return line.contains(&format!("{{ {} }}", value.replace(',', " "))),
        "socket" => return line.contains(&format!("saddr_fam={value} }}")),
        "key" => value.replace(',', " key="),
        _ => value,
    };
    let is_whole = |rest: &str| {
        let next = rest.trim_start_matches(['"', ',', ':', ')', '\'', ' ']);
        let is_number = expected.parse::<u64>().is_ok();
        next.is_empty() || (next.len() < rest.len() && (is_number || next.split(' ').next().unwrap().contains('=')))
    };
    let values =
        [' ', '\'', '('].into_iter().filter_map(|before| Some(line.split_once(&format!("{before}{name}="))?.1));
    values.flat_map(|it| [it, it.trim_start_matches('"')]).any(|it| it.strip_prefix(&expected).is_some_and(is_whole))
}
