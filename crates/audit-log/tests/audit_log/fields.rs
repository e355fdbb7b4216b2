use custos_audit_log::{Record, Socket, Stamp, SystemCall};

/// Each field as `name=value`, with `|` between them, a text in `<>` and no value as `-`.
fn fields(kind: &str, body: &str) -> String {
    let line = format!("type={kind} msg=audit(1.000:2): {body}");
    let shown = Record::parse(line.as_bytes()).unwrap().fields().map(|field| {
        let text = field.text().map_or("-".into(), |text| format!("<{}>", String::from_utf8_lossy(&text)));
        format!("{}={}", field.name.escape_ascii(), field.number().map_or(text, |number| number.to_string()))
    });
    Vec::from_iter(shown).join("|")
}

#[test]
fn the_beginning_gives_node_type_and_stamp_or_nothing() {
    let record = Record::parse(b"node=a type=USER_CMD msg=audit(5.020:7): pid=1").unwrap();
    assert_eq!((record.node, record.kind), (&b"a"[..], "USER_CMD"));
    assert_eq!(record.stamp, Stamp { micros: 5_020_000, serial: 7 });
    for (written, name) in
        [("1305", "CONFIG_CHANGE"), ("UNKNOWN[1330]", "KERN_MODULE"), ("UNKNOWN[1250]", "UNKNOWN[1250]")]
    {
        assert_eq!(Record::parse(format!("type={written} audit(1.0:1):").as_bytes()).unwrap().kind, name);
    }
    for stamp in ["1.0:4294967296)", "18446744073709551617.0:1)", "99999999999999999.0:1)", "1:1)", "1.0:1", "-1.0:1)"]
    {
        assert!(Record::parse(format!("type=A msg=audit({stamp}").as_bytes()).is_none(), "{stamp}");
    }
}

#[test]
fn values_are_unquoted_decoded_and_taken_out_of_a_user_message() {
    let body = "pid=1 a0=10 comm=\"CAFE\" key=(null) tty=(none) msg='cwd=\"/a b\" cmd=6C73202D6C mac= res=success'";
    let expected = "pid=1|a0=<10>|comm=<CAFE>|key=-|tty=<(none)>|cwd=</a b>|cmd=<ls -l>|mac=<>|res=<success>|\
        UID=<o'Neil>|SADDR=<fam=local path=/x>";
    assert_eq!(fields("USER_CMD", &format!("{body}\x1dUID=\"o'Neil\" SADDR={{ fam=local path=/x }}\r\n")), expected);
}

#[test]
fn the_names_that_auditd_adds_stay_apart_however_syslog_writes_the_byte_before_them() {
    for mark in ["\x1d", " ", "#035"] {
        assert_eq!(fields("SYSCALL", &format!("key=(null){mark}UID=\"a\"")), "key=-|UID=<a>");
        assert_eq!(fields("SYSCALL", &format!("key=\"k\"{mark}UID=\"a\"")), "key=<k>|UID=<a>");
        assert_eq!(fields("USER", &format!("msg='op=a b'{mark}UID=\"a\"")), "op=<a b>|UID=<a>");
    }
}

#[test]
fn a_value_goes_on_to_the_next_field_unless_it_is_a_number() {
    for (kind, body, expected) in [
        ("ADD_USER", "msg='op=adding user to group  id=5 res=success'", "op=<adding user to group>|id=5|res=<success>"),
        ("USER", "msg='text=it's 5 o'clock exe=\"/a\"'", "text=<it's 5 o'clock>|exe=</a>"),
        ("SYSCALL", "key=612062\"", "key=<a b>"),
        ("USER", "msg='op=cut sho", "op=<cut sho>"),
        ("CONFIG_CHANGE", "auid=0 op=remove rule key=(null) res=1", "auid=0|op=<remove rule>|key=-|res=1"),
        ("CONFIG_CHANGE", "audit_enabled=0 old=1 by auid=5", "audit_enabled=0|old=1|auid=5"),
        ("USER_MGMT", "msg='id=5 to group grp=612062 by x=1'", "id=5|grp=<a b>|x=1"),
        ("LOGIN", "login pid=1 old auid=9 new auid=0 old ses=9 new ses=3", "pid=1|old-auid=9|auid=0|old-ses=9|ses=3"),
        ("DAEMON_START", "auditd start, ver=1.0.15, format=raw, auid=0", "ver=<1.0.15>|format=<raw>|auid=0"),
    ] {
        assert_eq!(fields(kind, body), expected);
    }
}

#[test]
fn old_pam_s_punctuation_is_no_part_of_a_value() {
    for (message, expected) in [
        (
            "PAM: setcred acct=root : exe=\"/a\" (hostname=?, addr=::, res=failed)",
            "acct=<root>|exe=</a>|hostname=-|addr=<::>|res=<failed>",
        ),
        ("uid=500: exe=\"/a\" (addr=fe80:: terminal=(none))", "uid=500|exe=</a>|addr=<fe80::>|terminal=<(none)>"),
        ("acct=612062: terminal=:0 result=Success)", "acct=<a b>|terminal=<:0>|result=<Success>"),
        ("acct=abba : grp=1000 new_group=john doe :", "acct=<abba>|grp=<1000>|new_group=<john doe>"),
    ] {
        assert_eq!(fields("USER_AUTH", &format!("user msg='{message}'")), expected);
    }
}

#[test]
fn the_outcome_is_the_last_result_whatever_a_name_says() {
    let succeeded = |body| Record::parse(format!("type=A msg=audit(1.0:1): {body}").as_bytes()).unwrap().succeeded();
    assert_eq!(["success=yes", "res=1", "msg='(result=Success)'"].map(succeeded), [Some(true); 3]);
    assert_eq!(["success=no", "res=0", "msg='acct=x res=success : (res=failed)'"].map(succeeded), [Some(false); 3]);
    assert_eq!(["pid=1", "res=?", "result=0"].map(succeeded), [None; 3]);
}

#[test]
fn decisions_get_names_and_their_texts_are_decoded() {
    let selinux = "avc:  denied  { read write } for  path=2F612062 scontext=u:r:a_t:s0:c1,c2";
    let expected = "seresult=<denied>|seperms=<read,write>|path=</a b>|scontext=<u:r:a_t:s0:c1,c2>";
    assert_eq!(fields("AVC", selinux), expected);
    assert_eq!(fields("USER_AVC", &format!("msg='{selinux}'")), expected);
    assert_eq!(fields("USER_AVC", "msg='avc:  received policyload notice (seqno=2)  exe=\"/a\"'"), "seqno=2|exe=</a>");
    assert_eq!(
        fields("AVC", "apparmor=\"DENIED\" profile=612062 peer=612062"),
        "apparmor=<DENIED>|profile=<a b>|peer=<a b>"
    );
}

#[test]
fn an_application_s_own_field_is_decoded_only_where_it_is_surely_hex() {
    assert_eq!(fields("TRUSTED_APP", "pid=2020 msg='what=61206D sum=9F86D081'"), "pid=2020|what=<a m>|sum=<9F86D081>");
    assert_eq!(fields("USER_TTY", "msg=6C73202D6C"), "msg=<ls -l>");
}

#[test]
fn the_quick_reading_of_a_system_call_agrees_with_its_fields() {
    let line = b"type=SYSCALL msg=audit(1.0:1): a0=1 ppid=1 pid=2 auid=4294967295 uid=4 gid=5 euid=6 key=610162#035A=1";
    let record = Record::parse(line).unwrap();
    let call = SystemCall::read(&record);
    let ids = call.process.map(|it| [it.parent, it.id, it.login_user, it.user, it.effective_user].map(i64::from));
    assert_eq!(
        ids,
        Some(["ppid", "pid", "auid", "uid", "euid"].map(|name| record.field(name).unwrap().number().unwrap()))
    );
    assert_eq!([b"a", b"b", b"c"].map(|wanted| call.has_key(|key| key == wanted)), [true, true, false]);
}

#[test]
fn a_socket_s_address_is_read_in_either_byte_order_and_never_past_its_end() {
    let socket = |hex| Socket::read(&Record::parse(format!("type=SOCKADDR msg=audit(1.0:1): saddr={hex}").as_bytes())?);
    let expected = |family, address: &str, port| Some(Socket { family, address: Some(address.into()), port });
    assert_eq!(socket("020001BBC0000209"), expected("inet", "192.0.2.9", Some(443)));
    assert_eq!(socket("000201BBC0000209"), expected("inet", "192.0.2.9", Some(443)));
    assert_eq!(socket("0100006162"), expected("local", "@ab", None));
    assert_eq!(socket("0A0001BB00").map(|it| it.address), Some(None));
    assert_eq!(socket("02"), None);
}

/// In a time that grew with the square of their length, these would take minutes.
#[test]
fn a_mebibyte_of_open_quotes_braces_or_words_is_read_through() {
    for (piece, expected) in [("a={ ", 1 << 18), ("msg='a", 0), ("b c ", 0), ("op=a b ", 1 << 18)] {
        let line = format!("type=AVC msg=audit(1.0:1): msg='{}", piece.repeat(1 << 18));
        assert!(Record::parse(line.as_bytes()).unwrap().fields().count().abs_diff(expected) <= 1, "{piece}");
    }
}
