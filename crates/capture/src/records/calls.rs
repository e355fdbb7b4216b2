//! The records of a system call.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::event::{
    Event, Id, Kind, MARK_32_BIT, MARK_EXEC, MARK_IN_CONTAINER, MARK_NO_RESULT, Part, narrow, until_nul, wide,
};
use super::line::{Line, Stamp};
use super::{name_of, write_program};

/// The values of `arch`, for the native calls and for those of 32-bit programs.
const ARCHITECTURES: [&str; 2] =
    if cfg!(target_arch = "aarch64") { ["c00000b7", "40000028"] } else { ["c000003e", "40000003"] };
const EINTR: i64 = -4;
/// The kernel's own codes for a call that a signal has interrupted. No program ever sees them.
const RESTART_CODES: [i64; 4] = [-512, -513, -514, -516];
const ERRORS: std::ops::Range<i64> = -4095..0;
const MAX_ARGUMENTS: usize = 4096;
/// With these, a record stays within the 8,970 bytes that `ausearch` reads of a line.
const PIECE_BYTES: usize = 2000;
const FULL_RECORD_BYTES: usize = 4000;
const CONTAINER_ID_DIGITS: usize = 64;
const AF_INET: u16 = 2;

const NAME_TYPES: [&str; 4] = ["NORMAL", "CREATE", "DELETE", "UNKNOWN"];
const CREATED: usize = 1;
const DELETED: usize = 2;

pub(super) fn write(event: &Event<'_>, stamp: Stamp, out: &mut Vec<u8>) {
    if let Some(old) = event.part(Kind::OldLogin) {
        write_login(event, old.bytes, Line::begin(out, "LOGIN", stamp));
    }
    write_call(event, Line::begin(out, "SYSCALL", stamp));
    if let Some(module) = event.part(Kind::Module) {
        Line::begin(out, "KERN_MODULE", stamp).text(" name=", until_nul(module.bytes));
    }
    if let Some(arguments) = event.part(Kind::Text) {
        write_arguments(event, arguments, stamp, out);
    }
    if let Some(peer) = event.part(Kind::Peer) {
        Line::begin(out, "SOCKADDR", stamp).hex(" saddr=", peer.bytes);
    }
    if let Some(folder) = event.part(Kind::Folder) {
        Line::begin(out, "CWD", stamp).text(" cwd=", &name_of(folder));
    }
    for (item, (facts, name, role)) in items(event).enumerate() {
        write_file(facts, name, role, Line::begin(out, "PATH", stamp).number(" item=", item));
    }
}

fn write_call(event: &Event<'_>, mut line: Line<'_>) {
    line.plain(" arch=").plain(ARCHITECTURES[usize::from(event.has(MARK_32_BIT))]).number(" syscall=", event.number());
    if !event.has(MARK_NO_RESULT) {
        let result = if RESTART_CODES.contains(&event.result()) { EINTR } else { event.result() };
        line.plain(if ERRORS.contains(&result) { " success=no" } else { " success=yes" }).number(" exit=", result);
    }
    line.register(" a0=", event.argument(0)).register(" a1=", event.argument(1));
    line.register(" a2=", event.argument(2)).register(" a3=", event.argument(3));
    line.number(" items=", items(event).count());
    line.number(" ppid=", event.id(Id::Parent)).number(" pid=", event.id(Id::Process));
    line.number(" auid=", event.id(Id::LoginUser));
    line.number(" uid=", event.id(Id::User)).number(" gid=", event.id(Id::Group));
    line.number(" euid=", event.id(Id::EffectiveUser)).number(" suid=", event.id(Id::SavedUser));
    line.number(" fsuid=", event.id(Id::FileUser)).number(" egid=", event.id(Id::EffectiveGroup));
    line.number(" sgid=", event.id(Id::SavedGroup)).number(" fsgid=", event.id(Id::FileGroup));
    write_terminal(event, &mut line);
    line.number(" ses=", event.id(Id::Session)).text(" comm=", event.thread_name());
    write_program(event.part(Kind::Program), &mut line);
    line.plain(" key=(null)");
    write_extras(event, &mut line);
}

/// What auditd does not say. It comes last, where the tools that expect a fixed order do not look.
fn write_extras(event: &Event<'_>, line: &mut Line<'_>) {
    if let Some(old) = event.part(Kind::OldIds) {
        for (index, label) in [" old-uid=", " old-gid=", " old-euid=", " old-egid="].into_iter().enumerate() {
            line.number(label, narrow(old.bytes, index));
        }
    }
    if let Some(operation) = event.part(Kind::RingOperation) {
        line.number(" uring_op=", narrow(operation.bytes, 0).saturating_sub(1));
    }
    if let Some((numbers, address)) = event.part(Kind::LocalEnd).and_then(|end| end.bytes.split_first_chunk::<6>()) {
        let [family, protocol, port] = [0, 2, 4].map(|at| u16::from_ne_bytes([numbers[at], numbers[at + 1]]));
        let address: Option<IpAddr> = match family {
            AF_INET => address.first_chunk().map(|it| Ipv4Addr::from_octets(*it).into()),
            _ => address.first_chunk().map(|it| Ipv6Addr::from_octets(*it).into()),
        };
        line.number(" proto=", protocol).plain(" laddr=").plain(&address.map_or("?".into(), |it| it.to_string()));
        line.number(" lport=", port);
    }
    let Some(cgroup) = event.part(Kind::Cgroup) else { return };
    let id = container_id(cgroup.bytes).filter(|_| event.has(MARK_IN_CONTAINER));
    if let Some(id) = id {
        line.text(" container=", id);
    }
    if id.is_none() || event.has(MARK_EXEC) {
        line.text(" cgroup=", &name_of(cgroup));
    }
}

/// As `docker ps` shortens it. The outermost counts, since a container can make cgroups inside its own.
pub(super) fn container_id(cgroup: &[u8]) -> Option<&[u8]> {
    let mut words = cgroup.split(|byte| !byte.is_ascii_hexdigit());
    words.find(|word| word.len() == CONTAINER_ID_DIGITS).map(|id| &id[..12])
}

fn write_terminal(event: &Event<'_>, line: &mut Line<'_>) {
    line.plain(" tty=").fields(event.part(Kind::Terminal).map_or(b"(none)", |name| until_nul(name.bytes)));
}

fn write_login(event: &Event<'_>, old: &[u8], mut line: Line<'_>) {
    let (old_user, old_session) = (narrow(old, 0), narrow(old, 1));
    line.number(" pid=", event.id(Id::Process)).number(" uid=", event.id(Id::User));
    line.number(" old-auid=", old_user).number(" auid=", event.id(Id::LoginUser));
    write_terminal(event, &mut line);
    line.number(" old-ses=", old_session).number(" ses=", event.id(Id::Session));
    line.number(" res=", u8::from(event.result() >= 0));
}

fn write_arguments(event: &Event<'_>, text: Part<'_>, stamp: Stamp, out: &mut Vec<u8>) {
    let count = event.part(Kind::ArgumentCount).map_or(0, |count| narrow(count.bytes, 0)) as usize;
    let mut record_began = out.len();
    let mut line = Line::begin(out, "EXECVE", stamp);
    line.number(" argc=", count);
    let arguments = text.bytes.strip_suffix(b"\0").unwrap_or(text.bytes).split(|byte| *byte == 0);
    for (position, argument) in arguments.take(count.min(MAX_ARGUMENTS)).enumerate() {
        let pieces = argument.chunks(PIECE_BYTES).chain(argument.is_empty().then_some(argument));
        for (index, piece) in pieces.enumerate() {
            if line.written() - record_began > FULL_RECORD_BYTES {
                drop(line);
                record_began = out.len();
                line = Line::begin(out, "EXECVE", stamp);
            }
            if argument.len() <= PIECE_BYTES {
                line.number(" a", position).text("=", piece);
                continue;
            }
            if index == 0 {
                line.number(" a", position).number("_len=", 2 * argument.len());
            }
            line.number(" a", position).number("[", index).hex("]=", piece);
        }
    }
    if text.is_cut() || count > MAX_ARGUMENTS {
        line.plain(" truncated=yes");
    }
}

/// With each file's role. A rename that replaces a file deletes that one first.
fn items<'a>(event: &Event<'a>) -> impl Iterator<Item = (&'a [u8], Part<'a>, usize)> + use<'a> {
    let mut moved: Option<&[u8]> = None;
    event.files().flat_map(move |(Part { bytes: facts, .. }, name)| {
        let role = narrow(facts, 7) as usize;
        let replaced = (role == CREATED && moved.is_some() && wide(facts, 0) != 0).then_some((facts, name, DELETED));
        let item = (moved.filter(|_| role == CREATED).unwrap_or(facts), name, role);
        moved = (role == DELETED).then_some(facts);
        replaced.into_iter().chain([item])
    })
}

fn write_file(facts: &[u8], name: Part<'_>, role: usize, line: &mut Line<'_>) {
    line.text(" name=", &name_of(name));
    let device = |number: u32| format!("{:02x}:{:02x}", number >> 20, number & 0xf_ffff);
    if wide(facts, 0) != 0 {
        line.number(" inode=", wide(facts, 0)).plain(" dev=").plain(&device(narrow(facts, 2)));
        line.plain(&format!(" mode=0{:o}", narrow(facts, 3)));
        line.number(" ouid=", narrow(facts, 4)).number(" ogid=", narrow(facts, 5));
        line.plain(" rdev=").plain(&device(narrow(facts, 6)));
    }
    line.plain(" nametype=").plain(NAME_TYPES.get(role).unwrap_or(&"UNKNOWN"));
    if name.is_cut() {
        line.plain(" truncated=yes");
    }
}
