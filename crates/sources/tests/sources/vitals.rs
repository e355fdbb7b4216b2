use std::time::Duration;

use custos_sources::vitals::{Rules, Sighted, Sign, Watcher};

fn rules(table: &str) -> Rules {
    toml::from_str(table).unwrap()
}

fn call([parent, id, login, user, effective]: [u32; 5], key: &str) -> String {
    format!(
        "type=SYSCALL msg=audit(1.2:3): arch=c000003e syscall=59 items=0 ppid={parent} pid={id} auid={login} uid={user} \
         gid=5 euid={effective} suid=0 comm=\"x\" key={key}\x1dARCH=x86_64\n"
    )
}

fn signs<const N: usize>(table: &str, records: [impl AsRef<[u8]>; N]) -> [Option<&'static str>; N] {
    let (rules, mut watcher) = (rules(table), Watcher::default());
    let scan = |record: &[u8], watcher: &mut Watcher| watcher.scan(&rules, [record].into_iter(), Duration::ZERO).pop();
    records.map(|record| scan(record.as_ref(), &mut watcher).map(|it| it.sign.name()))
}

#[test]
fn becoming_root_is_a_sign_and_being_root_is_none() {
    const NOBODY: u32 = u32::MAX;
    let story = [
        ([1, 10, NOBODY, 0, 0], false),
        // A web server, and an exploit of the kernel in its child.
        ([1, 20, NOBODY, 33, 33], false),
        ([20, 21, NOBODY, 0, 0], true),
        ([20, 21, NOBODY, 0, 0], false),
        ([21, 22, NOBODY, 0, 0], false),
        // A browser that gains root in place.
        ([5, 30, 1000, 1000, 1000], false),
        ([5, 30, 1000, 0, 0], true),
        // Under light rules, nothing came before: a setuid program, and a root shell after a login.
        ([7, 40, NOBODY, 33, 0], true),
        ([40, 41, NOBODY, 33, 0], false),
        ([10, 42, NOBODY, 33, 0], true),
        ([8, 50, 1000, 0, 0], true),
        ([50, 51, 1000, 0, 0], false),
        ([9, 60, 0, 0, 0], false),
    ];
    assert_eq!(signs("", story.map(|(ids, _)| call(ids, "(null)"))), story.map(|(_, is)| is.then_some("root-gain")));
}

#[test]
fn root_that_gives_up_its_real_user_has_gained_nothing() {
    let after = |fields| {
        let next = call([1, 10, 0, 33, 0], "(null)").replace("syscall=59", fields);
        signs("", [call([1, 10, 0, 0, 0], "(null)"), next])[1]
    };
    assert_eq!(["syscall=117 success=yes", "syscall=113 per=40000 success=yes"].map(after), [None; 2]);
    assert_eq!(["syscall=117 success=no", "syscall=59 success=yes"].map(after), [Some("root-gain"); 2]);
}

#[test]
fn each_default_sign_is_seen_in_audit_records_and_in_text() {
    let session = |exe| format!("type=USER_START msg=audit(1.2:3): msg='op=x acct=\"root\" exe=\"{exe}\" res=success'");
    let cases = [
        ("node=a type=CONFIG_CHANGE msg=audit(1.2:3): auid=1000 op=remove_rule res=1".into(), Some("audit-config")),
        (call([1, 2, 0, 0, 0], "\"audit-trail\""), Some("audit-config")),
        ("type=KERN_MODULE msg=audit(1.2:3): name=\"diamorphine\"".into(), Some("module-load")),
        ("MESSAGE=x: loading out-of-tree module taints kernel.\n".into(), Some("module-load")),
        (session("/usr/bin/su"), Some("root-gain")),
        (session("/usr/sbin/cron"), None),
        ("<86>sudo: pam_unix(sudo:session): session opened for user root(uid=0) by a".into(), Some("root-gain")),
        ("<86>CRON[1]: pam_unix(cron:session): session opened for user root(uid=0)".into(), None),
        ("type=PATH msg=audit(1.2:3): name=\"type=KERN_MODULE\"".into(), None),
    ];
    let records = cases.each_ref().map(|(record, _): &(String, _)| record);
    assert_eq!(signs("", records), cases.each_ref().map(|(_, sign)| *sign));
    assert_eq!(signs("signs = []", records), [None; 9]);
}

#[test]
fn failed_logins_count_only_when_they_come_close_together() {
    let (rules, mut watcher) = (rules("failed-logins = 3\nfailed-logins-within = '10s'"), Watcher::default());
    let failures =
        ["type=USER_AUTH msg=audit(1.2:3): msg='op=x res=failed'", "pam_unix(sshd:auth): authentication failure; x"];
    let is_sign = |second: &u64| {
        let record = failures[*second as usize % 2].as_bytes();
        !watcher.scan(&rules, [record].into_iter(), Duration::from_secs(*second)).is_empty()
    };
    assert_eq!(Vec::from_iter([0, 6, 12, 18, 21, 22, 23, 24].into_iter().filter(is_sign)), [21, 24]);
}

#[test]
fn an_operator_s_keys_and_patterns_are_matched_record_by_record() {
    let with_key = |key| call([1, 2, 0, 0, 0], key);
    let records = [
        with_key("\"secrets\""),
        with_key("610173656372657473"),
        with_key("\"secrets-not\""),
        "PRIORITY=3\nMESSAGE=a SEGFAULT\r\n\n".into(),
        "a segfault, but more".into(),
    ];
    let table = "signs = [' Root-Gain']\nkeys = ['secrets ']\npatterns = ['(?i)segfault$', 'µ']";
    assert_eq!(signs(table, records), [Some("key"), Some("key"), None, Some("pattern"), None]);
}

#[test]
fn switches_and_a_service_s_rules_are_urgent_but_no_reason_to_switch() {
    let records = ["x", "auid=4294967295 op=add_rule key=\"a\"", "auid=1000 op=remove_rule key=\"custos-adaptive\""];
    let records = records.map(|fields| {
        format!("type={} msg=audit(1.2:3): {fields}", if fields == "x" { "CWD" } else { "CONFIG_CHANGE" })
    });
    let sighted = Watcher::default().scan(&rules(""), records.iter().map(|it| it.as_bytes()), Duration::ZERO);
    assert_eq!(sighted, [Sighted { sign: Sign::AuditConfig, index: 1, records: 2, is_suspect: false }]);
}

fn journal_entry(transport: &str, kind: u16, message: &str) -> String {
    format!(
        "__CURSOR=s\n_TRANSPORT={transport}\n_SOURCE_REALTIME_TIMESTAMP=1\n_AUDIT_TYPE={kind}\n_AUDIT_ID=3\n\
         MESSAGE={message}\n\n"
    )
}

#[test]
fn a_record_inside_another_line_is_urgent_but_no_reason_to_switch() {
    let off = "op=set audit_enabled=0 old=1 auid=1000 res=1";
    for line in [
        include_str!("../../../dev/e2e/cases/in-syslog.log").to_owned(),
        format!("[   12.500000] audit: type=1305 audit(1.2:3): {off}"),
        journal_entry("audit", 1305, &format!("CONFIG_CHANGE {off}")),
    ] {
        let sighted = Watcher::default().scan(&rules(""), [line.as_bytes()].into_iter(), Duration::ZERO);
        assert_eq!(sighted, [Sighted { sign: Sign::AuditConfig, index: 0, records: 1, is_suspect: false }], "{line}");
    }
    let stranger = format!("<38>sshd[1]: Invalid user type=CONFIG_CHANGE msg=audit(1.2:3): {off} from 192.0.2.1");
    let disguised = "<86>su: type=BPF msg=audit(1.2:3): pam_unix(su:session): session opened for user root".into();
    assert_eq!(signs("", [stranger, disguised]), [None, Some("root-gain")]);
}

#[test]
fn neither_a_forged_line_nor_another_host_can_make_a_process_seem_root_already() {
    let (user, root) = (call([5, 30, 1000, 1000, 1000], "(null)"), call([5, 30, 1000, 0, 0], "(null)"));
    for before in ["<14>x: ", "node=other "] {
        assert_eq!(signs("", [&user, &format!("{before}{root}"), &root])[2], Some("root-gain"), "{before}");
    }
    let from_kernel = |call: &str| journal_entry("audit", 1300, &call.trim_end().replace("type=SYSCALL msg=", ""));
    let forged = journal_entry("syslog", 1300, root.trim_end());
    assert_eq!(signs("", [from_kernel(&user), forged, from_kernel(&root)])[2], Some("root-gain"));
}

#[test]
fn old_records_and_unnamed_types_show_their_signs_and_only_the_real_cron_is_excused() {
    let session = |exe: &str| {
        format!(
            "type=USER_START msg=audit(1.2:3): user pid=1 msg='PAM: session open acct=root : exe={exe} (addr=?, res=success)'"
        )
    };
    let records = [
        session("\"/bin/su\""),
        session("\"/tmp/cron\""),
        session("\"/usr/sbin/crond\""),
        // /usr/sbin/cron (deleted)
        session("2F7573722F7362696E2F63726F6E202864656C6574656429"),
        "type=UNKNOWN[1330] msg=audit(1.2:3): name=\"x\"".into(),
    ];
    assert_eq!(signs("", records), [Some("root-gain"), Some("root-gain"), None, None, Some("module-load")]);
}

#[test]
fn a_real_capture_has_few_signs() {
    let capture = zstd::decode_all(include_bytes!("../../../admin/data/audit-enriched.log.zst").as_slice()).unwrap();
    let sighted = Watcher::default().scan(&rules(""), capture.split_inclusive(|byte| *byte == b'\n'), Duration::ZERO);
    let counts = Vec::from_iter(sighted.iter().map(|it| (it.sign.name(), it.records)));
    // A login shell and `su`, and not systemd, which gives up its real user before its effective one.
    assert_eq!(counts, [("audit-config", 10), ("root-gain", 2)]);
}

#[test]
fn a_bad_table_is_refused_with_its_cure() {
    for (table, words) in [
        ("signs = ['root']", "there are audit-config, "),
        ("patterns = ['sudo[']", "needs a \\ before it"),
        (r#"patterns = ["\bnc"]"#, "single quotes"),
        ("patterns = ['a*']", "matches the empty text"),
        ("patterns = ['(a{999}){999}']", "too large"),
        ("keys = [' ']", "a key is empty"),
        ("per-second = 0", "from 1 to 10"),
        ("failed-logins-within = '60'", "needs a unit"),
    ] {
        let error = toml::from_str::<Rules>(table).unwrap_err().to_string();
        assert!(error.contains(words), "{table}: {error}");
    }
}
