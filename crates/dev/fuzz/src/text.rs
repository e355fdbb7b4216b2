//! Log streams, and what people save or type.

use std::fmt::{Debug, Display};
use std::str::FromStr;
use std::time::Duration;

use custos_evidence::delegation::{NamePattern, Scope};
use custos_evidence::dropped::Dropped;
use custos_evidence::{Address, Digest, Name, PublicKey};
use custos_host::cli::text;
use custos_host::fleet::fleet_file::FleetFile;
use custos_host::fleet::token::Token;
use custos_host::monitoring::html::Text;
use custos_sources::{Settings, fuzzing};
use custos_testkit::{TIME, name};

/// The first byte says in what pieces the rest arrives. That must change nothing.
fn in_any_pieces<T: PartialEq + Debug>(input: &[u8], parse: impl Fn(&[u8], usize) -> Vec<T>) -> Vec<T> {
    let Some((piece, stream)) = input.split_first() else { return Vec::new() };
    let whole = parse(stream, usize::MAX);
    assert_eq!(parse(stream, usize::from(*piece) + 1), whole);
    whole
}

pub(crate) fn syslog(input: &[u8]) -> bool {
    in_any_pieces(input, fuzzing::syslog).ends_with(b"\n")
}

pub(crate) fn syslog_streams() -> Vec<Vec<u8>> {
    [&b"\x03<13>one\n<13>two\0"[..], b"\x017 <13>one8 <1>t\nwo\n404 not found\n"].map(Vec::from).into()
}

pub(crate) fn journal(input: &[u8]) -> bool {
    !in_any_pieces(input, fuzzing::journal).is_empty()
}

pub(crate) fn journal_exports() -> Vec<Vec<u8>> {
    let first = b"\x05__CURSOR=s=a;i=1f;b=2;m=3;t=4;x=5\nMESSAGE=a\n\n";
    vec![[&first[..], b"__CURSOR=s=a;i=2a;b=2;m=4;t=5;x=6\nDATA\n\x02\0\0\0\0\0\0\0\n\n\n\n"].concat()]
}

pub(crate) fn audit(input: &[u8]) -> bool {
    let records = in_any_pieces(input, fuzzing::audit);
    assert_eq!(records, input.get(1..).unwrap_or_default());
    !records.is_empty()
}

pub(crate) fn audit_records() -> Vec<Vec<u8>> {
    let record = |(kind, serial): (&str, u32)| format!("node=a type={kind} msg=audit(1700000000.123:{serial}): x\n");
    let records = [("SYSCALL", u32::MAX), ("PATH", 3), ("DAEMON_START", 9), ("EOE", 1)].map(record);
    vec![format!("\x09{}", records.concat()).into()]
}

pub(crate) use custos_reconstruct::fuzzing::audit_line as fields;

pub(crate) fn audit_lines() -> Vec<Vec<u8>> {
    [
        "node=a type=SYSCALL msg=audit(1.000:2): a0=7f exit=-2 exe=2F61 key=(null)\x1dAUID=\"root\" SADDR={ a=b }\n",
        "type=EXECVE msg=audit(1700000000.123:4): argc=2 a0=\"a\" a1_len=4 a1[0]=6120",
        "type=USER_AUTH msg=audit(1.000:2): pid=1 msg='op=PAM:x acct=\"a b\" res=failed'",
        "type=USER_AUTH msg=audit(1.000:2): user pid=1 msg='PAM: x acct=a : exe=\"/bin/su\" (addr=::, res=success)'",
        "type=ADD_USER msg=audit(1.000:2): pid=1 msg='op=adding user id=5 grp=612062 res=success'#035UID=\"root\"",
        "type=SOCKADDR msg=audit(1.000:2): saddr=02000050C00002090000000000000000",
        "<5>Dec 29 04:00:00 web kernel: [ 1.5] audit: type=1400 audit(1.000:2): avc:  denied  { read } for  pid=1",
        "<14>1 2026-12-29T04:00:00Z web audispd 7 - [a b=\"c\"] node=a type=UNKNOWN[1330] msg=audit(1.000:2): name=61",
        "__CURSOR=s\n_TRANSPORT=audit\n_SOURCE_REALTIME_TIMESTAMP=1\n_AUDIT_TYPE=1305\n_AUDIT_ID=2\nMESSAGE\n\x05\0\0\0\0\0\0\0A b=c\n\n",
        "type=SYSCALL msg=audit(1.000:2): arch=c000003e syscall=264 a0=4 a2=ffffff9c ppid=1 pid=2 auid=3 key=610162\n\
         type=CWD msg=audit(1.000:2): cwd=\"/a\"\n\
         type=PATH msg=audit(1.000:2): name=\"/a\" inode=1 dev=0:1 mode=040755 nametype=PARENT\n\
         type=PATH msg=audit(1.000:2): name=\"../b\" nametype=DELETE\n\
         type=PROCTITLE msg=audit(1.000:2): proctitle=726D002D72002F61",
    ]
    .map(Vec::from)
    .into()
}

pub(crate) fn config(input: &[u8]) -> bool {
    let Some(text) = text::decode(input) else { return false };
    toml::from_str::<FleetFile>(&text).is_ok() || toml::from_str::<Settings>(&text).is_ok()
}

pub(crate) fn configs() -> Vec<Vec<u8>> {
    let sources = "[a]\nkind = 'auditd'\nspool-limit = '2MiB'\n[b]\nkind = 'file'\npaths = ['/x/[ab]*.log']\nexclude = ['*.gz']\n\
        rotated-dir = 'old'\nfrom = 'now'\n[c]\nkind = 'journald'\ndirectory = '/j'\n[d]\nkind = 'syslog'\nunix = '/run/s'\n";
    let fleet = format!("\u{feff}version = 1\npublic-key = '{}'\n", PublicKey([1; 32]));
    vec![sources.into(), fleet.encode_utf16().flat_map(u16::to_le_bytes).collect()]
}

/// Names, addresses, patterns, tokens, sizes, times, the node's own events, and the names of rotated files.
pub(crate) fn typed(input: &[u8]) -> bool {
    fn round_trips<T: FromStr + Display + PartialEq>(text: &str) -> bool {
        text.parse::<T>()
            .inspect(|value| assert!(value.to_string().parse::<T>().is_ok_and(|again| again == *value)))
            .is_ok()
    }
    let text = String::from_utf8_lossy(input);
    assert!(!Text(&text).to_string().contains(['<', '>', '"', '\'', '\x1b']));
    custos_reconstruct::fuzzing::typed_sql(&text);
    let accepted = [
        round_trips::<Name>(&text),
        round_trips::<Address>(&text),
        round_trips::<Digest>(&text),
        text.parse::<NamePattern>()
            .inspect(|it| assert!(it.covers(it) && it.covers(&"web-1".parse().unwrap()) == it.matches(&name("web-1"))))
            .is_ok(),
        text.parse::<Token>().is_ok(),
        text::parse_size(&text).is_some(),
        custos_host::cli::when::parse_until(&text, Duration::from_secs(1 << 34)).is_ok(),
        custos_host::fleet::key_file::parse_secret(&text).is_some(),
        custos_reconstruct::fuzzing::typed_time(&text),
        Dropped::parse(input).is_some(),
        fuzzing::is_rotated_name(input),
    ];
    accepted.contains(&true)
}

pub(crate) fn typed_values() -> Vec<Vec<u8>> {
    let token = Token {
        seed: [1; 32],
        fleet: Digest([2; 32]),
        delegate: PublicKey([3; 32]),
        addresses: Vec::new(),
        purpose: None,
        scope: Scope { names: "*".parse().unwrap(), roles: Vec::new(), expires: TIME },
    };
    let event = r#"{"event":"dropped","source":"a","records":null,"cause":"c","detail":"d"}"#;
    let secret = format!("custos-secret-1 {}", Digest([4; 32]));
    let typed = [
        " Web-1 ",
        "[::1]:7401",
        "w*-*1",
        "1.5 GiB",
        "1h 30m",
        "2h ago",
        "2026-03-04 15:30",
        "2400-01-01T00:00:00Z",
        "a b.log-20260131.gz",
        "a b.2.log",
    ];
    typed.into_iter().chain([event, &secret, &token.to_text()]).map(Vec::from).collect()
}

/// A `[vital-signs]` table, an empty line, and records. Each is also read as a syslog daemon's line.
pub(crate) fn signs(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let (table, _) = text.split_once("\n\n").unwrap_or_default();
    let records = || input.split_inclusive(|byte| *byte == b'\n');
    records().for_each(custos_reconstruct::fuzzing::syslog_line);
    let rules = toml::from_str(table).unwrap_or_default();
    !custos_sources::vitals::Watcher::default().scan(&rules, records(), Duration::ZERO).is_empty()
}

pub(crate) fn signed_records() -> Vec<Vec<u8>> {
    let text = "keys = ['a']\npatterns = ['^x+$']\nfailed-logins = 1\n\n\
        node=n type=SYSCALL msg=audit(1.2:3): ppid=1 pid=2 auid=3 uid=4 gid=5 euid=0 key=610162\n\
        type=CONFIG_CHANGE msg=audit(1.2:4): auid=1 key=\"a\"\ntype=USER_AUTH msg='x res=failed'\n\
        <86>Jan  2 15:04:05 host su[1]: pam_unix(su:session): session opened for user root\n";
    vec![text.into()]
}
