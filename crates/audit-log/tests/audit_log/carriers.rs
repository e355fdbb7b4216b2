use custos_audit_log::{Carrier, Record, Stamp, looks_like_audit};

const RECORD: &str = "type=CONFIG_CHANGE msg=audit(5.100:7): audit_enabled=0 res=1";
const OF_KERNEL: &str = "audit: type=1305 audit(5.100:7): audit_enabled=0 res=1";

#[track_caller]
fn assert_found(line: impl AsRef<[u8]>, carrier: Carrier, host: &str) {
    let shown = line.as_ref().escape_ascii().to_string();
    let record = Record::find(line.as_ref()).expect(&shown);
    assert_eq!((record.kind, record.stamp), ("CONFIG_CHANGE", Stamp { micros: 5_100_000, serial: 7 }), "{shown}");
    assert_eq!((record.carrier, record.host()), (carrier, host.as_bytes()), "{shown}");
    assert_eq!((record.field("audit_enabled").unwrap().number(), record.succeeded()), (Some(0), Some(true)), "{shown}");
}

#[test]
fn a_record_is_found_behind_each_kind_of_header() {
    for (header, host) in [
        ("<14>Dec 29 04:00:00 web audisp-syslog[7]: ", "web"),
        ("<14>Dec  9 04:00:00 audispd: ", ""),
        ("<14>audispd: ", ""),
        ("<14>", ""),
        ("Dec 29 04:00:00 web tag_audit_log ", "web"),
        ("Dec 29 04:00:00 2001:db8::1 audit:", "2001:db8::1"),
        ("Dec 29 04:00:00 web user.info audispd: ", "web"),
        ("2026-12-29T04:00:00.123456+01:00 web audisp-syslog: ", "web"),
        ("Tue 2026-12-29 04:00:00 UTC web audispd[1]: ", "web"),
        ("<14>1 2026-12-29T04:00:00Z web audispd 7 - -  ", "web"),
        ("<14>1 - - audispd - - [a type=\"b \\] c\"][d] \u{feff}", ""),
        ("MESSAGE=", ""),
    ] {
        assert_found(format!("{header}{RECORD}\r\n"), Carrier::Text, host);
        assert_found(format!("{header}node=db {RECORD}"), Carrier::Text, "db");
    }
    for (header, host) in [
        ("", ""),
        ("[   12.345678] ", ""),
        ("<5>[   12.345678][   T25] ", ""),
        ("[Tue Dec 29 04:00:00 2026] ", ""),
        ("2026-12-29T04:00:00,123456+00:00 ", ""),
        ("kern  :notice: [   12.345678] ", ""),
        ("5,339,5140900,-;", ""),
        ("Dec 29 04:00:00 web kernel: [   12.345678] ", "web"),
        ("[   12.345678] web kernel: ", "web"),
    ] {
        assert_found(format!("{header}{OF_KERNEL}"), Carrier::Text, host);
    }
    assert_found(format!("\u{feff}{RECORD}\r\n"), Carrier::None, "");
    assert_found(format!("  node=db {RECORD}"), Carrier::None, "db");
}

#[test]
fn a_record_in_the_middle_of_a_message_is_none_but_looks_like_one() {
    for line in [
        format!("Dec 29 04:00:00 web sshd[1]: Invalid user {RECORD} from 192.0.2.1"),
        format!("Dec 29 04:00:00 web sshd[1]: Invalid user x audispd: {RECORD}"),
        format!("<38>sshd[1]: error: {RECORD}"),
        format!("<38>1 2026-12-29T04:00:00Z web sshd 1 - - user {RECORD}"),
        format!("192.0.2.1 - - [29/Dec/2026:04:00:00 +0000] \"GET / HTTP/1.1\" 200 5 \"-\" \"{RECORD}\""),
        format!("{{\"message\":\"{RECORD}\"}}"),
        "type=SYSCALL msg=audit(12/29/26 04:00:00.100:7) : arch=x86_64".into(),
        "type=SYSCALL msg=aud".into(),
        "Dec 29 04:00:00 web audit[12]: AVC apparmor=\"DENIED\"".into(),
        "{\"_AUDIT_TYPE\":\"1305\"}".into(),
    ] {
        assert!(Record::find(line.as_bytes()).is_none() && looks_like_audit(line.as_bytes()), "{line}");
    }
    for line in ["", "type=fruit name=apple", "kernel: audit: initializing netlink subsys", "auditd[1]: Init complete"]
    {
        assert!(!looks_like_audit(line.as_bytes()), "{line}");
    }
}

#[test]
fn only_journald_s_own_fields_make_an_entry_the_kernel_s() {
    let fields = "_TRANSPORT=audit\n_SOURCE_REALTIME_TIMESTAMP=5100000\n_AUDIT_TYPE=1305\n_AUDIT_ID=7\n\
        MESSAGE=CONFIG_CHANGE audit_enabled=0 res=1\n";
    assert_found(format!("__CURSOR=s\n{fields}_HOSTNAME=web\n\n"), Carrier::Journal, "web");
    for message in [RECORD, OF_KERNEL] {
        assert_found(
            format!("__CURSOR=s\n_TRANSPORT=syslog\nMESSAGE={message}\n_HOSTNAME=web\n\n"),
            Carrier::Text,
            "web",
        );
    }
    let imitation = format!("x\n{fields}");
    let length = (imitation.len() as u64).to_le_bytes();
    let entry = [&b"__CURSOR=s\nMESSAGE\n"[..], &length, imitation.as_bytes(), b"\n_TRANSPORT=journal\n\n"].concat();
    assert!(Record::find(&entry).is_none());
}

#[test]
fn a_record_that_another_has_run_into_says_so() {
    let hides = |line: String| Record::find(line.as_bytes()).unwrap().hides_another();
    assert!(hides(format!("{RECORD}{RECORD}")) && hides(format!("<14>a: {RECORD} msg='x'\n{RECORD}")));
    assert!(!hides(format!("{RECORD}\n")) && !hides(format!("{RECORD} msg='text={RECORD}'")));
}
