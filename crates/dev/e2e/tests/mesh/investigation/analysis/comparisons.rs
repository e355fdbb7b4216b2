//! Times and ids as people write them.

use serde_json::json;

use super::{bundled, case};
use crate::support::harness::Mesh;

/// Each condition must hold for exactly so many rows.
#[track_caller]
fn assert_rows(mesh: &Mesh, from: &str, expected: u64, conditions: &[&str]) {
    let count = |(index, condition)| {
        format!("SELECT {index} AS name, (SELECT count(*) FROM {from} WHERE {condition}) AS count")
    };
    let counts = mesh.counts(&Vec::from_iter(conditions.iter().enumerate().map(count)).join(" UNION ALL "));
    for (index, condition) in conditions.iter().enumerate() {
        assert_eq!(counts[&index.to_string()], expected, "{from}: {condition}");
    }
}

#[test]
fn times_and_ids_compare_however_they_are_written_and_print_as_ever() {
    // Its one event is at 2026-12-28T23:20:01.1Z.
    let mesh = bundled(&[("audit", &case("old-pam.log"))]);
    let times_that_hold = [
        "time BETWEEN '2026-12-28T23:20:01Z' AND '2026-12-28T23:20:02Z'",
        "time BETWEEN '2026-12-28 23:20:01' AND '2026-12-28 23:20:02'",
        "time BETWEEN '2026-12-29T00:20+01:00' AND '2026-12-28 18:21 -0500'",
        "time = '2026-12-28t23:20:01.1z'",
        "time IN ('2026-12-28 23:20:01.100 UTC', '2026-01-01', '2027-01-01 10:00')",
        "'2026-12-28 23:21' > time",
        "time < datetime('2026-12-28 23:00', '+1 hour')",
        "time > 1798500001 AND time < '1798500001.2'",
        "time = '2026-12-28T23:20:01.100000Z'",
        "time > '2026-12-28T23:20' AND time > '2026-12' AND time < '2027' AND time >= '2026-12-28'",
        "time LIKE '2026-12-28T23:20%' AND substr(time, 1, 13) = '2026-12-28T23' AND date(time) = '2026-12-28'",
        "datetime(time) = '2026-12-28 23:20:01'",
    ];
    let times_that_fail =
        ["time > '2026-12-28 23:21'", "time <= '2026-12-28T23:20:01Z'", "time < '2026-12-29T00:20+01:00'"];
    for from in ["audit_events", "audit_records", "(SELECT max(time) AS time FROM audit_events)"] {
        // What a function gives has no column's rules, so only a time in quotes is read as one.
        let is_of_column = |condition: &&str| ["IN (", "+1 hour", "1798500001"].iter().any(|it| condition.contains(it));
        let holding =
            Vec::from_iter(times_that_hold.into_iter().filter(|it| !from.contains("max") || !is_of_column(it)));
        assert_rows(&mesh, from, 1, &holding);
        assert_rows(&mesh, from, 0, &times_that_fail);
    }
    assert_rows(&mesh, "records", 1, &["time < datetime('now', '+1 minute') AND time > '1h ago'"]);

    let ids_that_hold = [
        "auid = '1001'",
        "auid = 1001 AND uid = '0' AND '500' = pid AND serial = '20' AND success = '1'",
        "auid IN ('5', '1001') AND auid > '999' AND auid BETWEEN '1000' AND '60000'",
        "fields ->> 'auid' = '1001' AND json_extract(fields, '$.uid') IN ('0')",
        "fields ->> 'auid' >= '1000' AND fields ->> 'pid' BETWEEN '99' AND '1000'",
    ];
    assert_rows(&mesh, "audit_events", 1, &ids_that_hold);
    assert_rows(
        &mesh,
        "audit_events",
        0,
        &["auid <> '1001'", "uid = 'alice'", "fields ->> 'uid' != '0'", "euid = '0'"],
    );
    assert_rows(&mesh, "audit_fields", 1, &["value = '1001'", "value = 1001", "name = 'auid' AND value > '999'"]);

    let printed = json!({"time": "2026-12-28T23:20:01.100000Z", "auid": 1001, "pid": 500, "uid = '0'": 1});
    assert_eq!(mesh.rows("SELECT time, auid, pid, uid = '0' FROM audit_events"), [printed]);
}

#[test]
fn no_login_may_be_written_as_auditd_s_tools_write_it() {
    let mesh = bundled(&[("audit", b"type=SERVICE_START msg=audit(5.000:1): pid=1 auid=4294967295 ses=4294967295\n")]);
    assert_rows(&mesh, "audit_events", 1, &["auid = 'unset'", "auid = -1 AND session = '-1'", "auid = '4294967295'"]);
    assert_rows(&mesh, "audit_events", 0, &["auid != 'unset'", "fields ->> 'ses' <> -1", "pid = -1"]);
}
