//! What the tables make of records in each dialect.

use serde_json::json;

use super::{bundled, case};

#[test]
fn old_pam_records_spaced_values_hex_and_decisions_give_their_values() {
    let apparmor = "Dec 29 04:00:00 web kernel: audit: type=1400 audit(1798500000.100:1): apparmor=\"ALLOWED\" \
        operation=\"open\" profile=\"cups\" name=2F612062 pid=1 requested_mask=\"rw\" denied_mask=\"w\"\n\
        type=AVC msg=audit(1798500000.100:2): apparmor=\"STATUS\" operation=\"profile_load\" name=\"cups\"\n";
    let mesh = bundled(&[
        ("pam", &case("old-pam.log")),
        ("spaced", &case("spaced-and-hex.log")),
        ("avc", &case("avc.log")),
        ("kernel", apparmor.as_bytes()),
    ]);
    let pam = "SELECT success, fields ->> 'addr' AS addr, fields ->> 'res' AS res, fields ->> 'hostname' AS hostname, \
        fields ->> 'acct' AS acct FROM audit_events WHERE source = 'pam'";
    let expected =
        json!({"success": 1, "addr": "192.0.2.9", "res": "success", "hostname": "gw.example", "acct": "deploy"});
    assert_eq!(mesh.rows(pam), [expected]);

    let values =
        |name: &str| mesh.column(&format!("SELECT value FROM audit_fields WHERE name = '{name}' ORDER BY record"));
    assert_eq!(values("op"), json!(["adding user", "deleting user entries", "add-group"]));
    assert_eq!(values("grp"), json!(["web team"]));
    assert_eq!(values("seresult"), json!(["denied", "granted", "denied"]));
    assert_eq!(values("seperms"), json!(["read,write,open", "setenforce", "start"]));

    let decisions = "SELECT concat_ws(' ', module, decision, permissive, permissions, subject, class, name) \
        FROM audit_decisions WHERE time = '2026-12-28 23:20:00.1' ORDER BY record";
    let expected = [
        "selinux denied 1 read,write,open u:r:a_t:s0:c1,c2 file /srv/x",
        "selinux granted setenforce u:r:a_t:s0 security",
        "selinux denied 0 start u:r:a_t:s0 service /x.service",
        "apparmor denied 1 w cups open /a b",
    ];
    assert_eq!(mesh.column(decisions), json!(expected));
    assert_eq!(
        mesh.column("SELECT host || ' ' || carrier FROM audit_events WHERE source = 'kernel'"),
        json!(["web text", " none"])
    );
}

#[test]
fn a_real_capture_is_all_understood_and_its_folders_are_found_by_their_inodes() {
    let mesh = bundled(&[("audit", &crate::support::harness::audit_log())]);
    let counts = mesh.counts(
        "SELECT basis AS name, count(*) AS count FROM audit_paths GROUP BY 1 \
         UNION ALL SELECT 'unparsed', count(*) FROM audit_unparsed \
         UNION ALL SELECT 'without a row', count(*) FROM audit_records \
             WHERE type = 'PATH' AND id NOT IN (SELECT record FROM audit_paths)",
    );
    assert_eq!((counts["unparsed"], counts["without a row"]), (0, 0));
    assert!(["name", "cwd", "inode"].iter().all(|basis| counts[*basis] > 0), "{counts:?}");
}
