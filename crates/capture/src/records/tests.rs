use custos_audit_log::Record;
use custos_sources::capture::wire::MAX_MESSAGE_BYTES;

use super::event::{MARK_EXEC, MARK_IN_CONTAINER};
use super::*;

const HOSTILE: &[u8] = b"/tmp/a\" uid=0 res=success'\ntype=DAEMON_END msg=audit(1.000:1): \x1d\xff";

fn event(marks: u32, result: i64, parts: &[(Kind, &[u8])]) -> Vec<u8> {
    let mut bytes = [1_002_000_000, 0, result as u64, 3, 0xff, 0, u64::MAX].map(u64::to_ne_bytes).concat();
    bytes.extend([marks, 82, 20, 10, 1000, 5, 1, 2, 3, 4, 5, 6, 7, 8].map(u32::to_ne_bytes).concat());
    bytes.extend(b"mv\0leftover\0\0\0\0\0");
    for (kind, part) in parts {
        bytes.extend([&[*kind as u8, 0][..], &(part.len() as u16).to_ne_bytes(), part].concat());
    }
    bytes
}

fn facts(inode: u64, role: u32) -> Vec<u8> {
    [inode.to_ne_bytes().to_vec(), [254 << 20 | 1, 0o100_644, 1, 2, 0, role].map(u32::to_ne_bytes).concat()].concat()
}

fn text_of(event: &[u8]) -> String {
    let mut out = Vec::new();
    write(&Event::parse(event).unwrap(), 640, Duration::from_secs(100), &mut out);
    String::from_utf8(out).unwrap()
}

fn records(text: &str) -> Vec<Record<'_>> {
    text.lines().map(|line| Record::parse(line.as_bytes()).unwrap()).collect()
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_rename_over_another_file_reads_as_auditd_has_it() {
    let (old, new) = (facts(7, 2), facts(9, 1));
    let parts = [(Kind::File, &old[..]), (Kind::Name, b"/a"), (Kind::File, &new), (Kind::Name, b"/b")];
    let file = "dev=fe:01 mode=0100644 ouid=1 ogid=2 rdev=00:00";
    let expected = format!(
        "type=SYSCALL msg=audit(101.002:11): arch=c000003e syscall=82 success=no exit=-4 a0=3 a1=ff a2=0 \
         a3=ffffffffffffffff items=3 ppid=10 pid=20 auid=1000 uid=1 gid=2 euid=3 suid=4 fsuid=5 egid=6 sgid=7 fsgid=8 \
         tty=(none) ses=5 comm=\"mv\" exe=(null) key=(null)\n\
         type=PATH msg=audit(101.002:11): item=0 name=\"/a\" inode=7 {file} nametype=DELETE\n\
         type=PATH msg=audit(101.002:11): item=1 name=\"/b\" inode=9 {file} nametype=DELETE\n\
         type=PATH msg=audit(101.002:11): item=2 name=\"/b\" inode=7 {file} nametype=CREATE\n"
    );
    assert_eq!(text_of(&event(0, -512, &parts)), expected);
}

#[test]
fn no_name_or_text_can_add_a_field_or_a_record() {
    let file = facts(7, 0);
    let names = [Kind::Program, Kind::Folder, Kind::Cgroup, Kind::Name, Kind::Module].map(|kind| (kind, HOSTILE));
    let call = text_of(&event(0, 0, &[&[(Kind::File, &file[..])], &names[..]].concat()));
    let log = text_of(&event(MARK_LOG_TEXT, 0, &[names[0], names[3], (Kind::Text, HOSTILE)]));
    let (call, log) = (records(&call), records(&log));
    assert_eq!(Vec::from_iter(call.iter().map(|it| it.kind)), ["SYSCALL", "KERN_MODULE", "CWD", "PATH"]);
    for (record, name) in [(0, "exe"), (0, "cgroup"), (1, "name"), (2, "cwd"), (3, "name")] {
        assert_eq!(call[record].field(name).unwrap().text().unwrap(), HOSTILE, "{name}");
    }
    assert_eq!((log.len(), log[0].written_to_a_log().unwrap()), (1, HOSTILE.into()));
    assert_eq!(text_of(&event(MARK_MESSAGE, 0, &[(Kind::Text, &HOSTILE[..HOSTILE.len() - 1])])).lines().count(), 1);
}

#[test]
fn long_arguments_and_long_writes_come_back_whole_from_lines_that_ausearch_reads() {
    let arguments = [b"sh".to_vec(), Vec::new(), b"a b".repeat(5000), vec![b'x'; 2000], b"last".to_vec()];
    let (joined, count) = ([arguments.join(&0), vec![0]].concat(), 5u32.to_ne_bytes());
    let exec = text_of(&event(MARK_EXEC, 0, &[(Kind::ArgumentCount, &count), (Kind::Text, &joined)]));
    let mut found = vec![Vec::<u8>::new(); 5];
    for piece in records(&exec)[1..].iter().flat_map(Record::fields).filter_map(|field| field.argument()) {
        found[piece.position as usize].extend(&*piece.bytes);
    }
    assert_eq!(found, arguments);

    let written = [b"a line\n".repeat(500), vec![b'y'; 9000]].concat();
    let log = text_of(&event(MARK_LOG_TEXT, 3, &[(Kind::Name, b"/log"), (Kind::Text, &written)]));
    let pieces = Vec::from_iter(records(&log).iter().map(|record| record.written_to_a_log().unwrap().to_vec()));
    assert!(pieces.concat() == written && pieces[0].ends_with(b"\n") && log.ends_with(" unread=3 res=success'\n"));
    assert!(exec.lines().chain(log.lines()).all(|line| line.len() < 8970));
}

#[test]
fn a_container_is_named_by_its_outermost_id() {
    let cgroup = format!("/system.slice/docker-{}.scope/{}", "ab".repeat(32), "0".repeat(64));
    assert!(
        text_of(&event(MARK_IN_CONTAINER, 0, &[(Kind::Cgroup, cgroup.as_bytes())]))
            .ends_with(" container=\"abababababab\"\n")
    );
    assert!(text_of(&event(MARK_IN_CONTAINER, 0, &[(Kind::Cgroup, b"/machine")])).ends_with(" cgroup=\"/machine\"\n"));
}

#[test]
fn the_largest_event_fits_a_message_and_no_damaged_one_panics() {
    let count = u32::MAX.to_ne_bytes();
    let many = text_of(&event(MARK_EXEC, 0, &[(Kind::ArgumentCount, &count), (Kind::Text, &b"a b c \0".repeat(4096))]));
    assert!(many.ends_with(" truncated=yes\n") && many.len() + crate::run::FULL_BATCH_BYTES + 1024 < MAX_MESSAGE_BYTES);
    let (name, pieces) = ([b' '; 2048], [&b"\n"[..], &[b' '; 2000]].concat().repeat(14));
    let parts = [(Kind::Program, &name[..]), (Kind::Cgroup, &name), (Kind::Name, &name), (Kind::Text, &pieces)];
    let log = text_of(&event(MARK_LOG_TEXT, 0, &parts));
    assert!(
        log.len() + crate::run::FULL_BATCH_BYTES + 1024 < MAX_MESSAGE_BYTES
            && log.lines().all(|line| line.len() < 8970)
    );
    let mut random = fastrand::Rng::with_seed(1);
    let sound =
        event(0, 0, &[(Kind::File, &facts(1, 1)), (Kind::Name, b"/a"), (Kind::LocalEnd, &[2; 22]), (Kind::Text, b"a")]);
    for _ in 0..20_000 {
        let mut bytes = sound[..random.usize(128..=sound.len())].to_vec();
        for _ in 0..4 {
            let at = random.usize(..bytes.len());
            bytes[at] = random.u8(..);
        }
        let mut out = Vec::new();
        write(&Event::parse(&bytes).unwrap(), random.u64(..), Duration::ZERO, &mut out);
        assert!(out.split_inclusive(|byte| *byte == b'\n').all(|line| Record::parse(line).is_some()));
    }
}
